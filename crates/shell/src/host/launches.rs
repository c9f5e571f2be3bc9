// SPDX-License-Identifier: MPL-2.0
//! A step from its launch order until its tasks run: waiting for its port, for descriptors, and for a worker.

use std::sync::Arc;

use ferroflux_format::Idset;
use ferroflux_wire::proto::shell::{Action, Launch, Order, StepEvent, StepId};

use super::{ShellHost, WorkResult, steps_of};
use crate::descriptors::{DescriptorLease, DescriptorNeed};
use crate::guests;
use crate::job_directory::JobDirectory;
use crate::launch::{self, LaunchResult};
use crate::launch_gate::LaunchGate;
use crate::step::{Step, StepSerial};

/// A step that a worker is starting, or that waits for its port or for descriptors.
pub(super) struct Launching {
    id: StepId,
    launch: Arc<Launch>,
    pub awaits_port: bool,
    has_waited: bool,
    pub gate: Arc<LaunchGate>,
    directory: Arc<JobDirectory>,
    /// The orders that came meanwhile.
    pub orders: Vec<Order>,
}

impl ShellHost {
    pub(super) fn launch(&mut self, id: StepId, launch: Arc<Launch>) {
        let shared =
            self.serials
                .range(steps_of(id.attempt))
                .find_map(|(_, serial)| match self.launching.get(serial) {
                    Some(launching) => Some(launching.directory.clone()),
                    None => self.steps.get(serial)?.directory.clone(),
                });
        let directory = shared.unwrap_or_else(|| Arc::new(JobDirectory::of(id.attempt, &self.node.settings)));
        let serial = self.next_serial();
        let is_guests = guests::imp_of(&launch).is_some();
        // A guest's shell runs this same code, and deals with the port itself.
        let port_chooser = launch.port_chooser.filter(|_| !is_guests);
        if port_chooser == Some(self.cx.rank) {
            self.cx.tell(id, StepEvent::Port(directory.address.port_or_reserve()));
        }
        self.serials.insert(id, serial);
        let launching = Launching {
            id,
            launch,
            awaits_port: port_chooser.is_some(),
            has_waited: false,
            gate: Arc::default(),
            directory,
            orders: Vec::new(),
        };
        if self.pauses.contains_key(&id.attempt) {
            launching.gate.set_paused(true);
        }
        self.launching.insert(serial, launching);
        if port_chooser.is_some() {
            // The chooser waits for rank 0 too. So all nodes ask for the descriptors of such steps in the same order.
            return;
        }
        if !is_guests {
            // Only the worker can tell how many descriptors it needs.
            return self.start(serial, None);
        }
        match self.budget.lease(guests::SHELL_NEED) {
            Some(lease) => self.start(serial, Some(lease)),
            None => self.wait_for_descriptors(serial, guests::SHELL_NEED),
        }
    }

    /// Goes on with a launch that has waited for its job's port.
    pub(super) fn take_port(&mut self, serial: StepSerial, port: Option<u16>) {
        let Some(mut launching) = self.launching.remove(&serial) else {
            return;
        };
        launching.awaits_port = false;
        launching.directory.address.set_port(port);
        // Launches wait for descriptors in the order of their serials. That must be the order in which they first ask
        // for them, which is that of their ports.
        let serial = self.next_serial();
        self.serials.insert(launching.id, serial);
        self.launching.insert(serial, launching);
        self.start(serial, None);
    }

    /// Hands a launch to a worker, or a guest's to the shell of its job.
    pub(super) fn start(&mut self, serial: StepSerial, lease: Option<DescriptorLease>) {
        let Some(launching) = self.launching.get(&serial) else {
            return;
        };
        let (step, launch, node) = (launching.id, launching.launch.clone(), self.node.clone());
        if guests::imp_of(&launch).is_some() {
            self.serials.remove(&step);
            self.guests.launch(step, launch, lease, &node, &mut self.cx);
            if self.pauses.contains_key(&step.attempt) {
                self.obey(Order {
                    step,
                    ranks: Idset::new(),
                    query: None,
                    action: Action::Pause,
                });
            }
            for order in self
                .launching
                .remove(&serial)
                .into_iter()
                .flat_map(|launching| launching.orders)
            {
                self.obey(order);
            }
            return;
        }
        let (gate, directory, budget) = (launching.gate.clone(), launching.directory.clone(), self.budget.clone());
        let unbound = self.cx.workers.processors();
        let place = launch::idle_processors(&node, &launch).unwrap_or_else(|| unbound.clone());
        let unbound = (place != unbound).then_some(unbound);
        self.cx.workers.submit_on(&place, move |spawner| {
            let request = launch::LaunchInputs {
                node: &node,
                step,
                launch: &launch,
                directory: &directory,
                gate: &gate,
                budget: &budget,
                unbound,
            };
            WorkResult::Launched(serial, Box::new(launch::launch(&request, lease, spawner)), directory)
        });
    }

    pub(super) fn wait_for_descriptors(&mut self, serial: StepSerial, need: DescriptorNeed) {
        self.waiting.push(serial, need);
        self.report_wait(serial, true);
    }

    /// Lets rank 0 keep the wait out of the job's time limit.
    pub(super) fn report_wait(&mut self, serial: StepSerial, is_waiting: bool) {
        let Some(launching) = self.launching.get_mut(&serial) else {
            return;
        };
        launching.has_waited = true;
        if launching.id.is_main() {
            self.cx
                .tell(launching.id, StepEvent::LaunchWaits(self.cx.rank, is_waiting));
        }
    }

    fn next_serial(&mut self) -> StepSerial {
        loop {
            self.last_serial = self.last_serial.checked_add(1).unwrap_or(1);
            let serial = StepSerial(self.last_serial);
            if !self.launching.contains_key(&serial) && !self.steps.contains_key(&serial) {
                return serial;
            }
        }
    }

    /// Turns a launch into a step.
    pub(super) fn adopt(&mut self, serial: StepSerial, mut launched: LaunchResult) {
        if self.waiting.remove(serial) {
            self.report_wait(serial, false);
        }
        let Some(Launching {
            id,
            has_waited,
            directory,
            orders,
            ..
        }) = self.launching.remove(&serial)
        else {
            return;
        };
        if has_waited && launched.outline.is_some() {
            let host = ferroflux_sys::hostname();
            let note =
                format!("the launch on {host} had to wait, since other jobs took up the broker's limit on open files");
            launched.notes.warn(note);
        }
        let mut step = Step::new(id, serial, launched, directory, &mut self.cx);
        for order in orders {
            step.obey(order, &mut self.cx);
        }
        self.steps.insert(serial, step);
        self.changed.push(serial);
        if self.pauses.contains_key(&id.attempt) {
            self.pause(id.attempt);
        }
    }
}

// SPDX-License-Identifier: MPL-2.0
//! The host's main loop. Each turn handles every event that is ready, and sends the broker at most one message.
//!
//! When the broker goes, or its relay stops, the host kills its tasks and exits. In a resumable instance it
//! waits for the next broker instead; see [`Uplink`].

mod context;
mod launches;
mod pausing;

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, mem};

use ferroflux_format::Idset;
use ferroflux_job::AttemptId;
use ferroflux_sys::ageing::AgeingGuard;
use ferroflux_sys::reap;
use ferroflux_wire::Error;
use ferroflux_wire::proto::shell::{Action, Contribution, HostSettings, Order, StepEvent, StepId, StepPhase};
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Registry, Token, Waker};
use rustc_hash::FxHashMap;

pub(crate) use self::context::{HostContext, WorkResult};
use self::launches::Launching;
use self::pausing::Pause;
use crate::descriptors::{DescriptorBudget, DescriptorLease, WaitQueue};
use crate::exits::Exits;
use crate::failure::StepFailure;
use crate::guests::Guests;
use crate::launch::LaunchResult;
use crate::node::LocalNode;
use crate::orphans::Orphans;
use crate::signals::Signals;
use crate::step::{EventSource, SpoolSpace, Step, StepSerial};
use crate::uplink::Uplink;
use crate::workers::Workers;

pub(crate) const BROKER: Token = Token(0);
pub(crate) const SIGNALS: Token = Token(1);
const WORKERS: Token = Token(2);

const READ_BYTES: usize = 256 << 10;
/// How long a host that is exiting waits for the processes that it has killed.
const LAST_WAIT: Duration = Duration::from_secs(5);

pub(crate) struct ShellHost {
    node: Arc<LocalNode>,
    pub cx: HostContext,
    guests: Guests,
    last_serial: u32,
    /// Every step that is launching or has been launched.
    serials: BTreeMap<StepId, StepSerial>,
    launching: FxHashMap<StepSerial, Launching>,
    budget: Arc<DescriptorBudget>,
    waiting: WaitQueue,
    steps: FxHashMap<StepSerial, Step>,
    /// The descriptors of the steps that have ended in this turn, which cover those in [`HostContext::removed`].
    spent_leases: Vec<DescriptorLease>,
    /// The steps that have had an event in this turn.
    changed: Vec<StepSerial>,
    pauses: BTreeMap<AttemptId, Pause>,
    orphans: Orphans,
    needs_sweep: bool,
    pub is_exiting: bool,
    /// The jobs' files must last while no broker runs, and a guest's are in no broker's directory.
    _rundir_guard: AgeingGuard,
}

/// Serves the broker in `FLUX_URI`, and in a resumable instance its successors. The process must have no other thread.
pub fn run(settings: HostSettings) -> Result<(), Error> {
    let mut poll = Poll::new()?;
    let Some(mut uplink) = Uplink::open(settings, poll.registry(), BROKER)? else {
        return Ok(());
    };
    let signals = Signals::catch()?;
    reap::adopt_orphans()?;
    let mut host = ShellHost::new(
        uplink.take_node().expect("an uplink begins with a broker"),
        poll.registry(),
    )?;
    poll.registry()
        .register(&mut SourceFd(&signals.as_fd().as_raw_fd()), SIGNALS, Interest::READABLE)?;
    let has_saved_ledger = host.serve(&mut poll, &signals, &mut uplink);
    host.end_all(&mut poll, &signals);
    if !has_saved_ledger? {
        uplink.close();
    }
    Ok(())
}

impl ShellHost {
    pub fn new(node: LocalNode, registry: &Registry) -> io::Result<ShellHost> {
        let budget = DescriptorBudget::new(node.open_files.hard);
        let cx = HostContext {
            rank: node.settings.rank,
            registry: registry.try_clone()?,
            workers: Workers::new(Waker::new(registry, WORKERS)?)?,
            buffer: vec![0; READ_BYTES].into(),
            spool_space: SpoolSpace::new(node.settings.rundir.clone(), budget.clone()),
            exits: Exits::default(),
            notices: Vec::new(),
            removed: Vec::new(),
        };
        Ok(ShellHost {
            orphans: Orphans::new(node.uri.clone()),
            _rundir_guard: AgeingGuard::new(&node.settings.rundir),
            node: Arc::new(node),
            cx,
            guests: Guests::default(),
            last_serial: 0,
            serials: BTreeMap::new(),
            launching: FxHashMap::default(),
            waiting: WaitQueue::new(budget.clone()),
            budget,
            steps: FxHashMap::default(),
            spent_leases: Vec::new(),
            changed: Vec::new(),
            pauses: BTreeMap::new(),
            needs_sweep: false,
            is_exiting: false,
        })
    }

    /// Runs the loop, and returns whether the host has saved its ledger for a later one.
    fn serve(&mut self, poll: &mut Poll, signals: &Signals, uplink: &mut Uplink) -> Result<bool, Error> {
        let mut events = Events::with_capacity(256);
        while !self.is_exiting && !uplink.must_exit() {
            if self.serials.is_empty() && self.guests.is_empty() && uplink.save_if_idle() {
                return Ok(true);
            }
            wait(
                poll,
                &mut events,
                uplink.timeout().into_iter().chain(self.timeout()).min(),
            )?;
            self.take_events(&events, signals);
            let orders = uplink.receive(events.iter().any(|event| event.token() == BROKER));
            if let Some(node) = uplink.take_node() {
                self.orphans = Orphans::new(node.uri.clone());
                self.node = Arc::new(node);
            }
            self.obey_all(orders);
            self.advance();
            uplink.send(self.cx.notices.drain(..));
            self.end_turn();
        }
        Ok(false)
    }

    /// How long the main thread may sleep.
    pub fn timeout(&mut self) -> Option<Duration> {
        // A launch that `end_turn` has started has notices for rank 0.
        let has_work = !self.cx.notices.is_empty();
        let timeouts = [
            has_work.then_some(Duration::ZERO),
            self.cx.workers.grow_if_stalled(),
            self.cx.exits.timeout(),
        ];
        timeouts.into_iter().flatten().min()
    }

    /// Does the work that can wait until the notices are sent: closes descriptors, and starts the launches that lacked
    /// them.
    pub fn end_turn(&mut self) {
        self.cx.removed.clear();
        self.spent_leases.clear();
        for (serial, lease) in self.waiting.admit() {
            self.report_wait(serial, false);
            self.start(serial, Some(lease));
            self.advance();
        }
    }

    /// Kills every task and orphan, and waits a little for them, so that their children are found too.
    pub fn end_all(&mut self, poll: &mut Poll, signals: &Signals) {
        self.is_exiting = true;
        self.guests.end_all();
        for step in self.serials.keys().copied().collect::<Vec<_>>() {
            self.obey(Order {
                step,
                ranks: Idset::new(),
                query: None,
                action: Action::Abandon,
            });
        }
        let mut events = Events::with_capacity(256);
        let deadline = Instant::now() + LAST_WAIT;
        loop {
            self.advance();
            let left = deadline.saturating_duration_since(Instant::now());
            let is_done = !self.orphans.sweep(|_| true) && self.serials.is_empty() && self.guests.is_empty();
            let timeout = self.cx.exits.timeout().map_or(left, |scan| scan.min(left));
            if is_done || left.is_zero() || wait(poll, &mut events, Some(timeout)).is_err() {
                return;
            }
            self.take_events(&events, signals);
        }
    }

    pub fn take_events(&mut self, events: &Events, signals: &Signals) {
        let mut children = Vec::new();
        for event in events {
            match event.token() {
                BROKER => {}
                SIGNALS => {
                    let pending = signals.take();
                    self.is_exiting |= pending.is_told_to_exit;
                    children = pending.children;
                    self.needs_sweep |= self.orphans.collect();
                    self.guests.check_exits();
                }
                WORKERS => {
                    for result in self.cx.workers.take_results() {
                        self.take_result(result);
                    }
                }
                token if self.guests.event(token) => {}
                token => {
                    let source = EventSource::from(token);
                    self.with_step(source.step, |step, cx| step.event(source, event, cx));
                }
            }
        }
        for (serial, task) in self.cx.exits.tasks_to_check(&children) {
            self.with_step(serial, |step, cx| step.check_exit(task, cx));
        }
    }

    fn take_result(&mut self, done: WorkResult) {
        match done {
            WorkResult::Guest(attempt, started) => self.guests.started(attempt, started),
            WorkResult::Pmix(serial, outcome) if self.steps.get(&serial).is_some_and(Step::is_running) => {
                self.with_step(serial, |step, cx| step.pmix_started(outcome, cx));
            }
            WorkResult::Pmix(_, outcome) => self.cx.workers.submit(move |_| {
                // The step was killed meanwhile. This kills its server too, and waits for it.
                drop(outcome);
                WorkResult::Dropped
            }),
            WorkResult::Dropped => {}
            WorkResult::Written(serial, result) => self.with_step(serial, |step, cx| step.written(result, cx)),
            WorkResult::Cleaned(serial, result) => self.with_step(serial, |step, cx| step.cleaned(result, cx)),
            WorkResult::Launched(serial, launched, directory) if self.launching.contains_key(&serial) => {
                drop(directory);
                match launched.unmet_need {
                    Some(need) => self.wait_for_descriptors(serial, need),
                    None => self.adopt(serial, *launched),
                }
            }
            WorkResult::Launched(serial, launched, directory) => self.cx.workers.submit(move |_| {
                // The launch was abandoned, and started no task.
                drop(launched);
                if let Some(directory) = Arc::into_inner(directory) {
                    directory.remove();
                }
                WorkResult::Cleaned(serial, Ok(()))
            }),
        }
    }

    fn with_step(&mut self, serial: StepSerial, action: impl FnOnce(&mut Step, &mut HostContext)) {
        if let Some(step) = self.steps.get_mut(&serial) {
            action(step, &mut self.cx);
            self.changed.push(serial);
        }
    }

    /// Obeys orders that came together.
    pub fn obey_all(&mut self, orders: Vec<Order>) {
        // A launch may have been held up until its lease ran out. Its pause comes after it, but no task may start.
        for order in &orders {
            if matches!(order.action, Action::Pause) {
                self.pauses.entry(order.step.attempt).or_default();
            }
        }
        for order in orders {
            self.obey(order);
        }
    }

    fn obey(&mut self, order: Order) {
        if matches!(order.action, Action::Pause) && self.serials.range(steps_of(order.step.attempt)).next().is_none() {
            self.pauses.remove(&order.step.attempt);
        }
        let Some(order) = self.guests.obey(order) else { return };
        match order.action {
            Action::Pause => return self.pause(order.step.attempt),
            Action::Continue => return self.unpause(order.step.attempt),
            _ => {}
        }
        let Some(&serial) = self.serials.get(&order.step) else {
            if let Some(query) = order.query {
                self.cx.tell(
                    order.step,
                    StepEvent::Reached(StepPhase::Answer(query), Contribution::of(self.cx.rank)),
                );
            }
            return match order.action {
                Action::Launch(launch) => self.launch(order.step, launch),
                Action::Write(_) => {
                    let note = "the shell host that wrote the job's output file has died";
                    self.cx.tell(order.step, StepFailure::new(note).into_news(self.cx.rank));
                }
                _ => {}
            };
        };
        let Some(launching) = self.launching.get_mut(&serial) else {
            return self.with_step(serial, |step, cx| step.obey(order, cx));
        };
        // A guest's launch does not wait for the port here. It keeps that order for its shell, as it does the others.
        if let Action::Port(port) = order.action
            && launching.awaits_port
        {
            return self.take_port(serial, port);
        }
        // A launch that hangs on a file system must not keep its job from ending. If it has started no task, it becomes
        // an empty step at once, and the worker's result is thrown away later.
        let is_abandoned = matches!(order.action, Action::Terminate(_) | Action::Abandon) && launching.gate.close();
        launching.orders.push(order);
        if is_abandoned {
            self.adopt(serial, LaunchResult::default());
        }
    }

    /// Advances the steps that have had an event, and kills the orphans of those that have ended.
    pub fn advance(&mut self) {
        loop {
            // An order that came too late for a guest's shell may start another, which must be advanced too.
            let late = self.guests.advance(&mut self.cx);
            if late.is_empty() || self.is_exiting {
                break;
            }
            self.obey_all(late);
        }
        self.changed.dedup();
        for serial in self.changed.drain(..) {
            let Some(step) = self.steps.get_mut(&serial) else {
                continue;
            };
            let was_running = step.is_running();
            step.advance(&mut self.cx);
            self.needs_sweep |= was_running && !step.is_running();
            if step.is_over() {
                self.serials.remove(&step.id);
                if !self.pauses.is_empty() && self.serials.range(steps_of(step.id.attempt)).next().is_none() {
                    self.pauses.remove(&step.id.attempt);
                }
                self.spent_leases.extend(step.lease.take());
                self.steps.remove(&serial);
            }
        }
        // An orphan of unknown origin may belong to any running step, so it is killed only when there is none.
        if mem::take(&mut self.needs_sweep) {
            let ShellHost {
                serials,
                steps,
                orphans,
                ..
            } = self;
            let runs = |serial: &StepSerial| steps.get(serial).is_none_or(Step::is_running);
            orphans.sweep(|origin| match origin {
                Some(attempt) => !serials.range(steps_of(attempt)).any(|(_, serial)| runs(serial)),
                None => !serials.values().any(runs),
            });
        }
    }
}

fn steps_of(attempt: AttemptId) -> RangeInclusive<StepId> {
    StepId::main(attempt)..=StepId {
        attempt,
        number: u32::MAX,
    }
}

pub(crate) fn wait(poll: &mut Poll, events: &mut Events, timeout: Option<Duration>) -> io::Result<()> {
    match poll.poll(events, timeout) {
        Err(error) if error.kind() == io::ErrorKind::Interrupted => Ok(()),
        other => other,
    }
}

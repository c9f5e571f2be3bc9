// SPDX-License-Identifier: MPL-2.0
//! The host's main loop. One wake-up takes all that is ready, and sends the broker one message.
//!
//! When the broker goes, or its relay stops, the host kills all that it runs and exits. In a resumable instance it
//! waits for the next broker instead; see [`Uplink`].

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, mem};

use ferroflux_format::{Idset, Rank};
use ferroflux_job::AttemptId;
use ferroflux_sys::reap;
use ferroflux_wire::Error;
use ferroflux_wire::proto::shell::{Action, HostSettings, Launch, News, Notice, Order, Phase, StepId, Tally};
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Registry, Token, Waker};
use rustc_hash::FxHashMap;

use crate::descriptors::{Budget, Lease, Need, WaitQueue};
use crate::exits::Exits;
use crate::failure::Failure;
use crate::guests::{self, Guests};
use crate::job_directory::JobDirectory;
use crate::launch::{self, Launched};
use crate::launch_gate::LaunchGate;
use crate::node::Node;
use crate::orphans::Orphans;
use crate::pause::Pause;
use crate::signals::Signals;
use crate::step::{Serial, Source, SpoolSpace, Step};
use crate::uplink::Uplink;
use crate::workers::Workers;

pub(crate) const BROKER: Token = Token(0);
pub(crate) const SIGNALS: Token = Token(1);
const WORKERS: Token = Token(2);

const READ_BYTES: usize = 256 << 10;
/// How long a host that is exiting waits for what it has killed.
const LAST_WAIT: Duration = Duration::from_secs(5);

/// What steps act on.
pub(crate) struct World {
    pub rank: Rank,
    pub registry: Registry,
    pub workers: Workers<Done>,
    /// Where output is read to.
    pub buffer: Box<[u8]>,
    pub spool_space: Rc<SpoolSpace>,
    pub exits: Exits,
    pub notices: Vec<Notice>,
    /// Directories that have been removed. The file system frees one when this is closed, which may wait for the disk.
    pub removed: Vec<OwnedFd>,
}

impl World {
    pub fn tell(&mut self, step: StepId, news: News) {
        self.notices.push(Notice { step, news });
    }
}

/// What a worker has done for a step.
pub(crate) enum Done {
    Launched(Serial, Box<Launched>, Arc<JobDirectory>),
    Written(Serial, Result<(), Failure>),
    Cleaned(Serial, Result<(), Failure>),
    Guest(AttemptId, guests::Started),
}

/// A step that a worker is starting, or that waits for descriptors.
struct Launching {
    id: StepId,
    launch: Arc<Launch>,
    has_waited: bool,
    gate: Arc<LaunchGate>,
    directory: Arc<JobDirectory>,
    /// The orders that came meanwhile.
    orders: Vec<Order>,
}

pub(crate) struct Host {
    node: Arc<Node>,
    pub world: World,
    guests: Guests,
    last_serial: u32,
    /// Every step that is launching or has been launched.
    serials: BTreeMap<StepId, Serial>,
    launching: FxHashMap<Serial, Launching>,
    budget: Arc<Budget>,
    waiting: WaitQueue,
    steps: FxHashMap<Serial, Step>,
    /// The descriptors of the steps that have ended in this turn, which cover those in [`World::removed`].
    spent_leases: Vec<Lease>,
    /// The steps that something has happened to in this turn.
    touched: Vec<Serial>,
    pauses: BTreeMap<AttemptId, Pause>,
    orphans: Orphans,
    needs_sweep: bool,
    pub is_exiting: bool,
}

/// Serves the broker in `FLUX_URI`, and in a resumable instance its successors. The process must have no other thread.
pub fn run(settings: HostSettings) -> Result<(), Error> {
    let mut poll = Poll::new()?;
    let Some(mut uplink) = Uplink::open(settings, poll.registry(), BROKER)? else { return Ok(()) };
    let signals = Signals::catch()?;
    reap::adopt_orphans()?;
    let mut host = Host::new(uplink.take_node().expect("an uplink begins with a broker"), poll.registry())?;
    poll.registry().register(&mut SourceFd(&signals.as_fd().as_raw_fd()), SIGNALS, Interest::READABLE)?;
    let has_saved_ledger = host.serve(&mut poll, &signals, &mut uplink);
    host.end_all(&mut poll, &signals);
    if !has_saved_ledger? {
        uplink.close();
    }
    Ok(())
}

impl Host {
    pub fn new(node: Node, registry: &Registry) -> io::Result<Host> {
        let budget = Budget::new(node.open_files.hard);
        let world = World {
            rank: node.settings.rank,
            registry: registry.try_clone()?,
            workers: Workers::new(Waker::new(registry, WORKERS)?)?,
            buffer: vec![0; READ_BYTES].into(),
            spool_space: SpoolSpace::new(node.settings.rundir.clone(), budget.clone()),
            exits: Exits::default(),
            notices: Vec::new(),
            removed: Vec::new(),
        };
        Ok(Host {
            orphans: Orphans::new(node.uri.clone()),
            node: Arc::new(node),
            world,
            guests: Guests::default(),
            last_serial: 0,
            serials: BTreeMap::new(),
            launching: FxHashMap::default(),
            waiting: WaitQueue::new(budget.clone()),
            budget,
            steps: FxHashMap::default(),
            spent_leases: Vec::new(),
            touched: Vec::new(),
            pauses: BTreeMap::new(),
            needs_sweep: false,
            is_exiting: false,
        })
    }

    /// Tells whether it has left its ledger to a later host.
    fn serve(&mut self, poll: &mut Poll, signals: &Signals, uplink: &mut Uplink) -> Result<bool, Error> {
        let mut events = Events::with_capacity(256);
        while !self.is_exiting && !uplink.must_exit() {
            if self.serials.is_empty() && self.guests.is_empty() && uplink.save_if_idle() {
                return Ok(true);
            }
            wait(poll, &mut events, uplink.timeout().into_iter().chain(self.timeout()).min())?;
            self.take_events(&events, signals);
            let orders = uplink.receive(events.iter().any(|event| event.token() == BROKER));
            if let Some(node) = uplink.take_node() {
                (self.orphans, self.node) = (Orphans::new(node.uri.clone()), Arc::new(node));
            }
            self.obey_all(orders);
            self.advance();
            uplink.send(self.world.notices.drain(..));
            self.end_turn();
        }
        Ok(false)
    }

    /// How long the main thread may sleep.
    pub fn timeout(&mut self) -> Option<Duration> {
        // A launch that `end_turn` has started has news for rank 0.
        let has_work = !self.world.notices.is_empty();
        let timeouts = [has_work.then_some(Duration::ZERO), self.world.workers.relieve(), self.world.exits.timeout()];
        timeouts.into_iter().flatten().min()
    }

    /// Does what can wait until the notices are sent: closes descriptors, and starts the launches that lacked them.
    pub fn end_turn(&mut self) {
        self.world.removed.clear();
        self.spent_leases.clear();
        for (serial, lease) in self.waiting.admit() {
            self.tell_of_wait(serial, false);
            self.start(serial, Some(lease));
            self.advance();
        }
    }

    /// Kills every task and orphan, and waits a little for them, so that their children are found too.
    pub fn end_all(&mut self, poll: &mut Poll, signals: &Signals) {
        self.is_exiting = true;
        self.guests.end_all();
        for step in self.serials.keys().copied().collect::<Vec<_>>() {
            self.obey(Order { step, ranks: Idset::new(), query: None, action: Action::Abandon });
        }
        let (mut events, deadline) = (Events::with_capacity(256), Instant::now() + LAST_WAIT);
        loop {
            self.advance();
            let left = deadline.saturating_duration_since(Instant::now());
            let is_through = !self.orphans.sweep(|_| true) && self.serials.is_empty() && self.guests.is_empty();
            let timeout = self.world.exits.timeout().map_or(left, |scan| scan.min(left));
            if is_through || left.is_zero() || wait(poll, &mut events, Some(timeout)).is_err() {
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
                }
                WORKERS => self.world.workers.take_results().into_iter().for_each(|done| self.take_result(done)),
                token if self.guests.event(token) => {}
                token => {
                    let source = Source::from(token);
                    self.with_step(source.step, |step, world| step.event(source, event, world));
                }
            }
        }
        for (serial, task) in self.world.exits.tasks_to_check(&children) {
            self.with_step(serial, |step, world| step.check_exit(task, world));
        }
    }

    fn take_result(&mut self, done: Done) {
        match done {
            Done::Guest(attempt, started) => self.guests.started(attempt, started, &self.world),
            Done::Written(serial, result) => self.with_step(serial, |step, world| step.written(result, world)),
            Done::Cleaned(serial, result) => self.with_step(serial, |step, world| step.cleaned(result, world)),
            Done::Launched(serial, launched, directory) if self.launching.contains_key(&serial) => {
                drop(directory);
                match launched.unmet_need {
                    Some(need) => self.wait_for_descriptors(serial, need),
                    None => self.adopt(serial, *launched),
                }
            }
            Done::Launched(serial, launched, directory) => self.world.workers.submit(move |_| {
                // The launch was abandoned, and started no task.
                drop(launched);
                Arc::into_inner(directory).iter().for_each(JobDirectory::remove);
                Done::Cleaned(serial, Ok(()))
            }),
        }
    }

    fn with_step(&mut self, serial: Serial, action: impl FnOnce(&mut Step, &mut World)) {
        if let Some(step) = self.steps.get_mut(&serial) {
            action(step, &mut self.world);
            self.touched.push(serial);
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
                self.world.tell(order.step, News::Reached(Phase::Answer(query), Tally::of(self.world.rank)));
            }
            return match order.action {
                Action::Launch(launch) => self.launch(order.step, launch),
                Action::Write(_) => {
                    let note = "the shell host that wrote the job's output file has died";
                    self.world.tell(order.step, Failure::new(note).into_news(self.world.rank));
                }
                _ => {}
            };
        };
        let Some(launching) = self.launching.get_mut(&serial) else {
            return self.with_step(serial, |step, world| step.obey(order, world));
        };
        let is_abandoned = matches!(order.action, Action::Terminate(_) | Action::Abandon) && launching.gate.close();
        launching.orders.push(order);
        if is_abandoned {
            self.adopt(serial, Launched::default());
        }
    }

    /// Pauses the processes of all steps of an attempt, and the launches that have started none.
    fn pause(&mut self, attempt: AttemptId) {
        let mut tasks = Vec::new();
        let mut directory = None;
        let mut is_launching = false;
        for (_, serial) in self.serials.range(steps_of(attempt)) {
            if let Some(launching) = self.launching.get(serial) {
                launching.gate.set_paused(true);
                is_launching = true;
            } else if let Some(step) = self.steps.get(serial) {
                tasks.extend(step.pids());
                directory = directory.or(step.directory.as_ref());
            }
        }
        if tasks.is_empty() && !is_launching {
            return;
        }
        let pause = self.pauses.entry(attempt).or_default();
        // A worker that starts a task in a frozen cgroup would hang, and its launch could never be abandoned.
        if is_launching || !directory.is_some_and(|directory| pause.freeze(directory)) {
            pause.stop(&tasks);
            pause.stop(&self.orphans.of(attempt, &tasks));
        }
    }

    fn unpause(&mut self, attempt: AttemptId) {
        let Some(pause) = self.pauses.remove(&attempt) else { return };
        pause.end();
        for (_, serial) in self.serials.range(steps_of(attempt)) {
            if let Some(launching) = self.launching.get(serial) {
                launching.gate.set_paused(false);
            }
        }
    }

    fn launch(&mut self, id: StepId, launch: Arc<Launch>) {
        let shared =
            self.serials.range(steps_of(id.attempt)).find_map(|(_, serial)| match self.launching.get(serial) {
                Some(launching) => Some(launching.directory.clone()),
                None => self.steps.get(serial)?.directory.clone(),
            });
        let directory = shared.unwrap_or_else(|| Arc::new(JobDirectory::of(id.attempt, &self.node.settings)));
        let (serial, is_guests) = (self.next_serial(), guests::imp_of(&launch).is_some());
        self.serials.insert(id, serial);
        let launching =
            Launching { id, launch, has_waited: false, gate: Arc::default(), directory, orders: Vec::new() };
        if self.pauses.contains_key(&id.attempt) {
            launching.gate.set_paused(true);
        }
        self.launching.insert(serial, launching);
        if !is_guests {
            // Only the worker can tell how many descriptors it needs.
            return self.start(serial, None);
        }
        match self.budget.lease(guests::SHELL_NEED) {
            Some(lease) => self.start(serial, Some(lease)),
            None => self.wait_for_descriptors(serial, guests::SHELL_NEED),
        }
    }

    /// Hands a launch to a worker, or a guest's to the shell of its job.
    fn start(&mut self, serial: Serial, lease: Option<Lease>) {
        let Some(launching) = self.launching.get(&serial) else { return };
        let (step, launch, node) = (launching.id, launching.launch.clone(), self.node.clone());
        if guests::imp_of(&launch).is_some() {
            self.serials.remove(&step);
            self.guests.launch(step, launch, lease, &node, &mut self.world);
            if self.pauses.contains_key(&step.attempt) {
                self.obey(Order { step, ranks: Idset::new(), query: None, action: Action::Pause });
            }
            for order in self.launching.remove(&serial).into_iter().flat_map(|launching| launching.orders) {
                self.obey(order);
            }
            return;
        }
        let (gate, directory, budget) = (launching.gate.clone(), launching.directory.clone(), self.budget.clone());
        let unbound = self.world.workers.processors();
        let place = launch::place(&node, &launch).unwrap_or(unbound);
        self.world.workers.submit_on(&place, move |spawner| {
            let request = launch::Request {
                node: &node,
                step,
                launch: &launch,
                directory: &directory,
                gate: &gate,
                budget: &budget,
                unbound: (place != unbound).then_some(unbound),
            };
            Done::Launched(serial, Box::new(launch::launch(&request, lease, spawner)), directory)
        });
    }

    fn wait_for_descriptors(&mut self, serial: Serial, need: Need) {
        self.waiting.push(serial, need);
        self.tell_of_wait(serial, true);
    }

    /// Lets rank 0 keep the wait out of the job's time limit.
    fn tell_of_wait(&mut self, serial: Serial, is_waiting: bool) {
        let Some(launching) = self.launching.get_mut(&serial) else { return };
        launching.has_waited = true;
        if launching.id.is_main() {
            self.world.tell(launching.id, News::LaunchWaits(self.world.rank, is_waiting));
        }
    }

    fn next_serial(&mut self) -> Serial {
        loop {
            self.last_serial = self.last_serial.checked_add(1).unwrap_or(1);
            let serial = Serial(self.last_serial);
            if !self.launching.contains_key(&serial) && !self.steps.contains_key(&serial) {
                return serial;
            }
        }
    }

    /// Turns a launch into a step.
    fn adopt(&mut self, serial: Serial, mut launched: Launched) {
        if self.waiting.remove(serial) {
            self.tell_of_wait(serial, false);
        }
        let Some(Launching { id, has_waited, directory, orders, .. }) = self.launching.remove(&serial) else { return };
        if has_waited && launched.outline.is_some() {
            let host = ferroflux_sys::hostname();
            let note =
                format!("the launch on {host} had to wait, since other jobs took up the broker's limit on open files");
            launched.notes.warn(note);
        }
        let mut step = Step::new(id, serial, launched, directory, &mut self.world);
        orders.into_iter().for_each(|order| step.obey(order, &mut self.world));
        self.steps.insert(serial, step);
        self.touched.push(serial);
        if self.pauses.contains_key(&id.attempt) {
            self.pause(id.attempt);
        }
    }

    pub fn advance(&mut self) {
        while let Some(late) =
            Some(self.guests.advance(&mut self.world)).filter(|late| !late.is_empty() && !self.is_exiting)
        {
            late.into_iter().for_each(|order| self.obey(order));
        }
        self.touched.dedup();
        for serial in self.touched.drain(..) {
            let Some(step) = self.steps.get_mut(&serial) else { continue };
            let was_running = step.is_running();
            step.advance(&mut self.world);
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
        if mem::take(&mut self.needs_sweep) {
            let Host { serials, steps, orphans, .. } = self;
            let runs = |serial: &Serial| steps.get(serial).is_none_or(Step::is_running);
            orphans.sweep(|origin| match origin {
                Some(attempt) => !serials.range(steps_of(attempt)).any(|(_, serial)| runs(serial)),
                None => !serials.values().any(runs),
            });
        }
    }
}

fn steps_of(attempt: AttemptId) -> RangeInclusive<StepId> {
    StepId::main(attempt)..=StepId { attempt, number: u32::MAX }
}

pub(crate) fn wait(poll: &mut Poll, events: &mut Events, timeout: Option<Duration>) -> io::Result<()> {
    match poll.poll(events, timeout) {
        Err(error) if error.kind() == io::ErrorKind::Interrupted => Ok(()),
        other => other,
    }
}

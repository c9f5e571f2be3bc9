// SPDX-License-Identifier: MPL-2.0
//! The event loop: the only place where a broker waits.

use std::io::Write;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::time::Duration;
use std::{io, mem};

use ferroflux_format::{Rank, Timestamp, UserId, clock};
use ferroflux_sys::limits;
use ferroflux_sys::signal::SignalQueue;
use ferroflux_wire::Error;
use ferroflux_wire::proto::broker::Stage;
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token, Waker};

use super::clients::{Clients, Listener};
use super::life::{BrokerExit, Lifecycle};
use super::log::BrokerLog;
use super::modules::{ModuleId, Modules};
use super::overlay::Overlay;
use super::program::{InitialProgram, ProgramKind};
use super::route::Provider;
use super::{Broker, Cx};
use crate::attributes::Attributes;
use crate::boot::{self, Boot};
use crate::directories::Directories;
use crate::settings::{self, Timing};
use crate::{BrokerOptions, Effect, Hosted, Input, Module, ModuleSpec, Phase};

const LISTENER: Token = Token(0);
const SIGNALS: Token = Token(1);
const THREADS: Token = Token(2);
const OVERLAY: Token = Token(3);

/// The signals that a broker handles. With `SIGXFSZ` among them, a write past a file's limit is an error like any other.
const TAKEN_SIGNALS: [i32; 9] = {
    use libc::*;
    [
        SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGALRM, SIGUSR1, SIGUSR2, SIGXFSZ,
    ]
};

/// How many times the modules are flushed before the sockets get a turn, when they keep each other busy.
const MAX_ROUNDS: usize = 8;
/// After this long no further round begins, nor a further turn of a guest.
const SLICE: Duration = Duration::from_millis(5);
/// How many turns guests get before the sockets do.
const MAX_GUEST_TURNS: usize = 256;
/// How many messages are routed between two readings of the clock.
const STRIDE: usize = 32;
/// How many strides are taken before the modules are flushed.
const MAX_STRIDES: usize = 1024;

/// Runs a broker with these built-in modules until its end. Call it before the process has other threads.
pub fn run(options: BrokerOptions, specs: &'static [ModuleSpec]) -> Result<BrokerExit, Error> {
    let mut poll = Poll::new()?;
    let (broker, signals) = assemble(options, specs, &poll)?;
    let mut reactor = Reactor::new(broker, None);
    reactor.start()?;
    let mut events = Events::with_capacity(256);
    loop {
        reactor.run_ready_work();
        if reactor.hosted.service.life.stage == Stage::Exit {
            return Ok(reactor.finish());
        }
        match poll.poll(&mut events, reactor.poll_timeout()) {
            Err(error) if error.kind() != io::ErrorKind::Interrupted => return Err(error.into()),
            _ => reactor.on_poll_events(&events, &signals),
        }
    }
}

fn assemble(options: BrokerOptions, specs: &'static [ModuleSpec], poll: &Poll) -> Result<(Broker, SignalQueue), Error> {
    let (registry, now) = (poll.registry(), clock::steady_now());
    let mut attributes = Attributes::new(&options.attributes, specs)?;
    let (config_source, config) = options.read_config(&mut attributes)?;
    settings::check(&config, &attributes, specs)?;
    let timing = Timing::new(&config, &attributes)?;
    let open_files = limits::raise_open_files().ok();
    let mut boot = boot::begin(&config, &mut attributes, options.may_nest)?;
    if boot.rank == Rank::LEADER {
        // The log would not show these: by default only its errors reach the terminal.
        for warning in attributes.warnings().iter().chain(&config.warnings()) {
            let _ = writeln!(io::stderr(), "flux: warning: {warning}");
        }
    }
    let plan = ProgramKind::new(
        options.command,
        boot.rank == Rank::LEADER && attributes.get("broker.rc2_none").is_none(),
    )?;
    let owner = UserId(rustix::process::geteuid().as_raw());
    let directories = Directories::new(boot.rank, owner, boot.shared_file(), &mut attributes)?;
    (options.check_rundir)(directories.run(), boot.rank).map_err(Error::invalid)?;
    let sockets = boot.connect(timing, &mut attributes)?;
    let Boot {
        rank, place, enclosing, ..
    } = boot;
    attributes.set("security.owner", owner);
    attributes.set("broker.starttime", now);

    // A signal ends the bootstrap at once. libzmq's threads block every signal by themselves.
    let signals = SignalQueue::new(&TAKEN_SIGNALS)?;
    registry.register(&mut SourceFd(&signals.as_fd().as_raw_fd()), SIGNALS, Interest::READABLE)?;
    if let Some(sockets) = &sockets {
        sockets.register(registry, OVERLAY)?;
    }
    let uri = attributes.get("local-uri").unwrap_or_default();
    let mut broker = Broker {
        program: InitialProgram::new(plan, uri, directories.bin(), place.enclosing_job, open_files),
        clients: Clients::new(
            registry.try_clone()?,
            Listener::bind(directories.socket(), registry, LISTENER)?,
        ),
        log: BrokerLog::new(rank, &attributes)?,
        modules: Modules::new(Some(Waker::new(registry, THREADS)?)),
        overlay: Overlay::new(
            rank,
            &place.tree,
            sockets.map(|sockets| Box::new(sockets) as _),
            timing,
            now,
        ),
        life: Lifecycle::new(now),
        config: Arc::new(config),
        queue: Default::default(),
        inbox: Default::default(),
        access: Default::default(),
        events: Default::default(),
        groups: Default::default(),
        helpers: Default::default(),
        routes: Default::default(),
        tracer: Default::default(),
        rank,
        owner,
        place,
        directories,
        specs,
        config_source,
        config_changes: Default::default(),
        attributes,
    };
    if let Some(path) = enclosing {
        broker.reach_enclosing(&path)?;
    }
    Ok((broker, signals))
}

pub(super) struct Reactor {
    pub hosted: Hosted<Broker>,
    /// In a simulation, the time.
    pub simulated_time: Option<Timestamp>,
    /// The effects of the broker's own methods that have yet to be applied.
    effects: Vec<Effect>,
}

impl Reactor {
    pub fn new(broker: Broker, simulated_time: Option<Timestamp>) -> Reactor {
        Reactor {
            hosted: Hosted::new(broker),
            simulated_time,
            effects: Vec::new(),
        }
    }

    fn now(&self) -> Timestamp {
        self.simulated_time.unwrap_or_else(clock::steady_now)
    }

    pub fn start(&mut self) -> Result<(), Error> {
        let interface = self.hosted.attach(self.hosted.service.rank);
        for service in interface.services() {
            self.hosted.service.routes.add(service, Provider::Own)?;
        }
        self.hosted.service.modules.own_topics = interface.topics;
        self.hosted
            .handle(Input::Phase(Phase::Start), self.now(), &mut self.effects);
        Ok(())
    }

    pub fn with<T>(&mut self, work: impl FnOnce(&mut Broker, &mut Cx) -> T) -> T {
        let result = self.hosted.with(self.now(), &mut self.effects, work);
        self.apply_effects();
        result
    }

    fn apply_effects(&mut self) {
        while !self.effects.is_empty() {
            let mut effects = mem::take(&mut self.effects);
            let work = |broker: &mut Broker, cx: &mut Cx| broker.apply_effects(ModuleId::OWN, &mut effects, cx);
            self.hosted.with(Timestamp::ZERO, &mut self.effects, work);
        }
    }

    fn on_poll_events(&mut self, events: &Events, signals: &SignalQueue) {
        for event in events {
            match event.token() {
                LISTENER => self.with(Broker::accept),
                THREADS => self.with(Broker::on_thread_events),
                OVERLAY => self.hosted.service.overlay.wake(),
                SIGNALS => {
                    for signal in signals.take_with_senders() {
                        match super::program::warning_in(signal) {
                            Some(signum) => self.with(|broker, cx| broker.on_warning(signum, cx)),
                            None if signal.signum == libc::SIGXFSZ => {}
                            None => self.with(|broker, cx| broker.on_signal(signal.signum, cx)),
                        }
                    }
                }
                _ => self.hosted.service.clients.wake(event),
            }
        }
        self.with(Broker::read_clients);
        self.with(Broker::read_overlay);
    }

    /// Routes messages until none is left, or others should have a turn.
    fn drain(&mut self) {
        self.apply_effects();
        for _ in 0..MAX_STRIDES {
            if self.hosted.service.queue.is_empty() {
                return;
            }
            self.with(|broker, cx| {
                // A built-in method runs before the next message is routed, since it may change where that goes.
                for _ in 0..STRIDE {
                    let Some(message) = broker.queue.pop_front() else {
                        return;
                    };
                    broker.route(message, cx);
                    if broker.inbox.is_some() {
                        return;
                    }
                }
            });
            self.empty_inbox();
        }
    }

    fn empty_inbox(&mut self) {
        if let Some(message) = self.hosted.service.inbox.take() {
            self.hosted
                .handle(Input::Message(message), Timestamp::ZERO, &mut self.effects);
            self.apply_effects();
        }
    }

    /// Does the work that is ready, gives guests their turns, and writes to the connections.
    pub fn run_ready_work(&mut self) {
        let mut now = self.work();
        if self.hosted.service.clients.review_guests(now) {
            let end = now + SLICE;
            for _ in 0..MAX_GUEST_TURNS {
                // A turn is charged with all the work that follows from it, so the queue is emptied before and after.
                let next = self.hosted.service.clients.next_turn();
                let Some((_, guest)) = next.filter(|&(from, _)| from <= now && now < end) else {
                    break;
                };
                self.with(|broker, cx| broker.serve_guest(guest, cx));
                self.empty_inbox();
                let start = mem::replace(&mut now, self.work());
                self.hosted.service.clients.charge(guest, start, now);
            }
        }
        self.with(Broker::write_clients);
    }

    /// Routes the queue and flushes the modules, and returns the time. They are flushed from the last to the first, so
    /// that the store, which is first, finds the writes of all the others in one batch.
    fn work(&mut self) -> Timestamp {
        let mut end = None;
        for _ in 0..MAX_ROUNDS {
            self.drain();
            let (mut last, now) = (usize::MAX, self.now());
            while let Some(place) = self.hosted.service.modules.due_before(last, now) {
                self.with(|broker, cx| broker.flush_module(place, cx));
                self.drain();
                last = place;
            }
            self.hosted.flush(self.now(), &mut self.effects);
            self.drain();
            if !self.hosted.service.modules.has_input() || now >= *end.get_or_insert(now + SLICE) {
                break;
            }
        }
        self.now()
    }

    /// How long the loop may sleep.
    pub fn poll_timeout(&self) -> Option<Duration> {
        let broker = &self.hosted.service;
        if !broker.queue.is_empty()
            || broker.modules.has_input()
            || broker.clients.is_ready()
            || broker.overlay.is_ready()
        {
            return Some(Duration::ZERO);
        }
        let next_turn = broker.clients.next_turn().map(|(from, _)| from);
        let deadline = [broker.modules.deadline(), self.hosted.deadline(), next_turn]
            .into_iter()
            .flatten()
            .min();
        deadline.map(|deadline| deadline.since(self.now()))
    }

    pub fn finish(&mut self) -> BrokerExit {
        self.with(|broker, cx| broker.log.end_shutdown(cx));
        self.run_ready_work();
        self.with(Broker::say_goodbye);
        self.hosted.service.life.ending
    }
}

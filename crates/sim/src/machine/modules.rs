// SPDX-License-Identifier: MPL-2.0
//! The product's modules, each in a wrapper that keeps it from the real world.
//!
//! Work that a broker would do on another thread or in another process becomes a [`Deferred`] for the simulation, which does
//! it at a time of its choosing. One more module, the port, stands for the broker's socket.

use std::any::Any;
use std::cell::RefCell;
use std::mem;
use std::rc::Rc;
use std::sync::{Arc, LazyLock};

use ferroflux_format::{Rank, Timestamp};
use ferroflux_service::{Effect, Input, Interface, Module, ModuleSpec, Placement, Ranks, Setup, Work};
use ferroflux_services::{MODULES, job_list_on, kvs_on};
use ferroflux_store::disk::{Disk, MemoryDisk};
use ferroflux_store::index::MemoryIndex;
use ferroflux_wire::{Error, Hop, Kind, Message, Payload};

use super::disk::Unsynced;
use super::host;
use crate::Defect;
use crate::check::Backfill;
use crate::clients::ClientId;

/// Inputs for one load of a module. It takes them when its broker next has a turn.
pub type Mailbox = Rc<RefCell<Vec<Input>>>;

/// Work that a broker leaves for the simulation.
pub enum Deferred {
    /// Do a module's slow work, and post the outcome. The flag says that it is the store's.
    Work(Mailbox, Work, bool),
    /// Post this to a module that has a thread of its own.
    Cross(Mailbox, Input),
    /// Answer a module's request for something that only a real broker can do.
    Serve(Mailbox, Message),
    /// Hand a client a response.
    Respond(ClientId, Message),
    /// Add a line to the trace.
    Note(String),
    /// End the run, since the state of a module is inconsistent in this way.
    Inconsistent(String),
}

/// The state that the modules of one broker share with the simulation.
pub struct BrokerState {
    pub deferred: Vec<Deferred>,
    /// The requests that clients have sent.
    pub port: Vec<Message>,
    pub disk: MemoryDisk,
    pub backfill: Backfill,
    pub defect: Option<Defect>,
    pub is_traced: bool,
}

pub type Shared = Rc<RefCell<BrokerState>>;

thread_local! {
    /// The state of the broker whose turn it is. A module is built by a plain function, which can be given nothing else.
    static CURRENT: RefCell<Option<Shared>> = const { RefCell::new(None) };
}

/// Runs `turn`, in which a broker may build modules.
pub fn with_shared<T>(shared: &Shared, turn: impl FnOnce() -> T) -> T {
    CURRENT.set(Some(shared.clone()));
    let result = turn();
    CURRENT.set(None);
    result
}

fn current() -> Shared {
    CURRENT.with_borrow(|current| current.clone().expect("modules are built in their broker's turn"))
}

/// The port, which is the last to stop, and the product's modules.
pub fn specs() -> &'static [ModuleSpec] {
    static SPECS: LazyLock<Vec<ModuleSpec>> = LazyLock::new(|| {
        macro_rules! builders {
            ($($index:literal)+) => { [$(build::<$index>),+] };
        }
        let builders = builders!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23);
        let port = ModuleSpec {
            ranks: Ranks::All,
            ..ModuleSpec::new("port", |_| Ok(Box::new(Port(current()))))
        };
        let wrap = |index: usize| ModuleSpec {
            build: builders[index],
            placement: Placement::Loop,
            ..MODULES[index]
        };
        [port].into_iter().chain((0..MODULES.len()).map(wrap)).collect()
    });
    &SPECS
}

fn build<const INDEX: usize>(setup: &Setup) -> Result<Box<dyn Module>, Error> {
    let (spec, shared) = (&MODULES[INDEX], current());
    let disk = || match &*shared.borrow() {
        BrokerState {
            disk,
            defect: Some(Defect::NoSync),
            ..
        } => Arc::new(Unsynced(disk.clone())) as Arc<dyn Disk>,
        BrokerState { disk, .. } => Arc::new(disk.clone()),
    };
    let inner = match spec.name {
        "kvs" => kvs_on(setup, disk()),
        "job-list" => Ok(job_list_on(Box::new(MemoryIndex::default()))),
        _ => (spec.build)(setup),
    }?;
    Ok(Box::new(Wrapper {
        spec,
        inner,
        shared,
        mailbox: Mailbox::default(),
        effects: Vec::new(),
    }))
}

/// The payload of a message that has not left its process, if it is a `T`.
pub fn peek<T: Any>(message: &Message) -> Option<&T> {
    let Payload::Typed(body) = &message.payload else {
        return None;
    };
    (&**body as &dyn Any).downcast_ref()
}

struct Wrapper {
    spec: &'static ModuleSpec,
    inner: Box<dyn Module>,
    shared: Shared,
    mailbox: Mailbox,
    effects: Vec<Effect>,
}

impl Wrapper {
    fn give(&mut self, input: Input, now: Timestamp, effects: &mut Vec<Effect>) {
        if let Input::Message(message) = &input {
            let shared = &mut *self.shared.borrow_mut();
            if self.spec.name == "sched" {
                shared.backfill.see_input(message);
            }
            if shared.is_traced {
                shared
                    .deferred
                    .push(Deferred::Note(format!("{} <- {}", self.spec.name, describe(message))));
            }
        }
        self.inner.handle(input, now, &mut self.effects);
        self.end_step(now, effects);
    }

    /// Checks the module after an input or a flush, and takes out the effects that the simulation carries out.
    fn end_step(&mut self, now: Timestamp, effects: &mut Vec<Effect>) {
        let shared = &mut *self.shared.borrow_mut();
        if let Err(detail) = self.inner.check_invariants() {
            shared
                .deferred
                .push(Deferred::Inconsistent(format!("{}: {detail}", self.spec.name)));
        }
        for effect in self.effects.drain(..) {
            match effect {
                Effect::Work(work) => {
                    shared
                        .deferred
                        .push(Deferred::Work(self.mailbox.clone(), work, self.spec.name == "kvs"));
                }
                Effect::Send(request) if host::is_served(&request) => {
                    shared.deferred.push(Deferred::Serve(self.mailbox.clone(), request));
                }
                Effect::Send(message) if self.spec.name == "sched" => {
                    shared.backfill.see_output(&message, now);
                    effects.push(Effect::Send(message));
                }
                other => effects.push(other),
            }
        }
    }
}

impl Module for Wrapper {
    fn attach(&mut self, rank: Rank) -> Interface {
        self.inner.attach(rank)
    }

    fn handle(&mut self, input: Input, now: Timestamp, effects: &mut Vec<Effect>) {
        match self.spec.placement {
            Placement::Loop => self.give(input, now, effects),
            Placement::Thread => self
                .shared
                .borrow_mut()
                .deferred
                .push(Deferred::Cross(self.mailbox.clone(), input)),
        }
    }

    fn flush(&mut self, now: Timestamp, effects: &mut Vec<Effect>) {
        for input in self.mailbox.take() {
            self.give(input, now, effects);
        }
        self.inner.flush(now, &mut self.effects);
        self.end_step(now, effects);
    }

    fn deadline(&self) -> Option<Timestamp> {
        if self.mailbox.borrow().is_empty() {
            self.inner.deadline()
        } else {
            Some(Timestamp::ZERO)
        }
    }
}

/// Sends the requests of clients. Each has its client's hop already, which its responses bring back.
struct Port(Shared);

impl Module for Port {
    fn attach(&mut self, _: Rank) -> Interface {
        Interface::default()
    }

    fn handle(&mut self, input: Input, _: Timestamp, effects: &mut Vec<Effect>) {
        match input {
            Input::Phase(phase) => effects.push(Effect::Done(phase)),
            Input::Message(mut response) if matches!(response.kind, Kind::Response { .. }) => {
                if let Some(Hop::Client(_, number)) = response.route.pop() {
                    self.0
                        .borrow_mut()
                        .deferred
                        .push(Deferred::Respond(ClientId(number), response));
                }
            }
            _ => {}
        }
    }

    fn flush(&mut self, _: Timestamp, effects: &mut Vec<Effect>) {
        effects.extend(mem::take(&mut self.0.borrow_mut().port).into_iter().map(Effect::Send));
    }

    fn deadline(&self) -> Option<Timestamp> {
        (!self.0.borrow().port.is_empty()).then_some(Timestamp::ZERO)
    }
}

/// A message in one line of a trace.
fn describe(message: &Message) -> String {
    const MOST_CHARACTERS: usize = 600;
    let kind = match message.kind {
        Kind::Request { tag, .. } => format!("request {}", tag.0),
        Kind::Response { tag, error: None } => format!("response {}", tag.0),
        Kind::Response {
            tag,
            error: Some(errno),
        } => format!("response {} errno {}", tag.0, errno.0),
        Kind::Event { .. } | Kind::Control { .. } => "event".into(),
    };
    let payload = host::describe(message).unwrap_or_else(|| {
        let bytes = message.payload.to_bytes().unwrap_or_default();
        String::from_utf8_lossy(&bytes).replace(|it: char| it.is_control() || !it.is_ascii(), " ")
    });
    format!("{} {kind} {:.MOST_CHARACTERS$}", message.topic, payload.trim_end())
}

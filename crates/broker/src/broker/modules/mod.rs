// SPDX-License-Identifier: MPL-2.0
//! The loaded modules (RFC 5): giving them their inputs, and applying their effects.

mod calls;
mod load;
mod methods;
mod outside;
mod threads;

use std::sync::Arc;

pub(super) use calls::{CALL_TIMEOUT, call_each};
use ferroflux_format::Timestamp;
use ferroflux_wire::proto::module::ModuleStatus;
use ferroflux_wire::proto::trace::Direction;
use ferroflux_wire::{Cred, Error, Flags, Hop, Kind, Matchtag, Message, Payload, Target};
pub(super) use methods::methods;
use mio::Waker;
use threads::{ThreadEvent, Threads};

use super::tracking::Callees;
use super::{Broker, Cx};
use crate::{Access, Effect, Input, Module, ModuleSpec, Phase};

/// The number of one load of a module. It is never used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ModuleId(pub u64);

impl ModuleId {
    /// The broker's built-in methods.
    pub const OWN: ModuleId = ModuleId(0);
}

/// A continuation that gets the result of an operation on modules, such as a load or a phase.
pub(super) type OnResult = Box<dyn FnOnce(&mut Broker, Result<(), Error>, &mut Cx)>;

/// Where a module runs.
enum Runner {
    Loop(&'static ModuleSpec, Box<dyn Module>),
    Thread(&'static ModuleSpec, threads::ModuleThread),
    Process(outside::ModuleProcess),
}

struct ModuleSlot {
    id: ModuleId,
    name: Arc<str>,
    runner: Runner,
    /// The arguments that a built-in module was loaded with.
    arguments: Vec<String>,
    status: ModuleStatus,
    topics: Vec<(&'static str, Access)>,
    events: Vec<&'static str>,
    callees: Callees,
    /// It has had input since its last flush.
    dirty: bool,
    last_input: Timestamp,
    debug_flags: i32,
    waiters: Vec<(Phase, OnResult)>,
}

impl ModuleSlot {
    fn spec(&self) -> Option<&'static ModuleSpec> {
        match self.runner {
            Runner::Loop(spec, _) | Runner::Thread(spec, _) => Some(spec),
            Runner::Process(_) => None,
        }
    }

    fn deadline(&self) -> Option<Timestamp> {
        if let Runner::Loop(_, module) = &self.runner {
            module.deadline()
        } else {
            None
        }
    }

    fn is_awaited_in(&self, phase: Phase) -> bool {
        self.waiters.iter().any(|(awaited, _)| *awaited == phase)
    }
}

/// The modules of a broker, in the order in which they start.
pub struct Modules {
    slots: Vec<ModuleSlot>,
    /// The topics of the broker's own methods.
    pub own_topics: Vec<(&'static str, Access)>,
    last_id: ModuleId,
    threads: Threads,
    /// Kept for its allocation.
    spare_effects: Vec<Effect>,
}

impl Modules {
    pub fn new(waker: Option<Waker>) -> Modules {
        Modules {
            slots: Vec::new(),
            own_topics: Vec::new(),
            last_id: ModuleId::OWN,
            threads: Threads::new(waker),
            spare_effects: Vec::new(),
        }
    }

    fn get(&mut self, id: ModuleId) -> Option<&mut ModuleSlot> {
        self.slots.iter_mut().find(|slot| slot.id == id)
    }

    fn ids(&self, wanted: impl Fn(&ModuleSlot) -> bool) -> Vec<ModuleId> {
        self.slots
            .iter()
            .filter(|slot| wanted(slot))
            .map(|slot| slot.id)
            .collect()
    }

    /// When the first timer of a module in the loop is due.
    pub fn deadline(&self) -> Option<Timestamp> {
        self.slots.iter().filter_map(ModuleSlot::deadline).min()
    }

    /// Has every module flushed in this turn of the loop.
    pub fn wake_all(&mut self) {
        for slot in &mut self.slots {
            slot.dirty = true;
        }
    }

    /// Whether a module has had input since its last flush.
    pub fn has_input(&self) -> bool {
        self.slots.iter().any(|slot| slot.dirty)
    }

    /// The index of the last module before `place` that has had input, or whose timer is due.
    pub fn due_before(&self, place: usize, now: Timestamp) -> Option<usize> {
        let is_due = |slot: &ModuleSlot| slot.dirty || slot.deadline().is_some_and(|deadline| deadline <= now);
        self.slots.iter().take(place).rposition(is_due)
    }
}

impl Broker {
    /// Gives an input to a built-in module, if that is still loaded.
    pub(super) fn give(&mut self, id: ModuleId, input: Input, cx: &mut Cx) {
        let Some(slot) = self.modules.slots.iter_mut().find(|slot| slot.id == id) else {
            return;
        };
        slot.dirty = true;
        slot.last_input = cx.now();
        if let Input::Message(message) = &input {
            self.tracer.at_module(&slot.name, Direction::Received, message, cx);
        }
        match &mut slot.runner {
            Runner::Loop(_, module) => {
                let mut effects = std::mem::take(&mut self.modules.spare_effects);
                module.handle(input, cx.now(), &mut effects);
                self.apply_effects(id, &mut effects, cx);
                self.modules.spare_effects = effects;
            }
            Runner::Thread(_, thread) => thread.push(input),
            Runner::Process(_) => {}
        }
    }

    /// Traces a request or response that is about to be routed, if a program that is a module is at one of its ends.
    pub(super) fn trace_programs(&self, message: &Message, cx: &mut Cx) {
        let (at_caller, at_server) = match message.kind {
            Kind::Request { .. } => (Direction::Sent, Direction::Received),
            Kind::Response { .. } => (Direction::Received, Direction::Sent),
            Kind::Event { .. } | Kind::Control { .. } => return,
        };
        let is_passing = matches!(message.kind, Kind::Request { target: Target::Rank(rank), .. } if rank != self.rank);
        for slot in &self.modules.slots {
            let Runner::Process(process) = &slot.runner else {
                continue;
            };
            if message.route.last() == Some(&Hop::Client(self.rank, process.client.0)) {
                self.tracer.at_module(&slot.name, at_caller, message, cx);
            }
            if !is_passing && self.routes.provider(message.service()) == Some(slot.provider()) {
                self.tracer.at_module(&slot.name, at_server, message, cx);
            }
        }
    }

    pub(super) fn give_event(&mut self, event: &Message, cx: &mut Cx) {
        for id in self.modules.ids(|slot| slot.events.contains(&&*event.topic)) {
            self.give(id, Input::Message(event.clone()), cx);
        }
        if event.method() == "stats-clear" && self.modules.slots.iter().any(|slot| *slot.name == *event.service()) {
            let kind = Kind::Request {
                target: Target::Rank(self.rank),
                tag: Matchtag::NONE,
            };
            let request = Message::new(kind, event.topic.clone(), Payload::None);
            self.queue.push_back(Message {
                flags: Flags::NO_RESPONSE,
                cred: event.cred,
                ..request
            });
        }
    }

    pub(super) fn reconfigure_modules(&mut self, cx: &mut Cx) {
        for id in self.modules.ids(|_| true) {
            self.give(id, Input::Config(self.config.clone()), cx);
        }
    }

    /// Ends the batch of the module with this index.
    pub(super) fn flush_module(&mut self, place: usize, cx: &mut Cx) {
        let Some(slot) = self.modules.slots.get_mut(place) else {
            return;
        };
        slot.dirty = false;
        match &mut slot.runner {
            Runner::Loop(_, module) => {
                let (id, mut effects) = (slot.id, std::mem::take(&mut self.modules.spare_effects));
                module.flush(cx.now(), &mut effects);
                self.apply_effects(id, &mut effects, cx);
                self.modules.spare_effects = effects;
            }
            Runner::Thread(_, thread) => thread.flush(),
            Runner::Process(_) => {}
        }
    }

    /// Handles the events that other threads have sent.
    pub(super) fn on_thread_events(&mut self, cx: &mut Cx) {
        for (id, event) in self.modules.threads.events() {
            match event {
                ThreadEvent::Built(result) => self.attach(id, result, cx),
                ThreadEvent::Effects(mut effects) => self.apply_effects(id, &mut effects, cx),
                ThreadEvent::Worked(result) if id == ModuleId::OWN => cx.collect(self, result),
                ThreadEvent::Worked(result) => self.give(id, Input::Worked(result), cx),
            }
        }
    }

    pub(super) fn apply_effects(&mut self, id: ModuleId, effects: &mut Vec<Effect>, cx: &mut Cx) {
        for effect in effects.drain(..) {
            let slot = self.modules.slots.iter_mut().find(|slot| slot.id == id);
            if slot.is_none() && id != ModuleId::OWN {
                continue;
            }
            match effect {
                Effect::Send(mut message) => {
                    if let Some(slot) = &slot {
                        self.tracer.at_module(&slot.name, Direction::Sent, &message, cx);
                    }
                    if message.cred == Cred::UNKNOWN {
                        message.cred = Cred::owner(self.owner);
                    }
                    if matches!(message.kind, Kind::Request { .. }) {
                        message.route.push(Hop::Module(self.rank, id.0));
                        if let Some(slot) = slot {
                            slot.callees.note(&message);
                        }
                    }
                    self.queue.push_back(message);
                }
                Effect::Log(level, text) => {
                    let source = slot.map_or_else(|| "broker".into(), |slot| slot.name.clone());
                    self.write_log(&source, level, text, cx);
                }
                Effect::Work(work) => self.modules.threads.offload(id, work),
                Effect::Done(phase) => self.finish_phase(id, phase, cx),
                Effect::Fail(cause) => self.lose_module(id, Error::invalid(cause), cx),
                Effect::Halt(cause) => self.fail(Error::invalid(cause), cx),
            }
        }
    }
}

// SPDX-License-Identifier: MPL-2.0
//! A service as a broker or a simulation sees it: inputs and the time go in, effects come out (RFC 5).

use std::any::Any;
use std::sync::Arc;

use ferroflux_format::{Rank, Timestamp};
use ferroflux_wire::Message;
use ferroflux_wire::proto::log::Level;

use super::Access;
use crate::Config;

/// A phase of a module's life cycle. The module answers each with [`Effect::Done`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// See [`super::Service::start`].
    Start,
    /// See [`super::Service::quiesce`].
    Quiesce,
    /// See [`super::Service::stop`].
    Stop,
}

/// Slow work that a module wants done on another thread; see [`super::Context::offload`].
pub struct Work(
    pub(super) u64,
    pub(super) Box<dyn FnOnce() -> Box<dyn Any + Send> + Send>,
);

impl Work {
    /// Does the work, on any thread. The module waits for the outcome as [`Input::Worked`].
    pub fn run(self) -> WorkResult {
        WorkResult(self.0, self.1())
    }
}

/// The result of [`Work`].
pub struct WorkResult(pub(super) u64, pub(super) Box<dyn Any + Send>);

/// An input to a module.
pub enum Input {
    /// A request, a response or an event.
    Message(Message),
    /// The next phase of its life cycle begins.
    Phase(Phase),
    /// A new configuration.
    Config(Arc<Config>),
    /// The result of its [`Effect::Work`].
    Worked(WorkResult),
}

/// An action that a module asks its broker to take.
pub enum Effect {
    /// Route this message.
    Send(Message),
    /// Put this in the log.
    Log(Level, String),
    /// Run this on a worker thread.
    Work(Work),
    /// The phase is over.
    Done(Phase),
    /// The module cannot go on, for this reason.
    Fail(String),
    /// The broker must not go on, for this reason.
    Halt(String),
}

/// The topics that a module has registered.
#[derive(Clone, Debug, Default)]
pub struct Interface {
    /// Each request topic, and who may call it.
    pub topics: Vec<(&'static str, Access)>,
    /// The topics of the events that it subscribes to.
    pub events: Vec<&'static str>,
}

impl Interface {
    /// The service name in each topic, with repeats.
    pub fn services(&self) -> impl Iterator<Item = &str> {
        self.topics
            .iter()
            .filter_map(|(topic, _)| topic.split('.').next())
            .filter(|name| *name != "*")
    }
}

/// A running service, with its type erased.
pub trait Module {
    /// Tells the module where it runs, before any input. The topics that it returns never change.
    fn attach(&mut self, rank: Rank) -> Interface;

    /// Handles one input.
    fn handle(&mut self, input: Input, now: Timestamp, effects: &mut Vec<Effect>);

    /// Runs the timers that are due and ends the batch. Called after inputs, and at the deadline.
    fn flush(&mut self, now: Timestamp, effects: &mut Vec<Effect>);

    /// When the next timer is due.
    fn deadline(&self) -> Option<Timestamp>;

    /// See [`super::Service::check_invariants`].
    fn check_invariants(&self) -> Result<(), String> {
        Ok(())
    }
}

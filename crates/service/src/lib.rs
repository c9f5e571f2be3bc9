// SPDX-License-Identifier: MPL-2.0
//! Internal to Ferroflux: the interface that a service is written against.
//!
//! A service is a state machine: it takes a message and the time, and yields messages. It owns no socket, clock or
//! thread and calls no other service directly, so it can be reloaded, replaced by an outside program, or run in a
//! simulation. [`Hosted`] joins a [`Service`] to its [`Methods`] and [`Context`] and makes it a [`Module`], which is
//! all that a broker sees.

mod access;
mod caller;
mod config;
mod context;
mod hosted;
mod methods;
mod module;
pub mod request;
mod shares;
mod spec;
mod tree;

pub use access::{AccessPolicy, GuestLimits, Members};
pub use caller::{CallKey, Caller};
pub use config::Config;
pub use context::{Context, Dispatch, Timer};
use ferroflux_format::clock::ClockStep;
pub use ferroflux_wire::proto::log::Level;
use ferroflux_wire::{Json, Sender};
pub use hosted::Hosted;
pub use methods::{Access, Methods};
pub use module::{Effect, Input, Interface, Module, Outcome, Phase, Work};
pub use spec::{ModuleSpec, Placement, Ranks, Setup};
pub use tree::{Tree, TreeError};

/// Whether a service is through with a phase of its life.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// It is.
    Done,
    /// It will call [`Context::done`].
    Later,
}

/// A service. Only [`Service::methods`] is required.
#[allow(unused_variables)]
pub trait Service: Sized + 'static {
    /// Declares each topic that the service answers, with who may call it.
    fn methods(methods: &mut Methods<Self>);

    /// Starts the service. The next one starts when it is done. Requests may arrive meanwhile.
    fn start(&mut self, cx: &mut Context<Self>) -> Step {
        Step::Done
    }

    /// The instance is ending. Every service still runs, and this one brings its work to rest. A service that is
    /// only being unloaded or reloaded is not asked to.
    fn quiesce(&mut self, cx: &mut Context<Self>) -> Step {
        Step::Done
    }

    /// Stops the service, which is dropped when it is done. Services that started before it still run. Requests that
    /// it leaves open are answered with `ENOSYS`.
    fn stop(&mut self, cx: &mut Context<Self>) -> Step {
        Step::Done
    }

    /// Called once all that was ready has been handled: the place to send one message for a whole batch.
    fn flush(&mut self, cx: &mut Context<Self>) {}

    /// A client or module that had called this service has gone. Its open requests need no answer.
    fn disconnect(&mut self, sender: &Sender, cx: &mut Context<Self>) {}

    /// The configuration has changed. It has passed the check of every [`ModuleSpec`].
    fn reconfigure(&mut self, config: &Config, cx: &mut Context<Self>) {}

    /// The wall clock has jumped. Timers are not affected, but a deadline that is kept as a wall time must move with it.
    fn clock_stepped(&mut self, step: ClockStep, cx: &mut Context<Self>) {}

    /// The answer to `NAME.stats-get`: a JSON object.
    fn stats(&self) -> Json {
        Json::Object(Default::default())
    }

    /// Resets the counters among the statistics, for `NAME.stats-clear`.
    fn clear_stats(&mut self) {}

    /// Recomputes the service's counts and indexes, and says which one differs. Tests and the simulation call it after
    /// every step. A broker never does.
    fn check_invariants(&self) -> Result<(), String> {
        Ok(())
    }
}

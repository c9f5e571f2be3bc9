// SPDX-License-Identifier: MPL-2.0
//! Internal to Ferroflux: the interface that a service is written against.
//!
//! A service is a state machine: it takes a message and the time, and yields messages. It owns no socket, clock or
//! thread and calls no other service directly, so it can be reloaded, replaced by an outside program, or run in a
//! simulation. [`Hosted`] joins a [`Service`] to its [`Methods`] and [`Context`] and makes it a [`Module`], which is
//! all that a broker sees.
//!
//! A [`Gate`] holds requests until the service is ready, [`Context::call_all`] and [`Join`] wait for several results,
//! and [`testkit`] runs a service in a test.

mod access;
mod caller;
mod config;
mod context;
mod gate;
mod hosted;
mod join;
mod methods;
mod module;
pub mod request;
mod shares;
mod spec;
pub mod testkit;
#[cfg(test)]
mod tests;
mod tree;

pub use access::{AccessPolicy, GuestLimits, RoleMembers};
pub use caller::{CallKey, Caller};
pub use config::Config;
pub use context::{Context, Dispatch, Timer};
use ferroflux_format::clock::ClockStep;
pub use ferroflux_wire::proto::log::Level;
use ferroflux_wire::{Json, Sender};
pub use gate::{ClosedGate, Gate, GatedMethods};
pub use hosted::Hosted;
pub use join::Join;
pub use methods::{Access, Methods};
pub use module::{Effect, Input, Interface, Module, Phase, Work, WorkResult};
pub use spec::{ModuleSpec, Placement, Ranks, Setup, is_in_recovery};
pub use tree::{Tree, TreeError};

/// Whether a service has finished a [`Phase`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PhaseStatus {
    /// The phase is finished.
    Done,
    /// The service will call [`Context::done`] when it has finished.
    Later,
}

/// A service. Only [`Service::methods`] is required.
#[allow(unused_variables)]
pub trait Service: Sized + 'static {
    /// Registers each topic that the service answers, with who may call it. A part of a service that has topics of its
    /// own registers them in a function that is also named `methods`.
    fn methods(methods: &mut Methods<Self>);

    /// Starts the service. The next one starts when it is done. Requests may arrive meanwhile.
    fn start(&mut self, cx: &mut Context<Self>) -> PhaseStatus {
        PhaseStatus::Done
    }

    /// The instance is ending. Every service still runs, and this one finishes or saves its work. This is not called
    /// when a service is only unloaded or reloaded.
    fn quiesce(&mut self, cx: &mut Context<Self>) -> PhaseStatus {
        PhaseStatus::Done
    }

    /// Stops the service, which is dropped when it is done. Services that started before it still run. Requests that
    /// it leaves open are answered with `ENOSYS`.
    fn stop(&mut self, cx: &mut Context<Self>) -> PhaseStatus {
        PhaseStatus::Done
    }

    /// Called after each batch of inputs. This is the place to send one message for the whole batch.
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

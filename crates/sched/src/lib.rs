// SPDX-License-Identifier: MPL-2.0
//! Internal to Ferroflux: resource matching and queue policies. Nothing here does I/O or reads a clock.
//!
//! From the bottom up:
//!
//! - `machine` is the resource graph, stored by shape. `free_resources` is the part of it that is free at one moment.
//! - `pattern` is a request in the form that is matched, and `matcher` finds it a place: a `grant`, from which R is
//!   made.
//! - `request` adds constraints, count ranges and the proofs that a job can never run.
//! - `timeline` holds reservations, and `backlog` the jobs that wait.
//! - [`Scheduler`] applies the queue policies to those, and explains its decisions. A [`Trace`] replays a log through
//!   it.

mod arrangement;
mod backlog;
mod bits;
mod free_cells;
mod free_resources;
mod grant;
mod job;
mod machine;
mod matcher;
mod pattern;
mod refusal;
mod replay;
mod request;
mod scheduler;
mod settings;
mod site;
mod timeline;

pub use grant::RestoreError;
pub use job::{Account, AccountShare, SchedJob};
pub use machine::amount_in_words;
pub use refusal::Infeasible;
pub use replay::{ReplayOptions, ReplayReport, Trace, TraceError, TraceJob, Waits};
pub use scheduler::{Decision, GrowError, Scheduler, Start, TypeSupply, WaitCause, WaitDetail};
pub use settings::{Depths, MatchFormat, MatchPolicy, QueuePolicy, SchedSettings, UnknownChoice};

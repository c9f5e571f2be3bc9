// SPDX-License-Identifier: MPL-2.0
//! What a job is to every part of an instance: its states, its events, and the fold from one to the other (RFC 21).
//!
//! The eventlog is the only job state. The job manager, job-list and the commands all read it through [`Fold`], so
//! they cannot disagree.

mod current;
mod event;
mod exception;
mod flags;
mod fold;
mod line;
pub mod object;
mod outcome;
mod state;
mod urgency;

pub use current::with_updates;
pub use event::{Event, JobEvent, Other, Released};
pub use exception::{BadSeverity, Exception, Severity};
pub use flags::{Flags, UnknownFlag};
pub use fold::Fold;
pub use line::{BadEvent, parse_eventlog};
pub use object::Object;
pub use outcome::{Outcome, WaitStatus};
pub use state::{JobResult, State, StateSet, UnknownName};
pub use urgency::{BadUrgency, Priority, Urgency};

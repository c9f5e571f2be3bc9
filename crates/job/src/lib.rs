// SPDX-License-Identifier: MPL-2.0
//! Internal to Ferroflux: the states, events and attempts of a job (RFC 21). It does no I/O and knows no topics.
//!
//! [`JobRecord`] is the one model of a job. The job manager uses it live and at a restart, and job-list and the
//! commands use it to read eventlogs, so they cannot disagree.

mod array;
mod attempt;
mod event;
mod exception;
mod flags;
mod invocation;
mod line;
pub mod object;
mod outcome;
mod record;
mod retry;
mod state;
#[cfg(test)]
mod tests;
mod urgency;
mod usage;

pub use array::{ArrayBounds, BadMaxFails, Element, MaxFails, Membership};
pub use attempt::{Attempt, AttemptId, AttemptNumber, PastAttempt, attempt_key, split_attempt_key};
pub use event::{Event, JobEvent, Other, Released, Resize, ResizeKind};
pub use exception::{BadSeverity, Exception, Severity};
pub use flags::{Flags, UnknownFlag};
pub use invocation::Invocation;
pub use line::{BadEvent, parse_eventlog};
pub use object::Object;
pub use outcome::{Outcome, WaitStatus};
pub use record::{Detail, JobRecord, QueueTimes, RequestParts, Transition};
pub use retry::{NodeFault, Requeue, RequeueCause};
pub use state::{JobResult, State, StateSet, UnknownName};
pub use urgency::{BadUrgency, Priority, Urgency};
pub use usage::Usage;

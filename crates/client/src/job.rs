// SPDX-License-Identifier: MPL-2.0
//! The types in which the [`Client`](crate::Client) speaks of jobs.
//!
//! Run a job, and collect its result:
//!
//! ```
//! use ferroflux_client::Client;
//! use ferroflux_client::job::JobResult;
//! use ferroflux_client::jobspec::{Jobspec, Slots};
//!
//! let mut flux = Client::connect()?;
//! let jobspec = Jobspec::from_command(["/bin/sh", "-c", "echo hello; exit 3"], Slots::default());
//! let id = flux.submit(jobspec, Default::default())?;
//!
//! assert_eq!(flux.job_output(id)?.stdout, b"hello\n");
//! let outcome = flux.job_outcome(id)?;
//! assert_eq!((outcome.result(), outcome.exit_code()), (JobResult::Failed, 3));
//! # Ok::<(), ferroflux_client::Error>(())
//! ```
//!
//! Find a job that waits, and cancel it:
//!
//! ```
//! use ferroflux_client::job::{JobConstraint, JobFilter, JobResult, StateSet, Urgency};
//! use ferroflux_client::jobspec::{Jobspec, Slots};
//! use ferroflux_client::{Client, SubmitOptions};
//!
//! let mut flux = Client::connect()?;
//! let mut jobspec = Jobspec::from_command(["/bin/true"], Slots::default());
//! jobspec.attributes.system.job.name = Some("later".into());
//! let id = flux.submit(jobspec, SubmitOptions { urgency: Urgency::HOLD, ..Default::default() })?;
//! flux.wait_event(id, "priority", None)?;
//!
//! let terms = vec![JobConstraint::States(StateSet::PENDING), JobConstraint::Names(["later".into()].into())];
//! let found = flux.jobs(JobFilter { constraint: JobConstraint::And(terms), ..Default::default() })?;
//! assert_eq!(found.iter().map(|job| job.id).collect::<Vec<_>>(), [id]);
//!
//! flux.cancel_job(id, "not needed")?;
//! flux.wait_event(id, "clean", None)?;
//! assert_eq!(flux.job(id)?.result, Some(JobResult::Canceled));
//! # Ok::<(), ferroflux_client::Error>(())
//! ```

pub use ferroflux_format::{ArrayId, JobId, JobSelector, Timestamp, UserId};
pub use ferroflux_job::{
    ArrayBounds, AttemptNumber, Element, Event, Exception, Flags, JobEvent, JobRecord, JobResult, MaxFails, Outcome,
    PastAttempt, Priority, Requeue, RequeueCause, Severity, State, StateSet, Urgency, Usage, WaitStatus,
};
pub use ferroflux_wire::proto::job_info::{EXEC_LOG, INPUT_LOG, MAIN_LOG, OUTPUT_LOG, RequeueNotice};
pub use ferroflux_wire::proto::job_list::{
    AttemptSpan, Comparison, Counts, JobConstraint, JobFilter, JobInfo, JobStats, Moment, QueueCounts, ResultSet,
    StateCounts, Wanted,
};
pub use ferroflux_wire::proto::job_manager::{
    ArrayInfo, ArrayMember, ArrayTarget, EarlierJob, ListArrays, MemberFilter, MemberStatus, Placement, Tallies,
};

pub use crate::job_log::LogReader;
pub use crate::job_output::{JobOutput, OutputDecoder, OutputItem, TaskOutput};

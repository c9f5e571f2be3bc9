// SPDX-License-Identifier: MPL-2.0
//! The types in which the [`Client`](crate::Client) speaks of jobs.

pub use ferroflux_format::{JobId, Timestamp, UserId};
pub use ferroflux_wire::job::{
    Event, Exception, Flags, JobEvent, JobResult, Outcome, Priority, Severity, State, StateSet, Urgency, WaitStatus,
};
pub use ferroflux_wire::proto::job_info::{EXEC_LOG, INPUT_LOG, MAIN_LOG, OUTPUT_LOG};
pub use ferroflux_wire::proto::job_list::{
    Comparison, Counts, JobConstraint, JobFilter, JobInfo, JobStats, Moment, QueueCounts, ResultSet, StateCounts,
    Wanted,
};

pub use crate::job_log::LogReader;

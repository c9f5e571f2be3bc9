// SPDX-License-Identifier: MPL-2.0
//! Ours: why the scheduler has not been asked for a pending job's resources.

use std::fmt;
use std::sync::Arc;

use ferroflux_format::{JobId, Timestamp};
use serde::{Deserialize, Serialize};

use crate::{json_body, rpc};

/// The reason why a job waits in the job manager. Its `Display` is a short phrase for listings.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Hold {
    /// These dependencies are not met.
    Dependencies(Vec<Arc<str>>),
    /// A plug-in has not given it a priority yet.
    NoPriority,
    /// Its submission, or the end of its last attempt, is not committed yet.
    Uncommitted,
    /// Its priority is zero, usually because its urgency is.
    Held,
    /// Its `--retry-delay` lasts until this time.
    RetryDelay(Timestamp),
    /// Housekeeping after an earlier attempt has not finished.
    PreviousAttempt,
    /// Its queue, or the parent of that, is stopped, perhaps with a reason.
    QueueStopped(Option<Arc<str>>),
    /// Its queue is no longer configured.
    QueueRemoved,
    /// The instance is ending.
    ShuttingDown,
    /// Its time limit would last beyond the instance's end, which is at this time. It is kept for the next start.
    TooLong(Timestamp),
    /// So many jobs of its array may run at once, and others have those turns.
    ArrayLimit(u32),
    /// No scheduler is ready.
    NoScheduler,
    /// The scheduler takes a limited number of requests, and more urgent jobs have them all.
    SchedulerFull,
}

impl fmt::Display for Hold {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Hold::Dependencies(unmet) => write!(f, "depends on {}", unmet.join(", ")),
            Hold::NoPriority => f.write_str("no priority yet"),
            Hold::Uncommitted => f.write_str("being recorded"),
            Hold::Held => f.write_str("held"),
            Hold::RetryDelay(_) => f.write_str("retry delay"),
            Hold::PreviousAttempt => f.write_str("housekeeping after the last attempt"),
            Hold::QueueStopped(None) => f.write_str("queue stopped"),
            Hold::QueueStopped(Some(reason)) => write!(f, "queue stopped: {reason}"),
            Hold::QueueRemoved => f.write_str("queue no longer configured"),
            Hold::ShuttingDown => f.write_str("instance shutting down"),
            Hold::TooLong(_) => f.write_str("limit exceeds the instance's time left"),
            Hold::ArrayLimit(most) => write!(f, "array limited to {most} running"),
            Hold::NoScheduler => f.write_str("no scheduler is loaded"),
            Hold::SchedulerFull => f.write_str("scheduler's queue is full"),
        }
    }
}

/// Asks for the [`Hold`] of each of some jobs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GetHolds {
    /// The jobs.
    pub ids: Vec<JobId>,
}

/// The answer to [`GetHolds`].
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Holds {
    /// In the order of the request. A job is left out if it is not pending, if the scheduler has its request, or if
    /// private mode hides it from the caller.
    pub jobs: Vec<(JobId, Hold)>,
}

json_body!(GetHolds, Holds);
rpc!(GetHolds => Holds, "job-manager.holds");

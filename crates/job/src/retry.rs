// SPDX-License-Identifier: MPL-2.0
//! Why an attempt is followed by another, and whether it may be.

use std::fmt;
use std::sync::Arc;

use ferroflux_format::{Hostlist, Idset, Timestamp};
use serde::{Deserialize, Serialize};

use crate::{AttemptNumber, Exception, JobRecord, Outcome, State, Usage, WaitStatus};

/// Why a job goes back to the queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum RequeueCause {
    /// The attempt failed by itself: a task failed, or it reached its time limit.
    Failure,
    /// No task started, because of a node.
    NodeFault,
    /// A node was lost or failed while tasks were running.
    NodeLost,
    /// The instance shut down, or its allocation ended.
    Shutdown,
    /// The job's user or the instance owner asked for it.
    Request,
}

impl fmt::Display for RequeueCause {
    /// Says what happened to the attempt, as in "attempt 0 lost a node".
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Failure => "failed",
            Self::NodeFault => "could not start on its nodes",
            Self::NodeLost => "lost a node",
            Self::Shutdown => "was stopped by the end of the instance",
            Self::Request => "was requeued on request",
        })
    }
}

/// The context of a `requeue` event, which ends an attempt that another is to follow.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Requeue {
    /// The attempt that has ended.
    pub attempt: AttemptNumber,
    /// Why the job runs again.
    pub cause: RequeueCause,
    /// The status that a `finish` event would have had. An attempt that was never launched has none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub status: Option<WaitStatus>,
    /// The exception that would have ended the job.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub exception: Option<Arc<Exception>>,
    /// The hosts that the attempt had.
    #[serde(default)]
    pub nodelist: Hostlist,
    /// The broker ranks of those hosts.
    #[serde(default)]
    pub ranks: Idset,
    /// How many cores it had on them.
    #[serde(default)]
    pub ncores: u64,
    /// The measured processor time and memory.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub usage: Option<Usage>,
    /// The time before which the next attempt does not ask for resources.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub not_before: Option<Timestamp>,
}

impl Requeue {
    /// How the job would have ended, had this been its last attempt.
    pub fn outcome(&self) -> Outcome {
        Outcome {
            status: self.status,
            exception: self.exception.clone(),
        }
    }
}

/// A failure to launch for which some nodes are, or may be, to blame.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeFault {
    /// The nodes on which the launch failed.
    pub ranks: Idset,
    /// Whether the nodes are certainly at fault. A missing directory, for example, may be the job's own mistake.
    pub is_certain: bool,
    /// Whether it is known that no task of the attempt started on any node.
    pub no_task_started: bool,
}

impl JobRecord {
    /// Whether the job went back to the queue after `attempt`, and was ended there.
    pub fn ended_waiting_after(&self, attempt: AttemptNumber) -> bool {
        let is_latest = self
            .past_attempts()
            .last()
            .is_some_and(|past| past.requeue.attempt == attempt);
        is_latest && self.attempt().is_none() && self.fatal_exception().is_some()
    }

    /// Whether `--retry-on` lets the job retry a failure with this exception or status. Its number of retries is not
    /// considered.
    pub fn retries_failure(&self, exception: Option<&Exception>, status: Option<WaitStatus>) -> bool {
        let Some(causes) = self.request().and_then(|request| request.summary.retry.causes.as_ref()) else {
            return true;
        };
        match exception {
            Some(exception) if exception.kind == Exception::TIMEOUT => causes.timeout,
            Some(exception) if exception.is_out_of_memory() && causes.out_of_memory => true,
            _ => status.is_some_and(|status| causes.exit_codes.contains(status.exit_code().into())),
        }
    }

    /// Whether the present attempt may be followed by another, if it ends for `cause`.
    ///
    /// Attempts that ended because of a node or a shutdown have an allowance of their own, `max_requeues`, so that they
    /// use up none of the user's retries. Beyond that allowance they count as failures. Requeuing by hand uses up
    /// neither.
    pub fn may_requeue(&self, cause: RequeueCause, max_requeues: u16) -> bool {
        if self.state() != State::Run || self.attempt_number() == AttemptNumber::MAX {
            return false;
        }
        let policy = self
            .request()
            .map(|request| request.summary.retry.clone())
            .unwrap_or_default();
        let (mut failed, mut interrupted) = (0_u16, 0_u16);
        for past in self.past_attempts() {
            match past.requeue.cause {
                RequeueCause::Request => {}
                RequeueCause::Failure => failed += 1,
                _ if interrupted < max_requeues => interrupted += 1,
                _ => failed += 1,
            }
        }
        let has_retry = failed < policy.retries;
        match cause {
            RequeueCause::Request => true,
            RequeueCause::Failure => has_retry,
            RequeueCause::NodeFault => interrupted < max_requeues || has_retry,
            RequeueCause::NodeLost | RequeueCause::Shutdown => {
                (policy.requeue && interrupted < max_requeues) || has_retry
            }
        }
    }
}

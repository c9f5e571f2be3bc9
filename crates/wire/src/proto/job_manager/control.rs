// SPDX-License-Identifier: MPL-2.0
//! Requests that act on jobs (RFC 21, 30). Each is answered once the events that it causes are committed.

use ferroflux_format::{Idset, JobId, UserId};
use serde::{Deserialize, Serialize};

use crate::{Empty, Event, json_body, rpc};
use ferroflux_job::{AttemptNumber, Exception, Object, Severity, StateSet, Urgency};

/// Raises an exception on an active job. A guest may raise them on their own jobs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Raise {
    /// The job.
    pub id: JobId,
    /// The exception. Its `userid` becomes the caller's.
    #[serde(flatten)]
    pub exception: Exception,
}

/// Raises an exception on every job of a user that is in one of some states.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RaiseAll {
    /// Only count the jobs.
    pub dry_run: bool,
    /// Whose jobs; [`UserId::UNKNOWN`] is everyone's.
    pub userid: UserId,
    /// The states.
    pub states: StateSet,
    /// The exception's type.
    #[serde(rename = "type")]
    pub kind: String,
    /// The exception's severity.
    pub severity: Severity,
    /// The exception's note.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub note: Option<String>,
}

/// How many jobs a request for many applied to.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Matched {
    /// The jobs that matched.
    pub count: usize,
    /// Those of them on which it failed.
    pub errors: usize,
}

/// Published once an exception on a job that was handed to the execution service is committed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobException {
    /// The job.
    pub id: JobId,
    /// Ours: the attempt that it concerns.
    #[serde(default, skip_serializing_if = "AttemptNumber::is_first")]
    pub attempt: AttemptNumber,
    /// The exception's type.
    #[serde(rename = "type")]
    pub kind: String,
    /// The exception's severity.
    pub severity: Severity,
}

impl Event for JobException {
    const TOPIC: &'static str = "job-exception";
}

/// Sends a signal to the tasks of a running job.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Kill {
    /// The job.
    pub id: JobId,
    /// The signal's number.
    pub signum: i32,
}

/// Sends a signal to every running job of a user.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct KillAll {
    /// Only count the jobs.
    pub dry_run: bool,
    /// Whose jobs; [`UserId::UNKNOWN`] is everyone's.
    pub userid: UserId,
    /// The signal's number.
    pub signum: i32,
}

/// Changes the urgency of a pending job.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct SetUrgency {
    /// The job.
    pub id: JobId,
    /// The new urgency.
    pub urgency: Urgency,
}

/// The answer to [`SetUrgency`].
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct OldUrgency {
    /// The urgency that was replaced.
    pub old_urgency: Urgency,
}

/// Sets keys under the annotation `user` of an active job.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Memo {
    /// The job.
    pub id: JobId,
    /// Leave the eventlog alone, so that the keys are lost at a restart.
    #[serde(default)]
    pub volatile: bool,
    /// The keys. A `null` removes one.
    pub memo: Object,
}

/// Changes the instance's view of an active job's jobspec: all of the changes, or none.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Update {
    /// The job.
    pub id: JobId,
    /// New values, by dotted path.
    pub updates: Object,
}

/// Ours: ends the attempt of a running job, and puts the job back in the queue. A guest may requeue their own jobs.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct RequeueJob {
    /// The job.
    pub id: JobId,
    /// Whether its urgency becomes 0, so that the next attempt waits to be released.
    #[serde(default)]
    pub hold: bool,
}

/// Ours: adds whole nodes to a running job.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Grow {
    /// The job.
    pub id: JobId,
    /// How many more nodes.
    pub nnodes: u32,
}

/// Ours: ends a running job's tasks on some of its nodes, and gives the nodes back.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Shrink {
    /// The job.
    pub id: JobId,
    /// The broker ranks of the nodes.
    pub ranks: Idset,
}

/// The answer to [`Grow`] and [`Shrink`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Resized {
    /// The ranks that were added or removed.
    pub ranks: Idset,
}

/// Removes the oldest inactive jobs and their records.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Purge {
    /// Remove jobs that have been inactive for longer than these seconds. Negative for no such limit.
    pub age_limit: f64,
    /// Remove jobs until only so many are left. Negative for no such limit.
    pub num_limit: i64,
    /// Remove no more than so many with this request.
    pub batch: usize,
    /// Remove them; otherwise only count them.
    pub force: bool,
}

/// Removes one inactive job and its record.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct PurgeId {
    /// The job.
    pub id: JobId,
    /// Remove it; otherwise only say that it could be.
    pub force: bool,
}

/// The answer to [`Purge`] and [`PurgeId`].
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Purged {
    /// How many jobs were removed, or would be.
    pub count: usize,
}

json_body!(
    Raise,
    RaiseAll,
    Matched,
    JobException,
    Kill,
    KillAll,
    SetUrgency,
    OldUrgency,
    Memo,
    Update
);
json_body!(RequeueJob, Grow, Shrink, Resized, Purge, PurgeId, Purged);
rpc!(Raise => Empty, "job-manager.raise");
rpc!(RaiseAll => Matched, "job-manager.raiseall");
rpc!(Kill => Empty, "job-manager.kill");
rpc!(KillAll => Matched, "job-manager.killall");
rpc!(SetUrgency => OldUrgency, "job-manager.urgency");
rpc!(Memo => Empty, "job-manager.memo");
rpc!(Update => Empty, "job-manager.update");
rpc!(RequeueJob => Empty, "job-manager.requeue");
rpc!(Grow => Resized, "job-manager.grow");
rpc!(Shrink => Resized, "job-manager.shrink");
rpc!(Purge => Purged, "job-manager.purge");
rpc!(PurgeId => Purged, "job-manager.purge-id");

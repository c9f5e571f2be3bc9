// SPDX-License-Identifier: MPL-2.0
//! Ours: finding the jobs that a user has submitted before, for `--resume`.
//!
//! One user's commands take turns, so that none submits a job between another's search and its submission. A command
//! sends [`TakeTurn`] until that is granted, searches with [`FindJobs`], submits the missing jobs, each with a
//! [`ResumeTag`], and sends [`EndTurn`].

use ferroflux_format::{ArrayId, JobId};
use ferroflux_jobspec::Fingerprint;
use serde::{Deserialize, Serialize};

use super::{MemberStatus, SubmissionKey};
use crate::{Empty, json_body, rpc};

/// Marks a job as submitted with `--resume`, so that the instance remembers it after a purge.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ResumeTag {
    /// The submitter's turn. The job is refused with `EAGAIN` if another command has taken the turn since.
    pub turn: SubmissionKey,
    /// The work that the job does.
    pub fingerprint: Fingerprint,
}

/// Asks for the caller's turn. It lasts until [`EndTurn`] or a disconnect, and another command may take it after a
/// minute without use.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct TakeTurn {
    /// A random name for the turn.
    pub turn: SubmissionKey,
}

/// The answer to [`TakeTurn`].
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct TurnStatus {
    /// If not, ask again: another command has the turn, or the user's earlier jobs are still being read.
    pub is_granted: bool,
}

/// Lets the user's next command have its turn.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct EndTurn {
    /// The turn.
    pub turn: SubmissionKey,
}

/// Asks for a page of the caller's jobs that have these fingerprints and have not been replaced.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FindJobs {
    /// The caller's turn.
    pub turn: SubmissionKey,
    /// The fingerprints.
    pub fingerprints: Vec<Fingerprint>,
    /// The lowest id that is wanted for the first of them.
    pub from: JobId,
}

/// The answer to [`FindJobs`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FoundJobs {
    /// The jobs, each after the position of its fingerprint in the request, in the order of those.
    pub jobs: Vec<(usize, EarlierJob)>,
    /// Unless the search is complete, the position and the `from` with which it goes on.
    pub next: Option<(usize, JobId)>,
}

/// A job that was submitted before. It may be purged.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct EarlierJob {
    /// Its id.
    pub id: JobId,
    /// How far it has come.
    pub status: MemberStatus,
    /// Its array and its index there.
    pub place: Option<(ArrayId, u32)>,
    /// If it depends on an array, it has waited or will wait for that array's jobs up to this id.
    pub awaited_up_to: JobId,
}

/// Asks which of some jobs of the caller's were submitted or found by `--resume`, or have replaced such a job.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SelectResumed {
    /// The jobs.
    pub ids: Vec<JobId>,
}

/// The answer to [`SelectResumed`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ResumedJobs {
    /// Those jobs.
    pub ids: Vec<JobId>,
}

json_body!(
    TakeTurn,
    TurnStatus,
    EndTurn,
    FindJobs,
    FoundJobs,
    SelectResumed,
    ResumedJobs
);
rpc!(TakeTurn => TurnStatus, "job-manager.resume-begin");
rpc!(FindJobs => FoundJobs, "job-manager.resume-find");
rpc!(SelectResumed => ResumedJobs, "job-manager.resume-select");
rpc!(EndTurn => Empty, "job-manager.resume-end");

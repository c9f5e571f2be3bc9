// SPDX-License-Identifier: MPL-2.0
//! Ours: arrays. `docs/dev/architecture.md` describes the model.
//!
//! A submitter sends [`OpenArray`], then its batches, which all carry the same [`ArraySubmission`], and then
//! [`CloseArray`]. In private mode, the arrays of other users are answered as if they did not exist.

use ferroflux_format::{ArrayId, Idset, JobId, Timestamp, UserId};
use ferroflux_job::{ArrayBounds, JobResult};
use serde::{Deserialize, Serialize};

use super::ResumeTag;
use crate::{Empty, json_body, rpc};

/// Names one submission among all of a user's. The submitter picks it at random, so that it can send batches before it
/// knows the id of a new array.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct SubmissionKey(pub u64);

/// The array that a submission adds its jobs to. An existing one must be the submitter's own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ArrayTarget {
    /// A new array, which exists once it has a job.
    New,
    /// An array whose whole sweep is being submitted again. If this submission is cut short, the array is incomplete.
    Resume(ArrayId),
    /// An array of which some jobs are being replaced. That does not change whether it is complete.
    Rerun(ArrayId),
}

impl ArrayTarget {
    /// The array, unless it is a new one.
    pub fn existing(self) -> Option<ArrayId> {
        match self {
            ArrayTarget::New => None,
            ArrayTarget::Resume(array) | ArrayTarget::Rerun(array) => Some(array),
        }
    }
}

/// One submitter's addition of jobs to an array.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ArraySubmission {
    /// Its name.
    pub key: SubmissionKey,
    /// The array.
    pub target: ArrayTarget,
    /// The bounds of a new array, or the change to those of an existing one.
    #[serde(default)]
    pub bounds: ArrayBounds,
}

/// Where a new job goes. In JSON it is the list of its fields, since a batch has one for each job.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "PlacementFields", into = "PlacementFields")]
pub struct Placement {
    /// Its index in the array of its batch. With `None`, it gets the one above the highest so far.
    pub index: Option<u32>,
    /// The number of its copy.
    pub cc: Option<u32>,
    /// The job that it replaces. If that job is in an array, the new one takes its array and index, whatever the batch
    /// says. The new job is refused with `EALREADY` if the old one is active, has completed, or has been replaced.
    /// Only a resumed job may replace a completed one of an array, whose result is out of date.
    pub replaces: Option<JobId>,
    /// Its fingerprint, if it is submitted with `--resume`.
    pub resume: Option<ResumeTag>,
}

#[derive(Serialize, Deserialize)]
struct PlacementFields(
    Option<u32>,
    Option<u32>,
    Option<JobId>,
    #[serde(default, skip_serializing_if = "Option::is_none")] Option<ResumeTag>,
);

impl From<PlacementFields> for Placement {
    fn from(PlacementFields(index, cc, replaces, resume): PlacementFields) -> Placement {
        Placement {
            index,
            cc,
            replaces,
            resume,
        }
    }
}

impl From<Placement> for PlacementFields {
    fn from(placement: Placement) -> PlacementFields {
        PlacementFields(placement.index, placement.cc, placement.replaces, placement.resume)
    }
}

/// Begins a submission. Its array is *open* until [`CloseArray`], or until the caller disconnects.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(transparent)]
pub struct OpenArray(pub ArraySubmission);

/// Ends a submission, after all its batches have been answered.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct CloseArray {
    /// The submission.
    pub submission: ArraySubmission,
    /// Whether every job of the sweep was submitted and accepted.
    pub is_complete: bool,
}

/// The answer to [`CloseArray`].
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct ClosedArray {
    /// The array, unless it was to be a new one and got no job.
    pub id: Option<ArrayId>,
}

/// Changes the bounds of the array that has or had the job `id`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct SetArrayBounds {
    /// A job of the array.
    pub id: JobId,
    /// The bounds that change.
    #[serde(flatten)]
    pub bounds: ArrayBounds,
}

/// Lists arrays: the active ones and then the others, each latest first. Their sizes do not affect the time it takes.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ListArrays {
    /// Only the arrays that have or had these jobs, in this order. A job in no array is passed over. An array whose
    /// jobs are all purged is listed only in this way.
    pub ids: Option<Vec<JobId>>,
    /// Only the arrays of this user.
    pub userid: Option<UserId>,
    /// Only the arrays that are open or have an active job.
    pub only_active: bool,
    /// The most arrays to list.
    pub max_entries: Option<usize>,
}

/// The answer to [`ListArrays`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ArrayList {
    /// The arrays.
    pub arrays: Vec<ArrayInfo>,
}

/// One array of a listing.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ArrayInfo {
    /// Its id.
    pub id: ArrayId,
    /// Who submitted it.
    pub userid: UserId,
    /// The name of its first job.
    pub name: String,
    /// How many of its jobs have each status.
    pub tallies: Tallies,
    /// Its bounds.
    pub bounds: ArrayBounds,
    /// Whether jobs are still being submitted to it.
    pub is_open: bool,
    /// Whether its whole sweep was submitted and accepted.
    pub is_complete: bool,
    /// Whether it has had more failures than `max_fails` allows.
    pub has_given_up: bool,
    /// When its first job was submitted.
    pub t_submit: Timestamp,
    /// When the first of its jobs got resources.
    pub t_run: Option<Timestamp>,
    /// When its last job ended, unless it is active.
    pub t_inactive: Option<Timestamp>,
    /// The seconds that its active jobs will take, if they end at the rate of those before them.
    pub time_left: Option<f64>,
}

/// How many of an array's jobs have each status. Purged jobs count, and replaced ones do not.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tallies {
    /// The active jobs that have no resources.
    pub pending: u64,
    /// The active jobs that have been given resources.
    pub running: u64,
    /// The jobs that completed.
    pub completed: u64,
    /// The jobs that failed, apart from those that timed out.
    pub failed: u64,
    /// The jobs that timed out.
    pub timeout: u64,
    /// The jobs that were canceled.
    pub canceled: u64,
}

impl Tallies {
    /// The jobs that have not ended.
    pub fn active(&self) -> u64 {
        self.pending + self.running
    }

    /// The jobs that have ended.
    pub fn ended(&self) -> u64 {
        self.completed + self.failed + self.timeout + self.canceled
    }

    /// All jobs.
    pub fn total(&self) -> u64 {
        self.active() + self.ended()
    }
}

/// How far a job of an array has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum MemberStatus {
    /// It is active, and has no resources.
    Pending,
    /// It is active, and has been given resources.
    Running,
    /// It has completed.
    Completed,
    /// It has failed.
    Failed,
    /// It has timed out.
    Timeout,
    /// It was canceled.
    Canceled,
}

impl MemberStatus {
    /// The statuses of a job that has not ended.
    pub const ACTIVE: [MemberStatus; 2] = [MemberStatus::Pending, MemberStatus::Running];
    /// The statuses of a job that another may replace.
    pub const UNSUCCESSFUL: [MemberStatus; 3] = [MemberStatus::Failed, MemberStatus::Timeout, MemberStatus::Canceled];

    /// Whether the job has not ended.
    pub fn is_active(self) -> bool {
        MemberStatus::ACTIVE.contains(&self)
    }
}

impl From<JobResult> for MemberStatus {
    fn from(result: JobResult) -> MemberStatus {
        match result {
            JobResult::Completed => MemberStatus::Completed,
            JobResult::Failed => MemberStatus::Failed,
            JobResult::Timeout => MemberStatus::Timeout,
            JobResult::Canceled => MemberStatus::Canceled,
        }
    }
}

/// Chooses among the jobs of an array. The default takes all that are not purged.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct MemberFilter {
    /// Only the jobs with these indices.
    pub indices: Option<Idset>,
    /// Only the jobs with these statuses.
    pub statuses: Option<Vec<MemberStatus>>,
    /// Also the jobs whose records are purged.
    pub with_purged: bool,
    /// Also the jobs that were [left out](LeaveOut), whose indices are still taken.
    pub with_left_out: bool,
}

/// Asks for a page of the jobs of the array that has or had the job `id`. A job in no array is answered as an array of
/// one, with the index 0. It fails with `ENOENT` if the job is unknown.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GetMembers {
    /// A job of the array.
    pub id: JobId,
    /// The jobs that are wanted.
    #[serde(default)]
    pub filter: MemberFilter,
    /// The lowest index of the page: 0, or the `next` of the page before.
    #[serde(default)]
    pub from: u32,
}

/// The answer to [`GetMembers`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MemberPage {
    /// The array, unless the job is in none.
    pub array: Option<ArrayId>,
    /// The jobs, by index. A page that is not the last may have none.
    pub members: Vec<ArrayMember>,
    /// The index at which the next page begins, unless this is the last.
    pub next: Option<u32>,
}

/// One job of an array.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ArrayMember {
    /// Its index.
    pub index: u32,
    /// Its id.
    pub id: JobId,
    /// How far it has come.
    pub status: MemberStatus,
    /// Whether its record is purged.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_purged: bool,
}

/// Takes jobs of the caller's that ended without completing out of their arrays' tallies and pages, since their sweep no
/// longer has them. Other jobs are passed over. A job that replaces one of them counts again.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LeaveOut {
    /// The jobs.
    pub ids: Vec<JobId>,
}

/// Asks which of some jobs have been replaced.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GetReplacements {
    /// The jobs.
    pub ids: Vec<JobId>,
}

/// The answer to [`GetReplacements`].
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Replacements {
    /// Each job that has been replaced, and the latest job in its place.
    pub jobs: Vec<(JobId, JobId)>,
    /// The jobs that have been [left out](LeaveOut), with none in their place.
    pub left_out: Vec<JobId>,
}

json_body!(
    OpenArray,
    CloseArray,
    ClosedArray,
    SetArrayBounds,
    ListArrays,
    ArrayList
);
json_body!(GetMembers, MemberPage, LeaveOut, GetReplacements, Replacements);
rpc!(OpenArray => Empty, "job-manager.array-open");
rpc!(CloseArray => ClosedArray, "job-manager.array-close");
rpc!(SetArrayBounds => Empty, "job-manager.array-bounds");
rpc!(LeaveOut => Empty, "job-manager.array-leave-out");
rpc!(ListArrays => ArrayList, "job-manager.array-list");
rpc!(GetMembers => MemberPage, "job-manager.array-members");
rpc!(GetReplacements => Replacements, "job-manager.replacements");

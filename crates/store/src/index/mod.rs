// SPDX-License-Identifier: MPL-2.0
//! The index of inactive jobs, which answers listings without reading eventlogs.
//!
//! It is a cache: everything in it can be rebuilt from the jobs' records in the KVS, so it may lag behind them, and
//! one that is damaged or of another version is thrown away.

mod memory;
mod sqlite;

use ferroflux_format::{JobId, Timestamp, UserId};
use ferroflux_job::JobResult;
use ferroflux_wire::proto::job_list::{JobInfo, ResultSet};
pub use memory::MemoryIndex;
pub use sqlite::SqliteIndex;

/// Why the index could not be used.
#[derive(Debug, thiserror::Error)]
pub enum IndexError {
    /// Its content is wrong. It must be cleared and filled again.
    #[error("the job index is damaged: {0}")]
    Damaged(String),
    /// It can't be read or written just now, as when the disk is full.
    #[error("the job index is unavailable: {0}")]
    Unavailable(String),
}

/// A job's place in the index: by when it became inactive, then by id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct IndexPosition {
    /// When it became inactive.
    pub ended: Timestamp,
    /// Its id.
    pub id: JobId,
}

impl IndexPosition {
    /// After every job.
    pub const END: IndexPosition = IndexPosition {
        ended: Timestamp::MAX,
        id: JobId::ANY,
    };

    /// The place of `job`.
    pub fn of(job: &JobInfo) -> Self {
        IndexPosition {
            ended: job.t_inactive.unwrap_or(job.t_submit),
            id: job.id,
        }
    }
}

/// A search from later jobs to earlier ones.
#[derive(Clone, Copy, Debug)]
pub struct IndexQuery {
    /// Only jobs before this place.
    pub before: IndexPosition,
    /// Only jobs that became inactive after this time.
    pub since: Timestamp,
    /// Only this user's jobs.
    pub userid: Option<UserId>,
    /// Only jobs with these results.
    pub results: ResultSet,
    /// No more than this many.
    pub limit: usize,
}

/// Takes the id, queue and result of a job.
pub type ResultVisitor<'a> = &'a mut dyn FnMut(JobId, Option<&str>, JobResult);

/// A set of inactive jobs. A change that fails changes nothing.
pub trait JobIndex {
    /// Adds jobs. One that is there already is replaced.
    fn insert(&mut self, jobs: &mut dyn Iterator<Item = &JobInfo>) -> Result<(), IndexError>;

    /// Removes those of `ids` that are there, and gives their space back.
    fn remove(&mut self, ids: &[JobId]) -> Result<(), IndexError>;

    /// Removes every job, even if the index is damaged.
    fn clear(&mut self) -> Result<(), IndexError>;

    /// The job with this id.
    fn get(&mut self, id: JobId) -> Result<Option<JobInfo>, IndexError>;

    /// The latest jobs that `query` admits, latest first.
    fn latest(&mut self, query: &IndexQuery) -> Result<Vec<JobInfo>, IndexError>;

    /// Shows every job to `visitor`, in no particular order.
    fn for_each_result(&mut self, visitor: ResultVisitor<'_>) -> Result<(), IndexError>;
}

fn result_of(job: &JobInfo) -> JobResult {
    job.result.unwrap_or(JobResult::Failed)
}

#[cfg(test)]
mod tests;

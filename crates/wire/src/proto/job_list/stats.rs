// SPDX-License-Identifier: MPL-2.0
//! `job-list.job-stats`: how many jobs are in each state and have each result, overall and for each queue.

use std::ops::AddAssign;

use serde::{Deserialize, Serialize};

use crate::{empty_body, json_body, rpc};
use ferroflux_job::{JobResult, State};

empty_body! {
    /// Asks for the counts. As a stream, it gets them again whenever they have changed.
    GetJobStats
}

/// How many jobs are in each state. Purged jobs are in none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct StateCounts {
    /// In DEPEND.
    pub depend: u64,
    /// In PRIORITY.
    pub priority: u64,
    /// In SCHED.
    pub sched: u64,
    /// In RUN.
    pub run: u64,
    /// In CLEANUP.
    pub cleanup: u64,
    /// Inactive.
    pub inactive: u64,
    /// In any of these.
    pub total: u64,
}

/// The counts of an instance or of one queue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counts {
    /// By state.
    pub job_states: StateCounts,
    /// Inactive jobs that completed.
    pub successful: u64,
    /// Inactive jobs that failed, other than by cancellation or their time limit.
    pub failed: u64,
    /// Inactive jobs that were canceled.
    pub canceled: u64,
    /// Inactive jobs that reached their time limit.
    pub timeout: u64,
    /// Jobs that were purged since the service started.
    pub inactive_purged: u64,
}

impl Counts {
    /// How many jobs wait.
    pub fn pending(&self) -> u64 {
        self.job_states.depend + self.job_states.priority + self.job_states.sched
    }

    /// How many jobs run or clean up.
    pub fn running(&self) -> u64 {
        self.job_states.run + self.job_states.cleanup
    }

    /// How many inactive jobs did not complete, for any reason.
    pub fn unsuccessful(&self) -> u64 {
        self.failed + self.canceled + self.timeout
    }

    /// Counts `change` more jobs, or fewer, that are in `state` and have `result`.
    pub fn adjust(&mut self, state: State, result: Option<JobResult>, change: i64) {
        let states = &mut self.job_states;
        let of_state = match state {
            State::New => return,
            State::Depend => &mut states.depend,
            State::Priority => &mut states.priority,
            State::Sched => &mut states.sched,
            State::Run => &mut states.run,
            State::Cleanup => &mut states.cleanup,
            State::Inactive => &mut states.inactive,
        };
        let of_result = result.map(|result| match result {
            JobResult::Completed => &mut self.successful,
            JobResult::Failed => &mut self.failed,
            JobResult::Canceled => &mut self.canceled,
            JobResult::Timeout => &mut self.timeout,
        });
        for count in [of_state, &mut states.total].into_iter().chain(of_result) {
            *count = count.saturating_add_signed(change);
        }
    }
}

impl AddAssign for Counts {
    fn add_assign(&mut self, other: Counts) {
        macro_rules! add {
            ($($($field:ident).+),*) => { $(self.$($field).+ += other.$($field).+;)* };
        }
        add!(
            job_states.depend,
            job_states.priority,
            job_states.sched,
            job_states.run,
            job_states.cleanup
        );
        add!(
            job_states.inactive,
            job_states.total,
            successful,
            failed,
            canceled,
            timeout,
            inactive_purged
        );
    }
}

/// The counts of a named queue.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct QueueCounts {
    /// The queue.
    pub name: String,
    /// Its counts.
    #[serde(flatten)]
    pub counts: Counts,
}

/// The response to [`GetJobStats`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct JobStats {
    /// The counts of the whole instance.
    #[serde(flatten)]
    pub all: Counts,
    /// The counts of each queue that has had a job.
    pub queues: Vec<QueueCounts>,
}

json_body!(JobStats);
rpc!(GetJobStats => either JobStats, "job-list.job-stats");

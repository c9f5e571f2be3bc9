// SPDX-License-Identifier: MPL-2.0
//! Questions to the job manager that change nothing.

use std::collections::BTreeMap;

use ferroflux_format::{Idset, JobId, Timestamp};
use ferroflux_resource::ResourceSet;
use serde::{Deserialize, Serialize};

use crate::{Empty, empty_body, json_body, rpc};

/// Asks for some of the caller's jobs, of which the most recently submitted has index 0.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobHistoryQuery {
    /// Which, as a Python slice such as `[:1]`.
    pub slice: String,
}

/// The answer to [`JobHistoryQuery`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Ids {
    /// The jobs.
    pub jobs: Vec<JobId>,
}

empty_body! {
    /// Asks for the job manager's statistics.
    GetStats,
    /// Asks which resources jobs and housekeeping hold.
    GetAllocated,
}

/// The answer to [`GetAllocated`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Allocated {
    /// The resources that the scheduler has not had back, without a `scheduling` key.
    pub allocated: ResourceSet,
}

/// The answer to [`GetStats`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Stats {
    /// Jobs that are not yet inactive.
    pub active_jobs: usize,
    /// Inactive jobs that have not been purged.
    pub inactive_jobs: usize,
    /// The largest id so far.
    pub max_jobid: JobId,
    /// The streams of events.
    pub journal: JournalStats,
    /// Housekeeping.
    pub housekeeping: HousekeepingStats,
}

/// Part of [`Stats`].
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct JournalStats {
    /// How many streams are open.
    pub listeners: usize,
    /// How many events have been committed since the job manager started.
    pub events: u64,
}

/// Part of [`Stats`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HousekeepingStats {
    /// The runs that are under way, by the id of the job that it follows.
    pub running: BTreeMap<String, HousekeepingRun>,
    /// How it is configured.
    pub config: HousekeepingConfig,
}

/// Housekeeping after one job.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HousekeepingRun {
    /// When it began.
    pub t_start: Timestamp,
    /// The ranks on which it has not finished.
    pub pending: Idset,
    /// The ranks that the scheduler has not had back.
    pub allocated: Idset,
}

/// Part of [`HousekeepingStats`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HousekeepingConfig {
    /// Seconds from the first rank's end until finished ranks are given back; negative to wait for all.
    #[serde(rename = "release-after")]
    pub release_after: f64,
    /// The command; empty for none.
    pub command: String,
}

/// Signals housekeeping commands.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HousekeepingKill {
    /// The signal's number.
    pub signum: i32,
    /// Only those that follow this job.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub id: Option<JobId>,
    /// Only those on these ranks.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ranks: Option<Idset>,
}

json_body!(JobHistoryQuery, Ids, Stats, Allocated, HousekeepingKill);
rpc!(JobHistoryQuery => Ids, "job-manager.history.get");
rpc!(GetStats => Stats, "job-manager.stats-get");
rpc!(HousekeepingKill => Empty, "job-manager.housekeeping-kill");
rpc!(GetAllocated => Allocated, "job-manager.resource-status");

// SPDX-License-Identifier: MPL-2.0
//! The data that `flux top` fetches for one update. The cost does not grow with the number of jobs.

use ferroflux_client::{Client, Errno, Error};
use ferroflux_format::Timestamp;
use ferroflux_job::{State, StateSet};
use ferroflux_resource::ResourceSet;
use ferroflux_wire::proto::job_list::{Counts, JobConstraint, JobFilter, Wanted};
use ferroflux_wire::proto::job_manager::{ListArrays, QueueList, QueueState, QueueStatus};
use ferroflux_wire::proto::resource::SchedStatusGet;

use crate::listing::arrays::ArrayRow;
use crate::listing::row::JobRow;

/// The most jobs that are fetched of those that run, wait or have ended.
pub const MOST_JOBS: usize = 500;

/// The most arrays that have a line.
pub const MOST_ARRAYS: usize = 5;

/// Which jobs and resources to show.
#[derive(Clone, Default)]
pub struct TopQuery {
    pub queue: Option<String>,
    /// The jobs that have ended, and not the active ones.
    pub ended: bool,
}

pub struct QueueSummary {
    /// None for the anonymous queue.
    pub name: Option<String>,
    pub state: QueueState,
    pub counts: Counts,
}

/// The use of one kind of resource.
pub struct UsageGauge {
    pub name: &'static str,
    pub total: usize,
    pub used: usize,
    /// Neither used nor usable.
    pub down: usize,
}

pub struct Snapshot {
    pub query: TopQuery,
    pub time: Timestamp,
    pub gauges: [UsageGauge; 3],
    pub counts: Counts,
    pub queues: Vec<QueueSummary>,
    /// The latest arrays, with one more than is shown. An array has no queue, so the view of one queue has none.
    pub arrays: Vec<ArrayRow>,
    /// Running jobs come first, so that a long queue does not hide them.
    pub jobs: Vec<JobRow>,
}

impl Snapshot {
    pub fn fetch(flux: &mut Client, query: &TopQuery) -> Result<Snapshot, Error> {
        let (stats, names) = (flux.job_stats()?, flux.call(&QueueList)?.queues);
        let mut queues = Vec::new();
        for name in if names.is_empty() {
            vec![None]
        } else {
            names.into_iter().map(Some).collect()
        } {
            let named = stats.queues.iter().find(|queue| Some(&queue.name) == name.as_ref());
            let counts = if name.is_none() {
                stats.all
            } else {
                named.map(|queue| queue.counts).unwrap_or_default()
            };
            queues.push(QueueSummary {
                state: flux.call(&QueueStatus { name: name.clone() })?,
                name,
                counts,
            });
        }
        let missing = |name| Error::not_found(format_args!("there is no queue named {name:?}"));
        let find = |name| {
            queues
                .iter()
                .find(|queue| queue.name.as_ref() == Some(name))
                .ok_or_else(|| missing(name))
        };
        let chosen = query.queue.as_ref().map(find).transpose()?;
        let (counts, gauges) = (chosen.map_or(stats.all, |queue| queue.counts), gauges(flux, chosen)?);
        let (time, jobs) = (Timestamp::now(), Vec::new());
        let mut snapshot = Snapshot {
            query: query.clone(),
            time,
            gauges,
            counts,
            queues,
            arrays: arrays(flux, query, time)?,
            jobs,
        };
        let kinds = if query.ended {
            &[StateSet(State::Inactive as u32)][..]
        } else {
            &[StateSet::RUNNING, StateSet::PENDING]
        };
        for &states in kinds {
            let in_queue = query.queue.clone().map(|name| JobConstraint::Queues([name].into()));
            let constraint = JobConstraint::And(in_queue.into_iter().chain([JobConstraint::States(states)]).collect());
            let filter = JobFilter {
                max_entries: MOST_JOBS,
                since: Timestamp::ZERO,
                constraint,
            };
            snapshot.jobs.extend(
                flux.fetch_jobs(Wanted::Filter(filter), true)?
                    .into_iter()
                    .map(JobRow::from),
            );
        }
        for row in &mut snapshot.jobs {
            row.now = time;
        }
        Ok(snapshot)
    }
}

fn arrays(flux: &mut Client, query: &TopQuery, now: Timestamp) -> Result<Vec<ArrayRow>, Error> {
    if query.queue.is_some() {
        return Ok(Vec::new());
    }
    let request = ListArrays {
        only_active: !query.ended,
        max_entries: Some(MOST_ARRAYS + 1),
        ..ListArrays::default()
    };
    match flux.arrays(&request) {
        // flux-core has no arrays.
        Err(error) if error.errno == Errno::ENOSYS => Ok(Vec::new()),
        arrays => Ok(arrays?.into_iter().map(|array| ArrayRow { array, now }).collect()),
    }
}

/// The use of the resources of a queue, or of all.
fn gauges(flux: &mut Client, queue: Option<&QueueSummary>) -> Result<[UsageGauge; 3], Error> {
    let status = flux.call(&SchedStatusGet)?;
    let mut all = status.all.without_scheduling();
    if let Some(name) = queue.and_then(|queue| queue.name.as_deref()) {
        let policies = flux.queue_policies()?;
        all = all.restrict(
            &policies
                .queue(Some(name))
                .map_err(Error::not_found)?
                .requires
                .matching(&all),
        );
    }
    let (used, down) = (all.intersection(&status.allocated), all.intersection(&status.down));
    // A node counts as used if any of it is.
    let down = [down.without(used.ranks()), down.difference(&used)];
    let gauge = |name, count: fn(&ResourceSet) -> usize, down| UsageGauge {
        name,
        total: count(&all),
        used: count(&used),
        down: count(down),
    };
    Ok([
        gauge("nodes", ResourceSet::node_count, &down[0]),
        gauge("cores", ResourceSet::core_count, &down[1]),
        gauge("gpus", ResourceSet::gpu_count, &down[1]),
    ])
}

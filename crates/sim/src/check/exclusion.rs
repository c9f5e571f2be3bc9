// SPDX-License-Identifier: MPL-2.0
//! No job starts twice, and no core is held by two jobs: neither on the nodes, nor in the records.

use std::collections::BTreeSet;

use ferroflux_format::{JobId, Rank, Timestamp};
use ferroflux_job::{Event, Released};

use super::record::Job;
use super::{Promise, Violation};
use crate::history::{History, Task};

/// Checks a task that is about to start on a node, where the jobs `living` have tasks.
pub fn may_start(
    history: &History,
    living: &BTreeSet<JobId>,
    job: JobId,
    rank: Rank,
    task: &Task,
) -> Result<(), Violation> {
    let is_moved = || history.tasks_of(job).next().is_some_and(|first| first.ranks != task.ranks);
    if history.tasks.contains_key(&(job, rank)) || is_moved() {
        let detail = format!("task {} of job {job} starts again, on rank {rank}", task.number);
        return Err(Violation::new(Promise::OneStart, detail));
    }
    match living.iter().find(|other| !history.tasks[&(**other, rank)].cores.is_disjoint(&task.cores)) {
        Some(other) => {
            let detail = format!("job {job} starts on a core of rank {rank} on which job {other} still runs");
            Err(Violation::new(Promise::OneHolder, detail))
        }
        None => Ok(()),
    }
}

pub fn records(jobs: &[Job]) -> Result<(), Violation> {
    for (index, job) in jobs.iter().enumerate() {
        let count = |name| job.events.iter().filter(|event| event.event.name() == name).count();
        if let Some(name) = ["alloc", "start", "finish"].into_iter().find(|name| count(*name) > 1) {
            return Err(Violation::new(Promise::OneStart, format_args!("job {} has two {name} events", job.id)));
        }
        for other in &jobs[..index] {
            if other.script == job.script {
                let detail = format!("one submission has become the jobs {} and {}", other.id, job.id);
                return Err(Violation::new(Promise::OneStart, detail));
            }
            if let Some(rank) = job.resources.ranks().ranks().find(|&rank| share(job, other, rank)) {
                let detail = format!("jobs {} and {} were given a core of rank {rank} at once", other.id, job.id);
                return Err(Violation::new(Promise::OneHolder, detail));
            }
        }
    }
    Ok(())
}

fn share(one: &Job, other: &Job, rank: Rank) -> bool {
    let (Some(ours), Some(theirs)) = (one.resources.children(rank), other.resources.children(rank)) else {
        return false;
    };
    let begins_within = |one: &Job, other: &Job| one.time_of("alloc") < Some(given_back(other, rank));
    !ours.cores.is_disjoint(&theirs.cores) && begins_within(one, other) && begins_within(other, one)
}

fn given_back(job: &Job, rank: Rank) -> Timestamp {
    let frees = |event: &Event| match event {
        Event::Release { ranks: Released::Ranks(ranks), is_final: false } => ranks.contains(rank.0),
        other => *other == Event::Free,
    };
    job.events.iter().find(|event| frees(&event.event)).map_or(Timestamp::MAX, |event| event.timestamp)
}

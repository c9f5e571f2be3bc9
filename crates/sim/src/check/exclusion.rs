// SPDX-License-Identifier: MPL-2.0
//! No attempt starts twice, no two attempts of a job overlap, and no core is held by two attempts. Each is checked on
//! the nodes, and again in the records.

use std::collections::BTreeSet;

use ferroflux_format::{Rank, Timestamp};
use ferroflux_job::{AttemptId, Event, Released};

use super::record::{Attempt, Job};
use super::{Promise, Violation};
use crate::history::{History, Task};

/// Checks a task that is about to start on a node, where the attempts `living` have tasks.
pub fn may_start(
    history: &History,
    living: &BTreeSet<AttemptId>,
    id: AttemptId,
    rank: Rank,
    task: &Task,
) -> Result<(), Violation> {
    let is_moved = || {
        history
            .tasks_of(id)
            .next()
            .is_some_and(|first| first.ranks != task.ranks)
    };
    if history.tasks.contains_key(&(id, rank)) || is_moved() {
        let detail = format!("task {} of job {id} starts again, on rank {rank}", task.number);
        return Err(Violation::new(Promise::OneStart, detail));
    }
    may_run(history, id, rank)?;
    match living
        .iter()
        .find(|other| !history.tasks[&(**other, rank)].cores.is_disjoint(&task.cores))
    {
        Some(other) => {
            let detail = format!("job {id} starts on a core of rank {rank} on which job {other} still runs");
            Err(Violation::new(Promise::OneHolder, detail))
        }
        None => Ok(()),
    }
}

/// Checks a task that is about to start, or to go on after a pause. A paused task of an earlier attempt is no overlap.
pub fn may_run(history: &History, id: AttemptId, rank: Rank) -> Result<(), Violation> {
    for (&(other, other_rank), task) in history.tasks_of_job(id.job) {
        let is_running = task.ended.is_none() && task.paused_since.is_none();
        if other.number > id.number || (other.number < id.number && is_running) {
            let detail = format!("job {id} runs on rank {rank}, beside or after job {other} on rank {other_rank}");
            return Err(Violation::new(Promise::NoOverlap, detail));
        }
    }
    Ok(())
}

pub fn records(jobs: &[Job]) -> Result<(), Violation> {
    for (index, job) in jobs.iter().enumerate() {
        if let Some(other) = jobs[..index].iter().find(|other| other.script == job.script) {
            let detail = format!("one submission has become the jobs {} and {}", other.id, job.id);
            return Err(Violation::new(Promise::OneStart, detail));
        }
    }
    let attempts: Vec<_> = jobs.iter().flat_map(|job| &job.attempts).collect();
    for (index, attempt) in attempts.iter().enumerate() {
        for names in [&["alloc"][..], &["start"], &["finish", "requeue"]] {
            if attempt
                .events
                .iter()
                .filter(|event| names.contains(&event.event.name()))
                .count()
                > 1
            {
                let detail = format!("job {} has two of the events {names:?}", attempt.id);
                return Err(Violation::new(Promise::OneStart, detail));
            }
        }
        for other in &attempts[..index] {
            if let Some(rank) = attempt
                .resources
                .ranks()
                .ranks()
                .find(|&rank| share(attempt, other, rank))
            {
                let detail = format!(
                    "jobs {} and {} were given a core of rank {rank} at once",
                    other.id, attempt.id
                );
                return Err(Violation::new(Promise::OneHolder, detail));
            }
        }
    }
    Ok(())
}

fn share(one: &Attempt, other: &Attempt, rank: Rank) -> bool {
    let (Some(ours), Some(theirs)) = (one.resources.children(rank), other.resources.children(rank)) else {
        return false;
    };
    !ours.cores.is_disjoint(&theirs.cores)
        && one.began() < given_back(other, rank)
        && other.began() < given_back(one, rank)
}

fn given_back(attempt: &Attempt, rank: Rank) -> Timestamp {
    let frees = |event: &Event| match event {
        Event::Release {
            ranks: Released::Ranks(ranks),
            is_final: false,
        } => ranks.contains(rank.0),
        other => *other == Event::Free,
    };
    attempt
        .events
        .iter()
        .find(|event| frees(&event.event))
        .map_or(Timestamp::MAX, |event| event.timestamp)
}

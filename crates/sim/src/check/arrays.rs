// SPDX-License-Identifier: MPL-2.0
//! An array keeps within its bounds, its dependents wait for all of it, and no job is replaced wrongly or twice.

use std::collections::BTreeMap;

use ferroflux_format::{JobId, Timestamp};
use ferroflux_job::{Element, Event, JobRecord, JobResult, MaxFails, Membership};
use ferroflux_wire::proto::job_manager::Tallies;

use super::record::{self, Job};
use super::{Promise, Violation};
use crate::history::History;

pub fn records(jobs: &[Job], history: &mut History) -> Result<(), Violation> {
    let elements: Vec<&Job> = jobs.iter().filter(|job| element(job).is_some()).collect();
    let broken = |promise| move |cause: String| Violation::new(promise, cause);
    let replaced = replacements(jobs, history).map_err(broken(Promise::Reruns))?;
    throttle(&elements, history).map_err(broken(Promise::Bounds))?;
    cancellations(&elements, history).map_err(broken(Promise::Bounds))?;
    dependents(jobs, &elements, history).map_err(broken(Promise::Bounds))?;
    tallies(&elements, &replaced, history).map_err(broken(Promise::Durability))
}

fn membership(job: &Job) -> Option<Membership> {
    match &job.events.first()?.event {
        Event::Submit { membership, .. } => membership.as_deref().copied(),
        _ => None,
    }
}

fn element(job: &Job) -> Option<Element> {
    membership(job)?.element
}

fn submitted(job: &Job) -> Timestamp {
    job.events[0].timestamp
}

fn ended(job: &Job) -> Timestamp {
    record::time_of(&job.events, "clean").unwrap_or(Timestamp::MAX)
}

fn result(job: &Job) -> JobResult {
    let mut record = JobRecord::default();
    for event in &job.events {
        record.apply(event);
    }
    record.outcome().result()
}

/// Returns the job that has replaced each old one.
fn replacements(jobs: &[Job], history: &mut History) -> Result<BTreeMap<JobId, JobId>, String> {
    let mut replaced = BTreeMap::new();
    for job in jobs {
        let Some(id) = membership(job).and_then(|membership| membership.replaces) else {
            continue;
        };
        if let Some(other) = replaced.insert(id, job.id) {
            return Err(format!("job {id} is replaced by both {other} and {}", job.id));
        }
        let old = jobs
            .iter()
            .find(|old| old.id == id)
            .ok_or_else(|| format!("job {id} is lost"))?;
        if ended(old) > submitted(job) || result(old) == JobResult::Completed {
            return Err(format!(
                "job {id} was active or had completed when {} replaced it",
                job.id
            ));
        }
        if element(old) != element(job) {
            return Err(format!("job {} has not taken the place of {id}", job.id));
        }
        history.mark("job replaced");
    }
    Ok(replaced)
}

/// No attempt is given resources while as many others hold some as the limit allows.
fn throttle(elements: &[&Job], history: &mut History) -> Result<(), String> {
    let attempts: Vec<_> = elements.iter().flat_map(|job| &job.attempts).collect();
    for attempt in &attempts {
        let time = attempt.began();
        let first = history.campaign.bounds.max_running.unwrap_or(u32::MAX);
        let limit = match history.campaign.change {
            Some((limit, Some(answered))) if answered < time => limit,
            Some((limit, _)) => limit.max(first),
            None => first,
        };
        let running = attempts
            .iter()
            .filter(|other| (other.began()..other.ended()).contains(&time))
            .count();
        if running > limit as usize {
            return Err(format!(
                "with job {}, {running} jobs run under max-running={limit}",
                attempt.id
            ));
        }
        if running == limit as usize {
            history.mark("array at its limit");
        }
    }
    Ok(())
}

/// A job is canceled for `max-fails` only after that many failures. Such a cancel is then added to those of users, so
/// that the other checkers accept it.
fn cancellations(elements: &[&Job], history: &mut History) -> Result<(), String> {
    let has_failed = |job: &Job| matches!(result(job), JobResult::Failed | JobResult::Timeout);
    for job in elements {
        for (time, _) in record::exceptions(&job.events).filter(|(_, exception)| exception.note.contains("max-fails")) {
            let failures = elements
                .iter()
                .filter(|job| has_failed(job) && ended(job) <= time)
                .count() as u64;
            if !matches!(history.campaign.bounds.max_fails, Some(MaxFails::Count(most)) if failures > most) {
                return Err(format!("job {} is canceled after only {failures} failures", job.id));
            }
            history.cancels.entry(job.id).or_insert(false);
            history.mark("array given up");
        }
    }
    Ok(())
}

/// A job that waits for the array is released only when every job that the array has by then is over.
fn dependents(jobs: &[Job], elements: &[&Job], history: &mut History) -> Result<(), String> {
    for job in jobs {
        let waits = history.scripts[job.script.0].after_array.is_some();
        let Some(time) = record::time_of(&job.events, "dependency-remove").filter(|_| waits) else {
            continue;
        };
        if let Some(active) = elements
            .iter()
            .find(|other| submitted(other) < time && time < ended(other))
        {
            return Err(format!(
                "job {} is released while job {} of its array is active",
                job.id, active.id
            ));
        }
        history.mark("array awaited");
    }
    Ok(())
}

/// The one array that is listed has the results of the jobs that were not replaced, each with an index of its own.
fn tallies(elements: &[&Job], replaced: &BTreeMap<JobId, JobId>, history: &History) -> Result<(), String> {
    let (mut recorded, mut by_index) = (BTreeMap::<_, Tallies>::new(), BTreeMap::new());
    for job in elements.iter().filter(|job| !replaced.contains_key(&job.id)) {
        let Some(Element { array, index, .. }) = element(job) else {
            continue;
        };
        if let Some(other) = by_index.insert(index, job.id) {
            return Err(format!("the jobs {other} and {} have the index {index}", job.id));
        }
        let tallies = recorded.entry(array).or_default();
        match result(job) {
            JobResult::Completed => tallies.completed += 1,
            JobResult::Failed => tallies.failed += 1,
            JobResult::Timeout => tallies.timeout += 1,
            JobResult::Canceled => tallies.canceled += 1,
        }
    }
    let listed: BTreeMap<_, _> = history
        .campaign
        .listed
        .iter()
        .map(|array| (array.id, array.tallies))
        .collect();
    if listed != recorded || listed.len() > 1 {
        return Err(format!(
            "the arrays are listed as {listed:?}, but their jobs give {recorded:?}"
        ));
    }
    Ok(())
}

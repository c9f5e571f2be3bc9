// SPDX-License-Identifier: MPL-2.0
//! Checks that an acknowledged write is kept, and that any other is kept whole or not at all.

use std::fmt::Display;

use ferroflux_job::{Exception, JobRecord, RequeueCause};

use super::record::{self, Job, Records, StoredJob};
use super::{Promise, Violation};
use crate::history::History;

fn broken(detail: impl Display) -> Violation {
    Violation::new(Promise::Durability, detail)
}

pub fn commits(records: &Records, history: &History) -> Result<(), Violation> {
    let log = String::from_utf8_lossy(&records.commit_log);
    for (number, value) in (0..).zip(&records.commits) {
        let text = u32::to_string(&number);
        match (value, log.lines().filter(|line| *line == text).count()) {
            (None, 0) if history.answered_commits.contains(&number) => {
                return Err(broken(format_args!("commit {number} was answered, and is lost")));
            }
            (None, 0) => {}
            (Some(value), 1) if *value == text => {}
            (_, lines) => {
                return Err(broken(format_args!(
                    "commit {number} has left {value:?} and {lines} lines"
                )));
            }
        }
    }
    Ok(())
}

/// Checks a job that was accepted, ran or is listed, and gives its record.
pub fn job(stored: &StoredJob, history: &History) -> Result<Job, Violation> {
    let id = stored.id;
    let job = stored
        .parse()
        .map_err(|cause| broken(format_args!("job {id} is lost: {cause}")))?;
    let mut scripts = history
        .accepted
        .get(&id)
        .into_iter()
        .chain(history.tasks_of_job(id).map(|(_, task)| &task.script));
    if scripts.any(|script| *script != job.script) {
        return Err(broken(format_args!("the id {id} has gone to another job")));
    }
    let is_canceled = record::exceptions(&job.events).any(|(_, exception)| exception.kind == Exception::CANCEL);
    if history.cancels.get(&id) == Some(&true) && !is_canceled {
        return Err(broken(format_args!("the cancel of job {id} was answered, and is lost")));
    }
    let is_requeued = record::exceptions(&job.events).any(|(_, it)| it.requeue == Some(RequeueCause::Request))
        || job.attempts.iter().any(|attempt| attempt.requeue().is_some());
    if history.requeues.get(&id) == Some(&true) && !is_requeued && !is_canceled {
        return Err(broken(format_args!(
            "the requeue of job {id} was answered, and is lost"
        )));
    }
    if record::time_of(&job.events, "clean").is_none() {
        return Err(Violation::new(
            Promise::Progress,
            format_args!("job {id} has not ended, and is forgotten"),
        ));
    }
    let mut record = JobRecord::default();
    for event in &job.events {
        record.apply(event);
    }
    let recorded = (Some(record.outcome().result()), job.attempts.len());
    let listed = stored
        .listed
        .as_ref()
        .map(|info| (info.result, info.attempts.unwrap_or(0) as usize));
    if listed != Some(recorded) {
        return Err(broken(format_args!(
            "job {id} has the result and attempts {recorded:?}, but is listed {listed:?}"
        )));
    }
    Ok(job)
}

// SPDX-License-Identifier: MPL-2.0
//! What was acknowledged is kept. What was not is kept whole or not at all.

use std::fmt::Display;

use ferroflux_job::{Exception, JobRecord};

use super::record::{Job, Records, Stored};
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
            (_, lines) => return Err(broken(format_args!("commit {number} has left {value:?} and {lines} lines"))),
        }
    }
    Ok(())
}

/// Checks a job that was accepted, ran or is listed, and gives its record.
pub fn job(stored: &Stored, history: &History) -> Result<Job, Violation> {
    let id = stored.id;
    let job = stored.parse().map_err(|cause| broken(format_args!("job {id} is lost: {cause}")))?;
    let mut scripts = history.accepted.get(&id).into_iter().chain(history.tasks_of(id).map(|task| &task.script));
    if scripts.any(|script| *script != job.script) {
        return Err(broken(format_args!("the id {id} has gone to another job")));
    }
    let is_canceled = job.exceptions().any(|(_, exception)| exception.kind == Exception::CANCEL);
    if history.cancels.get(&id) == Some(&true) && !is_canceled {
        return Err(broken(format_args!("the cancel of job {id} was answered, and is lost")));
    }
    if job.time_of("clean").is_none() {
        return Err(Violation::new(Promise::Progress, format_args!("job {id} has not ended, and is forgotten")));
    }
    let mut record = JobRecord::default();
    for event in &job.events {
        record.apply(event);
    }
    match (record.outcome().result(), stored.listed) {
        (result, Some(listed)) if listed == result => Ok(job),
        (result, listed) => Err(broken(format_args!("job {id} is {result:?}, and is listed as {listed:?}"))),
    }
}

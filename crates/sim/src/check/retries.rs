// SPDX-License-Identifier: MPL-2.0
//! A job runs again exactly when its options, its user or a faulty node call for that, and the listing counts it.

use ferroflux_format::Timestamp;
use ferroflux_job::{Exception, RequeueCause, WaitStatus};

use super::record::{self, Attempt, Job};
use super::{Promise, Violation};
use crate::history::History;
use crate::plan::{MAX_REQUEUES, NODE_FAULT, Script};

pub fn job(job: &Job, history: &mut History) -> Result<(), Violation> {
    let broken = |cause| Violation::new(Promise::Retries, format_args!("job {}: {cause}", job.id));
    let script = history.scripts[job.script.0];
    let mut allowance = Allowance {
        retries: script.retries,
        requeues: MAX_REQUEUES,
    };
    for (index, attempt) in job.attempts.iter().enumerate() {
        let next = job.attempts.get(index + 1);
        let Some((time, requeue)) = attempt.requeue() else {
            if next.is_some() {
                return Err(broken(format!(
                    "attempt {index} has no requeue event, and another follows"
                )));
            }
            return check_last(job, attempt, &script, &allowance, history).map_err(broken);
        };
        if requeue.attempt != attempt.id.number {
            return Err(broken(format!(
                "attempt {index} ends with the requeue event of attempt {}",
                requeue.attempt
            )));
        }
        check_cause(attempt, requeue.cause, &script, history).map_err(broken)?;
        if !allowance.take(requeue.cause, &script) {
            return Err(broken(format!(
                "attempt {index} is requeued for {:?} beyond its limits",
                requeue.cause
            )));
        }
        match next {
            Some(next) if requeue.cause == RequeueCause::Failure && next.began() < time + script.retry_delay => {
                return Err(broken(format!(
                    "the attempt after {index} does not wait for the retry delay"
                )));
            }
            Some(_) => history.mark(mark_of(requeue.cause)),
            None if has_fatal_exception(job, time) => history.mark("job ended between attempts"),
            None => return Err(broken(format!("attempt {index} is requeued, and none follows"))),
        }
    }
    Ok(())
}

/// How many more attempts a job may be given.
#[derive(Clone, Copy)]
struct Allowance {
    retries: u16,
    requeues: u16,
}

impl Allowance {
    /// Uses up one attempt, and says whether there was one.
    fn take(&mut self, cause: RequeueCause, script: &Script) -> bool {
        let left = match cause {
            RequeueCause::Request => return true,
            RequeueCause::NodeFault if self.requeues > 0 => &mut self.requeues,
            RequeueCause::NodeLost | RequeueCause::Shutdown if script.may_requeue() && self.requeues > 0 => {
                &mut self.requeues
            }
            _ => &mut self.retries,
        };
        let had_one = *left > 0;
        *left = left.saturating_sub(1);
        had_one
    }
}

/// Whether an exception of the attempt had a real cause is for the checker of survival to say.
fn check_cause(attempt: &Attempt, cause: RequeueCause, script: &Script, history: &History) -> Result<(), String> {
    let is_true = match cause {
        RequeueCause::Request => history.requeues.contains_key(&attempt.id.job),
        RequeueCause::NodeFault => history.tasks_of(attempt.id).next().is_none(),
        RequeueCause::NodeLost | RequeueCause::Shutdown => attempt.ending_exception().is_some(),
        RequeueCause::Failure => attempt.ending_exception().is_some() || script.exit_code_of(attempt.id.number) != 0,
    };
    if is_true {
        Ok(())
    } else {
        Err(format!(
            "attempt {} is requeued for {cause:?}, untruly",
            attempt.id.number
        ))
    }
}

/// A job that has failed must have had no attempt left, unless it was canceled.
fn check_last(job: &Job, last: &Attempt, script: &Script, left: &Allowance, history: &History) -> Result<(), String> {
    let exception = last.ending_exception();
    if history.cancels.contains_key(&job.id) || (exception.is_none() && last.status() == Some(WaitStatus::SUCCESS)) {
        return Ok(());
    }
    // Without an option, the tasks on a lost node are not paused, so the job can't safely run again even by hand.
    if !script.may_requeue() && history.requeues.contains_key(&job.id) && exception.is_some() {
        return Ok(());
    }
    let cause = match exception {
        None => RequeueCause::Failure,
        Some(exception) if exception.kind == Exception::TIMEOUT => RequeueCause::Failure,
        // If the host died before it could report the fault, nothing proves that no task started.
        Some(exception)
            if exception.note.contains(NODE_FAULT)
                && history.has_failed_everywhere(last.id, last.resources.ranks()) =>
        {
            RequeueCause::NodeFault
        }
        Some(_) => RequeueCause::NodeLost,
    };
    if left.clone().take(cause, script) {
        return Err(format!(
            "attempt {} has ended for {cause:?}, and is not requeued",
            last.id.number
        ));
    }
    Ok(())
}

fn has_fatal_exception(job: &Job, since: Timestamp) -> bool {
    record::exceptions(&job.events).any(|(time, exception)| time >= since && exception.is_fatal())
}

fn mark_of(cause: RequeueCause) -> &'static str {
    match cause {
        RequeueCause::Failure => "job retried",
        RequeueCause::NodeFault => "job requeued for a faulty node",
        RequeueCause::NodeLost => "job requeued for a lost node",
        RequeueCause::Shutdown => "job requeued for a shutdown",
        RequeueCause::Request => "job requeued by hand",
    }
}

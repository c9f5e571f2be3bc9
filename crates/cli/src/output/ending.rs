// SPDX-License-Identifier: MPL-2.0
//! Descriptions of how a job ended.

use ferroflux_job::{Outcome, Requeue, WaitStatus};
use ferroflux_sys::signal;

/// The description of the signal that killed a task, if one did. A job shell reports that as an exit code of 128 plus
/// the signal.
pub fn signal_of(status: WaitStatus) -> Option<String> {
    signal::description(i32::from(status.exit_code()) - 128)
}

/// Such as `exited with exit code 139 (Segmentation fault)`.
pub fn status(status: WaitStatus) -> String {
    signal_of(status).map_or_else(|| status.to_string(), |signal| format!("{status} ({signal})"))
}

/// The exception that ended a job, or else the status of its tasks.
pub fn outcome(outcome: &Outcome) -> String {
    match (&outcome.exception, outcome.status) {
        (None, Some(tasks)) => format!("task(s) {}", status(tasks)),
        _ => outcome.to_string(),
    }
}

/// Describes an attempt after which the job went back to the queue, as in `failed: task(s) exited with exit code 3`.
pub fn requeue(requeue: &Requeue) -> String {
    let how = requeue.outcome();
    if how == Outcome::default() { requeue.cause.to_string() } else { format!("{}: {}", requeue.cause, outcome(&how)) }
}

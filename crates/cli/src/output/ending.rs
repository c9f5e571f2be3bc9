// SPDX-License-Identifier: MPL-2.0
//! Descriptions of how a job ended.

use ferroflux_job::{Outcome, Requeue, RequeueCause, WaitStatus};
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
    let cause = requeue.cause;
    match (requeue.exception.as_deref(), requeue.status) {
        _ if cause == RequeueCause::Request => cause.to_string(),
        (Some(exception), _) if exception.note.is_empty() => format!("{cause}: {}", exception.kind),
        (Some(exception), _) => format!("{cause}: {} ({})", exception.note, exception.kind),
        (None, Some(tasks)) => format!("{cause}: task(s) {}", status(tasks)),
        (None, None) => cause.to_string(),
    }
}

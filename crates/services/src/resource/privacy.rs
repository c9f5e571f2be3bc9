// SPDX-License-Identifier: MPL-2.0
//! Hides from guests the details of jobs in the reason for a drain.
//!
//! A reason that an administrator wrote is public. One that a service wrote names a job, and may quote a root script's
//! error about that job's files. Reasons are stored as text, also by earlier releases, so they are told by their form.

use ferroflux_format::eventlog::Entry;
use ferroflux_wire::Json;

/// How each reason that is about a job begins, and what a guest sees in its place.
const ABOUT_A_JOB: [(&str, &str); 6] = [
    ("prolog of job ", "a prolog failed"),
    ("epilog of job ", "an epilog failed"),
    ("housekeeping of job ", "housekeeping failed"),
    ("launch of job ", "a job could not start"),
    ("jobs fail at once: ", "jobs fail at once"),
    ("unkillable user processes for job ", "unkillable user processes"),
];

/// Replaces a reason that is about a job with its public form.
pub fn redact_reason(reason: &mut String) {
    if let Some((_, public)) = ABOUT_A_JOB.iter().find(|(start, _)| reason.starts_with(start)) {
        *reason = (*public).to_owned();
    }
}

/// Does the same to the reason of an event, if it has one.
pub fn redact_event(event: &mut Entry) {
    if let Some(Json::String(reason)) = event.context.get_mut("reason") {
        redact_reason(reason);
    }
}

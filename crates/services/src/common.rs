// SPDX-License-Identifier: MPL-2.0
//! What several services say in the same way.

use ferroflux_format::{JobId, Timestamp};
use ferroflux_wire::Error;

/// The error for a guest who names a job that is not theirs.
pub fn anothers_job(id: JobId) -> Error {
    Error::denied(format_args!("job {id} belongs to another user"))
}

/// Reads a time for which zero stands for none, as it does in messages and events.
pub fn unless_zero(time: Timestamp) -> Option<Timestamp> {
    Some(time).filter(|time| *time != Timestamp::ZERO)
}

// SPDX-License-Identifier: MPL-2.0
//! Helpers that several services share.

use ferroflux_format::{JobId, Timestamp, UserId};
use ferroflux_wire::{Cred, Error};

/// Checks that a caller may act on the job `id` of `user`.
///
/// `absent` gives the error that the caller would get if there were no such job. In private mode they get that one, so
/// that they can't find the jobs of others by trying ids.
pub fn check_job_access(cred: Cred, id: JobId, user: UserId, absent: fn(JobId) -> Error) -> Result<(), Error> {
    if cred.acts_for(user) {
        Ok(())
    } else if cred.is_confined() {
        Err(absent(id))
    } else {
        Err(Error::denied(format_args!("job {id} belongs to another user")))
    }
}

/// Reads a time for which zero stands for none, as it does in messages and events.
pub fn unless_zero(time: Timestamp) -> Option<Timestamp> {
    Some(time).filter(|time| *time != Timestamp::ZERO)
}

// SPDX-License-Identifier: MPL-2.0
//! How many active jobs a guest may have, and how much they may make the job manager keep of them.
//!
//! A job counts for its jobspec without the environment, and for each request by which its user adds to its eventlog or
//! its annotations. A restart forgets the latter.

use ferroflux_format::{JobId, UserId, size};
use ferroflux_service::{Caller, GuestLimits};
use ferroflux_wire::{Errno, Error, Rpc};
use rustc_hash::FxHashMap;

use super::JobManager;

/// What an event takes besides the request that made it.
const EVENT_BYTES: u64 = 128;

/// The most that a guest may add to one job, since every reader of its keys goes through its eventlog.
const MAX_ADDED: u64 = 1 << 20;

/// A request up to this size may end jobs whatever the guest has used.
const BRIEF_BYTES: u64 = 1 << 10;

#[derive(Default)]
struct Usage {
    /// The bytes of each job's jobspec, and those that were added.
    jobs: FxHashMap<JobId, (u64, u64)>,
    bytes: u64,
}

/// The active jobs of each user but the instance owner.
#[derive(Default)]
pub(super) struct Quotas(FxHashMap<UserId, Usage>);

fn too_much_data(limits: &GuestLimits) -> Error {
    let most = size::format(limits.job_data);
    Error::new(Errno::EDQUOT, format_args!("a guest's active jobs may take {most} in all (access.limits.job-data)"))
}

impl JobManager {
    /// Checks that a user may have one more job, whose jobspec has this size.
    pub(super) fn check_quota(&self, user: UserId, bytes: usize) -> Result<(), Error> {
        if user == self.owner {
            return Ok(());
        }
        let limits = &self.settings.guest_limits;
        let (jobs, used) = self.quotas.0.get(&user).map_or((0, 0), |usage| (usage.jobs.len(), usage.bytes));
        if jobs >= limits.jobs {
            let cause = format_args!("a guest may have {} active jobs (access.limits.jobs)", limits.jobs);
            return Err(Error::new(Errno::EDQUOT, cause));
        }
        if used + bytes as u64 > limits.job_data { Err(too_much_data(limits)) } else { Ok(()) }
    }

    /// Counts a job that has become active.
    pub(super) fn count_job(&mut self, id: JobId, user: UserId, bytes: usize) {
        if user != self.owner {
            let usage = self.quotas.0.entry(user).or_default();
            usage.jobs.insert(id, (bytes as u64, 0));
            usage.bytes += bytes as u64;
        }
    }

    /// Counts a job no more.
    pub(super) fn discount_job(&mut self, id: JobId, user: UserId) {
        let Some(usage) = self.quotas.0.get_mut(&user) else { return };
        usage.bytes -= usage.jobs.remove(&id).map_or(0, |(jobspec, added)| jobspec + added);
        if usage.jobs.is_empty() {
            self.quotas.0.remove(&user);
        }
    }

    /// Counts a request that adds an event to each of some jobs of the caller's, if it is a guest's.
    pub(super) fn charge<R: Rpc>(&mut self, ids: &[JobId], caller: &Caller<R>, is_fatal: bool) -> Result<(), Error> {
        let Some(bytes) = caller.guest_size().map(|size| size as u64 + EVENT_BYTES) else { return Ok(()) };
        let Some(usage) = self.quotas.0.get_mut(&caller.cred().userid) else { return Ok(()) };
        let is_ended = |id: &JobId| self.jobs.get(id).is_none_or(|job| job.fold.outcome.exception.is_some());
        if is_fatal && bytes <= BRIEF_BYTES && !ids.iter().all(is_ended) {
            return Ok(());
        }
        if usage.bytes + bytes * ids.len() as u64 > self.settings.guest_limits.job_data {
            return Err(too_much_data(&self.settings.guest_limits));
        }
        if let Some(id) = ids.iter().find(|id| usage.jobs.get(id).is_some_and(|(_, added)| added + bytes > MAX_ADDED)) {
            let most = size::format(MAX_ADDED);
            return Err(Error::new(Errno::EDQUOT, format_args!("a guest may add {most} to the record of job {id}")));
        }
        for id in ids {
            if let Some((_, added)) = usage.jobs.get_mut(id) {
                *added += bytes;
                usage.bytes += bytes;
            }
        }
        Ok(())
    }
}

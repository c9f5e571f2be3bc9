// SPDX-License-Identifier: MPL-2.0
//! Enforces the limits on jobs: a queue's on the size and the duration of each, and a guest's on the number and the
//! data of their active jobs. The service `kvs` enforces the limits on a guest's output and namespace writes.
//!
//! A job's data is its jobspec without the environment, plus each request by which its user adds to its eventlog or its
//! annotations. A restart forgets those additions.
//!
//! # Adding a limit
//!
//! The setting is a field of [`GuestLimits`], which [`UserLimits`] already gets. A count for each user is a field of
//! [`UserTotals`], which [`UserLimits::on_transition`] keeps. The instance owner is not counted. Describe the key in
//! `docs/admin/security.md`.
//!
//! A limit that refuses a job is a check in [`UserLimits::check_submission`].
//!
//! A limit that makes a job wait is also a reason in [`hold`](super::hold). A hold only keeps a job from asking for
//! resources, and the scheduler may grant all requests that it has at once. So a limit on running jobs must count the
//! user's jobs that have asked, as well as those that run:
//!
//! - Requests are made and withdrawn in `review_request`, without an event. Count them there.
//! - A job that has asked already must keep its request, and not count against itself.
//! - When the count falls, the user's next job must be advanced. Add an [`Action`](super::lifecycle::Action) that
//!   queues it in `to_advance`, and have `notify_parts` pass this part the actions, as it does for dependencies.

use ferroflux_format::{JobId, UserId, size};
use ferroflux_jobspec::Demand;
use ferroflux_jobspec::policy::Policies;
use ferroflux_service::{Caller, GuestLimits};
use ferroflux_wire::proto::job_manager::NewJob;
use ferroflux_wire::{Errno, Error, Rpc};
use rustc_hash::FxHashMap;

use super::jobs::{Job, JobChange, Jobs};
use super::{JobManager, ManagerSettings, access, check_count};

/// The bytes that a guest is charged for an event, on top of the size of the request that made it.
const EVENT_BYTES: u64 = 128;

/// The most that a guest may add to one job, since every reader of its keys goes through its eventlog.
const MAX_ADDED: u64 = 1 << 20;

/// A request up to this size may cancel jobs even if the guest is at the limit.
const SMALL_REQUEST_BYTES: u64 = 1 << 10;

/// The sums over the active jobs of one user.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct UserTotals {
    jobs: usize,
    bytes: u64,
}

pub(super) struct UserLimits {
    owner: UserId,
    guest_limits: GuestLimits,
    /// The totals of each guest that has active jobs. The limits on guests do not apply to the instance owner.
    users: FxHashMap<UserId, UserTotals>,
    /// The bytes that a guest has added to a job, for the jobs that have any.
    added: FxHashMap<JobId, u64>,
}

/// Checks a request against the limits of its queue.
pub(super) fn check_queue_limits(policies: &Policies, demand: &Demand) -> Result<(), Error> {
    let queue = policies.queue(demand.queue.as_deref()).map_err(Error::invalid)?;
    queue.limits.check(demand).map_err(|excess| match &demand.queue {
        Some(name) => Error::invalid(format_args!("queue {name}: {excess}")),
        None => Error::invalid(excess),
    })
}

/// Checks that a guest may give a job more attempts than it was submitted with. Each is as good as a new job, so the
/// queue must still take one of that size and length from that user.
pub(super) fn check_more_attempts(manager: &JobManager, user: UserId, demand: &Demand) -> Result<(), Error> {
    access::check_queue(manager, user, demand.queue.as_deref())
        .and_then(|()| check_queue_limits(&manager.settings.policies, demand))
        .map_err(|error| error.context("the job may have no more attempts"))
}

impl UserLimits {
    pub fn new(owner: UserId, settings: &ManagerSettings) -> UserLimits {
        UserLimits {
            owner,
            guest_limits: settings.guest_limits,
            users: FxHashMap::default(),
            added: FxHashMap::default(),
        }
    }

    pub fn configure(&mut self, settings: &ManagerSettings) {
        self.guest_limits = settings.guest_limits;
    }

    pub fn on_transition(&mut self, job: &Job, change: JobChange) {
        if job.userid() == self.owner {
            return;
        }
        match change {
            JobChange::Added => {
                let totals = self.users.entry(job.userid()).or_default();
                totals.jobs += 1;
                totals.bytes += job.jobspec_size();
            }
            JobChange::Retired | JobChange::RolledBack => {
                let totals = self.users.entry(job.userid()).or_default();
                totals.jobs -= 1;
                totals.bytes -= job.jobspec_size() + self.added.remove(&job.id()).unwrap_or(0);
                if totals.jobs == 0 {
                    self.users.remove(&job.userid());
                }
            }
            JobChange::Posted(..) | JobChange::Updated(_) => {}
        }
    }

    /// Checks that a new job is within the limits of its queue and of its user.
    pub fn check_submission(&self, policies: &Policies, job: &NewJob) -> Result<(), Error> {
        check_queue_limits(policies, &job.demand)?;
        if job.userid == self.owner {
            return Ok(());
        }
        let totals = self.users.get(&job.userid).copied().unwrap_or_default();
        if totals.jobs >= self.guest_limits.jobs {
            let cause = format_args!(
                "a guest may have {} active jobs (access.limits.jobs)",
                self.guest_limits.jobs
            );
            return Err(Error::new(Errno::EDQUOT, cause));
        }
        self.check_data(totals.bytes + job.jobspec.len() as u64)
    }

    fn check_data(&self, bytes: u64) -> Result<(), Error> {
        if bytes <= self.guest_limits.job_data {
            return Ok(());
        }
        let most = size::format(self.guest_limits.job_data);
        let cause = format_args!("a guest's active jobs may take {most} in all (access.limits.job-data)");
        Err(Error::new(Errno::EDQUOT, cause))
    }

    /// Charges a guest for a request that adds an event to each of the jobs `ids`. It fails if that exceeds a limit.
    /// The instance owner is not charged.
    pub fn charge<R: Rpc>(&mut self, ids: &[JobId], caller: &Caller<R>) -> Result<(), Error> {
        let user = caller.cred().userid;
        let (Some(bytes), Some(mut totals)) = (guest_bytes(caller), self.users.get(&user).copied()) else {
            return Ok(());
        };
        totals.bytes += bytes * ids.len() as u64;
        self.check_data(totals.bytes)?;
        if let Some(id) = ids
            .iter()
            .find(|id| self.added.get(id).unwrap_or(&0) + bytes > MAX_ADDED)
        {
            let most = size::format(MAX_ADDED);
            return Err(Error::new(
                Errno::EDQUOT,
                format_args!("a guest may add {most} to the record of job {id}"),
            ));
        }
        for &id in ids {
            *self.added.entry(id).or_default() += bytes;
        }
        self.users.insert(user, totals);
        Ok(())
    }

    /// Like [`UserLimits::charge`], for a fatal exception. A small request is free unless every job is ending already,
    /// so that a guest at the limit can still cancel jobs.
    pub fn charge_fatal<R: Rpc>(&mut self, ids: &[JobId], caller: &Caller<R>, jobs: &Jobs) -> Result<(), Error> {
        let is_ending = |job: &Job| job.fatal_exception().is_some();
        let is_small = guest_bytes(caller).is_some_and(|bytes| bytes <= SMALL_REQUEST_BYTES);
        if is_small && !ids.iter().all(|&id| jobs.get(id).is_none_or(is_ending)) {
            return Ok(());
        }
        self.charge(ids, caller)
    }

    pub fn check_invariants(&self, jobs: &Jobs) -> Result<(), String> {
        let mut users = FxHashMap::<UserId, UserTotals>::default();
        for job in jobs.iter().filter(|job| job.userid() != self.owner) {
            let totals = users.entry(job.userid()).or_default();
            totals.jobs += 1;
            totals.bytes += job.jobspec_size() + self.added.get(&job.id()).unwrap_or(&0);
        }
        check_count("the totals of guests", &self.users, &users)
    }
}

/// The bytes that a request is charged for each job, if it is a guest's.
fn guest_bytes<R: Rpc>(caller: &Caller<R>) -> Option<u64> {
    caller.guest_size().map(|size| size as u64 + EVENT_BYTES)
}

// SPDX-License-Identifier: MPL-2.0
//! The resources that the scheduler has allocated to each attempt, and that are not freed yet.
//!
//! Allocations are kept apart from the jobs, since ranks are freed one by one, and housekeeping keeps some after their
//! job is inactive or has begun its next attempt.

use std::collections::BTreeMap;
use std::sync::Arc;

use ferroflux_format::{Idset, Timestamp, UserId};
use ferroflux_job::{AttemptId, Event, Priority};
use ferroflux_resource::{ResourceSet, SetError};
use ferroflux_service::Access;
use ferroflux_wire::Error;
use ferroflux_wire::proto::job_manager::{Allocated, GetAllocated, HeldResources};
use serde::{Deserialize, Serialize};

use super::hooks::Hooks;
use super::jobs::{Job, JobChange, Jobs};
use super::{JobManager, Topics};

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Allocation {
    priority: Priority,
    userid: UserId,
    t_submit: Timestamp,
    /// The resources that have not been returned to the scheduler.
    held: Arc<ResourceSet>,
    /// Ranks of `held` that are no longer used, but wait for the others because the scheduler has no partial release.
    #[serde(skip)]
    idle: Idset,
    /// The ranks that have been returned to the scheduler.
    returned: Idset,
}

impl Allocation {
    pub fn userid(&self) -> UserId {
        self.userid
    }

    pub fn held(&self) -> &Arc<ResourceSet> {
        &self.held
    }

    /// The ranks that the job or housekeeping still uses.
    pub fn in_use(&self) -> Idset {
        self.held.ranks().difference(&self.idle)
    }

    /// The allocation as it will be once all but `ranks` have gone back.
    pub fn with_only(&self, ranks: &Idset) -> Allocation {
        let returned = self.returned.union(&self.held.ranks().difference(ranks));
        Allocation {
            held: Arc::new(self.held.restrict(ranks)),
            idle: Idset::new(),
            returned,
            ..*self
        }
    }

    fn join(
        &mut self,
        added: &ResourceSet,
        join: fn(&ResourceSet, &ResourceSet) -> Result<ResourceSet, SetError>,
    ) -> Result<(), Error> {
        let mut held = join(&self.held, &added.without(self.held.ranks())).map_err(Error::invalid)?;
        held.starttime = self.held.starttime;
        held.expiration = self.held.expiration;
        self.held = Arc::new(held);
        self.returned.remove_all(added.ranks());
        Ok(())
    }
}

#[derive(Default)]
pub(super) struct Allocations(BTreeMap<AttemptId, Allocation>);

impl Allocations {
    pub fn on_transition(&mut self, job: &Job, change: JobChange) {
        match change {
            JobChange::Added | JobChange::Posted(Event::Alloc { .. }, _) => {
                if let Some(held) = job.resources().filter(|_| job.holds_resources()) {
                    let allocation = Allocation {
                        priority: job.priority().unwrap_or(Priority::HELD),
                        userid: job.userid(),
                        t_submit: job.times().submit,
                        held: held.clone(),
                        idle: Idset::new(),
                        returned: Idset::new(),
                    };
                    self.0.insert(job.attempt_id(), allocation);
                }
            }
            JobChange::Posted(Event::ResourceUpdate { .. }, _) => {
                if let (Some(allocation), Some(resources)) = (self.0.get_mut(&job.attempt_id()), job.resources()) {
                    Arc::make_mut(&mut allocation.held).expiration = resources.expiration;
                }
            }
            _ => {}
        }
    }

    pub fn get(&self, attempt: AttemptId) -> Option<&Allocation> {
        self.0.get(&attempt)
    }

    pub fn attempts(&self) -> Vec<AttemptId> {
        self.0.keys().copied().collect()
    }

    /// Whether an earlier attempt of the same job still has an allocation.
    pub fn has_earlier(&self, attempt: AttemptId) -> bool {
        self.0.range(AttemptId::first(attempt.job)..attempt).next().is_some()
    }

    /// Adds new ranks to an allocation, unless it has ended.
    pub fn extend(&mut self, attempt: AttemptId, added: &ResourceSet) -> Result<(), Error> {
        self.0
            .get_mut(&attempt)
            .map_or(Ok(()), |allocation| allocation.join(added, ResourceSet::append))
    }

    /// Adds the part of an allocation that housekeeping held before a restart. The attempt may still hold the rest.
    pub fn restore(&mut self, attempt: AttemptId, part: Allocation) -> Result<(), Error> {
        match self.0.get_mut(&attempt) {
            // Both parts list the same shared resources above the node level, so a union is taken to count them once.
            Some(allocation) => allocation.join(&part.held, ResourceSet::union),
            None => {
                self.0.insert(attempt, part);
                Ok(())
            }
        }
    }

    /// Marks ranks of an allocation as free. Returns the resources that can go back now, and whether they are the last.
    fn release(&mut self, attempt: AttemptId, ranks: &Idset, partial_ok: bool) -> Option<(Arc<ResourceSet>, bool)> {
        let allocation = self.0.get_mut(&attempt)?;
        allocation.idle.insert_all(&ranks.intersection(allocation.held.ranks()));
        if allocation.idle == *allocation.held.ranks() {
            return self.0.remove(&attempt).map(|allocation| (allocation.held, true));
        }
        if allocation.idle.is_empty() || !partial_ok {
            return None;
        }
        let idle = std::mem::take(&mut allocation.idle);
        let part = allocation.held.restrict(&idle);
        allocation.held = allocation.held.after_release(&idle).into();
        allocation.returned.insert_all(&idle);
        Some((part.into(), false))
    }

    /// The responses to a scheduler's hello.
    pub fn describe(&self, partial_ok: bool) -> Vec<HeldResources> {
        let describe = |(&id, allocation): (&AttemptId, &Allocation)| HeldResources {
            id,
            priority: allocation.priority,
            userid: allocation.userid,
            t_submit: allocation.t_submit,
            free: (partial_ok && !allocation.returned.is_empty()).then(|| allocation.returned.clone()),
            resources: Some(allocation.held.clone()),
        };
        self.0.iter().map(describe).collect()
    }

    /// Everything that is held. Joining in pairs keeps the work near linear.
    fn total(&self) -> Result<ResourceSet, Error> {
        let mut sets: Vec<_> = self
            .0
            .values()
            .map(|allocation| allocation.held.without_scheduling())
            .collect();
        while sets.len() > 1 {
            let join = |pair: &[ResourceSet]| pair[0].union(&pair[pair.len() - 1]);
            sets = sets
                .chunks(2)
                .map(join)
                .collect::<Result<_, _>>()
                .map_err(Error::invalid)?;
        }
        let mut total = sets.pop().unwrap_or_default();
        total.starttime = None;
        total.expiration = None;
        total.nslots = None;
        total.slots.clear();
        total.gpu_fractions.clear();
        Ok(total)
    }

    /// Checks that a job or housekeeping holds every allocation, and that housekeeping holds nothing without one.
    pub fn check_invariants(&self, jobs: &Jobs, hooks: &Hooks) -> Result<(), String> {
        for &attempt in self.0.keys() {
            let is_held_by_job = jobs.with_attempt(attempt).is_some_and(|job| job.holds_resources());
            if !is_held_by_job && hooks.housekeeping_ranks(attempt).is_none() {
                return Err(format!("nothing will give back the allocation of job {attempt}"));
            }
        }
        match hooks.in_housekeeping().find(|attempt| !self.0.contains_key(attempt)) {
            Some(attempt) => Err(format!("the housekeeping after job {attempt} has no allocation")),
            None => Ok(()),
        }
    }
}

pub(super) fn methods(topics: &mut Topics) {
    topics.query(Access::Owner, |manager, GetAllocated, _, _| {
        Ok(Allocated {
            allocated: manager.allocations.total()?,
        })
    });
}

/// Gives the scheduler those of `ranks` that an attempt still holds.
pub(super) fn free(manager: &mut JobManager, attempt: AttemptId, ranks: &Idset) {
    let partial_ok = manager.scheduler.takes_partial_release();
    if let Some((resources, is_last)) = manager.allocations.release(attempt, ranks, partial_ok) {
        manager.scheduler.free(attempt, resources, is_last);
    }
}

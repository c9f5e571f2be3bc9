// SPDX-License-Identifier: MPL-2.0
//! What the scheduler has given and not had back. This is kept apart from the jobs, since ranks go back one by one,
//! and housekeeping keeps some after their job is inactive.

use std::collections::BTreeMap;
use std::sync::Arc;

use ferroflux_format::{Idset, JobId, Timestamp, UserId};
use ferroflux_job::{Fold, Priority};
use ferroflux_resource::{ResourceSet, SetError};
use ferroflux_service::Access;
use ferroflux_wire::Error;
use ferroflux_wire::proto::job_manager::{Allocated, GetAllocated, HeldResources};
use serde::{Deserialize, Serialize};

use super::{JobManager, Topics};

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Lease {
    priority: Priority,
    pub userid: UserId,
    t_submit: Timestamp,
    /// What the scheduler has not had back.
    pub held: Arc<ResourceSet>,
    /// Ranks of `held` that are free, but wait for the others because the scheduler takes back only all at once.
    #[serde(skip)]
    idle: Idset,
    /// Ranks that it has had back.
    returned: Idset,
}

impl Lease {
    /// The ranks that have not been given back.
    pub fn in_use(&self) -> Idset {
        self.held.ranks().difference(&self.idle)
    }

    /// The lease as it will be once all but `held` has gone back.
    pub fn with_only(&self, held: Arc<ResourceSet>) -> Lease {
        let returned = self.returned.union(&self.held.ranks().difference(held.ranks()));
        Lease { held, idle: Idset::new(), returned, ..*self }
    }
}

#[derive(Default)]
pub(super) struct Leases(pub BTreeMap<JobId, Lease>);

impl Leases {
    pub fn open(&mut self, id: JobId, fold: &Fold, held: Arc<ResourceSet>) {
        let &Fold { priority, userid, t_submit, .. } = fold;
        self.0.insert(id, Lease { priority, userid, t_submit, held, idle: Idset::new(), returned: Idset::new() });
    }

    /// Adds ranks to a lease, unless it has ended.
    pub fn extend(&mut self, id: JobId, added: &ResourceSet) -> Result<(), Error> {
        self.join(id, added, ResourceSet::append)
    }

    /// Adds ranks that were once part of the lease, and so list the same amounts above the nodes as it does.
    pub fn rejoin(&mut self, id: JobId, part: &ResourceSet) -> Result<(), Error> {
        self.join(id, part, ResourceSet::union)
    }

    fn join(
        &mut self,
        id: JobId,
        added: &ResourceSet,
        join: fn(&ResourceSet, &ResourceSet) -> Result<ResourceSet, SetError>,
    ) -> Result<(), Error> {
        let Some(lease) = self.0.get_mut(&id) else { return Ok(()) };
        let mut held = join(&lease.held, &added.without(lease.held.ranks())).map_err(Error::invalid)?;
        (held.starttime, held.expiration) = (lease.held.starttime, lease.held.expiration);
        lease.held = Arc::new(held);
        lease.returned.remove_all(added.ranks());
        Ok(())
    }

    /// The responses to a scheduler's hello.
    pub fn describe(&self, partial_ok: bool) -> Vec<HeldResources> {
        let describe = |(&id, lease): (&JobId, &Lease)| HeldResources {
            id: ferroflux_job::AttemptId::first(id),
            priority: lease.priority,
            userid: lease.userid,
            t_submit: lease.t_submit,
            free: (partial_ok && !lease.returned.is_empty()).then(|| lease.returned.clone()),
            resources: Some(lease.held.clone()),
        };
        self.0.iter().map(describe).collect()
    }

    /// Everything that is held. Joining in pairs keeps the work near linear.
    fn total(&self) -> Result<ResourceSet, Error> {
        let mut sets: Vec<_> = self.0.values().map(|lease| lease.held.without_scheduling()).collect();
        while sets.len() > 1 {
            let join = |pair: &[ResourceSet]| pair[0].union(&pair[pair.len() - 1]);
            sets = sets.chunks(2).map(join).collect::<Result<_, _>>().map_err(Error::invalid)?;
        }
        let mut total = sets.pop().unwrap_or_default();
        (total.starttime, total.expiration, total.nslots) = (None, None, None);
        total.slots.clear();
        Ok(total)
    }
}

pub(super) fn serve(topics: &mut Topics) {
    topics.query(Access::Owner, |manager, GetAllocated, _, _| Ok(Allocated { allocated: manager.leases.total()? }));
}

impl JobManager {
    /// Gives the scheduler what job `id` still holds of `ranks`.
    pub(super) fn free(&mut self, id: JobId, ranks: &Idset) {
        let Some(lease) = self.leases.0.get_mut(&id) else { return };
        lease.idle.insert_all(&ranks.intersection(lease.held.ranks()));
        if lease.idle == *lease.held.ranks() {
            self.scheduler.free(id, lease.held.clone(), true);
            self.leases.0.remove(&id);
        } else if !lease.idle.is_empty() && (self.scheduler.partial_ok || !self.scheduler.is_ready()) {
            let idle = std::mem::take(&mut lease.idle);
            self.scheduler.free(id, lease.held.restrict(&idle).into(), false);
            lease.held = lease.held.after_release(&idle).into();
            lease.returned.insert_all(&idle);
        }
    }
}

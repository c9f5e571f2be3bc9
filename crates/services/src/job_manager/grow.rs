// SPDX-License-Identifier: MPL-2.0
//! Adding nodes to a running job (RFC 8).
//!
//! The grown job must pass what a submission of that size would: its queue's switch, access and limits, the
//! `require-instance` validator and the site's plug-ins. Only then is the scheduler asked. [`resize`](super::resize)
//! records the change.

use std::sync::Arc;

use bytes::Bytes;
use ferroflux_format::{Idset, JobId};
use ferroflux_jobspec::Resource;
use ferroflux_jobspec::policy::Size;
use ferroflux_resource::ResourceSet;
use ferroflux_service::{Access, Caller};
use ferroflux_wire::proto::job_manager::{Candidate, Grow, Resized};
use ferroflux_wire::proto::sched;
use ferroflux_wire::{Errno, Error};

use super::resize::{has_address, unsupported};
use super::{Cx, JobManager, Topics, record};

/// A request to grow on its way through the checks.
struct Growth {
    id: JobId,
    nnodes: u32,
    caller: Caller<Grow>,
}

pub(super) fn serve(topics: &mut Topics) {
    topics.defer(Access::Anyone, JobManager::begin_growth);
}

impl JobManager {
    fn begin_growth(&mut self, Grow { id, nnodes }: Grow, caller: &Caller<Grow>, cx: &mut Cx) -> Result<(), Error> {
        self.resizable(id, caller.cred())?;
        let job = &self.jobs[&id];
        if nnodes == 0 {
            return Err(Error::invalid("a job must grow by at least one node"));
        } else if job.summary.runs_brokers || has_address(job) {
            return Err(unsupported("a job that is an instance cannot grow, since its tree of brokers is fixed"));
        }
        let users = self.strangers([(job.fold.userid, job.demand.queue.as_deref())].into_iter(), cx);
        self.charge(&[id], caller, false)?;
        self.active_job(id, caller.cred())?.begin_change(id)?;
        let growth = Growth { id, nnodes, caller: caller.clone() };
        self.look_up_accounts(users, cx, move |_, cx| {
            record::read_jobspecs(vec![id], cx, |manager, mut found, cx| {
                manager.validate_growth(growth, found.swap_remove(0).1, cx);
            });
        });
        Ok(())
    }

    fn refuse_growth(&mut self, growth: &Growth, error: Error, cx: &mut Cx) {
        self.end_change(growth.id);
        cx.reject(&growth.caller, error);
    }

    /// Puts the grown job before the site's plug-ins.
    fn validate_growth(&mut self, growth: Growth, jobspec: Result<Bytes, Error>, cx: &mut Cx) {
        let candidate = match self.check_plugins().and(jobspec).and_then(|jobspec| self.check_grown(&growth, &jobspec))
        {
            Ok(candidate) => candidate,
            Err(error) => return self.refuse_growth(&growth, error, cx),
        };
        self.validate(vec![candidate], cx, |manager, mut refusals, cx| match refusals.remove(&growth.id) {
            Some(error) => manager.refuse_growth(&growth, error, cx),
            None => manager.ask_for_nodes(growth, cx),
        });
    }

    /// Makes the checks that need no other service, and returns the job as if it had been submitted at its new size.
    fn check_grown(&self, growth: &Growth, stored: &[u8]) -> Result<Candidate, Error> {
        let held = self.running_resources(growth.id)?;
        let job = &self.jobs[&growth.id];
        let queue = job.demand.queue.as_deref();
        self.check_queue(job.fold.userid, queue)?;
        // The owner may give a job more time than its queue allows, but its user may not add nodes for that time.
        if !growth.caller.cred().is_owner() {
            let limits = self.settings.policies.queue(queue).map_err(Error::invalid)?.limits;
            limits.check_duration(job.demand.duration).map_err(Error::invalid)?;
        }
        let mut jobspec = record::jobspec_from_json(stored)?;
        let nodes = held.node_count() as u64 + u64::from(growth.nnodes);
        // If the request has no such form, the scheduler says why the job cannot grow.
        if let Some(grown) =
            Resource::on_nodes(&jobspec.resources, &held, nodes, |vertex| vertex.kind == Resource::NODE)
        {
            jobspec.resources = vec![grown];
        }
        if let Some(threshold) = self.settings.instance_threshold {
            threshold.check(&jobspec)?;
        }
        record::candidate(growth.id, job.fold.userid, job.fold.urgency, &jobspec.to_json())
    }

    /// The scheduler's request for a growth, on the present nodes of the job's queue.
    fn growth_request(&self, &Growth { id, nnodes, .. }: &Growth) -> Result<sched::Grow, Error> {
        self.running_resources(id)?;
        let demand = &self.jobs[&id].demand;
        if !self.scheduler.is_ready() || !self.queues.is_scheduling(demand.queue.as_deref()) {
            return Err(Error::new(Errno::EAGAIN, "scheduling is stopped"));
        }
        let jobspec = self.settings.policies.refreshed(demand).map_or_else(|| demand.clone(), Arc::new);
        Ok(sched::Grow { id: ferroflux_job::AttemptId::first(id), nnodes, jobspec })
    }

    fn ask_for_nodes(&mut self, growth: Growth, cx: &mut Cx) {
        let request = match self.growth_request(&growth) {
            Ok(request) => request,
            Err(error) => return self.refuse_growth(&growth, error, cx),
        };
        let generation = self.scheduler.generation;
        cx.call(request, move |manager, grown, cx| {
            let grown = match grown {
                Err(error) if error.errno == Errno::ENOSYS => Err(unsupported("this scheduler cannot grow a job")),
                Ok(_) if manager.scheduler.generation != generation => {
                    Err(Error::new(Errno::EAGAIN, "the scheduler was restarted"))
                }
                other => other,
            };
            match grown.and_then(|grown| manager.take_nodes(growth.id, &grown.added, cx)) {
                Ok((resources, ranks)) => manager.after_commit(move |manager, cx| {
                    manager.reshape(growth.id, resources, growth.caller, cx, |_, _| Resized { ranks });
                }),
                Err(error) => manager.refuse_growth(&growth, error, cx),
            }
        });
    }

    /// Gives a job the nodes that the scheduler has added, or hands them straight back.
    fn take_nodes(&mut self, id: JobId, added: &ResourceSet, cx: &mut Cx) -> Result<(Arc<ResourceSet>, Idset), Error> {
        self.leases.extend(id, added)?;
        match self.with_nodes(id, added) {
            Ok(resources) => {
                self.record_resize(id, "grow", added.ranks(), resources.clone(), cx);
                Ok((resources, added.ranks().clone()))
            }
            Err(error) => {
                self.free(id, added.ranks());
                Err(error)
            }
        }
    }

    /// The R of a job with more nodes, if it still runs and that is within the limits of its queue.
    fn with_nodes(&self, id: JobId, added: &ResourceSet) -> Result<Arc<ResourceSet>, Error> {
        let old = self.running_resources(id)?;
        let mut new = old.append(added).map_err(Error::invalid)?;
        new.starttime = old.starttime;
        new.expiration = old.expiration;
        let queue = self.settings.policies.queue(self.jobs[&id].demand.queue.as_deref()).map_err(Error::invalid)?;
        Size::of(&new).check(queue.limits.largest()).map_err(Error::invalid)?;
        Ok(Arc::new(new))
    }
}

// SPDX-License-Identifier: MPL-2.0
//! Adds nodes to a running job (RFC 8).
//!
//! The grown job must pass the checks on a submission of that size: that its queue is enabled, the queue's access and
//! limits, the `require-instance` validator and the site's plug-ins. Only then is the scheduler asked.
//! [`resize`](super::resize) records the change.

use std::sync::Arc;

use bytes::Bytes;
use ferroflux_format::Idset;
use ferroflux_job::{AttemptId, ResizeKind};
use ferroflux_jobspec::Resource;
use ferroflux_jobspec::policy::Size;
use ferroflux_resource::ResourceSet;
use ferroflux_service::{Access, Caller};
use ferroflux_wire::proto::job_manager::{Candidate, Grow, Resized};
use ferroflux_wire::proto::sched;
use ferroflux_wire::{Errno, Error};

use super::resize::{self, has_address, running_resources, unsupported};
use super::{Cx, JobManager, Topics, access, allocation, change, stored};

/// A request to grow on its way through the checks.
struct Growth {
    attempt: AttemptId,
    nnodes: u32,
    caller: Caller<Grow>,
}

pub(super) fn methods(topics: &mut Topics) {
    topics.defer(Access::Anyone, begin);
}

fn begin(manager: &mut JobManager, Grow { id, nnodes }: Grow, caller: &Caller<Grow>, cx: &mut Cx) -> Result<(), Error> {
    let (job, _) = resize::resizable(manager, id, caller.cred())?;
    if nnodes == 0 {
        return Err(Error::invalid("a job must grow by at least one node"));
    } else if job.summary().runs_brokers || has_address(job) {
        return Err(unsupported(
            "a job that is an instance cannot grow, since its tree of brokers is fixed",
        ));
    }
    let growth = Growth {
        attempt: job.attempt_id(),
        nnodes,
        caller: caller.clone(),
    };
    change::begin(manager, id, caller)?;
    change::prepare(manager, id, None, cx, |manager, jobspec, cx| {
        validate(manager, growth, jobspec, cx)
    });
    Ok(())
}

fn refuse(manager: &mut JobManager, growth: &Growth, error: Error, cx: &mut Cx) {
    manager.changes.end(growth.attempt.job);
    cx.reject(&growth.caller, error);
}

/// Checks the grown job, and asks the site's plug-ins to validate it.
fn validate(manager: &mut JobManager, growth: Growth, jobspec: Result<Bytes, Error>, cx: &mut Cx) {
    let candidate = match jobspec.and_then(|jobspec| check_grown(manager, &growth, &jobspec)) {
        Ok(candidate) => candidate,
        Err(error) => return refuse(manager, &growth, error, cx),
    };
    change::validate(manager, candidate, cx, |manager, verdict, cx| match verdict {
        Ok(()) => ask_for_nodes(manager, growth, cx),
        Err(error) => refuse(manager, &growth, error, cx),
    });
}

/// Makes the checks that need no other service, and returns the job as if it had been submitted at its new size.
fn check_grown(manager: &JobManager, growth: &Growth, jobspec: &[u8]) -> Result<Candidate, Error> {
    let held = running_resources(manager, growth.attempt)?;
    let job = &manager.jobs[growth.attempt.job];
    access::check_queue(manager, job.userid(), job.queue())?;
    // The owner may give a job more time than its queue allows, but its user may not add nodes for that time.
    if !growth.caller.cred().is_owner() {
        let limits = manager
            .settings
            .policies
            .queue(job.queue())
            .map_err(Error::invalid)?
            .limits;
        limits.check_duration(job.demand().duration).map_err(Error::invalid)?;
    }
    let mut jobspec = stored::jobspec_from_json(jobspec)?;
    let nodes = held.node_count() as u64 + u64::from(growth.nnodes);
    // If the request can't be written as a number of like nodes, it is left alone, and the scheduler will refuse it
    // with the cause.
    if let Some(grown) = Resource::on_nodes(&jobspec.resources, &held, nodes, |vertex| vertex.kind == Resource::NODE) {
        jobspec.resources = vec![grown];
    }
    if let Some(threshold) = manager.settings.instance_threshold {
        threshold.check(&jobspec)?;
    }
    stored::candidate(job.id(), job.userid(), job.urgency(), &jobspec.to_json())
}

/// The scheduler's request for a growth, on the present nodes of the job's queue.
fn scheduler_request(manager: &JobManager, growth: &Growth) -> Result<sched::SchedGrow, Error> {
    running_resources(manager, growth.attempt)?;
    let job = &manager.jobs[growth.attempt.job];
    if !manager.scheduler.is_ready() || !manager.shutdown.is_open() || manager.queues.hold(job.queue()).is_some() {
        return Err(Error::new(Errno::EAGAIN, "scheduling is stopped"));
    }
    let jobspec = manager
        .settings
        .policies
        .refreshed(job.demand())
        .map_or_else(|| job.demand().clone(), Arc::new);
    Ok(sched::SchedGrow {
        id: growth.attempt,
        nnodes: growth.nnodes,
        jobspec,
    })
}

fn ask_for_nodes(manager: &mut JobManager, growth: Growth, cx: &mut Cx) {
    let request = match scheduler_request(manager, &growth) {
        Ok(request) => request,
        Err(error) => return refuse(manager, &growth, error, cx),
    };
    let generation = manager.scheduler.generation();
    cx.call(request, move |manager, grown, cx| {
        let grown = match grown {
            Err(error) if error.errno == Errno::ENOSYS => Err(unsupported("this scheduler cannot grow a job")),
            Ok(_) if manager.scheduler.generation() != generation => {
                Err(Error::new(Errno::EAGAIN, "the scheduler was restarted"))
            }
            other => other,
        };
        match grown.and_then(|grown| add_granted_nodes(manager, growth.attempt, &grown.added, cx)) {
            Ok((resources, ranks)) => manager.commits.after_commit(move |manager, cx| {
                resize::tell_exec(manager, growth.attempt.job, resources, growth.caller, cx, |_, _| {
                    Resized { ranks }
                });
            }),
            Err(error) => refuse(manager, &growth, error, cx),
        }
    });
}

/// Adds the nodes that the scheduler has granted to an attempt, or frees them if it can't have them.
fn add_granted_nodes(
    manager: &mut JobManager,
    attempt: AttemptId,
    added: &ResourceSet,
    cx: &mut Cx,
) -> Result<(Arc<ResourceSet>, Idset), Error> {
    manager.allocations.extend(attempt, added)?;
    match with_nodes(manager, attempt, added) {
        Ok(resources) => {
            resize::record(
                manager,
                attempt.job,
                ResizeKind::Grow,
                added.ranks(),
                resources.clone(),
                cx,
            );
            Ok((resources, added.ranks().clone()))
        }
        Err(error) => {
            allocation::free(manager, attempt, added.ranks());
            Err(error)
        }
    }
}

/// The R of an attempt with more nodes, if it still runs and that is within the limits of its queue.
fn with_nodes(manager: &JobManager, attempt: AttemptId, added: &ResourceSet) -> Result<Arc<ResourceSet>, Error> {
    let old = running_resources(manager, attempt)?;
    let mut new = old.append(added).map_err(Error::invalid)?;
    new.starttime = old.starttime;
    new.expiration = old.expiration;
    let queue = manager
        .settings
        .policies
        .queue(manager.jobs[attempt.job].queue())
        .map_err(Error::invalid)?;
    Size::of(&new).check(queue.limits.largest()).map_err(Error::invalid)?;
    Ok(Arc::new(new))
}

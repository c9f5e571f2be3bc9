// SPDX-License-Identifier: MPL-2.0
//! Takes nodes from a running job, and has the steps that [adding nodes](super::grow) shares with that (RFC 8).
//!
//! Either posts a `resize` event and replaces the key `R`. The key `R-history` is an eventlog of every R that the
//! attempt has held. Nodes are recorded before the execution service may use them, and are given back only after it has
//! ended their tasks. The next attempt of a job asks for its original size.

use std::sync::Arc;

use ferroflux_format::{Idset, JobId, eventlog};
use ferroflux_job::{AttemptId, Detail, Event, Resize, ResizeKind, State};
use ferroflux_resource::ResourceSet;
use ferroflux_service::{Access, Caller};
use ferroflux_wire::proto::exec;
use ferroflux_wire::proto::job_info::R_HISTORY;
use ferroflux_wire::proto::job_manager::{Resized, Shrink};
use ferroflux_wire::proto::kvs::Op;
use ferroflux_wire::{Cred, Errno, Error, Rpc, Target};
use serde_json::json;

use super::jobs::Job;
use super::{Cx, JobManager, Topics, attempts, change, hooks};

pub(super) fn methods(topics: &mut Topics) {
    topics.defer(Access::Anyone, shrink);
}

pub(super) fn unsupported(cause: &str) -> Error {
    Error::new(Errno::ENOTSUP, cause)
}

/// Whether a job has a `uri` memo, which a nested instance posts once its brokers have found each other.
pub(super) fn has_address(job: &Job) -> bool {
    job.annotations().and_then(|all| all.get("user")?.get("uri")).is_some()
}

/// The job `id`, if `cred` may resize it now.
pub(super) fn resizable(manager: &JobManager, id: JobId, cred: Cred) -> Result<(&Job, Arc<ResourceSet>), Error> {
    manager.commits.check_writable()?;
    let job = manager.active_job(id, cred)?;
    if manager.hooks.has_perilog_per_rank() {
        return Err(unsupported(
            "jobs cannot be resized where each node has a prolog or an epilog",
        ));
    }
    Ok((job, running_resources(manager, job.attempt_id())?))
}

/// The resources of an attempt whose tasks run, and are not being stopped.
pub(super) fn running_resources(manager: &JobManager, attempt: AttemptId) -> Result<Arc<ResourceSet>, Error> {
    let is_running = |job: &&Job| {
        job.state() == State::Run && attempts::interruption(job).is_none() && manager.exec.is_attached(job.id())
    };
    let resources = manager
        .jobs
        .with_attempt(attempt)
        .filter(is_running)
        .and_then(|job| job.resources());
    resources
        .cloned()
        .ok_or_else(|| Error::invalid(format_args!("job {} is not running", attempt.job)))
}

fn shrink(manager: &mut JobManager, request: Shrink, caller: &Caller<Shrink>, cx: &mut Cx) -> Result<(), Error> {
    let Shrink { id, ranks } = request;
    let (job, old) = resizable(manager, id, caller.cred())?;
    let (attempt, foreign) = (job.attempt_id(), ranks.difference(old.ranks()));
    if ranks.is_empty() {
        return Err(Error::invalid("a job must shrink by at least one node"));
    } else if !foreign.is_empty() {
        return Err(Error::invalid(format_args!(
            "job {id} is not on rank {foreign}: it has {}",
            old.ranks()
        )));
    } else if ranks == *old.ranks() {
        return Err(Error::invalid(format_args!(
            "that would leave job {id} no node: cancel it instead"
        )));
    } else if job.summary().runs_brokers && !has_address(job) {
        return Err(Error::new(
            Errno::EAGAIN,
            format_args!("the instance of job {id} is still starting"),
        ));
    } else if !manager.scheduler.takes_partial_release() {
        return Err(unsupported("this scheduler cannot take back part of a job"));
    }
    change::begin(manager, id, caller)?;
    tell_exec(
        manager,
        id,
        Arc::new(old.after_release(&ranks)),
        caller.clone(),
        cx,
        move |manager, cx| {
            // An attempt that has ended meanwhile gives back all of its nodes anyway.
            if let Ok(old) = running_resources(manager, attempt) {
                record(
                    manager,
                    id,
                    ResizeKind::Shrink,
                    &ranks,
                    Arc::new(old.after_release(&ranks)),
                    cx,
                );
                hooks::give_back(manager, attempt, &ranks, cx);
            }
            Resized { ranks }
        },
    );
    Ok(())
}

/// Tells the execution service which resources a job holds from now on. If it agrees, `conclude` gives the reply.
pub(super) fn tell_exec<R: Rpc>(
    manager: &JobManager,
    id: JobId,
    resources: Arc<ResourceSet>,
    caller: Caller<R>,
    cx: &mut Cx,
    conclude: impl FnOnce(&mut JobManager, &mut Cx) -> R::Reply + 'static,
) {
    let service = manager.exec.service().unwrap_or(exec::SERVICE);
    cx.to(Target::Any)
        .service(service)
        .call(exec::Reshape { id, resources }, move |manager, answer, cx| {
            manager.changes.end(id);
            match answer {
                Ok(_) => {
                    let reply = conclude(manager, cx);
                    manager.commits.reply_after_commit(&caller, reply);
                }
                Err(error) => cx.reject(&caller, error),
            }
        });
}

pub(super) fn record(
    manager: &mut JobManager,
    id: JobId,
    kind: ResizeKind,
    ranks: &Idset,
    new: Arc<ResourceSet>,
    cx: &mut Cx,
) {
    let Some(attempt) = manager.jobs.get(id).and_then(|job| job.attempt()) else {
        return;
    };
    let mut history = Vec::new();
    if let Some(first) = attempt.resources.as_ref().filter(|_| !attempt.was_resized) {
        eventlog::append(
            &mut history,
            first.starttime.unwrap_or(attempt.t_run),
            "alloc",
            &json!({"R": first}),
        );
    }
    let name = if kind == ResizeKind::Grow { "grow" } else { "shrink" };
    eventlog::append(&mut history, cx.wall_time(), name, &json!({"R": new}));
    manager.commits.add_op(Op::append(id.kvs_key(R_HISTORY), history));
    let resize = Resize {
        change: kind,
        nnodes: new.node_count(),
        ranks: ranks.clone(),
    };
    manager.post_with(id, Event::Resize(Arc::new(resize)), Detail::Resources(new), cx);
}

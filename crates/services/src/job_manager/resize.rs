// SPDX-License-Identifier: MPL-2.0
//! Taking nodes from a running job, and what that shares with [adding nodes](super::grow) to it (RFC 8).
//!
//! Either posts a `resize` event and replaces the key `R`. The key `R-history` is an eventlog of every R that the job
//! has held. Nodes are recorded before the execution service may use them, and are given back only after it has
//! ended their tasks.

use std::sync::Arc;

use ferroflux_format::{Idset, JobId, eventlog};
use ferroflux_job::{Event, ResizeKind, State};
use ferroflux_resource::ResourceSet;
use ferroflux_service::{Access, Caller};
use ferroflux_wire::proto::exec;
use ferroflux_wire::proto::job_manager::{Detail, Resized, Shrink};
use ferroflux_wire::proto::kvs::Op;
use ferroflux_wire::{Cred, Errno, Error, Rpc, Target};
use serde_json::json;

use super::exec::Launch;
use super::job::Job;
use super::{Cx, JobManager, Topics};

const HISTORY_KEY: &str = "R-history";

pub(super) fn serve(topics: &mut Topics) {
    topics.defer(Access::Anyone, JobManager::shrink);
}

pub(super) fn unsupported(cause: &str) -> Error {
    Error::new(Errno::ENOTSUP, cause)
}

/// Whether a job has given its address, as an instance does once its brokers have found each other.
pub(super) fn has_address(job: &Job) -> bool {
    job.annotations.as_ref().and_then(|all| all.get("user")?.get("uri")).is_some()
}

impl JobManager {
    /// The resources of a job that `cred` may resize now.
    pub(super) fn resizable(&mut self, id: JobId, cred: Cred) -> Result<Arc<ResourceSet>, Error> {
        self.commits.check_writable()?;
        self.active_job(id, cred)?;
        if self.has_perilog_per_rank() {
            return Err(unsupported("jobs cannot be resized where each node has a prolog or an epilog"));
        }
        self.running_resources(id)
    }

    pub(super) fn running_resources(&self, id: JobId) -> Result<Arc<ResourceSet>, Error> {
        let job = self.jobs.get(&id).filter(|job| job.fold.state == State::Run && job.launch == Launch::Open);
        job.and_then(|job| job.resources.clone()).ok_or_else(|| Error::invalid(format_args!("job {id} is not running")))
    }

    fn shrink(&mut self, Shrink { id, ranks }: Shrink, caller: &Caller<Shrink>, cx: &mut Cx) -> Result<(), Error> {
        let old = self.resizable(id, caller.cred())?;
        let foreign = ranks.difference(old.ranks());
        if ranks.is_empty() {
            return Err(Error::invalid("a job must shrink by at least one node"));
        } else if !foreign.is_empty() {
            return Err(Error::invalid(format_args!("job {id} is not on rank {foreign}: it has {}", old.ranks())));
        } else if ranks == *old.ranks() {
            return Err(Error::invalid(format_args!("that would leave job {id} no node: cancel it instead")));
        } else if self.jobs[&id].summary.runs_brokers && !has_address(&self.jobs[&id]) {
            return Err(Error::new(Errno::EAGAIN, format_args!("the instance of job {id} is still starting")));
        } else if self.scheduler.is_ready() && !self.scheduler.partial_ok {
            return Err(unsupported("this scheduler cannot take back part of a job"));
        }
        self.charge(&[id], caller, false)?;
        self.active_job(id, caller.cred())?.begin_change(id)?;
        self.reshape(id, Arc::new(old.after_release(&ranks)), caller.clone(), cx, move |manager, cx| {
            // A job that has ended meanwhile gives back all of its nodes anyway.
            if let Ok(old) = manager.running_resources(id) {
                manager.record_resize(id, "shrink", &ranks, Arc::new(old.after_release(&ranks)), cx);
                manager.give_back(id, &ranks, cx);
            }
            Resized { ranks }
        });
        Ok(())
    }

    /// Tells the execution service what a job holds from now on. If it agrees, `conclude` gives the caller's answer.
    pub(super) fn reshape<R: Rpc>(
        &mut self,
        id: JobId,
        resources: Arc<ResourceSet>,
        caller: Caller<R>,
        cx: &mut Cx,
        conclude: impl FnOnce(&mut Self, &mut Cx) -> R::Reply + 'static,
    ) {
        let service = self.executor.service().unwrap_or(exec::SERVICE);
        cx.to(Target::Any).service(service).call(exec::Reshape { id, resources }, move |manager, answer, cx| {
            manager.end_change(id);
            match answer {
                Ok(_) => {
                    let reply = conclude(manager, cx);
                    manager.reply_after_commit(&caller, reply);
                }
                Err(error) => cx.reject(&caller, error),
            }
        });
    }

    pub(super) fn record_resize(&mut self, id: JobId, change: &str, ranks: &Idset, new: Arc<ResourceSet>, cx: &mut Cx) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        let (old, mut history) = (job.resources.replace(new.clone()), Vec::new());
        if let Some(first) = old.filter(|_| !std::mem::replace(&mut job.was_resized, true)) {
            eventlog::append(&mut history, first.starttime.unwrap_or(job.fold.t_submit), "alloc", &json!({"R": first}));
        }
        eventlog::append(&mut history, cx.wall_time(), change, &json!({"R": new}));
        self.commits.next.ops.push(Op::append(id.kvs_key(HISTORY_KEY), history));
        let change = if change == "grow" { ResizeKind::Grow } else { ResizeKind::Shrink };
        let resize = ferroflux_job::Resize { change, nnodes: new.node_count(), ranks: ranks.clone() };
        self.post_with(id, Event::Resize(resize.into()), Detail::Resources(new), cx);
    }
}

// SPDX-License-Identifier: MPL-2.0
//! Raises the limit that has ended an attempt, for a job with `--retry-grow`.
//!
//! The new limit is a `jobspec-update`, so J and its signature stay as they are: a node takes the time and the memory
//! of an attempt from R. The update is posted together with the exception that ends the attempt. So after a crash either
//! both are recorded, or the execution service reports the exception again, and a limit never grows twice for one attempt.
//!
//! A limit that can't grow any further stays as it is, and the job is retried all the same.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use ferroflux_format::{Count, size};
use ferroflux_job::{AttemptId, Detail, Event, Exception, Object};
use ferroflux_jobspec::{Demand, GrowthFactor, Resource};
use ferroflux_wire::Errno;
use ferroflux_wire::proto::job_manager::Candidate;
use ferroflux_wire::proto::sched::Feasibility;
use serde_json::json;

use crate::job_manager::jobs::Job;
use crate::job_manager::{Cx, JobManager, change, stored};

const MEGABYTE: u64 = 1 << 20;

/// Receives the limit that was found, unless there is none larger than the present one.
type Conclusion = Box<dyn FnOnce(&mut JobManager, Option<NewLimit>, &mut Cx)>;

/// The limit that is to grow, and by how much.
#[derive(Clone, Copy)]
pub(super) enum Growth {
    Time(GrowthFactor),
    Memory(GrowthFactor),
}

impl Growth {
    /// What the job has asked for, if `exception` ends its attempt.
    pub fn after(job: &Job, exception: &Exception) -> Option<Growth> {
        let growth = job.summary().retry.growth?;
        if exception.kind == Exception::TIMEOUT {
            growth.time.map(Growth::Time)
        } else if exception.is_out_of_memory() {
            growth.memory.map(Growth::Memory)
        } else {
            None
        }
    }
}

/// A limit for the next attempt, as the part of a [`Demand`] that changes.
pub(super) enum NewLimit {
    Time(Duration),
    Memory(Vec<Resource>),
}

impl NewLimit {
    fn updates(&self) -> Object {
        let (key, value) = match self {
            NewLimit::Time(time) => ("attributes.system.duration", json!(time.as_secs_f64())),
            NewLimit::Memory(resources) => ("resources", json!(resources)),
        };
        Object::from_iter([(key.to_owned(), value)])
    }

    /// Records the limit in the job's eventlog.
    pub fn post(self, manager: &mut JobManager, attempt: AttemptId, cx: &mut Cx) {
        let (job, updates) = (&manager.jobs[attempt.job], self.updates());
        let mut demand = Demand::clone(job.demand());
        match self {
            NewLimit::Time(time) => demand.duration = Some(time),
            NewLimit::Memory(resources) => demand.resources = resources,
        }
        let request = manager.jobs.intern(demand.into(), job.summary().clone());
        let detail = Detail::Jobspec(request.demand, request.summary);
        manager.post_with(attempt.job, Event::JobspecUpdate(Arc::new(updates)), detail, cx);
    }
}

/// Finds the grown limit, within the queue's limits and what the nodes have, and has the site's plug-ins validate it.
pub(super) fn find_limit(
    manager: &mut JobManager,
    attempt: AttemptId,
    growth: Growth,
    cx: &mut Cx,
    then: impl FnOnce(&mut JobManager, Option<NewLimit>, &mut Cx) + 'static,
) {
    let demand = manager.jobs[attempt.job].demand().clone();
    let then: Conclusion = Box::new(move |manager, limit, cx| match limit {
        Some(limit) => validate(manager, attempt, limit, cx, Box::new(then)),
        None => then(manager, None, cx),
    });
    match growth {
        Growth::Time(factor) => {
            let limit = longer_time(manager, &demand, factor);
            then(manager, limit, cx);
        }
        Growth::Memory(factor) => match MemorySearch::new(demand, factor) {
            // The whole growth is tried first, since it usually fits.
            Some(search) => {
                let whole = search.open.end - 1;
                search.try_amount(whole, cx, then);
            }
            None => then(manager, None, cx),
        },
    }
}

fn longer_time(manager: &JobManager, demand: &Demand, factor: GrowthFactor) -> Option<NewLimit> {
    let present = demand.duration?;
    let queue = manager.settings.policies.queue(demand.queue.as_deref()).ok()?;
    let wanted = factor.times_duration(present);
    let allowed = queue.limits.duration.map_or(wanted, |most| wanted.min(most));
    (allowed > present).then_some(NewLimit::Time(allowed))
}

/// A binary search for the most memory, up to the whole growth, with which the scheduler could run a job.
///
/// An amount is that of the request's first memory vertex. Any others grow in proportion to it.
struct MemorySearch {
    demand: Arc<Demand>,
    present: u64,
    /// The amounts that are still in question. The one below them is known to fit.
    open: Range<u64>,
}

impl MemorySearch {
    /// There is none if the job has asked for no fixed amount of memory.
    fn new(demand: Arc<Demand>, factor: GrowthFactor) -> Option<MemorySearch> {
        let (present, _) = Resource::walk(&demand.resources).find_map(memory_of)?;
        let open = present.saturating_add(1)..factor.times_count(present).saturating_add(1);
        (!open.is_empty()).then_some(MemorySearch { demand, present, open })
    }

    fn resources_with(&self, amount: u64) -> Vec<Resource> {
        let mut resources = self.demand.resources.clone();
        scale_memory(&mut resources, amount, self.present);
        resources
    }

    fn try_amount(mut self, amount: u64, cx: &mut Cx, then: Conclusion) {
        let jobspec = Arc::new(Demand {
            resources: self.resources_with(amount),
            ..Demand::clone(&self.demand)
        });
        cx.call(Feasibility { jobspec }, move |manager, answer, cx| {
            match answer {
                // A scheduler that lacks the topic has no objection.
                Err(error) if error.errno != Errno::ENOSYS => self.open.end = amount,
                _ => self.open.start = amount + 1,
            }
            let Range { start, end } = self.open;
            if start < end {
                return self.try_amount(start.midpoint(end), cx, then);
            }
            let most = start - 1;
            let limit = (most > self.present).then(|| NewLimit::Memory(self.resources_with(most)));
            then(manager, limit, cx);
        });
    }
}

/// The amount and the unit of a vertex that asks for a fixed amount of memory. Units above MB are turned into MB, so that
/// 1 GB can grow by half.
fn memory_of(vertex: &Resource) -> Option<(u64, Option<&str>)> {
    let count = vertex.count.exact().filter(|_| vertex.kind == Resource::MEMORY)?;
    let unit = vertex.unit.as_deref();
    Some(match unit.and_then(size::unit) {
        Some(bytes) if bytes > MEGABYTE => (count.saturating_mul(bytes / MEGABYTE), Some("MB")),
        _ => (count, unit),
    })
}

/// Multiplies each fixed amount of memory by `numerator / denominator`.
fn scale_memory(resources: &mut [Resource], numerator: u64, denominator: u64) {
    for vertex in resources {
        if let Some((amount, unit)) = memory_of(vertex) {
            let scaled = u128::from(amount) * u128::from(numerator) / u128::from(denominator.max(1));
            vertex.unit = unit.map(str::to_owned);
            vertex.count = Count::Exact(scaled.try_into().unwrap_or(u64::MAX));
        }
        scale_memory(&mut vertex.with, numerator, denominator);
    }
}

/// Passes the limit on only if the site's plug-ins would take it as an update.
fn validate(manager: &mut JobManager, attempt: AttemptId, limit: NewLimit, cx: &mut Cx, then: Conclusion) {
    if manager.jobs.with_attempt(attempt).is_none() {
        return then(manager, None, cx);
    }
    change::prepare(manager, attempt.job, None, cx, move |manager, jobspec, cx| {
        let Some(candidate) = jobspec.ok().and_then(|text| candidate(manager, attempt, text, &limit)) else {
            return then(manager, None, cx);
        };
        change::validate(manager, candidate, cx, |manager, verdict, cx| {
            then(manager, verdict.is_ok().then_some(limit), cx);
        });
    });
}

fn candidate(manager: &JobManager, attempt: AttemptId, jobspec: Bytes, limit: &NewLimit) -> Option<Candidate> {
    let job = manager.jobs.with_attempt(attempt)?;
    let grown = stored::with_updates(jobspec, Some(&limit.updates())).ok()?;
    stored::candidate(job.id(), job.userid(), job.urgency(), &grown).ok()
}

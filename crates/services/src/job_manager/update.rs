// SPDX-License-Identifier: MPL-2.0
//! Updates a job's jobspec (RFC 21): all of a request, or none of it. J is never changed.
//!
//! A pending job is checked again as if it were submitted. The time limit of a running job may be changed only by the
//! instance owner, and only if the scheduler agrees. The owner may also exceed a queue's limits, after which the job's
//! user may no longer update it.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use ferroflux_format::Timestamp;
use ferroflux_job::{AttemptId, Detail, Event, Flags, Object, RequestParts, State};
use ferroflux_jobspec::policy::Policies;
use ferroflux_jobspec::{Demand, RetryPolicy, Summary};
use ferroflux_resource::ResourceSet;
use ferroflux_service::{Access, Caller};
use ferroflux_wire::proto::job_manager::{Candidate, Update};
use ferroflux_wire::proto::sched::{Feasibility, SchedExpiration};
use ferroflux_wire::{Empty, Errno, Error, Json};

use super::jobs::Jobs;
use super::{Cx, JobManager, Topics, access, attempts, change, expiration, limits, queue_hosts, stored};

const DURATION: &str = "attributes.system.duration";
const QUEUE: &str = "attributes.system.queue";
const REQUEUE: &str = "attributes.system.requeue";
const QUEUE_REQUEUE: &str = "attributes.system.queue_requeue";
const NAME: &str = "attributes.system.job.name";
const PROJECT: &str = "attributes.system.project";

/// An update on its way through the checks.
struct PendingUpdate {
    attempt: AttemptId,
    updates: Object,
    caller: Caller<Update>,
    /// Whether the job was pending when the update was asked for.
    was_pending: bool,
    /// Whether its attempt was being stopped then. If that begins later, `--retry-grow` may change the job's request.
    was_interrupted: bool,
}

impl PendingUpdate {
    /// Fails if the job has started or ended since the update was asked for.
    fn check_state(&self, jobs: &Jobs) -> Result<(), Error> {
        let id = self.attempt.job;
        let again = |what| Err(Error::new(Errno::EAGAIN, format_args!("job {id} {what}")));
        match jobs.get(id) {
            Some(job) if job.will_run_again() || job.attempt_id() != self.attempt => again("is being requeued"),
            Some(job) if attempts::interruption(job).is_some() && !self.was_interrupted => again("is being requeued"),
            Some(job) if job.state() == State::Run && self.was_pending => again("has just started"),
            Some(job) if job.state() <= State::Run => Ok(()),
            _ => Err(Error::invalid(format_args!("job {id} has ended"))),
        }
    }
}

/// The result of an update.
struct Revision {
    request: RequestParts,
    /// Whether the owner has exceeded a limit, so that the job gets the flag `immutable`.
    immutable: bool,
    /// The new end of a running job's time; zero for none.
    expiration: Option<Timestamp>,
}

pub(super) fn methods(topics: &mut Topics) {
    topics.defer(Access::Anyone, begin);
}

fn check_value(key: &str, value: &Json) -> Result<(), Error> {
    if let Some(name) = key
        .strip_prefix("attributes.system.")
        .filter(|name| RetryPolicy::KEYS.contains(name))
    {
        // Its range is checked later, with the whole jobspec.
        let checked = RetryPolicy::check_type(name, value);
        return checked.map_err(|error| Error::invalid(format_args!("attributes.system.{error}")));
    }
    let (valid, expected) = match key {
        DURATION => (
            value.as_f64().is_some_and(|seconds| seconds >= 0.0),
            "a number of seconds, or 0 for no limit",
        ),
        QUEUE | NAME | PROJECT => (
            value.as_str().is_some_and(|text| !text.is_empty()),
            "a string that is not empty",
        ),
        _ => {
            return Err(Error::invalid(format_args!(
                "{key} cannot be updated: only duration, queue, name, project, retry, retry-delay, retry-on, retry-grow \
                 and requeue can"
            )));
        }
    };
    if valid {
        Ok(())
    } else {
        Err(Error::invalid(format_args!("{key} must be {expected}")))
    }
}

fn begin(manager: &mut JobManager, request: Update, caller: &Caller<Update>, cx: &mut Cx) -> Result<(), Error> {
    let Update { id, updates } = request;
    manager.commits.check_writable()?;
    if updates.is_empty() {
        return Err(Error::invalid("there is nothing to update"));
    }
    for (key, value) in &updates {
        check_value(key, value)?;
    }
    let (is_owner, job) = (caller.cred().is_owner(), manager.active_job(id, caller.cred())?);
    let (attempt, was_pending) = (job.attempt_id(), job.state().is_pending());
    let was_interrupted = attempts::interruption(job).is_some();
    if job.flags().contains(Flags::IMMUTABLE) && !is_owner {
        return Err(Error::denied("job is immutable due to previous instance owner update"));
    } else if !was_pending && updates.contains_key(QUEUE) {
        return Err(Error::invalid("only a pending job can be moved to another queue"));
    } else if !was_pending && updates.contains_key(DURATION) && !is_owner {
        return Err(Error::denied(
            "only the instance owner may change the time limit of a running job",
        ));
    }
    change::begin(manager, id, caller)?;
    let queue = updates.get(QUEUE).and_then(Json::as_str).map(str::to_owned);
    let update = PendingUpdate {
        attempt,
        updates,
        caller: caller.clone(),
        was_pending,
        was_interrupted,
    };
    change::prepare(manager, id, queue.as_deref(), cx, |manager, jobspec, cx| {
        validate(manager, update, jobspec, cx)
    });
    Ok(())
}

/// Checks an update, and asks the site's plug-ins to validate it.
fn validate(manager: &mut JobManager, mut update: PendingUpdate, jobspec: Result<Bytes, Error>, cx: &mut Cx) {
    let (revision, candidate) = match jobspec.and_then(|jobspec| revise(manager, &mut update, jobspec, cx.wall_time()))
    {
        Ok(revised) => revised,
        Err(error) => return finish(manager, update, Err(error), cx),
    };
    change::validate(manager, candidate, cx, |manager, verdict, cx| {
        match verdict.and_then(|()| update.check_state(&manager.jobs)) {
            Ok(()) => ask_scheduler(manager, update, revision, cx),
            Err(error) => finish(manager, update, Err(error), cx),
        }
    });
}

fn ask_scheduler(manager: &mut JobManager, update: PendingUpdate, revision: Revision, cx: &mut Cx) {
    let job = &manager.jobs[update.attempt.job];
    let (id, expiration, jobspec) = (
        manager.scheduler.name_of(job),
        revision.expiration,
        revision.request.demand.clone(),
    );
    let needs_check = update.was_pending && jobspec != *job.demand();
    let then = |manager: &mut JobManager, answer: Result<Empty, Error>, cx: &mut Cx| match answer {
        // A scheduler that lacks the topic has no objection.
        Err(error) if error.errno != Errno::ENOSYS => finish(manager, update, Err(error), cx),
        _ => finish(manager, update, Ok(revision), cx),
    };
    match expiration {
        Some(expiration) => _ = cx.call(SchedExpiration { id, expiration }, then),
        None if needs_check => _ = cx.call(Feasibility { jobspec }, then),
        None => then(manager, Ok(Empty), cx),
    }
}

/// Makes the checks that need no other service.
fn revise(
    manager: &mut JobManager,
    update: &mut PendingUpdate,
    jobspec: Bytes,
    now: Timestamp,
) -> Result<(Revision, Candidate), Error> {
    update.check_state(&manager.jobs)?;
    let (id, is_owner) = (update.attempt.job, update.caller.cred().is_owner());
    let (job, policies) = (&manager.jobs[id], &manager.settings.policies);
    if let Some(name) = update.updates.get(QUEUE).and_then(Json::as_str) {
        if job.queue() == Some(name) {
            return Err(Error::invalid(format_args!("job {id} is already in queue {name}")));
        }
        access::check_queue(manager, job.userid(), Some(name))?;
        let moved = policies.in_queue(job.demand(), name).map_err(Error::invalid)?;
        update.updates.extend(queue_hosts::constraint_updates(&moved));
    }
    if update.updates.contains_key(QUEUE) || update.updates.contains_key(REQUEUE) {
        follow_requeue_default(policies, &jobspec, &mut update.updates)?;
    }
    let text = stored::with_updates(jobspec, Some(&update.updates))?;
    let candidate = stored::candidate(id, job.userid(), job.urgency(), &text)?;
    let jobspec = stored::jobspec_from_json(&text)?;
    jobspec.validate().map_err(Error::invalid)?;
    let (demand, summary) = (Demand::of(&jobspec), Summary::of(&jobspec));
    if summary.retry.retries > job.summary().retry.retries && !is_owner {
        limits::check_more_attempts(manager, job.userid(), &demand)?;
    }
    // A guest who asks for more time must still be allowed to submit to the queue.
    let or_endless = |demand: &Demand| demand.duration.unwrap_or(Duration::MAX);
    if or_endless(&demand) > or_endless(job.demand()) && !is_owner {
        access::check_queue(manager, job.userid(), demand.queue.as_deref())?;
    }
    // The owner may give a job more time than its queue allows, but not move it to a queue that it does not fit.
    let may_exceed = is_owner && !update.updates.contains_key(QUEUE);
    let excess = limits::check_queue_limits(policies, &demand)
        .err()
        .filter(|_| demand != **job.demand());
    if let Some(error) = excess.clone().filter(|_| !may_exceed) {
        return Err(error);
    }
    let running = job.resources().filter(|_| update.updates.contains_key(DURATION));
    let revision = Revision {
        immutable: excess.is_some() && !job.flags().contains(Flags::IMMUTABLE),
        expiration: running
            .map(|resources| new_expiration(resources, &demand, now))
            .transpose()?,
        request: manager.jobs.intern(demand.into(), summary.into()),
    };
    Ok((revision, candidate))
}

/// Adds the updates that keep a job's `requeue` right: a value of its user's is no longer a queue's default, and a job
/// that has only a default gets that of the queue to which it moves.
fn follow_requeue_default(policies: &Policies, jobspec: &[u8], updates: &mut Object) -> Result<(), Error> {
    let mut system = stored::jobspec_from_json(jobspec)?.attributes.system;
    if updates.contains_key(REQUEUE) {
        if system.queue_requeue.is_some() {
            updates.insert(QUEUE_REQUEUE.to_owned(), Json::Null);
        }
        return Ok(());
    }
    let queue = policies.queue(updates.get(QUEUE).and_then(Json::as_str));
    if queue.map_err(Error::invalid)?.apply_requeue_default(&mut system) {
        updates.insert(REQUEUE.to_owned(), system.requeue.into());
        updates.insert(QUEUE_REQUEUE.to_owned(), system.queue_requeue.into());
    }
    Ok(())
}

fn finish(manager: &mut JobManager, update: PendingUpdate, revision: Result<Revision, Error>, cx: &mut Cx) {
    let id = update.attempt.job;
    manager.changes.end(id);
    let Revision {
        request,
        immutable,
        expiration,
    } = match update.check_state(&manager.jobs).and(revision) {
        Ok(revision) => revision,
        Err(error) => return cx.reject(&update.caller, error),
    };
    let detail = Detail::Jobspec(request.demand, request.summary);
    manager.post_with(id, Event::JobspecUpdate(Arc::new(update.updates)), detail, cx);
    if immutable {
        manager.post(id, Event::SetFlags(["immutable".to_owned()].into()), cx);
    }
    if let Some(time) = expiration {
        expiration::set(manager, id, time, cx);
    }
    // The configuration may have changed while the update was being checked.
    queue_hosts::refresh(manager, id, cx);
    manager.advance(id, cx);
    manager.commits.reply_after_commit(&update.caller, Empty);
}

fn new_expiration(resources: &ResourceSet, demand: &Demand, now: Timestamp) -> Result<Timestamp, Error> {
    let Some(duration) = demand.duration else {
        return Ok(Timestamp::ZERO);
    };
    let expiration = resources.starttime.unwrap_or(now) + duration;
    if expiration > now {
        Ok(expiration)
    } else {
        Err(Error::invalid("the job has already run for longer than that"))
    }
}

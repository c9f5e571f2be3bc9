// SPDX-License-Identifier: MPL-2.0
//! Updating a job's jobspec (RFC 21): all of a request, or none of it. J is never changed.
//!
//! A pending job is checked again as if it were submitted. The time limit of a running job may be changed only by the
//! instance owner, and only if the scheduler agrees. The owner may also pass a queue's limits, after which the job's
//! user may update it no more.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use ferroflux_format::{JobId, Timestamp};
use ferroflux_job::{Event, Flags, Object, State};
use ferroflux_jobspec::{Demand, Summary};
use ferroflux_resource::ResourceSet;
use ferroflux_service::{Access, Caller};
use ferroflux_wire::proto::job_manager::{self, Candidate, Detail};
use ferroflux_wire::proto::sched::{Expiration, Feasibility};
use ferroflux_wire::{Empty, Errno, Error, Json};

use super::{Cx, JobManager, Topics, queue_hosts, record};

const DURATION: &str = "attributes.system.duration";
const QUEUE: &str = "attributes.system.queue";
const NAME: &str = "attributes.system.job.name";
const PROJECT: &str = "attributes.system.project";

/// An update on its way through the checks.
struct Update {
    id: JobId,
    updates: Object,
    caller: Caller<job_manager::Update>,
    /// Whether the job was pending when it was asked for.
    pending: bool,
}

/// What an update makes of a job.
struct Revision {
    demand: Arc<Demand>,
    summary: Arc<Summary>,
    /// The owner has passed a limit.
    immutable: bool,
    /// The new end of a running job's time; zero for none.
    expiration: Option<Timestamp>,
}

pub(super) fn serve(topics: &mut Topics) {
    topics.defer(Access::Anyone, JobManager::begin_update);
}

fn check_value(key: &str, value: &Json) -> Result<(), Error> {
    let (valid, expected) = match key {
        DURATION => (value.as_f64().is_some_and(|seconds| seconds >= 0.0), "a number of seconds, or 0 for no limit"),
        QUEUE | NAME | PROJECT => (value.as_str().is_some_and(|text| !text.is_empty()), "a string that is not empty"),
        _ => {
            return Err(Error::invalid(format_args!(
                "{key} cannot be updated: only duration, queue, name and project can"
            )));
        }
    };
    if valid { Ok(()) } else { Err(Error::invalid(format_args!("{key} must be {expected}"))) }
}

/// A scheduler that lacks a topic has no objection.
fn unless_unknown(answer: Result<Empty, Error>) -> Result<(), Error> {
    answer.map(drop).or_else(|error| if error.errno == Errno::ENOSYS { Ok(()) } else { Err(error) })
}

impl JobManager {
    fn begin_update(
        &mut self,
        job_manager::Update { id, updates }: job_manager::Update,
        caller: &Caller<job_manager::Update>,
        cx: &mut Cx,
    ) -> Result<(), Error> {
        self.commits.check_writable()?;
        if updates.is_empty() {
            return Err(Error::invalid("there is nothing to update"));
        }
        updates.iter().try_for_each(|(key, value)| check_value(key, value))?;
        let (is_owner, job) = (caller.cred().is_owner(), self.active_job(id, caller.cred())?);
        let pending = job.fold.state.is_pending();
        if job.fold.flags.contains(Flags::IMMUTABLE) && !is_owner {
            return Err(Error::denied("job is immutable due to previous instance owner update"));
        } else if !pending && updates.contains_key(QUEUE) {
            return Err(Error::invalid("only a pending job can be moved to another queue"));
        } else if !pending && updates.contains_key(DURATION) && !is_owner {
            return Err(Error::denied("only the instance owner may change the time limit of a running job"));
        }
        let user = job.fold.userid;
        self.charge(&[id], caller, false)?;
        self.active_job(id, caller.cred())?.begin_change(id)?;
        let queue = updates.get(QUEUE).and_then(Json::as_str).or(self.jobs[&id].demand.queue.as_deref());
        let strangers = self.strangers([(user, queue)].into_iter(), cx);
        let update = Update { id, updates, caller: caller.clone(), pending };
        self.look_up_accounts(strangers, cx, move |_, cx| {
            record::read_jobspecs(vec![id], cx, |manager, mut found, cx| {
                manager.propose(update, found.swap_remove(0).1, cx);
            });
        });
        Ok(())
    }

    /// Puts an update before the site's plug-ins.
    fn propose(&mut self, mut update: Update, jobspec: Result<Bytes, Error>, cx: &mut Cx) {
        match self.check_plugins().and(jobspec).and_then(|jobspec| self.revise(&mut update, jobspec, cx.wall_time())) {
            Ok((revision, candidate)) => self.validate(vec![candidate], cx, |manager, mut refusals, cx| match refusals
                .remove(&update.id)
                .map_or_else(|| manager.check_unmoved(&update), Err)
            {
                Ok(()) => manager.consult_scheduler(update, revision, cx),
                Err(error) => manager.end_update(update, Err(error), cx),
            }),
            Err(error) => self.end_update(update, Err(error), cx),
        }
    }

    fn consult_scheduler(&mut self, update: Update, revision: Revision, cx: &mut Cx) {
        let (id, expiration, jobspec) = (update.id, revision.expiration, revision.demand.clone());
        let needs_check = update.pending && jobspec != self.jobs[&id].demand;
        let end = |manager: &mut Self, answer, cx: &mut Cx| {
            manager.end_update(update, unless_unknown(answer).map(|()| revision), cx);
        };
        match expiration {
            Some(expiration) => _ = cx.call(Expiration { id: ferroflux_job::AttemptId::first(id), expiration }, end),
            None if needs_check => _ = cx.call(Feasibility { jobspec }, end),
            None => end(self, Ok(Empty), cx),
        }
    }

    fn revise(&mut self, update: &mut Update, jobspec: Bytes, now: Timestamp) -> Result<(Revision, Candidate), Error> {
        self.check_unmoved(update)?;
        let job = &self.jobs[&update.id];
        if let Some(name) = update.updates.get(QUEUE).and_then(Json::as_str) {
            if job.demand.queue.as_deref() == Some(name) {
                return Err(Error::invalid(format_args!("job {} is already in queue {name}", update.id)));
            }
            self.check_queue(job.fold.userid, Some(name))?;
            let moved = self.settings.policies.in_queue(&job.demand, name).map_err(Error::invalid)?;
            update.updates.extend(queue_hosts::constraint_updates(&moved));
        }
        let text = record::with_updates(jobspec, Some(&update.updates))?;
        let candidate = record::candidate(update.id, job.fold.userid, job.fold.urgency, &text)?;
        let jobspec = record::jobspec_from_json(&text)?;
        jobspec.validate().map_err(Error::invalid)?;
        let demand = Demand::of(&jobspec);
        // More time is more than the queue has agreed to, so it must still be open to the job's user.
        let or_endless = |demand: &Demand| demand.duration.unwrap_or(Duration::MAX);
        if or_endless(&demand) > or_endless(&job.demand) && !update.caller.cred().is_owner() {
            self.check_queue(job.fold.userid, demand.queue.as_deref())?;
        }
        // The owner may give a job more time than its queue allows, but not move it to a queue that it does not fit.
        let may_exceed = update.caller.cred().is_owner() && !update.updates.contains_key(QUEUE);
        let excess = self.check_limits(&demand).err().filter(|_| demand != *job.demand);
        if let Some(error) = excess.clone().filter(|_| !may_exceed) {
            return Err(error);
        }
        let running = job.resources.as_deref().filter(|_| update.updates.contains_key(DURATION));
        let revision = Revision {
            immutable: excess.is_some() && !job.fold.flags.contains(Flags::IMMUTABLE),
            expiration: running.map(|resources| new_expiration(resources, &demand, now)).transpose()?,
            demand: self.intake.demands.intern(demand.into()),
            summary: self.intake.summaries.intern(Summary::of(&jobspec).into()),
        };
        Ok((revision, candidate))
    }

    /// Fails if the job has started or ended since the update was asked for.
    fn check_unmoved(&self, &Update { id, pending, .. }: &Update) -> Result<(), Error> {
        match self.jobs.get(&id).map(|job| job.fold.state) {
            Some(State::Run) if pending => Err(Error::new(Errno::EAGAIN, format_args!("job {id} has just started"))),
            Some(state) if state <= State::Run => Ok(()),
            _ => Err(Error::invalid(format_args!("job {id} has ended"))),
        }
    }

    fn end_update(&mut self, update: Update, revision: Result<Revision, Error>, cx: &mut Cx) {
        self.end_change(update.id);
        match self.check_unmoved(&update).and(revision) {
            Ok(revision) => {
                self.apply_update(update.id, update.updates, revision, cx);
                self.reply_after_commit(&update.caller, Empty);
            }
            Err(error) => cx.reject(&update.caller, error),
        }
    }

    fn apply_update(&mut self, id: JobId, updates: Object, revision: Revision, cx: &mut Cx) {
        let Revision { demand, summary, immutable, expiration } = revision;
        let Some(job) = self.jobs.get_mut(&id) else { return };
        job.updates.get_or_insert_default().extend(updates.clone());
        let former_summary = std::mem::replace(&mut job.summary, summary.clone());
        if std::mem::replace(&mut job.demand, demand.clone()) != demand {
            self.withdraw_request(id);
        }
        self.post_with(id, Event::JobspecUpdate(Arc::new(updates)), Detail::Jobspec(demand, summary), cx);
        if immutable {
            self.post(id, Event::SetFlags(["immutable".to_owned()].into()), cx);
        }
        expiration.inspect(|&expiration| self.set_expiration(id, expiration, cx));
        self.rename(id, &former_summary, cx);
        // The configuration may have changed while the update was being checked.
        self.follow_queue(id, cx);
        self.advance(id, cx);
    }
}

fn new_expiration(resources: &ResourceSet, demand: &Demand, now: Timestamp) -> Result<Timestamp, Error> {
    let Some(duration) = demand.duration else { return Ok(Timestamp::ZERO) };
    let expiration = resources.starttime.unwrap_or(now) + duration;
    if expiration > now { Ok(expiration) } else { Err(Error::invalid("the job has already run for longer than that")) }
}

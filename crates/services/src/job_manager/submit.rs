// SPDX-License-Identifier: MPL-2.0
//! Taking new jobs from ingest: each is refused with the cause, or gets its record and its first events.
//!
//! Batches are taken strictly in turn, even if one must wait for an answer from outside.

use std::collections::VecDeque;
use std::time::Duration;

use ferroflux_format::{JobId, Timestamp, UserId};
use ferroflux_job::{Event, State};
use ferroflux_jobspec::{Demand, Summary};
use ferroflux_service::{Access, Caller};
use ferroflux_wire::proto::ingest::Ticket;
use ferroflux_wire::proto::job_manager::{Detail, GetInfo, Info, NewJob, Receipt, Refusal, SubmitJobs, Submitted};
use ferroflux_wire::{Errno, Error};
use rustc_hash::FxHashSet;

use super::commit::NewRecord;
use super::interner::Interner;
use super::job::Job;
use super::plugin::Refusals;
use super::{Cx, JobManager, Topics, record};

#[derive(Default)]
pub(super) struct Intake {
    /// The largest id of any job so far.
    pub max_id: JobId,
    /// The `t_submit` of the latest batch. Each batch has a later one, so that it gives the order of arrival.
    pub last_arrival: Timestamp,
    pub demands: Interner<Demand>,
    pub summaries: Interner<Summary>,
    /// Ingest bounds this, since it waits for the answers.
    waiting: VecDeque<Submission>,
    busy: bool,
}

/// A batch on its way in.
struct Submission {
    caller: Caller<SubmitJobs>,
    jobs: Vec<NewJob>,
    tickets: Vec<(UserId, Ticket, Receipt)>,
}

pub(super) fn serve(topics: &mut Topics) {
    topics.query(Access::Unconfined, |manager, GetInfo, _, _| Ok(Info { max_jobid: manager.intake.max_id }));
    topics.defer(Access::Owner, |manager, SubmitJobs { jobs, mut tickets }, caller, cx| {
        let is_taken =
            |ticket, user| manager.receipts.are_wanted() && manager.takes_ticket((ticket, user), cx.wall_time());
        tickets.retain(|(user, ticket, _)| is_taken(*ticket, *user));
        let submission = Submission { caller: caller.clone(), jobs, tickets };
        manager.with_disk_tried(cx, |manager, cx| {
            manager.intake.waiting.push_back(submission);
            manager.take_submissions(cx);
        });
        Ok(())
    });
}

impl JobManager {
    pub(super) fn take_submissions(&mut self, cx: &mut Cx) {
        while !self.intake.busy
            && let ready @ (Ok(true) | Err(_)) = self.plugins_ready()
            && let Some(submission) = self.intake.waiting.pop_front()
        {
            let wishes = submission.jobs.iter().map(|job| (job.userid, job.demand.queue.as_deref()));
            let strangers = self.strangers(wishes, cx);
            if let Err(error) = ready {
                cx.reject(&submission.caller, error);
            } else if strangers.is_empty() && !self.plugins.has_validator() {
                self.admit(submission, Refusals::default(), cx);
            } else {
                self.intake.busy = true;
                self.look_up_accounts(strangers, cx, |manager, cx| manager.validate_submission(submission, cx));
            }
        }
    }

    fn validate_submission(&mut self, submission: Submission, cx: &mut Cx) {
        let candidate = |job: &NewJob| record::candidate(job.id, job.userid, job.urgency, &job.jobspec);
        let candidates = submission.jobs.iter().map(candidate).collect();
        let conclude = |manager: &mut Self, refusals: Result<_, Error>, cx: &mut Cx| {
            match refusals {
                Ok(refusals) => manager.admit(submission, refusals, cx),
                Err(error) => cx.reject(&submission.caller, error),
            }
            manager.intake.busy = false;
            cx.at(cx.now(), Self::take_submissions);
        };
        match self.check_plugins().and(candidates) {
            Ok(candidates) => {
                self.validate(candidates, cx, |manager, refusals, cx| conclude(manager, Ok(refusals), cx))
            }
            Err(error) => conclude(self, Err(error), cx),
        }
    }

    fn admit(&mut self, Submission { caller, jobs, mut tickets }: Submission, mut refusals: Refusals, cx: &mut Cx) {
        if let Err(error) = self.ending.check_open().and_then(|()| self.commits.check_writable()) {
            return cx.reject(&caller, error);
        }
        self.intake.last_arrival = cx.wall_time().max(self.intake.last_arrival + Duration::from_micros(1));
        for (.., late) in tickets.extract_if(.., |(user, ticket, _)| self.receipts.get((*ticket, *user)).is_some()) {
            let error = Error::new(Errno::EALREADY, "the ticket of this submission has been used");
            refusals.extend(late.ids.into_iter().flatten().map(|id| (id, error.clone())));
        }
        let mut refused = Vec::new();
        for job in jobs {
            let id = job.id;
            if let Some(error) = refusals.remove(&id).or_else(|| self.admit_job(job, cx).err()) {
                refused.push(Refusal::new(id, error));
            }
        }
        let refused_ids: FxHashSet<_> = refused.iter().map(|refusal| refusal.id).collect();
        for (user, ticket, mut receipt) in tickets {
            receipt.ids.iter_mut().for_each(|id| _ = id.take_if(|id| refused_ids.contains(id)));
            self.receipts.keep((ticket, user), receipt.clone());
            self.commits.next.receipts.push(((ticket, user), receipt));
        }
        self.commits.next.submissions.push((caller, Submitted { refused }));
    }

    fn admit_job(&mut self, new: NewJob, cx: &mut Cx) -> Result<(), Error> {
        let id = new.id;
        if id <= self.intake.max_id && (self.jobs.contains_key(&id) || self.history.get(id).is_some()) {
            return Err(Error::new(Errno::EEXIST, format_args!("job {id} exists already")));
        }
        self.check_queue(new.userid, new.demand.queue.as_deref())?;
        self.check_limits(&new.demand)?;
        self.check_quota(new.userid, new.jobspec.len())?;
        let plan = self.plan_dependencies(&new)?;

        let NewJob { userid, urgency, flags, signed, jobspec, demand, summary, .. } = new;
        let (demand, summary) = (self.intake.demands.intern(demand), self.intake.summaries.intern(summary));
        self.intake.max_id = self.intake.max_id.max(id);
        self.jobs.insert(id, Job::new(demand.clone(), summary.clone()));
        self.count_job(id, userid, jobspec.len());
        self.waiters.expect(flags);
        self.commits.next.records.push(NewRecord { id, signed, jobspec });
        self.post_with(id, Event::Submit { userid, urgency, flags }, Detail::Jobspec(demand, summary), cx);
        self.add_dependencies(id, plan, cx);
        self.advance(id, cx);
        Ok(())
    }

    /// Checks that a queue takes a job of `user` now.
    pub(super) fn check_queue(&self, user: UserId, name: Option<&str>) -> Result<(), Error> {
        let queue = self.settings.policies.queue(name).map_err(Error::invalid)?;
        self.queues.check_enabled(name)?;
        self.accounts.check(user, queue, name)
    }

    /// Checks a request against the limits of its queue.
    pub(super) fn check_limits(&self, demand: &Demand) -> Result<(), Error> {
        let queue = self.settings.policies.queue(demand.queue.as_deref()).map_err(Error::invalid)?;
        queue.limits.check(demand).map_err(|excess| match &demand.queue {
            Some(name) => Error::invalid(format_args!("queue {name}: {excess}")),
            None => Error::invalid(excess),
        })
    }

    /// Forgets a job whose record could not be written. No other service has heard of it.
    pub(super) fn take_back(&mut self, id: JobId, cx: &mut Cx) {
        if self.jobs.get(&id).is_some_and(|job| job.fold.state != State::Inactive) {
            self.release_dependents(id, cx);
        }
        if let Some(job) = self.jobs.remove(&id) {
            self.running -= usize::from(job.fold.state >= State::Run);
            self.discount_job(id, job.fold.userid);
            self.waiters.retract(id, job.fold.flags, cx);
        }
    }
}

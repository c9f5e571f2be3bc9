// SPDX-License-Identifier: MPL-2.0
//! Waiting for jobs to end: reaping waitable jobs, whose result can be taken once, and streams of outcomes.

use std::collections::{BTreeMap, VecDeque};

use ferroflux_format::JobId;
use ferroflux_job::{Flags, Outcome};
use ferroflux_service::{Access, Caller};
use ferroflux_wire::proto::job_manager::{Outcomes, Reaped, Wait, WaitOutcomes};
use ferroflux_wire::{Errno, Error, Sender};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::history::History;
use super::jobs::{self, Job, JobChange, Jobs};
use super::{Cx, Topics, check_count};
use crate::common::check_job_access;

struct OutcomeStream {
    caller: Caller<WaitOutcomes>,
    /// How many of its jobs are active.
    remaining: usize,
    ready: Outcomes,
}

#[derive(Default)]
pub(super) struct Waiters {
    /// How many waitable jobs are active.
    waitable: usize,
    /// The results that nobody has taken. Purging their jobs leaves them here.
    results: BTreeMap<JobId, Outcome>,
    /// The jobs whose results were taken, until the next transaction records that.
    reaped: Vec<JobId>,
    for_one: FxHashMap<JobId, Caller<Wait>>,
    for_any: VecDeque<Caller<Wait>>,
    streams_opened: u64,
    streams: BTreeMap<u64, OutcomeStream>,
    /// The streams that wait for each active job. Some may have ended.
    watched: FxHashMap<JobId, SmallVec<[u64; 1]>>,
    /// The streams that have outcomes to send.
    touched: Vec<u64>,
}

impl Waiters {
    pub fn on_transition(&mut self, job: &Job, change: JobChange, cx: &mut Cx) {
        match change {
            JobChange::Added => self.waitable += usize::from(is_waitable(job)),
            JobChange::Retired => self.report_end(job, cx),
            JobChange::RolledBack => self.report_refusal(job, cx),
            JobChange::Posted(..) | JobChange::Updated(_) => {}
        }
    }

    /// Tells those who wait for a job that its end is committed.
    fn report_end(&mut self, job: &Job, cx: &mut Cx) {
        let id = job.id();
        for number in self.watched.remove(&id).unwrap_or_default() {
            let Some(stream) = self.streams.get_mut(&number) else {
                continue;
            };
            if stream.ready.jobs.is_empty() {
                self.touched.push(number);
            }
            stream.ready.jobs.push((id, job.outcome()));
            stream.remaining -= 1;
        }
        if is_waitable(job) {
            self.waitable -= 1;
            match self.for_one.remove(&id).or_else(|| self.for_any.pop_front()) {
                Some(caller) => self.reap(id, &job.outcome(), &caller, cx),
                None => self.keep_result(id, job.outcome()),
            }
        }
    }

    /// Tells those who wait for a job that it was refused after all.
    fn report_refusal(&mut self, job: &Job, cx: &mut Cx) {
        let id = job.id();
        self.waitable -= usize::from(is_waitable(job));
        if let Some(caller) = self.for_one.remove(&id) {
            cx.reject(&caller, jobs::unknown(id));
        }
        for number in self.watched.remove(&id).unwrap_or_default() {
            if let Some(stream) = self.streams.remove(&number) {
                cx.reject(&stream.caller, jobs::unknown(id));
            }
        }
        self.reject_extra_waiters(cx);
    }

    /// Whether nobody waits.
    pub fn is_empty(&self) -> bool {
        self.for_one.is_empty() && self.for_any.is_empty() && self.streams.is_empty()
    }

    /// Fails every wait for a job that `is_chosen`. The jobs stay as they are, and can be waited for again.
    pub fn fail_waits_for(&mut self, jobs: &Jobs, is_chosen: impl Fn(&Job) -> bool, error: &Error, cx: &mut Cx) {
        for job in jobs.iter().filter(|job| is_chosen(job)) {
            let for_any = if is_waitable(job) { self.for_any.len() } else { 0 };
            for caller in self.for_any.drain(..for_any).chain(self.for_one.remove(&job.id())) {
                cx.reject(&caller, error.clone());
            }
            for number in self.watched.remove(&job.id()).unwrap_or_default() {
                if let Some(stream) = self.streams.remove(&number) {
                    cx.reject(&stream.caller, error.clone());
                }
            }
        }
    }

    pub fn take_reaped(&mut self) -> impl Iterator<Item = JobId> {
        self.reaped.drain(..)
    }

    pub fn keep_result(&mut self, id: JobId, outcome: Outcome) {
        self.results.insert(id, outcome);
    }

    pub fn drop_result(&mut self, id: JobId) {
        self.results.remove(&id);
    }

    pub fn has_result(&self, id: JobId) -> bool {
        self.results.contains_key(&id)
    }

    /// Sends the outcomes that one commit has brought.
    pub fn flush(&mut self, cx: &mut Cx) {
        for number in self.touched.drain(..) {
            let Some(stream) = self.streams.get_mut(&number) else {
                continue;
            };
            cx.reply(&stream.caller, std::mem::take(&mut stream.ready));
            if stream.remaining == 0 {
                cx.end(&stream.caller);
                self.streams.remove(&number);
            }
        }
    }

    pub fn disconnect(&mut self, sender: &Sender) {
        self.for_one.retain(|_, caller| caller.sender() != sender);
        self.for_any.retain(|caller| caller.sender() != sender);
        self.streams.retain(|_, stream| stream.caller.sender() != sender);
        if self.streams.is_empty() {
            self.watched = FxHashMap::default();
        }
    }

    /// Fails the latest callers that wait for any job, if there are not enough jobs left for all of them.
    fn reject_extra_waiters(&mut self, cx: &mut Cx) {
        let unclaimed = (self.waitable - self.for_one.len()).min(self.for_any.len());
        let none_left = || Error::new(Errno::ECHILD, "there are no more waitable jobs");
        for caller in self.for_any.drain(unclaimed..) {
            cx.reject(&caller, none_left());
        }
    }

    fn wait(&mut self, id: JobId, jobs: &Jobs, caller: &Caller<Wait>, cx: &mut Cx) -> Result<(), Error> {
        let result = if id == JobId::ANY {
            self.results.pop_first()
        } else {
            self.results.remove_entry(&id)
        };
        if let Some((id, outcome)) = result {
            self.reap(id, &outcome, caller, cx);
            return Ok(());
        }
        let refusal = |cause| Err(Error::new(Errno::ECHILD, format_args!("job {id} {cause}")));
        match jobs.get(id) {
            _ if id == JobId::ANY => self.for_any.push_back(caller.clone()),
            None => return refusal("is unknown, was not waitable, or has been waited for"),
            Some(job) if !is_waitable(job) => return refusal("was not submitted with --flags=waitable"),
            Some(_) if self.for_one.contains_key(&id) => return refusal("is already being waited for"),
            Some(_) => _ = self.for_one.insert(id, caller.clone()),
        }
        self.reject_extra_waiters(cx);
        Ok(())
    }

    fn reap(&mut self, id: JobId, outcome: &Outcome, caller: &Caller<Wait>, cx: &mut Cx) {
        let success = outcome.is_success();
        let errstr = if success {
            String::new()
        } else {
            describe_failure(outcome)
        };
        cx.reply(caller, Reaped { id, success, errstr });
        self.reaped.push(id);
    }

    fn wait_outcomes(
        &mut self,
        mut ids: Vec<JobId>,
        jobs: &Jobs,
        history: &History,
        caller: &Caller<WaitOutcomes>,
        cx: &mut Cx,
    ) -> Result<(), Error> {
        let (mut active, mut ready) = (Vec::new(), Outcomes::default());
        ids.sort_unstable();
        ids.dedup();
        for id in ids {
            let userid = if let Some(job) = jobs.get(id) {
                active.push(id);
                job.userid()
            } else {
                let end = history.get(id).ok_or_else(|| jobs::unknown(id))?;
                ready.jobs.push((id, end.outcome.clone()));
                end.userid
            };
            check_job_access(caller.cred(), id, userid, jobs::unknown)?;
        }
        if !ready.jobs.is_empty() {
            cx.reply(caller, ready);
        }
        if active.is_empty() {
            cx.end(caller);
            return Ok(());
        }
        self.streams_opened += 1;
        let stream = OutcomeStream {
            caller: caller.clone(),
            remaining: active.len(),
            ready: Outcomes::default(),
        };
        self.streams.insert(self.streams_opened, stream);
        for id in active {
            let numbers = self.watched.entry(id).or_default();
            // Ended streams are dropped before the list grows, so that callers who come and go leave nothing behind.
            if numbers.len() == numbers.capacity() {
                numbers.retain(|number| self.streams.contains_key(number));
            }
            numbers.push(self.streams_opened);
        }
        Ok(())
    }

    pub fn check_invariants(&self, jobs: &Jobs) -> Result<(), String> {
        check_count(
            "waitable jobs",
            self.waitable,
            jobs.iter().filter(|job| is_waitable(job)).count(),
        )?;
        if let Some(id) = self
            .for_one
            .keys()
            .chain(self.watched.keys())
            .find(|id| jobs.get(**id).is_none())
        {
            return Err(format!("job {id} is waited for, and is not active"));
        }
        let watched = self
            .watched
            .values()
            .flatten()
            .filter(|number| self.streams.contains_key(number))
            .count();
        check_count(
            "watched jobs",
            self.streams.values().map(|stream| stream.remaining).sum(),
            watched,
        )
    }
}

pub(super) fn methods(topics: &mut Topics) {
    topics.defer(Access::Owner, |manager, Wait { id }, caller, cx| {
        manager.waiters.wait(id, &manager.jobs, caller, cx)
    });
    topics.defer(Access::Anyone, |manager, WaitOutcomes { ids }, caller, cx| {
        manager
            .waiters
            .wait_outcomes(ids, &manager.jobs, &manager.history, caller, cx)
    });
}

fn is_waitable(job: &Job) -> bool {
    job.flags().contains(Flags::WAITABLE)
}

/// Why a job did not complete. A job shell reports a task that a signal killed as an exit code of 128 plus the signal.
fn describe_failure(outcome: &Outcome) -> String {
    let status = outcome.status.filter(|_| outcome.exception.is_none());
    match status.and_then(|status| ferroflux_sys::signal::description(i32::from(status.exit_code()) - 128)) {
        Some(signal) => format!("{outcome} ({signal})"),
        None => outcome.to_string(),
    }
}

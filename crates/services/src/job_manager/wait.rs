// SPDX-License-Identifier: MPL-2.0
//! Waiting for jobs to end: reaping waitable jobs, whose result can be taken once, and streams of outcomes.

use std::collections::{BTreeMap, VecDeque};

use ferroflux_format::JobId;
use ferroflux_job::{Flags, Fold, Outcome};
use ferroflux_service::{Access, Caller};
use ferroflux_wire::proto::job_manager::{Outcomes, Reaped, Wait, WaitOutcomes};
use ferroflux_wire::{Errno, Error, Sender};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::{Cx, JobManager, Topics, job};
use crate::common::check_job_access;

struct Stream {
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
    for_one: FxHashMap<JobId, Caller<Wait>>,
    for_any: VecDeque<Caller<Wait>>,
    streams_opened: u64,
    streams: BTreeMap<u64, Stream>,
    /// The streams that wait for each active job. Some may have ended.
    watched: FxHashMap<JobId, SmallVec<[u64; 1]>>,
    /// The streams that have outcomes to send.
    touched: Vec<u64>,
}

impl Waiters {
    /// Counts a job that has become active.
    pub fn expect(&mut self, flags: Flags) {
        self.waitable += usize::from(flags.contains(Flags::WAITABLE));
    }

    /// Takes back [`Waiters::expect`], for a job that was refused after all.
    pub fn retract(&mut self, id: JobId, flags: Flags, cx: &mut Cx) {
        self.waitable -= usize::from(flags.contains(Flags::WAITABLE));
        self.for_one.remove(&id).inspect(|caller| cx.reject(caller, job::unknown(id)));
        for number in self.watched.remove(&id).unwrap_or_default() {
            self.streams.remove(&number).inspect(|stream| cx.reject(&stream.caller, job::unknown(id)));
        }
        self.dismiss_surplus(cx);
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
            let Some(stream) = self.streams.get_mut(&number) else { continue };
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
    fn dismiss_surplus(&mut self, cx: &mut Cx) {
        let unclaimed = (self.waitable - self.for_one.len()).min(self.for_any.len());
        let none_left = || Error::new(Errno::ECHILD, "there are no more waitable jobs");
        self.for_any.drain(unclaimed..).for_each(|caller| cx.reject(&caller, none_left()));
    }
}

pub(super) fn serve(topics: &mut Topics) {
    topics.defer(Access::Owner, JobManager::wait);
    topics.defer(Access::Anyone, JobManager::wait_outcomes);
}

impl JobManager {
    fn wait(&mut self, Wait { id }: Wait, caller: &Caller<Wait>, cx: &mut Cx) -> Result<(), Error> {
        let waiters = &mut self.waiters;
        let result = if id == JobId::ANY { waiters.results.pop_first() } else { waiters.results.remove_entry(&id) };
        if let Some((id, outcome)) = result {
            self.reap(id, &outcome, caller, cx);
            return Ok(());
        }
        let refusal = |cause| Err(Error::new(Errno::ECHILD, format_args!("job {id} {cause}")));
        match self.jobs.get(&id) {
            _ if id == JobId::ANY => waiters.for_any.push_back(caller.clone()),
            None => return refusal("is unknown, was not waitable, or has been waited for"),
            Some(job) if !job.fold.flags.contains(Flags::WAITABLE) => {
                return refusal("was not submitted with --flags=waitable");
            }
            Some(_) if waiters.for_one.contains_key(&id) => return refusal("is already being waited for"),
            Some(_) => _ = waiters.for_one.insert(id, caller.clone()),
        }
        waiters.dismiss_surplus(cx);
        Ok(())
    }

    fn reap(&mut self, id: JobId, outcome: &Outcome, caller: &Caller<Wait>, cx: &mut Cx) {
        let success = outcome.is_success();
        cx.reply(
            caller,
            Reaped { id, success, errstr: if success { String::new() } else { describe_failure(outcome) } },
        );
        self.commits.next.reaped.push(id);
    }

    fn wait_outcomes(&mut self, wait: WaitOutcomes, caller: &Caller<WaitOutcomes>, cx: &mut Cx) -> Result<(), Error> {
        let (mut ids, mut active, mut ready) = (wait.ids, Vec::new(), Outcomes::default());
        ids.sort_unstable();
        ids.dedup();
        for id in ids {
            let userid = if let Some(job) = self.jobs.get(&id) {
                active.push(id);
                job.fold.userid
            } else {
                let finished = self.history.get(id).ok_or_else(|| job::unknown(id))?;
                ready.jobs.push((id, finished.outcome.clone()));
                finished.userid
            };
            check_job_access(caller.cred(), id, userid, job::unknown)?;
        }
        if !ready.jobs.is_empty() {
            cx.reply(caller, ready);
        }
        if active.is_empty() {
            cx.end(caller);
            return Ok(());
        }
        let waiters = &mut self.waiters;
        waiters.streams_opened += 1;
        let stream = Stream { caller: caller.clone(), remaining: active.len(), ready: Outcomes::default() };
        waiters.streams.insert(waiters.streams_opened, stream);
        for id in active {
            let numbers = waiters.watched.entry(id).or_default();
            // Before the list grows, so that callers who come and go leave nothing behind.
            if numbers.len() == numbers.capacity() {
                numbers.retain(|number| waiters.streams.contains_key(number));
            }
            numbers.push(waiters.streams_opened);
        }
        Ok(())
    }

    /// Tells those who wait for a job that its end is committed.
    pub(super) fn report_end(&mut self, id: JobId, fold: &Fold, cx: &mut Cx) {
        let waiters = &mut self.waiters;
        for number in waiters.watched.remove(&id).unwrap_or_default() {
            let Some(stream) = waiters.streams.get_mut(&number) else { continue };
            if stream.ready.jobs.is_empty() {
                waiters.touched.push(number);
            }
            stream.ready.jobs.push((id, fold.outcome.clone()));
            stream.remaining -= 1;
        }
        if fold.flags.contains(Flags::WAITABLE) {
            waiters.waitable -= 1;
            match waiters.for_one.remove(&id).or_else(|| waiters.for_any.pop_front()) {
                Some(caller) => self.reap(id, &fold.outcome, &caller, cx),
                None => waiters.keep_result(id, fold.outcome.clone()),
            }
        }
    }
}

/// Why a job did not complete. A job shell reports a task that a signal killed as an exit code of 128 plus the signal.
fn describe_failure(outcome: &Outcome) -> String {
    let status = outcome.status.filter(|_| outcome.exception.is_none());
    match status.and_then(|status| ferroflux_sys::signal::description(i32::from(status.exit_code()) - 128)) {
        Some(signal) => format!("{outcome} ({signal})"),
        None => outcome.to_string(),
    }
}

// SPDX-License-Identifier: MPL-2.0
//! Jobs by their ids, and `job-list.list-id`, which can wait for a job to reach a state.

use std::collections::BTreeMap;
use std::mem;

use ferroflux_format::JobId;
use ferroflux_job::State;
use ferroflux_service::Caller;
use ferroflux_wire::proto::job_info::no_such_job;
use ferroflux_wire::proto::job_list::{AttributeSet, JobInfo, ListId, OneJob};
use ferroflux_wire::{Error, Sender};

use super::archive::{Archive, BrokenIndex};
use super::{Cx, JobList, privacy, reasons};

pub fn begin(list: &mut JobList, request: ListId, caller: &Caller<ListId>, cx: &mut Cx) -> Result<(), Error> {
    let attributes = AttributeSet::named(&request.attrs)?;
    let state = request.state.unwrap_or_default().max(State::Depend);
    JobQuery {
        caller: caller.clone(),
        id: request.id,
        attributes,
        state,
    }
    .look_up(list, cx);
    Ok(())
}

struct JobQuery {
    caller: Caller<ListId>,
    id: JobId,
    attributes: AttributeSet,
    /// The state that the job must have reached.
    state: State,
}

/// The queries that wait for a job to change its state.
#[derive(Default)]
pub struct StateWaiters(BTreeMap<JobId, Vec<JobQuery>>);

impl StateWaiters {
    pub fn drop_all_of(&mut self, sender: &Sender) {
        self.0.retain(|_, queries| {
            queries.retain(|query| query.caller.sender() != sender);
            !queries.is_empty()
        });
    }
}

impl JobQuery {
    fn look_up(self, list: &mut JobList, cx: &mut Cx) {
        list.when_ready(cx, |list, ready, cx| match ready {
            Ok(()) => list.find(vec![self.id], cx, |list, found, cx| match found {
                Ok(mut found) => self.consider(found.pop().flatten(), list, cx),
                Err(BrokenIndex) => self.look_up(list, cx),
            }),
            Err(error) => cx.reject(&self.caller, error),
        });
    }

    fn consider(self, job: Option<JobInfo>, list: &mut JobList, cx: &mut Cx) {
        match job.filter(|job| !self.caller.cred().is_blind_to(job.userid)) {
            None => cx.reject(&self.caller, no_such_job(self.id)),
            Some(job) if job.state < self.state => list.waiters.0.entry(self.id).or_default().push(self),
            Some(job) if self.attributes.has("annotations") => {
                reasons::add(vec![job], list, cx, move |_, jobs, cx| {
                    for job in jobs {
                        self.answer(job, cx);
                    }
                });
            }
            Some(job) => self.answer(job, cx),
        }
    }

    fn answer(&self, job: JobInfo, cx: &mut Cx) {
        let job = privacy::as_seen_by(self.caller.cred(), job);
        let reply = OneJob {
            job,
            attributes: self.attributes,
        };
        cx.reply(&self.caller, reply);
    }
}

impl JobList {
    /// Runs `then` on the job of each of `ids`, in the same order. If all are active, it does so at once.
    pub fn find(
        &mut self,
        ids: Vec<JobId>,
        cx: &mut Cx,
        then: impl FnOnce(&mut Self, Result<Vec<Option<JobInfo>>, BrokenIndex>, &mut Cx) + 'static,
    ) {
        let mut jobs: Vec<_> = ids.iter().map(|&id| self.active.info(id)).collect();
        let others: Vec<_> = ids.into_iter().filter(|&id| !self.active.contains(id)).collect();
        if others.is_empty() {
            return then(self, Ok(jobs), cx);
        }
        let fill_gaps = move |archive: &mut Archive| {
            let gaps = jobs.iter_mut().filter(|job| job.is_none());
            for (gap, job) in gaps.zip(archive.get(&others)?) {
                *gap = job;
            }
            Ok(jobs)
        };
        self.finished.with_archive(cx, fill_gaps, then);
    }

    /// Looks again at the queries about a job whose state has changed.
    pub fn recheck_waiters_of(&mut self, id: JobId, cx: &mut Cx) {
        for query in self.waiters.0.remove(&id).unwrap_or_default() {
            query.look_up(self, cx);
        }
    }

    /// Looks again at every query, after a gap in the journal.
    pub fn recheck_waiters(&mut self, cx: &mut Cx) {
        for query in mem::take(&mut self.waiters.0).into_values().flatten() {
            query.look_up(self, cx);
        }
    }
}

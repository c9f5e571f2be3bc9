// SPDX-License-Identifier: MPL-2.0
//! The scheduler's side of the allocation protocol (RFC 27), as separate requests and in batches.
//!
//! Requests only change the scheduler's state. One pass at the end of a wake-up serves them all, and its answers go
//! out in one message.

use std::mem;
use std::sync::Arc;

use ferroflux_format::{JobId, Timestamp};
use ferroflux_sched::{GrowError, Job, Refusal, Scheduler};
use ferroflux_service::{Access, Caller, Methods};
use ferroflux_wire::proto::kvs::{Apply, Op};
use ferroflux_wire::proto::sched::{
    Alloc, Answer, Answers, Batch, Cancel, Change, Cleanup, Expiration, Free, Grow, Grown, Prioritize, Verdict,
};
use ferroflux_wire::{Bytes, Empty, Errno, Error};
use rustc_hash::FxHashMap;

use super::{Cx, Sched};
use crate::common::unless_zero;

/// Answers that are yet to be sent, and who is to have them.
#[derive(Default)]
pub(super) struct Outbox {
    answers: Vec<Answer>,
    /// Who sends batches.
    batcher: Option<Caller<Batch>>,
    /// The open requests that came on their own.
    singles: FxHashMap<JobId, Caller<Alloc>>,
}

pub(super) fn serve(methods: &mut Methods<Sched>) {
    methods.defer(Access::Owner, |sched, Batch { changes }, caller, _| {
        sched.outbox.batcher = Some(caller.clone());
        sched.apply(changes)
    });
    methods.defer(Access::Owner, |sched, alloc: Alloc, caller, cx| {
        let id = alloc.id;
        match sched.scheduler.as_ref().filter(|_| sched.ready) {
            None => return Err(Error::new(Errno::EAGAIN, "the scheduler is not ready")),
            Some(scheduler) if scheduler.knows(id) => {
                cx.reply(caller, Answer { id, verdict: Verdict::Deny(Some(Refusal::Duplicate.to_string())) });
                return Ok(());
            }
            Some(_) => sched.outbox.singles.insert(id, caller.clone()),
        };
        sched.apply([Change::Alloc(alloc)])
    });
    methods.defer(Access::Owner, |sched, Cancel { id }, _, _| sched.apply([Change::Cancel(id)]));
    methods.defer(Access::Owner, |sched, free: Free, _, _| sched.apply([Change::Free(free)]));
    methods.defer(Access::Owner, |sched, Prioritize { jobs }, _, _| {
        sched.apply(jobs.into_iter().map(|(id, priority)| Change::Prioritize(id, priority)))
    });
    methods.defer(Access::Owner, |sched, Expiration { id, expiration }, caller, cx| {
        sched.answer_with_jobs(caller, cx, move |scheduler, _| match scheduler.set_end(id, unless_zero(expiration)) {
            true => Ok(Empty),
            false => Err(Error::not_found(format_args!("job {id} holds no resources"))),
        })
    });
    methods.defer(Access::Owner, |sched, request: Grow, caller, cx| {
        sched.answer_with_jobs(caller, cx, move |scheduler, now| grow(scheduler, &request, now))
    });
}

fn grow(scheduler: &mut Scheduler, Grow { id, nnodes, jobspec }: &Grow, now: Timestamp) -> Result<Grown, Error> {
    match scheduler.grow(*id, jobspec, *nnodes, now) {
        Ok(added) => Ok(Grown { added: Arc::new(added) }),
        Err(error @ (GrowError::Busy | GrowError::Reserved)) => Err(Error::new(Errno::EAGAIN, error)),
        Err(error) => Err(Error::invalid(error)),
    }
}

impl Sched {
    fn apply(&mut self, changes: impl IntoIterator<Item = Change>) -> Result<(), Error> {
        for change in changes {
            let Some(scheduler) = self.scheduler.as_mut().filter(|_| self.ready) else { break };
            match change {
                Change::Alloc(Alloc { id, priority, t_submit, jobspec: demand, readmit, .. }) => {
                    let job = Job { id, priority: priority.0, t_submit, demand };
                    if let Err(refusal) = if readmit { scheduler.readmit(job) } else { scheduler.submit(job) } {
                        self.deny(id, &refusal);
                    }
                }
                Change::Cancel(id) => {
                    self.outbox.answers.extend(scheduler.cancel(id).then_some(Answer { id, verdict: Verdict::Cancel }));
                }
                Change::Prioritize(id, priority) => scheduler.prioritize(id, priority.0),
                Change::Cleanup(Cleanup { id, ranks, end }) => scheduler.clean_up(id, &ranks, end),
                Change::CleanupTime(time) => scheduler.set_cleanup_time(time),
                Change::Free(Free { id, last: true, .. }) => scheduler.free(id),
                Change::Free(Free { id, resources, .. }) => {
                    resources.iter().for_each(|resources| scheduler.free_ranks(id, resources.ranks()));
                }
            }
        }
        Ok(())
    }

    pub(super) fn deny(&mut self, id: JobId, refusal: &Refusal) {
        self.counters.denied += 1;
        self.outbox.answers.push(Answer { id, verdict: Verdict::Deny(Some(refusal.to_string())) });
    }

    /// Starts the jobs that can start, and sends all answers.
    pub(super) fn schedule(&mut self, cx: &mut Cx) {
        let Some(scheduler) = self.scheduler.as_mut().filter(|_| self.ready) else { return };
        let Outbox { answers, batcher, singles } = &mut self.outbox;
        scheduler.schedule(cx.wall_time(), |start| {
            self.counters.allocated += 1;
            let verdict = Verdict::Success { resources: Some(Arc::new(start.resources())), annotations: None };
            answers.push(Answer { id: start.id, verdict });
        });
        if !singles.is_empty() {
            for answer in mem::take(answers) {
                match singles.remove(&answer.id) {
                    Some(caller) => answer_single(caller, answer, cx),
                    None => answers.push(answer),
                }
            }
        }
        if let Some(caller) = batcher.as_ref().filter(|_| !answers.is_empty()) {
            cx.reply(caller, Answers { answers: mem::take(answers) });
        }
    }
}

/// Outside a batch it is for the scheduler to commit R before it answers.
fn answer_single(caller: Caller<Alloc>, answer: Answer, cx: &mut Cx) {
    let Verdict::Success { resources: Some(resources), .. } = &answer.verdict else { return cx.reply(&caller, answer) };
    let json = Bytes::from(serde_json::to_vec(resources).expect("R has only strings as keys"));
    cx.call(Apply { ops: vec![Op::put(answer.id.kvs_key("R"), json)] }, move |sched, result, cx| {
        if let (Err(_), Some(scheduler)) = (&result, &mut sched.scheduler) {
            scheduler.free(answer.id);
        }
        cx.respond(&caller, result.map(|_| answer));
    });
}

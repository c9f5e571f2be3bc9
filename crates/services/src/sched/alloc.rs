// SPDX-License-Identifier: MPL-2.0
//! The scheduler's side of the allocation protocol (RFC 27), as separate requests and in batches.
//!
//! Requests only change the scheduler's state. One pass at the end of a wake-up serves them all, and its answers go
//! out in one message.

use std::mem;
use std::sync::Arc;

use ferroflux_job::AttemptId;
use ferroflux_sched::{Account, Decision, GrowError, Infeasible, SchedJob};
use ferroflux_service::{Access, Caller, Methods};
use ferroflux_wire::proto::kvs::{Apply, Op};
use ferroflux_wire::proto::sched::{
    Alloc, AllocResult, Answer, Answers, CancelAlloc, Cleanup, Free, Grown, Prioritize, Restriction, SchedBatch,
    SchedChange, SchedExpiration, SchedGrow,
};
use ferroflux_wire::{Bytes, Empty, Errno, Error};
use rustc_hash::FxHashMap;

use super::{Cx, Sched};
use crate::common::unless_zero;

/// Answers that are yet to be sent, and who is to have them.
#[derive(Default)]
pub(super) struct AnswerOutbox {
    answers: Vec<Answer>,
    /// The sender of the last batch, who gets the answers to all batches.
    batcher: Option<Caller<SchedBatch>>,
    /// The open requests that came on their own.
    singles: FxHashMap<AttemptId, Caller<Alloc>>,
}

pub(super) fn methods(methods: &mut Methods<Sched>) {
    methods.defer(Access::Owner, |sched, SchedBatch { changes }, caller, _| {
        sched.outbox.batcher = Some(caller.clone());
        sched.apply(changes)
    });
    methods.defer(Access::Owner, |sched, alloc: Alloc, caller, cx| {
        let id = alloc.id;
        if sched.ready_scheduler()?.knows(id) {
            cx.reply(caller, denial(id, &Infeasible::Duplicate));
            return Ok(());
        }
        sched.outbox.singles.insert(id, caller.clone());
        sched.apply([SchedChange::Alloc(alloc)])
    });
    methods.defer(Access::Owner, |sched, CancelAlloc { id }, _, _| {
        sched.apply([SchedChange::Cancel(id)])
    });
    methods.defer(Access::Owner, |sched, free: Free, _, _| {
        sched.apply([SchedChange::Free(free)])
    });
    methods.defer(Access::Owner, |sched, Prioritize { jobs }, _, _| {
        sched.apply(
            jobs.into_iter()
                .map(|(id, priority)| SchedChange::Prioritize(AttemptId::first(id), priority)),
        )
    });
    let mut gated = methods.gated(Sched::closed_until_ready);
    gated.answer(Access::Owner, |sched, SchedExpiration { id, expiration }, _, _| {
        if !sched.ready_scheduler()?.set_end(id, unless_zero(expiration)) {
            return Err(Error::not_found(format_args!("job {id} holds no resources")));
        }
        Ok(Empty)
    });
    gated.answer(
        Access::Owner,
        |sched, SchedGrow { id, nnodes, jobspec }, _, cx| match sched.ready_scheduler()?.grow(
            id,
            &jobspec,
            nnodes,
            cx.wall_time(),
        ) {
            Ok(added) => Ok(Grown { added: Arc::new(added) }),
            Err(error @ (GrowError::Busy | GrowError::Reserved)) => Err(Error::new(Errno::EAGAIN, error)),
            Err(error) => Err(Error::invalid(error)),
        },
    );
}

impl Sched {
    /// Applies the job manager's requests. Until the scheduler is ready they are dropped, since they will be made
    /// again.
    fn apply(&mut self, changes: impl IntoIterator<Item = SchedChange>) -> Result<(), Error> {
        for change in changes {
            let Some(scheduler) = self.scheduler.as_mut().filter(|_| self.ready) else {
                break;
            };
            match change {
                SchedChange::Alloc(Alloc {
                    id,
                    priority,
                    userid,
                    t_submit,
                    jobspec,
                    readmit,
                    bank,
                    estimate,
                    avoid,
                    last_resort,
                }) => {
                    let account = Account { user: userid, bank };
                    let job = SchedJob {
                        id,
                        account,
                        priority: priority.0,
                        t_submit,
                        demand: jobspec,
                        estimate,
                        avoid,
                        last_resort,
                    };
                    if let Err(refusal) = if readmit {
                        scheduler.readmit(job)
                    } else {
                        scheduler.submit(job)
                    } {
                        self.counters.denied += 1;
                        self.outbox.answers.push(denial(id, &refusal));
                    }
                }
                SchedChange::Cancel(id) => {
                    if scheduler.cancel(id) {
                        self.outbox.answers.push(Answer {
                            id,
                            verdict: AllocResult::Cancel,
                        });
                    }
                }
                SchedChange::Prioritize(id, priority) => scheduler.prioritize(id.job, priority.0),
                SchedChange::Cleanup(Cleanup { id, ranks, end }) => scheduler.clean_up(id, &ranks, end),
                SchedChange::CleanupTime(time) => scheduler.set_cleanup_time(time),
                SchedChange::Free(Free { id, last: true, .. }) => scheduler.free(id),
                SchedChange::Free(Free {
                    id,
                    resources: Some(resources),
                    ..
                }) => scheduler.free_ranks(id, resources.ranks()),
                SchedChange::Free(Free { resources: None, .. }) => {}
                SchedChange::Restrict(Restriction { userid, rank, jobs }) => scheduler.restrict(userid, rank, jobs),
            }
        }
        Ok(())
    }

    /// Starts the jobs that can start, and sends all answers.
    pub(super) fn schedule(&mut self, cx: &mut Cx) {
        let Some(scheduler) = self.scheduler.as_mut().filter(|_| self.ready) else {
            return;
        };
        let AnswerOutbox {
            answers,
            batcher,
            singles,
        } = &mut self.outbox;
        scheduler.schedule(cx.wall_time(), |decision| match decision {
            Decision::Start(start) => {
                self.counters.allocated += 1;
                let verdict = AllocResult::Success {
                    resources: Some(Arc::new(start.resources())),
                    annotations: None,
                };
                answers.push(Answer { id: start.id, verdict });
            }
            Decision::Deny(id, refusal) => {
                self.counters.denied += 1;
                answers.push(denial(id, &refusal));
            }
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
            cx.reply(
                caller,
                Answers {
                    answers: mem::take(answers),
                },
            );
        }
    }
}

fn denial(id: AttemptId, refusal: &Infeasible) -> Answer {
    Answer {
        id,
        verdict: AllocResult::Deny(Some(refusal.to_string())),
    }
}

/// Answers a request that came outside a batch. RFC 27 has the scheduler commit R before it does so.
fn answer_single(caller: Caller<Alloc>, answer: Answer, cx: &mut Cx) {
    let AllocResult::Success {
        resources: Some(resources),
        ..
    } = &answer.verdict
    else {
        return cx.reply(&caller, answer);
    };
    let json = Bytes::from(serde_json::to_vec(resources).expect("R has only strings as keys"));
    cx.call(
        Apply {
            ops: vec![Op::put(answer.id.job.kvs_key("R"), json)],
        },
        move |sched, result, cx| {
            if let (Err(_), Some(scheduler)) = (&result, &mut sched.scheduler) {
                scheduler.free(answer.id);
            }
            cx.respond(&caller, result.map(|_| answer));
        },
    );
}

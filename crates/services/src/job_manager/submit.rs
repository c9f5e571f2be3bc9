// SPDX-License-Identifier: MPL-2.0
//! Takes new jobs from ingest. Each is refused with the cause, or gets its record and its first events.
//!
//! Batches are taken strictly in turn, even if one must wait for an answer from outside.

use std::collections::VecDeque;
use std::sync::Arc;

use ferroflux_format::{Timestamp, UserId};
use ferroflux_job::{Detail, Event, JobEvent, JobRecord};
use ferroflux_service::{Access, Caller};
use ferroflux_wire::proto::ingest::Ticket;
use ferroflux_wire::proto::job_manager::{
    GetInfo, Info, JournalChange, NewJob, Receipt, Refusal, SubmitJobs, Submitted,
};
use ferroflux_wire::{Errno, Error};
use rustc_hash::FxHashSet;

use super::commit::{self, NewRecord};
use super::jobs::Job;
use super::plugin::{self, Refusals};
use super::{Cx, JobManager, Topics, access, array, depend, resume, stored};

/// The batches that are waiting for their turn.
#[derive(Default)]
pub(super) struct Intake {
    /// Ingest bounds this, since it waits for the answers.
    waiting: VecDeque<IncomingBatch>,
    /// Whether a batch waits for the user database or for a validator.
    is_busy: bool,
}

struct IncomingBatch {
    caller: Caller<SubmitJobs>,
    jobs: Vec<NewJob>,
    tickets: Vec<(UserId, Ticket, Receipt)>,
}

pub(super) fn methods(topics: &mut Topics) {
    topics.query(Access::Unconfined, |manager, GetInfo, _, _| {
        Ok(Info {
            max_jobid: manager.jobs.max_id(),
        })
    });
    topics.defer(
        Access::Owner,
        |manager, SubmitJobs { jobs, mut tickets }, caller, cx| {
            tickets.retain(|(user, ticket, _)| manager.receipts.wants((*ticket, *user), cx.wall_time()));
            let batch = IncomingBatch {
                caller: caller.clone(),
                jobs,
                tickets,
            };
            commit::after_write_retry(manager, cx, |manager, cx| {
                manager.intake.waiting.push_back(batch);
                admit_waiting(manager, cx);
            });
            Ok(())
        },
    );
}

/// Admits the waiting batches in order, until one needs an outside answer. All wait while a plug-in is starting.
pub(super) fn admit_waiting(manager: &mut JobManager, cx: &mut Cx) {
    while !manager.intake.is_busy
        && let ready @ (Ok(true) | Err(_)) = manager.plugins.are_ready()
        && let Some(batch) = manager.intake.waiting.pop_front()
    {
        let requests = batch.jobs.iter().map(|job| (job.userid, job.demand.queue.as_deref()));
        let users = manager
            .accounts
            .uncached_users(&manager.settings.policies, requests, cx.now());
        if let Err(error) = ready {
            cx.reject(&batch.caller, error);
        } else if users.is_empty() && !manager.plugins.has_validator() {
            admit(manager, batch, Refusals::default(), cx);
        } else {
            manager.intake.is_busy = true;
            access::look_up(manager, users, cx, |manager, cx| validate(manager, batch, cx));
        }
    }
}

fn validate(manager: &mut JobManager, batch: IncomingBatch, cx: &mut Cx) {
    let candidate = |job: &NewJob| stored::candidate(job.id, job.userid, job.urgency, &job.jobspec);
    let candidates = batch.jobs.iter().map(candidate).collect();
    let conclude = |manager: &mut JobManager, refusals: Result<_, Error>, cx: &mut Cx| {
        match refusals {
            Ok(refusals) => admit(manager, batch, refusals, cx),
            Err(error) => cx.reject(&batch.caller, error),
        }
        manager.intake.is_busy = false;
        cx.soon(admit_waiting);
    };
    match manager.plugins.check_ready().and(candidates) {
        Ok(candidates) => {
            plugin::validate(manager, candidates, cx, |manager, refusals, cx| {
                conclude(manager, Ok(refusals), cx)
            });
        }
        Err(error) => conclude(manager, Err(error), cx),
    }
}

fn admit(manager: &mut JobManager, batch: IncomingBatch, mut refusals: Refusals, cx: &mut Cx) {
    let IncomingBatch {
        caller,
        jobs,
        mut tickets,
    } = batch;
    if let Err(error) = manager
        .shutdown
        .check_open()
        .and_then(|()| manager.commits.check_writable())
    {
        return cx.reject(&caller, error);
    }
    let t_submit = manager.jobs.next_arrival(cx.wall_time());
    for (.., late) in tickets.extract_if(.., |(user, ticket, _)| manager.receipts.get((*ticket, *user)).is_some()) {
        let error = Error::new(Errno::EALREADY, "the ticket of this submission has been used");
        refusals.extend(late.ids.into_iter().flatten().map(|id| (id, error.clone())));
    }
    let mut refused = Vec::new();
    for job in jobs {
        let id = job.id;
        if let Some(error) = refusals
            .remove(&id)
            .or_else(|| admit_job(manager, job, t_submit, cx).err())
        {
            refused.push(Refusal::new(id, error));
        }
    }
    resume::save(manager);
    let refused_ids: FxHashSet<_> = refused.iter().map(|refusal| refusal.id).collect();
    for (user, ticket, mut receipt) in tickets {
        for id in &mut receipt.ids {
            id.take_if(|id| refused_ids.contains(id));
        }
        manager.receipts.keep((ticket, user), receipt.clone());
        manager.commits.add_receipt((ticket, user), receipt);
    }
    manager.commits.add_submission(caller, Submitted { refused });
}

fn admit_job(manager: &mut JobManager, new: NewJob, t_submit: Timestamp, cx: &mut Cx) -> Result<(), Error> {
    let id = new.id;
    if id <= manager.jobs.max_id() && (manager.jobs.get(id).is_some() || manager.history.get(id).is_some()) {
        return Err(Error::new(Errno::EEXIST, format_args!("job {id} exists already")));
    }
    if let Some(tag) = new.placement.resume {
        manager.resumable.turns.check(new.userid, tag.turn, cx.now())?;
    }
    access::check_queue(manager, new.userid, new.demand.queue.as_deref())?;
    manager.limits.check_submission(&manager.settings.policies, &new)?;
    let membership = array::place(manager, &new)?;
    let plan = depend::plan(manager, &new, membership.and_then(|membership| membership.element))?;
    if let Some(membership) = membership {
        manager.arrays.enter(&new, membership, t_submit, cx.now());
    }
    manager.resumable.enter(id, new.userid, new.placement);

    // The job enters the table with the events that precede `validate`, just as a restart could find it.
    let NewJob {
        userid,
        urgency,
        flags,
        signed,
        jobspec,
        demand,
        summary,
        invocation,
        ..
    } = new;
    let request = manager.jobs.intern(demand, summary);
    let mut record = JobRecord::default();
    let mut log = |event: Event, detail: Detail| {
        let (index, event) = (
            record.event_count(),
            JobEvent {
                timestamp: t_submit,
                event,
            },
        );
        record.apply(&event);
        manager.commits.add(JournalChange::Event {
            id,
            index,
            event,
            detail,
        });
    };
    log(
        Event::Submit {
            userid,
            urgency,
            flags,
            membership: membership.map(Arc::new),
        },
        Detail::Submission(request.demand.clone(), request.summary.clone(), invocation),
    );
    for description in plan.descriptions() {
        log(Event::DependencyAdd(description), Detail::None);
    }
    let job = Job::new(id, record, request, jobspec.len());
    manager.commits.add_record(NewRecord { id, signed, jobspec });
    manager.dependencies.declare(id, plan);
    let actions = manager.add_job(job, cx);
    manager.carry_out(actions, cx);
    manager.advance(id, cx);
    Ok(())
}

// SPDX-License-Identifier: MPL-2.0
//! The job manager's side of the allocation protocol (RFC 27).
//!
//! All messages to the scheduler go through the outbox of the [`SchedulerLink`], in order: as one batch to the built-in
//! scheduler, and as the RFC's separate requests to any other. An outside scheduler knows jobs and not attempts.

mod link;

use std::sync::Arc;

use ferroflux_format::JobId;
use ferroflux_job::{AttemptId, Detail, Event, Exception, Flags, Object};
use ferroflux_jobspec::policy::Size;
use ferroflux_resource::ResourceSet;
use ferroflux_service::{Access, Caller};
use ferroflux_wire::proto::job_manager::{QueueDepth, ReadyMode, SchedHello, SchedReady};
use ferroflux_wire::proto::kvs::{Op, Read};
use ferroflux_wire::proto::log::Level;
use ferroflux_wire::proto::sched::{
    AllocResult, AllocWhole, Answer, CancelAlloc, Free, Prioritize, SchedBatch, SchedChange,
};
use ferroflux_wire::{Error, Json};
pub(super) use link::SchedulerLink;
use link::{AllocState, SchedulerMode};

use super::hooks::{self, HookKind};
use super::jobs::Job;
use super::{Cx, JobManager, Topics, expiration, stored};

pub(super) fn methods(topics: &mut Topics) {
    topics.defer(Access::Owner, hello);
    topics.query(Access::Owner, ready);
    topics
        .0
        .keyed::<AllocWhole>(|manager, answer, cx| on_answers(manager, answer.map(|answer| vec![answer]), cx));
    topics
        .0
        .keyed::<SchedBatch>(|manager, batch, cx| on_answers(manager, batch.map(|batch| batch.answers), cx));
}

fn hello(manager: &mut JobManager, hello: SchedHello, caller: &Caller<SchedHello>, cx: &mut Cx) -> Result<(), Error> {
    forget(manager, cx);
    manager.scheduler.on_hello(caller.sender().clone(), hello.partial_ok);
    // The scheduler may look for each job's R in the KVS, so the last `alloc` event must have been committed.
    let (held, caller) = (manager.allocations.describe(hello.partial_ok), caller.clone());
    manager.commits.after_commit(move |_, cx| {
        for allocation in held {
            cx.reply(&caller, allocation);
        }
        cx.end(&caller);
    });
    Ok(())
}

fn ready(
    manager: &mut JobManager,
    ready: SchedReady,
    caller: &Caller<SchedReady>,
    cx: &mut Cx,
) -> Result<QueueDepth, Error> {
    let limit = match (ready.mode, ready.limit) {
        (ReadyMode::Unlimited, _) => None,
        (ReadyMode::Limited, Some(limit @ 1..)) => Some(limit as usize),
        (ReadyMode::Limited, _) => return Err(Error::protocol("limited mode needs a limit of 1 or more")),
    };
    if manager.scheduler.is_ready() {
        forget(manager, cx);
    }
    let mode = SchedulerMode {
        limit,
        is_built_in: ready.demand_only,
    };
    manager.scheduler.on_ready(caller.sender().clone(), mode);
    // Whether a job must wait for the allocation of its last attempt depends on the kind of scheduler.
    for attempt in manager.allocations.attempts() {
        manager.review_request(attempt.job, cx);
    }
    hooks::forecast_all(manager, cx);
    Ok(QueueDepth {
        count: manager.scheduler.queued(),
    })
}

/// Suspends scheduling. The requests that the scheduler had go back to the queue.
pub(super) fn forget(manager: &mut JobManager, cx: &mut Cx) {
    for id in manager.scheduler.forget() {
        drop_scheduler_annotations(manager, id);
        manager.advance(id, cx);
    }
}

/// Makes as many requests as the scheduler takes, and sends the outbox.
pub(super) fn flush(manager: &mut JobManager, cx: &mut Cx) {
    if !manager.scheduler.is_ready() {
        return;
    }
    while let Some(job) = manager.scheduler.open_next(&manager.jobs) {
        if job.flags().contains(Flags::DEBUG) {
            manager.post_debug(job.id(), "alloc-request", cx);
        }
    }
    let scheduler = &mut manager.scheduler;
    scheduler.make_room(&manager.jobs);
    scheduler.expect_cleanup_time(manager.hooks.cleanup_time());
    if scheduler.is_built_in() {
        if let Some(changes) = scheduler.begin_sending(usize::MAX) {
            cx.send(SchedBatch { changes });
            scheduler.end_sending();
        }
    } else if let Some(changes) = scheduler.begin_sending(stored::READ_SLICE) {
        send_separately(changes, scheduler.generation(), cx);
    }
}

/// Sends changes as the requests of RFC 27, for which each job's whole jobspec must be read first.
fn send_separately(changes: Vec<SchedChange>, generation: u64, cx: &mut Cx) {
    let asking = |change: &SchedChange| {
        if let SchedChange::Alloc(alloc) = change {
            Some(alloc.id.job)
        } else {
            None
        }
    };
    stored::read_jobspecs(
        changes.iter().filter_map(asking).collect(),
        cx,
        move |manager, jobspecs, cx| {
            if manager.scheduler.generation() != generation {
                return;
            }
            manager.scheduler.end_sending();
            let mut jobspecs = jobspecs.into_iter().map(|(_, jobspec)| jobspec);
            let mut priorities = Vec::new();
            for change in changes {
                match change {
                    SchedChange::Alloc(alloc) => {
                        let text = jobspecs.next().expect("one jobspec was read for each request");
                        match text.and_then(|text| stored::from_json(&text)) {
                            Ok(jobspec) => cx.send(alloc.for_outside_scheduler(jobspec)),
                            Err(error) => deny(manager, alloc.id.job, error.to_string(), cx),
                        }
                    }
                    SchedChange::Cancel(id) => cx.send(CancelAlloc {
                        id: AttemptId::first(id.job),
                    }),
                    SchedChange::Prioritize(id, priority) => priorities.push((id.job, priority)),
                    SchedChange::Free(free) => cx.send(Free {
                        id: AttemptId::first(free.id.job),
                        ..free
                    }),
                    // The other changes are extensions, which only the built-in scheduler gets.
                    _ => {}
                }
            }
            if !priorities.is_empty() {
                cx.send(Prioritize { jobs: priorities });
            }
        },
    );
}

fn on_answers(manager: &mut JobManager, answers: Result<Vec<Answer>, Error>, cx: &mut Cx) {
    match answers {
        _ if !manager.scheduler.is_ready() => {}
        Ok(answers) => {
            for Answer { id, verdict } in answers {
                on_answer(manager, id.job, verdict, cx);
            }
        }
        Err(error) => {
            cx.log(Level::Warning, format_args!("scheduling is suspended: {error}"));
            forget(manager, cx);
        }
    }
}

fn on_answer(manager: &mut JobManager, id: JobId, verdict: AllocResult, cx: &mut Cx) {
    match verdict {
        AllocResult::Success {
            resources: Some(resources),
            annotations,
        } => grant(manager, id, resources, annotations, cx),
        AllocResult::Success {
            resources: None,
            annotations,
        } => {
            let generation = manager.scheduler.generation();
            cx.call(Read::all(id.kvs_key("R")), move |manager, stored, cx| {
                match stored.and_then(|stored| stored::resources_from_json(&stored.bytes)) {
                    _ if manager.scheduler.generation() != generation => {}
                    Ok(resources) => grant(manager, id, Arc::new(resources), annotations, cx),
                    Err(error) => on_answers(manager, Err(error.context(format_args!("R of job {id}"))), cx),
                }
            });
        }
        AllocResult::Annotate(update) if manager.scheduler.is_open(id) => manager.annotate(id, &update),
        AllocResult::Annotate(_) => {}
        AllocResult::Deny(note) => deny(manager, id, note.unwrap_or_default(), cx),
        AllocResult::Cancel => {
            if close_without_grant(manager, id).is_some() {
                manager.advance(id, cx);
            }
        }
    }
}

/// Checks granted resources against the queue's size limits, which an outside scheduler does not know.
fn check_grant(manager: &JobManager, job: &Job, resources: &ResourceSet) -> Result<(), String> {
    if manager.scheduler.is_built_in() {
        return Ok(());
    }
    let Ok(queue) = manager.settings.policies.queue(job.queue()) else {
        return Ok(());
    };
    let checked = Size::of(resources).check(queue.limits.largest().allowing(&job.demand().resources));
    checked.map_err(|excess| format!("the scheduler gave the job more than its queue allows: {excess}"))
}

fn grant(manager: &mut JobManager, id: JobId, resources: Arc<ResourceSet>, update: Option<Object>, cx: &mut Cx) {
    let Some((job, state)) = manager
        .jobs
        .get(id)
        .and_then(|job| Some((job, manager.scheduler.close(job)?)))
    else {
        return cx.log(
            Level::Error,
            format_args!("the scheduler gave resources to job {id}, which asked for none"),
        );
    };
    let checked = check_grant(manager, job, &resources);
    let is_too_late = manager.time_left.hold(job, cx.wall_time()).is_some();
    if state == AllocState::Withdrawn || is_too_late || checked.is_err() {
        // The grant is over the limit, or the job no longer fits in the instance's time, or the grant was made before
        // the scheduler saw the withdrawal and the request may have changed since. So it is freed.
        manager.scheduler.free(job.attempt_id(), resources, true);
        manager.commits.add_op(Op::unlink(id.kvs_key("R")));
        drop_scheduler_annotations(manager, id);
        return match checked {
            Err(excess) if state != AllocState::Withdrawn => manager.raise(id, Exception::fatal("alloc", excess), cx),
            _ => manager.advance(id, cx),
        };
    }
    let annotations = match update {
        Some(update) => job.merged_annotations(&update),
        None => job.annotations().cloned(),
    };
    manager.post_with(id, Event::Alloc { annotations }, Detail::Resources(resources), cx);
    expiration::correct_grant(manager, id, cx);
    if manager.hooks.has(HookKind::Prolog) {
        manager.post(id, Event::PrologStart(HookKind::Prolog.description()), cx);
    }
}

fn deny(manager: &mut JobManager, id: JobId, note: String, cx: &mut Cx) {
    match close_without_grant(manager, id) {
        Some(AllocState::Open(_)) => manager.raise(id, Exception::fatal("alloc", note), cx),
        Some(_) => manager.advance(id, cx),
        None => {}
    }
}

fn close_without_grant(manager: &mut JobManager, id: JobId) -> Option<AllocState> {
    let state = manager.scheduler.close(manager.jobs.get(id)?)?;
    drop_scheduler_annotations(manager, id);
    Some(state)
}

fn drop_scheduler_annotations(manager: &mut JobManager, id: JobId) {
    if manager.jobs.get(id).is_some_and(|job| job.annotations().is_some()) {
        manager.annotate(id, &Object::from_iter([("sched".to_owned(), Json::Null)]));
    }
}

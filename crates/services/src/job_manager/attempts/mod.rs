// SPDX-License-Identifier: MPL-2.0
//! How an attempt ends, and whether another follows it. [`ferroflux_job::JobRecord::may_requeue`] has the allowances.
//!
//! An attempt that another will follow ends with `requeue`, in place of `finish` or a fatal exception. Its `free` then
//! takes the job back to PRIORITY, so dependents and waiters, who act on `clean`, see only the last attempt.
//!
//! If tasks may be running, they must be stopped first. The decision is posted as an exception of severity 1, the
//! attempt's *interruption*, and the execution service is told of it as a fatal one. The job stays in RUN until that
//! service reports the finish. All that later steps need is in those two events, so a restart at any point goes on with
//! the same decision. A fatal exception before the `free` overrules it.

mod growth;

use std::sync::Arc;

use ferroflux_format::{JobId, UserId};
use ferroflux_job::{
    AttemptId, Detail, Event, Exception, Requeue, RequeueCause, Severity, State, Urgency, WaitStatus, attempt_key,
};
use ferroflux_service::{Access, Caller};
use ferroflux_wire::proto::exec::{self, Finished, Raised};
use ferroflux_wire::proto::job_info::R_HISTORY;
use ferroflux_wire::proto::job_manager::RequeueJob;
use ferroflux_wire::proto::kvs::Op;
use ferroflux_wire::{Empty, Error};

use self::growth::Growth;
use super::jobs::Job;
use super::{Cx, JobManager, Topics, access, faults, limits, stored, topics};

pub(super) fn methods(topics: &mut Topics) {
    topics.defer(Access::Anyone, |manager, request: RequeueJob, caller, cx| {
        let job = manager.active_job(request.id, caller.cred())?;
        let users =
            manager
                .accounts
                .uncached_users(&manager.settings.policies, [(job.userid(), job.queue())], cx.now());
        let caller = caller.clone();
        access::look_up(manager, users, cx, move |manager, cx| {
            topics::run_command(manager, requeue_by_hand, request, caller, cx)
        });
        Ok(())
    });
}

fn requeue_by_hand(
    manager: &mut JobManager,
    RequeueJob { id, hold }: RequeueJob,
    caller: &Caller<RequeueJob>,
    cx: &mut Cx,
) -> Result<Empty, Error> {
    let userid = caller.cred().userid;
    let job = manager.active_job(id, caller.cred())?;
    let is_requeued_already = job.will_run_again() || (job.state() == State::Run && interruption(job).is_some());
    if job.state().is_pending() {
        return Err(Error::invalid(format_args!(
            "job {id} is not running: it is in the queue already"
        )));
    } else if job.state() != State::Run && !is_requeued_already {
        return Err(Error::invalid(format_args!("job {id} has ended")));
    } else if !is_requeued_already && !may_requeue(manager, job, RequeueCause::Request) {
        return Err(Error::invalid(format_args!(
            "job {id} has had the most attempts that a job can have"
        )));
    }
    if !is_requeued_already && !caller.cred().is_owner() {
        limits::check_more_attempts(manager, job.userid(), job.demand())?;
    }
    let needs_hold = hold && job.urgency() != Urgency::HOLD;
    manager.limits.charge(&[id], caller)?;
    if needs_hold {
        let event = Event::Urgency {
            urgency: Urgency::HOLD,
            userid,
        };
        manager.post(id, event, cx);
    }
    if !is_requeued_already {
        let exception = Exception {
            userid: Some(userid),
            ..Exception::fatal("requeue", "the job was requeued")
        };
        interrupt(manager, id, exception, RequeueCause::Request, cx);
    }
    Ok(Empty)
}

pub(super) fn may_requeue(manager: &JobManager, job: &Job, cause: RequeueCause) -> bool {
    // Without a state directory there is no next start, in which the job could run.
    let can_run_later = cause != RequeueCause::Shutdown || manager.shutdown.has_statedir();
    can_run_later && job.may_requeue(cause, manager.settings.max_requeues)
}

/// Whether a job gets another attempt if a fatal exception ends this one for `cause`.
pub(super) fn runs_again_after(manager: &JobManager, job: &Job, exception: &Exception, cause: RequeueCause) -> bool {
    let is_covered = cause != RequeueCause::Failure || job.retries_failure(Some(exception), exception.wait_status);
    exception.kind != Exception::CANCEL && is_covered && may_requeue(manager, job, cause)
}

/// The exception that is stopping a job's tasks so that it can run again.
pub(super) fn interruption(job: &Job) -> Option<&Arc<Exception>> {
    job.attempt()?.interruption.as_ref()
}

/// Handles a fatal exception. It ends only the present attempt if the job may run again for `cause`, and otherwise the
/// job.
pub(super) fn fail(manager: &mut JobManager, id: JobId, exception: Exception, cause: RequeueCause, cx: &mut Cx) {
    let Some(job) = manager.jobs.get(id) else { return };
    if runs_again_after(manager, job, &exception, cause) {
        interrupt(manager, id, exception, cause, cx);
    } else {
        let exception = Exception {
            node_fault: None,
            ..exception
        };
        manager.raise(id, exception, cx);
    }
}

/// Ends the attempt of a job in RUN so that another follows.
pub(super) fn interrupt(
    manager: &mut JobManager,
    id: JobId,
    mut exception: Exception,
    cause: RequeueCause,
    cx: &mut Cx,
) {
    exception.userid.get_or_insert(manager.owner);
    if manager.exec.may_be_running(id) {
        manager.raise(id, exception.into_requeue(cause), cx);
    } else {
        post_requeue(manager, id, cause, Some(exception), None, cx);
        manager.advance(id, cx);
    }
}

fn post_requeue(
    manager: &mut JobManager,
    id: JobId,
    cause: RequeueCause,
    exception: Option<Exception>,
    finished: Option<Finished>,
    cx: &mut Cx,
) {
    let job = &manager.jobs[id];
    let resources = job.resources().cloned().unwrap_or_default();
    let delay = job.summary().retry.delay;
    let after_delay = (cause == RequeueCause::Failure && !delay.is_zero()).then(|| cx.wall_time() + delay);
    let requeue = Requeue {
        attempt: job.attempt_number(),
        cause,
        status: finished.map(|finished| finished.status),
        exception: exception.map(|exception| Arc::new(exception.into_fatal())),
        nodelist: resources.hosts_of(resources.ranks()),
        ranks: resources.ranks().clone(),
        ncores: resources.core_count() as u64,
        usage: finished.and_then(|finished| finished.usage),
        not_before: after_delay.max(finished.and_then(|finished| finished.not_before)),
    };
    manager.post(id, Event::Requeue(Arc::new(requeue)), cx);
}

/// Handles a fatal exception from the execution service, which is already stopping the tasks.
pub(super) fn on_exec_failure(manager: &mut JobManager, id: JobId, raised: Raised, cx: &mut Cx) {
    let Raised { exception, fault, cut } = raised;
    let exception = Exception {
        requeue: None,
        node_fault: None,
        ..exception
    };
    let job = &manager.jobs[id];
    // After a restart the service repeats why it stopped the tasks, in case that was never recorded.
    let recorded = [job.fatal_exception(), interruption(job)];
    if recorded.into_iter().flatten().any(|known| known.kind == exception.kind) {
        return;
    }
    if interruption(job).is_some() || job.will_run_again() {
        // The job manager has already decided to run the job again. That decision stands, so this exception is not
        // fatal.
        let exception = Exception {
            severity: Severity::CRITICAL,
            ..exception
        };
        return manager.raise(id, exception, cx);
    }
    match (fault, cut) {
        // The node went away before the launch. No task ran, and nothing needs draining.
        (Some(_), Some(_)) => fail(manager, id, exception, RequeueCause::NodeFault, cx),
        (Some(fault), None) => {
            // The release that follows this report must not free the node before it is drained.
            manager.exec.defer_reports(id);
            faults::on_launch_fault(manager, id, exception, fault, cx, move |manager, cx| {
                super::exec::handle_deferred_reports(manager, id, cx);
            });
        }
        (None, Some(cause)) => fail(manager, id, exception, cause, cx),
        (None, None) if exception.kind == Exception::TIMEOUT && manager.shutdown.on_timeout(job) => {
            fail(manager, id, exception, RequeueCause::Shutdown, cx);
        }
        (None, None) => match Growth::after(job, &exception) {
            Some(growth) if runs_again_after(manager, job, &exception, RequeueCause::Failure) => {
                fail_and_grow(manager, job.attempt_id(), exception, growth, cx);
            }
            _ => fail(manager, id, exception, RequeueCause::Failure, cx),
        },
    }
}

/// Handles an attempt that has reached a limit which is to grow. The reports of its end wait until the new limit is known.
fn fail_and_grow(manager: &mut JobManager, attempt: AttemptId, exception: Exception, growth: Growth, cx: &mut Cx) {
    let id = attempt.job;
    manager.exec.defer_reports(id);
    growth::find_limit(manager, attempt, growth, cx, move |manager, limit, cx| {
        // Meanwhile the job may have been canceled, or requeued for another cause.
        let is_undecided = |job: &Job| job.state() == State::Run && interruption(job).is_none();
        if manager.jobs.with_attempt(attempt).is_some_and(is_undecided) {
            fail(manager, id, exception, RequeueCause::Failure, cx);
            if let Some(limit) = limit.filter(|_| interruption(&manager.jobs[id]).is_some()) {
                limit.post(manager, attempt, cx);
            }
        }
        super::exec::handle_deferred_reports(manager, id, cx);
    });
}

/// Handles the end of an attempt's tasks, and posts `finish` or `requeue`.
pub(super) fn on_finish(manager: &mut JobManager, attempt: AttemptId, finished: Finished, cx: &mut Cx) {
    let id = attempt.job;
    let Finished {
        status,
        usage,
        no_rerun,
        ..
    } = finished;
    if !attempt.number.is_first() {
        faults::on_tasks_started(manager, id, cx);
    }
    faults::on_tasks_ended(manager, id, status, cx);
    let job = &manager.jobs[id];
    let interruption = interruption(job).cloned();
    let stopped_by = job.fatal_exception().or(interruption.as_ref());
    let status = stopped_by.and_then(|exception| exception.wait_status).unwrap_or(status);
    let cause = match &interruption {
        _ if job.state() != State::Run => None,
        Some(exception) => exception.requeue,
        // A batch system signals every process at its job's end, and a task may fail before this broker has the signal.
        None if status != WaitStatus::SUCCESS
            && manager.time_left.is_over(cx.wall_time())
            && may_requeue(manager, job, RequeueCause::Shutdown) =>
        {
            Some(RequeueCause::Shutdown)
        }
        None if status == WaitStatus::SUCCESS || !job.retries_failure(None, Some(status)) => None,
        None => may_requeue(manager, job, RequeueCause::Failure).then_some(RequeueCause::Failure),
    };
    let exception = interruption.map(Arc::unwrap_or_clone);
    match (cause, no_rerun, exception) {
        (Some(cause), None, exception) => {
            post_requeue(manager, id, cause, exception, Some(Finished { status, ..finished }), cx)
        }
        (cause, no_rerun, exception) => {
            if let (Some(_), Some(obstacle)) = (cause, no_rerun) {
                let event = Event::Exception(Arc::new(refusal_to_rerun(exception, obstacle, manager.owner)));
                manager.post(id, event, cx);
            }
            manager.post_with(id, Event::Finish(status), usage.map_or(Detail::None, Detail::Usage), cx);
        }
    }
    manager.advance(id, cx);
}

/// The fatal exception for a job that was to run again, and can't.
fn refusal_to_rerun(interruption: Option<Exception>, obstacle: exec::NoRerun, owner: UserId) -> Exception {
    let exception = interruption.unwrap_or_else(|| Exception::fatal("exec", "the attempt failed"));
    let note = format!("{}; {obstacle}", exception.note);
    Exception {
        note,
        userid: exception.userid.or(Some(owner)),
        node_fault: None,
        ..exception.into_fatal()
    }
}

/// Ends an attempt that the execution service has released with no finish, because it launched nothing.
pub(super) fn on_release_without_finish(manager: &mut JobManager, id: JobId, cx: &mut Cx) {
    match interruption(&manager.jobs[id]).and_then(|exception| Some((exception.requeue?, exception.clone()))) {
        Some((cause, exception)) => post_requeue(manager, id, cause, Some(Arc::unwrap_or_clone(exception)), None, cx),
        None => {
            let exception = Exception::fatal("exec", "the execution service released the job without finishing it");
            manager.post(id, Event::Exception(Arc::new(exception)), cx);
        }
    }
}

/// Prepares the next attempt after the `free` of a requeued one. The old attempt's keys move in the same transaction,
/// so that the next finds none of them: to the execution service, a missing execution eventlog proves that an attempt
/// has not started.
pub(super) fn prepare_next(manager: &mut JobManager, ended: AttemptId, cx: &mut Cx) {
    let id = ended.job;
    let archived = |key: &str| id.kvs_key(&attempt_key(ended.number, key));
    let mut ops = Vec::new();
    // If a failing disk kept the execution service from closing the guest namespace, the move of `guest` does that.
    for key in ["R", R_HISTORY].into_iter().chain(exec::KEYS_TO_MOVE) {
        ops.push(Op::Move(id.kvs_key(key).into(), archived(key).into()));
    }
    ops.extend(exec::KEYS_TO_REMOVE.map(|key| Op::unlink(id.kvs_key(key))));
    if !manager.scheduler.is_built_in()
        && let Some(allocation) = manager.allocations.get(ended)
    {
        // An outside scheduler that restarts reads the key R to learn which nodes housekeeping still holds.
        ops.push(Op::put(id.kvs_key("R"), stored::to_json(allocation.held())));
    }
    manager.commits.add_requeue(id, ops);
    manager.advance(id, cx);
}

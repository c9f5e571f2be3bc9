// SPDX-License-Identifier: MPL-2.0
//! Attempts that fail because of their nodes. [`node_health`](super::node_health) decides, and this file acts.

use ferroflux_format::{Idset, JobId};
use ferroflux_job::{Exception, NodeFault, RequeueCause, State, WaitStatus};
use ferroflux_wire::proto::exec::ListTasks;
use ferroflux_wire::proto::log::Level;
use ferroflux_wire::proto::resource::{Drain, DrainMode};
use ferroflux_wire::proto::sched::CanRunElsewhere;

use super::allocation::Allocations;
use super::hooks::HookKind;
use super::jobs::{Job, Jobs};
use super::node_health::{
    AttemptEnd, FaultResponse, HealthAction, LaunchFault, NodeDrain, QUICK_FAILURE_TIME, RunningAttempt,
};
use super::{Cx, JobManager, attempts};

/// A job's launch faults since its tasks last started, oldest first. Their number limits how many nodes the job can
/// drain or try, so a retry does not reset it.
pub(super) fn since_last_start(job: &Job) -> Vec<LaunchFault<'_>> {
    latest_faults(job, |_| true)
}

/// Those faults of [`since_last_start`] that count as evidence against their nodes. A fault that used up a retry was
/// blamed on the job, so it is left out with all before it. If the job starts later, the reason is that its own problem
/// has gone, and not that it has another node.
pub(super) fn blamed_on_nodes(job: &Job) -> Vec<LaunchFault<'_>> {
    latest_faults(job, |cause| cause != RequeueCause::Failure)
}

/// The ranks on which a job's last two attempts failed. The node may have been the cause, so a retry goes elsewhere if
/// it can do so without waiting. Older failures are left out, or many retries would soon have no node to prefer.
pub(super) fn ranks_of_last_failures(job: &Job) -> Idset {
    let mut ranks = Idset::new();
    for past in job.past_attempts().iter().rev().take(2) {
        if past.requeue.cause == RequeueCause::Failure {
            ranks.insert_all(&past.requeue.ranks);
        }
    }
    ranks
}

fn latest_faults(job: &Job, counts: fn(RequeueCause) -> bool) -> Vec<LaunchFault<'_>> {
    let mut faults = Vec::new();
    for past in job
        .past_attempts()
        .iter()
        .rev()
        .take_while(|past| counts(past.requeue.cause))
    {
        let Some(Exception {
            node_fault: Some(fault),
            note,
            ..
        }) = past.requeue.exception.as_deref()
        else {
            break;
        };
        faults.push(LaunchFault {
            time: past.t_end,
            fault,
            note,
        });
    }
    faults.reverse();
    faults
}

/// Handles a failed launch for which some nodes may be to blame, and runs `then` once the job's exception is posted.
///
/// A drain takes effect before the exception is posted. So after a crash, either the exception is lost and the fault is
/// reported again, or the node has been drained.
pub(super) fn on_launch_fault(
    manager: &mut JobManager,
    id: JobId,
    exception: Exception,
    fault: NodeFault,
    cx: &mut Cx,
    then: impl FnOnce(&mut JobManager, &mut Cx) + 'static,
) {
    let job = &manager.jobs[id];
    let attempt = job.attempt_id();
    let launch = LaunchFault {
        time: cx.wall_time(),
        fault: &fault,
        note: &exception.note,
    };
    let response = manager.node_health.on_launch_fault(id, launch, &since_last_start(job));
    // If a task has started, its work may have had effects, so the job runs again only if its user has allowed that.
    let cause = if fault.no_task_started {
        RequeueCause::NodeFault
    } else {
        RequeueCause::NodeLost
    };
    let (last_fault, last_note) = (fault.clone(), exception.note.clone());
    // A prolog sees the job and may refuse it on every node, which must not drain them all.
    let is_prolog = exception.kind == HookKind::Prolog.to_string();
    let conclude = move |manager: &mut JobManager, blames_node: bool, cx: &mut Cx| {
        // Meanwhile the job may have been requeued for another cause.
        let is_undecided = |job: &Job| attempts::interruption(job).is_none() && !job.will_run_again();
        if manager.jobs.with_attempt(attempt).is_some_and(is_undecided) {
            let cause = if blames_node { cause } else { RequeueCause::Failure };
            attempts::fail(
                manager,
                id,
                Exception {
                    node_fault: Some(fault),
                    ..exception
                },
                cause,
                cx,
            );
        }
        then(manager, cx);
    };
    match response {
        FaultResponse::Drain(nodes) => drain(nodes, cx, |manager, cx| conclude(manager, true, cx)),
        FaultResponse::TryElsewhere { avoid } if attempts::may_requeue(manager, job, cause) => {
            cx.call(
                CanRunElsewhere {
                    jobspec: job.demand().clone(),
                    avoid,
                },
                move |manager, answer, cx| {
                    let can_run = answer.is_ok_and(|answer| answer.can_run);
                    if can_run || is_prolog {
                        return conclude(manager, can_run, cx);
                    }
                    let launch = LaunchFault {
                        time: cx.wall_time(),
                        fault: &last_fault,
                        note: &last_note,
                    };
                    match manager.node_health.on_no_other_node(id, launch) {
                        Some(nodes) => drain(nodes, cx, |manager, cx| conclude(manager, true, cx)),
                        None => conclude(manager, false, cx),
                    }
                },
            );
        }
        FaultResponse::TryElsewhere { .. } | FaultResponse::Fail => conclude(manager, false, cx),
    }
}

/// Handles the `start` event of a job. The event comes before the launch, which may still fail. So for a job that has
/// failed on other nodes, the execution service is asked to list the tasks, which it does once they have all started.
pub(super) fn on_start_event(manager: &JobManager, id: JobId, cx: &mut Cx) {
    let job = &manager.jobs[id];
    if blamed_on_nodes(job).is_empty() {
        return;
    }
    let attempt = job.attempt_id();
    cx.call(ListTasks { id }, move |manager, tasks, cx| {
        if tasks.is_ok() && manager.jobs.with_attempt(attempt).is_some() && !manager.exec.defers_reports(id) {
            on_tasks_started(manager, id, cx);
        }
    });
}

/// Drains the nodes on which a job could not start, now that it has started elsewhere. Nothing is drained if the
/// present attempt has an exception, since it may not have started either.
pub(super) fn on_tasks_started(manager: &mut JobManager, id: JobId, cx: &mut Cx) {
    let job = &manager.jobs[id];
    let has_no_exception = job.fatal_exception().is_none() && attempts::interruption(job).is_none();
    let Some(resources) = job.resources().filter(|_| has_no_exception) else {
        return;
    };
    for nodes in manager.node_health.on_start(
        cx.wall_time(),
        id,
        job.userid(),
        resources.ranks(),
        &blamed_on_nodes(job),
    ) {
        drain(nodes, cx, |_, _| {});
    }
}

/// Passes the status of a job's tasks to the search for nodes on which every job fails at once. It must be called
/// before the job's resources are freed.
pub(super) fn on_tasks_ended(manager: &mut JobManager, id: JobId, status: WaitStatus, cx: &mut Cx) {
    let JobManager {
        jobs,
        allocations,
        node_health,
        scheduler,
        ..
    } = manager;
    let job = &jobs[id];
    // Such a node is found by keeping jobs off it for a while, which only the built-in scheduler can do.
    if !scheduler.is_built_in() {
        return;
    }
    let Some(attempt) = describe(job) else { return };
    let end = match job.fatal_exception().or(attempts::interruption(job)) {
        None if status == WaitStatus::SUCCESS => AttemptEnd::Succeeded,
        None => AttemptEnd::Failed(status),
        // A job on several nodes may fail to launch on one and start on the others. It is then not tried elsewhere, so
        // the failure is counted here, or it would be no evidence against that node.
        Some(exception) if exception.kind == "exec" && exception.requeue != Some(RequeueCause::NodeFault) => {
            AttemptEnd::Failed(status)
        }
        Some(_) => return,
    };
    let others = || running(jobs, allocations).filter(|other| other.job != id);
    let actions = node_health.on_end(cx.wall_time(), attempt, end, others);
    carry_out(manager, actions, cx);
}

fn on_tick(manager: &mut JobManager, cx: &mut Cx) {
    let actions = manager
        .node_health
        .on_tick(cx.wall_time(), || running(&manager.jobs, &manager.allocations));
    carry_out(manager, actions, cx);
}

fn carry_out(manager: &mut JobManager, actions: Vec<HealthAction>, cx: &mut Cx) {
    for action in actions {
        match action {
            HealthAction::Drain(nodes) => drain(nodes, cx, |_, _| {}),
            HealthAction::Restrict(restriction) => manager.scheduler.restrict(restriction),
            HealthAction::Warn(text) => cx.log(Level::Warning, text),
            HealthAction::SetTimer => _ = cx.after(QUICK_FAILURE_TIME, on_tick),
        }
    }
}

fn describe(job: &Job) -> Option<RunningAttempt<'_>> {
    let attempt = job.attempt()?;
    Some(RunningAttempt {
        job: job.id(),
        user: job.userid(),
        name: &job.summary().name,
        demand: job.demand(),
        ranks: job.resources()?.ranks(),
        t_run: attempt.t_run,
        t_start: attempt.has_started.then_some(attempt.t_start),
    })
}

/// The attempts that run, or that have succeeded and still hold their resources.
fn running<'a>(jobs: &'a Jobs, allocations: &Allocations) -> impl Iterator<Item = RunningAttempt<'a>> + use<'a> {
    let holders = allocations
        .attempts()
        .into_iter()
        .filter_map(|attempt| jobs.with_attempt(attempt));
    holders
        .filter(|job| job.state() == State::Run || job.outcome().status == Some(WaitStatus::SUCCESS))
        .filter_map(describe)
}

/// Drains nodes, and runs `then` once the scheduler can no longer allocate them.
pub(super) fn drain(nodes: NodeDrain, cx: &mut Cx, then: impl FnOnce(&mut JobManager, &mut Cx) + 'static) {
    let NodeDrain { ranks, reason } = nodes;
    let request = Drain {
        targets: ranks.to_string(),
        reason: Some(reason.clone()),
        mode: Some(DrainMode::Update),
    };
    cx.call(request, move |manager, answer, cx| {
        if let Err(error) = answer {
            cx.log(
                Level::Error,
                format_args!("cannot drain rank {ranks} ({reason}): {error}"),
            );
        }
        then(manager, cx);
    });
}

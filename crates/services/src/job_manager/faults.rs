// SPDX-License-Identifier: MPL-2.0
//! Attempts that fail because of their nodes. [`node_health`](super::node_health) decides, and this file acts.

use ferroflux_format::JobId;
use ferroflux_job::{Exception, NodeFault, PastAttempt, RequeueCause};
use ferroflux_wire::proto::exec::ListTasks;
use ferroflux_wire::proto::log::Level;
use ferroflux_wire::proto::resource::{Drain, DrainMode};
use ferroflux_wire::proto::sched::CanRunElsewhere;

use super::jobs::Job;
use super::node_health::{FaultResponse, LaunchFault, NodeDrain};
use super::{Cx, JobManager, attempts};

/// A job's launch faults since it last started, oldest first.
pub(super) fn earlier(job: &Job) -> Vec<LaunchFault<'_>> {
    fn fault_of(past: &PastAttempt) -> Option<LaunchFault<'_>> {
        let exception = past.requeue.exception.as_ref()?;
        Some(LaunchFault { time: past.t_end, fault: exception.node_fault.as_ref()?, note: &exception.note })
    }
    let mut faults: Vec<_> = job.past_attempts().iter().rev().map_while(fault_of).collect();
    faults.reverse();
    faults
}

/// Takes a failure to launch for which some nodes may be to blame, and runs `then` once the job has its event.
///
/// A drain takes effect before that event is posted. So if a crash loses the event, the fault is reported again, and if
/// it does not, the node has been drained.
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
    let launch = LaunchFault { time: cx.wall_time(), fault: &fault, note: &exception.note };
    let response = manager.node_health.on_launch_fault(id, launch, &earlier(job));
    // If a task has started, its work may have had effects, so the job runs again only if its user has allowed that.
    let cause = if fault.no_task_started { RequeueCause::NodeFault } else { RequeueCause::NodeLost };
    let conclude = move |manager: &mut JobManager, blames_node: bool, cx: &mut Cx| {
        // Meanwhile the job may have been requeued for another cause.
        let is_undecided = |job: &Job| attempts::interruption(job).is_none() && !job.will_run_again();
        if manager.jobs.with_attempt(attempt).is_some_and(is_undecided) {
            if blames_node {
                attempts::fail(manager, id, Exception { node_fault: Some(fault), ..exception }, cause, cx);
            } else {
                attempts::fail(manager, id, exception, RequeueCause::Failure, cx);
            }
        }
        then(manager, cx);
    };
    match response {
        FaultResponse::Drain(nodes) => drain(nodes, cx, |manager, cx| conclude(manager, true, cx)),
        FaultResponse::TryElsewhere { avoid } if attempts::may_requeue(manager, job, cause) => {
            cx.call(CanRunElsewhere { jobspec: job.demand().clone(), avoid }, |manager, answer, cx| {
                conclude(manager, answer.is_ok_and(|answer| answer.can_run), cx);
            });
        }
        FaultResponse::TryElsewhere { .. } | FaultResponse::Fail => conclude(manager, false, cx),
    }
}

/// Takes the `start` event of a job. That comes before the launch, which may yet fail, so for a job that has failed on
/// other nodes the execution service is asked for the tasks: it answers once they have all been started.
pub(super) fn on_start_event(manager: &JobManager, id: JobId, cx: &mut Cx) {
    let job = &manager.jobs[id];
    if earlier(job).is_empty() {
        return;
    }
    let attempt = job.attempt_id();
    cx.call(ListTasks { id }, move |manager, tasks, cx| {
        if tasks.is_ok() && manager.jobs.with_attempt(attempt).is_some() && !manager.exec.defers_reports(id) {
            on_tasks_started(manager, id, cx);
        }
    });
}

/// Drains the nodes on which a job could not start, now that it has started elsewhere. An exception on the present
/// attempt may mean that it has not.
pub(super) fn on_tasks_started(manager: &mut JobManager, id: JobId, cx: &mut Cx) {
    let job = &manager.jobs[id];
    let is_unharmed = job.fatal_exception().is_none() && attempts::interruption(job).is_none();
    let Some(resources) = job.resources().filter(|_| is_unharmed) else { return };
    for nodes in manager.node_health.on_start(cx.wall_time(), id, job.userid(), resources.ranks(), &earlier(job)) {
        drain(nodes, cx, |_, _| {});
    }
}

/// Drains nodes, and runs `then` once the scheduler can no longer allocate them.
pub(super) fn drain(nodes: NodeDrain, cx: &mut Cx, then: impl FnOnce(&mut JobManager, &mut Cx) + 'static) {
    let NodeDrain { ranks, reason } = nodes;
    let request = Drain { targets: ranks.to_string(), reason: Some(reason.clone()), mode: Some(DrainMode::Update) };
    cx.call(request, move |manager, answer, cx| {
        if let Err(error) = answer {
            cx.log(Level::Error, format_args!("cannot drain rank {ranks} ({reason}): {error}"));
        }
        then(manager, cx);
    });
}

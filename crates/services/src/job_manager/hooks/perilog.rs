// SPDX-License-Identifier: MPL-2.0
//! The prolog and the epilog, which hold up a job's start and the return of its resources (RFC 21).
//!
//! Each is run once its start event is committed, and again if the job manager restarts before its finish event is.

use ferroflux_format::JobId;
use ferroflux_job::{AttemptId, Event, Exception, NodeFault, RequeueCause, Severity, State, WaitStatus};

use super::run::{self, HookId, HookRun, StopReason};
use super::{HookKind, forecast};
use crate::job_manager::{Cx, JobManager, attempts, faults};

/// Runs the prolog or the epilog whose start event is in a job's eventlog.
pub fn run_perilog(manager: &mut JobManager, id: JobId, kind: HookKind, cx: &mut Cx) {
    let Some(job) = manager.jobs.get(id).filter(|_| !manager.hooks.is_in_recovery) else {
        return;
    };
    let attempt = job.attempt_id();
    let is_wanted = kind == HookKind::Epilog || job.state() == State::Run;
    let (Some(hook), Some(resources)) = (manager.hooks.hook(kind).filter(|_| is_wanted).cloned(), job.resources())
    else {
        return post_finish(manager, id, kind, WaitStatus::SUCCESS, cx);
    };
    let mut ranks = resources.ranks().clone();
    if hook.per_rank {
        // After a restore, the job no longer holds the ranks that have gone to other hosts.
        ranks = manager
            .allocations
            .get(attempt)
            .map(|allocation| allocation.in_use().intersection(&ranks))
            .unwrap_or_default();
    }
    if ranks.is_empty() {
        return post_finish(manager, id, kind, WaitStatus::SUCCESS, cx);
    }
    let run = manager.hooks.start((attempt, kind), hook, job.userid(), &ranks, cx);
    if kind == HookKind::Prolog {
        // A prolog that fails for this one job wherever it runs must not drain one node after another.
        run.drains &= faults::since_last_start(job).is_empty();
    } else {
        forecast::forecast(manager, attempt, cx);
    }
}

/// Tells some hooks of an attempt that has been ended to stop, if they are configured to.
pub fn cancel(manager: &mut JobManager, attempt: AttemptId, kinds: &[HookKind], cx: &mut Cx) {
    for &kind in kinds {
        let run = manager
            .hooks
            .runs
            .get(&(attempt, kind))
            .filter(|run| run.hook.cancel_on_exception);
        for rank in run.map(|run| run.pending.clone()).unwrap_or_default().ranks() {
            run::stop(manager, HookId { attempt, kind, rank }, StopReason::Canceled, cx);
        }
    }
}

/// A prolog that failed ends the attempt, and if it ran on each node, that is a fault of those nodes. An epilog that
/// failed leaves the job's result as it is.
pub fn on_end(manager: &mut JobManager, id: JobId, kind: HookKind, run: HookRun, cx: &mut Cx) {
    let finish = move |manager: &mut JobManager, cx: &mut Cx| post_finish(manager, id, kind, run.status, cx);
    let Some((failure, ranks)) = run.failure else {
        return finish(manager, cx);
    };
    let job = &manager.jobs[id];
    let resources = job.resources().filter(|_| run.hook.per_rank);
    let hosts = resources
        .map(|resources| format!(" on {}", resources.hosts_of(&ranks)))
        .unwrap_or_default();
    let exception = Exception::fatal(kind.to_string(), format!("{kind}{hosts} {failure}"));
    let fault = NodeFault {
        ranks,
        is_certain: true,
        no_task_started: true,
    };
    if kind == HookKind::Epilog || job.will_run_again() {
        let exception = Exception {
            severity: Severity::CRITICAL,
            ..exception
        };
        manager.raise(id, exception, cx);
    } else if !run.hook.per_rank {
        attempts::fail(manager, id, exception, RequeueCause::Failure, cx);
    } else if run.drains {
        let exception = Exception {
            node_fault: Some(fault),
            ..exception
        };
        attempts::fail(manager, id, exception, RequeueCause::NodeFault, cx);
    } else {
        return faults::on_launch_fault(manager, id, exception, fault, cx, finish);
    }
    finish(manager, cx);
}

fn post_finish(manager: &mut JobManager, id: JobId, kind: HookKind, status: WaitStatus, cx: &mut Cx) {
    let event = if kind == HookKind::Prolog {
        Event::PrologFinish
    } else {
        Event::EpilogFinish
    };
    manager.post(id, event(kind.description(), status), cx);
    manager.advance(id, cx);
}

// SPDX-License-Identifier: MPL-2.0
//! The job manager's side of the execution protocol (RFC 32).
//!
//! An attempt is started only once its `alloc` event is committed. If the execution service or the job manager is
//! replaced while a job may be running, the start is sent again with `reattach`, and events that the job has had are
//! not posted twice. The next attempt begins only after the final release of the last, so ids alone tell jobs apart here.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use bytes::Bytes;
use ferroflux_format::JobId;
use ferroflux_job::{AttemptId, Event, Exception, Released, Severity, State};
use ferroflux_service::{Access, Caller};
use ferroflux_wire::proto::exec::{ExecKill, ExecProgress, Start, StartResponse};
use ferroflux_wire::proto::job_manager::{ExecHello, JobException};
use ferroflux_wire::proto::log::Level;
use ferroflux_wire::{Empty, Error, Sender, Target};
use rustc_hash::FxHashMap;
use serde_json::value::RawValue;

use super::hooks::{self, HookKind};
use super::jobs::{Job, JobChange, Jobs};
use super::{Cx, JobManager, Topics, attempts, faults, stored};

/// An attempt whose tasks may be running.
#[derive(Clone, Copy)]
struct LaunchedAttempt {
    attempt: AttemptId,
    /// Whether the present service has its start request. If not, an earlier service may have started it.
    is_attached: bool,
}

#[derive(Default)]
pub(super) struct ExecLink {
    /// The sender of the hello, and the name of its service.
    link: Option<(Sender, String)>,
    /// From the start request to the final release.
    launched: FxHashMap<JobId, LaunchedAttempt>,
    /// Attempts to start or to reattach.
    due: VecDeque<AttemptId>,
    /// Whether `due` is held back.
    is_paused: bool,
    /// The reports that wait, for each job, while the job manager decides whether to drain its nodes.
    deferred: BTreeMap<JobId, Vec<ExecProgress>>,
    /// The jobspec that was sent last. A sweep of jobs shares it.
    last_jobspec: Option<Arc<RawValue>>,
}

impl ExecLink {
    pub fn on_transition(&mut self, job: &Job, change: JobChange) {
        match change {
            JobChange::Added if may_have_been_launched(job) => {
                let launched = LaunchedAttempt {
                    attempt: job.attempt_id(),
                    is_attached: false,
                };
                self.launched.insert(job.id(), launched);
                self.due.push_back(job.attempt_id());
            }
            JobChange::Posted(Event::Release { is_final: true, .. }, _) => _ = self.launched.remove(&job.id()),
            _ => {}
        }
    }

    pub fn is(&self, sender: &Sender) -> bool {
        self.link.as_ref().is_some_and(|(ours, _)| ours == sender)
    }

    pub fn service(&self) -> Option<&str> {
        self.link.as_ref().map(|(_, service)| service.as_str())
    }

    /// The service, if it has the start request of this job.
    pub fn service_of(&self, id: JobId) -> Option<&str> {
        self.service().filter(|_| self.is_attached(id))
    }

    pub fn is_attached(&self, id: JobId) -> bool {
        self.launched.get(&id).is_some_and(|launched| launched.is_attached)
    }

    pub fn may_be_running(&self, id: JobId) -> bool {
        self.launched.contains_key(&id)
    }

    pub fn start_soon(&mut self, attempt: AttemptId) {
        self.due.push_back(attempt);
    }

    pub fn set_paused(&mut self, is_paused: bool) {
        self.is_paused = is_paused;
    }

    /// Keeps a job's further reports until [`handle_deferred_reports`].
    pub fn defer_reports(&mut self, id: JobId) {
        self.deferred.entry(id).or_default();
    }

    pub fn defers_reports(&self, id: JobId) -> bool {
        self.deferred.contains_key(&id)
    }

    /// Forgets the service. Its jobs are reattached to the next one, which repeats any reports that were deferred.
    pub fn forget(&mut self) {
        self.link = None;
        self.deferred.clear();
        let mut detached = Vec::new();
        for launched in self.launched.values_mut().filter(|launched| launched.is_attached) {
            launched.is_attached = false;
            detached.push(launched.attempt);
        }
        detached.sort_unstable();
        self.due.extend(detached);
    }

    /// Reads the jobspecs of the attempts that are due, and then starts them.
    pub fn flush(&mut self, cx: &mut Cx) {
        while self.link.is_some() && !self.is_paused && !self.due.is_empty() {
            let count = self.due.len().min(stored::READ_SLICE);
            stored::read_jobspecs(self.due.drain(..count).collect(), cx, |manager, jobspecs, cx| {
                for (attempt, jobspec) in jobspecs {
                    start(manager, attempt, jobspec, cx);
                }
            });
        }
    }

    /// Tells the service of an exception on one of its jobs. It stops the tasks if that is fatal or an interruption.
    pub fn pass_on_exception(&self, job: &Job, exception: &Exception, cx: &mut Cx) {
        if self.is_attached(job.id()) {
            let severity = if exception.requeue.is_some() {
                Severity::FATAL
            } else {
                exception.severity
            };
            let event = JobException {
                id: job.id(),
                attempt: job.attempt_number(),
                kind: exception.kind.clone(),
                severity,
            };
            cx.publish_to(job.userid(), event);
        }
    }

    /// Signals jobs. It is no error if one has ended before the signal reaches it.
    pub fn signal(&self, ids: &[JobId], signum: i32, cx: &mut Cx) {
        let Some(service) = self.service() else { return };
        for &id in ids {
            cx.to(Target::Any)
                .service(service)
                .call(ExecKill { id, signum }, |_, _, _| {});
        }
    }

    fn share(&mut self, jobspec: &[u8]) -> Result<Arc<RawValue>, Error> {
        match &self.last_jobspec {
            Some(last) if last.get().as_bytes() == jobspec => Ok(last.clone()),
            _ => Ok(self
                .last_jobspec
                .insert(stored::from_json::<Box<RawValue>>(jobspec)?.into())
                .clone()),
        }
    }

    pub fn check_invariants(&self, jobs: &Jobs) -> Result<(), String> {
        for LaunchedAttempt { attempt, is_attached } in self.launched.values() {
            if !jobs.with_attempt(*attempt).is_some_and(|job| job.holds_resources()) {
                return Err(format!("job {attempt} may be running, and holds no resources"));
            } else if *is_attached && self.link.is_none() {
                return Err(format!("job {attempt} is attached to no execution service"));
            }
        }
        Ok(())
    }
}

/// Whether the last job manager may have sent a job's start request, judging by its eventlog alone.
///
/// The `start` event may have been lost, so the answer is yes unless the log shows that the request can't have been
/// sent: a prolog is still running, or the attempt went on to its epilog or requeue without starting.
fn may_have_been_launched(job: &Job) -> bool {
    let Some(attempt) = job
        .attempt()
        .filter(|attempt| !attempt.is_freed && !attempt.is_released)
    else {
        return false;
    };
    let was_requeued_unlaunched = attempt.requeue.as_ref().is_some_and(|requeue| requeue.status.is_none());
    attempt.has_started || !(attempt.prologs > 0 || attempt.had_epilog || was_requeued_unlaunched)
}

pub(super) fn methods(topics: &mut Topics) {
    topics.query(Access::Owner, hello);
    topics.0.keyed::<Start>(|manager, response, cx| match response {
        Ok(StartResponse { id, attempt, progress }) => {
            // An outside service leaves the attempt out, which reads as the first.
            let is_stale = |launched: &LaunchedAttempt| attempt != launched.attempt.number;
            if attempt.is_first() || !manager.exec.launched.get(&id).is_some_and(is_stale) {
                on_report(manager, id, progress, cx);
            }
        }
        Err(error) if manager.exec.link.is_some() => {
            cx.log(
                Level::Warning,
                format_args!("no job starts until an execution service says hello: {error}"),
            );
            manager.exec.forget();
        }
        Err(_) => {}
    });
}

fn hello(manager: &mut JobManager, hello: ExecHello, caller: &Caller<ExecHello>, _: &mut Cx) -> Result<Empty, Error> {
    let exec = &mut manager.exec;
    if !exec.is(caller.sender()) && exec.launched.values().any(|launched| launched.is_attached) {
        return Err(Error::invalid(
            "another execution service has jobs that it has not released",
        ));
    }
    exec.forget();
    exec.link = Some((caller.sender().clone(), hello.service));
    Ok(Empty)
}

fn start(manager: &mut JobManager, attempt: AttemptId, jobspec: Result<Bytes, Error>, cx: &mut Cx) {
    let (exec, id) = (&mut manager.exec, attempt.job);
    let Some(job) = manager.jobs.with_attempt(attempt) else {
        return;
    };
    let reattach = match exec.launched.get(&id) {
        Some(launched) if launched.is_attached => return,
        Some(_) => true,
        None if job.state() == State::Run && job.attempt().is_some_and(|attempt| attempt.prologs == 0) => false,
        None => return,
    };
    let Some(resources) = job.resources().cloned() else {
        return;
    };
    let jobspec = jobspec.and_then(|jobspec| exec.share(&jobspec));
    match (exec.service(), jobspec) {
        (None, _) => exec.start_soon(attempt),
        (Some(service), Ok(jobspec)) => {
            let (userid, may_rerun) = (job.userid(), job.summary().retry.requeue);
            let start = Start {
                id,
                attempt: attempt.number,
                userid,
                jobspec,
                resources,
                reattach,
                may_rerun,
            };
            cx.to(Target::Any).service(service).send(start);
            let launched = LaunchedAttempt {
                attempt,
                is_attached: true,
            };
            exec.launched.insert(id, launched);
            if let Some(exception) = job.fatal_exception().or(attempts::interruption(job)) {
                exec.pass_on_exception(job, exception, cx);
            }
            manager.post_debug(id, "start-request", cx);
        }
        (Some(_), Err(error)) => {
            exec.launched.remove(&id);
            manager.raise(id, Exception::fatal("exec", error.to_string()), cx);
        }
    }
}

/// Handles the reports that [`ExecLink::defer_reports`] has kept, and stops deferring.
pub(super) fn handle_deferred_reports(manager: &mut JobManager, id: JobId, cx: &mut Cx) {
    for progress in manager.exec.deferred.remove(&id).unwrap_or_default() {
        on_report(manager, id, progress, cx);
    }
}

fn on_report(manager: &mut JobManager, id: JobId, progress: ExecProgress, cx: &mut Cx) {
    if let Some(reports) = manager.exec.deferred.get_mut(&id) {
        return reports.push(progress);
    }
    let job = manager.jobs.get(id).filter(|_| manager.exec.is_attached(id));
    let Some((attempt_id, attempt)) = job.and_then(|job| Some((job.attempt_id(), job.attempt()?))) else {
        return;
    };
    match progress {
        ExecProgress::Start {} | ExecProgress::Reattached {} if attempt.has_started => {}
        ExecProgress::Start {} | ExecProgress::Reattached {} => {
            manager.post(id, Event::Start, cx);
            if !attempt_id.number.is_first() {
                faults::on_start_event(manager, id, cx);
            }
        }
        ExecProgress::Exception(raised) if raised.exception.is_fatal() => {
            attempts::on_exec_failure(manager, id, raised, cx)
        }
        ExecProgress::Exception(raised) => manager.raise(
            id,
            Exception {
                requeue: None,
                ..raised.exception
            },
            cx,
        ),
        ExecProgress::Finish(_) if attempt.has_ended() => {}
        ExecProgress::Finish(finished) => attempts::on_finish(manager, attempt_id, finished, cx),
        ExecProgress::Release { ranks, last } => on_release(manager, id, &ranks, last, cx),
    }
}

fn on_release(manager: &mut JobManager, id: JobId, ranks: &str, is_final: bool, cx: &mut Cx) {
    let ranks = match ranks.parse() {
        Ok(ranks) => Released::Ranks(Arc::new(ranks)),
        Err(_) if ranks == "all" || is_final => Released::All,
        Err(error) => return cx.log(Level::Error, format_args!("release of job {id}: {error}")),
    };
    let job = &manager.jobs[id];
    if is_final {
        if job.state() == State::Run {
            attempts::on_release_without_finish(manager, id, cx);
        }
    } else if let Released::Ranks(ranks) = &ranks
        && !manager.hooks.has(HookKind::Epilog)
    {
        // An epilog needs all of the job's nodes, so with one they go back together.
        hooks::give_back(manager, job.attempt_id(), ranks, cx);
    }
    manager.post(id, Event::Release { ranks, is_final }, cx);
    manager.advance(id, cx);
}

// SPDX-License-Identifier: MPL-2.0
//! The life of a job: how it enters and leaves the table, how it gets events, and the step that each state takes next.
//!
//! [`JobManager::post`] changes a job's record and tells the parts. [`JobManager::advance`] then does whatever the new
//! state calls for, and is safe to repeat. [`JobManager::on_event_committed`] does the things that must wait for the
//! commit. A job that another job's event has unblocked is queued in `to_advance`, so a long chain of dependencies
//! causes no recursion.

use std::sync::Arc;

use ferroflux_format::JobId;
use ferroflux_job::{AttemptId, Detail, Event, Exception, Flags, JobEvent, Object, RequeueCause, State};
use ferroflux_wire::Error;
use ferroflux_wire::proto::job_manager::JournalChange;

use super::hooks::{self, HookKind};
use super::jobs::{Job, JobChange};
use super::{Cx, JobManager, attempts, depend, queue_hosts, shutdown};

/// How many queued jobs one flush advances, so that a long chain of dependencies does not delay other requests.
const ADVANCES_PER_FLUSH: usize = 2048;

/// A step that a part asks for in `on_transition`, where it can't post events itself.
pub(super) enum Action {
    /// The job is in DEPEND, and is to wait for each of its unmet dependencies.
    BeginWaits(JobId),
    /// A dependency of the job is met, or the error says why it never will be.
    EndWait {
        id: JobId,
        description: Arc<str>,
        verdict: Result<(), Error>,
    },
}

pub(super) type Actions = Vec<Action>;

impl JobManager {
    /// Tells every part of a change to a job. Submission, events, restart and roll-back all come through here, so a
    /// part that keeps its counts in `on_transition` is right in all four.
    fn notify_parts(&mut self, id: JobId, change: JobChange, cx: &mut Cx) -> Actions {
        let mut actions = Actions::new();
        if let Some(job) = self.jobs.get(id) {
            self.limits.on_transition(job, change);
            self.arrays.on_transition(job, change);
            self.resumable.on_transition(job, change);
            self.dependencies.on_transition(job, change, &mut actions);
            self.scheduler.on_transition(job, change);
            self.allocations.on_transition(job, change);
            self.exec.on_transition(job, change);
            self.hooks.on_transition(job, change);
            self.plugins.on_transition(job, change, cx);
            self.waiters.on_transition(job, change, cx);
            self.history.on_transition(job, change);
        }
        actions
    }

    pub(super) fn carry_out(&mut self, actions: Actions, cx: &mut Cx) {
        for action in actions {
            match action {
                Action::BeginWaits(id) => depend::begin_waits(self, id, cx),
                Action::EndWait {
                    id,
                    description,
                    verdict,
                } => depend::end_wait(self, id, description, verdict, cx),
            }
        }
    }

    /// Puts a job in the table. A restart carries out the actions only once all jobs are there.
    #[must_use]
    pub(super) fn add_job(&mut self, job: Box<Job>, cx: &mut Cx) -> Actions {
        let id = job.id();
        self.jobs.insert(job);
        self.notify_parts(id, JobChange::Added, cx)
    }

    /// Takes a job out of the table. `change` is `Retired` or `RolledBack`.
    pub(super) fn remove_job(&mut self, id: JobId, change: JobChange, cx: &mut Cx) {
        let actions = self.notify_parts(id, change, cx);
        self.jobs.remove(id);
        self.carry_out(actions, cx);
    }

    /// Adds an event to a job's eventlog.
    pub(super) fn post(&mut self, id: JobId, event: Event, cx: &mut Cx) {
        self.post_with(id, event, Detail::None, cx);
    }

    /// Adds an event that comes with a new jobspec, a new R or the measured usage.
    pub(super) fn post_with(&mut self, id: JobId, event: Event, detail: Detail, cx: &mut Cx) {
        let event = JobEvent {
            timestamp: cx.wall_time().max(self.jobs.last_arrival()),
            event,
        };
        let former_request = match detail {
            Detail::Jobspec(..) => self.jobs.get(id).and_then(|job| job.request().cloned()),
            _ => None,
        };
        let Some((index, transition)) = self.jobs.post(id, &event, &detail) else {
            return;
        };
        let mut actions = self.notify_parts(id, JobChange::Posted(&event.event, transition), cx);
        if let Some(former) = &former_request {
            actions.extend(self.notify_parts(id, JobChange::Updated(former), cx));
        }
        self.commits.add(JournalChange::Event {
            id,
            index,
            event,
            detail,
        });
        self.carry_out(actions, cx);
    }

    /// Posts an event that only a job with the `debug` flag gets.
    pub(super) fn post_debug(&mut self, id: JobId, name: &str, cx: &mut Cx) {
        if self.jobs.get(id).is_some_and(|job| job.flags().contains(Flags::DEBUG)) {
            self.post(id, Event::other(format!("debug.{name}"), None), cx);
        }
    }

    /// Posts an exception and advances the job. A fatal one ends the job for good: use [`attempts::fail`] to allow a
    /// retry. An exception that names no user gets the instance owner.
    pub(super) fn raise(&mut self, id: JobId, mut exception: Exception, cx: &mut Cx) {
        exception.userid.get_or_insert(self.owner);
        if exception.requeue == Some(RequeueCause::Shutdown) {
            shutdown::expect_end(self, cx);
        }
        self.post(id, Event::Exception(Arc::new(exception)), cx);
        self.advance(id, cx);
    }

    /// Changes a job's annotations without an event, and tells the journal.
    pub(super) fn annotate(&mut self, id: JobId, update: &Object) {
        if let Some(annotations) = self.jobs.annotate(id, update) {
            self.commits.add(JournalChange::Annotations { id, annotations });
        }
    }

    /// Takes a job as far as it can go without waiting for anything.
    pub(super) fn advance(&mut self, id: JobId, cx: &mut Cx) {
        while let Some(job) = self.jobs.get(id) {
            let event = match job.state() {
                State::New => Event::Validate,
                State::Depend if !job.has_dependencies() => Event::Depend,
                State::Priority => match self.plugins.find_priority(job) {
                    Some(priority) => Event::Priority(priority),
                    None => return self.review_request(id, cx),
                },
                State::Sched => return self.review_request(id, cx),
                State::Cleanup => return self.clean_up(id, cx),
                State::Depend | State::Run | State::Inactive => return,
            };
            self.post(id, event, cx);
        }
    }

    /// Advances a job in CLEANUP. Once the scheduler, the execution service and the site's hooks have finished with it,
    /// it becomes inactive, or goes back to the queue if its attempt has ended with `requeue`.
    fn clean_up(&mut self, id: JobId, cx: &mut Cx) {
        let job = &self.jobs[id];
        self.scheduler.review(job, false);
        if self.scheduler.has_request(id) {
            return;
        }
        if let Some(attempt) = job.attempt() {
            if attempt.prologs > 0 {
                return;
            }
            let is_with_exec = self.exec.may_be_running(id);
            let tasks_are_gone = attempt.has_ended() || !is_with_exec;
            if tasks_are_gone && !attempt.is_freed && !attempt.had_epilog && self.hooks.has(HookKind::Epilog) {
                return self.post(id, Event::EpilogStart(HookKind::Epilog.description()), cx);
            }
            if is_with_exec || attempt.epilogs > 0 {
                return;
            }
        }
        if let Some(resources) = job.resources().filter(|_| job.holds_resources()).cloned() {
            let (attempt, runs_again) = (job.attempt_id(), job.will_run_again());
            self.post_debug(id, "free-request", cx);
            hooks::give_back(self, attempt, resources.ranks(), cx);
            self.post(id, Event::Free, cx);
            if runs_again {
                return attempts::prepare_next(self, attempt, cx);
            }
        }
        self.post(id, Event::Clean, cx);
    }

    pub(super) fn advance_queued_jobs(&mut self, cx: &mut Cx) {
        for _ in 0..ADVANCES_PER_FLUSH {
            let Some(id) = self.to_advance.pop_front() else { return };
            self.advance(id, cx);
        }
        cx.wake();
    }

    /// Takes the steps that had to wait for the commit of an event.
    pub(super) fn on_event_committed(&mut self, id: JobId, event: &Event, cx: &mut Cx) {
        match event {
            Event::Submit { .. } => self.enter_queue(id, cx),
            Event::Alloc { .. } | Event::PrologFinish(..) => {
                if let Some(job) = self.jobs.get(id).filter(|job| job.is_attempt_committed()) {
                    self.exec.start_soon(job.attempt_id());
                }
            }
            Event::PrologStart(_) => hooks::run_perilog(self, id, HookKind::Prolog, cx),
            Event::EpilogStart(_) => hooks::run_perilog(self, id, HookKind::Epilog, cx),
            Event::Exception(exception) => {
                let Some(job) = self.jobs.get(id) else { return };
                let attempt = job.attempt_id();
                self.exec.pass_on_exception(job, exception, cx);
                if exception.is_fatal() {
                    hooks::cancel(self, attempt, &[HookKind::Prolog, HookKind::Epilog], cx);
                }
            }
            Event::Requeue(requeue) => {
                let attempt = AttemptId {
                    job: id,
                    number: requeue.attempt,
                };
                hooks::cancel(self, attempt, &[HookKind::Prolog], cx);
            }
            Event::Clean => self.remove_job(id, JobChange::Retired, cx),
            _ => {}
        }
    }

    /// Lets a job ask for resources, once its submission or the end of its last attempt is committed.
    pub(super) fn enter_queue(&mut self, id: JobId, cx: &mut Cx) {
        self.jobs.mark_committed(id);
        // The queue's nodes may have changed since the job was checked.
        queue_hosts::refresh(self, id, cx);
        self.plugins.send_waits(id, &self.jobs, cx);
        self.advance(id, cx);
    }
}

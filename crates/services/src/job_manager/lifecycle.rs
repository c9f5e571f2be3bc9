// SPDX-License-Identifier: MPL-2.0
//! Posting events, and the step that each state of RFC 21 takes next.
//!
//! [`JobManager::post`] only changes a job's state. [`JobManager::advance`] then does whatever that state calls for,
//! and is safe to repeat. An event that sets other jobs free puts them on the agenda, so a chain of any length needs
//! no stack.

use std::sync::Arc;

use ferroflux_format::JobId;
use ferroflux_job::{Event, Exception, Flags, JobEvent, State};
use ferroflux_wire::proto::job_manager::{Change, Detail};

use super::alloc::Request;
use super::history::Finished;
use super::hooks::Kind;
use super::{Cx, JobManager};

/// How many jobs of the agenda one wake-up advances, so that a long chain does not delay other requests.
const AGENDA_SLICE: usize = 2048;

impl JobManager {
    /// Adds an event to a job's eventlog.
    pub(super) fn post(&mut self, id: JobId, event: Event, cx: &Cx) {
        self.post_with(id, event, Detail::None, cx);
    }

    /// Adds an event that comes with a new jobspec or R.
    pub(super) fn post_with(&mut self, id: JobId, event: Event, detail: Detail, cx: &Cx) {
        let Some(job) = self.jobs.get_mut(&id).filter(|job| job.fold.state != State::Inactive) else { return };
        let event = JobEvent { timestamp: cx.wall_time().max(self.intake.last_arrival), event };
        let (index, was_running) = (job.fold.events, job.fold.state.is_running());
        if job.fold.apply(&event).is_some_and(State::is_running) && !was_running {
            self.running += 1;
        }
        self.commits.add(Change::Event { id, index, event, detail });
    }

    /// Posts an event that only a job with the `debug` flag gets.
    pub(super) fn post_debug(&mut self, id: JobId, name: &str, cx: &Cx) {
        if self.jobs.get(&id).is_some_and(|job| job.fold.flags.contains(Flags::DEBUG)) {
            self.post(id, Event::other(format!("debug.{name}"), None), cx);
        }
    }

    /// Raises an exception. One that names no user is the instance owner's.
    pub(super) fn raise(&mut self, id: JobId, mut exception: Exception, cx: &mut Cx) {
        exception.userid.get_or_insert(self.owner);
        self.post(id, Event::Exception(Arc::new(exception)), cx);
        self.advance(id, cx);
    }

    /// Tells the journal that a job's annotations have changed.
    pub(super) fn announce_annotations(&mut self, id: JobId) {
        if let Some(job) = self.jobs.get(&id) {
            self.commits.add(Change::Annotations { id, annotations: job.annotations.clone().unwrap_or_default() });
        }
    }

    /// Takes a job as far as it can go without waiting for anything.
    pub(super) fn advance(&mut self, id: JobId, cx: &mut Cx) {
        while let Some(job) = self.jobs.get(&id) {
            let event = match job.fold.state {
                State::New => Event::Validate,
                State::Depend if job.fold.dependencies == 0 => Event::Depend,
                State::Priority => match self.find_priority(id, job.fold.urgency) {
                    Some(priority) => Event::Priority(priority),
                    None => return self.review_request(id),
                },
                State::Sched => return self.review_request(id),
                State::Cleanup => return self.clean_up(id, cx),
                State::Depend | State::Run | State::Inactive => return,
            };
            self.post(id, event, cx);
        }
    }

    /// Waits until the scheduler, the execution service and the site's hooks are through with a job, and then makes
    /// it inactive.
    fn clean_up(&mut self, id: JobId, cx: &mut Cx) {
        self.review_request(id);
        let Some(job) = self.jobs.get_mut(&id).filter(|job| job.fold.prologs == 0) else { return };
        let tasks_are_gone = job.fold.outcome.status.is_some() || !job.launch.may_be_running();
        if tasks_are_gone && job.fold.holds_resources() && !job.had_epilog && self.settings.epilog.is_some() {
            job.had_epilog = true;
            return self.post(id, Event::EpilogStart(Kind::Epilog.description()), cx);
        }
        if job.request != Request::None || job.launch.may_be_running() || job.fold.epilogs > 0 {
            return;
        }
        if let Some(resources) = job.resources.clone().filter(|_| job.fold.holds_resources()) {
            self.post_debug(id, "free-request", cx);
            self.give_back(id, resources.ranks(), cx);
            self.post(id, Event::Free, cx);
        }
        self.post(id, Event::Clean, cx);
        self.release_dependents(id, cx);
    }

    pub(super) fn work_through_agenda(&mut self, cx: &mut Cx) {
        for _ in 0..AGENDA_SLICE {
            let Some(id) = self.agenda.pop_front() else { return };
            self.advance(id, cx);
        }
        cx.at(cx.now(), |_, _| {});
    }

    /// Does what had to wait for the commit of an event.
    pub(super) fn follow_up(&mut self, id: JobId, event: &JobEvent, cx: &mut Cx) {
        match &event.event {
            Event::Submit { .. } => {
                if let Some(job) = self.jobs.get_mut(&id) {
                    job.recorded = true;
                }
                // The rank that took the job may have had another configuration.
                self.follow_queue(id, cx);
                self.send_waits(id, cx);
                self.advance(id, cx);
            }
            Event::Alloc { .. } | Event::PrologFinish(..) => self.executor.start_soon(id),
            Event::PrologStart(_) => self.run_perilog(id, Kind::Prolog, cx),
            Event::EpilogStart(_) => self.run_perilog(id, Kind::Epilog, cx),
            Event::Exception(exception) => {
                self.pass_on_exception(id, exception, cx);
                if exception.is_fatal() {
                    self.cancel_perilog(id, cx);
                }
            }
            Event::Clean => {
                let Some(job) = self.jobs.remove(&id) else { return };
                self.running -= 1;
                self.discount_job(id, job.fold.userid);
                self.report_end(id, &job.fold, cx);
                self.history.add(id, Finished::of(&job.fold, event.timestamp));
            }
            _ => {}
        }
    }
}

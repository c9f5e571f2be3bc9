// SPDX-License-Identifier: MPL-2.0
//! Whether a pending job may ask the scheduler for resources, and if not, why.
//!
//! To add a reason, add a variant and its text to `Hold` in `wire/src/proto/job_manager/hold.rs`, and return it from
//! [`JobManager::hold_reason`]. Listings and `flux job explain` then show it. If users will often meet it,
//! add a row to `docs/user/troubleshooting.md`.
//!
//! `hold_reason` is asked again only when a job is advanced or reviewed. So code that sets or lifts a hold must advance
//! the job or call [`JobManager::review_requests`]. `check_invariants` finds a job whose hold was lifted without that.

use ferroflux_format::{JobId, Timestamp};
use ferroflux_job::{Priority, State};
use ferroflux_service::Access;
use ferroflux_wire::proto::job_manager::{GetHolds, Hold, Holds};
use rustc_hash::FxHashSet;

use super::jobs::Job;
use super::{Cx, JobManager, Topics};

/// The jobs for which a timer is set to end their retry delay.
#[derive(Default)]
pub(super) struct RetryTimers(FxHashSet<JobId>);

impl RetryTimers {
    fn set(&mut self, id: JobId, until: Timestamp, cx: &mut Cx) {
        if self.0.insert(id) {
            // If the wall clock is set back meanwhile, the job is still held when this fires, and gets a new timer.
            cx.at(cx.to_steady(until), move |manager, cx| {
                manager.retry_timers.0.remove(&id);
                manager.advance(id, cx);
            });
        }
    }
}

pub(super) fn methods(topics: &mut Topics) {
    topics.query(Access::Anyone, |manager, GetHolds { ids }, caller, cx| {
        let cred = caller.cred();
        let mut holds = Holds::default();
        for job in ids.into_iter().filter_map(|id| manager.jobs.get(id)) {
            if cred.is_confined() && !cred.acts_for(job.userid()) {
                continue;
            }
            let hold = manager
                .hold_reason(job, cx.wall_time())
                .or_else(|| manager.scheduler.why_unsent(job.id()));
            holds.jobs.extend(hold.map(|hold| (job.id(), hold)));
        }
        Ok(holds)
    });
}

impl JobManager {
    /// Why a pending job may not ask for resources at the wall time `now`. A reason of the job's own comes before one
    /// of its queue or of the instance.
    pub(super) fn hold_reason(&self, job: &Job, now: Timestamp) -> Option<Hold> {
        match job.state() {
            State::New | State::Depend if job.has_dependencies() => {
                return Some(Hold::Dependencies(job.dependencies().into_iter().cloned().collect()));
            }
            State::New | State::Depend | State::Priority => return Some(Hold::NoPriority),
            State::Sched => {}
            State::Run | State::Cleanup | State::Inactive => return None,
        }
        // An outside scheduler writes R itself, so this also keeps it from writing before the last R has been moved.
        if !job.is_attempt_committed() {
            return Some(Hold::Uncommitted);
        }
        if job.priority() == Some(Priority::HELD) {
            return Some(Hold::Held);
        }
        if let Some(last) = job.past_attempts().last() {
            if let Some(until) = last.requeue.not_before.filter(|until| now < *until) {
                return Some(Hold::RetryDelay(until));
            }
            // An outside scheduler allows a job only one allocation, so there even a node that is away holds it up.
            let attempt = job.attempt_id();
            if self.hooks.is_cleaning_up_before(attempt)
                || (!self.scheduler.is_built_in() && self.allocations.has_earlier(attempt))
            {
                return Some(Hold::PreviousAttempt);
            }
        }
        self.shutdown
            .hold(job)
            .or_else(|| self.queues.hold(job.queue()))
            .or_else(|| self.time_left.hold(job, now))
            // This is last, so that a job which is held for another reason does not take a turn.
            .or_else(|| self.arrays.hold(job))
    }

    /// Makes, reorders or withdraws a job's request to the scheduler, to match its present hold and priority.
    pub(super) fn review_request(&mut self, id: JobId, cx: &mut Cx) {
        let Some(job) = self.jobs.get(id) else { return };
        let hold = self.hold_reason(job, cx.wall_time());
        if let Some(Hold::RetryDelay(until)) = hold {
            self.retry_timers.set(id, until, cx);
        }
        self.time_left.on_review(job, hold.as_ref(), cx);
        let is_ready = job.state() == State::Sched && matches!(hold, None | Some(Hold::ArrayLimit(_)));
        self.arrays.review(job, is_ready);
        self.scheduler.review(job, is_ready && hold.is_none());
    }

    /// Reviews the request of every job, after a change that may have put many on hold or released them.
    pub(super) fn review_requests(&mut self, cx: &mut Cx) {
        for id in self.jobs.select(|job| job.state() == State::Sched) {
            self.review_request(id, cx);
        }
    }
}

/// Checks that no job waits without a reason.
pub(super) fn check_invariants(manager: &JobManager) -> Result<(), String> {
    let is_forgotten = |job: &&Job| {
        job.state() == State::Sched
            && !manager.scheduler.has_request(job.id())
            && !manager.retry_timers.0.contains(&job.id())
            && matches!(
                manager.hold_reason(job, Timestamp::MAX),
                None | Some(Hold::ArrayLimit(_))
            )
            && !manager.arrays.will_review(job)
            && !manager.to_advance.contains(&job.id())
    };
    match manager.jobs.iter().find(is_forgotten) {
        Some(job) => Err(format!(
            "job {} is not on hold, and has no request for resources",
            job.id()
        )),
        None => Ok(()),
    }
}

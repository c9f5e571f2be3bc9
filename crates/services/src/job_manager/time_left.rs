// SPDX-License-Identifier: MPL-2.0
//! Keeps a job for the next start of the instance, if its time limit is longer than the instance has left.
//!
//! Without a state directory there is no next start, and no job is kept. Once only kept jobs remain, those who wait
//! for them get an error, so that a script does not leave the rest of its allocation idle.

use std::time::Duration;

use ferroflux_format::Timestamp;
use ferroflux_job::State;
use ferroflux_service::{Setup, Timer};
use ferroflux_wire::proto::job_manager::Hold;
use ferroflux_wire::proto::log::Level;
use ferroflux_wire::{Errno, Error};

use super::jobs::Job;
use super::{Cx, JobManager, depend};

/// A review visits every pending job, so reviews are at least this far apart. A grant is checked in any case.
const REVIEW_INTERVAL: Duration = Duration::from_secs(1);
/// How long no job must have been submitted before those who wait get an error. They may still be submitting.
const QUIET_TIME: Duration = Duration::from_secs(1);
/// If nobody is known to wait, the log says after this long that the instance is idle.
const LOG_DELAY: Duration = Duration::from_secs(10);
/// The resource service withdraws the end of a Slurm or PBS job within this time of it, so that no job is killed for
/// an end that is out of date.
const LAST_MOMENT: Duration = Duration::from_secs(5);
/// How long a batch system may take to end a job after its limit. A withdrawn end keeps jobs waiting for that long.
const OVERRUN: Duration = Duration::from_secs(120);

#[derive(Default)]
pub(super) struct TimeLeft {
    /// Whether a later start can run the jobs that are pending at the end.
    has_next_start: bool,
    /// When the instance is expected to end.
    end: Option<Timestamp>,
    /// The timer that replaces `end` if it has been withdrawn, and the instance outlives it.
    overrun: Option<Timer>,
    /// The timer for the first request to the scheduler that will no longer fit, and its wall time.
    review: Option<(Timestamp, Timer)>,
    /// Whether any job has been kept since the end last changed.
    has_kept_jobs: bool,
    is_check_due: bool,
    is_log_due: bool,
    has_logged: bool,
}

impl TimeLeft {
    pub fn new(setup: &Setup) -> TimeLeft {
        let is_removed = setup.attributes.get("statedir-cleanup").is_some_and(|flag| flag == "1");
        TimeLeft {
            has_next_start: setup.statedir.is_some() && !is_removed,
            ..TimeLeft::default()
        }
    }

    /// Whether the instance's time is up at the wall time `now`.
    pub fn is_over(&self, now: Timestamp) -> bool {
        self.end.is_some_and(|end| end <= now)
    }

    /// Why a job must not start at the wall time `now`, if it must not.
    pub fn hold(&self, job: &Job, now: Timestamp) -> Option<Hold> {
        let end = self.end.filter(|_| self.has_next_start)?;
        match job.demand().duration {
            Some(limit) => (now + limit > end).then_some(Hold::TooLong(end)),
            None => self.is_over(now).then_some(Hold::ShuttingDown),
        }
    }

    /// Takes note of a pending job's hold. If it has none, its request is reviewed when it will no longer fit.
    pub fn on_review(&mut self, job: &Job, hold: Option<&Hold>, cx: &mut Cx) {
        let Some(end) = self.end.filter(|_| self.has_next_start) else {
            return;
        };
        if let Some(hold) = hold {
            self.has_kept_jobs |= matches!(hold, Hold::TooLong(_));
            return;
        }
        let last_start = end - job.demand().duration.unwrap_or_default();
        let due = last_start.max(cx.wall_time() + REVIEW_INTERVAL);
        if self.review.is_some_and(|(time, _)| time <= due) {
            return;
        }
        let timer = cx.at(cx.to_steady(due), |manager, cx| {
            manager.time_left.review = None;
            manager.review_requests(cx);
        });
        if let Some((_, later)) = self.review.replace((due, timer)) {
            cx.cancel(later);
        }
    }
}

/// Follows a change of the instance's expiration.
pub(super) fn set_end(manager: &mut JobManager, end: Option<Timestamp>, cx: &mut Cx) {
    // A withdrawal leaves no end, or the later one of `flux start -t`. An extension that follows it counts at once.
    let is_withdrawn = |former| end.is_none_or(|end| former < end) && former <= cx.wall_time() + LAST_MOMENT;
    let withdrawn = manager.time_left.end.filter(|&former| is_withdrawn(former));
    if let Some(timer) = manager.time_left.overrun.take() {
        cx.cancel(timer);
    } else if let Some(former) = withdrawn {
        let timer = cx.at(cx.to_steady(former + OVERRUN), move |manager, cx| {
            manager.time_left.overrun = None;
            replace_end(manager, end, cx);
        });
        manager.time_left.overrun = Some(timer);
        return;
    }
    replace_end(manager, end, cx);
}

fn replace_end(manager: &mut JobManager, end: Option<Timestamp>, cx: &mut Cx) {
    manager.arrays.set_instance_end(end);
    let time_left = &mut manager.time_left;
    time_left.end = end;
    time_left.has_kept_jobs = false;
    time_left.has_logged = false;
    if time_left.has_next_start {
        manager.review_requests(cx);
    }
}

/// Looks out for an instance that is idle because its jobs are kept. Every flush calls it.
pub(super) fn watch_for_idleness(manager: &mut JobManager, cx: &mut Cx) {
    if !manager.time_left.has_kept_jobs || !manager.is_idle() {
        return;
    }
    let newest = manager.jobs.max_id();
    if (manager.queues.is_drain_awaited() || !manager.waiters.is_empty()) && !manager.time_left.is_check_due {
        manager.time_left.is_check_due = true;
        cx.after(QUIET_TIME, move |manager, cx| {
            manager.time_left.is_check_due = false;
            if manager.jobs.max_id() == newest {
                fail_waiters(manager, cx);
            }
        });
    }
    if !manager.time_left.has_logged && !manager.time_left.is_log_due {
        manager.time_left.is_log_due = true;
        cx.after(LOG_DELAY, |manager, cx| {
            manager.time_left.is_log_due = false;
            if let Some(cause) = cause_of_idleness(manager, cx.wall_time()) {
                manager.time_left.has_logged = true;
                cx.log(Level::Error, cause);
            }
        });
    }
}

/// Fails `flux queue drain`, and the waits for jobs that are kept or have dependencies, if no job can start any more.
fn fail_waiters(manager: &mut JobManager, cx: &mut Cx) {
    let now = cx.wall_time();
    let Some(cause) = cause_of_idleness(manager, now) else {
        return;
    };
    let error = Error::new(Errno::EAGAIN, cause);
    let time_left = &manager.time_left;
    let is_kept = |job: &Job| job.has_dependencies() || time_left.hold(job, now).is_some();
    manager.waiters.fail_waits_for(&manager.jobs, is_kept, &error, cx);
    manager.queues.fail_drains(&error, cx);
}

/// A message for users, if some jobs are kept, and no job runs or will start without a user's help.
fn cause_of_idleness(manager: &JobManager, now: Timestamp) -> Option<String> {
    if !manager.is_idle() {
        return None;
    }
    let mut kept = 0;
    for job in manager.jobs.iter() {
        match manager.hold_reason(job, now)? {
            Hold::TooLong(_) => kept += 1,
            Hold::Dependencies(unmet) if unmet.iter().all(|it| depend::is_on_jobs(it)) => {}
            Hold::Held | Hold::QueueStopped(_) | Hold::QueueRemoved | Hold::ShuttingDown => {}
            // A job that waits for something else will get its turn, but that matters only if it still fits.
            _ if job.state() <= State::Sched && manager.time_left.hold(job, now).is_some() => kept += 1,
            _ => return None,
        }
    }
    let left = manager.time_left.end?.since(now).as_secs();
    let (jobs, stay) = match kept {
        0 => return None,
        1 => ("1 job has a time limit".to_owned(), "It stays"),
        count => (format!("{count} jobs have time limits"), "They stay"),
    };
    Some(format!(
        "no job can start: {jobs} longer than the {}:{:02}:{:02} that the instance has left. {stay} in the queue for \
         the next start on this statedir. `flux update ID duration=TIME` shortens a limit",
        left / 3600,
        left / 60 % 60,
        left % 60
    ))
}

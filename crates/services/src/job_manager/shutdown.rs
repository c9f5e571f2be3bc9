// SPDX-License-Identifier: MPL-2.0
//! The end of an instance, and the unloading of the job manager.
//!
//! When the instance ends, its jobs are canceled and waited for. If it has a state directory, the pending ones are
//! kept for its next start, and the running ones go back to the queue if they may be requeued. On request they are
//! left running instead. When only the job manager is unloaded, the jobs are left as they are.

use std::mem;
use std::time::Duration;

use ferroflux_format::Timestamp;
use ferroflux_job::{Exception, RequeueCause, State};
use ferroflux_service::Setup;
use ferroflux_wire::proto::broker::{AttrGet, PROGRAM_FINISHED};
use ferroflux_wire::proto::job_manager::Hold;
use ferroflux_wire::proto::log::Level;
use ferroflux_wire::{Errno, Error};

use super::jobs::Job;
use super::{Cx, JobManager, attempts, control, queue, scheduler};

const NOTE: &str = "the instance is shutting down";
/// How long requeued jobs wait for a shutdown that is expected. See [`expect_end`].
const END_EXPECTED_WITHIN: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq, Eq)]
enum ShutdownPhase {
    Open,
    Quiescing,
    Quiet,
    Stopping,
}

pub(super) struct ShutdownState {
    phase: ShutdownPhase,
    /// Whether there is a state directory, from which a later start takes up the jobs.
    has_statedir: bool,
    /// Whether the running jobs are left running when the broker ends. That is so on request, and in recovery mode.
    keeps_all_jobs: bool,
    /// When the allocation of a nested instance ends, if it does.
    allocation_end: Option<Timestamp>,
    /// Whether that end has stopped a job.
    is_allocation_over: bool,
    /// Whether a job was stopped a moment ago because the instance is about to end.
    is_end_expected: bool,
}

impl ShutdownState {
    pub fn new(setup: &Setup) -> ShutdownState {
        ShutdownState {
            phase: ShutdownPhase::Open,
            has_statedir: setup.statedir.is_some(),
            keeps_all_jobs: setup.is_in_recovery(),
            allocation_end: None,
            is_allocation_over: false,
            is_end_expected: false,
        }
    }

    pub fn keep_all_jobs(&mut self) {
        self.keeps_all_jobs = true;
    }

    pub fn keeps_all_jobs(&self) -> bool {
        self.keeps_all_jobs
    }

    pub fn has_statedir(&self) -> bool {
        self.has_statedir
    }

    pub fn is_open(&self) -> bool {
        self.phase == ShutdownPhase::Open
    }

    /// Fails once new jobs are no longer taken.
    pub fn check_open(&self) -> Result<(), Error> {
        match self.phase {
            ShutdownPhase::Open => Ok(()),
            ShutdownPhase::Quiescing | ShutdownPhase::Quiet => Err(Error::invalid(NOTE)),
            ShutdownPhase::Stopping => Err(Error::new(Errno::ENOSYS, "the job manager is stopping")),
        }
    }

    /// Sets the end of the allocation, and tells whether that lifts a hold.
    pub fn set_allocation_end(&mut self, end: Option<Timestamp>) -> bool {
        let has_moved = mem::replace(&mut self.allocation_end, end) != end;
        has_moved && mem::take(&mut self.is_allocation_over)
    }

    /// Takes note that a job has reached its time limit, and tells whether that was the end of the allocation.
    pub fn on_timeout(&mut self, job: &Job) -> bool {
        let expiration = job.resources().and_then(|resources| resources.expiration);
        let is_over = self
            .allocation_end
            .zip(expiration)
            .is_some_and(|(end, expiration)| expiration >= end);
        self.is_allocation_over |= is_over;
        is_over
    }

    /// Holds every job once the instance is ending. A nested instance's allocation ends just before its shutdown. Jobs
    /// that were requeued for that are held from then on, or they would use up their attempts before the shutdown.
    pub fn hold(&self, job: &Job) -> Option<Hold> {
        let is_about_to_end = self.is_allocation_over || self.is_end_expected;
        let is_ending = !self.is_open() || (is_about_to_end && !job.attempt_number().is_first());
        is_ending.then_some(Hold::ShuttingDown)
    }
}

/// Keeps requeued jobs from starting in an instance that has had SIGTERM, and whose initial program has yet to exit.
/// That program may handle the signal and go on, so the hold ends by itself.
pub(super) fn expect_end(manager: &mut JobManager, cx: &mut Cx) {
    if !manager.shutdown.is_open() || manager.shutdown.is_end_expected {
        return;
    }
    manager.shutdown.is_end_expected = true;
    manager.review_requests(cx);
    cx.after(END_EXPECTED_WITHIN, |manager, cx| {
        manager.shutdown.is_end_expected = false;
        manager.review_requests(cx);
    });
}

pub(super) fn begin_quiesce(manager: &mut JobManager, cx: &mut Cx) {
    manager.shutdown.phase = ShutdownPhase::Quiescing;
    if !manager.shutdown.keeps_all_jobs {
        end_jobs(manager, cx);
    }
    manager.review_requests(cx);
    queue::save_checkpoint(manager);
}

fn end_jobs(manager: &mut JobManager, cx: &mut Cx) {
    let (mut requeued, mut canceled) = (Vec::new(), Vec::new());
    for job in manager.jobs.iter() {
        let is_over = job.state() >= State::Cleanup && !job.will_run_again();
        let is_bound_for_queue = job.state() != State::Run || attempts::interruption(job).is_some();
        if is_over || (manager.shutdown.has_statedir && is_bound_for_queue) {
            continue;
        } else if attempts::may_requeue(manager, job, RequeueCause::Shutdown) {
            requeued.push(job.id());
        } else {
            canceled.push(job.id());
        }
    }
    if manager.is_nested && !canceled.is_empty() {
        let count = canceled.len();
        cx.call(
            AttrGet {
                name: PROGRAM_FINISHED.into(),
            },
            move |_, finished, cx| {
                cx.log(Level::Error, left_behind(count, finished.is_ok()));
            },
        );
    }
    for id in requeued {
        attempts::interrupt(
            manager,
            id,
            Exception::fatal("shutdown", NOTE),
            RequeueCause::Shutdown,
            cx,
        );
    }
    let exception = Exception {
        userid: Some(manager.owner),
        ..Exception::fatal(Exception::CANCEL, NOTE)
    };
    control::raise_on_each(manager, &canceled, exception, cx);
}

pub(super) fn begin_stop(manager: &mut JobManager, cx: &mut Cx) {
    manager.shutdown.phase = ShutdownPhase::Stopping;
    // Without the scheduler no job starts, so the remaining events can all be committed.
    scheduler::forget(manager, cx);
    if manager.restart.is_some() {
        cx.done();
    }
}

/// Ends the present phase once its jobs and writes are done, or can no longer be.
pub(super) fn finish_phase(manager: &mut JobManager, cx: &mut Cx) {
    let is_written = manager.commits.is_idle();
    match manager.shutdown.phase {
        ShutdownPhase::Quiescing => {
            let jobs_are_done =
                manager.shutdown.keeps_all_jobs || manager.is_idle() || manager.exec.service().is_none();
            if (is_written && jobs_are_done) || manager.commits.check_writable().is_err() {
                manager.shutdown.phase = ShutdownPhase::Quiet;
                cx.done();
            }
        }
        // The next job manager would not read the writes of a transaction that is still under way.
        ShutdownPhase::Stopping if is_written || manager.commits.awaits_retry() => cx.done(),
        _ => {}
    }
}

/// The message about jobs that the shutdown has canceled. It advises `flux queue drain` only if the script ran to its
/// end, since one that was interrupted may have been waiting already.
fn left_behind(count: usize, has_script_finished: bool) -> String {
    let (jobs, them) = if count == 1 {
        ("job was", "it")
    } else {
        ("jobs were", "them")
    };
    let fact = format!("{count} {jobs} still active when the instance ended, and got canceled.");
    if has_script_finished {
        format!("{fact} To wait for {them}, end the script with `flux queue drain`.")
    } else {
        fact
    }
}

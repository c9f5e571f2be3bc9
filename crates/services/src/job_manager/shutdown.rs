// SPDX-License-Identifier: MPL-2.0
//! The end of an instance, and the unloading of the job manager.
//!
//! When the instance ends, its jobs are canceled and waited for. If it has a state directory, the pending ones are
//! kept for its next start, and on request the running ones too. When only the job manager is unloaded, the jobs are left as they are.

use ferroflux_job::{Exception, State};
use ferroflux_service::Setup;
use ferroflux_wire::proto::broker::{AttrGet, PROGRAM_FINISHED};
use ferroflux_wire::proto::log::Level;
use ferroflux_wire::{Errno, Error};

use super::{Cx, JobManager};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Open,
    Quiescing,
    Quiet,
    Stopping,
}

pub(super) struct Ending {
    phase: Phase,
    keeps_pending_jobs: bool,
    /// Whether the running jobs are to run on without the broker: it has said so, or only looks at them.
    pub keeps_all_jobs: bool,
}

impl Ending {
    pub fn new(setup: &Setup) -> Ending {
        Ending {
            phase: Phase::Open,
            keeps_pending_jobs: setup.statedir.is_some(),
            keeps_all_jobs: setup.is_in_recovery(),
        }
    }

    /// Whether the job manager is ending, and a later one will take up its state.
    pub fn has_next_start(&self) -> bool {
        self.phase != Phase::Open && self.keeps_pending_jobs
    }

    /// Fails once new jobs are no longer taken.
    pub fn check_open(&self) -> Result<(), Error> {
        match self.phase {
            Phase::Open => Ok(()),
            Phase::Quiescing | Phase::Quiet => Err(Error::invalid("the instance is shutting down")),
            Phase::Stopping => Err(Error::new(Errno::ENOSYS, "the job manager is stopping")),
        }
    }
}

impl JobManager {
    pub(super) fn begin_quiesce(&mut self, cx: &mut Cx) {
        self.ending.phase = Phase::Quiescing;
        self.queues.halted = true;
        let first = if self.ending.keeps_pending_jobs { State::Run } else { State::New };
        let ids = self.select(|job| !self.ending.keeps_all_jobs && (first..=State::Run).contains(&job.fold.state));
        if self.is_nested && !ids.is_empty() {
            let count = ids.len();
            cx.call(AttrGet { name: PROGRAM_FINISHED.into() }, move |_, finished, cx| {
                cx.log(Level::Error, left_behind(count, finished.is_ok()));
            });
        }
        let exception = Exception::fatal(Exception::CANCEL, "the instance is shutting down");
        self.raise_on_each(&ids, Exception { userid: Some(self.owner), ..exception }, cx);
        self.review_requests();
        self.save_checkpoint();
    }

    pub(super) fn begin_stop(&mut self, cx: &mut Cx) {
        self.ending.phase = Phase::Stopping;
        // With no new allocations, the events that are still to be committed come to an end.
        self.forget_scheduler(cx);
        if self.restart.is_some() {
            cx.done();
        }
    }

    /// Ends the present phase if nothing that can still happen remains to be waited for.
    pub(super) fn finish_phase(&mut self, cx: &mut Cx) {
        let written = self.commits.is_idle();
        match self.ending.phase {
            Phase::Quiescing
                if written && (self.ending.keeps_all_jobs || self.is_idle() || self.executor.service().is_none())
                    || self.commits.check_writable().is_err() =>
            {
                self.ending.phase = Phase::Quiet;
                cx.done();
            }
            // The next job manager would not read what a transaction that is under way may yet write.
            Phase::Stopping if written || self.commits.awaits_retry() => cx.done(),
            _ => {}
        }
    }
}

/// Only a script that has run to its end is told to wait for its jobs. One that was cut short may have been waiting.
fn left_behind(count: usize, has_script_finished: bool) -> String {
    let (jobs, them) = if count == 1 { ("job was", "it") } else { ("jobs were", "them") };
    let fact = format!("{count} {jobs} still active when the instance ended, and got canceled.");
    if has_script_finished {
        format!("{fact} To wait for {them}, end the script with `flux queue drain`.")
    } else {
        fact
    }
}

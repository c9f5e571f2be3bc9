// SPDX-License-Identifier: MPL-2.0
//! Passes the signals of an attached command on to its job.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use anyhow::Result;
use ferroflux_client::{Client, Error};
use ferroflux_format::JobId;
use ferroflux_job::{AttemptNumber, JobRecord, Requeue, RequeueCause, WaitStatus};
use ferroflux_sys::signal::{self, SignalQueue};
use libc::{SIGALRM, SIGHUP, SIGINT, SIGSTOP, SIGTERM, SIGTSTP, SIGUSR1, SIGUSR2, SIGWINCH};

/// How soon after Ctrl-C a second key must come.
const SECOND_KEY_WITHIN: Duration = Duration::from_secs(2);
const CTRL_C_NOTE: &str = "interrupted by ctrl-C";

/// The session's part in handling a signal.
#[derive(PartialEq, Eq)]
pub enum Reaction {
    None,
    /// Tell the user.
    Say(String),
    /// The terminal has another size.
    Resize,
    /// Exit with this code, and leave the job as it is.
    Detach(u8),
}

/// What the session does when the job goes back to the queue.
pub enum AfterRequeue {
    /// Go on to the next attempt.
    Follow,
    /// Cancel the job with this note. The attempt failed only because the user ended it, which is no reason for a retry.
    Cancel(String),
    /// Exit with this code, and leave the job in the queue.
    Detach(u8),
}

/// The signals that have been caught.
pub struct Signals {
    queue: SignalQueue,
    last_interrupt: Option<Instant>,
    /// A signal that asked us to end, and the attempt that it was passed on to.
    terminated_by: Option<(i32, AttemptNumber)>,
}

impl Signals {
    /// Takes over the signals for the rest of the process's life. Under `nohup`, SIGHUP stays ignored.
    pub fn catch() -> Result<Signals> {
        let mut signals = vec![SIGINT, SIGTSTP, SIGTERM, SIGALRM, SIGUSR1, SIGUSR2, SIGWINCH];
        signals.extend((!signal::is_ignored(SIGHUP)).then_some(SIGHUP));
        Ok(Signals {
            queue: SignalQueue::new(&signals)?,
            last_interrupt: None,
            terminated_by: None,
        })
    }

    /// Acts on those that are pending. One that would end a running job cancels a job that has not started.
    pub fn serve(&mut self, flux: &mut Client, id: JobId, job: &JobRecord) -> Vec<Reaction> {
        self.queue
            .take()
            .map(|signum| self.react(signum, flux, id, job))
            .collect()
    }

    /// The code to exit with, if a signal has asked us to end.
    pub fn exit_code(&self) -> Option<u8> {
        self.terminated_by.map(|(signum, _)| exit_code(signum))
    }

    /// Decides what follows an attempt. If the job `has_terminal`, Ctrl-C reaches its task as a key, and we see only
    /// that the task died of SIGINT.
    pub fn after_requeue(&self, requeue: &Requeue, has_terminal: bool) -> AfterRequeue {
        let has_failed = requeue.cause == RequeueCause::Failure;
        let was_interrupted = requeue.status.map(WaitStatus::exit_code) == Some(exit_code(SIGINT));
        match self.terminated_by.filter(|&(_, attempt)| attempt <= requeue.attempt) {
            Some((signum, _)) if has_failed => AfterRequeue::Cancel(cancel_note(signum)),
            // The instance is ending too, or the job has requeued itself. We must end, but the job is meant to go on.
            Some((signum, _)) => AfterRequeue::Detach(exit_code(signum)),
            None if has_failed && has_terminal && was_interrupted => AfterRequeue::Cancel(CTRL_C_NOTE.into()),
            None => AfterRequeue::Follow,
        }
    }

    fn react(&mut self, signum: i32, flux: &mut Client, id: JobId, job: &JobRecord) -> Reaction {
        let is_running = job
            .attempt()
            .is_some_and(|attempt| attempt.has_started && attempt.requeue.is_none());
        let name = signal::name(signum).unwrap_or_default();
        let is_second_key = self
            .last_interrupt
            .is_some_and(|time| time.elapsed() < SECOND_KEY_WITHIN);
        let done = match signum {
            SIGWINCH => return Reaction::Resize,
            SIGTSTP if is_second_key => return Reaction::Detach(0),
            // Nothing can reach the job, and the user must be able to stop waiting.
            SIGINT | SIGTERM | SIGHUP | SIGALRM if flux.is_away() => return Reaction::Detach(exit_code(signum)),
            SIGTSTP => signal::kill(std::process::id(), SIGSTOP).map_err(Error::from),
            SIGINT if is_second_key => flux.cancel_job(id, CTRL_C_NOTE),
            SIGINT => {
                self.last_interrupt = Some(Instant::now());
                return Reaction::Say("one more ctrl-C within 2s cancels the job; ctrl-Z detaches from it".into());
            }
            // The end of an allocation stops the job and signals us, in either order.
            SIGTERM | SIGHUP | SIGALRM if awaits_next_start(job) => return Reaction::Detach(exit_code(signum)),
            SIGTERM | SIGHUP | SIGALRM if !is_running => flux.cancel_job(id, &cancel_note(signum)),
            SIGTERM | SIGHUP | SIGALRM => {
                self.terminated_by = Some((signum, job.attempt_number()));
                flux.signal_job(id, signum)
            }
            _ => flux.signal_job(id, signum),
        };
        done.map_or_else(
            |error| Reaction::Say(format!("cannot act on {name}: {error}")),
            |()| Reaction::None,
        )
    }
}

fn exit_code(signum: i32) -> u8 {
    128 + signum as u8
}

fn cancel_note(signum: i32) -> String {
    format!("its command got {}", signal::name(signum).unwrap_or_default())
}

/// Whether the end of the instance has put the job back in the queue, and it has not got resources since.
fn awaits_next_start(job: &JobRecord) -> bool {
    let requeue = match job.attempt() {
        Some(attempt) => attempt.requeue.as_ref(),
        None => job.past_attempts().last().map(|past| &past.requeue),
    };
    requeue.is_some_and(|requeue| requeue.cause == RequeueCause::Shutdown)
}

impl AsFd for Signals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.queue.as_fd()
    }
}

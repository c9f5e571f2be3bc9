// SPDX-License-Identifier: MPL-2.0
//! Passes the signals of an attached command on to its job.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use anyhow::Result;
use ferroflux_client::{Client, Error};
use ferroflux_format::JobId;
use ferroflux_sys::signal::{self, SignalQueue};
use libc::{SIGALRM, SIGHUP, SIGINT, SIGSTOP, SIGTERM, SIGTSTP, SIGUSR1, SIGUSR2, SIGWINCH};

/// How soon after Ctrl-C a second key must come.
const SECOND_KEY_WITHIN: Duration = Duration::from_secs(2);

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

/// The signals that have been caught.
pub struct Signals {
    queue: SignalQueue,
    last_interrupt: Option<Instant>,
    /// The name of a signal that asked us to end, and was passed on to the present attempt.
    pub terminated_by: Option<String>,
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
    pub fn serve(&mut self, flux: &mut Client, id: JobId, has_started: bool) -> Vec<Reaction> {
        self.queue
            .take()
            .map(|signum| self.react(signum, flux, id, has_started))
            .collect()
    }

    fn react(&mut self, signum: i32, flux: &mut Client, id: JobId, has_started: bool) -> Reaction {
        let name = signal::name(signum).unwrap_or_default();
        let is_second_key = self
            .last_interrupt
            .is_some_and(|time| time.elapsed() < SECOND_KEY_WITHIN);
        let done = match signum {
            SIGWINCH => return Reaction::Resize,
            SIGTSTP if is_second_key => return Reaction::Detach(0),
            // Nothing can reach the job, and the user must be able to stop waiting.
            SIGINT | SIGTERM | SIGHUP | SIGALRM if flux.is_away() => return Reaction::Detach(128 + signum as u8),
            SIGTSTP => signal::kill(std::process::id(), SIGSTOP).map_err(Error::from),
            SIGINT if is_second_key => flux.cancel_job(id, "interrupted by ctrl-C"),
            SIGINT => {
                self.last_interrupt = Some(Instant::now());
                return Reaction::Say("one more ctrl-C within 2s cancels the job; ctrl-Z detaches from it".into());
            }
            SIGTERM | SIGHUP | SIGALRM if !has_started => flux.cancel_job(id, &format!("its command got {name}")),
            SIGTERM | SIGHUP | SIGALRM => {
                self.terminated_by = Some(name.to_string());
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

impl AsFd for Signals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.queue.as_fd()
    }
}

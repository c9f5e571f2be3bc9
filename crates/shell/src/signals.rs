// SPDX-License-Identifier: MPL-2.0
//! The signals of a host, which is the parent of the processes of many jobs.
//!
//! Programs signal their parent to say that they are ready, or to end the script that they take it to be. That must not
//! end other jobs, so a host catches every signal that can be caught, and exits only if its own parent or init asks.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::process::parent_id;

use ferroflux_sys::signal::SignalQueue;

const INIT: u32 = 1;

/// Readable when signals are pending.
pub struct Signals(SignalQueue);

/// The meaning of the pending signals.
#[derive(Default)]
pub struct PendingSignals {
    /// Whether the host is to kill its tasks and exit.
    pub is_told_to_exit: bool,
    /// Children that have changed their state. The kernel merges these signals, so there may be others.
    pub children: Vec<u32>,
}

impl Signals {
    /// The process must have no other thread.
    pub fn catch() -> io::Result<Signals> {
        SignalQueue::all().map(Signals)
    }

    pub fn take(&self) -> PendingSignals {
        let mut pending = PendingSignals::default();
        for signal in self.0.take_with_senders() {
            match signal.signum {
                libc::SIGCHLD => pending.children.push(signal.sender),
                libc::SIGTERM | libc::SIGINT | libc::SIGHUP => {
                    pending.is_told_to_exit |= signal.sender == INIT || signal.sender == parent_id();
                }
                _ => {}
            }
        }
        pending
    }
}

impl AsFd for Signals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

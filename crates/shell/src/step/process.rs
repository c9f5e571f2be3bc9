// SPDX-License-Identifier: MPL-2.0
//! One task that has been started.
//!
//! It is collected only when its step ends. Until then its id can't be given to another process, so a signal to its
//! group never goes astray.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;

use ferroflux_format::Rank;
use ferroflux_sys::signal;
use ferroflux_sys::spawn::Child;
use ferroflux_wire::job::WaitStatus;
use ferroflux_wire::proto::shell::Task;

use super::{Inlet, Outlet};

/// A task, and the host's ends of its streams while they are open.
pub struct Process {
    pub(super) rank: u32,
    child: Child,
    /// Readable when it exits, and closed then.
    pub(super) pidfd: Option<OwnedFd>,
    status: Option<WaitStatus>,
    pub(super) inlet: Option<Inlet>,
    pub(super) outlets: [Option<Outlet>; 2],
    pub(super) pmi: Option<UnixStream>,
}

impl Process {
    pub fn new(
        rank: u32,
        child: Child,
        pidfd: OwnedFd,
        inlet: Option<Inlet>,
        outlets: [Option<Outlet>; 2],
        pmi: Option<UnixStream>,
    ) -> Process {
        Process { rank, child, pidfd: Some(pidfd), status: None, inlet, outlets, pmi }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Signals the task and all that it started in its process group.
    pub fn signal(&self, signum: i32) {
        // The task may have left the group that it was given.
        if signal::kill_group(self.pid(), signum).is_err() || (signum == libc::SIGKILL && self.status.is_none()) {
            let _ = signal::kill(self.pid(), signum);
        }
    }

    /// Looks whether the task has exited, and tells whether that is news.
    pub(super) fn notice_exit(&mut self) -> bool {
        if self.status.is_some() {
            return false;
        }
        self.status = self.child.peek().ok().flatten().map(|status| WaitStatus(status.into_raw()));
        self.pidfd.take_if(|_| self.status.is_some()).is_some()
    }

    pub(super) fn describe(&self, broker: Rank) -> Task {
        Task { rank: self.rank, broker, pid: self.pid(), status: self.status }
    }

    /// Kills what is left in the group of a task that has exited, and collects it.
    pub(super) fn dispose(self) {
        self.signal(libc::SIGKILL);
        let _ = self.child.try_wait();
    }
}

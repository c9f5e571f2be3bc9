// SPDX-License-Identifier: MPL-2.0
//! One task that has been started.
//!
//! It is collected only when its step ends. Until then its id can't be given to another process, so a signal to its
//! group never goes astray.

use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;

use ferroflux_format::Rank;
use ferroflux_job::WaitStatus;
use ferroflux_sys::signal::{self, Handlers};
use ferroflux_sys::spawn::Child;
use ferroflux_wire::proto::shell::Task;

use super::{Inlet, Outlet};

/// A task, and the host's ends of its streams while they are open.
pub struct Process {
    pub(super) rank: u32,
    child: Child,
    pub(super) status: Option<WaitStatus>,
    pub(super) inlet: Option<Inlet>,
    pub(super) outlets: [Option<Outlet>; 2],
    pub(super) pmi: Option<UnixStream>,
}

impl Process {
    pub fn new(
        rank: u32,
        child: Child,
        inlet: Option<Inlet>,
        outlets: [Option<Outlet>; 2],
        pmi: Option<UnixStream>,
    ) -> Process {
        Process { rank, child, status: None, inlet, outlets, pmi }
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

    /// Has a task that is a broker pass a warning on. One that does not take signals yet has nobody to warn, and would die.
    pub(super) fn warn_broker(&self, signum: i32) {
        if Handlers::of(self.pid()).is_some_and(|handlers| handlers.contains(libc::SIGUSR1)) {
            let _ = signal::send_wrapped(self.pid(), signum);
        }
    }

    /// Looks whether the task has exited, and tells whether that is news.
    pub(super) fn notice_exit(&mut self) -> bool {
        if self.status.is_some() {
            return false;
        }
        self.status = self.child.peek().ok().flatten().map(|status| WaitStatus(status.into_raw()));
        self.status.is_some()
    }

    pub(super) fn describe(&self, broker: Rank) -> Task {
        Task { rank: self.rank, broker, pid: self.pid(), status: self.status, usage: None }
    }

    /// Kills what is left in the group of a task that has exited, and collects it.
    pub(super) fn dispose(self) {
        self.signal(libc::SIGKILL);
        let _ = self.child.try_wait();
    }
}

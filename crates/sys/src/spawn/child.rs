// SPDX-License-Identifier: MPL-2.0
//! A process that was started and not yet collected.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use rustix::io::retry_on_intr;
use rustix::process::{Pid, PidfdFlags, WaitId, WaitIdOptions, WaitOptions, pidfd_open, waitid, waitpid};

/// A child process. Dropping it neither ends nor collects the process.
#[derive(Debug)]
pub struct Child(pub(super) Pid);

impl Child {
    /// The process id, which is also that of its group if it was given one.
    pub fn id(&self) -> u32 {
        self.0.as_raw_pid().cast_unsigned()
    }

    /// A descriptor that becomes readable when the process exits.
    pub fn pidfd(&self) -> io::Result<OwnedFd> {
        Ok(pidfd_open(self.0, PidfdFlags::empty())?)
    }

    /// How the process exited, if it has. It is not collected, so its id and that of its group stay reserved.
    pub fn peek(&self) -> io::Result<Option<ExitStatus>> {
        let exit = waitid(WaitId::Pid(self.0), WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT)?;
        Ok(exit.map(|exit| match exit.terminating_signal() {
            Some(signal) => ExitStatus::from_raw(signal | i32::from(exit.dumped()) << 7),
            None => ExitStatus::from_raw(exit.exit_status().unwrap_or(0) << 8),
        }))
    }

    /// Whether a signal has stopped the process since the last call.
    pub fn has_stopped(&self) -> bool {
        waitid(WaitId::Pid(self.0), WaitIdOptions::STOPPED | WaitIdOptions::NOHANG).is_ok_and(|stop| stop.is_some())
    }

    /// Collects the process if it has exited. After that its id may name another process.
    pub fn try_wait(&self) -> io::Result<Option<ExitStatus>> {
        self.collect(WaitOptions::NOHANG)
    }

    /// Waits for the process to exit, and collects it.
    pub fn wait(self) -> io::Result<ExitStatus> {
        self.collect(WaitOptions::empty())?.ok_or_else(|| io::Error::from_raw_os_error(libc::ECHILD))
    }

    fn collect(&self, options: WaitOptions) -> io::Result<Option<ExitStatus>> {
        let changed = retry_on_intr(|| waitpid(Some(self.0), options))?;
        Ok(changed.map(|(_, status)| ExitStatus::from_raw(status.as_raw())))
    }
}

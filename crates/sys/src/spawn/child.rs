// SPDX-License-Identifier: MPL-2.0
//! A process that was started and not yet collected.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::{io, mem};

use rustix::io::retry_on_intr;
use rustix::process::{Pid, WaitId, WaitIdOptions, WaitOptions, waitid, waitpid};

/// A child process. Dropping it neither ends nor collects the process.
#[derive(Debug)]
pub struct Child(pub(super) Pid);

impl Child {
    /// The process id, which is also that of its group if it was given one.
    pub fn id(&self) -> u32 {
        self.0.as_raw_pid().cast_unsigned()
    }

    /// How the process exited and what it used, if it has exited. It is not collected, so its id and that of its group
    /// stay reserved.
    #[allow(unsafe_code)]
    pub fn peek(&self) -> io::Result<Option<(ExitStatus, libc::rusage)>> {
        const CORE_DUMPED: i32 = 1 << 7;
        let options = libc::WEXITED | libc::WNOHANG | libc::WNOWAIT;
        // SAFETY: all zeros are valid for both structures, and the kernel writes nothing but them. The C library's
        // `waitid` lacks the last argument of the system call.
        unsafe {
            let mut info: libc::siginfo_t = mem::zeroed();
            let mut usage: libc::rusage = mem::zeroed();
            if libc::syscall(
                libc::SYS_waitid,
                libc::P_PID,
                self.id(),
                &raw mut info,
                options,
                &raw mut usage,
            ) < 0
            {
                return Err(io::Error::last_os_error());
            }
            let status = match info.si_code {
                libc::CLD_EXITED => info.si_status() << 8,
                libc::CLD_KILLED => info.si_status(),
                libc::CLD_DUMPED => info.si_status() | CORE_DUMPED,
                _ => return Ok(None),
            };
            Ok(Some((ExitStatus::from_raw(status), usage)))
        }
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
        self.collect(WaitOptions::empty())?
            .ok_or_else(|| io::Error::from_raw_os_error(libc::ECHILD))
    }

    fn collect(&self, options: WaitOptions) -> io::Result<Option<ExitStatus>> {
        let changed = retry_on_intr(|| waitpid(Some(self.0), options))?;
        Ok(changed.map(|(_, status)| ExitStatus::from_raw(status.as_raw())))
    }
}

// SPDX-License-Identifier: MPL-2.0
//! One task that has been started.
//!
//! It is collected only when its step ends. Until then its id can't be given to another process, so a signal to its
//! group never reaches the wrong processes.

use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;

use ferroflux_format::Rank;
use ferroflux_job::{Usage, WaitStatus};
use ferroflux_sys::signal::{self, Handlers};
use ferroflux_sys::spawn::Child;
use ferroflux_sys::usage::ProcessUsage;
use ferroflux_wire::proto::shell::StartedTask;

use super::{TaskInput, TaskOutput};

/// A task, and the host's ends of its streams while they are open.
pub struct TaskProcess {
    pub(super) rank: u32,
    child: Child,
    pub(super) status: Option<WaitStatus>,
    /// The highest use that has been measured.
    usage: Usage,
    pub(super) input: Option<TaskInput>,
    pub(super) outputs: [Option<TaskOutput>; 2],
    pub(super) pmi: Option<UnixStream>,
}

impl TaskProcess {
    pub fn new(
        rank: u32,
        child: Child,
        input: Option<TaskInput>,
        outputs: [Option<TaskOutput>; 2],
        pmi: Option<UnixStream>,
    ) -> TaskProcess {
        TaskProcess {
            rank,
            child,
            status: None,
            usage: Usage::default(),
            input,
            outputs,
            pmi,
        }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Signals the task and the rest of its process group.
    pub fn signal(&self, signum: i32) {
        // The task may have left the group that it was given.
        if signal::kill_group(self.pid(), signum).is_err() || (signum == libc::SIGKILL && self.status.is_none()) {
            let _ = signal::kill(self.pid(), signum);
        }
    }

    /// Asks a task that is a broker to pass a signal on. One that has no handler yet is skipped, since it would die.
    pub(super) fn warn_broker(&self, signum: i32) {
        if Handlers::of(self.pid()).is_some_and(|handlers| handlers.contains(libc::SIGUSR1)) {
            let _ = signal::send_wrapped(self.pid(), signum);
        }
    }

    /// Checks whether the task has exited, and returns true the first time that it has. `host_rss` is the host's size
    /// when it started the task.
    pub(super) fn notice_exit(&mut self, host_rss: u64) -> bool {
        if self.status.is_some() {
            return false;
        }
        let Ok(Some((status, usage))) = self.child.peek() else {
            return false;
        };
        self.status = Some(WaitStatus(status.into_raw()));
        self.record_usage(ProcessUsage::at_exit(&usage, host_rss));
        true
    }

    /// Measures the use so far, unless the task has exited.
    pub(super) fn sample_usage(&mut self) {
        if self.status.is_none() {
            self.record_usage(ProcessUsage::so_far(self.pid()));
        }
    }

    /// Each measurement misses something. A sample lacks the peak of children that have exited, and the figure at the
    /// exit lacks the children that the task did not wait for. So the greatest is kept.
    fn record_usage(&mut self, measured: ProcessUsage) {
        self.usage.cpu_time = self.usage.cpu_time.max(measured.cpu_time);
        self.usage.max_rss = self.usage.max_rss.max(measured.max_rss);
    }

    pub(super) fn describe(&self, broker: Rank) -> StartedTask {
        StartedTask {
            rank: self.rank,
            broker,
            pid: self.pid(),
            status: self.status,
            usage: Some(self.usage),
        }
    }

    /// Kills the processes that are left in the group of a task that has exited, and collects it.
    pub(super) fn dispose(self) {
        self.signal(libc::SIGKILL);
        let _ = self.child.try_wait();
    }
}

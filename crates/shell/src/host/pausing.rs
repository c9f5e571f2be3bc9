// SPDX-License-Identifier: MPL-2.0
//! Pausing all processes of an attempt on this node, and letting them run again. The ledger decides when.

use std::collections::BTreeSet;
use std::sync::{Arc, Weak};

use ferroflux_job::AttemptId;
use ferroflux_sys::{reap, signal};

use super::{ShellHost, steps_of};
use crate::job_directory::JobDirectory;

impl ShellHost {
    /// Pauses the processes of all steps of an attempt, and the launches that have started none.
    pub(super) fn pause(&mut self, attempt: AttemptId) {
        let mut tasks = Vec::new();
        let mut directory = None;
        let mut is_launching = false;
        for (_, serial) in self.serials.range(steps_of(attempt)) {
            if let Some(launching) = self.launching.get(serial) {
                launching.gate.set_paused(true);
                is_launching = true;
            } else if let Some(step) = self.steps.get(serial) {
                tasks.extend(step.pids());
                directory = directory.or(step.directory.as_ref());
            }
        }
        if tasks.is_empty() && !is_launching {
            return;
        }
        let pause = self.pauses.entry(attempt).or_default();
        // A worker that starts a task in a frozen cgroup would hang, and its launch could never be abandoned.
        if is_launching || !directory.is_some_and(|directory| pause.freeze(directory)) {
            pause.stop(&tasks);
            pause.stop(&self.orphans.of(attempt, &tasks));
        }
    }

    pub(super) fn unpause(&mut self, attempt: AttemptId) {
        let Some(pause) = self.pauses.remove(&attempt) else {
            return;
        };
        pause.end();
        for (_, serial) in self.serials.range(steps_of(attempt)) {
            if let Some(launching) = self.launching.get(serial) {
                launching.gate.set_paused(false);
            }
        }
    }
}

/// A paused attempt.
#[derive(Default)]
pub struct Pause {
    /// The attempt's directory, if its cgroup is frozen. The pause must not keep the last step from removing them.
    frozen: Weak<JobDirectory>,
    /// The processes that were sent `SIGSTOP`, parents before their children.
    stopped: Vec<u32>,
}

impl Pause {
    /// Freezes the attempt's cgroup, and returns whether it has one that can be frozen.
    fn freeze(&mut self, directory: &Arc<JobDirectory>) -> bool {
        let is_frozen = directory.cgroup().is_some_and(|cgroup| cgroup.set_frozen(true));
        if is_frozen {
            self.frozen = Arc::downgrade(directory);
        }
        is_frozen
    }

    /// Stops some processes and their descendants, which may be in other process groups. One that is stopped already
    /// is left out, so that it stays stopped afterwards.
    fn stop(&mut self, roots: &[u32]) {
        // A thread may still start a process just after the signal, so this repeats until it finds no new one.
        const MAX_ROUNDS: usize = 8;
        let mut seen = BTreeSet::new();
        for _ in 0..MAX_ROUNDS {
            let count = seen.len();
            for &root in roots {
                reap::visit_tree(root, |pid| {
                    if seen.insert(pid) && !reap::is_stopped(pid) && signal::kill(pid, libc::SIGSTOP).is_ok() {
                        self.stopped.push(pid);
                    }
                });
            }
            if seen.len() == count {
                break;
            }
        }
    }

    /// Lets the processes run again. Children come first, so that a shell with job control does not find them stopped.
    fn end(self) {
        for &pid in self.stopped.iter().rev() {
            let _ = signal::kill(pid, libc::SIGCONT);
        }
        if let Some(directory) = self.frozen.upgrade()
            && let Some(cgroup) = directory.cgroup()
        {
            cgroup.set_frozen(false);
        }
    }
}

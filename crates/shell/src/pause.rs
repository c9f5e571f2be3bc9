// SPDX-License-Identifier: MPL-2.0
//! Pausing all processes of an attempt on this node, and letting them run again. The ledger decides when.

use std::collections::BTreeSet;
use std::sync::{Arc, Weak};

use ferroflux_sys::{reap, signal};

use crate::job_directory::JobDirectory;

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
    pub fn freeze(&mut self, directory: &Arc<JobDirectory>) -> bool {
        let is_frozen = directory.cgroup().is_some_and(|cgroup| cgroup.set_frozen(true));
        if is_frozen {
            self.frozen = Arc::downgrade(directory);
        }
        is_frozen
    }

    /// Stops some processes and their descendants, which may be in other process groups. One that is stopped already
    /// is left out, so that it stays stopped afterwards.
    pub fn stop(&mut self, roots: &[u32]) {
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
    pub fn end(self) {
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

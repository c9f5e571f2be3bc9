// SPDX-License-Identifier: MPL-2.0
//! Which tasks to check for an exit, without a descriptor for each.
//!
//! A task stays a zombie until its step ends, so the host can't ask the kernel for "any child that has exited", and to
//! ask about every task on each `SIGCHLD` would be slow. The signal names one child, but signals that are pending
//! together merge. So on a `SIGCHLD` the host checks:
//!
//! 1. the child that it names;
//! 2. the tasks that have just closed their output, as a task does when it exits;
//! 3. a little later, all tasks. That finds one whose signal was merged while another process held its output open.

use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use crate::step::StepSerial;

const SCAN_DELAY: Duration = Duration::from_millis(100);

/// A step, and the position of a task in it.
type TaskIndex = (StepSerial, usize);

/// The tasks that have not been seen to exit.
#[derive(Default)]
pub struct Exits {
    running: FxHashMap<u32, TaskIndex>,
    /// The process ids of those that have closed their output since the last scan.
    expected: Vec<u32>,
    next_scan: Option<Instant>,
}

impl Exits {
    pub fn watch(&mut self, pid: u32, task: TaskIndex) {
        self.running.insert(pid, task);
    }

    /// Notes that a task has closed its output, and so is probably exiting.
    pub fn expect(&mut self, pid: u32) {
        self.expected.push(pid);
    }

    pub fn forget(&mut self, pid: u32) {
        self.running.remove(&pid);
        if self.running.is_empty() {
            self.expected.clear();
            self.next_scan = None;
        }
    }

    /// How long the host may sleep before it calls [`Exits::tasks_to_check`].
    pub fn timeout(&self) -> Option<Duration> {
        self.next_scan
            .map(|time| time.saturating_duration_since(Instant::now()))
    }

    /// The tasks to check now, given the children that `SIGCHLD` has named since the last call.
    pub fn tasks_to_check(&mut self, signalled: &[u32]) -> Vec<TaskIndex> {
        if self.next_scan.take_if(|time| *time <= Instant::now()).is_some() {
            self.expected.clear();
            // The named children come first, since they were the first to exit.
            let named = signalled.iter().filter_map(|pid| self.running.get(pid));
            return named.chain(self.running.values()).copied().collect();
        }
        if signalled.is_empty() || self.running.is_empty() {
            return Vec::new();
        }
        self.next_scan.get_or_insert_with(|| Instant::now() + SCAN_DELAY);
        self.expected.retain(|pid| self.running.contains_key(pid));
        signalled
            .iter()
            .chain(&self.expected)
            .filter_map(|pid| self.running.get(pid))
            .copied()
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_task_whose_signal_was_merged_is_found() {
        let mut exits = Exits::default();
        for task in 0..3 {
            exits.watch(100 + task as u32, (StepSerial(1), task));
        }
        exits.expect(101);
        assert_eq!(exits.tasks_to_check(&[]), []);
        assert_eq!(exits.tasks_to_check(&[100]), [(StepSerial(1), 0), (StepSerial(1), 1)]);
        exits.forget(100);
        exits.forget(101);
        assert!(exits.timeout().is_some());
        exits.next_scan = Some(Instant::now());
        assert_eq!(exits.tasks_to_check(&[]), [(StepSerial(1), 2)]);
        assert_eq!(exits.timeout(), None);
    }
}

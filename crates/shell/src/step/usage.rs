// SPDX-License-Identifier: MPL-2.0
//! The measured use of a step's tasks.
//!
//! Each task has the figures that the kernel keeps for it and its children. A cgroup also sees the processes that
//! nobody waited for, and the memory that several processes held at once. It can't tell the tasks apart, so the
//! difference is given to the first task.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use ferroflux_format::Rank;
use ferroflux_wire::proto::shell::StartedTask;

use super::Step;

impl Step {
    /// Measures the tasks that are running.
    pub(super) fn sample_usage(&mut self) {
        for process in &mut self.processes {
            process.sample_usage();
        }
    }

    /// The tasks, with their use as it was last measured.
    pub(super) fn measured_tasks(&self, rank: Rank) -> Vec<StartedTask> {
        let mut tasks: Vec<StartedTask> = self.processes.iter().map(|process| process.describe(rank)).collect();
        let counted = cpu_time_of(&tasks);
        let task_count = tasks.len() as u64;
        let (Some(StartedTask { usage: Some(first), .. }), Some(directory)) = (tasks.first_mut(), &self.directory)
        else {
            return tasks;
        };
        // The steps of an attempt share its cgroup. While another runs, the time that is left over may be its own.
        if Arc::strong_count(directory) == 1
            && let Some(total) = self.counters.cpu_time()
        {
            let reported = Duration::from_micros(directory.reported_cpu_time.load(Relaxed));
            first.cpu_time += total.saturating_sub(reported + counted);
        }
        // The largest task has used at least the average.
        if self.id.is_main()
            && let Some(peak) = self.counters.peak_memory()
        {
            first.max_rss = first.max_rss.max(peak / task_count);
        }
        tasks
    }

    /// The tasks for the step's last report. No other step will report their processor time again.
    pub(super) fn final_tasks(&self, rank: Rank) -> Vec<StartedTask> {
        let tasks = self.measured_tasks(rank);
        if let Some(directory) = &self.directory {
            directory
                .reported_cpu_time
                .fetch_add(cpu_time_of(&tasks).as_micros() as u64, Relaxed);
        }
        tasks
    }
}

fn cpu_time_of(tasks: &[StartedTask]) -> Duration {
    tasks
        .iter()
        .filter_map(|task| task.usage)
        .map(|usage| usage.cpu_time)
        .sum()
}

// SPDX-License-Identifier: MPL-2.0
//! Counts of jobs, overall and for each queue.

use std::collections::BTreeMap;

use ferroflux_job::{JobResult, State};
use ferroflux_wire::proto::job_list::{Counts, JobStats, QueueCounts};

#[derive(Clone, Default)]
pub struct JobCounts {
    pub all: Counts,
    queues: BTreeMap<String, Counts>,
}

impl JobCounts {
    /// Adds `change`, which may be negative, to the counts of a kind of job.
    pub fn adjust(&mut self, queue: Option<&str>, state: State, result: Option<JobResult>, change: i64) {
        self.update(queue, |counts| counts.adjust(state, result, change));
    }

    /// Counts an inactive job as purged.
    pub fn purge(&mut self, queue: Option<&str>, result: Option<JobResult>) {
        self.adjust(queue, State::Inactive, result, -1);
        self.update(queue, |counts| counts.inactive_purged += 1);
    }

    /// Sets every count to zero, except that of purged jobs.
    pub fn reset(&mut self) {
        for counts in self.queues.values_mut().chain([&mut self.all]) {
            *counts = Counts {
                inactive_purged: counts.inactive_purged,
                ..Counts::default()
            };
        }
    }

    /// The sum of these counts and `other`.
    pub fn stats_with(mut self, other: &JobCounts) -> JobStats {
        for (name, &counts) in &other.queues {
            *self.queues.entry(name.clone()).or_default() += counts;
        }
        self.all += other.all;
        JobStats {
            all: self.all,
            queues: self
                .queues
                .into_iter()
                .map(|(name, counts)| QueueCounts { name, counts })
                .collect(),
        }
    }

    fn update(&mut self, queue: Option<&str>, change: impl Fn(&mut Counts)) {
        change(&mut self.all);
        let Some(queue) = queue else { return };
        match self.queues.get_mut(queue) {
            Some(counts) => change(counts),
            None => change(self.queues.entry(queue.to_owned()).or_default()),
        }
    }
}

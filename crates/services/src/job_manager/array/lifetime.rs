// SPDX-License-Identifier: MPL-2.0
//! Tells which jobs were cut off by the end of the instance.
//!
//! Such failures do not count towards `max-fails`. They say nothing about the jobs that wait, which would otherwise be
//! canceled whenever a campaign goes from one allocation to the next.

use ferroflux_format::Timestamp;

use crate::job_manager::jobs::{Job, Jobs};

#[derive(Default)]
pub struct Lifetime {
    /// When the instance is expected to end.
    end: Option<Timestamp>,
    /// The latest start among the attempts that were under way when the job manager started.
    latest_inherited_start: Option<Timestamp>,
}

impl Lifetime {
    pub fn set_end(&mut self, end: Option<Timestamp>) {
        self.end = end;
    }

    pub fn on_restart(&mut self, jobs: &Jobs) {
        self.latest_inherited_start = jobs.iter().filter_map(|job| Some(job.attempt()?.t_run)).max();
    }

    /// Whether a job that has ended ran into the instance's end. An end that came without warning shows only after the
    /// restart, as a fatal exception of a job that was running then.
    pub fn has_cut_off(&self, job: &Job) -> bool {
        let (Some(attempt), Some(t_inactive)) = (job.attempt(), job.t_inactive()) else {
            return false;
        };
        let is_inherited = self.latest_inherited_start.is_some_and(|start| attempt.t_run <= start);
        self.end.is_some_and(|end| end <= t_inactive) || (is_inherited && job.fatal_exception().is_some())
    }
}

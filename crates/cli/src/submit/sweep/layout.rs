// SPDX-License-Identifier: MPL-2.0
//! The array that a sweep makes: its size, its bounds, and the index of each job.

use std::num::NonZeroU32;

use anyhow::{Result, ensure};
use ferroflux_client::Copies;
use ferroflux_client::proto::job_manager::Placement;
use ferroflux_job::ArrayBounds;

use super::Sweep;
use crate::submit::describe::{InputRow, Inputs};

/// How the jobs of a sweep make up an array.
pub struct ArrayLayout {
    /// The number of jobs.
    pub total: u64,
    /// `None` for a single job, which is in no array.
    pub bounds: Option<ArrayBounds>,
    /// The index of each row's first job, by the row's own number. So `--shuffle` changes no index.
    first_indices: Vec<u32>,
}

impl ArrayLayout {
    pub fn of(sweep: &Sweep) -> Result<ArrayLayout> {
        let mut counts = vec![1; sweep.inputs.map_or(1, Inputs::row_count)];
        let (mut total, mut throttle) = (counts.len() as u64, None);
        if sweep.options.has_copies() {
            for row in sweep.rows() {
                let Some(copies) = sweep.options.copies(row.as_ref())? else {
                    continue;
                };
                total += copies.numbers.len() as u64 - 1;
                ensure!(
                    total <= Copies::MAX,
                    "that is more than {} jobs, the most for one command",
                    Copies::MAX
                );
                ensure!(
                    *throttle.get_or_insert(copies.max_running) == copies.max_running,
                    "the number after % bounds all the jobs together, so it cannot depend on the inputs"
                );
                counts[row.map_or(0, |row| row.sequence())] = copies.numbers.len() as u32;
            }
        }
        let mut bounds = sweep.options.bounds.bounds();
        bounds.max_running = bounds.max_running.or(throttle.flatten().map(NonZeroU32::get));
        let is_array = sweep.options.has_copies() || sweep.inputs.is_some();
        ensure!(
            is_array || bounds == ArrayBounds::default(),
            "--max-running and --max-fails bound the jobs of one --cc or `flux bulksubmit`, and this is a single job"
        );
        let (mut first_indices, mut next) = (Vec::with_capacity(counts.len()), 0);
        for count in counts {
            first_indices.push(next);
            next += count;
        }
        Ok(ArrayLayout {
            total,
            bounds: is_array.then_some(bounds),
            first_indices,
        })
    }

    /// The place of a job. `position` is that of its copy among those of its row.
    pub fn placement(&self, row: Option<&InputRow>, copy: Option<u32>, position: u32) -> Option<Placement> {
        let index = match row {
            Some(row) => self.first_indices[row.sequence()] + position,
            None => copy?,
        };
        Some(Placement {
            index: Some(index),
            cc: copy,
            ..Placement::default()
        })
    }
}

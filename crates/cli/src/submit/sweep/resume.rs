// SPDX-License-Identifier: MPL-2.0
//! What `--resume` needs to know of a sweep, and what it changes in the sweep's output files.

use std::ops::ControlFlow;

use anyhow::{Context, Result};
use ferroflux_client::{ResumeStep, WantedJob};

use super::Sweep;
use super::layout::ArrayLayout;
use super::output_files::FilesToEmpty;
use crate::submit::describe::Builder;

impl Sweep<'_> {
    /// Each job of the sweep, in the order of submission.
    pub(super) fn wanted_jobs(&self, builder: &mut Builder, layout: &ArrayLayout) -> Result<Vec<WantedJob>> {
        let mut wanted = Vec::new();
        self.each_job(builder, false, |mut member| {
            member.note_input();
            let job = match &member.job {
                Some(job) => WantedJob::new(&job.jobspec),
                None => wanted
                    .last()
                    .cloned()
                    .context("the first copy of a job is always built")?,
            };
            let placement = layout.placement(member.row, member.copy, member.position);
            wanted.push(job.at(placement.and_then(|placement| placement.index), member.copy));
            Ok(ControlFlow::Continue(()))
        })?;
        Ok(wanted)
    }

    /// Keeps the command and its new jobs from emptying a file that has the output of a skipped job.
    pub(super) fn protect_output(&self, steps: &[ResumeStep], builder: &mut Builder, shared_files: &mut FilesToEmpty) {
        if steps.iter().any(|step| matches!(step, ResumeStep::Skip(_))) {
            *shared_files = FilesToEmpty::default();
            // The inputs may have come in another order, so that a new job has the `{seq}` of a skipped one.
            builder.appends_output |= self.job.numbers_output_by_position();
        }
    }
}

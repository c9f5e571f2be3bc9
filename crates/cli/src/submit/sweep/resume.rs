// SPDX-License-Identifier: MPL-2.0
//! What `--resume` needs to know of a sweep, and what it changes in the sweep's output files.

use std::ops::ControlFlow;

use anyhow::{Context, Result};
use ferroflux_client::{ResumeStep, Resumption, WantedJob};
use ferroflux_jobspec::Fingerprint;

use super::Sweep;
use super::layout::ArrayLayout;
use super::output_files::FilesToEmpty;
use crate::output::warning;
use crate::submit::describe::Builder;

/// Tells the user if the ids that will be printed are not all of one array, since `@ID` then names only a part.
pub fn warn_of_other_arrays(program: &str, resumption: &Resumption) {
    let array = resumption.target.existing();
    let is_outside = |step: &&ResumeStep| match step {
        ResumeStep::Skip(job) => job.place.is_none_or(|(own, _)| Some(own) != array),
        ResumeStep::Submit(_) => false,
    };
    let (outside, total) = (
        resumption.steps.iter().filter(is_outside).count(),
        resumption.steps.len(),
    );
    if 0 < outside && outside < total {
        let array = array.map_or("the new array".to_owned(), |array| array.to_string());
        warning!("{program}: warning: {outside} of the {total} jobs were found outside {array}, and are no part of it");
    }
}

impl Sweep<'_> {
    /// Each job of the sweep, in the order of submission.
    pub(super) fn wanted_jobs(&self, builder: &mut Builder, layout: &ArrayLayout) -> Result<Vec<WantedJob>> {
        let (mut wanted, mut fingerprint) = (Vec::new(), None);
        self.each_job(builder, false, |mut member| {
            member.note_input();
            fingerprint = member.job.map(|job| Fingerprint::of(&job.jobspec)).or(fingerprint);
            let placement = layout.placement(member.row, member.copy, member.position);
            wanted.push(WantedJob {
                fingerprint: fingerprint.context("the first copy of a job is always built")?,
                index: placement.and_then(|placement| placement.index),
                cc: member.copy,
            });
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

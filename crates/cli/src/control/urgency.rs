// SPDX-License-Identifier: MPL-2.0
//! `flux job urgency`.

use std::process::ExitCode;

use anyhow::Result;
use ferroflux_client::Client;
use ferroflux_format::JobSelector;
use ferroflux_job::Urgency;

use super::selection::{ChosenJobs, IndexOption};
use crate::command::Run;
use crate::output::progress::aside;
use crate::output::warning;
use ferroflux_client::job::MemberStatus;
use ferroflux_wire::proto::job_manager::{OldUrgency, SetUrgency};

/// Hold, release or reorder pending jobs
#[derive(clap::Parser)]
#[command(after_help = "Examples:\n  flux job urgency ƒ2x8Tq hold\n  flux job urgency @ƒ2x8Tq default")]
pub struct SetUrgencyArgs {
    /// Say what the urgency was
    #[arg(short, long)]
    verbose: bool,
    #[command(flatten)]
    index: IndexOption,
    /// The jobs; @JOBID is the pending jobs of an array
    #[arg(required = true, value_name = "JOBID")]
    ids: Vec<JobSelector>,
    /// From 0 to 31, or hold (0), default (16) or expedite (31); above 16 is for the instance owner
    #[arg(allow_negative_numbers = true)]
    urgency: Urgency,
}

impl Run for SetUrgencyArgs {
    fn run(self) -> Result<ExitCode> {
        let (selection, mut flux) = (self.index.select(&self.ids)?, Client::connect()?);
        let jobs = ChosenJobs::new("flux-job", &mut flux, &selection, &[MemberStatus::Pending])?;
        jobs.warn_if_none();
        let urgency = self.urgency;
        let failures = jobs.request(
            &mut flux,
            |id| SetUrgency { id, urgency },
            |id, OldUrgency { old_urgency }| {
                if self.verbose && selection.is_one_job() {
                    warning!("old urgency: {}", describe(old_urgency));
                } else if self.verbose {
                    aside(|| warning!("{id}: old urgency: {}", describe(old_urgency)));
                }
            },
        )?;
        Ok(u8::from(failures > 0).into())
    }
}

fn describe(urgency: Urgency) -> String {
    match urgency {
        Urgency::HOLD => "job held".to_owned(),
        Urgency::EXPEDITE => "job expedited".to_owned(),
        number => number.to_string(),
    }
}

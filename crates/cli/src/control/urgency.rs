// SPDX-License-Identifier: MPL-2.0
//! `flux job urgency`.

use std::process::ExitCode;

use anyhow::Result;
use ferroflux_client::Client;
use ferroflux_format::JobId;
use ferroflux_job::Urgency;

use crate::command::Run;
use crate::output::warning;

/// Hold, release or reorder a pending job
#[derive(clap::Parser)]
#[command(after_help = "Examples:\n  flux job urgency ƒ2x8Tq hold\n  flux job urgency ƒ2x8Tq default")]
pub struct SetUrgencyArgs {
    /// Say what the urgency was
    #[arg(short, long)]
    verbose: bool,
    /// The job
    #[arg(value_name = "JOBID")]
    id: JobId,
    /// From 0 to 31, or hold (0), default (16) or expedite (31); above 16 is for the instance owner
    #[arg(allow_negative_numbers = true)]
    urgency: Urgency,
}

impl Run for SetUrgencyArgs {
    fn run(self) -> Result<ExitCode> {
        let old = match Client::connect()?.set_urgency(self.id, self.urgency)? {
            Urgency::HOLD => "job held".to_owned(),
            Urgency::EXPEDITE => "job expedited".to_owned(),
            number => number.to_string(),
        };
        if self.verbose {
            warning!("old urgency: {old}");
        }
        Ok(ExitCode::SUCCESS)
    }
}

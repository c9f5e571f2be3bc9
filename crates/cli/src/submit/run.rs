// SPDX-License-Identifier: MPL-2.0
//! `flux run`: submits a job and attaches to it.

use std::process::ExitCode;

use anyhow::Result;
use ferroflux_format::Idset;

use super::attach::AttachOptions;
use super::describe::{Builder, DirectiveCheck, Fill, JobOptions, TaskOptions, Template, slurm};
use crate::command::Run;

/// Run a job, with its input and output here, and exit as it does
#[derive(clap::Parser)]
#[command(
    after_help = "Ctrl-C twice cancels the job. Ctrl-C and then Ctrl-Z leaves it running.

Examples:
  flux run -n2 hostname
  flux run -N4 -n64 -t 30m ./simulate --steps=100"
)]
pub struct RunJob {
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<Template>,
    #[command(flatten)]
    size: TaskOptions,
    #[command(flatten)]
    job: JobOptions,
    /// Exit only after this event, such as clean [default: finish]
    #[arg(long, value_name = "NAME", help_heading = "Job")]
    wait_event: Option<String>,
}

impl Run for RunJob {
    const USAGE_EXIT_CODE: u8 = 2;

    fn advice(option: &str) -> Option<&'static str> {
        slurm::advice_for_tasks(option)
    }

    fn run(mut self) -> Result<ExitCode> {
        let fill = &Fill::default();
        let ranks = fill
            .optional("--input", &self.job.input, |text| Ok(text.parse::<Idset>().ok()))?
            .flatten();
        let stdin_ranks = ranks.filter(|ranks| !ranks.is_empty());
        if stdin_ranks.is_some() {
            self.job.input = None;
        }
        let job = Builder::new(&self.job).build(self.size.request(&self.command, fill)?, fill)?;
        DirectiveCheck::new(self.size.has_size()).check(&job.jobspec)?;
        if self.job.dry_run {
            return job.print().map(|()| ExitCode::SUCCESS);
        }
        let mut flux = crate::reconnecting::connect()?;
        let id = job.submit(&mut flux)?;
        AttachOptions {
            stdin_ranks,
            wait_event: self.wait_event,
            ..AttachOptions::for_submitter(&self.job)
        }
        .attach(&mut flux, id)
    }
}

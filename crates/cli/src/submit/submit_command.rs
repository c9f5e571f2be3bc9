// SPDX-License-Identifier: MPL-2.0
//! `flux submit`: a job, or many copies of one.

use std::process::ExitCode;

use anyhow::Result;

use super::describe::{JobOptions, TaskOptions, Template, slurm};
use super::sweep::{Sweep, SweepOptions};
use crate::command::Run;

/// Submit a job, or many copies of one, and print its id
#[derive(clap::Parser)]
#[command(after_help = "Examples:
  flux submit -n4 -t 10m --output=run-{{id}}.out ./simulate
  flux submit --cc=1-100 --watch ./simulate --seed={cc}")]
pub struct SubmitCommand {
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<Template>,
    #[command(flatten)]
    size: TaskOptions,
    #[command(flatten)]
    job: JobOptions,
    #[command(flatten)]
    sweep: SweepOptions,
}

impl Run for SubmitCommand {
    const USAGE_EXIT_CODE: u8 = 2;

    fn advice(option: &str) -> Option<&'static str> {
        slurm::advice_for_tasks(option)
    }

    fn run(self) -> Result<ExitCode> {
        let sweep = Sweep {
            program: "flux-submit",
            job: &self.job,
            options: &self.sweep,
            has_size: self.size.has_size(),
            has_fields: true,
            request: &|fill| self.size.request(&self.command, fill),
            inputs: None,
        };
        sweep.run()
    }
}

// SPDX-License-Identifier: MPL-2.0
//! `flux job submit`: submits a jobspec from a file.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use ferroflux_client::job::{Flags, Urgency};
use ferroflux_client::{Client, SubmitOptions};
use ferroflux_format::text;
use ferroflux_jobspec::Jobspec;

use super::describe::read_file;
use crate::command::Run;
use crate::output::warning;

/// Submit a jobspec in JSON or YAML, and print the job's id
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux run --dry-run -n4 hostname >job.json; flux job submit job.json")]
pub struct JobSubmit {
    /// The jobspec, or - for standard input
    #[arg(default_value = "-")]
    file: PathBuf,
    /// 0 to 31, hold, default or expedite
    #[arg(short, long, value_name = "N", default_value = "default")]
    urgency: Urgency,
    /// Any of waitable, novalidate and debug, with commas
    #[arg(short, long)]
    flags: Vec<Flags>,
}

impl Run for JobSubmit {
    fn run(self) -> Result<ExitCode> {
        let document = Jobspec::parse_document(&read_file(&self.file)?)?;
        for warning in Jobspec::from_value(&document)?.warnings() {
            warning!("flux-job: warning: {}", text::escape(&warning));
        }
        let flags = self.flags.into_iter().fold(Flags::NONE, |all, more| all | more);
        let options = SubmitOptions {
            urgency: self.urgency,
            flags,
        };
        writeln!(
            io::stdout(),
            "{}",
            Client::connect()?.submit_json(&serde_json::to_vec(&document)?, options)?
        )?;
        Ok(ExitCode::SUCCESS)
    }
}

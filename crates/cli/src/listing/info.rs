// SPDX-License-Identifier: MPL-2.0
//! `flux job info`.

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use ferroflux_client::Client;
use ferroflux_format::JobId;

use crate::command::Run;

/// Print a key of a job's record
#[derive(clap::Parser)]
#[command(after_help = "Examples:\n  flux job info $id R\n  flux job info --original $id jobspec")]
pub struct InfoArgs {
    /// Print the jobspec as it was submitted: with its environment, and without the site's defaults
    #[arg(short, long, conflicts_with = "base")]
    original: bool,
    /// Print the jobspec or R as it was before any update
    #[arg(short, long)]
    base: bool,
    /// The job
    #[arg(value_name = "JOBID")]
    id: JobId,
    /// jobspec, R, J, eventlog, guest.exec.eventlog, guest.input, guest.output, another key below guest, or
    /// attempt.N.KEY for that of attempt N
    key: String,
}

impl Run for InfoArgs {
    fn run(self) -> Result<ExitCode> {
        let InfoArgs {
            original,
            base,
            id,
            key,
        } = self;
        ensure!(!original || key == "jobspec", "--original is only for the jobspec");
        ensure!(
            !base || key == "jobspec" || key == "R",
            "--base is only for the jobspec and R"
        );
        let mut flux = Client::connect()?;
        let value = if original {
            ferroflux_sign::payload(&flux.job_key(id, "J")?)
                .context("the job's J is damaged")?
                .into()
        } else if base {
            flux.job_key_without_updates(id, &key)?
        } else {
            flux.job_key(id, &key)?
        };
        let mut out = io::stdout().lock();
        out.write_all(&crate::output::safe::stored(&value))?;
        if !value.ends_with(b"\n") {
            writeln!(out)?;
        }
        Ok(ExitCode::SUCCESS)
    }
}

// SPDX-License-Identifier: MPL-2.0
//! `flux job stats`.

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use ferroflux_client::Client;

use crate::command::Run;

/// Print the numbers of jobs by state, result and queue, as JSON
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux job stats | jq .job_states.run")]
pub struct StatsArgs {}

impl Run for StatsArgs {
    fn run(self) -> Result<ExitCode> {
        writeln!(
            io::stdout(),
            "{}",
            serde_json::to_string(&Client::connect()?.job_stats()?)?
        )?;
        Ok(ExitCode::SUCCESS)
    }
}

// SPDX-License-Identifier: MPL-2.0
//! `flux job last`.

use std::io::{self, BufWriter, Write};
use std::process::ExitCode;

use anyhow::{Result, bail, ensure};
use ferroflux_client::Client;
use ferroflux_wire::proto::job_manager::JobHistoryQuery;

use crate::command::Run;

/// Print the ids of the jobs that you submitted last, newest first
#[derive(clap::Parser)]
#[command(after_help = "Examples:\n  flux job attach $(flux job last)\n  flux job last 4\n  flux job last '[::-1]'")]
pub struct Last {
    /// How many, or which ones as a Python slice: [START:STOP] or [START:STOP:STEP]
    #[arg(default_value = "1", value_name = "N|SLICE", value_parser = parse_slice)]
    slice: String,
}

fn parse_slice(text: &str) -> Result<String> {
    match text.parse::<u32>() {
        Ok(count) => Ok(format!("[:{count}]")),
        Err(_) if text.starts_with('[') => Ok(text.to_owned()),
        Err(_) => bail!("expected a number, or a slice in brackets"),
    }
}

impl Run for Last {
    fn run(self) -> Result<ExitCode> {
        let ids = Client::connect()?.call(&JobHistoryQuery { slice: self.slice })?.jobs;
        ensure!(!ids.is_empty(), "job history is empty");
        let mut out = BufWriter::new(io::stdout().lock());
        for id in &ids {
            writeln!(out, "{id}")?;
        }
        out.flush()?;
        Ok(ExitCode::SUCCESS)
    }
}

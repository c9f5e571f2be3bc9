// SPDX-License-Identifier: MPL-2.0
//! `flux job sign`: makes the J of a jobspec, for programs that submit jobs by themselves.

use std::io::{self, BufRead, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use ferroflux_client::Client;

use super::describe::read_file;
use crate::command::Run;

/// Sign a jobspec in JSON for this instance, and print its J
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux run --dry-run hostname | flux job sign")]
pub struct JobSign {
    /// The jobspec, or - for standard input
    #[arg(default_value = "-")]
    file: PathBuf,
    /// Sign each line of standard input as it comes
    #[arg(short, long, conflicts_with = "file")]
    lines: bool,
}

impl Run for JobSign {
    fn run(self) -> Result<ExitCode> {
        let (signer, mut out) = (Client::connect()?.signer()?, io::stdout().lock());
        if self.lines {
            for line in io::stdin().lock().split(b'\n') {
                writeln!(out, "{}", signer.sign(&line?)?)?;
            }
        } else {
            writeln!(out, "{}", signer.sign(&read_file(&self.file)?)?)?;
        }
        Ok(ExitCode::SUCCESS)
    }
}

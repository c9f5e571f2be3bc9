// SPDX-License-Identifier: MPL-2.0
//! `flux job id`: converts job ids between the encodings of RFC 19.

use std::io::{self, BufRead, Write};
use std::process::ExitCode;

use anyhow::Result;
use ferroflux_format::JobId;
use ferroflux_format::jobid::Encoding;

use crate::command::Run;

/// Convert job ids from one encoding to another
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux job id --to=kvs $(flux job last)")]
pub struct ConvertIds {
    /// The ids, in any encoding [default: those on standard input]
    ids: Vec<JobId>,
    /// dec, f58, f58plain, hex, dothex, kvs, words or emoji
    #[arg(short, long, value_name = "ENCODING", default_value = "dec")]
    to: Encoding,
}

impl Run for ConvertIds {
    fn run(self) -> Result<ExitCode> {
        let mut out = io::stdout().lock();
        for id in &self.ids {
            writeln!(out, "{}", id.encode(self.to))?;
        }
        if self.ids.is_empty() {
            for line in io::stdin().lock().lines() {
                for word in line?.trim_start_matches('\u{feff}').split_whitespace() {
                    writeln!(out, "{}", word.parse::<JobId>()?.encode(self.to))?;
                }
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

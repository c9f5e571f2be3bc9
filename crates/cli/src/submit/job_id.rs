// SPDX-License-Identifier: MPL-2.0
//! `flux job id`, which converts job ids between the encodings of RFC 19, and `flux job namespace`.

use std::io::{self, BufRead, Write};
use std::process::ExitCode;

use anyhow::Result;
use ferroflux_format::JobId;
use ferroflux_format::jobid::Encoding;
use ferroflux_wire::proto::shell::guest_namespace;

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
        print_each(&self.ids, |id| id.encode(self.to))
    }
}

/// Print the names of jobs' KVS namespaces
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux kvs dir -N $(flux job namespace $(flux job last))")]
pub struct ShowNamespaces {
    /// The ids, in any encoding [default: those on standard input]
    ids: Vec<JobId>,
}

impl Run for ShowNamespaces {
    fn run(self) -> Result<ExitCode> {
        print_each(&self.ids, guest_namespace)
    }
}

fn print_each(ids: &[JobId], convert: impl Fn(JobId) -> String) -> Result<ExitCode> {
    let mut out = io::stdout().lock();
    for &id in ids {
        writeln!(out, "{}", convert(id))?;
    }
    if ids.is_empty() {
        for line in ferroflux_sys::input::text_stream(io::stdin()).lines() {
            for word in line?.split_whitespace() {
                writeln!(out, "{}", convert(word.parse()?))?;
            }
        }
    }
    Ok(ExitCode::SUCCESS)
}

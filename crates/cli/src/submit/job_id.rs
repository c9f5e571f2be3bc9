// SPDX-License-Identifier: MPL-2.0
//! `flux job id`, which converts job ids between the encodings of RFC 19, and `flux job namespace`.

use std::io::{self, BufRead, Write};
use std::process::ExitCode;

use anyhow::Result;
use ferroflux_client::Client;
use ferroflux_format::jobid::Encoding;
use ferroflux_format::{JobId, JobSelector};
use ferroflux_wire::proto::shell::guest_namespace;

use crate::command::Run;
use crate::control::selection::{ANY_STATUS, IndexOption, JobSelection};

/// Convert job ids from one encoding to another
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux job id --to=kvs $(flux job last)")]
pub struct ConvertIds {
    /// The ids, in any encoding, or @JOBID for all of an array [default: those on standard input]
    ids: Vec<JobSelector>,
    #[command(flatten)]
    index: IndexOption,
    /// dec, f58, f58plain, hex, dothex, kvs, words or emoji
    #[arg(short, long, value_name = "ENCODING", default_value = "dec")]
    to: Encoding,
}

impl Run for ConvertIds {
    fn run(self) -> Result<ExitCode> {
        print_each(&self.index.select(&self.ids)?, |id| id.encode(self.to))
    }
}

/// Print the names of jobs' KVS namespaces
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux kvs dir -N $(flux job namespace $(flux job last))")]
pub struct ShowNamespaces {
    /// The ids, in any encoding, or @JOBID for all of an array [default: those on standard input]
    ids: Vec<JobSelector>,
    #[command(flatten)]
    index: IndexOption,
}

impl Run for ShowNamespaces {
    fn run(self) -> Result<ExitCode> {
        print_each(&self.index.select(&self.ids)?, guest_namespace)
    }
}

fn print_each(selection: &JobSelection, convert: impl Fn(JobId) -> String) -> Result<ExitCode> {
    // Plain ids are converted without an instance.
    let ids = if selection.has_arrays() {
        selection.resolve(&mut Client::connect()?, &ANY_STATUS)?
    } else {
        selection.plain_ids().collect()
    };
    let mut out = io::stdout().lock();
    for id in ids {
        writeln!(out, "{}", convert(id))?;
    }
    if selection.is_empty() {
        for line in ferroflux_sys::input::text_stream(io::stdin()).lines() {
            for word in line?.split_whitespace() {
                writeln!(out, "{}", convert(word.parse()?))?;
            }
        }
    }
    Ok(ExitCode::SUCCESS)
}

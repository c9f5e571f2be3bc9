// SPDX-License-Identifier: MPL-2.0
//! `flux gc`.

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use ferroflux_client::Client;
use ferroflux_format::size;
use ferroflux_wire::proto::kvs::{Collect, Collected};

use super::{Tuning, needs_ferroflux};
use crate::command::Run;
use crate::output::progress::Meter;

/// Give back the disk space of all that no key refers to, while jobs go on
///
/// That includes earlier snapshots, and blobs that were stored but not linked. For a while it needs room for a second
/// copy of what is kept. On a disk that lacks it, the garbage is punched out of the files instead.
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux job purge --force --age-limit=30d; flux gc")]
pub struct Gc {
    /// Give the sizes in bytes too
    #[arg(short, long)]
    verbose: bool,
    #[command(flatten)]
    tuning: Tuning,
}

impl Run for Gc {
    fn run(self) -> Result<ExitCode> {
        let meter = Meter::waiting("collecting");
        let Collected {
            size_before,
            size_after,
        } = Client::connect()?.call(&Collect).map_err(needs_ferroflux)?;
        drop(meter);
        let show = |bytes| {
            if self.verbose {
                format!("{} ({bytes} bytes)", size::format(bytes))
            } else {
                size::format(bytes)
            }
        };
        writeln!(
            io::stdout(),
            "the store took {}, and now takes {}",
            show(size_before),
            show(size_after)
        )?;
        Ok(ExitCode::SUCCESS)
    }
}

// SPDX-License-Identifier: MPL-2.0
//! `flux fsck`.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, bail};
use ferroflux_client::Client;
use ferroflux_format::size;
use ferroflux_wire::proto::kvs::{Check, CheckReport};

use super::{needs_ferroflux, open_offline, warn};
use crate::command::Run;

/// Check a store, and name each key and each place in its files that is damaged
#[derive(clap::Parser)]
#[command(after_help = "Examples:\n  flux fsck\n  flux fsck --statedir=/var/lib/flux --repair")]
pub struct Fsck {
    /// Check the store in this directory, which no broker may be using, and not that of an instance
    #[arg(long, value_name = "DIR")]
    statedir: Option<PathBuf>,
    /// Replace a damaged store by one that holds all that can be read; needs --statedir
    #[arg(short = 'R', long, requires = "statedir")]
    repair: bool,
    /// Print only the outcome, and only if there is damage
    #[arg(short, long)]
    quiet: bool,
}

impl Run for Fsck {
    fn run(self) -> Result<ExitCode> {
        let CheckReport { keys, bytes, damage } = match &self.statedir {
            Some(statedir) if self.repair => open_offline(statedir)?.repair()?,
            Some(statedir) => open_offline(statedir)?.check(),
            None => Client::connect()
                .map_err(|error| error.context("without --statedir this checks a running instance"))?
                .call(&Check)
                .map_err(needs_ferroflux)?,
        };
        if !self.quiet {
            damage.iter().for_each(|line| warn(line));
            writeln!(io::stdout(), "{keys} keys with {} of values are sound", size::format(bytes))?;
        }
        match damage.len() {
            0 => Ok(ExitCode::SUCCESS),
            faults if self.repair => bail!("damage found: {faults}; it is gone, and the store can be used again"),
            faults => {
                bail!("damage found: {faults}; with the instance down, --statedir=DIR --repair drops what is lost")
            }
        }
    }
}

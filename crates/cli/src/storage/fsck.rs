// SPDX-License-Identifier: MPL-2.0
//! `flux fsck`.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Result, bail};
use ferroflux_client::Client;
use ferroflux_client::kvs::{Blobref, PRIMARY};
use ferroflux_format::size;
use ferroflux_store::{DamagedJobs, Export};
use ferroflux_wire::Error;
use ferroflux_wire::proto::kvs::{Check, CheckReport, ExportedItem};

use super::snapshot::{self, SnapshotWalk};
use super::{needs_ferroflux, open_offline, warn};
use crate::command::Run;
use crate::output::progress::Meter;

/// Check a store, and name each key and each place in its files that is damaged
#[derive(clap::Parser)]
#[command(after_help = "Examples:\n  flux fsck\n  flux fsck --statedir=/var/lib/flux --repair --job-aware")]
pub struct Fsck {
    /// Check the store in this directory, which no broker may be using, and not that of an instance
    #[arg(long, value_name = "DIR")]
    statedir: Option<PathBuf>,
    /// Check only the snapshot that has this root
    #[arg(short, long, value_name = "BLOBREF", conflicts_with = "statedir")]
    rootref: Option<Blobref>,
    /// Replace a damaged store by one that holds all that can be read; needs --statedir
    #[arg(short = 'R', long, requires = "statedir")]
    repair: bool,
    /// With --repair, move what is left of a damaged job's record below lost+found
    #[arg(short, long, requires = "repair")]
    job_aware: bool,
    /// List the sound keys of the primary namespace on standard error
    #[arg(short, long, conflicts_with = "quiet")]
    verbose: bool,
    /// Print only the outcome, and only if there is damage
    #[arg(short, long)]
    quiet: bool,
}

impl Run for Fsck {
    fn run(self) -> Result<ExitCode> {
        let meter = (!self.quiet && !self.verbose).then(|| Meter::waiting("checking"));
        let CheckReport { keys, bytes, damage } = match &self.statedir {
            Some(statedir) => self.check_files(statedir)?,
            None => self.check_instance()?,
        };
        drop(meter);
        if !self.quiet {
            for line in &damage {
                warn(line);
            }
            writeln!(
                io::stdout(),
                "{keys} keys with {} of values are sound",
                size::format(bytes)
            )?;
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

impl Fsck {
    fn check_files(&self, statedir: &Path) -> Result<CheckReport> {
        let store = open_offline(statedir)?;
        if self.verbose {
            self.counter(Export::new(store.view())?)?;
        }
        let jobs = if self.job_aware {
            DamagedJobs::SetAside
        } else {
            DamagedJobs::Stay
        };
        Ok(if self.repair {
            store.repair(jobs)?
        } else {
            store.check()
        })
    }

    fn check_instance(&self) -> Result<CheckReport> {
        let mut flux =
            Client::connect().map_err(|error| error.context("without --statedir this checks an instance"))?;
        if let Some(root) = self.rootref {
            return self.counter(SnapshotWalk::new(flux.kvs_in(PRIMARY).at(root)));
        }
        if self.verbose {
            self.counter(snapshot::export(&mut flux)?)?;
        }
        flux.call(&Check).map_err(needs_ferroflux)
    }

    fn counter(&self, items: impl Iterator<Item = Result<ExportedItem, Error>>) -> Result<CheckReport> {
        let mut report = CheckReport::default();
        for item in items {
            match item? {
                ExportedItem::Value(key, _) | ExportedItem::Symlink(key, _) => {
                    report.keys += 1;
                    if self.verbose {
                        warn(&key);
                    }
                }
                ExportedItem::Bytes(bytes) => report.bytes += bytes.len() as u64,
                ExportedItem::Unreadable(key, cause) => report.damage.push(format!("key {key}: {cause}")),
            }
        }
        Ok(report)
    }
}

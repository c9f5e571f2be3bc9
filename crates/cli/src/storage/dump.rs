// SPDX-License-Identifier: MPL-2.0
//! `flux dump`.

use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, bail, ensure};
use ferroflux_client::Client;
use ferroflux_format::Timestamp;
use ferroflux_store::archive::{self, DumpProgress, DumpSource};
use ferroflux_wire::proto::kvs::ExportedItem;
use ferroflux_wire::{Errno, Error};

use super::{KeyCounter, Tuning, open_offline, snapshot, warn};
use crate::command::Run;
use crate::output::progress::Meter;

/// Write one snapshot of the primary namespace to an archive that flux-core can read too
#[derive(clap::Parser)]
#[command(after_help = "Examples:\n  flux dump history.tgz\n  flux start -Scontent.restore=history.tgz")]
pub struct Dump {
    #[command(flatten)]
    counter: KeyCounter,
    /// Read the store in this directory, which no broker may be using, and not an instance
    #[arg(long, value_name = "DIR")]
    statedir: Option<PathBuf>,
    /// Leave out what is damaged, with a warning
    #[arg(long)]
    ignore_failed_read: bool,
    /// Dump what a restart would find (every snapshot is that)
    #[arg(long)]
    checkpoint: bool,
    #[command(flatten)]
    tuning: Tuning,
    /// A file whose name ends in .tar, .tgz or .tar.gz, or - for tar on standard output
    outfile: PathBuf,
}

impl Run for Dump {
    fn run(mut self) -> Result<ExitCode> {
        if let Some(statedir) = &self.statedir {
            let store = open_offline(statedir)?;
            for damage in store.damage() {
                if !self.ignore_failed_read {
                    bail!("{damage}; --ignore-failed-read dumps what can be read");
                }
                warn(&format!("flux-dump: {damage}"));
            }
            self.write(&mut ferroflux_store::Export::new(store.view())?)?;
        } else {
            self.write(&mut snapshot::export(&mut Client::connect()?)?)?;
        }
        self.counter.finish("flux-dump: archived");
        Ok(ExitCode::SUCCESS)
    }
}

impl Dump {
    fn write(&mut self, items: &mut dyn Iterator<Item = Result<ExportedItem, Error>>) -> Result<()> {
        let meter = self.counter.meter(|| Meter::counting("archiving", "keys", None));
        let progress = &mut |progress: DumpProgress| {
            match progress {
                DumpProgress::Dumped(key) => {
                    meter.step();
                    self.counter.add(key);
                }
                DumpProgress::Unreadable(key, cause) if self.ignore_failed_read => {
                    warn(&format!("flux-dump: {key}: {cause}"))
                }
                DumpProgress::Unreadable(key, cause) => {
                    let advice = format_args!("{key} cannot be read: {cause}; --ignore-failed-read leaves it out");
                    return Err(Error::new(Errno::EIO, advice));
                }
            }
            Ok(())
        };
        let source = if self.statedir.is_some() {
            DumpSource::Stopped
        } else {
            DumpSource::Running
        };
        let dump = archive::Dump {
            items,
            source,
            time: Timestamp::now(),
            progress,
        };
        if self.outfile.as_os_str() != "-" {
            return Ok(dump.save(&self.outfile)?);
        }
        ensure!(
            !io::stdout().is_terminal(),
            "standard output is a terminal: name a file, or redirect it"
        );
        dump.write(&mut io::stdout().lock()).map_err(|error| match error.errno {
            Errno::EPIPE => io::Error::from(io::ErrorKind::BrokenPipe).into(),
            _ => error.into(),
        })
    }
}

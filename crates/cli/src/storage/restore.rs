// SPDX-License-Identifier: MPL-2.0
//! `flux restore`.

use std::fs::File;
use std::io::{self, Read};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use ferroflux_client::Client;
use ferroflux_format::{Rank, size};
use ferroflux_store::archive::{self, Member};
use ferroflux_wire::Errno;
use ferroflux_wire::proto::content::PutCheckpoint;
use ferroflux_wire::proto::kvs::{Apply, CreateScratch, Key, Op};
use ferroflux_wire::proto::module::Ping;

use super::{KeyCounter, Tuning, needs_ferroflux, warn};
use crate::command::Run;
use crate::output::progress::Meter;

/// Read an archive that `flux dump` wrote into the key-value store, all of it or none
///
/// To give an instance the jobs of an archive, start it with -Scontent.restore=FILE.
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux restore --key=old history.tgz")]
pub struct Restore {
    #[command(flatten)]
    counter: KeyCounter,
    /// The key that becomes a directory of all that the archive holds
    #[arg(
        long,
        value_name = "NAME",
        required_unless_present = "checkpoint",
        conflicts_with = "checkpoint"
    )]
    key: Option<String>,
    /// Replace the whole primary namespace; the job manager must not be loaded
    #[arg(long)]
    checkpoint: bool,
    /// Leave out values that are larger than this, with a warning
    #[arg(long, value_name = "SIZE", value_parser = size::parse)]
    size_limit: Option<u64>,
    #[command(flatten)]
    tuning: Tuning,
    /// A tar file, with or without gzip, or - for standard input
    infile: PathBuf,
}

impl Run for Restore {
    fn run(mut self) -> Result<ExitCode> {
        let input: Box<dyn Read> = if self.infile.as_os_str() == "-" {
            Box::new(io::stdin().lock())
        } else {
            Box::new(File::open(&self.infile).with_context(|| self.infile.display().to_string())?)
        };
        let mut flux = Client::connect()?;
        let destination = self.destination(&mut flux)?;
        let namespace = flux.call(&CreateScratch).map_err(needs_ferroflux)?.namespace;
        let size = self
            .infile
            .metadata()
            .ok()
            .filter(|file| file.is_file())
            .map(|file| file.len());
        let meter = self.counter.meter(|| Meter::reading("restoring", size));
        let progress = &mut |member: Member| match member {
            Member::Restored(key) => self.counter.add(key),
            Member::Skipped(key, size) => warn(&format!("flux-restore: {key} is left out: it has {size} bytes")),
        };
        let commit = &mut |ops| flux.call(&Apply { ops }).map(drop);
        let restore = archive::Restore {
            namespace: &namespace,
            size_limit: self.size_limit.unwrap_or(u64::MAX),
            commit,
            progress,
        };
        let source = restore
            .read(meter.watch(input))
            .with_context(|| self.infile.display().to_string())?;
        let mut ops = vec![Op::Freeze(namespace, destination)];
        if self.checkpoint {
            ops.push(source.note_restore());
        }
        flux.call(&Apply { ops })?;
        drop(meter);
        self.counter.finish("flux-restore: restored");
        Ok(ExitCode::SUCCESS)
    }
}

impl Restore {
    fn destination(&self, flux: &mut Client) -> Result<Key> {
        if let Some(key) = &self.key {
            ensure!(
                !ferroflux_store::normalize(key)?.is_empty(),
                "--key names the root; --checkpoint replaces that"
            );
            return Ok(Key::new(flux.kvs().namespace().to_owned(), key));
        }
        let ping = flux.send_to_service(Rank::LEADER, "job-manager", &Ping::default())?;
        ensure!(
            flux.wait(&ping).is_err_and(|error| error.errno == Errno::ENOSYS),
            PutCheckpoint::refusal()
        );
        Ok(".".into())
    }
}

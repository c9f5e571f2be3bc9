// SPDX-License-Identifier: MPL-2.0
//! `flux shutdown`.

use std::path::{self, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use ferroflux_client::{Client, Errno, Locator};
use ferroflux_format::Rank;
use ferroflux_wire::proto::broker::{self, AttrSet, ShutdownKeepsJobs};
use ferroflux_wire::proto::kvs::Collect;
use ferroflux_wire::proto::log::Level;

use crate::command::Run;
use crate::output::warning;

/// End an instance in good order
///
/// Its initial program gets SIGHUP and its running jobs are canceled. With a statedir, pending jobs stay for the next
/// start, and with --keep-jobs the running ones do too.
#[derive(clap::Parser)]
#[command(
    after_help = "Examples:\n  flux shutdown\n  flux shutdown --keep-jobs\n  flux shutdown --dump=history.tgz ƒ2Wqn1P"
)]
pub struct ShutdownArgs {
    /// Return once the shutdown has begun
    #[arg(long)]
    background: bool,
    /// Leave the running jobs running, for the next start to take up, as for an upgrade; needs a statedir
    #[arg(long)]
    keep_jobs: bool,
    /// Show only warnings and errors of the instance's log
    #[arg(short, long)]
    quiet: bool,
    /// Show all of the instance's log
    #[arg(short, long, value_name = "LEVEL", num_args = 0..=1, require_equals = true, default_missing_value = "1")]
    verbose: Option<u8>,
    /// Write the KVS to this archive at the end
    #[arg(long, value_name = "PATH")]
    dump: Option<PathBuf>,
    /// Give back the space of deleted data first, as `flux gc` does
    #[arg(long, visible_alias = "yes", short_alias = 'y')]
    gc: bool,
    /// Leave that to the next start; this is the default
    #[arg(long, visible_alias = "no", short_alias = 'n', conflicts_with = "gc")]
    skip_gc: bool,
    /// The instance, as a job id or a URI [default: this one]
    target: Option<Locator>,
}

impl Run for ShutdownArgs {
    fn run(self) -> Result<ExitCode> {
        let mut flux = self
            .target
            .as_ref()
            .map_or_else(Client::connect, |target| Client::connect_to(&target.resolve()?))?;
        if self.keep_jobs {
            flux.call_to(Rank::LEADER, &ShutdownKeepsJobs).context("--keep-jobs")?;
        }
        let dump = self.dump.as_ref().filter(|path| *path != "auto");
        if let Some(path) = dump {
            let value = path::absolute(path)?
                .to_str()
                .context("--dump: the path is not UTF-8")?
                .into();
            let request = AttrSet {
                name: "content.dump".into(),
                value,
                force: false,
            };
            flux.call_to(Rank::LEADER, &request)?;
        }
        if self.gc || self.dump.is_some() && dump.is_none() {
            flux.call(&Collect).context("--gc")?;
        }
        let level = match (self.quiet, self.verbose) {
            (_, Some(1..)) => Level::Debug,
            (true, _) if !self.background => Level::Warning,
            _ => Level::Info,
        };
        let request = broker::Shutdown {
            loglevel: Some(level as i32),
        };
        let stream = flux.send_to(Rank::LEADER, &request)?;
        loop {
            match flux.next(&stream) {
                Ok(Some(_)) if self.background => return Ok(ExitCode::SUCCESS),
                Ok(Some(record)) => warning!("{record}"),
                Err(error) if error.errno != Errno::ECONNRESET => return Err(error.into()),
                Ok(None) | Err(_) => break,
            }
        }
        // The instance's files are free once its broker has closed the connection.
        while flux.recv().is_ok() {}
        Ok(ExitCode::SUCCESS)
    }
}

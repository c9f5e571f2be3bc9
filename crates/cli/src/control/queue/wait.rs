// SPDX-License-Identifier: MPL-2.0
//! `flux queue drain` and `flux queue idle`.

use std::io::{self, Write};
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Context, Result, bail};
use ferroflux_format::duration::Fsd;
use ferroflux_wire::proto::job_manager;
use ferroflux_wire::{Errno, Rpc};

use crate::command::Run;
use crate::control::wait::was_reloaded;
use crate::output::progress::Meter;

#[derive(clap::Args)]
struct TimeoutOption {
    /// Give up after this long
    #[arg(short, long, value_name = "DURATION")]
    timeout: Option<Fsd>,
}

impl TimeoutOption {
    fn call<R: Rpc>(&self, request: &R, awaited: &str) -> Result<R::Reply> {
        let (mut flux, began) = (crate::reconnecting::connect()?, Instant::now());
        let _meter = Meter::waiting(&format!("waiting until the queues are {awaited}"));
        loop {
            let pending = flux.send(request)?;
            let left = self
                .timeout
                .and_then(Fsd::limit)
                .map(|limit| limit.saturating_sub(began.elapsed()));
            match (flux.next_within(&pending, left), self.timeout) {
                (Err(error), Some(timeout)) if error.errno == Errno::ETIMEDOUT => {
                    bail!("timed out: the queues are not {awaited} after {timeout}")
                }
                (Err(error), _) if was_reloaded(&mut flux, &error) => {}
                (reply, _) => return reply?.context("the job manager gave no answer"),
            }
        }
    }
}

/// Wait until no job is active
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux submit --cc=1-100 ./step.sh\n  flux queue drain")]
pub struct QueueWaitDrainArgs {
    #[command(flatten)]
    limit: TimeoutOption,
}

impl Run for QueueWaitDrainArgs {
    const USAGE_EXIT_CODE: u8 = 2;

    fn run(self) -> Result<ExitCode> {
        self.limit.call(&job_manager::Drain, "empty")?;
        Ok(ExitCode::SUCCESS)
    }
}

/// Wait until no job runs or is being scheduled, and print how many are pending
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux queue stop --all\n  flux queue idle --timeout=1h")]
pub struct Idle {
    #[command(flatten)]
    limit: TimeoutOption,
    /// Print nothing if no job is pending
    #[arg(long)]
    quiet: bool,
}

impl Run for Idle {
    const USAGE_EXIT_CODE: u8 = 2;

    fn run(self) -> Result<ExitCode> {
        let pending = self.limit.call(&job_manager::Idle, "idle")?.pending;
        if pending > 0 || !self.quiet {
            writeln!(io::stdout(), "{pending} jobs")?;
        }
        Ok(ExitCode::SUCCESS)
    }
}

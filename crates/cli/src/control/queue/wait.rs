// SPDX-License-Identifier: MPL-2.0
//! `flux queue drain` and `flux queue idle`.

use std::io::{self, Write};
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Context, Result, bail};
use ferroflux_client::{Client, InstanceFailures};
use ferroflux_format::duration::Fsd;
use ferroflux_wire::proto::job_manager;
use ferroflux_wire::{Errno, Rpc};

use crate::command::Run;
use crate::control::wait::was_reloaded;
use crate::output::progress::Meter;
use crate::submit::console::{Console, ConsoleSink};
use crate::submit::report::FailureReport;

#[derive(clap::Args)]
struct TimeoutOption {
    /// Give up after this long
    #[arg(short, long, value_name = "DURATION")]
    timeout: Option<Fsd>,
}

impl TimeoutOption {
    fn call<R: Rpc>(&self, flux: &mut Client, request: &R, awaited: &str) -> Result<R::Reply> {
        let began = Instant::now();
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
                (Err(error), _) if was_reloaded(flux, &error) => {}
                (reply, _) => return reply?.context("the job manager gave no answer"),
            }
        }
    }
}

/// Wait until no job is active
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux submit --cc=1-100 ./step.sh\n  flux queue drain --check && ./gather.sh")]
pub struct QueueWaitDrainArgs {
    #[command(flatten)]
    limit: TimeoutOption,
    /// Then report the jobs that failed or were canceled, and exit with 1 if there are any
    #[arg(long)]
    check: bool,
    /// Do not wait, and report the jobs that have failed. A batch job's broker runs this after the script
    #[arg(long, hide = true, conflicts_with = "check")]
    batch_report: bool,
}

impl Run for QueueWaitDrainArgs {
    const USAGE_EXIT_CODE: u8 = 2;

    fn run(self) -> Result<ExitCode> {
        let mut flux = crate::reconnecting::connect()?;
        if !self.batch_report {
            self.limit.call(&mut flux, &job_manager::Drain, "empty")?;
            if !self.check {
                return Ok(ExitCode::SUCCESS);
            }
        }
        let InstanceFailures { failures, total, array } = flux.failures()?;
        // A script may cancel jobs on purpose, so its output tells of those only beside failures.
        if failures.failed() == 0 && (failures.canceled() == 0 || self.batch_report) {
            return Ok(ExitCode::SUCCESS);
        }
        let report = FailureReport {
            failures: &failures,
            total,
            other_failures: 0,
            has_unrecorded: false,
            // A batch job's instance is about to end.
            array: array.filter(|_| !self.batch_report),
        };
        let (mut console, sink) = (Console::new(), &ConsoleSink::Stderr);
        report.print_causes(&mut flux, sink, &mut console)?;
        let program = if self.batch_report { "flux-batch" } else { "flux-queue" };
        console.say(sink, format_args!("{program}: {}", report.summary()))?;
        console.flush().map(|()| ExitCode::FAILURE)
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
        let mut flux = crate::reconnecting::connect()?;
        let pending = self.limit.call(&mut flux, &job_manager::Idle, "idle")?.pending;
        if pending > 0 || !self.quiet {
            writeln!(io::stdout(), "{pending} jobs")?;
        }
        Ok(ExitCode::SUCCESS)
    }
}

// SPDX-License-Identifier: MPL-2.0
//! `flux job wait`.

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use ferroflux_client::Client;
use ferroflux_format::{JobId, text};
use ferroflux_wire::proto::job_manager::{self, Reaped};
use ferroflux_wire::proto::module::Ping;
use ferroflux_wire::{Errno, Error, Target};

use crate::command::Run;
use crate::output::progress::{Meter, aside};
use crate::output::warning;

/// The exit code that tells "there was nothing to wait for" from a job that failed.
const NOTHING_TO_WAIT_FOR: u8 = 2;

/// Wait for a job that was submitted with --flags=waitable, and take its result
///
/// The exit code is 0 if the job completed, 1 if it did not, and 2 if there was no job to wait for.
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux submit --cc=1-8 --flags=waitable ./step.sh\n  flux job wait --all")]
pub struct WaitArgs {
    /// Wait for every waitable job
    #[arg(short, long, conflicts_with = "id")]
    all: bool,
    /// With --all, report the jobs that completed too
    #[arg(short, long)]
    verbose: bool,
    /// The job [default: the next to end, whose id is printed]
    #[arg(value_name = "JOBID")]
    id: Option<JobId>,
}

impl Run for WaitArgs {
    fn run(self) -> Result<ExitCode> {
        let (mut flux, mut code) = (crate::reconnecting::connect()?, ExitCode::SUCCESS);
        let meter = if self.all {
            Meter::counting("waited for", "jobs", None)
        } else {
            Meter::default()
        };
        loop {
            let Reaped { id, success, errstr } = match flux.call(&job_manager::Wait {
                id: self.id.unwrap_or(JobId::ANY),
            }) {
                Err(error) if was_reloaded(&mut flux, &error) => continue,
                Err(error) if error.errno == Errno::ECHILD && self.all => return Ok(code),
                Err(error) if error.errno == Errno::ECHILD => {
                    warning!("flux-job: {error}");
                    return Ok(ExitCode::from(NOTHING_TO_WAIT_FOR));
                }
                reaped => reaped?,
            };
            if self.id.is_none() && !self.all {
                writeln!(io::stdout(), "{id}")?;
            }
            meter.step();
            if !success {
                aside(|| warning!("{id}: {}", text::escape(&errstr)));
                code = ExitCode::FAILURE;
            } else if self.verbose {
                aside(|| warning!("{id}: job completed successfully"));
            }
            if !self.all {
                return Ok(code);
            }
        }
    }
}

/// Whether a wait failed only because the job manager was reloaded, so that the new one can be asked.
pub(super) fn was_reloaded(flux: &mut Client, error: &Error) -> bool {
    error.errno == Errno::ENOSYS
        && flux
            .send_to_service(Target::Any, "job-manager", &Ping::default())
            .and_then(|ping| flux.wait(&ping))
            .is_ok()
}

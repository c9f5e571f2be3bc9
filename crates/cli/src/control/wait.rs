// SPDX-License-Identifier: MPL-2.0
//! `flux job wait`.

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use ferroflux_client::Client;
use ferroflux_format::{ArrayId, JobId, JobSelector, text};
use ferroflux_wire::proto::job_manager::{self, Reaped};
use ferroflux_wire::proto::module::Ping;
use ferroflux_wire::{Errno, Error, Target};

use super::selection::{ANY_STATUS, IndexOption, JobSelection, send_each};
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
    /// With --all or @JOBID, report the jobs that completed too
    #[arg(short, long)]
    verbose: bool,
    #[command(flatten)]
    index: IndexOption,
    /// The job, or @JOBID for all of an array [default: the next to end, whose id is printed]
    #[arg(value_name = "JOBID")]
    id: Option<JobSelector>,
}

impl Run for WaitArgs {
    fn run(self) -> Result<ExitCode> {
        let (mut flux, mut code) = (crate::reconnecting::connect()?, ExitCode::SUCCESS);
        let selection = self.index.select(self.id.as_slice())?;
        if let Some(JobSelector::ArrayOf(id)) = self.id {
            return self.wait_for_array(&mut flux, ArrayId(id), &selection);
        }
        let meter = if self.all {
            Meter::counting("waited for", "jobs", None)
        } else {
            Meter::default()
        };
        loop {
            let reaped = match flux.call(&job_manager::Wait {
                id: self.id.map_or(JobId::ANY, JobSelector::id),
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
                writeln!(io::stdout(), "{}", reaped.id)?;
            }
            meter.step();
            self.report(&reaped, &mut code);
            if !self.all {
                return Ok(code);
            }
        }
    }
}

impl WaitArgs {
    fn report(&self, Reaped { id, success, errstr }: &Reaped, code: &mut ExitCode) {
        if !success {
            aside(|| warning!("{id}: {}", text::escape(errstr)));
            *code = ExitCode::FAILURE;
        } else if self.verbose {
            aside(|| warning!("{id}: job completed successfully"));
        }
    }

    /// Takes every result of an array that nobody has taken yet.
    fn wait_for_array(&self, flux: &mut Client, array: ArrayId, selection: &JobSelection) -> Result<ExitCode> {
        selection.await_submission(flux)?;
        let members = selection.members(flux, &ANY_STATUS)?;
        let mut ids: Vec<_> = members.iter().map(|member| member.id).collect();
        let meter = Meter::counting("waited for", "jobs", Some(ids.len() as u64));
        let (mut code, mut has_result) = (ExitCode::SUCCESS, false);
        while !ids.is_empty() {
            let (mut unanswered, mut failure) = (Vec::new(), None);
            let wait = |id| job_manager::Wait { id };
            send_each(flux, &ids, wait, |id, answer| match answer {
                Ok(reaped) => {
                    has_result = true;
                    meter.step();
                    self.report(&reaped, &mut code);
                }
                Err(error) if error.errno == Errno::ECHILD => meter.step(),
                Err(error) => {
                    unanswered.push(id);
                    failure = Some(error);
                }
            })?;
            if let Some(error) = failure.filter(|error| !was_reloaded(flux, error)) {
                return Err(error.into());
            }
            ids = unanswered;
        }
        drop(meter);
        if !has_result {
            warning!(
                "flux-job: the jobs of {array} were not submitted with --flags=waitable, or have been waited for; \
                 `flux job status {array}` waits for any jobs"
            );
            return Ok(ExitCode::from(NOTHING_TO_WAIT_FOR));
        }
        Ok(code)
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

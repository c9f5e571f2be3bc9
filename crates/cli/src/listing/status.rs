// SPDX-License-Identifier: MPL-2.0
//! `flux job status`.

use std::io;
use std::process::ExitCode;

use anyhow::Result;
use ferroflux_client::{Client, JobInterest, JobSet, JobUpdate};
use ferroflux_format::{JobId, text};
use ferroflux_job::{JobEvent, JobRecord};
use ferroflux_wire::proto::job_list::{AttributeSet, JobInfo};

use crate::command::Run;
use crate::output::warning;

/// The keys of `--json`, which are flux-core's.
const JSON_ATTRIBUTES: [&str; 9] = [
    "result",
    "waitstatus",
    "t_submit",
    "t_run",
    "t_cleanup",
    "exception_occurred",
    "exception_type",
    "exception_note",
    "exception_severity",
];

/// Wait for jobs to end, and exit with the largest of their exit codes
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux job status -v $(flux submit --cc=1-4 ./step.sh)")]
pub struct StatusArgs {
    /// Count N as the exit code of a job that an exception ended
    #[arg(short, long, value_name = "N")]
    exception_exit_code: Option<u8>,
    /// Print how each job ended, as a line of JSON
    #[arg(short, long)]
    json: bool,
    /// Say how each job ended
    #[arg(short, long, action = clap::ArgAction::Count)]
    verbose: u8,
    /// The jobs
    #[arg(value_name = "JOBID", required = true)]
    ids: Vec<JobId>,
}

impl Run for StatusArgs {
    fn run(self) -> Result<ExitCode> {
        let mut largest = 0;
        for (&id, job) in self
            .ids
            .iter()
            .zip(follow_to_the_end(&mut crate::reconnecting::connect()?, &self.ids)?)
        {
            let outcome = job.outcome();
            let chosen_code = self.exception_exit_code.filter(|_| outcome.exception.is_some());
            largest = largest.max(chosen_code.unwrap_or(outcome.exit_code()));
            if self.json {
                crate::output::safe::write_json(
                    &mut io::stdout(),
                    &JobInfo::of(id, &job).only(AttributeSet::named(&JSON_ATTRIBUTES)?),
                )?;
            }
            match (&outcome.exception, outcome.status) {
                _ if self.verbose == 0 => {}
                (Some(exception), _) => warning!("flux-job: {id}: exception type={}", text::escape(&exception.kind)),
                (None, status) => {
                    warning!(
                        "flux-job: {id}: {}",
                        crate::output::ending::status(status.unwrap_or_default())
                    )
                }
            }
        }
        Ok(largest.into())
    }
}

/// Follows all the jobs at once, so that a wrong id is reported before any job is waited for.
fn follow_to_the_end(flux: &mut Client, ids: &[JobId]) -> Result<Vec<JobRecord>> {
    let (mut jobs, mut followed) = (vec![JobRecord::default(); ids.len()], JobSet::default());
    let all_events = JobInterest::EventsUntil("clean".to_owned());
    followed.add(flux, &all_events, ids.iter().copied().zip(0..))?;
    while !followed.is_empty() {
        followed.wait(flux, None, |_, index: &mut usize, update| {
            if let JobUpdate::Event(line) = update {
                jobs[*index].apply(&JobEvent::parse(line)?);
            } else if let JobUpdate::Failed(error) = update {
                return Err(error.into());
            }
            anyhow::Ok(())
        })?;
    }
    Ok(jobs)
}

// SPDX-License-Identifier: MPL-2.0
//! `flux job status`.

use std::collections::HashMap;
use std::io;
use std::process::ExitCode;

use anyhow::Result;
use ferroflux_client::Client;
use ferroflux_format::{JobId, text};
use ferroflux_job::{JobRecord, parse_eventlog};
use ferroflux_wire::Kind;
use ferroflux_wire::proto::job_info::MAIN_LOG;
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
    let (mut jobs, mut readers) = (vec![JobRecord::default(); ids.len()], HashMap::new());
    for (index, &id) in ids.iter().enumerate() {
        let reader = flux.follow_log(id, MAIN_LOG)?;
        readers.extend(reader.tag().map(|tag| (tag, (index, reader))));
    }
    while !readers.is_empty() {
        let response = flux.recv_matching(|message| matches!(message.kind, Kind::Response { .. }))?;
        let Some((index, mut reader)) = readers.remove(&response.tag()) else {
            continue;
        };
        for event in parse_eventlog(&reader.accept(flux, response)?) {
            jobs[index].apply(&event?);
        }
        readers.extend(reader.tag().map(|tag| (tag, (index, reader))));
    }
    Ok(jobs)
}

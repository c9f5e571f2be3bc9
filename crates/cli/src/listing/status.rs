// SPDX-License-Identifier: MPL-2.0
//! `flux job status`.

use std::collections::HashSet;
use std::io;
use std::process::ExitCode;

use anyhow::Result;
use ferroflux_client::{Client, Errno, Error, JobInterest, JobSet, JobUpdate};
use ferroflux_format::{JobId, JobSelector, text};
use ferroflux_job::{JobEvent, JobRecord, Outcome};
use ferroflux_wire::proto::job_list::{AttributeSet, JobInfo};

use crate::command::Run;
use crate::control::selection::{ENDED, IndexOption, JobSelection};
use crate::output::progress::Meter;
use crate::output::{ending, safe, warning};
use ferroflux_client::job::MemberStatus;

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

/// How many jobs of an array have their eventlogs read at a time, for `--json`.
const RECORDS_AT_A_TIME: usize = 1024;

/// Wait for jobs to end, and exit with the largest of their exit codes
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux job status @$(flux submit --cc=1-4 ./step.sh | tail -1)")]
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
    #[command(flatten)]
    index: IndexOption,
    /// The jobs; @JOBID is all of an array
    #[arg(value_name = "JOBID", required = true)]
    ids: Vec<JobSelector>,
}

impl Run for StatusArgs {
    fn run(self) -> Result<ExitCode> {
        let (selection, mut flux) = (self.index.select(&self.ids)?, crate::reconnecting::connect()?);
        let plain: Vec<_> = selection.plain_ids().collect();
        let mut largest = self.report_records(&mut flux, &plain)?;
        if selection.has_arrays() {
            largest = largest.max(self.report_arrays(&mut flux, &selection)?);
        }
        Ok(largest.into())
    }
}

impl StatusArgs {
    /// Says how a job has ended, if that is wanted, and returns its exit code.
    fn report(&self, id: JobId, outcome: &Outcome) -> u8 {
        match (&outcome.exception, outcome.status) {
            _ if self.verbose == 0 => {}
            (Some(exception), _) => warning!("flux-job: {id}: exception type={}", text::escape(&exception.kind)),
            (None, status) => warning!("flux-job: {id}: {}", ending::status(status.unwrap_or_default())),
        }
        let chosen_code = self.exception_exit_code.filter(|_| outcome.exception.is_some());
        chosen_code.unwrap_or(outcome.exit_code())
    }

    /// Waits for jobs by reading their eventlogs, reports them, and returns their largest exit code.
    fn report_records(&self, flux: &mut Client, ids: &[JobId]) -> Result<u8> {
        let mut largest = 0;
        for (&id, job) in ids.iter().zip(follow_to_the_end(flux, ids)?) {
            if self.json {
                let attributes = AttributeSet::named(&JSON_ATTRIBUTES)?;
                safe::write_json(&mut io::stdout(), &JobInfo::of(id, &job).only(attributes))?;
            }
            largest = largest.max(self.report(id, &job.outcome()));
        }
        Ok(largest)
    }

    /// Waits for the arrays, reports their jobs, and returns the largest exit code.
    fn report_arrays(&self, flux: &mut Client, selection: &JobSelection) -> Result<u8> {
        await_arrays(flux, selection)?;
        let wanted = if self.json || self.verbose > 0 {
            &ENDED[..]
        } else {
            &MemberStatus::UNSUCCESSFUL
        };
        let (mut ids, mut largest) = (Vec::new(), 0);
        let plain = HashSet::<JobId>::from_iter(selection.plain_ids());
        for member in selection.members(flux, wanted)? {
            if !member.is_purged && !plain.contains(&member.id) {
                ids.push(member.id);
            }
        }
        if self.json {
            for ids in ids.chunks(RECORDS_AT_A_TIME) {
                largest = largest.max(self.report_records(flux, ids)?);
            }
        } else {
            await_outcomes(flux, &ids, |id, outcome| {
                largest = largest.max(self.report(id, &outcome?));
                Ok(())
            })?;
        }
        let has_failures = selection.warn_of_unrecorded_failures(flux, "flux-job")?;
        Ok(largest.max(has_failures.into()))
    }
}

/// Waits until the arrays have no active job. One that is run again meanwhile is waited for too.
fn await_arrays(flux: &mut Client, selection: &JobSelection) -> Result<()> {
    loop {
        selection.await_submission(flux)?;
        let active = selection.members(flux, &MemberStatus::ACTIVE)?;
        let ids: Vec<_> = active.iter().map(|member| member.id).collect();
        if ids.is_empty() {
            return Ok(());
        }
        let meter = Meter::counting("waited for", "jobs", Some(ids.len() as u64));
        await_outcomes(flux, &ids, |_, outcome| {
            meter.step();
            match outcome {
                // A job has ended and been purged since it was listed. The next round finds the others again.
                Err(error) if error.errno != Errno::ENOENT => Err(error.into()),
                _ => Ok(()),
            }
        })?;
    }
}

/// Gives `take` the outcome of each job as it ends. This costs far less than reading the eventlogs.
fn await_outcomes(
    flux: &mut Client,
    ids: &[JobId],
    mut take: impl FnMut(JobId, Result<Outcome, Error>) -> Result<()>,
) -> Result<()> {
    let mut followed = JobSet::default();
    followed.add(flux, &JobInterest::Outcome, ids.iter().map(|&id| (id, ())))?;
    while !followed.is_empty() {
        followed.wait(flux, None, |id, (), update| match update {
            JobUpdate::Done(outcome) | JobUpdate::Missed(_, outcome) => take(id, Ok(outcome)),
            JobUpdate::Failed(error) => take(id, Err(error)),
            JobUpdate::Event(_) | JobUpdate::Output(_) => Ok(()),
        })?;
    }
    Ok(())
}

/// Follows all the jobs at once, so that a wrong id is reported before any job is waited for.
fn follow_to_the_end(flux: &mut Client, ids: &[JobId]) -> Result<Vec<JobRecord>> {
    let (mut jobs, mut followed) = (vec![JobRecord::default(); ids.len()], JobSet::default());
    let all_events = JobInterest::EventsUntil("clean".to_owned());
    followed.add(flux, &all_events, ids.iter().copied().zip((0..).map(Some)))?;
    // Unlike an eventlog, this wait fails if a job is kept for the instance's next start.
    followed.add(flux, &JobInterest::Outcome, ids.iter().map(|&id| (id, None)))?;
    while !followed.is_empty() {
        followed.wait(flux, None, |_, index: &mut Option<usize>, update| {
            if let (JobUpdate::Event(line), Some(index)) = (&update, index) {
                jobs[*index].apply(&JobEvent::parse(line)?);
            } else if let JobUpdate::Failed(error) = update {
                return Err(error.into());
            }
            anyhow::Ok(())
        })?;
    }
    Ok(jobs)
}

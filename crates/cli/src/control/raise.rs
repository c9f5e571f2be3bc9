// SPDX-License-Identifier: MPL-2.0
//! `flux job raise` and `flux job raiseall`.

use std::process::ExitCode;

use anyhow::{Result, bail};
use ferroflux_client::Client;
use ferroflux_format::{JobSelector, UserId};
use ferroflux_job::{Exception, Severity, StateSet};
use ferroflux_wire::proto::job_manager::{self, Matched};

use super::selection::{IndexOption, request_each};
use super::targets::{myself, parse_user};
use crate::command::Run;
use crate::output::{counted, warning};
use ferroflux_client::job::MemberStatus;

/// Raise an exception on jobs
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux job raise --severity=3 --type=slow ƒ2x8Tq -- the filesystem is degraded")]
pub struct RaiseArgs {
    /// From 0, which ends the job, to 7
    #[arg(short, long, default_value = "0", value_name = "N")]
    severity: Severity,
    /// The type of the exception
    #[arg(short = 't', long = "type", default_value = Exception::CANCEL, value_name = "TYPE")]
    kind: String,
    /// A note for the jobs' eventlogs
    #[arg(short, long, value_name = "NOTE")]
    message: Option<String>,
    #[command(flatten)]
    index: IndexOption,
    /// The jobs, or @JOBID for the active jobs of an array; the note begins at the first word that is not a job id
    #[arg(required = true, value_name = "JOBID")]
    words: Vec<String>,
    /// The note
    #[arg(last = true)]
    note: Vec<String>,
}

impl Run for RaiseArgs {
    fn run(self) -> Result<ExitCode> {
        let mut ids = vec![self.words[0].parse::<JobSelector>()?];
        ids.extend(
            self.words[1..]
                .iter()
                .map_while(|word| word.parse::<JobSelector>().ok()),
        );
        let trailing = [&self.words[ids.len()..], &self.note].concat();
        let note = match self.message {
            Some(_) if !trailing.is_empty() => bail!("give the note with --message or after the job ids, not both"),
            message => message.unwrap_or_else(|| trailing.join(" ")),
        };
        let exception = Exception {
            severity: self.severity,
            ..Exception::fatal(self.kind, note)
        };
        request_each("flux-job", &self.index.select(&ids)?, &MemberStatus::ACTIVE, |id| {
            job_manager::Raise {
                id,
                exception: exception.clone(),
            }
        })
    }
}

/// Raise an exception on all of a user's jobs
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux job raiseall -f --user=all --states=run notice maintenance begins at noon")]
pub struct RaiseAllArgs {
    /// From 0, which ends the jobs, to 7
    #[arg(short, long, default_value = "7", value_name = "N")]
    severity: Severity,
    /// Whose jobs; the instance owner may say `all` [default: your own]
    #[arg(short, long, value_parser = parse_user)]
    user: Option<UserId>,
    /// Only jobs in these states
    #[arg(short = 'S', long, default_value = "active")]
    states: StateSet,
    /// Do it; otherwise only count the jobs
    #[arg(short, long)]
    force: bool,
    /// The type of the exception
    #[arg(value_name = "TYPE")]
    kind: String,
    /// A note for the jobs' eventlogs
    note: Vec<String>,
}

impl Run for RaiseAllArgs {
    fn run(self) -> Result<ExitCode> {
        let Self {
            severity,
            user,
            states,
            force,
            kind,
            note,
        } = self;
        let (userid, note) = (user.unwrap_or_else(myself), (!note.is_empty()).then(|| note.join(" ")));
        let request = job_manager::RaiseAll {
            dry_run: !force,
            userid,
            states,
            kind,
            severity,
            note,
        };
        report(
            Client::connect()?.call(&request)?,
            force.then_some("Raised an exception on"),
        )
    }
}

/// Reports how many jobs matched. `done` is the verb, unless they were only counted.
pub fn report(Matched { count, errors }: Matched, done: Option<&str>) -> Result<ExitCode> {
    let jobs = counted(count, "job");
    match done {
        _ if count == 0 => warning!("flux-job: Command matched {jobs}"),
        None => warning!("flux-job: Command matched {jobs} (-f to confirm)"),
        Some(done) => warning!("flux-job: {done} {jobs} ({errors} errors)"),
    }
    Ok(if errors == 0 {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}

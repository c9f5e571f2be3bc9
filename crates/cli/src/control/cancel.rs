// SPDX-License-Identifier: MPL-2.0
//! `flux cancel`.

use std::process::ExitCode;

use anyhow::Result;
use ferroflux_client::Client;
use ferroflux_format::{JobSelector, UserId};
use ferroflux_job::{Exception, Severity, StateSet};
use ferroflux_wire::proto::job_manager::{Matched, Raise, RaiseAll};

use super::selection::{ChosenJobs, IndexOption};
use super::targets::{myself, parse_user};
use crate::command::Run;
use crate::output::{counted, warning};
use ferroflux_client::job::MemberStatus;

/// Cancel jobs, by id or by user and state
#[derive(clap::Parser)]
#[command(
    after_help = "Examples:\n  flux cancel $(flux job last)\n  flux cancel --index=100-199 @ƒ2x8Tq\n  flux cancel --states=pending -m 'wrong input'"
)]
pub struct CancelArgs {
    /// Cancel all of your jobs
    #[arg(long)]
    all: bool,
    /// Cancel this user's jobs; the instance owner may say `all`
    #[arg(short, long, value_parser = parse_user)]
    user: Option<UserId>,
    /// Cancel only jobs in these states: depend, priority, sched, run, pending, running, active
    #[arg(short = 'S', long)]
    states: Option<StateSet>,
    /// A note for the jobs' eventlogs
    #[arg(short, long, value_name = "NOTE")]
    message: Option<String>,
    /// Only say how many jobs would be canceled
    #[arg(short = 'n', long)]
    dry_run: bool,
    /// Say nothing if no job matches
    #[arg(short, long)]
    quiet: bool,
    #[command(flatten)]
    index: IndexOption,
    /// The jobs; @JOBID is the active jobs of an array
    #[arg(
        value_name = "JOBID",
        conflicts_with_all = ["all", "user", "states"],
        required_unless_present_any = ["all", "user", "states"]
    )]
    ids: Vec<JobSelector>,
}

impl Run for CancelArgs {
    const USAGE_EXIT_CODE: u8 = 2;

    fn run(self) -> Result<ExitCode> {
        let (selection, mut flux) = (self.index.select(&self.ids)?, Client::connect()?);
        let Matched { count, errors } = if selection.is_empty() {
            let request = RaiseAll {
                dry_run: self.dry_run,
                userid: self.user.unwrap_or_else(myself),
                states: self.states.unwrap_or(StateSet::ACTIVE),
                kind: Exception::CANCEL.to_owned(),
                severity: Severity::FATAL,
                note: self.message,
            };
            flux.call(&request)?
        } else {
            let mut jobs = ChosenJobs::new("flux-cancel", &mut flux, &selection, &MemberStatus::ACTIVE)?;
            if selection.has_arrays() {
                // The last jobs go first, or the end of each running job would only let the next one start.
                jobs.ids.reverse();
            }
            let mut matched = Matched { count: 0, errors: 0 };
            if self.dry_run {
                matched.count = jobs.ids.len();
            } else {
                let exception = Exception::fatal(Exception::CANCEL, self.message.unwrap_or_default());
                let raise = |id| Raise {
                    id,
                    exception: exception.clone(),
                };
                matched.errors = jobs.request(&mut flux, raise, |_, _| matched.count += 1)?;
                if !selection.has_arrays() {
                    return Ok(u8::from(matched.errors > 0).into());
                }
            }
            matched
        };
        let jobs = counted(count, "job");
        match count {
            0 if self.quiet || errors > 0 => {}
            0 => warning!("flux-cancel: Matched {jobs}"),
            _ if self.dry_run => warning!("flux-cancel: Would cancel {jobs}"),
            _ => warning!("flux-cancel: Canceled {jobs} ({errors} errors)"),
        }
        Ok(u8::from(errors > 0).into())
    }
}

// SPDX-License-Identifier: MPL-2.0
//! `flux watch`.

use std::process::ExitCode;

use anyhow::Result;
use ferroflux_client::Client;
use ferroflux_format::{JobId, JobSelector, Timestamp};
use ferroflux_wire::proto::job_list::{JobConstraint, JobFilter};

use super::filter::{self, Statuses};
use super::nested::ListingQuery;
use crate::command::Run;
use crate::control::selection::{ANY_STATUS, IndexOption};
use crate::output::{counted, warning};
use crate::submit::console::{Console, Sinks};
use crate::submit::watcher::{Goal, Watcher};

/// Copy the output of jobs until they end, and exit with the largest of their exit codes
#[derive(clap::Parser)]
#[command(
    after_help = "Examples:\n  flux watch --all\n  flux watch --active --progress",
    group = clap::ArgGroup::new("jobs").args(["active", "all", "filter", "since", "ids"]).required(true).multiple(true)
)]
pub struct WatchArgs {
    /// Watch your jobs that wait or run
    #[arg(short, long)]
    active: bool,
    /// Watch your inactive jobs too
    #[arg(short = 'A', long)]
    all: bool,
    /// Watch your jobs with these states or results
    #[arg(short, long, value_name = "STATE|RESULT,...", conflicts_with_all = ["active", "all"])]
    filter: Vec<Statuses>,
    /// Watch your jobs that have been active since a time, such as -6h or yesterday
    #[arg(long, value_name = "WHEN", allow_hyphen_values = true, value_parser = filter::past_time)]
    since: Option<Timestamp>,
    /// Watch no more than N jobs [default: all]
    #[arg(short, long, value_name = "N", default_value = "0", hide_default_value = true)]
    count: usize,
    /// Show a progress bar
    #[arg(long)]
    progress: bool,
    /// Show jobs per second in the bar
    #[arg(long, requires = "progress")]
    jps: bool,
    /// Begin each line with the job's id and the task's rank
    #[arg(short, long)]
    label_io: bool,
    /// Say how many jobs are watched; twice, show their events too
    #[arg(short, long, action = clap::ArgAction::Count)]
    verbose: u8,
    #[command(flatten)]
    index: IndexOption,
    /// Watch these jobs; @JOBID is all of an array
    #[arg(value_name = "JOBID", conflicts_with_all = ["active", "all", "filter", "since"])]
    ids: Vec<JobSelector>,
}

impl Run for WatchArgs {
    const USAGE_EXIT_CODE: u8 = 2;

    fn run(self) -> Result<ExitCode> {
        let (mut flux, mut console) = (crate::reconnecting::connect()?, Console::new());
        let selection = self.index.select(&self.ids)?;
        let ids = if selection.is_empty() {
            self.search(&mut flux)?
        } else {
            selection.await_submission(&mut flux)?;
            selection.resolve(&mut flux, &ANY_STATUS)?
        };
        if self.verbose > 0 {
            warning!("flux-watch: Watching {}", counted(ids.len(), "job"));
        }
        if self.progress {
            console.show_progress(ids.len() as u64, self.jps);
        }
        let mut watcher = Watcher::new(Goal {
            event: None,
            output: true,
            label: self.label_io,
            events: self.verbose > 1,
        });
        watcher.add(&mut flux, ids.into_iter().map(|id| (id, Sinks::STANDARD)).collect())?;
        let code = watcher.finish(&mut flux, &mut console)?;
        let has_failures = selection.has_arrays() && selection.warn_of_unrecorded_failures(&mut flux, "flux-watch")?;
        Ok(code.max(has_failures.into()).into())
    }
}

impl WatchArgs {
    fn search(&self, flux: &mut Client) -> Result<Vec<JobId>> {
        let default = if self.active && !self.all {
            Statuses::ACTIVE
        } else {
            Statuses::ALL
        };
        let constraint = JobConstraint::And(vec![
            filter::of_user(None)?,
            Statuses::union_or(&self.filter, default).constraint(),
        ]);
        let filter = JobFilter {
            max_entries: self.count,
            since: self.since.unwrap_or(Timestamp::ZERO),
            constraint,
        };
        let (rows, truncated) = ListingQuery::for_fields(filter, []).list(flux)?;
        if truncated {
            warning!(
                "flux-watch: warning: watching only {} jobs; --count=0 watches them all",
                self.count
            );
        }
        Ok(rows.iter().map(|row| row.job.id).collect())
    }
}

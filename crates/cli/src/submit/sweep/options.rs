// SPDX-License-Identifier: MPL-2.0
//! The options of the commands that submit many jobs: the copies, their bounds, and how they are waited for.

use anyhow::Result;
use ferroflux_client::Copies;
use ferroflux_job::{ArrayBounds, MaxFails};

use crate::submit::console::{Console, ConsoleSink, Sinks};
use crate::submit::describe::{Fill, InputRow, JobOptions, Template, path_of};
use crate::submit::watcher::Goal;

/// The options that `flux submit`, `flux bulksubmit` and `flux batch` have beyond those of one job.
#[derive(clap::Args)]
#[command(next_help_heading = "Copies and waiting")]
pub struct SweepOptions {
    /// Submit a copy for each of these numbers, such as 1-100, 0-90:10 or 7,3; it is {cc} and FLUX_JOB_CC
    #[arg(long, value_name = "IDSET")]
    cc: Option<Template>,
    /// The same, without FLUX_JOB_CC
    #[arg(long, value_name = "IDSET", conflicts_with = "cc")]
    bcc: Option<Template>,
    #[command(flatten)]
    pub(super) bounds: BoundOptions,
    /// Do not submit a job that is active or has completed already, but print its id
    #[arg(long)]
    pub(super) resume: bool,
    /// Wait until the jobs are over, report the failures, and exit with the largest exit code
    #[arg(long)]
    wait: bool,
    /// Wait until each job has this event, such as start or exec.shell.init
    #[arg(long, value_name = "NAME")]
    wait_event: Option<Template>,
    /// Wait, and show the jobs' output
    #[arg(long)]
    pub watch: bool,
    /// Show a bar of the jobs that have been submitted, or waited for
    #[arg(long)]
    pub(super) progress: bool,
    /// Add jobs per second to the bar
    #[arg(long, requires = "progress")]
    pub(super) jps: bool,
    /// Write ids, messages and watched output to this file
    #[arg(long, value_name = "FILE")]
    log: Option<Template>,
    /// Write messages and watched standard error to this file
    #[arg(long, value_name = "FILE")]
    log_stderr: Option<Template>,
}

/// The bounds of an array.
#[derive(clap::Args)]
pub struct BoundOptions {
    /// Run no more than N of the jobs at a time; --cc=IDSET%N does the same
    #[arg(long, value_name = "N")]
    max_running: Option<u32>,
    /// Cancel the rest of the jobs once more than N of them, or P percent, have failed
    #[arg(long, value_name = "N|P%")]
    max_fails: Option<MaxFails>,
}

impl BoundOptions {
    /// The bounds that the options give, apart from a `%N` after the copies.
    pub fn bounds(&self) -> ArrayBounds {
        ArrayBounds {
            max_running: self.max_running,
            max_fails: self.max_fails,
        }
    }
}

impl SweepOptions {
    /// Whether `--cc` or `--bcc` is given.
    pub fn has_copies(&self) -> bool {
        self.cc.is_some() || self.bcc.is_some()
    }

    /// Whether each copy gets its number in `FLUX_JOB_CC`.
    pub(super) fn sets_copy_variable(&self) -> bool {
        self.cc.is_some()
    }

    /// The copies of a row, which may depend on its inputs.
    pub(super) fn copies(&self, row: Option<&InputRow>) -> Result<Option<Copies>> {
        let fill = Fill::new(row, None);
        Ok(fill.parse("--cc", &self.cc)?.or(fill.parse("--bcc", &self.bcc)?))
    }

    /// What the jobs are waited for, if they are.
    pub(super) fn goal(&self, job: &JobOptions) -> Option<Goal> {
        let goal = Goal {
            event: None,
            output: self.watch,
            label: job.label_io,
            events: job.verbose > 0,
        };
        (self.wait || self.watch || self.wait_event.is_some()).then_some(goal)
    }

    /// The event that one job is waited for, if not its last.
    pub(super) fn awaited_event(&self, fill: &Fill) -> Result<Option<String>> {
        fill.parse("--wait-event", &self.wait_event)
    }

    /// Checks the fields of the options that are no part of the job, and creates no file.
    pub(super) fn check_fields(&self, fill: &Fill) -> Result<()> {
        self.awaited_event(fill)?;
        fill.parse::<String>("--log", &self.log)?;
        fill.parse::<String>("--log-stderr", &self.log_stderr)?;
        Ok(())
    }

    /// Where one job is reported.
    pub(super) fn sinks(&self, fill: &Fill, console: &mut Console) -> Result<Sinks> {
        let log = fill.optional("--log", &self.log, |path| console.create(&path_of(path)))?;
        let log_stderr = fill.optional("--log-stderr", &self.log_stderr, |path| console.create(&path_of(path)))?;
        Ok(Sinks {
            err: log_stderr.or(log.clone()).unwrap_or(ConsoleSink::Stderr),
            out: log.unwrap_or(ConsoleSink::Stdout),
        })
    }
}

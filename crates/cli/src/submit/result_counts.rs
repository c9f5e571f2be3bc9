// SPDX-License-Identifier: MPL-2.0
//! Counts the successes and failures among a command's jobs, for its progress bar, its report and its exit code.

use std::fmt::Display;
use std::io::{self, IsTerminal};

use anyhow::Result;
use ferroflux_client::{Client, Failures};
use ferroflux_format::{ArrayId, JobId};
use ferroflux_job::Outcome;

use super::console::{Console, ConsoleSink};
use super::report::FailureReport;
use crate::output::ending;

/// Standard error gets no more than this many lines about failures before the report. A log file gets all.
const FAILURES_SHOWN: u64 = 10;

/// The results of a command's jobs so far.
#[derive(Default)]
pub struct ResultCounts {
    /// The array that the jobs make up, which the report then offers to run again.
    pub array: Option<ArrayId>,
    /// Whether there are jobs without a record, refused or purged, which a rerun cannot bring back.
    pub has_unrecorded: bool,
    /// How many ran when they were last counted for a bar.
    running: Option<u64>,
    done: u64,
    /// The jobs that ended badly.
    failures: Failures,
    /// Those that failed in another way: they were refused, or never had the awaited event.
    other_failures: u64,
    exit_code: u8,
    failures_shown: u64,
    last_shown: String,
    /// Where the report goes: to the sink of the failed jobs if they share one, and otherwise to standard error.
    report_sink: Option<ConsoleSink>,
}

impl ResultCounts {
    /// Counts a job that did what was asked of it.
    pub fn succeed(&mut self, console: &Console) {
        self.done += 1;
        self.show_progress(console);
    }

    /// Counts a job that ended badly. Someone at a terminal is told of each new cause at once, if there are other jobs
    /// to wait for.
    pub fn fail(
        &mut self,
        id: JobId,
        outcome: Outcome,
        is_only_job: bool,
        sink: &ConsoleSink,
        console: &mut Console,
    ) -> Result<()> {
        let is_new_cause = self.failures.add(id, outcome.clone());
        self.count_failure(outcome.exit_code(), sink, console);
        let is_news = is_new_cause && !is_only_job && io::stderr().is_terminal();
        if *sink != ConsoleSink::Stderr || is_news {
            self.show_failure(format!("{id}: {}", ending::outcome(&outcome)), sink, console)?;
        }
        Ok(())
    }

    /// Counts a job that failed in another way than by its outcome, and says why.
    pub fn fail_with(
        &mut self,
        exit_code: u8,
        why: impl Display,
        sink: &ConsoleSink,
        console: &mut Console,
    ) -> Result<()> {
        self.other_failures += 1;
        self.count_failure(exit_code, sink, console);
        self.show_failure(why.to_string(), sink, console)
    }

    /// Notes how many jobs are running, for the bar.
    pub fn set_running(&mut self, running: u64, console: &Console) {
        self.running = Some(running);
        self.show_progress(console);
    }

    /// Reports the failures, and gives the largest exit code.
    pub fn finish(self, flux: &mut Client, console: &mut Console) -> Result<u8> {
        console.finish()?;
        if let Some(sink) = &self.report_sink {
            let report = FailureReport {
                failures: &self.failures,
                total: self.done,
                other_failures: self.other_failures,
                array: self.array,
                has_unrecorded: self.has_unrecorded,
            };
            if self.done > 1 {
                report.print(flux, sink, console)?;
            } else if *sink == ConsoleSink::Stderr {
                report.print_causes(flux, sink, console)?;
            }
        }
        console.flush().map(|()| self.exit_code)
    }

    fn count_failure(&mut self, exit_code: u8, sink: &ConsoleSink, console: &Console) {
        self.done += 1;
        self.exit_code = self.exit_code.max(exit_code).max(1);
        if self.report_sink.get_or_insert_with(|| sink.clone()) != sink {
            self.report_sink = Some(ConsoleSink::Stderr);
        }
        self.show_progress(console);
    }

    fn show_failure(&mut self, why: String, sink: &ConsoleSink, console: &mut Console) -> Result<()> {
        if *sink == ConsoleSink::Stderr && (self.failures_shown >= FAILURES_SHOWN || self.last_shown == why) {
            return Ok(());
        }
        console.say(sink, &why)?;
        self.failures_shown += 1;
        self.last_shown = why;
        Ok(())
    }

    fn show_progress(&self, console: &Console) {
        let failed = self.failures.failed() + self.failures.canceled() + self.other_failures;
        console.set_progress(self.done, failed, self.running);
    }
}

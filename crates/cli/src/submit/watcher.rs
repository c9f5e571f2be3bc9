// SPDX-License-Identifier: MPL-2.0
//! Waits for many jobs at once, and shows their output and their failures.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::Result;
use ferroflux_client::{Client, JobInterest, JobSet, JobUpdate};
use ferroflux_format::JobId;
use ferroflux_format::eventlog::RawEntry;
use ferroflux_job::Outcome;

use super::console::{Console, Sinks};
use super::output::Printer;
use super::result_counts::ResultCounts;
use crate::output::ending;

/// How often the running jobs are counted for a progress bar.
const COUNT_INTERVAL: Duration = Duration::from_secs(1);
const LAST_EVENT: &str = "clean";

/// The event to wait for, and what to show meanwhile.
#[derive(Default)]
pub struct Goal {
    /// The event, if not the job's last. `exec.NAME` is one of its execution eventlog.
    pub event: Option<String>,
    /// Show the jobs' output.
    pub output: bool,
    /// Begin each line of it with the job's id and the task's rank.
    pub label: bool,
    /// Show each event.
    pub events: bool,
}

/// Where one job is reported.
struct WatchedJob {
    sinks: Sinks,
    /// It is made when the first output arrives.
    printer: Option<Box<Printer>>,
}

/// The jobs that a command waits for.
pub struct Watcher {
    /// A change applies to the jobs that are added afterwards.
    pub goal: Goal,
    pub counts: ResultCounts,
    jobs: JobSet<WatchedJob>,
    /// How many jobs have been added.
    job_count: usize,
}

impl Watcher {
    pub fn new(goal: Goal) -> Watcher {
        Watcher {
            goal,
            counts: ResultCounts::default(),
            jobs: JobSet::default(),
            job_count: 0,
        }
    }

    /// Starts to wait for more jobs.
    pub fn add(&mut self, flux: &mut Client, jobs: BTreeMap<JobId, Sinks>) -> Result<()> {
        self.job_count += jobs.len();
        let watched = || {
            jobs.iter().map(|(&id, sinks)| {
                (
                    id,
                    WatchedJob {
                        sinks: sinks.clone(),
                        printer: None,
                    },
                )
            })
        };
        if self.goal.output {
            self.jobs.add(flux, &JobInterest::Output, watched())?;
        }
        let interest = match self.goal.event.as_deref().unwrap_or(LAST_EVENT) {
            LAST_EVENT if !self.goal.events => JobInterest::Outcome,
            event => JobInterest::EventsUntil(event.to_owned()),
        };
        Ok(self.jobs.add(flux, &interest, watched())?)
    }

    /// Shows the updates that the client has read already, without waiting for more.
    pub fn show_arrived(&mut self, flux: &mut Client, console: &mut Console) -> Result<()> {
        while flux.has_buffered() && self.show_next(flux, Some(Duration::ZERO), console)? {}
        Ok(())
    }

    /// Waits for every job, and gives the largest exit code.
    pub fn finish(mut self, flux: &mut Client, console: &mut Console) -> Result<u8> {
        let mut next_count = console.shows_progress().then(Instant::now);
        while !self.jobs.is_empty() {
            if next_count.is_some_and(|due| due <= Instant::now()) {
                if let Ok(running) = self.jobs.count_running(flux) {
                    self.counts.set_running(running as u64, console);
                }
                next_count = Some(Instant::now() + COUNT_INTERVAL);
            }
            if flux.has_buffered() && self.show_next(flux, Some(Duration::ZERO), console)? {
                continue;
            }
            console.flush()?;
            if let Some(pause) = self.jobs.gathering_time() {
                std::thread::sleep(pause);
            }
            self.show_next(
                flux,
                next_count.map(|due| due.saturating_duration_since(Instant::now())),
                console,
            )?;
        }
        self.counts.finish(flux, console)
    }

    /// Shows the updates of one response. Returns false if none came within `timeout`.
    fn show_next(&mut self, flux: &mut Client, timeout: Option<Duration>, console: &mut Console) -> Result<bool> {
        let is_only_job = self.job_count == 1;
        let Watcher { goal, counts, jobs, .. } = self;
        // An event such as `start` comes before anything is known of the outcome.
        let has_failed = |outcome: &Outcome| *outcome != Outcome::default() && !outcome.is_success();
        jobs.wait(
            flux,
            timeout,
            |id, WatchedJob { sinks, printer }, update| match update {
                JobUpdate::Event(line) if goal.events => {
                    let RawEntry { name, context, .. } = RawEntry::parse(line)?;
                    let context = context.map(|context| format!(" {context}")).unwrap_or_default();
                    console.say(&sinks.err, format_args!("{id}: {name}{context}"))
                }
                JobUpdate::Event(_) => Ok(()),
                JobUpdate::Output(lines) => {
                    let new = || Box::new(Printer::new(goal.label.then(|| format!("{id}: ")), false));
                    printer.get_or_insert_with(new).print(lines, sinks, console)
                }
                JobUpdate::Done(outcome) if has_failed(&outcome) => {
                    counts.fail(id, outcome, is_only_job, &sinks.err, console)
                }
                JobUpdate::Done(_) => {
                    counts.succeed(console);
                    Ok(())
                }
                JobUpdate::Missed(event, outcome) => {
                    let mut why = format!("{id}: the job ended with no {event} event");
                    if has_failed(&outcome) {
                        why = format!("{why}: {}", ending::outcome(&outcome));
                    }
                    counts.fail_with(outcome.exit_code(), why, &sinks.err, console)
                }
                JobUpdate::Failed(error) => Err(error.into()),
            },
        )
    }
}

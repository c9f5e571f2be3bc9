// SPDX-License-Identifier: MPL-2.0
//! Waits for many jobs at once, and shows their output and their failures.
//!
//! The job manager reports the ends of a whole batch on one stream. Only another event, or an instance that lacks that
//! topic, needs a reader of each job's eventlog.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::fmt::Display;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::Result;
use ferroflux_client::job::{EXEC_LOG, LogReader, MAIN_LOG, OUTPUT_LOG};
use ferroflux_client::{Client, Errno, Message};
use ferroflux_format::JobId;
use ferroflux_format::eventlog::{self, RawEntry};
use ferroflux_job::{Fold, JobEvent, Outcome, State, StateSet};
use ferroflux_wire::Matchtag;
use ferroflux_wire::proto::job_list::{JobConstraint, JobFilter, Wanted};
use ferroflux_wire::proto::job_manager::{Outcomes, WaitOutcomes};

use super::console::{Console, Sink, Sinks};
use super::output::Printer;
use crate::output::ending;

/// Failures beyond this many, and those that repeat the last, are only counted, unless they go to a log file.
const FAILURES_SHOWN: u64 = 10;
/// How often a bar learns how many jobs run.
const CENSUS_INTERVAL: Duration = Duration::from_secs(1);
/// While more jobs than this are left, outcomes gather for so long. To wake for each would take time from the jobs.
const MANY_JOBS: usize = 100;
const GATHERING: Duration = Duration::from_millis(4);
/// The most requests that are open at a time, well below what a guest may have. Further logs are read as these end.
const MOST_OPEN: usize = 16_384;
const LAST_EVENT: &str = "clean";

/// What to wait for, and what to show meanwhile.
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

enum Subject {
    Outcomes(BTreeMap<JobId, Sinks>),
    /// With the name of the event that is waited for.
    Events(LogReader, Sinks, Fold, Rc<str>),
    Output(LogReader, Sinks, Printer),
}

/// A log that waits for its turn to be read.
enum Unread {
    Output,
    /// With the key of the eventlog, and the name of the event that is waited for.
    Events(&'static str, Rc<str>),
}

/// How the jobs of a command have fared.
#[derive(Default)]
pub struct Tally {
    done: u64,
    failed: u64,
    /// How many ran when they were last counted for a bar.
    running: Option<u64>,
    exit_code: u8,
    /// How many messages have been shown, and the last of them.
    shown: (u64, String),
}

impl Tally {
    /// Counts a job that did what was asked of it.
    pub fn succeed(&mut self, console: &Console) {
        self.done += 1;
        console.set_progress(self.done, self.failed, self.running);
    }

    /// Counts a job that did not, and says why.
    pub fn fail(&mut self, exit_code: u8, why: impl Display, sink: &Sink, console: &mut Console) -> Result<()> {
        self.failed += 1;
        self.exit_code = self.exit_code.max(exit_code).max(1);
        self.succeed(console);
        let why = why.to_string();
        if *sink == Sink::Stderr && (self.shown.0 >= FAILURES_SHOWN || self.shown.1 == why) {
            return Ok(());
        }
        console.say(sink, &why)?;
        self.shown = (self.shown.0 + 1, why);
        Ok(())
    }

    /// Sums up, and gives the largest exit code.
    pub fn finish(self, console: &mut Console) -> Result<u8> {
        console.finish()?;
        if self.failed > self.shown.0 {
            console.say(&Sink::Stderr, format_args!("{} of {} jobs failed", self.failed, self.done))?;
        }
        console.flush().map(|()| self.exit_code)
    }

    fn conclude(&mut self, id: JobId, outcome: &Outcome, sinks: &Sinks, console: &mut Console) -> Result<()> {
        if outcome.is_success() {
            self.succeed(console);
            return Ok(());
        }
        self.fail(outcome.exit_code(), format_args!("{id}: {}", ending::outcome(outcome)), &sinks.err, console)
    }
}

/// The jobs that a command waits for.
pub struct Watcher {
    goal: Goal,
    subjects: HashMap<Matchtag, Subject>,
    unread: VecDeque<(JobId, Sinks, Unread)>,
    pub tally: Tally,
}

impl Watcher {
    pub fn new(goal: Goal) -> Watcher {
        Watcher { goal, subjects: HashMap::new(), unread: VecDeque::new(), tally: Tally::default() }
    }

    /// The event of the jobs that are added from now on.
    pub fn event_mut(&mut self) -> &mut Option<String> {
        &mut self.goal.event
    }

    /// Starts to wait for more jobs.
    pub fn add(&mut self, flux: &mut Client, jobs: BTreeMap<JobId, Sinks>) -> Result<()> {
        for (&id, sinks) in jobs.iter().filter(|_| self.goal.output) {
            self.unread.push_back((id, sinks.clone(), Unread::Output));
        }
        if jobs.is_empty() || self.goal.events || self.wanted() != (MAIN_LOG, LAST_EVENT) {
            let (path, event) = self.wanted();
            return self.follow_events(flux, jobs, path, event.into());
        }
        let stream = flux.send(&WaitOutcomes { ids: jobs.keys().copied().collect() })?;
        self.subjects.insert(stream.tag(), Subject::Outcomes(jobs));
        self.open_logs(flux)
    }

    /// Starts to read the logs that wait, as far as there is room for more requests.
    fn open_logs(&mut self, flux: &mut Client) -> Result<()> {
        while self.subjects.len() < MOST_OPEN
            && let Some((id, sinks, unread)) = self.unread.pop_front()
        {
            let (tag, subject) = match unread {
                Unread::Output => {
                    let printer = Printer::new(self.goal.label.then(|| format!("{id}: ")), false);
                    let log = flux.follow_log(id, OUTPUT_LOG)?;
                    (log.tag(), Subject::Output(log, sinks, printer))
                }
                Unread::Events(path, event) => {
                    let log = flux.follow_log(id, path)?;
                    (log.tag(), Subject::Events(log, sinks, Fold::default(), event))
                }
            };
            if let Some(tag) = tag {
                self.subjects.insert(tag, subject);
            }
        }
        Ok(())
    }

    /// Waits for every job, and gives the largest exit code.
    pub fn finish(mut self, flux: &mut Client, console: &mut Console) -> Result<u8> {
        let mut census = console.shows_progress().then(Instant::now);
        while !self.subjects.is_empty() {
            if census.is_some_and(|due| due <= Instant::now()) {
                self.count_running(flux, console);
                census = Some(Instant::now() + CENSUS_INTERVAL);
            }
            if !flux.has_buffered() {
                console.flush()?;
                if self.awaited_outcomes() > MANY_JOBS {
                    std::thread::sleep(GATHERING);
                }
            }
            let left = census.map(|due| due.saturating_duration_since(Instant::now()));
            if let Some(message) = flux.recv_within(left, |_| true)? {
                self.accept(flux, message, console)?;
            }
        }
        self.tally.finish(console)
    }

    /// How many jobs are left, if nothing but their outcomes is followed.
    fn awaited_outcomes(&self) -> usize {
        let count = |subject: &Subject| if let Subject::Outcomes(jobs) = subject { Some(jobs.len()) } else { None };
        self.subjects.values().map(count).sum::<Option<usize>>().unwrap_or(0)
    }

    /// One listing of the running jobs costs far less than following the events of all that wait.
    fn count_running(&mut self, flux: &mut Client, console: &Console) {
        let filter = JobFilter { constraint: JobConstraint::States(StateSet::RUNNING), ..JobFilter::default() };
        let Ok(jobs) = flux.fetch_jobs(Wanted::Filter(filter), false) else { return };
        let count = |subject: &Subject| match subject {
            Subject::Outcomes(ours) => jobs.iter().filter(|job| ours.contains_key(&job.id)).count(),
            Subject::Events(_, _, fold, _) => matches!(fold.state, State::Run | State::Cleanup).into(),
            Subject::Output(..) => 0,
        };
        self.tally.running = Some(self.subjects.values().map(count).sum::<usize>() as u64);
        console.set_progress(self.tally.done, self.tally.failed, self.tally.running);
    }

    /// Takes a response to one of its requests.
    pub fn accept(&mut self, flux: &mut Client, message: Message, console: &mut Console) -> Result<()> {
        let tag = message.tag();
        match self.subjects.remove(&tag) {
            Some(Subject::Outcomes(mut jobs)) => match message.into_result::<Outcomes>() {
                Ok(outcomes) => {
                    for (id, outcome) in outcomes.jobs {
                        jobs.remove(&id).map_or(Ok(()), |sinks| self.tally.conclude(id, &outcome, &sinks, console))?;
                    }
                    self.subjects.extend((!jobs.is_empty()).then_some((tag, Subject::Outcomes(jobs))));
                }
                Err(error) if error.errno == Errno::ENOSYS || error.is_end() => {
                    self.follow_events(flux, jobs, MAIN_LOG, LAST_EVENT.into())?
                }
                Err(error) => return Err(error.into()),
            },
            Some(Subject::Output(mut log, sinks, mut printer)) => {
                printer.print(&log.accept(flux, message)?, &sinks, console)?;
                self.subjects.extend(log.tag().zip(Some(Subject::Output(log, sinks, printer))));
            }
            Some(Subject::Events(mut log, sinks, mut fold, event)) => {
                let (id, lines) = (log.id(), log.accept(flux, message)?);
                let arrived = self.read_events(&log, &lines, &event, &mut fold, &sinks, console)?;
                if arrived || log.has_ended() {
                    log.close(flux)?;
                    self.conclude(id, &event, arrived, &fold.outcome, &sinks, console)?;
                } else {
                    self.subjects.extend(log.tag().zip(Some(Subject::Events(log, sinks, fold, event))));
                }
            }
            None => {}
        }
        self.open_logs(flux)
    }

    /// The eventlog and the name of the event that is waited for.
    fn wanted(&self) -> (&'static str, &str) {
        let event = self.goal.event.as_deref().unwrap_or(LAST_EVENT);
        event.strip_prefix("exec.").map_or((MAIN_LOG, event), |event| (EXEC_LOG, event))
    }

    fn follow_events(
        &mut self,
        flux: &mut Client,
        jobs: BTreeMap<JobId, Sinks>,
        path: &'static str,
        event: Rc<str>,
    ) -> Result<()> {
        for (id, sinks) in jobs {
            self.unread.push_back((id, sinks, Unread::Events(path, event.clone())));
        }
        self.open_logs(flux)
    }

    /// Reads up to the event that is waited for, and tells whether it was there.
    fn read_events(
        &self,
        log: &LogReader,
        lines: &[u8],
        wanted: &str,
        fold: &mut Fold,
        sinks: &Sinks,
        console: &mut Console,
    ) -> Result<bool> {
        let id = log.id();
        for line in eventlog::lines(lines) {
            let RawEntry { name, context, .. } = RawEntry::parse(line)?;
            if self.goal.events {
                let context = context.map(|context| format!(" {context}")).unwrap_or_default();
                console.say(&sinks.err, format_args!("{id}: {name}{context}"))?;
            }
            if log.path() == MAIN_LOG {
                fold.apply(&JobEvent::parse(line)?);
            }
            if name == wanted {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn conclude(
        &mut self,
        id: JobId,
        event: &str,
        arrived: bool,
        outcome: &Outcome,
        sinks: &Sinks,
        console: &mut Console,
    ) -> Result<()> {
        let is_known = *outcome != Outcome::default();
        if arrived && is_known {
            self.tally.conclude(id, outcome, sinks, console)
        } else if arrived {
            self.tally.succeed(console);
            Ok(())
        } else {
            let why = if is_known && !outcome.is_success() {
                format!(": {}", ending::outcome(outcome))
            } else {
                String::new()
            };
            let message = format!("{id}: the job ended with no {event} event{why}");
            self.tally.fail(outcome.exit_code(), message, &sinks.err, console)
        }
    }
}

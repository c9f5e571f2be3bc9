// SPDX-License-Identifier: MPL-2.0
//! Following many jobs at once, each by the cheapest means that gives what the caller wants of it.
//!
//! | Wanted | Means | If the instance refuses that |
//! |---|---|---|
//! | How jobs end | A stream of the job manager for many jobs of one [`JobSet::add`] | Each job's eventlog |
//! | Every event of many new jobs | The job manager's journal | Each job's eventlog |
//! | Other events, and output | Each job's logs | |

mod events;
mod journal;

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::time::Duration;

use ferroflux_format::{JobId, eventlog};
use ferroflux_job::{Outcome, StateSet};
use ferroflux_wire::proto::job_info::OUTPUT_LOG;
use ferroflux_wire::proto::job_list::{JobConstraint, JobFilter, Wanted};
use ferroflux_wire::proto::job_manager::{Outcomes, WaitOutcomes};
use ferroflux_wire::{Errno, Error, Kind, Matchtag, Message};

use self::events::EventSearch;
use self::journal::JournalReader;
use crate::Client;
use crate::job::LogReader;

/// The most logs that are read at a time, well below the number of requests that a guest may have open.
const MAX_OPEN_LOGS: usize = 16_384;
/// The most jobs that one stream of outcomes waits for, so that opening it does not delay the broker's other clients.
const JOBS_PER_STREAM: usize = 16_384;
/// See [`JobSet::gathering_time`].
const MANY_JOBS: usize = 100;
const GATHERING_TIME: Duration = Duration::from_millis(4);

/// The updates that a caller wants of a job.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum JobInterest {
    /// How it ends, after all its attempts. Events may be reported too.
    Outcome,
    /// Its events, up to the first of this name. `exec.NAME` is an event of its execution eventlog.
    EventsUntil(String),
    /// The lines of its output log.
    Output,
}

/// News of one job. The last three end a [`JobInterest::Outcome`] or [`JobInterest::EventsUntil`].
#[derive(Clone, Debug)]
pub enum JobUpdate<'a> {
    /// An event, as one line of an eventlog.
    Event(&'a [u8]),
    /// Whole lines of its output log, for an [`OutputDecoder`](crate::job::OutputDecoder).
    Output(&'a [u8]),
    /// The job has ended, or has had the awaited event. The outcome is as much as is known by then.
    Done(Outcome),
    /// The job has ended without the event of this name.
    Missed(&'a str, Outcome),
    /// The job cannot be followed: there is no such job, for example.
    Failed(Error),
}

/// One log of one job, and the caller's value for it.
struct LogWatch<T> {
    id: JobId,
    value: T,
    /// `None` for the output log.
    events: Option<EventSearch>,
}

/// The jobs that a client follows. Each has a value of the caller's, which comes back with each of its updates.
/// [`Submitter`](crate::Submitter) has an example.
pub struct JobSet<T> {
    /// The jobs that each stream of outcomes has yet to report.
    outcomes: HashMap<Matchtag, BTreeMap<JobId, T>>,
    /// The number of all those jobs.
    awaited_outcomes: usize,
    journal: JournalReader<T>,
    open_logs: HashMap<Matchtag, (LogReader, LogWatch<T>)>,
    /// The logs that wait for one of the open ones to end.
    queued_logs: VecDeque<LogWatch<T>>,
}

impl<T> Default for JobSet<T> {
    fn default() -> Self {
        JobSet {
            outcomes: HashMap::new(),
            awaited_outcomes: 0,
            journal: JournalReader::default(),
            open_logs: HashMap::new(),
            queued_logs: VecDeque::new(),
        }
    }
}

impl<T> JobSet<T> {
    /// Starts to follow jobs, which may have ended already. A job may be added again by another call.
    pub fn add(
        &mut self,
        flux: &mut Client,
        interest: &JobInterest,
        jobs: impl IntoIterator<Item = (JobId, T)>,
    ) -> Result<(), Error> {
        let events = match interest {
            JobInterest::Outcome => return self.await_outcomes(flux, jobs.into_iter().collect()),
            JobInterest::EventsUntil(name) => Some(EventSearch::until(name)),
            JobInterest::Output => None,
        };
        self.queued_logs.extend(jobs.into_iter().map(|(id, value)| LogWatch {
            id,
            value,
            events: events.clone(),
        }));
        self.open_queued_logs(flux)
    }

    /// Prepares for `count` jobs that are about to be submitted and given to [`JobSet::add_new`]. Take no update until
    /// they have been added: their events may arrive before their ids, and would be dropped.
    pub fn expect_new(&mut self, flux: &mut Client, count: usize) -> Result<(), Error> {
        self.journal.open_if_worthwhile(flux, self.len() + count)
    }

    /// Follows every event of a job that was submitted after [`JobSet::expect_new`]. For many jobs this costs the
    /// instance far less than [`JobSet::add`].
    pub fn add_new(&mut self, flux: &mut Client, id: JobId, value: T) -> Result<(), Error> {
        if self.journal.is_open() {
            self.journal.add(id, value);
            return Ok(());
        }
        self.read_eventlogs(flux, [(id, value)])
    }

    /// How many jobs are followed. One that was added twice counts twice.
    pub fn len(&self) -> usize {
        self.awaited_outcomes + self.journal.len() + self.open_logs.len() + self.queued_logs.len()
    }

    /// Whether no update is left to come.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// How long to pause before waiting for more updates, so that they gather. With many jobs, waking for each update
    /// would take processor time from the jobs. A log sends no more until it has been read, so it allows no pause.
    pub fn gathering_time(&self) -> Option<Duration> {
        (self.open_logs.is_empty() && self.len() > MANY_JOBS).then_some(GATHERING_TIME)
    }

    /// How many of the jobs whose outcome or main eventlog is followed are running.
    pub fn count_running(&self, flux: &mut Client) -> Result<usize, Error> {
        // One listing of the running jobs costs far less than following the events of all that wait.
        let filter = JobFilter {
            constraint: JobConstraint::States(StateSet::RUNNING),
            ..JobFilter::default()
        };
        let running = flux.fetch_jobs(Wanted::Filter(filter), false)?;
        let is_awaited = |id| self.journal.contains(id) || self.outcomes.values().any(|jobs| jobs.contains_key(&id));
        let searches = self.open_logs.values().filter_map(|(_, watch)| watch.events.as_ref());
        Ok(running.iter().filter(|job| is_awaited(job.id)).count() + searches.filter(|it| it.is_running()).count())
    }

    /// Waits for one response, and gives `report` each update in it. Returns false if none came within `timeout`.
    pub fn wait<E: From<Error>>(
        &mut self,
        flux: &mut Client,
        timeout: Option<Duration>,
        report: impl FnMut(JobId, &mut T, JobUpdate) -> Result<(), E>,
    ) -> Result<bool, E> {
        let Some(message) = flux.recv_within(timeout, |message| self.matches(message))? else {
            return Ok(false);
        };
        self.accept(flux, message, report)?;
        Ok(true)
    }

    /// Whether `message` is for [`JobSet::accept`].
    pub fn matches(&self, message: &Message) -> bool {
        let Kind::Response { tag, .. } = message.kind else {
            return false;
        };
        self.outcomes.contains_key(&tag) || self.open_logs.contains_key(&tag) || self.journal.has_tag(tag)
    }

    /// For a caller with its own loop: takes a response that [`JobSet::matches`], and gives `report` each update in it.
    pub fn accept<E: From<Error>>(
        &mut self,
        flux: &mut Client,
        message: Message,
        mut report: impl FnMut(JobId, &mut T, JobUpdate) -> Result<(), E>,
    ) -> Result<(), E> {
        let tag = message.tag();
        if let Some((log, watch)) = self.open_logs.remove(&tag) {
            self.on_log(flux, log, watch, message, &mut report)?;
        } else if self.journal.has_tag(tag) {
            let unfinished = self.journal.accept(message, &mut report)?;
            self.queued_logs.extend(unfinished);
        } else {
            self.on_outcomes(flux, message, &mut report)?;
        }
        Ok(self.open_queued_logs(flux)?)
    }

    fn await_outcomes(&mut self, flux: &mut Client, jobs: BTreeMap<JobId, T>) -> Result<(), Error> {
        let mut rest = jobs.into_iter().peekable();
        while rest.peek().is_some() {
            let jobs: BTreeMap<_, _> = rest.by_ref().take(JOBS_PER_STREAM).collect();
            let stream = flux.send(&WaitOutcomes {
                ids: jobs.keys().copied().collect(),
            })?;
            self.awaited_outcomes += jobs.len();
            self.outcomes.insert(stream.tag(), jobs);
        }
        Ok(())
    }

    fn read_eventlogs(&mut self, flux: &mut Client, jobs: impl IntoIterator<Item = (JobId, T)>) -> Result<(), Error> {
        self.add(
            flux,
            &JobInterest::EventsUntil(EventSearch::LAST_EVENT.to_owned()),
            jobs,
        )
    }

    fn open_queued_logs(&mut self, flux: &mut Client) -> Result<(), Error> {
        while self.open_logs.len() < MAX_OPEN_LOGS
            && let Some(watch) = self.queued_logs.pop_front()
        {
            let log = flux.follow_log(watch.id, watch.events.as_ref().map_or(OUTPUT_LOG, EventSearch::path))?;
            self.keep_reading(log, watch);
        }
        Ok(())
    }

    fn keep_reading(&mut self, log: LogReader, watch: LogWatch<T>) {
        if let Some(tag) = log.tag() {
            self.open_logs.insert(tag, (log, watch));
        }
    }

    fn on_outcomes<E: From<Error>>(
        &mut self,
        flux: &mut Client,
        message: Message,
        report: &mut impl FnMut(JobId, &mut T, JobUpdate) -> Result<(), E>,
    ) -> Result<(), E> {
        let tag = message.tag();
        let Some(jobs) = self.outcomes.get_mut(&tag) else {
            return Ok(());
        };
        match message.into_result::<Outcomes>() {
            Ok(outcomes) => {
                for (id, outcome) in outcomes.jobs {
                    // A stream that is repeated after a restart reports some jobs a second time.
                    if let Some(mut value) = jobs.remove(&id) {
                        self.awaited_outcomes -= 1;
                        report(id, &mut value, JobUpdate::Done(outcome))?;
                    }
                }
            }
            Err(error) => {
                let jobs = self.outcomes.remove(&tag).unwrap_or_default();
                self.awaited_outcomes -= jobs.len();
                // flux-core lacks the topic, and our job manager ends its streams when it is reloaded.
                if error.errno == Errno::ENOSYS || error.is_end() {
                    return Ok(self.read_eventlogs(flux, jobs)?);
                }
                for (id, mut value) in jobs {
                    report(id, &mut value, JobUpdate::Failed(error.clone()))?;
                }
            }
        }
        Ok(())
    }

    fn on_log<E: From<Error>>(
        &mut self,
        flux: &mut Client,
        mut log: LogReader,
        mut watch: LogWatch<T>,
        message: Message,
        report: &mut impl FnMut(JobId, &mut T, JobUpdate) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut report = |update: JobUpdate| report(watch.id, &mut watch.value, update);
        let lines = match log.accept(flux, message) {
            Ok(lines) => lines,
            Err(error) => return report(JobUpdate::Failed(error)),
        };
        if let Some(search) = &mut watch.events {
            for line in eventlog::lines(&lines) {
                if search.read(line, &mut report)?.is_break() {
                    return Ok(log.close(flux)?);
                }
            }
            if log.has_ended() {
                return report(search.missed());
            }
        } else if !lines.is_empty() {
            report(JobUpdate::Output(&lines))?;
        }
        self.keep_reading(log, watch);
        Ok(())
    }
}

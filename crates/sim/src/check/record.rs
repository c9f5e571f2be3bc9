// SPDX-License-Identifier: MPL-2.0
//! The records that the auditor has read from the instance, and their parsed form.

use std::collections::BTreeMap;

use ferroflux_format::eventlog;
use ferroflux_format::{JobId, Timestamp};
use ferroflux_job::{AttemptId, AttemptNumber, Event, Exception, JobEvent, Requeue, WaitStatus};
use ferroflux_job::{attempt_key, parse_eventlog};
use ferroflux_resource::ResourceSet;
use ferroflux_wire::Bytes;
use ferroflux_wire::proto::job_list::JobInfo;
use serde::Deserialize;

use crate::plan::ScriptId;

/// More attempts than any job of a run can make.
const MAX_ATTEMPTS: u16 = 24;

pub struct Records {
    pub commit_log: Bytes,
    /// The key of each commit that was sent.
    pub commits: Vec<Option<Bytes>>,
    pub jobs: Vec<StoredJob>,
}

/// The keys of a job that exist, and its entry in the job list.
pub struct StoredJob {
    pub id: JobId,
    pub values: BTreeMap<String, Bytes>,
    pub listed: Option<JobInfo>,
}

/// A [`StoredJob`], parsed.
pub struct Job {
    pub id: JobId,
    pub script: ScriptId,
    pub events: Vec<JobEvent>,
    /// One for each `alloc` event.
    pub attempts: Vec<Attempt>,
}

/// The record of one attempt.
pub struct Attempt {
    pub id: AttemptId,
    /// From its `alloc` event to its `free` event.
    pub events: Vec<JobEvent>,
    pub resources: ResourceSet,
    /// By task.
    pub output: BTreeMap<u32, Vec<u8>>,
}

impl StoredJob {
    /// The keys that the auditor reads from each job's directory.
    pub fn keys() -> Vec<String> {
        let mut keys = ["eventlog", "jobspec", "R", "guest.output"].map(str::to_owned).to_vec();
        for number in (0..MAX_ATTEMPTS).map(AttemptNumber) {
            keys.extend(["R", "guest.output"].map(|key| attempt_key(number, key)));
        }
        keys
    }

    /// The error says what is missing or damaged.
    pub fn parse(&self) -> Result<Job, String> {
        let eventlog = self.values.get("eventlog").ok_or("it has no eventlog")?;
        let events: Vec<_> = parse_eventlog(eventlog)
            .collect::<Result<_, _>>()
            .map_err(|error| format!("eventlog: {error}"))?;
        let script = self
            .values
            .get("jobspec")
            .and_then(|it| ScriptId::named_in(it))
            .ok_or("it has no jobspec")?;
        let mut attempts = Vec::new();
        for (start, _) in events
            .iter()
            .enumerate()
            .filter(|(_, event)| event.event.name() == "alloc")
        {
            let length = events[start..].iter().position(|event| event.event == Event::Free);
            let end = length.map_or(events.len(), |length| start + length + 1);
            let number = AttemptNumber(attempts.len() as u16);
            let attempt = self.parse_attempt(number, &events[start..end]);
            attempts.push(attempt.map_err(|cause| format!("attempt {number}: {cause}"))?);
        }
        Ok(Job {
            id: self.id,
            script,
            events,
            attempts,
        })
    }

    fn parse_attempt(&self, number: AttemptNumber, events: &[JobEvent]) -> Result<Attempt, String> {
        // The keys of an attempt move when the job goes back to the queue, which a cancel can still prevent.
        let is_requeued = events.iter().any(|event| matches!(event.event, Event::Requeue(_)));
        let is_fatal = events
            .iter()
            .any(|event| matches!(&event.event, Event::Exception(it) if it.is_fatal()));
        let has_moved = is_requeued && !is_fatal;
        let value = |key: &str| {
            self.values.get(&if has_moved {
                attempt_key(number, key)
            } else {
                key.to_owned()
            })
        };
        let resources = serde_json::from_slice(value("R").ok_or("it has no R")?);
        let output = parse_output(value("guest.output").map_or(&[], |log| log));
        Ok(Attempt {
            id: AttemptId { job: self.id, number },
            events: events.to_vec(),
            resources: resources.map_err(|error| format!("R: {error}"))?,
            output: output.map_err(|error| format!("output: {error}"))?,
        })
    }
}

fn parse_output(log: &[u8]) -> Result<BTreeMap<u32, Vec<u8>>, Box<dyn std::error::Error>> {
    #[derive(Deserialize)]
    struct Entry {
        #[serde(default)]
        context: Context,
    }
    #[derive(Default, Deserialize)]
    struct Context {
        rank: Option<serde_json::Value>,
        data: Option<String>,
    }

    let mut output = BTreeMap::<u32, Vec<u8>>::new();
    for line in eventlog::lines(log) {
        if let Context {
            rank: Some(rank),
            data: Some(data),
        } = serde_json::from_slice::<Entry>(line)?.context
        {
            output
                .entry(rank.as_str().unwrap_or_default().parse()?)
                .or_default()
                .extend(data.bytes());
        }
    }
    Ok(output)
}

/// When the first event of this name happened.
pub fn time_of(events: &[JobEvent], name: &str) -> Option<Timestamp> {
    events
        .iter()
        .find(|event| event.event.name() == name)
        .map(|event| event.timestamp)
}

pub fn exceptions(events: &[JobEvent]) -> impl Iterator<Item = (Timestamp, &Exception)> {
    events.iter().filter_map(|JobEvent { timestamp, event }| match event {
        Event::Exception(exception) => Some((*timestamp, &**exception)),
        _ => None,
    })
}

impl Attempt {
    /// The time of its `alloc` event.
    pub fn began(&self) -> Timestamp {
        self.events[0].timestamp
    }

    /// The time of its `free` event.
    pub fn ended(&self) -> Timestamp {
        time_of(&self.events, "free").unwrap_or(Timestamp::MAX)
    }

    /// Its `requeue` event, with the time of that.
    pub fn requeue(&self) -> Option<(Timestamp, &Requeue)> {
        self.events
            .iter()
            .find_map(|JobEvent { timestamp, event }| match event {
                Event::Requeue(requeue) => Some((*timestamp, &**requeue)),
                _ => None,
            })
    }

    /// The status of its `finish` or `requeue` event.
    pub fn status(&self) -> Option<WaitStatus> {
        self.events.iter().find_map(|event| match &event.event {
            Event::Finish(status) => Some(*status),
            Event::Requeue(requeue) => requeue.status,
            _ => None,
        })
    }

    /// Its exceptions, and the one that its `requeue` event holds.
    pub fn exceptions(&self) -> impl Iterator<Item = (Timestamp, &Exception)> {
        let held = self
            .requeue()
            .and_then(|(time, requeue)| Some((time, requeue.exception.as_deref()?)));
        exceptions(&self.events).chain(held)
    }

    /// The first exception that ended it, whether or not that ended the job.
    pub fn ending_exception(&self) -> Option<&Exception> {
        self.exceptions()
            .map(|(_, exception)| exception)
            .find(|it| it.is_fatal() || it.requeue.is_some())
    }
}

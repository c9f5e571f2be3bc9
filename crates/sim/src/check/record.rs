// SPDX-License-Identifier: MPL-2.0
//! What the auditor has read from the instance.

use std::collections::BTreeMap;

use ferroflux_format::eventlog;
use ferroflux_format::{JobId, Timestamp};
use ferroflux_job::{Event, Exception, JobEvent, JobResult, parse_eventlog};
use ferroflux_resource::ResourceSet;
use ferroflux_wire::Bytes;
use serde::Deserialize;

use crate::plan::ScriptId;

pub struct Records {
    pub commit_log: Bytes,
    /// The key of each commit that was sent.
    pub commits: Vec<Option<Bytes>>,
    pub jobs: Vec<Stored>,
}

/// The keys of a job, and its result in the job list.
pub struct Stored {
    pub id: JobId,
    pub eventlog: Option<Bytes>,
    pub jobspec: Option<Bytes>,
    pub resources: Option<Bytes>,
    pub output: Option<Bytes>,
    pub listed: Option<JobResult>,
}

/// The same, parsed.
pub struct Job {
    pub id: JobId,
    pub script: ScriptId,
    pub events: Vec<JobEvent>,
    /// Empty if it was never given any.
    pub resources: ResourceSet,
    /// By task.
    pub output: BTreeMap<u32, Vec<u8>>,
}

impl Stored {
    /// The error says what is missing or damaged.
    pub fn parse(&self) -> Result<Job, String> {
        let eventlog = self.eventlog.as_deref().ok_or("it has no eventlog")?;
        let events =
            parse_eventlog(eventlog).collect::<Result<_, _>>().map_err(|error| format!("eventlog: {error}"))?;
        let script = self.jobspec.as_deref().and_then(ScriptId::named_in).ok_or("it has no jobspec")?;
        let output = parse_output(self.output.as_deref().unwrap_or_default()).map_err(|it| format!("output: {it}"))?;
        let mut job = Job { id: self.id, script, events, resources: ResourceSet::default(), output };
        if job.time_of("alloc").is_some() {
            let resources = self.resources.as_deref().ok_or("it was allocated, and has no R")?;
            job.resources = serde_json::from_slice(resources).map_err(|error| format!("R: {error}"))?;
        }
        Ok(job)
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
        if let Context { rank: Some(rank), data: Some(data) } = serde_json::from_slice::<Entry>(line)?.context {
            output.entry(rank.as_str().unwrap_or_default().parse()?).or_default().extend(data.bytes());
        }
    }
    Ok(output)
}

impl Job {
    /// When the first event of this name happened.
    pub fn time_of(&self, name: &str) -> Option<Timestamp> {
        self.events.iter().find(|event| event.event.name() == name).map(|event| event.timestamp)
    }

    pub fn exceptions(&self) -> impl Iterator<Item = (Timestamp, &Exception)> {
        self.events.iter().filter_map(|JobEvent { timestamp, event }| match event {
            Event::Exception(exception) => Some((*timestamp, &**exception)),
            _ => None,
        })
    }
}

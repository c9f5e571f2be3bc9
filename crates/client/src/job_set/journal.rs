// SPDX-License-Identifier: MPL-2.0
//! Following new jobs through the job manager's journal.
//!
//! The journal costs the broker far less for each job than a reader of its eventlog, but it carries the jobs of other
//! clients too. A guest may not read it, and it ends when the job manager is reloaded or the instance restarts.

use std::collections::BTreeMap;
use std::ops::ControlFlow;

use ferroflux_format::JobId;
use ferroflux_job::JobEvent;
use ferroflux_wire::proto::job_manager::EventsJournal;
use ferroflux_wire::{Errno, Error, Matchtag, Message, json_body};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::events::EventSearch;
use super::{JobUpdate, LogWatch};
use crate::Client;

/// With fewer jobs than this, it is cheaper to read the eventlog of each.
const MIN_JOBS: usize = 64;

/// A response of the journal, with its events exactly as they were logged.
#[derive(Serialize, Deserialize)]
struct RawJobEvents {
    /// -1 marks the end of the journal's past.
    id: serde_json::Number,
    events: Vec<Box<RawValue>>,
}
json_body!(RawJobEvents);

struct JournaledJob<T> {
    value: T,
    search: EventSearch,
    /// Its events so far, for the case that its eventlog has to be read after all.
    reported: Vec<JobEvent>,
}

/// The stream of the journal, and the jobs that are followed through it.
pub(super) struct JournalReader<T> {
    tag: Option<Matchtag>,
    is_denied: bool,
    jobs: BTreeMap<JobId, JournaledJob<T>>,
}

impl<T> Default for JournalReader<T> {
    fn default() -> Self {
        JournalReader {
            tag: None,
            is_denied: false,
            jobs: BTreeMap::new(),
        }
    }
}

impl<T> JournalReader<T> {
    pub fn open_if_worthwhile(&mut self, flux: &mut Client, jobs: usize) -> Result<(), Error> {
        if jobs >= MIN_JOBS && !self.is_open() && !self.is_denied {
            let deny = Some([("annotations".to_owned(), 1.into())].into());
            self.tag = Some(
                flux.send(&EventsJournal {
                    deny,
                    ..EventsJournal::default()
                })?
                .tag(),
            );
        }
        Ok(())
    }

    pub fn is_open(&self) -> bool {
        self.tag.is_some()
    }

    pub fn has_tag(&self, tag: Matchtag) -> bool {
        self.tag == Some(tag)
    }

    pub fn len(&self) -> usize {
        self.jobs.len()
    }

    pub fn contains(&self, id: JobId) -> bool {
        self.jobs.contains_key(&id)
    }

    pub fn add(&mut self, id: JobId, value: T) {
        let search = EventSearch::until(EventSearch::LAST_EVENT);
        let job = JournaledJob {
            value,
            search,
            reported: Vec::new(),
        };
        self.jobs.insert(id, job);
    }

    /// Reports the events in a response. If the journal has ended, this returns the eventlogs to read in its place.
    pub fn accept<E>(
        &mut self,
        message: Message,
        report: &mut impl FnMut(JobId, &mut T, JobUpdate) -> Result<(), E>,
    ) -> Result<Vec<LogWatch<T>>, E> {
        let response = match message.into_result::<RawJobEvents>() {
            Ok(response) => response,
            Err(error) => return Ok(self.close(&error)),
        };
        if let Some(id) = response.id.as_u64().map(JobId)
            && let Some(job) = self.jobs.get_mut(&id)
        {
            for line in &response.events {
                match job
                    .search
                    .read(line.get().as_bytes(), &mut |update| report(id, &mut job.value, update))?
                {
                    ControlFlow::Continue(event) => job.reported.extend(event),
                    ControlFlow::Break(()) => {
                        self.jobs.remove(&id);
                        break;
                    }
                }
            }
        }
        Ok(Vec::new())
    }

    fn close(&mut self, cause: &Error) -> Vec<LogWatch<T>> {
        self.tag = None;
        self.is_denied = cause.errno == Errno::EPERM;
        let watch = |(id, job): (JobId, JournaledJob<T>)| LogWatch {
            id,
            value: job.value,
            events: Some(job.search.resumed(job.reported)),
        };
        std::mem::take(&mut self.jobs).into_iter().map(watch).collect()
    }
}

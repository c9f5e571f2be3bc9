// SPDX-License-Identifier: MPL-2.0
//! Finds the active jobs in a store that no job manager has opened yet, and changes nothing.
//!
//! As in a restart, the ledger says which jobs to read, and a job whose record is damaged is passed over.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bytes::Bytes;
use ferroflux_format::JobId;
use ferroflux_job::{AttemptId, JobRecord, State};
use ferroflux_resource::ResourceSet;
use ferroflux_store::{OWNER, View};
use ferroflux_wire::proto::kvs::{EntryKind, Key};
use ferroflux_wire::{Errno, Error};

use super::ledger::{self, Row};
use super::restart::DIRECTORY_DEPTH;
use super::stored;

pub(crate) struct JobSurvey<'a> {
    view: &'a View,
    namespace: &'a str,
    /// The jobs that may be active.
    candidates: BTreeSet<JobId>,
    /// The resources that housekeeping holds after each attempt.
    housekeeping: BTreeMap<AttemptId, Arc<ResourceSet>>,
}

impl<'a> JobSurvey<'a> {
    pub fn of(view: &'a View, namespace: &'a str) -> Result<JobSurvey<'a>, Error> {
        let mut survey = JobSurvey {
            view,
            namespace,
            candidates: BTreeSet::new(),
            housekeeping: BTreeMap::new(),
        };
        if survey.read_ledger().is_err() {
            survey.housekeeping.clear();
            survey.list_jobs("job", 1)?;
        }
        Ok(survey)
    }

    pub fn has_active_jobs(&self) -> bool {
        self.candidates
            .iter()
            .filter_map(|&id| self.record(id))
            .any(|job| job.state() != State::Inactive)
    }

    /// The resources that jobs hold, or that housekeeping holds after them.
    pub fn holdings(&self) -> impl Iterator<Item = (JobId, Arc<ResourceSet>)> {
        let held = self.candidates.iter().filter_map(|&id| Some((id, self.held_by(id)?)));
        held.chain(
            self.housekeeping
                .iter()
                .map(|(attempt, held)| (attempt.job, held.clone())),
        )
    }

    fn read_ledger(&mut self) -> Result<(), Error> {
        for row in ledger::rows(&self.get(ledger::KEY)?) {
            match row.map_err(Error::invalid)? {
                Row::New(ids) => self.candidates.extend(ids.iter()),
                Row::Done(id, ..) => _ = self.candidates.remove(&id),
                Row::Housekeeping(job, Some(allocation), number) => {
                    self.housekeeping
                        .insert(AttemptId { job, number }, allocation.held().clone());
                }
                Row::Housekeeping(job, None, number) => _ = self.housekeeping.remove(&AttemptId { job, number }),
                _ => {}
            }
        }
        Ok(())
    }

    fn list_jobs(&mut self, path: &str, depth: usize) -> Result<(), Error> {
        let entries = match self.view.list(&self.key(path), OWNER) {
            Err(error) if [Errno::ENOENT, Errno::ENOTDIR].contains(&error.errno) => return Ok(()),
            entries => entries?,
        };
        for entry in entries.into_iter().filter(|entry| entry.kind == EntryKind::Directory) {
            let below = format!("{path}.{}", entry.name);
            if depth < DIRECTORY_DEPTH {
                self.list_jobs(&below, depth + 1)?;
            } else if let Ok(id) = below.parse() {
                self.candidates.insert(id);
            }
        }
        Ok(())
    }

    fn held_by(&self, id: JobId) -> Option<Arc<ResourceSet>> {
        if !self
            .record(id)
            .is_some_and(|job| job.holds_resources() && job.state() != State::Inactive)
        {
            return None;
        }
        stored::resources_from_json(&self.get(&id.kvs_key("R")).ok()?)
            .ok()
            .map(Arc::new)
    }

    fn record(&self, id: JobId) -> Option<JobRecord> {
        JobRecord::replay(&self.get(&id.kvs_key("eventlog")).ok()?).ok()
    }

    fn get(&self, path: &str) -> Result<Bytes, Error> {
        self.view.get(&self.key(path), OWNER)
    }

    fn key(&self, path: &str) -> Key {
        Key::new(self.namespace.to_owned(), path)
    }
}

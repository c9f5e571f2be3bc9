// SPDX-License-Identifier: MPL-2.0
//! Reads from the records of jobs what is needed to submit them again.

use bytes::Bytes;
use ferroflux_format::{ArrayId, JobId, JobSelector};
use ferroflux_job::{Element, Event, Flags, JobRecord, Object, State, object, parse_eventlog};
use ferroflux_jobspec::Jobspec;
use ferroflux_wire::proto::job_info::Lookup;
use ferroflux_wire::{Errno, Error, Json};

use super::order::Awaited;
use crate::sign::this_user;
use crate::{Client, SubmitOptions};

/// How many lookups are open at a time. They share a round trip, and other clients get their turn between two windows.
pub const WINDOW: usize = 128;

/// A job of this user's that has ended without completing.
pub struct OldJob {
    pub id: JobId,
    pub element: Option<Element>,
    pub options: SubmitOptions,
    /// Its dependencies on jobs and arrays, and whether each was met.
    pub dependencies: Vec<(Awaited, bool)>,
    /// The changes that `flux update` and retries have made to its jobspec.
    updates: Option<Box<Object>>,
}

/// One key of each job. A job's own error is that it is unknown or another user's; any other ends the reading.
pub fn read_key(flux: &mut Client, ids: &[JobId], key: &str) -> Result<Vec<Result<Bytes, Error>>, Error> {
    let mut requests = Vec::with_capacity(ids.len());
    for &id in ids {
        requests.push(flux.queue(&Lookup::one(id, key, 0))?);
    }
    let answers: Vec<_> = requests.iter().map(|request| flux.wait(request)?.take(key)).collect();
    let mut errors = answers.iter().filter_map(|answer| answer.as_ref().err());
    match errors.find(|error| ![Errno::ENOENT, Errno::EPERM].contains(&error.errno)) {
        Some(error) => Err(error.clone()),
        None => Ok(answers),
    }
}

/// The job or array in the description of a dependency, such as `after-success=ID`.
fn awaited_in(description: &str) -> Option<Awaited> {
    let (_, target) = description.strip_prefix("after-")?.split_once('=')?;
    Some(match target.parse().ok()? {
        JobSelector::Job(id) => Awaited::Job(id),
        JobSelector::ArrayOf(id) => Awaited::Array(ArrayId(id)),
    })
}

impl OldJob {
    /// Reads a job's eventlog. There is none if the job is active or has completed.
    pub fn from_eventlog(id: JobId, eventlog: &[u8]) -> Result<Option<OldJob>, Error> {
        let (mut record, mut descriptions, mut flags) = (JobRecord::default(), Vec::new(), Flags::NONE);
        for event in parse_eventlog(eventlog) {
            let event = event.map_err(Error::protocol)?;
            match &event.event {
                Event::Submit { flags: given, .. } => flags = *given,
                Event::DependencyAdd(description) => descriptions.push((description.clone(), false)),
                Event::DependencyRemove(description) => {
                    if let Some((_, is_met)) = descriptions.iter_mut().find(|(own, _)| own == description) {
                        *is_met = true;
                    }
                }
                _ => {}
            }
            record.apply(&event);
        }
        if record.userid() != this_user() {
            return Err(Error::denied(format_args!("job {id} belongs to another user")));
        }
        if record.state() != State::Inactive || record.outcome().is_success() {
            return Ok(None);
        }
        let on_jobs = descriptions
            .iter()
            .filter_map(|(text, is_met)| Some((awaited_in(text)?, *is_met)));
        let urgency = record.urgency();
        Ok(Some(OldJob {
            id,
            element: record.element(),
            options: SubmitOptions { urgency, flags },
            dependencies: on_jobs.collect(),
            updates: record.jobspec_updates().cloned().map(Box::new),
        }))
    }

    pub fn array(&self) -> Option<ArrayId> {
        self.element.map(|element| element.array)
    }

    /// The jobspec in the job's J, with its updates.
    pub fn jobspec(&self, envelope: &[u8]) -> Result<Jobspec, Error> {
        let envelope = envelope.strip_suffix(b"\0").unwrap_or(envelope);
        let json = ferroflux_sign::payload(envelope).map_err(Error::invalid)?;
        let json = json.strip_suffix(b"\0").unwrap_or(&json);
        let Some(updates) = &self.updates else {
            return Jobspec::from_stored_json(json).map_err(Error::invalid);
        };
        // A move to another queue has put that queue's constraints in. The instance adds them again.
        let mut updates = Object::clone(updates);
        updates.retain(|key, _| !key.ends_with("constraints"));
        let mut document: Json = serde_json::from_slice(json).map_err(Error::invalid)?;
        object::apply_updates(&mut document, &updates).map_err(Error::invalid)?;
        Jobspec::from_value(&document).map_err(Error::invalid)
    }
}

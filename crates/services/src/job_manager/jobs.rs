// SPDX-License-Identifier: MPL-2.0
//! The table of active jobs. A job stays in it until its `clean` event is committed.
//!
//! The table hands out no mutable job. A job's [`JobRecord`] changes only through [`Jobs::post`], so that a restart,
//! which applies the same events, finds the same record. The one exception is [`Jobs::annotate`]: RFC 27 lets
//! annotations change without an event, and a restart loses such changes.

use std::collections::BTreeMap;
use std::ops::{Deref, Index};
use std::sync::Arc;
use std::time::Duration;

use ferroflux_format::clock::ClockStep;
use ferroflux_format::{JobId, Timestamp};
use ferroflux_job::{
    AttemptId, AttemptNumber, Detail, Event, JobEvent, JobRecord, Object, RequestParts, State, Transition, object,
};
use ferroflux_jobspec::{Demand, Summary};
use ferroflux_wire::Error;

use super::check_count;
use super::interner::Interner;

/// An active job: its [`JobRecord`], to which it dereferences, and its id. J and the jobspec stay in the KVS.
pub(super) struct Job {
    id: JobId,
    jobspec_size: u32,
    /// The latest attempt that may ask for resources. The first may once the submission is committed. A later one may
    /// once the `free` of the attempt before is committed, which moves that attempt's keys away.
    committed_attempt: Option<AttemptNumber>,
    record: JobRecord,
}

/// The order in which jobs were submitted. A restart keeps it.
pub(super) type Arrival = (Timestamp, JobId);

/// A change to a job, which each part gets in `on_transition`. The job is in the table during that call.
#[derive(Clone, Copy)]
pub(super) enum JobChange<'a> {
    /// The job has entered the table: in the state NEW if it was just submitted, or in any state at a restart.
    Added,
    /// The job has had an event, which is not committed yet.
    Posted(&'a Event, Transition),
    /// A `jobspec-update` event has changed the job's request. This is the former one.
    Updated(&'a RequestParts),
    /// The job leaves the table, because its `clean` event is committed.
    Retired,
    /// The job leaves the table, because its submission could not be committed. No other service has heard of it.
    RolledBack,
}

impl Job {
    /// A job that is not yet marked as committed.
    pub fn new(id: JobId, mut record: JobRecord, request: RequestParts, jobspec_size: usize) -> Box<Job> {
        record.learn(Detail::Jobspec(request.demand, request.summary));
        let jobspec_size = u32::try_from(jobspec_size).unwrap_or(u32::MAX);
        Box::new(Job {
            id,
            jobspec_size,
            committed_attempt: None,
            record,
        })
    }

    pub fn id(&self) -> JobId {
        self.id
    }

    /// Its present attempt, or the next one if it waits.
    pub fn attempt_id(&self) -> AttemptId {
        AttemptId {
            job: self.id,
            number: self.attempt_number(),
        }
    }

    pub fn arrival(&self) -> Arrival {
        (self.times().submit, self.id)
    }

    pub fn demand(&self) -> &Arc<Demand> {
        &self.known_request().demand
    }

    pub fn summary(&self) -> &Arc<Summary> {
        &self.known_request().summary
    }

    fn known_request(&self) -> &RequestParts {
        self.record.request().expect("Job::new gives the record a request")
    }

    pub fn queue(&self) -> Option<&str> {
        self.demand().queue.as_deref()
    }

    /// The size of its stored jobspec, which has no environment.
    pub fn jobspec_size(&self) -> u64 {
        self.jobspec_size.into()
    }

    /// Whether its submission is committed.
    pub fn is_recorded(&self) -> bool {
        self.committed_attempt.is_some()
    }

    /// Whether everything that precedes its present attempt is committed.
    pub fn is_attempt_committed(&self) -> bool {
        self.committed_attempt == Some(self.attempt_number())
    }

    /// Its annotations with `update` merged into them (RFC 27).
    pub fn merged_annotations(&self, update: &Object) -> Option<Arc<Object>> {
        let mut merged = self
            .annotations()
            .map(|annotations| Object::clone(annotations))
            .unwrap_or_default();
        object::merge(&mut merged, update);
        (!merged.is_empty()).then(|| Arc::new(merged))
    }
}

impl Deref for Job {
    type Target = JobRecord;

    fn deref(&self) -> &JobRecord {
        &self.record
    }
}

#[derive(Default)]
pub(super) struct Jobs {
    by_id: BTreeMap<JobId, Box<Job>>,
    /// How many of them are in RUN or CLEANUP, or have an end that is not committed yet.
    running: usize,
    /// The largest id of any job so far, inactive and purged ones included.
    max_id: JobId,
    /// The `t_submit` of the latest batch of submissions.
    last_arrival: Timestamp,
    demands: Interner<Demand>,
    summaries: Interner<Summary>,
}

impl Jobs {
    pub fn insert(&mut self, job: Box<Job>) {
        self.reserve_id(job.id);
        self.last_arrival = self.last_arrival.max(job.times().submit);
        self.running += usize::from(counts_as_running(job.state()));
        self.by_id.insert(job.id, job);
    }

    /// Applies an event, and returns its index in the eventlog. An unknown or inactive job takes no event.
    pub fn post(&mut self, id: JobId, event: &JobEvent, detail: &Detail) -> Option<(u32, Transition)> {
        let record = &mut self
            .by_id
            .get_mut(&id)
            .filter(|job| job.state() != State::Inactive)?
            .record;
        let index = record.event_count();
        let transition = record.apply(event);
        record.learn(detail.clone());
        self.running += usize::from(counts_as_running(transition.to));
        self.running -= usize::from(counts_as_running(transition.from));
        Some((index, transition))
    }

    /// Merges `update` into a job's annotations, and returns them if that changed them.
    pub fn annotate(&mut self, id: JobId, update: &Object) -> Option<Arc<Object>> {
        let job = self.by_id.get_mut(&id)?;
        let merged = job.merged_annotations(update);
        if merged.as_ref() == job.annotations() {
            return None;
        }
        let merged = merged.unwrap_or_default();
        job.record.set_annotations(merged.clone());
        Some(merged)
    }

    /// Notes that everything before the job's present attempt is committed.
    pub fn mark_committed(&mut self, id: JobId) {
        if let Some(job) = self.by_id.get_mut(&id) {
            job.committed_attempt = Some(job.attempt_number());
        }
    }

    pub fn remove(&mut self, id: JobId) {
        if let Some(job) = self.by_id.remove(&id) {
            self.running -= usize::from(counts_as_running(job.state()));
        }
    }

    pub fn get(&self, id: JobId) -> Option<&Job> {
        self.by_id.get(&id).map(|job| &**job)
    }

    /// The job of an attempt, unless it has gone on to a later one.
    pub fn with_attempt(&self, attempt: AttemptId) -> Option<&Job> {
        self.get(attempt.job)
            .filter(|job| job.attempt_number() == attempt.number)
    }

    /// All jobs, by id.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = &Job> {
        self.by_id.values().map(|job| &**job)
    }

    /// The ids of the jobs that `wanted` selects, for a caller that goes on to post events.
    pub fn select(&self, wanted: impl Fn(&Job) -> bool) -> Vec<JobId> {
        self.iter().filter(|job| wanted(job)).map(Job::id).collect()
    }

    pub fn len(&self) -> usize {
        self.by_id.len()
    }

    pub fn running(&self) -> usize {
        self.running
    }

    pub fn max_id(&self) -> JobId {
        self.max_id
    }

    /// Keeps the ids of new jobs above `id`.
    pub fn reserve_id(&mut self, id: JobId) {
        self.max_id = self.max_id.max(id);
    }

    pub fn last_arrival(&self) -> Timestamp {
        self.last_arrival
    }

    /// The `t_submit` of a new batch. Each batch has a later one than the last, so that it gives the order of arrival.
    pub fn next_arrival(&mut self, now: Timestamp) -> Timestamp {
        self.last_arrival = now.max(self.last_arrival + Duration::from_micros(1));
        self.last_arrival
    }

    pub fn step_clock(&mut self, step: ClockStep) {
        self.last_arrival = step.apply(self.last_arrival);
    }

    /// A request that shares its memory with the equal requests of other jobs.
    pub fn intern(&mut self, demand: Arc<Demand>, summary: Arc<Summary>) -> RequestParts {
        RequestParts {
            demand: self.demands.intern(demand),
            summary: self.summaries.intern(summary),
        }
    }

    pub fn check_invariants(&self) -> Result<(), String> {
        check_count(
            "running jobs",
            self.running,
            self.iter().filter(|job| counts_as_running(job.state())).count(),
        )?;
        match self.iter().find(|job| job.id > self.max_id) {
            Some(job) => Err(format!("job {} is above the largest id", job.id)),
            None => Ok(()),
        }
    }
}

impl Index<JobId> for Jobs {
    type Output = Job;

    fn index(&self, id: JobId) -> &Job {
        &self.by_id[&id]
    }
}

/// An inactive job counts until its end is committed, so that `flux queue idle` returns only after that.
fn counts_as_running(state: State) -> bool {
    state.is_running() || state == State::Inactive
}

pub(super) fn unknown(id: JobId) -> Error {
    Error::not_found(format_args!("unknown job id {id}"))
}

// SPDX-License-Identifier: MPL-2.0
//! What the job manager keeps of an active job. J and the jobspec stay in the KVS, and equal requests are shared.

use std::sync::Arc;

use ferroflux_format::{JobId, Timestamp, UserId};
use ferroflux_job::{Fold, Object, State, object};
use ferroflux_jobspec::{Demand, Summary};
use ferroflux_resource::ResourceSet;
use ferroflux_wire::{Cred, Errno, Error};

use super::JobManager;
use super::alloc::Request;
use super::exec::Launch;
use crate::common::check_job_access;

pub(super) struct Job {
    pub fold: Fold,
    pub demand: Arc<Demand>,
    pub summary: Arc<Summary>,
    /// Its R, from the `alloc` event on.
    pub resources: Option<Arc<ResourceSet>>,
    pub annotations: Option<Arc<Object>>,
    /// The sum of its `jobspec-update` events.
    pub updates: Option<Box<Object>>,
    pub request: Request,
    pub launch: Launch,
    /// Whether its submission is committed.
    pub recorded: bool,
    pub had_epilog: bool,
    pub was_resized: bool,
    /// Whether a change to it waits for another service.
    changing: bool,
}

/// The order in which jobs were submitted. A restart keeps it.
pub(super) type Arrival = (Timestamp, JobId);

impl Job {
    pub fn new(demand: Arc<Demand>, summary: Arc<Summary>) -> Box<Job> {
        Box::new(Job {
            fold: Fold::default(),
            demand,
            summary,
            resources: None,
            annotations: None,
            updates: None,
            request: Request::None,
            launch: Launch::NotStarted,
            recorded: false,
            had_epilog: false,
            was_resized: false,
            changing: false,
        })
    }

    /// Merges `update` into the annotations (RFC 27), and says whether that changed them.
    pub fn annotate(&mut self, update: &Object) -> bool {
        let mut merged = self.annotations.as_deref().cloned().unwrap_or_default();
        object::merge(&mut merged, update);
        let merged = (!merged.is_empty()).then(|| Arc::new(merged));
        std::mem::replace(&mut self.annotations, merged) != self.annotations
    }

    /// Lets one update, grow or shrink at a time wait for other services. [`JobManager::end_change`] must follow.
    pub fn begin_change(&mut self, id: JobId) -> Result<(), Error> {
        match std::mem::replace(&mut self.changing, true) {
            true => Err(Error::new(Errno::EBUSY, format_args!("another change to job {id} is under way"))),
            false => Ok(()),
        }
    }

    pub fn arrival(&self, id: JobId) -> Arrival {
        (self.fold.t_submit, id)
    }
}

/// The change to a job's annotations that a memo makes.
pub(super) fn as_annotations(memo: &Object) -> Object {
    Object::from_iter([("user".to_owned(), memo.clone().into())])
}

impl JobManager {
    /// The active job `id`, if `cred` may act on it.
    pub(super) fn active_job(&mut self, id: JobId, cred: Cred) -> Result<&mut Job, Error> {
        check_job_access(cred, id, self.user_of(id)?, unknown)?;
        match self.jobs.get_mut(&id) {
            Some(job) if job.fold.state != State::Inactive => Ok(job),
            _ => Err(Error::not_found(format_args!("job {id} is inactive"))),
        }
    }

    /// The user of a job, whether it is active or not.
    pub(super) fn user_of(&self, id: JobId) -> Result<UserId, Error> {
        match self.jobs.get(&id) {
            Some(job) => Ok(job.fold.userid),
            None => self.history.get(id).map(|finished| finished.userid).ok_or_else(|| unknown(id)),
        }
    }

    pub(super) fn end_change(&mut self, id: JobId) {
        if let Some(job) = self.jobs.get_mut(&id) {
            job.changing = false;
        }
    }

    /// The jobs that `wanted` selects, by id.
    pub(super) fn select(&self, wanted: impl Fn(&Job) -> bool) -> Vec<JobId> {
        self.jobs.iter().filter(|(_, job)| wanted(job)).map(|(id, _)| *id).collect()
    }
}

pub(super) fn unknown(id: JobId) -> Error {
    Error::not_found(format_args!("unknown job id {id}"))
}

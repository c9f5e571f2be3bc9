// SPDX-License-Identifier: MPL-2.0
//! Reads the keys of jobs back from the KVS. The job manager does that rather than keep each pending job's jobspec.

use bytes::Bytes;
use ferroflux_format::{JobId, UserId, json};
use ferroflux_job::{AttemptId, Object, Urgency, object};
use ferroflux_jobspec::Jobspec;
use ferroflux_resource::ResourceSet;
use ferroflux_wire::proto::job_manager::Candidate;
use ferroflux_wire::proto::kvs::{Key, ReadMany};
use ferroflux_wire::{Error, Json};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::{Cx, JobManager};

/// The keys from which a job is rebuilt.
pub(super) const KEYS: [&str; 3] = ["eventlog", "jobspec", "R"];

/// The most jobs whose records one request reads.
pub(super) const READ_SLICE: usize = 1024;

pub(super) fn to_json(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("records have no map with keys other than strings")
}

/// flux-core may have ended a stored value with a NUL.
fn without_nul(stored: &[u8]) -> &[u8] {
    stored.strip_suffix(b"\0").unwrap_or(stored)
}

pub(super) fn jobspec_from_json(stored: &[u8]) -> Result<Jobspec, Error> {
    Jobspec::from_stored_json(without_nul(stored)).map_err(Error::invalid)
}

pub(super) fn resources_from_json(stored: &[u8]) -> Result<ResourceSet, Error> {
    ResourceSet::from_json(without_nul(stored)).map_err(Error::invalid)
}

/// Reads any other stored value.
pub(super) fn from_json<'a, T: Deserialize<'a>>(stored: &'a [u8]) -> Result<T, Error> {
    json::parse_payload(without_nul(stored)).map_err(Error::invalid)
}

/// A stored jobspec as the instance now sees it.
pub(super) fn with_updates(stored: Bytes, updates: Option<&Object>) -> Result<Bytes, Error> {
    let Some(updates) = updates else { return Ok(stored) };
    let mut jobspec: Json = from_json(&stored)?;
    object::apply_updates(&mut jobspec, updates).map_err(Error::invalid)?;
    Ok(to_json(&jobspec).into())
}

/// A job in the form in which plug-ins see it.
pub(super) fn candidate(id: JobId, userid: UserId, urgency: Urgency, jobspec: &[u8]) -> Result<Candidate, Error> {
    Ok(Candidate {
        id,
        userid,
        urgency,
        jobspec: from_json::<Box<RawValue>>(jobspec)?.into(),
    })
}

/// Reads keys, and gives `then` a result for each of them.
pub(super) fn read_keys(
    keys: impl IntoIterator<Item = impl Into<Key>>,
    cx: &mut Cx,
    then: impl FnOnce(&mut JobManager, Vec<Result<Bytes, Error>>, &mut Cx) + 'static,
) {
    let request = ReadMany::from_iter(keys);
    let count = request.keys.len();
    cx.call(request, move |manager, result, cx| {
        then(
            manager,
            result.map_or_else(|error| vec![Err(error); count], |found| found.values),
            cx,
        );
    });
}

/// A job, or one of its attempts.
pub(super) trait NamesJob: Copy + 'static {
    fn job(self) -> JobId;
}

impl NamesJob for JobId {
    fn job(self) -> JobId {
        self
    }
}

impl NamesJob for AttemptId {
    fn job(self) -> JobId {
        self.job
    }
}

/// Reads the present jobspecs of active jobs.
pub(super) fn read_jobspecs<I: NamesJob>(
    ids: Vec<I>,
    cx: &mut Cx,
    then: impl FnOnce(&mut JobManager, Vec<(I, Result<Bytes, Error>)>, &mut Cx) + 'static,
) {
    let keys: Vec<_> = ids.iter().map(|id| id.job().kvs_key("jobspec")).collect();
    read_keys(keys, cx, |manager, values, cx| {
        let present = |(id, stored): (I, Result<Bytes, Error>)| {
            let updates = manager.jobs.get(id.job()).and_then(|job| job.jobspec_updates());
            let jobspec = stored.and_then(|stored| with_updates(stored, updates));
            (id, jobspec.map_err(|error| error.context("cannot read the jobspec")))
        };
        let jobspecs = ids.into_iter().zip(values).map(present).collect();
        then(manager, jobspecs, cx);
    });
}

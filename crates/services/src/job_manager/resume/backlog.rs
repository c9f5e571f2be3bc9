// SPDX-License-Identifier: MPL-2.0
//! Works out the fingerprints of the jobs that were submitted without `--resume`, from their stored records.
//!
//! That happens only when their user asks for a turn, a few jobs at a time, and once for each job.

use std::collections::BTreeSet;

use bytes::Bytes;
use ferroflux_format::{JobId, UserId};
use ferroflux_job::{Event, parse_eventlog};
use ferroflux_jobspec::Fingerprint;
use ferroflux_wire::{Errno, Error};

use super::index::{Entry, Retention};
use crate::job_manager::{Cx, JobManager, stored};

/// How many records are read at a time. A jobspec may hold files of many megabytes.
const RECORDS_AT_A_TIME: usize = if cfg!(test) { 2 } else { 32 };
/// How many jobs are looked at to find those.
const JOBS_AT_A_TIME: usize = 8192;
/// The errors for a key that a job lacks. After any other, it is not known whether the job has done its work.
const MISSING: [Errno; 3] = [Errno::ENOENT, Errno::ENOTDIR, Errno::EISDIR];

/// One user's jobs that may be missing from the index.
pub struct Backlog {
    pub ids: BTreeSet<JobId>,
    /// The latest turn, and the highest id when it began. It does not wait for later jobs, which might never stop coming.
    horizon: Option<(u64, JobId)>,
    is_reading: bool,
    /// Why a record could not be read, until the user is told.
    failure: Option<Error>,
}

/// Whether the index has every job that `user` submitted before the turn `key`. If not, reading goes on.
pub fn catch_up(manager: &mut JobManager, user: UserId, key: u64, cx: &mut Cx) -> Result<bool, Error> {
    let JobManager {
        resumable,
        jobs,
        history,
        ..
    } = manager;
    let backlog = resumable.backlogs.entry(user).or_insert_with(|| {
        let active = jobs.iter().filter(|job| job.userid() == user).map(|job| job.id());
        Backlog {
            ids: history.ids_of(user).chain(active).collect(),
            horizon: None,
            is_reading: false,
            failure: None,
        }
    });
    if let Some(error) = backlog.failure.take() {
        return Err(error.context("cannot read the earlier jobs"));
    }
    if backlog.horizon.is_none_or(|(turn, _)| turn != key) {
        backlog.horizon = Some((key, jobs.max_id()));
    }
    if backlog.is_reading {
        return Ok(false);
    }
    let is_done = backlog.next().is_none();
    read_next(manager, user, cx);
    Ok(is_done)
}

impl Backlog {
    /// The first job that the latest turn waits for.
    fn next(&self) -> Option<JobId> {
        let (_, horizon) = self.horizon?;
        self.ids.first().copied().filter(|&id| id <= horizon)
    }
}

fn read_next(manager: &mut JobManager, user: UserId, cx: &mut Cx) {
    let Some(backlog) = manager.resumable.backlogs.get_mut(&user) else {
        return;
    };
    let (mut ids, mut visited) = (Vec::new(), 0);
    // A job that is not committed yet has no record. The next request for the turn goes on from there.
    while ids.len() < RECORDS_AT_A_TIME
        && visited < JOBS_AT_A_TIME
        && let Some(id) = backlog.next()
        && manager.jobs.get(id).is_none_or(|job| job.is_recorded())
    {
        backlog.ids.remove(&id);
        visited += 1;
        if manager.resumable.index.get(id).is_none() {
            ids.push(id);
        }
    }
    backlog.is_reading = visited > 0;
    if !backlog.is_reading {
        return;
    }
    let keys = ids
        .iter()
        .flat_map(|id| [id.kvs_key("jobspec"), id.kvs_key("eventlog")]);
    let keys: Vec<_> = keys.collect();
    stored::read_keys(keys, cx, move |manager, values, cx| {
        let mut failed = Vec::new();
        for (id, record) in ids.into_iter().zip(values.as_chunks().0) {
            match record {
                [Ok(jobspec), Ok(eventlog)] => add(manager, user, id, jobspec, eventlog),
                [Err(error), _] | [_, Err(error)] if !MISSING.contains(&error.errno) => {
                    failed.push((id, error.clone().context(format_args!("job {id}"))));
                }
                // The job is purged, or its record is damaged.
                _ => {}
            }
        }
        if failed.is_empty() {
            // The broker routes its own messages before it reads from clients, so a read that followed at once would
            // keep them waiting.
            cx.soon(move |manager, cx| read_next(manager, user, cx));
        } else if let Some(backlog) = manager.resumable.backlogs.get_mut(&user) {
            backlog.ids.extend(failed.iter().map(|(id, _)| *id));
            backlog.failure = failed.pop().map(|(_, error)| error);
            backlog.is_reading = false;
        }
    });
}

/// Adds a job to the index. The job that has replaced it stands for the same work, even if a rerun has changed it.
fn add(manager: &mut JobManager, user: UserId, id: JobId, jobspec: &Bytes, eventlog: &Bytes) {
    let (Ok(jobspec), Some(Ok(first))) = (stored::jobspec_from_json(jobspec), parse_eventlog(eventlog).next()) else {
        return;
    };
    let Event::Submit { membership, .. } = first.event else {
        return;
    };
    let cc = membership.and_then(|membership| membership.element?.cc);
    let entry = Entry::new(user, Fingerprint::of(&jobspec).with_copy(cc), Retention::UntilPurged);
    let latest = manager.arrays.latest(id);
    if manager.user_of(latest).is_ok() && manager.resumable.index.get(latest).is_none() {
        manager.resumable.index.put(latest, entry);
    }
}

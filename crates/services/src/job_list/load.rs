// SPDX-License-Identifier: MPL-2.0
//! Reading jobs from their records in the KVS: every active one, and the inactive ones that the archive lacks.
//!
//! It goes a batch at a time, so that others are served in between.

use std::hash::Hash;
use std::sync::Arc;

use bytes::Bytes;
use ferroflux_format::{JobId, json};
use ferroflux_job::{Event, JobEvent, Object, State, object, parse_eventlog};
use ferroflux_jobspec::{Demand, Jobspec, Summary};
use ferroflux_resource::ResourceSet;
use ferroflux_service::Level;
use ferroflux_wire::proto::job_manager::{Backlog, Detail};
use ferroflux_wire::proto::kvs::ReadMany;
use ferroflux_wire::{Errno, Error, Json};
use rustc_hash::FxHashSet;

use super::active::ActiveJobs;
use super::archive::BATCH_JOBS;
use super::job::Job;
use super::journal::Attempt;
use super::{Cx, JobList};

const KEYS: [&str; 3] = ["eventlog", "jobspec", "R"];

type Values = [Result<Bytes, Error>; KEYS.len()];

pub fn begin(list: &mut JobList, attempt: Attempt, backlog: Backlog, cx: &mut Cx) {
    let Backlog { mut active, finished, annotations } = backlog;
    list.active = ActiveJobs::default();
    list.finished.lend(
        cx,
        |archive| archive.reconcile(finished),
        move |list, mut ids, cx| {
            ids.append(&mut active);
            ids.reverse();
            Load { attempt, ids, annotations, demands: Default::default(), summaries: Default::default() }
                .go_on(list, cx);
        },
    );
}

struct Load {
    attempt: Attempt,
    /// The jobs that are still to be read, last first.
    ids: Vec<JobId>,
    annotations: Vec<(JobId, Arc<Object>)>,
    demands: FxHashSet<Arc<Demand>>,
    summaries: FxHashSet<Arc<Summary>>,
}

impl Load {
    fn go_on(mut self, list: &mut JobList, cx: &mut Cx) {
        if !list.follower.is_latest(self.attempt) {
            return;
        }
        if self.ids.is_empty() {
            return self.finish(list, cx);
        }
        let batch = self.ids.split_off(self.ids.len().saturating_sub(BATCH_JOBS));
        let read: ReadMany = batch.iter().flat_map(|id| KEYS.map(|key| id.kvs_key(key))).collect();
        cx.call(read, move |list, answer, cx| match answer {
            _ if !list.follower.is_latest(self.attempt) => {}
            Ok(found) => {
                batch.iter().zip(found.values.as_chunks().0).for_each(|(&id, values)| self.take(id, values, list, cx));
                // Waiting for the archive keeps the jobs that it has not stored to one batch.
                list.finished.lend(cx, |_| (), |list, (), cx| self.go_on(list, cx));
            }
            Err(error) => list.loaded(Err(error), cx),
        });
    }

    fn finish(self, list: &mut JobList, cx: &mut Cx) {
        for (id, annotations) in self.annotations {
            if let Some(job) = list.active.get_mut(id) {
                job.annotate(annotations);
            }
        }
        list.loaded(Ok(()), cx);
    }

    /// A job whose record is damaged is listed with what can be read of it.
    fn take(&mut self, id: JobId, [eventlog, jobspec, resources]: &Values, list: &mut JobList, cx: &mut Cx) {
        let mut complain = |key, error: &Error| cx.log(Level::Warning, format_args!("job {id}: {key}: {error}"));
        let events: Vec<_> = match eventlog {
            Ok(eventlog) => parse_eventlog(eventlog).collect(),
            Err(purged) if purged.errno == Errno::ENOENT => return,
            Err(error) => return complain("eventlog", error),
        };
        let mut job = Job::default();
        match jobspec.clone().and_then(|text| read_jobspec(&text, events.iter().flatten())) {
            Ok(jobspec) => job.learn(self.describe(&jobspec)),
            Err(error) => complain("jobspec", &error),
        }
        for event in &events {
            let Ok(event) = event else {
                job.fold.events += 1;
                continue;
            };
            if matches!(event.event, Event::Alloc { .. }) {
                match resources.clone().and_then(|text| ResourceSet::from_json(&text).map_err(Error::invalid)) {
                    Ok(resources) => job.learn(Detail::Resources(Arc::new(resources.without_scheduling()))),
                    Err(error) => complain("R", &error),
                }
            }
            job.apply(event);
        }
        match job.fold.state {
            State::Inactive => list.finished.push(job.info(id)),
            _ => list.active.insert(id, job),
        }
    }

    fn describe(&mut self, jobspec: &Jobspec) -> Detail {
        Detail::Jobspec(
            intern(&mut self.demands, Demand::of(jobspec)),
            intern(&mut self.summaries, Summary::of(jobspec)),
        )
    }
}

/// The shared copy of `value`. Like jobs are mostly neighbours, so it is enough to remember the latest.
fn intern<T: Eq + Hash>(latest: &mut FxHashSet<Arc<T>>, value: T) -> Arc<T> {
    if let Some(shared) = latest.get(&value) {
        return shared.clone();
    }
    if latest.len() >= BATCH_JOBS {
        latest.clear();
    }
    let shared = Arc::new(value);
    latest.insert(shared.clone());
    shared
}

/// The jobspec with the updates among `events`. It is not validated again: the rules may have changed since.
fn read_jobspec<'a>(text: &[u8], events: impl Iterator<Item = &'a JobEvent>) -> Result<Jobspec, Error> {
    let updates =
        events.filter_map(|event| if let Event::JobspecUpdate(update) = &event.event { Some(update) } else { None });
    let mut updates = updates.peekable();
    if updates.peek().is_none() {
        return Jobspec::from_stored_json(text).map_err(Error::invalid);
    }
    let mut document: Json = json::parse(text).map_err(Error::invalid)?;
    updates.try_for_each(|update| object::apply_updates(&mut document, update)).map_err(Error::invalid)?;
    Jobspec::from_stored_json(document.to_string().as_bytes()).map_err(Error::invalid)
}

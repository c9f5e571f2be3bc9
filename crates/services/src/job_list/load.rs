// SPDX-License-Identifier: MPL-2.0
//! Reading jobs from their records in the KVS: every active one, and the inactive ones that the archive lacks.
//!
//! It goes a batch at a time, so that others are served in between.

use std::hash::Hash;
use std::sync::Arc;

use bytes::Bytes;
use ferroflux_format::{JobId, Timestamp, json};
use ferroflux_job::{Detail, Event, Invocation, JobEvent, JobRecord, Object, State, Usage, parse_eventlog};
use ferroflux_jobspec::{Demand, Jobspec, Summary};
use ferroflux_resource::ResourceSet;
use ferroflux_service::Level;
use ferroflux_wire::job_updates::with_updates;
use ferroflux_wire::proto::job_list::JobInfo;
use ferroflux_wire::proto::job_manager::JournalBacklog;
use ferroflux_wire::proto::kvs::ReadMany;
use ferroflux_wire::{Errno, Error};
use rustc_hash::FxHashSet;

use super::active::ActiveJobs;
use super::archive::BATCH_JOBS;
use super::journal::Generation;
use super::{Cx, JobList};

const KEYS: [&str; 4] = ["eventlog", "jobspec", "R", "guest.exec.tasks"];

type StoredKeys = [Result<Bytes, Error>; KEYS.len()];

pub fn begin(list: &mut JobList, generation: Generation, backlog: JournalBacklog, cx: &mut Cx) {
    let JournalBacklog {
        mut active,
        finished,
        annotations,
    } = backlog;
    list.active = ActiveJobs::default();
    list.finished.with_archive(
        cx,
        |archive| archive.reconcile(finished),
        move |list, mut ids, cx| {
            ids.append(&mut active);
            ids.reverse();
            JobLoad {
                generation,
                ids,
                annotations,
                demands: Default::default(),
                summaries: Default::default(),
                invocations: Default::default(),
            }
            .proceed(list, cx);
        },
    );
}

struct JobLoad {
    generation: Generation,
    /// The jobs that are still to be read, last first.
    ids: Vec<JobId>,
    annotations: Vec<(JobId, Arc<Object>)>,
    demands: FxHashSet<Arc<Demand>>,
    summaries: FxHashSet<Arc<Summary>>,
    invocations: FxHashSet<Arc<Invocation>>,
}

impl JobLoad {
    fn proceed(mut self, list: &mut JobList, cx: &mut Cx) {
        if !list.journal.is_latest(self.generation) {
            return;
        }
        if self.ids.is_empty() {
            return self.finish(list, cx);
        }
        let batch = self.ids.split_off(self.ids.len().saturating_sub(BATCH_JOBS));
        let read: ReadMany = batch.iter().flat_map(|id| KEYS.map(|key| id.kvs_key(key))).collect();
        cx.call(read, move |list, answer, cx| match answer {
            _ if !list.journal.is_latest(self.generation) => {}
            Ok(found) => {
                for (&id, values) in batch.iter().zip(found.values.as_chunks().0) {
                    self.load_job(id, values, list, cx);
                }
                // Waiting for the archive keeps the jobs that it has not stored to one batch.
                list.finished
                    .with_archive(cx, |_| (), |list, (), cx| self.proceed(list, cx));
            }
            Err(error) => list.loaded(Err(error), cx),
        });
    }

    fn finish(self, list: &mut JobList, cx: &mut Cx) {
        for (id, annotations) in self.annotations {
            list.active.annotate(id, annotations);
        }
        list.loaded(Ok(()), cx);
    }

    /// A job whose record is damaged is listed with what can be read of it.
    fn load_job(
        &mut self,
        id: JobId,
        [eventlog, jobspec, resources, tasks]: &StoredKeys,
        list: &mut JobList,
        cx: &mut Cx,
    ) {
        let mut warn = |key, error: &Error| cx.log(Level::Warning, format_args!("job {id}: {key}: {error}"));
        let eventlog = match eventlog {
            Ok(eventlog) => eventlog,
            Err(purged) if purged.errno == Errno::ENOENT => return,
            Err(error) => return warn("eventlog", error),
        };
        // A damaged line still counts as an event, because the journal names events by their index.
        let placeholder = |_| JobEvent {
            timestamp: Timestamp::ZERO,
            event: Event::other("damaged", None),
        };
        let mut job = JobRecord::default();
        for event in parse_eventlog(eventlog) {
            job.apply(&event.unwrap_or_else(placeholder));
        }
        match jobspec.clone().and_then(|stored| read_jobspec(stored, &job)) {
            Ok(jobspec) => job.learn(self.describe(&jobspec)),
            Err(error) => warn("jobspec", &error),
        }
        if job.attempt().is_some() {
            match resources
                .clone()
                .and_then(|text| ResourceSet::from_json(&text).map_err(Error::invalid))
            {
                Ok(resources) => job.learn(Detail::Resources(Arc::new(resources.without_scheduling()))),
                Err(error) => warn("R", &error),
            }
        }
        // The journal sends the usage with `finish`, so only a job that has had that event takes it here.
        if job.outcome().status.is_some()
            && let Ok(tasks) = tasks
            && let Ok(StoredTasks { usage }) = json::parse(tasks)
        {
            job.learn(Detail::Usage(usage));
        }
        match job.state() {
            State::Inactive => list.finished.push(JobInfo::of(id, &job)),
            _ => list.active.insert(id, job),
        }
    }

    fn describe(&mut self, jobspec: &Jobspec) -> Detail {
        Detail::Submission(
            intern(&mut self.demands, Demand::of(jobspec)),
            intern(&mut self.summaries, Summary::of(jobspec)),
            intern(&mut self.invocations, Invocation::of(jobspec)),
        )
    }
}

/// The one member of a stored `TaskList` that is needed. The list of tasks beside it may be long.
#[derive(serde::Deserialize)]
struct StoredTasks {
    usage: Usage,
}

/// The shared copy of `value`. Similar jobs mostly follow each other, so it is enough to remember the latest.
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

/// The jobspec with the job's updates. It is not validated again, because the rules may have changed since.
fn read_jobspec(stored: Bytes, job: &JobRecord) -> Result<Jobspec, Error> {
    Jobspec::from_stored_json(&with_updates("jobspec", stored, job)?).map_err(Error::invalid)
}

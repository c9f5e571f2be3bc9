// SPDX-License-Identifier: MPL-2.0
//! The active jobs: by id, in the order of listings, and counted.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use ferroflux_format::{JobId, Timestamp, UserId};
use ferroflux_job::{Detail, JobEvent, JobRecord, Object, Priority, State};
use ferroflux_wire::proto::job_list::{JobConstraint, JobInfo};
use rustc_hash::FxHashMap;

use super::counts::JobCounts;

/// A job's place in listings (RFC 43).
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum SortKey {
    Pending(Reverse<Priority>, JobId),
    Running(Reverse<Timestamp>, Reverse<JobId>),
}

impl SortKey {
    const FIRST_RUNNING: SortKey = SortKey::Running(Reverse(Timestamp::MAX), Reverse(JobId::ANY));

    /// A job has none before it is validated, and once it is inactive.
    fn of(id: JobId, job: &JobRecord) -> Option<SortKey> {
        if matches!(job.state(), State::New | State::Inactive) {
            return None;
        }
        // A job that was canceled while it waited is in CLEANUP with no attempt.
        Some(match job.attempt().map(|attempt| attempt.t_run).or(job.t_cleanup()) {
            Some(left_queue) => SortKey::Running(Reverse(left_queue), Reverse(id)),
            None => SortKey::Pending(Reverse(job.priority().unwrap_or_default()), id),
        })
    }

    fn id(self) -> JobId {
        let (SortKey::Pending(_, id) | SortKey::Running(_, Reverse(id))) = self;
        id
    }
}

fn queue_of(job: &JobRecord) -> Option<&str> {
    job.request()?.demand.queue.as_deref()
}

#[derive(Default)]
pub struct ActiveJobs {
    jobs: FxHashMap<JobId, Box<JobRecord>>,
    order: BTreeMap<SortKey, UserId>,
    counts: JobCounts,
}

impl ActiveJobs {
    pub fn contains(&self, id: JobId) -> bool {
        self.jobs.contains_key(&id)
    }

    /// The job as listings show it.
    pub fn info(&self, id: JobId) -> Option<JobInfo> {
        Some(JobInfo::of(id, self.jobs.get(&id)?))
    }

    pub fn annotate(&mut self, id: JobId, annotations: Arc<Object>) {
        if let Some(job) = self.jobs.get_mut(&id) {
            job.set_annotations(annotations);
        }
    }

    pub fn counts(&self) -> &JobCounts {
        &self.counts
    }

    /// Recomputes the order and the counts.
    pub fn check_invariants(&self) -> Result<(), String> {
        let mut fresh = ActiveJobs::default();
        for (&id, job) in &self.jobs {
            fresh.insert(id, JobRecord::clone(job));
        }
        if fresh.order != self.order {
            return Err("the order of the active jobs does not match their records".into());
        }
        if fresh.counts.all != self.counts.all {
            return Err(format!(
                "the active jobs count as {:?}, but are {:?}",
                self.counts.all, fresh.counts.all
            ));
        }
        Ok(())
    }

    /// Adds a job that is not there yet.
    pub fn insert(&mut self, id: JobId, job: JobRecord) {
        self.order.extend(SortKey::of(id, &job).map(|key| (key, job.userid())));
        self.counts.adjust(queue_of(&job), job.state(), None, 1);
        self.jobs.insert(id, Box::new(job));
    }

    pub fn remove(&mut self, id: JobId) -> Option<Box<JobRecord>> {
        let job = self.jobs.remove(&id)?;
        if let Some(key) = SortKey::of(id, &job) {
            self.order.remove(&key);
        }
        self.counts.adjust(queue_of(&job), job.state(), None, -1);
        Some(job)
    }

    /// Applies the event that has `index` in the job's eventlog, and returns the job's state if it has changed.
    pub fn apply(&mut self, id: JobId, index: u32, event: &JobEvent, detail: Detail) -> Option<State> {
        let job = if index == 0 {
            self.jobs.entry(id).or_default()
        } else {
            self.jobs.get_mut(&id)?
        };
        if index < job.event_count() {
            // The event was in the eventlog when that was loaded. Its usage may not have been stored by then.
            if matches!(detail, Detail::Usage(_)) {
                job.learn(detail);
            }
            return None;
        }
        let (old_key, old_state) = (SortKey::of(id, job), job.state());
        self.counts.adjust(queue_of(job), old_state, None, -1);
        let transition = job.apply(event);
        job.learn(detail);
        self.counts.adjust(queue_of(job), job.state(), None, 1);
        let key = SortKey::of(id, job);
        if key != old_key {
            if let Some(old_key) = old_key {
                self.order.remove(&old_key);
            }
            self.order.extend(key.map(|key| (key, job.userid())));
        }
        transition.entered()
    }

    /// The jobs whose state and user allow them to match `constraint`, in order.
    pub fn candidates(&self, constraint: &JobConstraint) -> impl Iterator<Item = JobId> {
        let wants = |group: fn(State) -> bool| {
            State::ALL
                .into_iter()
                .any(|state| group(state) && constraint.may_match(state, None))
        };
        let pending = wants(State::is_pending).then(|| self.order.range(..SortKey::FIRST_RUNNING));
        let running = wants(State::is_running).then(|| self.order.range(SortKey::FIRST_RUNNING..));
        let user = constraint.sole_user();
        let jobs = pending.into_iter().chain(running).flatten();
        jobs.filter(move |&(_, &owner)| user.is_none_or(|user| user == owner))
            .map(|(key, _)| key.id())
    }
}

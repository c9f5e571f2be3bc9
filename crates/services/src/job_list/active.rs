// SPDX-License-Identifier: MPL-2.0
//! The active jobs: by id, in the order of listings, and counted.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use ferroflux_format::{JobId, Timestamp, UserId};
use ferroflux_job::{JobEvent, Priority, State};
use ferroflux_wire::proto::job_list::JobConstraint;
use ferroflux_wire::proto::job_manager::Detail;
use rustc_hash::FxHashMap;

use super::job::Job;
use super::tally::Tally;

/// A job's place in listings (RFC 43).
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Place {
    Pending(Reverse<Priority>, JobId),
    Running(Reverse<Timestamp>, Reverse<JobId>),
}

impl Place {
    const FIRST_RUNNING: Place = Place::Running(Reverse(Timestamp::MAX), Reverse(JobId::ANY));

    /// A job has none before it is validated, and once it is inactive.
    fn of(id: JobId, job: &Job) -> Option<Place> {
        match job.left_queue() {
            _ if matches!(job.fold.state, State::New | State::Inactive) => None,
            Some(time) => Some(Place::Running(Reverse(time), Reverse(id))),
            None => Some(Place::Pending(Reverse(job.fold.priority), id)),
        }
    }

    fn id(self) -> JobId {
        let (Place::Pending(_, id) | Place::Running(_, Reverse(id))) = self;
        id
    }
}

#[derive(Default)]
pub struct ActiveJobs {
    jobs: FxHashMap<JobId, Box<Job>>,
    order: BTreeMap<Place, UserId>,
    tally: Tally,
}

impl ActiveJobs {
    pub fn get(&self, id: JobId) -> Option<&Job> {
        self.jobs.get(&id).map(|job| &**job)
    }

    /// For a change that moves the job neither in the order nor in the counts.
    pub fn get_mut(&mut self, id: JobId) -> Option<&mut Job> {
        self.jobs.get_mut(&id).map(|job| &mut **job)
    }

    pub fn tally(&self) -> &Tally {
        &self.tally
    }

    /// Adds a job that is not there yet.
    pub fn insert(&mut self, id: JobId, job: Job) {
        self.order.extend(Place::of(id, &job).map(|place| (place, job.fold.userid)));
        self.tally.adjust(job.queue(), job.fold.state, None, 1);
        self.jobs.insert(id, Box::new(job));
    }

    pub fn remove(&mut self, id: JobId) -> Option<Box<Job>> {
        let job = self.jobs.remove(&id)?;
        if let Some(place) = Place::of(id, &job) {
            self.order.remove(&place);
        }
        self.tally.adjust(job.queue(), job.fold.state, None, -1);
        Some(job)
    }

    /// Gives a job the event that has `index` in its eventlog, unless it has had it. Returns the job's state if it has
    /// changed.
    pub fn apply(&mut self, id: JobId, index: u32, event: &JobEvent, detail: Detail) -> Option<State> {
        let job = if index == 0 { self.jobs.entry(id).or_default() } else { self.jobs.get_mut(&id)? };
        if index < job.fold.events {
            return None;
        }
        let (old_place, old_state) = (Place::of(id, job), job.fold.state);
        self.tally.adjust(job.queue(), old_state, None, -1);
        job.learn(detail);
        job.apply(event);
        self.tally.adjust(job.queue(), job.fold.state, None, 1);
        let place = Place::of(id, job);
        if place != old_place {
            if let Some(old_place) = old_place {
                self.order.remove(&old_place);
            }
            self.order.extend(place.map(|place| (place, job.fold.userid)));
        }
        Some(job.fold.state).filter(|&state| state != old_state)
    }

    /// In order, the jobs that `constraint` can't rule out at a glance.
    pub fn candidates(&self, constraint: &JobConstraint) -> impl Iterator<Item = JobId> {
        let wants = |group: fn(State) -> bool| {
            State::ALL.into_iter().any(|state| group(state) && constraint.may_match(state, None))
        };
        let pending = wants(State::is_pending).then(|| self.order.range(..Place::FIRST_RUNNING));
        let running = wants(State::is_running).then(|| self.order.range(Place::FIRST_RUNNING..));
        let user = constraint.sole_user();
        let jobs = pending.into_iter().chain(running).flatten();
        jobs.filter(move |&(_, &owner)| user.is_none_or(|user| user == owner)).map(|(place, _)| place.id())
    }
}

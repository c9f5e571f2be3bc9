// SPDX-License-Identifier: MPL-2.0
//! Arrays: which jobs belong together, how far they have come, and which job has replaced which.
//!
//! The jobs of an array are ordinary jobs. Their events cost a constant time here, and other jobs cost nothing. Work
//! that visits all jobs of an array is done in slices, by [`steps::flush`].
//!
//! | File | Job |
//! |---|---|
//! | [`single`], [`members`], [`throttle`] | The state of one array |
//! | [`intake`], [`submissions`] | Adding and replacing jobs, and when an array is open |
//! | [`steps`] | Admitting jobs, canceling them for `max-fails`, and releasing dependents |
//! | [`lifetime`] | Which failures are due to the end of the instance |
//! | [`purged`] | How long an array is remembered after its jobs are purged |
//! | [`rows`] | The stored form, and the restart |
//! | [`topics`] | Requests |

mod intake;
mod lifetime;
mod members;
mod purged;
mod rows;
mod runs;
mod single;
mod steps;
mod submissions;
mod throttle;
mod topics;

use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet};

use ferroflux_format::{ArrayId, JobId, Timestamp, UserId};
use ferroflux_job::{Event, State};
use ferroflux_wire::proto::job_manager::{Hold, MemberStatus};
pub(super) use intake::place;
use lifetime::Lifetime;
use members::{Member, Progress, Slot};
pub(super) use rows::KEY;
use runs::RunMap;
use rustc_hash::FxHashMap;
pub(super) use single::Array;
pub(super) use steps::flush;
use submissions::{SubmissionId, Submissions};
pub(super) use topics::methods;

use super::check_count;
use super::history::{FurthestStage, History};
use super::jobs::{Job, JobChange, Jobs};

/// The size of an array besides its jobs, counted in jobs.
const ARRAY_OVERHEAD: u64 = 64;

#[derive(Default)]
pub(super) struct Arrays {
    by_id: BTreeMap<ArrayId, Array>,
    /// The array and the slot of every job that is or was in one. A replaced job keeps the slot that it has lost.
    places: RunMap<ArrayId>,
    /// The array that each submission has made.
    by_creator: BTreeMap<SubmissionId, ArrayId>,
    submissions: Submissions,
    /// Whether a timer is set to expire submissions.
    has_timer: bool,
    /// For each job in no array that has been replaced and is not purged, the job that replaced it.
    successors: BTreeMap<JobId, JobId>,
    /// For each active job that has replaced another, that other one. A roll-back puts it back.
    displaced: FxHashMap<JobId, Displaced>,
    /// The arrays whose headers the next transaction must store.
    unsaved: BTreeSet<ArrayId>,
    /// The arrays for which [`flush`] may have something to do.
    unreviewed: BTreeSet<ArrayId>,
    /// How much more may be remembered of purged arrays, counted in jobs. It is zero until they are first counted.
    room_for_purged: u64,
    /// For each user, the purged jobs of the arrays that still have a record. It is counted anew after a purge, on demand.
    purged_of_live_arrays: OnceCell<FxHashMap<UserId, u64>>,
    lifetime: Lifetime,
}

#[derive(Clone, Copy)]
enum Displaced {
    Member(Member),
    Alone(JobId),
}

impl Arrays {
    pub fn on_transition(&mut self, job: &Job, change: JobChange) {
        match change {
            JobChange::Added | JobChange::Posted(Event::Alloc { .. } | Event::Start, _) => self.follow(job),
            JobChange::Posted(_, transition)
                if transition.is_requeue()
                    || matches!(transition.entered(), Some(State::Cleanup | State::Inactive)) =>
            {
                self.follow(job);
            }
            JobChange::Retired if !self.displaced.is_empty() => _ = self.displaced.remove(&job.id()),
            JobChange::RolledBack => self.take_back(job),
            _ => {}
        }
    }

    fn follow(&mut self, job: &Job) {
        let Some(element) = job.element() else { return };
        let is_cut_off = self.lifetime.has_cut_off(job);
        let Some((array, slot)) = self.slot_mut(job.id()) else {
            return;
        };
        if array.follow(slot, job, is_cut_off) {
            self.unsaved.insert(element.array);
        }
        self.unreviewed.insert(element.array);
    }

    /// Follows a change of the time at which the instance is expected to end.
    pub fn set_instance_end(&mut self, end: Option<Timestamp>) {
        self.lifetime.set_end(end);
    }

    pub fn get(&self, id: ArrayId) -> Option<&Array> {
        self.by_id.get(&id)
    }

    /// The array that has or had a job, and the job that now has that job's index.
    pub fn locate(&self, id: JobId) -> Option<(ArrayId, &Array, Member)> {
        let (array_id, slot) = self.places.get(id.0)?;
        let array = self.by_id.get(&array_id)?;
        Some((array_id, array, array.members.at(slot)))
    }

    /// The latest job in the place of `id`. It is `id` itself unless that has been replaced.
    pub fn latest(&self, mut id: JobId) -> JobId {
        while let Some(&successor) = self.successors.get(&id) {
            id = successor;
        }
        self.locate(id).map_or(id, |(_, _, member)| member.id)
    }

    /// How a job ended and how far it came, if an array still has it. This outlasts a purge of the job.
    pub fn end_of(&self, id: JobId) -> Option<(MemberStatus, FurthestStage)> {
        let (_, _, member) = self.locate(id)?;
        let Progress(status, reach) = member.progress;
        (member.id == id && !status.is_active()).then_some((status, reach))
    }

    /// The hold of a job that waits for its turn under `max-running`.
    pub fn hold(&self, job: &Job) -> Option<Hold> {
        let throttle = self.by_id.get(&job.element()?.array)?.throttle()?;
        (!throttle.is_admitted(job.id())).then(|| Hold::ArrayLimit(throttle.limit()))
    }

    /// Tells the throttle of a job's array whether the job `is_ready` to ask for resources, apart from that throttle.
    pub fn review(&mut self, job: &Job, is_ready: bool) {
        if let Some(element) = job.element()
            && let Some(array) = self.by_id.get_mut(&element.array)
        {
            array.review(job, is_ready);
            if array.can_admit() {
                self.unreviewed.insert(element.array);
            }
        }
    }

    /// Adds an array that has no jobs yet, or gives an array a newer header during a restart.
    fn put(&mut self, id: ArrayId, header: single::Header) {
        self.by_creator.insert((header.userid, header.creator), id);
        match self.by_id.get_mut(&id) {
            Some(array) => array.header = header,
            None => _ = self.by_id.insert(id, Array::new(header)),
        }
    }

    /// Removes an array. The caller removes its jobs from `places`.
    fn remove(&mut self, id: ArrayId) {
        if let Some(Array { header, .. }) = self.by_id.remove(&id) {
            self.by_creator.remove(&(header.userid, header.creator));
        }
    }

    /// The array that has or had a job, and the job's slot.
    fn slot_mut(&mut self, id: JobId) -> Option<(&mut Array, Slot)> {
        let (array, slot) = self.places.get(id.0)?;
        Some((self.by_id.get_mut(&array)?, slot))
    }

    /// An array whose header the caller is about to change.
    fn change(&mut self, id: ArrayId) -> Option<&mut Array> {
        self.unsaved.insert(id);
        self.unreviewed.insert(id);
        self.by_id.get_mut(&id)
    }

    /// The size of all arrays, counted in jobs.
    pub fn size(&self) -> usize {
        self.places.len() + self.by_id.len() * ARRAY_OVERHEAD as usize
    }

    pub fn check_invariants(&self, jobs: &Jobs, history: &History) -> Result<(), String> {
        let mut records = BTreeMap::<ArrayId, u64>::new();
        for (id, array, _) in self.places.iter() {
            let has_record = jobs.get(JobId(id)).is_some() || history.get(JobId(id)).is_some();
            *records.entry(array).or_default() += u64::from(has_record);
        }
        let kept: BTreeMap<_, _> = self.by_id.iter().map(|(&id, array)| (id, array.records)).collect();
        check_count("the records of arrays", kept, records)?;
        for (&id, array) in &self.by_id {
            self.check_array(id, array, jobs, history)
                .map_err(|fault| format!("array {id}: {fault}"))?;
        }
        for job in jobs.iter().filter(|job| job.state() != State::Inactive) {
            let expected = job.element().map(|element| (element.array, element.index, job.id()));
            let found = self
                .locate(job.id())
                .map(|(array, _, member)| (array, member.index, member.id));
            check_count("the place of an active job", found, expected)?;
        }
        Ok(())
    }

    fn check_array(&self, id: ArrayId, array: &Array, jobs: &Jobs, history: &History) -> Result<(), String> {
        array.members.check_invariants()?;
        for member in array.members.all() {
            let progress = match (jobs.get(member.id), history.get(member.id)) {
                (Some(job), _) => Progress::of(job),
                (_, Some(end)) => Progress::ended(end.reach, &end.outcome),
                _ if member.status().is_active() => return Err(format!("job {} is not in the table", member.id)),
                _ => continue,
            };
            check_count("the progress of a job", member.progress, progress)?;
        }
        let limit = array.throttle().map(|throttle| throttle.limit());
        check_count("max-running", limit, array.header.bounds.max_running)?;
        if let Some(throttle) = array.throttle() {
            if let Some(ended) = throttle
                .jobs()
                .find(|&job| self.end_of(job).is_some() || jobs.get(job).is_none())
            {
                return Err(format!("job {ended} has ended, and the throttle still lists it"));
            }
            let mut running = array
                .members
                .all()
                .iter()
                .filter(|member| member.status() == MemberStatus::Running);
            if let Some(member) = running.find(|member| !throttle.is_admitted(member.id)) {
                return Err(format!("job {} runs, and the throttle does not count it", member.id));
            }
        }
        if (array.can_admit() || array.has_unvisited()) && !self.unreviewed.contains(&id) {
            return Err("it has work left that nothing will do".into());
        }
        Ok(())
    }

    /// Whether a job that has no request for resources will get one without a further event of its own.
    pub fn will_review(&self, job: &Job) -> bool {
        let array = job.element().and_then(|element| self.get(element.array));
        array.is_some_and(|array| {
            array.has_unvisited() || array.throttle().is_some_and(|throttle| throttle.is_waiting(job.id()))
        })
    }
}

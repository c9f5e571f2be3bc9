// SPDX-License-Identifier: MPL-2.0
//! The state of one array.

use std::collections::BTreeSet;

use ferroflux_format::{ArrayId, JobId, Timestamp, UserId};
use ferroflux_job::{ArrayBounds, Priority, State};
use ferroflux_wire::proto::job_manager::{ArrayInfo, MemberStatus, SubmissionKey};
use serde::{Deserialize, Serialize};

use super::members::{Counts, Member, Members, Progress, Slot};
use super::throttle::Throttle;
use crate::job_manager::jobs::Job;

/// A longer name is cut, since a header is stored again at each failure and outlasts a purge.
const MOST_NAME_BYTES: usize = 256;

/// The facts about an array that its jobs do not tell. They are stored whenever they change.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Header {
    pub userid: UserId,
    pub name: String,
    /// The submission that made it.
    pub creator: SubmissionKey,
    pub bounds: ArrayBounds,
    /// The submissions that are adding jobs to it.
    pub open: BTreeSet<SubmissionKey>,
    /// Whether its whole sweep was submitted and accepted.
    pub is_complete: bool,
    /// The failures that count towards `max-fails`: those since it was last resumed or rerun.
    pub failures: u64,
    pub t_submit: Timestamp,
    pub t_run: Option<Timestamp>,
    /// When the latest of its jobs ended.
    pub t_last_end: Timestamp,
}

impl Header {
    pub fn new(userid: UserId, creator: SubmissionKey, name: String, t_submit: Timestamp) -> Header {
        Header {
            userid,
            name: name[..name.floor_char_boundary(MOST_NAME_BYTES)].to_owned(),
            creator,
            bounds: ArrayBounds::default(),
            open: BTreeSet::new(),
            is_complete: false,
            failures: 0,
            t_submit,
            t_run: None,
            t_last_end: t_submit,
        }
    }
}

/// How fast an array's jobs have run, since it was last without an active job or the job manager started.
struct Pace {
    since: Timestamp,
    ended: u64,
    /// The sum of the run times of those that ended.
    seconds: f64,
}

pub struct Array {
    pub(super) header: Header,
    pub(super) members: Members,
    /// How many of its jobs, replaced ones included, are not purged.
    pub(super) records: u64,
    /// How many jobs have lost their index to another. They keep their places.
    pub(super) replaced: u64,
    throttle: Option<Throttle>,
    /// Whether its active jobs are being canceled for `max-fails`, or have been.
    is_canceling: bool,
    /// The slot from which its active jobs are yet to be visited, to cancel them or to apply a new `max-running`.
    unvisited: Option<usize>,
    pace: Option<Pace>,
}

impl Array {
    pub(super) fn new(header: Header) -> Array {
        let throttle = header.bounds.max_running;
        Array {
            header,
            members: Members::default(),
            records: 0,
            replaced: 0,
            throttle: throttle.map(|limit| Throttle::new(limit, std::iter::empty())),
            is_canceling: false,
            unvisited: None,
            pace: None,
        }
    }

    pub fn userid(&self) -> UserId {
        self.header.userid
    }

    pub fn counts(&self) -> &Counts {
        self.members.counts()
    }

    pub fn member(&self, index: u32) -> Option<Member> {
        self.members.with_index(index)
    }

    pub fn is_open(&self) -> bool {
        !self.header.open.is_empty()
    }

    pub fn is_complete(&self) -> bool {
        self.header.is_complete
    }

    /// Whether it has an active job, or may get one.
    pub fn is_active(&self) -> bool {
        self.is_open() || self.counts().tallies.active() > 0
    }

    pub(super) fn has_given_up(&self) -> bool {
        let jobs = (!self.is_open()).then(|| self.counts().tallies.total());
        let bound = self.header.bounds.max_fails;
        bound.is_some_and(|bound| bound.is_exceeded(self.header.failures, jobs))
    }

    pub(super) fn throttle(&self) -> Option<&Throttle> {
        self.throttle.as_ref()
    }

    pub(super) fn set_bounds(&mut self, bounds: ArrayBounds) {
        self.header.bounds = bounds;
        match (&mut self.throttle, bounds.max_running) {
            (None, None) => {}
            (Some(throttle), Some(limit)) if limit >= throttle.limit() => throttle.raise_limit(limit),
            // Only the running jobs keep their turn. The visit withdraws or makes the requests of the others.
            _ => {
                self.reset_throttle();
                self.unvisited = Some(0);
            }
        }
    }

    /// Makes a throttle for the present bound, in which only the running jobs are admitted and none waits.
    pub(super) fn reset_throttle(&mut self) {
        let running = self
            .members
            .all()
            .iter()
            .filter(|member| member.status() == MemberStatus::Running);
        let limit = self.header.bounds.max_running;
        self.throttle = limit.map(|limit| Throttle::new(limit, running.map(|member| member.id)));
    }

    /// Gives a new job its index. Returns its slot, and the job that had the index.
    pub(super) fn add(&mut self, member: Member) -> (Slot, Option<Member>) {
        let (slot, former) = self.members.put(member);
        self.records += 1;
        self.replaced += u64::from(former.is_some());
        if self.is_canceling {
            self.unvisited = Some(self.unvisited.unwrap_or(usize::MAX).min(slot as usize));
        }
        (slot, former)
    }

    /// Undoes [`Array::add`]. Jobs are taken back in the reverse of the order in which they were added.
    pub(super) fn take_back(&mut self, job: &Job, former: Option<Member>) {
        match former {
            Some(former) => _ = self.members.put(former),
            None => self.members.pop(),
        }
        self.records -= 1;
        self.replaced -= u64::from(former.is_some());
        if Progress::of(job).is_failure() {
            self.header.failures = self.header.failures.saturating_sub(1);
        }
        if let Some(throttle) = &mut self.throttle {
            throttle.remove(job.id());
        }
    }

    /// Brings the array up to date with one of its jobs. Returns whether the header has changed. The failure of a job
    /// that `is_cut_off` by the instance's end does not count towards `max-fails`.
    pub(super) fn follow(&mut self, slot: Slot, job: &Job, is_cut_off: bool) -> bool {
        let progress = Progress::of(job);
        self.members.set_progress(slot, progress);
        let mut has_changed = false;
        if progress.0 == MemberStatus::Running
            && let Some(attempt) = job.attempt()
        {
            has_changed = self.header.t_run.is_none();
            self.header.t_run.get_or_insert(attempt.t_run);
            self.pace.get_or_insert(Pace {
                since: attempt.t_run,
                ended: 0,
                seconds: 0.0,
            });
        }
        if let Some(throttle) = &mut self.throttle {
            match progress.0 {
                MemberStatus::Running => throttle.admit(job.id()),
                _ => throttle.remove(job.id()),
            }
        }
        if let Some(end) = job.t_inactive() {
            self.header.t_last_end = end;
            if progress.is_failure() && !is_cut_off {
                self.header.failures += 1;
                has_changed = true;
            }
            if let (Some(pace), Some(attempt)) = (&mut self.pace, job.attempt()) {
                pace.ended += 1;
                pace.seconds += end.since(attempt.t_run).as_secs_f64();
            }
            if !self.is_active() {
                self.pace = None;
            }
        }
        has_changed
    }

    /// Makes a pending job wait for its turn if nothing else holds it back, and otherwise takes its turn away.
    pub(super) fn review(&mut self, job: &Job, is_ready: bool) {
        let Some(throttle) = &mut self.throttle else { return };
        if is_ready {
            throttle.enqueue(job.id(), job.priority().unwrap_or(Priority::HELD));
        } else if job.state() < State::Run {
            throttle.remove(job.id());
        }
    }

    /// Begins to cancel the active jobs if there have been too many failures. Returns whether they are being canceled.
    pub(super) fn judge_failures(&mut self) -> bool {
        let has_given_up = self.has_given_up();
        if has_given_up && !self.is_canceling {
            self.unvisited = Some(0);
        }
        self.is_canceling = has_given_up;
        has_given_up
    }

    pub(super) fn has_unvisited(&self) -> bool {
        self.unvisited.is_some()
    }

    /// Takes up to `most` of the active jobs that are yet to be visited.
    pub(super) fn take_unvisited(&mut self, most: usize) -> Vec<JobId> {
        let mut ids = Vec::new();
        let Some(first) = self.unvisited.take() else { return ids };
        for (slot, member) in self.members.all().iter().enumerate().skip(first) {
            if ids.len() == most {
                self.unvisited = Some(slot);
                break;
            }
            if member.status().is_active() {
                ids.push(member.id);
            }
        }
        ids
    }

    /// Whether a job waits although `max-running` has room for it. None is admitted during a visit, since a more urgent
    /// one may not be waiting yet.
    pub(super) fn can_admit(&self) -> bool {
        !self.is_canceling && !self.has_unvisited() && self.throttle().is_some_and(Throttle::can_admit)
    }

    /// Admits up to `most` jobs.
    pub(super) fn admit(&mut self, most: usize) -> Vec<JobId> {
        let can_admit = self.can_admit();
        match &mut self.throttle {
            Some(throttle) if can_admit => std::iter::from_fn(|| throttle.admit_next()).take(most).collect(),
            _ => Vec::new(),
        }
    }

    pub(super) fn info(&self, id: ArrayId, now: Timestamp) -> ArrayInfo {
        let header = &self.header;
        ArrayInfo {
            id,
            userid: header.userid,
            name: header.name.clone(),
            tallies: self.counts().tallies,
            bounds: header.bounds,
            is_open: self.is_open(),
            is_complete: header.is_complete,
            has_given_up: self.has_given_up(),
            t_submit: header.t_submit,
            t_run: header.t_run,
            t_inactive: (!self.is_active()).then_some(header.t_last_end),
            time_left: self.time_left(now),
        }
    }

    /// The work that is left, divided by the number of jobs that run at once. A running job is taken to be half done.
    fn time_left(&self, now: Timestamp) -> Option<f64> {
        let pace = self.pace.as_ref().filter(|pace| pace.ended > 0 && self.is_active())?;
        let (pending, running) = (
            self.counts().tallies.pending as f64,
            self.counts().tallies.running as f64,
        );
        let work = (pending + running / 2.0) * pace.seconds / pace.ended as f64;
        // Short jobs may happen not to run at this moment, so the average so far is a lower bound.
        let at_once = running.max(pace.seconds / now.since(pace.since).as_secs_f64());
        Some(work / at_once).filter(|seconds| seconds.is_finite())
    }
}

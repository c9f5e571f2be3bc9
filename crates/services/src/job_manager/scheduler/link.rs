// SPDX-License-Identifier: MPL-2.0
//! The state of the link to the scheduler: each job's request, and the messages that are yet to be sent.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use ferroflux_format::{JobId, Rank, Timestamp, UserId};
use ferroflux_job::{AttemptId, Priority, State};
use ferroflux_resource::ResourceSet;
use ferroflux_wire::Sender;
use ferroflux_wire::proto::job_manager::Hold;
use ferroflux_wire::proto::sched::{Alloc, Cleanup, Free, Restriction, SchedChange};
use rustc_hash::FxHashMap;

use crate::job_manager::jobs::{Arrival, Job, JobChange, Jobs};
use crate::job_manager::{check_count, faults, node_health};

/// The table of requests is not shrunk while it is this small.
const KEPT_CAPACITY: usize = 1 << 14;

/// Where a job's request for resources stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AllocState {
    /// It waits in the job manager's queue, at this priority.
    Queued(Priority),
    /// The scheduler has it, at this priority.
    Open(Priority),
    /// The scheduler has been told to drop it, and has not answered.
    Withdrawn,
}

/// Requests are made in this order.
type Position = (Reverse<Priority>, Arrival);

fn position(job: &Job, priority: Priority) -> Position {
    (Reverse(priority), job.arrival())
}

/// The mode that a scheduler chose when it became ready.
#[derive(Clone, Copy)]
pub struct SchedulerMode {
    /// How many requests it may have at once.
    pub limit: Option<usize>,
    pub is_built_in: bool,
}

#[derive(Default)]
pub struct SchedulerLink {
    /// The sender of the hello.
    sender: Option<Sender>,
    /// Whether it can take back some of a job's ranks before the others.
    partial_ok: bool,
    mode: Option<SchedulerMode>,
    /// It goes up with each new scheduler, so that a late answer from the old one can be dropped.
    generation: u64,
    requests: FxHashMap<JobId, AllocState>,
    /// The requests that are `Queued`.
    queue: BTreeSet<Position>,
    /// The requests that are `Open`, if their number is limited.
    open: BTreeSet<Position>,
    outbox: Vec<SchedChange>,
    /// Whether a part of the outbox has been taken and not sent, because its jobspecs are being read.
    is_sending: bool,
    /// The last `CleanupTime` that it was sent.
    cleanup_time: Duration,
    /// Jobs that were submitted by then were accepted under another configuration, or by an earlier job manager.
    readmit_until: Timestamp,
    /// The restrictions that hold, which each new scheduler is told of before any request.
    restrictions: BTreeMap<(UserId, Rank), Restriction>,
}

impl SchedulerLink {
    pub fn on_transition(&mut self, job: &Job, change: JobChange) {
        if let JobChange::Updated(former) = change
            && former.demand != *job.demand()
        {
            self.withdraw(job);
        }
    }

    pub fn is(&self, sender: &Sender) -> bool {
        self.sender.as_ref() == Some(sender)
    }

    pub fn is_ready(&self) -> bool {
        self.mode.is_some()
    }

    pub fn is_built_in(&self) -> bool {
        self.mode.is_some_and(|mode| mode.is_built_in)
    }

    fn limit(&self) -> Option<usize> {
        self.mode?.limit
    }

    /// Whether some of a job's ranks can be freed before the others. They can while no scheduler is ready, since the
    /// next one learns at its hello what is still held.
    pub fn takes_partial_release(&self) -> bool {
        self.partial_ok || !self.is_ready()
    }

    /// The id by which the scheduler knows a job's present attempt.
    pub fn name_of(&self, job: &Job) -> AttemptId {
        if self.is_built_in() {
            job.attempt_id()
        } else {
            AttemptId::first(job.id())
        }
    }

    pub fn generation(&self) -> u64 {
        self.generation
    }

    pub fn queued(&self) -> usize {
        self.queue.len()
    }

    /// How many requests are open or withdrawn.
    pub fn unanswered(&self) -> usize {
        self.requests.len() - self.queue.len()
    }

    pub fn has_request(&self, id: JobId) -> bool {
        self.requests.contains_key(&id)
    }

    pub fn is_open(&self, id: JobId) -> bool {
        matches!(self.requests.get(&id), Some(AllocState::Open(_)))
    }

    /// Why the request of a job that is not on hold is still in the job manager's queue, if it is.
    pub fn why_unsent(&self, id: JobId) -> Option<Hold> {
        match self.requests.get(&id)? {
            AllocState::Queued(_) if !self.is_ready() => Some(Hold::NoScheduler),
            AllocState::Queued(_) if self.limit().is_some() => Some(Hold::SchedulerFull),
            _ => None,
        }
    }

    /// Marks the jobs that were submitted by `time` as accepted already. If one no longer fits, the scheduler keeps it
    /// waiting and does not deny it.
    pub fn readmit_until(&mut self, time: Timestamp) {
        self.readmit_until = time;
    }

    pub(super) fn on_hello(&mut self, sender: Sender, partial_ok: bool) {
        self.sender = Some(sender);
        self.partial_ok = partial_ok;
    }

    pub(super) fn on_ready(&mut self, sender: Sender, mode: SchedulerMode) {
        self.sender = Some(sender);
        self.mode = Some(mode);
        if mode.is_built_in {
            self.outbox
                .extend(self.restrictions.values().copied().map(SchedChange::Restrict));
        }
    }

    /// Forgets the scheduler, and returns the jobs whose requests it had not answered.
    pub(super) fn forget(&mut self) -> Vec<JobId> {
        let SchedulerLink {
            mut requests,
            queue,
            generation,
            readmit_until,
            restrictions,
            ..
        } = mem::take(self);
        let unanswered = requests.extract_if(|_, state| !matches!(state, AllocState::Queued(_)));
        let mut ids: Vec<_> = unanswered.map(|(id, _)| id).collect();
        ids.sort_unstable();
        *self = SchedulerLink {
            requests,
            queue,
            generation: generation + 1,
            readmit_until,
            restrictions,
            ..Default::default()
        };
        ids
    }

    /// Queues, reorders or withdraws a job's request, so that the scheduler has one exactly if it `is_wanted`.
    pub fn review(&mut self, job: &Job, is_wanted: bool) {
        let (id, priority) = (job.id(), job.priority().unwrap_or(Priority::HELD));
        match self.requests.get(&id).copied() {
            None if !is_wanted => {}
            None => {
                self.queue.insert(position(job, priority));
                self.requests.insert(id, AllocState::Queued(priority));
            }
            Some(AllocState::Queued(old)) => {
                self.queue.remove(&position(job, old));
                self.requests.remove(&id);
                self.review(job, is_wanted);
            }
            Some(AllocState::Open(_)) if !is_wanted => self.withdraw(job),
            Some(AllocState::Open(old)) if old != priority => {
                if self.open.remove(&position(job, old)) {
                    self.open.insert(position(job, priority));
                }
                self.outbox.push(SchedChange::Prioritize(job.attempt_id(), priority));
                self.requests.insert(id, AllocState::Open(priority));
            }
            Some(AllocState::Open(_) | AllocState::Withdrawn) => {}
        }
    }

    /// Takes a job's request back from the scheduler. It is made again after the answer, if it is wanted then.
    fn withdraw(&mut self, job: &Job) {
        if let Some(state) = self.requests.get_mut(&job.id())
            && let AllocState::Open(priority) = *state
        {
            *state = AllocState::Withdrawn;
            self.open.remove(&position(job, priority));
            self.outbox.push(SchedChange::Cancel(job.attempt_id()));
        }
    }

    /// Ends a request that the scheduler has answered, and returns how it stood. Returns `None` if it had none.
    pub(super) fn close(&mut self, job: &Job) -> Option<AllocState> {
        let state = *self.requests.get(&job.id())?;
        match state {
            AllocState::Queued(_) => return None,
            AllocState::Open(priority) => _ = self.open.remove(&position(job, priority)),
            AllocState::Withdrawn => {}
        }
        // A hash map keeps its memory, which after a large backlog is many megabytes.
        if self.requests.capacity() > KEPT_CAPACITY.max(8 * self.requests.len()) {
            self.requests.shrink_to(2 * self.requests.len());
        }
        self.requests.remove(&job.id())
    }

    /// Puts the most urgent queued request in the outbox, if the scheduler takes one more, and returns its job.
    pub(super) fn open_next<'a>(&mut self, jobs: &'a Jobs) -> Option<&'a Job> {
        let limit = self.mode?.limit;
        if limit.is_some_and(|limit| self.unanswered() >= limit) {
            return None;
        }
        let position = self.queue.pop_first()?;
        let (Reverse(priority), (t_submit, id)) = position;
        let job = &jobs[id];
        self.requests.insert(id, AllocState::Open(priority));
        if limit.is_some() {
            self.open.insert(position);
        }
        self.outbox.push(SchedChange::Alloc(Alloc {
            id: job.attempt_id(),
            priority,
            userid: job.userid(),
            t_submit,
            jobspec: job.demand().clone(),
            readmit: t_submit <= self.readmit_until,
            bank: job.summary().bank.clone(),
            estimate: None,
            avoid: node_health::ranks_to_avoid(&faults::blamed_on_nodes(job)),
            last_resort: faults::ranks_of_last_failures(job),
        }));
        Some(job)
    }

    /// Withdraws the open requests that keep more urgent ones from a scheduler with a limit.
    pub(super) fn make_room(&mut self, jobs: &Jobs) {
        if self.open.is_empty() {
            return;
        }
        // Each request that is withdrawn already will make room for one from the head of the queue. Of the rest, the
        // most urgent queued one is compared with the least urgent open one, and so on.
        let withdrawn = self.unanswered() - self.open.len();
        let pairs = self.queue.iter().skip(withdrawn).zip(self.open.iter().rev());
        let outranked: Vec<_> = pairs
            .take_while(|(queued, open)| queued < open)
            .map(|(_, (_, (_, id)))| *id)
            .collect();
        for id in outranked {
            self.withdraw(&jobs[id]);
        }
    }

    /// Returns resources to the scheduler. If none has said hello, nothing is sent, since the next hello will not list
    /// them.
    pub fn free(&mut self, id: AttemptId, resources: Arc<ResourceSet>, last: bool) {
        if self.sender.is_some() {
            let resources = if resources.scheduling.is_some() {
                resources.without_scheduling().into()
            } else {
                resources
            };
            self.outbox.push(SchedChange::Free(Free {
                id,
                resources: Some(resources),
                last,
            }));
        }
    }

    /// Says when the ranks that a job has left are expected back. RFC 27 has no way to tell an outside scheduler.
    pub fn expect(&mut self, cleanup: Cleanup) {
        if self.is_built_in() {
            self.outbox.push(SchedChange::Cleanup(cleanup));
        }
    }

    /// Limits how many more of a user's jobs a node gets. RFC 27 has no way to tell an outside scheduler.
    pub fn restrict(&mut self, restriction: Restriction) {
        let key = (restriction.userid, restriction.rank);
        if restriction.jobs.is_some() {
            self.restrictions.insert(key, restriction);
        } else {
            self.restrictions.remove(&key);
        }
        if self.is_built_in() {
            self.outbox.push(SchedChange::Restrict(restriction));
        }
    }

    /// Says how long the resources of any job are expected to stay in use after its end, if that has changed.
    pub(super) fn expect_cleanup_time(&mut self, time: Duration) {
        if self.is_built_in() && self.cleanup_time != time {
            self.cleanup_time = time;
            self.outbox.push(SchedChange::CleanupTime(time));
        }
    }

    /// Takes up to `most` messages from the outbox. It gives no more until [`SchedulerLink::end_sending`].
    pub(super) fn begin_sending(&mut self, most: usize) -> Option<Vec<SchedChange>> {
        if self.outbox.is_empty() || self.is_sending {
            return None;
        }
        self.is_sending = true;
        let rest = self.outbox.split_off(most.min(self.outbox.len()));
        Some(mem::replace(&mut self.outbox, rest))
    }

    pub(super) fn end_sending(&mut self) {
        self.is_sending = false;
    }

    pub fn check_invariants(&self, jobs: &Jobs) -> Result<(), String> {
        let (mut queue, mut open) = (BTreeSet::new(), BTreeSet::new());
        for (&id, &state) in &self.requests {
            let job = jobs
                .get(id)
                .ok_or_else(|| format!("job {id} has a request, and is not active"))?;
            match state {
                AllocState::Withdrawn => {}
                _ if job.state() != State::Sched => return Err(format!("job {id} is {state:?} in {}", job.state())),
                AllocState::Queued(priority) => _ = queue.insert(position(job, priority)),
                AllocState::Open(priority) => open.extend(self.limit().map(|_| position(job, priority))),
            }
        }
        check_count("queued requests", &self.queue, &queue)?;
        check_count("open requests", &self.open, &open)
    }
}

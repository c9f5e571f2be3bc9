// SPDX-License-Identifier: MPL-2.0
//! The job manager's side of the allocation protocol (RFC 27).
//!
//! [`JobManager::review_request`] compares what a job wants with what the scheduler has been told, and makes up the
//! difference. All that there is to tell goes through one outbox, in order: as a batch to the built-in scheduler, and
//! as the RFC's separate requests to any other.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use ferroflux_format::{JobId, Timestamp};
use ferroflux_job::{Event, Exception, Object, Priority, State};
use ferroflux_jobspec::policy::Size;
use ferroflux_resource::ResourceSet;
use ferroflux_service::{Access, Caller};
use ferroflux_wire::proto::job_manager::{Detail, QueueDepth, ReadyMode, SchedHello, SchedReady};
use ferroflux_wire::proto::kvs::{Op, Read};
use ferroflux_wire::proto::log::Level;
use ferroflux_wire::proto::sched::{
    Alloc, AllocWhole, Answer, Batch, Cancel, Change, Cleanup, Free, Prioritize, Verdict,
};
use ferroflux_wire::{Error, Json, Sender};

use super::hooks::Kind;
use super::job::Arrival;
use super::{Cx, JobManager, Topics, record};

/// Where a job's request for resources stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Request {
    None,
    /// It waits in the job manager's queue, at this priority.
    Queued(Priority),
    /// The scheduler has it, at this priority.
    Open(Priority),
    /// The scheduler has been told to drop it, and has not answered.
    Withdrawn,
}

/// Requests are made in this order.
type Place = (Reverse<Priority>, Arrival);

/// What a scheduler said when it became ready.
#[derive(Clone, Copy)]
struct Terms {
    limit: Option<usize>,
    built_in: bool,
}

#[derive(Default)]
pub(super) struct Scheduler {
    /// Who said hello.
    sender: Option<Sender>,
    /// Whether it can take back some of a job's ranks before the others.
    pub partial_ok: bool,
    terms: Option<Terms>,
    /// Counts schedulers, so that what was meant for one does not reach the next.
    pub generation: u64,
    queue: BTreeSet<Place>,
    /// How many requests are open or withdrawn.
    unanswered: usize,
    /// The open requests, if their number is limited.
    open: BTreeSet<Place>,
    outbox: Vec<Change>,
    /// Whether a part of the outbox waits for its jobspecs.
    reading: bool,
    /// How long it believes that resources stay in use after a job's end.
    cleanup_time: Duration,
    /// Jobs that were submitted by then were accepted under another configuration, or by an earlier job manager.
    pub readmit_until: Timestamp,
}

impl Scheduler {
    pub fn is(&self, sender: &Sender) -> bool {
        self.sender.as_ref() == Some(sender)
    }

    pub fn is_ready(&self) -> bool {
        self.terms.is_some()
    }

    /// How many requests are queued here, and how many the scheduler has not answered.
    pub fn depths(&self) -> (usize, usize) {
        (self.queue.len(), self.unanswered)
    }

    /// Gives resources back. A scheduler that is yet to say hello will not hear that they were ever taken.
    pub fn free(&mut self, id: JobId, resources: Arc<ResourceSet>, last: bool) {
        if self.sender.is_some() {
            let resources =
                if resources.scheduling.is_some() { resources.without_scheduling().into() } else { resources };
            self.outbox.push(Change::Free(Free {
                id: ferroflux_job::AttemptId::first(id),
                resources: Some(resources),
                last,
            }));
        }
    }

    /// Says when the ranks that a job has left are expected back. RFC 27 has no way to tell an outside scheduler.
    pub fn expect(&mut self, cleanup: Cleanup) {
        if self.is_built_in() {
            self.outbox.push(Change::Cleanup(cleanup));
        }
    }

    pub fn is_built_in(&self) -> bool {
        self.terms.is_some_and(|terms| terms.built_in)
    }

    fn is_limited(&self) -> bool {
        self.terms.is_some_and(|terms| terms.limit.is_some())
    }
}

pub(super) fn serve(topics: &mut Topics) {
    topics.defer(Access::Owner, JobManager::sched_hello);
    topics.query(Access::Owner, JobManager::sched_ready);
    topics.0.keyed::<AllocWhole>(|manager, answer, cx| manager.take_answers(answer.map(|answer| vec![answer]), cx));
    topics.0.keyed::<Batch>(|manager, batch, cx| manager.take_answers(batch.map(|batch| batch.answers), cx));
}

impl JobManager {
    fn sched_hello(&mut self, hello: SchedHello, caller: &Caller<SchedHello>, cx: &mut Cx) -> Result<(), Error> {
        self.forget_scheduler(cx);
        self.scheduler.sender = Some(caller.sender().clone());
        self.scheduler.partial_ok = hello.partial_ok;
        // The scheduler may look for each job's R in the KVS, so the last `alloc` event must have been committed.
        let (held, caller) = (self.leases.describe(hello.partial_ok), caller.clone());
        self.after_commit(move |_, cx| {
            held.into_iter().for_each(|job| cx.reply(&caller, job));
            cx.end(&caller);
        });
        Ok(())
    }

    fn sched_ready(
        &mut self,
        ready: SchedReady,
        caller: &Caller<SchedReady>,
        cx: &mut Cx,
    ) -> Result<QueueDepth, Error> {
        let limit = match (ready.mode, ready.limit) {
            (ReadyMode::Unlimited, _) => None,
            (ReadyMode::Limited, Some(limit @ 1..)) => Some(limit as usize),
            (ReadyMode::Limited, _) => return Err(Error::protocol("limited mode needs a limit of 1 or more")),
        };
        if self.scheduler.is_ready() {
            self.forget_scheduler(cx);
        }
        self.scheduler.sender = Some(caller.sender().clone());
        self.scheduler.terms = Some(Terms { limit, built_in: ready.demand_only });
        self.forecast_cleanups(cx);
        Ok(QueueDepth { count: self.scheduler.queue.len() })
    }

    /// Suspends scheduling. The requests that the scheduler had go back to the queue.
    pub(super) fn forget_scheduler(&mut self, cx: &mut Cx) {
        let Scheduler { queue, generation, unanswered, readmit_until, .. } = mem::take(&mut self.scheduler);
        self.scheduler = Scheduler { queue, generation: generation + 1, readmit_until, ..Scheduler::default() };
        if unanswered > 0 {
            for id in self.select(|job| matches!(job.request, Request::Open(_) | Request::Withdrawn)) {
                self.close_request(id);
                self.drop_scheduler_annotations(id);
                self.advance(id, cx);
            }
        }
    }

    /// Queues, reorders or withdraws a job's request, as its state, its priority and its queue call for.
    pub(super) fn review_request(&mut self, id: JobId) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        let (scheduler, priority) = (&mut self.scheduler, job.fold.priority);
        let wanted = job.fold.state == State::Sched
            && job.recorded
            && priority != Priority::HELD
            && self.queues.is_scheduling(job.demand.queue.as_deref());
        let place = |priority| (Reverse(priority), (job.fold.t_submit, id));
        match job.request {
            Request::None | Request::Queued(_) => {
                if let Request::Queued(old) = job.request {
                    scheduler.queue.remove(&place(old));
                }
                if wanted {
                    scheduler.queue.insert(place(priority));
                }
                job.request = if wanted { Request::Queued(priority) } else { Request::None };
            }
            Request::Open(_) if !wanted => self.withdraw_request(id),
            Request::Open(old) if old != priority => {
                if scheduler.open.remove(&place(old)) {
                    scheduler.open.insert(place(priority));
                }
                scheduler.outbox.push(Change::Prioritize(ferroflux_job::AttemptId::first(id), priority));
                job.request = Request::Open(priority);
            }
            Request::Open(_) | Request::Withdrawn => {}
        }
    }

    /// Reviews the request of every job, after a change to the queues.
    pub(super) fn review_requests(&mut self) {
        self.select(|job| job.fold.state == State::Sched).into_iter().for_each(|id| self.review_request(id));
    }

    /// Takes a job's request back from the scheduler. It is made again if the job still wants resources then.
    pub(super) fn withdraw_request(&mut self, id: JobId) {
        if let Some(job) = self.jobs.get_mut(&id)
            && let Request::Open(priority) = job.request
        {
            self.scheduler.open.remove(&(Reverse(priority), (job.fold.t_submit, id)));
            self.scheduler.outbox.push(Change::Cancel(ferroflux_job::AttemptId::first(id)));
            job.request = Request::Withdrawn;
        }
    }

    /// Ends a request that the scheduler had, and returns how it stood.
    fn close_request(&mut self, id: JobId) -> Option<Request> {
        let job = self.jobs.get_mut(&id).filter(|job| matches!(job.request, Request::Open(_) | Request::Withdrawn))?;
        if let Request::Open(priority) = job.request {
            self.scheduler.open.remove(&(Reverse(priority), (job.fold.t_submit, id)));
        }
        self.scheduler.unanswered = self.scheduler.unanswered.saturating_sub(1);
        Some(mem::replace(&mut job.request, Request::None))
    }

    /// Makes as many requests as the scheduler takes, and sends the outbox.
    pub(super) fn flush_scheduler(&mut self, cx: &mut Cx) {
        let Some(Terms { limit, built_in }) = self.scheduler.terms else { return };
        while limit.is_none_or(|limit| self.scheduler.unanswered < limit)
            && let Some(place) = self.scheduler.queue.pop_first()
        {
            self.open_request(place, cx);
        }
        self.make_room();
        let cleanup_time = self.cleanup_time();
        if built_in && mem::replace(&mut self.scheduler.cleanup_time, cleanup_time) != cleanup_time {
            self.scheduler.outbox.push(Change::CleanupTime(cleanup_time));
        }
        if self.scheduler.outbox.is_empty() || self.scheduler.reading {
            return;
        }
        if built_in {
            cx.send(Batch { changes: mem::take(&mut self.scheduler.outbox) });
        } else {
            self.send_separately(cx);
        }
    }

    fn open_request(&mut self, place: Place, cx: &Cx) {
        let (Reverse(priority), (t_submit, id)) = place;
        let Some(job) = self.jobs.get_mut(&id) else { return };
        job.request = Request::Open(priority);
        let readmit = t_submit <= self.scheduler.readmit_until;
        let alloc = Alloc {
            id: ferroflux_job::AttemptId::first(id),
            priority,
            userid: job.fold.userid,
            t_submit,
            jobspec: job.demand.clone(),
            readmit,
            bank: job.summary.bank.clone(),
            estimate: None,
            avoid: Default::default(),
        };
        self.scheduler.outbox.push(Change::Alloc(alloc));
        self.scheduler.unanswered += 1;
        if self.scheduler.is_limited() {
            self.scheduler.open.insert(place);
        }
        self.post_debug(id, "alloc-request", cx);
    }

    /// Withdraws open requests that keep more urgent ones from a scheduler with a limit.
    fn make_room(&mut self) {
        let Scheduler { queue, open, unanswered, .. } = &self.scheduler;
        let pairs = queue.iter().skip(unanswered - open.len()).zip(open.iter().rev());
        let outranked: Vec<_> = pairs.take_while(|(queued, open)| queued < open).map(|(_, (_, (_, id)))| *id).collect();
        outranked.into_iter().for_each(|id| self.withdraw_request(id));
    }

    /// Sends the start of the outbox as the requests of RFC 27, for which each job's whole jobspec must be read.
    fn send_separately(&mut self, cx: &mut Cx) {
        let count = self.scheduler.outbox.len().min(record::READ_SLICE);
        let changes: Vec<_> = self.scheduler.outbox.drain(..count).collect();
        let asking = |change: &Change| if let Change::Alloc(alloc) = change { Some(alloc.id.job) } else { None };
        let generation = self.scheduler.generation;
        self.scheduler.reading = true;
        record::read_jobspecs(changes.iter().filter_map(asking).collect(), cx, move |manager, jobspecs, cx| {
            if manager.scheduler.generation != generation {
                return;
            }
            manager.scheduler.reading = false;
            let (mut jobspecs, mut jobs) = (jobspecs.into_iter().map(|(_, jobspec)| jobspec), Vec::new());
            for change in changes {
                match change {
                    Change::Alloc(alloc) => {
                        match jobspecs.next().transpose().and_then(|text| record::from_json(&text.unwrap_or_default()))
                        {
                            Ok(jobspec) => cx.send(alloc.for_outside_scheduler(jobspec)),
                            Err(error) => manager.deny(alloc.id.job, error.to_string(), cx),
                        }
                    }
                    Change::Cancel(id) => cx.send(Cancel { id }),
                    Change::Prioritize(id, priority) => jobs.push((id.job, priority)),
                    Change::Free(free) => cx.send(free),
                    Change::Cleanup(_) | Change::CleanupTime(_) | Change::Restrict(_) => {}
                }
            }
            if !jobs.is_empty() {
                cx.send(Prioritize { jobs });
            }
        });
    }

    fn take_answers(&mut self, answers: Result<Vec<Answer>, Error>, cx: &mut Cx) {
        match answers {
            _ if !self.scheduler.is_ready() => {}
            Ok(answers) => answers.into_iter().for_each(|answer| self.take_answer(answer, cx)),
            Err(error) => {
                cx.log(Level::Warning, format_args!("scheduling is suspended: {error}"));
                self.forget_scheduler(cx);
            }
        }
    }

    fn take_answer(&mut self, Answer { id: attempt, verdict }: Answer, cx: &mut Cx) {
        let id = attempt.job;
        match verdict {
            Verdict::Success { resources: Some(resources), annotations } => self.grant(id, resources, annotations, cx),
            Verdict::Success { resources: None, annotations } => {
                let generation = self.scheduler.generation;
                cx.call(Read::all(id.kvs_key("R")), move |manager, stored, cx| {
                    if manager.scheduler.generation == generation {
                        let resources =
                            stored.and_then(|stored| record::resources_from_json(&stored.bytes)).map(Arc::new);
                        let success = |resources| Verdict::Success { resources: Some(resources), annotations };
                        let answer =
                            resources.map(|resources| vec![Answer { id: attempt, verdict: success(resources) }]);
                        manager.take_answers(answer.map_err(|error| error.context(format_args!("R of job {id}"))), cx);
                    }
                });
            }
            Verdict::Annotate(update) => {
                let waiting = self.jobs.get_mut(&id).filter(|job| matches!(job.request, Request::Open(_)));
                if waiting.is_some_and(|job| job.annotate(&update)) {
                    self.announce_annotations(id);
                }
            }
            Verdict::Deny(note) => self.deny(id, note.unwrap_or_default(), cx),
            Verdict::Cancel => {
                if self.close_request(id).is_some() {
                    self.drop_scheduler_annotations(id);
                    self.advance(id, cx);
                }
            }
        }
    }

    /// An outside scheduler knows nothing of the queues' size limits, so what it gives a job is measured here.
    fn check_grant(&self, id: JobId, resources: &ResourceSet) -> Result<(), String> {
        if self.scheduler.is_built_in() {
            return Ok(());
        }
        let Some(job) = self.jobs.get(&id).filter(|job| matches!(job.request, Request::Open(_))) else { return Ok(()) };
        let Ok(queue) = self.settings.policies.queue(job.demand.queue.as_deref()) else { return Ok(()) };
        let checked = Size::of(resources).check(queue.limits.largest().allowing(&job.demand.resources));
        checked.map_err(|excess| format!("the scheduler gave the job more than its queue allows: {excess}"))
    }

    fn grant(&mut self, id: JobId, resources: Arc<ResourceSet>, annotations: Option<Object>, cx: &mut Cx) {
        if let Err(error) = self.check_grant(id, &resources) {
            self.scheduler.free(id, resources, true);
            self.commits.next.ops.push(Op::unlink(id.kvs_key("R")));
            return self.deny(id, error, cx);
        }
        let request = self.close_request(id);
        match self.jobs.get_mut(&id) {
            Some(job) if matches!(request, Some(Request::Open(_))) => {
                annotations.inspect(|update| _ = job.annotate(update));
                job.resources = Some(resources.clone());
                self.leases.open(id, &job.fold, resources.clone());
                let event = Event::Alloc { annotations: job.annotations.clone() };
                self.post_with(id, event, Detail::Resources(resources), cx);
                if self.settings.prolog.is_some() {
                    self.post(id, Event::PrologStart(Kind::Prolog.description()), cx);
                }
            }
            _ if request.is_some() => {
                // The answer crossed the withdrawal, and may be to a request that has changed since.
                self.scheduler.free(id, resources, true);
                self.commits.next.ops.push(Op::unlink(id.kvs_key("R")));
                self.drop_scheduler_annotations(id);
                self.advance(id, cx);
            }
            _ => cx.log(Level::Error, format_args!("the scheduler gave resources to job {id}, which asked for none")),
        }
    }

    fn deny(&mut self, id: JobId, note: String, cx: &mut Cx) {
        let Some(request) = self.close_request(id) else { return };
        self.drop_scheduler_annotations(id);
        match request {
            Request::Open(_) => self.raise(id, Exception::fatal("alloc", note), cx),
            _ => self.advance(id, cx),
        }
    }

    fn drop_scheduler_annotations(&mut self, id: JobId) {
        let annotated = self.jobs.get_mut(&id).filter(|job| job.annotations.is_some());
        if annotated.is_some_and(|job| job.annotate(&Object::from_iter([("sched".to_owned(), Json::Null)]))) {
            self.announce_annotations(id);
        }
    }
}

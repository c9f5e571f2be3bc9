// SPDX-License-Identifier: MPL-2.0
//! Writing events to the KVS.
//!
//! One transaction is under way at a time, and what happens meanwhile makes up the next. So the KVS always holds a
//! state that the job manager has been in. If a transaction fails, its new jobs are refused, and the rest of it is
//! tried again until the disk has room: every second, and whenever a request needs to know.
//!
//! A job that has filled the disk can be purged only after its end is recorded. So a transaction that finds no room, and
//! has events of a job that a fatal exception is ending, is tried once more from the store's reserve.

use std::collections::BTreeSet;
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use ferroflux_format::JobId;
use ferroflux_resource::ResourceSet;
use ferroflux_service::{Caller, Timer};
use ferroflux_wire::proto::job_manager::{Change, Detail, Receipt, SubmitJobs, Submitted};
use ferroflux_wire::proto::kvs::{Applied, Apply, ApplyFromReserve, Op, Piece, Value};
use ferroflux_wire::proto::log::Level;
use ferroflux_wire::{Errno, Error, Rpc};
use rustc_hash::FxHashSet;

use super::receipt::Claim;
use super::{Cx, JobManager, Task, ledger, record};

const RETRY_DELAY: Duration = Duration::from_secs(1);
/// The events of so many jobs fit in the smallest reserve. A transaction that did not would hold up every purge.
const MOST_CANCELED_WHEN_FULL: usize = 256;

/// What is written once for a new job.
pub(super) struct NewRecord {
    pub id: JobId,
    pub signed: Vec<Piece>,
    pub jobspec: Bytes,
}

/// The content of one transaction, and what waits for it.
#[derive(Default)]
pub(super) struct Batch {
    pub records: Vec<NewRecord>,
    pub receipts: Vec<(Claim, Receipt)>,
    pub changes: Vec<Change>,
    /// Writes that follow from no event.
    pub ops: Vec<Op>,
    /// Waitable jobs whose results were taken.
    pub reaped: Vec<JobId>,
    /// Jobs of which housekeeping holds other ranks than before.
    pub chores: BTreeSet<JobId>,
    pub submissions: Vec<(Caller<SubmitJobs>, Submitted)>,
    /// They answer the requests that made the changes.
    answers: Vec<Answer>,
    tasks: Vec<Task>,
}

type Answer = Box<dyn FnOnce(Result<(), Error>, &mut Cx)>;

impl Batch {
    fn is_empty(&self) -> bool {
        let Batch { records: _, receipts: _, changes, ops, reaped, chores, submissions, answers, tasks } = self;
        changes.len() + ops.len() + reaped.len() + chores.len() + submissions.len() + answers.len() + tasks.len() == 0
    }

    fn append(&mut self, later: Batch) {
        self.records.extend(later.records);
        self.receipts.extend(later.receipts);
        self.changes.extend(later.changes);
        self.ops.extend(later.ops);
        self.reaped.extend(later.reaped);
        self.chores.extend(later.chores);
        self.submissions.extend(later.submissions);
        self.answers.extend(later.answers);
        self.tasks.extend(later.tasks);
    }
}

#[derive(Default)]
pub(super) struct Commits {
    /// What the next transaction will hold.
    pub next: Batch,
    /// Whether a transaction is under way, or waits to be tried again.
    busy: bool,
    /// Why the last transaction failed, if it did.
    failure: Option<Error>,
    retry: Option<Timer>,
    /// Whether the next transaction may use the store's reserve.
    from_reserve: bool,
    /// Whether the reserve too has refused a transaction, since the last that succeeded.
    reserve_is_spent: bool,
    /// Requests that wait to learn whether the disk still fails.
    hopeful: Vec<Task>,
    /// What must go before the writes of the next transaction can succeed.
    clearing: Vec<Op>,
    pub ledger: ledger::Ledger,
}

impl Commits {
    pub fn add(&mut self, change: Change) {
        self.next.changes.push(change);
    }

    /// Whether all that has happened is committed.
    pub fn is_idle(&self) -> bool {
        !self.busy && self.next.is_empty()
    }

    /// Whether the last transaction has failed, and no other is under way.
    pub fn awaits_retry(&self) -> bool {
        self.retry.is_some()
    }

    /// Fails for as long as the KVS does.
    pub fn check_writable(&self) -> Result<(), Error> {
        self.failure.clone().map_or(Ok(()), Err)
    }

    /// Like [`Commits::check_writable`], but a full disk does not refuse the cancellation of a few jobs.
    pub fn check_cancelable(&self, count: usize) -> Result<(), Error> {
        match self.check_writable() {
            Err(error) if error.errno != Errno::ENOSPC || self.reserve_is_spent => Err(error),
            Err(error) if count > MOST_CANCELED_WHEN_FULL => Err(Error::new(
                error.errno,
                format_args!("{error}; until there is room, cancel at most {MOST_CANCELED_WHEN_FULL} jobs at a time"),
            )),
            _ => Ok(()),
        }
    }
}

impl JobManager {
    /// Runs `task` once all that has happened so far is committed.
    pub(super) fn after_commit(&mut self, task: impl FnOnce(&mut Self, &mut Cx) + 'static) {
        self.commits.next.tasks.push(Box::new(task));
    }

    pub(super) fn reply_after_commit<R: Rpc>(&mut self, caller: &Caller<R>, reply: R::Reply) {
        let caller = caller.clone();
        self.commits.next.answers.push(Box::new(move |result, cx| cx.respond(&caller, result.map(|()| reply))));
    }

    /// Runs `task` once [`Commits::check_writable`] tells the present, so that nothing is refused for a past failure.
    pub(super) fn with_disk_tried(&mut self, cx: &mut Cx, task: impl FnOnce(&mut Self, &mut Cx) + 'static) {
        if self.commits.failure.is_none() {
            return task(self, cx);
        }
        self.commits.hopeful.push(Box::new(task));
        if let Some(timer) = self.commits.retry.take() {
            cx.cancel(timer);
            self.commits.busy = false;
        }
    }

    /// Starts the next transaction, unless one is under way.
    pub(super) fn commit(&mut self, cx: &mut Cx) {
        if self.commits.busy || self.commits.next.is_empty() {
            return;
        }
        let batch = mem::take(&mut self.commits.next);
        let mut ops = Vec::with_capacity(2 * batch.records.len() + batch.changes.len() / 2 + 2);
        ops.append(&mut self.commits.clearing);
        write_records(&batch.records, &mut ops);
        let graphs = write_changes(&batch.changes, &mut ops);
        ops.extend(batch.ops.iter().cloned());
        ops.extend(self.write_ledger(&batch));
        self.commits.busy = true;
        let from_reserve = mem::take(&mut self.commits.from_reserve) && batch.records.is_empty();
        if ops.is_empty() {
            cx.at(cx.now(), |manager, cx| manager.committed(batch, cx));
        } else if graphs.is_empty() {
            apply(ops, batch, from_reserve, cx);
        } else {
            let render = move || {
                graphs.into_iter().for_each(|(place, id, resources)| ops[place] = put_resources(id, &resources));
                ops
            };
            cx.offload(render, move |_, ops, cx| apply(ops, batch, from_reserve, cx));
        }
    }

    fn committed(&mut self, batch: Batch, cx: &mut Cx) {
        self.commits.busy = false;
        self.commits.reserve_is_spent = false;
        self.commits.ledger.committed();
        if self.commits.failure.take().is_some() {
            cx.log(Level::Warning, "jobs can be recorded again");
        }
        // Followers hear first, so that whoever is answered below finds the listings up to date.
        self.journal.publish(&batch, cx);
        for change in &batch.changes {
            if let Change::Event { id, event, .. } = change {
                self.follow_up(*id, event, cx);
            }
        }
        self.waiters.flush(cx);
        batch.submissions.into_iter().for_each(|(caller, reply)| cx.reply(&caller, reply));
        batch.answers.into_iter().for_each(|answer| answer(Ok(()), cx));
        batch.tasks.into_iter().chain(mem::take(&mut self.commits.hopeful)).for_each(|task| task(self, cx));
    }

    /// Has a transaction that failed tried again at once, after `first`.
    pub(super) fn retry(&mut self, mut batch: Batch, first: Vec<Op>) {
        batch.append(mem::take(&mut self.commits.next));
        (self.commits.next, self.commits.busy) = (batch, false);
        self.commits.clearing.extend(first);
    }

    /// Whether a batch has an event of a job that has had a fatal exception.
    fn ends_a_job(&self, batch: &Batch) -> bool {
        batch.changes.iter().any(|change| {
            let Change::Event { id, .. } = change else { return false };
            self.jobs.get(id).is_some_and(|job| job.fold.outcome.exception.is_some())
        })
    }

    fn found_no_room(&mut self, batch: Batch, error: Error, was_from_reserve: bool, cx: &mut Cx) {
        if was_from_reserve || !self.ends_a_job(&batch) {
            self.commits.reserve_is_spent |= was_from_reserve;
            return self.failed(batch, error, cx);
        }
        self.put_back_without_new_jobs(batch, &error.context("cannot record jobs"), cx);
        self.commits.from_reserve = true;
        self.commits.busy = false;
    }

    /// Makes a batch that was not committed the start of the next. The new jobs of both are refused.
    fn put_back_without_new_jobs(&mut self, mut batch: Batch, error: &Error, cx: &mut Cx) {
        self.commits.ledger.failed();
        batch.append(mem::take(&mut self.commits.next));
        let refused: Vec<JobId> = batch.records.drain(..).map(|record| record.id).collect();
        for (claim, _) in batch.receipts.drain(..) {
            self.receipts.take_back(claim);
        }
        for (caller, _) in batch.submissions.drain(..) {
            cx.reject(&caller, error.clone());
        }
        self.commits.next = batch;
        for &id in refused.iter().rev() {
            self.take_back(id, cx);
        }
        let refused = FxHashSet::from_iter(refused);
        self.commits.next.changes.retain(|change| match change {
            Change::Event { id, .. } | Change::Annotations { id, .. } => !refused.contains(id),
            Change::Purged(_) => true,
        });
    }

    pub(super) fn failed(&mut self, batch: Batch, error: Error, cx: &mut Cx) {
        let error = error.context("cannot record jobs");
        if self.commits.failure.replace(error.clone()).is_none() {
            cx.log(Level::Error, &error);
        }
        self.put_back_without_new_jobs(batch, &error, cx);
        let delayed = Error::new(
            error.errno,
            format_args!("{error}; the change holds, but a restart before that passes will lose it"),
        );
        for answer in self.commits.next.answers.drain(..) {
            answer(Err(delayed.clone()), cx);
        }
        if self.commits.next.ops.is_empty() {
            // Only a write can show that the disk works again.
            self.save_checkpoint();
        }
        let resume = |manager: &mut Self, _: &mut Cx| (manager.commits.busy, manager.commits.retry) = (false, None);
        self.commits.retry = Some(cx.after(RETRY_DELAY, resume));
        mem::take(&mut self.commits.hopeful).into_iter().for_each(|task| task(self, cx));
    }
}

fn apply(ops: Vec<Op>, batch: Batch, from_reserve: bool, cx: &mut Cx) {
    let then = move |manager: &mut JobManager, result: Result<Applied, Error>, cx: &mut Cx| match result {
        Ok(_) => manager.committed(batch, cx),
        Err(error) if error.errno == Errno::ENOSPC => manager.found_no_room(batch, error, from_reserve, cx),
        Err(error) if error.errno == Errno::EIO => manager.failed(batch, error, cx),
        Err(error) => manager.clear_obstacles(batch, error, cx),
    };
    if from_reserve {
        cx.call(ApplyFromReserve(Apply { ops }), then);
    } else {
        cx.call(Apply { ops }, then);
    }
}

fn put_resources(id: JobId, resources: &ResourceSet) -> Op {
    Op::put(id.kvs_key("R"), record::to_json(resources))
}

fn write_records(records: &[NewRecord], ops: &mut Vec<Op>) {
    for alike in records.chunk_by(|a, b| a.jobspec.as_ptr_range() == b.jobspec.as_ptr_range()) {
        for NewRecord { id, signed, jobspec } in alike {
            let jobspec = Piece { bytes: jobspec.clone(), shared: alike.len() > 1 };
            ops.push(Op::put(id.kvs_key("J"), signed.iter().cloned().collect::<Value>()));
            ops.push(Op::put(id.kvs_key("jobspec"), Value::from_iter([jobspec])));
        }
    }
}

/// Neighbouring events of one job make one append, and all appends share one buffer.
///
/// An R that has a graph may take seconds to write, which the broker's loop must not spend. Such are returned, each with
/// the place in `ops` that is kept for it.
fn write_changes(changes: &[Change], ops: &mut Vec<Op>) -> Vec<(usize, JobId, Arc<ResourceSet>)> {
    let mut graphs = Vec::new();
    let mut lines = Vec::with_capacity(80 * changes.len());
    let mut runs: Vec<(JobId, usize)> = Vec::new();
    for change in changes {
        match change {
            Change::Event { id, event, detail, .. } => {
                match detail {
                    Detail::Resources(resources) if resources.graph().is_some() => {
                        graphs.push((ops.len(), *id, resources.clone()));
                        ops.push(Op::unlink(id.kvs_key("R")));
                    }
                    Detail::Resources(resources) => ops.push(put_resources(*id, resources)),
                    _ => {}
                }
                event.write(&mut lines);
                runs.pop_if(|(last, _)| last == id);
                runs.push((*id, lines.len()));
            }
            Change::Purged(ids) => ops.extend(ids.iter().map(|id| Op::Prune(id.kvs_dir().into()))),
            Change::Annotations { .. } => {}
        }
    }
    let (lines, mut start) = (Bytes::from(lines), 0);
    for (id, end) in runs {
        ops.push(Op::append(id.kvs_key("eventlog"), lines.slice(mem::replace(&mut start, end)..end)));
    }
    graphs
}

// SPDX-License-Identifier: MPL-2.0
//! Writes events to the KVS.
//!
//! One transaction is under way at a time, and the changes that happen meanwhile make up the next. So the KVS always
//! holds a state that the job manager has been in. If a transaction fails, its new jobs are refused, and the rest of it
//! is tried again until the disk has room: every second, and whenever a request that writes arrives.
//!
//! A job that has filled the disk can be purged only after its end is recorded. So a transaction that finds no room,
//! and has events of a job that a fatal exception is ending, is tried once more from the store's reserve.

use std::collections::BTreeSet;
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use ferroflux_format::{ArrayId, JobId};
use ferroflux_job::{AttemptId, Detail};
use ferroflux_resource::ResourceSet;
use ferroflux_service::{Caller, Timer};
use ferroflux_wire::proto::job_manager::{JournalChange, Receipt, SubmitJobs, Submitted};
use ferroflux_wire::proto::kvs::{Applied, Apply, ApplyFromReserve, Op, Piece, Value};
use ferroflux_wire::proto::log::Level;
use ferroflux_wire::{Errno, Error, Rpc};
use rustc_hash::FxHashSet;

use super::jobs::{JobChange, Jobs};
use super::receipt::ReceiptKey;
use super::{Cx, JobManager, corrupt_keys, ledger, queue, stored};

const RETRY_DELAY: Duration = Duration::from_secs(1);
/// The most jobs that one request may cancel on a full disk. Their events fit in the smallest reserve. A transaction
/// that did not fit would block every purge.
const MOST_CANCELED_WHEN_FULL: usize = 256;

type Continuation = Box<dyn FnOnce(&mut JobManager, &mut Cx)>;
type PendingReply = Box<dyn FnOnce(Result<(), Error>, &mut Cx)>;

/// The keys that are written once for a new job.
pub(super) struct NewRecord {
    pub id: JobId,
    pub signed: Vec<Piece>,
    pub jobspec: Bytes,
}

/// The content of one transaction, and the work that waits for it.
#[derive(Default)]
pub(super) struct CommitBatch {
    pub records: Vec<NewRecord>,
    pub receipts: Vec<(ReceiptKey, Receipt)>,
    pub changes: Vec<JournalChange>,
    /// Writes that belong to no event. They come before the events' writes, so that removing an old R can't remove a
    /// newer one.
    pub ops: Vec<Op>,
    /// Waitable jobs whose results were taken.
    pub reaped: Vec<JobId>,
    /// Attempts for which the ranks in housekeeping have changed.
    pub housekeeping: BTreeSet<AttemptId>,
    /// Arrays whose headers have changed.
    pub arrays: BTreeSet<ArrayId>,
    /// Jobs that have gone back to the queue, each with the writes that move its keys. Those come last, since the keys
    /// may be written in this same transaction.
    requeued: Vec<(JobId, Vec<Op>)>,
    submissions: Vec<(Caller<SubmitJobs>, Submitted)>,
    /// The replies to the requests that made the changes.
    replies: Vec<PendingReply>,
    continuations: Vec<Continuation>,
}

impl CommitBatch {
    /// `records`, `receipts` and `requeued` need no check, since they never come without a change or a submission.
    fn is_empty(&self) -> bool {
        self.changes.is_empty()
            && self.ops.is_empty()
            && self.reaped.is_empty()
            && self.housekeeping.is_empty()
            && self.arrays.is_empty()
            && self.submissions.is_empty()
            && self.replies.is_empty()
            && self.continuations.is_empty()
    }

    fn append(&mut self, later: CommitBatch) {
        self.records.extend(later.records);
        self.receipts.extend(later.receipts);
        self.changes.extend(later.changes);
        self.ops.extend(later.ops);
        self.reaped.extend(later.reaped);
        self.housekeeping.extend(later.housekeeping);
        self.arrays.extend(later.arrays);
        self.requeued.extend(later.requeued);
        self.submissions.extend(later.submissions);
        self.replies.extend(later.replies);
        self.continuations.extend(later.continuations);
    }

    /// The job of each of its events.
    pub fn jobs(&self) -> impl Iterator<Item = JobId> {
        self.changes.iter().filter_map(|change| match change {
            JournalChange::Event { id, .. } => Some(*id),
            _ => None,
        })
    }

    /// Whether it has an event of a job that has had a fatal exception.
    fn ends_a_job(&self, jobs: &Jobs) -> bool {
        self.jobs()
            .any(|id| jobs.get(id).is_some_and(|job| job.fatal_exception().is_some()))
    }
}

#[derive(Default)]
pub(super) struct Commits {
    next: CommitBatch,
    /// Whether a transaction is under way, or waits to be tried again.
    is_busy: bool,
    /// Why the last transaction failed, if it did.
    failure: Option<Error>,
    retry: Option<Timer>,
    /// Whether the next transaction may use the store's reserve.
    from_reserve: bool,
    /// Whether the reserve too has refused a transaction, since the last that succeeded.
    reserve_is_spent: bool,
    /// Requests that wait to learn whether the disk still fails.
    awaiting_retry: Vec<Continuation>,
    /// Removals that must come first for the writes of the next transaction to succeed.
    repairs: Vec<Op>,
}

impl Commits {
    pub fn add(&mut self, change: JournalChange) {
        self.next.changes.push(change);
    }

    /// Removes the records of jobs. Consecutive purges make one change, so that the job index removes them together.
    pub fn add_purged(&mut self, ids: Vec<JobId>) {
        match self.next.changes.last_mut() {
            Some(JournalChange::Purged(earlier)) => earlier.extend(ids),
            _ => self.add(JournalChange::Purged(ids)),
        }
    }

    pub fn add_op(&mut self, op: Op) {
        self.next.ops.push(op);
    }

    pub fn add_record(&mut self, record: NewRecord) {
        self.next.records.push(record);
    }

    pub fn add_receipt(&mut self, key: ReceiptKey, receipt: Receipt) {
        self.next.receipts.push((key, receipt));
    }

    /// Answers a submission once its jobs are committed, or refuses it if they can't be.
    pub fn add_submission(&mut self, caller: Caller<SubmitJobs>, reply: Submitted) {
        self.next.submissions.push((caller, reply));
    }

    /// Moves the keys of a job's last attempt with `ops`, and lets it enter the queue once that is committed.
    pub fn add_requeue(&mut self, id: JobId, ops: Vec<Op>) {
        self.next.requeued.push((id, ops));
    }

    /// Makes the next transaction record in the ledger which of an attempt's ranks are in housekeeping.
    pub fn note_housekeeping(&mut self, attempt: AttemptId) {
        self.next.housekeeping.insert(attempt);
    }

    /// Runs `then` once everything so far is committed.
    pub fn after_commit(&mut self, then: impl FnOnce(&mut JobManager, &mut Cx) + 'static) {
        self.next.continuations.push(Box::new(then));
    }

    pub fn reply_after_commit<R: Rpc>(&mut self, caller: &Caller<R>, reply: R::Reply) {
        let caller = caller.clone();
        self.next
            .replies
            .push(Box::new(move |result, cx| cx.respond(&caller, result.map(|()| reply))));
    }

    /// Whether a transaction is under way, or waits to be tried again.
    pub fn is_busy(&self) -> bool {
        self.is_busy
    }

    /// Whether everything is committed.
    pub fn is_idle(&self) -> bool {
        !self.is_busy && self.next.is_empty()
    }

    /// Whether the last transaction has failed, and no other is under way.
    pub fn awaits_retry(&self) -> bool {
        self.retry.is_some()
    }

    /// Returns the error of the last transaction, if it failed.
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

    /// Lets a failed transaction be tried again without the usual delay.
    pub fn retry_now(&mut self, cx: &mut Cx) {
        if let Some(timer) = self.retry.take() {
            cx.cancel(timer);
            self.is_busy = false;
        }
    }

    /// Makes a batch that was not committed the start of the next, which begins with `repairs`.
    pub fn put_back(&mut self, mut batch: CommitBatch, repairs: Vec<Op>) {
        batch.append(mem::take(&mut self.next));
        self.next = batch;
        self.repairs.extend(repairs);
        self.is_busy = false;
    }
}

/// Runs `then` at once if the last transaction succeeded. Otherwise the transaction is tried again first, so that no
/// request is refused for a failure that has passed.
pub(super) fn after_write_retry(
    manager: &mut JobManager,
    cx: &mut Cx,
    then: impl FnOnce(&mut JobManager, &mut Cx) + 'static,
) {
    if manager.commits.failure.is_none() {
        return then(manager, cx);
    }
    manager.commits.awaiting_retry.push(Box::new(then));
    manager.commits.retry_now(cx);
}

/// Starts the next transaction, unless one is under way.
pub(super) fn start(manager: &mut JobManager, cx: &mut Cx) {
    let commits = &mut manager.commits;
    commits.next.reaped.extend(manager.waiters.take_reaped());
    commits.next.arrays.extend(manager.arrays.take_unsaved());
    if commits.is_busy || commits.next.is_empty() {
        return;
    }
    commits.is_busy = true;
    let batch = mem::take(&mut commits.next);
    let from_reserve = mem::take(&mut commits.from_reserve) && batch.records.is_empty();
    let mut ops = Vec::with_capacity(2 * batch.records.len() + batch.changes.len() / 2 + 2);
    ops.append(&mut commits.repairs);
    ops.extend(batch.ops.iter().cloned());
    write_records(&batch.records, &mut ops);
    let graphs = write_changes(&batch.changes, &mut ops);
    ops.extend(batch.requeued.iter().flat_map(|(_, moves)| moves).cloned());
    ops.extend(ledger::write(manager, &batch));
    if ops.is_empty() {
        cx.soon(|manager, cx| on_committed(manager, batch, cx));
    } else if graphs.is_empty() {
        apply(ops, batch, from_reserve, cx);
    } else {
        let render = move || {
            for (place, id, resources) in graphs {
                ops[place] = put_resources(id, &resources);
            }
            ops
        };
        cx.offload(render, move |_, ops, cx| apply(ops, batch, from_reserve, cx));
    }
}

fn apply(ops: Vec<Op>, batch: CommitBatch, from_reserve: bool, cx: &mut Cx) {
    let then = move |manager: &mut JobManager, result: Result<Applied, Error>, cx: &mut Cx| match result {
        Ok(_) => on_committed(manager, batch, cx),
        Err(error) if error.errno == Errno::ENOSPC => on_disk_full(manager, batch, error, from_reserve, cx),
        Err(error) if error.errno == Errno::EIO => on_failed(manager, batch, error, cx),
        Err(error) => corrupt_keys::repair(batch, error, cx),
    };
    if from_reserve {
        cx.call(ApplyFromReserve(Apply { ops }), then);
    } else {
        cx.call(Apply { ops }, then);
    }
}

fn on_committed(manager: &mut JobManager, batch: CommitBatch, cx: &mut Cx) {
    manager.commits.is_busy = false;
    manager.commits.reserve_is_spent = false;
    manager.ledger.on_committed();
    if manager.commits.failure.take().is_some() {
        cx.log(Level::Warning, "jobs can be recorded again");
    }
    // The journal is sent first, so that a client which is answered below finds the listings up to date.
    manager.journal.publish(&batch, cx);
    for change in &batch.changes {
        if let JournalChange::Event { id, event, .. } = change {
            manager.on_event_committed(*id, &event.event, cx);
        }
    }
    for (id, _) in batch.requeued {
        manager.enter_queue(id, cx);
    }
    manager.waiters.flush(cx);
    for (caller, reply) in batch.submissions {
        cx.reply(&caller, reply);
    }
    for reply in batch.replies {
        reply(Ok(()), cx);
    }
    for then in batch
        .continuations
        .into_iter()
        .chain(mem::take(&mut manager.commits.awaiting_retry))
    {
        then(manager, cx);
    }
}

fn on_disk_full(manager: &mut JobManager, batch: CommitBatch, error: Error, was_from_reserve: bool, cx: &mut Cx) {
    if was_from_reserve || !batch.ends_a_job(&manager.jobs) {
        manager.commits.reserve_is_spent |= was_from_reserve;
        return on_failed(manager, batch, error, cx);
    }
    manager.commits.put_back(batch, Vec::new());
    refuse_new_jobs(manager, &error.context("cannot record jobs"), cx);
    manager.commits.from_reserve = true;
}

pub(super) fn on_failed(manager: &mut JobManager, batch: CommitBatch, error: Error, cx: &mut Cx) {
    let error = error.context("cannot record jobs");
    if manager.commits.failure.replace(error.clone()).is_none() {
        cx.log(Level::Error, &error);
    }
    manager.commits.put_back(batch, Vec::new());
    refuse_new_jobs(manager, &error, cx);
    let warning = format_args!("{error}; the change holds, but a restart before that passes will lose it");
    let delayed = Error::new(error.errno, warning);
    for reply in manager.commits.next.replies.drain(..) {
        reply(Err(delayed.clone()), cx);
    }
    if manager.commits.next.ops.is_empty() {
        // Only a write can show that the disk works again.
        queue::save_checkpoint(manager);
    }
    manager.commits.is_busy = true;
    manager.commits.retry = Some(cx.after(RETRY_DELAY, |manager, _| {
        manager.commits.is_busy = false;
        manager.commits.retry = None;
    }));
    for then in mem::take(&mut manager.commits.awaiting_retry) {
        then(manager, cx);
    }
}

/// Takes every new job out of the next batch, after a transaction has failed. The events of other jobs stay in it.
fn refuse_new_jobs(manager: &mut JobManager, error: &Error, cx: &mut Cx) {
    manager.ledger.on_failed();
    let batch = &mut manager.commits.next;
    for (key, _) in batch.receipts.drain(..) {
        manager.receipts.take_back(key);
    }
    for (caller, _) in batch.submissions.drain(..) {
        cx.reject(&caller, error.clone());
    }
    let refused: Vec<JobId> = batch.records.drain(..).map(|record| record.id).collect();
    // They are removed in reverse order, so that no job is left depending on one that has gone.
    for &id in refused.iter().rev() {
        manager.remove_job(id, JobChange::RolledBack, cx);
    }
    let refused = FxHashSet::from_iter(refused);
    manager.commits.next.changes.retain(|change| match change {
        JournalChange::Event { id, .. } | JournalChange::Annotations { id, .. } => !refused.contains(id),
        JournalChange::Purged(_) => true,
    });
}

fn put_resources(id: JobId, resources: &ResourceSet) -> Op {
    Op::put(id.kvs_key("R"), stored::to_json(resources))
}

fn write_records(records: &[NewRecord], ops: &mut Vec<Op>) {
    for alike in records.chunk_by(|a, b| a.jobspec.as_ptr_range() == b.jobspec.as_ptr_range()) {
        for NewRecord { id, signed, jobspec } in alike {
            let jobspec = Piece {
                bytes: jobspec.clone(),
                shared: alike.len() > 1,
            };
            ops.push(Op::put(id.kvs_key("J"), signed.iter().cloned().collect::<Value>()));
            ops.push(Op::put(id.kvs_key("jobspec"), Value::from_iter([jobspec])));
        }
    }
}

/// Adds the writes for `changes` to `ops`. Consecutive events of one job make one append, and all appends share one
/// buffer.
///
/// An R with a graph may take seconds to encode, which is too long for the broker's loop. It gets a placeholder in
/// `ops`, and is returned with the placeholder's index, to be encoded on another thread.
fn write_changes(changes: &[JournalChange], ops: &mut Vec<Op>) -> Vec<(usize, JobId, Arc<ResourceSet>)> {
    let mut graphs = Vec::new();
    let mut lines = Vec::with_capacity(80 * changes.len());
    let mut runs: Vec<(JobId, usize)> = Vec::new();
    for change in changes {
        match change {
            JournalChange::Event { id, event, detail, .. } => {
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
            JournalChange::Purged(ids) => ops.extend(ids.iter().map(|id| Op::Prune(id.kvs_dir().into()))),
            JournalChange::Annotations { .. } => {}
        }
    }
    let (lines, mut start) = (Bytes::from(lines), 0);
    for (id, end) in runs {
        ops.push(Op::append(
            id.kvs_key("eventlog"),
            lines.slice(mem::replace(&mut start, end)..end),
        ));
    }
    graphs
}

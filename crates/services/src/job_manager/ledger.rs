// SPDX-License-Identifier: MPL-2.0
//! The ledger: one KVS value that lists every job, and how each inactive one ended. It has a row of JSON on each line.
//!
//! With it a restart reads only the records of active jobs. It changes in the same transactions as the eventlogs. Only
//! three things in it are not in them: which results `flux job wait` has taken (*reaped*), which ranks are in
//! housekeeping, and which batch made which jobs. If it is missing, as after a restore, it is rebuilt from the
//! eventlogs.
//!
//! It is rewritten once most of it is out of date, or once many jobs have rows of their own, which are slow to read.

use std::borrow::Cow;

use ferroflux_format::{JobId, Timestamp, eventlog};
use ferroflux_job::{AttemptId, AttemptNumber, Event, Flags};
use ferroflux_wire::proto::job_manager::{JournalChange, Receipt};
use ferroflux_wire::proto::kvs::Op;
use serde::{Deserialize, Serialize};

use super::JobManager;
use super::allocation::Allocation;
use super::commit::CommitBatch;
use super::history::{HistoryPage, InactiveJob};
use super::receipt::ReceiptKey;

pub(super) const KEY: &str = "ferroflux.job-manager.ledger";

/// The ledger is not rewritten for fewer stale entries than this.
const MIN_STALE: usize = 1000;
/// It is rewritten when more jobs than this, and more than a quarter of all jobs, have a [`Row::Done`].
const MIN_DONE_ROWS: usize = if cfg!(test) { 20 } else { 1 << 15 };

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Row<'a> {
    /// These jobs were submitted.
    New(Cow<'a, [JobId]>),
    /// This job became inactive. The last field says whether its result waits to be reaped.
    Done(JobId, InactiveJob, bool),
    /// These jobs were inactive when the ledger was rewritten.
    Past(HistoryPage),
    Reaped(Cow<'a, [JobId]>),
    Purged(Cow<'a, [JobId]>),
    /// Housekeeping now holds this part of the allocation of this job's attempt.
    #[serde(rename = "chore")]
    Housekeeping(
        JobId,
        Option<Allocation>,
        #[serde(default, skip_serializing_if = "AttemptNumber::is_first")] AttemptNumber,
    ),
    /// This batch made these jobs.
    Receipt(ReceiptKey, Cow<'a, Receipt>),
    /// Receipts up to this time may be missing.
    Horizon(Timestamp),
}

impl Row<'_> {
    fn write(&self, ledger: &mut Vec<u8>) {
        if !matches!(self, Row::New(ids) | Row::Reaped(ids) if ids.is_empty()) {
            serde_json::to_writer(&mut *ledger, self).expect("a row has no map with keys other than strings");
            ledger.push(b'\n');
        }
    }
}

pub(super) fn rows(ledger: &[u8]) -> impl Iterator<Item = serde_json::Result<Row<'static>>> {
    eventlog::lines(ledger).map(serde_json::from_slice)
}

/// Decides when the ledger is rewritten.
#[derive(Default)]
pub(super) struct JobLedger {
    /// How many purged jobs and outdated housekeeping rows it still lists, and how many outdated headers the arrays
    /// have.
    stale: usize,
    /// How many [`Row::Done`] have been added to it.
    done_rows: usize,
    is_invalid: bool,
    /// Whether the transaction that is under way writes all of it.
    is_rewriting: bool,
}

impl JobLedger {
    /// Makes the next transaction rewrite the whole ledger.
    pub fn invalidate(&mut self) {
        self.is_invalid = true;
    }

    /// Counts a row that the stored ledger has, or is about to get.
    pub fn count(&mut self, row: &Row) {
        match row {
            Row::Done(..) => self.done_rows += 1,
            Row::Housekeeping(..) => self.stale += 1,
            _ => {}
        }
    }

    /// Counts jobs that are purged. Their rows are stale from the moment they leave the history.
    pub fn count_purged(&mut self, count: usize) {
        self.stale += count;
    }

    fn needs_rewrite(&self, jobs: usize) -> bool {
        self.is_invalid || self.stale > MIN_STALE.max(jobs) || self.done_rows > MIN_DONE_ROWS.max(jobs / 4)
    }

    pub fn on_committed(&mut self) {
        if self.is_rewriting {
            *self = JobLedger::default();
        }
    }

    /// Puts off a rewrite that has failed, since the disk may have room for a smaller write.
    pub fn on_failed(&mut self) {
        if self.is_rewriting {
            *self = JobLedger {
                is_invalid: self.is_invalid,
                ..JobLedger::default()
            };
        }
    }
}

/// The writes that bring the ledger and the stored arrays up to date with `batch`, which holds every change that is not
/// committed.
pub(super) fn write(manager: &mut JobManager, batch: &CommitBatch) -> Vec<Op> {
    let JobManager {
        ledger,
        jobs,
        history,
        waiters,
        receipts,
        hooks,
        allocations,
        arrays,
        ..
    } = manager;
    // Arrays outlast a purge of their jobs. They count for less, since they are quick to write.
    let rewrites = ledger.needs_rewrite(history.len() + jobs.len() + arrays.size() / 16);
    ledger.is_rewriting = rewrites;
    let mut text = Vec::new();
    let mut add = |row: Row| {
        ledger.count(&row);
        row.write(&mut text);
    };
    let housekeeping = |attempt: AttemptId| {
        let held = allocations.get(attempt).zip(hooks.housekeeping_ranks(attempt));
        Row::Housekeeping(
            attempt.job,
            held.map(|(allocation, ranks)| allocation.with_only(ranks)),
            attempt.number,
        )
    };
    if rewrites {
        for page in history.pages(|id| waiters.has_result(id)) {
            add(Row::Past(page));
        }
        add(Row::New(jobs.select(|_| true).into()));
        add(Row::Horizon(receipts.horizon()));
        for (key, receipt) in receipts.iter() {
            add(Row::Receipt(key, Cow::Borrowed(receipt)));
        }
        for attempt in hooks.in_housekeeping() {
            add(housekeeping(attempt));
        }
    } else {
        add(Row::New(batch.records.iter().map(|record| record.id).collect()));
        add(Row::Reaped(Cow::Borrowed(&batch.reaped)));
        for (key, receipt) in &batch.receipts {
            add(Row::Receipt(*key, Cow::Borrowed(receipt)));
        }
        for &attempt in &batch.housekeeping {
            add(housekeeping(attempt));
        }
    }
    for change in &batch.changes {
        match change {
            JournalChange::Event { id, event, .. } if event.event == Event::Clean => {
                let job = &jobs[*id];
                add(Row::Done(
                    *id,
                    InactiveJob::of(job),
                    job.flags().contains(Flags::WAITABLE),
                ));
            }
            JournalChange::Purged(ids) if !rewrites => add(Row::Purged(Cow::Borrowed(ids))),
            _ => {}
        }
    }
    if rewrites {
        return vec![Op::put(KEY, text), arrays.write_all()];
    }
    ledger.stale += batch.arrays.len();
    let rows = (!text.is_empty()).then(|| Op::append(KEY, text));
    rows.into_iter()
        .chain(arrays.write_changes(&batch.arrays, &batch.changes))
        .collect()
}

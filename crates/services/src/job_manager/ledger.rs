// SPDX-License-Identifier: MPL-2.0
//! The ledger: one KVS value that lists every job, and how each inactive one ended.
//!
//! With it a restart reads only the records of active jobs. It changes in the same transactions as the eventlogs, and
//! says nothing that they don't, but for which results have been reaped, what housekeeping holds and which batch made
//! which jobs. If it is missing, as after a restore, it is rebuilt from them. It is a row of JSON on each line, and is
//! written afresh once most of it is out of date, or many jobs have rows of their own, which are slow to read.

use std::borrow::Cow;

use ferroflux_format::{JobId, Timestamp, eventlog};
use ferroflux_job::{Event, Flags};
use ferroflux_wire::proto::job_manager::{Change, Receipt};
use ferroflux_wire::proto::kvs::Op;
use serde::{Deserialize, Serialize};

use super::JobManager;
use super::commit::Batch;
use super::history::{Finished, Page};
use super::lease::Lease;
use super::receipt::Claim;

pub(super) const KEY: &str = "ferroflux.job-manager.ledger";

/// A ledger with less waste than this is not worth writing afresh.
const LEAST_WASTE: usize = 1000;
/// Nor is one in which no more inactive jobs than this, or than a quarter of all jobs, have rows of their own.
const LEAST_LOOSE: usize = if cfg!(test) { 20 } else { 1 << 15 };

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Row<'a> {
    /// These jobs were submitted.
    New(Cow<'a, [JobId]>),
    /// This job became inactive. The last field says whether its result waits to be reaped.
    Done(JobId, Finished, bool),
    /// These jobs were inactive when the ledger was written afresh.
    Past(Page),
    Reaped(Cow<'a, [JobId]>),
    Purged(Cow<'a, [JobId]>),
    /// This is now what housekeeping holds after this job.
    Chore(JobId, Option<Lease>),
    /// This batch made these jobs.
    Receipt(Claim, Cow<'a, Receipt>),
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

#[derive(Default)]
pub(super) struct Ledger {
    /// How many purged jobs and past chores it still lists.
    pub waste: usize,
    /// How many [`Row::Done`] have been added to it.
    pub loose: usize,
    invalid: bool,
    /// Whether the transaction that is under way writes all of it.
    rewriting: bool,
}

impl Ledger {
    /// Has the next transaction write all of it.
    pub fn invalidate(&mut self) {
        self.invalid = true;
    }

    pub fn committed(&mut self) {
        if self.rewriting {
            *self = Ledger::default();
        }
    }

    /// Puts off a rewriting that has failed, since the disk may have room for less.
    pub fn failed(&mut self) {
        if self.rewriting {
            *self = Ledger { invalid: self.invalid, ..Ledger::default() };
        }
    }
}

impl JobManager {
    /// Brings the ledger up to date with `batch`, which holds all that is not committed.
    pub(super) fn write_ledger(&mut self, batch: &Batch) -> Option<Op> {
        let mut text = Vec::new();
        let Ledger { waste, loose, invalid, .. } = self.commits.ledger;
        let jobs = self.history.len() + self.jobs.len();
        let afresh = invalid || waste > LEAST_WASTE.max(jobs) || loose > LEAST_LOOSE.max(jobs / 4);
        self.commits.ledger.rewriting = afresh;
        if afresh {
            self.history.pages(|id| self.waiters.has_result(id)).for_each(|page| Row::Past(page).write(&mut text));
            Row::New(self.jobs.keys().copied().collect()).write(&mut text);
            Row::Horizon(self.receipts.horizon).write(&mut text);
            self.receipts
                .iter()
                .for_each(|(claim, receipt)| Row::Receipt(claim, Cow::Borrowed(receipt)).write(&mut text));
        } else {
            Row::New(batch.records.iter().map(|record| record.id).collect()).write(&mut text);
            Row::Reaped(Cow::Borrowed(&batch.reaped)).write(&mut text);
            batch
                .receipts
                .iter()
                .for_each(|(claim, receipt)| Row::Receipt(*claim, Cow::Borrowed(receipt)).write(&mut text));
        }
        let chores = if afresh { &self.hooks.chores.keys().copied().collect() } else { &batch.chores };
        chores.iter().for_each(|&id| Row::Chore(id, self.lease_of_chore(id)).write(&mut text));
        self.commits.ledger.waste += batch.chores.len();
        for change in &batch.changes {
            match change {
                Change::Event { id, event, .. } if event.event == Event::Clean => {
                    let fold = &self.jobs[id].fold;
                    let finished = Finished::of(fold, event.timestamp);
                    Row::Done(*id, finished, fold.flags.contains(Flags::WAITABLE)).write(&mut text);
                    self.commits.ledger.loose += 1;
                }
                Change::Purged(ids) if !afresh => Row::Purged(Cow::Borrowed(ids)).write(&mut text),
                _ => {}
            }
        }
        if afresh { Some(Op::put(KEY, text)) } else { (!text.is_empty()).then(|| Op::append(KEY, text)) }
    }
}

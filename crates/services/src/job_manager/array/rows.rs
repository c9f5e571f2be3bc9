// SPDX-License-Identifier: MPL-2.0
//! The stored form of arrays: one KVS value with a row of JSON on each line.
//!
//! A transaction appends a row for each header that has changed, and rows for its new and its purged jobs. The end of a
//! job is stored only when the job is purged, since until then a restart finds it in the history. The value is
//! rewritten whenever the ledger is. It is not part of the ledger, because it can't be rebuilt, and so must be in
//! dumps.

use std::collections::{BTreeMap, BTreeSet};

use ferroflux_format::{ArrayId, JobId, Timestamp, eventlog};
use ferroflux_job::{Event, Membership};
use ferroflux_wire::Error;
use ferroflux_wire::proto::job_manager::{JournalChange, MemberStatus};
use ferroflux_wire::proto::kvs::Op;
use serde::{Deserialize, Serialize};

use super::Arrays;
use super::members::{Member, Progress};
use super::single::Header;
use crate::job_manager::history::History;
use crate::job_manager::jobs::Jobs;
use crate::job_manager::stored;

pub const KEY: &str = "checkpoint.job-arrays";

/// The most runs in one row.
const ROW_RUNS: usize = if cfg!(test) { 3 } else { 4096 };

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum ArrayRow {
    /// This array is new, or its header has changed.
    Header(ArrayId, Box<Header>),
    /// These jobs have taken their indices, or have come further.
    Members(ArrayId, Vec<MemberRun>),
    /// These jobs had these indices, before other jobs replaced them.
    Former(ArrayId, Vec<(JobId, u32)>),
    /// These jobs no longer count in their arrays.
    LeftOut(Vec<JobId>),
    /// The first job, which is in no array, was replaced by the second.
    Replaced(JobId, JobId),
    /// This array is forgotten.
    Removed(ArrayId),
}

/// Jobs with consecutive ids and indices that have come equally far: the first id, the first index, and their number.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct MemberRun(JobId, u32, u32, Progress);

/// Adds a job to the last row if that lists jobs of its array and has room, and otherwise begins a row.
fn push_member(rows: &mut Vec<ArrayRow>, array: ArrayId, member: Member) {
    let run = MemberRun(member.id, member.index, 1, member.progress);
    match rows.last_mut() {
        Some(ArrayRow::Members(own, runs)) if *own == array && runs.len() < ROW_RUNS => match runs.last_mut() {
            Some(MemberRun(id, index, len, progress))
                if id.0.checked_add((*len).into()) == Some(member.id.0)
                    && index.checked_add(*len) == Some(member.index)
                    && *progress == member.progress =>
            {
                *len += 1;
            }
            _ => runs.push(run),
        },
        _ => rows.push(ArrayRow::Members(array, vec![run])),
    }
}

fn to_text(rows: Vec<ArrayRow>) -> Vec<u8> {
    let mut text = Vec::new();
    for row in rows {
        text.extend(stored::to_json(&row));
        text.push(b'\n');
    }
    text
}

/// The write for jobs that have been left out of their arrays.
pub fn write_left_out(ids: Vec<JobId>) -> Op {
    Op::append(KEY, to_text(vec![ArrayRow::LeftOut(ids)]))
}

impl Arrays {
    /// Takes the arrays whose headers have changed since the last call.
    pub fn take_unsaved(&mut self) -> BTreeSet<ArrayId> {
        std::mem::take(&mut self.unsaved)
    }

    /// The write for a transaction that changes the headers of `changed`, and makes `changes`.
    pub fn write_changes(&self, changed: &BTreeSet<ArrayId>, changes: &[JournalChange]) -> Option<Op> {
        let mut rows = Vec::new();
        for &id in changed {
            rows.push(match self.get(id) {
                Some(array) => ArrayRow::Header(id, Box::new(array.header.clone())),
                None => ArrayRow::Removed(id),
            });
        }
        for change in changes {
            match change {
                JournalChange::Event { id, event, .. } => {
                    if let Event::Submit {
                        membership: Some(membership),
                        ..
                    } = &event.event
                    {
                        self.push_new_job(&mut rows, *id, **membership);
                    }
                }
                JournalChange::Purged(ids) => {
                    for &id in ids {
                        if let Some((array, _, member)) = self.locate(id)
                            && member.id == id
                        {
                            push_member(&mut rows, array, member);
                        }
                    }
                }
                JournalChange::Annotations { .. } => {}
            }
        }
        (!rows.is_empty()).then(|| Op::append(KEY, to_text(rows)))
    }

    fn push_new_job(&self, rows: &mut Vec<ArrayRow>, id: JobId, membership: Membership) {
        if let Some(element) = membership.element {
            push_member(rows, element.array, Member::new(id, element.index, Progress::NEW));
        }
        if let Some(old) = membership.replaces.filter(|old| self.successors.contains_key(old)) {
            rows.push(ArrayRow::Replaced(old, id));
        }
    }

    /// The write that replaces the whole value.
    pub fn write_all(&self) -> Op {
        match to_text(self.all_rows()) {
            text if text.is_empty() => Op::unlink(KEY),
            text => Op::put(KEY, text),
        }
    }

    /// The rows that describe all arrays, for a value that is rewritten.
    fn all_rows(&self) -> Vec<ArrayRow> {
        let (mut rows, mut left_out) = (Vec::new(), Vec::new());
        for (&id, array) in &self.by_id {
            rows.push(ArrayRow::Header(id, Box::new(array.header.clone())));
            for &member in array.members.all() {
                push_member(&mut rows, id, member);
                if member.is_left_out {
                    left_out.push(member.id);
                }
            }
        }
        rows.extend(left_out.chunks(ROW_RUNS).map(|ids| ArrayRow::LeftOut(ids.to_vec())));
        let mut former = BTreeMap::<ArrayId, Vec<_>>::new();
        for (id, array, slot) in self.places.iter() {
            let member = self.by_id[&array].members.at(slot);
            if member.id != JobId(id) {
                former.entry(array).or_default().push((JobId(id), member.index));
            }
        }
        for (array, jobs) in former {
            rows.extend(jobs.chunks(ROW_RUNS).map(|jobs| ArrayRow::Former(array, jobs.to_vec())));
        }
        rows.extend(self.successors.iter().map(|(&old, &new)| ArrayRow::Replaced(old, new)));
        rows
    }

    /// Reads whole rows. Those that are damaged are passed over, and the error is that of the last one.
    pub fn restore(&mut self, text: &[u8]) -> Result<(), Error> {
        let mut result = Ok(());
        for line in eventlog::lines(text) {
            match stored::from_json(line) {
                Ok(row) => self.restore_row(row),
                Err(error) => result = Err(error),
            }
        }
        result
    }

    fn restore_row(&mut self, row: ArrayRow) {
        match row {
            ArrayRow::Header(id, header) => self.put(id, *header),
            ArrayRow::Members(array, runs) => {
                for MemberRun(first, index, len, progress) in runs {
                    let ids = (first.0..=u64::MAX).map(JobId);
                    for (id, index) in ids.zip(index..=u32::MAX).take(len as usize) {
                        match self.slot_mut(id) {
                            Some((array, slot)) => array.members.set_progress(slot, progress),
                            None => _ = self.add_member(array, Member::new(id, index, progress)),
                        }
                    }
                }
            }
            ArrayRow::Former(array, jobs) => {
                for (id, index) in jobs {
                    if let Some(known) = self.by_id.get_mut(&array)
                        && let Some(slot) = known.members.slot_of(index)
                    {
                        known.replaced += 1;
                        self.places.insert(id.0, array, slot);
                    }
                }
            }
            ArrayRow::LeftOut(ids) => {
                for id in ids {
                    if let Some((array, slot)) = self.slot_mut(id)
                        && array.members.at(slot).id == id
                    {
                        array.members.leave_out(slot);
                    }
                }
            }
            ArrayRow::Replaced(old, new) => _ = self.successors.insert(old, new),
            ArrayRow::Removed(id) => self.remove(id),
        }
    }

    /// Ends a restart, once the table and the history have all jobs and before any is advanced. `now` is on the steady
    /// clock.
    pub fn finish_restart(&mut self, jobs: &Jobs, history: &History, now: Timestamp) {
        self.places.retain_groups(|id| self.by_id.contains_key(&id));
        self.lifetime.on_restart(jobs);
        self.successors.retain(|&old, _| history.get(old).is_some());
        for array in self.by_id.values_mut() {
            array.records = 0;
        }
        for job in jobs.iter() {
            if let Some((array, _)) = self.slot_mut(job.id()) {
                array.records += 1;
            }
        }
        for (id, time) in history.oldest_first() {
            if let Some((array, slot)) = self.slot_mut(id)
                && let Some(end) = history.get(id)
            {
                array.records += 1;
                array.header.t_last_end = array.header.t_last_end.max(time);
                if array.members.at(slot).id == id {
                    array
                        .members
                        .set_progress(slot, Progress::ended(end.reach, &end.outcome));
                }
            }
        }
        for (&id, array) in &mut self.by_id {
            for &key in &array.header.open {
                self.submissions.note_activity((array.userid(), key), id, now);
            }
            // A job whose record is damaged was passed over, and will never end.
            for slot in (0..).take(array.members.all().len()) {
                let Member { id, progress, .. } = array.members.at(slot);
                if progress.0.is_active() && jobs.get(id).is_none() {
                    array
                        .members
                        .set_progress(slot, Progress(MemberStatus::Failed, progress.1));
                }
            }
            array.reset_throttle();
            self.unreviewed.insert(id);
        }
    }
}

// SPDX-License-Identifier: MPL-2.0
//! Arrays in the ledger, and how a restart reads them back.
//!
//! A transaction adds a row for each header that has changed, and rows for its new jobs. How those jobs end is in the
//! ledger's own rows. With no ledger, the arrays are rebuilt from the `submit` events, and lose their bounds and their
//! purged jobs.

use std::collections::{BTreeMap, BTreeSet};

use ferroflux_format::{ArrayId, JobId, Timestamp, UserId};
use ferroflux_job::{Event, JobRecord, Membership};
use ferroflux_wire::proto::job_manager::{JournalChange, MemberStatus};
use serde::{Deserialize, Serialize};

use super::Arrays;
use super::members::{Member, Progress};
use super::single::Header;
use crate::job_manager::history::{History, InactiveJob};
use crate::job_manager::jobs::{Arrival, Jobs};

/// The most runs in one row.
const ROW_RUNS: usize = if cfg!(test) { 3 } else { 4096 };

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ArrayRow {
    /// This array is new, or its header has changed.
    Header(ArrayId, Box<Header>),
    /// These jobs have taken their indices.
    Members(ArrayId, Vec<MemberRun>),
    /// These jobs had these indices, before other jobs replaced them.
    Former(ArrayId, Vec<(JobId, u32)>),
    /// The first job, which is in no array, was replaced by the second.
    Replaced(JobId, JobId),
}

/// Jobs with consecutive ids and indices that have come equally far: the first id, the first index, and their number.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct MemberRun(JobId, u32, u32, Progress);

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

/// A job with a membership, as a restart without a ledger has found it.
pub struct RecoveredJob {
    arrival: Arrival,
    userid: UserId,
    membership: Membership,
    /// Its name, if it is the first of its array that was read.
    name: Option<String>,
    t_run: Option<Timestamp>,
    end: Option<InactiveJob>,
}

impl RecoveredJob {
    pub fn new(id: JobId, job: &JobRecord, membership: Membership, name: Option<String>) -> RecoveredJob {
        RecoveredJob {
            arrival: (job.times().submit, id),
            userid: job.userid(),
            membership,
            name,
            t_run: job.attempt().map(|attempt| attempt.t_run),
            end: job.t_inactive().map(|_| InactiveJob::of(job)),
        }
    }
}

impl Arrays {
    /// Takes the arrays whose headers have changed since the last call.
    pub fn take_unsaved(&mut self) -> BTreeSet<ArrayId> {
        std::mem::take(&mut self.unsaved)
    }

    /// The rows for a transaction that changes the headers of `changed`, and makes `changes`.
    pub fn new_rows(&self, changed: &BTreeSet<ArrayId>, changes: &[JournalChange]) -> Vec<ArrayRow> {
        let header = |&id| Some(ArrayRow::Header(id, Box::new(self.get(id)?.header.clone())));
        let mut rows: Vec<_> = changed.iter().filter_map(header).collect();
        for change in changes {
            let JournalChange::Event { id, event, .. } = change else {
                continue;
            };
            let Event::Submit {
                membership: Some(membership),
                ..
            } = &event.event
            else {
                continue;
            };
            if let Some(element) = membership.element {
                let member = Member {
                    id: *id,
                    index: element.index,
                    progress: Progress::NEW,
                };
                push_member(&mut rows, element.array, member);
            }
            if let Some(old) = membership.replaces.filter(|old| self.successors.contains_key(old)) {
                rows.push(ArrayRow::Replaced(old, *id));
            }
        }
        rows
    }

    /// The rows that describe all arrays, for a ledger that is rewritten.
    pub fn all_rows(&self) -> Vec<ArrayRow> {
        let mut rows = Vec::new();
        for (&id, array) in &self.by_id {
            rows.push(ArrayRow::Header(id, Box::new(array.header.clone())));
            for &member in array.members.all() {
                push_member(&mut rows, id, member);
            }
        }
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

    pub fn restore_row(&mut self, row: ArrayRow) {
        match row {
            ArrayRow::Header(id, header) => self.put(id, *header),
            ArrayRow::Members(array, runs) => {
                for MemberRun(first, index, len, progress) in runs {
                    for (id, index) in (first.0..=u64::MAX).zip(index..=u32::MAX).take(len as usize) {
                        self.add_member(
                            array,
                            Member {
                                id: JobId(id),
                                index,
                                progress,
                            },
                        );
                    }
                }
            }
            ArrayRow::Former(array, jobs) => {
                for (id, index) in jobs {
                    if let Some(slot) = self.get(array).and_then(|array| array.members.slot_of(index)) {
                        self.places.insert(id.0, array, slot);
                    }
                }
            }
            ArrayRow::Replaced(old, new) => _ = self.successors.insert(old, new),
        }
    }

    /// Notes the end of a job that the ledger lists.
    pub fn restore_end(&mut self, id: JobId, end: &InactiveJob) {
        if let Some((array, slot)) = self.slot_mut(id)
            && array.members.at(slot).id == id
        {
            array
                .members
                .set_progress(slot, Progress::ended(end.reach, &end.outcome));
            array.header.t_last_end = array.header.t_last_end.max(end.time);
        }
    }

    /// Rebuilds the arrays from their jobs, when there is no ledger.
    pub fn recover(&mut self, mut jobs: Vec<RecoveredJob>) {
        jobs.sort_by_key(|job| job.arrival);
        for job in jobs {
            let (t_submit, id) = job.arrival;
            if let Some(element) = job.membership.element {
                if self.get(element.array).is_none() {
                    let mut header = Header::new(job.userid, String::new(), t_submit);
                    header.is_complete = true;
                    self.put(element.array, header);
                }
                if let Some(array) = self.by_id.get_mut(&element.array) {
                    let header = &mut array.header;
                    header.t_run = header.t_run.into_iter().chain(job.t_run).min();
                    if let Some(name) = job.name {
                        header.name = name;
                    }
                }
            }
            self.record(id, job.membership);
            if let Some(end) = &job.end {
                self.restore_end(id, end);
            }
        }
    }

    /// Ends a restart, once the table and the history have all jobs and before any is advanced. `now` is on the steady clock.
    pub fn finish_restart(&mut self, jobs: &Jobs, history: &History, now: Timestamp) {
        self.successors.retain(|&old, _| history.get(old).is_some());
        for (&id, array) in &mut self.by_id {
            array.records = 0;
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
        for (id, array, _) in self.places.iter() {
            if (history.get(JobId(id)).is_some() || jobs.get(JobId(id)).is_some())
                && let Some(array) = self.by_id.get_mut(&array)
            {
                array.records += 1;
            }
        }
        self.forget_oldest_purged();
    }
}

// SPDX-License-Identifier: MPL-2.0
//! The jobs whose fingerprints are known, and their stored form.
//!
//! Jobs that must outlast a purge are appended to one KVS value, with a row of JSON on each line. A row may name a job
//! whose submission then failed to commit. That does no harm: a job that is neither present nor known to have completed
//! is never found. The value is rewritten once most of its entries are outdated or forgotten.

use std::collections::{BTreeMap, BTreeSet};

use ferroflux_format::{JobId, UserId, eventlog};
use ferroflux_jobspec::Fingerprint;
use ferroflux_wire::Error;
use ferroflux_wire::proto::kvs::Op;

use crate::job_manager::{check_count, stored};

pub const KEY: &str = "checkpoint.job-resume";

/// The value is rewritten when it has four times the entries that it needs, and this many more.
const SPARE_ENTRIES: usize = if cfg!(test) { 4 } else { 1 << 16 };
/// The most entries in one row of a value that is rewritten.
const ROW_ENTRIES: usize = 4096;

/// Whether a job is remembered after it is purged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Retention {
    /// No `--resume` has submitted or found it, so it is forgotten with its record.
    UntilPurged,
    /// It will be remembered.
    Kept,
    /// It has completed, and is purged.
    Completed,
}

#[derive(Clone, Copy)]
pub struct Entry {
    pub user: UserId,
    pub fingerprint: Fingerprint,
    pub retention: Retention,
    /// The highest id at the time when the job first stopped waiting for an array.
    pub released_at: Option<JobId>,
}

impl Entry {
    pub fn new(user: UserId, fingerprint: Fingerprint, retention: Retention) -> Entry {
        Entry {
            user,
            fingerprint,
            retention,
            released_at: None,
        }
    }

    fn stored(self, id: JobId) -> StoredEntry {
        let has_completed = self.retention == Retention::Completed;
        (id, self.user, self.fingerprint, has_completed, self.released_at)
    }
}

/// A job as it is stored. The fourth field says whether it has completed and is purged.
type StoredEntry = (JobId, UserId, Fingerprint, bool, Option<JobId>);

fn to_row(entries: &[StoredEntry]) -> Vec<u8> {
    let mut row = stored::to_json(&entries);
    row.push(b'\n');
    row
}

#[derive(Default)]
pub struct FingerprintIndex {
    by_id: BTreeMap<JobId, Entry>,
    by_fingerprint: BTreeSet<(UserId, Fingerprint, JobId)>,
    /// Each user's jobs that outlast a purge.
    lasting: BTreeMap<UserId, BTreeSet<JobId>>,
    unsaved: Vec<StoredEntry>,
    /// How many entries the stored value has.
    stored_count: usize,
}

impl FingerprintIndex {
    pub fn get(&self, id: JobId) -> Option<Entry> {
        self.by_id.get(&id).copied()
    }

    /// A user's jobs with a fingerprint, from an id on.
    pub fn find(&self, user: UserId, fingerprint: Fingerprint, from: JobId) -> impl Iterator<Item = JobId> {
        let range = (user, fingerprint, from)..=(user, fingerprint, JobId(u64::MAX));
        self.by_fingerprint.range(range).map(|&(.., id)| id)
    }

    /// Adds a job, or changes its retention.
    pub fn put(&mut self, id: JobId, entry: Entry) {
        self.insert(id, entry);
        if entry.retention != Retention::UntilPurged {
            self.unsaved.push(entry.stored(id));
        }
    }

    fn insert(&mut self, id: JobId, entry: Entry) {
        self.remove(id);
        self.by_id.insert(id, entry);
        self.by_fingerprint.insert((entry.user, entry.fingerprint, id));
        if entry.retention != Retention::UntilPurged {
            self.lasting.entry(entry.user).or_default().insert(id);
        }
    }

    pub fn remove(&mut self, id: JobId) {
        if let Some(entry) = self.by_id.remove(&id) {
            self.by_fingerprint.remove(&(entry.user, entry.fingerprint, id));
            if let Some(ids) = self.lasting.get_mut(&entry.user) {
                ids.remove(&id);
            }
        }
    }

    /// Lets only the latest `most` jobs of each user but `owner` outlast a purge. An older job stays for as long as it
    /// `has_record`.
    pub fn limit_guests(&mut self, owner: UserId, most: usize, has_record: impl Fn(JobId) -> bool) {
        let mut surplus = Vec::new();
        for (_, ids) in self.lasting.iter().filter(|(user, _)| **user != owner) {
            surplus.extend(ids.iter().copied().take(ids.len().saturating_sub(most)));
        }
        for id in surplus {
            if has_record(id) {
                let retention = Retention::UntilPurged;
                self.insert(
                    id,
                    Entry {
                        retention,
                        ..self.by_id[&id]
                    },
                );
            } else {
                self.remove(id);
            }
        }
    }

    /// The write that stores the changes since the last call.
    pub fn take_write(&mut self) -> Option<Op> {
        if self.unsaved.is_empty() {
            return None;
        }
        let changes = std::mem::take(&mut self.unsaved);
        self.stored_count += changes.len();
        let needed: usize = self.lasting.values().map(BTreeSet::len).sum();
        if self.stored_count <= 4 * needed + SPARE_ENTRIES {
            return Some(Op::append(KEY, to_row(&changes)));
        }
        self.stored_count = needed;
        let ids = self.lasting.values().flatten();
        let entries: Vec<_> = ids.map(|id| self.by_id[id].stored(*id)).collect();
        let rows: Vec<_> = entries.chunks(ROW_ENTRIES).map(to_row).collect();
        Some(Op::put(KEY, rows.concat()))
    }

    /// Reads stored rows. A damaged one is passed over, and its error returned.
    pub fn restore(&mut self, rows: &[u8]) -> Result<(), Error> {
        let mut result = Ok(());
        for row in eventlog::lines(rows) {
            let entries: Vec<StoredEntry> = serde_json::from_slice(row).unwrap_or_else(|error| {
                result = Err(Error::invalid(error));
                Vec::new()
            });
            self.stored_count += entries.len();
            for (id, user, fingerprint, has_completed, released_at) in entries {
                let retention = if has_completed {
                    Retention::Completed
                } else {
                    Retention::Kept
                };
                self.insert(
                    id,
                    Entry {
                        user,
                        fingerprint,
                        retention,
                        released_at,
                    },
                );
            }
        }
        result
    }

    pub fn check_invariants(&self) -> Result<(), String> {
        check_count("jobs with a fingerprint", self.by_fingerprint.len(), self.by_id.len())
    }
}

#[cfg(test)]
mod tests {
    use ferroflux_jobspec::JobRequest;

    use super::*;

    #[test]
    fn only_a_guests_latest_jobs_outlast_a_purge_in_memory_and_in_the_store() {
        let fingerprint = Fingerprint::of(&JobRequest::new(["sim"]).build().unwrap());
        let (owner, guest) = (UserId(1), UserId(2));
        let mut index = FingerprintIndex::default();
        for id in 1..=40 {
            let user = if id <= 3 { owner } else { guest };
            index.put(JobId(id), Entry::new(user, fingerprint, Retention::Kept));
        }
        index.limit_guests(owner, 2, |id| id == JobId(5));
        let known = |user| Vec::from_iter(index.find(user, fingerprint, JobId(0)).map(|id| id.0));
        assert_eq!([known(owner), known(guest)], [[1, 2, 3], [5, 39, 40]]);
        assert_eq!(index.get(JobId(5)).unwrap().retention, Retention::UntilPurged);
        index.take_write().unwrap();
        assert_eq!(index.stored_count, 5);
    }
}

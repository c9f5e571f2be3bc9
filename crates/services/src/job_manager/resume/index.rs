// SPDX-License-Identifier: MPL-2.0
//! The jobs whose fingerprints are known, and their stored form.
//!
//! Jobs that must outlast a purge are appended to one KVS value, with a row of JSON on each line. A row may name a job
//! whose submission then failed to commit. That does no harm: a job that is neither present nor known to have completed
//! is never found.

use std::collections::{BTreeMap, BTreeSet};

use ferroflux_format::{JobId, UserId, eventlog};
use ferroflux_jobspec::Fingerprint;
use ferroflux_wire::Error;
use ferroflux_wire::proto::kvs::Op;

use crate::job_manager::{check_count, stored};

pub const KEY: &str = "checkpoint.job-resume";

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
}

/// A job as it is stored. The last field says whether it has completed and is purged.
type StoredEntry = (JobId, UserId, Fingerprint, bool);

#[derive(Default)]
pub struct FingerprintIndex {
    by_id: BTreeMap<JobId, Entry>,
    by_fingerprint: BTreeSet<(UserId, Fingerprint, JobId)>,
    unsaved: Vec<StoredEntry>,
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
            let has_completed = entry.retention == Retention::Completed;
            self.unsaved.push((id, entry.user, entry.fingerprint, has_completed));
        }
    }

    fn insert(&mut self, id: JobId, entry: Entry) {
        if let Some(former) = self.by_id.insert(id, entry) {
            self.by_fingerprint.remove(&(former.user, former.fingerprint, id));
        }
        self.by_fingerprint.insert((entry.user, entry.fingerprint, id));
    }

    pub fn remove(&mut self, id: JobId) {
        if let Some(entry) = self.by_id.remove(&id) {
            self.by_fingerprint.remove(&(entry.user, entry.fingerprint, id));
        }
    }

    /// The write that stores the changes since the last call.
    pub fn take_write(&mut self) -> Option<Op> {
        if self.unsaved.is_empty() {
            return None;
        }
        let mut row = stored::to_json(&std::mem::take(&mut self.unsaved));
        row.push(b'\n');
        Some(Op::append(KEY, row))
    }

    /// Reads stored rows. A damaged one is passed over, and its error returned.
    pub fn restore(&mut self, rows: &[u8]) -> Result<(), Error> {
        let mut result = Ok(());
        for row in eventlog::lines(rows) {
            let entries: Vec<StoredEntry> = serde_json::from_slice(row).unwrap_or_else(|error| {
                result = Err(Error::invalid(error));
                Vec::new()
            });
            for (id, user, fingerprint, has_completed) in entries {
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

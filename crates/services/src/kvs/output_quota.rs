// SPDX-License-Identifier: MPL-2.0
//! The quota on what each guest's jobs keep in the store: their output, and all else in their namespaces.
//!
//! A job counts from its first write until it is purged. The count follows the transactions that pass: a write to a
//! guest's namespace adds to it, `Freeze` at an attempt's end keeps it, and the `Prune` of a purge takes it off. The
//! counts of ended jobs are saved below [`DIRECTORY`], in those same transactions, so a restart reads one key for each
//! guest. Dumps leave that directory out, so restored jobs do not count.
//!
//! A transaction is counted before it is committed, so that those under way cannot pass the quota together. If it then
//! fails, its charges are refunded.

use std::collections::BTreeSet;
use std::sync::Arc;

use ferroflux_format::{UserId, size};
use ferroflux_service::{AccessPolicy, Config};
use ferroflux_store::disk::Disk;
use ferroflux_store::{OWNER, StoreTransaction, View};
use ferroflux_wire::proto::kvs::{Key, Op, PRIMARY};
use ferroflux_wire::{Errno, Error};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

/// It holds `users.UID`, the bytes of a guest's ended jobs, and a [`SavedJob`] under the key of each such job.
const DIRECTORY: &str = "ferroflux.output-quota";
/// Every attempt may store this much, and is not counted after its end if it has stored no more. So a guest who is at the
/// quota can still run jobs that write to files, and an ordinary job costs no extra write.
const FREE_BYTES: u64 = 16 << 10;
/// By default a guest may have `1 / SHARES` of the disk space that the store can use.
const SHARES: u64 = 10;
/// The default on a disk whose size is unknown.
const FALLBACK_QUOTA: u64 = 1 << 30;

#[derive(Serialize, Deserialize)]
struct SavedJob {
    user: UserId,
    bytes: u64,
}

/// The bytes of one guest.
#[derive(Default)]
struct StoredBytes {
    all: u64,
    /// The part that belongs to ended attempts, which is saved.
    ended: u64,
}

/// The namespace of a guest's running job.
struct RunningJob {
    user: UserId,
    bytes: u64,
    /// Its bytes go on counting after the namespace is gone.
    has_ended: bool,
}

impl RunningJob {
    fn new(user: UserId) -> RunningJob {
        RunningJob {
            user,
            bytes: 0,
            has_ended: false,
        }
    }
}

/// One change of the counts.
pub(super) enum QuotaChange {
    Write { namespace: String, bytes: u64 },
    End { namespace: String, bytes: u64 },
    Purge { user: UserId, bytes: u64 },
}

pub(super) struct OutputQuota {
    instance_owner: UserId,
    disk: Arc<dyn Disk>,
    has_guests: bool,
    configured: Option<u64>,
    /// It never falls, so a disk that something else fills makes jobs wait, and fails none.
    default: u64,
    users: FxHashMap<UserId, StoredBytes>,
    running: FxHashMap<String, RunningJob>,
}

fn saved_key(name: &str) -> Key {
    format!("{DIRECTORY}.{name}").into()
}

fn read_saved<T: serde::de::DeserializeOwned>(name: &str, view: &View) -> Option<T> {
    serde_json::from_slice(&view.get(&saved_key(name), OWNER).ok()?).ok()
}

impl OutputQuota {
    pub fn new(instance_owner: UserId, disk: Arc<dyn Disk>, view: &View) -> OutputQuota {
        let mut users = FxHashMap::default();
        for entry in view.list(&saved_key("users"), OWNER).unwrap_or_default() {
            if let (Ok(user), Some(ended)) = (entry.name.parse(), read_saved(&format!("users.{}", entry.name), view)) {
                users.insert(user, StoredBytes { all: ended, ended });
            }
        }
        let running = FxHashMap::default();
        OutputQuota {
            instance_owner,
            disk,
            has_guests: false,
            configured: None,
            default: 0,
            users,
            running,
        }
    }

    pub fn configure(&mut self, config: &Config) {
        let policy = AccessPolicy::read(config).unwrap_or_default();
        self.has_guests = policy.allow_guest_user;
        self.configured = policy.limits.stored_output;
        if self.has_guests {
            self.measure_disk();
        }
    }

    fn measure_disk(&mut self) {
        let room = self
            .disk
            .available()
            .map(|free| free + self.disk.reserve() + self.disk.usage().unwrap_or(0));
        self.default = self.default.max(room.map_or(FALLBACK_QUOTA, |room| room / SHARES));
    }

    /// Counts a transaction, and adds to it the writes that save the counts. It fails with `EDQUOT`, and counts nothing,
    /// if the transaction would take a guest past the quota.
    pub fn charge(&mut self, transaction: &mut StoreTransaction, view: &View) -> Result<Vec<QuotaChange>, Error> {
        let mut charges = Vec::new();
        if !self.has_guests && self.users.is_empty() {
            return Ok(charges);
        }
        let mut saves = Vec::new();
        let mut changed_users = BTreeSet::new();
        let is_owners = transaction.cred.is_owner();
        for op in &transaction.ops {
            match op {
                // An attempt's first transaction makes its namespace, and copies the input of the last attempt there.
                Op::EnsureNamespace(namespace, user)
                    if is_owners && self.is_guest(*user) && view.namespace(namespace, OWNER).is_err() =>
                {
                    self.running.entry(namespace.clone()).or_insert(RunningJob::new(*user));
                }
                Op::Put(key, value) | Op::Append(key, value) if key.namespace != PRIMARY => {
                    if !is_owners && view.namespace(&key.namespace, transaction.cred).is_err() {
                        // The namespace is another user's, and the store will refuse.
                        continue;
                    }
                    let bytes = (key.path.len() + value.size()) as u64;
                    let Some((user, job_bytes)) = self.add_write(&key.namespace, bytes, view) else {
                        continue;
                    };
                    charges.push(QuotaChange::Write {
                        namespace: key.namespace.to_string(),
                        bytes,
                    });
                    if job_bytes > FREE_BYTES
                        && !transaction.ends_job
                        && let Err(error) = self.check(user)
                    {
                        self.refund(charges);
                        return Err(error);
                    }
                }
                Op::Freeze(namespace, key) if is_owners => {
                    let Some(job) = self.running.get_mut(namespace).filter(|job| job.bytes > FREE_BYTES) else {
                        continue;
                    };
                    let Some((directory, _)) = key.path.rsplit_once('.') else {
                        continue;
                    };
                    let (user, bytes) = (job.user, job.bytes);
                    job.has_ended = true;
                    self.users.entry(user).or_default().ended += bytes;
                    charges.push(QuotaChange::End {
                        namespace: namespace.clone(),
                        bytes,
                    });
                    // Each attempt of a job is frozen below the same directory, and one purge removes them all.
                    let earlier = read_saved(directory, view).map_or(0, |saved: SavedJob| saved.bytes);
                    let saved = SavedJob {
                        user,
                        bytes: earlier + bytes,
                    };
                    saves.push(Op::put(saved_key(directory), serde_json::json!(saved).to_string()));
                    changed_users.insert(user);
                }
                Op::Prune(key) if is_owners && key.namespace == PRIMARY => {
                    let Some(SavedJob { user, bytes }) = read_saved(&key.path, view) else {
                        continue;
                    };
                    let usage = self.users.entry(user).or_default();
                    let bytes = bytes.min(usage.ended);
                    usage.ended -= bytes;
                    usage.all = usage.all.saturating_sub(bytes);
                    charges.push(QuotaChange::Purge { user, bytes });
                    saves.push(Op::Prune(saved_key(&key.path)));
                    changed_users.insert(user);
                }
                _ => {}
            }
        }
        for user in changed_users {
            saves.push(Op::put(
                saved_key(&format!("users.{user}")),
                self.users[&user].ended.to_string(),
            ));
        }
        transaction.ops.append(&mut saves);
        Ok(charges)
    }

    fn is_guest(&self, user: UserId) -> bool {
        user != self.instance_owner && user != UserId::UNKNOWN
    }

    /// Counts a write, if the namespace is a guest's. Gives the guest, and the bytes of the namespace.
    fn add_write(&mut self, namespace: &str, bytes: u64, view: &View) -> Option<(UserId, u64)> {
        let mut added = bytes;
        if !self.running.contains_key(namespace) {
            let user = view.namespace(namespace, OWNER).ok()?.owner;
            if !self.is_guest(user) {
                return None;
            }
            // A job that has outlived a restart has output already.
            added += view
                .value(&Key::new(namespace.to_owned(), "output"), OWNER)
                .map_or(0, |output| output.size());
            self.running.insert(namespace.to_owned(), RunningJob::new(user));
        }
        let job = self.running.get_mut(namespace)?;
        job.bytes += added;
        self.users.entry(job.user).or_default().all += added;
        Some((job.user, job.bytes))
    }

    fn check(&mut self, user: UserId) -> Result<(), Error> {
        let used = self.users[&user].all;
        if self.configured.is_none() && used > self.default {
            // Room may have been made since the last time.
            self.measure_disk();
        }
        let quota = self.configured.unwrap_or(self.default);
        if used <= quota {
            return Ok(());
        }
        let most = size::format(quota);
        let cause = format_args!("a guest's jobs may store {most} until they are purged (access.limits.stored-output)");
        Err(Error::new(Errno::EDQUOT, cause))
    }

    /// Takes back the charges of a transaction that was not committed.
    pub fn refund(&mut self, charges: Vec<QuotaChange>) {
        for charge in charges {
            match charge {
                QuotaChange::Write { namespace, bytes } => {
                    let Some(job) = self.running.get_mut(&namespace) else {
                        continue;
                    };
                    job.bytes = job.bytes.saturating_sub(bytes);
                    let usage = self.users.entry(job.user).or_default();
                    usage.all = usage.all.saturating_sub(bytes);
                }
                QuotaChange::End { namespace, bytes } => {
                    let Some(job) = self.running.get_mut(&namespace) else {
                        continue;
                    };
                    job.has_ended = false;
                    let usage = self.users.entry(job.user).or_default();
                    usage.ended = usage.ended.saturating_sub(bytes);
                }
                QuotaChange::Purge { user, bytes } => {
                    let usage = self.users.entry(user).or_default();
                    usage.all += bytes;
                    usage.ended += bytes;
                }
            }
        }
    }

    /// Notes that a namespace is gone.
    pub fn forget(&mut self, namespace: &str) {
        if let Some(job) = self.running.remove(namespace).filter(|job| !job.has_ended) {
            let usage = self.users.entry(job.user).or_default();
            usage.all = usage.all.saturating_sub(job.bytes);
        }
    }
}

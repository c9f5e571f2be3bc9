// SPDX-License-Identifier: MPL-2.0
//! The one owner of a store's files: commits transactions in groups, spills the tree and makes checkpoints.
//!
//! Each method blocks, and leaves the store as it was if it fails.

use std::mem;
use std::sync::Arc;

use ferroflux_wire::proto::content::HashAlgorithm;
use ferroflux_wire::proto::kvs::{Key, Op, PRIMARY, StoreIdentity, TreeObject};
use ferroflux_wire::{Cred, Errno, Error};
use smallvec::{SmallVec, smallvec};
use smol_str::SmolStr;

use crate::catalog::{Catalog, Checkpoint};
use crate::disk::Disk;
use crate::draft::{Commit, Draft, Undo};
use crate::edit::Edit;
use crate::log::{Appender, RecordItem};
use crate::stage::{SharedPieces, Spill};
use crate::tree::{Directory, Encoder, NodeLink, StoredValue, TreeEntry, Verbatim};
use crate::view::{LastLink, Namespace, View};
use crate::{OWNER, StoreOptions, catalog, objects, path};

/// The tree is spilled after this many edits, which bounds the memory that it takes.
const SPILL_EDITS: usize = if cfg!(test) { 20 } else { 1 << 13 };

/// A durable store makes a checkpoint each time its log has grown this much, which bounds a replay.
const CHECKPOINT_BYTES: u64 = if cfg!(test) { 1 << 13 } else { 1 << 25 };

/// Any store makes one when this many rows wait for the catalog.
const CHECKPOINT_ROWS: usize = if cfg!(test) { 50 } else { 1 << 14 };

/// How the names of jobs' namespaces begin, and how deep one may be below `job.A.B.C.D.attempt.N.guest`.
const GUEST_PREFIX: &str = "job-";
const MAX_GUEST_DEPTH: usize = path::MAX_KEY_DEPTH - 8;

/// Changes that are made together or not at all.
#[derive(Clone, Debug)]
pub struct StoreTransaction {
    /// The changes, in order.
    pub ops: Vec<Op>,
    /// Who asks for them.
    pub cred: Cred,
    /// Whether they are needed to end a job, and so may use the reserve when the disk is full.
    pub ends_job: bool,
}

impl StoreTransaction {
    /// An ordinary transaction.
    pub fn new(ops: Vec<Op>, cred: Cred) -> StoreTransaction {
        StoreTransaction {
            ops,
            cred,
            ends_job: false,
        }
    }

    /// Whether it reads the content store, which may take long.
    pub fn has_objects(&self) -> bool {
        self.objects().next().is_some()
    }

    /// The number of bytes in its values.
    pub fn size(&self) -> usize {
        self.ops
            .iter()
            .map(|op| {
                if let Op::Put(_, value) | Op::Append(_, value) = op {
                    value.size()
                } else {
                    0
                }
            })
            .sum()
    }

    pub(crate) fn objects(&self) -> impl Iterator<Item = &TreeObject> {
        self.ops.iter().filter_map(|op| {
            if let Op::PutObject(_, object) = op {
                Some(object)
            } else {
                None
            }
        })
    }
}

/// Whether each transaction of a group needs a namespace version of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Versions {
    /// Each transaction makes a version.
    Each,
    /// They may share one, which saves copying the path to its keys for each. The first [`Commit`] then has all the
    /// changes.
    Last,
}

/// An open store.
pub struct Writer {
    pub(crate) options: StoreOptions,
    pub(crate) head: View,
    pub(crate) appender: Appender,
    pub(crate) catalog: Catalog,
    pub(crate) shared: SharedPieces,
    /// Trees whose blobs garbage collection has dropped. They are hashed again when a blob is not found.
    pub(crate) unhashed: Vec<Directory>,
    /// Set when a write of the manifest has failed, and so may or may not have taken effect. The manifest must then be
    /// written again before the next record.
    pub(crate) manifest_in_doubt: bool,
    pub(crate) edits_since_spill: usize,
    pub(crate) checkpointed: u64,
    /// The start has not verified the log before this address.
    pub(crate) unverified: u64,
    /// The size of the log at which the reserve is next resized.
    pub(crate) reserve_due: u64,
    /// The most that the reserve has held when the disk refused a write.
    pub(crate) largest_reserve: u64,
    /// The size of the last record that the disk refused.
    pub(crate) refused_size: u64,
    pub(crate) warnings: Vec<Error>,
    pub(crate) failure: Option<Error>,
}

impl Writer {
    pub(crate) fn new(options: StoreOptions, head: View, appender: Appender, catalog: Catalog) -> Writer {
        let is_collected = appender.log.manifest.is_collected();
        let unhashed = head
            .namespaces()
            .filter(|_| is_collected)
            .map(|(_, namespace)| namespace.root.clone())
            .collect();
        Writer {
            options,
            head,
            appender,
            catalog,
            shared: SharedPieces::default(),
            unhashed,
            manifest_in_doubt: false,
            edits_since_spill: 0,
            checkpointed: 0,
            unverified: 0,
            reserve_due: 0,
            largest_reserve: 0,
            refused_size: 0,
            warnings: Vec::new(),
            failure: None,
        }
    }

    /// The state after the last commit.
    pub fn view(&self) -> &View {
        &self.head
    }

    /// The hash that names blobs. It is fixed when the store is made.
    pub fn hash(&self) -> HashAlgorithm {
        self.appender.log.manifest.hash
    }

    /// A unique name for this store. It is a hash of the id, which must stay secret because it salts the log's
    /// checksums.
    pub fn identity(&self) -> StoreIdentity {
        let store = objects::digest(HashAlgorithm::Sha256, self.appender.log.manifest.id.as_bytes()).to_string();
        StoreIdentity {
            store,
            durable: self.is_durable(),
        }
    }

    /// Whether commits are synced.
    pub fn is_durable(&self) -> bool {
        self.appender.disk.is_durable()
    }

    /// Whether the next commit will neither sync nor make a checkpoint.
    pub fn is_quick(&self) -> bool {
        !self.is_durable() && self.catalog.waiting_rows() < CHECKPOINT_ROWS
    }

    /// Why the last write failed, if it did.
    pub fn failure(&self) -> Option<&Error> {
        self.failure.as_ref()
    }

    /// Changes [`StoreOptions::maxdirent`] for the directories that have not been hashed.
    pub fn set_maxdirent(&mut self, maxdirent: usize) {
        self.options.maxdirent = maxdirent;
    }

    /// The size of the log, in bytes.
    pub fn log_size(&self) -> u64 {
        self.appender.end()
    }

    /// The room that the store's files take, in bytes, apart from the reserve.
    pub fn disk_size(&self) -> Result<u64, Error> {
        Ok(self.appender.disk.usage()?)
    }

    /// The disk that holds the store.
    pub fn disk(&self) -> Arc<dyn Disk> {
        self.appender.disk.clone()
    }

    /// Takes the errors that have occurred since the last call and failed no request.
    pub fn take_warnings(&mut self) -> Vec<Error> {
        mem::take(&mut self.warnings)
    }

    /// Commits transactions in order, with one write and one sync. Each succeeds or fails by itself, unless the disk
    /// fails them all.
    pub fn commit(&mut self, transactions: &[StoreTransaction], versions: Versions) -> Vec<Result<Commit, Error>> {
        self.recover_blobs(transactions);
        let mut results = self.commit_group(transactions, versions);
        if self.failure.is_some() {
            self.retry_from_reserve(transactions, &mut results);
        }
        self.checkpoint_if_due();
        results
    }

    pub(crate) fn commit_group(
        &mut self,
        transactions: &[StoreTransaction],
        versions: Versions,
    ) -> Vec<Result<Commit, Error>> {
        let mut undo = Undo::default();
        // Staging the group as one transaction is fastest. If that fails it is undone, and each transaction is staged
        // alone, so that only the faulty ones fail.
        let is_joined = versions == Versions::Last && transactions.len() > 1;
        let mut results: Vec<_> = match is_joined.then(|| self.stage(transactions, &mut undo)) {
            Some(Ok(commits)) => commits.into_iter().map(Ok).collect(),
            None | Some(Err(_)) => transactions
                .chunks(1)
                .map(|one| Ok(self.stage(one, &mut undo)?.remove(0)))
                .collect(),
        };
        let spill = self.edits_since_spill >= SPILL_EDITS;
        let written = if spill {
            self.spill(undo)
        } else {
            self.flush_or_undo(undo).map(|()| Vec::new())
        };
        match written {
            Ok(spilled) => {
                // Readers get the spilled namespaces, so that they drop their references to the nodes in memory too.
                if let Some(last) = results.iter_mut().flatten().last() {
                    last.changed.extend(spilled);
                }
            }
            Err(error) => results.fill_with(|| Err(error.clone())),
        }
        results
    }

    /// Commits one transaction of the instance owner.
    pub fn apply(&mut self, ops: Vec<Op>) -> Result<Commit, Error> {
        self.commit(&[StoreTransaction::new(ops, crate::OWNER)], Versions::Each)
            .remove(0)
    }

    /// Records the present state, so that the next start replays nothing.
    pub fn checkpoint(&mut self) -> Result<(), Error> {
        self.spill(Undo::default())?;
        if self.checkpointed == self.appender.end() && self.catalog.waiting_rows() == 0 {
            return Ok(());
        }
        let namespaces = self.head.encode(&mut Verbatim)?;
        self.catalog.save(&Checkpoint {
            position: self.appender.end(),
            namespaces,
        })?;
        self.checkpointed = self.appender.end();
        Ok(())
    }

    pub(crate) fn checkpoint_if_due(&mut self) {
        let grown = self.appender.end() - self.checkpointed;
        let is_long = self.is_durable() && grown >= CHECKPOINT_BYTES;
        // After a failed checkpoint the rows are still waiting. Requiring growth too keeps every call from trying
        // again.
        let is_full = self.catalog.waiting_rows() >= CHECKPOINT_ROWS && grown >= CHECKPOINT_ROWS as u64;
        if (is_long || is_full)
            && let Err(error) = self.checkpoint()
        {
            self.checkpointed = self.appender.end();
            self.warnings.push(error.context("cannot make a checkpoint"));
        }
    }

    /// Writes the record that has been built.
    pub(crate) fn flush(&mut self) -> Result<(), Error> {
        if self.appender.waiting() == 0 {
            return Ok(());
        }
        self.resize_reserve();
        let size = self.appender.waiting();
        let result = self.repair_manifest().and_then(|()| self.appender.flush());
        self.failure = result.clone().err();
        if result.is_err() {
            self.note_failed_write(size);
            self.appender.discard();
            self.shared.forget_from(self.appender.end());
        }
        result
    }

    fn flush_or_undo(&mut self, undo: Undo) -> Result<(), Error> {
        let flushed = self.flush();
        if flushed.is_err() {
            undo.restore(&mut self.head);
        }
        flushed
    }

    /// Writes the record, with every node that is in memory. Gives the namespaces that had such nodes.
    pub(crate) fn spill(&mut self, mut undo: Undo) -> Result<Vec<(SmolStr, Namespace)>, Error> {
        let (mut spill, mut encoded) = (Spill::new(&mut self.appender), Vec::new());
        for (name, namespace) in self.head.namespaces() {
            if let Some(NodeLink::Memory(_)) = namespace.root.link {
                undo.save(name, Some(namespace));
                namespace.encode(
                    name,
                    &mut Encoder {
                        placer: &mut spill,
                        out: &mut encoded,
                    },
                )?;
            }
        }
        let (digests, spilled) = (spill.digests, Namespace::unpack_all(&encoded)?);
        if !spilled.is_empty() {
            self.appender.add(RecordItem::Namespaces, &encoded);
        }
        self.flush_or_undo(undo)?;
        self.head.namespaces.extend(spilled.iter().cloned());
        self.catalog.digests.extend(
            digests
                .into_iter()
                .map(|(node, digest)| (catalog::DigestKey::Node(node), digest)),
        );
        self.edits_since_spill = 0;
        Ok(spilled)
    }

    /// Applies transactions to the head as one, and adds them to the record. The first gets all the changes.
    fn stage(&mut self, group: &[StoreTransaction], undo: &mut Undo) -> Result<Vec<Commit>, Error> {
        let (mark, edits_before) = (self.appender.mark(), self.edits_since_spill);
        let (mut draft, mut encoded) = (Draft::default(), Vec::new());
        let staged = group
            .iter()
            .map(|transaction| self.stage_ops(transaction, &mut draft, &mut encoded));
        let versions = match staged.collect::<Result<Vec<_>, _>>() {
            Ok(versions) => versions,
            Err(error) => {
                draft.abandon(&mut self.head);
                self.edits_since_spill = edits_before;
                self.appender.rewind(mark);
                self.shared.forget_from(mark);
                return Err(error);
            }
        };
        if !encoded.is_empty() {
            self.appender.add(RecordItem::Transaction, &encoded);
        }
        let mut changes = draft.finish(&self.head, undo);
        Ok(versions
            .into_iter()
            .map(|version| Commit {
                version,
                ..mem::take(&mut changes)
            })
            .collect())
    }

    /// Gives the version that answers the transaction.
    fn stage_ops(
        &mut self,
        StoreTransaction { ops, cred, .. }: &StoreTransaction,
        draft: &mut Draft,
        out: &mut Vec<u8>,
    ) -> Result<u64, Error> {
        let earlier = draft.touched().len();
        for op in ops {
            check_allowed(op, *cred)?;
            for edit in self.edits_for(op)? {
                edit.encode(&mut Encoder {
                    placer: &mut Spill::new(&mut self.appender),
                    out,
                })?;
                self.edits_since_spill += 1;
                self.catalog.count_removal(&edit);
                draft.apply(&mut self.head, edit, *cred)?;
                if let Some((key, _)) = draft.touched()[earlier..].last() {
                    self.check_freezable(op, key)?;
                }
            }
        }
        let last = draft.touched()[earlier..]
            .last()
            .and_then(|(key, _)| self.head.namespaces.get(&*key.namespace));
        Ok(last
            .or_else(|| self.head.namespaces.get(PRIMARY))
            .map_or(0, |namespace| namespace.version))
    }

    /// The namespace of a job must fit below the job's directory, where it goes when the job ends.
    fn check_freezable(&self, op: &Op, written: &Key) -> Result<(), Error> {
        let may_be_deep = written.path.len() > 2 * MAX_GUEST_DEPTH || matches!(op, Op::Copy(..) | Op::PutObject(..));
        if may_be_deep
            && written.namespace.starts_with(GUEST_PREFIX)
            && self
                .head
                .namespaces
                .get(&*written.namespace)
                .is_some_and(|guest| usize::from(guest.root.depth()) > MAX_GUEST_DEPTH)
        {
            let cause = format_args!(
                "{:.80}: a job's directories may nest only {MAX_GUEST_DEPTH} deep",
                written.path
            );
            return Err(Error::new(Errno::ENAMETOOLONG, cause));
        }
        Ok(())
    }

    fn edits_for(&mut self, op: &Op) -> Result<SmallVec<[Edit; 2]>, Error> {
        let mut parts = |value| self.shared.stage(&mut self.appender, value);
        let edit = match op {
            Op::Put(key, value) => Edit::Set(
                key.clone(),
                TreeEntry::Value(StoredValue::default().extended(&parts(value))),
            ),
            Op::Append(key, value) => Edit::Append(key.clone(), StoredValue(parts(value).as_slice().into())),
            Op::Unlink(key) => Edit::Unlink(key.clone()),
            Op::Prune(key) => Edit::Prune(key.clone()),
            Op::Mkdir(key) => Edit::Set(key.clone(), TreeEntry::Directory(Directory::default())),
            Op::Symlink(key, link) => {
                path::check_link(link)?;
                Edit::Set(key.clone(), TreeEntry::Symlink(Arc::new(link.clone())))
            }
            Op::PutObject(key, object) => Edit::Set(
                key.clone(),
                self.import(object.clone()).map_err(|error| error.context(key))?,
            ),
            Op::Copy(from, to) => Edit::Copy(from.clone(), to.clone()),
            Op::Move(from, to) => {
                return match self.head.find(from, LastLink::Keep, OWNER) {
                    Ok(entry) => {
                        let unlink = Edit::Unlink(from.clone());
                        Ok(match self.linked_namespace(&entry) {
                            Some(name) => freeze(name, to).into_iter().chain([unlink]).collect(),
                            None => smallvec![Edit::Copy(from.clone(), to.clone()), unlink],
                        })
                    }
                    Err(error) if [Errno::ENOENT, Errno::ENOTDIR].contains(&error.errno) => Ok(SmallVec::new()),
                    Err(error) => Err(error),
                };
            }
            Op::EnsureNamespace(name, _) if self.head.namespaces.contains_key(name.as_str()) => {
                return Ok(SmallVec::new());
            }
            Op::CreateNamespace(name, owner) | Op::EnsureNamespace(name, owner) => {
                Edit::CreateNamespace(name.into(), *owner)
            }
            Op::RemoveNamespace(name) => Edit::RemoveNamespace(name.into()),
            Op::Freeze(name, key) => return Ok(freeze(name, key).into()),
        };
        Ok(smallvec![edit])
    }

    /// The namespace to whose root `entry` is a link, if that exists.
    fn linked_namespace<'a>(&self, entry: &'a TreeEntry) -> Option<&'a str> {
        let TreeEntry::Symlink(link) = entry else { return None };
        let name = link.namespace.as_deref()?;
        (link.target == "." && name != PRIMARY && self.head.namespaces.contains_key(name)).then_some(name)
    }
}

fn freeze(namespace: &str, key: &Key) -> [Edit; 2] {
    [
        Edit::Copy(Key::new(namespace.to_owned(), ""), key.clone()),
        Edit::RemoveNamespace(namespace.into()),
    ]
}

/// Guests may not write links or references, which could make the owner's services read another user's data for them.
fn check_allowed(op: &Op, cred: Cred) -> Result<(), Error> {
    if cred.is_owner()
        || matches!(
            op,
            Op::Put(..) | Op::Append(..) | Op::Unlink(_) | Op::Prune(_) | Op::Mkdir(_)
        )
    {
        return Ok(());
    }
    Err(Error::denied(
        "a guest may only put, append, unlink and make directories",
    ))
}

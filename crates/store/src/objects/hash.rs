// SPDX-License-Identifier: MPL-2.0
//! Builds the tree objects of a part of the tree, and puts them in the content store.
//!
//! The digest of each directory is cached, so the work is proportional to the changes since the last time. Each write
//! to a value is one blob, which refers to the bytes in the log without copying them.

use std::collections::BTreeMap;
use std::task::{Poll, ready};

use bytes::Bytes;
use ferroflux_wire::Error;
use ferroflux_wire::proto::content::Blobref;
use ferroflux_wire::proto::kvs::{Hdir, Symlink, TreeObject};
use rustc_hash::FxHashMap;

use super::{digest, log_blob};
use crate::catalog::{self, DigestKey};
use crate::tree::{Directory, FANOUT, NodeId, NodeKind, NodeLink, StoredValue, TreeEntry, ValuePart, can_split};
use crate::{Writer, stage};

/// The name of the hash that divides the names in an `hdir`.
pub(super) const HDIR_FUNCTION: &str = "city32";

/// How many bytes are hashed before returning `Pending` so that commits can go on: a few milliseconds of work.
const SLICE_BYTES: usize = if cfg!(test) { 1 << 10 } else { 1 << 20 };

/// The digest of a write is remembered if it is this long.
const REMEMBERED_SIZE: u64 = if cfg!(test) { 100 } else { 1 << 12 };

impl Writer {
    /// The address of a directory.
    pub fn hash_directory(&mut self, directory: &Directory) -> Poll<Result<Blobref, Error>> {
        self.hashing(|hasher| hasher.directory(directory, 0))
    }

    /// An entry as its directory's tree object holds it.
    pub(super) fn reference(&mut self, entry: &TreeEntry) -> Poll<Result<TreeObject, Error>> {
        self.hashing(|hasher| hasher.reference(entry))
    }

    /// A directory as a plain `dir`, however large it is.
    pub(super) fn plain_directory(&mut self, directory: &Directory) -> Poll<Result<TreeObject, Error>> {
        self.hashing(|hasher| hasher.plain(directory))
    }

    /// Runs `work`, and writes the blobs that it made. Their digests are cached only if that write succeeds.
    fn hashing<T>(&mut self, work: impl FnOnce(&mut Hasher) -> Poll<Result<T, Error>>) -> Poll<Result<T, Error>> {
        let (blobs, directories, writes) = Default::default();
        let mut hasher = Hasher {
            writer: self,
            blobs,
            directories,
            writes,
            hashed_bytes: 0,
        };
        let result = work(&mut hasher);
        let Hasher {
            blobs,
            directories,
            writes,
            ..
        } = hasher;
        self.flush()?;
        self.catalog.blobs.extend(blobs);
        self.catalog.digests.extend(writes);
        for (link, blobref) in directories.into_values() {
            match link {
                NodeLink::Memory(node) => _ = node.digest.set(blobref),
                NodeLink::Stored(stored) => {
                    _ = self
                        .catalog
                        .digests
                        .insert(DigestKey::Node(stored.extent.address), blobref)
                }
            }
        }
        self.checkpoint_if_due();
        result
    }
}

struct Hasher<'a> {
    writer: &'a mut Writer,
    blobs: FxHashMap<Blobref, StoredValue>,
    directories: FxHashMap<NodeId, (NodeLink, Blobref)>,
    writes: Vec<(DigestKey, Blobref)>,
    hashed_bytes: usize,
}

impl Hasher<'_> {
    fn reference(&mut self, entry: &TreeEntry) -> Poll<Result<TreeObject, Error>> {
        Poll::Ready(Ok(match entry {
            TreeEntry::Value(value) => match value.as_inline() {
                Some(bytes) => TreeObject::Val(Bytes::copy_from_slice(bytes)),
                None => TreeObject::Valref(self.value(value)?),
            },
            TreeEntry::Directory(directory) => TreeObject::Dirref(ready!(self.directory(directory, 0))?),
            TreeEntry::Symlink(link) => TreeObject::Symlink(Symlink::clone(link)),
        }))
    }

    /// Hashes a directory, or takes its digest from the cache. `Pending` is returned only just after a digest was
    /// cached, so each call makes progress.
    fn directory(&mut self, directory: &Directory, level: u32) -> Poll<Result<Blobref, Error>> {
        let Some(link) = &directory.link else {
            return self.hash_uncached(directory, level);
        };
        let known = match (self.directories.get(&link.id()), link) {
            (Some((_, blobref)), _) => Some(*blobref),
            (None, NodeLink::Memory(node)) => node.digest.get().copied(),
            (None, NodeLink::Stored(stored)) => self.writer.catalog.digest(DigestKey::Node(stored.extent.address))?,
        };
        if let Some(blobref) = known {
            return Poll::Ready(Ok(blobref));
        }
        let blobref = ready!(self.hash_uncached(directory, level))?;
        self.directories.insert(link.id(), (link.clone(), blobref));
        if self.hashed_bytes >= SLICE_BYTES {
            Poll::Pending
        } else {
            Poll::Ready(Ok(blobref))
        }
    }

    fn hash_uncached(&mut self, directory: &Directory, level: u32) -> Poll<Result<Blobref, Error>> {
        let object = ready!(match &directory.link {
            Some(link) if directory.length > self.writer.options.maxdirent && can_split(level) =>
                self.hdir(link, level),
            _ => self.plain(directory),
        })?;
        let text = serde_json::to_vec(&object).expect("tree objects serialise to JSON");
        let blobref = self.digest(&text);
        if !self.has(blobref)? {
            let value = StoredValue(stage::store(&mut self.writer.appender, &text).into_iter().collect());
            self.add(blobref, value)?;
        }
        Poll::Ready(Ok(blobref))
    }

    fn plain(&mut self, directory: &Directory) -> Poll<Result<TreeObject, Error>> {
        let mut objects = Vec::with_capacity(directory.length);
        for (name, entry) in directory.entries(self.writer.head.nodes())? {
            objects.push((name.into(), ready!(self.reference(&entry))?));
        }
        Poll::Ready(Ok(TreeObject::Dir(BTreeMap::from_iter(objects))))
    }

    fn hdir(&mut self, link: &NodeLink, level: u32) -> Poll<Result<TreeObject, Error>> {
        // A leaf gets here only if `maxdirent` is very low. Its buckets are then temporary, so their digests are not
        // cached.
        let (buckets, are_in_tree) = match &self.writer.head.nodes().load(link)?.kind {
            NodeKind::Branch(buckets) => (*buckets.clone(), true),
            NodeKind::Leaf(entries) => (Directory::split(entries.clone(), level), false),
            NodeKind::Run(_) => return Poll::Ready(Err(crate::tree::misplaced())),
        };
        let mut objects = Vec::with_capacity(FANOUT);
        for bucket in &buckets {
            objects.push(match bucket.length {
                0 => None,
                _ if are_in_tree => Some(TreeObject::Dirref(ready!(self.directory(bucket, level + 1))?)),
                _ => Some(TreeObject::Dirref(ready!(self.hash_uncached(bucket, level + 1))?)),
            });
        }
        Poll::Ready(Ok(TreeObject::Hdir(Hdir {
            bucket: objects,
            func: HDIR_FUNCTION.to_owned(),
            size: FANOUT,
        })))
    }

    fn value(&mut self, value: &StoredValue) -> Result<Vec<Blobref>, Error> {
        let pieces: Vec<_> = value.pieces(0, self.writer.head.nodes()).collect::<Result<_, _>>()?;
        let writes = pieces.chunk_by(|_, next| !next.begins_write).map(|pieces| {
            let parts = pieces.iter().map(|piece| ValuePart::Bytes {
                begins_write: piece.begins_write,
                content: piece.content.clone(),
            });
            StoredValue(parts.collect())
        });
        writes.map(|write| self.write(write)).collect()
    }

    fn write(&mut self, write: StoredValue) -> Result<Blobref, Error> {
        let parts = (write.size() >= REMEMBERED_SIZE)
            .then(|| catalog::encode_parts(&write))
            .transpose()?;
        let subject = parts.map(|parts| DigestKey::Write(self.digest(&parts)));
        if let Some(subject) = subject
            && let Some(blobref) = self.writer.catalog.digest(subject)?
        {
            return Ok(blobref);
        }
        let blobref = self.digest(&write.read(0, u64::MAX, self.writer.head.nodes())?);
        if !self.has(blobref)? {
            self.add(blobref, write)?;
        }
        self.writes.extend(subject.map(|subject| (subject, blobref)));
        Ok(blobref)
    }

    fn digest(&mut self, bytes: &[u8]) -> Blobref {
        self.hashed_bytes += bytes.len();
        digest(self.writer.hash(), bytes)
    }

    fn has(&self, blobref: Blobref) -> Result<bool, Error> {
        Ok(self.blobs.contains_key(&blobref) || self.writer.catalog.blob(blobref)?.is_some())
    }

    fn add(&mut self, blobref: Blobref, value: StoredValue) -> Result<(), Error> {
        log_blob(&mut self.writer.appender, blobref, &value)?;
        self.blobs.insert(blobref, value);
        Ok(())
    }
}

// SPDX-License-Identifier: MPL-2.0
//! Reading keys and versions.

use ferroflux_wire::proto::kvs::{ClassicLookup, GetRoot, ListDirectory, Read, Stat, Version, WaitVersion};
use ferroflux_wire::{Bytes, Errno, Error};

use super::{EntryKind, Kvs, ListEntry, LookupFlags, Root, TreeObject, naming, unexpected};

/// A longer value is read in parts.
const READ_SIZE: u64 = 1 << 28;
/// The size of the later parts, which is the most that a guest gets in one answer.
const PART_SIZE: u64 = 1 << 26;

impl Kvs<'_> {
    /// Reads a value. Fails with `ENOENT` if there is no such key, and `EISDIR` if it is a directory.
    pub fn get(&mut self, key: &str) -> Result<Bytes, Error> {
        let first = match self.try_ours(&Read::range(self.key(key), 0, READ_SIZE)) {
            Err(error) if error.errno == Errno::EFBIG => self.try_ours(&Read::range(self.key(key), 0, PART_SIZE)),
            first => first,
        };
        let Some(first) = first? else {
            let TreeObject::Val(bytes) = self.lookup(key, LookupFlags::VALUE)? else {
                return Err(unexpected());
            };
            return Ok(bytes);
        };
        if first.size == first.bytes.len() as u64 {
            return Ok(first.bytes);
        }
        let mut whole = first.bytes.to_vec();
        for offset in (whole.len() as u64..first.size).step_by(PART_SIZE as usize) {
            let part = self
                .flux
                .call(&Read::range(self.key(key), offset, PART_SIZE.min(first.size - offset)))?;
            if part.size < first.size {
                return Err(Error::new(
                    Errno::EAGAIN,
                    format_args!("{key} was replaced while it was being read"),
                ));
            }
            whole.extend_from_slice(&part.bytes);
        }
        Ok(whole.into())
    }

    /// The entries of a directory, sorted by name. The root is `.`.
    pub fn list(&mut self, key: &str) -> Result<Vec<ListEntry>, Error> {
        if let Some(listing) = self.try_ours(&ListDirectory { key: self.key(key) })? {
            return Ok(listing.entries);
        }
        let TreeObject::Dir(entries) = self.lookup(key, LookupFlags::READDIR)? else {
            return Err(unexpected());
        };
        Ok(entries
            .into_iter()
            .map(|(name, object)| ListEntry {
                name,
                kind: kind_of(object),
            })
            .collect())
    }

    /// Whether a key is a value, a directory or a link. A link is not followed.
    pub fn kind(&mut self, key: &str) -> Result<EntryKind, Error> {
        let ours = self.try_ours(&Stat { key: self.key(key) })?;
        ours.map_or_else(|| self.lookup(key, LookupFlags::TREEOBJ).map(kind_of), Ok)
    }

    /// Looks a key up as a tree object. For a directory that means hashing all that has changed below it.
    pub fn lookup(&mut self, key: &str, flags: LookupFlags) -> Result<TreeObject, Error> {
        let namespace = self.snapshot.is_none().then(|| self.namespace.clone());
        let request = ClassicLookup {
            key: key.to_owned(),
            namespace,
            flags,
            rootdir: self.snapshot.map(TreeObject::Dirref),
        };
        self.flux
            .call(&request)
            .map_err(naming(key))?
            .val
            .ok_or_else(unexpected)
    }

    /// The root of the namespace as it is now, for [`Kvs::at`].
    pub fn root(&mut self) -> Result<Root, Error> {
        self.flux.call(&GetRoot {
            namespace: self.namespace.clone(),
        })
    }

    /// The version of the namespace, which rises with every change (RFC 9).
    pub fn version(&mut self) -> Result<u64, Error> {
        let ours = self.try_ours(&Version {
            namespace: self.namespace.clone(),
            at_least: 0,
        })?;
        ours.map_or_else(|| Ok(self.root()?.rootseq), |applied| Ok(applied.rootseq))
    }

    /// Waits until the namespace has reached a version.
    pub fn wait_version(&mut self, version: u64) -> Result<(), Error> {
        if self
            .try_ours(&Version {
                namespace: self.namespace.clone(),
                at_least: version,
            })?
            .is_none()
        {
            self.flux.call(&WaitVersion {
                namespace: self.namespace.clone(),
                rootseq: version,
            })?;
        }
        Ok(())
    }
}

fn kind_of(object: TreeObject) -> EntryKind {
    match object {
        TreeObject::Val(_) | TreeObject::Valref(_) => EntryKind::Value,
        TreeObject::Dir(_) | TreeObject::Dirref(_) | TreeObject::Hdir(_) => EntryKind::Directory,
        TreeObject::Symlink(link) => EntryKind::Symlink(link),
    }
}

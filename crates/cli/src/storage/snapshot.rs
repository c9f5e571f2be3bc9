// SPDX-License-Identifier: MPL-2.0
//! Reads every key of one snapshot from a broker.

use ferroflux_client::Client;
use ferroflux_client::kvs::{EntryKind, Kvs, ListEntry, PRIMARY};
use ferroflux_wire::proto::kvs::{Export, ExportedItem};
use ferroflux_wire::{Bytes, Errno, Error};

use super::kvs::child;

/// A walk by tree objects. It is slower than `kvs.export`, but takes any root and any broker.
pub struct SnapshotWalk<'a> {
    kvs: Kvs<'a>,
    /// The keys that are left, the next one last.
    keys: Vec<(String, EntryKind)>,
    /// The bytes of the value whose key and size were just returned.
    bytes: Option<Bytes>,
}

impl<'a> SnapshotWalk<'a> {
    /// `kvs` must be a snapshot.
    pub fn new(kvs: Kvs<'a>) -> SnapshotWalk<'a> {
        SnapshotWalk {
            kvs,
            keys: vec![(".".into(), EntryKind::Directory)],
            bytes: None,
        }
    }

    fn visit(&mut self, key: &str, kind: EntryKind) -> Result<Option<ExportedItem>, Error> {
        Ok(match kind {
            EntryKind::Symlink(link) => Some(ExportedItem::Symlink(key.to_owned(), link)),
            EntryKind::Value => {
                let bytes = self.kvs.get(key)?;
                let size = bytes.len() as u64;
                self.bytes = (size > 0).then_some(bytes);
                Some(ExportedItem::Value(key.to_owned(), size))
            }
            EntryKind::Directory => {
                let entries = self.kvs.list(key)?.into_iter().rev();
                self.keys
                    .extend(entries.map(|ListEntry { name, kind }| (child(key, &name), kind)));
                None
            }
        })
    }
}

impl Iterator for SnapshotWalk<'_> {
    type Item = Result<ExportedItem, Error>;

    fn next(&mut self) -> Option<Self::Item> {
        if let Some(bytes) = self.bytes.take() {
            return Some(Ok(ExportedItem::Bytes(bytes)));
        }
        loop {
            let (key, kind) = self.keys.pop()?;
            match self.visit(&key, kind) {
                Ok(None) => {}
                Err(error) if [Errno::ENOENT, Errno::EIO, Errno::EINVAL, Errno::ENOTDIR].contains(&error.errno) => {
                    return Some(Ok(ExportedItem::Unreadable(key, error.to_string())));
                }
                other => return other.transpose(),
            }
        }
    }
}

/// The items of a dump, from wherever they come.
pub type Items<'a> = Box<dyn Iterator<Item = Result<ExportedItem, Error>> + 'a>;

/// The primary namespace of an instance as it is now.
pub fn export(flux: &mut Client) -> Result<Items<'_>, Error> {
    let stream = flux.send(&Export)?;
    match flux.next(&stream) {
        Ok(None) => Ok(Box::new(std::iter::empty())),
        Ok(Some(first)) => {
            let parts = [Ok(first)].into_iter().chain(flux.responses(stream));
            Ok(Box::new(parts.flat_map(|part| match part {
                Ok(part) => part.items.into_iter().map(Ok).collect(),
                Err(error) => vec![Err(error)],
            })))
        }
        Err(error) if error.errno == Errno::ENOSYS => {
            let root = flux.kvs_in(PRIMARY).root()?.rootref;
            Ok(Box::new(SnapshotWalk::new(flux.kvs_in(PRIMARY).at(root))))
        }
        Err(error) => Err(error),
    }
}

// SPDX-License-Identifier: MPL-2.0
//! Walks one snapshot of the primary namespace, for a dump.

use std::vec;

use ferroflux_wire::Error;
use ferroflux_wire::proto::kvs::{ExportedItem, PRIMARY, PRIVATE_DIRECTORY, Symlink};
use smol_str::SmolStr;

use crate::tree::{Directory, StoredValue, TreeEntry};
use crate::view::{ValueReader, View};
use crate::{OWNER, log, path};

/// The most bytes in one item.
const CHUNK_SIZE: u64 = 1 << 20;

/// Every value and link, in order of name. It holds one directory of each level in memory.
pub struct Export {
    reader: ValueReader,
    /// The directories that are being walked, each with its path and the entries that are left.
    stack: Vec<(String, vec::IntoIter<(SmolStr, TreeEntry)>)>,
    /// The value that is being exported, and how many of its bytes have been returned.
    value: (StoredValue, u64),
    ready: Option<ExportedItem>,
}

impl Export {
    /// Starts on the primary namespace of a view.
    pub fn new(view: &View) -> Result<Export, Error> {
        let mut export = Export {
            reader: view.reader.clone(),
            stack: Vec::new(),
            value: Default::default(),
            ready: None,
        };
        export.ready = export.enter(String::new(), &view.namespace(PRIMARY, OWNER)?.root);
        Ok(export)
    }

    /// Starts on a directory. Returns an `Unreadable` item if some of its entries are lost.
    fn enter(&mut self, path: String, directory: &Directory) -> Option<ExportedItem> {
        let (entries, lost) = directory.readable_entries(&self.reader.0);
        let item = lost.map(|error| ExportedItem::Unreadable(format!("{path}."), log::describe(&error)));
        self.stack.push((path, entries.into_iter()));
        item
    }

    /// Starts on a value. All of it is read once first, since a tar header gives the size before the bytes and can't be
    /// withdrawn if they turn out to be damaged.
    fn announce(&mut self, key: String, value: StoredValue) -> ExportedItem {
        let mut rest = (CHUNK_SIZE..value.size()).step_by(CHUNK_SIZE as usize);
        let checked = rest.try_for_each(|offset| self.reader.read(&value, offset, CHUNK_SIZE).map(drop));
        match checked.and_then(|()| self.reader.read(&value, 0, CHUNK_SIZE)) {
            Ok(first) => {
                self.value = (value, first.len() as u64);
                self.ready = (!first.is_empty()).then_some(ExportedItem::Bytes(first));
                ExportedItem::Value(key, self.value.0.size())
            }
            Err(error) => ExportedItem::Unreadable(key, log::describe(&error)),
        }
    }
}

impl Iterator for Export {
    type Item = Result<ExportedItem, Error>;

    fn next(&mut self) -> Option<Self::Item> {
        if let Some(item) = self.ready.take() {
            return Some(Ok(item));
        }
        let (value, given) = &mut self.value;
        if *given < value.size() {
            let chunk = self.reader.read(value, *given, CHUNK_SIZE);
            *given += CHUNK_SIZE;
            return Some(chunk.map(ExportedItem::Bytes));
        }
        loop {
            let (parent, entries) = self.stack.last_mut()?;
            let Some((name, entry)) = entries.next() else {
                self.stack.pop();
                continue;
            };
            let key = path::join(parent, &name);
            let item = match entry {
                _ if key == PRIVATE_DIRECTORY => None,
                TreeEntry::Directory(directory) => self.enter(key, &directory),
                // A copy, such as that of a job's namespace at its end, can make a key longer than the limit. A restore
                // would refuse an archive that has it.
                _ if key.len() > path::MAX_KEY_SIZE => {
                    let cause = format!("its name has over {} bytes", path::MAX_KEY_SIZE);
                    Some(ExportedItem::Unreadable(format!("{key:.80}..."), cause))
                }
                TreeEntry::Value(value) => Some(self.announce(key, value)),
                TreeEntry::Symlink(link) => Some(ExportedItem::Symlink(key, Symlink::clone(&link))),
            };
            if let Some(item) = item {
                return Some(Ok(item));
            }
        }
    }
}

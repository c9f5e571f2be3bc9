// SPDX-License-Identifier: MPL-2.0
//! Turns a tree object into part of the tree. Every blob that it refers to must be in the content store, so no key ever
//! dangles. The bytes of its values are shared, not copied.

use std::collections::BTreeMap;
use std::sync::Arc;

use ferroflux_wire::Error;
use ferroflux_wire::proto::content::Blobref;
use ferroflux_wire::proto::kvs::{Hdir, TreeObject};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::tree::{Directory, StoredValue, TreeEntry};
use crate::{MAX_KEY_DEPTH, Writer, path, stage};

impl Writer {
    pub(crate) fn import(&mut self, object: TreeObject) -> Result<TreeEntry, Error> {
        Importer {
            writer: self,
            directories: FxHashMap::default(),
        }
        .entry(object, 0)
    }

    /// The entries of a `dir`, or of all the buckets of an `hdir`, or of what a `dirref` refers to.
    pub(super) fn flatten(&self, object: TreeObject) -> Result<BTreeMap<String, TreeObject>, Error> {
        let (mut entries, mut objects, mut seen) = (BTreeMap::new(), vec![object], FxHashSet::default());
        while let Some(object) = objects.pop() {
            match object {
                TreeObject::Dir(more) => entries.extend(more),
                TreeObject::Hdir(hdir) => objects.extend(buckets(hdir)?.into_iter().flatten()),
                TreeObject::Dirref(blobref) if seen.insert(blobref) => objects.push(self.read_directory(blobref)?),
                TreeObject::Dirref(_) => {}
                _ => return Err(Error::invalid("a bucket of an hdir is not a directory")),
            }
        }
        Ok(entries)
    }
}

pub(super) fn buckets(Hdir { bucket, size, .. }: Hdir) -> Result<Vec<Option<TreeObject>>, Error> {
    if bucket.len() != size {
        return Err(Error::invalid(format_args!(
            "an hdir of size {size} has {} buckets",
            bucket.len()
        )));
    }
    Ok(bucket)
}

struct Importer<'a> {
    writer: &'a mut Writer,
    /// A directory that is referred to many times is built once.
    directories: FxHashMap<Blobref, Directory>,
}

impl Importer<'_> {
    fn entry(&mut self, object: TreeObject, depth: usize) -> Result<TreeEntry, Error> {
        self.writer.edits_since_spill += 1;
        Ok(match object {
            TreeObject::Val(bytes) => {
                let parts = self.writer.shared.stage(&mut self.writer.appender, &bytes.into());
                TreeEntry::Value(StoredValue::default().extended(&parts))
            }
            TreeObject::Valref(blobs) => TreeEntry::Value(self.value(&blobs)?),
            TreeObject::Symlink(link) => path::check_link(&link).map(|()| TreeEntry::Symlink(Arc::new(link)))?,
            TreeObject::Dirref(blobref) => {
                let known = self.directories.get(&blobref).cloned();
                let directory = known.map_or_else(|| self.directory(object, depth), Ok)?;
                self.directories.insert(blobref, directory.clone());
                TreeEntry::Directory(directory)
            }
            TreeObject::Dir(_) | TreeObject::Hdir(_) => TreeEntry::Directory(self.directory(object, depth)?),
        })
    }

    fn directory(&mut self, object: TreeObject, depth: usize) -> Result<Directory, Error> {
        if depth > MAX_KEY_DEPTH {
            return Err(path::too_deep());
        }
        let mut entries = Vec::new();
        for (name, object) in self.writer.flatten(object)? {
            path::check_text(&name)?;
            if name.is_empty() || name.contains('.') {
                return Err(Error::invalid(format_args!("{name:?} cannot be a name in a directory")));
            }
            entries.push((name.into(), self.entry(object, depth + 1)?));
        }
        Ok(Directory::from_sorted(entries, 0))
    }

    fn value(&mut self, blobs: &[Blobref]) -> Result<StoredValue, Error> {
        let mut parts = Vec::new();
        for &blobref in blobs {
            parts.extend_from_slice(&self.writer.find_blob(blobref)?.0);
        }
        let value = StoredValue::default().extended(&parts);
        // An inline value would be hashed as a `val`, and its blob would not outlive garbage collection.
        Ok(match value.as_inline() {
            Some(bytes) => StoredValue::default().extended(&stage::store(&mut self.writer.appender, bytes)),
            None => value,
        })
    }
}

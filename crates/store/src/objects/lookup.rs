// SPDX-License-Identifier: MPL-2.0
//! Lookups whose answer is a tree object, in a namespace or below a `dirref`.

use std::task::{Poll, ready};

use ferroflux_wire::proto::kvs::{Key, LookupFlags, Symlink, TreeObject};
use ferroflux_wire::{Cred, Errno, Error};

use super::hash::HDIR_FUNCTION;
use super::import::buckets;
use crate::tree::{FANOUT, TreeEntry, bucket_of};
use crate::view::{self, LastLink, ValueReader};
use crate::{Writer, path};

/// The kind of tree object that a lookup asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ObjectKind {
    /// A value, as a `val`.
    Value,
    /// A directory, as a `dir`.
    Directory,
    /// A link.
    Link,
    /// The entry as its directory holds it.
    Reference,
}

impl From<LookupFlags> for ObjectKind {
    fn from(flags: LookupFlags) -> ObjectKind {
        if flags.has(LookupFlags::TREEOBJ) {
            ObjectKind::Reference
        } else if flags.has(LookupFlags::READLINK) {
            ObjectKind::Link
        } else if flags.has(LookupFlags::READDIR) {
            ObjectKind::Directory
        } else {
            ObjectKind::Value
        }
    }
}

impl ObjectKind {
    /// Whether a link at the end of the key is followed.
    pub fn last_link(self) -> LastLink {
        if matches!(self, ObjectKind::Link | ObjectKind::Reference) {
            LastLink::Keep
        } else {
            LastLink::Follow
        }
    }

    /// The answer for what was found at `key`, or `None` if it takes hashing, and so a [`ObjectQuery`].
    pub fn answer(self, entry: &TreeEntry, key: &Key, reader: &ValueReader) -> Result<Option<TreeObject>, Error> {
        match (self, entry) {
            (ObjectKind::Value, TreeEntry::Value(value)) => Ok(Some(TreeObject::Val(
                reader.read(value, 0, u64::MAX).map_err(|error| error.context(key))?,
            ))),
            (ObjectKind::Link | ObjectKind::Reference, TreeEntry::Symlink(link)) => {
                Ok(Some(TreeObject::Symlink(Symlink::clone(link))))
            }
            (ObjectKind::Reference, _) | (ObjectKind::Directory, TreeEntry::Directory(_)) => Ok(None),
            _ => Err(self.mismatch(key)),
        }
    }

    fn mismatch(self, key: &Key) -> Error {
        match self {
            ObjectKind::Value | ObjectKind::Reference => view::is_directory(key),
            ObjectKind::Directory => view::not_directory(key),
            ObjectKind::Link => Error::new(Errno::EINVAL, format_args!("{key} is not a symbolic link")),
        }
    }
}

/// A lookup that the writer answers.
#[derive(Debug)]
pub struct ObjectQuery {
    key: Key,
    root: Option<TreeObject>,
    wanted: ObjectKind,
    cred: Cred,
    /// The entry that was found, kept between calls. Otherwise each commit could change it, and the hashing might never
    /// finish.
    found: Option<TreeEntry>,
}

impl ObjectQuery {
    /// Looks for a key in its namespace, or if there is a `root`, below that.
    pub fn new(key: Key, root: Option<TreeObject>, wanted: ObjectKind, cred: Cred) -> ObjectQuery {
        ObjectQuery {
            key,
            root,
            wanted,
            cred,
            found: None,
        }
    }
}

/// Where a walk through tree objects ends.
enum Reached {
    Object(TreeObject),
    /// A link has led into a namespace.
    Key(Key),
}

impl Writer {
    /// Answers a query.
    pub fn look_up(&mut self, query: &mut ObjectQuery) -> Poll<Result<TreeObject, Error>> {
        if let Some(root) = &query.root {
            if !query.cred.is_owner() {
                return Poll::Ready(Err(Error::denied("only the instance owner may look into a snapshot")));
            }
            if let TreeObject::Dirref(blobref) = root {
                ready!(self.recover_blob(*blobref))?;
            }
            match self.walk(root, &query.key, query.wanted.last_link())? {
                Reached::Object(object) => return Poll::Ready(self.convert(object, query)),
                Reached::Key(key) => {
                    query.root = None;
                    query.key = key;
                }
            }
        }
        let find = || self.head.find(&query.key, query.wanted.last_link(), query.cred);
        let found = query.found.take().map_or_else(find, Ok)?;
        let found = &*query.found.insert(found);
        match (query.wanted.answer(found, &query.key, &self.head.reader)?, found) {
            (Some(object), _) => Poll::Ready(Ok(object)),
            (None, TreeEntry::Directory(directory)) if query.wanted == ObjectKind::Directory => {
                self.plain_directory(directory)
            }
            (None, entry) => self.reference(entry),
        }
    }

    fn walk(&self, root: &TreeObject, key: &Key, last: LastLink) -> Result<Reached, Error> {
        if !matches!(root, TreeObject::Dirref(_) | TreeObject::Dir(_) | TreeObject::Hdir(_)) {
            return Err(Error::invalid("the root of a snapshot must be a directory"));
        }
        let mut current = key.path.clone();
        'links: for _ in 0..=path::MAX_LINKS {
            let (normal, mut object) = (path::normalize(&current)?, root.clone());
            let mut rest = &*normal;
            while !rest.is_empty() {
                let (name, below) = path::split_first(rest);
                object = self.child(object, name)?.ok_or_else(|| path::missing(key))?;
                rest = below;
                if let TreeObject::Symlink(link) = &object
                    && (last == LastLink::Follow || !rest.is_empty())
                {
                    let target = path::follow(link, &key.namespace, rest);
                    if link.namespace.is_some() {
                        return Ok(Reached::Key(target));
                    }
                    current = target.path;
                    continue 'links;
                }
            }
            return Ok(Reached::Object(object));
        }
        Err(path::link_loop(key))
    }

    fn child(&self, mut object: TreeObject, name: &str) -> Result<Option<TreeObject>, Error> {
        let mut level = 0;
        loop {
            object = match object {
                TreeObject::Dir(mut entries) => return Ok(entries.remove(name)),
                TreeObject::Dirref(blobref) => self.read_directory(blobref)?,
                TreeObject::Hdir(hdir) if hdir.func == HDIR_FUNCTION && hdir.size == FANOUT => {
                    let Some(bucket) = buckets(hdir)?.swap_remove(bucket_of(name, level)) else {
                        return Ok(None);
                    };
                    level += 1;
                    bucket
                }
                TreeObject::Hdir(_) => TreeObject::Dir(self.flatten(object)?),
                TreeObject::Val(_) | TreeObject::Valref(_) | TreeObject::Symlink(_) => return Ok(None),
            }
        }
    }

    fn convert(&self, object: TreeObject, query: &ObjectQuery) -> Result<TreeObject, Error> {
        match (query.wanted, &object) {
            (ObjectKind::Reference, _)
            | (ObjectKind::Value, TreeObject::Val(_))
            | (ObjectKind::Link, TreeObject::Symlink(_)) => Ok(object),
            (ObjectKind::Value, TreeObject::Valref(blobs)) => {
                let blobs: Vec<_> = blobs
                    .iter()
                    .map(|&blobref| self.read_blob(blobref))
                    .collect::<Result<_, _>>()?;
                Ok(TreeObject::Val(blobs.concat().into()))
            }
            (ObjectKind::Directory, TreeObject::Dir(_) | TreeObject::Dirref(_) | TreeObject::Hdir(_)) => {
                self.flatten(object).map(TreeObject::Dir)
            }
            (wanted, _) => Err(wanted.mismatch(&query.key)),
        }
    }
}

// SPDX-License-Identifier: MPL-2.0
//! The namespaces as of one moment, and finding keys in them.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use ferroflux_format::UserId;
use ferroflux_wire::binary::{Malformed, Pack, Unpacker};
use ferroflux_wire::proto::kvs::{Key, ListEntry, PRIMARY};
use ferroflux_wire::{Cred, Errno, Error};
use smol_str::SmolStr;

use crate::log::Log;
use crate::path;
use crate::tree::{Directory, Encoder, Nodes, Placer, StoredValue, TreeEntry};

/// One version of a namespace.
#[derive(Clone, Debug)]
pub struct Namespace {
    /// The guest who may use it, or [`UserId::UNKNOWN`] if only the instance owner may.
    pub owner: UserId,
    /// Rises with every change.
    pub version: u64,
    /// Its root directory.
    pub root: Directory,
}

impl Namespace {
    pub(crate) fn new(owner: UserId) -> Namespace {
        Namespace {
            owner,
            version: 0,
            root: Directory::default(),
        }
    }

    pub(crate) fn encode(&self, name: &str, encoder: &mut Encoder) -> Result<(), Error> {
        encoder.out.pack_text(name);
        encoder.out.pack_number(self.owner.0.into());
        encoder.out.pack_number(self.version);
        encoder.directory(&self.root)
    }

    /// Reads all that [`Namespace::encode`] wrote to one buffer.
    pub(crate) fn unpack_all(bytes: &[u8]) -> Result<Vec<(SmolStr, Namespace)>, Malformed> {
        let (input, mut all) = (&mut Unpacker::new(bytes), Vec::new());
        while !input.rest().is_empty() {
            let (name, owner) = (input.text()?.into(), UserId(input.number()?));
            all.push((
                name,
                Namespace {
                    owner,
                    version: input.number()?,
                    root: Directory::unpack(input)?,
                },
            ));
        }
        Ok(all)
    }
}

/// How a lookup treats a link that is the last name of a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LastLink {
    /// It is followed, like those before it.
    Follow,
    /// It is the result.
    Keep,
}

/// Reads the bytes of values, even after garbage collection has removed their files.
#[derive(Clone)]
pub struct ValueReader(pub(crate) Nodes);

impl ValueReader {
    /// Forgets the nodes that were read from disk.
    pub fn drop_cache(&mut self) {
        self.0 = self.0.clone();
    }

    /// At most `limit` bytes of a value, from `offset`.
    pub fn read(&self, value: &StoredValue, offset: u64, limit: u64) -> Result<Bytes, Error> {
        value.read(offset, limit, &self.0).map(Bytes::from)
    }

    /// The bytes of a value from `offset` to the end of the put or append that wrote them.
    pub fn read_write(&self, value: &StoredValue, offset: u64) -> Result<Bytes, Error> {
        value.read_write(offset, &self.0).map(Bytes::from)
    }
}

/// Every namespace as of one moment. A clone is a snapshot.
#[derive(Clone)]
pub struct View {
    pub(crate) namespaces: BTreeMap<SmolStr, Namespace>,
    /// Reads the values that are found in this view.
    pub reader: ValueReader,
}

impl View {
    pub(crate) fn new(log: Arc<Log>) -> View {
        View {
            namespaces: BTreeMap::new(),
            reader: ValueReader(Nodes::new(log)),
        }
    }

    pub(crate) fn nodes(&self) -> &Nodes {
        &self.reader.0
    }

    /// Writes every namespace, for [`Namespace::unpack_all`].
    pub(crate) fn encode(&self, placer: &mut dyn Placer) -> Result<Vec<u8>, Error> {
        let mut out = Vec::new();
        for (name, namespace) in self.namespaces() {
            namespace.encode(name, &mut Encoder { placer, out: &mut out })?;
        }
        Ok(out)
    }

    /// Every namespace, by name.
    pub fn namespaces(&self) -> impl ExactSizeIterator<Item = (&str, &Namespace)> {
        self.namespaces
            .iter()
            .map(|(name, namespace)| (name.as_str(), namespace))
    }

    /// A namespace that the caller may use.
    pub fn namespace(&self, name: &str, cred: Cred) -> Result<&Namespace, Error> {
        let namespace = self.namespaces.get(name).ok_or_else(|| no_namespace(name))?;
        admit(cred, name, namespace).map(|()| namespace)
    }

    /// Sets a namespace to a version that a [`crate::Commit`] gives, or removes it.
    pub fn set(&mut self, name: SmolStr, namespace: Option<Namespace>) {
        match namespace {
            Some(namespace) => self.namespaces.insert(name, namespace),
            None => self.namespaces.remove(&name),
        };
    }

    /// Finds a key.
    pub fn find(&self, key: &Key, last: LastLink, cred: Cred) -> Result<TreeEntry, Error> {
        self.trace(key, last, cred, |_, _| {})
    }

    /// Finds a key. `tried` is called with the namespace and normalized path of the key, and of each key that a link
    /// leads to.
    pub fn trace(
        &self,
        key: &Key,
        last: LastLink,
        cred: Cred,
        mut tried: impl FnMut(&str, &str),
    ) -> Result<TreeEntry, Error> {
        let mut target = None;
        'links: for _ in 0..=path::MAX_LINKS {
            let current = target.as_ref().unwrap_or(key);
            let normal = path::normalize(&current.path)?;
            tried(&current.namespace, &normal);
            let mut entry = TreeEntry::Directory(self.namespace(&current.namespace, cred)?.root.clone());
            let mut rest = &*normal;
            while !rest.is_empty() {
                let (TreeEntry::Directory(directory), (name, below)) = (&entry, path::split_first(rest)) else {
                    return Err(path::missing(key));
                };
                let found = directory.get(name, self.nodes()).map_err(|error| error.context(key))?;
                entry = found.ok_or_else(|| path::missing(key))?;
                rest = below;
                if let TreeEntry::Symlink(link) = &entry
                    && (last == LastLink::Follow || !rest.is_empty())
                {
                    target = Some(path::follow(link, &current.namespace, rest));
                    continue 'links;
                }
            }
            return Ok(entry);
        }
        Err(path::link_loop(key))
    }

    /// Finds a key that must be a value.
    pub fn value(&self, key: &Key, cred: Cred) -> Result<StoredValue, Error> {
        self.find(key, LastLink::Follow, cred)?.into_value(key)
    }

    /// The whole of a value.
    pub fn get(&self, key: &Key, cred: Cred) -> Result<Bytes, Error> {
        self.reader
            .read(&self.value(key, cred)?, 0, u64::MAX)
            .map_err(|error| error.context(key))
    }

    /// The entries of a directory, sorted by name.
    pub fn list(&self, key: &Key, cred: Cred) -> Result<Vec<ListEntry>, Error> {
        let entries = self
            .find(key, LastLink::Follow, cred)?
            .into_directory(key)?
            .entries(self.nodes())?;
        Ok(entries
            .into_iter()
            .map(|(name, entry)| ListEntry {
                name: name.into(),
                kind: entry.kind(),
            })
            .collect())
    }
}

impl TreeEntry {
    /// The value that was found at `key`, or `EISDIR`.
    pub fn into_value(self, key: &Key) -> Result<StoredValue, Error> {
        if let TreeEntry::Value(value) = self {
            Ok(value)
        } else {
            Err(is_directory(key))
        }
    }

    /// The directory that was found at `key`, or `ENOTDIR`.
    pub fn into_directory(self, key: &Key) -> Result<Directory, Error> {
        if let TreeEntry::Directory(directory) = self {
            Ok(directory)
        } else {
            Err(not_directory(key))
        }
    }
}

pub(crate) fn admit(cred: Cred, name: &str, namespace: &Namespace) -> Result<(), Error> {
    if cred.is_owner() || (namespace.owner != UserId::UNKNOWN && cred.acts_for(namespace.owner)) {
        return Ok(());
    }
    // The name of a job's namespace has the job's id. In private mode, "denied" would reveal that the job exists.
    if cred.is_confined() && name != PRIMARY {
        return Err(no_namespace(name));
    }
    Err(Error::denied(format_args!(
        "the namespace {name} belongs to another user"
    )))
}

/// The error for a namespace that does not exist.
pub fn no_namespace(name: &str) -> Error {
    Error::new(Errno::ENOTSUP, format_args!("there is no namespace {name:.200}"))
}

pub(crate) fn is_directory(key: &Key) -> Error {
    Error::new(Errno::EISDIR, format_args!("{key} is a directory"))
}

pub(crate) fn not_directory(key: &Key) -> Error {
    Error::new(Errno::ENOTDIR, format_args!("{key} is not a directory"))
}

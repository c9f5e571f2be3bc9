// SPDX-License-Identifier: MPL-2.0
//! Reading values and directories as plain bytes and names. Links are followed, across namespaces too.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{Applied, Key, Symlink};
use crate::binary::{Malformed, Pack, Unpacker};
use crate::{Body, Errno, Error, Matchtag, json_body, rpc};

/// `kvs.read`: part of a value.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Read {
    /// The key.
    pub key: Key,
    /// The first byte wanted.
    pub offset: u64,
    /// The most bytes wanted. The answer may end in the middle of a line.
    pub limit: u64,
    /// Holds the answer until the key exists and has bytes past the offset. The wait ends with `ENOTSUP` when a
    /// namespace on the way to the key goes, `ENOENT` when the key is removed, and `ECANCELED` on [`ReadCancel`].
    pub wait: bool,
}
rpc!(Read => KvsData, "kvs.read");

impl Read {
    /// The whole of a value.
    pub fn all(key: impl Into<Key>) -> Read {
        Read::range(key, 0, u64::MAX)
    }

    /// At most `limit` bytes from `offset`.
    pub fn range(key: impl Into<Key>, offset: u64, limit: u64) -> Read {
        Read {
            key: key.into(),
            offset,
            limit,
            wait: false,
        }
    }

    /// The same, with [`Read::wait`] set.
    pub fn waiting(self) -> Read {
        Read { wait: true, ..self }
    }
}

/// The answer to [`Read`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KvsData {
    /// The bytes from the offset on.
    pub bytes: Bytes,
    /// The size of the whole value.
    pub size: u64,
}

impl Body for KvsData {
    fn encode(&self) -> Option<Bytes> {
        let mut out = Vec::with_capacity(self.bytes.len() + 10);
        out.pack_number(self.size);
        out.extend_from_slice(&self.bytes);
        Some(out.into())
    }

    fn decode(payload: Option<Bytes>) -> Result<Self, Error> {
        let payload = payload.unwrap_or_default();
        let mut input = Unpacker::new(&payload);
        Ok(KvsData {
            size: input.number()?,
            bytes: payload.slice_ref(input.rest()),
        })
    }
}

/// `kvs.read-cancel`: ends a [`Read`] that waits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ReadCancel {
    /// The tag of the read.
    pub matchtag: Matchtag,
}
rpc!(ReadCancel => none, "kvs.read-cancel");

/// `kvs.read-many`: whole values, all as of one moment.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ReadMany {
    /// The keys. A few thousand small values take milliseconds of the broker's time.
    pub keys: Vec<Key>,
}
rpc!(ReadMany => KvsValues, "kvs.read-many");

impl<K: Into<Key>> FromIterator<K> for ReadMany {
    fn from_iter<I: IntoIterator<Item = K>>(keys: I) -> ReadMany {
        ReadMany {
            keys: keys.into_iter().map(Into::into).collect(),
        }
    }
}

/// The answer to [`ReadMany`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KvsValues {
    /// The value of each key in order, or why it could not be read.
    pub values: Vec<Result<Bytes, Error>>,
}

impl Body for KvsValues {
    fn encode(&self) -> Option<Bytes> {
        let mut out = Vec::new();
        out.pack_count(self.values.len());
        for value in &self.values {
            out.pack_number(value.as_ref().map_or_else(|error| error.errno.0.into(), |_| 0));
            out.pack_bytes(value.as_deref().unwrap_or_else(|error| error.text.as_bytes()));
        }
        Some(out.into())
    }

    fn decode(payload: Option<Bytes>) -> Result<Self, Error> {
        let payload = payload.unwrap_or_default();
        let value = |input: &mut Unpacker| -> Result<_, Malformed> {
            Ok(match input.number()? {
                0 => Ok(payload.slice_ref(input.bytes()?)),
                errno => Err(Error::new(Errno(errno), input.text()?)),
            })
        };
        Ok(KvsValues {
            values: Unpacker::new(&payload).list(value)?,
        })
    }
}

/// `kvs.list`: the entries of a directory.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ListDirectory {
    /// The directory.
    pub key: Key,
}
rpc!(ListDirectory => DirectoryListing, "kvs.list");

/// `kvs.stat`: the kind of a key. If the key itself is a link, that is not followed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stat {
    /// The key.
    pub key: Key,
}
rpc!(Stat => EntryKind, "kvs.stat");

/// The answer to [`ListDirectory`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DirectoryListing {
    /// The entries, sorted by the bytes of their names.
    pub entries: Vec<ListEntry>,
}

/// An entry of a directory.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ListEntry {
    /// Its name within the directory.
    pub name: String,
    /// Its kind.
    pub kind: EntryKind,
}

/// The kind of a key.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "lowercase")]
pub enum EntryKind {
    /// A value.
    Value,
    /// A directory.
    Directory,
    /// A symbolic link.
    Symlink(Symlink),
}

/// `kvs.version`: the version of a namespace, once it has reached some number (RFC 9).
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Version {
    /// The namespace.
    pub namespace: String,
    /// The version to wait for.
    pub at_least: u64,
}
rpc!(Version => Applied, "kvs.version");

json_body!(
    Version,
    Read,
    ReadCancel,
    ReadMany,
    ListDirectory,
    Stat,
    DirectoryListing,
    EntryKind
);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn binary_answers_round_trip() {
        let data = KvsData {
            bytes: "abc".into(),
            size: 1 << 40,
        };
        assert_eq!(KvsData::decode(data.encode()), Ok(data));
        let values = KvsValues {
            values: vec![Ok("a".into()), Err(Error::not_found("b")), Ok(Bytes::new())],
        };
        assert_eq!(KvsValues::decode(values.encode()), Ok(values));
    }
}

// SPDX-License-Identifier: MPL-2.0
//! `kvs.apply`: a transaction in plain bytes, for which nothing is hashed.

use bytes::Bytes;
use ferroflux_format::UserId;
use serde::{Deserialize, Serialize};
use smallvec::{SmallVec, smallvec};

use super::{Key, Symlink, TreeObject};
use crate::binary::{Malformed, Pack, Unpacker};
use crate::proto::content::Blobref;
use crate::{Body, Error, json_body, rpc};

/// `kvs.apply`: makes every change or none.
///
/// Transactions are applied and answered in the order received. With a `statedir` the answer comes, and readers see
/// the change, only once it is synced. A guest may put, append, unlink and make directories in a namespace that they
/// own.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Apply {
    /// The changes, in order. They may be in different namespaces.
    pub ops: Vec<Op>,
}
rpc!(Apply => Applied, "kvs.apply");

/// `kvs.apply-from-reserve`: an [`Apply`] of the instance owner's that is needed to end a job.
///
/// No guest's quota refuses it, and on a full disk it may use the room that the store holds back. There is little of
/// that, so it is only for a small transaction that has been refused as an ordinary one.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ApplyFromReserve(pub Apply);
rpc!(ApplyFromReserve => Applied, "kvs.apply-from-reserve");

impl Body for ApplyFromReserve {
    fn encode(&self) -> Option<Bytes> {
        self.0.encode()
    }

    fn decode(payload: Option<Bytes>) -> Result<Self, Error> {
        Apply::decode(payload).map(ApplyFromReserve)
    }
}

/// The answer to [`Apply`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Applied {
    /// The new version of the namespace in which a key was last changed; of the primary one if there is none.
    pub rootseq: u64,
}
json_body!(Applied);

/// Part of a [`Value`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Piece {
    /// The bytes.
    pub bytes: Bytes,
    /// The same bytes are likely to come in other values, so the store writes them once.
    pub shared: bool,
}

impl Piece {
    /// A piece that belongs to one value.
    pub fn plain(bytes: impl Into<Bytes>) -> Piece {
        Piece {
            bytes: bytes.into(),
            shared: false,
        }
    }

    /// A piece that many values repeat.
    pub fn shared(bytes: impl Into<Bytes>) -> Piece {
        Piece {
            bytes: bytes.into(),
            shared: true,
        }
    }
}

/// Bytes to be written: the concatenation of its pieces. It converts from `Bytes`, `Vec<u8>`, `String` and
/// `&'static str`, and collects from pieces.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Value(pub SmallVec<[Piece; 1]>);

impl Value {
    /// The number of bytes.
    pub fn size(&self) -> usize {
        self.0.iter().map(|piece| piece.bytes.len()).sum()
    }

    /// The bytes, joined.
    pub fn to_bytes(&self) -> Bytes {
        match &self.0[..] {
            [only] => only.bytes.clone(),
            pieces => pieces
                .iter()
                .map(|piece| &piece.bytes[..])
                .collect::<Vec<_>>()
                .concat()
                .into(),
        }
    }
}

impl<T: Into<Bytes>> From<T> for Value {
    fn from(bytes: T) -> Value {
        Value(smallvec![Piece::plain(bytes)])
    }
}

impl FromIterator<Piece> for Value {
    fn from_iter<I: IntoIterator<Item = Piece>>(pieces: I) -> Value {
        Value(pieces.into_iter().collect())
    }
}

/// One change. Writing a key makes the directories above it, and follows links among them within the namespace.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Op {
    /// Sets a key, whatever it was.
    Put(Key, Value),
    /// Adds to a value, or makes it.
    Append(Key, Value),
    /// Removes a key and all below it, if it exists.
    Unlink(Key),
    /// Unlinks a key, and then each directory above it that is left empty.
    Prune(Key),
    /// Sets a key to an empty directory.
    Mkdir(Key),
    /// Sets a key to a symbolic link.
    Symlink(Key, Symlink),
    /// Sets a key to a tree object, whose references must be in the content store.
    PutObject(Key, TreeObject),
    /// Sets the second key to what the first is now, in constant time. A directory may be copied to a root.
    Copy(Key, Key),
    /// Copies the first key to the second and unlinks it, if it exists. If it is a link to the root of a namespace, that
    /// namespace is frozen at the second key, as by [`Op::Freeze`].
    Move(Key, Key),
    /// Makes an empty namespace for a user, or fails with `EEXIST`.
    CreateNamespace(String, UserId),
    /// Makes an empty namespace for a user, unless it exists.
    EnsureNamespace(String, UserId),
    /// Removes a namespace, if it exists.
    RemoveNamespace(String),
    /// Removes a namespace, and sets a key to the directory that was its root (RFC 16).
    Freeze(String, Key),
}

impl Op {
    /// See [`Op::Put`].
    pub fn put(key: impl Into<Key>, value: impl Into<Value>) -> Op {
        Op::Put(key.into(), value.into())
    }

    /// See [`Op::Append`].
    pub fn append(key: impl Into<Key>, value: impl Into<Value>) -> Op {
        Op::Append(key.into(), value.into())
    }

    /// See [`Op::Unlink`].
    pub fn unlink(key: impl Into<Key>) -> Op {
        Op::Unlink(key.into())
    }

    /// Links `key` to the root of a namespace, as a job's `guest` key is while the job runs (RFC 16).
    pub fn link_namespace(key: impl Into<Key>, namespace: impl Into<String>) -> Op {
        let link = Symlink {
            namespace: Some(namespace.into()),
            target: ".".to_owned(),
        };
        Op::Symlink(key.into(), link)
    }

    /// Replaces the contents of a namespace with a directory of the content store.
    pub fn set_root(namespace: &str, rootref: Blobref) -> [Op; 2] {
        let key = |path| Key::new(namespace.to_owned(), path);
        [
            Op::PutObject(key("root"), TreeObject::Dirref(rootref)),
            Op::Copy(key("root"), key(".")),
        ]
    }

    fn pack(&self, out: &mut Vec<u8>) {
        let mut start = |tag, key: &Key| {
            out.push(tag);
            key.pack(out);
        };
        match self {
            Op::Put(key, value) | Op::Append(key, value) => {
                start(u8::from(matches!(self, Op::Append(..))), key);
                out.pack_count(value.0.len());
                for piece in &value.0 {
                    out.push(piece.shared.into());
                    out.pack_bytes(&piece.bytes);
                }
            }
            Op::Unlink(key) => start(2, key),
            Op::Prune(key) => start(3, key),
            Op::Mkdir(key) => start(4, key),
            Op::Symlink(key, link) => {
                start(5, key);
                out.pack_bytes(&crate::encode_json(link));
            }
            Op::PutObject(key, object) => {
                start(6, key);
                out.pack_bytes(&crate::encode_json(object));
            }
            Op::Move(from, to) => {
                start(12, from);
                to.pack(out);
            }
            Op::Copy(from, to) => {
                start(7, from);
                to.pack(out);
            }
            Op::CreateNamespace(name, owner) | Op::EnsureNamespace(name, owner) => {
                out.push(8 + u8::from(matches!(self, Op::EnsureNamespace(..))));
                out.pack_text(name);
                out.pack_number(owner.0.into());
            }
            Op::RemoveNamespace(name) => {
                out.push(10);
                out.pack_text(name);
            }
            Op::Freeze(name, key) => {
                out.push(11);
                out.pack_text(name);
                key.pack(out);
            }
        }
    }

    fn unpack(input: &mut Unpacker, payload: &Bytes) -> Result<Op, Error> {
        let piece = |input: &mut Unpacker| {
            Ok(Piece {
                shared: input.byte()? != 0,
                bytes: payload.slice_ref(input.bytes()?),
            })
        };
        Ok(match input.byte()? {
            0 => Op::Put(Key::unpack(input)?, input.list(piece)?),
            1 => Op::Append(Key::unpack(input)?, input.list(piece)?),
            2 => Op::Unlink(Key::unpack(input)?),
            3 => Op::Prune(Key::unpack(input)?),
            4 => Op::Mkdir(Key::unpack(input)?),
            5 => Op::Symlink(Key::unpack(input)?, crate::decode_json(Some(input.bytes()?))?),
            6 => Op::PutObject(Key::unpack(input)?, crate::decode_json(Some(input.bytes()?))?),
            7 => Op::Copy(Key::unpack(input)?, Key::unpack(input)?),
            8 => Op::CreateNamespace(input.text()?.to_owned(), UserId(input.number()?)),
            9 => Op::EnsureNamespace(input.text()?.to_owned(), UserId(input.number()?)),
            10 => Op::RemoveNamespace(input.text()?.to_owned()),
            11 => Op::Freeze(input.text()?.to_owned(), Key::unpack(input)?),
            12 => Op::Move(Key::unpack(input)?, Key::unpack(input)?),
            _ => return Err(Malformed.into()),
        })
    }
}

impl Body for Apply {
    fn encode(&self) -> Option<Bytes> {
        let size = |op: &Op| {
            64 + if let Op::Put(_, value) | Op::Append(_, value) = op {
                value.size()
            } else {
                0
            }
        };
        let mut out = Vec::with_capacity(self.ops.iter().map(size).sum());
        for op in &self.ops {
            op.pack(&mut out);
        }
        Some(out.into())
    }

    fn decode(payload: Option<Bytes>) -> Result<Self, Error> {
        let payload = payload.unwrap_or_default();
        let (mut input, mut ops) = (Unpacker::new(&payload), Vec::new());
        while !input.rest().is_empty() {
            ops.push(Op::unpack(&mut input, &payload)?);
        }
        Ok(Apply { ops })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_op_round_trips_and_no_prefix_panics() {
        let key = || Key::new("job-1", "a.b");
        let apply = Apply {
            ops: vec![
                Op::put(
                    "J",
                    Value::from_iter([Piece::plain("head"), Piece::shared("environment")]),
                ),
                Op::append(key(), ""),
                Op::unlink(key()),
                Op::Prune(key()),
                Op::Mkdir(key()),
                Op::link_namespace("guest", "job-1"),
                Op::PutObject(key(), TreeObject::Val("x".into())),
                Op::Copy(key(), "b".into()),
                Op::Move(key(), "b".into()),
                Op::CreateNamespace("n".into(), UserId(5)),
                Op::EnsureNamespace("n".into(), UserId(5)),
                Op::RemoveNamespace("n".into()),
                Op::Freeze("n".into(), key()),
            ],
        };
        let payload = apply.encode().unwrap();
        for length in 0..payload.len() {
            assert_ne!(Apply::decode(Some(payload.slice(..length))).as_ref(), Ok(&apply));
        }
        assert_eq!(Apply::decode(Some(payload)), Ok(apply));
    }
}

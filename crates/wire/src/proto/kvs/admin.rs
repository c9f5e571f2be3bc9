// SPDX-License-Identifier: MPL-2.0
//! The topics behind `flux dump`, `flux restore`, `flux gc` and `flux fsck`. All are the owner's.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::Symlink;
use crate::binary::{Malformed, Pack, Unpacker};
use crate::{Body, Error, empty_body, json_body, rpc};

empty_body! {
    /// `kvs.export`: every value and link of one snapshot of the primary namespace.
    Export,
    /// `kvs.collect`: frees the disk space of data that no key refers to.
    Collect,
    /// `kvs.check`: reads the whole store and verifies its checksums.
    Check,
    /// `kvs.scratch`: makes an empty namespace that is removed when the caller goes, or at the next start.
    CreateScratch,
    /// `kvs.identify`: asks which store the instance has.
    Identify,
}
rpc!(Identify => StoreIdentity, "kvs.identify");
rpc!(Export => stream Exported, "kvs.export");
rpc!(Collect => Collected, "kvs.collect");
rpc!(Check => CheckReport, "kvs.check");
rpc!(CreateScratch => Scratch, "kvs.scratch");

/// The answer to [`Identify`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StoreIdentity {
    /// A name that no other store has, and that this one keeps.
    pub store: String,
    /// Whether it outlives the instance, so that the instance can be started again.
    pub durable: bool,
}
json_body!(StoreIdentity);

/// The answer to [`CreateScratch`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Scratch {
    /// The name of the namespace.
    pub namespace: String,
}

/// The next part of an [`Export`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Exported {
    /// The items, in the order of the walk.
    pub items: Vec<ExportedItem>,
}

/// A step in the walk over a snapshot.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ExportedItem {
    /// A key and the size of its value, whose bytes follow.
    Value(String, u64),
    /// The next bytes of the last value.
    Bytes(Bytes),
    /// A key that is a link.
    Symlink(String, Symlink),
    /// A key that cannot be read, and why. None of its bytes are sent.
    Unreadable(String, String),
}

impl Body for Exported {
    fn encode(&self) -> Option<Bytes> {
        let mut out = Vec::new();
        out.pack_count(self.items.len());
        for item in &self.items {
            match item {
                ExportedItem::Value(key, size) => {
                    out.push(0);
                    out.pack_text(key);
                    out.pack_number(*size);
                }
                ExportedItem::Bytes(bytes) => {
                    out.push(1);
                    out.pack_bytes(bytes);
                }
                ExportedItem::Symlink(key, link) => {
                    out.push(2);
                    out.pack_text(key);
                    out.pack_bytes(&crate::encode_json(link));
                }
                ExportedItem::Unreadable(key, cause) => {
                    out.push(3);
                    out.pack_text(key);
                    out.pack_text(cause);
                }
            }
        }
        Some(out.into())
    }

    fn decode(payload: Option<Bytes>) -> Result<Self, Error> {
        let payload = payload.unwrap_or_default();
        let item = |input: &mut Unpacker| {
            Ok(match input.byte()? {
                0 => ExportedItem::Value(input.text()?.to_owned(), input.number()?),
                1 => ExportedItem::Bytes(payload.slice_ref(input.bytes()?)),
                2 => {
                    let key = input.text()?.to_owned();
                    ExportedItem::Symlink(key, crate::decode_json(Some(input.bytes()?)).map_err(|_| Malformed)?)
                }
                3 => ExportedItem::Unreadable(input.text()?.to_owned(), input.text()?.to_owned()),
                _ => return Err(Malformed),
            })
        };
        Ok(Exported {
            items: Unpacker::new(&payload).list(item)?,
        })
    }
}

/// The answer to [`Collect`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Collected {
    /// The size of the store's files before, in bytes.
    pub size_before: u64,
    /// Their size afterwards.
    pub size_after: u64,
}

/// The answer to [`Check`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CheckReport {
    /// How many keys were read.
    pub keys: u64,
    /// How many bytes their values hold.
    pub bytes: u64,
    /// A line for each key or place in a file that is damaged.
    pub damage: Vec<String>,
}

json_body!(Collected, CheckReport, Scratch);

// SPDX-License-Identifier: MPL-2.0
//! Tree objects (RFC 11).
//!
//! They serialise with sorted keys, so compact JSON is the very bytes that flux-core hashes.

use std::collections::BTreeMap;
use std::fmt;

use base64::Engine;
use base64::display::Base64Display;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use serde::de::Error as _;
use serde::ser::SerializeStruct;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::Json;
use crate::proto::content::Blobref;

/// A value, a directory or a link, or a reference to one in the content store.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum TreeObject {
    /// A value.
    Val(Bytes),
    /// A value that is the concatenation of these blobs.
    Valref(Vec<Blobref>),
    /// A directory.
    Dir(BTreeMap<String, TreeObject>),
    /// A blob that holds a `dir` or an `hdir`.
    Dirref(Blobref),
    /// A large directory, split by the hashes of its names.
    Hdir(Hdir),
    /// A symbolic link.
    Symlink(Symlink),
}

impl TreeObject {
    /// The blob of a directory that holds nothing.
    pub const EMPTY_DIRECTORY: &str = r#"{"data":{},"type":"dir","ver":1}"#;
}

/// The data of an `hdir`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hdir {
    /// A `dirref` for each bucket that is not empty.
    pub bucket: Vec<Option<TreeObject>>,
    /// The name of the hash function.
    pub func: String,
    /// The number of buckets.
    pub size: usize,
}

/// Where a symbolic link points.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Symlink {
    /// The target's namespace; if absent, that of the link.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub namespace: Option<String>,
    /// The key, from the root of that namespace.
    pub target: String,
}

impl fmt::Display for Symlink {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.namespace {
            Some(namespace) => write!(f, "{namespace}::{}", self.target),
            None => f.write_str(&self.target),
        }
    }
}

impl Serialize for TreeObject {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut object = serializer.serialize_struct("TreeObject", 3)?;
        let kind = match self {
            TreeObject::Val(bytes) => {
                let text = Base64Display::new(bytes, &STANDARD);
                object.serialize_field("data", &format_args!("{text}")).and(Ok("val"))
            }
            TreeObject::Valref(blobs) => object.serialize_field("data", blobs).and(Ok("valref")),
            TreeObject::Dir(entries) => object.serialize_field("data", entries).and(Ok("dir")),
            TreeObject::Dirref(blob) => object.serialize_field("data", &[blob]).and(Ok("dirref")),
            TreeObject::Hdir(hdir) => object.serialize_field("data", hdir).and(Ok("hdir")),
            TreeObject::Symlink(link) => object.serialize_field("data", link).and(Ok("symlink")),
        }?;
        object.serialize_field("type", kind)?;
        object.serialize_field("ver", &1)?;
        object.end()
    }
}

impl<'de> Deserialize<'de> for TreeObject {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        /// `data` may come before `type`, so it is held as plain JSON, whose parser bounds the nesting.
        #[derive(Deserialize)]
        #[serde(expecting = "a tree object, with ver, type and data")]
        struct Envelope {
            ver: u64,
            #[serde(rename = "type")]
            kind: String,
            data: Json,
        }

        let Envelope { ver, kind, data } = Envelope::deserialize(deserializer)?;
        if ver != 1 {
            return Err(D::Error::custom(format_args!(
                "tree object of version {ver}: expected 1"
            )));
        }
        from_data(&kind, data).map_err(|cause| D::Error::custom(format_args!("tree object {kind:.40?}: {cause}")))
    }
}

fn from_data(kind: &str, data: Json) -> serde_json::Result<TreeObject> {
    use serde_json::{Error, from_value};
    match kind {
        "val" => STANDARD
            .decode(from_value::<String>(data)?)
            .map(|bytes| TreeObject::Val(bytes.into()))
            .map_err(|cause| Error::custom(format_args!("data is not base64: {cause}"))),
        "valref" => match from_value::<Vec<Blobref>>(data)? {
            blobs if blobs.is_empty() => Err(Error::custom("expected at least one blobref")),
            blobs => Ok(TreeObject::Valref(blobs)),
        },
        "dir" => from_value(data).map(TreeObject::Dir),
        "dirref" => from_value(data).map(|[blob]: [Blobref; 1]| TreeObject::Dirref(blob)),
        "hdir" => from_value(data).map(TreeObject::Hdir),
        "symlink" => from_value(data).map(TreeObject::Symlink),
        _ => Err(Error::custom(
            "expected the type val, valref, dir, dirref, hdir or symlink",
        )),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn objects_are_written_compact_and_sorted() {
        let link = r#"{"data":{"namespace":"a","target":"b.b"},"type":"symlink","ver":1}"#;
        let text =
            format!(r#"{{"data":{{"l":{link},"v":{{"data":"NDIyCg==","type":"val","ver":1}}}},"type":"dir","ver":1}}"#);
        let object: TreeObject = serde_json::from_str(&text).unwrap();
        assert_eq!(serde_json::to_string(&object).unwrap(), text);
    }

    #[test]
    fn malformed_objects_name_their_fault() {
        let nested = r#"{"ver":1,"type":"dir","data":{"a":"#.repeat(10_000);
        for (text, fault) in [
            (r#"{"ver":2,"type":"val","data":""}"#, "version 2"),
            (r#"{"ver":1,"type":"val","data":"*"}"#, "base64"),
            (r#"{"ver":1,"type":"valref","data":[]}"#, "at least one"),
            (r#"{"ver":1,"type":"dirref","data":["x"]}"#, "not a blobref"),
            (r#"{"ver":1,"type":"file","data":""}"#, "expected the type"),
            (&nested, "recursion"),
        ] {
            let error = serde_json::from_str::<TreeObject>(text).unwrap_err().to_string();
            assert!(error.contains(fault), "{error}");
        }
    }
}

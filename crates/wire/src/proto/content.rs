// SPDX-License-Identifier: MPL-2.0
//! The content store's topics, and the names of blobs (RFC 10).

use std::fmt;
use std::str::FromStr;

use bytes::Bytes;
use ferroflux_format::Timestamp;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::{Body, Empty, Errno, Error, Raw, empty_body, json_body, rpc};

/// The size of the largest blob, in bytes.
pub const MAX_BLOB_SIZE: usize = 1 << 30;

/// The hash that names an instance's blobs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum HashAlgorithm {
    /// SHA-1.
    #[default]
    Sha1,
    /// SHA-256.
    Sha256,
}

impl fmt::Display for HashAlgorithm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            HashAlgorithm::Sha1 => "sha1",
            HashAlgorithm::Sha256 => "sha256",
        })
    }
}

impl FromStr for HashAlgorithm {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        match name {
            "sha1" => Ok(HashAlgorithm::Sha1),
            "sha256" => Ok(HashAlgorithm::Sha256),
            _ => Err(Error::invalid(format_args!(
                "unknown hash {name:?}: expected sha1 or sha256"
            ))),
        }
    }
}

/// The address of a blob: its digest. As text it is `sha1-HEX` or `sha256-HEX`, and as a payload the bare digest.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Blobref {
    /// A SHA-1 digest.
    Sha1([u8; 20]),
    /// A SHA-256 digest.
    Sha256([u8; 32]),
}

impl Blobref {
    /// The blobref with this digest, whose length tells the algorithm.
    pub fn from_digest(digest: &[u8]) -> Option<Blobref> {
        digest
            .try_into()
            .map(Blobref::Sha1)
            .or_else(|_| digest.try_into().map(Blobref::Sha256))
            .ok()
    }

    /// The digest.
    pub fn digest(&self) -> &[u8] {
        match self {
            Blobref::Sha1(digest) => digest,
            Blobref::Sha256(digest) => digest,
        }
    }

    /// The hash that made it.
    pub fn algorithm(&self) -> HashAlgorithm {
        match self {
            Blobref::Sha1(_) => HashAlgorithm::Sha1,
            Blobref::Sha256(_) => HashAlgorithm::Sha256,
        }
    }
}

const HEX_DIGITS: &[u8; 16] = b"0123456789abcdef";

impl fmt::Display for Blobref {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let nibbles = self.digest().iter().flat_map(|byte| [byte >> 4, byte & 0xf]);
        let hex: String = nibbles
            .map(|nibble| char::from(HEX_DIGITS[usize::from(nibble)]))
            .collect();
        write!(f, "{}-{hex}", self.algorithm())
    }
}

impl fmt::Debug for Blobref {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for Blobref {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let nibble = |digit: &u8| {
            HEX_DIGITS
                .iter()
                .position(|known| known == digit)
                .map(|value| value as u8)
        };
        let parse = || {
            let (name, hex) = text.split_once('-')?;
            let pairs = hex
                .as_bytes()
                .chunks(2)
                .map(|pair| Some(nibble(&pair[0])? << 4 | nibble(pair.get(1)?)?));
            let blobref = Blobref::from_digest(&pairs.collect::<Option<Vec<u8>>>()?)?;
            (name.parse() == Ok(blobref.algorithm())).then_some(blobref)
        };
        parse().ok_or_else(|| {
            Error::invalid(format_args!(
                "{text:.80?} is not a blobref: expected sha1- or sha256- and a digest in hex"
            ))
        })
    }
}

impl Serialize for Blobref {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Blobref {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?
            .parse()
            .map_err(serde::de::Error::custom)
    }
}

impl Body for Blobref {
    fn encode(&self) -> Option<Bytes> {
        Some(Bytes::copy_from_slice(self.digest()))
    }

    fn decode(payload: Option<Bytes>) -> Result<Self, Error> {
        Blobref::from_digest(&payload.unwrap_or_default())
            .ok_or_else(|| Error::protocol("bad payload: expected a digest of 20 or 32 bytes"))
    }
}

/// Declares the pair of requests that load and store blobs at one service.
macro_rules! blob_requests {
    ($load:ident, $store:ident, $service:literal) => {
        #[doc = concat!("`", $service, ".load`: the blob with this address, or `ENOENT`.")]
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub struct $load(pub Blobref);

        #[doc = concat!("`", $service, ".store`: keeps a blob and answers with its address, or `EFBIG`.")]
        #[derive(Clone, Debug, PartialEq, Eq)]
        pub struct $store(pub Bytes);

        impl Body for $load {
            fn encode(&self) -> Option<Bytes> {
                self.0.encode()
            }

            fn decode(payload: Option<Bytes>) -> Result<Self, Error> {
                Blobref::decode(payload).map($load)
            }
        }

        impl Body for $store {
            fn encode(&self) -> Option<Bytes> {
                Raw(self.0.clone()).encode()
            }

            fn decode(payload: Option<Bytes>) -> Result<Self, Error> {
                Ok($store(payload.unwrap_or_default()))
            }
        }

        rpc!($load => Raw, concat!($service, ".load"));
        rpc!($store => Blobref, concat!($service, ".store"));
    };
}

blob_requests!(Load, Store, "content");
blob_requests!(BackingLoad, BackingStore, "content-backing");

empty_body! {
    /// `content.flush`: answered when every blob that this rank was given is in the store.
    Flush,
    /// `content.dropcache`: empties this rank's cache.
    DropCache,
    /// `content.checkpoint-get`: the root that a restart would find. That is the current one.
    GetCheckpoints,
}
rpc!(Flush => Empty, "content.flush");
rpc!(DropCache => Empty, "content.dropcache");
rpc!(GetCheckpoints => Checkpoints, "content.checkpoint-get");

/// A root of the primary namespace that is safe on disk.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Checkpoint {
    /// The version of this object: 1.
    pub version: u32,
    /// The address of the root directory.
    pub rootref: Blobref,
    /// The version of the namespace.
    #[serde(default)]
    pub sequence: u64,
    /// When it was taken.
    pub timestamp: Timestamp,
}

/// The answer to [`GetCheckpoints`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Checkpoints {
    /// The checkpoints, newest first.
    pub value: Vec<Checkpoint>,
}

/// `content.checkpoint-put`: makes a directory the root of the primary namespace.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PutCheckpoint {
    /// Only its `rootref` counts.
    pub value: Checkpoint,
}
rpc!(PutCheckpoint => Empty, "content.checkpoint-put");

impl PutCheckpoint {
    /// Why the root is not replaced while the job manager is loaded.
    pub fn refusal() -> Error {
        let cause = "that would replace the records of the job manager's jobs: remove that module first, \
            or start an instance with -Scontent.restore=FILE";
        Error::new(Errno::EBUSY, cause)
    }
}

json_body!(Checkpoints, PutCheckpoint);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blobrefs_round_trip_as_text_and_payload() {
        for text in [
            "sha1-f1d2d2f924e986ac86fdf7b36c94bcdf32beec15".to_owned(),
            format!("sha256-{}", "0f".repeat(32)),
        ] {
            let blobref: Blobref = text.parse().unwrap();
            assert_eq!(blobref.to_string(), text);
            assert_eq!(Blobref::decode(blobref.encode()), Ok(blobref));
        }
    }

    #[test]
    fn malformed_blobrefs_are_refused() {
        let hex = "ab".repeat(20);
        for text in [
            "",
            "sha1-",
            &format!("sha256-{hex}"),
            &format!("sha1-{hex}a"),
            &format!("sha1-{}", "AB".repeat(20)),
        ] {
            assert!(text.parse::<Blobref>().is_err(), "{text}");
        }
    }
}

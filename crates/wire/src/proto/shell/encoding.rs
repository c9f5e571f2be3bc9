// SPDX-License-Identifier: MPL-2.0
//! The binary encoding of the host protocol, and the rules for changing it.
//!
//! A host outlives its broker, so the two may come from different releases. Values are written with `postcard`, which
//! identifies fields and variants only by position. Two kinds of change are compatible, because an older reader skips
//! what they add:
//!
//! - **A new variant** of [`Action`](super::Action) or [`StepEvent`](super::StepEvent), just before `Unknown`. Each order and
//!   notice of a batch is a frame with its length in front, and ends with its variant. An older reader decodes the
//!   variant as `Unknown` and goes on with the next frame.
//! - **A new extension** of a struct that is declared with `extensible!`. The fixed fields of such a struct are
//!   followed by a list of extensions, each with a tag and a length. An absent extension has its default value. A tag
//!   is never used for a second purpose.
//!
//! Both must be safe to ignore. Any other change raises [`PROTOCOL`](super::PROTOCOL), and also `overlay::PROTOCOL` if
//! the brokers exchange what has changed.

use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize, Serializer};
use smallvec::SmallVec;

use crate::Error;

/// The length in front of a frame. Its size is fixed, so that it can be filled in after the frame is written.
type FrameLength = [u8; 4];

/// Appends each item as a frame.
pub(super) fn write_frames<T: Serialize>(items: &[T], out: &mut Vec<u8>) {
    for item in items {
        out.extend(FrameLength::default());
        let start = out.len();
        *out = append(item, std::mem::take(out));
        let length = u32::try_from(out.len() - start).expect("no message has 4 GiB");
        out[start - size_of::<FrameLength>()..start].copy_from_slice(&length.to_le_bytes());
    }
}

/// Reads an item from each frame, and ignores any bytes that follow it there.
pub(super) fn read_frames<T: DeserializeOwned>(payload: Option<Bytes>) -> Result<Vec<T>, Error> {
    let mut rest = payload.as_deref().unwrap_or_default();
    let mut items = Vec::new();
    while !rest.is_empty() {
        let (frame, after) = split_frame(rest).ok_or_else(|| Error::protocol("bad payload: a frame is cut short"))?;
        items.push(postcard::from_bytes(frame).map_err(|error| Error::protocol(format_args!("bad payload: {error}")))?);
        rest = after;
    }
    Ok(items)
}

fn split_frame(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let (length, rest): (&FrameLength, _) = bytes.split_first_chunk()?;
    rest.split_at_checked(u32::from_le_bytes(*length) as usize)
}

fn append<W: Extend<u8>>(value: &impl Serialize, out: W) -> W {
    postcard::to_extend(value, out).expect("binary payloads have only sequences of known length")
}

/// Bytes that are written with their length in front. Short ones need no allocation.
#[derive(Default)]
pub(super) struct ExtensionBytes(SmallVec<[u8; 32]>);

impl Serialize for ExtensionBytes {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(&self.0)
    }
}

/// Adds an extension to a list, unless it has its default value.
pub(super) fn write_extension<T: Serialize + Default + PartialEq>(list: &mut ExtensionBytes, tag: u32, value: &T) {
    if *value != T::default() {
        let value = ExtensionBytes(append(value, SmallVec::new()));
        list.0 = append(&(tag, value), std::mem::take(&mut list.0));
    }
}

/// Finds an extension in a list.
pub(super) fn read_extension<'a, T: Deserialize<'a> + Default>(mut list: &'a [u8], wanted: u32) -> postcard::Result<T> {
    while !list.is_empty() {
        let ((tag, value), rest): ((u32, &[u8]), _) = postcard::take_from_bytes(list)?;
        if tag == wanted {
            return postcard::from_bytes(value);
        }
        list = rest;
    }
    Ok(T::default())
}

/// Implements serde's traits for a struct, given its fixed fields in order and then `TAG => FIELD` for each extension.
///
/// The struct derives them with `#[serde(remote = "Self")]`. That form, with field names, is used for JSON.
macro_rules! extensible {
    ($name:ident { $($fixed:ident),+ $(; $($tag:literal => $extension:ident),+)? }) => {
        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                if serializer.is_human_readable() {
                    return $name::serialize(self, serializer);
                }
                let list = &mut encoding::ExtensionBytes::default();
                $($(encoding::write_extension(list, $tag, &self.$extension);)+)?
                serde::Serialize::serialize(&($(&self.$fixed,)+ list), serializer)
            }
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                if deserializer.is_human_readable() {
                    return $name::deserialize(deserializer);
                }
                let ($($fixed,)+ list) = serde::Deserialize::deserialize(deserializer)?;
                let _: &'de [u8] = list;
                $($(let $extension = encoding::read_extension(list, $tag).map_err(serde::de::Error::custom)?;)+)?
                Ok($name { $($fixed,)+ $($($extension,)+)? })
            }
        }
    };
}
pub(super) use extensible;

/// Implements serde's traits for an enum that derives them with `#[serde(remote = "Self")]`, and whose last variant is
/// `#[serde(other)] Unknown`.
///
/// A relay passes `Unknown` on. A later release has a real variant at that position, so it is written with a number
/// that no release uses.
macro_rules! open_enum {
    ($name:ident) => {
        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                match self {
                    $name::Unknown => serializer.serialize_unit_variant(stringify!($name), u32::MAX, "Unknown"),
                    known => $name::serialize(known, serializer),
                }
            }
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                $name::deserialize(deserializer)
            }
        }
    };
}
pub(super) use open_enum;

/// Implements [`Body`](crate::Body) for wrappers of a `Vec`, with a frame for each item.
macro_rules! framed_body {
    ($($name:ident),+) => {$(
        impl crate::Body for $name {
            fn encode(&self) -> Option<bytes::Bytes> {
                let mut bytes = Vec::with_capacity(256);
                self.append_to(&mut bytes).then(|| bytes.into())
            }

            fn append_to(&self, out: &mut Vec<u8>) -> bool {
                encoding::write_frames(&self.0, out);
                true
            }

            fn decode(payload: Option<bytes::Bytes>) -> Result<Self, crate::Error> {
                encoding::read_frames(payload).map($name)
            }
        }
    )+};
}
pub(super) use framed_body;

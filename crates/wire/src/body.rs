// SPDX-License-Identifier: MPL-2.0
//! Typed payloads, and the traits that tie each to its topic (RFC 6).
//!
//! Inside a broker a payload moves from one service to the next as a value. It becomes bytes only when it leaves
//! the process.

use std::any::Any;
use std::fmt;

use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Error;

/// A value that can be the payload of a message.
pub trait Body: Any + Send {
    /// The payload as it goes on the wire, or `None` for no payload.
    fn encode(&self) -> Option<Bytes>;

    /// Appends the bytes of [`Body::encode`], and tells whether there is a payload. A type may spare a copy here.
    fn append_to(&self, out: &mut Vec<u8>) -> bool {
        self.encode().map(|bytes| out.extend_from_slice(&bytes)).is_some()
    }

    /// Reads a payload from the wire.
    fn decode(payload: Option<Bytes>) -> Result<Self, Error>
    where
        Self: Sized;
}

/// How many responses a request gets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// One.
    Reply,
    /// Any number, and then an error; `ENODATA` is the normal end of the stream.
    Stream,
    /// One, or a stream if the request has the streaming flag.
    Either,
    /// Any number, with no matchtag: a key in the payload ties them to the request (RFC 27 and 32).
    Keyed,
    /// None.
    NoReply,
}

/// The payload of a request, with its topic and the type of its responses.
pub trait Rpc: Body {
    /// `SERVICE.METHOD`.
    const TOPIC: &'static str;
    /// How many responses there are.
    const MODE: Mode;
    /// The payload of each response.
    type Reply: Body;
}

/// The payload of an event, which knows its topic.
pub trait Event: Body {
    /// The topic that it is published under.
    const TOPIC: &'static str;
}

/// Implements [`Body`] as JSON for types that implement serde's traits.
#[macro_export]
macro_rules! json_body {
    ($($body:ty),+ $(,)?) => {$(
        impl $crate::Body for $body {
            fn encode(&self) -> Option<$crate::Bytes> {
                Some($crate::encode_json(self))
            }

            fn decode(payload: Option<$crate::Bytes>) -> Result<Self, $crate::Error> {
                $crate::decode_json(payload.as_deref())
            }
        }
    )+};
}

/// Implements [`Body`] with a compact binary encoding.
macro_rules! binary_body {
    ($($body:ty),+) => {$(
        impl $crate::Body for $body {
            fn encode(&self) -> Option<$crate::Bytes> {
                let mut bytes = Vec::with_capacity(256);
                self.append_to(&mut bytes).then(|| bytes.into())
            }

            fn append_to(&self, out: &mut Vec<u8>) -> bool {
                let extended = postcard::to_extend(self, std::mem::take(out));
                *out = extended.expect("binary payloads have only sequences of known length");
                true
            }

            fn decode(payload: Option<$crate::Bytes>) -> Result<Self, $crate::Error> {
                postcard::from_bytes(&payload.unwrap_or_default())
                    .map_err(|error| $crate::Error::protocol(format_args!("bad payload: {error}")))
            }
        }
    )+};
}
pub(crate) use binary_body;

/// Declares unit structs that are requests with no payload.
#[macro_export]
macro_rules! empty_body {
    ($($(#[$doc:meta])* $name:ident),+ $(,)?) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        pub struct $name;

        impl $crate::Body for $name {
            fn encode(&self) -> Option<$crate::Bytes> {
                None
            }

            fn decode(_: Option<$crate::Bytes>) -> Result<Self, $crate::Error> {
                Ok($name)
            }
        }
    )+};
}

/// Implements [`Rpc`]: `rpc!(Request => Reply, "topic")`, where `stream`, `either` or `keyed` may stand before the
/// reply, or `none` in its place. See [`Mode`].
#[macro_export]
macro_rules! rpc {
    (@ $request:ty, $mode:ident, $reply:ty, $topic:expr) => {
        impl $crate::Rpc for $request {
            const TOPIC: &'static str = $topic;
            const MODE: $crate::Mode = $crate::Mode::$mode;
            type Reply = $reply;
        }
    };
    ($request:ty => none, $topic:expr) => { $crate::rpc!(@ $request, NoReply, $crate::Empty, $topic); };
    ($request:ty => stream $reply:ty, $topic:expr) => { $crate::rpc!(@ $request, Stream, $reply, $topic); };
    ($request:ty => either $reply:ty, $topic:expr) => { $crate::rpc!(@ $request, Either, $reply, $topic); };
    ($request:ty => keyed $reply:ty, $topic:expr) => { $crate::rpc!(@ $request, Keyed, $reply, $topic); };
    ($request:ty => $reply:ty, $topic:expr) => { $crate::rpc!(@ $request, Reply, $reply, $topic); };
}

empty_body! {
    /// No payload. Any payload that arrives in its place is ignored.
    Empty
}

/// A payload of any bytes; empty means none.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Raw(pub Bytes);

impl Body for Raw {
    fn encode(&self) -> Option<Bytes> {
        (!self.0.is_empty()).then(|| self.0.clone())
    }

    fn decode(payload: Option<Bytes>) -> Result<Self, Error> {
        Ok(Raw(payload.unwrap_or_default()))
    }
}

/// A JSON payload whose shape is free, such as a module's statistics.
pub type Json = serde_json::Value;
json_body!(Json);

/// Writes a JSON payload, with the NUL that ends it.
pub fn encode_json<T: Serialize + ?Sized>(value: &T) -> Bytes {
    let mut text = Vec::with_capacity(128);
    serde_json::to_writer(&mut text, value).expect("payload types serialise to JSON");
    text.push(0);
    text.into()
}

/// Reads a JSON payload; no payload reads as `{}`. The error names the field that is wrong.
pub fn decode_json<T: DeserializeOwned>(payload: Option<&[u8]>) -> Result<T, Error> {
    let text = payload.map_or(&b"{}"[..], |bytes| bytes.strip_suffix(b"\0").unwrap_or(bytes));
    ferroflux_format::json::parse_payload(text).map_err(|error| Error::protocol(format_args!("bad payload: {error}")))
}

/// The payload of a message, as bytes or as the value that they would encode.
#[derive(Default)]
pub enum Payload {
    /// There is none.
    #[default]
    None,
    /// It came from the wire.
    Bytes(Bytes),
    /// It was made in this process.
    Typed(Box<dyn Body>),
}

impl Payload {
    /// Wraps a value.
    pub fn of(body: impl Body) -> Payload {
        Payload::Typed(Box::new(body))
    }

    /// The payload as it goes on the wire.
    pub fn to_bytes(&self) -> Option<Bytes> {
        match self {
            Payload::None => None,
            Payload::Bytes(bytes) => Some(bytes.clone()),
            Payload::Typed(body) => body.encode(),
        }
    }

    /// Appends the payload as it goes on the wire, and tells whether there is one.
    pub(crate) fn append_to(&self, out: &mut Vec<u8>) -> bool {
        match self {
            Payload::None => false,
            Payload::Bytes(bytes) => {
                out.extend_from_slice(bytes);
                true
            }
            Payload::Typed(body) => body.append_to(out),
        }
    }

    /// The payload as a `T`: moved if it is one already, and decoded otherwise.
    pub fn into_body<T: Body>(self) -> Result<T, Error> {
        match self {
            Payload::Typed(body) if (&*body as &dyn Any).is::<T>() => {
                Ok(*(body as Box<dyn Any>).downcast().expect("the type was just checked"))
            }
            Payload::Bytes(bytes) => T::decode(Some(bytes)),
            other => T::decode(other.to_bytes()),
        }
    }
}

impl From<Option<Bytes>> for Payload {
    fn from(bytes: Option<Bytes>) -> Self {
        bytes.map_or(Payload::None, Payload::Bytes)
    }
}

impl Clone for Payload {
    /// A copy of a typed payload is its encoding.
    fn clone(&self) -> Self {
        self.to_bytes().into()
    }
}

impl PartialEq for Payload {
    fn eq(&self, other: &Self) -> bool {
        self.to_bytes() == other.to_bytes()
    }
}

impl fmt::Debug for Payload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_bytes().fmt(f)
    }
}

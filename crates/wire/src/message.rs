// SPDX-License-Identifier: MPL-2.0
//! Requests, responses, events and control messages (RFC 3).

use std::borrow::Cow;

use bytes::Bytes;
use ferroflux_format::Rank;
use serde::{Deserialize, Serialize};

use crate::{Body, Cred, Errno, Error, Mode, Payload, Route, Rpc};

/// A topic, such as `kvs.lookup`.
pub type Topic = Cow<'static, str>;

/// Ties responses to their request. It is unique only for one sender.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Matchtag(pub u32);

impl Matchtag {
    /// The sender does not match responses by tag.
    pub const NONE: Matchtag = Matchtag(0);

    /// The tag after this one, wrapping round past [`Matchtag::NONE`].
    pub fn next(self) -> Matchtag {
        Matchtag(self.0.checked_add(1).unwrap_or(1))
    }
}

/// Which broker a request is for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Target {
    /// The nearest that has the service, on the way to rank 0.
    #[default]
    Any,
    /// This one.
    Rank(Rank),
    /// The nearest above this one that has the service.
    Upstream(Rank),
}

impl From<Rank> for Target {
    fn from(rank: Rank) -> Self {
        Target::Rank(rank)
    }
}

/// The type of a message, with the header fields that belong to that type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A call of a service's method.
    Request {
        /// Where it goes.
        target: Target,
        /// The tag that its responses will carry.
        tag: Matchtag,
    },
    /// An answer to a request.
    Response {
        /// Why the request failed, if it did.
        error: Option<Errno>,
        /// The request's tag.
        tag: Matchtag,
    },
    /// A broadcast.
    Event {
        /// Its sequence number, which rank 0 assigns.
        sequence: u32,
    },
    /// A signal between neighbouring brokers.
    Control {
        /// The type of signal.
        signal: u32,
        /// A value that depends on the signal.
        status: u32,
    },
}

/// The header flags that do not follow from a message's other parts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Flags(pub(crate) u8);

impl Flags {
    /// No flag.
    pub const NONE: Flags = Flags(0);
    /// The request wants no response, not even an error.
    pub const NO_RESPONSE: Flags = Flags(0x04);
    /// The event is only for the owner and the user in its credentials.
    pub const PRIVATE: Flags = Flags(0x20);
    /// The request takes several responses, or the response is one of several.
    pub const STREAMING: Flags = Flags(0x40);

    /// Whether `flag` is set.
    pub fn contains(self, flag: Flags) -> bool {
        self.0 & flag.0 == flag.0
    }

    /// These flags and `flag`.
    pub fn with(self, flag: Flags) -> Flags {
        Flags(self.0 | flag.0)
    }

    /// These flags less `flag`.
    pub fn without(self, flag: Flags) -> Flags {
        Flags(self.0 & !flag.0)
    }
}

/// A message.
#[derive(Clone, Debug, PartialEq)]
pub struct Message {
    /// Its type.
    pub kind: Kind,
    /// Its flags.
    pub flags: Flags,
    /// Who sent it.
    pub cred: Cred,
    /// The way back to the sender of a request.
    pub route: Route,
    /// Its topic; empty for none.
    pub topic: Topic,
    /// Its payload.
    pub payload: Payload,
}

impl Message {
    /// A message with no flags, credentials or route.
    pub fn new(kind: Kind, topic: impl Into<Topic>, payload: Payload) -> Message {
        Message {
            kind,
            flags: Flags::NONE,
            cred: Cred::UNKNOWN,
            route: Route::new(),
            topic: topic.into(),
            payload,
        }
    }

    /// A request, with the topic and flags that its type declares.
    pub fn request<R: Rpc>(body: R, target: Target, tag: Matchtag) -> Message {
        Message::request_as::<R>(Payload::of(body), target, tag)
    }

    /// A request of type `R` whose payload is already wrapped or encoded.
    pub fn request_as<R: Rpc>(payload: Payload, target: Target, tag: Matchtag) -> Message {
        let flags = match R::MODE {
            Mode::Stream => Flags::STREAMING,
            Mode::NoReply => Flags::NO_RESPONSE,
            Mode::Reply | Mode::Either | Mode::Keyed => Flags::NONE,
        };
        Message {
            flags,
            ..Message::new(Kind::Request { target, tag }, R::TOPIC, payload)
        }
    }

    /// An event that has no sequence number yet.
    pub fn event(topic: impl Into<Topic>, payload: Payload) -> Message {
        Message::new(Kind::Event { sequence: 0 }, topic, payload)
    }

    /// A response to the request that had this route, topic, tag and flags.
    pub fn response(
        route: Route,
        topic: Topic,
        tag: Matchtag,
        flags: Flags,
        result: Result<Payload, Error>,
    ) -> Message {
        let (error, flags, payload) = match result {
            Ok(payload) => (None, Flags(flags.0 & Flags::STREAMING.0), payload),
            Err(Error { errno, text }) => {
                let text = (!text.is_empty()).then(|| Bytes::from(text + "\0"));
                (
                    Some(if errno.0 == 0 { Errno::EIO } else { errno }),
                    Flags::NONE,
                    text.into(),
                )
            }
        };
        Message {
            kind: Kind::Response { error, tag },
            flags,
            cred: Cred::UNKNOWN,
            route,
            topic,
            payload,
        }
    }

    /// The response to this message, unless it is not a request or wants none.
    pub fn answer(self, result: Result<Payload, Error>) -> Option<Message> {
        let Kind::Request { tag, .. } = self.kind else {
            return None;
        };
        let wanted = !self.flags.contains(Flags::NO_RESPONSE);
        wanted.then(|| Message::response(self.route, self.topic, tag, self.flags, result))
    }

    /// The first word of the topic.
    pub fn service(&self) -> &str {
        self.topic.split_once('.').map_or(&self.topic, |(service, _)| service)
    }

    /// The topic without its first word.
    pub fn method(&self) -> &str {
        self.topic.split_once('.').map_or("", |(_, method)| method)
    }

    /// The matchtag of a request or response.
    pub fn tag(&self) -> Matchtag {
        match self.kind {
            Kind::Request { tag, .. } | Kind::Response { tag, .. } => tag,
            Kind::Event { .. } | Kind::Control { .. } => Matchtag::NONE,
        }
    }

    /// Whether this is a response after which its request gets no other.
    pub fn is_last_response(&self) -> bool {
        matches!(self.kind, Kind::Response { error, .. } if error.is_some() || !self.flags.contains(Flags::STREAMING))
    }

    /// The payload of a request or an event, as a `T`.
    pub fn body<T: Body>(&self) -> Result<T, Error> {
        T::decode(self.payload.to_bytes())
    }

    /// The payload as a `T`, or the error that a response carries.
    pub fn into_result<T: Body>(self) -> Result<T, Error> {
        let Kind::Response { error: Some(errno), .. } = self.kind else {
            return self.payload.into_body();
        };
        let text = self.payload.to_bytes().unwrap_or_default();
        Err(Error::new(
            errno,
            String::from_utf8_lossy(text.strip_suffix(b"\0").unwrap_or(&text)),
        ))
    }
}

// SPDX-License-Identifier: MPL-2.0
//! The part of a request that is needed to answer it.

use std::fmt;
use std::marker::PhantomData;
use std::ops::RangeInclusive;
use std::sync::Arc;

use ferroflux_wire::{Cred, Error, Flags, Matchtag, Message, Payload, Rpc, Sender, Topic};

use super::shares::Charge;

/// Names one open request in the whole instance, as a cancellation does (RFC 6). Keys sort by sender.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct CallKey {
    /// Who made the request.
    pub sender: Sender,
    /// The sender's tag for it.
    pub tag: Matchtag,
}

impl CallKey {
    /// The keys of every request of one sender.
    pub fn all_of(sender: Sender) -> RangeInclusive<CallKey> {
        CallKey {
            sender: sender.clone(),
            tag: Matchtag(0),
        }..=CallKey {
            sender,
            tag: Matchtag(u32::MAX),
        }
    }
}

/// The sender of a request of type `R`. Clone it to answer later.
pub struct Caller<R> {
    key: CallKey,
    cred: Cred,
    flags: Flags,
    topic: Topic,
    charge: Option<Arc<Charge>>,
    request: PhantomData<fn(R)>,
}

impl<R: Rpc> Caller<R> {
    /// Splits a request into its caller and its payload.
    pub(super) fn split(request: Message, charge: Option<Arc<Charge>>) -> (Self, Payload) {
        let tag = request.tag();
        let Message {
            flags,
            cred,
            route,
            topic,
            payload,
            ..
        } = request;
        let topic = if topic == R::TOPIC { R::TOPIC.into() } else { topic };
        (
            Caller {
                key: CallKey {
                    sender: Sender(route),
                    tag,
                },
                cred,
                flags,
                topic,
                charge,
                request: PhantomData,
            },
            payload,
        )
    }

    /// The caller's credentials, as the broker has established them.
    pub fn cred(&self) -> Cred {
        self.cred
    }

    /// The size of the request in bytes, if it is a guest's.
    pub fn guest_size(&self) -> Option<usize> {
        self.charge.as_ref().map(|charge| charge.size)
    }

    /// Declares that the service will keep this many bytes for the request, besides the request itself. They count
    /// against a guest until the last clone of the caller is dropped. Fails if that puts the guest over the limit.
    pub fn hold(&self, bytes: impl FnOnce() -> usize) -> Result<(), Error> {
        self.charge.as_ref().map_or(Ok(()), |charge| charge.raise_to(bytes()))
    }

    /// The caller's identity. [`super::Service::disconnect`] gets the same value when the caller goes.
    pub fn sender(&self) -> &Sender {
        &self.key.sender
    }

    /// The identity of this request.
    pub fn key(&self) -> &CallKey {
        &self.key
    }

    /// The identity of the same sender's request with another tag, such as the one that a cancel request names.
    pub fn key_of(&self, tag: Matchtag) -> CallKey {
        CallKey {
            sender: self.key.sender.clone(),
            tag,
        }
    }

    /// Whether the caller takes a stream of responses.
    pub fn is_streaming(&self) -> bool {
        self.flags.contains(Flags::STREAMING)
    }

    pub(crate) fn wants_response(&self) -> bool {
        !self.flags.contains(Flags::NO_RESPONSE)
    }

    /// Whether the context keeps this request in its table of open requests, when it is deferred.
    pub(crate) fn is_tracked(&self) -> bool {
        self.wants_response() && self.key.tag != Matchtag::NONE
    }

    /// The topic that was called. For a handler of `*.METHOD`, it has the service's name in place of `*`.
    pub fn topic(&self) -> &Topic {
        &self.topic
    }

    pub(crate) fn without_streaming(self) -> Self {
        Caller {
            flags: self.flags.without(Flags::STREAMING),
            ..self
        }
    }

    pub(crate) fn response(&self, result: Result<Payload, Error>) -> Message {
        Message::response(
            self.key.sender.0.clone(),
            self.topic.clone(),
            self.key.tag,
            self.flags,
            result,
        )
    }
}

impl<R> Clone for Caller<R> {
    fn clone(&self) -> Self {
        Caller {
            key: self.key.clone(),
            topic: self.topic.clone(),
            charge: self.charge.clone(),
            ..*self
        }
    }
}

impl<R> fmt::Debug for Caller<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} from {} with tag {}", self.topic, self.key.sender, self.key.tag.0)
    }
}

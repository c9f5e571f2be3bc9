// SPDX-License-Identifier: MPL-2.0
//! The part of a request that is needed to answer it.

use std::fmt;
use std::marker::PhantomData;

use ferroflux_wire::{Cred, Error, Flags, Matchtag, Message, Payload, Rpc, Sender, Topic};

/// Names one open request in the whole instance, as a cancellation does (RFC 6). Keys sort by sender.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct CallKey {
    /// Who made the request.
    pub sender: Sender,
    /// The sender's tag for it.
    pub tag: Matchtag,
}

/// Whoever made a request of type `R`. Clone it to answer later.
pub struct Caller<R> {
    key: CallKey,
    cred: Cred,
    flags: Flags,
    topic: Topic,
    request: PhantomData<fn(R)>,
}

impl<R: Rpc> Caller<R> {
    /// Splits a request into its caller and its payload.
    pub(crate) fn split(request: Message) -> (Self, Payload) {
        let tag = request.tag();
        let Message { flags, cred, route, topic, payload, .. } = request;
        let topic = if topic == R::TOPIC { R::TOPIC.into() } else { topic };
        (Caller { key: CallKey { sender: Sender(route), tag }, cred, flags, topic, request: PhantomData }, payload)
    }

    /// The caller's credentials, as the broker has established them.
    pub fn cred(&self) -> Cred {
        self.cred
    }

    /// The caller's identity, which a disconnect names.
    pub fn sender(&self) -> &Sender {
        &self.key.sender
    }

    /// The identity of this request.
    pub fn key(&self) -> &CallKey {
        &self.key
    }

    /// The identity of the same sender's request with another tag: what a cancel request refers to.
    pub fn key_of(&self, tag: Matchtag) -> CallKey {
        CallKey { sender: self.key.sender.clone(), tag }
    }

    /// Whether the caller takes a stream of responses.
    pub fn is_streaming(&self) -> bool {
        self.flags.contains(Flags::STREAMING)
    }

    pub(crate) fn wants_response(&self) -> bool {
        !self.flags.contains(Flags::NO_RESPONSE)
    }

    /// The topic that was called. That of a handler for `*.METHOD` is any that ends in the method.
    pub fn topic(&self) -> &Topic {
        &self.topic
    }

    pub(crate) fn without_streaming(self) -> Self {
        Caller { flags: self.flags.without(Flags::STREAMING), ..self }
    }

    pub(crate) fn response(&self, result: Result<Payload, Error>) -> Message {
        Message::response(self.key.sender.0.clone(), self.topic.clone(), self.key.tag, self.flags, result)
    }
}

impl<R> Clone for Caller<R> {
    fn clone(&self) -> Self {
        Caller { key: self.key.clone(), topic: self.topic.clone(), ..*self }
    }
}

impl<R> fmt::Debug for Caller<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} from {} with tag {}", self.topic, self.key.sender, self.key.tag.0)
    }
}

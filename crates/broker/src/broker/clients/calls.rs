// SPDX-License-Identifier: MPL-2.0
//! The requests that a client has sent and that have not had their last response. Services hold memory for each.

use std::collections::BTreeMap;

use ferroflux_wire::{Flags, Kind, Matchtag, Message, Sender, Target};
use smallvec::SmallVec;

use crate::CallKey;
use ferroflux_service::request::{is_disconnect, payload_bytes};

struct OpenCall {
    service: SmallVec<[u8; 24]>,
    target: Target,
    bytes: usize,
}

/// Messages are noted as the client sees them: without the hop of its connection.
#[derive(Default)]
pub struct OpenCalls {
    open: BTreeMap<CallKey, OpenCall>,
    bytes: usize,
}

/// Whether a message is a request that stays open until it is answered.
pub fn opens_call(message: &Message) -> bool {
    matches!(message.kind, Kind::Request { .. })
        && !message.flags.contains(Flags::NO_RESPONSE)
        && !is_disconnect(message)
}

fn key_of(message: &Message, tag: Matchtag) -> CallKey {
    CallKey {
        sender: Sender(message.route.clone()),
        tag,
    }
}

impl OpenCalls {
    pub fn count(&self) -> usize {
        self.open.len()
    }

    /// The size of their payloads.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Whether an open request has the route and the matchtag of this one.
    pub fn has_tag_of(&self, request: &Message) -> bool {
        self.open.contains_key(&key_of(request, request.tag()))
    }

    /// Notes a message from the client.
    pub fn sent(&mut self, request: &Message) {
        let Kind::Request { target, tag } = request.kind else {
            return;
        };
        if opens_call(request) {
            let call = OpenCall {
                service: request.service().as_bytes().into(),
                target,
                bytes: payload_bytes(request),
            };
            self.bytes += call.bytes;
            self.bytes -= self
                .open
                .insert(key_of(request, tag), call)
                .map_or(0, |replaced| replaced.bytes);
        } else if is_disconnect(request) {
            let all = CallKey::all_of(Sender(request.route.clone()));
            let ended = |_: &CallKey, call: &mut OpenCall| {
                call.target == target && *call.service == *request.service().as_bytes()
            };
            self.bytes -= self
                .open
                .extract_if(all, ended)
                .map(|(_, call)| call.bytes)
                .sum::<usize>();
        }
    }

    /// Notes a message to the client.
    pub fn answered(&mut self, response: &Message) {
        if response.is_last_response() {
            self.bytes -= self
                .open
                .remove(&key_of(response, response.tag()))
                .map_or(0, |call| call.bytes);
        }
    }
}

#[cfg(test)]
mod tests {
    use ferroflux_wire::Errno;

    use ferroflux_wire::Payload;

    use super::*;

    fn request(topic: &'static str, tag: u32) -> Message {
        let kind = Kind::Request {
            target: Target::Any,
            tag: Matchtag(tag),
        };
        Message::new(kind, topic, Payload::Bytes("{}\0".into()))
    }

    #[test]
    fn a_call_ends_with_its_last_response_or_a_disconnect_from_its_service() {
        let mut calls = OpenCalls::default();
        let stream = Message {
            flags: Flags::STREAMING,
            ..request("a.watch", 1)
        };
        for message in [
            stream.clone(),
            request("b.wait", 2),
            Message {
                flags: Flags::NO_RESPONSE,
                ..request("c.x", 3)
            },
        ] {
            calls.sent(&message);
        }
        calls.answered(&stream.clone().answer(Ok(Payload::None)).unwrap());
        assert_eq!((calls.count(), calls.bytes()), (2, 6));
        calls.sent(&request("b.disconnect", 0));
        assert_eq!((calls.count(), calls.bytes(), calls.has_tag_of(&stream)), (1, 3, true));
        calls.answered(&stream.answer(Err(Errno::ENODATA.into())).unwrap());
        assert_eq!((calls.count(), calls.bytes()), (0, 0));
    }
}

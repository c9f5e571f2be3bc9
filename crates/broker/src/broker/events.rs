// SPDX-License-Identifier: MPL-2.0
//! Events (RFC 3). Each goes up to rank 0, which gives it a sequence number, and from there down to every rank.

use base64::prelude::{BASE64_STANDARD, Engine};
use ferroflux_wire::proto::broker::{KeepJobs, Publish, Published};
use ferroflux_wire::{Bytes, Error, Event, Flags, Kind, Message};

use super::{Broker, Cx};
use crate::{Access, Methods};

const PRIVATE: u8 = 32;

#[derive(Default)]
pub struct EventRouter {
    /// The sequence number of the newest event, on rank 0.
    sequence: u32,
}

pub(super) fn methods(methods: &mut Methods<Broker>) {
    methods.answer(
        Access::Owner,
        |broker, Publish { topic, flags, payload }, caller, cx| {
            broker.require_leader("events are published")?;
            if topic.is_empty() || topic.len() > ferroflux_wire::codec::MAX_NAME_BYTES || topic.contains('\0') {
                return Err(Error::invalid("an event needs a topic of 1 to 4096 bytes, without NUL"));
            }
            if flags & !PRIVATE != 0 {
                return Err(Error::protocol(format_args!(
                    "flags: expected 0 or {PRIVATE}, found {flags}"
                )));
            }
            let payload = payload
                .map(|text| BASE64_STANDARD.decode(text).map(Bytes::from))
                .transpose();
            let payload =
                payload.map_err(|error| Error::protocol(format_args!("payload: expected base64: {error}")))?;
            let flags = if flags == PRIVATE { Flags::PRIVATE } else { Flags::NONE };
            broker.route_event(
                Message {
                    flags,
                    cred: caller.cred(),
                    ..Message::event(topic, payload.into())
                },
                cx,
            );
            Ok(Published {
                seq: broker.events.sequence,
            })
        },
    );
}

impl Broker {
    /// Routes an event up to rank 0, or down. One on its way down is known by the parent's hop in its route.
    pub(super) fn route_event(&mut self, mut event: Message, cx: &mut Cx) {
        if event.route.pop().is_some() {
            return self.distribute(event, cx);
        }
        if let Some(parent) = self.place.tree.parent(self.rank) {
            return self.send_to_peer(parent, event, cx);
        }
        self.events.sequence = self.events.sequence.wrapping_add(1);
        event.kind = Kind::Event {
            sequence: self.events.sequence,
        };
        self.distribute(event, cx);
    }

    /// Gives an event that has its sequence number to this broker's children, clients and modules.
    fn distribute(&mut self, event: Message, cx: &mut Cx) {
        // A copy holds the payload as bytes, which further copies share.
        let event = event.clone();
        self.life.keeps_jobs |= event.topic == KeepJobs::TOPIC && event.cred.is_owner();
        self.send_to_children(&event, cx);
        self.clients.broadcast(&event);
        self.give_event(&event, cx);
    }
}

// SPDX-License-Identifier: MPL-2.0
//! The properties of a request that the limits on guests use, both in a broker and in a hosted service.

use ferroflux_wire::{Hop, Message, Payload};

/// The method that tells a service that its caller has gone (RFC 6).
pub const DISCONNECT: &str = "disconnect";

/// The size of a payload that came from another process.
pub fn payload_bytes(message: &Message) -> usize {
    if let Payload::Bytes(bytes) = &message.payload {
        bytes.len()
    } else {
        0
    }
}

/// Whether a message tells a service that its sender has disconnected.
pub fn is_disconnect(message: &Message) -> bool {
    message.method() == DISCONNECT
}

/// The size of a message's topic, and of the route frames that outside programs have added.
pub fn address_bytes(message: &Message) -> usize {
    let hops = message
        .route
        .iter()
        .map(|hop| if let Hop::Foreign(frame) = hop { frame.len() } else { 0 });
    message.topic.len() + hops.sum::<usize>()
}

// SPDX-License-Identifier: MPL-2.0
//! Guests (RFC 12): what they may call, what they may have, and how they sign.
//!
//! Only the owner may claim another user's credentials, which lets most tests play a guest without root.

mod limits;
mod privacy;
mod topics;
mod users;

use ferroflux_client::Client;
use ferroflux_format::{Rank, UserId};
use ferroflux_wire::{Cred, Error, Flags, Json, Kind, Matchtag, Message, Payload, Target};

pub use users::RAW_CLIENT;

const GUEST: UserId = UserId(54321);

fn request(user: UserId, rank: Rank, topic: &str, payload: Payload, tag: u32) -> Message {
    let kind = Kind::Request {
        target: Target::Rank(rank),
        tag: Matchtag(tag),
    };
    Message {
        cred: Cred::guest(user),
        flags: Flags::STREAMING,
        ..Message::new(kind, topic.to_owned(), payload)
    }
}

/// The first response to a guest's request, on a connection that has no other open.
fn ask(mut flux: Client, user: UserId, topic: &str, payload: Payload) -> Result<Message, Error> {
    flux.send_message(&request(user, Rank::LEADER, topic, payload, 1))?;
    match flux.recv()? {
        failure @ Message {
            kind: Kind::Response { error: Some(_), .. },
            ..
        } => Err(failure.into_result::<Json>().unwrap_err()),
        response => Ok(response),
    }
}

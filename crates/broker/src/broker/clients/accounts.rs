// SPDX-License-Identifier: MPL-2.0
//! Each guest's use of this broker's memory, over all of their connections, and the limits on it.
//!
//! docs/reference/limits.md lists them. The owner's connections have no account, and only limits of their own.

use std::collections::BTreeMap;

use ferroflux_format::UserId;
use ferroflux_wire::{Errno, Error, Message};
use rustix::process::{Resource, getrlimit};

use super::Connection;
use super::calls::opens_call;
use super::turns::GuestQueue;
use ferroflux_service::request::{address_bytes, payload_bytes};

const MAX_CONNECTIONS: usize = 4096;
/// A guest's connections may also take no more than one in this many of the broker's descriptors.
const SHARE_OF_DESCRIPTORS: u64 = 8;
const MAX_MESSAGE_BYTES: usize = 16 << 20;
/// The most bytes in messages that have begun to arrive.
const MAX_ARRIVING_BYTES: usize = 128 << 20;
const MAX_CALLS: usize = 1 << 17;
/// With more than this in open requests, a guest's connections are read only when they close.
const PAUSE_CALL_BYTES: usize = 64 << 20;
const MAX_CALL_BYTES: usize = 128 << 20;
/// With more than this unread, the guest's connection that has the most is dropped.
pub const MAX_UNREAD_BYTES: usize = 256 << 20;
/// The most pairs of a service and a rank that have been called.
pub const MAX_CALLEES: usize = 1 << 16;
/// Services copy a request's topic and route, so these are kept short.
const MAX_HOPS: usize = 32;
const MAX_ADDRESS_BYTES: usize = 1024;

/// The usage of one connection, or the sum over a guest's connections.
#[derive(Clone, Copy, Default)]
pub struct ConnectionUsage {
    pub connections: usize,
    pub subscriptions: usize,
    pub callees: usize,
    pub calls: usize,
    pub call_bytes: usize,
    pub arriving: usize,
    pub unread: usize,
}

impl ConnectionUsage {
    fn replace_share(&mut self, old: ConnectionUsage, new: ConnectionUsage) {
        self.connections = self.connections - old.connections + new.connections;
        self.subscriptions = self.subscriptions - old.subscriptions + new.subscriptions;
        self.callees = self.callees - old.callees + new.callees;
        self.calls = self.calls - old.calls + new.calls;
        self.call_bytes = self.call_bytes - old.call_bytes + new.call_bytes;
        self.arriving = self.arriving - old.arriving + new.arriving;
        self.unread = self.unread - old.unread + new.unread;
    }

    pub fn has_room_for_connection(&self) -> bool {
        let share = getrlimit(Resource::Nofile)
            .current
            .map_or(u64::MAX, |limit| limit / SHARE_OF_DESCRIPTORS);
        self.connections < MAX_CONNECTIONS && (self.connections as u64) < share
    }

    /// The largest message that may begin to arrive.
    pub fn room_for_message(&self) -> usize {
        MAX_ARRIVING_BYTES.saturating_sub(self.arriving).min(MAX_MESSAGE_BYTES)
    }

    /// Whether the services should catch up before the guest sends more.
    pub fn is_far_ahead(&self) -> bool {
        self.call_bytes > PAUSE_CALL_BYTES
    }

    /// Checks that there is room for a message that came through one of the guest's connections.
    pub fn check(&self, connection: &Connection, message: &Message) -> Result<(), Error> {
        if message.route.len() > MAX_HOPS || address_bytes(message) > MAX_ADDRESS_BYTES {
            let cause =
                format_args!("a guest's topic and route may have {MAX_ADDRESS_BYTES} bytes and {MAX_HOPS} hops");
            return Err(Error::new(Errno::ENAMETOOLONG, cause));
        }
        if !opens_call(message) {
            return Ok(());
        }
        if self.calls >= MAX_CALLS || self.call_bytes + payload_bytes(message) > MAX_CALL_BYTES {
            let cause = format_args!(
                "a guest may have {MAX_CALLS} open requests, of {} MiB in all",
                MAX_CALL_BYTES >> 20
            );
            return Err(Error::new(Errno::EAGAIN, cause));
        }
        if connection.calls.has_tag_of(message) {
            return Err(Error::protocol(format_args!(
                "an open request has the matchtag {}",
                message.tag().0
            )));
        }
        Ok(())
    }
}

/// Why a guest's message of so many bytes was skipped.
pub fn no_room_for(bytes: usize) -> Error {
    if bytes > MAX_MESSAGE_BYTES {
        let cause = format_args!(
            "the request has {bytes} bytes, but a guest's may have {} MiB",
            MAX_MESSAGE_BYTES >> 20
        );
        return Error::new(Errno::EMSGSIZE, cause);
    }
    Error::new(
        Errno::EAGAIN,
        format_args!("a guest may be sending {} MiB at a time", MAX_ARRIVING_BYTES >> 20),
    )
}

/// One guest.
#[derive(Default)]
pub struct GuestAccount {
    pub usage: ConnectionUsage,
    pub queue: GuestQueue,
}

/// The guests that are connected, or have had a turn of the loop lately.
#[derive(Default)]
pub struct GuestAccounts(pub BTreeMap<UserId, GuestAccount>);

impl GuestAccounts {
    pub fn of(&mut self, guest: UserId) -> &mut GuestAccount {
        self.0.entry(guest).or_default()
    }

    /// Brings the account of a connection up to date with it, and gives its total. The owner has none.
    pub fn update(&mut self, connection: &mut Connection) -> Option<ConnectionUsage> {
        let total = &mut self.of(connection.guest()?).usage;
        let usage = ConnectionUsage {
            connections: 1,
            subscriptions: connection.subscriptions.len(),
            callees: connection.traffic.callees.len(),
            calls: connection.calls.count(),
            call_bytes: connection.calls.bytes(),
            arriving: connection.stream.expected(),
            unread: connection.stream.backlog(),
        };
        total.replace_share(std::mem::replace(&mut connection.charged, usage), usage);
        Some(*total)
    }

    /// Takes a closed connection's usage off its guest's account.
    pub fn release(&mut self, connection: &Connection) {
        if let Some(guest) = connection.guest() {
            self.of(guest)
                .usage
                .replace_share(connection.charged, ConnectionUsage::default());
        }
    }
}

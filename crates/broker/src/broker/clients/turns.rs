// SPDX-License-Identifier: MPL-2.0
//! Guests take turns at the loop, so that none can starve the others, the owner or the jobs.
//!
//! A guest's requests wait in a line of their own, whether they came through a connection or from another broker. A
//! turn is one request, or one read when the line is empty, and all the work that follows from it at once. A guest
//! earns a rest as long as each turn took, and the one who has been rested longest goes next.

use std::collections::VecDeque;
use std::time::Duration;

use ferroflux_format::{Timestamp, UserId};
use ferroflux_wire::{Errno, Error, Hop, Message, Roles};

use super::accounts::Account;
use super::{ClientId, Clients};
use crate::broker::{Broker, Cx};
use ferroflux_service::request::{is_disconnect, payload_bytes};

/// The time that a guest can save up, so that a short burst is served without a rest.
const SAVINGS: Duration = Duration::from_millis(50);
/// No rest is longer, even if the clock was set meanwhile.
const LONGEST_REST: Duration = Duration::from_secs(10);
/// Connections are not read while requests wait, so only those from other brokers can fill a line.
const MAX_WAITING: usize = 1 << 18;
const MAX_WAITING_BYTES: usize = 256 << 20;

/// What waits for a guest's turn.
#[derive(Default)]
pub struct Line {
    requests: VecDeque<Message>,
    bytes: usize,
    /// The connections that may have input.
    pub readable: VecDeque<ClientId>,
    /// When the guest's rest ends.
    rested: Timestamp,
}

impl Line {
    /// A disconnect frees memory in a service, so there is as much room again for those.
    fn has_room_for(&self, request: &Message) -> bool {
        let times = if is_disconnect(request) { 2 } else { 1 };
        self.requests.len() < times * MAX_WAITING && self.bytes < times * MAX_WAITING_BYTES
    }

    /// Notes that a turn lasted from `start` to `end`.
    fn charge(&mut self, start: Timestamp, end: Timestamp) {
        let saved_since = Timestamp::ZERO + start.since(Timestamp::ZERO + SAVINGS);
        self.rested = self.rested.max(saved_since) + 2 * end.since(start);
    }
}

/// Whether a request is a guest's own, and so must wait for the guest's turn.
pub fn takes_turns(request: &Message) -> bool {
    !request.cred.is_owner()
        && request.cred.roles.contains(Roles::USER)
        && !matches!(request.route.last(), Some(Hop::Module(..)))
}

impl Clients {
    /// The place in a guest's line of the first connection that may be read.
    fn first_readable(&self, account: &Account) -> Option<usize> {
        let may_be_read = |id| {
            self.connections.get(id).is_none_or(|connection| {
                !connection.is_paused() && (connection.stream.closing || !account.usage.is_far_ahead())
            })
        };
        // What comes before the modules have started would only pile up.
        account.line.readable.iter().position(may_be_read).filter(|_| self.early.is_none())
    }

    fn has_work(&self, account: &Account) -> bool {
        !account.line.requests.is_empty() || self.first_readable(account).is_some()
    }

    /// The guest whose turn is next, and from when.
    pub fn next_turn(&self) -> Option<(Timestamp, UserId)> {
        let waiting = self.accounts.0.iter().filter(|(_, account)| self.has_work(account));
        waiting.map(|(guest, account)| (account.line.rested, *guest)).min()
    }

    /// Forgets the guests that have gone and owe no rest, and tells whether any is left.
    pub fn review_guests(&mut self, now: Timestamp) -> bool {
        self.accounts.0.retain(|_, Account { usage, line }| {
            line.rested = line.rested.min(now + LONGEST_REST);
            usage.connections > 0 || !line.requests.is_empty() || line.rested + SAVINGS > now
        });
        !self.accounts.0.is_empty()
    }

    /// Notes that a guest's turn lasted from `start` to `end`.
    pub fn charge(&mut self, guest: UserId, start: Timestamp, end: Timestamp) {
        self.accounts.of(guest).line.charge(start, end);
    }

    /// Puts a request that has had its turn back at the head of its line.
    pub fn put_back(&mut self, request: Message) {
        let line = &mut self.accounts.of(request.cred.userid).line;
        line.bytes += payload_bytes(&request);
        line.requests.push_front(request);
    }
}

impl Broker {
    /// Has a request that [`takes_turns`] wait.
    pub(in crate::broker) fn line_up(&mut self, request: Message) {
        let line = &mut self.clients.accounts.of(request.cred.userid).line;
        if !line.has_room_for(&request) {
            let cause = format_args!("too many of your requests wait at rank {}", self.rank);
            return self.refuse(request, Error::new(Errno::EAGAIN, cause));
        }
        line.bytes += payload_bytes(&request);
        line.requests.push_back(request);
    }

    /// Begins a guest's turn.
    pub(in crate::broker) fn serve_guest(&mut self, guest: UserId, cx: &mut Cx) {
        let line = &mut self.clients.accounts.of(guest).line;
        if let Some(request) = line.requests.pop_front() {
            line.bytes -= payload_bytes(&request);
            return self.route_at_once(request, cx);
        }
        let place = self.clients.first_readable(&self.clients.accounts.0[&guest]);
        if let Some(id) = place.and_then(|place| self.clients.accounts.of(guest).line.readable.remove(place))
            && self.read_client(id, cx)
        {
            self.clients.accounts.of(guest).line.readable.push_back(id);
        }
    }
}

#[cfg(test)]
mod tests {
    use ferroflux_wire::{Cred, Kind, Matchtag, Payload, Target};

    use super::*;

    #[test]
    fn a_costly_guest_gets_half_the_time_and_delays_a_cheap_one_by_one_turn() {
        let (costly, cheap, mut clients) = (UserId(1), UserId(2), Clients::none());
        let enqueue = |clients: &mut Clients, userid| {
            let request = Message::new(Kind::Request { target: Target::Any, tag: Matchtag(1) }, "a.b", Payload::None);
            clients.put_back(Message { cred: Cred { userid, roles: Roles::USER }, ..request });
        };
        enqueue(&mut clients, costly);
        let (start, cost) = (Timestamp::ZERO + Duration::from_secs(1000), Duration::from_millis(100));
        let mut now = start;
        for _ in 0..100 {
            let (from, guest) = clients.next_turn().unwrap();
            now = now.max(from);
            clients.charge(guest, now, now + cost);
            now += cost;
        }
        assert_eq!(now.since(start), 199 * cost - SAVINGS);
        enqueue(&mut clients, cheap);
        assert_eq!(clients.next_turn(), Some((Timestamp::ZERO, cheap)));
    }
}

// SPDX-License-Identifier: MPL-2.0
//! Guests take turns at the loop, so that none can starve the others, the owner or the jobs.
//!
//! Each guest's requests wait in a queue of their own, whether they came through a connection or from another broker. A
//! turn is one request, or one read when the queue is empty, with all the work that follows from it at once. After a
//! turn the guest must pause for as long as it took, so one guest gets at most half of the loop's time. The guest whose
//! pause ended first goes next.

use std::collections::VecDeque;
use std::time::Duration;

use ferroflux_format::{Timestamp, UserId};
use ferroflux_wire::{Errno, Error, Hop, Message, Roles};

use super::accounts::GuestAccount;
use super::{ClientId, Clients};
use crate::broker::{Broker, Cx};
use ferroflux_service::request::{is_disconnect, payload_bytes};

/// How much idle time counts in a guest's favour, so that a short burst is served without a pause.
const BURST_ALLOWANCE: Duration = Duration::from_millis(50);
/// No pause is longer, even if the clock was set meanwhile.
const MAX_PAUSE: Duration = Duration::from_secs(10);
/// Connections are not read while requests wait, so only those from other brokers can fill a queue.
const MAX_WAITING: usize = 1 << 18;
const MAX_WAITING_BYTES: usize = 256 << 20;

/// The requests and the connections that wait for a guest's turn.
#[derive(Default)]
pub struct GuestQueue {
    requests: VecDeque<Message>,
    bytes: usize,
    /// The connections that may have input.
    pub readable: VecDeque<ClientId>,
    /// When the guest's pause ends.
    pause_end: Timestamp,
}

impl GuestQueue {
    /// A disconnect frees memory in a service, so disconnects get twice the room.
    fn has_room_for(&self, request: &Message) -> bool {
        let times = if is_disconnect(request) { 2 } else { 1 };
        self.requests.len() < times * MAX_WAITING && self.bytes < times * MAX_WAITING_BYTES
    }

    /// Notes that a turn lasted from `start` to `end`.
    fn charge(&mut self, start: Timestamp, end: Timestamp) {
        let saved_since = Timestamp::ZERO + start.since(Timestamp::ZERO + BURST_ALLOWANCE);
        self.pause_end = self.pause_end.max(saved_since) + 2 * end.since(start);
    }
}

/// Whether a request is a guest's own, and so must wait for the guest's turn.
pub fn takes_turns(request: &Message) -> bool {
    !request.cred.is_owner()
        && request.cred.roles.contains(Roles::USER)
        && !matches!(request.route.last(), Some(Hop::Module(..)))
}

impl Clients {
    /// The index in a guest's queue of the first connection that may be read.
    fn first_readable(&self, account: &GuestAccount) -> Option<usize> {
        let may_be_read = |id| {
            self.connections.get(id).is_none_or(|connection| {
                !connection.is_paused() && (connection.stream.closing || !account.usage.is_far_ahead())
            })
        };
        // No guest is read until the modules have started, since the requests would only pile up.
        account
            .queue
            .readable
            .iter()
            .position(may_be_read)
            .filter(|_| self.early.is_none())
    }

    fn has_work(&self, account: &GuestAccount) -> bool {
        !account.queue.requests.is_empty() || self.first_readable(account).is_some()
    }

    /// The guest whose turn is next, and from when.
    pub fn next_turn(&self) -> Option<(Timestamp, UserId)> {
        let waiting = self.accounts.0.iter().filter(|(_, account)| self.has_work(account));
        waiting.map(|(guest, account)| (account.queue.pause_end, *guest)).min()
    }

    /// Forgets the guests that have gone and whose pause is over, and returns whether any guest is left.
    pub fn review_guests(&mut self, now: Timestamp) -> bool {
        self.accounts.0.retain(|_, GuestAccount { usage, queue }| {
            queue.pause_end = queue.pause_end.min(now + MAX_PAUSE);
            usage.connections > 0 || !queue.requests.is_empty() || queue.pause_end + BURST_ALLOWANCE > now
        });
        !self.accounts.0.is_empty()
    }

    /// Notes that a guest's turn lasted from `start` to `end`.
    pub fn charge(&mut self, guest: UserId, start: Timestamp, end: Timestamp) {
        self.accounts.of(guest).queue.charge(start, end);
    }

    /// Puts a request that has had its turn back at the head of its queue.
    pub fn requeue_first(&mut self, request: Message) {
        let queue = &mut self.accounts.of(request.cred.userid).queue;
        queue.bytes += payload_bytes(&request);
        queue.requests.push_front(request);
    }
}

impl Broker {
    /// Adds a request that [`takes_turns`] to its guest's queue.
    pub(in crate::broker) fn enqueue_for_guest(&mut self, request: Message) {
        let queue = &mut self.clients.accounts.of(request.cred.userid).queue;
        if !queue.has_room_for(&request) {
            let cause = format_args!("too many of your requests wait at rank {}", self.rank);
            return self.refuse(request, Error::new(Errno::EAGAIN, cause));
        }
        queue.bytes += payload_bytes(&request);
        queue.requests.push_back(request);
    }

    /// Begins a guest's turn.
    pub(in crate::broker) fn serve_guest(&mut self, guest: UserId, cx: &mut Cx) {
        let queue = &mut self.clients.accounts.of(guest).queue;
        if let Some(request) = queue.requests.pop_front() {
            queue.bytes -= payload_bytes(&request);
            return self.route_at_once(request, cx);
        }
        let place = self.clients.first_readable(&self.clients.accounts.0[&guest]);
        if let Some(id) = place.and_then(|place| self.clients.accounts.of(guest).queue.readable.remove(place))
            && self.read_client(id, cx)
        {
            self.clients.accounts.of(guest).queue.readable.push_back(id);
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
            let kind = Kind::Request {
                target: Target::Any,
                tag: Matchtag(1),
            };
            let request = Message::new(kind, "a.b", Payload::None);
            clients.requeue_first(Message {
                cred: Cred {
                    userid,
                    roles: Roles::USER,
                },
                ..request
            });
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
        assert_eq!(now.since(start), 199 * cost - BURST_ALLOWANCE);
        enqueue(&mut clients, cheap);
        assert_eq!(clients.next_turn(), Some((Timestamp::ZERO, cheap)));
    }
}

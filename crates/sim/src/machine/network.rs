// SPDX-License-Identifier: MPL-2.0
//! The overlay's connections, as ZeroMQ over TCP gives them.
//!
//! A connection delivers in order and loses nothing until it closes. A partition holds what is sent, and closes the
//! connection if it outlasts the TCP timeout. A child dials until it is connected, and keeps what it sent meanwhile.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use ferroflux_broker::simulated::{Delivery, Identity};
use ferroflux_format::{Rank, Timestamp};
use ferroflux_wire::proto::broker::Stage;
use ferroflux_wire::proto::overlay::Hello;
use ferroflux_wire::{Message, Rpc};

use crate::world::World;

/// How long a connection outlasts the silence of its other end.
pub const TCP_TIMEOUT: Duration = Duration::from_secs(3);
/// The least and the most time between two tries to connect.
const REDIAL: (Duration, Duration) = (Duration::from_millis(20), Duration::from_millis(500));

/// How the connections of a broker end with it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CloseMode {
    /// Everything that it sent arrives.
    Flush,
    /// The last of what it sent may be lost.
    Cut,
    /// The same, and its neighbours are not told, since its node has lost power.
    Silence,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Side {
    Child,
    Parent,
}

impl Side {
    fn other(self) -> Side {
        if self == Side::Child { Side::Parent } else { Side::Child }
    }
}

/// One end of a connection.
struct End {
    rank: Rank,
    is_open: bool,
    /// The messages on their way here, each with the time when it can arrive. `None` is the closing.
    inbound: VecDeque<(Timestamp, Option<Message>)>,
}

struct Connection {
    identity: Identity,
    /// By [`Side`].
    ends: [End; 2],
}

#[derive(Clone, Copy)]
struct ConnectionId(usize);

/// The state of the way from a rank to its parent.
#[derive(Clone, Copy, Default)]
struct Wire {
    cut_until: Timestamp,
    slow_until: Timestamp,
}

pub struct Network {
    /// Every connection that there has been.
    connections: Vec<Connection>,
    wires: Vec<Wire>,
}

/// The connections of one broker.
#[derive(Default)]
pub struct Sockets {
    parent: Option<ConnectionId>,
    /// The messages that wait for a connection to the parent.
    unsent: Vec<Message>,
    children: BTreeMap<Identity, ConnectionId>,
}

impl Network {
    pub fn new(size: u32) -> Network {
        Network {
            connections: Vec::new(),
            wires: vec![Wire::default(); size as usize],
        }
    }

    fn end(&mut self, id: ConnectionId, side: Side) -> &mut End {
        &mut self.connections[id.0].ends[side as usize]
    }

    fn wire(&self, id: ConnectionId) -> Wire {
        self.wires[self.connections[id.0].ends[Side::Child as usize].rank.index()]
    }
}

impl World {
    /// Has a broker that has not joined connect to its parent, after a pause that grows with each failure.
    pub(super) fn dial(&mut self, rank: Rank, number: u64, pause: Duration) {
        let Some(parent) = self.role.tree.parent(rank) else {
            return;
        };
        self.after(pause, move |world| {
            if world
                .process(rank, number)
                .is_none_or(|process| process.broker.stage() != Stage::Join)
            {
                return;
            }
            let identity = Identity::from(number.to_be_bytes());
            let id = ConnectionId(world.network.connections.len());
            let is_cut = world.network.wires[rank.index()].cut_until > world.now;
            match &mut world.node(parent).process {
                Some(above) if !is_cut && !above.sockets.children.contains_key(&identity) => {
                    above.sockets.children.insert(identity.clone(), id);
                }
                _ => return world.dial(rank, number, (pause * 2).clamp(REDIAL.0, REDIAL.1)),
            }
            let ends = [rank, parent].map(|rank| End {
                rank,
                is_open: true,
                inbound: VecDeque::new(),
            });
            world.network.connections.push(Connection { identity, ends });
            let Some(process) = world.process(rank, number) else {
                return;
            };
            process.sockets.parent = Some(id);
            process.broker.deliver(Delivery::ParentConnected);
            for message in std::mem::take(&mut process.sockets.unsent) {
                world.transmit(rank, None, message);
            }
            world.wake(rank);
        });
    }

    /// Carries what a broker has sent to a child, or else to its parent.
    pub(super) fn transmit(&mut self, rank: Rank, child: Option<Identity>, message: Message) {
        let Some(sockets) = self.node(rank).process.as_mut().map(|process| &mut process.sockets) else {
            return;
        };
        let (id, to) = match (child, sockets.parent) {
            (Some(child), _) => (sockets.children.get(&child).copied(), Side::Child),
            (None, None) => return sockets.unsent.push(message),
            (None, parent) => (parent, Side::Parent),
        };
        let Some(id) = id else { return };
        if let Some(meter) = &mut self.meter {
            meter.count(rank, self.network.end(id, to).rank, &message);
        }
        let is_slow = self.network.wire(id).slow_until > self.now;
        let delay = if is_slow {
            self.dice.millis(20..=1000)
        } else {
            self.dice.micros(20..=1000)
        };
        self.enqueue(id, to, delay, Some(message));
    }

    fn enqueue(&mut self, id: ConnectionId, to: Side, delay: Duration, item: Option<Message>) {
        let time = self.now + delay;
        self.network.end(id, to).inbound.push_back((time, item));
        self.at(time, move |world| world.pump(id, to));
    }

    /// Delivers what can arrive at one end by now.
    fn pump(&mut self, id: ConnectionId, to: Side) {
        let (now, cut_until) = (self.now, self.network.wire(id).cut_until);
        if cut_until > now {
            return self.at(cut_until, move |world| world.pump(id, to));
        }
        while let Some((_, item)) = self.network.end(id, to).inbound.pop_front_if(|(time, _)| *time <= now) {
            self.arrive(id, to, item);
        }
    }

    fn arrive(&mut self, id: ConnectionId, to: Side, item: Option<Message>) {
        let identity = self.network.connections[id.0].identity.clone();
        let end = self.network.end(id, to);
        if !end.is_open {
            return;
        }
        end.is_open = item.is_some();
        let (rank, is_closing) = (end.rank, item.is_none());
        let is_hello = to == Side::Parent && item.as_ref().is_some_and(|message| message.topic == Hello::TOPIC);
        if is_hello && self.stage(rank) == Some(Stage::Cleanup) {
            self.history.mark("hello to a broker that is ending");
        }
        if is_hello && self.has_joined_successor(id) {
            self.history.mark("hello from a broker whose successor has joined");
        }
        let Some(process) = &mut self.node(rank).process else {
            return;
        };
        let number = process.number;
        process.broker.deliver(match (to, item) {
            (Side::Child, Some(message)) => Delivery::FromParent(message),
            (Side::Parent, Some(message)) => Delivery::FromChild(identity, message),
            (Side::Child, None) => {
                process.sockets.parent = None;
                Delivery::ParentClosed
            }
            (Side::Parent, None) => {
                process.sockets.children.remove(&identity);
                Delivery::ChildClosed(identity)
            }
        });
        if is_closing && to == Side::Child {
            self.dial(rank, number, REDIAL.0);
        }
        self.wake(rank);
    }

    /// Whether a later broker than the child of this connection has joined under the same rank.
    fn has_joined_successor(&mut self, id: ConnectionId) -> bool {
        let rank = self.network.end(id, Side::Child).rank;
        !self.network.end(id, Side::Child).is_open && self.stage(rank).is_some_and(|stage| stage != Stage::Join)
    }

    /// Closes the connections of a broker that has gone.
    pub(super) fn close_sockets(&mut self, sockets: Sockets, close_mode: CloseMode) {
        let upward = sockets.parent.map(|id| (id, Side::Child));
        for (id, side) in upward
            .into_iter()
            .chain(sockets.children.into_values().map(|id| (id, Side::Parent)))
        {
            self.network.end(id, side).is_open = false;
            let inbound = &mut self.network.end(id, side.other()).inbound;
            if close_mode != CloseMode::Flush {
                inbound.truncate(self.dice.number(0..=inbound.len() as u32) as usize);
            }
            let delay = match close_mode {
                CloseMode::Silence => self.dice.up_to(TCP_TIMEOUT),
                CloseMode::Flush | CloseMode::Cut => self.dice.micros(20..=1000),
            };
            self.enqueue(id, side.other(), delay, None);
        }
    }

    /// Lets nothing pass between a rank and its parent until a time, and says whether their connection will break.
    pub fn partition(&mut self, rank: Rank, until: Timestamp) -> bool {
        let wire = &mut self.network.wires[rank.index()];
        wire.cut_until = wire.cut_until.max(until);
        let breaks = until.since(self.now) > TCP_TIMEOUT;
        let connection = self
            .node(rank)
            .process
            .as_ref()
            .and_then(|process| process.sockets.parent);
        if let Some(id) = connection.filter(|_| breaks) {
            // One end gives up first. The other does by itself, or learns of it when the partition heals.
            let (first, lag) = (
                self.dice.pick(&[Side::Child, Side::Parent]),
                self.dice.up_to(TCP_TIMEOUT),
            );
            self.after(TCP_TIMEOUT, move |world| {
                for end in &mut world.network.connections[id.0].ends {
                    end.inbound.clear();
                }
                world.arrive(id, first, None);
                world.enqueue(id, first.other(), Duration::ZERO, None);
                world.after(lag, move |world| world.arrive(id, first.other(), None));
            });
        }
        breaks
    }

    /// Makes the way between a rank and its parent take up to a second, until a time.
    pub fn slow_down(&mut self, rank: Rank, until: Timestamp) {
        self.network.wires[rank.index()].slow_until = until;
    }
}

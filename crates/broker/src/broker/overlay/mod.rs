// SPDX-License-Identifier: MPL-2.0
//! A broker's links to its parent and its children (RFC 3).
//!
//! A link carries messages only between a hello and a loss. A child that has lost its parent never resumes the link.
//! It restarts instead, so no protocol has to find out which messages arrived.

mod children;
mod methods;
mod parent;

use std::collections::BTreeMap;
use std::time::Duration;

use ferroflux_format::{Idset, Rank, Timestamp};
use ferroflux_wire::proto::broker::Stage;
use ferroflux_wire::proto::overlay::{Health, HealthGet, Pulse, Signal, is_heartbeat};
use ferroflux_wire::proto::trace::Direction;
use ferroflux_wire::{Errno, Error, Hop, Kind, Message, Roles, Sender};
pub(super) use methods::methods;
use rustc_hash::FxHashMap;

use super::tracking::Traffic;
use super::{Broker, Cx};
use crate::settings::Timing;
use crate::sockets::{Identity, OverlayInput, Transport};
use crate::{Caller, Timer, Tree};

/// A link that is up.
struct OverlayLink {
    traffic: Traffic,
    last_heard: Timestamp,
    last_sent: Timestamp,
}

impl OverlayLink {
    fn new(now: Timestamp) -> OverlayLink {
        OverlayLink {
            traffic: Traffic::default(),
            last_heard: now,
            last_sent: now,
        }
    }

    /// How long the neighbour has been silent. The time of a `stall` of this broker is taken off, now and for good.
    fn measure_silence(&mut self, now: Timestamp, stall: Duration) -> Duration {
        self.last_heard = now.min(self.last_heard + stall);
        now.since(self.last_heard)
    }
}

/// The messages to and from all neighbours, without heartbeats.
#[derive(Default, serde::Serialize)]
pub struct MessageCounts {
    sent: u64,
    received: u64,
}

pub struct Overlay {
    sockets: Option<Box<dyn Transport>>,
    /// The sockets may have input. ZeroMQ's descriptors are edge-triggered and a send can consume the edge, so a send
    /// sets this too.
    is_ready: bool,
    timing: Timing,
    next_heartbeat: Option<Timer>,
    pub counts: MessageCounts,
    /// This rank and all below it.
    pub subtree: Idset,
    parent: Option<parent::Parent>,
    children: BTreeMap<Rank, children::ChildBroker>,
    ranks: FxHashMap<Identity, Rank>,
    /// Hellos that came before this broker's modules had started.
    early_hellos: Vec<(Identity, Message)>,
    /// Children that a send has failed to reach. They count as lost once their last message has been read.
    unreachable_children: Vec<Identity>,
    /// Probes are scheduled, to find out which child's connection has closed.
    is_probing: bool,
    health: (Health, Timestamp),
    health_watchers: Vec<Caller<HealthGet>>,
}

impl Overlay {
    pub fn new(
        rank: Rank,
        tree: &Tree,
        sockets: Option<Box<dyn Transport>>,
        timing: Timing,
        now: Timestamp,
    ) -> Overlay {
        let mut children = BTreeMap::new();
        for below in (0..tree.size()).map(Rank) {
            if let Some(child) = tree.child_toward(rank, below) {
                children
                    .entry(child)
                    .or_insert_with(|| children::ChildBroker::new(now))
                    .subtree
                    .insert(below.0);
            }
        }
        Overlay {
            is_ready: sockets.is_some(),
            sockets,
            timing,
            counts: MessageCounts::default(),
            subtree: tree.subtree(rank),
            parent: tree.parent(rank).map(parent::Parent::new),
            health: (
                if children.is_empty() {
                    Health::Full
                } else {
                    Health::Partial
                },
                now,
            ),
            children,
            ranks: FxHashMap::default(),
            early_hellos: Vec::new(),
            unreachable_children: Vec::new(),
            is_probing: false,
            next_heartbeat: None,
            health_watchers: Vec::new(),
        }
    }

    pub fn wake(&mut self) {
        self.is_ready = true;
    }

    pub fn is_ready(&self) -> bool {
        self.is_ready
    }

    pub fn forget(&mut self, sender: &Sender) {
        self.health_watchers.retain(|watcher| watcher.sender() != sender);
    }

    /// Sends to a child, or else to the parent, whatever the state of the link.
    fn transmit(&mut self, child: Option<&Identity>, message: &Message) {
        let Some(sockets) = &mut self.sockets else { return };
        self.is_ready = true;
        self.counts.sent += u64::from(!is_heartbeat(message));
        if !sockets.send(child, message) {
            self.unreachable_children.extend(child.cloned());
        }
    }

    fn link(&mut self, rank: Rank) -> Option<(Option<Identity>, &mut OverlayLink)> {
        match &mut self.parent {
            Some(parent) if parent.rank == rank => parent.link.as_mut().map(|link| (None, link)),
            _ => self
                .children
                .get_mut(&rank)?
                .link
                .as_mut()
                .map(|(identity, link)| (Some(identity.clone()), link)),
        }
    }
}

impl Broker {
    pub(super) fn start_overlay(&mut self, cx: &mut Cx) {
        self.say_hello();
        self.schedule_heartbeat(cx);
    }

    /// A new period applies at once. A heartbeat that waited for the old period might miss a new, shorter timeout.
    pub(super) fn set_timing(&mut self, timing: Timing, cx: &mut Cx) {
        if std::mem::replace(&mut self.overlay.timing, timing).period != timing.period {
            self.schedule_heartbeat(cx);
        }
    }

    fn schedule_heartbeat(&mut self, cx: &mut Cx) {
        let due = cx.now() + self.overlay.timing.period;
        let timer = cx.at(due, move |broker, cx| broker.heartbeat(cx.now().since(due), cx));
        if let Some(earlier) = self.overlay.next_heartbeat.replace(timer) {
            cx.cancel(earlier);
        }
    }

    /// `stall` is how late this heartbeat is. That time does not count as a neighbour's silence, since all brokers may
    /// have been stopped together, as those of a paused batch job are.
    fn heartbeat(&mut self, stall: Duration, cx: &mut Cx) {
        if self.rank == Rank::LEADER {
            cx.publish(Pulse);
        }
        self.watch_parent(stall, cx);
        self.watch_children(stall, cx);
        self.schedule_heartbeat(cx);
    }

    /// Sends a message to the parent or a child. If that link is down, a request fails at once.
    pub(super) fn send_to_peer(&mut self, rank: Rank, message: Message, cx: &mut Cx) {
        match self.overlay.link(rank) {
            Some((identity, link)) => {
                link.last_sent = cx.now();
                link.traffic.open.sent(&message);
                self.tracer.at_link(rank, Direction::Sent, &message, cx);
                self.overlay.transmit(identity.as_ref(), &message);
            }
            None => self.refuse(message, self.unreachable(rank)),
        }
    }

    pub(super) fn send_to_children(&mut self, message: &Message, cx: &mut Cx) {
        for child in self.overlay.joined_children().collect::<Vec<_>>() {
            self.send_to_peer(child, message.clone(), cx);
        }
    }

    pub(super) fn announce_stage(&mut self, cx: &mut Cx) {
        // A child that is told of a shutdown exits for good, so it is not told when only this broker stops.
        if self.life.stage == Stage::Run || (self.life.stage == Stage::Shutdown && !self.life.is_interrupted) {
            let signal = Signal::Stage(self.life.stage).into();
            self.send_to_children(&signal, cx);
            if self.may_come_back() {
                return;
            }
            for (identity, _) in std::mem::take(&mut self.overlay.early_hellos) {
                self.overlay.transmit(Some(&identity), &signal);
            }
        }
    }

    fn unreachable(&self, rank: Rank) -> Error {
        Error::new(
            Errno::EHOSTUNREACH,
            format_args!("{} is not connected", self.place.describe(&Idset::single(rank.0))),
        )
    }

    pub(super) fn read_overlay(&mut self, cx: &mut Cx) {
        let Some(sockets) = self.overlay.sockets.as_mut().filter(|_| self.overlay.is_ready) else {
            return;
        };
        let (mut arrivals, unreachable_children) = (Vec::new(), std::mem::take(&mut self.overlay.unreachable_children));
        let has_more = sockets.receive(&mut arrivals);
        self.overlay.is_ready = has_more;
        for arrival in arrivals {
            if let OverlayInput::FromParent(Ok(message)) | OverlayInput::FromChild(_, Ok(message)) = &arrival {
                self.overlay.counts.received += u64::from(!is_heartbeat(message));
            }
            match arrival {
                OverlayInput::FromParent(message) => self.on_parent_message(message, cx),
                OverlayInput::FromChild(identity, message) => self.on_child_message(identity, message, cx),
                OverlayInput::ParentEvent(event) => self.on_parent_event(event, cx),
                OverlayInput::ChildEvent(event) => self.on_child_event(event, cx),
                OverlayInput::Refused(address) => self.on_refused_peer(&address, cx),
            }
        }
        if has_more {
            self.overlay.unreachable_children.extend(unreachable_children);
        } else {
            for identity in &unreachable_children {
                self.lose_child(identity, "the connection has closed", cx);
            }
        }
    }

    /// Takes a message that came over a link.
    fn admit_from_peer(&mut self, rank: Rank, mut message: Message, cx: &mut Cx) {
        let is_from_parent = self.place.tree.parent(self.rank) == Some(rank);
        let Some((_, link)) = self.overlay.link(rank) else {
            return;
        };
        message.cred.roles = message.cred.roles.without(Roles::LOCAL);
        if matches!(message.kind, Kind::Request { .. }) {
            message.route.push(Hop::Broker(rank));
        }
        link.traffic.received(&message);
        self.tracer.at_link(rank, Direction::Received, &message, cx);
        if matches!(message.kind, Kind::Event { .. }) {
            // The hop tells the router that the event has its sequence number, and is on its way down.
            message.route = is_from_parent.then_some(Hop::Broker(rank)).into_iter().collect();
        }
        link.last_heard = cx.now();
        self.queue.push_back(message);
    }

    /// Fails the requests that went over a lost link, and disconnects the callers that were behind it.
    fn fail_link(&mut self, rank: Rank, mut link: OverlayLink) {
        let error = self.unreachable(rank);
        self.queue.extend(link.traffic.departure_messages(error));
    }
}

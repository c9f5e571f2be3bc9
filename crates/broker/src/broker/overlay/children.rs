// SPDX-License-Identifier: MPL-2.0
//! The links to the children: admitting them, watching them, and losing them.

use std::fmt::Display;
use std::time::Duration;

use ferroflux_format::{Idset, Rank, Timestamp};
use ferroflux_wire::codec::CodecError;
use ferroflux_wire::proto::broker::{RESUMABLE, Stage};
use ferroflux_wire::proto::overlay::{Greeting, Health, Hello, PROTOCOL, Signal};
use ferroflux_wire::{Error, Hop, Kind, Message, Payload, Rpc, Sender};
use ferroflux_zmq::{EventKind, HandshakeFailure};

use super::{Overlay, OverlayLink};
use crate::Level;
use crate::broker::{Broker, BrokerExit, Cx};
use crate::sockets::Identity;

/// libzmq says that a connection has closed, but not whose, and the socket learns of it a moment later. So each
/// child is sent something after these delays, and the send to the lost one fails.
const PROBE_DELAYS: [Duration; 3] = [
    Duration::from_millis(2),
    Duration::from_millis(30),
    Duration::from_millis(400),
];

/// Attributes that rank 0 decides for all.
const SHARED_ATTRIBUTES: [&str; 4] = ["broker.mapping", "broker.critical-ranks", "broker.quorum", RESUMABLE];

pub struct ChildBroker {
    pub link: Option<(Identity, OverlayLink)>,
    /// A broker that wants this rank while another has it, and its hello. It has been sent a challenge.
    contender: Option<(Identity, Message)>,
    pub subtree: Idset,
    pub health: (Health, Timestamp),
    /// Why it was lost.
    pub error: Option<String>,
    is_torpid: bool,
    /// The torpid brokers in its subtree, as it last reported them.
    torpid_below: Idset,
}

impl ChildBroker {
    pub fn new(now: Timestamp) -> ChildBroker {
        let (link, subtree, error, is_torpid, torpid_below) = Default::default();
        ChildBroker {
            link,
            contender: None,
            subtree,
            health: (Health::Offline, now),
            error,
            is_torpid,
            torpid_below,
        }
    }
}

impl Overlay {
    pub fn joined_children(&self) -> impl Iterator<Item = Rank> + '_ {
        self.children
            .iter()
            .filter(|(_, child)| child.link.is_some())
            .map(|(rank, _)| *rank)
    }

    /// Makes a broker the contender for `rank`, and asks whether it still runs.
    ///
    /// A hello does not show that: it may have been delayed until its sender had died and a successor had joined. An
    /// answer to the challenge shows that the contender ran after the present child had joined.
    fn challenge(&mut self, rank: Rank, identity: Identity, hello: Message) {
        self.dismiss_contender(rank, &identity);
        self.transmit(Some(&identity), &Signal::Challenge.into());
        if let Some(child) = self.children.get_mut(&rank) {
            child.contender = Some((identity, hello));
        }
    }

    /// Forgets the contender for `rank`. Unless it is `chosen`, it is dropped, so that it starts again if it still runs.
    fn dismiss_contender(&mut self, rank: Rank, chosen: &Identity) {
        if let Some((identity, _)) = self.children.get_mut(&rank).and_then(|child| child.contender.take())
            && identity != *chosen
        {
            self.transmit(Some(&identity), &Signal::Disconnect.into());
        }
    }

    /// If a broker is a contender, takes its rank and its hello.
    fn take_contender(&mut self, identity: &Identity) -> Option<(Rank, Message)> {
        self.children.iter_mut().find_map(|(&rank, child)| {
            let (_, hello) = child.contender.take_if(|(contender, _)| contender == identity)?;
            Some((rank, hello))
        })
    }

    /// Notes a child's report on its groups, and returns the ranks of its subtree.
    pub fn note_groups(&mut self, sender: &Sender, torpid: &Idset) -> Result<Idset, Error> {
        let child = if let Some(Hop::Broker(rank)) = sender.0.last() {
            self.children.get_mut(rank)
        } else {
            None
        };
        let child = child
            .filter(|child| child.link.is_some())
            .ok_or_else(|| Error::invalid("only a child reports"))?;
        child.torpid_below = torpid.clone();
        Ok(child.subtree.clone())
    }
}

impl Broker {
    /// Answers the hellos that have waited for this broker's modules.
    pub(in crate::broker) fn admit_children(&mut self, cx: &mut Cx) {
        for (identity, hello) in std::mem::take(&mut self.overlay.early_hellos) {
            self.on_child_message(identity, Ok(hello), cx);
        }
    }

    pub(super) fn on_child_message(&mut self, identity: Identity, message: Result<Message, CodecError>, cx: &mut Cx) {
        let is_hello =
            |message: &Message| message.topic == Hello::TOPIC && matches!(message.kind, Kind::Request { .. });
        let (rank, message) = match (self.overlay.ranks.get(&identity), message) {
            (Some(_), Ok(message)) if is_hello(&message) => return,
            (Some(&rank), Ok(message)) => (rank, message),
            (Some(_), Err(error)) => return self.lose_child(&identity, error, cx),
            (None, Ok(message)) if is_hello(&message) => return self.on_hello(identity, message, cx),
            (None, Ok(message)) if Signal::of(&message) == Some(Signal::Confirm) => {
                return self.on_confirm(identity, cx);
            }
            (None, Ok(_)) => return self.overlay.transmit(Some(&identity), &Signal::Disconnect.into()),
            (None, Err(error)) => {
                cx.log(
                    Level::Error,
                    format_args!("dropped a peer that has not joined: {error}"),
                );
                return self.overlay.transmit(Some(&identity), &Signal::Disconnect.into());
            }
        };
        if let Some((_, link)) = self.overlay.link(rank) {
            link.last_heard = cx.now();
        }
        self.set_torpid(rank, false, cx);
        match (Signal::of(&message), message.kind) {
            (Some(Signal::Goodbye), _) => self.close_link(rank, Health::Offline, cx),
            (Some(Signal::Health(health)), _) => self.set_health(rank, health, cx),
            (_, Kind::Control { .. }) => {}
            _ => self.admit_from_peer(rank, message, cx),
        }
    }

    fn on_hello(&mut self, identity: Identity, request: Message, cx: &mut Cx) {
        if self.life.stage < Stage::Quorum {
            self.overlay.early_hellos.retain(|(other, _)| *other != identity);
            return self.overlay.early_hellos.push((identity, request));
        }
        if self.may_come_back() {
            return;
        }
        match request.body().and_then(|hello| self.check_hello(&hello)) {
            Ok(rank) if self.overlay.link(rank).is_some() => self.overlay.challenge(rank, identity, request),
            checked => self.answer_hello(identity, request, checked, cx),
        }
    }

    fn on_confirm(&mut self, identity: Identity, cx: &mut Cx) {
        if self.may_come_back() {
            return;
        }
        match self.overlay.take_contender(&identity) {
            Some((rank, hello)) => self.answer_hello(identity, hello, Ok(rank), cx),
            None => self.overlay.transmit(Some(&identity), &Signal::Disconnect.into()),
        }
    }

    /// Admits a broker under the rank that `checked` has, or tells it why it is refused.
    fn answer_hello(&mut self, identity: Identity, request: Message, checked: Result<Rank, Error>, cx: &mut Cx) {
        match &checked {
            Ok(rank) => self.open_link(*rank, identity.clone(), cx),
            Err(error) => cx.log(Level::Error, format_args!("refused a broker: {error}")),
        }
        if let Some(response) = request.answer(checked.map(|_| Payload::of(self.greeting()))) {
            self.overlay.transmit(Some(&identity), &response);
        }
    }

    /// Whether this broker is ending only to be started again. It leaves hellos unanswered, since a child would take
    /// its end for that of the instance. The child says hello again when its connection closes.
    ///
    /// The same goes for a broker in recovery mode: the nodes wait for the next ordinary start.
    pub(super) fn may_come_back(&self) -> bool {
        let is_stopping = self.life.is_interrupted && self.life.stage >= Stage::Cleanup;
        (is_stopping || self.life.ending != BrokerExit::Exit(0) || self.is_in_recovery()) && !self.place.is_launched()
    }

    fn check_hello(&self, hello: &Hello) -> Result<Rank, Error> {
        let Hello {
            rank,
            size,
            hostname,
            protocol,
            version,
        } = hello;
        let (own_size, own_version) = (self.place.tree.size(), env!("CARGO_PKG_VERSION"));
        let listed = self.place.hosts.get(rank.index()).unwrap_or_default();
        let fault = if *protocol != PROTOCOL {
            format!("its version {version} speaks protocol {protocol}, but {own_version} here speaks {PROTOCOL}")
        } else if *size != own_size {
            format!("it counts {size} brokers, but its parent counts {own_size}")
        } else if !self.overlay.children.contains_key(rank) {
            format!("it is not a child of rank {}", self.rank)
        } else if listed != *hostname {
            format!("that rank belongs to {listed}")
        } else {
            return Ok(*rank);
        };
        Err(Error::invalid(format_args!("{hostname} (rank {rank}): {fault}")))
    }

    fn greeting(&self) -> Greeting {
        let shared = |name: &&str| Some((name.to_string(), self.attributes.get(name)?.to_owned()));
        Greeting {
            stage: self.life.stage,
            hosts: (*self.place.hosts).clone(),
            config: self.config.to_json(),
            attributes: SHARED_ATTRIBUTES.iter().filter_map(shared).collect(),
        }
    }

    fn open_link(&mut self, rank: Rank, identity: Identity, cx: &mut Cx) {
        // An answer to an earlier challenge would not show that the contender has outlived this broker's joining.
        self.overlay.dismiss_contender(rank, &identity);
        // If the earlier broker still lives, it must stop, or the two would take the rank from each other for ever.
        self.send_to_peer(rank, Signal::Replaced.into(), cx);
        self.drop_child(rank, "it has started again", cx);
        let Some(child) = self.overlay.children.get_mut(&rank) else {
            return;
        };
        child.link = Some((identity.clone(), OverlayLink::new(cx.now())));
        child.error = None;
        self.overlay.ranks.insert(identity, rank);
        cx.log(Level::Debug, format_args!("{} has joined", self.describe_rank(rank)));
        self.set_health(rank, Health::Partial, cx);
    }

    fn close_link(&mut self, rank: Rank, health: Health, cx: &mut Cx) {
        let Some(child) = self.overlay.children.get_mut(&rank) else {
            return;
        };
        let Some((identity, link)) = child.link.take() else {
            return;
        };
        child.is_torpid = false;
        child.torpid_below = Idset::new();
        let (subtree, nobody) = (child.subtree.clone(), Idset::new());
        self.overlay.ranks.remove(&identity);
        self.fail_link(rank, link);
        self.update_groups(&subtree, Some(&nobody), Some(&nobody), cx);
        self.set_health(rank, health, cx);
        self.check_progress(cx);
        if self.life.stage == Stage::Quorum && self.rank == Rank::LEADER && self.place.is_launched() {
            self.give_up_quorum(&subtree, cx);
        }
    }

    pub(super) fn lose_child(&mut self, identity: &Identity, cause: impl Display, cx: &mut Cx) {
        if let Some(&rank) = self.overlay.ranks.get(identity) {
            self.drop_child(rank, cause, cx);
        }
    }

    /// Ends the link to a child, which then restarts or stops with all below it.
    pub(super) fn drop_child(&mut self, rank: Rank, cause: impl Display, cx: &mut Cx) {
        let Some(child) = self
            .overlay
            .children
            .get_mut(&rank)
            .filter(|child| child.link.is_some())
        else {
            return;
        };
        child.error = Some(cause.to_string());
        cx.log(Level::Error, format_args!("lost {}: {cause}", self.describe_rank(rank)));
        self.send_to_peer(rank, Signal::Disconnect.into(), cx);
        self.close_link(rank, Health::Lost, cx);
    }

    /// Ends the links to all children, so that they restart and wait for this broker, rather than shut down for good.
    pub(in crate::broker) fn drop_children(&mut self, cx: &mut Cx) {
        self.overlay.early_hellos.clear();
        self.send_to_children(&Signal::Disconnect.into(), cx);
        for rank in self.overlay.joined_children().collect::<Vec<_>>() {
            self.close_link(rank, Health::Lost, cx);
        }
    }

    pub(super) fn on_child_event(&mut self, event: EventKind, cx: &mut Cx) {
        match event {
            EventKind::Disconnected if self.overlay.is_probing => {}
            EventKind::Disconnected => {
                self.overlay.is_probing = true;
                for delay in PROBE_DELAYS {
                    cx.after(delay, |broker, cx| {
                        broker.overlay.is_probing = false;
                        broker.send_to_children(&Signal::Heartbeat.into(), cx);
                    });
                }
            }
            EventKind::Connected | EventKind::HandshakeFailed(HandshakeFailure::Unauthorized) => {}
            EventKind::HandshakeFailed(failure) => cx.log(Level::Warning, format_args!("dropped a peer: {failure}")),
        }
    }

    pub(super) fn on_refused_peer(&mut self, address: &str, cx: &mut Cx) {
        cx.log(
            Level::Warning,
            format_args!("dropped a peer at {address}: its key is not listed"),
        );
    }

    /// A broker that hangs keeps its connection open, so one that stays torpid is dropped. Otherwise its jobs would
    /// never end, and the tasks that are paused for want of contact would never go on or run elsewhere.
    pub(super) fn watch_children(&mut self, stall: Duration, cx: &mut Cx) {
        let timing = self.overlay.timing;
        for rank in self.overlay.joined_children().collect::<Vec<_>>() {
            let Some((_, link)) = self.overlay.link(rank) else {
                continue;
            };
            let silence = link.measure_silence(cx.now(), stall);
            let torpid_for = silence.saturating_sub(timing.torpid_max.unwrap_or(Duration::MAX));
            if timing.timeout.is_some_and(|timeout| torpid_for > timeout) {
                self.drop_child(rank, format_args!("it has been silent for {} s", silence.as_secs()), cx);
            } else {
                self.set_torpid(rank, !torpid_for.is_zero(), cx);
            }
        }
    }

    fn set_torpid(&mut self, rank: Rank, is_torpid: bool, cx: &mut Cx) {
        let Some(child) = self
            .overlay
            .children
            .get_mut(&rank)
            .filter(|child| child.is_torpid != is_torpid)
        else {
            return;
        };
        child.is_torpid = is_torpid;
        let (subtree, below) = (child.subtree.clone(), child.torpid_below.clone());
        let (level, news) = if is_torpid {
            (Level::Error, "does not answer")
        } else {
            (Level::Info, "answers again")
        };
        cx.log(level, format_args!("{} {news}", self.describe_rank(rank)));
        self.update_groups(&subtree, None, Some(if is_torpid { &subtree } else { &below }), cx);
    }

    fn describe_rank(&self, rank: Rank) -> String {
        self.place.describe(&Idset::single(rank.0))
    }
}

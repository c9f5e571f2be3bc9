// SPDX-License-Identifier: MPL-2.0
//! The protocol between neighbouring brokers, and the queries about their tree.

use std::collections::BTreeMap;
use std::fmt;

use ferroflux_format::{Hostlist, Idset, Rank};
use serde::{Deserialize, Serialize};

use super::broker::Stage;
use crate::{Empty, Event, Json, Kind, Message, Payload, empty_body, json_body, rpc};

/// The version of the protocol between brokers. Brokers that differ in it do not join.
pub const PROTOCOL: u32 = 2;

/// A child's first message. Its fields stay the same in every protocol, so that a mismatch can be reported.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Hello {
    /// Its rank.
    pub rank: Rank,
    /// The size of the instance, as it knows it.
    pub size: u32,
    /// Its host.
    pub hostname: String,
    /// Its [`PROTOCOL`].
    pub protocol: u32,
    /// Its release, for people.
    pub version: String,
}

/// The answer to [`Hello`], once the parent's modules have started.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Greeting {
    /// The parent's stage.
    pub stage: Stage,
    /// The host of each rank.
    pub hosts: Hostlist,
    /// The configuration, which replaces the child's.
    pub config: Json,
    /// Attributes that rank 0 decides for all.
    pub attributes: BTreeMap<String, String>,
}

/// A parent passes on a new configuration.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ConfigUpdate(pub Json);

/// A child tells which brokers of its subtree are in each group.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GroupsUpdate {
    /// Those that are online.
    pub online: Idset,
    /// Those that are torpid.
    pub torpid: Idset,
}

/// The state of a subtree.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Health {
    /// All its brokers are connected.
    Full = 1,
    /// Some have not joined, or have shut down normally.
    Partial,
    /// Some were lost.
    Degraded,
    /// Its root was lost.
    Lost,
    /// Its root has not joined, or has shut down normally.
    Offline,
}

impl fmt::Display for Health {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// A control message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Signal {
    /// The sender is alive.
    Heartbeat,
    /// A child tells the health of its subtree.
    Health(Health),
    /// A parent has ended the link, or knows of none.
    Disconnect,
    /// A parent has entered a stage.
    Stage(Stage),
    /// A child is shutting down normally.
    Goodbye,
    /// Another broker has joined under the child's rank.
    Replaced,
    /// A parent asks whether the sender of a hello still runs, since another broker has its rank.
    Challenge,
    /// A child answers a [`Signal::Challenge`].
    Confirm,
}

impl Signal {
    /// The signal that a message is, if any.
    pub fn of(message: &Message) -> Option<Signal> {
        let Kind::Control { signal, status } = message.kind else {
            return None;
        };
        let healths = [Health::Full, Health::Partial, Health::Degraded].map(Signal::Health);
        let others = [
            Signal::Heartbeat,
            Signal::Disconnect,
            Signal::Goodbye,
            Signal::Replaced,
            Signal::Challenge,
            Signal::Confirm,
        ];
        let mut all = others
            .into_iter()
            .chain(healths)
            .chain([Stage::Run, Stage::Shutdown].map(Signal::Stage));
        all.find(|candidate| candidate.numbers() == (signal, status))
    }

    fn numbers(self) -> (u32, u32) {
        match self {
            Signal::Heartbeat => (0, 0),
            Signal::Health(health) => (1, health as u32),
            Signal::Disconnect => (2, 0),
            Signal::Stage(stage) => (3, stage as u32),
            Signal::Goodbye => (4, 0),
            Signal::Replaced => (5, 0),
            Signal::Challenge => (6, 0),
            Signal::Confirm => (7, 0),
        }
    }
}

/// Whether a message says only that its sender is alive.
pub fn is_heartbeat(message: &Message) -> bool {
    match message.kind {
        Kind::Control { .. } => Signal::of(message) == Some(Signal::Heartbeat),
        Kind::Event { .. } => message.topic == Pulse::TOPIC,
        Kind::Request { .. } | Kind::Response { .. } => false,
    }
}

impl From<Signal> for Message {
    fn from(signal: Signal) -> Message {
        let (signal, status) = signal.numbers();
        Message::new(Kind::Control { signal, status }, "", Payload::None)
    }
}

/// The answer to [`HealthGet`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HealthReport {
    /// The broker that answers.
    pub rank: Rank,
    /// The health of its subtree.
    pub status: Health,
    /// Seconds since that changed.
    pub duration: f64,
    /// The same for each child.
    pub children: Vec<ChildHealth>,
}

/// The health of a child's subtree.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ChildHealth {
    /// The child.
    pub rank: Rank,
    /// Its health.
    pub status: Health,
    /// Seconds since that changed.
    pub duration: f64,
    /// Why it was lost.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

/// Asks for the shape of the tree from a rank down.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TopologyGet {
    /// That rank.
    pub rank: Rank,
}

/// A subtree.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct OverlayTopology {
    /// Its root.
    pub rank: Rank,
    /// The number of its brokers.
    pub size: u32,
    /// The subtrees below the root.
    pub children: Vec<OverlayTopology>,
}

/// Has a broker drop one of its children.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DisconnectSubtree {
    /// The child.
    pub rank: Rank,
}

empty_body! {
    /// Asks for the health of a broker's subtree; as a stream, again at each change.
    HealthGet,
    /// The heartbeat, which rank 0 publishes.
    Pulse,
}

impl Event for Pulse {
    const TOPIC: &'static str = "heartbeat.pulse";
}

json_body!(
    Hello,
    Greeting,
    ConfigUpdate,
    GroupsUpdate,
    HealthReport,
    TopologyGet,
    OverlayTopology,
    DisconnectSubtree
);
rpc!(Hello => Greeting, "overlay.hello");
rpc!(ConfigUpdate => Empty, "config.update");
rpc!(GroupsUpdate => none, "groups.report");
rpc!(HealthGet => either HealthReport, "overlay.health");
rpc!(TopologyGet => OverlayTopology, "overlay.topology");
rpc!(DisconnectSubtree => Empty, "overlay.disconnect-subtree");

// SPDX-License-Identifier: MPL-2.0
//! Following the messages that a broker's modules and links carry.

use serde::{Deserialize, Serialize};

use crate::{Json, Kind, json_body, rpc};

/// The bit of RFC 3 for a type of message.
pub fn type_bit(kind: Kind) -> u8 {
    match kind {
        Kind::Request { .. } => 1,
        Kind::Response { .. } => 2,
        Kind::Event { .. } => 4,
        Kind::Control { .. } => 8,
    }
}

/// Which messages are wanted, and how much of each.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TraceFilter {
    /// A sum of [`type_bit`]s.
    pub typemask: u8,
    /// A pattern for the topic. An empty one matches all.
    #[serde(default)]
    pub topic_glob: String,
    /// Whether payloads are wanted.
    #[serde(default)]
    pub full: bool,
}

/// Follows what modules send and receive, until the caller disconnects.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TraceModules {
    /// Which messages.
    #[serde(flatten)]
    pub selection: TraceFilter,
    /// The modules, which need not be loaded yet. None stands for all.
    #[serde(default)]
    pub names: Vec<String>,
}

/// Follows what a broker exchanges with its parent and children, until the caller disconnects.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TraceLinks {
    /// Which messages.
    #[serde(flatten)]
    pub selection: TraceFilter,
    /// The rank of the neighbour, or -1 for all.
    pub nodeid: i64,
}

/// Which way a message went.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Direction {
    /// To the module, or from the neighbour.
    #[serde(rename = "rx")]
    Received,
    /// From the module, or to the neighbour.
    #[serde(rename = "tx")]
    Sent,
}

/// One message that was seen.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TracedMessage {
    /// When, in seconds since the epoch.
    pub timestamp: f64,
    /// Which way it went.
    #[serde(rename = "prefix")]
    pub direction: Direction,
    /// The neighbour, or -1.
    pub rank: i64,
    /// The module, or nothing.
    #[serde(default)]
    pub name: String,
    /// Its [`type_bit`].
    #[serde(rename = "type")]
    pub type_bit: u8,
    /// Its topic.
    pub topic: String,
    /// The bytes of its payload.
    pub payload_size: usize,
    /// The payload, if that was asked for and is JSON; else null.
    #[serde(default)]
    pub payload: Json,
    /// The error of a response, or 0.
    #[serde(default)]
    pub errnum: u32,
    /// The text of that error.
    #[serde(default)]
    pub errstr: String,
}

json_body!(TraceModules, TraceLinks, TracedMessage);
rpc!(TraceModules => stream TracedMessage, "module.trace");
rpc!(TraceLinks => stream TracedMessage, "overlay.trace");

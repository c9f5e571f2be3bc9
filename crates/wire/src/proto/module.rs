// SPDX-License-Identifier: MPL-2.0
//! Loading modules, and the methods that every module has (RFC 5). In a topic, `*` stands for a service's name.

use ferroflux_format::UserId;
use serde::{Deserialize, Serialize};

use crate::{Empty, Json, empty_body, json_body, rpc};

/// Asks a service to send the payload back.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Ping {
    /// Any keys.
    #[serde(flatten)]
    pub echo: serde_json::Map<String, Json>,
}

/// The answer to [`Ping`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Pong {
    /// The hops that the request took, joined by `!`.
    pub route: String,
    /// The user that the service saw.
    pub userid: UserId,
    /// The roles that the service saw.
    pub rolemask: u32,
    /// The rank that answered.
    pub rank: ferroflux_format::Rank,
    /// The keys of the request.
    #[serde(flatten)]
    pub echo: serde_json::Map<String, Json>,
}

empty_body! {
    /// Reads a module's statistics.
    StatsGet,
    /// Resets a module's counters.
    StatsClear,
    /// Tells a service that the sender has gone (RFC 6).
    Disconnect,
}

json_body!(Ping, Pong);
rpc!(Ping => Pong, "*.ping");
rpc!(StatsGet => Json, "*.stats-get");
rpc!(StatsClear => Empty, "*.stats-clear");
rpc!(Disconnect => none, "*.disconnect");

// SPDX-License-Identifier: MPL-2.0
//! The models of what a broker runs on and among: nodes, their processes, the network and the disk.

mod brokers;
mod disk;
mod host;
pub mod modules;
mod network;
mod tasks;

use std::collections::BTreeSet;

use ferroflux_format::{JobId, Timestamp};
use ferroflux_shell::Ledger;
pub use network::{Farewell, Network, TCP_TIMEOUT};

/// The machine of one rank.
#[derive(Default)]
pub struct Node {
    pub process: Option<brokers::Process>,
    pub host: Option<host::Host>,
    /// What the last host has left, if it exited cleanly and the node has had power since.
    pub bequest: Option<Ledger>,
    /// The jobs that have a living task here.
    pub jobs: BTreeSet<JobId>,
    /// Its broker is not started before this.
    pub down_until: Timestamp,
    /// Its broker gets no turn before this.
    pub stalled_until: Timestamp,
}

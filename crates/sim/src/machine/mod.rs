// SPDX-License-Identifier: MPL-2.0
//! The models of what a broker runs on and among: nodes, their processes, the network and the disk.

mod brokers;
mod disk;
mod host;
pub mod modules;
mod network;
mod tasks;

use std::collections::BTreeSet;

use ferroflux_format::Timestamp;
use ferroflux_job::AttemptId;
use ferroflux_shell::Ledger;
pub use network::{CloseMode, Network, TCP_TIMEOUT};

/// The machine of one rank.
#[derive(Default)]
pub struct Node {
    pub process: Option<brokers::Process>,
    pub host: Option<host::Host>,
    /// The ledger of the last host, if that exited cleanly and the node has had power since.
    pub saved_ledger: Option<Ledger>,
    /// The attempts that have a living task here.
    pub attempts: BTreeSet<AttemptId>,
    /// Every launch on it fails until this time.
    pub faulty_until: Timestamp,
    /// Its broker is not started before this.
    pub down_until: Timestamp,
    /// Its broker gets no turn before this.
    pub stalled_until: Timestamp,
}

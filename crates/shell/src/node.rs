// SPDX-License-Identifier: MPL-2.0
//! What is the same for every job on this node.

use std::collections::BTreeMap;
use std::sync::Arc;

use ferroflux_resource::Topology;
use ferroflux_sys::limits::{Limit, LimitKind};
use ferroflux_wire::proto::shell::HostSettings;

/// The host's view of its broker and its machine.
pub struct Node {
    pub settings: HostSettings,
    /// The address of the broker.
    pub uri: String,
    /// The hardware that the core and GPU ids of R refer to.
    pub topology: Arc<Topology>,
    /// The host's own limits, which a task inherits.
    pub limits: BTreeMap<LimitKind, Limit>,
    /// The limit on open files before the host raised its own.
    pub open_files: Limit,
}

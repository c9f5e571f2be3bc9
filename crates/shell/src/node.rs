// SPDX-License-Identifier: MPL-2.0
//! What is the same for every job on this node.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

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
    /// The broker's `tbon.interface-hint`, which nested instances take over.
    pub interface_hint: Option<String>,
    /// The directory of `libpmi.so`, once that has been written.
    pub pmi_libraries: OnceLock<PathBuf>,
}

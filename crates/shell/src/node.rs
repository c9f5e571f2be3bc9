// SPDX-License-Identifier: MPL-2.0
//! The facts that are the same for every job on this node.

use std::collections::BTreeMap;
use std::env;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use ferroflux_client::Client;
use ferroflux_imp::cgroup::CgroupCounters;
use ferroflux_resource::Topology;
use ferroflux_sys::limits::{self, Limit, LimitKind};
use ferroflux_wire::Error;
use ferroflux_wire::proto::resource::TopologyGet;
use ferroflux_wire::proto::shell::HostSettings;

/// The host's view of its broker and its machine.
pub struct LocalNode {
    pub settings: HostSettings,
    /// The address of the broker.
    pub uri: String,
    /// The path of `flux` on this node.
    pub program: PathBuf,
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
    /// In a guest's shell, the counters of the cgroup that the IMP has made for its job.
    pub counters: CgroupCounters,
}

/// The path that this process was started by. Unlike the kernel's, it is still good after an upgrade has replaced the
/// file.
pub fn own_program() -> PathBuf {
    let given = env::args_os()
        .next()
        .map(PathBuf::from)
        .filter(|path| path.is_absolute());
    given
        .or_else(|| env::current_exe().ok())
        .unwrap_or_else(|| "flux".into())
}

impl LocalNode {
    /// Asks the broker at `uri`.
    pub fn describe(settings: HostSettings, uri: String, broker: &mut Client) -> Result<LocalNode, Error> {
        static FIRST_OPEN_FILES: OnceLock<Limit> = OnceLock::new();
        // Without a resource service there is nothing to bind to, and each job's output says so.
        let topology = broker
            .call_to(settings.rank, &TopologyGet)
            .map(|local| local.topology)
            .unwrap_or_default();
        let open_files = limits::raise_open_files()?;
        let open_files = *FIRST_OPEN_FILES.get_or_init(|| open_files);
        let limits = LimitKind::all().map(|kind| (kind, kind.current())).collect();
        let (interface_hint, pmi_libraries) = (broker.optional_attr("tbon.interface-hint")?, Default::default());
        Ok(LocalNode {
            settings,
            uri,
            program: own_program(),
            topology,
            limits,
            open_files,
            interface_hint,
            pmi_libraries,
            counters: CgroupCounters::default(),
        })
    }
}

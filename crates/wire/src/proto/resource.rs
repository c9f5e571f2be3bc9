// SPDX-License-Identifier: MPL-2.0
//! The resource service: acquisition (RFC 28), status, drain, properties and the journal (RFC 44). Also the topology
//! service, which tells of each broker's hardware.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use ferroflux_format::eventlog::Entry;
use ferroflux_format::{Hostlist, Idset, Timestamp};
use ferroflux_resource::graph::packed;
use ferroflux_resource::{Graph, MemorySizes, Properties, ResourceSet, Topology};
use serde::{Deserialize, Serialize};

use super::broker::CancelRequest;
use crate::{Empty, empty_body, json_body, rpc};

/// A response to [`Acquire`]. The first has `resources` and `up`; each later one has only what changed.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct Acquired {
    /// The inventory, less the excluded ranks. It has a graph of its own only if it was given as JGF.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resources: Option<Arc<ResourceSet>>,
    /// Ours, and only within the process: the machine to match on, with exactly the ranks, cores and GPUs of
    /// `resources`, and whatever more is known, such as sockets and memory.
    #[serde(skip)]
    pub graph: Option<Arc<Graph>>,
    /// Ranks that may now be allocated.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub up: Option<Idset>,
    /// Ranks that may not: offline, torpid or drained.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub down: Option<Idset>,
    /// Ours, and only within the process: all the ranks that are down but expected back, if that has changed.
    #[serde(skip)]
    pub away: Option<Idset>,
    /// Ranks that have left the instance for good. This overrides `down`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shrink: Option<Idset>,
    /// Properties that ranks have gained.
    #[serde(skip_serializing_if = "Properties::is_empty")]
    pub property_add: Properties,
    /// Properties that ranks have lost.
    #[serde(skip_serializing_if = "Properties::is_empty")]
    pub property_remove: Properties,
    /// The new end of the instance's time; zero for none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expiration: Option<Timestamp>,
}

/// Ends the [`Acquire`] stream with `ECANCELED`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct AcquireCancel(pub CancelRequest);

/// How to treat targets that are already in the state asked for. With no mode, they fail the request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum DrainMode {
    /// Set the reason only where there is none.
    Update,
    /// Replace the reason.
    Overwrite,
    /// Replace the reason and the time.
    ForceOverwrite,
}

/// Keeps nodes from being allocated, over restarts too. `EEXIST` if one is drained already and there is no mode.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Drain {
    /// Ranks as an idset, hosts as a hostlist, or (ours) names or a path of vertices that stand for their nodes.
    pub targets: String,
    /// Why.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// How to treat targets that are already in the state asked for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mode: Option<DrainMode>,
}

/// Takes back a [`Drain`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Undrain(pub Drain);

/// Ours: gives nodes a property, over restarts too. It is answered after the scheduler has been told.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PropertyAdd {
    /// The property.
    pub name: String,
    /// As in [`Drain`].
    pub targets: String,
}

/// Ours: takes a property from nodes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PropertyRemove(pub PropertyAdd);

/// When and why nodes were drained.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct DrainInfo {
    /// When.
    pub timestamp: Timestamp,
    /// Why; may be empty.
    #[serde(default)]
    pub reason: String,
}

/// The administrator's view of the nodes: the answer to [`StatusGet`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ResourceStatus {
    /// The whole inventory, without its `scheduling` key.
    #[serde(rename = "R")]
    pub resources: ResourceSet,
    /// The drained ranks.
    pub drain: BTreeMap<Idset, DrainInfo>,
    /// The ranks whose brokers have joined.
    pub online: Idset,
    /// The others.
    pub offline: Idset,
    /// The ranks that the configuration withholds.
    pub exclude: Idset,
    /// The ranks that have been silent for too long.
    #[serde(default)]
    pub torpid: Idset,
    /// Ours: the memory that the ranks offer.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub memory: Option<MemorySizes>,
}

/// The scheduler's view of the resources: the answer to [`SchedStatusGet`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SchedStatus {
    /// All but the excluded ranks.
    pub all: ResourceSet,
    /// The resources that can't be allocated.
    pub down: ResourceSet,
    /// The resources that jobs and housekeeping hold.
    pub allocated: ResourceSet,
}

/// Where an inventory came from (RFC 44).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum InventoryMethod {
    /// The `[resource]` table.
    Configuration,
    /// The hardware of the brokers.
    DynamicDiscovery,
    /// A [`ReloadResources`] request.
    Reload,
    /// The enclosing job.
    JobInfo,
    /// It was made up, or found in the KVS.
    Kvs,
}

/// The answer to [`InventoryGet`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct InventoryReply {
    /// The whole inventory.
    #[serde(rename = "R")]
    pub resources: Arc<ResourceSet>,
    /// Where it came from.
    pub method: InventoryMethod,
}

/// The answer to [`GraphGet`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NodeMachine {
    /// The graph of the whole inventory.
    #[serde(with = "packed")]
    pub graph: Arc<Graph>,
}

/// A response to [`Journal`]. One with no events marks the end of the past.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct JournalEvents {
    /// The events, oldest first.
    pub events: Vec<Entry>,
    /// The inventory, if one of them is `resource-define`.
    #[serde(rename = "R", default, skip_serializing_if = "Option::is_none")]
    pub resources: Option<Arc<ResourceSet>>,
}

/// Ends a [`Journal`] stream.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct JournalCancel(pub CancelRequest);

/// Answered once exactly this many ranks are online.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct WaitUp {
    /// How many.
    pub up: usize,
}

/// Sets when the instance ends, for one whose enclosing resource manager is not Flux.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct ExpirationUpdate {
    /// The time; zero for never.
    pub expiration: Timestamp,
}

/// Replaces the inventory. `EBUSY` while a scheduler has acquired it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ReloadResources {
    /// An R file, or with `xml` a directory of hwloc files named `RANK.xml`.
    pub path: PathBuf,
    /// Which of the two it is.
    #[serde(default)]
    pub xml: bool,
    /// Whether ranks that have no broker are allowed.
    #[serde(default)]
    pub force: bool,
}

/// The answer to [`UnenforcedGet`]. Ranks that could not be reached are left out.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Unenforced {
    /// Each limit in words, such as "the memory of guests' jobs", with the ranks that have no cgroup for it.
    pub limits: BTreeMap<String, Idset>,
}

/// Ours: asks a broker for the hardware of ranks at or below it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HardwareSurvey {
    /// The ranks.
    pub ranks: Idset,
}

/// The answer to [`HardwareSurvey`]. Ranks that could not be reached are left out.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Surveyed {
    /// One entry for each distinct topology.
    pub kinds: Vec<Hardware>,
}

impl Surveyed {
    /// Adds ranks, to the entry of their topology if there is one.
    pub fn add(&mut self, hardware: Hardware) {
        match self.kinds.iter_mut().find(|known| known.topology == hardware.topology) {
            Some(known) => known.ranks.insert_all(&hardware.ranks),
            None => self.kinds.push(hardware),
        }
    }
}

/// Ranks that are built alike.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Hardware {
    /// The ranks.
    pub ranks: Idset,
    /// The hardware of each.
    pub topology: Arc<Topology>,
}

/// The answer to [`TopologyGet`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LocalTopology {
    /// The hardware that this broker's core and GPU ids refer to.
    pub topology: Arc<Topology>,
}

/// The context of the `drain` and `undrain` events (RFC 44).
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DrainEvent {
    /// The ranks.
    pub idset: Idset,
    /// Their hosts, which decide when the ranks have changed over a restart.
    #[serde(default)]
    pub nodelist: Hostlist,
    /// Why.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// For ranks that are drained already: 0 keeps the reason, 1 replaces it, and 2 replaces the time too.
    #[serde(default)]
    pub overwrite: u8,
}

/// Ours: the context of the `property-add` and `property-remove` events.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PropertyEvent {
    /// The property.
    pub property: String,
    /// The ranks.
    pub idset: Idset,
    /// Their hosts.
    pub nodelist: Hostlist,
}

empty_body! {
    /// Acquires the resources for a scheduler, and follows their changes. A second caller gets `EBUSY`.
    ///
    /// The first response may have to wait for other brokers, so a module must not hold up its start for it.
    Acquire,
    /// Stops all further responses to [`Acquire`].
    AcquireMute,
    /// Reads the [`ResourceStatus`].
    StatusGet,
    /// Reads the [`SchedStatus`].
    SchedStatusGet,
    /// Reads the [`InventoryReply`]. `EAGAIN` while discovery waits for a broker.
    InventoryGet,
    /// Ours: reads the [`NodeMachine`].
    GraphGet,
    /// Reads the resource events, past and future.
    Journal,
    /// Ours: reads the hardware of the nearest broker.
    TopologyGet,
    /// Ours: asks which limits can't be enforced at or below a broker.
    UnenforcedGet,
}

json_body!(
    Acquired,
    AcquireCancel,
    Drain,
    Undrain,
    PropertyAdd,
    PropertyRemove,
    ResourceStatus,
    SchedStatus,
    InventoryReply
);
json_body!(Unenforced);
json_body!(
    NodeMachine,
    JournalEvents,
    JournalCancel,
    WaitUp,
    ExpirationUpdate,
    ReloadResources,
    HardwareSurvey,
    Surveyed,
    LocalTopology
);

rpc!(Acquire => stream Acquired, "resource.acquire");
rpc!(AcquireCancel => none, "resource.acquire-cancel");
rpc!(AcquireMute => Empty, "resource.acquire-mute");
rpc!(Drain => Empty, "resource.drain");
rpc!(Undrain => Empty, "resource.undrain");
rpc!(PropertyAdd => Empty, "resource.property-add");
rpc!(PropertyRemove => Empty, "resource.property-remove");
rpc!(StatusGet => ResourceStatus, "resource.status");
rpc!(SchedStatusGet => SchedStatus, "resource.sched-status");
rpc!(InventoryGet => InventoryReply, "resource.get");
rpc!(GraphGet => NodeMachine, "resource.graph");
rpc!(Journal => stream JournalEvents, "resource.journal");
rpc!(JournalCancel => none, "resource.journal-cancel");
rpc!(WaitUp => Empty, "resource.monitor-waitup");
rpc!(ExpirationUpdate => Empty, "resource.expiration-update");
rpc!(ReloadResources => Empty, "resource.reload");
rpc!(HardwareSurvey => Surveyed, "topology.survey");
rpc!(UnenforcedGet => Unenforced, "topology.unenforced");
rpc!(TopologyGet => LocalTopology, "topology.get");

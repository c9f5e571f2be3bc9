// SPDX-License-Identifier: MPL-2.0
//! Putting an inventory together from the hardware that the brokers report.

use std::sync::Arc;

use ferroflux_format::{Idset, Rank};
use ferroflux_resource::graph::kind;
use ferroflux_resource::{Children, MemorySizes, ResourceSet, Topology};
use ferroflux_wire::proto::kvs::{Apply, Op};
use ferroflux_wire::proto::resource::{Hardware, InventoryMethod, Surveyed};
use ferroflux_wire::{Empty, Error};
use serde_json::json;

use super::inventory::InstanceInventory;
use super::{Cx, ResourceService, journal};

/// Where the KVS holds the hardware that the brokers reported, which has the memory and sockets that R lacks.
pub const HARDWARE_KEY: &str = "resource.hardware";

/// The reports that have been collected while the inventory is not yet known.
#[derive(Default)]
pub struct Discovery {
    found: Surveyed,
    /// For a nested instance, whose job decides the cores and GPUs: how much memory goes with them.
    share: Option<NestedMemory>,
    /// The inventory of an earlier run. It stands in for brokers that have not joined by the time the instance is
    /// running.
    pub earlier: Option<ResourceSet>,
    /// The hardware that the brokers of that run reported.
    pub earlier_hardware: Surveyed,
    /// Whether the instance has stopped waiting for brokers.
    pub running: bool,
}

/// The memory of a nested instance. Only a node that the job has in full brings any.
pub struct NestedMemory {
    /// The ranks on which the job has every core and GPU.
    pub whole: Idset,
    /// The memory that the enclosing instance offers on them, if it has said.
    pub memory: Option<MemorySizes>,
}

impl Discovery {
    pub fn of_share(share: NestedMemory) -> Self {
        Self {
            share: Some(share),
            ..Self::default()
        }
    }

    pub fn is_nested(&self) -> bool {
        self.share.is_some()
    }

    pub fn add(&mut self, hardware: Hardware) {
        for known in &mut self.found.kinds {
            known.ranks.remove_all(&hardware.ranks);
        }
        self.found.add(hardware);
    }

    /// The ranks of `expected_nodes` that have not reported.
    pub fn missing(&self, expected_nodes: &ResourceSet) -> Idset {
        self.found
            .kinds
            .iter()
            .fold(expected_nodes.ranks().clone(), |missing, found| {
                missing.difference(&found.ranks)
            })
    }

    fn topology(&self, rank: Rank) -> Option<&Topology> {
        self.found
            .kinds
            .iter()
            .find(|found| found.ranks.contains(rank.0))
            .map(|found| &*found.topology)
    }

    fn memory(&self, rank: Rank) -> u64 {
        match &self.share {
            Some(share) if !share.whole.contains(rank.0) => 0,
            Some(NestedMemory {
                memory: Some(sizes), ..
            }) => sizes.of(rank),
            _ => self.topology(rank).map_or(0, Topology::total_memory),
        }
    }

    /// Whether there is no broker left to wait for. Those that are `lost` are not waited for.
    fn is_complete(&self, expected_nodes: &ResourceSet, lost: &Idset) -> bool {
        let known = |rank| self.is_nested() || self.remembered(rank, expected_nodes).is_some();
        self.missing(expected_nodes)
            .difference(lost)
            .ranks()
            .all(|rank| self.running && known(rank))
    }

    fn remembered(&self, rank: Rank, expected_nodes: &ResourceSet) -> Option<&Children> {
        self.earlier
            .as_ref()
            .filter(|earlier| earlier.host(rank) == expected_nodes.host(rank))?
            .children(rank)
    }

    /// Gives the brokers that have not reported the hardware that they had in the earlier run.
    fn fill_in_from_earlier_run(&mut self, expected_nodes: &ResourceSet) {
        let missing = self.missing(expected_nodes);
        for Hardware { ranks, topology } in std::mem::take(&mut self.earlier_hardware.kinds) {
            let children = topology.children();
            let is_same = |&rank: &Rank| self.remembered(rank, expected_nodes) == Some(&children);
            let ranks: Idset = ranks.intersection(&missing).ranks().filter(is_same).collect();
            if !ranks.is_empty() {
                self.found.add(Hardware { ranks, topology });
            }
        }
    }

    /// Those of `ranks` whose cores and GPUs are known.
    fn resources(&self, ranks: &Idset, expected_nodes: &ResourceSet) -> ResourceSet {
        let mut builder = ResourceSet::builder();
        for target in expected_nodes.targets().filter(|target| ranks.contains(target.rank.0)) {
            let found = self.topology(target.rank).map(Topology::children);
            if let Some(children) = found.as_ref().or_else(|| self.remembered(target.rank, expected_nodes)) {
                builder.add(target.rank, &target.host.unwrap_or_default(), children);
            }
        }
        builder.finish()
    }

    fn inventory(&self, expected_nodes: &ResourceSet) -> Result<InstanceInventory, Error> {
        let describe = |rank| (self.topology(rank), self.memory(rank));
        let Some(share) = &self.share else {
            return Ok(InstanceInventory::generated(
                self.resources(expected_nodes.ranks(), expected_nodes),
                InventoryMethod::DynamicDiscovery,
                describe,
            ));
        };
        // An instance that deals in whole nodes need not have listed what is in them.
        let bare = expected_nodes
            .children_by_rank()
            .filter(|(_, children)| children.is_empty())
            .map(|(rank, _)| rank);
        let filling = self.resources(&share.whole.intersection(&bare.collect()), expected_nodes);
        let mut resources = expected_nodes
            .without_scheduling()
            .union(&filling)
            .map_err(Error::invalid)?;
        resources.scheduling = expected_nodes.scheduling.clone();
        if let Some(graph) = expected_nodes.graph() {
            let refined = graph.refine(|rank, shape| {
                let has_memory = shape.parts().iter().any(|part| part.pool.is(kind::MEMORY));
                let topology = self.topology(rank).filter(|_| share.whole.contains(rank.0))?;
                Some(topology.shape(
                    resources.children(rank)?,
                    if has_memory { 0 } else { self.memory(rank) },
                ))
            });
            resources.scheduling = Some(Arc::new(refined.into()));
        }
        InstanceInventory::given(resources, InventoryMethod::JobInfo, describe)
    }
}

impl ResourceService {
    /// Defines the inventory if enough has been discovered.
    pub(super) fn conclude_discovery(&mut self, cx: &mut Cx) {
        let expected_nodes = &self.inventory.resources;
        let complete = |discovery: &&mut Discovery| discovery.is_complete(expected_nodes, self.monitor.lost());
        let Some(discovery) = self
            .discovery
            .as_mut()
            .filter(|_| self.monitor.is_settled())
            .filter(complete)
        else {
            return;
        };
        if !discovery.is_nested() && expected_nodes.node_count() > 1 {
            discovery.fill_in_from_earlier_run(expected_nodes);
            let ops = vec![Op::put(HARDWARE_KEY, json!(discovery.found).to_string())];
            cx.call(Apply { ops }, |_, result, cx| {
                journal::log_failure(result.map(|_| Empty).map_err(|error| error.context(HARDWARE_KEY)), cx);
            });
        }
        match discovery.inventory(expected_nodes) {
            Ok(inventory) => self.define(inventory, cx, journal::log_failure),
            Err(error) => cx.fail(error.context("discovery")),
        }
    }
}

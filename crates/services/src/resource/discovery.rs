// SPDX-License-Identifier: MPL-2.0
//! Putting an inventory together from the hardware that the brokers report.

use std::sync::Arc;

use ferroflux_format::{Idset, Rank};
use ferroflux_resource::{MemorySizes, ResourceSet, Topology};
use ferroflux_wire::proto::resource::{Hardware, Method, Surveyed};

use super::inventory::Inventory;
use super::{Cx, ResourceService};

/// What is known while the inventory is not.
#[derive(Default)]
pub struct Discovery {
    found: Surveyed,
    /// For a nested instance, whose job decides the cores and GPUs: how much memory goes with them.
    pub share: Option<Share>,
    /// The inventory of an earlier run, which speaks for brokers that have not joined once the instance is running.
    pub earlier: Option<ResourceSet>,
    /// Whether the instance has stopped waiting for brokers.
    pub running: bool,
}

/// The memory of a nested instance. Only a node that the job has in full brings any.
pub struct Share {
    /// The ranks on which the job has every core and GPU.
    pub whole: Idset,
    /// What the enclosing instance offers on them, if it has said.
    pub memory: Option<MemorySizes>,
}

impl Discovery {
    pub fn add(&mut self, hardware: Hardware) {
        self.found.kinds.iter_mut().for_each(|known| known.ranks.remove_all(&hardware.ranks));
        self.found.add(hardware);
    }

    /// The ranks of `roster` that have not reported.
    pub fn missing(&self, roster: &ResourceSet) -> Idset {
        self.found.kinds.iter().fold(roster.ranks().clone(), |missing, kind| missing.difference(&kind.ranks))
    }

    fn topology(&self, rank: Rank) -> Option<&Topology> {
        self.found.kinds.iter().find(|kind| kind.ranks.contains(rank.0)).map(|kind| &*kind.topology)
    }

    fn memory(&self, rank: Rank) -> u64 {
        match &self.share {
            Some(share) if !share.whole.contains(rank.0) => 0,
            Some(Share { memory: Some(sizes), .. }) => sizes.of(rank),
            _ => self.topology(rank).map_or(0, Topology::total_memory),
        }
    }

    /// The inventory, unless it needs to hear from a broker that is not `lost`.
    fn conclude(&self, roster: &Arc<ResourceSet>, lost: &Idset) -> Option<Inventory> {
        let missing = self.missing(roster).difference(lost);
        if !missing.is_empty() && !self.running {
            return None;
        }
        let describe = |rank| (self.topology(rank), self.memory(rank));
        if self.share.is_some() {
            return Some(Inventory::generated(ResourceSet::clone(roster), Method::JobInfo, describe));
        }
        let mut builder = ResourceSet::builder();
        for target in roster.targets() {
            let earlier = self.earlier.as_ref().filter(|earlier| earlier.host(target.rank) == target.host);
            let remembered = || earlier?.children(target.rank).cloned();
            match self.topology(target.rank).map(Topology::children).or_else(remembered) {
                Some(children) => drop(builder.add(target.rank, &target.host.unwrap_or_default(), &children)),
                None if lost.contains(target.rank.0) => {}
                None => return None,
            }
        }
        Some(Inventory::generated(builder.finish(), Method::DynamicDiscovery, describe))
    }
}

impl ResourceService {
    /// Defines the inventory if enough has been discovered.
    pub(super) fn conclude_discovery(&mut self, cx: &mut Cx) {
        let discovery = self.discovery.as_ref().filter(|_| self.monitor.is_idle());
        let concluded = discovery.and_then(|known| known.conclude(&self.inventory.resources, self.monitor.lost()));
        if let Some(inventory) = concluded {
            self.define(inventory, cx);
        }
    }
}

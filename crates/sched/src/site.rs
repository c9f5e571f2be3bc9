// SPDX-License-Identifier: MPL-2.0
//! The machine and its state apart from jobs: which nodes are up, their properties, and when the instance ends.

use std::sync::Arc;
use std::time::Duration;

use ferroflux_format::Timestamp;
use ferroflux_resource::{Graph, ResourceSet};

use crate::bits::NodeSet;
use crate::free_resources::FreeResources;
use crate::machine::Machine;

#[derive(Debug)]
pub(crate) struct Site {
    pub machine: Machine,
    /// The hosts and properties of the nodes, and the instance's expiration.
    pub inventory: ResourceSet,
    /// Whether the inventory was given as a graph.
    pub has_graph: bool,
    /// The nodes that have not left the instance.
    pub present: NodeSet,
    /// Those of them that take new jobs.
    pub up: NodeSet,
    /// Those that are not up but are expected back, and so count for reservations.
    pub away: NodeSet,
    /// How long resources are expected to stay in use after a job's end, for its epilog and housekeeping.
    pub cleanup_time: Duration,
    /// The machine with no job on it.
    pub fresh: FreeResources,
}

impl Site {
    /// A site whose nodes are all down.
    pub fn new(inventory: &ResourceSet, graph: Arc<Graph>) -> Site {
        let machine = Machine::new(graph);
        Site {
            has_graph: inventory.graph().is_some(),
            present: machine.nodes_at(inventory.ranks()),
            up: NodeSet::none(machine.node_count()),
            away: NodeSet::none(machine.node_count()),
            cleanup_time: Duration::ZERO,
            fresh: FreeResources::fresh(&machine),
            inventory: inventory.without_scheduling(),
            machine,
        }
    }

    /// The time beyond which nothing is planned. A job that lasts until then is endless.
    pub fn horizon(&self) -> Timestamp {
        self.inventory.expiration.unwrap_or(Timestamp::MAX)
    }
}

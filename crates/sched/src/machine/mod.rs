// SPDX-License-Identifier: MPL-2.0
//! The resource graph in the form that is matched. It never changes.
//!
//! Nodes are numbered from 0 in the order of their ranks. Those that are built alike share a [`CellLayout`], whose first
//! cell is the node itself. One more layout holds all that is not a node or inside one.

mod build;
mod kinds;
mod layout;
mod supply;

use std::sync::Arc;

use ferroflux_format::{Idset, Rank};
use ferroflux_resource::graph::{PartId, VertexId};
use ferroflux_resource::{Children, Graph};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::bits::{NodeSet, Span};
use crate::free_cells::FreeCells;

pub use kinds::amount_in_words;
pub(crate) use kinds::{KindId, Kinds};
pub(crate) use layout::{Cell, CellLayout, PoolCell};
pub(crate) use supply::PoolSupply;

/// One execution target.
#[derive(Clone, Copy, Debug)]
pub(crate) struct MachineNode {
    pub rank: Rank,
    pub vertex: VertexId,
    /// An index into [`Machine::models`].
    pub model: u32,
    /// The cell above the nodes that contains it.
    pub rack: Option<u32>,
}

/// The description that all nodes which are built alike share.
#[derive(Debug)]
pub(crate) struct Model {
    pub layout: CellLayout,
    /// The cores and GPUs of a whole node.
    pub children: Children,
    /// Each part of a whole node, with its size.
    pub parts: Arc<[(PartId, u64)]>,
}

/// The nodes and cells below a cell that is above the nodes.
#[derive(Clone, Debug, Default)]
pub(crate) struct CellReach {
    /// The nodes that it contains or, if there are none, those that it serves in other subsystems.
    pub nodes: Vec<Span>,
    /// The cells that are below it in other subsystems, in ascending order.
    pub cells: Vec<u32>,
}

/// A whole machine.
#[derive(Debug)]
pub(crate) struct Machine {
    pub graph: Arc<Graph>,
    pub kinds: Kinds,
    /// Every node.
    pub nodes: Vec<Span>,
    /// The nodes that the graph itself says are down.
    pub out_of_service: NodeSet,
    pub models: Vec<Model>,
    pub above: CellLayout,
    /// For each cell of `above`.
    reaches: Vec<CellReach>,
    /// The cell of `above` for each vertex of the graph that is not a node.
    cell_of: Vec<Option<u32>>,
    members: Vec<MachineNode>,
    /// For each word of nodes, the models in it and the nodes of each.
    mix: Vec<SmallVec<[(u32, u64); 1]>>,
    supplies: FxHashMap<KindId, PoolSupply>,
}

impl Machine {
    pub fn node_count(&self) -> u32 {
        self.members.len() as u32
    }

    pub fn node(&self, node: u32) -> &MachineNode {
        &self.members[node as usize]
    }

    pub fn model_of(&self, node: u32) -> &Model {
        &self.models[self.node(node).model as usize]
    }

    pub fn layout_of(&self, node: u32) -> &CellLayout {
        &self.model_of(node).layout
    }

    /// The nodes of `span`, split by the index of their model.
    pub fn by_model(&self, span: Span) -> impl Iterator<Item = (usize, Span)> {
        let parts = self.mix[span.index()]
            .iter()
            .map(move |&(model, mask)| (model as usize, span.and(mask)));
        parts.filter(|(_, nodes)| nodes.mask != 0)
    }

    /// The nodes of `span`, split by their layout.
    pub fn by_layout(&self, span: Span) -> impl Iterator<Item = (&CellLayout, Span)> {
        self.by_model(span)
            .map(|(model, nodes)| (&self.models[model].layout, nodes))
    }

    pub fn reach(&self, cell: u32) -> &CellReach {
        &self.reaches[cell as usize]
    }

    /// The cell above the nodes that stands for a vertex.
    pub fn cell_of(&self, vertex: VertexId) -> Option<u32> {
        self.cell_of[vertex.0 as usize]
    }

    /// How nodes draw a kind that is pooled above them.
    pub fn supply(&self, kind: KindId) -> Option<&PoolSupply> {
        self.supplies.get(&kind)
    }

    /// How many times a node can draw `draws` from the free pools `above`.
    pub fn times_supplied(&self, node: u32, draws: &[(KindId, u64)], above: &FreeCells) -> u64 {
        let available = |kind| self.supply(kind).map_or(0, |supply| supply.available(node, above));
        draws
            .iter()
            .map(|&(kind, amount)| available(kind) / amount)
            .min()
            .unwrap_or(u64::MAX)
    }

    /// The node that has a rank.
    pub fn node_at(&self, rank: Rank) -> Option<u32> {
        self.members
            .binary_search_by_key(&rank, |node| node.rank)
            .ok()
            .map(|node| node as u32)
    }

    /// The nodes that have any of `ranks`.
    pub fn nodes_at(&self, ranks: &Idset) -> NodeSet {
        let mut nodes = NodeSet::none(self.node_count());
        for ranks in ranks.ranges() {
            let start = self.members.partition_point(|node| node.rank.0 < *ranks.start());
            let end = self.members.partition_point(|node| node.rank.0 <= *ranks.end());
            for span in Span::covering(start as u32..end as u32) {
                nodes.set(span, true);
            }
        }
        nodes
    }

    /// Adds the ranks of some nodes to `ranks`.
    pub fn add_ranks(&self, nodes: Span, ranks: &mut Idset) {
        for run in nodes.runs() {
            let (first, last) = (self.node(run.start).rank.0, self.node(run.end - 1).rank.0);
            if (last - first) as usize + 1 == run.len() {
                ranks.insert_range(first..=last);
            } else {
                ranks.extend(run.map(|node| self.node(node).rank.0));
            }
        }
    }

    /// How much of a kind is inside some nodes.
    pub fn total_inside(&self, kind: KindId, nodes: &NodeSet) -> u64 {
        let amounts = nodes.spans().flat_map(|span| self.by_layout(span));
        amounts
            .map(|(layout, nodes)| layout.total(kind).saturating_mul(nodes.len()))
            .fold(0, u64::saturating_add)
    }
}

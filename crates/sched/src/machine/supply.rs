// SPDX-License-Identifier: MPL-2.0
//! How a node draws from the pools that are above the nodes.
//!
//! A pool of power or bandwidth, or one that has an edge outside containment, is part of a *conduit*: the pools that
//! hang from one vertex, or a pool that itself leads to nodes. What a node draws is charged to every conduit on the
//! way to it. Any other pool is in a *store*, which serves the nodes of the nearest container that has any. A node
//! draws once from its stores, the nearest first.

use std::collections::BTreeMap;

use ferroflux_resource::graph::VertexId;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::{KindId, Machine};
use crate::bits::Span;
use crate::free_cells::FreeCells;

/// The pools that serve one node, as indices into [`PoolSupply::groups`]: the nearest first.
#[derive(Clone, Debug, Default)]
struct Path {
    conduits: SmallVec<[u32; 4]>,
    stores: SmallVec<[u32; 4]>,
}

/// The conduits and stores of one kind.
#[derive(Debug)]
pub(crate) struct PoolSupply {
    /// The pools of each conduit and store.
    groups: Vec<Vec<u32>>,
    /// For each node.
    paths: Vec<Path>,
    /// The pools that every drawn amount comes through: the stores and the outermost conduits.
    sources: Vec<u32>,
    /// Whether there is any conduit.
    pub has_conduits: bool,
    /// Whether the paths form a tree. Then it never matters which node draws first.
    pub is_tree: bool,
}

/// The vertex that the pools of one conduit or store have in common.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Anchor {
    Conduit(VertexId),
    /// The cell whose nodes are served, or none for all nodes.
    Store(Option<u32>),
}

impl PoolSupply {
    pub(super) fn new(machine: &Machine, kind: KindId) -> PoolSupply {
        let mut groups: BTreeMap<Anchor, Vec<u32>> = BTreeMap::new();
        for &pool in machine.above.pools_of(kind, machine.above.whole()) {
            for anchor in anchors(machine, machine.above.pool(pool).cell) {
                groups.entry(anchor).or_default().push(pool);
            }
        }
        let mut groups: Vec<_> = groups
            .into_iter()
            .map(|(anchor, pools)| (anchor, served(machine, anchor), pools))
            .collect();
        groups.sort_by_cached_key(|(_, nodes, _)| nodes.iter().map(|span| span.len()).sum::<u64>());

        let mut paths = vec![Path::default(); machine.node_count() as usize];
        let mut is_source = vec![false; groups.len()];
        for (group, (anchor, nodes, _)) in (0..).zip(&groups) {
            let is_store = matches!(anchor, Anchor::Store(_));
            is_source[group as usize] = is_store;
            for node in nodes.iter().flat_map(|span| span.members()) {
                let path = &mut paths[node as usize];
                if is_store {
                    path.stores.push(group)
                } else {
                    path.conduits.push(group)
                }
            }
        }
        let has_stores = is_source.contains(&true);
        for &last in paths.iter().filter_map(|path| path.conduits.last()) {
            is_source[last as usize] = true;
        }
        let groups: Vec<_> = groups.into_iter().map(|(_, _, pools)| pools).collect();
        let sources = groups.iter().zip(is_source).filter(|(_, is_source)| *is_source);
        let mut sources: Vec<u32> = sources.flat_map(|(pools, _)| pools).copied().collect();
        sources.sort_unstable();
        sources.dedup();
        let has_conduits = paths.iter().any(|path| !path.conduits.is_empty());
        // Otherwise the order matters: a node whose nearest store runs out can empty a farther one that other nodes
        // need.
        let stores_nest = paths.iter().any(|path| path.stores.len() > 1);
        let is_tree = !(stores_nest || has_conduits && has_stores) && conduits_nest(&paths);
        PoolSupply {
            groups,
            paths,
            sources,
            has_conduits,
            is_tree,
        }
    }

    /// The sets of pools that must each give all that `node` draws. There are none if nothing serves it.
    pub fn charges(&self, node: u32) -> impl Iterator<Item = impl Iterator<Item = u32>> {
        let path = &self.paths[node as usize];
        let stores = (!path.stores.is_empty()).then_some(&path.stores[..]);
        let charges = path.conduits.chunks(1).chain(stores);
        charges.map(|groups| groups.iter().flat_map(|&group| &self.groups[group as usize]).copied())
    }

    /// How much `node` can draw.
    pub fn available(&self, node: u32, above: &FreeCells) -> u64 {
        self.charges(node).map(|pools| free(pools, above)).min().unwrap_or(0)
    }

    /// The most that all nodes together could draw.
    pub fn limit(&self, above: &FreeCells) -> u64 {
        free(self.sources.iter().copied(), above)
    }
}

fn free(pools: impl Iterator<Item = u32>, above: &FreeCells) -> u64 {
    pools.map(|pool| above.free_amount(pool)).fold(0, u64::saturating_add)
}

/// The groups that the pool in `cell` belongs to.
fn anchors(machine: &Machine, cell: u32) -> Vec<Anchor> {
    let (graph, vertex) = (&machine.graph, VertexId(machine.above.cell(cell).vertex));
    if !machine.reach(cell).nodes.is_empty() {
        return vec![Anchor::Conduit(vertex)];
    }
    let edges = graph
        .edges_above(vertex.into())
        .iter()
        .filter(|edge| !edge.relation.is_containment());
    let mut anchors: Vec<_> = edges.map(|edge| Anchor::Conduit(edge.upper.vertex)).collect();
    anchors.dedup();
    if anchors.is_empty() {
        let containers = std::iter::successors(Some(vertex), |&vertex| graph.vertex(vertex).parent);
        let mut cells = containers.filter_map(|container| machine.cell_of(container));
        let flows = machine.kinds[machine.above.cell(cell).kind].flows();
        anchors.push(match cells.find(|&cell| !machine.reach(cell).nodes.is_empty()) {
            Some(cell) if flows => Anchor::Conduit(VertexId(machine.above.cell(cell).vertex)),
            cell => Anchor::Store(cell),
        });
    }
    anchors
}

fn served(machine: &Machine, anchor: Anchor) -> Vec<Span> {
    match anchor {
        Anchor::Store(None) => machine.nodes.clone(),
        Anchor::Store(Some(cell)) => machine.reach(cell).nodes.clone(),
        Anchor::Conduit(vertex) => match machine.cell_of(vertex) {
            Some(cell) => machine.reach(cell).nodes.clone(),
            None => {
                let node = machine.graph.rank(vertex.into()).and_then(|rank| machine.node_at(rank));
                node.map(Span::of).into_iter().collect()
            }
        },
    }
}

/// Whether each conduit is followed by the same one on every path.
fn conduits_nest(paths: &[Path]) -> bool {
    let mut next_of = FxHashMap::default();
    paths.iter().all(|Path { conduits, .. }| {
        conduits.iter().enumerate().all(|(place, &conduit)| {
            let next = conduits.get(place + 1).copied();
            *next_of.entry(conduit).or_insert(next) == next
        })
    })
}

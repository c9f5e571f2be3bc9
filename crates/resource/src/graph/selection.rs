// SPDX-License-Identifier: MPL-2.0
//! An allocation as amounts of a graph's vertices, and its form as a subgraph (RFC 40).
//!
//! In a subgraph, a vertex that was taken is marked `exclusive` and has the amount as its size. Each vertex above it in
//! any subsystem is there too, unmarked and whole, so that every path is complete.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::identity::PartIdentities;
use super::{Graph, GraphBuilder, GraphError, PartId, Place, Pool, Shape, ShapePart, TargetFields, Vertex, VertexId};

/// Amounts of the vertices of one graph.
///
/// Nothing is implied downwards: to take a whole node, list the node and each of its parts. An amount of 0 puts a
/// vertex in the subgraph as shared.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Selection {
    /// Amounts of the vertices that are not inside a node. A node is here if it is held exclusively.
    pub vertices: Vec<(VertexId, u64)>,
    /// The amounts that are taken inside each node.
    pub nodes: Vec<NodeSelection>,
}

/// The amounts that are taken inside one node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NodeSelection {
    /// The node.
    pub node: VertexId,
    /// Amounts of the parts of its shape. Nodes that give the same may share the list.
    pub parts: Arc<[(PartId, u64)]>,
}

impl Selection {
    /// Every vertex that is listed, with its amount.
    pub fn amounts(&self) -> impl Iterator<Item = (Place, u64)> {
        let upper = self.vertices.iter().map(|&(vertex, amount)| (vertex.into(), amount));
        upper.chain(self.nodes.iter().flat_map(|selection| {
            selection
                .parts
                .iter()
                .map(|&(part, amount)| (Place::part(selection.node, part), amount))
        }))
    }
}

impl Graph {
    /// The subgraph of a selection. Its vertices keep their ids, UUIDs and paths.
    pub fn subgraph(&self, selection: &Selection) -> Self {
        let amounts = self.with_ancestors(selection);
        let mut builder = GraphBuilder::default();
        let mut moved: FxHashMap<Place, Place> = FxHashMap::default();
        for (&place, &amount) in amounts.iter().filter(|(place, _)| place.part.is_none()) {
            let vertex = self.vertex(place.vertex);
            let new = VertexId(builder.len());
            moved.insert(place, new.into());
            let node = vertex.node.as_ref().map(|node| {
                let shape = self.shape(node.shape);
                let (mut parts, mut identities) = (Vec::new(), Vec::new());
                let inside =
                    amounts.range(Place::part(place.vertex, PartId(0))..=Place::part(place.vertex, PartId(u32::MAX)));
                for (id, amount) in inside.filter_map(|(place, &amount)| Some((place.part?, amount))) {
                    let part = shape.part(id);
                    let parent = part
                        .parent
                        .and_then(|parent| moved[&Place::part(place.vertex, parent)].part);
                    moved.insert(
                        Place::part(place.vertex, id),
                        Place::part(new, PartId(parts.len() as u32)),
                    );
                    parts.push(ShapePart {
                        pool: taken(&part.pool, amount),
                        parent,
                        ..part.clone()
                    });
                    identities.push(node.identities.get(id).into_owned());
                }
                let identities = PartIdentities::Listed(identities.into());
                TargetFields {
                    rank: node.rank,
                    shape: builder.shape(Shape::new(parts)),
                    identities,
                }
            });
            let parent = vertex.parent.map(|parent| moved[&parent.into()].vertex);
            builder.push(Vertex {
                pool: taken(&vertex.pool, amount),
                parent,
                node,
                identity: vertex.identity.clone(),
            });
        }
        for edge in amounts.keys().flat_map(|&place| self.edges_above(place)) {
            builder.connect(moved[&edge.upper], moved[&edge.lower], &edge.relation);
        }
        Self {
            extra: self.extra.clone(),
            ..builder.finish_unchecked()
        }
    }

    /// How much a selection takes of each pool that R does not list, by its JGF id.
    pub fn pools_in(&self, selection: &Selection) -> BTreeMap<String, u64> {
        let in_r = |place: Place| {
            self.part(place)
                .map_or(self.rank(place).is_some(), |part| !part.ids.is_empty())
        };
        let mut pools = BTreeMap::new();
        for (place, amount) in selection
            .amounts()
            .filter(|&(place, amount)| amount > 0 && !in_r(place))
        {
            let total: &mut u64 = pools.entry(self.key(place)).or_default();
            *total = total.saturating_add(amount);
        }
        pools
    }

    fn with_ancestors(&self, selection: &Selection) -> BTreeMap<Place, u64> {
        let mut amounts = BTreeMap::new();
        for (place, amount) in selection
            .amounts()
            .chain(selection.nodes.iter().map(|taken| (taken.node.into(), 0)))
        {
            let total: &mut u64 = amounts.entry(place).or_default();
            *total = total.saturating_add(amount);
        }
        let mut pending: Vec<Place> = amounts.keys().copied().collect();
        while let Some(place) = pending.pop() {
            for above in self
                .container(place)
                .into_iter()
                .chain(self.edges_above(place).iter().map(|edge| edge.upper))
            {
                amounts.entry(above).or_insert_with(|| {
                    pending.push(above);
                    0
                });
            }
        }
        amounts
    }

    /// The selection that a subgraph of this graph stands for: the reverse of [`Self::subgraph`].
    ///
    /// Nodes are found by rank, and other vertices by path. With `shorthand`, a vertex that is taken and has nothing
    /// below it in the subgraph stands for all that it contains. One that is not taken and leads to nothing is shared,
    /// and has the amount 0, unless it is a node.
    pub fn locate(&self, subgraph: &Self, shorthand: bool) -> Result<Selection, GraphError> {
        let mut found: FxHashMap<Place, Place> = FxHashMap::default();
        let mut amounts = BTreeMap::new();
        let mut nodes = BTreeSet::new();
        for theirs in subgraph.places() {
            let pool = subgraph.pool(theirs);
            let ours = self
                .counterpart(subgraph, theirs, &found)
                .filter(|&ours| !pool.exclusive || pool.size <= self.pool(ours).size)
                .ok_or_else(|| GraphError::NotInInventory(subgraph.path(theirs)))?;
            found.insert(theirs, ours);
            nodes.extend(self.rank(ours).map(|_| ours.vertex));
            let is_empty = || subgraph.children(theirs, super::CONTAINMENT).next().is_none();
            let is_node = ours.part.is_none() && self.rank(ours).is_some();
            if pool.exclusive {
                amounts.insert(ours, pool.size);
            } else if !is_node && is_empty() && subgraph.edges_below(theirs).next().is_none() {
                amounts.entry(ours).or_insert(0);
            }
            if pool.exclusive && shorthand && is_empty() {
                let mut pending: Vec<Place> = self.children(ours, super::CONTAINMENT).collect();
                while let Some(place) = pending.pop() {
                    amounts.insert(place, self.pool(place).size);
                    nodes.extend(self.rank(place).map(|_| place.vertex));
                    pending.extend(self.children(place, super::CONTAINMENT));
                }
            }
        }
        let vertices = amounts.iter().filter(|(place, _)| place.part.is_none());
        let inside = |node| amounts.range(Place::from(node)..=Place::part(node, PartId(u32::MAX)));
        Ok(Selection {
            vertices: vertices.map(|(place, &amount)| (place.vertex, amount)).collect(),
            nodes: nodes
                .into_iter()
                .map(|node| NodeSelection {
                    node,
                    parts: inside(node)
                        .filter_map(|(place, &amount)| Some((place.part?, amount)))
                        .collect(),
                })
                .collect(),
        })
    }

    /// Our vertex for one of `other`, given those already found for the vertices before it.
    fn counterpart(&self, other: &Self, theirs: Place, found: &FxHashMap<Place, Place>) -> Option<Place> {
        let pool = other.pool(theirs);
        if let (Some(rank), None) = (other.rank(theirs), theirs.part) {
            return self
                .node(rank)
                .map(Place::from)
                .filter(|&ours| self.pool(ours).kind == pool.kind);
        }
        let alike = |&ours: &Place| {
            let candidate = self.pool(ours);
            candidate.kind == pool.kind && candidate.id == pool.id && candidate.name() == pool.name()
        };
        let candidates: Vec<Place> = match other.container(theirs) {
            Some(container) => self
                .children(*found.get(&container)?, super::CONTAINMENT)
                .filter(alike)
                .collect(),
            None => {
                let path = other.path(theirs);
                let loose = self.vertex_ids().filter(|&vertex| self.vertex(vertex).parent.is_none());
                loose
                    .map(Place::from)
                    .filter(alike)
                    .filter(|&ours| self.path(ours) == path)
                    .collect()
            }
        };
        match candidates[..] {
            [only] => Some(only),
            _ => candidates
                .into_iter()
                .find(|&ours| self.identity(ours).key() == other.identity(theirs).key()),
        }
    }
}

fn taken(pool: &Arc<Pool>, amount: u64) -> Arc<Pool> {
    match amount {
        0 if !pool.exclusive => pool.clone(),
        0 => Arc::new(Pool {
            exclusive: false,
            ..Pool::clone(pool)
        }),
        size => Arc::new(Pool {
            size,
            exclusive: true,
            ..Pool::clone(pool)
        }),
    }
}

// SPDX-License-Identifier: MPL-2.0
//! The resource graph of RFC 4, stored by shape.
//!
//! Vertices at or above the nodes exist one by one, as do those that no node contains, such as power pools. The
//! inside of a node is a [`Shape`], shared by all nodes that are built alike. A [`Place`] names a vertex of either
//! sort.
//!
//! A vertex comes after the one that contains it. No node contains another, and no two nodes have one rank.

mod builder;
pub(crate) mod divide;
mod draw;
mod edge;
mod fit;
pub(crate) mod identity;
pub mod packed;
mod pool;
mod refine;
mod selection;
pub(crate) mod shape;
mod walk;

use std::sync::Arc;

use ferroflux_format::Rank;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use identity::{PartIdentities, VertexIdentity};

pub use builder::GraphBuilder;
pub use draw::UsageMarks;
pub use edge::{CONTAINMENT, Edge, Relation};
pub use identity::Paths;
pub use pool::{Labels, Pool, PoolStatus, kind};
pub use selection::{NodeSelection, Selection};
pub use shape::{PartId, Shape, ShapeId, ShapePart};
pub use walk::{Accumulator, Next, Visit, Walker};

/// How deep containment may go. Code may recurse along it.
pub const MAX_DEPTH: usize = 64;

/// Why a graph is not valid, or does not fit the R or the inventory that it belongs to.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum GraphError {
    /// Two vertices have one JGF id.
    #[error("graph.nodes[{index}]: duplicate id {key:?}")]
    DuplicateId {
        /// The position of the second.
        index: usize,
        /// The id.
        key: String,
    },
    /// An edge names a vertex that does not exist.
    #[error("graph.edges[{index}]: dangling edge: no vertex has the id {key:?}")]
    DanglingEdge {
        /// The position of the edge.
        index: usize,
        /// The id that it names.
        key: String,
    },
    /// The vertex with this id contains itself.
    #[error("containment cycle through the vertex with id {0:?}")]
    Cycle(String),
    /// The vertex with the first id is contained in both of the others.
    #[error("the vertex with id {0:?} is contained in both {1:?} and {2:?}; containment must be a tree")]
    TwoContainers(String, String, String),
    /// The graph has more than this number of the things that are named.
    #[error("the graph has more than {0} {1}")]
    TooLarge(usize, &'static str),
    /// The vertex with this id is too far from its root.
    #[error("the vertex with id {0:?} is contained more than {MAX_DEPTH} deep")]
    TooDeep(String),
    /// The vertex with this id is an execution target inside another.
    #[error("the vertex with id {0:?} is a node, or has a rank of its own, but is inside another node")]
    NestedNode(String),
    /// Two nodes have one rank.
    #[error("the nodes {1:?} and {2:?} both have rank {0}")]
    DuplicateRank(u32, String, String),
    /// The node with this name has more cores or GPUs than R may list.
    #[error("the node {0:?} has more than {max} cores or GPUs", max = crate::Children::MAX)]
    TooManyChildren(String),
    /// R has an execution target that its graph lacks.
    #[error("the graph has no node named {host:?}, and none for its rank {rank}")]
    MissingNode {
        /// The target's host.
        host: String,
        /// The target's rank.
        rank: u32,
    },
    /// A subgraph has a vertex, with this path, that the inventory lacks or has less of.
    #[error("the inventory lacks {0:?}, or has less of it than was allocated")]
    NotInInventory(String),
}

/// The index of a vertex in [`Graph::vertices`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct VertexId(pub u32);

/// Any vertex of a graph: one that is stored, or a part of a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Place {
    /// The vertex itself, or the node that the part is in.
    pub vertex: VertexId,
    /// The part of that node's shape.
    pub part: Option<PartId>,
}

impl Place {
    /// A part of a node.
    pub fn part(node: VertexId, part: PartId) -> Self {
        Self {
            vertex: node,
            part: Some(part),
        }
    }
}

impl From<VertexId> for Place {
    fn from(vertex: VertexId) -> Self {
        Self { vertex, part: None }
    }
}

/// A vertex that is not inside a node.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Vertex {
    /// Its type, name, size and labels.
    pub pool: Arc<Pool>,
    /// The vertex that contains it, which has a lower index.
    pub parent: Option<VertexId>,
    /// Set if it is an execution target, whatever its type.
    pub node: Option<TargetFields>,
    pub(crate) identity: VertexIdentity,
}

/// The fields that only an execution target has.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TargetFields {
    /// The rank of its broker.
    pub rank: Rank,
    /// The shape of its contents.
    pub shape: ShapeId,
    pub(crate) identities: PartIdentities,
}

/// A resource graph. Its serde form is the `graph` object of JGF (RFC 40).
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Graph {
    vertices: Vec<Vertex>,
    shapes: Vec<Arc<Shape>>,
    /// The nodes, by ascending rank.
    nodes: Vec<(Rank, VertexId)>,
    /// By lower end, then upper.
    edges: Vec<Edge>,
    /// Indices into `edges`, by upper end, then lower.
    by_upper: Vec<u32>,
    /// Keys of the JGF object beside `nodes` and `edges`.
    pub(crate) extra: Map<String, Value>,
}

impl Graph {
    /// The vertices that are not inside a node. Each comes after the one that contains it.
    pub fn vertices(&self) -> &[Vertex] {
        &self.vertices
    }

    /// The ids of [`Self::vertices`].
    pub fn vertex_ids(&self) -> impl DoubleEndedIterator<Item = VertexId> + use<> {
        (0..self.vertices.len() as u32).map(VertexId)
    }

    /// Every vertex, each node followed by its parts.
    pub fn places(&self) -> impl Iterator<Item = Place> {
        self.vertex_ids().flat_map(|vertex| {
            let parts = self.shape_of(vertex).map_or(0..0, |shape| shape.inside(None));
            std::iter::once(vertex.into()).chain(parts.map(move |part| Place::part(vertex, PartId(part))))
        })
    }

    /// One vertex.
    pub fn vertex(&self, vertex: VertexId) -> &Vertex {
        &self.vertices[vertex.0 as usize]
    }

    /// The distinct shapes of the nodes.
    pub fn shapes(&self) -> &[Arc<Shape>] {
        &self.shapes
    }

    /// One shape.
    pub fn shape(&self, shape: ShapeId) -> &Shape {
        &self.shapes[shape.0 as usize]
    }

    /// The shape of a vertex, if it is a node.
    pub fn shape_of(&self, vertex: VertexId) -> Option<&Shape> {
        self.vertex(vertex).node.as_ref().map(|node| self.shape(node.shape))
    }

    /// The nodes, by ascending rank.
    pub fn nodes(&self) -> &[(Rank, VertexId)] {
        &self.nodes
    }

    /// The node with this rank.
    pub fn node(&self, rank: Rank) -> Option<VertexId> {
        self.nodes
            .binary_search_by_key(&rank, |&(rank, _)| rank)
            .ok()
            .map(|index| self.nodes[index].1)
    }

    /// The rank of a node, or of the node that a part is in.
    pub fn rank(&self, place: Place) -> Option<Rank> {
        self.vertex(place.vertex).node.as_ref().map(|node| node.rank)
    }

    /// The part that `place` names, if it is inside a node.
    pub fn part(&self, place: Place) -> Option<&ShapePart> {
        Some(self.shape_of(place.vertex)?.part(place.part?))
    }

    /// The pool of a vertex: its type, name, size and labels.
    pub fn pool(&self, place: Place) -> &Pool {
        self.part(place)
            .map_or(&self.vertex(place.vertex).pool, |part| &part.pool)
    }

    /// Tags a vertex with a name and an optional value.
    pub fn tag(&mut self, place: Place, name: &str, value: Option<Value>) {
        self.edit(place, |pool| pool.tags.set(name, value));
    }

    /// Removes a tag from a vertex.
    pub fn untag(&mut self, place: Place, name: &str) {
        self.edit(place, |pool| pool.tags.remove(name));
    }

    /// Sets the state of a vertex.
    pub fn set_state(&mut self, place: Place, state: PoolStatus) {
        self.edit(place, |pool| pool.set_state(state));
    }

    /// Changes the extended data of one pool. A node whose part changes leaves the shape that it shared.
    pub(crate) fn edit(&mut self, place: Place, change: impl FnOnce(&mut Pool)) {
        let vertex = &mut self.vertices[place.vertex.0 as usize];
        let (Some(part), Some(node)) = (place.part, &mut vertex.node) else {
            return change(Arc::make_mut(&mut vertex.pool));
        };
        let mut parts = self.shapes[node.shape.0 as usize].parts().to_vec();
        change(Arc::make_mut(&mut parts[part.0 as usize].pool));
        let shape = Shape::numbered(parts);
        let index = self
            .shapes
            .iter()
            .position(|known| **known == shape)
            .unwrap_or_else(|| {
                self.shapes.push(Arc::new(shape));
                self.shapes.len() - 1
            });
        node.shape = ShapeId(index as u32);
    }
}

// SPDX-License-Identifier: MPL-2.0
//! Putting a graph together from its vertices, shapes and edges.

use std::sync::Arc;

use ferroflux_format::Rank;
use rustc_hash::FxHashMap;

use super::identity::{PartIdentities, VertexIdentity};
use super::{Edge, Graph, GraphError, Place, Pool, Relation, Shape, ShapeId, TargetFields, Vertex, VertexId, kind};
use crate::ResourceSet;

/// A graph under construction.
#[derive(Debug)]
pub struct GraphBuilder {
    graph: Graph,
    shapes: FxHashMap<Arc<Shape>, ShapeId>,
    contains: Arc<Relation>,
    next_number: u64,
}

impl Default for GraphBuilder {
    fn default() -> Self {
        Self {
            graph: Graph::default(),
            shapes: FxHashMap::default(),
            contains: Arc::new(Relation::contains()),
            next_number: 0,
        }
    }
}

impl GraphBuilder {
    /// Registers a shape, or finds its equal.
    pub fn shape(&mut self, shape: Shape) -> ShapeId {
        *self.shapes.entry(Arc::new(shape)).or_insert_with_key(|shape| {
            self.graph.shapes.push(shape.clone());
            ShapeId(self.graph.shapes.len() as u32 - 1)
        })
    }

    /// Adds a vertex that is not a node, contained in `parent`, which must not be a node either.
    pub fn vertex(&mut self, pool: Pool, parent: Option<VertexId>) -> VertexId {
        let identity = VertexIdentity::numbered(self.take_numbers(1));
        let vertex = self.push(Vertex {
            pool: Arc::new(pool),
            parent,
            node: None,
            identity,
        });
        if let Some(parent) = parent {
            self.push_edge(Edge {
                upper: parent.into(),
                lower: vertex.into(),
                relation: self.contains.clone(),
            });
        }
        vertex
    }

    /// Adds an execution target. The pool's name is its host name.
    pub fn node(&mut self, pool: Pool, parent: Option<VertexId>, rank: Rank, shape: ShapeId) -> VertexId {
        let vertex = self.vertex(pool, parent);
        let identities = PartIdentities::Counted(self.take_numbers(self.graph.shape(shape).parts().len()));
        self.graph.vertices[vertex.0 as usize].node = Some(TargetFields {
            rank,
            shape,
            identities,
        });
        vertex
    }

    /// Adds an edge in a subsystem other than containment, from a supplier to what it supplies.
    pub fn connect(&mut self, upper: impl Into<Place>, lower: impl Into<Place>, relation: &Arc<Relation>) {
        self.push_edge(Edge {
            upper: upper.into(),
            lower: lower.into(),
            relation: relation.clone(),
        });
    }

    /// Finishes the graph. Two nodes may not have one rank.
    pub fn finish(self) -> Result<Graph, GraphError> {
        let graph = self.finish_unchecked();
        if let Some([(rank, first), (_, second)]) = graph.nodes.windows(2).find(|pair| pair[0].0 == pair[1].0) {
            let name = |vertex: &VertexId| graph.vertex(*vertex).pool.name().into_owned();
            return Err(GraphError::DuplicateRank(rank.0, name(first), name(second)));
        }
        Ok(graph)
    }

    /// Finishes a graph whose ranks are known to differ.
    pub(crate) fn finish_unchecked(self) -> Graph {
        let mut graph = self.graph;
        graph.nodes = graph
            .vertex_ids()
            .filter_map(|vertex| Some((graph.rank(vertex.into())?, vertex)))
            .collect();
        graph.nodes.sort_unstable();
        graph.edges.sort_by_key(|edge| (edge.lower, edge.upper));
        let mut by_upper: Vec<u32> = (0..graph.edges.len() as u32).collect();
        by_upper.sort_by_key(|&index| graph.edges[index as usize].upper);
        graph.by_upper = by_upper;
        graph
    }

    /// Adds a vertex as it is, with no edge from its container.
    pub(crate) fn push(&mut self, vertex: Vertex) -> VertexId {
        self.graph.vertices.push(vertex);
        VertexId(self.graph.vertices.len() as u32 - 1)
    }

    /// How many vertices there are so far, which is the id of the next.
    pub(crate) fn len(&self) -> u32 {
        self.graph.vertices.len() as u32
    }

    pub(crate) fn push_edge(&mut self, edge: Edge) {
        self.graph.edges.push(edge);
    }

    /// A builder whose new vertices are numbered from `first`.
    pub(crate) fn numbering_from(first: u64) -> Self {
        Self {
            next_number: first,
            ..Self::default()
        }
    }

    /// Reserves numbers for `count` vertices, and returns the first.
    pub(crate) fn take_numbers(&mut self, count: usize) -> u64 {
        let first = self.next_number;
        self.next_number += count as u64;
        first
    }
}

impl Graph {
    /// A cluster that directly holds the nodes of `resources`, each with its cores and GPUs.
    pub fn flat(resources: &ResourceSet) -> Self {
        Self::cluster(resources, |_| (), |children, ()| Shape::flat(children, 0))
    }

    /// A cluster that directly holds the nodes of `resources`.
    ///
    /// `class` says what sets a rank apart, beside its cores and GPUs. `shape` is called once for each distinct pair.
    pub fn cluster<C: Eq + std::hash::Hash>(
        resources: &ResourceSet,
        mut class: impl FnMut(Rank) -> C,
        mut shape: impl FnMut(&crate::Children, &C) -> Shape,
    ) -> Self {
        let mut builder = GraphBuilder::default();
        let root = builder.vertex(Pool::new(kind::CLUSTER, Some(0)), None);
        let node: Arc<str> = kind::NODE.into();
        let mut shapes = FxHashMap::default();
        for target in resources.targets() {
            let shape = *shapes
                .entry((target.children, class(target.rank)))
                .or_insert_with_key(|(children, class)| builder.shape(shape(children, class)));
            let name = target.host.map(Arc::from);
            let pool = Pool {
                name,
                ..Pool::new(node.clone(), Some(target.rank.0.into()))
            };
            builder.node(pool, Some(root), target.rank, shape);
        }
        builder.finish_unchecked()
    }
}

// SPDX-License-Identifier: MPL-2.0
//! The typed edges of RFC 4, and how to follow them.
//!
//! Every edge has an upper and a lower end, whichever way it was written: a rack is above its nodes both by
//! "contains" and by "in". The edges that build a node's shape are implied by the shape, and are not stored.

use std::sync::Arc;

use ferroflux_format::Idset;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{Graph, Place, VertexId};

/// The subsystem of "has-a" relationships. It is a forest.
pub const CONTAINMENT: &str = "containment";

/// Relationships whose source is below their target.
const UPWARD: &[&str] = &[
    "in",
    "contained_in",
    "contained_by",
    "part_of",
    "member_of",
    "child_of",
    "conduit_of",
    "channel_of",
    "drawn",
    "drawn_from",
    "draws_from",
    "supplied_by",
    "fed_by",
    "flows_up",
    "connected_up",
];

/// The meaning of an edge.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Relation {
    /// The subsystem that the edge belongs to.
    pub subsystem: Arc<str>,
    /// The relationship of the source to the target, such as `contains`.
    pub relationship: Arc<str>,
    upward: bool,
    /// Other keys of the edge's `metadata`.
    pub(crate) metadata: Map<String, Value>,
    /// Other keys beside `source`, `target` and `metadata`.
    pub(crate) outer: Map<String, Value>,
}

impl Relation {
    /// A relationship within a subsystem.
    pub fn new(subsystem: &str, relationship: &str) -> Self {
        Self {
            subsystem: subsystem.into(),
            relationship: relationship.into(),
            upward: UPWARD.contains(&relationship.to_ascii_lowercase().replace(['-', ' '], "_").as_str()),
            metadata: Map::new(),
            outer: Map::new(),
        }
    }

    /// The plain "contains" of the containment subsystem.
    pub fn contains() -> Self {
        Self::new(CONTAINMENT, "contains")
    }

    /// Whether the source is below the target, as with "in" and "conduit_of".
    pub fn is_upward(&self) -> bool {
        self.upward
    }

    /// Whether this belongs to the containment subsystem.
    pub fn is_containment(&self) -> bool {
        &*self.subsystem == CONTAINMENT
    }
}

/// An edge between two vertices.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Edge {
    /// The container or supplier.
    pub upper: Place,
    /// The vertex that it contains or supplies.
    pub lower: Place,
    /// The meaning of the edge. If that is upward, the edge's source is `lower`.
    pub relation: Arc<Relation>,
}

impl Graph {
    /// All edges but those that shapes imply, in order of their lower ends.
    pub fn edges(&self) -> &[Edge] {
        &self.edges
    }

    /// The stored edges whose lower end is `place`.
    pub fn edges_above(&self, place: Place) -> &[Edge] {
        let from = &self.edges[self.edges.partition_point(|edge| edge.lower < place)..];
        &from[..from.iter().take_while(|edge| edge.lower == place).count()]
    }

    /// The stored edges whose upper end is `place`.
    pub fn edges_below(&self, place: Place) -> impl Iterator<Item = &Edge> {
        let first = self
            .by_upper
            .partition_point(|&index| self.edges[index as usize].upper < place);
        self.by_upper[first..]
            .iter()
            .map(|&index| &self.edges[index as usize])
            .take_while(move |edge| edge.upper == place)
    }

    /// The vertices directly above `place` in a subsystem, each once.
    pub fn parents<'a>(&'a self, place: Place, subsystem: &'a str) -> impl Iterator<Item = Place> + 'a {
        let container = (subsystem == CONTAINMENT).then(|| self.container(place)).flatten();
        let stored = self
            .edges_above(place)
            .iter()
            .filter(move |edge| &*edge.relation.subsystem == subsystem);
        without_repeats(container.into_iter().chain(stored.map(|edge| edge.upper)))
    }

    /// The vertices directly below `place` in a subsystem, each once.
    pub fn children<'a>(&'a self, place: Place, subsystem: &'a str) -> impl Iterator<Item = Place> + 'a {
        let shape = self.shape_of(place.vertex).filter(|_| subsystem == CONTAINMENT);
        let inside = shape.into_iter().flat_map(move |shape| shape.contents(place.part));
        let stored = self.edges_below(place).filter(move |edge| {
            &*edge.relation.subsystem == subsystem && !(edge.relation.is_containment() && edge.lower.part.is_some())
        });
        inside
            .map(move |part| Place::part(place.vertex, part))
            .chain(without_repeats(stored.map(|edge| edge.lower)))
    }

    /// The vertex that contains `place`.
    pub fn container(&self, place: Place) -> Option<Place> {
        match self.part(place) {
            Some(part) => Some(Place {
                vertex: place.vertex,
                part: part.parent,
            }),
            None => self.vertex(place.vertex).parent.map(Place::from),
        }
    }

    /// The ranks of the nodes at or below `place`, in any subsystem.
    pub fn ranks_below(&self, place: Place) -> Idset {
        let below = |vertex: VertexId| match self.vertex(vertex).node {
            Some(_) => Vec::new(),
            None => self.edges_below(vertex.into()).map(|edge| edge.lower.vertex).collect(),
        };
        let reached = self.reach(std::iter::once(place.vertex), below);
        self.nodes()
            .iter()
            .filter(|(_, node)| reached[node.0 as usize])
            .map(|&(rank, _)| rank)
            .collect()
    }

    /// The names of all subsystems, containment first.
    pub fn subsystems(&self) -> Vec<&str> {
        let others: std::collections::BTreeSet<&str> = self
            .edges
            .iter()
            .map(|edge| &*edge.relation.subsystem)
            .filter(|&name| name != CONTAINMENT)
            .collect();
        std::iter::once(CONTAINMENT).chain(others).collect()
    }

    /// The vertices of a subsystem that have none above them in it. A vertex with no edges at all counts as a root
    /// of the containment subsystem.
    pub fn roots<'a>(&'a self, subsystem: &'a str) -> impl Iterator<Item = Place> + 'a {
        self.vertex_ids().map(Place::from).filter(move |&place| {
            let alone = || self.edges_above(place).is_empty() && self.edges_below(place).next().is_none();
            self.parents(place, subsystem).next().is_none()
                && (self.children(place, subsystem).next().is_some() || (subsystem == CONTAINMENT && alone()))
        })
    }
}

/// An edge and its reverse are next to each other in both orders, so repeats are adjacent.
fn without_repeats(places: impl Iterator<Item = Place>) -> impl Iterator<Item = Place> {
    let mut previous = None;
    places.filter(move |&place| previous.replace(place) != Some(place))
}

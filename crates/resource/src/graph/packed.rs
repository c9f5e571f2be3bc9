// SPDX-License-Identifier: MPL-2.0
//! A graph's serde form as it is stored, by shape, for `#[serde(with = "packed")]`.
//!
//! It carries a large machine from a broker to a command in a hundredth of the size of JGF. It is no stable format.

use std::borrow::Cow;
use std::sync::Arc;

use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::{Map, Value};

use super::identity::PartIdentities;
use super::{Edge, Graph, GraphBuilder, Place, Shape, ShapePart, Vertex};

#[derive(Serialize, Deserialize)]
struct Packed<'a> {
    shapes: Vec<Cow<'a, [ShapePart]>>,
    vertices: Cow<'a, [Vertex]>,
    edges: Cow<'a, [Edge]>,
    extra: Cow<'a, Map<String, Value>>,
}

/// Writes a graph.
pub fn serialize<S: Serializer>(graph: &Graph, serializer: S) -> Result<S::Ok, S::Error> {
    Packed {
        shapes: graph.shapes.iter().map(|shape| shape.parts().into()).collect(),
        vertices: graph.vertices().into(),
        edges: graph.edges().into(),
        extra: Cow::Borrowed(&graph.extra),
    }
    .serialize(serializer)
}

/// Reads a graph.
pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Arc<Graph>, D::Error> {
    let packed = Packed::deserialize(deserializer)?;
    if !packed.is_sound() {
        return Err(D::Error::custom("the graph refers to a vertex or shape that it lacks"));
    }
    let mut builder = GraphBuilder::default();
    let shapes: Vec<_> = packed
        .shapes
        .into_iter()
        .map(|parts| builder.shape(Shape::numbered(parts.into_owned())))
        .collect();
    for mut vertex in packed.vertices.into_owned() {
        if let Some(node) = &mut vertex.node {
            node.shape = shapes[node.shape.0 as usize];
        }
        builder.push(vertex);
    }
    for edge in packed.edges.into_owned() {
        builder.push_edge(edge);
    }
    Ok(Arc::new(Graph {
        extra: packed.extra.into_owned(),
        ..builder.finish().map_err(D::Error::custom)?
    }))
}

impl Packed<'_> {
    /// Whether every index is in range, and every container comes before what it contains.
    fn is_sound(&self) -> bool {
        let parts_of = |vertex: &Vertex| {
            self.shapes
                .get(vertex.node.as_ref()?.shape.0 as usize)
                .map(|parts| parts.len())
        };
        let sound_shape = |parts: &[ShapePart]| {
            parts
                .iter()
                .zip(0..)
                .all(|(part, index)| part.parent.is_none_or(|parent| parent.0 < index))
        };
        let sound_vertex = |(vertex, index): (&Vertex, u32)| {
            vertex.parent.is_none_or(|parent| parent.0 < index)
                && vertex.node.as_ref().is_none_or(|node| match &node.identities {
                    PartIdentities::Counted(_) => parts_of(vertex).is_some(),
                    PartIdentities::Listed(identities) => parts_of(vertex) == Some(identities.len()),
                })
        };
        let exists = |place: Place| {
            let vertex = self.vertices.get(place.vertex.0 as usize);
            vertex.is_some_and(|vertex| place.part.is_none_or(|part| Some(part.0 as usize) < parts_of(vertex)))
        };
        self.shapes.iter().all(|parts| sound_shape(parts))
            && self.vertices.iter().zip(0..).all(sound_vertex)
            && self.edges.iter().all(|edge| exists(edge.upper) && exists(edge.lower))
    }
}

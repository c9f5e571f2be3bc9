// SPDX-License-Identifier: MPL-2.0
//! Adds detail to the nodes of a coarse graph (RFC 4). A nested instance does so for the whole nodes that it was given.

use ferroflux_format::Rank;
use rustc_hash::FxHashMap;

use super::identity::{PartIdentities, VertexIdentity};
use super::{Graph, GraphBuilder, PartId, Place, Shape, ShapePart, TargetFields, Vertex, kind};

fn is_processor(part: &ShapePart) -> bool {
    part.pool.is(kind::CORE) || part.pool.is(kind::GPU)
}

impl Shape {
    /// Whether the shape says nothing of single cores, or of where cores and GPUs are.
    pub fn is_coarse(&self) -> bool {
        let vague = |(part, index): (&ShapePart, u32)| {
            let pooled = part.pool.size > 1 || part.pool.is(kind::GPU);
            !is_processor(part) || pooled && part.parent.is_none() && self.inside(Some(PartId(index))).is_empty()
        };
        self.parts().iter().zip(0..).all(vague)
    }
}

impl Graph {
    /// This graph with the cores and GPUs of coarse nodes replaced by all that is in the shape that `detail` gives.
    /// The other parts of those nodes stay.
    pub fn refine(&self, mut detail: impl FnMut(Rank, &Shape) -> Option<Shape>) -> Self {
        let mut builder = GraphBuilder::numbering_from(self.unused_number());
        let mut moved: FxHashMap<Place, Option<PartId>> = FxHashMap::default();
        for (id, vertex) in self.vertex_ids().zip(self.vertices()) {
            let node = vertex.node.as_ref().map(|node| {
                let shape = self.shape(node.shape);
                let Some(detail) = shape.is_coarse().then(|| detail(node.rank, shape)).flatten() else {
                    return TargetFields {
                        shape: builder.shape(shape.clone()),
                        ..node.clone()
                    };
                };
                let (mut parts, mut identities) = (Vec::new(), Vec::new());
                for (part, old) in shape.parts().iter().zip((0..).map(PartId)) {
                    moved.insert(
                        Place::part(id, old),
                        (!is_processor(part)).then_some(PartId(parts.len() as u32)),
                    );
                    if !is_processor(part) {
                        let parent = part.parent.and_then(|parent| moved[&Place::part(id, parent)]);
                        parts.push(ShapePart { parent, ..part.clone() });
                        identities.push(node.identities.get(old).into_owned());
                    }
                }
                let kept = parts.len() as u32;
                for part in detail.parts() {
                    parts.push(ShapePart {
                        parent: part.parent.map(|parent| PartId(kept + parent.0)),
                        ..part.clone()
                    });
                    identities.push(VertexIdentity::numbered(builder.take_numbers(1)));
                }
                let identities = PartIdentities::Listed(identities.into());
                TargetFields {
                    rank: node.rank,
                    shape: builder.shape(Shape::numbered(parts)),
                    identities,
                }
            });
            builder.push(Vertex { node, ..vertex.clone() });
        }
        self.finish_with_moved_parts(builder, &moved)
    }

    /// Finishes a copy of this graph's vertices with its edges. `moved` has the parts that changed places or went.
    pub(super) fn finish_with_moved_parts(
        &self,
        mut builder: GraphBuilder,
        moved: &FxHashMap<Place, Option<PartId>>,
    ) -> Self {
        let new_place = |place: Place| match moved.get(&place) {
            Some(part) => part.map(|part| Place::part(place.vertex, part)),
            None => Some(place),
        };
        self.copy_edges(&mut builder, new_place);
        Self {
            extra: self.extra.clone(),
            ..builder.finish_unchecked()
        }
    }

    /// Adds to `builder` each edge of this graph whose ends both have a new place.
    pub(super) fn copy_edges(&self, builder: &mut GraphBuilder, new_place: impl Fn(Place) -> Option<Place>) {
        for edge in self.edges() {
            if let Some((upper, lower)) = new_place(edge.upper).zip(new_place(edge.lower)) {
                builder.connect(upper, lower, &edge.relation);
            }
        }
    }
}

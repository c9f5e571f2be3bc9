// SPDX-License-Identifier: MPL-2.0
//! Dividing what a node has beside its cores and GPUs, such as memory, when two resource sets share the node.
//!
//! A set holds the amounts that its graph gives. Where it has no graph of a node, it holds those amounts if it has
//! every core and GPU, and else none of them.

use ferroflux_format::Rank;
use rustc_hash::FxHashMap;

use super::identity::PartIdentities;
use super::{Graph, GraphBuilder, PartId, Place, Pool, Shape, ShapePart, TargetFields, Vertex, kind};
use crate::ResourceSet;

/// Which side of a division is kept.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Keep {
    /// The amounts that the other set holds too.
    Common,
    /// The amounts that the other set does not hold.
    Rest,
}

/// The leaf parts that R does not list, each with a name that identifies it within any node.
fn amounts(shape: &Shape) -> impl Iterator<Item = (usize, &ShapePart, String)> {
    let is_amount = |&(index, part): &(usize, &ShapePart)| {
        !part.pool.is(kind::CORE) && !part.pool.is(kind::GPU) && shape.inside(Some(PartId(index as u32))).is_empty()
    };
    shape.parts().iter().enumerate().filter(is_amount).map(|(index, part)| {
        let trail = std::iter::successors(Some(part), |part| part.parent.map(|parent| shape.part(parent)));
        (
            index,
            part,
            trail.fold(part.pool.unit().to_owned(), |name, part| name + "/" + &part.pool.name()),
        )
    })
}

impl Graph {
    /// This graph of a part of `whole`, with one side of the amounts in each node that `whole` shares with `other`.
    pub(crate) fn divide(self, whole: &ResourceSet, other: &ResourceSet, keep: Keep) -> Self {
        let theirs = other.whole_graph();
        // An allocation also lists the vertices that it only passes through.
        let is_taken = |part: &ShapePart| part.pool.exclusive;
        let is_allocation =
            theirs.is_some_and(|graph| graph.shapes().iter().flat_map(|shape| shape.parts()).any(is_taken));
        let sizes = |rank: Rank, shape: &Shape| {
            let (ours, their_children) = (whole.children(rank)?, other.children(rank)?);
            let their_shape = theirs.and_then(|graph| graph.shape_of(graph.node(rank)?));
            let mut held: FxHashMap<String, u64> = FxHashMap::default();
            for (_, part, name) in their_shape.into_iter().flat_map(amounts) {
                let size = held.entry(name).or_default();
                *size = size.saturating_add(if is_taken(part) || !is_allocation {
                    part.pool.size
                } else {
                    0
                });
            }
            let holds_all = their_shape.is_none()
                && ours.cores.is_subset(&their_children.cores)
                && ours.gpus.is_subset(&their_children.gpus);
            let mut changes = Vec::new();
            for (index, part, name) in amounts(shape) {
                let (size, left) = (part.pool.size, held.entry(name).or_default());
                let common = if holds_all { size } else { size.min(*left) };
                *left = left.saturating_sub(common);
                let kept = if keep == Keep::Common { common } else { size - common };
                changes.extend((kept != size).then_some((index, kept)));
            }
            Some(changes).filter(|changes| !changes.is_empty())
        };
        let changes = self
            .nodes()
            .iter()
            .filter_map(|&(rank, node)| Some((rank, sizes(rank, self.shape_of(node)?)?)));
        let changes: FxHashMap<_, _> = changes.collect();
        if changes.is_empty() {
            self
        } else {
            self.resized(&changes)
        }
    }

    /// Gives parts new sizes. One that has nothing left goes, and so does a container that this empties.
    fn resized(&self, changes: &FxHashMap<Rank, Vec<(usize, u64)>>) -> Self {
        let mut builder = GraphBuilder::numbering_from(self.unused_number());
        let mut moved: FxHashMap<Place, Option<PartId>> = FxHashMap::default();
        for (id, vertex) in self.vertex_ids().zip(self.vertices()) {
            let node = vertex.node.as_ref().map(|node| {
                let shape = self.shape(node.shape);
                let Some(changes) = changes.get(&node.rank) else {
                    return TargetFields {
                        shape: builder.shape(shape.clone()),
                        ..node.clone()
                    };
                };
                let mut old = shape.parts().to_vec();
                let stays = |(part, index): (&ShapePart, u32)| {
                    !part.ids.is_empty() || shape.inside(Some(PartId(index))).is_empty()
                };
                let mut kept: Vec<bool> = old.iter().zip(0..).map(stays).collect();
                for &(index, size) in changes {
                    old[index].pool = Pool {
                        size,
                        ..Pool::clone(&old[index].pool)
                    }
                    .into();
                    kept[index] = size > 0;
                }
                for (index, part) in old.iter().enumerate().rev() {
                    if let Some(PartId(parent)) = part.parent {
                        kept[parent as usize] |= kept[index];
                    }
                }
                let (mut parts, mut identities) = (Vec::new(), Vec::new());
                for ((part, kept), old) in old.into_iter().zip(kept).zip((0..).map(PartId)) {
                    moved.insert(Place::part(id, old), kept.then_some(PartId(parts.len() as u32)));
                    if kept {
                        let parent = part.parent.and_then(|parent| moved[&Place::part(id, parent)]);
                        parts.push(ShapePart { parent, ..part });
                        identities.push(node.identities.get(old).into_owned());
                    }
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
}

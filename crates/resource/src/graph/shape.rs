// SPDX-License-Identifier: MPL-2.0
//! The contents of a node. Nodes that are built alike share one shape.
//!
//! Parts are kept in preorder, so everything inside a part directly follows it. No two parts stand for the same core
//! or GPU of R.

use std::ops::Range;
use std::sync::Arc;

use ferroflux_format::Idset;
use serde::{Deserialize, Serialize};

use super::{Pool, Relation, kind};
use crate::Children;

/// The index of a shape in [`Graph::shapes`](super::Graph::shapes).
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ShapeId(pub u32);

/// The index of a part in [`Shape::parts`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PartId(pub u32);

/// A vertex inside a node.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ShapePart {
    /// Its type, name, size and labels.
    pub pool: Arc<Pool>,
    /// The part that contains it, or none if the node does so directly.
    pub parent: Option<PartId>,
    /// For cores and GPUs, the ids in R that it stands for: as many as its size. Empty for other types.
    pub ids: Idset,
    /// The edge from its container, where that says more than "contains".
    pub(crate) link: Option<Arc<Relation>>,
    /// Whether its JGF said that it has no rank, though its node has one.
    pub(crate) unranked: bool,
}

impl ShapePart {
    /// A part inside `parent`. [`Shape::new`] works out its ids.
    pub fn new(pool: impl Into<Arc<Pool>>, parent: Option<PartId>) -> Self {
        Self {
            pool: pool.into(),
            parent,
            ids: Idset::new(),
            link: None,
            unranked: false,
        }
    }
}

/// The tree of vertices inside a node.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Shape {
    parts: Vec<ShapePart>,
    ends: Vec<u32>,
    children: Children,
}

impl Shape {
    /// Makes a shape of parts that are listed in preorder.
    ///
    /// Cores and GPUs stand for their own ids. If some are pooled, lack an id or repeat one, they count from 0.
    pub fn new(mut parts: Vec<ShapePart>) -> Self {
        number(&mut parts, kind::CORE);
        number(&mut parts, kind::GPU);
        Self::numbered(parts)
    }

    /// Makes a shape of parts in preorder whose ids are already set.
    pub(crate) fn numbered(parts: Vec<ShapePart>) -> Self {
        let mut ends: Vec<u32> = (1..).take(parts.len()).collect();
        for (index, part) in parts.iter().enumerate().rev() {
            if let Some(PartId(parent)) = part.parent {
                ends[parent as usize] = ends[parent as usize].max(ends[index]);
            }
        }
        let ids = |kind| {
            parts
                .iter()
                .filter(|part| part.pool.is(kind))
                .flat_map(|part| part.ids.iter())
                .collect()
        };
        let children = Children {
            cores: ids(kind::CORE),
            gpus: ids(kind::GPU),
        };
        Self { parts, ends, children }
    }

    /// A node that directly holds these cores and GPUs, and this many bytes of memory.
    pub fn flat(children: &Children, memory: u64) -> Self {
        let mut parts = Vec::new();
        push_leaves(&mut parts, None, children, memory, 0);
        Self::new(parts)
    }

    /// All parts, in preorder.
    pub fn parts(&self) -> &[ShapePart] {
        &self.parts
    }

    /// One part.
    pub fn part(&self, part: PartId) -> &ShapePart {
        &self.parts[part.0 as usize]
    }

    /// The indices of all that is inside a part, or inside the node, at any depth.
    pub fn inside(&self, container: Option<PartId>) -> Range<u32> {
        match container {
            Some(PartId(part)) => part + 1..self.ends[part as usize],
            None => 0..self.parts.len() as u32,
        }
    }

    /// The parts directly inside a part, or directly inside the node.
    pub fn contents(&self, container: Option<PartId>) -> impl Iterator<Item = PartId> {
        let Range { start, end } = self.inside(container);
        let within = move |index: u32| (index < end).then_some(PartId(index));
        std::iter::successors(within(start), move |part| within(self.ends[part.0 as usize]))
    }

    /// The cores and GPUs of the whole node, as R lists them.
    pub fn children(&self) -> &Children {
        &self.children
    }
}

/// Appends one part for each core and GPU, and one for the memory if there is a MiB or more.
pub(crate) fn push_leaves(
    parts: &mut Vec<ShapePart>,
    parent: Option<PartId>,
    children: &Children,
    memory: u64,
    memory_id: u32,
) {
    for (kind, ids) in [(kind::CORE, &children.cores), (kind::GPU, &children.gpus)] {
        let kind: Arc<str> = kind.into();
        parts.extend(ids.iter().map(|id| ShapePart {
            ids: Idset::from_iter([id]),
            ..ShapePart::new(Pool::new(kind.clone(), Some(id.into())), parent)
        }));
    }
    if memory >> 20 > 0 {
        let pool = Pool {
            size: memory >> 20,
            unit: Some("MiB".into()),
            ..Pool::new(kind::MEMORY, Some(memory_id.into()))
        };
        parts.push(ShapePart::new(pool, parent));
    }
}

fn number(parts: &mut [ShapePart], kind: &str) {
    let own_id = |part: &ShapePart| {
        part.pool
            .id
            .and_then(|id| u32::try_from(id).ok())
            .filter(|_| part.pool.size == 1)
    };
    let mut seen = Idset::new();
    let distinct = parts
        .iter()
        .filter(|part| part.pool.is(kind))
        .all(|part| own_id(part).is_some_and(|id| seen.insert(id)));
    let mut counter = 0..Children::MAX;
    for part in parts.iter_mut().filter(|part| part.pool.is(kind)) {
        let size = usize::try_from(part.pool.size).unwrap_or(usize::MAX);
        part.ids = if distinct {
            own_id(part).into_iter().collect()
        } else {
            counter.by_ref().take(size).collect()
        };
    }
}

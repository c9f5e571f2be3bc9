// SPDX-License-Identifier: MPL-2.0
//! A graph as a tree of text, in which like vertices share a line.

use std::fmt::{self, Display, Formatter};

use ferroflux_format::{Hostlist, Idset, text};
use rustc_hash::{FxHashMap, FxHashSet};

use super::{UsageMarks, amount, labels_of, size_of};
use crate::Children;
use crate::graph::{CONTAINMENT, Graph, MAX_DEPTH, PartId, Place, ShapeId};

/// The traits that vertices must have in common to share a line, beside their type, size and labels.
#[derive(PartialEq, Eq, Hash)]
enum LineKey<'a> {
    Node {
        shape: ShapeId,
        busy: Option<&'a Children>,
        taken: Vec<u64>,
        notes: Vec<&'a str>,
    },
    Leaf {
        taken: u64,
    },
    Unique(Place),
}

struct TreeDrawing<'a> {
    graph: &'a Graph,
    subsystem: &'a str,
    usage: &'a UsageMarks,
    /// Outside containment a vertex may be below several others. Its own subtree is drawn only once.
    drawn: FxHashSet<Place>,
}

impl Graph {
    /// One subsystem as a tree. Nodes that are built and used alike share their lines, and so do like leaves.
    pub fn tree<'a>(&'a self, subsystem: &'a str, usage: &'a UsageMarks) -> impl Display + 'a {
        fmt::from_fn(move |out| {
            let mut tree = TreeDrawing {
                graph: self,
                subsystem,
                usage,
                drawn: FxHashSet::default(),
            };
            for alike in tree.group(self.roots(subsystem)) {
                tree.write(&alike, "", 0, out)?;
            }
            Ok(())
        })
    }
}

impl<'a> TreeDrawing<'a> {
    fn likeness(&self, place: Place) -> LineKey<'a> {
        let Self { graph, usage, .. } = *self;
        let is_leaf = graph.children(place, self.subsystem).next().is_none();
        match graph
            .vertex(place.vertex)
            .node
            .as_ref()
            .filter(|_| place.part.is_none())
        {
            Some(node) if is_leaf || self.subsystem == CONTAINMENT => {
                let parts = graph
                    .shape(node.shape)
                    .inside(None)
                    .filter(|_| !is_leaf && !usage.pools.is_empty());
                LineKey::Node {
                    shape: node.shape,
                    busy: usage.allocated.children(node.rank).filter(|_| !is_leaf),
                    taken: parts
                        .map(|part| usage.taken(graph, Place::part(place.vertex, PartId(part))))
                        .collect(),
                    notes: usage.notes_on(node.rank).collect(),
                }
            }
            None if is_leaf => LineKey::Leaf {
                taken: usage.taken(graph, place),
            },
            _ => LineKey::Unique(place),
        }
    }

    /// Sorts vertices into those that share a line, in the order of the first of each.
    fn group(&self, places: impl Iterator<Item = Place>) -> Vec<Vec<Place>> {
        let mut positions = FxHashMap::default();
        let mut groups: Vec<Vec<Place>> = Vec::new();
        for place in places {
            let pool = self.graph.pool(place);
            let key = (&pool.kind, size_of(pool), labels_of(pool), self.likeness(place));
            let position = *positions.entry(key).or_insert(groups.len());
            groups.resize_with(groups.len().max(position + 1), Vec::new);
            groups[position].push(place);
        }
        groups
    }

    /// Finishes the line of some like vertices, and draws what is below the first of them.
    fn write(&mut self, alike: &[Place], indent: &str, depth: usize, out: &mut Formatter) -> fmt::Result {
        let names: Hostlist = alike.iter().map(|&place| self.graph.pool(place).name()).collect();
        let line = match self.remarks(alike).join(", ") {
            remarks if remarks.is_empty() => names.to_string(),
            remarks => format!("{names}  ({remarks})"),
        };
        writeln!(out, "{}", text::escape(&line))?;
        if depth > MAX_DEPTH || !self.drawn.insert(alike[0]) {
            return Ok(());
        }
        let below = self.group(self.graph.children(alike[0], self.subsystem));
        for (index, alike) in below.iter().enumerate() {
            let (branch, trunk) = if index + 1 < below.len() {
                ("├─ ", "│  ")
            } else {
                ("└─ ", "   ")
            };
            write!(out, "{indent}{branch}")?;
            self.write(alike, &format!("{indent}{trunk}"), depth + 1, out)?;
        }
        Ok(())
    }

    fn remarks(&self, alike: &[Place]) -> Vec<String> {
        let Self { graph, usage, .. } = *self;
        let (first, pool) = (alike[0], graph.pool(alike[0]));
        let each = if alike.len() > 1 { " each" } else { "" };
        let mut remarks = Vec::from_iter(size_of(pool).map(|size| size + each));
        remarks.extend(labels_of(pool));
        match usage.taken(graph, first) {
            0 => {}
            _ if size_of(pool).is_none() => remarks.push("in use".to_owned()),
            taken => remarks.push(format!("{} in use", amount(pool, taken))),
        }
        match (graph.rank(first), first.part) {
            (Some(rank), None) => remarks.extend(usage.notes_on(rank).map(String::from)),
            (Some(_), Some(_)) => {
                let busy = alike
                    .iter()
                    .fold(Idset::new(), |busy, &place| busy.union(&usage.busy(graph, place)));
                remarks.extend((!busy.is_empty()).then(|| format!("in use: {busy}")));
            }
            (None, _) if usage.allocated.is_empty() || alike.len() > 1 => {}
            (None, _) => {
                let ranks = graph.ranks_below(first);
                let busy = ranks.intersection(usage.allocated.ranks()).len();
                remarks.extend((busy > 0).then(|| format!("{busy} of {} nodes in use", ranks.len())));
            }
        }
        remarks
    }
}

// SPDX-License-Identifier: MPL-2.0
//! Pictures of a graph: a tree for a terminal, and Graphviz's DOT.

use std::fmt::{self, Display, Formatter};

use ferroflux_format::{Hostlist, Idset, Rank, size, text};
use rustc_hash::{FxHashMap, FxHashSet};

use super::{CONTAINMENT, Graph, MAX_DEPTH, Place, Pool, ShapeId, kind};
use crate::{Children, ResourceSet};

/// What a picture shows beside the graph itself.
#[derive(Clone, Debug, Default)]
pub struct Usage {
    /// The cores and GPUs that are in use.
    pub allocated: ResourceSet,
    /// Remarks, each with the ranks that it is about.
    pub notes: Vec<(String, Idset)>,
}

impl Usage {
    fn notes_on(&self, rank: Rank) -> impl Iterator<Item = &str> {
        self.notes.iter().filter(move |(_, ranks)| ranks.contains(rank.0)).map(|(note, _)| note.as_str())
    }

    /// The ids that are in use, of those that a core or GPU vertex stands for.
    fn busy(&self, graph: &Graph, place: Place) -> Idset {
        let held = graph.rank(place).and_then(|rank| self.allocated.children(rank));
        let busy = graph
            .part(place)
            .zip(held)
            .map(|(part, held)| part.ids.intersection(if part.pool.is(kind::CORE) { &held.cores } else { &held.gpus }));
        busy.unwrap_or_default()
    }
}

/// What vertices must have in common to share a line of a tree.
#[derive(PartialEq, Eq, Hash)]
enum Likeness<'a> {
    Node(ShapeId, Option<&'a Children>, Vec<&'a str>),
    Leaf,
    Unique(Place),
}

struct Tree<'a> {
    graph: &'a Graph,
    subsystem: &'a str,
    usage: &'a Usage,
    /// Outside containment a vertex may be below several others. What is below it is drawn once.
    drawn: FxHashSet<Place>,
}

impl Graph {
    /// One subsystem as a tree. Nodes that are built and used alike share their lines, and so do like leaves.
    pub fn tree<'a>(&'a self, subsystem: &'a str, usage: &'a Usage) -> impl Display + 'a {
        fmt::from_fn(move |out| {
            let mut tree = Tree { graph: self, subsystem, usage, drawn: FxHashSet::default() };
            tree.group(self.roots(subsystem)).iter().try_for_each(|alike| tree.write(alike, "", 0, out))
        })
    }

    /// One subsystem, or all, in the DOT language. What is in use is filled.
    pub fn dot<'a>(&'a self, subsystem: Option<&'a str>, usage: &'a Usage) -> impl Display + 'a {
        let subsystems = subsystem.map_or_else(|| self.subsystems(), |only| vec![only]);
        let quoted = |label: &str| format!("\"{}\"", text::escape(label).replace('\\', "\\\\").replace('"', "\\\""));
        fmt::from_fn(move |out| {
            writeln!(out, "digraph resources {{\n  rankdir=LR;\n  node [shape=box];")?;
            for place in self.places() {
                let linked = |name| self.parents(place, name).chain(self.children(place, name)).next().is_some();
                if subsystem.is_some_and(|name| !linked(name)) {
                    continue;
                }
                let (key, pool) = (quoted(&self.key(place)), self.pool(place));
                let notes =
                    self.rank(place).filter(|_| place.part.is_none()).into_iter().flat_map(|rank| usage.notes_on(rank));
                let label: Vec<_> =
                    [pool.name().into_owned()].into_iter().chain(facts(pool)).chain(notes.map(String::from)).collect();
                let style = if usage.busy(self, place).is_empty() { "" } else { ", style=filled" };
                writeln!(out, "  {key} [label={}{style}];", quoted(&label.join(", ")))?;
                for &name in &subsystems {
                    let style = if name == CONTAINMENT {
                        String::new()
                    } else {
                        format!(" [label={}, style=dashed]", quoted(name))
                    };
                    self.parents(place, name)
                        .try_for_each(|above| writeln!(out, "  {} -> {key}{style};", quoted(&self.key(above))))?;
                }
            }
            writeln!(out, "}}")
        })
    }
}

/// What there is to say of a pool beside its name.
fn facts(pool: &Pool) -> Vec<String> {
    let amount = match size::unit(pool.unit()).and_then(|unit| unit.checked_mul(pool.size)) {
        Some(bytes) => Some(size::format(bytes)),
        None if pool.unit.is_some() => Some(format!("{} {}", pool.size, pool.unit())),
        None => (pool.size != 1).then(|| format!("size {}", pool.size)),
    };
    let labels = pool.properties.names().chain(pool.tags.names()).chain(pool.is_down().then_some("down"));
    amount.into_iter().chain(labels.map(String::from)).collect()
}

impl<'a> Tree<'a> {
    fn likeness(&self, place: Place) -> Likeness<'a> {
        let usage = self.usage;
        match self.graph.vertex(place.vertex).node.as_ref().filter(|_| place.part.is_none()) {
            _ if self.graph.children(place, self.subsystem).next().is_some() && self.subsystem != CONTAINMENT => {
                Likeness::Unique(place)
            }
            Some(node) => {
                Likeness::Node(node.shape, usage.allocated.children(node.rank), usage.notes_on(node.rank).collect())
            }
            None if self.graph.children(place, self.subsystem).next().is_none() => Likeness::Leaf,
            None => Likeness::Unique(place),
        }
    }

    /// Sorts vertices into those that share a line, in the order of the first of each.
    fn group(&self, places: impl Iterator<Item = Place>) -> Vec<Vec<Place>> {
        let mut positions = FxHashMap::default();
        let mut groups: Vec<Vec<Place>> = Vec::new();
        for place in places {
            let pool = self.graph.pool(place);
            let position = *positions.entry((&pool.kind, facts(pool), self.likeness(place))).or_insert(groups.len());
            groups.resize_with(groups.len().max(position + 1), Vec::new);
            groups[position].push(place);
        }
        groups
    }

    /// Finishes the line of some like vertices, and draws what is below the first of them.
    fn write(&mut self, alike: &[Place], indent: &str, depth: usize, out: &mut Formatter) -> fmt::Result {
        let first = alike[0];
        let names: Hostlist = alike.iter().map(|&place| self.graph.pool(place).name()).collect();
        let mut remarks = facts(self.graph.pool(first));
        if let Some(amount) = remarks.first_mut().filter(|_| alike.len() > 1 && self.graph.pool(first).size != 1) {
            amount.push_str(" each");
        }
        remarks.extend(self.use_of(alike));
        let remarks = if remarks.is_empty() { String::new() } else { format!("  ({})", remarks.join(", ")) };
        writeln!(out, "{}", text::escape(&format!("{names}{remarks}")))?;
        if depth > MAX_DEPTH || !self.drawn.insert(first) {
            return Ok(());
        }
        let below = self.group(self.graph.children(first, self.subsystem));
        for (index, alike) in below.iter().enumerate() {
            let (branch, trunk) = if index + 1 < below.len() { ("├─ ", "│  ") } else { ("└─ ", "   ") };
            write!(out, "{indent}{branch}")?;
            self.write(alike, &format!("{indent}{trunk}"), depth + 1, out)?;
        }
        Ok(())
    }

    /// How some like vertices are used, in words.
    fn use_of(&self, alike: &[Place]) -> Vec<String> {
        let (first, usage) = (alike[0], self.usage);
        match self.graph.rank(first) {
            Some(rank) if first.part.is_none() => usage.notes_on(rank).map(String::from).collect(),
            Some(_) => {
                let busy: Idset =
                    alike.iter().flat_map(|&place| usage.busy(self.graph, place).iter().collect::<Vec<_>>()).collect();
                (!busy.is_empty()).then(|| format!("in use: {busy}")).into_iter().collect()
            }
            None if usage.allocated.is_empty() || alike.len() > 1 => Vec::new(),
            None => {
                let ranks = self.graph.ranks_below(first);
                let busy = ranks.intersection(usage.allocated.ranks()).len();
                (busy > 0).then(|| format!("{busy} of {} nodes in use", ranks.len())).into_iter().collect()
            }
        }
    }
}

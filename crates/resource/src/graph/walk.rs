// SPDX-License-Identifier: MPL-2.0
//! The walker, filters and accumulator of RFC 4.
//!
//! A walk keeps its state to itself, so a filter may start another walk, in any subsystem, from the vertex at hand.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use rustc_hash::FxHashSet;

use super::{Graph, Place, Pool};

/// The answer of a pruning filter to the walker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Next {
    /// Go on to the vertices beyond this one.
    Descend,
    /// Leave out the vertices beyond this one. The vertex itself is still evaluated.
    Prune,
    /// End the walk at once.
    Stop,
}

/// The vertex that a walk has come to.
#[derive(Clone, Copy, Debug)]
pub struct Visit<'a> {
    /// The graph, for sub-walks.
    pub graph: &'a Graph,
    /// The vertex.
    pub place: Place,
    /// How many edges it is from the start.
    pub depth: usize,
}

impl<'a> Visit<'a> {
    /// The pool of the vertex.
    pub fn pool(&self) -> &'a Pool {
        self.graph.pool(self.place)
    }
}

/// Walks one subsystem depth first. A vertex that several paths lead to is visited once.
///
/// ```
/// use ferroflux_resource::graph::{Accumulator, CONTAINMENT, Next, VertexId, kind};
/// use ferroflux_resource::{Graph, ResourceSet};
///
/// let resources: ResourceSet = serde_json::from_str(
///     r#"{"version": 1, "execution": {"nodelist": ["small,large"], "R_lite": [
///         {"rank": "0", "children": {"core": "0-1"}}, {"rank": "1", "children": {"core": "0-7"}}]}}"#,
/// )?;
/// let graph = Graph::flat(&resources);
/// let mut nodes = Accumulator::default();
/// graph.walker(CONTAINMENT).walk(
///     VertexId(0),
///     |visit| if visit.pool().is(kind::NODE) { Next::Prune } else { Next::Descend },
///     |visit| {
///         if visit.pool().is(kind::NODE) {
///             nodes.push(visit.graph.walker(CONTAINMENT).preorder(visit.place).len(), visit.place);
///         }
///     },
/// );
/// assert_eq!(graph.pool(nodes.best().unwrap()).name(), "large");
/// # Ok::<(), serde_json::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Walker<'a> {
    graph: &'a Graph,
    subsystem: &'a str,
    upwards: bool,
}

impl Graph {
    /// A walker that goes down a subsystem.
    pub fn walker<'a>(&'a self, subsystem: &'a str) -> Walker<'a> {
        Walker {
            graph: self,
            subsystem,
            upwards: false,
        }
    }
}

impl<'a> Walker<'a> {
    /// The walker that goes the other way: from a vertex to what contains or supplies it.
    #[must_use]
    pub fn upwards(self) -> Self {
        Self { upwards: true, ..self }
    }

    /// Walks from `start`. The pruning filter gets each vertex before those beyond it, and the evaluating filter after.
    pub fn walk(
        &self,
        start: impl Into<Place>,
        mut prune: impl FnMut(Visit<'a>) -> Next,
        mut evaluate: impl FnMut(Visit<'a>),
    ) {
        let mut seen = FxHashSet::default();
        // The flag says that the vertex has been entered, and waits to be evaluated.
        let mut pending = vec![(
            Visit {
                graph: self.graph,
                place: start.into(),
                depth: 0,
            },
            false,
        )];
        while let Some((visit, entered)) = pending.pop() {
            if entered {
                evaluate(visit);
            } else if seen.insert(visit.place) {
                pending.push((visit, true));
                match prune(visit) {
                    Next::Stop => return,
                    Next::Prune => {}
                    Next::Descend => {
                        let beyond = self.beyond(visit.place).into_iter().rev();
                        pending.extend(beyond.map(|place| {
                            (
                                Visit {
                                    place,
                                    depth: visit.depth + 1,
                                    ..visit
                                },
                                false,
                            )
                        }));
                    }
                }
            }
        }
    }

    /// `start` and all that is beyond it, each before what it leads to.
    pub fn preorder(&self, start: impl Into<Place>) -> Vec<Place> {
        let mut order = Vec::new();
        let note = |visit: Visit| {
            order.push(visit.place);
            Next::Descend
        };
        self.walk(start, note, |_| {});
        order
    }

    /// `start` and all that is beyond it, each after what it leads to.
    pub fn postorder(&self, start: impl Into<Place>) -> Vec<Place> {
        let mut order = Vec::new();
        self.walk(start, |_| Next::Descend, |visit| order.push(visit.place));
        order
    }

    fn beyond(&self, place: Place) -> Vec<Place> {
        if self.upwards {
            self.graph.parents(place, self.subsystem).collect()
        } else {
            self.graph.children(place, self.subsystem).collect()
        }
    }
}

/// Vertices in descending order of score. Those that tie keep the order in which they came.
#[derive(Clone, Debug)]
pub struct Accumulator<S>(BTreeMap<(Reverse<S>, usize), Place>);

impl<S> Default for Accumulator<S> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<S: Ord> Accumulator<S> {
    /// Adds a vertex.
    pub fn push(&mut self, score: S, place: Place) {
        self.0.insert((Reverse(score), self.0.len()), place);
    }

    /// The vertex with the highest score.
    pub fn best(&self) -> Option<Place> {
        self.0.values().next().copied()
    }

    /// Each score with its vertex, the highest first.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&S, Place)> {
        self.0.iter().map(|((Reverse(score), _), &place)| (score, place))
    }
}

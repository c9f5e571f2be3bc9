// SPDX-License-Identifier: MPL-2.0
//! Turning the staged vertices and edges of a JGF document into a graph stored by shape.
//!
//! A node is a vertex of type `node`, or else the first vertex of the containment tree to carry some rank. A node
//! with no rank gets the lowest that is free.

use std::sync::Arc;

use ferroflux_format::{Idset, Rank};
use serde_json::{Map, Value};

use super::stage::{NONE, StagedGraph, decimal};
use crate::Children;
use crate::graph::identity::{PartIdentities, VertexIdentity};
use crate::graph::{
    CONTAINMENT, Edge, Graph, GraphBuilder, GraphError, MAX_DEPTH, PartId, Place, Relation, Shape, ShapePart,
    TargetFields, Vertex, VertexId, kind,
};

/// A staged edge with its ends resolved to indices of staged vertices.
#[derive(Clone, Copy)]
struct ResolvedEdge {
    upper: u32,
    lower: u32,
    relation: u32,
}

/// The containment forest over the staged vertices. Each list is indexed by vertex.
struct Forest {
    /// The link from the vertex's container.
    link: Vec<u32>,
    first_child: Vec<u32>,
    next_sibling: Vec<u32>,
}

struct Assembly {
    stage: StagedGraph,
    links: Vec<ResolvedEdge>,
    forest: Forest,
    builder: GraphBuilder,
    /// Where each staged vertex went.
    places: Vec<Option<Place>>,
    /// The ranks that belong to a node.
    claimed: Idset,
    /// The ranks that no vertex names, for nodes that have none.
    unused: Idset,
    plain: Relation,
}

pub(super) fn assemble(mut stage: StagedGraph) -> Result<Graph, GraphError> {
    let links = resolve(&mut stage)?;
    number_the_rest(&mut stage);
    let ranks = |only_nodes: bool| -> Idset {
        let vertices = stage
            .vertices
            .iter()
            .filter(|vertex| !only_nodes || vertex.pool.is(kind::NODE));
        let mut ranks: Vec<u32> = vertices.filter_map(|vertex| u32::try_from(vertex.rank?).ok()).collect();
        ranks.dedup();
        ranks.into_iter().collect()
    };
    let mut assembly = Assembly {
        forest: Forest::new(&stage, &links)?,
        places: vec![None; stage.vertices.len()],
        claimed: ranks(true),
        unused: Idset::below(1 << 31).difference(&ranks(false)),
        builder: GraphBuilder::default(),
        plain: Relation::contains(),
        links,
        stage,
    };
    // Lone vertices go last, so that a power pool can't claim the rank of the node that it feeds.
    for lone in [false, true] {
        for root in 0..assembly.places.len() {
            if assembly.forest.link[root] == NONE && (assembly.forest.first_child[root] == NONE) == lone {
                assembly.add_vertex(root as u32, None, 1)?;
            }
        }
    }
    assembly.finish()
}

fn resolve(stage: &mut StagedGraph) -> Result<Vec<ResolvedEdge>, GraphError> {
    let keys = std::mem::take(&mut stage.keys);
    let edges = std::mem::take(&mut stage.edges).into_iter().enumerate();
    edges
        .map(|(index, edge)| {
            let (source, target) = (keys.resolve(edge.source, index)?, keys.resolve(edge.target, index)?);
            let upward = stage.relations[edge.relation as usize].is_upward();
            let (upper, lower) = if upward { (target, source) } else { (source, target) };
            Ok(ResolvedEdge {
                upper,
                lower,
                relation: edge.relation,
            })
        })
        .collect()
}

/// Numbers the vertices whose JGF gave no number, from above any that is in use.
fn number_the_rest(stage: &mut StagedGraph) {
    if stage.vertices.iter().all(|vertex| vertex.numbered) {
        return;
    }
    let used = stage
        .vertices
        .iter()
        .filter(|vertex| vertex.numbered)
        .map(|vertex| &vertex.identity);
    let highest = used
        .map(|identity| identity.number.max(decimal(&identity.key()).unwrap_or(0)))
        .max();
    let unnumbered = stage.vertices.iter_mut().filter(|vertex| !vertex.numbered);
    for (vertex, number) in unnumbered.zip(highest.map_or(0, |highest| highest + 1)..) {
        vertex.identity.number = number;
    }
}

fn key(stage: &StagedGraph, vertex: u32) -> String {
    stage.vertices[vertex as usize].identity.key().into_owned()
}

impl Forest {
    fn new(stage: &StagedGraph, links: &[ResolvedEdge]) -> Result<Self, GraphError> {
        let empty = vec![NONE; stage.vertices.len()];
        let mut forest = Self {
            link: empty.clone(),
            first_child: empty.clone(),
            next_sibling: empty,
        };
        let relation = |link: &ResolvedEdge| &stage.relations[link.relation as usize];
        for (index, link) in links
            .iter()
            .enumerate()
            .filter(|(_, link)| relation(link).is_containment())
        {
            let chosen = &mut forest.link[link.lower as usize];
            match links.get(*chosen as usize) {
                Some(first) if first.upper != link.upper => {
                    return Err(second_container(stage, links, &forest.link, *link, first.upper));
                }
                Some(first) if !relation(first).is_upward() || relation(link).is_upward() => {}
                _ => *chosen = index as u32,
            }
        }
        for vertex in (0..stage.vertices.len()).rev() {
            if let Some(link) = links.get(forest.link[vertex] as usize) {
                forest.next_sibling[vertex] =
                    std::mem::replace(&mut forest.first_child[link.upper as usize], vertex as u32);
            }
        }
        Ok(forest)
    }

    fn children(&self, vertex: u32) -> Vec<u32> {
        let present = |index: u32| (index != NONE).then_some(index);
        let first = present(self.first_child[vertex as usize]);
        std::iter::successors(first, |&child| present(self.next_sibling[child as usize])).collect()
    }
}

/// The error for a link to a vertex that is already inside `first`.
fn second_container(
    stage: &StagedGraph,
    links: &[ResolvedEdge],
    chosen: &[u32],
    link: ResolvedEdge,
    first: u32,
) -> GraphError {
    let above = std::iter::successors(Some(link.upper), |&vertex| {
        Some(links.get(chosen[vertex as usize] as usize)?.upper)
    });
    if above.take(chosen.len()).any(|vertex| vertex == link.lower) {
        GraphError::Cycle(key(stage, link.lower))
    } else {
        GraphError::TwoContainers(key(stage, link.lower), key(stage, first), key(stage, link.upper))
    }
}

/// The parts of the node that is being put together.
struct Inside {
    node: VertexId,
    rank: Option<u32>,
    parts: Vec<ShapePart>,
    identities: Vec<VertexIdentity>,
}

impl Assembly {
    fn add_vertex(&mut self, staged: u32, parent: Option<VertexId>, depth: usize) -> Result<(), GraphError> {
        self.check_depth(staged, depth)?;
        let id = VertexId(self.builder.len());
        self.places[staged as usize] = Some(id.into());
        let vertex = &self.stage.vertices[staged as usize];
        let (pool, rank) = (
            vertex.pool.clone(),
            vertex.rank.and_then(|rank| u32::try_from(rank).ok()),
        );
        let is_node = pool.is(kind::NODE) || rank.is_some_and(|rank| self.claimed.insert(rank));
        let node = if is_node {
            Some(self.node(staged, id, rank, depth)?)
        } else {
            None
        };
        let mut identity = self.take_identity(staged, true);
        if let (Some(rank), false) = (rank, is_node) {
            keep_rank(&mut identity, rank);
        }
        self.builder.push(Vertex {
            pool,
            parent,
            node,
            identity,
        });
        if is_node {
            return Ok(());
        }
        for child in self.forest.children(staged) {
            self.add_vertex(child, Some(id), depth + 1)?;
        }
        Ok(())
    }

    fn node(&mut self, staged: u32, id: VertexId, rank: Option<u32>, depth: usize) -> Result<TargetFields, GraphError> {
        let mut inside = Inside {
            node: id,
            rank,
            parts: Vec::new(),
            identities: Vec::new(),
        };
        self.add_parts(staged, None, &mut inside, depth + 1)?;
        for kind in [kind::CORE, kind::GPU] {
            let pools = inside.parts.iter().map(|part| &part.pool).filter(|pool| pool.is(kind));
            let too_high = pools.clone().any(|pool| pool.id >= Some(Children::MAX.into()));
            if too_high || pools.fold(0, |total: u64, pool| total.saturating_add(pool.size)) > Children::MAX.into() {
                return Err(GraphError::TooManyChildren(
                    self.stage.vertices[staged as usize].pool.name().into_owned(),
                ));
            }
        }
        let rank = rank.or(self.unused.first()).unwrap_or_default();
        self.unused.remove(rank);
        let shape = self.builder.shape(Shape::new(inside.parts));
        Ok(TargetFields {
            rank: Rank(rank),
            shape,
            identities: PartIdentities::Listed(inside.identities.into()),
        })
    }

    /// Adds all that is inside the staged vertex `container`, which became the part `parent` or the node itself.
    fn add_parts(
        &mut self,
        container: u32,
        parent: Option<PartId>,
        inside: &mut Inside,
        depth: usize,
    ) -> Result<(), GraphError> {
        if self.forest.first_child[container as usize] == NONE {
            return Ok(());
        }
        let container_path = self.stage.given_path(container).map(|path| path.into_owned());
        for staged in self.forest.children(container) {
            self.check_depth(staged, depth)?;
            let vertex = &self.stage.vertices[staged as usize];
            let rank = vertex.rank.and_then(|rank| u32::try_from(rank).ok());
            if vertex.pool.is(kind::NODE) || rank.zip(inside.rank).is_some_and(|(own, nodes)| own != nodes) {
                return Err(GraphError::NestedNode(key(&self.stage, staged)));
            }
            let follows_from_edges = vertex.path.is_none_or(|path| {
                let (directory, leaf) = self.stage.words.pieces(path);
                Some(directory) == container_path.as_deref() && leaf.strip_prefix('/') == Some(&*vertex.pool.name())
            });
            let relation =
                &self.stage.relations[self.links[self.forest.link[staged as usize] as usize].relation as usize];
            let id = PartId(inside.parts.len() as u32);
            inside.parts.push(ShapePart {
                link: (**relation != self.plain).then(|| relation.clone()),
                unranked: vertex.rank.is_some_and(i32::is_negative),
                ..ShapePart::new(vertex.pool.clone(), parent)
            });
            inside.identities.push(VertexIdentity::default());
            self.places[staged as usize] = Some(Place::part(inside.node, id));
            self.add_parts(staged, Some(id), inside, depth + 1)?;
            inside.identities[id.0 as usize] = self.take_identity(staged, !follows_from_edges);
        }
        Ok(())
    }

    fn check_depth(&self, staged: u32, depth: usize) -> Result<(), GraphError> {
        if depth > MAX_DEPTH {
            Err(GraphError::TooDeep(key(&self.stage, staged)))
        } else {
            Ok(())
        }
    }

    fn take_identity(&mut self, staged: u32, with_path: bool) -> VertexIdentity {
        let vertex = &mut self.stage.vertices[staged as usize];
        let mut identity = std::mem::take(&mut vertex.identity);
        if let Some(path) = vertex.path.filter(|_| with_path) {
            let paths = vec![(self.stage.words.share(CONTAINMENT), self.stage.words.join(path))];
            identity.rare_fields.get_or_insert_default().paths = Some(paths);
        }
        identity
    }

    fn finish(mut self) -> Result<Graph, GraphError> {
        for (index, link) in self.links.iter().enumerate() {
            let (Some(upper), Some(lower)) = (self.places[link.upper as usize], self.places[link.lower as usize])
            else {
                return Err(self.cycle());
            };
            if lower.part.is_none() || self.forest.link[link.lower as usize] as usize != index {
                let relation = Arc::clone(&self.stage.relations[link.relation as usize]);
                self.builder.push_edge(Edge { upper, lower, relation });
            }
        }
        let mut graph = self.builder.finish()?;
        graph.extra = self.stage.extra;
        Ok(graph)
    }

    /// A vertex that no root leads to is in or below a cycle, and going up from it for long enough ends in the cycle.
    fn cycle(&self) -> GraphError {
        let lost = self.places.iter().position(Option::is_none).unwrap_or_default() as u32;
        let above = |&vertex: &u32| Some(self.links.get(self.forest.link[vertex as usize] as usize)?.upper);
        let in_cycle = std::iter::successors(Some(lost), above)
            .nth(self.places.len())
            .unwrap_or(lost);
        GraphError::Cycle(key(&self.stage, in_cycle))
    }
}

/// Keeps the rank of a vertex that is not a node, to be written back.
fn keep_rank(identity: &mut VertexIdentity, rank: u32) {
    let rare_fields = identity.rare_fields.get_or_insert_default();
    let mut metadata: Map<String, Value> = rare_fields.metadata();
    metadata.insert("rank".to_owned(), rank.into());
    rare_fields.metadata = Some(Value::Object(metadata).to_string().into());
}

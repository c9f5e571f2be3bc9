// SPDX-License-Identifier: MPL-2.0
//! Keeping a graph in step with the `R_lite` beside it (RFC 20, 40).
//!
//! `R_lite` decides which nodes, cores and GPUs there are. Nodes are tied to it by host name, because
//! ranks change from one instance to the next.

use std::sync::Arc;

use ferroflux_format::{Idset, Rank};
use rustc_hash::FxHashMap;

use super::identity::{PartIdentities, VertexIdentity};
use super::shape::push_leaves;
use super::{
    CONTAINMENT, Graph, GraphBuilder, GraphError, PartId, Place, Pool, Shape, ShapeId, ShapePart, TargetFields, Vertex,
    VertexId, kind,
};
use crate::{Children, ResourceSet};

/// A shape fitted to other cores and GPUs, and for each of its parts the one that it was before.
struct Refit {
    shape: ShapeId,
    origins: Vec<Option<PartId>>,
    /// Whether no part has come or gone.
    same_parts: bool,
}

impl Refit {
    /// The identities of the parts of `node` once it is refitted. New parts get new numbers.
    fn identities(&self, node: &TargetFields, builder: &mut GraphBuilder) -> PartIdentities {
        if self.same_parts {
            return node.identities.clone();
        }
        let identities = self.origins.iter().map(|origin| match origin {
            Some(part) => node.identities.get(*part).into_owned(),
            None => VertexIdentity::numbered(builder.take_numbers(1)),
        });
        PartIdentities::Listed(identities.collect())
    }
}

impl Graph {
    /// The `execution` part of R for this graph: its nodes with their cores, GPUs and plain properties.
    pub fn execution(&self) -> ResourceSet {
        let mut builder = ResourceSet::builder();
        for &(rank, id) in self.nodes() {
            if let Some(shape) = self.shape_of(id) {
                builder.add(rank, &self.vertex(id).pool.name(), shape.children());
            }
        }
        let mut resources = builder.finish();
        self.export_properties(&mut resources);
        resources
    }

    /// Gives the ranks of `resources` the properties that their nodes have here, where R can express them: those
    /// with no value and a valid name.
    pub fn export_properties(&self, resources: &mut ResourceSet) {
        let mut holders: FxHashMap<&str, Idset> = FxHashMap::default();
        for &(rank, id) in self.nodes() {
            let properties = &self.vertex(id).pool.properties;
            for name in properties
                .names()
                .filter(|name| properties.get(name).is_none_or(|value| value == ""))
            {
                holders.entry(name).or_default().insert(rank.0);
            }
        }
        for (name, ranks) in holders
            .into_iter()
            .filter(|(name, _)| crate::check_property(name).is_ok())
        {
            resources.adopt_property(name, &ranks);
        }
    }

    /// This graph with exactly the ranks, cores and GPUs of `resources`, each of whose ranks must have a node here.
    pub fn fit(self: &Arc<Self>, resources: &ResourceSet) -> Result<Arc<Self>, GraphError> {
        let ranks = self.tie(resources);
        let mut unchanged = self.nodes().len() == resources.node_count();
        let nodes: FxHashMap<Rank, VertexId> = ranks.iter().map(|(&node, &rank)| (rank, node)).collect();
        for target in resources.targets() {
            let Some(&node) = nodes.get(&target.rank) else {
                return Err(GraphError::MissingNode {
                    host: target.host.unwrap_or_default(),
                    rank: target.rank.0,
                });
            };
            unchanged &= self.rank(node.into()) == Some(target.rank)
                && self
                    .shape_of(node)
                    .is_some_and(|shape| shape.children() == target.children)
                && target.host.is_none_or(|host| host == self.vertex(node).pool.name());
        }
        Ok(if unchanged {
            self.clone()
        } else {
            Arc::new(self.follow(resources, resources, Some))
        })
    }

    /// The rank in `resources` of each node that has one: by host name, or else by the rank that it has here.
    fn tie(&self, resources: &ResourceSet) -> FxHashMap<VertexId, Rank> {
        let mut by_name: FxHashMap<_, Vec<VertexId>> = FxHashMap::default();
        for &(_, node) in self.nodes().iter().rev() {
            by_name.entry(self.vertex(node).pool.name()).or_default().push(node);
        }
        let targets: Vec<_> = resources
            .targets()
            .map(|target| (target.rank, target.host.unwrap_or_default()))
            .collect();
        let same_name = |(rank, host): &(Rank, String)| {
            self.node(*rank)
                .is_some_and(|node| self.vertex(node).pool.name() == *host)
        };
        let by_rank =
            targets.iter().all(same_name) || !targets.iter().any(|(_, host)| by_name.contains_key(host.as_str()));
        let mut node = |rank, host: &str| {
            if by_rank {
                self.node(rank)
            } else {
                by_name.get_mut(host)?.pop()
            }
        };
        targets
            .iter()
            .filter_map(|(rank, host)| Some((node(*rank, host)?, *rank)))
            .collect()
    }

    /// The graph of `after`, given that this is the graph of `before` and that `moved` gives each rank's new number.
    pub(crate) fn follow(
        &self,
        before: &ResourceSet,
        after: &ResourceSet,
        moved: impl Fn(Rank) -> Option<Rank>,
    ) -> Self {
        self.follow_keeping(before, after, moved, &[])
    }

    /// The pools above the nodes of which this allocation has taken an amount, but for those that hang from a node.
    pub(crate) fn pools_taken(&self) -> Vec<VertexId> {
        let is_node = |id: VertexId| self.vertex(id).node.is_some();
        let is_taken = |&id: &VertexId| {
            self.vertex(id).pool.exclusive
                && !is_node(id)
                && self.edges_below(id.into()).next().is_none()
                && !self
                    .edges_above(id.into())
                    .iter()
                    .any(|edge| is_node(edge.upper.vertex))
        };
        self.vertex_ids().filter(is_taken).collect()
    }

    /// As [`Self::follow`], but `pools` and what is above them stay even if all the nodes that they serve go.
    pub(crate) fn follow_keeping(
        &self,
        before: &ResourceSet,
        after: &ResourceSet,
        moved: impl Fn(Rank) -> Option<Rank>,
        pools: &[VertexId],
    ) -> Self {
        let old_children: FxHashMap<Rank, &Children> = before.children_by_rank().collect();
        let mut targets: FxHashMap<_, _> = after.targets().map(|target| (target.rank, target)).collect();
        let mut staying = FxHashMap::default();
        for (node, rank) in self.tie(before) {
            staying.extend(
                moved(rank)
                    .and_then(|new| targets.remove(&new))
                    .map(|target| (node, (old_children[&rank], target))),
            );
        }
        let kept = self.survivors(|node| staying.contains_key(&node), pools);

        let mut builder = GraphBuilder::numbering_from(self.unused_number());
        let mut refits = FxHashMap::default();
        let mut new_ids: Vec<Option<VertexId>> = vec![None; kept.len()];
        let mut refit_of = FxHashMap::default();
        for id in self.vertex_ids().filter(|id| kept[id.0 as usize]) {
            let Vertex {
                pool,
                parent,
                node,
                identity,
            } = self.vertex(id);
            let mut pool = pool.clone();
            let node = node.as_ref().zip(staying.remove(&id)).map(|(node, (old, target))| {
                let refit: &Arc<Refit> = refits
                    .entry((node.shape, old, target.children))
                    .or_insert_with(|| Arc::new(refit(self.shape(node.shape), [old, target.children], &mut builder)));
                refit_of.insert(id, refit.clone());
                if let Some(host) = target.host.filter(|host| *host != pool.name()) {
                    Arc::make_mut(&mut pool).name = Some(host.into());
                }
                TargetFields {
                    rank: target.rank,
                    shape: refit.shape,
                    identities: refit.identities(node, &mut builder),
                }
            });
            let parent = parent.and_then(|parent| new_ids[parent.0 as usize]);
            new_ids[id.0 as usize] = Some(builder.push(Vertex {
                pool,
                parent,
                node,
                identity: identity.clone(),
            }));
        }
        let new_place = |place: Place| {
            let vertex = new_ids[place.vertex.0 as usize]?;
            let Some(old) = place.part else {
                return Some(vertex.into());
            };
            let part = refit_of
                .get(&place.vertex)?
                .origins
                .iter()
                .position(|&origin| origin == Some(old))?;
            Some(Place::part(vertex, PartId(part as u32)))
        };
        self.copy_edges(&mut builder, new_place);
        let root = self
            .roots(CONTAINMENT)
            .filter(|&root| self.rank(root).is_none())
            .find_map(new_place);
        for target in after.targets().filter(|target| targets.contains_key(&target.rank)) {
            let shape = builder.shape(Shape::flat(target.children, 0));
            let pool = Pool {
                name: target.host.map(Arc::from),
                ..Pool::new(kind::NODE, Some(target.rank.0.into()))
            };
            builder.node(pool, root.map(|root| root.vertex), target.rank, shape);
        }
        Self {
            extra: self.extra.clone(),
            ..builder.finish_unchecked()
        }
    }

    /// Which vertices are left when some nodes go. A vertex that served only those nodes goes too, with its subtree.
    fn survivors(&self, stays: impl Fn(VertexId) -> bool, pools: &[VertexId]) -> Vec<bool> {
        let nodes = || self.nodes().iter().map(|&(_, node)| node);
        let served = self.reach(nodes(), |id| {
            self.edges_above(id.into())
                .iter()
                .map(|edge| edge.upper.vertex)
                .collect()
        });
        let above = |id: VertexId| {
            let uppers = self.edges_above(id.into()).iter().map(|edge| edge.upper.vertex);
            uppers.filter(|&upper| self.vertex(upper).node.is_none()).collect()
        };
        let serving = self.reach(nodes().filter(|&node| stays(node)).chain(pools.iter().copied()), above);
        let loose = |id: VertexId| !served[id.0 as usize] && self.edges_above(id.into()).is_empty();
        self.reach(
            self.vertex_ids().filter(|&id| serving[id.0 as usize] || loose(id)),
            |id| {
                let lowers = self.edges_below(id.into()).map(|edge| edge.lower.vertex);
                lowers
                    .filter(|&lower| {
                        !served[lower.0 as usize] && self.vertex(lower).parent.is_none_or(|parent| parent == id)
                    })
                    .collect()
            },
        )
    }

    /// Marks the vertices that can be reached from `start` by `next`.
    pub(super) fn reach(
        &self,
        start: impl Iterator<Item = VertexId>,
        next: impl Fn(VertexId) -> Vec<VertexId>,
    ) -> Vec<bool> {
        let mut reached = vec![false; self.vertices().len()];
        let mut pending: Vec<VertexId> = start.collect();
        while let Some(id) = pending.pop() {
            if !std::mem::replace(&mut reached[id.0 as usize], true) {
                pending.extend(next(id));
            }
        }
        reached
    }
}

/// Fits a shape to each of `steps` in turn.
fn refit(shape: &Shape, steps: [&Children; 2], builder: &mut GraphBuilder) -> Refit {
    let mut parts = shape.parts().to_vec();
    let mut has = shape.children();
    for wanted in steps {
        let missing = Children {
            cores: fit_ids(&mut parts, kind::CORE, &has.cores, &wanted.cores),
            gpus: fit_ids(&mut parts, kind::GPU, &has.gpus, &wanted.gpus),
        };
        push_leaves(&mut parts, None, &missing, 0, 0);
        has = wanted;
    }
    // A part is removed if it stood for cores or GPUs and has none left, or if all of its contents were removed.
    let mut kept = vec![false; parts.len()];
    for (index, part) in parts.iter().enumerate().rev() {
        let counted = part.pool.is(kind::CORE) || part.pool.is(kind::GPU);
        let leaf = index >= shape.parts().len() || shape.inside(Some(PartId(index as u32))).is_empty();
        kept[index] = if counted {
            !part.ids.is_empty()
        } else {
            leaf || kept[index]
        };
        if let Some(parent) = part.parent.filter(|_| kept[index]) {
            kept[parent.0 as usize] = true;
        }
    }
    let (mut new_ids, mut fitted, mut origins) = (vec![None; parts.len()], Vec::new(), Vec::new());
    for (index, part) in parts.into_iter().enumerate() {
        let parent = part.parent.map(|parent| new_ids[parent.0 as usize]);
        if kept[index] && parent != Some(None) {
            new_ids[index] = Some(PartId(fitted.len() as u32));
            fitted.push(ShapePart {
                parent: parent.flatten(),
                ..part
            });
            origins.push((index < shape.parts().len()).then_some(PartId(index as u32)));
        }
    }
    let same_parts = origins.len() == shape.parts().len() && origins.iter().all(Option::is_some);
    Refit {
        shape: builder.shape(Shape::numbered(fitted)),
        origins,
        same_parts,
    }
}

/// Makes the parts of one kind stand for `wanted` and not `has`, and returns the ids that no part stands for.
///
/// If the two are as many, they are the same resources under other numbers.
fn fit_ids(parts: &mut [ShapePart], kind: &str, has: &Idset, wanted: &Idset) -> Idset {
    let renumbering = has.len() == wanted.len();
    for part in parts.iter_mut().filter(|part| has != wanted && part.pool.is(kind)) {
        let own_id = part.pool.size == 1 && part.pool.id == part.ids.first().map(i64::from);
        part.ids = if renumbering {
            part.ids.iter().filter_map(|id| wanted.nth(has.position(id)?)).collect()
        } else {
            part.ids.intersection(wanted)
        };
        let pool = Arc::make_mut(&mut part.pool);
        pool.size = part.ids.len() as u64;
        pool.id = part.ids.first().filter(|_| own_id).map(i64::from).or(pool.id);
    }
    if renumbering {
        Idset::new()
    } else {
        wanted.difference(has)
    }
}

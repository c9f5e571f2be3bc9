// SPDX-License-Identifier: MPL-2.0
//! Writing a grant as R (RFC 20), with its subgraph (RFC 40).

use std::collections::BTreeMap;
use std::sync::Arc;

use ferroflux_format::Idset;
use ferroflux_resource::graph::{NodeSelection, PartId, Place, VertexId};
use ferroflux_resource::{Children, GpuFraction, GpuFractions, Group, ResourceSet, Selection};

use super::{Grant, slots};
use crate::MatchFormat;
use crate::bits::Span;
use crate::free_cells::Take;
use crate::free_resources::ResourceClaim;
use crate::machine::{CellLayout, Machine};
use crate::pattern::Pattern;
use crate::site::Site;

/// The R of a grant, without its times.
pub(crate) fn render(site: &Site, pattern: &Pattern, grant: &Grant, format: MatchFormat) -> ResourceSet {
    let mut resources = summarize(site, grant.listed());
    // Where nodes are exclusive, a job is given the rest of each, with the node's own cell. It then has its GPUs alone.
    let is_own_cell = |claim| matches!(claim, ResourceClaim::Inside { take: Take::Cells(span), .. } if span.members().next() == Some(0));
    if !resources.gpu_fractions.is_empty() && grant.listed().any(is_own_cell) {
        resources.gpu_fractions.clear();
    }
    resources.nslots = u32::try_from(pattern.slot_count()).ok().filter(|&slots| slots > 0);
    resources.slots = slots::itemize(&site.machine, pattern, grant, &resources);
    // Only a graph can say which nodes are held as a whole, if not all are.
    let needs_graph = !pattern.plain || (pattern.whole_nodes > 0 && !pattern.has_only_whole_nodes());
    if needs_graph || format == MatchFormat::Graph || (format == MatchFormat::Auto && site.has_graph) {
        let subgraph = site.machine.graph.subgraph(&select(&site.machine, grant.listed()));
        resources.scheduling = Some(Arc::new(subgraph.into()));
    }
    resources
}

/// The ranks, hosts, cores, GPUs and properties of some claims.
pub(crate) fn summarize(site: &Site, claims: impl Iterator<Item = ResourceClaim>) -> ResourceSet {
    let (groups, fractions) = groups_and_fractions(&site.machine, claims);
    let ranks = groups.iter().flat_map(|group| group.ranks.ranges()).collect();
    let mut resources =
        ResourceSet::new(groups, site.inventory.hosts_of(&ranks)).expect("claims are a part of the inventory");
    resources.inherit_properties(site.inventory.properties());
    resources.gpu_fractions = sum_by_gpu(&site.machine, &fractions);
    resources
}

/// A claimed fraction, after the node and the cell of its GPU.
type PlacedFraction = (u32, u32, GpuFraction);

/// Adds up the fractions of each GPU.
fn sum_by_gpu(machine: &Machine, fractions: &[PlacedFraction]) -> GpuFractions {
    let mut parts = BTreeMap::new();
    for &(node, cell, fraction) in fractions {
        if let Some(id) = machine.layout_of(node).cell(cell).id {
            *parts.entry((machine.node(node).rank, id)).or_default() += fraction.parts();
        }
    }
    let sum = |(gpu, parts)| Some((gpu, GpuFraction::from_parts(parts)?));
    parts.into_iter().filter_map(sum).collect()
}

/// The cores and GPUs of some claims, with each rank in one group.
pub(super) fn groups(machine: &Machine, claims: impl Iterator<Item = ResourceClaim>) -> Vec<Group> {
    groups_and_fractions(machine, claims).0
}

/// [`groups`], and the claims that are fractions of a GPU.
fn groups_and_fractions(
    machine: &Machine,
    claims: impl Iterator<Item = ResourceClaim>,
) -> (Vec<Group>, Vec<PlacedFraction>) {
    let mut fractions = Vec::new();
    let mut whole: BTreeMap<usize, Idset> = BTreeMap::new();
    let mut partial: BTreeMap<u32, Children> = BTreeMap::new();
    for claim in claims {
        match claim {
            ResourceClaim::Nodes(span) => {
                for (model, nodes) in machine.by_model(span) {
                    machine.add_ranks(nodes, whole.entry(model).or_default());
                }
            }
            ResourceClaim::Inside { node, take } => {
                let children = partial.entry(node).or_default();
                match take {
                    Take::Cells(span) => machine.layout_of(node).list(span.members(), children),
                    Take::Fraction(cell, fraction) => {
                        machine.layout_of(node).list([cell].into_iter(), children);
                        fractions.push((node, cell, fraction));
                    }
                    Take::Share(cell) => machine.layout_of(node).list([cell].into_iter(), children),
                    Take::Amount { .. } | Take::Visit(_) => {}
                }
            }
            ResourceClaim::Above(_) => {}
        }
    }
    let whole = whole.into_iter().map(|(model, ranks)| Group {
        ranks,
        children: machine.models[model].children.clone(),
    });
    let partial = partial.into_iter().map(|(node, children)| Group {
        ranks: Idset::single(machine.node(node).rank.0),
        children,
    });
    (whole.chain(partial).collect(), fractions)
}

/// The vertices of some claims, with their amounts.
pub(crate) fn select(machine: &Machine, claims: impl Iterator<Item = ResourceClaim>) -> Selection {
    let graph = &machine.graph;
    let mut selection = Selection::default();
    let mut inside: BTreeMap<u32, Vec<(PartId, u64)>> = BTreeMap::new();
    for claim in claims {
        match claim {
            ResourceClaim::Nodes(span) => {
                for (vertex, model) in span
                    .members()
                    .map(|node| (machine.node(node).vertex, machine.model_of(node)))
                {
                    selection.vertices.push((vertex, graph.vertex(vertex).pool.size.max(1)));
                    selection.nodes.push(NodeSelection {
                        node: vertex,
                        parts: model.parts.clone(),
                    });
                }
            }
            ResourceClaim::Inside { node, take } => {
                let (layout, vertex) = (machine.layout_of(node), machine.node(node).vertex);
                let size = |part| graph.pool(Place::part(vertex, PartId(part))).size;
                // The first cell is the node, which is in the subgraph anyway.
                let parts = amounts(layout, take, 1, size)
                    .into_iter()
                    .map(|(part, amount)| (PartId(part), amount));
                inside.entry(node).or_default().extend(parts);
            }
            ResourceClaim::Above(take) => {
                let amounts = amounts(&machine.above, take, 0, |vertex| {
                    graph.vertex(VertexId(vertex)).pool.size
                });
                selection
                    .vertices
                    .extend(amounts.into_iter().map(|(vertex, amount)| (VertexId(vertex), amount)));
            }
        }
    }
    let inside = inside
        .into_iter()
        .map(|(node, parts)| (machine.node(node).vertex, parts.into()));
    selection
        .nodes
        .extend(inside.map(|(node, parts)| NodeSelection { node, parts }));
    selection
}

/// The vertices of the cells of `take` from `first` on, each with how much of it is held in its own unit.
fn amounts(layout: &CellLayout, take: Take, first: u32, size: impl Fn(u32) -> u64) -> Vec<(u32, u64)> {
    let (cells, held) = match take {
        Take::Amount { pool, amount } => {
            let pool = layout.pool(pool);
            return vec![(layout.cell(pool.cell).vertex, amount / pool.grain)];
        }
        Take::Cells(span) => (span, true),
        Take::Share(cell) | Take::Fraction(cell, _) | Take::Visit(cell) => (Span::of(cell), false),
    };
    let cells = cells
        .members()
        .filter(|&cell| cell >= first && layout.pool_at(cell).is_none());
    let amount = |cell: &crate::machine::Cell| {
        if cell.kind.is_child() {
            1
        } else {
            size(cell.vertex).max(1)
        }
    };
    cells
        .map(|cell| layout.cell(cell))
        .map(|cell| (cell.vertex, if held { amount(cell) } else { 0 }))
        .collect()
}

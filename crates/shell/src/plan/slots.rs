// SPDX-License-Identifier: MPL-2.0
//! Which of a job's resources its task slots have (RFC 14).
//!
//! R says so if the scheduler wrote `execution.slots`. Otherwise the job has one kind of slot, and they are fitted to
//! its nodes.

use ferroflux_format::Rank;
use ferroflux_jobspec::Resource;
use ferroflux_resource::{Children, Group, ResourceSet};

use super::share::{deal, even_share};

/// Slots that hold some resources together. Only a single slot has several parts.
pub struct Slots<'a> {
    pub count: u64,
    pub parts: Vec<NodeSlots<'a>>,
}

/// The resources that slots hold on one node.
#[derive(Clone, Copy)]
pub struct NodeSlots<'a> {
    /// The node's position in the job.
    pub node: usize,
    pub children: &'a Children,
}

/// The job's resources on each node.
pub fn nodes(resources: &ResourceSet) -> Vec<NodeSlots<'_>> {
    resources
        .children_by_rank()
        .enumerate()
        .map(|(node, (_, children))| NodeSlots { node, children })
        .collect()
}

/// The slots that the vertex `slot` of `request` was given.
pub fn granted<'a>(
    request: &[Resource],
    slot: &Resource,
    resources: &'a ResourceSet,
) -> Result<Vec<Slots<'a>>, String> {
    if let Some(listed) = slot.label.as_ref().and_then(|label| resources.slots.get(label)) {
        let slots = listed.iter().map(|groups| Slots {
            count: 1,
            parts: parts_of(groups, resources),
        });
        return Ok(slots.filter(|slot| !slot.parts.is_empty()).collect());
    }
    if Resource::walk(request).filter(|vertex| vertex.is_slot()).count() > 1 {
        return Err("the job has several kinds of slot, and the scheduler did not say which resources each got".into());
    }
    let (nodes, stated) = (nodes(resources), resources.nslots.map(u64::from));
    Ok(match total_of(&slot.with, Resource::NODE) {
        0 => fit_into(nodes, request, slot, stated),
        nodes_each => span(&nodes, stated.unwrap_or(nodes.len() as u64 / nodes_each)),
    })
}

/// The least number of resources of a type among `vertices` and below them.
pub fn total_of(vertices: &[Resource], kind: &str) -> u64 {
    Resource::total(vertices, &|vertex| vertex.kind == kind).0
}

fn parts_of<'a>(groups: &'a [Group], resources: &ResourceSet) -> Vec<NodeSlots<'a>> {
    let part = |rank: Rank, children| {
        Some(NodeSlots {
            node: resources.ranks().position(rank.0)?,
            children,
        })
    };
    let on_ranks = |group: &'a Group| group.ranks.ranks().filter_map(move |rank| part(rank, &group.children));
    let mut parts: Vec<NodeSlots> = groups.iter().flat_map(on_ranks).collect();
    parts.sort_by_key(|part| part.node);
    parts
}

/// Slots that are made of whole nodes.
fn span<'a>(mut nodes: &[NodeSlots<'a>], count: u64) -> Vec<Slots<'a>> {
    let (total, count) = (nodes.len(), (count as usize).min(nodes.len()).max(1));
    let slot = |index| {
        let (parts, rest) = nodes.split_at(even_share(total as u64, count, index) as usize);
        nodes = rest;
        Slots {
            count: 1,
            parts: parts.to_vec(),
        }
    };
    (0..count).map(slot).collect()
}

/// Slots that lie inside nodes, spread as evenly as they fit.
fn fit_into<'a>(
    nodes: Vec<NodeSlots<'a>>,
    request: &[Resource],
    slot: &Resource,
    stated: Option<u64>,
) -> Vec<Slots<'a>> {
    let exact_count = |vertices| Some(Resource::total(vertices, &Resource::is_slot)).filter(|(_, exact)| *exact);
    let holder = Resource::walk(request).find(|vertex| vertex.kind == Resource::NODE);
    let on_each = holder
        .and_then(|node| exact_count(&node.with))
        .map(|(count, _)| count)
        .filter(|count| *count > 0);
    let (cores_each, gpus_each) = (
        total_of(&slot.with, Resource::CORE),
        total_of(&slot.with, Resource::GPU),
    );
    let room = |NodeSlots { children, .. }: &NodeSlots| {
        let by_cores = (children.cores.len() as u64).checked_div(cores_each);
        let by_gpus = (children.gpus.len() as u64).checked_div(gpus_each);
        on_each
            .or_else(|| by_cores.into_iter().chain(by_gpus).min())
            .unwrap_or(1)
    };
    let capacities: Vec<u64> = nodes.iter().map(room).collect();
    let all_that_fit = || capacities.iter().copied().fold(0, u64::saturating_add);
    let total = stated
        .or_else(|| Some(exact_count(request)?.0))
        .unwrap_or_else(all_that_fit);
    let counts = deal(total, &capacities);
    nodes
        .into_iter()
        .zip(counts)
        .map(|(part, count)| Slots {
            count,
            parts: vec![part],
        })
        .collect()
}

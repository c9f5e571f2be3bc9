// SPDX-License-Identifier: MPL-2.0
//! Which nodes to use last, because they have something scarce that a placement does not ask for.
//!
//! A node's GPUs are of no use to anyone once other jobs have taken all its cores. The same holds for any device that
//! only some nodes have, and for the memory of a large-memory node.

use std::collections::BTreeMap;

use super::NodeUnits;
use crate::bits::NodeSet;
use crate::machine::{CellLayout, KindId, Machine};

/// How much more a node has than the plainest node that would do. Nodes with the least are used first.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Surplus {
    /// How many types it has that some of the others lack.
    rare: u32,
    /// Of how many other types it has at least twice as much as some of the others.
    large: u32,
}

/// Splits the nodes of the `models` that can take the placement into tiers, the plainest first. There are none if all
/// are alike.
pub(super) fn tiers(machine: &Machine, placement: &NodeUnits, models: &[usize]) -> Vec<NodeSet> {
    if models.len() < 2 {
        return Vec::new();
    }
    let layout = |model: usize| -> &CellLayout { &machine.models[model].layout };
    let mut surplus = vec![Surplus::default(); machine.models.len()];
    for (kind, info) in machine.kinds.iter() {
        // Sockets and other containers only say how a node is built.
        let is_device = info.inside && kind != KindId::CORE && (!info.nested || kind == KindId::GPU);
        if !is_device || placement.with.needs.iter().any(|(needed, _)| *needed == kind) {
            continue;
        }
        let least = models.iter().map(|&model| layout(model).total(kind)).min().unwrap_or(0);
        for &model in models {
            match layout(model).total(kind) {
                0 => {}
                _ if least == 0 => surplus[model].rare += 1,
                total if total / 2 >= least => surplus[model].large += 1,
                _ => {}
            }
        }
    }
    if models.iter().all(|&model| surplus[model] == surplus[models[0]]) {
        return Vec::new();
    }
    let mut tiers: BTreeMap<Surplus, NodeSet> = BTreeMap::new();
    for (model, nodes) in placement.hosts.spans().flat_map(|span| machine.by_model(span)) {
        tiers
            .entry(surplus[model])
            .or_insert_with(|| NodeSet::none(machine.node_count()))
            .set(nodes, true);
    }
    tiers.into_values().collect()
}

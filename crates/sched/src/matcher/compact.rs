// SPDX-License-Identifier: MPL-2.0
//! The order of nodes for the `compact` policy: the fewest racks, and then the fewest nodes.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::MatchRun;
use crate::bits::Span;
use crate::pattern::NodeUnits;

impl MatchRun<'_> {
    /// The nodes of `scope` that have room, one in each span, in the order in which to fill them with `units`.
    pub(super) fn compact_order(&self, placement: &NodeUnits, units: u64, scope: &[Span]) -> Vec<Span> {
        let mut racks: BTreeMap<Option<u32>, Vec<(u64, Span)>> = BTreeMap::new();
        for node in scope
            .iter()
            .flat_map(|&span| self.candidates(placement, span).members())
        {
            let rack = self.matcher.machine.node(node).rack;
            racks
                .entry(rack)
                .or_default()
                .push((self.capacity(placement, node), Span::of(node)));
        }
        let capacity = |nodes: &[(u64, Span)]| nodes.iter().map(|(room, _)| *room).fold(0, u64::saturating_add);
        let mut racks: Vec<_> = racks.into_values().map(|nodes| (capacity(&nodes), nodes)).collect();
        sort_for_fewest(&mut racks, units);
        let (mut order, mut left) = (Vec::new(), units);
        for (room, mut nodes) in racks {
            sort_for_fewest(&mut nodes, left);
            order.extend(nodes.into_iter().map(|(_, node)| node));
            left = left.saturating_sub(room);
        }
        order
    }
}

/// Orders bins by their room so that `units` fill the fewest: the largest first, but the last as small as will do.
fn sort_for_fewest<T>(bins: &mut [(u64, T)], mut units: u64) {
    bins.sort_by_key(|(room, _)| Reverse(*room));
    let mut filled = 0;
    while let Some((room, _)) = bins.get(filled).filter(|(room, _)| *room < units) {
        filled += 1;
        units -= room;
    }
    let rest = &mut bins[filled..];
    let enough = rest.iter().enumerate().filter(|(_, (room, _))| *room >= units);
    if let Some((tightest, _)) = enough.min_by_key(|(_, (room, _))| *room) {
        rest[..=tightest].rotate_right(1);
    }
}

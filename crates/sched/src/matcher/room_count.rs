// SPDX-License-Identifier: MPL-2.0
//! Counts the room for a placement while the free resources change.
//!
//! When all nodes are partly used, totals say little about whether a job fits, and a match looks at every node. This
//! count is updated only for the nodes that change, and tells a reservation at which moments a match could succeed.

use std::collections::BTreeMap;

use super::Matcher;
use crate::bits::NodeSet;
use crate::free_resources::{FreeResources, ResourceClaim};
use crate::machine::Machine;
use crate::pattern::{NodeUnits, NodeUse, Pattern};

/// How many units of one placement the nodes could take at most.
pub(crate) struct RoomCount<'a> {
    machine: &'a Machine,
    placement: &'a NodeUnits,
    wanted: u64,
    /// The nodes that the placement may use.
    nodes: NodeSet,
    /// For each node of the machine.
    rooms: Vec<u64>,
    total: u128,
    /// Only if the job may not have as many nodes as units: how many it may have, and how many nodes have each room.
    limited: Option<(u64, BTreeMap<u64, u64>)>,
}

impl<'a> RoomCount<'a> {
    /// Counts for the most constrained placement of a pattern that takes parts of nodes. Whole nodes are matched
    /// quickly.
    pub fn new(matcher: Matcher<'a>, pattern: &'a Pattern, available: &FreeResources) -> Option<Self> {
        let (placement, wanted) = pattern
            .with
            .placements()
            .find(|(it, _)| it.node_use != NodeUse::Whole)?;
        let (machine, nodes) = (matcher.machine, placement.hosts.intersection(matcher.nodes));
        let rooms = vec![0; machine.node_count() as usize];
        let most_nodes = pattern
            .limit
            .map(|limit| limit.most.nodes)
            .filter(|&most| most < wanted);
        let limited = most_nodes.map(|most| (most, BTreeMap::from([(0, machine.node_count().into())])));
        let mut room_count = RoomCount {
            machine,
            placement,
            wanted,
            nodes,
            rooms,
            total: 0,
            limited,
        };
        for node in available.idle().union(available.partial()).members() {
            room_count.recount(node, available);
        }
        Some(room_count)
    }

    /// Updates the count after `claims` have been added to `available`, or taken from it.
    pub fn update(&mut self, claims: &[ResourceClaim], available: &FreeResources) {
        let nodes = claims
            .iter()
            .filter_map(|claim| claim.nodes())
            .flat_map(|span| span.members());
        for node in nodes {
            self.recount(node, available);
        }
    }

    /// Whether a match is sure to fail.
    pub fn is_short(&self) -> bool {
        let Some((most_nodes, nodes_by_room)) = &self.limited else {
            return self.total < self.wanted.into();
        };
        let (mut nodes_left, mut units) = (*most_nodes, 0u64);
        for (&room, &nodes) in nodes_by_room.iter().rev() {
            let taken = nodes.min(nodes_left);
            units = units.saturating_add(room.saturating_mul(taken));
            nodes_left -= taken;
        }
        units < self.wanted
    }

    fn recount(&mut self, node: u32, available: &FreeResources) {
        let layout = self.machine.layout_of(node);
        let most = if self.placement.node_use == NodeUse::Packed {
            self.wanted
        } else {
            1
        };
        let free_cells = available
            .free_cells(self.machine, node)
            .filter(|_| self.nodes.contains(node));
        let room = free_cells.map_or(0, |it| self.placement.room_in(layout, it).min(most));
        let before = std::mem::replace(&mut self.rooms[node as usize], room);
        self.total = self.total + u128::from(room) - u128::from(before);
        if let Some((_, nodes_by_room)) = &mut self.limited {
            *nodes_by_room.entry(room).or_default() += 1;
            *nodes_by_room.entry(before).or_default() -= 1;
        }
    }
}

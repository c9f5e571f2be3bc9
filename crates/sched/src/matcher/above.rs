// SPDX-License-Identifier: MPL-2.0
//! Matching above the nodes: racks, switches and the pools in them.

use super::MatchRun;
use crate::MatchPolicy;
use crate::bits::{Span, common};
use crate::free_cells::Take;
use crate::free_resources::ResourceClaim;
use crate::grant::ClaimRole;
use crate::machine::{KindId, Machine};
use crate::pattern::{Contents, PatternPart, Pick};

/// The part of the machine that a vertex of a request must lie in.
#[derive(Clone, Copy)]
pub(super) struct MatchScope<'a> {
    /// The cell that it must be below, if any.
    pub cell: Option<u32>,
    pub nodes: &'a [Span],
}

impl Pick {
    /// The cells that it could have below the cell `scope`, or anywhere.
    pub(crate) fn cells_in(&self, machine: &Machine, scope: Option<u32>) -> Vec<u32> {
        let above = &machine.above;
        let range = scope.map_or(above.whole(), |cell| above.below(cell));
        let mut cells: Vec<u32> = above
            .cells_of(self.kind, range.clone())
            .flat_map(Span::members)
            .collect();
        cells.extend(
            above
                .pools_of(self.kind, range)
                .iter()
                .map(|&pool| above.pool(pool).cell),
        );
        let served = scope.into_iter().flat_map(|cell| &machine.reach(cell).cells);
        cells.extend(served.filter(|&&cell| above.cell(cell).kind == self.kind && above.cell(cell).up));
        cells.retain(|&cell| self.accepts(above.cell(cell)));
        cells
    }
}

impl MatchRun<'_> {
    pub(super) fn place(&mut self, contents: &Contents, times: u64, scope: MatchScope) -> bool {
        contents.parts.iter().all(|part| {
            let units = times.saturating_mul(part.count());
            match part {
                PatternPart::Slots(slots) => self.place(&slots.with, units, scope),
                PatternPart::Nodes(placement) => self.place_on_nodes(placement, units, scope.nodes),
                PatternPart::Amount(pick) => {
                    let above = &self.matcher.machine.above;
                    let cells = self.cells_in(pick, scope);
                    self.draw_from(cells.into_iter().filter_map(|cell| above.pool_at(cell)), units)
                }
                // Each instance needs containers that differ, but may use those of another.
                PatternPart::Cells(pick) if !pick.exclusive && !pick.with.parts.is_empty() => {
                    (0..times).all(|_| self.choose(pick, pick.count, scope))
                }
                PatternPart::Cells(pick) => self.choose(pick, units, scope),
            }
        })
    }

    /// The cells in a scope that a pick could have, in the order in which to try them.
    fn cells_in(&self, pick: &Pick, scope: MatchScope) -> Vec<u32> {
        let mut cells = pick.cells_in(self.matcher.machine, scope.cell);
        if self.matcher.policy == MatchPolicy::High {
            cells.reverse();
        }
        cells
    }

    /// Takes an amount from pools above the nodes, emptying them in the order given.
    fn draw_from(&mut self, pools: impl Iterator<Item = u32>, mut left: u64) -> bool {
        for pool in pools {
            let amount = self.available.above().portion(&self.matcher.machine.above, pool, left);
            if amount > 0 {
                self.take(ResourceClaim::Above(Take::Amount { pool, amount }), ClaimRole::Listed);
                left = left.saturating_sub(amount);
            }
            if left == 0 {
                break;
            }
        }
        left == 0
    }

    /// Charges `times` times `draws` to every conduit on the way to a node, and to its stores.
    pub(super) fn draw(&mut self, node: u32, draws: &[(KindId, u64)], times: u64) -> bool {
        let machine = self.matcher.machine;
        draws.iter().all(|&(kind, amount)| {
            let charge = |pools| self.draw_from(pools, amount.saturating_mul(times));
            machine
                .supply(kind)
                .is_some_and(|supply| supply.charges(node).all(charge))
        })
    }

    /// Chooses so many different cells for a pick.
    fn choose(&mut self, pick: &Pick, mut left: u64, scope: MatchScope) -> bool {
        for cell in self.cells_in(pick, scope) {
            if left > 0 && self.is_open(pick, cell) && !self.skips.skip_next() {
                left -= u64::from(self.try_cell(pick, cell, scope));
            }
        }
        left == 0
    }

    fn is_open(&self, pick: &Pick, cell: u32) -> bool {
        let (machine, free_cells) = (self.matcher.machine, self.available.above());
        if !pick.exclusive {
            // A job may share a cell with other jobs, but may not pick the same cell twice.
            let is_ours = || {
                self.items
                    .iter()
                    .any(|item| item.claim == ResourceClaim::Above(Take::Share(cell)))
            };
            return free_cells.can_share(cell) && !(pick.with.parts.is_empty() && is_ours());
        }
        let gets_all = pick.with.parts.is_empty();
        let is_free = |&span| {
            self.available.idle().within(span) == span && (!gets_all || self.matcher.nodes.within(span) == span)
        };
        free_cells.is_untouched(&machine.above, machine.above.subtree(cell))
            && machine.reach(cell).nodes.iter().all(is_free)
    }

    fn try_cell(&mut self, pick: &Pick, cell: u32, scope: MatchScope) -> bool {
        let (machine, mark) = (self.matcher.machine, self.mark());
        let nodes = common(&machine.reach(cell).nodes, scope.nodes);
        if !self.place(
            &pick.with,
            1,
            MatchScope {
                cell: Some(cell),
                nodes: &nodes,
            },
        ) {
            self.undo(mark);
            return false;
        }
        let (own_role, role_of_rest) = pick.roles();
        match (pick.exclusive, self.items.len() == mark.items) {
            (true, _) => self.take(ResourceClaim::Above(Take::Cells(Span::of(cell))), own_role),
            (false, true) => self.take(ResourceClaim::Above(Take::Share(cell)), own_role),
            (false, false) => self.take(ResourceClaim::Above(Take::Visit(cell)), own_role),
        }
        if pick.exclusive {
            for claim in self.available.remainder(machine, cell) {
                self.take(claim, role_of_rest);
            }
        }
        true
    }
}

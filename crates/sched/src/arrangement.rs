// SPDX-License-Identifier: MPL-2.0
//! Proving that the containers above the nodes cannot be arranged as a request asks, where a search would give up.
//!
//! Each container is judged as if the rest of the job took nothing, so a "no" is certain and a "yes" is not.

use crate::Infeasible;
use crate::bits::{Span, common};
use crate::machine::Machine;
use crate::pattern::{Contents, NodeUse, PatternPart, Pick};

/// How many containers are looked at before the rest are assumed to do.
const BUDGET: u32 = 100_000;

/// Checks that the machine has enough containers of each type that could hold the contents which the request gives
/// them.
pub(crate) fn check(machine: &Machine, contents: &Contents) -> Result<(), Infeasible> {
    let mut checker = ArrangementCheck {
        machine,
        budget: BUDGET,
        greedy: None,
    };
    if checker.could_hold(contents, None, &machine.nodes) {
        return Ok(());
    }
    Err(checker.greedy.map_or(Infeasible::Shape, |pick| {
        Infeasible::Beside(machine.kinds[pick.kind].name.to_string())
    }))
}

struct ArrangementCheck<'a> {
    machine: &'a Machine,
    budget: u32,
    /// A pick that would leave too few nodes for the parts beside it.
    greedy: Option<&'a Pick>,
}

/// The parts of `contents` and of the slots in it, each with how many times the scope has it.
fn flattened(contents: &Contents, times: u64) -> Vec<(&PatternPart, u64)> {
    let mut parts = Vec::new();
    for part in &contents.parts {
        match part {
            PatternPart::Slots(slots) => parts.extend(flattened(&slots.with, times.saturating_mul(slots.count))),
            _ => parts.push((part, times.saturating_mul(part.count()))),
        }
    }
    parts
}

/// The fewest nodes that some parts need.
fn least_nodes<'a>(parts: impl Iterator<Item = &'a (&'a PatternPart, u64)>) -> u64 {
    let (mut distinct, mut any) = (0u64, false);
    for &(part, units) in parts {
        any |= matches!(part, PatternPart::Nodes(_)) || part.contents().placements().next().is_some();
        if matches!(part, PatternPart::Nodes(placement) if placement.node_use != NodeUse::Packed) {
            distinct = distinct.saturating_add(units);
        }
    }
    distinct.max(any.into())
}

fn count(nodes: &[Span]) -> u64 {
    nodes.iter().map(|span| span.len()).sum()
}

impl<'a> ArrangementCheck<'a> {
    fn could_hold(&mut self, contents: &'a Contents, scope: Option<u32>, nodes: &[Span]) -> bool {
        let (machine, parts) = (self.machine, flattened(contents, 1));
        let could_pick = |(index, &(part, _)): (usize, &(&'a PatternPart, u64))| {
            let PatternPart::Cells(pick) = part else { return true };
            let beside = least_nodes(parts[..index].iter().chain(&parts[index + 1..]));
            let would_do = |&cell: &u32| {
                let Some(left) = self.budget.checked_sub(1) else {
                    return true;
                };
                self.budget = left;
                let served = common(&machine.reach(cell).nodes, nodes);
                if pick.exclusive && count(nodes) - count(&served) < beside {
                    self.greedy = Some(pick);
                    return false;
                }
                self.could_hold(&pick.with, Some(cell), &served)
            };
            let wanted = usize::try_from(pick.count).unwrap_or(usize::MAX);
            pick.cells_in(machine, scope)
                .into_iter()
                .filter(would_do)
                .take(wanted)
                .count()
                == wanted
        };
        least_nodes(parts.iter()) <= count(nodes) && parts.iter().enumerate().all(could_pick)
    }
}

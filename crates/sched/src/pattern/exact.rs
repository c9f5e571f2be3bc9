// SPDX-License-Identifier: MPL-2.0
//! Finds the *exact* requests: those for which a greedy match, which takes the first of everything, is as good as any
//! other.
//!
//! For these a failed match proves that there is no place. When in doubt, the rules call a request inexact.

use super::{Contents, PatternPart, Pick};
use crate::machine::{KindId, Machine};

/// The parts of `contents` and of the slots in it, each with whether it is placed more than once in one scope.
fn flattened(contents: &Contents, repeated: bool) -> Vec<(&PatternPart, bool)> {
    let mut parts = Vec::new();
    for part in &contents.parts {
        match part {
            PatternPart::Slots(slots) => parts.extend(flattened(&slots.with, repeated || slots.count > 1)),
            _ => parts.push((part, repeated)),
        }
    }
    parts
}

/// Whether a pick that has its scope to itself is exact, given how to tell that of its contents.
fn pick_is_exact(pick: &Pick, repeated: bool, is_exact: impl Fn(&Contents, bool) -> bool) -> bool {
    // Sets of shared containers can overlap in ways that only a search can sort out.
    let revisits = repeated && !pick.exclusive;
    !(revisits && pick.count > 1) && is_exact(&pick.with, revisits)
}

/// Whether the parts inside a node are exact.
pub(super) fn inside(contents: &Contents, repeated: bool) -> bool {
    match flattened(contents, repeated)[..] {
        [(PatternPart::Cells(pick) | PatternPart::Amount(pick), repeated)] => pick_is_exact(pick, repeated, inside),
        ref parts => parts.iter().all(|(part, _)| part.is_loose()) || has_only_one_fraction(parts),
    }
}

/// Whether one part is a fraction of a GPU, and the others are loose and take no GPUs. Equal fractions fit equally
/// often in any order.
fn has_only_one_fraction(parts: &[(&PatternPart, bool)]) -> bool {
    let is_gpu = |part: &PatternPart| matches!(part, PatternPart::Cells(pick) if pick.kind == KindId::GPU);
    let mut others = parts.iter().filter(|(part, _)| !part.is_loose() || is_gpu(part));
    match (others.next(), others.next()) {
        (Some((PatternPart::Cells(pick), _)), None) => pick.fraction.is_some() && pick.count == 1,
        _ => false,
    }
}

/// Whether the parts at or above the nodes are exact.
pub(super) fn above(machine: &Machine, contents: &Contents, repeated: bool) -> bool {
    let (amounts, others): (Vec<_>, Vec<_>) = flattened(contents, repeated)
        .into_iter()
        .partition(|(part, _)| matches!(part, PatternPart::Amount(_)));
    match others[..] {
        [] => amounts.len() == 1 || amounts.iter().all(|(part, _)| part.is_loose()),
        [(PatternPart::Nodes(placement), _)] => {
            let draws_exactly = match placement.draws[..] {
                [] => amounts.iter().all(|(part, _)| part.is_loose()),
                [(kind, _)] => amounts.is_empty() && machine.supply(kind).is_some_and(|supply| supply.is_tree),
                _ => false,
            };
            placement.exact && draws_exactly
        }
        [(PatternPart::Cells(pick), repeated)] => {
            let draws = pick.with.placements().any(|(placement, _)| !placement.draws.is_empty());
            let alone = amounts.is_empty() && !draws && !machine.kinds[pick.kind].tangled;
            alone && pick_is_exact(pick, repeated, |contents, repeated| above(machine, contents, repeated))
        }
        _ => false,
    }
}

// SPDX-License-Identifier: MPL-2.0
//! Backtracking by replay.
//!
//! The matcher takes the first of everything, and asks [`Skips`] before each choice whether to skip it. A search runs
//! the matcher with no choice skipped, then with each one, then with each pair, and so on within a budget.

use std::collections::VecDeque;

/// The choices that one run of the matcher skips.
#[derive(Debug, Default)]
pub(super) struct Skips {
    /// By their numbers in the run. `None` outside a search, when choices need not be made one by one.
    skipped: Option<Vec<u32>>,
    choices: u32,
    /// How many nodes the run has looked at.
    pub looks: u32,
}

impl Skips {
    pub fn is_active(&self) -> bool {
        self.skipped.is_some()
    }

    /// Whether to skip the next choice.
    pub fn skip_next(&mut self) -> bool {
        let Some(skipped) = &self.skipped else { return false };
        self.choices += 1;
        skipped.contains(&(self.choices - 1))
    }
}

/// Runs `attempt` until it succeeds, all sets of skips are tried, or it has spent `budget` on choices and nodes.
pub(super) fn search<T>(budget: u32, mut attempt: impl FnMut(&mut Skips) -> Option<T>) -> Option<T> {
    let (mut pending, mut spent) = (VecDeque::from([Vec::new()]), 0u32);
    while let Some(skipped) = pending.pop_front().filter(|_| spent < budget) {
        let mut skips = Skips {
            skipped: Some(skipped),
            choices: 0,
            looks: 0,
        };
        if let Some(found) = attempt(&mut skips) {
            return Some(found);
        }
        spent = spent.saturating_add(skips.choices.max(skips.looks) + 1);
        let skipped = skips.skipped.unwrap_or_default();
        let later = skipped.last().map_or(0, |last| last + 1)..skips.choices;
        pending.extend(
            later
                .take(budget as usize)
                .map(|choice| [&skipped[..], &[choice]].concat()),
        );
    }
    None
}

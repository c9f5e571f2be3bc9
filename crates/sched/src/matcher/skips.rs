// SPDX-License-Identifier: MPL-2.0
//! Backtracking by replay.
//!
//! The matcher takes the first of everything, and asks a [`Script`] before each choice whether to pass it over. A
//! search runs it with no choice passed over, then with each one, then with each pair, and so on within a budget.

use std::collections::VecDeque;

/// The choices that one run of the matcher passes over.
#[derive(Debug, Default)]
pub(super) struct Script {
    /// By their numbers in the run. `None` outside a search, when choices need not be made one by one.
    skips: Option<Vec<u32>>,
    choices: u32,
    /// How many nodes the run has looked at.
    pub looks: u32,
}

impl Script {
    pub fn is_active(&self) -> bool {
        self.skips.is_some()
    }

    /// Whether to pass over the next choice.
    pub fn skips(&mut self) -> bool {
        let Some(skips) = &self.skips else { return false };
        self.choices += 1;
        skips.contains(&(self.choices - 1))
    }
}

/// Runs `attempt` until it succeeds, all scripts are tried, or it has spent `budget` on choices and nodes.
pub(super) fn search<T>(budget: u32, mut attempt: impl FnMut(&mut Script) -> Option<T>) -> Option<T> {
    let (mut pending, mut spent) = (VecDeque::from([Vec::new()]), 0u32);
    while let Some(skips) = pending.pop_front().filter(|_| spent < budget) {
        let mut script = Script { skips: Some(skips), choices: 0, looks: 0 };
        if let Some(found) = attempt(&mut script) {
            return Some(found);
        }
        spent = spent.saturating_add(script.choices.max(script.looks) + 1);
        let skips = script.skips.unwrap_or_default();
        let later = skips.last().map_or(0, |last| last + 1)..script.choices;
        pending.extend(later.take(budget as usize).map(|choice| [&skips[..], &[choice]].concat()));
    }
    None
}

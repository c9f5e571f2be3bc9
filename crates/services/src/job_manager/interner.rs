// SPDX-License-Identifier: MPL-2.0
//! Shares the values that many jobs have alike.

use std::hash::Hash;
use std::sync::Arc;

use rustc_hash::FxHashSet;

/// Keeps one copy of each distinct value for as long as something else holds it.
pub(super) struct Interner<T> {
    values: FxHashSet<Arc<T>>,
    /// The last value that was given, and the copy that was returned for it. The next job most likely has it too.
    last: Option<(Arc<T>, Arc<T>)>,
    sweep_at: usize,
}

impl<T> Default for Interner<T> {
    fn default() -> Self {
        Interner {
            values: FxHashSet::default(),
            last: None,
            sweep_at: 0,
        }
    }
}

impl<T: Eq + Hash> Interner<T> {
    pub fn intern(&mut self, value: Arc<T>) -> Arc<T> {
        if let Some((_, shared)) = self.last.as_ref().filter(|(given, _)| Arc::ptr_eq(given, &value)) {
            return shared.clone();
        }
        if self.values.len() >= self.sweep_at {
            self.values.retain(|value| Arc::strong_count(value) > 1);
            self.sweep_at = 2 * self.values.len() + 64;
        }
        let shared = self.values.get(&value).unwrap_or(&value).clone();
        if Arc::ptr_eq(&shared, &value) {
            self.values.insert(shared.clone());
        }
        self.last = Some((value, shared.clone()));
        shared
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equal_values_are_shared_and_unused_ones_dropped() {
        let mut interner = Interner::default();
        let kept = interner.intern(Arc::new(0));
        for number in 1..10_000 {
            interner.intern(Arc::new(number));
        }
        assert!(Arc::ptr_eq(&kept, &interner.intern(Arc::new(0))));
        assert!(interner.values.len() < 100);
    }
}

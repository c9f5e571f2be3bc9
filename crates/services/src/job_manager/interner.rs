// SPDX-License-Identifier: MPL-2.0
//! Shares the values that many jobs have alike.

use std::hash::{BuildHasher, Hash, Hasher};
use std::sync::Arc;

use rustc_hash::{FxBuildHasher, FxHashSet};

/// A value with its hash. A set that grows hashes all its entries again, and reading a million values for that would
/// hold up the broker.
#[derive(PartialEq, Eq)]
struct Hashed<T> {
    hash: u64,
    value: Arc<T>,
}

impl<T> Hash for Hashed<T> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.hash);
    }
}

/// Keeps one copy of each distinct value for as long as something else holds it.
pub(super) struct Interner<T> {
    values: FxHashSet<Hashed<T>>,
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
            self.values.retain(|entry| Arc::strong_count(&entry.value) > 1);
            self.sweep_at = 2 * self.values.len() + 64;
        }
        let entry = Hashed {
            hash: FxBuildHasher.hash_one(&value),
            value: value.clone(),
        };
        let shared = match self.values.get(&entry) {
            Some(known) => known.value.clone(),
            None => {
                self.values.insert(entry);
                value.clone()
            }
        };
        self.last = Some((value, shared.clone()));
        shared
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    thread_local! {
        static HASHES: Cell<u32> = const { Cell::new(0) };
    }

    /// A number that counts how often any such number is hashed.
    #[derive(PartialEq, Eq)]
    struct Counted(u32);

    impl Hash for Counted {
        fn hash<H: Hasher>(&self, state: &mut H) {
            HASHES.set(HASHES.get() + 1);
            state.write_u32(self.0);
        }
    }

    #[test]
    fn growing_hashes_no_value_again() {
        let mut interner = Interner::default();
        let kept: Vec<_> = (0..1000)
            .map(|number| interner.intern(Arc::new(Counted(number))))
            .collect();
        assert_eq!(HASHES.get(), 1000);
        assert!(Arc::ptr_eq(&kept[7], &interner.intern(Arc::new(Counted(7)))));
    }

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

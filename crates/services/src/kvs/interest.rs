// SPDX-License-Identifier: MPL-2.0
//! An index of the waiting requests by key, to find those that a write may affect.
//!
//! A write affects the requests that wait on its key or below it, and those that wait on a whole directory above it.
//! Finding them takes a few lookups, however many other requests wait.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;

use ferroflux_service::CallKey;

/// A namespace, a NUL, and each name of a key with a dot after it. So a key is a prefix of exactly those below it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct KeyPrefix(String);

impl KeyPrefix {
    /// `path` must be normalized: it has no empty names.
    pub fn new(namespace: &str, path: &str) -> KeyPrefix {
        let mut place = KeyPrefix(String::with_capacity(namespace.len() + path.len() + 2));
        place.set(namespace, path);
        place
    }

    pub fn set(&mut self, namespace: &str, path: &str) {
        self.0.clear();
        self.0
            .extend([namespace, "\0", path, if path.is_empty() { "" } else { "." }]);
    }

    fn above(&self) -> impl Iterator<Item = &str> {
        let ends = self.0.match_indices(['\0', '.']).map(|(index, _)| index + 1);
        ends.filter(|&end| end < self.0.len()).map(|end| &self.0[..end])
    }
}

/// How much of the tree a request waits on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum WaitScope {
    Key,
    /// The key and everything below it.
    Tree,
}

/// Where a write was, as seen from the key that a request waits on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum WritePosition {
    Above,
    Same,
    Below,
}

type Index = BTreeMap<String, BTreeSet<CallKey>>;

#[derive(Default)]
pub(super) struct Interests {
    all: Index,
    trees: Index,
}

impl Interests {
    pub fn add(&mut self, place: &KeyPrefix, scope: WaitScope, call: &CallKey) {
        for index in [&mut self.all]
            .into_iter()
            .chain((scope == WaitScope::Tree).then_some(&mut self.trees))
        {
            index.entry(place.0.clone()).or_default().insert(call.clone());
        }
    }

    pub fn remove(&mut self, place: &KeyPrefix, call: &CallKey) {
        for index in [&mut self.all, &mut self.trees] {
            if index
                .get_mut(&place.0)
                .is_some_and(|calls| calls.remove(call) && calls.is_empty())
            {
                index.remove(&place.0);
            }
        }
    }

    /// The requests that a write at `place` may concern.
    pub fn affected<'a>(&'a self, place: &'a KeyPrefix) -> impl Iterator<Item = (&'a CallKey, WritePosition)> {
        let from = self.all.range::<str, _>((Bound::Included(&*place.0), Bound::Unbounded));
        let within = from.take_while(|(other, _)| other.starts_with(&place.0));
        let within = within.map(|(other, calls)| {
            (
                calls,
                if *other == place.0 {
                    WritePosition::Same
                } else {
                    WritePosition::Above
                },
            )
        });
        let above = (!self.trees.is_empty()).then(|| place.above()).into_iter().flatten();
        let around = above.filter_map(|directory| Some((self.trees.get(directory)?, WritePosition::Below)));
        within
            .chain(around)
            .flat_map(|(calls, relation)| calls.iter().map(move |call| (call, relation)))
    }
}

// SPDX-License-Identifier: MPL-2.0
//! A map that is small when consecutive keys have consecutive values, as the ids and indices of a sweep mostly do.

use std::collections::BTreeMap;

/// `len` consecutive keys. The first has `value`, and each other the value after that of the key before.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Run<Group> {
    group: Group,
    value: u32,
    len: u32,
}

/// Maps each key to a group and a number. Only keys of one group share a run.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RunMap<Group> {
    runs: BTreeMap<u64, Run<Group>>,
    len: usize,
}

impl<Group> Default for RunMap<Group> {
    fn default() -> Self {
        RunMap {
            runs: BTreeMap::new(),
            len: 0,
        }
    }
}

impl<Group: Copy + Eq> RunMap<Group> {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn get(&self, key: u64) -> Option<(Group, u32)> {
        let (first, run) = self.runs.range(..=key).next_back()?;
        let offset = u32::try_from(key - first).ok().filter(|&offset| offset < run.len)?;
        Some((run.group, run.value + offset))
    }

    /// Adds a key that the map does not have.
    pub fn insert(&mut self, key: u64, group: Group, value: u32) {
        self.len += 1;
        if let Some((first, run)) = self.runs.range_mut(..key).next_back()
            && (first + u64::from(run.len), run.group, run.value + run.len) == (key, group, value)
        {
            run.len += 1;
        } else {
            self.runs.insert(key, Run { group, value, len: 1 });
        }
    }

    /// Removes a key, which may cut its run in two.
    pub fn remove(&mut self, key: u64) {
        let Some((&first, &run)) = self.runs.range(..=key).next_back() else {
            return;
        };
        let Some(before) = u32::try_from(key - first).ok().filter(|&offset| offset < run.len) else {
            return;
        };
        self.len -= 1;
        self.runs.remove(&first);
        if before > 0 {
            self.runs.insert(first, Run { len: before, ..run });
        }
        if before + 1 < run.len {
            let (value, len) = (run.value + before + 1, run.len - before - 1);
            self.runs.insert(key + 1, Run { value, len, ..run });
        }
    }

    pub fn last_key(&self) -> Option<u64> {
        let (first, run) = self.runs.last_key_value()?;
        Some(first + u64::from(run.len - 1))
    }

    /// The keys from `from` on, in order, each with its number.
    pub fn iter_from(&self, from: u64) -> impl Iterator<Item = (u64, u32)> {
        let start = self.runs.range(..=from).next_back().map_or(from, |(&first, _)| first);
        self.runs.range(start..).flat_map(move |(&first, run)| {
            let skipped = u32::try_from(from.saturating_sub(first)).unwrap_or(u32::MAX);
            (skipped..run.len).map(move |offset| (first + u64::from(offset), run.value + offset))
        })
    }

    /// Each key, with its group and its number.
    pub fn iter(&self) -> impl Iterator<Item = (u64, Group, u32)> {
        self.runs.iter().flat_map(|(&first, run)| {
            (0..run.len).map(move |offset| (first + u64::from(offset), run.group, run.value + offset))
        })
    }

    pub fn retain_groups(&mut self, mut is_kept: impl FnMut(Group) -> bool) {
        self.runs.retain(|_, run| is_kept(run.group));
        self.len = self.runs.values().map(|run| run.len as usize).sum();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_agrees_with_a_plain_map() {
        let (mut runs, mut plain) = (RunMap::default(), BTreeMap::new());
        let entries = [
            (5, 0, 0),
            (6, 0, 1),
            (7, 0, 2),
            (8, 1, 3),
            (2, 0, 4),
            (3, 0, 5),
            (4, 0, 9),
            (u64::MAX, 0, 7),
        ];
        for (key, group, value) in entries {
            runs.insert(key, group, value);
            plain.insert(key, (group, value));
        }
        assert_eq!(runs.runs.len(), 5);
        for removed in [1, 6, 3, u64::MAX, 5] {
            for key in 0..10 {
                assert_eq!(runs.get(key), plain.get(&key).copied());
                let expected = plain.range(key..).map(|(&key, &(_, value))| (key, value));
                assert!(runs.iter_from(key).eq(expected), "from {key}");
            }
            assert_eq!([runs.len(), runs.iter().count()], [plain.len(); 2]);
            assert_eq!(runs.last_key(), plain.keys().next_back().copied());
            runs.remove(removed);
            plain.remove(&removed);
        }
    }
}

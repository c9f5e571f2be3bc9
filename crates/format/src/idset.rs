// SPDX-License-Identifier: MPL-2.0
//! Sets of integer ids and their text form, such as `0-3,7` (RFC 22).
//!
//! A set is a sorted list of inclusive ranges that neither overlap nor touch, so equal sets have equal
//! representations and the cost of an operation follows the number of ranges, not of ids.

use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use smallvec::SmallVec;

use crate::{Rank, decimal};

/// A set of `u32` ids. Up to two ranges are held without allocating.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Idset {
    ranges: SmallVec<[(u32, u32); 2]>,
}

/// Text that is not an idset.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum IdsetError {
    /// A piece between commas and hyphens is not an id.
    #[error("invalid idset: {0:?} is not an id (digits only, no leading zero, below 2^32)")]
    NotAnId(String),
    /// A piece does not come after the one before it, or a range does not ascend.
    #[error("invalid idset: ids must ascend without repeats, but {0:?} does not")]
    NotAscending(String),
}

impl Idset {
    /// The empty set.
    pub fn new() -> Idset {
        Idset::default()
    }

    /// The set of one id.
    pub fn single(id: u32) -> Idset {
        Idset::from(id..=id)
    }

    /// The ids from 0 up to, but not including, `count`.
    pub fn below(count: u32) -> Idset {
        count
            .checked_sub(1)
            .map_or_else(Idset::new, |last| Idset::from(0..=last))
    }

    /// The number of ids.
    pub fn len(&self) -> usize {
        self.ranges
            .iter()
            .map(|&(first, last)| (last - first) as usize + 1)
            .sum()
    }

    /// Whether there are no ids.
    pub fn is_empty(&self) -> bool {
        self.ranges.is_empty()
    }

    /// The lowest id.
    pub fn first(&self) -> Option<u32> {
        self.ranges.first().map(|&(first, _)| first)
    }

    /// The highest id.
    pub fn last(&self) -> Option<u32> {
        self.ranges.last().map(|&(_, last)| last)
    }

    /// The runs of consecutive ids, ascending.
    pub fn ranges(&self) -> impl DoubleEndedIterator<Item = RangeInclusive<u32>> + ExactSizeIterator + Clone + '_ {
        self.ranges.iter().map(|&(first, last)| first..=last)
    }

    /// The ids, ascending.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = u32> + Clone + '_ {
        self.ranges().flatten()
    }

    /// The ids as broker ranks, ascending.
    pub fn ranks(&self) -> impl DoubleEndedIterator<Item = Rank> + Clone + '_ {
        self.iter().map(Rank)
    }

    /// The ranges that end at or after `id`.
    fn ranges_from(&self, id: u32) -> &[(u32, u32)] {
        &self.ranges[self.ranges.partition_point(|&(_, last)| last < id)..]
    }

    /// Whether `id` is in the set.
    pub fn contains(&self, id: u32) -> bool {
        self.ranges_from(id).first().is_some_and(|&(first, _)| first <= id)
    }

    /// The id that has `index` ids below it.
    pub fn nth(&self, mut index: usize) -> Option<u32> {
        for &(first, last) in &self.ranges {
            match index.checked_sub((last - first) as usize + 1) {
                Some(rest) => index = rest,
                None => return Some(first + index as u32),
            }
        }
        None
    }

    /// How many ids are below `id`, if `id` is in the set.
    pub fn position(&self, id: u32) -> Option<usize> {
        let mut below = 0;
        for &(first, last) in &self.ranges {
            if id <= last {
                return id.checked_sub(first).map(|offset| below + offset as usize);
            }
            below += (last - first) as usize + 1;
        }
        None
    }

    /// The lowest `count` ids, or all of them if there are fewer.
    pub fn lowest(&self, count: usize) -> Idset {
        let mut lowest = self.clone();
        if let Some(cut) = self.nth(count) {
            lowest.remove_range(cut..=u32::MAX);
        }
        lowest
    }

    /// Adds an id, and tells whether it was new.
    pub fn insert(&mut self, id: u32) -> bool {
        let new = !self.contains(id);
        self.insert_range(id..=id);
        new
    }

    /// Adds every id of a range.
    pub fn insert_range(&mut self, range: RangeInclusive<u32>) {
        if range.is_empty() {
            return;
        }
        let (first, last) = range.into_inner();
        let start = self.ranges.partition_point(|&(_, end)| end < first.saturating_sub(1));
        let end = self
            .ranges
            .partition_point(|&(begin, _)| begin <= last.saturating_add(1));
        if start == end {
            self.ranges.insert(start, (first, last));
        } else {
            self.ranges[start] = (first.min(self.ranges[start].0), last.max(self.ranges[end - 1].1));
            self.ranges.drain(start + 1..end);
        }
    }

    /// Removes an id, and tells whether it was there.
    pub fn remove(&mut self, id: u32) -> bool {
        let present = self.contains(id);
        self.remove_range(id..=id);
        present
    }

    /// Removes every id of a range.
    pub fn remove_range(&mut self, range: RangeInclusive<u32>) {
        let start = self.ranges.partition_point(|&(_, end)| end < *range.start());
        let end = self.ranges.partition_point(|&(begin, _)| begin <= *range.end());
        if range.is_empty() || start >= end {
            return;
        }
        let (first, last) = range.into_inner();
        let (lowest, highest) = (self.ranges[start].0, self.ranges[end - 1].1);
        self.ranges.drain(start..end);
        if last < highest {
            self.ranges.insert(start, (last + 1, highest));
        }
        if lowest < first {
            self.ranges.insert(start, (lowest, first - 1));
        }
    }

    /// Adds every id of `other`.
    pub fn insert_all(&mut self, other: &Idset) {
        match other.ranges[..] {
            [(first, last)] => self.insert_range(first..=last),
            _ => *self = self.union(other),
        }
    }

    /// Removes every id of `other`.
    pub fn remove_all(&mut self, other: &Idset) {
        match other.ranges[..] {
            [(first, last)] => self.remove_range(first..=last),
            _ => *self = self.difference(other),
        }
    }

    /// The ids in either set.
    pub fn union(&self, other: &Idset) -> Idset {
        self.ranges().chain(other.ranges()).collect()
    }

    /// The ids in both sets.
    pub fn intersection(&self, other: &Idset) -> Idset {
        let mut ranges = SmallVec::new();
        for &(first, last) in &self.ranges {
            let overlapping = other.ranges_from(first).iter().take_while(|&&(begin, _)| begin <= last);
            ranges.extend(overlapping.map(|&(begin, end)| (begin.max(first), end.min(last))));
        }
        Idset { ranges }
    }

    /// The ids in this set that are not in `other`.
    pub fn difference(&self, other: &Idset) -> Idset {
        let mut ranges = SmallVec::new();
        for &(first, last) in &self.ranges {
            let mut next = Some(first);
            for &(begin, end) in other.ranges_from(first).iter().take_while(|&&(begin, _)| begin <= last) {
                ranges.extend(next.filter(|&next| next < begin).map(|next| (next, begin - 1)));
                next = end.checked_add(1);
            }
            ranges.extend(next.filter(|&next| next <= last).map(|next| (next, last)));
        }
        Idset { ranges }
    }

    /// Whether every id of this set is in `other`.
    pub fn is_subset(&self, other: &Idset) -> bool {
        self.ranges.iter().all(|&(first, last)| {
            other
                .ranges_from(first)
                .first()
                .is_some_and(|&(begin, end)| begin <= first && last <= end)
        })
    }

    /// Whether the sets have no id in common.
    pub fn is_disjoint(&self, other: &Idset) -> bool {
        self.ranges
            .iter()
            .all(|&(first, last)| other.ranges_from(first).first().is_none_or(|&(begin, _)| begin > last))
    }

    /// Adds a range that starts no lower than the last one does.
    fn push(&mut self, first: u32, last: u32) {
        match self.ranges.last_mut() {
            Some((_, end)) if first <= end.saturating_add(1) => *end = last.max(*end),
            _ => self.ranges.push((first, last)),
        }
    }
}

impl From<RangeInclusive<u32>> for Idset {
    fn from(range: RangeInclusive<u32>) -> Idset {
        let mut set = Idset::new();
        set.insert_range(range);
        set
    }
}

impl FromIterator<RangeInclusive<u32>> for Idset {
    fn from_iter<I: IntoIterator<Item = RangeInclusive<u32>>>(ranges: I) -> Idset {
        let mut set = Idset::new();
        let mut unordered = Vec::new();
        for (first, last) in ranges
            .into_iter()
            .filter(|range| !range.is_empty())
            .map(RangeInclusive::into_inner)
        {
            match set.ranges.last() {
                Some(&(begin, _)) if first < begin => unordered.push((first, last)),
                _ => set.push(first, last),
            }
        }
        if !unordered.is_empty() {
            unordered.extend(set.ranges.drain(..));
            unordered.sort();
            for (first, last) in unordered {
                set.push(first, last);
            }
        }
        set
    }
}

impl FromIterator<u32> for Idset {
    fn from_iter<I: IntoIterator<Item = u32>>(ids: I) -> Idset {
        ids.into_iter().map(|id| id..=id).collect()
    }
}

impl FromIterator<Rank> for Idset {
    fn from_iter<I: IntoIterator<Item = Rank>>(ranks: I) -> Idset {
        ranks.into_iter().map(|rank| rank.0).collect()
    }
}

impl Extend<u32> for Idset {
    fn extend<I: IntoIterator<Item = u32>>(&mut self, ids: I) {
        self.insert_all(&ids.into_iter().collect());
    }
}

impl FromStr for Idset {
    type Err = IdsetError;

    fn from_str(text: &str) -> Result<Idset, IdsetError> {
        let id = |text: &str| decimal::parse_strict::<u32>(text).ok_or_else(|| IdsetError::NotAnId(text.to_owned()));
        let text = decimal::without_brackets(text);
        let mut set = Idset::new();
        for piece in text.split(',').filter(|_| !text.is_empty()) {
            let (first, last) = match piece.split_once('-') {
                Some((first, last)) => (id(first)?, Some(id(last)?)),
                None => (id(piece)?, None),
            };
            if last.is_some_and(|last| last <= first) || set.last().is_some_and(|highest| first <= highest) {
                return Err(IdsetError::NotAscending(piece.to_owned()));
            }
            set.push(first, last.unwrap_or(first));
        }
        Ok(set)
    }
}

/// Writes `0-3,7`. With the `#` flag, a set of several ids is bracketed: `[0-3,7]`.
impl fmt::Display for Idset {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let plain = fmt::from_fn(|formatter| self.write(formatter));
        if formatter.alternate() && self.first() != self.last() {
            formatter.pad(&format!("[{plain}]"))
        } else if formatter.width().is_some() {
            formatter.pad(&plain.to_string())
        } else {
            plain.fmt(formatter)
        }
    }
}

impl Idset {
    fn write(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let mut digits = itoa::Buffer::new();
        for (index, &(first, last)) in self.ranges.iter().enumerate() {
            if index > 0 {
                formatter.write_str(",")?;
            }
            formatter.write_str(digits.format(first))?;
            if last > first {
                formatter.write_str("-")?;
                formatter.write_str(digits.format(last))?;
            }
        }
        Ok(())
    }
}

impl fmt::Debug for Idset {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "[{self}]")
    }
}

impl Serialize for Idset {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Idset {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        crate::deserialize_from_str(deserializer, "an idset string such as \"0-3,7\"")
    }
}

// SPDX-License-Identifier: MPL-2.0
//! Sets of small numbers as machine words. Nodes and cells are both claimed up to 64 at a time.

use std::ops::Range;

/// Some of the 64 numbers from `64 * word` on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Span {
    pub word: u32,
    pub mask: u64,
}

impl Span {
    /// The span that holds `number` alone.
    pub fn of(number: u32) -> Span {
        Span {
            word: number / 64,
            mask: 1 << (number % 64),
        }
    }

    /// The spans that together hold `range`, in ascending order.
    pub fn covering(range: Range<u32>) -> impl DoubleEndedIterator<Item = Span> {
        let words = if range.is_empty() {
            0..0
        } else {
            range.start / 64..range.end.div_ceil(64)
        };
        words.map(move |word| {
            let low = range.start.saturating_sub(word * 64);
            let high = (range.end - word * 64).min(64);
            Span {
                word,
                mask: (u64::MAX >> (64 - high)) & (u64::MAX << low),
            }
        })
    }

    pub fn index(self) -> usize {
        self.word as usize
    }

    pub fn len(self) -> u64 {
        self.mask.count_ones().into()
    }

    /// The members that are also in `mask`.
    pub fn and(self, mask: u64) -> Span {
        Span {
            word: self.word,
            mask: self.mask & mask,
        }
    }

    /// At most `count` members: the highest or the lowest.
    pub fn first(self, count: u64, highest: bool) -> Span {
        if count >= self.len() {
            return self;
        }
        let members = directed(self.members(), highest).take(count as usize);
        self.and(members.fold(0, |mask, number| mask | Span::of(number).mask))
    }

    pub fn members(self) -> Members {
        Members(self)
    }

    /// The members as ascending ranges.
    pub fn runs(mut self) -> impl Iterator<Item = Range<u32>> {
        std::iter::from_fn(move || {
            let low = (self.mask != 0).then(|| self.mask.trailing_zeros())?;
            let high = low + (self.mask >> low).trailing_ones();
            self.mask &= u64::MAX.checked_shl(high).unwrap_or(0);
            Some(self.word * 64 + low..self.word * 64 + high)
        })
    }
}

/// The members of a [`Span`], in ascending order.
pub(crate) struct Members(Span);

impl Members {
    fn remove(&mut self, bit: u32) -> u32 {
        self.0.mask &= !(1 << bit);
        self.0.word * 64 + bit
    }
}

impl Iterator for Members {
    type Item = u32;

    fn next(&mut self) -> Option<u32> {
        (self.0.mask != 0).then(|| self.remove(self.0.mask.trailing_zeros()))
    }
}

impl DoubleEndedIterator for Members {
    fn next_back(&mut self) -> Option<u32> {
        (self.0.mask != 0).then(|| self.remove(self.0.mask.ilog2()))
    }
}

/// Goes through `items` forwards, or backwards if `reverse`.
pub(crate) fn directed<I: DoubleEndedIterator>(mut items: I, reverse: bool) -> impl Iterator<Item = I::Item> {
    std::iter::from_fn(move || if reverse { items.next_back() } else { items.next() })
}

/// The spans that hold exactly `numbers`, which ascend.
pub(crate) fn spans_of(numbers: impl IntoIterator<Item = u32>) -> Vec<Span> {
    let mut spans: Vec<Span> = Vec::new();
    for span in numbers.into_iter().map(Span::of) {
        match spans.last_mut() {
            Some(last) if last.word == span.word => last.mask |= span.mask,
            _ => spans.push(span),
        }
    }
    spans
}

/// The numbers that two ascending lists of spans have in common.
pub(crate) fn common(few: &[Span], many: &[Span]) -> Vec<Span> {
    let shared = |span: &Span| Some(span.and(many[many.binary_search_by_key(&span.word, |span| span.word).ok()?].mask));
    few.iter().filter_map(shared).filter(|span| span.mask != 0).collect()
}

/// A set of nodes, by their place in the machine. All sets of one machine have the same number of words.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct NodeSet {
    pub words: Vec<u64>,
}

impl NodeSet {
    /// No node of a machine that has `nodes`.
    pub fn none(nodes: u32) -> NodeSet {
        NodeSet {
            words: vec![0; nodes.div_ceil(64) as usize],
        }
    }

    pub fn contains(&self, node: u32) -> bool {
        self.within(Span::of(node)).mask != 0
    }

    /// The members that are in `span`.
    pub fn within(&self, span: Span) -> Span {
        span.and(self.words[span.index()])
    }

    /// Adds the nodes of `span`, or removes them.
    pub fn set(&mut self, span: Span, present: bool) {
        let word = &mut self.words[span.index()];
        *word = if present { *word | span.mask } else { *word & !span.mask };
    }

    pub fn len(&self) -> u64 {
        self.spans().map(Span::len).sum()
    }

    /// The spans that have members, in ascending order.
    pub fn spans(&self) -> impl Iterator<Item = Span> {
        (0..)
            .zip(&self.words)
            .filter(|(_, mask)| **mask != 0)
            .map(|(word, &mask)| Span { word, mask })
    }

    pub fn members(&self) -> impl Iterator<Item = u32> {
        self.spans().flat_map(Span::members)
    }

    pub fn intersection(&self, other: &NodeSet) -> NodeSet {
        self.combine(other, |ours, theirs| ours & theirs)
    }

    pub fn union(&self, other: &NodeSet) -> NodeSet {
        self.combine(other, |ours, theirs| ours | theirs)
    }

    /// The members that pass a test.
    pub fn filter(&self, test: impl Fn(u32) -> bool) -> NodeSet {
        let mut passed = self.clone();
        for node in self.members().filter(|&node| !test(node)) {
            passed.set(Span::of(node), false);
        }
        passed
    }

    /// Keeps only the members that are in `other`, and returns how many were not.
    pub fn retain(&mut self, other: &NodeSet) -> u64 {
        let before = self.len();
        *self = self.intersection(other);
        before - self.len()
    }

    pub fn overlaps(&self, other: &NodeSet) -> bool {
        self.words
            .iter()
            .zip(&other.words)
            .any(|(ours, theirs)| ours & theirs != 0)
    }

    pub fn difference(&self, other: &NodeSet) -> NodeSet {
        self.combine(other, |ours, theirs| ours & !theirs)
    }

    fn combine(&self, other: &NodeSet, operation: impl Fn(u64, u64) -> u64) -> NodeSet {
        let pairs = self.words.iter().zip(&other.words);
        NodeSet {
            words: pairs.map(|(&ours, &theirs)| operation(ours, theirs)).collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spans_cover_exactly_their_range() {
        for range in [0..0, 5..5, 0..1, 0..64, 3..64, 63..65, 10..200, 128..192] {
            let members: Vec<u32> = Span::covering(range.clone()).flat_map(Span::members).collect();
            let runs: Vec<u32> = Span::covering(range.clone()).flat_map(Span::runs).flatten().collect();
            assert_eq!(members, range.collect::<Vec<_>>());
            assert_eq!(runs, members);
        }
    }

    #[test]
    fn first_takes_from_either_end() {
        let span = Span {
            word: 1,
            mask: 0b1011_0010 | 1 << 63,
        };
        assert_eq!(span.first(2, false).members().collect::<Vec<_>>(), [65, 68]);
        assert_eq!(span.first(2, true).members().collect::<Vec<_>>(), [71, 127]);
        assert_eq!(span.first(9, true), span);
    }
}

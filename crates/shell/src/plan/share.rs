// SPDX-License-Identifier: MPL-2.0
//! Dividing a number, or a set, as evenly as possible.

use std::ops::Range;

use ferroflux_format::Idset;

/// The share of `total` that falls to the one at `index` among `takers`. The first ones get more.
pub fn even_share(total: u64, takers: usize, index: usize) -> u64 {
    let (takers, index) = (takers as u64, index as u64);
    total / takers + u64::from(index < total % takers)
}

/// Deals `total` one at a time, passing over takers who are full. When all are, each has room for as many again.
pub fn deal(total: u64, capacities: &[u64]) -> Vec<u64> {
    let filled_to = |level: u64| {
        capacities
            .iter()
            .fold(0u64, |sum, &room| sum.saturating_add(room.min(level)))
    };
    let Some(rounds) = total.checked_div(filled_to(u64::MAX)) else {
        return (0..capacities.len())
            .map(|index| even_share(total, capacities.len(), index))
            .collect();
    };
    let rest = total % filled_to(u64::MAX);
    let (mut level, mut too_high) = (0, rest + 1);
    while too_high - level > 1 {
        let middle = level.midpoint(too_high);
        if filled_to(middle) <= rest {
            level = middle
        } else {
            too_high = middle
        }
    }
    let mut extras = rest - filled_to(level);
    let share = |&room: &u64| {
        let extra = u64::from(extras > 0 && room > level);
        extras -= extra;
        rounds * room + room.min(level) + extra
    };
    capacities.iter().map(share).collect()
}

/// The ids that fall to the one at `index` among `takers`. If there are too few, neighbours share one.
pub fn slice(ids: &Idset, takers: u32, index: u32) -> Idset {
    let Range { start, end } = slice_bounds(ids.len(), takers, index);
    ids.lowest(end).difference(&ids.lowest(start))
}

/// The positions of such a slice among `count` ids. There is always at least one.
pub fn slice_bounds(count: usize, takers: u32, index: u32) -> Range<usize> {
    let bound = |index: u32| count * index as usize / takers as usize;
    let start = bound(index);
    start..bound(index + 1).max(start + 1)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn slices_are_even_or_shared() {
        let slices = |ids: &str, takers| {
            let slice = |index| slice(&ids.parse().unwrap(), takers, index).to_string();
            (0..takers).map(slice).collect::<Vec<_>>()
        };
        assert_eq!(slices("0-3,8-9", 3), ["0-1", "2-3", "8-9"]);
        assert_eq!(slices("4-5", 4), ["4", "4", "5", "5"]);
        assert_eq!(slices("", 2), ["", ""]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn dealing_matches_doing_it_by_hand(total in 0..60u64, capacities in prop::collection::vec(1..6u64, 1..6)) {
            let rounds = (0..).flat_map(|_| 0..6);
            let turns = rounds.flat_map(|round| (0..capacities.len()).map(move |taker| (round, taker)));
            let mut expected = vec![0; capacities.len()];
            for (_, taker) in turns.filter(|&(round, taker)| round < capacities[taker]).take(total as usize) {
                expected[taker] += 1;
            }
            prop_assert_eq!(deal(total, &capacities), expected);
        }
    }
}

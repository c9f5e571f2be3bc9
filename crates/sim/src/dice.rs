// SPDX-License-Identifier: MPL-2.0
//! The one source of chance.

use std::ops::RangeInclusive;
use std::time::Duration;

/// Random choices that follow from a seed.
pub struct Dice(fastrand::Rng);

impl Dice {
    pub fn new(seed: u64) -> Dice {
        Dice(fastrand::Rng::with_seed(seed))
    }

    pub fn number(&mut self, range: RangeInclusive<u32>) -> u32 {
        self.0.u32(range)
    }

    pub fn one_in(&mut self, count: u32) -> bool {
        self.0.u32(..count) == 0
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.0.u32(..choices.len() as u32) as usize]
    }

    /// A time in a range of microseconds. Each order of magnitude is as likely as another.
    pub fn micros(&mut self, range: RangeInclusive<u64>) -> Duration {
        let magnitude = self.0.u32(range.start().ilog2()..=range.end().ilog2());
        Duration::from_micros(
            self.0
                .u64((1 << magnitude).max(*range.start())..=(2 << magnitude).min(*range.end())),
        )
    }

    /// As [`Dice::micros`], in milliseconds.
    pub fn millis(&mut self, range: RangeInclusive<u64>) -> Duration {
        self.micros(range.start() * 1000..=range.end() * 1000)
    }

    /// Any time up to `most`, evenly.
    pub fn up_to(&mut self, most: Duration) -> Duration {
        Duration::from_micros(self.0.u64(..=most.as_micros() as u64))
    }
}

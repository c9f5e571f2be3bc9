// SPDX-License-Identifier: MPL-2.0
//! How much a job's limits grow for a retry: `--retry-grow`.

use std::fmt;
use std::num::NonZeroU32;
use std::str::FromStr;
use std::time::Duration;

use ferroflux_format::{deserialize_from_str, duration};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// A number from 1 to 1000, held in thousandths so that equal requests can be hashed and shared.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct GrowthFactor(NonZeroU32);

impl GrowthFactor {
    const ONE: u32 = 1000;
    const MAX: f64 = 1000.0;

    fn parse(text: &str) -> Option<GrowthFactor> {
        let factor = text.parse().ok().filter(|factor| (1.0..=Self::MAX).contains(factor))?;
        NonZeroU32::new((factor * f64::from(Self::ONE)).round() as u32).map(GrowthFactor)
    }

    fn as_f64(self) -> f64 {
        f64::from(self.0.get()) / f64::from(Self::ONE)
    }

    /// The product with a count, rounded up.
    pub fn times_count(self, count: u64) -> u64 {
        let product = (u128::from(count) * u128::from(self.0.get())).div_ceil(Self::ONE.into());
        product.try_into().unwrap_or(u64::MAX)
    }

    /// The product with a time.
    pub fn times_duration(self, time: Duration) -> Duration {
        duration::saturating(time.as_secs_f64() * self.as_f64())
    }
}

/// The factor for each limit that grows after it has ended an attempt. As text it is `time=F,mem=F`, or one of those.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct RetryGrowth {
    /// For the time limit.
    pub time: Option<GrowthFactor>,
    /// For the memory.
    pub memory: Option<GrowthFactor>,
}

/// A part of a [`RetryGrowth`] that can't be read.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("expected time=FACTOR or mem=FACTOR, each at most once and with a factor from 1 to 1000, not {0:?}")]
pub struct BadRetryGrowth(String);

impl FromStr for RetryGrowth {
    type Err = BadRetryGrowth;

    fn from_str(text: &str) -> Result<Self, BadRetryGrowth> {
        let mut growth = RetryGrowth::default();
        for part in text.split(',').map(str::trim) {
            let bad = || BadRetryGrowth(part.to_owned());
            let (place, factor) = match part.split_once('=') {
                Some(("time", factor)) if growth.time.is_none() => (&mut growth.time, factor),
                Some(("mem", factor)) if growth.memory.is_none() => (&mut growth.memory, factor),
                _ => return Err(bad()),
            };
            *place = Some(GrowthFactor::parse(factor).ok_or_else(bad)?);
        }
        Ok(growth)
    }
}

impl fmt::Display for RetryGrowth {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts = [("time", self.time), ("mem", self.memory)]
            .into_iter()
            .filter_map(|(name, factor)| Some(format!("{name}={}", factor?.as_f64())));
        f.write_str(&Vec::from_iter(parts).join(","))
    }
}

impl Serialize for RetryGrowth {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for RetryGrowth {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserialize_from_str(deserializer, "a string such as \"time=2,mem=1.5\"")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn factors_are_read_and_applied() {
        let growth: RetryGrowth = "mem=1.1,time=3".parse().unwrap();
        assert_eq!(growth.to_string(), "time=3,mem=1.1");
        let (time, memory) = (growth.time.unwrap(), growth.memory.unwrap());
        assert_eq!(
            [1, 100, u64::MAX].map(|count| memory.times_count(count)),
            [2, 110, u64::MAX]
        );
        assert_eq!(time.times_duration(Duration::from_secs(20)), Duration::from_secs(60));
        assert_eq!(time.times_duration(Duration::MAX), Duration::MAX);
        for bad in [
            "",
            "2",
            "time",
            "time=0.5",
            "time=nan",
            "mem=inf",
            "cores=2",
            "time=2,time=3",
        ] {
            assert!(bad.parse::<RetryGrowth>().is_err(), "{bad}");
        }
    }
}

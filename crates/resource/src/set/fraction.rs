// SPDX-License-Identifier: MPL-2.0
//! Fractions of a GPU, as a job asks for them and as its R lists them.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use ferroflux_format::Rank;
use serde::{Deserialize, Serialize};

use super::ResourceSet;

/// More than none and at most all of one GPU. Its serde form is a number such as `0.25`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "f64", into = "f64")]
pub struct GpuFraction(u32);

/// A number is no [`GpuFraction`].
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("a fraction of a GPU is a number from 0.0001 to 1")]
pub struct FractionError;

impl GpuFraction {
    /// How many parts a GPU has. Fractions are counted in whole parts, so that their sums are exact.
    pub const PARTS: u32 = 10_000;

    /// The fraction that has so many of the [`Self::PARTS`].
    pub fn from_parts(parts: u32) -> Option<GpuFraction> {
        (1..=Self::PARTS).contains(&parts).then_some(GpuFraction(parts))
    }

    /// How many of the [`Self::PARTS`] it has.
    pub fn parts(self) -> u32 {
        self.0
    }

    /// Reads the `unit` of a GPU in a jobspec, such as `25%`.
    pub fn from_unit(unit: &str) -> Option<GpuFraction> {
        let percent: f64 = unit.strip_suffix('%')?.parse().ok()?;
        GpuFraction::try_from(percent / 100.0).ok()
    }

    /// The `unit` of a GPU in a jobspec that asks for this fraction.
    pub fn unit(self) -> String {
        format!("{}%", f64::from(self.0) * 100.0 / f64::from(Self::PARTS))
    }
}

impl TryFrom<f64> for GpuFraction {
    type Error = FractionError;

    /// Rounds down, so that six sixths still fit on one GPU.
    fn try_from(number: f64) -> Result<GpuFraction, FractionError> {
        // In binary, a number such as 0.29 is a little less than it says, and must not lose a part for that.
        let parts = number * f64::from(Self::PARTS) + 1e-6;
        let fraction = GpuFraction::from_parts(parts as u32);
        fraction.filter(|_| number <= 1.0).ok_or(FractionError)
    }
}

impl From<GpuFraction> for f64 {
    fn from(fraction: GpuFraction) -> f64 {
        f64::from(fraction.0) / f64::from(GpuFraction::PARTS)
    }
}

impl fmt::Display for GpuFraction {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}", f64::from(*self))
    }
}

impl FromStr for GpuFraction {
    type Err = FractionError;

    fn from_str(text: &str) -> Result<GpuFraction, FractionError> {
        text.parse::<f64>().or(Err(FractionError))?.try_into()
    }
}

/// For each rank and GPU id of a set, the fraction that the set holds. A GPU that is not listed is held as a whole.
pub type GpuFractions = BTreeMap<(Rank, u32), GpuFraction>;

/// An entry of `execution.gpu_fractions`.
#[derive(Serialize, Deserialize)]
pub(super) struct FractionEntry {
    pub rank: Rank,
    pub gpu: u32,
    pub fraction: GpuFraction,
}

impl ResourceSet {
    /// How many GPUs the set amounts to, with each fraction at its worth.
    pub fn gpu_amount(&self) -> f64 {
        let whole = self.gpu_count().saturating_sub(self.gpu_fractions.len());
        let parts: u64 = self.gpu_fractions.values().map(|it| u64::from(it.parts())).sum();
        whole as f64 + parts as f64 / f64::from(GpuFraction::PARTS)
    }

    fn has_gpu(&self, (rank, gpu): (Rank, u32)) -> bool {
        self.children(rank).is_some_and(|children| children.gpus.contains(gpu))
    }

    /// Takes over those of `fractions` that are of our GPUs.
    pub(super) fn adopt_fractions(&mut self, fractions: &GpuFractions) {
        for (&gpu, &fraction) in fractions {
            if self.has_gpu(gpu) {
                self.gpu_fractions.insert(gpu, fraction);
            }
        }
    }

    /// The fractions of the union of two sets, which has as much of each GPU as the set that has more of it.
    pub(super) fn joined_fractions(&self, other: &ResourceSet) -> GpuFractions {
        let mut joined = GpuFractions::new();
        for (one, another) in [(self, other), (other, self)] {
            for (&gpu, &fraction) in &one.gpu_fractions {
                if let Some(&theirs) = another.gpu_fractions.get(&gpu) {
                    joined.insert(gpu, fraction.max(theirs));
                } else if !another.has_gpu(gpu) {
                    joined.insert(gpu, fraction);
                }
            }
        }
        joined
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_fraction_survives_as_a_number_and_as_a_unit() {
        for fraction in (1..=GpuFraction::PARTS).map(GpuFraction) {
            assert_eq!(fraction.to_string().parse(), Ok(fraction));
            assert_eq!(GpuFraction::from_unit(&fraction.unit()), Some(fraction));
        }
        assert_eq!(GpuFraction::try_from(1.0 / 6.0).unwrap().unit(), "16.66%");
        for text in ["0", "0.00009", "-0.5", "1.00001", "nan", "inf", "half", ""] {
            assert_eq!(text.parse::<GpuFraction>(), Err(FractionError), "{text}");
        }
    }
}

// SPDX-License-Identifier: MPL-2.0
//! Urgency, which users set, and the priority that follows from it (RFC 30).

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// The error for a value that is not an urgency.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("urgency must be a number from 0 to 31, or hold, default or expedite, not {0:?}")]
pub struct BadUrgency(String);

/// How important its owner thinks a job is, from 0 to 31.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "i64", try_from = "i64")]
pub struct Urgency(u8);

impl Urgency {
    /// The job gets no resources.
    pub const HOLD: Self = Self(0);
    /// The default, which is also the most that a guest may ask for.
    pub const DEFAULT: Self = Self(16);
    /// The job gets the highest priority.
    pub const EXPEDITE: Self = Self(31);

    /// The number.
    pub const fn get(self) -> u8 {
        self.0
    }
}

impl Default for Urgency {
    fn default() -> Self {
        Self::DEFAULT
    }
}

impl From<Urgency> for i64 {
    fn from(urgency: Urgency) -> Self {
        urgency.0.into()
    }
}

impl TryFrom<i64> for Urgency {
    type Error = BadUrgency;

    fn try_from(number: i64) -> Result<Self, BadUrgency> {
        match u8::try_from(number) {
            Ok(number) if number <= Self::EXPEDITE.0 => Ok(Self(number)),
            _ => Err(BadUrgency(number.to_string())),
        }
    }
}

impl FromStr for Urgency {
    type Err = BadUrgency;

    fn from_str(text: &str) -> Result<Self, BadUrgency> {
        match text.to_ascii_lowercase().as_str() {
            "hold" => Ok(Self::HOLD),
            "default" => Ok(Self::DEFAULT),
            "expedite" => Ok(Self::EXPEDITE),
            number => number
                .parse::<i64>()
                .map_err(|_| BadUrgency(text.to_owned()))?
                .try_into(),
        }
    }
}

impl fmt::Display for Urgency {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A job's place in the queue: the higher, the sooner.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Priority(pub u32);

impl Priority {
    /// The job is not offered to the scheduler.
    pub const HELD: Self = Self(0);
    /// The priority of an expedited job.
    pub const MAX: Self = Self(u32::MAX);
}

impl From<Urgency> for Priority {
    /// The priority of a job when the site has no rule of its own.
    fn from(urgency: Urgency) -> Self {
        if urgency == Urgency::EXPEDITE {
            Self::MAX
        } else {
            Self(urgency.0.into())
        }
    }
}

impl fmt::Display for Priority {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_range_of_rfc_30_is_an_urgency() {
        assert_eq!("Expedite".parse(), Ok(Urgency::EXPEDITE));
        assert_eq!("0".parse(), Ok(Urgency::HOLD));
        for bad in ["32", "-1", "272", "", "soon"] {
            assert!(bad.parse::<Urgency>().is_err(), "{bad}");
        }
    }

    #[test]
    fn hold_and_expedite_are_the_extremes_of_priority() {
        let priorities = [Urgency::HOLD, Urgency::DEFAULT, Urgency::EXPEDITE].map(Priority::from);
        assert_eq!(priorities, [Priority::HELD, Priority(16), Priority::MAX]);
    }
}

// SPDX-License-Identifier: MPL-2.0
//! A job's place in an array, and the bounds that an array may have.

use std::fmt;
use std::str::FromStr;

use ferroflux_format::{ArrayId, JobId, deserialize_from_str};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// A job's place in its array.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Element {
    /// The array.
    pub array: ArrayId,
    /// The job's index. No two of an array's present jobs have the same.
    pub index: u32,
    /// The number of its copy, if it was submitted with `--cc`.
    pub cc: Option<u32>,
}

/// The part of a `submit` event that relates the job to others. An ordinary job has none.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Membership {
    /// Its place, if it is in an array.
    pub element: Option<Element>,
    /// The job that it runs in place of, which had ended without completing.
    pub replaces: Option<JobId>,
}

/// The bounds of an array. In a change of bounds, `None` leaves that bound as it is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ArrayBounds {
    /// How many of its jobs may run at once. Zero lifts the bound.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_running: Option<u32>,
    /// After more failures than this, the rest of its jobs are canceled.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_fails: Option<MaxFails>,
}

impl ArrayBounds {
    /// These bounds after `change`. The result never has a `max_running` of zero.
    pub fn changed_by(self, change: ArrayBounds) -> ArrayBounds {
        ArrayBounds {
            max_running: change.max_running.or(self.max_running).filter(|&most| most > 0),
            max_fails: change.max_fails.or(self.max_fails),
        }
    }
}

/// How many of an array's jobs may fail. Its text, in JSON too, is a count such as `3` or a percentage such as `2.5%`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MaxFails {
    /// So many jobs.
    Count(u64),
    /// This percentage of all its jobs, from 0 to 100.
    Percent(f64),
}

/// The error for text that is not a [`MaxFails`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("expected a number of failures, or a percentage from 0% to 100%, not {0:?}")]
pub struct BadMaxFails(String);

impl MaxFails {
    /// Whether `failures` are too many for an array of `jobs`, which is `None` while more jobs may come.
    pub fn is_exceeded(self, failures: u64, jobs: Option<u64>) -> bool {
        match self {
            MaxFails::Count(most) => failures > most,
            MaxFails::Percent(most) => jobs.is_some_and(|jobs| (failures * 100) as f64 / jobs as f64 > most),
        }
    }
}

impl FromStr for MaxFails {
    type Err = BadMaxFails;

    fn from_str(text: &str) -> Result<MaxFails, BadMaxFails> {
        let parsed = match text.strip_suffix('%') {
            Some(number) => {
                let percent = number.parse().ok().filter(|percent| (0.0..=100.0).contains(percent));
                percent.map(MaxFails::Percent)
            }
            None => text.parse().ok().map(MaxFails::Count),
        };
        parsed.ok_or_else(|| BadMaxFails(text.to_owned()))
    }
}

impl fmt::Display for MaxFails {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            MaxFails::Count(count) => write!(f, "{count}"),
            MaxFails::Percent(percent) => write!(f, "{percent}%"),
        }
    }
}

impl Serialize for MaxFails {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for MaxFails {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserialize_from_str(deserializer, "a string such as \"3\" or \"10%\"")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bound_is_exceeded_only_by_more_failures_than_it_names() {
        for (text, allowed, jobs) in [("0", 0, 9), ("2", 2, 9), ("10%", 20, 200), ("0.57%", 57, 10_000)] {
            let bound: MaxFails = text.parse().unwrap();
            assert_eq!(bound.to_string(), text);
            assert!(!bound.is_exceeded(allowed, Some(jobs)), "{text}");
            assert!(bound.is_exceeded(allowed + 1, Some(jobs)), "{text}");
        }
        assert!(!MaxFails::Percent(0.0).is_exceeded(5, None));
        for bad in ["", "%", "-1", "1.5", "101%", "nan%"] {
            assert!(bad.parse::<MaxFails>().is_err(), "{bad}");
        }
    }
}

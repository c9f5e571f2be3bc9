// SPDX-License-Identifier: MPL-2.0
//! Flux Standard Duration (RFC 23): a non-negative number with an optional unit, or infinity.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Deserializer, de};

/// Units and their lengths in seconds. `ms` comes before `s`, which it ends with.
const UNITS: [(&str, f64); 5] = [("ms", 1e-3), ("s", 1.0), ("m", 60.0), ("h", 3600.0), ("d", 86400.0)];

/// Text that is not a duration.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("invalid duration {0:?}: expected a number of 0 or more with an optional unit (ms, s, m, h, d), or inf")]
pub struct DurationError(String);

/// A duration in a configuration or an option: text, or a number of seconds. Infinity is [`Duration::MAX`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Fsd(pub Duration);

impl Fsd {
    /// The duration as a limit. Zero and infinity both mean no limit, and give `None`.
    pub fn limit(self) -> Option<Duration> {
        Some(self.0).filter(|limit| !limit.is_zero() && *limit != Duration::MAX)
    }
}

impl FromStr for Fsd {
    type Err = DurationError;

    fn from_str(text: &str) -> Result<Fsd, DurationError> {
        parse(text).map(|seconds| Fsd(saturating(seconds)))
    }
}

impl fmt::Display for Fsd {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.pad(&format(if self.0 == Duration::MAX {
            f64::INFINITY
        } else {
            self.0.as_secs_f64()
        }))
    }
}

impl<'de> Deserialize<'de> for Fsd {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Fsd, D::Error> {
        match serde_json::Value::deserialize(deserializer)? {
            serde_json::Value::String(text) => text.parse(),
            other => other.to_string().parse(),
        }
        .map_err(de::Error::custom)
    }
}

/// Parses a duration into seconds. A bare number is seconds. The result is never negative or NaN, but may be infinite.
pub fn parse(text: &str) -> Result<f64, DurationError> {
    parse_with_default_unit(text, 1.0)
}

/// Like [`parse`], but a bare number counts units of `unit_seconds`: a job's time limit is in minutes.
pub fn parse_with_default_unit(text: &str, unit_seconds: f64) -> Result<f64, DurationError> {
    if text.eq_ignore_ascii_case("inf") || text.eq_ignore_ascii_case("infinity") {
        return Ok(f64::INFINITY);
    }
    let with_unit = UNITS
        .iter()
        .find_map(|&(suffix, seconds)| Some((text.strip_suffix(suffix)?, seconds)));
    let (number, unit_seconds) = with_unit.unwrap_or((text, unit_seconds));
    match number.parse::<f64>().map(|number| number * unit_seconds) {
        // `abs` turns "-0" into plain zero.
        Ok(seconds) if seconds.is_finite() && seconds >= 0.0 => Ok(seconds.abs()),
        _ => Err(DurationError(text.to_owned())),
    }
}

/// Writes seconds in the largest unit that leaves a number of at least 1, to six significant digits: `1.5h`.
pub fn format(seconds: f64) -> String {
    if seconds == f64::INFINITY {
        return "infinity".to_owned();
    }
    if seconds.is_nan() || seconds <= 0.0 {
        return "0s".to_owned();
    }
    let (suffix, unit) = UNITS
        .into_iter()
        .rfind(|&(_, unit)| seconds >= unit)
        .unwrap_or(UNITS[0]);
    let number = seconds / unit;
    let rounded = format!("{number:.5e}").parse().unwrap_or(number);
    format!("{rounded}{suffix}")
}

/// Converts seconds to a [`Duration`] without panicking: negative numbers and NaN give zero, huge ones the maximum.
pub fn saturating(seconds: f64) -> Duration {
    Duration::try_from_secs_f64(seconds).unwrap_or(if seconds > 0.0 { Duration::MAX } else { Duration::ZERO })
}

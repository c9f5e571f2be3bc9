// SPDX-License-Identifier: MPL-2.0
//! Values that an option may spell as a number or as text.

use ferroflux_format::{duration, size};
use serde::Deserialize;
use serde_json::Value;

/// An option that is on or off. `-o NAME` alone gives it the value 1.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(try_from = "Value")]
pub struct Switch(pub bool);

impl TryFrom<Value> for Switch {
    type Error = String;

    fn try_from(value: Value) -> Result<Switch, String> {
        let on = value.as_bool().or_else(|| value.as_u64().map(|number| number != 0));
        on.map(Switch)
            .ok_or_else(|| format!("expected true, false, 1 or 0, not {value}"))
    }
}

/// A time in seconds, given as a number or a duration (RFC 23). `none` is infinite.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "Value")]
pub struct Seconds(pub f64);

impl TryFrom<Value> for Seconds {
    type Error = String;

    fn try_from(value: Value) -> Result<Seconds, String> {
        match value.as_str() {
            Some("none") => Ok(Seconds(f64::INFINITY)),
            Some(text) => duration::parse(text).map(Seconds).map_err(|error| error.to_string()),
            None => {
                let seconds = value.as_f64().filter(|seconds| *seconds >= 0.0);
                seconds
                    .map(Seconds)
                    .ok_or_else(|| format!("expected a duration such as 30s, not {value}"))
            }
        }
    }
}

/// A number of bytes above zero, given as a number or as text such as `10M`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "Value")]
pub struct ByteCount(pub u64);

impl TryFrom<Value> for ByteCount {
    type Error = String;

    fn try_from(value: Value) -> Result<ByteCount, String> {
        let bytes = match value.as_str() {
            Some(text) => Some(size::parse(text).map_err(|error| error.to_string())?),
            None => value.as_u64(),
        };
        bytes
            .filter(|bytes| *bytes > 0)
            .map(ByteCount)
            .ok_or_else(|| format!("expected a size such as 10M, not {value}"))
    }
}

// SPDX-License-Identifier: MPL-2.0
//! The failures that a job retries: `--retry-on`.

use std::fmt;
use std::str::FromStr;

use ferroflux_format::{Idset, deserialize_from_str};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

const TIMEOUT: &str = "timeout";
const OUT_OF_MEMORY: &str = "oom";

/// A list of failures. As text it is exit codes, ranges of them, `timeout` and `oom`, with commas and in any order.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct RetryCauses {
    /// Exit codes as a shell reports them, so that a signal is 128 plus its number.
    pub exit_codes: Idset,
    /// Whether reaching the time limit is one of them.
    pub timeout: bool,
    /// Whether running out of memory is one of them.
    pub out_of_memory: bool,
}

/// A part of a list of failures that names none.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("expected exit codes from 1 to 255, ranges such as 64-78, timeout or oom, not {0:?}")]
pub struct BadRetryCause(String);

impl FromStr for RetryCauses {
    type Err = BadRetryCause;

    fn from_str(text: &str) -> Result<Self, BadRetryCause> {
        let mut causes = RetryCauses::default();
        for part in text.split(',').map(str::trim) {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            match (part, first.parse::<u8>(), last.parse::<u8>()) {
                (TIMEOUT, ..) => causes.timeout = true,
                (OUT_OF_MEMORY, ..) => causes.out_of_memory = true,
                (_, Ok(first @ 1..), Ok(last)) if first <= last => {
                    causes.exit_codes.insert_range(first.into()..=last.into());
                }
                _ => return Err(BadRetryCause(part.to_owned())),
            }
        }
        Ok(causes)
    }
}

impl fmt::Display for RetryCauses {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts = [
            (!self.exit_codes.is_empty()).then(|| self.exit_codes.to_string()),
            self.timeout.then(|| TIMEOUT.to_owned()),
            self.out_of_memory.then(|| OUT_OF_MEMORY.to_owned()),
        ];
        f.write_str(&Vec::from_iter(parts.into_iter().flatten()).join(","))
    }
}

impl Serialize for RetryCauses {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for RetryCauses {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserialize_from_str(deserializer, "a string such as \"3,64-78,timeout\"")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn causes_come_in_any_order() {
        let causes: RetryCauses = "oom,75, 3,64-74,timeout,3".parse().unwrap();
        assert_eq!(causes.to_string(), "3,64-75,timeout,oom");
        for bad in ["", "0", "256", "3,", "9-3", "-1", "time", "1-2-3"] {
            assert!(bad.parse::<RetryCauses>().is_err(), "{bad}");
        }
    }
}

// SPDX-License-Identifier: MPL-2.0
//! Measured use of processors and memory.

use std::time::Duration;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// The processor time and memory of one task, or of all tasks of an attempt.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    /// User and system time, summed over the tasks. JSON has it in seconds.
    #[serde(serialize_with = "write_seconds", deserialize_with = "read_seconds")]
    pub cpu_time: Duration,
    /// The peak resident memory of the largest task, in bytes.
    pub max_rss: u64,
}

impl Usage {
    /// The processor time in seconds, cut to the whole microseconds that JSON carries.
    pub fn cpu_seconds(self) -> f64 {
        seconds(self.cpu_time)
    }

    /// Adds the usage of further tasks.
    pub fn add(&mut self, other: Usage) {
        self.cpu_time = self.cpu_time.saturating_add(other.cpu_time);
        self.max_rss = self.max_rss.max(other.max_rss);
    }
}

fn seconds(time: Duration) -> f64 {
    time.as_micros() as f64 / 1e6
}

fn write_seconds<S: Serializer>(time: &Duration, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_f64(seconds(*time))
}

fn read_seconds<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
    // Rounding gives back exactly the microseconds that were written. The cast saturates.
    f64::deserialize(deserializer).map(|seconds| Duration::from_micros((seconds * 1e6).round() as u64))
}

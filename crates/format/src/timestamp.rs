// SPDX-License-Identifier: MPL-2.0
//! Wall-clock time as the Flux protocols carry it: seconds since the Unix epoch, as a JSON number.

use std::fmt;
use std::ops::{Add, AddAssign, Sub};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Deserializer, Serialize, Serializer};

const MICROS_PER_SECOND: u64 = 1_000_000;

/// An instant, in whole microseconds since the epoch. All arithmetic saturates.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Timestamp(u64);

impl Timestamp {
    /// The epoch, which several protocols use for "unset".
    pub const ZERO: Timestamp = Timestamp(0);
    /// Later than every other instant.
    pub const MAX: Timestamp = Timestamp(u64::MAX);

    /// Reads the system clock.
    pub fn now() -> Timestamp {
        Timestamp::ZERO + SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default()
    }

    /// The instant that many microseconds after the epoch.
    pub const fn from_micros(micros: u64) -> Timestamp {
        Timestamp(micros)
    }

    /// The instant that many seconds after the epoch.
    pub const fn from_secs(seconds: u64) -> Timestamp {
        Timestamp(seconds.saturating_mul(MICROS_PER_SECOND))
    }

    /// Rounds to a microsecond. Negative numbers and NaN give [`Self::ZERO`], and huge ones [`Self::MAX`].
    pub fn from_secs_f64(seconds: f64) -> Timestamp {
        Timestamp((seconds * MICROS_PER_SECOND as f64).round() as u64)
    }

    /// Microseconds since the epoch.
    pub const fn as_micros(self) -> u64 {
        self.0
    }

    /// Whole seconds since the epoch.
    pub const fn as_secs(self) -> u64 {
        self.0 / MICROS_PER_SECOND
    }

    /// Seconds since the epoch.
    pub fn as_secs_f64(self) -> f64 {
        self.0 as f64 / MICROS_PER_SECOND as f64
    }

    /// The time from `earlier` to this instant, or zero if `earlier` is later.
    pub fn since(self, earlier: Timestamp) -> Duration {
        Duration::from_micros(self.0.saturating_sub(earlier.0))
    }

    /// Appends the same text as `Display`, which is also a JSON number, without the cost of formatting.
    pub fn write_to(self, buffer: &mut Vec<u8>) {
        let mut digits = itoa::Buffer::new();
        buffer.extend_from_slice(digits.format(self.as_secs()).as_bytes());
        // The leading 1 pads the fraction to six digits, and its place is taken by the point.
        let fraction = digits.format(MICROS_PER_SECOND + self.0 % MICROS_PER_SECOND);
        buffer.push(b'.');
        buffer.extend_from_slice(&fraction.as_bytes()[1..]);
    }
}

fn micros(duration: Duration) -> u64 {
    duration.as_micros().try_into().unwrap_or(u64::MAX)
}

impl Add<Duration> for Timestamp {
    type Output = Timestamp;

    fn add(self, duration: Duration) -> Timestamp {
        Timestamp(self.0.saturating_add(micros(duration)))
    }
}

impl AddAssign<Duration> for Timestamp {
    fn add_assign(&mut self, duration: Duration) {
        *self = *self + duration;
    }
}

impl Sub<Duration> for Timestamp {
    type Output = Timestamp;

    fn sub(self, duration: Duration) -> Timestamp {
        Timestamp(self.0.saturating_sub(micros(duration)))
    }
}

/// Seconds with six decimals.
impl fmt::Display for Timestamp {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}.{:06}", self.as_secs(), self.0 % MICROS_PER_SECOND)
    }
}

impl Serialize for Timestamp {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_f64(self.as_secs_f64())
    }
}

impl<'de> Deserialize<'de> for Timestamp {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        f64::deserialize(deserializer).map(Timestamp::from_secs_f64)
    }
}

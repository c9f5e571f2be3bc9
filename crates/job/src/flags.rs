// SPDX-License-Identifier: MPL-2.0
//! The flags of a job, given at submission or by a `set-flags` event (RFC 21).

use std::ops::{BitOr, BitOrAssign};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// The error for a name that is not one of the flags that a submitter may set.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("unknown job flag {0:?}: use debug, waitable or novalidate")]
pub struct UnknownFlag(String);

/// A set of job flags, which messages carry as the sum of their numbers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Flags(pub u32);

impl Flags {
    /// No flag.
    pub const NONE: Self = Self(0);
    /// The job manager logs `debug.` events.
    pub const DEBUG: Self = Self(2);
    /// The result is kept until `job-manager.wait` takes it.
    pub const WAITABLE: Self = Self(4);
    /// Ingest skips its checks. Only the instance owner may ask for it.
    pub const NOVALIDATE: Self = Self(8);
    /// The instance owner has updated the job past its limits, so its user may no longer update it.
    pub const IMMUTABLE: Self = Self(1 << 16);
    /// The flags that a submitter may set.
    pub const SUBMITTABLE: Self = Self(Self::DEBUG.0 | Self::WAITABLE.0 | Self::NOVALIDATE.0);

    /// Whether every flag of `other` is set.
    pub const fn contains(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }

    /// The flag of this name, if there is one.
    pub fn named(name: &str) -> Option<Self> {
        match name {
            "debug" => Some(Self::DEBUG),
            "waitable" => Some(Self::WAITABLE),
            "novalidate" => Some(Self::NOVALIDATE),
            "immutable" => Some(Self::IMMUTABLE),
            _ => None,
        }
    }
}

impl BitOr for Flags {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl BitOrAssign for Flags {
    fn bitor_assign(&mut self, other: Self) {
        self.0 |= other.0;
    }
}

impl FromStr for Flags {
    type Err = UnknownFlag;

    /// Reads a comma-separated list of the flags that a submitter may set.
    fn from_str(text: &str) -> Result<Self, UnknownFlag> {
        text.split(',')
            .try_fold(Self::NONE, |flags, name| match Self::named(name) {
                Some(flag) if Self::SUBMITTABLE.contains(flag) => Ok(flags | flag),
                _ => Err(UnknownFlag(name.to_owned())),
            })
    }
}

// SPDX-License-Identifier: MPL-2.0
//! The numbers that name brokers and users (RFC 3).

use std::fmt;
use std::num::ParseIntError;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

macro_rules! number_type {
    ($(#[$documentation:meta])* $name:ident) => {
        $(#[$documentation])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(transparent)]
        pub struct $name(pub u32);

        impl fmt::Display for $name {
            fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
                self.0.fmt(formatter)
            }
        }

        impl FromStr for $name {
            type Err = ParseIntError;

            fn from_str(text: &str) -> Result<Self, ParseIntError> {
                text.parse().map(Self)
            }
        }
    };
}

number_type! {
    /// A broker's position in its instance.
    Rank
}

number_type! {
    /// A numeric user id.
    UserId
}

impl Rank {
    /// The broker at the root of the tree.
    pub const LEADER: Rank = Rank(0);

    /// The rank as an index into a table of brokers.
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

impl UserId {
    /// No user in particular: unset credentials, or "every user" in a query.
    pub const UNKNOWN: UserId = UserId(u32::MAX);
}

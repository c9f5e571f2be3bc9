// SPDX-License-Identifier: MPL-2.0
//! The error codes of PMI-1, shared by the wire protocol and the C interface.

use std::fmt;

/// A nonzero `rc`. Other servers send codes of their own, so this is an open set.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Code(pub i32);

impl Code {
    pub const FAIL: Self = Self(-1);
    pub const INIT: Self = Self(1);
    pub const NO_MEMORY: Self = Self(2);
    pub const INVALID_ARG: Self = Self(3);
    pub const INVALID_KEY: Self = Self(4);
    pub const INVALID_KEY_LENGTH: Self = Self(5);
    pub const INVALID_VALUE: Self = Self(6);
    pub const INVALID_VALUE_LENGTH: Self = Self(7);
    pub const INVALID_LENGTH: Self = Self(8);
}

impl fmt::Display for Code {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match *self {
            Self::FAIL => "operation failed",
            Self::INIT => "PMI is not initialized",
            Self::NO_MEMORY => "out of space",
            Self::INVALID_ARG => "invalid argument",
            Self::INVALID_KEY => "invalid key",
            Self::INVALID_KEY_LENGTH => "the key is too long",
            Self::INVALID_VALUE => "invalid value",
            Self::INVALID_VALUE_LENGTH => "the value is too long",
            Self::INVALID_LENGTH => "invalid length",
            Self(other) => return write!(f, "error {other}"),
        })
    }
}

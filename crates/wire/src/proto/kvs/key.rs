// SPDX-License-Identifier: MPL-2.0
//! The full name of a key.

use std::borrow::Cow;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::binary::{Malformed, Pack, Unpacker};

/// The namespace that always exists, and belongs to the instance owner.
pub const PRIMARY: &str = "primary";

/// The directory of the primary namespace where services keep data that they can rebuild. Dumps leave it out.
pub const PRIVATE_DIRECTORY: &str = "ferroflux";

/// A key and its namespace. A string converts to a key of the primary namespace.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Key {
    /// The namespace.
    pub namespace: Cow<'static, str>,
    /// Names joined by dots. Empty names are ignored, so `.` is the root.
    #[serde(rename = "key")]
    pub path: String,
}

impl Key {
    /// The key `path` of a namespace.
    pub fn new(namespace: impl Into<Cow<'static, str>>, path: impl Into<String>) -> Key {
        Key {
            namespace: namespace.into(),
            path: path.into(),
        }
    }

    pub(super) fn pack(&self, out: &mut Vec<u8>) {
        out.pack_text(&self.namespace);
        out.pack_text(&self.path);
    }

    pub(super) fn unpack(input: &mut Unpacker) -> Result<Key, Malformed> {
        Ok(match input.text()? {
            PRIMARY => Key::from(input.text()?),
            namespace => Key::new(namespace.to_owned(), input.text()?),
        })
    }
}

impl From<String> for Key {
    fn from(path: String) -> Key {
        Key::new(PRIMARY, path)
    }
}

impl From<&str> for Key {
    fn from(path: &str) -> Key {
        Key::new(PRIMARY, path)
    }
}

impl From<&Key> for Key {
    fn from(key: &Key) -> Key {
        key.clone()
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.namespace != PRIMARY {
            write!(f, "{}::", self.namespace)?;
        }
        f.write_str(&self.path)
    }
}

// SPDX-License-Identifier: MPL-2.0
//! Arguments, paths and environment variables, which are bytes, inside JSON, which is Unicode.
//!
//! Valid UTF-8 stands for itself. Any other byte `B` is written as the private-use character U+10FF00 + `B`, and so is
//! each byte of a character that is itself in U+10FF80 to U+10FFFF. Every byte string thus has exactly one encoding,
//! which any JSON parser accepts.

use std::borrow::{Borrow, Cow};
use std::ffi::{OsStr, OsString};
use std::fmt;
use std::os::unix::ffi::{OsStrExt, OsStringExt};

use serde::{Deserialize, Serialize};

const ESCAPE_BASE: u32 = 0x10_ff00;
/// The first byte of every escape in UTF-8.
const ESCAPE_LEAD: u8 = 0xf4;

/// A string of bytes, held in its encoded form.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct ByteString(String);

fn escaped_byte(character: char) -> Option<u8> {
    u32::from(character)
        .checked_sub(ESCAPE_BASE)
        .filter(|&byte| byte >= 0x80)
        .map(|byte| byte as u8)
}

impl ByteString {
    /// Encodes any bytes.
    pub fn from_bytes(bytes: &[u8]) -> ByteString {
        if let Ok(text) = str::from_utf8(bytes)
            && !bytes.contains(&ESCAPE_LEAD)
        {
            return ByteString(text.to_owned());
        }
        let escape = |&byte: &u8| char::from_u32(ESCAPE_BASE + u32::from(byte));
        let mut encoded = String::with_capacity(bytes.len());
        for chunk in bytes.utf8_chunks() {
            for character in chunk.valid().chars() {
                match escaped_byte(character) {
                    Some(_) => encoded.extend(character.encode_utf8(&mut [0; 4]).as_bytes().iter().filter_map(escape)),
                    None => encoded.push(character),
                }
            }
            encoded.extend(chunk.invalid().iter().filter_map(escape));
        }
        ByteString(encoded)
    }

    /// Encodes an argument, a path or a variable.
    pub fn from_os_str(text: impl AsRef<OsStr>) -> ByteString {
        ByteString::from_bytes(text.as_ref().as_bytes())
    }

    /// Wraps a string that is already encoded, such as any string inside a jobspec.
    pub fn from_encoded(encoded: impl Into<String>) -> ByteString {
        ByteString(encoded.into())
    }

    /// The encoded form, which is the text itself for all ordinary UTF-8.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The encoded form.
    pub fn into_string(self) -> String {
        self.0
    }

    /// The original bytes.
    pub fn to_bytes(&self) -> Cow<'_, [u8]> {
        ByteString::decode(&self.0)
    }

    /// The original bytes, as an argument or a path.
    pub fn to_os_string(&self) -> OsString {
        OsString::from_vec(self.to_bytes().into_owned())
    }

    /// The original bytes of any string inside a jobspec.
    pub fn decode(encoded: &str) -> Cow<'_, [u8]> {
        if !encoded.as_bytes().contains(&ESCAPE_LEAD) {
            return Cow::Borrowed(encoded.as_bytes());
        }
        let mut bytes = Vec::with_capacity(encoded.len());
        for character in encoded.chars() {
            match escaped_byte(character) {
                Some(byte) => bytes.push(byte),
                None => bytes.extend_from_slice(character.encode_utf8(&mut [0; 4]).as_bytes()),
            }
        }
        Cow::Owned(bytes)
    }
}

impl From<&str> for ByteString {
    fn from(text: &str) -> ByteString {
        ByteString::from_bytes(text.as_bytes())
    }
}

impl Borrow<str> for ByteString {
    fn borrow(&self) -> &str {
        &self.0
    }
}

/// For people: bytes that are not UTF-8 show as U+FFFD.
impl fmt::Display for ByteString {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.pad(&String::from_utf8_lossy(&self.to_bytes()))
    }
}

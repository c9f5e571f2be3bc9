// SPDX-License-Identifier: MPL-2.0
//! One line of the protocol: `key=value` tuples in any order, with any blanks between them.

use std::fmt;
use std::str::FromStr;

/// The longest line that either side reads. It leaves room for launchers whose values are longer than ours.
pub(crate) const MAX_LINE: usize = 64 * 1024;

const BLANKS: [char; 2] = [' ', '\t'];

/// The other side does not speak PMI-1. RFC 13 asks that the connection be closed and the program aborted.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ProtocolError(String);

impl ProtocolError {
    pub(crate) fn new(problem: impl Into<String>) -> Self {
        Self(problem.into())
    }

    /// An error that quotes the start of the offending line.
    pub(crate) fn in_line(problem: impl fmt::Display, line: &str) -> Self {
        let start = &line[..line.floor_char_boundary(80)];
        Self(format!(
            "{problem} in {start:?}{}",
            if start.len() < line.len() { "..." } else { "" }
        ))
    }
}

impl fmt::Display for ProtocolError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for ProtocolError {}

/// The text of a line that has lost its newline.
pub(crate) fn text(line: &[u8]) -> Result<&str, ProtocolError> {
    match str::from_utf8(line) {
        Ok(text) if !text.contains('\0') => Ok(text),
        _ => Err(ProtocolError::in_line(
            "bytes that are not text",
            &String::from_utf8_lossy(line),
        )),
    }
}

/// Whether `text` can be the value of a tuple in the middle of a line.
pub(crate) fn is_word(text: &str) -> bool {
    !text.is_empty() && !text.contains(|c: char| c == ' ' || c.is_ascii_control())
}

/// Whether `text` can be the value of the last tuple of a line.
pub(crate) fn is_string(text: &str) -> bool {
    !text.contains(['\n', '\0'])
}

#[derive(Clone, Copy)]
pub(crate) struct PmiLine<'a>(pub &'a str);

impl<'a> PmiLine<'a> {
    /// Splits the line where the first tuple named `key` starts, and returns what precedes it and what follows its `=`.
    fn split(self, key: &str) -> Option<(&'a str, &'a str)> {
        self.0.match_indices(key).find_map(|(at, _)| {
            let (before, after) = (&self.0[..at], self.0[at + key.len()..].strip_prefix('=')?);
            (before.is_empty() || before.ends_with(BLANKS)).then_some((before, after))
        })
    }

    pub fn get(self, key: &str) -> Option<&'a str> {
        self.split(key)?.1.split(BLANKS).next()
    }

    /// Takes out a tuple whose value may hold blanks, and returns the rest of the line and that value.
    ///
    /// Such a value runs to the end of the line, unless one of the `required` tuples has yet to come.
    pub fn take_string(self, key: &str, required: &[&str]) -> (Self, Option<&'a str>) {
        match self.split(key) {
            Some((before, value)) if required.iter().all(|key| PmiLine(before).get(key).is_some()) => {
                (PmiLine(before), Some(value))
            }
            _ => (self, self.get(key)),
        }
    }

    pub fn word(self, key: &str) -> Result<&'a str, ProtocolError> {
        self.get(key)
            .filter(|word| !word.is_empty())
            .ok_or_else(|| self.missing(key))
    }

    pub fn number<T: FromStr>(self, key: &str) -> Result<T, ProtocolError> {
        self.optional_number(key)?.ok_or_else(|| self.missing(key))
    }

    pub fn optional_number<T: FromStr>(self, key: &str) -> Result<Option<T>, ProtocolError> {
        let parse = |word: &str| {
            word.parse()
                .map_err(|_| self.error(format_args!("a bad number for {key}")))
        };
        self.get(key).map(parse).transpose()
    }

    pub fn missing(self, key: &str) -> ProtocolError {
        self.error(format_args!("no {key}="))
    }

    pub fn error(self, problem: impl fmt::Display) -> ProtocolError {
        ProtocolError::in_line(problem, self.0)
    }
}

// SPDX-License-Identifier: MPL-2.0
//! Eventlogs (RFC 18): one JSON object per line, with a timestamp, a name and an optional context.

use std::borrow::Cow;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Map, Value};

use crate::Timestamp;
use crate::json::{self, JsonError};

/// One event, fully parsed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    /// When it happened.
    pub timestamp: Timestamp,
    /// What happened.
    pub name: String,
    /// The details. An empty context is not written.
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    pub context: Map<String, Value>,
}

/// One event that borrows from its line and leaves the context unparsed, for readers that must be fast.
#[derive(Clone, Debug, Deserialize)]
pub struct RawEntry<'a> {
    /// When it happened.
    pub timestamp: Timestamp,
    /// What happened.
    #[serde(borrow)]
    pub name: Cow<'a, str>,
    /// The details, if any.
    #[serde(borrow)]
    pub context: Option<&'a RawValue>,
}

/// A line of an eventlog that is not an event.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("eventlog line {line}: {cause}")]
pub struct EventlogError {
    /// The line, from 1.
    pub line: usize,
    /// Why the line does not parse.
    pub cause: JsonError,
}

impl Entry {
    /// An event with no context.
    pub fn new(timestamp: Timestamp, name: impl Into<String>) -> Entry {
        Entry {
            timestamp,
            name: name.into(),
            context: Map::new(),
        }
    }

    /// Parses one line, with or without its newline.
    pub fn parse(line: &[u8]) -> Result<Entry, JsonError> {
        json::parse(line)
    }

    /// Converts the context into a type.
    pub fn context_as<T: DeserializeOwned>(&self) -> Result<T, JsonError> {
        Ok(serde_path_to_error::deserialize(&self.context)?)
    }

    /// Appends this event's line to a log.
    pub fn append_to(&self, log: &mut Vec<u8>) {
        append(log, self.timestamp, &self.name, &self.context);
    }
}

impl<'a> RawEntry<'a> {
    /// Parses one line, with or without its newline.
    pub fn parse(line: &'a [u8]) -> Result<RawEntry<'a>, JsonError> {
        json::parse(line)
    }

    /// Converts the context into a type. A missing context reads as an empty object.
    pub fn context_as<T: Deserialize<'a>>(&self) -> Result<T, JsonError> {
        json::parse_payload(self.context.map_or("{}", RawValue::get).as_bytes())
    }
}

/// Appends one event's line to a log. A context that is empty or not an object, such as `&()`, is left out.
pub fn append(log: &mut Vec<u8>, timestamp: Timestamp, name: &str, context: &(impl Serialize + ?Sized)) {
    log.extend_from_slice(b"{\"timestamp\":");
    timestamp.write_to(log);
    log.extend_from_slice(b",\"name\":");
    serde_json::to_writer(&mut *log, name).expect("writing a string to memory cannot fail");
    let without_context = log.len();
    log.extend_from_slice(b",\"context\":");
    let start = log.len();
    let written = serde_json::to_writer(&mut *log, context).is_ok();
    if written && log[start..].starts_with(b"{") && log[start..] != *b"{}" {
        // Raw JSON is copied as it stands, and the only newlines that it can hold are white space.
        if let Some(offset) = memchr::memchr(b'\n', &log[start..]) {
            for byte in log[start + offset..].iter_mut().filter(|byte| **byte == b'\n') {
                *byte = b' ';
            }
        }
    } else {
        log.truncate(without_context);
    }
    log.extend_from_slice(b"}\n");
}

/// The lines of a log, each with its newline. Bytes after the last newline come as a last line.
pub fn lines(log: &[u8]) -> impl Iterator<Item = &[u8]> {
    let mut rest = log;
    std::iter::from_fn(move || {
        let length = memchr::memchr(b'\n', rest).map_or(rest.len(), |newline| newline + 1);
        rest.split_off(..length).filter(|line| !line.is_empty())
    })
}

/// Parses a whole log.
pub fn parse(log: &[u8]) -> Result<Vec<Entry>, EventlogError> {
    let entry = |(index, line)| Entry::parse(line).map_err(|cause| EventlogError { line: index + 1, cause });
    lines(log).enumerate().map(entry).collect()
}

// SPDX-License-Identifier: MPL-2.0
//! Printing JSON and stored bytes that hold users' text, with terminal control characters escaped.

use std::borrow::Cow;
use std::io::{self, IsTerminal, Write};

use ferroflux_format::text;
use serde::Serialize;

/// The same JSON, with an escape for each unsafe character that JSON itself lets pass.
pub fn json_text(json: &[u8]) -> Cow<'_, [u8]> {
    if json.iter().all(|byte| (b' '..=b'~').contains(byte)) {
        return json.into();
    }
    let mut safe = String::with_capacity(json.len());
    for character in String::from_utf8_lossy(json).chars() {
        match character {
            // These can only be white space between tokens.
            '\t' | '\n' | '\r' => safe.push(' '),
            _ if text::is_unsafe(character) => safe.push_str(&format!("\\u{:04x}", u32::from(character))),
            _ => safe.push(character),
        }
    }
    safe.into_bytes().into()
}

/// Writes a value as a line of JSON.
pub fn write_json(out: &mut impl Write, value: &impl Serialize) -> io::Result<()> {
    out.write_all(&json_text(&serde_json::to_vec(value)?))?;
    out.write_all(b"\n")
}

/// Stored bytes for standard output: as they are for a program, and with each line escaped for a terminal.
pub fn stored(bytes: &[u8]) -> Cow<'_, [u8]> {
    if !io::stdout().is_terminal() {
        return bytes.into();
    }
    String::from_utf8_lossy(bytes)
        .split('\n')
        .map(text::escape)
        .collect::<Vec<_>>()
        .join("\n")
        .into_bytes()
        .into()
}

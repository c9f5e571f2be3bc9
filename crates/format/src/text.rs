// SPDX-License-Identifier: MPL-2.0
//! Text that comes from people: files as their editors save them, and strings that must be safe on a terminal.

use std::borrow::Cow;
use std::fmt::Display;

/// A file that is not text.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum TextError {
    /// A byte sequence is not UTF-8.
    #[error("line {line} is not valid UTF-8: save the file as UTF-8")]
    NotUtf8 {
        /// The line of the first bad byte, from 1.
        line: usize,
    },
    /// The file starts like UTF-16 and does not go on so.
    #[error("the file is not valid UTF-16: save it as UTF-8")]
    NotUtf16,
}

/// Decodes a user's file: UTF-8 or UTF-16, with or without a byte-order mark. CRLF and lone CR become LF.
pub fn decode(bytes: &[u8]) -> Result<Cow<'_, str>, TextError> {
    let not_utf8 = |bytes: &[u8], error: std::str::Utf8Error| TextError::NotUtf8 {
        line: 1 + memchr::memchr_iter(b'\n', &bytes[..error.valid_up_to()]).count(),
    };
    match normalize(bytes)? {
        Cow::Borrowed(bytes) => str::from_utf8(bytes).map(Cow::Borrowed).map_err(|error| not_utf8(bytes, error)),
        Cow::Owned(bytes) => {
            String::from_utf8(bytes).map(Cow::Owned).map_err(|error| not_utf8(error.as_bytes(), error.utf8_error()))
        }
    }
}

/// Like [`decode`], but bytes that are not UTF-8 pass through, for files whose values may be in any encoding.
pub fn normalize(bytes: &[u8]) -> Result<Cow<'_, [u8]>, TextError> {
    let bytes = match bytes {
        [0xef, 0xbb, 0xbf, rest @ ..] => Cow::Borrowed(rest),
        [0xff, 0xfe, rest @ ..] => from_utf16(rest, u16::from_le_bytes)?,
        [0xfe, 0xff, rest @ ..] => from_utf16(rest, u16::from_be_bytes)?,
        [1..=0x7f, 0, 1..=0x7f, 0, ..] => from_utf16(bytes, u16::from_le_bytes)?,
        [0, 1..=0x7f, 0, 1..=0x7f, ..] => from_utf16(bytes, u16::from_be_bytes)?,
        _ => Cow::Borrowed(bytes),
    };
    if memchr::memchr(b'\r', &bytes).is_none() {
        return Ok(bytes);
    }
    let mut cleaned = Vec::with_capacity(bytes.len());
    let mut rest = bytes.iter().copied().peekable();
    while let Some(byte) = rest.next() {
        if byte == b'\r' {
            rest.next_if_eq(&b'\n');
        }
        cleaned.push(if byte == b'\r' { b'\n' } else { byte });
    }
    Ok(Cow::Owned(cleaned))
}

fn from_utf16(bytes: &[u8], to_unit: fn([u8; 2]) -> u16) -> Result<Cow<'static, [u8]>, TextError> {
    let (pairs, []) = bytes.as_chunks() else { return Err(TextError::NotUtf16) };
    let text: Result<String, _> = char::decode_utf16(pairs.iter().copied().map(to_unit)).collect();
    text.map(|text| Cow::Owned(text.into_bytes())).map_err(|_| TextError::NotUtf16)
}

/// A parser's complaint about `text`, with the first character in it that only looks like ASCII. Word processors and
/// web pages put those in, and the place that a parser blames then looks right.
pub fn with_lookalike(complaint: impl Display, text: &str) -> String {
    let name = |character: char| match character {
        '\u{2018}' | '\u{2019}' | '\u{201c}' | '\u{201d}' => Some("a curly quote"),
        '\u{200b}' | '\u{feff}' => Some("an invisible character"),
        _ => (character.is_whitespace() && !character.is_ascii()).then_some("an unusual space"),
    };
    let Some((at, character, name)) = text.char_indices().find_map(|(at, it)| Some((at, it, name(it)?))) else {
        return complaint.to_string();
    };
    let line = 1 + text[..at].matches('\n').count();
    format!("{complaint}; line {line} has {name}, U+{:04X}", u32::from(character))
}

/// Whether a character could move the cursor, start an escape sequence or reorder the text around it.
pub fn is_unsafe(character: char) -> bool {
    character.is_control() || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Replaces each [unsafe](is_unsafe) character by a visible escape: `\n`, `\t`, `\r`, `\x1b`, `\u{202e}`.
pub fn escape(text: &str) -> Cow<'_, str> {
    if !text.contains(is_unsafe) {
        return Cow::Borrowed(text);
    }
    let mut escaped = String::with_capacity(text.len() + 8);
    for character in text.chars() {
        match character {
            '\n' | '\t' | '\r' => escaped.extend(character.escape_default()),
            _ if character.is_ascii_control() => escaped.push_str(&format!("\\x{:02x}", u32::from(character))),
            _ if is_unsafe(character) => escaped.extend(character.escape_unicode()),
            _ => escaped.push(character),
        }
    }
    Cow::Owned(escaped)
}

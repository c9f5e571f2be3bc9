// SPDX-License-Identifier: MPL-2.0
//! Text that comes from people: files as their editors save them, and strings that must be safe on a terminal.

use std::borrow::Cow;
use std::fmt::Display;

/// A file that is not text in a supported encoding.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum TextError {
    /// A byte sequence is not valid in the file's encoding.
    #[error("line {line} is not valid {encoding}: save the file as UTF-8")]
    Malformed {
        /// The line of the first bad byte, from 1.
        line: usize,
        /// The encoding that the byte order mark names, or UTF-8 if there is no mark.
        encoding: &'static str,
    },
    /// The file has a NUL among its first two bytes.
    #[error("the file has NUL bytes, as UTF-16 without a byte order mark does: save it as UTF-8")]
    Nul,
}

/// Decodes a user's file: UTF-8, or UTF-16 with a byte order mark. The mark is dropped, and CRLF and lone CR become LF.
pub fn decode(bytes: &[u8]) -> Result<Cow<'_, str>, TextError> {
    let (mut text, encoding, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    refuse_nul(text.as_bytes())?;
    if text.contains('\r') {
        text = text.replace("\r\n", "\n").replace('\r', "\n").into();
    }
    if is_malformed {
        let before = text.split(char::REPLACEMENT_CHARACTER).next().unwrap_or_default();
        return Err(TextError::Malformed {
            line: 1 + before.matches('\n').count(),
            encoding: encoding.name(),
        });
    }
    Ok(text)
}

/// Like [`decode`], for files of paths, variables and shell commands, which are bytes to the system and need not be
/// Unicode. Only a file with a byte order mark is decoded. In any other, only the line ends are changed.
pub fn normalize(bytes: &[u8]) -> Result<Cow<'_, [u8]>, TextError> {
    if encoding_rs::Encoding::for_bom(bytes).is_some() {
        return Ok(decode(bytes)?.into_owned().into_bytes().into());
    }
    refuse_nul(bytes)?;
    if memchr::memchr(b'\r', bytes).is_none() {
        return Ok(bytes.into());
    }
    let mut cleaned = Vec::with_capacity(bytes.len());
    let mut rest = bytes.iter().copied().peekable();
    while let Some(byte) = rest.next() {
        if byte == b'\r' {
            rest.next_if_eq(&b'\n');
        }
        cleaned.push(if byte == b'\r' { b'\n' } else { byte });
    }
    Ok(cleaned.into())
}

/// UTF-16 without a byte order mark can be valid UTF-8, with a NUL beside each letter. Only the start is checked,
/// since a script may end in binary data.
fn refuse_nul(bytes: &[u8]) -> Result<(), TextError> {
    if bytes.iter().take(2).any(|&byte| byte == 0) {
        Err(TextError::Nul)
    } else {
        Ok(())
    }
}

/// Adds to a parser's error the first character of `text` that only looks like ASCII, if there is one. Word processors
/// and web pages insert such characters, and the line that the parser refuses then looks correct.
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

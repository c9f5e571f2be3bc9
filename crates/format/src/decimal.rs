// SPDX-License-Identifier: MPL-2.0
//! The strict decimal syntax that idsets (RFC 22) and ranges (RFC 45) share.

use std::str::FromStr;

/// Whether the text is one or more ASCII digits.
pub(crate) fn is_digits(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

/// Parses digits with no sign, space or leading zero.
pub(crate) fn parse_strict<T: FromStr>(text: &str) -> Option<T> {
    let padded = text.len() > 1 && text.starts_with('0');
    if is_digits(text) && !padded {
        text.parse().ok()
    } else {
        None
    }
}

/// Removes one pair of surrounding square brackets, if there is one.
pub(crate) fn without_brackets(text: &str) -> &str {
    text.strip_prefix('[')
        .and_then(|inner| inner.strip_suffix(']'))
        .unwrap_or(text)
}

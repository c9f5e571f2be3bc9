// SPDX-License-Identifier: MPL-2.0
//! Settings by dotted key, as `--setopt` and `--setattr` give them.

use anyhow::{Context, Result, ensure};
use ferroflux_format::text;
use serde_json::Value;

use super::files::FileReader;

const MAX_KEY_PARTS: usize = 32;

/// Reads `KEY`, `KEY=VALUE` or `^KEY=FILE`. A value that is not JSON is text.
pub fn parse(setting: &str, files: &FileReader) -> Result<(String, Value)> {
    let (key, value) = setting.split_once('=').unwrap_or((setting, "1"));
    let (key, value) = match key.strip_prefix('^') {
        Some(key) => {
            ensure!(setting.contains('='), "expected ^KEY=FILE");
            let parsed = serde_json::from_slice(&text::normalize(&files.read(value)?)?);
            (key, parsed.with_context(|| format!("{value} is not JSON"))?)
        }
        None => (key, serde_json::from_str(value).unwrap_or_else(|_| value.into())),
    };
    let parts = key.strip_prefix('.').unwrap_or(key).split('.');
    ensure!(
        parts
            .enumerate()
            .all(|(depth, part)| depth < MAX_KEY_PARTS && !part.is_empty()),
        "{key:?} is not a key"
    );
    Ok((key.to_owned(), value))
}

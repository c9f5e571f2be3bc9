// SPDX-License-Identifier: MPL-2.0
//! Settings by dotted key, as `--setopt` and `--setattr` give them.

use anyhow::{Context, Result, ensure};
use ferroflux_format::text;
use ferroflux_jobspec::Object;
use serde_json::Value;

use super::files::FileReader;

const MAX_KEY_PARTS: usize = 32;

/// Sets the value at a dotted key, making or replacing what is above it.
pub fn set(object: &mut Object, key: &str, value: impl Into<Value>) {
    let Some((name, below)) = key.split_once('.') else {
        object.insert(key.to_owned(), value.into());
        return;
    };
    let entry = object.entry(name).or_insert(Value::Null);
    let mut inner = if let Value::Object(inner) = entry.take() { inner } else { Object::new() };
    set(&mut inner, below, value);
    *entry = inner.into();
}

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
    ensure!(parts.enumerate().all(|(depth, part)| depth < MAX_KEY_PARTS && !part.is_empty()), "{key:?} is not a key");
    Ok((key.to_owned(), value))
}

/// The path of a `--setattr` key from the jobspec's `attributes`.
pub fn attribute_path(key: &str) -> String {
    match key.strip_prefix('.').or_else(|| key.strip_prefix("attributes.")) {
        Some(path) => path.to_owned(),
        None if key.starts_with("system.") || key.starts_with("user.") => key.to_owned(),
        None => format!("system.{key}"),
    }
}

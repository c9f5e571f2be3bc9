// SPDX-License-Identifier: MPL-2.0
//! Reading JSON: with errors that name the failing field, or in the order in which it was written.

use std::fmt;

use serde::de::{MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;
use serde_json::{Map, Value};

/// The most bytes in the path, and in the message, of a payload's error.
const MAX_ERROR_BYTES: usize = 1024;

/// Why a document was refused, and where.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub struct JsonError {
    /// The path to the failing field, such as `resources[0].count`; empty for the document as a whole.
    pub path: String,
    /// Why that field was refused.
    pub message: String,
}

impl fmt::Display for JsonError {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        if !self.path.is_empty() {
            write!(formatter, "{}: ", self.path)?;
        }
        formatter.write_str(&self.message)
    }
}

impl<E: fmt::Display> From<serde_path_to_error::Error<E>> for JsonError {
    fn from(error: serde_path_to_error::Error<E>) -> JsonError {
        let path = error.path().to_string();
        let path = path.trim_end_matches('?').trim_end_matches('.');
        JsonError {
            path: path.to_owned(),
            message: error.inner().to_string(),
        }
    }
}

/// Parses a document. Tracking the path is slow, so it is done in a second pass, and only after a failure.
pub fn parse<'de, T: Deserialize<'de>>(bytes: &'de [u8]) -> Result<T, JsonError> {
    serde_json::from_slice(bytes).map_err(|error| {
        match serde_path_to_error::deserialize::<_, T>(&mut serde_json::Deserializer::from_slice(bytes)) {
            Err(located) => located.into(),
            // The value itself is valid, so the error is trailing text after it.
            Ok(_) => JsonError {
                path: String::new(),
                message: error.to_string(),
            },
        }
    })
}

/// Parses what a program has written, such as a message's payload. [`parse`] compiles each type's reader twice, which
/// for hundreds of types is a tenth of the build. This finds the path from the error's position instead. That is as exact,
/// except that a failed `try_from` may be reported for the object around the value.
pub fn parse_payload<'de, T: Deserialize<'de>>(bytes: &'de [u8]) -> Result<T, JsonError> {
    serde_json::from_slice(bytes).map_err(|error| locate(bytes, &error))
}

/// Finds the path of the field at which `error` occurred. The error's position is just after the last byte that was
/// read. So the text is truncated inside the value that ends there, and parsed again as untyped JSON with path
/// tracking. That parse fails at the same path.
#[cold]
fn locate(bytes: &[u8], error: &serde_json::Error) -> JsonError {
    let lines_before = bytes
        .split_inclusive(|&byte| byte == b'\n')
        .take(error.line().saturating_sub(1));
    let position = lines_before.map(<[u8]>::len).sum::<usize>() + error.column();
    let mut cut = match bytes.get(..position).unwrap_or(bytes) {
        // An unexpected array or object is refused before any of it is read.
        read @ ([] | [.., b':' | b',' | b'[']) => read,
        [all_but_the_last @ .., _] => all_but_the_last,
    };
    // A number that is cut short is still a number, so all of it must go.
    while let [before @ .., b'0'..=b'9'] = cut {
        cut = before;
    }
    let again = serde_path_to_error::deserialize::<_, Discard>(&mut serde_json::Deserializer::from_slice(cut));
    let path = again.err().map(|located| JsonError::from(located).path);
    JsonError {
        path: abridge(path.unwrap_or_default()),
        message: abridge(error.to_string()),
    }
}

/// Cuts out the middle of a long text. An error quotes the bad key or string, which may be as large as the payload.
fn abridge(text: String) -> String {
    if text.len() <= MAX_ERROR_BYTES {
        return text;
    }
    let head = text.floor_char_boundary(MAX_ERROR_BYTES / 2);
    let tail = text.ceil_char_boundary(text.len() - MAX_ERROR_BYTES / 2);
    format!("{}...{}", &text[..head], &text[tail..])
}

/// Reads any value and keeps none of it. A [`Value`] takes up to 16 times the size of its text, and serde's `IgnoredAny`
/// skips a value without showing its members to the path tracker.
struct Discard;

impl<'de> Deserialize<'de> for Discard {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Discard, D::Error> {
        deserializer.deserialize_any(Discard)
    }
}

macro_rules! discard_scalars {
    ($($method:ident($($scalar:ty)?)),*) => {$(
        fn $method<E>(self $(, _: $scalar)?) -> Result<Discard, E> {
            Ok(Discard)
        }
    )*};
}

impl<'de> Visitor<'de> for Discard {
    type Value = Discard;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("any value")
    }

    discard_scalars!(
        visit_unit(),
        visit_bool(bool),
        visit_i64(i64),
        visit_u64(u64),
        visit_f64(f64),
        visit_str(&str)
    );

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Discard, A::Error> {
        while items.next_element::<Discard>()?.is_some() {}
        Ok(Discard)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> Result<Discard, A::Error> {
        while members.next_entry::<Discard, Discard>()?.is_some() {}
        Ok(Discard)
    }
}

/// The value at a dotted key, such as `tbon.topo`.
pub fn get_dotted<'a>(object: &'a Map<String, Value>, key: &str) -> Option<&'a Value> {
    let mut names = key.split('.');
    let top = object.get(names.next()?)?;
    names.try_fold(top, |value, name| value.get(name))
}

/// Removes the value at a dotted key. The key may lead through an array, as `resource.config[1].hosts` does.
pub fn remove_dotted(mut object: &mut Map<String, Value>, key: &str) -> Option<Value> {
    let mut names = key.split('.');
    let last = names.next_back()?;
    for name in names {
        let inner = match name.strip_suffix(']').and_then(|name| name.split_once('[')) {
            Some((name, index)) => object.get_mut(name)?.get_mut(index.parse::<usize>().ok()?)?,
            None => object.get_mut(name)?,
        };
        object = inner.as_object_mut()?;
    }
    object.remove(last)
}

/// Converts a parsed document into a type.
pub fn from_value<'de, T: Deserialize<'de>>(value: &'de Value) -> Result<T, JsonError> {
    Ok(serde_path_to_error::deserialize(value)?)
}

/// The members of an object in their order, with their values unparsed.
pub struct Members<'a>(pub Vec<(String, &'a RawValue)>);

impl<'de> Deserialize<'de> for Members<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Members(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Members<'de> {
    type Value = Members<'de>;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(member) = map.next_entry()? {
            self.0.push(member);
        }
        Ok(self)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn a_payloads_fault_is_found_at_the_same_path_as_a_documents() {
        type Payload = BTreeMap<String, Vec<BTreeMap<String, u8>>>;
        for value in ["\"text\"", "-1", "1234", "1.5e3", "true", "null", "[1]", "{}"] {
            let text = format!("{{\"a\": [],\n \"b\": [{{}}, {{\"c\": 1,\"d\":{value}}}]}}");
            let error = parse_payload::<Payload>(text.as_bytes()).unwrap_err();
            assert_eq!(error.path, "b[1].d", "{value}");
            assert_eq!(error, parse::<Payload>(text.as_bytes()).unwrap_err());
        }
        assert_eq!(parse_payload::<Payload>(b"").unwrap_err().path, "");
    }

    #[test]
    fn an_error_quotes_only_the_ends_of_a_long_key_or_value() {
        let long = "é".repeat(100_000);
        let error = parse_payload::<BTreeMap<String, u8>>(format!(r#"{{"{long}": "{long}"}}"#).as_bytes()).unwrap_err();
        assert!(
            error.to_string().len() < 3 * MAX_ERROR_BYTES && error.message.contains("expected u8"),
            "{error}"
        );
    }
}

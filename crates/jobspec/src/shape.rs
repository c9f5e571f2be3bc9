// SPDX-License-Identifier: MPL-2.0
//! The command-line form of a list of resources (RFC 46), such as `slot=4/node/[core=2;memory=4{unit:GB}]`.

use ferroflux_format::Count;
use serde_json::Value;

use crate::Resource;
use crate::validate::MAX_RESOURCE_DEPTH;

/// The label of the only slot, if the shape gives it none.
const DEFAULT_LABEL: &str = "default";
/// The characters that end a word that has no quotes.
const PUNCTUATION: &str = "[]{};,/=:\"";

/// Text that is not a shape.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("invalid shape at column {column}: {message}")]
pub struct ShapeError {
    /// Where the fault is, from 1.
    pub column: usize,
    /// The cause.
    pub message: String,
}

/// Reads a shape.
pub fn parse(text: &str) -> Result<Vec<Resource>, ShapeError> {
    let mut parser = ShapeParser {
        text,
        rest: text,
        slots: 0,
        unlabelled: None,
    };
    let resources = parser.list(1)?;
    if !parser.rest.trim().is_empty() {
        return Err(parser.error("expected the end; a list of several resources is written [a;b]"));
    }
    match parser.unlabelled {
        Some(error) if parser.slots > 1 => Err(error),
        _ => Ok(resources),
    }
}

struct ShapeParser<'a> {
    text: &'a str,
    rest: &'a str,
    slots: usize,
    /// The error for the first slot with no label. It is reported only if the shape has a second slot.
    unlabelled: Option<ShapeError>,
}

impl<'a> ShapeParser<'a> {
    fn error(&self, message: impl ToString) -> ShapeError {
        let column = 1 + self.text[..self.text.len() - self.rest.len()].chars().count();
        ShapeError {
            column,
            message: message.to_string(),
        }
    }

    fn eat(&mut self, mark: char) -> bool {
        self.rest = self.rest.trim_start();
        let Some(rest) = self.rest.strip_prefix(mark) else {
            return false;
        };
        self.rest = rest;
        true
    }

    fn expect(&mut self, mark: char) -> Result<(), ShapeError> {
        if self.eat(mark) {
            Ok(())
        } else {
            Err(self.error(format_args!("expected {mark}")))
        }
    }

    fn take_until(&mut self, ends: impl Fn(char) -> bool) -> &'a str {
        let (taken, rest) = self.rest.split_at(self.rest.find(ends).unwrap_or(self.rest.len()));
        self.rest = rest;
        taken
    }

    /// A bare word, or a JSON string.
    fn word(&mut self, what: &str) -> Result<String, ShapeError> {
        self.rest = self.rest.trim_start();
        if self.rest.starts_with('"') {
            let mut strings = serde_json::Deserializer::from_str(self.rest).into_iter::<String>();
            let word = strings
                .next()
                .and_then(Result::ok)
                .ok_or_else(|| self.error("the quote is not closed"))?;
            self.rest = &self.rest[strings.byte_offset()..];
            return Ok(word);
        }
        match self.take_until(|next| PUNCTUATION.contains(next) || next.is_whitespace()) {
            "" => Err(self.error(format_args!("expected {what}"))),
            word => Ok(word.to_owned()),
        }
    }

    fn list(&mut self, depth: usize) -> Result<Vec<Resource>, ShapeError> {
        if depth > MAX_RESOURCE_DEPTH {
            return Err(self.error(format_args!("resources are nested more than {MAX_RESOURCE_DEPTH} deep")));
        }
        let bracketed = self.eat('[');
        let mut vertices = vec![self.vertex(depth)?];
        if bracketed {
            while self.eat(';') {
                vertices.push(self.vertex(depth)?);
            }
            self.expect(']')?;
        }
        Ok(vertices)
    }

    fn vertex(&mut self, depth: usize) -> Result<Resource, ShapeError> {
        let mut vertex = Resource::new(&self.word("a type of resource")?, 1, Vec::new());
        if self.eat('=') {
            vertex.count = self.count()?;
        }
        if self.eat('{') && !self.eat('}') {
            self.settings(&mut vertex)?;
        }
        if vertex.is_slot() {
            self.slots += 1;
            if vertex.label.is_none() && self.unlabelled.is_none() {
                self.unlabelled = Some(self.error("each of several slots needs a label, as in slot=2{name}"));
            }
            vertex.label.get_or_insert_with(|| DEFAULT_LABEL.to_owned());
        }
        if self.eat('/') {
            vertex.with = self.list(depth + 1)?;
        } else if vertex.is_slot() {
            return Err(self.error("a slot must hold resources, as in slot/core"));
        }
        Ok(vertex)
    }

    fn count(&mut self) -> Result<Count, ShapeError> {
        let bracketed = self.eat('[');
        let start = self.error("");
        let count = self.take_until(|next| "[]{};/".contains(next)).trim().parse::<Count>();
        let count = count.map_err(|error| ShapeError {
            message: error.to_string(),
            ..start
        })?;
        if bracketed {
            self.expect(']')?;
        }
        Ok(count)
    }

    /// Reads a vertex's settings, from after the opening brace to after the closing one.
    fn settings(&mut self, vertex: &mut Resource) -> Result<(), ShapeError> {
        if vertex.is_slot() {
            vertex.label = Some(self.word("the slot's label")?);
        } else {
            self.setting(vertex)?;
        }
        while self.eat(',') {
            self.setting(vertex)?;
        }
        self.expect('}')
    }

    fn setting(&mut self, vertex: &mut Resource) -> Result<(), ShapeError> {
        let start = self.error("");
        let enabled = self.eat('+') || !self.eat('-');
        let key = self.word("a key")?;
        let value = if self.eat(':') {
            Value::from(self.word("a value")?)
        } else {
            Value::from(enabled)
        };
        match (key.as_str(), value) {
            ("x" | "exclusive", Value::Bool(enabled)) => vertex.exclusive = Some(enabled),
            ("x" | "exclusive", Value::String(text)) if text.parse::<bool>().is_ok() => {
                vertex.exclusive = Some(text == "true");
            }
            ("unit", Value::String(text)) => vertex.unit = Some(text),
            ("label", Value::String(text)) => vertex.label = Some(text),
            ("id", Value::String(text)) => vertex.id = Some(text),
            _ => {
                let message = format!("bad setting {key:?}: expected x, -x, unit:NAME, label:NAME or id:NAME");
                return Err(ShapeError { message, ..start });
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn expand(text: &str) -> Value {
        serde_json::to_value(parse(text).unwrap()).unwrap()
    }

    #[test]
    fn a_lone_slot_gets_a_label_and_counts_default_to_one() {
        let expected =
            json!([{"type": "slot", "count": 4, "label": "default", "with": [{"type": "node", "count": 1}]}]);
        assert_eq!(expand("slot=4/node"), expected);
        assert_eq!(expand(r#"[ slot=[4]{} / "node" ]"#), expected);
    }

    #[test]
    fn lists_labels_and_settings_nest() {
        let expected = json!([{"type": "node", "count": 1, "exclusive": false, "with": [
            {"type": "slot", "count": 10, "label": "read-db", "exclusive": true, "with": [
                {"type": "core", "count": 1}, {"type": "memory", "count": 4, "unit": "GB"}]},
            {"type": "slot", "count": 1, "label": "a b", "with": [{"type": "gpu", "count": 2, "id": "3"}]}]}]);
        let shape = r#"node{-x}/[slot=10{read-db,x}/[core;memory=4{unit:GB}];slot{"a b"}/gpu=2{id:3}]"#;
        assert_eq!(expand(shape), expected);
    }

    #[test]
    fn counts_take_ranges_and_sets() {
        for count in ["3-30", "2+", "2-8:2:*", "4,9,16,25"] {
            assert_eq!(
                parse(&format!("slot={count}/node")).unwrap()[0].count,
                count.parse().unwrap()
            );
        }
    }

    #[test]
    fn an_error_gives_the_place_and_the_cause() {
        for (shape, column, cause) in [
            ("", 1, "expected a type"),
            ("slot=4", 7, "must hold resources"),
            ("slot=0/core", 6, "at least 1"),
            ("core;gpu", 5, "[a;b]"),
            ("[core;gpu", 10, "expected ]"),
            ("node{colour:red}", 6, "colour"),
            ("[slot/core;slot{b}/gpu]", 6, "needs a label"),
            ("\"node", 1, "not closed"),
            (&"a/".repeat(100_000), 65, "nested"),
        ] {
            let error = parse(shape).unwrap_err();
            assert!(error.column == column && error.message.contains(cause), "{error}");
        }
    }
}

// SPDX-License-Identifier: MPL-2.0
//! Tables of JSON objects, one after another or in an array.

use std::collections::HashMap;

use ferroflux_format::json::Members;
use ferroflux_format::text;
use ferroflux_wire::Error;
use serde_json::value::RawValue;

use super::{Column, Row, Table};

/// Objects that each have keys of their own would make a table whose size is the square of the file's.
const MAX_COLUMNS: usize = 1024;

pub fn is_json(text: &str) -> bool {
    let text = text.trim_start();
    text.strip_prefix('[').unwrap_or(text).trim_start().starts_with('{')
}

pub fn parse(text: &str) -> Result<Table, Error> {
    let objects: Result<Vec<&RawValue>, _> = if text.trim_start().starts_with('[') {
        serde_json::from_str(text)
    } else {
        serde_json::Deserializer::from_str(text).into_iter().collect()
    };
    let objects =
        objects.map_err(|error| Error::invalid(text::with_lookalike(format_args!("not JSON: {error}"), text)))?;
    let (mut table, mut positions) = (Table::default(), HashMap::new());
    let (mut counted, mut line) = (0, 1);
    for object in objects {
        // Each object is a slice of the text.
        let start = object.get().as_ptr().addr() - text.as_ptr().addr();
        line += text[counted..start].matches('\n').count();
        counted = start;
        add_row(&mut table, &mut positions, object, line)
            .map_err(|cause| Error::invalid(format_args!("line {line}: {cause}")))?;
    }
    Ok(table)
}

/// `positions` has the column of each key so far.
fn add_row(
    table: &mut Table,
    positions: &mut HashMap<String, usize>,
    object: &RawValue,
    line: usize,
) -> Result<(), String> {
    let Members(members) = serde_json::from_str(object.get()).map_err(|_| "expected a JSON object")?;
    let mut cells: Vec<Option<Box<str>>> = vec![None; table.columns.len()];
    let missing = |line: usize, name: &str| format!("line {line} has no key {name:?}");
    for (key, value) in members {
        let position = *positions.entry(key).or_insert_with_key(|key| {
            table.columns.push(Column {
                fault: table.rows.first().map(|first| missing(first.line, key)),
                ..Column::new(key)
            });
            cells.push(None);
            cells.len() - 1
        });
        // Anything but a string is passed on as it was written, so 1e3 stays 1e3.
        let text = match value.get() {
            "null" => "".into(),
            string if string.starts_with('"') => serde_json::from_str(string).map_err(|_| "a string is not Unicode")?,
            other => other.into(),
        };
        if cells[position].replace(text).is_some() {
            let column = &mut table.columns[position];
            column.fault = Some(format!("line {line} has the key {:?} twice", column.name));
        }
    }
    if cells.len() > MAX_COLUMNS {
        return Err(format!("the objects have more than {MAX_COLUMNS} different keys"));
    }
    for (column, cell) in table.columns.iter_mut().zip(&cells) {
        if cell.is_none() && column.fault.is_none() {
            column.fault = Some(missing(line, &column.name));
        }
    }
    // No job can use the cells after the last whole column, so they are not kept.
    let usable = table.columns.iter().rposition(|column| column.fault.is_none());
    let cells = cells.drain(..usable.map_or(0, |last| last + 1));
    let cells = cells.map(Option::unwrap_or_default).collect();
    table.rows.push(Row { line, cells });
    Ok(())
}

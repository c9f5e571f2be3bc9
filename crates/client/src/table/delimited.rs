// SPDX-License-Identifier: MPL-2.0
//! Tables whose cells are separated by commas, semicolons or tabs.

use ferroflux_wire::Error;

use super::{Column, Row, Table};

/// A tie goes to the later one, which is the less likely to be part of a name.
const SEPARATORS: [u8; 3] = [b',', b';', b'\t'];
/// For a table of one column, whose cells may hold any of the separators. It is never a byte of UTF-8.
const NO_SEPARATOR: u8 = 0xff;

struct Cell<'a> {
    text: &'a str,
    is_quoted: bool,
}

pub fn parse(text: &str) -> Result<Table, Error> {
    // Excel takes the separator from a first line such as `sep=;`. Its line end stays, for the numbers of the lines.
    let (separator, text) = match text.as_bytes() {
        [b's', b'e', b'p', b'=', separator, b'\n', ..] => (*separator, &text[5..]),
        _ => (separator_of(text), text),
    };
    // The reader would pass over a second byte order mark, which would then be in `source` and in no cell.
    let text = text.trim_start_matches('\u{feff}');
    let mut reader = csv::ReaderBuilder::new()
        .delimiter(separator)
        .has_headers(false)
        .flexible(true)
        .from_reader(text.as_bytes());
    let (mut table, mut record) = (Table::default(), csv::StringRecord::new());
    let (mut start, mut next_line) = (0, 1);
    while reader.read_record(&mut record).map_err(Error::invalid)? {
        // The text of a record includes the blank lines before it.
        let end = reader.position().byte() as usize;
        let (with_blank_lines, source) = (&text[start..end], text[start..end].trim_start_matches('\n'));
        let line = next_line + with_blank_lines.len() - source.len();
        next_line = line + source.matches('\n').count();
        start = end;

        let on_line = |cause: &str| Error::invalid(format_args!("line {line} {cause}"));
        let cells = cells_of(&record, source).map_err(|cause| match &table.columns[..] {
            [only] if separator == NO_SEPARATOR => on_line(&format!(
                "is not one cell, though the first line names only the column {:?}: remove any lines above the names, \
                 or mend the quotes",
                only.name
            )),
            _ => on_line(cause),
        })?;
        if is_blank_row(&cells) {
            continue;
        }
        if table.columns.is_empty() {
            table.columns = cells.iter().map(|cell| Column::new(cell.text)).collect();
        } else {
            add_row(&mut table, &cells, line, separator).map_err(|cause| on_line(&cause))?;
        }
    }
    Ok(table)
}

/// Whether a row has only empty cells. A lone `""` is how a table of one column writes an empty value.
fn is_blank_row(cells: &[Cell]) -> bool {
    cells.iter().all(|cell| cell.text.is_empty()) && !matches!(cells, [Cell { is_quoted: true, .. }])
}

/// The separator that the first line has most often outside quotes.
fn separator_of(text: &str) -> u8 {
    let (mut counts, mut is_quoted) = ([0; SEPARATORS.len()], false);
    for byte in text.trim_start().bytes() {
        match byte {
            b'"' => is_quoted = !is_quoted,
            _ if is_quoted => {}
            b'\n' => break,
            _ => {
                if let Some(position) = SEPARATORS.iter().position(|&separator| separator == byte) {
                    counts[position] += 1;
                }
            }
        }
    }
    match SEPARATORS.into_iter().zip(counts).max_by_key(|&(_, count)| count) {
        Some((separator, 1..)) => separator,
        // An unnamed first column is a tab at the very start.
        _ if text.starts_with('\t') => b'\t',
        _ => NO_SEPARATOR,
    }
}

/// The cells of a record, without the blanks around those that are not quoted.
///
/// The reader accepts any quoting: it takes the rest of the file into a cell whose quote is never closed, and drops the
/// quotes of `"a" b`. So each cell is compared with its `source`.
fn cells_of<'a>(record: &'a csv::StringRecord, source: &str) -> Result<Vec<Cell<'a>>, &'static str> {
    let (mut cells, mut rest) = (Vec::with_capacity(record.len()), source);
    for text in record {
        let is_quoted = rest.starts_with('"');
        let mut length = text.len();
        if is_quoted {
            let quoted = format!("\"{}\"", text.replace('"', "\"\""));
            if !rest.starts_with(&quoted) {
                return Err("has a quote that is not closed at the end of its cell; inside quotes, write \"\" for one");
            }
            length = quoted.len();
        } else if text.trim_start().starts_with('"') {
            return Err("has a blank between a separator and a quote: remove it");
        }
        let text = if is_quoted { text } else { text.trim() };
        cells.push(Cell { text, is_quoted });
        rest = rest.get(length + 1..).unwrap_or_default();
    }
    Ok(cells)
}

/// Adds a row. The error is the rest of a sentence about its line.
fn add_row(table: &mut Table, cells: &[Cell], line: usize, separator: u8) -> Result<(), String> {
    let columns = &mut table.columns;
    let named = columns
        .iter()
        .rposition(|it| !it.name.is_empty())
        .map_or(0, |last| last + 1);
    let filled = cells
        .iter()
        .rposition(|it| !it.text.is_empty())
        .map_or(0, |last| last + 1);
    if cells.len() < named || filled > columns.len() {
        let noun = if cells.len() == 1 { "cell" } else { "cells" };
        return Err(format!(
            "has {} {noun}, but the first line, which must name the columns, has {}; a cell that holds {:?} needs quotes",
            cells.len(),
            columns.len(),
            char::from(separator)
        ));
    }
    // Files that were joined have the names more than once.
    let is_name = |(column, cell): (&Column, &Cell)| column.name == cell.text.trim_start_matches('\u{feff}');
    if named > 1 && columns.iter().zip(cells).all(is_name) {
        return Ok(());
    }
    // Spreadsheets that write 1.5 as 1,5 separate their cells by semicolons or tabs. Most programs would read that as 1.
    if separator != b',' {
        for (column, cell) in columns.iter_mut().zip(cells) {
            if column.fault.is_none() && !cell.is_quoted && has_decimal_comma(cell.text) {
                column.fault = Some(format!(
                    "line {line} has {0} in the column {1}, which looks like a number with a decimal comma: save numbers \
                     with a decimal point, or write \"{0}\" to pass that text on",
                    cell.text, column.name
                ));
            }
        }
    }
    let cells = cells.iter().take(filled).map(|cell| cell.text.into()).collect();
    table.rows.push(Row { line, cells });
    Ok(())
}

/// Whether `text` is such as `1,5`, `-1.000,5` or `2,5E-03`.
fn has_decimal_comma(text: &str) -> bool {
    let Some((whole, fraction)) = text.split_once(',') else {
        return false;
    };
    let is_digit = |character: char| character.is_ascii_digit();
    whole.ends_with(is_digit)
        && fraction.starts_with(is_digit)
        && format!("{}.{fraction}", whole.replace('.', "")).parse::<f64>().is_ok()
}

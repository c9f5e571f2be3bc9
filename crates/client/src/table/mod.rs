// SPDX-License-Identifier: MPL-2.0
//! A table of parameters, with a row for each job.
//!
//! Cells are text, and are never read as numbers or dates. A fault that concerns one column is an error only when that
//! column is asked for, since a spreadsheet often has columns that no job uses.

mod delimited;
mod json_lines;
#[cfg(test)]
mod tests;

use ferroflux_format::text;
use ferroflux_wire::Error;

/// The rows of a CSV or TSV file whose first line names the columns, or of JSON objects.
///
/// ```
/// let table = ferroflux_client::Table::parse(b"Name;Rate\r\nfig;007\r\n")?;
/// let rate = table.find("rate")?.expect("there is such a column");
/// assert_eq!(table.cell(0, rate), "007");
/// # Ok::<(), ferroflux_client::Error>(())
/// ```
#[derive(Debug, Default)]
pub struct Table {
    columns: Vec<Column>,
    /// A row may be shorter than `columns`.
    rows: Vec<Row>,
}

#[derive(Debug)]
struct Column {
    name: String,
    /// The name in lower case.
    key: String,
    /// Why no job may use it.
    fault: Option<String>,
}

#[derive(Debug)]
struct Row {
    line: usize,
    cells: Vec<Box<str>>,
}

impl Column {
    fn new(name: &str) -> Column {
        Column {
            name: name.trim().to_owned(),
            key: name.trim().to_lowercase(),
            fault: None,
        }
    }
}

impl Table {
    /// Reads a file's contents. The table has at least one row.
    pub fn parse(bytes: &[u8]) -> Result<Table, Error> {
        // These begin the files of Excel and LibreOffice.
        if bytes.starts_with(b"PK\x03\x04") || bytes.starts_with(b"\xd0\xcf\x11\xe0") {
            return Err(Error::invalid(
                "this is a workbook or an archive: save the sheet as CSV",
            ));
        }
        let text = text::decode(bytes).map_err(Error::invalid)?;
        let table = if json_lines::is_json(&text) {
            json_lines::parse(&text)?
        } else {
            delimited::parse(&text)?
        };
        if table.rows.is_empty() {
            return Err(Error::invalid("the table has no rows below the names of its columns"));
        }
        Ok(table)
    }

    /// The number of rows.
    pub fn row_count(&self) -> usize {
        self.rows.len()
    }

    /// The line of the file on which a row begins, from 1.
    pub fn line(&self, row: usize) -> usize {
        self.rows[row].line
    }

    /// The names of the columns, in order. A column that has no name has an empty one.
    pub fn names(&self) -> impl ExactSizeIterator<Item = &str> {
        self.columns.iter().map(|column| column.name.as_str())
    }

    /// The position of the column with this name, in any letter case. Letter case counts only between columns whose
    /// names differ in nothing else, such as `T` and `t`.
    pub fn find(&self, name: &str) -> Result<Option<usize>, Error> {
        let key = name.to_lowercase();
        let has_key = |&position: &usize| !key.is_empty() && self.columns[position].key == key;
        let mut found: Vec<_> = (0..self.columns.len()).filter(has_key).collect();
        if found.len() > 1 && found.iter().any(|&position| self.columns[position].name == name) {
            found.retain(|&position| self.columns[position].name == name);
        }
        match found[..] {
            [] => Ok(None),
            [position] => match &self.columns[position].fault {
                Some(fault) => Err(Error::invalid(fault)),
                None => Ok(Some(position)),
            },
            [first, second, ..] => Err(Error::invalid(format_args!(
                "columns {} and {} are both named {name}: rename one",
                first + 1,
                second + 1
            ))),
        }
    }

    /// The error for a name that [`Table::find`] does not know.
    pub fn no_such_column(&self, name: &str) -> Error {
        let names: Vec<_> = self.names().filter(|name| !name.is_empty()).take(50).collect();
        let mut message = format!("the table has no column {name:?}: its first line names {names:?}");
        let key = name.to_lowercase();
        // Below a title that has no separator, a whole line is one cell.
        let is_name = |text: &str| !key.is_empty() && text.trim_matches([' ', '"']).to_lowercase() == key;
        let has_name = |row: &&Row| row.cells.iter().any(|cell| cell.split([',', ';', '\t']).any(is_name));
        if let Some(Row { line, .. }) = self.rows.iter().take(20).find(has_name) {
            message += &format!("; if line {line} names the columns, remove the lines above it");
        }
        Error::invalid(message)
    }

    /// The text of a cell.
    pub fn cell(&self, row: usize, column: usize) -> &str {
        self.rows[row].cells.get(column).map_or("", |cell| cell)
    }
}

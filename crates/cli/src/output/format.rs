// SPDX-License-Identifier: MPL-2.0
//! Format strings: `[sort:KEYS ]text ?+:{field!conversion:spec} ...`, checked against the fields of a kind of row.
//!
//! A format is parsed once and values are never parsed, so braces in a user's text stay text.

use std::cmp::Ordering;
use std::mem;

use super::convert::{Conversion, ISO_8601};
use super::spec::Spec;
use super::{CellValue, Color, when};

/// One field that a format may name.
pub struct Column<R> {
    name: &'static str,
    heading: &'static str,
    get: Getter<R>,
    get_order: Getter<R>,
}

type Getter<R> = for<'a> fn(&'a R) -> CellValue<'a>;

impl<R> Column<R> {
    /// The field `name`, shown under `heading`, whose value `get` takes from a row.
    pub const fn new(name: &'static str, heading: &'static str, get: Getter<R>) -> Self {
        Column {
            name,
            heading,
            get,
            get_order: get,
        }
    }

    /// The same field, which sorts by another value than the one it shows.
    pub const fn sorted_by(self, get_order: Getter<R>) -> Self {
        Column { get_order, ..self }
    }

    /// Its name in a format.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// Its value in `row`.
    pub fn value<'a>(&self, row: &'a R) -> CellValue<'a> {
        (self.get)(row)
    }
}

/// One line of a listing.
pub trait Row: Sized + 'static {
    /// The fields with fixed names.
    const COLUMNS: &'static [Column<Self>];

    /// The heading of a field that is not among the columns, such as a path into annotations; `None` refuses it.
    fn open_heading(_name: &str) -> Option<String> {
        None
    }

    /// The value of a field that [`Row::open_heading`] accepted.
    fn open_value(&self, _name: &str) -> CellValue<'_> {
        CellValue::Empty
    }

    /// Names that [`Row::open_heading`] accepts, to suggest for one that is misspelt.
    fn open_names() -> Vec<&'static str> {
        Vec::new()
    }

    /// The colour of the line, where colour is on.
    fn color(&self) -> Option<Color> {
        None
    }
}

/// Why a format string can't be used.
#[derive(Debug, thiserror::Error)]
pub enum FormatError {
    /// A brace has no partner.
    #[error("the format has an unmatched '{0}': write '{0}{0}' to print one")]
    UnmatchedBrace(char),
    /// No such field exists.
    #[error("unknown format field '{name}': {hint}")]
    UnknownField {
        /// The name as written.
        name: String,
        /// The closest name, or all of them.
        hint: String,
    },
    /// A field's conversion or specification is wrong.
    #[error("in the format field {{{field}}}: {cause}")]
    Field {
        /// The text between the braces.
        field: String,
        /// Why it was refused.
        cause: String,
    },
}

/// A name that was found among the fields of `R`.
pub(super) struct Field<R: Row> {
    name: String,
    pub(super) heading: String,
    column: Option<&'static Column<R>>,
}

impl<R: Row> Field<R> {
    fn find(name: &str) -> Result<Self, FormatError> {
        let column = R::COLUMNS.iter().find(|column| column.name == name);
        match column
            .map(|column| column.heading.to_owned())
            .or_else(|| R::open_heading(name))
        {
            Some(heading) => Ok(Field {
                name: name.to_owned(),
                heading,
                column,
            }),
            None => Err(FormatError::UnknownField {
                name: name.to_owned(),
                hint: Self::hint(name),
            }),
        }
    }

    fn hint(name: &str) -> String {
        let names = R::COLUMNS.iter().map(|column| column.name).chain(R::open_names());
        match names
            .clone()
            .map(|known| (strsim::damerau_levenshtein(name, known), known))
            .min()
        {
            Some((..=2, closest)) => format!("did you mean '{closest}'?"),
            _ => format!("the fields are {}", names.collect::<Vec<_>>().join(", ")),
        }
    }

    fn value<'a>(&self, row: &'a R) -> CellValue<'a> {
        match self.column {
            Some(column) => (column.get)(row),
            None => row.open_value(&self.name),
        }
    }

    fn order<'a>(&self, row: &'a R) -> CellValue<'a> {
        self.column
            .map_or_else(|| self.value(row), |column| (column.get_order)(row))
    }
}

/// A field of a format, with the literal text before it.
pub(super) struct Cell<R: Row> {
    pub(super) before: String,
    pub(super) field: Field<R>,
    pub(super) spec: Spec,
    /// `?:` drops the cell, and the text before it, if no row has a value for it.
    pub(super) optional: bool,
    /// `+:` widens the cell to hold every value.
    pub(super) growing: bool,
    conversion: Option<Conversion>,
}

impl<R: Row> Cell<R> {
    fn parse(mut before: String, inside: &str) -> Result<Self, FormatError> {
        let refuse = |cause| FormatError::Field {
            field: inside.to_owned(),
            cause,
        };
        let prefix = ["?+:", "+?:", "?:", "+:"]
            .into_iter()
            .find(|prefix| before.ends_with(prefix))
            .unwrap_or("");
        before.truncate(before.len() - prefix.len());
        let (head, mut spec) = inside.split_once(':').unwrap_or((inside, ""));
        let (name, conversion) = head
            .split_once('!')
            .map_or((head, None), |(name, letter)| (name, Some(letter)));
        let conversion = conversion
            .map(|letter| parse_conversion(letter, &mut spec))
            .transpose()
            .map_err(refuse)?;
        Ok(Cell {
            before,
            field: Field::find(name)?,
            spec: Spec::parse(spec).map_err(refuse)?,
            optional: prefix.contains('?'),
            growing: prefix.contains('+'),
            conversion,
        })
    }

    /// The cell's value in `row`, converted.
    pub(super) fn value<'a>(&self, row: &'a R) -> CellValue<'a> {
        let value = self.field.value(row);
        match &self.conversion {
            Some(conversion) => conversion.apply(value),
            None => value,
        }
    }

    /// Appends `value` to `line`, laid out by `spec`.
    pub(super) fn write(&self, spec: &Spec, value: &CellValue<'_>, line: &mut String) -> Result<(), FormatError> {
        spec.write(value, line).map_err(|kind| FormatError::Field {
            field: self.field.name.clone(),
            cause: format!("its value can't be shown with the presentation type '{kind}'"),
        })
    }
}

/// Parses what follows `!`. `!d` takes its time pattern from the front of `spec`.
fn parse_conversion(letter: &str, spec: &mut &str) -> Result<Conversion, String> {
    Ok(match letter {
        "D" => Conversion::Time(ISO_8601.to_owned()),
        "d" => {
            let (pattern, layout) = spec.split_once("::").unwrap_or((spec, ""));
            *spec = layout;
            let pattern = if pattern.is_empty() { ISO_8601 } else { pattern };
            when::check_pattern(pattern)?;
            Conversion::Time(pattern.to_owned())
        }
        "F" => Conversion::ShortDuration,
        "H" => Conversion::ClockDuration,
        "P" => Conversion::Percentage,
        "s" => Conversion::Text,
        "r" => Conversion::Quoted,
        _ => {
            return Err(format!(
                "unknown conversion '!{letter}': use !D, !d, !F, !H, !P, !s or !r"
            ));
        }
    })
}

struct SortField<R: Row> {
    field: Field<R>,
    reversed: bool,
}

/// A parsed format string for rows of type `R`.
pub struct Format<R: Row> {
    pub(super) cells: Vec<Cell<R>>,
    /// The literal text after the last field.
    pub(super) tail: String,
    sort_keys: Vec<SortField<R>>,
}

impl<R: Row> Format<R> {
    /// Parses `text`, refusing fields that `R` lacks.
    pub fn parse(mut text: &str) -> Result<Self, FormatError> {
        let mut format = Format {
            cells: Vec::new(),
            tail: String::new(),
            sort_keys: Vec::new(),
        };
        if let Some(sorted) = text.strip_prefix("sort:") {
            let (keys, rest) = sorted.split_once(' ').unwrap_or((sorted, ""));
            text = rest;
            format.set_sort_keys(keys)?;
        }
        while let Some(position) = text.find(['{', '}']) {
            let (literal, rest) = text.split_at(position);
            format.tail.push_str(literal);
            if rest.starts_with("{{") || rest.starts_with("}}") {
                format.tail.push_str(&rest[..1]);
                text = &rest[2..];
            } else {
                let opened = rest.strip_prefix('{').ok_or(FormatError::UnmatchedBrace('}'))?;
                let (inside, after) = opened.split_once('}').ok_or(FormatError::UnmatchedBrace('{'))?;
                text = after;
                format.cells.push(Cell::parse(mem::take(&mut format.tail), inside)?);
            }
        }
        format.tail.push_str(text);
        Ok(format)
    }

    /// Replaces the order of the `sort:` prefix with `keys`: field names between commas, reversed by a leading `-`.
    pub fn set_sort_keys(&mut self, keys: &str) -> Result<(), FormatError> {
        let parse = |key: &str| {
            let name = key.trim().strip_prefix('-');
            Ok(SortField {
                field: Field::find(name.unwrap_or(key.trim()))?,
                reversed: name.is_some(),
            })
        };
        self.sort_keys = keys
            .split(',')
            .filter(|key| !key.is_empty())
            .map(parse)
            .collect::<Result<_, _>>()?;
        Ok(())
    }

    /// The names of the fields that are shown or sorted by, so that a command can fetch no more than it needs.
    pub fn fields(&self) -> impl Iterator<Item = &str> {
        let shown = self.cells.iter().map(|cell| &cell.field);
        shown
            .chain(self.sort_keys.iter().map(|key| &key.field))
            .map(|field| field.name.as_str())
    }

    /// Whether each row can be printed before the others are known.
    pub fn can_stream(&self) -> bool {
        self.sort_keys.is_empty() && !self.cells.iter().any(|cell| cell.optional || cell.growing)
    }

    /// Puts `rows` in the order of the sort keys. Rows that tie keep their order.
    pub fn sort(&self, rows: &mut [R]) {
        if self.sort_keys.is_empty() {
            return;
        }
        rows.sort_by(|left, right| {
            let mut orders = self.sort_keys.iter().map(|key| {
                let order = key.field.order(left).compare(&key.field.order(right));
                if key.reversed { order.reverse() } else { order }
            });
            orders.find(|order| order.is_ne()).unwrap_or(Ordering::Equal)
        });
    }
}

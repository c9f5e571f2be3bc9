// SPDX-License-Identifier: MPL-2.0
//! How commands print: Python-style format strings, tables, named formats, colour, times, progress and SVG.
//!
//! A command describes its rows by implementing [`Row`], parses a [`Format`] once, and prints with it.
//! Control characters in a value are shown, never obeyed; only the literal text of a format is printed as it is.

mod color;
mod convert;
pub mod ending;
mod event;
mod format;
mod named;
mod number;
pub mod progress;
pub mod safe;
mod spec;
pub mod svg;
mod table;
mod value;
pub mod when;

pub use color::{Color, ColorOption};
pub use convert::short_duration;
pub use event::{ContextMatch, EventOptions, EventPrinter};
pub use format::{Column, Format, FormatError, Row};
pub use named::{Builtin, NamedFormats};
pub use table::{Style, terminal_width};
pub use value::CellValue;

/// `1 job` or `2 jobs`.
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Writes a line to standard error. Unlike `eprintln!`, it does not panic if nobody reads that any more, and it is one
/// write, so the lines of processes that share the stream do not mix.
macro_rules! warning {
    ($($argument:tt)*) => {
        _ = std::io::Write::write_all(&mut std::io::stderr(), (format!($($argument)*) + "\n").as_bytes())
    };
}

pub(crate) use warning;

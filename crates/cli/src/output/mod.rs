// SPDX-License-Identifier: MPL-2.0
//! What listing commands share: Python-style format strings, tables, named formats, colour and times.
//!
//! A command describes its rows by implementing [`Row`], parses a [`Format`] once, and prints with it.
//! Control characters in a value are shown, never obeyed; only the literal text of a format is printed as it is.

mod color;
mod convert;
mod event;
mod format;
mod named;
mod number;
pub mod progress;
pub mod safe;
mod spec;
mod table;
mod value;
pub mod when;

pub use color::{Color, ColorOption};
pub use convert::short_duration;
pub use event::{ContextMatch, EventOptions, EventPrinter};
pub use format::{Column, Format, FormatError, Row};
pub use named::{Builtin, NamedFormats};
pub use table::{Style, terminal_width};
pub use value::Value;

/// Writes a line to standard error. Unlike `eprintln!`, it does not panic if nobody reads that any more, and it is one
/// write, so the lines of processes that share the stream do not mix.
macro_rules! warning {
    ($($argument:tt)*) => {
        _ = std::io::Write::write_all(&mut std::io::stderr(), (format!($($argument)*) + "\n").as_bytes())
    };
}

pub(crate) use warning;

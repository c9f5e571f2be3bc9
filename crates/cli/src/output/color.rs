// SPDX-License-Identifier: MPL-2.0
//! Colour: by default only on a terminal, and never under `NO_COLOR`.

use std::env;
use std::fmt::{self, Display};
use std::io::{self, IsTerminal};

/// A colour or emphasis for a piece of text.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Color {
    /// Failure.
    Red,
    /// Success.
    Green,
    /// Something that contains more, such as a nested instance.
    Blue,
    /// Something that was canceled.
    Gray,
    /// Something to pick out of a line.
    Yellow,
}

impl Color {
    /// `text` in this colour if `enabled`, else as it is.
    pub fn paint(self, text: impl Display, enabled: bool) -> impl Display {
        let code = match self {
            Color::Red => "01;31",
            Color::Green => "01;32",
            Color::Blue => "01;34",
            Color::Gray => "37",
            Color::Yellow => "33",
        };
        fmt::from_fn(move |out| {
            if enabled {
                write!(out, "\x1b[{code}m{text}\x1b[0m")
            } else {
                text.fmt(out)
            }
        })
    }
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub(super) enum When {
    Auto,
    Always,
    Never,
}

/// The option `--color[=WHEN]`, to be flattened into a command.
#[derive(Clone, Copy, Debug, Default, clap::Args)]
#[command(about = None, long_about = None)]
pub struct ColorOption {
    /// When to use colour [default: on a terminal, unless NO_COLOR is set]
    #[arg(long, value_name = "WHEN", num_args = 0..=1, require_equals = true, default_missing_value = "always")]
    pub(super) color: Option<When>,
}

impl ColorOption {
    /// Whether standard output gets colour.
    pub fn enabled(&self) -> bool {
        match self.color {
            Some(When::Always) => true,
            Some(When::Never) => false,
            None if env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty()) => false,
            Some(When::Auto) | None => io::stdout().is_terminal(),
        }
    }
}

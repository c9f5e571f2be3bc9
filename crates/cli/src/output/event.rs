// SPDX-License-Identifier: MPL-2.0
//! Printing the entries of an eventlog (RFC 18) as text or JSON.

use std::io::Write;
use std::str::FromStr;

use anyhow::{Context, Result};
use ferroflux_format::eventlog::RawEntry;
use ferroflux_format::json::Members;
use ferroflux_format::{Timestamp, text};
use ferroflux_wire::Json;

use super::color::When;
use super::{Color, ColorOption, when};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
enum EventEncoding {
    #[default]
    Text,
    Json,
}

#[derive(Clone, Copy, Debug, Default, clap::ValueEnum)]
enum TimeFormat {
    #[default]
    Raw,
    Iso,
    Offset,
    #[value(alias = "reltime")]
    Human,
}

/// The options `--format`, `--time-format`, `--human` and `--color`, to be flattened into a command.
#[derive(Clone, Copy, Debug, Default, clap::Args)]
#[command(about = None, long_about = None)]
pub struct EventOptions {
    /// How to print events
    #[arg(short, long, value_name = "FORMAT", default_value = "text", ignore_case = true)]
    format: EventEncoding,
    /// How to print times: seconds since the epoch, local time in ISO 8601, seconds since the first event, or the clock and offsets
    #[arg(short = 'T', long, value_name = "FORMAT", default_value = "raw", ignore_case = true)]
    time_format: TimeFormat,
    /// Short for --format=text --time-format=human
    #[arg(short = 'H', long)]
    human: bool,
    /// When to use colour [default: on a terminal, unless NO_COLOR is set]
    #[arg(short = 'L', long, value_name = "WHEN", num_args = 0..=1, require_equals = true, default_missing_value = "always")]
    color: Option<When>,
}

impl EventOptions {
    /// The same options, with `--format=json`.
    pub fn as_json(self) -> EventOptions {
        EventOptions {
            format: EventEncoding::Json,
            ..self
        }
    }

    /// A printer for one eventlog.
    pub fn printer(&self) -> EventPrinter {
        let (encoding, time_format) = if self.human {
            (EventEncoding::Text, TimeFormat::Human)
        } else {
            (self.format, self.time_format)
        };
        EventPrinter {
            encoding,
            time_format,
            color: ColorOption { color: self.color }.enabled(),
            origin: None,
        }
    }
}

/// Prints the entries of one eventlog, in order.
pub struct EventPrinter {
    encoding: EventEncoding,
    time_format: TimeFormat,
    color: bool,
    /// The time from which offsets count.
    origin: Option<Timestamp>,
}

impl EventPrinter {
    /// Takes note of an entry that is not printed, so that offsets still count from the start of the log.
    pub fn pass_over(&mut self, entry: &RawEntry<'_>) {
        if matches!(self.time_format, TimeFormat::Offset) {
            self.origin.get_or_insert(entry.timestamp);
        }
    }

    /// Prints one line of the eventlog.
    pub fn write(&mut self, line: &[u8], out: &mut impl Write) -> Result<()> {
        let entry = RawEntry::parse(line).context("not an eventlog entry")?;
        if self.encoding == EventEncoding::Json {
            out.write_all(&super::safe::json_text(line.trim_ascii_end()))?;
            return Ok(writeln!(out)?);
        }
        let (time, color) = (self.time(entry.timestamp), self.color);
        let name_color = if entry.name == "exception" {
            Color::Red
        } else {
            Color::Yellow
        };
        write!(
            out,
            "{} {}",
            Color::Green.paint(time, color),
            name_color.paint(text::escape(&entry.name), color)
        )?;
        for (key, value) in entry.context_as::<Members<'_>>()?.0 {
            write!(
                out,
                " {}={}",
                Color::Blue.paint(text::escape(&key), color),
                text::escape(value.get())
            )?;
        }
        Ok(writeln!(out)?)
    }

    fn time(&mut self, time: Timestamp) -> String {
        let offset_from =
            |origin: Timestamp| (i128::from(time.as_micros()) - i128::from(origin.as_micros())) as f64 / 1e6;
        match self.time_format {
            TimeFormat::Raw => None,
            TimeFormat::Iso => when::iso(time),
            TimeFormat::Offset => Some(format!("{:.6}", offset_from(*self.origin.get_or_insert(time)))),
            TimeFormat::Human => match self
                .origin
                .filter(|origin| origin.as_secs() / 60 == time.as_secs() / 60)
            {
                Some(origin) => Some(format!("[{:+11.6}]", offset_from(origin))),
                None => when::format(self.origin.insert(time).as_secs_f64(), "[%b%d %H:%M]"),
            },
        }
        .unwrap_or_else(|| time.to_string())
    }
}

/// `KEY=VALUE`, the value of `--match-context`: a condition on the context of an event.
#[derive(Clone, Debug)]
pub struct ContextMatch {
    key: String,
    value: String,
}

impl FromStr for ContextMatch {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (key, value) = text.split_once('=').context("expected KEY=VALUE")?;
        Ok(ContextMatch {
            key: key.into(),
            value: value.into(),
        })
    }
}

impl ContextMatch {
    /// Whether the entry has the key, with the value as text or as the JSON that it spells.
    pub fn matches(&self, entry: &RawEntry<'_>) -> bool {
        let context: Json = entry.context_as().unwrap_or_default();
        let is_equal =
            |found: &Json| *found == self.value || self.value.parse::<Json>().is_ok_and(|json| json == *found);
        context.get(&self.key).is_some_and(is_equal)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn printed(time_format: TimeFormat) -> String {
        let mut printer = EventPrinter {
            encoding: EventEncoding::Text,
            time_format,
            color: false,
            origin: None,
        };
        let mut out = Vec::new();
        for line in [
            r#"{"timestamp":60.5,"name":"a\u001b","context":{"z":"x y","a":[1]}}"#,
            r#"{"timestamp":62,"name":"b"}"#,
        ] {
            printer.write(line.as_bytes(), &mut out).unwrap();
        }
        String::from_utf8(out).unwrap()
    }

    #[test]
    fn a_context_keeps_its_order_and_times_take_each_form() {
        assert_eq!(
            printed(TimeFormat::Raw),
            "60.500000 a\\x1b z=\"x y\" a=[1]\n62.000000 b\n"
        );
        let iso = printed(TimeFormat::Iso);
        let (last, _) = iso.lines().last().unwrap().split_once(' ').unwrap();
        assert_eq!(last.parse::<jiff::Timestamp>().unwrap().as_second(), 62);
        assert!(printed(TimeFormat::Offset).ends_with("\n1.500000 b\n"));
        assert!(printed(TimeFormat::Human).ends_with("\n[  +1.500000] b\n"));
    }
}

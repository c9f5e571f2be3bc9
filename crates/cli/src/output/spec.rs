// SPDX-License-Identifier: MPL-2.0
//! How one value is laid out: Python's format specification, with the suffixes `h`, `W` and `+`.
//!
//! Widths count terminal cells, so that columns of wide characters line up; `W` asks for that and adds nothing.

use std::borrow::Cow;
use std::iter::repeat_n;

use ferroflux_format::text::escape;
use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

use super::{CellValue, convert, number};

/// The most cells or digits that a field may ask for.
const LARGEST_WIDTH: usize = 10_000;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Align {
    Left,
    Right,
    Center,
    /// Padding goes between the sign and the digits.
    AfterSign,
}

/// The layout that follows `:` in a field: `[[fill]align][sign][#][0][width][,][.precision][type][h][+]`.
#[derive(Clone, Debug, Default)]
pub(super) struct Spec {
    fill: Option<char>,
    align: Option<Align>,
    sign: Option<char>,
    radix_prefix: bool,
    zero_padded: bool,
    width: usize,
    separator: Option<char>,
    precision: Option<usize>,
    kind: Option<char>,
    hyphen_if_unset: bool,
    mark_truncation: bool,
}

impl Spec {
    /// Parses a specification, or says what is wrong with it.
    pub(super) fn parse(text: &str) -> Result<Self, String> {
        let mut spec = Spec::default();
        let mut rest = text;
        let mut leading = text.chars();
        let first = leading.next();
        if let Some(align) = leading.next().and_then(alignment) {
            spec.fill = first;
            spec.align = Some(align);
            rest = leading.as_str();
        } else {
            spec.align = take(&mut rest, "<>^=").and_then(alignment);
        }
        spec.sign = take(&mut rest, "+- ").filter(|sign| *sign != '-');
        spec.radix_prefix = take(&mut rest, "#").is_some();
        spec.zero_padded = take(&mut rest, "0").is_some();
        spec.width = take_number(&mut rest)?.unwrap_or(0);
        spec.separator = take(&mut rest, ",_");
        if take(&mut rest, ".").is_some() {
            spec.precision = Some(take_number(&mut rest)?.ok_or("a precision must follow '.'")?);
        }
        spec.kind = take(&mut rest, "sdnboxXeEfFgG%");
        take(&mut rest, "W");
        spec.hyphen_if_unset = take(&mut rest, "h").is_some();
        spec.mark_truncation = take(&mut rest, "+").is_some();
        if rest.is_empty() {
            Ok(spec)
        } else {
            Err(format!(
                "'{rest}' is not part of [[fill]align][sign][width][.precision][type][h][+]"
            ))
        }
    }

    /// The layout of the column's heading: the same place, but never cut.
    pub(super) fn for_heading(&self) -> Spec {
        Spec {
            align: self.align,
            width: self.width,
            ..Spec::default()
        }
    }

    /// The same, but never cutting text and at least `width` wide.
    pub(super) fn widened(&self, width: usize) -> Spec {
        let precision = self.precision.filter(|_| !matches!(self.kind, None | Some('s')));
        Spec {
            width: self.width.max(width),
            precision,
            ..self.clone()
        }
    }

    /// Appends `value` to `line`. Fails with the presentation type if that can't show such a value.
    pub(super) fn write(&self, value: &CellValue<'_>, line: &mut String) -> Result<(), char> {
        match (value, self.kind) {
            _ if self.hyphen_if_unset && is_unset(value) => self.write_text("-", line),
            (CellValue::Empty, _) => self.write_text("", line),
            (CellValue::Text(text), None | Some('s')) => self.write_text(text, line),
            (CellValue::Text(_), Some(kind)) => return Err(kind),
            (CellValue::Bool(_), None) | (_, Some('s')) => self.write_text(&convert::plain(value), line),
            (_, None) if self.hyphen_if_unset => self.write_text(&convert::plain(value), line),
            (CellValue::Bool(flag), _) => self.write_integer(i128::from(*flag), line)?,
            (CellValue::Int(number), _) => self.write_integer(*number, line)?,
            (CellValue::Float(number), _) => self.write_float(*number, line)?,
        }
        Ok(())
    }

    fn write_text(&self, text: &str, line: &mut String) {
        let mut text = escape(text);
        if let Some(cells) = self.precision {
            truncate(&mut text, cells, self.mark_truncation);
        }
        self.pad(
            "",
            &text,
            self.align.unwrap_or(Align::Left),
            self.fill.unwrap_or(' '),
            line,
        );
    }

    fn write_integer(&self, number: i128, line: &mut String) -> Result<(), char> {
        let size = number.unsigned_abs();
        let (prefix, digits) = match self.kind {
            None | Some('d' | 'n') => ("", size.to_string()),
            Some('b') => ("0b", format!("{size:b}")),
            Some('o') => ("0o", format!("{size:o}")),
            Some('x') => ("0x", format!("{size:x}")),
            Some('X') => ("0X", format!("{size:X}")),
            Some(_) => return self.write_float(number as f64, line),
        };
        self.write_number(number < 0, if self.radix_prefix { prefix } else { "" }, digits, line);
        Ok(())
    }

    fn write_float(&self, number: f64, line: &mut String) -> Result<(), char> {
        let (size, precision) = (number.abs(), self.precision.unwrap_or(6));
        let digits = match self.kind {
            None if self.precision.is_none() => number::shortest(size),
            None | Some('g' | 'n') => number::general(size, precision),
            Some('G') => number::general(size, precision).to_uppercase(),
            Some('e') => number::scientific(size, precision),
            Some('E') => number::scientific(size, precision).to_uppercase(),
            Some('f' | 'F') => format!("{size:.precision$}"),
            Some('%') => format!("{:.precision$}%", size * 100.0),
            Some(kind) => return Err(kind),
        };
        self.write_number(number < 0.0, "", digits, line);
        Ok(())
    }

    fn write_number(&self, negative: bool, radix: &str, mut digits: String, line: &mut String) {
        if let Some(separator) = self.separator {
            digits = number::grouped(&digits, separator);
        }
        let prefix: String = if negative { Some('-') } else { self.sign }
            .into_iter()
            .chain(radix.chars())
            .collect();
        let (align, fill) = if self.zero_padded {
            (Align::AfterSign, '0')
        } else {
            (Align::Right, ' ')
        };
        self.pad(
            &prefix,
            &digits,
            self.align.unwrap_or(align),
            self.fill.unwrap_or(fill),
            line,
        );
    }

    fn pad(&self, prefix: &str, body: &str, align: Align, fill: char, line: &mut String) {
        let room = if self.width == 0 {
            0
        } else {
            self.width.saturating_sub(prefix.len() + cells(body))
        };
        let (before, between, after) = match align {
            Align::Left => (0, 0, room),
            Align::Right => (room, 0, 0),
            Align::Center => (room / 2, 0, room - room / 2),
            Align::AfterSign => (0, room, 0),
        };
        line.extend(repeat_n(fill, before));
        line.push_str(prefix);
        line.extend(repeat_n(fill, between));
        line.push_str(body);
        line.extend(repeat_n(fill, after));
    }
}

/// Whether `value` is one of the ways in which a listing says "nothing".
pub(super) fn is_unset(value: &CellValue<'_>) -> bool {
    match value {
        CellValue::Empty => true,
        CellValue::Text(text) => matches!(&**text, "" | "0s" | "0.0" | "0:00:00"),
        CellValue::Float(number) => *number == 0.0,
        CellValue::Int(_) | CellValue::Bool(_) => false,
    }
}

/// How many terminal cells `text` takes.
pub(super) fn cells(text: &str) -> usize {
    if text.is_ascii() { text.len() } else { text.width() }
}

/// Cuts `text` to `limit` cells. With `mark`, what was cut ends in `+`.
pub(super) fn truncate(text: &mut Cow<'_, str>, limit: usize, mark: bool) {
    if cells(text) <= limit {
        return;
    }
    let mark = mark && limit > 0;
    let mut used = usize::from(mark);
    let fits = |character: &char| {
        used += character.width().unwrap_or(0);
        used <= limit
    };
    *text = Cow::Owned(text.chars().take_while(fits).chain(mark.then_some('+')).collect());
}

fn alignment(character: char) -> Option<Align> {
    match character {
        '<' => Some(Align::Left),
        '>' => Some(Align::Right),
        '^' => Some(Align::Center),
        '=' => Some(Align::AfterSign),
        _ => None,
    }
}

/// Takes the first character of `rest` if it is among the ASCII characters `choices`.
fn take(rest: &mut &str, choices: &str) -> Option<char> {
    let first = rest.chars().next().filter(|first| choices.contains(*first))?;
    *rest = &rest[1..];
    Some(first)
}

fn take_number(rest: &mut &str) -> Result<Option<usize>, String> {
    let (digits, after) = rest.split_at(rest.bytes().take_while(u8::is_ascii_digit).count());
    *rest = after;
    match digits.parse() {
        _ if digits.is_empty() => Ok(None),
        Ok(number) if number <= LARGEST_WIDTH => Ok(Some(number)),
        _ => Err(format!(
            "{digits} is more than the largest width or precision, {LARGEST_WIDTH}"
        )),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shown<'a>(spec: &str, value: impl Into<CellValue<'a>>) -> String {
        let mut line = String::new();
        Spec::parse(spec).unwrap().write(&value.into(), &mut line).unwrap();
        line
    }

    #[test]
    fn values_are_laid_out_as_in_python() {
        assert_eq!(
            [shown("5", "ab"), shown("5", 12), shown("*^5", "ab")],
            ["ab   ", "   12", "*ab**"]
        );
        assert_eq!(
            [shown("04d", -3), shown("#x", 255), shown("+,", 12345)],
            ["-003", "0xff", "+12,345"]
        );
        assert_eq!(
            [shown(".0f", 60.0), shown("6.2f", 1), shown(".1%", 0.256)],
            ["60", "  1.00", "25.6%"]
        );
        assert_eq!(
            [shown("", 0.0), shown("<6", true), shown("3.2f", CellValue::Empty)],
            ["0.0", "True  ", "   "]
        );
    }

    #[test]
    fn suffixes_mark_what_is_unset_or_cut() {
        assert_eq!(
            [shown(">3h", ""), shown("h", "0s"), shown("h", 0.0), shown("h", 0)],
            ["  -", "-", "-", "0"]
        );
        assert_eq!(
            [shown(".4", "abcdef"), shown(".4+", "abcdef"), shown(".4h+", "abcd")],
            ["abcd", "abc+", "abcd"]
        );
    }

    #[test]
    fn width_counts_terminal_cells() {
        assert_eq!([shown(">5", "日本"), shown("<4.4+", "日本語")], [" 日本", "日+ "]);
    }

    #[test]
    fn control_characters_never_pass() {
        assert!(!shown("", "a\x1b[2J\n\u{9b}").contains(char::is_control));
    }

    #[test]
    fn bad_specifications_are_refused() {
        for spec in ["q", "5.", "99999999999999999999", ">5+h", "é"] {
            assert!(Spec::parse(spec).is_err(), "{spec}");
        }
        assert_eq!(
            Spec::parse(".2f").unwrap().write(&"text".into(), &mut String::new()),
            Err('f')
        );
    }
}

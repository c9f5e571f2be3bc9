// SPDX-License-Identifier: MPL-2.0
//! Printing rows by a format: the header, and columns that are dropped or widened to suit the rows.

use std::borrow::Cow;
use std::io::{self, BufWriter, Write};

use super::format::Cell;
use super::spec::{self, Spec};
use super::{CellValue, Format, FormatError, Row};

/// How a table is printed.
#[derive(Clone, Copy, Debug, Default)]
pub struct Style {
    /// Whether a line of headings comes first.
    pub header: bool,
    /// Whether rows get their [`Row::color`].
    pub color: bool,
    /// Lines longer than this are cut, and end in `+`.
    pub width: Option<usize>,
}

/// The width of the terminal on standard output, if there is one.
pub fn terminal_width() -> Option<usize> {
    let size = rustix::termios::tcgetwinsize(io::stdout()).ok()?;
    (size.ws_col > 0).then_some(size.ws_col.into())
}

/// A format fitted to a set of rows.
pub struct Layout<'f, R: Row> {
    cells: Vec<(&'f Cell<R>, Spec)>,
    tail: &'f str,
}

impl<R: Row> Layout<'_, R> {
    /// Appends the headings to `line`.
    pub fn header(&self, line: &mut String) -> Result<(), FormatError> {
        for (cell, spec) in &self.cells {
            line.push_str(&cell.before);
            cell.write(&spec.for_heading(), &cell.field.heading.as_str().into(), line)?;
        }
        line.push_str(self.tail);
        Ok(())
    }

    /// Appends `row` to `line`.
    pub fn row(&self, row: &R, line: &mut String) -> Result<(), FormatError> {
        for (cell, spec) in &self.cells {
            line.push_str(&cell.before);
            cell.write(spec, &cell.value(row), line)?;
        }
        line.push_str(self.tail);
        Ok(())
    }
}

impl Style {
    /// Writes one line, cut to the width.
    pub fn write_line(&self, line: &str, out: &mut impl Write) -> io::Result<()> {
        let mut line = Cow::Borrowed(line);
        if let Some(width) = self.width {
            spec::truncate(&mut line, width, true);
        }
        out.write_all(line.as_bytes())?;
        out.write_all(b"\n")
    }
}

impl<R: Row> Format<R> {
    /// Decides which `?:` columns stay and how wide `+:` columns are, for `rows` and, with `header`, the headings.
    pub fn fit<'r>(
        &self,
        rows: impl Iterator<Item = &'r R> + Clone,
        header: bool,
    ) -> Result<Layout<'_, R>, FormatError> {
        let is_blank = |value: CellValue<'_>| spec::is_unset(&value) || value == CellValue::Int(0);
        let mut cells = Vec::with_capacity(self.cells.len());
        let mut text = String::new();
        for cell in &self.cells {
            if cell.optional && rows.clone().all(|row| is_blank(cell.value(row))) {
                continue;
            }
            let mut fitted = cell.spec.clone();
            if cell.growing {
                fitted = fitted.widened(if header { spec::cells(&cell.field.heading) } else { 0 });
                for row in rows.clone() {
                    text.clear();
                    cell.write(&fitted, &cell.value(row), &mut text)?;
                    fitted = fitted.widened(spec::cells(&text));
                }
            }
            cells.push((cell, fitted));
        }
        Ok(Layout {
            cells,
            tail: &self.tail,
        })
    }

    /// One row on its own, without a newline.
    pub fn render(&self, row: &R) -> Result<String, FormatError> {
        let mut line = String::new();
        self.fit([row].into_iter(), false)?.row(row, &mut line)?;
        Ok(line)
    }

    /// Sorts `rows` and writes them to `out`, a line each.
    pub fn write(&self, rows: &mut [R], style: Style, out: &mut impl Write) -> anyhow::Result<()> {
        self.sort(rows);
        let layout = self.fit(rows.iter(), style.header)?;
        let mut line = String::new();
        if style.header {
            layout.header(&mut line)?;
            style.write_line(&line, out)?;
        }
        for row in rows.iter() {
            line.clear();
            layout.row(row, &mut line)?;
            let color = if style.color { row.color() } else { None };
            if let Some(color) = color {
                let mut cut = Cow::Borrowed(line.as_str());
                spec::truncate(&mut cut, style.width.unwrap_or(usize::MAX), true);
                writeln!(out, "{}", color.paint(&cut, true))?;
            } else {
                style.write_line(&line, out)?;
            }
        }
        Ok(())
    }

    /// Sorts `rows` and prints them on standard output.
    pub fn print(&self, rows: &mut [R], style: Style) -> anyhow::Result<()> {
        let mut out = BufWriter::with_capacity(1 << 16, io::stdout().lock());
        self.write(rows, style, &mut out)?;
        Ok(out.flush()?)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::super::{Color, Column};
    use super::*;

    struct Planet(&'static str, Option<u32>, f64);

    impl Row for Planet {
        const COLUMNS: &'static [Column<Self>] = &[
            Column::new("name", "NAME", |planet| planet.0.into()),
            Column::new("moons", "MOONS", |planet| planet.1.into()),
            Column::new("day", "DAY", |planet| planet.2.into()),
            Column::new("rings", "RINGS", |_| CellValue::Empty),
        ];

        fn color(&self) -> Option<Color> {
            (self.0 == "mars").then_some(Color::Red)
        }
    }

    fn table(format: &str, style: Style) -> anyhow::Result<String> {
        let mut rows = [Planet("mars", Some(2), 88_775.0), Planet("{mercury}", None, 0.0)];
        let mut out = Vec::new();
        Format::parse(format)?.write(&mut rows, style, &mut out)?;
        Ok(String::from_utf8(out)?)
    }

    const HEADED: Style = Style {
        header: true,
        color: false,
        width: None,
    };

    #[test]
    fn columns_are_dropped_and_widened_to_suit_the_rows() {
        assert_eq!(
            table("+:{name:<2.2} ?:{rings} ?:{moons:>5h} {{{day!F:h}}}", HEADED).unwrap(),
            "NAME      MOONS {DAY}\nmars          2 {1.027d}\n{mercury}     - {-}\n"
        );
    }

    #[test]
    fn empty_values_sort_first() {
        assert_eq!(
            table("sort:moons {name}", Style::default()).unwrap(),
            "{mercury}\nmars\n"
        );
        assert_eq!(
            table("sort:rings,-moons {name}", Style::default()).unwrap(),
            "mars\n{mercury}\n"
        );
    }

    #[test]
    fn lines_are_cut_before_they_are_coloured() {
        let style = Style {
            header: false,
            color: true,
            width: Some(3),
        };
        assert_eq!(table("{name}", style).unwrap(), "\x1b[01;31mma+\x1b[0m\n{m+\n");
    }

    #[test]
    fn a_time_has_a_pattern_and_then_a_layout() {
        assert_eq!(table("{day!d:%Y::>6h}", HEADED).unwrap(), "   DAY\n  1970\n     -\n");
    }

    #[test]
    fn mistakes_are_named() {
        for (format, cause) in [
            ("{nmae}", "did you mean 'name'?"),
            ("{}", "the fields are name, moons"),
            ("{name", "unmatched '{'"),
            ("name}", "unmatched '}'"),
            ("{day!Z}", "unknown conversion '!Z'"),
            ("{day!d:%}", "time pattern"),
            ("{name:.1f}", "presentation type 'f'"),
            ("sort:size {name}", "unknown format field 'size'"),
        ] {
            let error = table(format, HEADED).unwrap_err().to_string();
            assert!(error.contains(cause), "{format}: {error}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn any_format_gives_a_line_for_each_row_or_an_error(
            format in r"([?+:é {}]{0,2}\{(name|day|moons)(![DdFHPrx])?(:[é<>^=+#0-9,.:%dfeghsx]{0,5})?\}){1,2}"
        ) {
            if let Ok(text) = table(&format, HEADED) {
                prop_assert_eq!(text.lines().count(), 3);
            }
        }
    }
}

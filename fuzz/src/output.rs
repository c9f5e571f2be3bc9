// SPDX-License-Identifier: MPL-2.0
//! Format strings and times. Their parsers are part of the `flux` binary, so their source is included here.

#![allow(dead_code, reason = "only the commands use all of it")]

#[path = "../../crates/cli/src/output/color.rs"]
mod color;
#[path = "../../crates/cli/src/output/convert.rs"]
mod convert;
#[path = "../../crates/cli/src/output/format.rs"]
mod format;
#[path = "../../crates/cli/src/output/number.rs"]
mod number;
#[path = "../../crates/cli/src/output/spec.rs"]
mod spec;
#[path = "../../crates/cli/src/output/table.rs"]
mod table;
#[path = "../../crates/cli/src/output/value.rs"]
mod value;
#[path = "../../crates/cli/src/output/when.rs"]
mod when;

use color::Color;
use ferroflux_format::{Timestamp, text};
use format::{Column, Format, FormatError, Row};
use table::Style;
use value::CellValue;

use crate::{Target, texts};

pub const FORMAT: Target = Target {
    name: "format",
    run,
    seeds: || {
        texts(&[
            "sort:-n,s {s:<10.10+} ?:{n:>+08,d} +:{f!F:>8h} {{{e:h}}}",
            "{f!d:%b%d %R::>12} {f!H} {f!P:é^9} {s!r:W} {n:#x} {f:.3e} {f!D}",
            "-1.5h",
            "tomorrow 3pm",
            "2024-02-29 12:00",
        ])
    },
};

struct Sample(&'static str, i64, f64);

impl Row for Sample {
    const COLUMNS: &'static [Column<Self>] = &[
        Column::new("s", "TEXT", |row| row.0.into()),
        Column::new("n", "INTEGER", |row| row.1.into()),
        Column::new("f", "REAL", |row| row.2.into()),
        Column::new("e", "EMPTY", |_| CellValue::Empty),
    ];
}

fn run(input: &[u8]) -> bool {
    let Ok(typed) = str::from_utf8(input) else { return false };
    let is_time = when::parse(typed, Timestamp::from_secs_f64(1.7e9), when::Looking::Back).is_ok();
    let Ok(format) = Format::parse(typed) else {
        return is_time;
    };
    let mut rows = [
        Sample("a\x1b[2J{s}\n日本", i64::MIN, 1.7e9),
        Sample("", 0, 0.0),
        Sample("x", 12345, -1e-7),
        Sample("y", i64::MAX, 1e300),
        Sample("z", -1, f64::INFINITY),
    ];
    let mut out = Vec::new();
    let written = format.write(
        &mut rows,
        Style {
            header: true,
            color: false,
            width: Some(200),
        },
        &mut out,
    );
    let shown = String::from_utf8(out).unwrap();
    if written.is_ok() && !typed.contains(text::is_unsafe) {
        assert!(shown.lines().count() == 6 && !shown.lines().any(|line| line.contains(text::is_unsafe)));
    }
    is_time || written.is_ok()
}

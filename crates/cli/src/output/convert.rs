// SPDX-License-Identifier: MPL-2.0
//! The conversions of a format field (`{runtime!F}`), which turn a value into text before it is laid out.

use super::{CellValue, number, when};

/// The `strftime` pattern of `!D`, and of `!d` when the field gives none.
pub(super) const ISO_8601: &str = "%Y-%m-%dT%H:%M:%S";

/// The conversion that follows `!` in a field.
#[derive(Clone, Debug)]
pub(super) enum Conversion {
    /// `!D` and `!d`: a local date and time, by a `strftime` pattern.
    Time(String),
    /// `!F`: a duration in the largest unit that fits.
    ShortDuration,
    /// `!H`: a duration as hours, minutes and seconds.
    ClockDuration,
    /// `!P`: a fraction as a percentage.
    Percentage,
    /// `!s`: plain text.
    Text,
    /// `!r`: text in quotes.
    Quoted,
}

impl Conversion {
    /// Converts `value`. A value that is not a number passes unchanged through the conversions of numbers.
    pub(super) fn apply<'a>(&self, value: CellValue<'a>) -> CellValue<'a> {
        match (self, value.as_float()) {
            (Self::Time(_), Some(0.0)) => CellValue::Empty,
            (Self::Time(pattern), Some(seconds)) => when::format(seconds, pattern).map_or(value, CellValue::from),
            (Self::ShortDuration, Some(seconds)) => short_duration(seconds).into(),
            (Self::ClockDuration, Some(seconds)) => clock_duration(seconds).into(),
            (Self::Percentage, Some(fraction)) => percentage(fraction).into(),
            (Self::Quoted, None) => format!("'{}'", plain(&value).replace('\\', "\\\\").replace('\'', "\\'")).into(),
            (Self::Text | Self::Quoted, Some(_)) => plain(&value).into(),
            (_, None) => value,
        }
    }
}

/// The text of a value in a field that has no conversion or layout.
pub(super) fn plain(value: &CellValue<'_>) -> String {
    match value {
        CellValue::Empty => String::new(),
        CellValue::Text(text) => text.to_string(),
        CellValue::Int(number) => number.to_string(),
        CellValue::Float(number) => number::shortest(*number),
        CellValue::Bool(true) => "True".to_owned(),
        CellValue::Bool(false) => "False".to_owned(),
    }
}

/// A duration for a narrow column, to about four digits: `0.045s`, `12.35s`, `1.5h`. It is valid under RFC 23.
pub fn short_duration(seconds: f64) -> String {
    let (unit, suffix) = match seconds {
        f64::INFINITY => return "inf".to_owned(),
        ..0.001 => return "0s".to_owned(),
        ..10.0 => return format!("{seconds:.3}s"),
        ..60.0 => (1.0, 's'),
        ..3600.0 => (60.0, 'm'),
        ..86400.0 => (3600.0, 'h'),
        _ => (86400.0, 'd'),
    };
    format!("{}{suffix}", number::general(seconds / unit, 4))
}

/// A duration as `H:MM:SS`, after any whole days, rounded up to a second.
fn clock_duration(seconds: f64) -> String {
    if seconds == f64::INFINITY {
        return "inf".to_owned();
    }
    let seconds = seconds.ceil() as u64;
    let clock = format!("{}:{:02}:{:02}", seconds / 3600 % 24, seconds / 60 % 60, seconds % 60);
    match seconds / 86400 {
        0 => clock,
        1 => format!("1 day, {clock}"),
        days => format!("{days} days, {clock}"),
    }
}

fn percentage(fraction: f64) -> String {
    let percent = fraction * 100.0;
    if percent > 0.0 && percent < 1.0 {
        format!("{percent:.2}%")
    } else {
        format!("{}%", number::general(percent, 3))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_and_percentages_fit_their_columns() {
        assert_eq!(
            [0.0, 0.01234, 1.0, 12.3456, 59.999, 61.5, 5400.0, 1e7, f64::INFINITY].map(short_duration),
            [
                "0s", "0.012s", "1.000s", "12.35s", "60s", "1.025m", "1.5h", "115.7d", "inf"
            ]
        );
        assert_eq!(
            [0.0, 0.4, 59.6, 90000.0, 200000.0].map(clock_duration),
            ["0:00:00", "0:00:01", "0:01:00", "1 day, 1:00:00", "2 days, 7:33:20"]
        );
        assert_eq!(
            [0.0, 0.0005, 0.015, 0.1234, 0.9999].map(percentage),
            ["0%", "0.05%", "1.5%", "12.3%", "100%"]
        );
    }
}

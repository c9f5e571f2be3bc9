// SPDX-License-Identifier: MPL-2.0
//! Points in time as people type and read them, in the local time zone.
//!
//! Every word of the input must be understood: a time that is half read would be a wrong time.

use std::sync::LazyLock;

use anyhow::{Context, Result};
use ferroflux_format::{Timestamp, duration};
use jiff::civil::{Date, DateTime, Time, Weekday};
use jiff::fmt::strtime::{BrokenDownTime, Config, PosixCustom};
use jiff::tz::TimeZone;
use jiff::{Span, ZonedDateTime};

static LOCAL_ZONE: LazyLock<TimeZone> = LazyLock::new(TimeZone::system);

const WEEKDAYS: [&str; 7] = [
    "monday",
    "tuesday",
    "wednesday",
    "thursday",
    "friday",
    "saturday",
    "sunday",
];
const MONTHS: [&str; 12] = [
    "january",
    "february",
    "march",
    "april",
    "may",
    "june",
    "july",
    "august",
    "september",
    "october",
    "november",
    "december",
];

/// Whether an incomplete date, such as `friday` or `June 21`, means one in the past or in the future.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Looking {
    /// The latest such date, as for `--since`.
    Back,
    /// The next such date, as for `--begin-time`.
    Ahead,
}

/// Reads `+1h`, `-30m`, `in an hour`, `2 days ago`, `tomorrow 8am`, `last monday`, `2021-06-21 18:30`, `June 21`,
/// an ISO 8601 time, or seconds since the epoch. A day without a time means its start.
pub fn parse(text: &str, now: Timestamp, looking: Looking) -> Result<Timestamp> {
    let seconds = zoned(now.as_secs_f64(), &LOCAL_ZONE).and_then(|now| resolve(text.trim(), &now, looking));
    seconds
        .filter(|seconds| seconds.is_finite())
        .map(Timestamp::from_secs_f64)
        .with_context(|| {
            let offset = if looking == Looking::Back {
                "-2h, '3 days ago', yesterday"
            } else {
                "+2h, 'in 3 days', tomorrow"
            };
            format!("'{text}' is not a time: write one like {offset}, 'monday 8am' or '2027-06-21 18:30'")
        })
}

/// `seconds` since the epoch as a local time, by a `strftime` pattern. `None` if either is out of range.
pub fn format(seconds: f64, pattern: &str) -> Option<String> {
    strftime(&zoned(seconds, &LOCAL_ZONE)?, pattern).ok()
}

/// A local time in ISO 8601, to the microsecond and with its offset. `None` if it is out of range.
pub fn iso(time: Timestamp) -> Option<String> {
    let time = jiff::Timestamp::from_microsecond(time.as_micros().try_into().ok()?).ok()?;
    let offset = LOCAL_ZONE.to_offset(time);
    Some(if offset.is_zero() {
        format!("{time:.6}")
    } else {
        format!("{:.6}", time.display_with_offset(offset))
    })
}

/// Formats the time of an event: as a clock time once a minute, and otherwise as the seconds since `origin`. With
/// `delta`, `origin` moves to each event, so the seconds are those since the previous one.
pub fn relative(time: f64, origin: &mut Option<f64>, delta: bool) -> Option<String> {
    let same_minute = origin.filter(|origin| (origin / 60.0).floor() == (time / 60.0).floor());
    if same_minute.is_none() || delta {
        *origin = Some(time);
    }
    same_minute
        .map(|origin| format!("[{:+11.6}]", time - origin))
        .or_else(|| format(time, "[%b%d %H:%M]"))
}

/// Says what is wrong with a `strftime` pattern, if anything.
pub(super) fn check_pattern(pattern: &str) -> Result<(), String> {
    let epoch = jiff::Timestamp::UNIX_EPOCH.to_zoned_datetime(TimeZone::UTC);
    strftime(&epoch, pattern)
        .map(drop)
        .map_err(|error| format!("bad time pattern '{pattern}': {error}"))
}

fn strftime(time: &ZonedDateTime, pattern: &str) -> Result<String, jiff::Error> {
    BrokenDownTime::from(time).to_string_with_config(&Config::new().custom(PosixCustom::new()), pattern)
}

fn zoned(seconds: f64, zone: &TimeZone) -> Option<ZonedDateTime> {
    Some(
        jiff::Timestamp::from_microsecond((seconds * 1e6).round() as i64)
            .ok()?
            .to_zoned_datetime(zone.clone()),
    )
}

fn seconds_of(time: jiff::Timestamp) -> f64 {
    time.as_microsecond() as f64 / 1e6
}

fn resolve(text: &str, now: &ZonedDateTime, looking: Looking) -> Option<f64> {
    for (sign, direction) in [('+', 1.0), ('-', -1.0)] {
        if let Some(offset) = text.strip_prefix(sign) {
            return Some(seconds_of(now.timestamp()) + direction * duration::parse(offset).ok()?);
        }
    }
    // A small number is more likely a duration that lacks its sign than a day in 1970.
    if let Ok(seconds) = text.parse::<f64>() {
        return (seconds == 0.0 || seconds >= 1e8).then_some(seconds);
    }
    if let Ok(exact) = text.parse() {
        return Some(seconds_of(exact));
    }
    let lowercase = text.to_lowercase();
    let is_filler = |word: &&str| matches!(*word, "" | "at" | "on" | "and" | "this" | "the");
    let words: Vec<&str> = lowercase
        .split([' ', '\t', ','])
        .filter(|word| !is_filler(word))
        .collect();
    let time = match words[..] {
        [] => return None,
        ["now"] => now.clone(),
        ["in", ref amounts @ ..] | [ref amounts @ .., "from", "now"] => shift(now, amounts, 1)?,
        [ref amounts @ .., "ago"] => shift(now, amounts, -1)?,
        ["next", unit] if span(1, unit).is_some() => shift(now, &["1", unit], 1)?,
        ["last", unit] if span(1, unit).is_some() => shift(now, &["1", unit], -1)?,
        _ => {
            let civil = day_and_time(&words, now.datetime(), looking).or_else(|| text.parse().ok())?;
            civil.to_zoned_datetime(now.time_zone().clone()).ok()?
        }
    };
    Some(seconds_of(time.timestamp()))
}

/// Moves `from` by amounts such as `2 hours 5 minutes` or `90m`.
fn shift(from: &ZonedDateTime, mut amounts: &[&str], direction: i64) -> Option<ZonedDateTime> {
    let mut time = amounts.first().map(|_| from.clone())?;
    while let [first, rest @ ..] = amounts {
        let count = if matches!(*first, "a" | "an") {
            Some(1)
        } else {
            first.parse::<u32>().ok()
        };
        let step = if let (Some(count), [unit, after @ ..]) = (count, rest) {
            amounts = after;
            span(direction * i64::from(count), unit)?
        } else {
            amounts = rest;
            Span::new()
                .try_microseconds((direction as f64 * duration::parse(first).ok()? * 1e6) as i64)
                .ok()?
        };
        time = time.checked_add(step).ok()?;
    }
    Some(time)
}

fn span(count: i64, unit: &str) -> Option<Span> {
    let span = Span::new();
    match unit.strip_suffix('s').unwrap_or(unit) {
        "" | "sec" | "second" => span.try_seconds(count),
        "m" | "min" | "minute" => span.try_minutes(count),
        "h" | "hr" | "hour" => span.try_hours(count),
        "d" | "day" => span.try_days(count),
        "week" => span.try_weeks(count),
        "month" => span.try_months(count),
        "year" => span.try_years(count),
        _ => return None,
    }
    .ok()
}

/// A day and a time of day, in either order; one of them may be left out.
fn day_and_time(words: &[&str], now: DateTime, looking: Looking) -> Option<DateTime> {
    let sides = (0..=words.len()).map(|split| words.split_at(split));
    sides
        .flat_map(|(left, right)| [(left, right), (right, left)])
        .find_map(|(day_words, time_words)| {
            let time = time_of_day(&time_words.concat())?;
            if !day_words.is_empty() {
                return Some(day(day_words, now.date(), looking)?.to_datetime(time));
            }
            let days = match looking {
                Looking::Back if time > now.time() => -1,
                Looking::Ahead if time < now.time() => 1,
                _ => 0,
            };
            Some(now.date().checked_add(Span::new().days(days)).ok()?.to_datetime(time))
        })
}

fn time_of_day(text: &str) -> Option<Time> {
    let text = match text {
        "" | "midnight" => "0:00",
        "morning" => "6:00",
        "noon" => "12:00",
        "afternoon" => "13:00",
        "evening" => "18:00",
        "night" | "tonight" => "21:00",
        _ => text,
    };
    let half = [("am", 0), ("pm", 12)]
        .into_iter()
        .find_map(|(name, start)| Some((text.strip_suffix(name)?, start)));
    let parts = half
        .map_or(text, |(clock, _)| clock)
        .split(':')
        .map(|part| part.parse().ok());
    let (hour, minute, second) = match parts.collect::<Option<Vec<i8>>>()?[..] {
        [hour] if half.is_some() => (hour, 0, 0),
        [hour, minute] => (hour, minute, 0),
        [hour, minute, second] => (hour, minute, second),
        _ => return None,
    };
    let hour = match half {
        Some((_, start)) => (1..=12).contains(&hour).then_some(hour % 12 + start)?,
        None => hour,
    };
    Time::new(hour, minute, second, 0).ok()
}

fn day(words: &[&str], today: Date, looking: Looking) -> Option<Date> {
    let direction = if looking == Looking::Back { -1 } else { 1 };
    match *words {
        ["today"] => Some(today),
        ["tomorrow"] => today.tomorrow().ok(),
        ["yesterday"] => today.yesterday().ok(),
        ["next", name] => today.nth_weekday(1, weekday(name)?).ok(),
        ["last", name] => today.nth_weekday(-1, weekday(name)?).ok(),
        [word] => match weekday(word) {
            Some(weekday) if weekday == today.weekday() && looking == Looking::Back => Some(today),
            Some(weekday) => today.nth_weekday(direction, weekday).ok(),
            None => ["%Y-%m-%d", "%m/%d/%Y", "%Y/%m/%d"]
                .iter()
                .find_map(|pattern| Date::strptime(pattern, word).ok().filter(|date| date.year() >= 1970)),
        },
        [first, second, ref year @ ..] => {
            let (month, day) = named(&MONTHS, first)
                .map(|month| (month, second))
                .or(named(&MONTHS, second).map(|month| (month, first)))?;
            let day = ["st", "nd", "rd", "th"]
                .iter()
                .find_map(|suffix| day.strip_suffix(suffix))
                .unwrap_or(day);
            let in_year = |year| Date::new(year, month, day.parse().ok()?).ok();
            match year {
                [] => in_year(today.year())
                    .filter(|date| {
                        if looking == Looking::Back {
                            *date <= today
                        } else {
                            *date >= today
                        }
                    })
                    .or_else(|| in_year(today.year() + direction as i16)),
                [year] => in_year(year.parse().ok()?),
                _ => None,
            }
        }
        [] => None,
    }
}

fn weekday(word: &str) -> Option<Weekday> {
    Weekday::from_monday_one_offset(named(&WEEKDAYS, word)?).ok()
}

/// The position in `names`, from 1, of the name that equals `word` or begins with it. A prefix needs three letters.
fn named(names: &[&str], word: &str) -> Option<i8> {
    names
        .iter()
        .position(|name| word.len() >= 3 && name.starts_with(word))
        .map(|index| index as i8 + 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str, looking: Looking) -> Option<String> {
        let zone = TimeZone::fixed(jiff::tz::offset(2));
        let wednesday = jiff::civil::date(2027, 3, 10)
            .at(14, 30, 0, 0)
            .to_zoned_datetime(zone.clone())
            .unwrap();
        strftime(&zoned(resolve(text, &wednesday, looking)?, &zone)?, "%F %R").ok()
    }

    #[test]
    fn times_are_read_as_people_type_them() {
        for (text, time) in [
            ("+90m", "2027-03-10 16:00"),
            ("-1d", "2027-03-09 14:30"),
            ("in an hour", "2027-03-10 15:30"),
            ("in 2 hours and 5 minutes", "2027-03-10 16:35"),
            ("1.5h ago", "2027-03-10 13:00"),
            ("last week", "2027-03-03 14:30"),
            ("yesterday", "2027-03-09 00:00"),
            ("tomorrow morning", "2027-03-11 06:00"),
            ("8:15 pm tomorrow", "2027-03-11 20:15"),
            ("last Monday", "2027-03-08 00:00"),
            ("2021-06-21 6am", "2021-06-21 06:00"),
            ("2021-06-21T18:30", "2021-06-21 18:30"),
            ("2021-06-21T18:30:00Z", "2021-06-21 20:30"),
            ("June 21st, 2028 at 12am", "2028-06-21 00:00"),
            ("1800000000", "2027-01-15 10:00"),
        ] {
            assert_eq!(read(text, Looking::Ahead).as_deref(), Some(time), "{text}");
        }
    }

    #[test]
    fn an_open_date_looks_back_or_ahead() {
        for (text, back, ahead) in [
            ("8am", "2027-03-10 08:00", "2027-03-11 08:00"),
            ("fri noon", "2027-03-05 12:00", "2027-03-12 12:00"),
            ("21 june", "2026-06-21 00:00", "2027-06-21 00:00"),
        ] {
            assert_eq!(
                [read(text, Looking::Back).unwrap(), read(text, Looking::Ahead).unwrap()],
                [back, ahead]
            );
        }
    }

    #[test]
    fn a_time_that_is_partly_understood_is_refused() {
        for text in [
            "",
            "at",
            "in",
            "ago",
            "60",
            "1h",
            "+1x",
            "tomorow 8am",
            "13pm",
            "25:00",
            "2021-02-30",
            "in 9999999 years",
        ] {
            assert_eq!(read(text, Looking::Ahead), None, "{text}");
        }
    }
}

// SPDX-License-Identifier: MPL-2.0
//! The broker's log, whose records travel as RFC 5424 syslog text.

use std::fmt;
use std::str::FromStr;

use bytes::Bytes;
use ferroflux_format::{Rank, Timestamp, text};
use serde::{Deserialize, Serialize};

use crate::{Body, Empty, Error, empty_body, json_body, rpc};

/// How severe a record is. A lower value is more severe.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    /// The instance is unusable.
    Emergency,
    /// Someone must act now.
    Alert,
    /// A broker is failing.
    Critical,
    /// Something failed.
    Error,
    /// Something may fail.
    Warning,
    /// Normal, but worth noting.
    Notice,
    /// Normal.
    Info,
    /// For developers.
    Debug,
}

const LEVELS: [(Level, &str); 8] = [
    (Level::Emergency, "emerg"),
    (Level::Alert, "alert"),
    (Level::Critical, "crit"),
    (Level::Error, "err"),
    (Level::Warning, "warning"),
    (Level::Notice, "notice"),
    (Level::Info, "info"),
    (Level::Debug, "debug"),
];

impl fmt::Display for Level {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(LEVELS[*self as usize].1)
    }
}

impl FromStr for Level {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let found = LEVELS.iter().find(|(_, name)| name.eq_ignore_ascii_case(text));
        let choices = || LEVELS.map(|(_, name)| name).join(", ");
        found
            .map(|(level, _)| *level)
            .ok_or_else(|| Error::invalid(format_args!("expected one of {}", choices())))
    }
}

/// One record of the log. As a request, it appends itself.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LogRecord {
    /// How severe it is.
    pub level: Level,
    /// When it was made, as RFC 3339 text, or `-`.
    pub time: String,
    /// The rank that it comes from, or `-`.
    pub origin: String,
    /// The module or program that made it, with no blanks.
    pub source: String,
    /// The process that made it, or `-`.
    pub pid: String,
    /// The message.
    pub text: String,
}

impl LogRecord {
    /// A record that this process makes on `rank`.
    pub fn new(level: Level, time: Timestamp, rank: Rank, source: String, text: String) -> LogRecord {
        let time = jiff::Timestamp::from_microsecond(time.as_micros().cast_signed());
        let time = time.map_or_else(|_| "-".into(), |time| format!("{time:.6}"));
        LogRecord {
            level,
            time,
            origin: rank.to_string(),
            source,
            pid: std::process::id().to_string(),
            text,
        }
    }
}

/// As `flux dmesg` shows it: further lines are indented, and no character can control a terminal.
impl fmt::Display for LogRecord {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let LogRecord {
            level,
            time,
            origin,
            source,
            text,
            ..
        } = self;
        let lines = text
            .trim_end()
            .lines()
            .map(text::escape)
            .collect::<Vec<_>>()
            .join("\n    ");
        write!(
            f,
            "{}: {lines}",
            text::escape(&format!("{time} {source}.{level}[{origin}]"))
        )
    }
}

/// Flux puts the severity in the high bits of the priority, where syslog has the facility.
impl Body for LogRecord {
    fn encode(&self) -> Option<Bytes> {
        let LogRecord {
            level,
            time,
            origin,
            source,
            pid,
            text,
        } = self;
        Some(format!("<{}>1 {time} {origin} {source} {pid} - - {text}\0", (*level as u8) << 3).into())
    }

    fn decode(payload: Option<Bytes>) -> Result<Self, Error> {
        let payload = payload.unwrap_or_default();
        let line = String::from_utf8_lossy(payload.strip_suffix(b"\0").unwrap_or(&payload));
        let parse = || {
            let (priority, rest) = line.strip_prefix('<')?.split_once(">1 ")?;
            let level = LEVELS[(priority.parse::<usize>().ok()? >> 3) % LEVELS.len()].0;
            let mut fields = rest.splitn(7, ' ').map(str::to_owned);
            let (time, origin, source, pid) = (fields.next()?, fields.next()?, fields.next()?, fields.next()?);
            Some(LogRecord {
                level,
                time,
                origin,
                source,
                pid,
                text: fields.nth(2).unwrap_or_default(),
            })
        };
        parse().ok_or_else(|| Error::protocol("expected an RFC 5424 log record"))
    }
}

/// Reads the records that a broker has kept.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Dmesg {
    /// Whether the stream goes on with new records.
    pub follow: bool,
    /// Whether the old records are left out.
    pub nobacklog: bool,
}

/// Ends a [`Dmesg`] that follows.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DmesgCancel(pub super::broker::CancelRequest);

empty_body! {
    /// Forgets the records that a broker has kept.
    Clear
}

json_body!(Dmesg, DmesgCancel);
rpc!(LogRecord => Empty, "log.append");
rpc!(Dmesg => stream LogRecord, "log.dmesg");
rpc!(DmesgCancel => none, "log.cancel");
rpc!(Clear => Empty, "log.clear");

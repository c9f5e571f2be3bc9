// SPDX-License-Identifier: MPL-2.0
//! An array as a line of `flux jobs --arrays` and `flux top`, and as JSON.

use ferroflux_client::job::{ArrayInfo, Tallies};
use ferroflux_format::Timestamp;
use serde::ser::{Serialize, SerializeMap, Serializer};

use super::row::username;
use crate::output::{Builtin, CellValue, Color, Column, NamedFormats, Row};

pub const DEFAULT: Builtin = Builtin {
    name: "default",
    description: "How many jobs of each array wait, run and have ended, and the time that is left",
    format: "{id:>13} +:{username:<8} {name:<10.10+} +:{njobs:>5} +:{npending:>4} +:{nrunning:>3} +:{ncompleted:>4} \
             +:{nfailed:>4} +:{ncanceled:>4} {progress!P:>6} {t_remaining!F:>7h} {status}",
};

pub const FORMATS: NamedFormats = NamedFormats {
    file: "flux-jobs-arrays",
    table: None,
    variable: "FLUX_JOBS_ARRAYS_FORMAT_DEFAULT",
    builtin: &[
        DEFAULT,
        Builtin {
            name: "long",
            description: "Also when each array was submitted, how long it has run, and its bounds",
            format: "{id:>13} +:{username:<8} +:{name:<10} {status:<10} +:{njobs:>5} +:{npending:>4} +:{nrunning:>3} \
                     +:{ncompleted:>4} +:{nfailed:>4} +:{ncanceled:>4} {progress!P:>6} {t_submit!d:%b%d %R::>12} \
                     {runtime!F:>8h} {t_remaining!F:>7h} {max_running:>11h} {max_fails:>9h}",
        },
    ],
};

/// An array, at the moment of a listing.
pub struct ArrayRow {
    pub array: ArrayInfo,
    pub now: Timestamp,
}

impl ArrayRow {
    fn tallies(&self) -> &Tallies {
        &self.array.tallies
    }

    /// A job that timed out has failed too.
    fn failed(&self) -> u64 {
        self.tallies().failed + self.tallies().timeout
    }

    /// An array has completed only if all its jobs were submitted, and have completed.
    fn status(&self) -> &'static str {
        match &self.array {
            array if array.is_open => "SUBMITTING",
            array if array.tallies.running > 0 => "RUNNING",
            array if array.tallies.pending > 0 => "PENDING",
            array if !array.is_complete => "INCOMPLETE",
            _ if self.failed() > 0 => "FAILED",
            array if array.tallies.canceled > 0 => "CANCELED",
            _ => "COMPLETED",
        }
    }

    /// The fraction of its jobs that have ended. It is rounded down, so that only a finished array shows 100%.
    fn progress(&self) -> f64 {
        (self.tallies().ended() * 1000 / self.tallies().total().max(1)) as f64 / 1000.0
    }

    fn runtime(&self) -> Option<f64> {
        let end = self.array.t_inactive.unwrap_or(self.now);
        Some(end.since(self.array.t_run?).as_secs_f64())
    }
}

fn time(time: Option<Timestamp>) -> CellValue<'static> {
    time.map(Timestamp::as_secs_f64).into()
}

impl Row for ArrayRow {
    const COLUMNS: &'static [Column<Self>] = &[
        Column::new("id", "ARRAY", |row: &Self| CellValue::display(row.array.id))
            .sorted_by(|row| row.array.id.0.0.into()),
        Column::new("array", "ARRAY", |row: &Self| CellValue::display(row.array.id.0))
            .sorted_by(|row| row.array.id.0.0.into()),
        Column::new("userid", "UID", |row| row.array.userid.0.into()),
        Column::new("username", "USER", |row| username(row.array.userid).into()),
        Column::new("name", "NAME", |row| row.array.name.as_str().into()),
        Column::new("status", "STATUS", |row| row.status().into()),
        Column::new("njobs", "JOBS", |row| row.tallies().total().into()),
        Column::new("npending", "PEND", |row| row.tallies().pending.into()),
        Column::new("nrunning", "RUN", |row| row.tallies().running.into()),
        Column::new("ncompleted", "DONE", |row| row.tallies().completed.into()),
        Column::new("nfailed", "FAIL", |row| row.failed().into()),
        Column::new("ntimeout", "TIMEOUT", |row| row.tallies().timeout.into()),
        Column::new("ncanceled", "CANC", |row| row.tallies().canceled.into()),
        Column::new("progress", "PROG", |row| row.progress().into()),
        Column::new("t_remaining", "LEFT", |row| row.array.time_left.into()),
        Column::new("runtime", "RUNTIME", |row| row.runtime().into()),
        Column::new("t_submit", "T_SUBMIT", |row| time(Some(row.array.t_submit))),
        Column::new("t_run", "T_RUN", |row| time(row.array.t_run)),
        Column::new("t_inactive", "T_INACTIVE", |row| time(row.array.t_inactive)),
        Column::new("max_running", "MAX-RUNNING", |row| row.array.bounds.max_running.into()),
        Column::new("max_fails", "MAX-FAILS", |row| {
            row.array.bounds.max_fails.map(CellValue::display).into()
        }),
        Column::new("gave_up", "GAVE-UP", |row| row.array.has_given_up.into()),
    ];

    fn color(&self) -> Option<Color> {
        match self.status() {
            "COMPLETED" => Some(Color::Green),
            "CANCELED" => Some(Color::Gray),
            "FAILED" | "INCOMPLETE" => Some(Color::Red),
            _ => (self.failed() > 0).then_some(Color::Yellow),
        }
    }
}

/// The JSON has the fields of the formats, without those that have no value.
impl Serialize for ArrayRow {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        for column in Self::COLUMNS {
            let name = column.name();
            match column.value(self) {
                // As in the JSON of its jobs, this is the id as a number.
                _ if name == "array" => map.serialize_entry(name, &self.array.id)?,
                CellValue::Empty => {}
                CellValue::Text(text) => map.serialize_entry(name, &text)?,
                CellValue::Int(number) => map.serialize_entry(name, &number)?,
                CellValue::Float(number) => map.serialize_entry(name, &number)?,
                CellValue::Bool(flag) => map.serialize_entry(name, &flag)?,
            }
        }
        map.end()
    }
}

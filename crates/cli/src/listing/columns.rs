// SPDX-License-Identifier: MPL-2.0
//! The fields that a format string may name for a job, and the named formats.
//!
//! Every field of [`JobInfo`] that has a heading is one of them, with no entry here. The columns here are the computed
//! values, and other forms of the stored ones.

use ferroflux_format::jobid::Encoding;
use ferroflux_format::{JobId, Timestamp};
use ferroflux_job::{JobResult, Severity, State};
use ferroflux_wire::Json;

use ferroflux_wire::proto::job_list::{FieldValue, JobInfo};

use super::nested::{Instance, ResourceField};
use super::row::JobRow;
use crate::output::{Builtin, CellValue, Color, Column, Row};

/// The formats' common start, for `concat!`.
macro_rules! lead {
    () => {
        "{id.f58:>12} ?:{queue:<8.8} +:{username:<8} {name:<10.10+} "
    };
}

pub const DEFAULT: Builtin = Builtin {
    name: "default",
    description: "The state, size and time of each job, and why it waits or failed",
    format: concat!(
        lead!(),
        "{status_abbrev:>2.2} {ntasks:>6} {nnodes:>6h} {contextual_time!F:>8h} {contextual_info}"
    ),
};

pub const CUTE: Builtin = Builtin {
    name: "cute",
    description: "The default, with an emoji for the state",
    format: concat!(
        lead!(),
        "{status_emoji:>5.5} {ntasks:>6} {nnodes:>6h} {contextual_time!F:>8h} {contextual_info}"
    ),
};

pub const LONG: Builtin = Builtin {
    name: "long",
    description: "Also when each job was submitted and how much time it has left",
    format: concat!(
        lead!(),
        "{status:>9.9} {ntasks:>6} {nnodes:>6h} {t_submit!d:%b%d %R::>12} {t_remaining!F:>12h} ",
        "{contextual_time!F:>8h} {contextual_info}"
    ),
};

pub const DEPS: Builtin = Builtin {
    name: "deps",
    description: "The urgency, priority and dependencies of each job",
    format: "{id.f58:>12} ?:{queue:<8.8} {name:<10.10+} {urgency:<3} {priority:<12} {state:<8.8} {dependencies}",
};

pub const END_REASON: Builtin = Builtin {
    name: "endreason",
    description: "When and why each job ended",
    format: concat!(
        lead!(),
        "{status_abbrev:>2.2} {t_inactive!d:%b%d %R::>12h} {inactive_reason}"
    ),
};

/// Whether a field needs the reasons why jobs wait, which job-list finds out only on request.
pub fn shows_reasons(field: &str) -> bool {
    matches!(field, "contextual_info" | "wait_reason")
        || annotation_path(field).is_some_and(|path| !path.starts_with("user"))
}

/// A column of job ids, which sort as numbers in any encoding.
macro_rules! id_column {
    ($name:literal, $encoding:ident) => {
        Column::new($name, "JOBID", |row: &JobRow| id(row.job.id, Encoding::$encoding))
            .sorted_by(|row| row.job.id.0.into())
    };
}

impl Row for JobRow {
    const COLUMNS: &'static [Column<Self>] = &[
        id_column!("id", F58),
        id_column!("id.f58", F58),
        id_column!("id.f58plain", F58Plain),
        id_column!("id.hex", Hex),
        id_column!("id.dothex", DotHex),
        id_column!("id.kvs", Kvs),
        id_column!("id.words", Words),
        id_column!("id.emoji", Emoji),
        id_column!("id.dec", Decimal),
        Column::new("username", "USER", |row| row.username().into()),
        Column::new("status", "STATUS", |row| row.job.status().into()),
        Column::new("status_abbrev", "ST", |row| row.job.status_abbreviation().into()),
        Column::new("status_emoji", "STATUS", |row| {
            row.job.result.map_or(state_emoji(row.job.state), result_emoji).into()
        }),
        Column::new("state_single", "S", |row| row.job.state.abbreviation().into()),
        Column::new("state_emoji", "STATE", |row| state_emoji(row.job.state).into()),
        Column::new("result_abbrev", "RS", |row| {
            row.job.result.map(JobResult::abbreviation).into()
        }),
        Column::new("result_emoji", "RESULT", |row| row.job.result.map(result_emoji).into()),
        Column::new("duration", "DURATION", |row| row.job.duration.unwrap_or(0.0).into()),
        Column::new("success", "SUCCESS", |row| row.job.success().into()),
        Column::new("returncode", "RC", |row| row.job.returncode().into()),
        Column::new("exception.occurred", "EXCEPTION-OCCURRED", |row| {
            row.job.exception_occurred().into()
        }),
        Column::new("exception.severity", "EXCEPTION-SEVERITY", |row| {
            row.job.exception_severity.map(Severity::get).into()
        }),
        Column::new("exception.type", "EXCEPTION-TYPE", |row| {
            row.job.exception_type.as_deref().into()
        }),
        Column::new("exception.note", "EXCEPTION-NOTE", |row| {
            row.job.exception_note.as_deref().into()
        }),
        Column::new("runtime", "RUNTIME", |row| {
            row.job.runtime(row.now).unwrap_or(0.0).into()
        }),
        Column::new("t_remaining", "T_REMAINING", |row| {
            row.job.time_remaining(row.now).unwrap_or(0.0).into()
        }),
        Column::new("contextual_time", "TIME", |row| row.contextual_time().into()),
        Column::new("contextual_info", "INFO", |row| row.contextual_info().into()),
        Column::new("wait_reason", "REASON", |row| row.job.wait_reason().into()),
        Column::new("inactive_reason", "INACTIVE-REASON", |row| row.inactive_reason().into()),
        Column::new("uri", "URI", |row| {
            row.uri().map(|uri| uri.nearest().to_string()).into()
        }),
        Column::new("uri.local", "URI", |row| {
            row.uri().map(|uri| uri.to_local().to_string()).into()
        }),
        Column::new("uri.remote", "URI", |row| {
            row.uri().map(|uri| uri.to_remote().to_string()).into()
        }),
        Column::new("instance.stats", "STATS", |row| of_instance(row, Instance::summary)),
        Column::new("instance.stats.total", "NJOBS", |row| {
            of_instance(row, Instance::job_count)
        }),
        Column::new("instance.progress", "PROG", |row| of_instance(row, Instance::progress)),
        Column::new("instance.utilization", "CORE%", |row| {
            of_instance(row, |it| it.utilization(|size| size.cores))
        }),
        Column::new("instance.gpu_utilization", "GPU%", |row| {
            of_instance(row, |it| it.utilization(|size| size.gpus))
        }),
    ];

    fn open_names() -> Vec<&'static str> {
        stored_fields()
            .map(|(name, _)| name)
            .filter(|&name| name != "duration")
            .collect()
    }

    fn open_heading(name: &str) -> Option<String> {
        if let Some((_, heading)) = stored_fields().find(|&(field, _)| field == name) {
            return Some(heading.to_owned());
        }
        let heading = match annotation_path(name) {
            Some("sched.t_estimate") => "T_ESTIMATE",
            Some("sched.reason_pending") => "REASON",
            Some("sched.resource_summary") => "RESOURCES",
            Some(_) => return Some(name.strip_prefix("annotations.").unwrap_or(name).to_uppercase()),
            None => ResourceField::named(name.strip_prefix("instance.resources.")?)?.heading(),
        };
        Some(heading.to_owned())
    }

    fn open_value(&self, name: &str) -> CellValue<'_> {
        if name != "annotations"
            && let Some(value) = self.job.field(name)
        {
            return printed(value);
        }
        match annotation_path(name).and_then(|path| self.annotation(path)) {
            Some(Json::Null) => CellValue::Empty,
            Some(Json::String(text)) => text.as_str().into(),
            Some(Json::Bool(flag)) => (*flag).into(),
            Some(Json::Number(number)) => number.as_i128().map_or(number.as_f64().into(), CellValue::Int),
            Some(tree) => spaced(tree).into(),
            None => of_instance(self, |it| {
                it.amount(ResourceField::named(name.strip_prefix("instance.resources.")?)?)
            }),
        }
    }

    fn color(&self) -> Option<Color> {
        match self.job.result {
            Some(JobResult::Completed) => Some(Color::Green),
            Some(JobResult::Failed | JobResult::Timeout) => Some(Color::Red),
            Some(JobResult::Canceled) => Some(Color::Gray),
            None => self.uri().map(|_| Color::Blue),
        }
    }
}

/// [`JobId::ANY`] stands for the instance itself, at the root of a tree of jobs.
fn id(id: JobId, encoding: Encoding) -> CellValue<'static> {
    match encoding {
        _ if id == JobId::ANY => ".".into(),
        Encoding::Decimal => id.0.into(),
        _ => id.encode(encoding).into(),
    }
}

/// The name and heading of each stored field that `flux jobs` shows.
fn stored_fields() -> impl Iterator<Item = (&'static str, &'static str)> {
    JobInfo::FIELDS
        .iter()
        .filter_map(|&(name, heading)| Some((name, heading?)))
}

/// As in flux-core, a time that has not come is 0.
fn printed(value: FieldValue<'_>) -> CellValue<'_> {
    match value {
        FieldValue::Missing | FieldValue::Structure => CellValue::Empty,
        FieldValue::Time(time) => time.unwrap_or(Timestamp::ZERO).as_secs_f64().into(),
        FieldValue::Integer(number) => CellValue::Int(number),
        FieldValue::Id(job) => id(job, Encoding::F58),
        FieldValue::Real(number) => number.into(),
        FieldValue::Text(text) => text.into(),
        FieldValue::List(texts) => texts.join(",").into(),
    }
}

fn of_instance<T: Into<CellValue<'static>>>(row: &JobRow, get: impl Fn(&Instance) -> Option<T>) -> CellValue<'static> {
    row.instance.as_deref().and_then(get).into()
}

/// The path into the annotations that a field stands for.
fn annotation_path(field: &str) -> Option<&str> {
    match field.split_once('.').unwrap_or((field, "")) {
        ("annotations", path) => Some(path),
        ("sched" | "user", _) => Some(field),
        _ => None,
    }
}

/// JSON with a blank after each comma and colon, as flux-core prints annotations.
fn spaced(value: &Json) -> String {
    match value {
        Json::Array(items) => format!("[{}]", items.iter().map(spaced).collect::<Vec<_>>().join(", ")),
        Json::Object(members) => {
            let members = members
                .iter()
                .map(|(key, value)| format!("{}: {}", Json::from(key.as_str()), spaced(value)));
            format!("{{{}}}", members.collect::<Vec<_>>().join(", "))
        }
        scalar => scalar.to_string(),
    }
}

fn state_emoji(state: State) -> &'static str {
    match state {
        State::New => "🎁",
        State::Depend => "🛑",
        State::Priority => "🚦",
        State::Sched => "📅",
        State::Run => "🏃",
        State::Cleanup => "🗑",
        State::Inactive => "💀",
    }
}

fn result_emoji(result: JobResult) -> &'static str {
    match result {
        JobResult::Completed => "😀",
        JobResult::Failed => "💩",
        JobResult::Canceled => "💥",
        JobResult::Timeout => "⌛",
    }
}

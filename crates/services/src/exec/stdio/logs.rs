// SPDX-License-Identifier: MPL-2.0
//! The events of a job's output log and input log (RFC 24).

use std::mem;

use base64::display::Base64Display;
use base64::engine::general_purpose::STANDARD as BASE64;
use ferroflux_format::{Idset, Timestamp, eventlog};
use ferroflux_wire::proto::shell::{StepInfo, Stream};
use serde::Serialize;
use serde_json::json;

use super::quoting::quote;
use crate::exec::durable::Durable;
use crate::exec::record::{GuestLog, PendingRecord};

/// Output up to this size gets an event for each line, as readers that label events expect.
const SPLIT_INTO_LINES: usize = 4 << 10;

/// Writes events to the two logs of one job, with the time `now`.
pub(in crate::exec) struct Logs<'a> {
    pub record: &'a mut PendingRecord,
    pub durable: &'a mut Durable,
    pub now: Timestamp,
}

#[derive(Serialize)]
struct DataContext<'a, T> {
    stream: &'a str,
    rank: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    encoding: Option<&'a str>,
    data: T,
}

#[derive(Serialize)]
struct End<'a> {
    stream: &'a str,
    rank: &'a str,
    eof: bool,
}

#[derive(Serialize)]
struct HeaderContext<'a> {
    version: u32,
    encoding: ForEach<'a, &'a str>,
    count: ForEach<'a, u32>,
    options: ForEach<'a, ()>,
}

/// An object that has one value for all of some keys.
struct ForEach<'a, T>(&'a [&'a str], T);

impl<T: Serialize> Serialize for ForEach<'_, T> {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|key| (key, &self.1)))
    }
}

impl Logs<'_> {
    /// Writes the events that come before any data.
    pub fn begin(&mut self, step_info: &StepInfo) {
        self.begin_output(step_info.task_count);
        if let Some(path) = &step_info.input_path {
            self.redirect_input(Some(path));
        }
    }

    /// Writes the header of the output, unless it is there.
    pub(super) fn begin_output(&mut self, task_count: u32) {
        if !mem::replace(&mut self.durable.state.headers.0, true) {
            self.header(GuestLog::Output, &Stream::BOTH.map(Stream::name), task_count);
        }
    }

    fn output_event(&mut self, name: &str, context: &impl Serialize) {
        self.begin_output(0);
        self.record.append(GuestLog::Output, self.now, name, context);
    }

    /// Adds a message from the shell at position `shell` among the job's nodes.
    pub fn message(&mut self, shell: usize, level: u8, message: &str) {
        self.output_event("log", &json!({"rank": shell, "level": level, "message": message}));
    }

    pub fn redirect_output(&mut self, stream: Stream, tasks: &Idset, path: &str) {
        self.output_event(
            "redirect",
            &json!({"stream": stream.name(), "rank": tasks, "path": path}),
        );
    }

    pub(super) fn output(&mut self, stream: Stream, task: u32, data: &[u8]) {
        let rank = task.to_string();
        if data.len() > SPLIT_INTO_LINES || str::from_utf8(data).is_err() {
            return self.data(GuestLog::Output, stream.name(), &rank, data);
        }
        for line in data.split_inclusive(|&byte| byte == b'\n') {
            self.data(GuestLog::Output, stream.name(), &rank, line);
        }
    }

    pub(super) fn end_output(&mut self, stream: Stream, ranks: &str) {
        let end = End {
            stream: stream.name(),
            rank: ranks,
            eof: true,
        };
        self.output_event("data", &end);
    }

    pub(super) fn input(&mut self, tasks: Option<&Idset>, data: &[u8], eof: bool) {
        let rank = &tasks.map_or("all".to_owned(), Idset::to_string);
        self.begin_input();
        if !data.is_empty() {
            self.data(GuestLog::Input, "stdin", rank, data);
        }
        if eof {
            let end = End {
                stream: "stdin",
                rank,
                eof,
            };
            self.record.append(GuestLog::Input, self.now, "data", &end);
        }
    }

    /// Says that the input is not in the log from here on, and perhaps which file it is in.
    pub(super) fn redirect_input(&mut self, path: Option<&str>) {
        self.begin_input();
        let mut context = json!({"stream": "stdin", "rank": "all"});
        if let Some(path) = path {
            context["path"] = path.into();
        }
        self.record.append(GuestLog::Input, self.now, "redirect", &context);
    }

    fn begin_input(&mut self) {
        if !mem::replace(&mut self.durable.state.headers.1, true) {
            self.header(GuestLog::Input, &["stdin"], 1);
        }
    }

    fn header(&mut self, log: GuestLog, streams: &[&str], count: u32) {
        let (encoding, count) = (ForEach(streams, "UTF-8"), ForEach(streams, count));
        let context = HeaderContext {
            version: 1,
            encoding,
            count,
            options: ForEach(&[], ()),
        };
        self.record.append(log, self.now, "header", &context);
    }

    /// Text is stored as it is, and other data in base64. So is text with a NUL, which flux-core's readers refuse.
    fn data(&mut self, log: GuestLog, stream: &str, rank: &str, data: &[u8]) {
        let Some(lines) = self.record.data_buffer(log) else {
            return;
        };
        lines.reserve(data.len() + data.len() / 16 + 128);
        match str::from_utf8(data) {
            Ok(data) if memchr::memchr(0, data.as_bytes()).is_none() => {
                // The text comes last in its line. So the event is written with an empty text, which is then replaced.
                let context = DataContext {
                    stream,
                    rank,
                    encoding: None,
                    data: "",
                };
                eventlog::append(lines, self.now, "data", &context);
                lines.truncate(lines.len() - b"\"\"}}\n".len());
                quote(data, lines);
                lines.extend_from_slice(b"}}\n");
            }
            _ => {
                let data = Base64Display::new(data, &BASE64);
                let event = DataContext {
                    stream,
                    rank,
                    encoding: Some("base64"),
                    data: format_args!("{data}"),
                };
                eventlog::append(lines, self.now, "data", &event);
            }
        }
    }
}

// SPDX-License-Identifier: MPL-2.0
//! What is to be written to a job's guest directory (RFC 16): the execution eventlog (RFC 50), and its output and
//! input (RFC 24).
//!
//! A job has one transaction under way at a time, so its writes stay in order when one has to be tried again.

use std::mem;

use base64::display::Base64Display;
use base64::engine::general_purpose::STANDARD as BASE64;
use ferroflux_format::eventlog::RawEntry;
use ferroflux_format::{JobId, Rank, Timestamp, UserId, eventlog};
use ferroflux_wire::proto::kvs::{Key, Op};
use ferroflux_wire::proto::log::Level;
use ferroflux_wire::proto::shell::{Stream, guest_namespace};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::quoting::quote;

/// Output up to this size gets an event for each line, as readers that label events expect.
const SPLIT_INTO_LINES: usize = 4 << 10;

/// The key of the execution eventlog in the guest directory.
pub(super) const EVENTLOG: &str = "exec.eventlog";

/// The unwritten part of a job's record.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Record {
    /// A mock job has no process that could use a namespace, and writes straight to its directory.
    has_namespace: bool,
    has_output: bool,
    has_input: bool,
    /// Some output could not be stored. None is recorded after that, so that what is stored has no gap.
    is_cut: bool,
    #[serde(skip)]
    logs: [Vec<u8>; 3],
    #[serde(skip)]
    next: Transaction,
    /// Whether the job was canceled. Its end then does not wait for a full disk.
    pub is_canceled: bool,
    /// Whether a transaction is under way, or waits to be tried again.
    #[serde(skip)]
    pub is_writing: bool,
}

#[derive(Clone, Copy)]
enum Log {
    Events,
    Output,
    Input,
}

const LOG_KEYS: [&str; 3] = [EVENTLOG, "output", "input"];

impl Log {
    /// The log that a key of a job's namespace is, if any.
    fn at(key: &Key) -> Option<Log> {
        [Log::Events, Log::Output, Log::Input].into_iter().find(|&log| key.path == LOG_KEYS[log as usize])
    }
}

/// Whether events of this name are kept when a job's output is cut. There are only a few of them, whatever a job does.
fn is_essential(log: Log, name: &str) -> bool {
    match log {
        // The output of a job shell from outside is in the execution eventlog, as `log` events.
        Log::Events => name != "log",
        Log::Output | Log::Input => name == "header",
    }
}

/// The event on a line of a log, if a cut drops it.
fn droppable(log: Log, line: &[u8]) -> Option<RawEntry<'_>> {
    #[derive(Deserialize)]
    struct Ending {
        eof: bool,
    }

    let entry = RawEntry::parse(line).ok()?;
    let is_end_of_output = matches!(log, Log::Output) && entry.context_as().is_ok_and(|Ending { eof }| eof);
    (!is_end_of_output && !is_essential(log, &entry.name)).then_some(entry)
}

/// Changes to the KVS, and who waits for them.
#[derive(Default)]
pub(super) struct Transaction {
    pub ops: Vec<Op>,
    /// The hosts that get credit.
    pub creditors: Vec<Creditor>,
    pub milestone: Option<Milestone>,
}

impl Transaction {
    /// Whether it holds any of the job's output.
    pub fn has_output(&self) -> bool {
        self.ops.iter().any(|op| {
            let Op::Append(key, lines) = op else { return false };
            let Some(log @ (Log::Events | Log::Output)) = Log::at(key) else { return false };
            eventlog::lines(&lines.to_bytes()).any(|line| droppable(log, line).is_some())
        })
    }
}

/// A host that waits for credit.
#[derive(Clone, Copy)]
pub(super) struct Creditor {
    pub rank: Rank,
    /// The last of its numbered news that it need not keep then, or 0.
    pub heard: u64,
}

/// A write that a job's progress waits for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Milestone {
    Opened,
    Closed,
}

#[derive(Serialize)]
struct Data<'a, T> {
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
struct Header<'a> {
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

impl Record {
    /// Gives the job its namespace, unless it has it.
    pub fn create_namespace(&mut self, job: JobId, owner: UserId) {
        self.has_namespace = true;
        let link = Op::link_namespace(job.kvs_key("guest"), guest_namespace(job));
        self.next.ops.extend([Op::EnsureNamespace(guest_namespace(job), owner), link]);
    }

    /// Ends the record, and makes the namespace a part of the job's directory.
    pub fn close(&mut self, job: JobId, now: Timestamp) {
        self.event(now, "done", &());
        self.gather_logs(job);
        if self.has_namespace {
            self.next.ops.push(Op::Freeze(guest_namespace(job), job.kvs_key("guest").into()));
        }
        self.mark(Milestone::Closed);
    }

    pub fn mark(&mut self, milestone: Milestone) {
        self.next.milestone = Some(milestone);
    }

    /// Gives a host credit once all that was recorded so far is stored.
    pub fn owe(&mut self, host: Creditor) {
        self.next.creditors.push(host);
    }

    pub fn add(&mut self, op: Op) {
        self.next.ops.push(op);
    }

    /// Whether the output and the input have begun.
    pub fn headers(&self) -> [bool; 2] {
        [self.has_output, self.has_input]
    }

    pub fn set_headers(&mut self, headers: [bool; 2]) {
        [self.has_output, self.has_input] = headers;
    }

    pub fn put(&mut self, job: JobId, name: &str, value: Vec<u8>) {
        self.next.ops.push(Op::put(self.key(job, name), value));
    }

    /// Adds to the execution eventlog.
    pub fn event(&mut self, now: Timestamp, name: &str, context: &impl Serialize) {
        self.append(Log::Events, now, name, context);
    }

    /// Begins the output, unless it has begun.
    pub fn begin_output(&mut self, now: Timestamp, task_count: u32) {
        if !mem::replace(&mut self.has_output, true) {
            self.header(Log::Output, now, &Stream::BOTH.map(Stream::name), task_count);
        }
    }

    /// Adds an event other than data to the output.
    pub fn output_event(&mut self, now: Timestamp, name: &str, context: &impl Serialize) {
        self.begin_output(now, 0);
        self.append(Log::Output, now, name, context);
    }

    pub fn output(&mut self, now: Timestamp, stream: Stream, task: u32, data: &[u8]) {
        let rank = task.to_string();
        if data.len() > SPLIT_INTO_LINES || str::from_utf8(data).is_err() {
            return self.data(Log::Output, now, stream.name(), &rank, data);
        }
        for line in data.split_inclusive(|&byte| byte == b'\n') {
            self.data(Log::Output, now, stream.name(), &rank, line);
        }
    }

    pub fn end_output(&mut self, now: Timestamp, stream: Stream, ranks: &str) {
        self.output_event(now, "data", &End { stream: stream.name(), rank: ranks, eof: true });
    }

    pub fn input(&mut self, now: Timestamp, ranks: &str, data: &[u8], eof: bool) {
        self.begin_input(now);
        if !data.is_empty() {
            self.data(Log::Input, now, "stdin", ranks, data);
        }
        if eof {
            self.append(Log::Input, now, "data", &End { stream: "stdin", rank: ranks, eof });
        }
    }

    /// Says that the input is not in the log from here on, and perhaps which file it is in.
    pub fn redirect_input(&mut self, now: Timestamp, path: Option<&str>) {
        self.begin_input(now);
        let mut context = json!({"stream": "stdin", "rank": "all"});
        path.into_iter().for_each(|path| context["path"] = path.into());
        self.append(Log::Input, now, "redirect", &context);
    }

    fn begin_input(&mut self, now: Timestamp) {
        if !mem::replace(&mut self.has_input, true) {
            self.header(Log::Input, now, &["stdin"], 1);
        }
    }

    fn header(&mut self, log: Log, now: Timestamp, streams: &[&str], count: u32) {
        let (encoding, count) = (ForEach(streams, "UTF-8"), ForEach(streams, count));
        self.append(log, now, "header", &Header { version: 1, encoding, count, options: ForEach(&[], ()) });
    }

    /// Text is stored as it is. flux-core's readers refuse a NUL in a string.
    fn data(&mut self, log: Log, now: Timestamp, stream: &str, rank: &str, data: &[u8]) {
        if self.is_cut {
            return;
        }
        self.logs[log as usize].reserve(data.len() + data.len() / 16 + 128);
        match str::from_utf8(data) {
            Ok(data) if memchr::memchr(0, data.as_bytes()).is_none() => {
                // The text comes last in its line, so it can take the place of an empty one.
                self.append(log, now, "data", &Data { stream, rank, encoding: None, data: "" });
                let lines = &mut self.logs[log as usize];
                lines.truncate(lines.len() - b"\"\"}}\n".len());
                quote(data, lines);
                lines.extend_from_slice(b"}}\n");
            }
            _ => {
                let data = Base64Display::new(data, &BASE64);
                let event = Data { stream, rank, encoding: Some("base64"), data: format_args!("{data}") };
                self.append(log, now, "data", &event);
            }
        }
    }

    fn append(&mut self, log: Log, now: Timestamp, name: &str, context: &impl Serialize) {
        // The only `data` that comes here after a cut is the end of a stream.
        let is_end_of_output = matches!(log, Log::Output) && name == "data";
        if !self.is_cut || is_end_of_output || is_essential(log, name) {
            eventlog::append(&mut self.logs[log as usize], now, name, context);
        }
    }

    fn key(&self, job: JobId, name: &str) -> Key {
        if self.has_namespace { Key::new(guest_namespace(job), name) } else { guest_key(job, name) }
    }

    /// The eventlog goes last, since readers take its events as word that the others exist.
    fn gather_logs(&mut self, job: JobId) {
        for log in [Log::Input, Log::Output, Log::Events] {
            let lines = mem::take(&mut self.logs[log as usize]);
            if !lines.is_empty() {
                self.next.ops.push(Op::append(self.key(job, LOG_KEYS[log as usize]), lines));
            }
        }
    }

    pub fn is_dirty(&self) -> bool {
        !(self.next.ops.is_empty() && self.next.creditors.is_empty() && self.logs.iter().all(Vec::is_empty))
    }

    /// All that is to be written, unless that is nothing or must wait for the last transaction.
    pub fn take(&mut self, job: JobId) -> Option<Transaction> {
        if self.is_writing || !self.is_dirty() {
            return None;
        }
        self.is_writing = true;
        self.gather_logs(job);
        Some(mem::take(&mut self.next))
    }

    /// Drops the output and input that are not stored yet, from a transaction that was refused and from all that would
    /// follow it. If any output is lost, a message that begins with `why` takes its place.
    pub fn cut(&mut self, job: JobId, refused: &mut Transaction, why: &str) {
        if self.is_cut {
            return;
        }
        self.gather_logs(job);
        for op in refused.ops.iter_mut().chain(&mut self.next.ops) {
            let Op::Append(key, lines) = op else { continue };
            let Some(log) = Log::at(key) else { continue };
            let mut kept = Vec::new();
            for line in eventlog::lines(&lines.to_bytes()) {
                match droppable(log, line) {
                    None => kept.extend_from_slice(line),
                    Some(entry) if !self.is_cut && !matches!(log, Log::Input) => {
                        self.is_cut = true;
                        let message = format!("{why}; the rest of the output is lost");
                        let context = json!({"rank": 0, "level": Level::Error as u8, "message": message});
                        eventlog::append(&mut kept, entry.timestamp, "log", &context);
                    }
                    Some(_) => {}
                }
            }
            *lines = kept.into();
        }
    }

    /// Takes back a transaction that has failed and has no milestone. It begins the next.
    pub fn put_back(&mut self, failed: Transaction) {
        self.is_writing = false;
        self.next.ops.splice(..0, failed.ops);
        self.next.creditors.splice(..0, failed.creditors);
    }
}

/// A key of a job's guest directory, by way of the primary namespace.
pub(super) fn guest_key(job: JobId, name: &str) -> Key {
    (job.kvs_key("guest.") + name).into()
}

// SPDX-License-Identifier: MPL-2.0
//! The pending writes to a job's guest directory (RFC 16): the execution eventlog (RFC 50), and its output and
//! input (RFC 24).
//!
//! A job has one transaction under way at a time, so its writes stay in order when one has to be tried again.

use std::mem;

use ferroflux_format::eventlog::RawEntry;
use ferroflux_format::{JobId, Rank, Timestamp, UserId, eventlog};
use ferroflux_wire::proto::kvs::{Key, Op};
use ferroflux_wire::proto::log::Level;
use ferroflux_wire::proto::shell::guest_namespace;
use serde::{Deserialize, Serialize};
use serde_json::json;

/// The key of the execution eventlog in the guest directory.
pub(super) const EVENTLOG: &str = "exec.eventlog";
/// The key of the input log.
pub(super) const INPUT_LOG: &str = "input";

/// The unwritten part of a job's record.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct PendingRecord {
    /// A mock job has no process that could use a namespace, and writes straight to its directory.
    has_namespace: bool,
    /// Whether some output could not be stored. No output is recorded after that, so that the stored part has no gap.
    is_truncated: bool,
    /// Whether any write was given up, so that the input log may have a gap.
    pub has_dropped_writes: bool,
    #[serde(skip)]
    logs: [Vec<u8>; 3],
    #[serde(skip)]
    next: RecordTransaction,
    /// Whether the job was canceled. Its end then does not wait for a full disk.
    pub is_canceled: bool,
    /// Whether a transaction is under way, or waits to be tried again.
    #[serde(skip)]
    pub is_writing: bool,
}

#[derive(Clone, Copy)]
pub(super) enum GuestLog {
    Events,
    Output,
    Input,
}

const LOG_KEYS: [&str; 3] = [EVENTLOG, "output", INPUT_LOG];

impl GuestLog {
    /// The log that is stored at a key of a job's namespace, if any.
    fn at(key: &Key) -> Option<GuestLog> {
        [GuestLog::Events, GuestLog::Output, GuestLog::Input]
            .into_iter()
            .find(|&log| key.path == LOG_KEYS[log as usize])
    }
}

/// Whether events of this name are kept when a job's output is truncated. Their number is small, whatever a job does.
fn is_essential(log: GuestLog, name: &str) -> bool {
    match log {
        // The output of an outside job shell is in the execution eventlog, as `log` events.
        GuestLog::Events => name != "log",
        GuestLog::Output => name == "header",
        GuestLog::Input => name != "data",
    }
}

/// The event on a line of a log, if truncation drops it.
fn droppable(log: GuestLog, line: &[u8]) -> Option<RawEntry<'_>> {
    #[derive(Deserialize)]
    struct Ending {
        eof: bool,
    }

    let entry = RawEntry::parse(line).ok()?;
    let is_end_of_output = matches!(log, GuestLog::Output) && entry.context_as().is_ok_and(|Ending { eof }| eof);
    (!is_end_of_output && !is_essential(log, &entry.name)).then_some(entry)
}

/// Changes to the KVS, with the hosts and the progress that wait for them.
#[derive(Default)]
pub(super) struct RecordTransaction {
    pub ops: Vec<Op>,
    /// The hosts that may send more output once this is stored.
    pub credit_requests: Vec<CreditRequest>,
    pub milestone: Option<Milestone>,
}

impl RecordTransaction {
    /// Whether it holds any of the job's output.
    pub fn has_output(&self) -> bool {
        self.ops.iter().any(|op| {
            let Op::Append(key, lines) = op else { return false };
            let Some(log @ (GuestLog::Events | GuestLog::Output)) = GuestLog::at(key) else {
                return false;
            };
            eventlog::lines(&lines.to_bytes()).any(|line| droppable(log, line).is_some())
        })
    }
}

/// A host that waits for credit, which is permission to send more output.
#[derive(Clone, Copy)]
pub(super) struct CreditRequest {
    pub rank: Rank,
    /// The number of the host's last event that will be stored when it gets the credit, or 0.
    pub heard: u64,
}

/// A write that a job's progress waits for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Milestone {
    Opened,
    Closed,
}

impl PendingRecord {
    /// Gives the job its namespace, unless it has it.
    pub fn create_namespace(&mut self, job: JobId, owner: UserId) {
        self.has_namespace = true;
        let link = Op::link_namespace(job.kvs_key("guest"), guest_namespace(job));
        self.next
            .ops
            .extend([Op::EnsureNamespace(guest_namespace(job), owner), link]);
    }

    /// Ends the record, and makes the namespace a part of the job's directory.
    pub fn close(&mut self, job: JobId, now: Timestamp) {
        self.event(now, "done", &());
        self.gather_logs(job);
        if self.has_namespace {
            self.next
                .ops
                .push(Op::Freeze(guest_namespace(job), job.kvs_key("guest").into()));
        }
        self.mark(Milestone::Closed);
    }

    pub fn mark(&mut self, milestone: Milestone) {
        self.next.milestone = Some(milestone);
    }

    /// Gives a host credit once everything that was recorded so far is stored.
    pub fn credit_when_stored(&mut self, request: CreditRequest) {
        self.next.credit_requests.push(request);
    }

    pub fn add(&mut self, op: Op) {
        self.next.ops.push(op);
    }

    pub fn put(&mut self, job: JobId, name: &str, value: Vec<u8>) {
        self.next.ops.push(Op::put(self.key(job, name), value));
    }

    /// Adds to the execution eventlog.
    pub fn event(&mut self, now: Timestamp, name: &str, context: &impl Serialize) {
        self.append(GuestLog::Events, now, name, context);
    }

    /// The buffer to which `data` events of a log are added, unless the output has been truncated.
    pub fn data_buffer(&mut self, log: GuestLog) -> Option<&mut Vec<u8>> {
        (!self.is_truncated).then_some(&mut self.logs[log as usize])
    }

    pub fn append(&mut self, log: GuestLog, now: Timestamp, name: &str, context: &impl Serialize) {
        // Data goes through `data_buffer`, so a `data` event here is the end of a stream.
        let is_end_of_output = matches!(log, GuestLog::Output) && name == "data";
        if !self.is_truncated || is_end_of_output || is_essential(log, name) {
            eventlog::append(&mut self.logs[log as usize], now, name, context);
        }
    }

    fn key(&self, job: JobId, name: &str) -> Key {
        if self.has_namespace {
            Key::new(guest_namespace(job), name)
        } else {
            guest_key(job, name)
        }
    }

    /// Adds the buffered lines to the next transaction. The eventlog goes last, since readers conclude from its events
    /// that the other logs exist.
    fn gather_logs(&mut self, job: JobId) {
        for log in [GuestLog::Input, GuestLog::Output, GuestLog::Events] {
            let lines = mem::take(&mut self.logs[log as usize]);
            if !lines.is_empty() {
                self.next
                    .ops
                    .push(Op::append(self.key(job, LOG_KEYS[log as usize]), lines));
            }
        }
    }

    pub fn is_dirty(&self) -> bool {
        !(self.next.ops.is_empty() && self.next.credit_requests.is_empty() && self.logs.iter().all(Vec::is_empty))
    }

    /// Takes the next transaction, unless there is nothing to write or the last one is still under way.
    pub fn take(&mut self, job: JobId) -> Option<RecordTransaction> {
        if self.is_writing || !self.is_dirty() {
            return None;
        }
        self.is_writing = true;
        self.gather_logs(job);
        Some(mem::take(&mut self.next))
    }

    /// Drops the output and input that are not stored yet, both from the `refused` transaction and from later ones. If
    /// any output is lost, a message that begins with `why` replaces it.
    pub fn truncate_logs(&mut self, job: JobId, refused: &mut RecordTransaction, why: &str) {
        self.has_dropped_writes = true;
        if self.is_truncated {
            return;
        }
        self.gather_logs(job);
        for op in refused.ops.iter_mut().chain(&mut self.next.ops) {
            let Op::Append(key, lines) = op else { continue };
            let Some(log) = GuestLog::at(key) else { continue };
            let mut kept = Vec::new();
            let mut has_marked_gap = false;
            for line in eventlog::lines(&lines.to_bytes()) {
                match droppable(log, line) {
                    None => kept.extend_from_slice(line),
                    // A `redirect` with no path says that the log lacks some input, so that no attempt inherits a part.
                    Some(entry) if matches!(log, GuestLog::Input) => {
                        if !mem::replace(&mut has_marked_gap, true) {
                            let context = json!({"stream": "stdin", "rank": "all"});
                            eventlog::append(&mut kept, entry.timestamp, "redirect", &context);
                        }
                    }
                    Some(entry) if !self.is_truncated => {
                        self.is_truncated = true;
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

    /// Puts a transaction that has failed, and has no milestone, at the front of the next one.
    pub fn put_back(&mut self, failed: RecordTransaction) {
        self.is_writing = false;
        self.next.ops.splice(..0, failed.ops);
        self.next.credit_requests.splice(..0, failed.credit_requests);
    }
}

/// A key of a job's guest directory, by way of the primary namespace.
pub(super) fn guest_key(job: JobId, name: &str) -> Key {
    (job.kvs_key("guest.") + name).into()
}

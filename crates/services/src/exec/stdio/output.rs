// SPDX-License-Identifier: MPL-2.0
//! Where a job's output goes, and its limit.

use ferroflux_format::{Idset, size};
use ferroflux_job::Exception;
use ferroflux_wire::proto::log::Level;
use ferroflux_wire::proto::shell::{Action, Output, Sink, StepId, StepInfo, Stream};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::Logs;
use crate::exec::context::OrderOutbox;

#[derive(Serialize, Deserialize)]
pub(in crate::exec) struct OutputState {
    step: StepId,
    /// The ranks that the job was launched on. The first is the leader, which writes the files that all share.
    ranks: Idset,
    /// Where standard output and standard error go. It is `None` until the `StepInfo` has come.
    sinks: Option<[Sink; 2]>,
    task_count: u32,
    limit: u64,
    shared_files: SharedFileWriter,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
enum SharedFileWriter {
    None,
    Open,
    Closing,
}

impl OutputState {
    pub fn new(step: StepId) -> OutputState {
        let ranks = Idset::new();
        OutputState {
            step,
            ranks,
            sinks: None,
            task_count: 0,
            limit: u64::MAX,
            shared_files: SharedFileWriter::None,
        }
    }

    pub fn begin(&mut self, ranks: &Idset) {
        self.ranks = ranks.clone();
    }

    pub fn open(&mut self, step_info: &StepInfo) {
        self.sinks = Some(step_info.sinks);
        self.task_count = step_info.task_count;
        self.limit = step_info.output_limit.unwrap_or(u64::MAX);
        if step_info.sinks.contains(&Sink::SharedFile) {
            self.shared_files = SharedFileWriter::Open;
        }
    }

    fn sink(&self, stream: Stream) -> Sink {
        self.sinks.unwrap_or_default()[stream as usize]
    }

    pub fn is_shared_file(&self, stream: Stream) -> bool {
        self.sink(stream) == Sink::SharedFile
    }

    pub fn leader(&self) -> Idset {
        self.ranks.lowest(1)
    }

    pub fn write(&self, output: Output, logs: &mut Logs, outbox: &mut OrderOutbox) {
        let stream = output.stream;
        if self.is_shared_file(stream) {
            return outbox.send(self.step, self.leader(), Action::Write(output));
        }
        let written = &mut logs.durable.state.counts.written[stream as usize];
        let room = self.limit.checked_sub(*written);
        *written += output.data.len() as u64;
        let Some(room) = room else { return };
        let kept = &output.data[..output.data.len().min(usize::try_from(room).unwrap_or(usize::MAX))];
        if self.sink(stream) == Sink::ExecLog {
            let (rank, data) = (
                self.ranks.nth(output.task as usize).unwrap_or(0),
                String::from_utf8_lossy(kept),
            );
            let context =
                json!({"component": "job-shell", "stream": stream.name(), "rank": rank.to_string(), "data": data});
            return logs.record.event(logs.now, "log", &context);
        }
        logs.output(stream, output.task, kept);
        if kept.len() < output.data.len() {
            let limit = size::format(self.limit);
            let message = format!(
                "{} has reached the output.limit of {limit}; the rest is dropped",
                stream.name()
            );
            self.warn(message, logs, outbox);
        }
    }

    /// Adds a warning to the output log, and to the file that standard error goes to.
    fn warn(&self, message: String, logs: &mut Logs, outbox: &mut OrderOutbox) {
        logs.message(0, Level::Warning as u8, &message);
        if self.sink(Stream::Stderr) != Sink::Kvs {
            outbox.send(self.step, self.leader(), Action::Remark(message));
        }
    }

    /// Reports an exception in the file that standard error goes to, since the user may read nothing else.
    pub fn note_exception(&self, exception: &Exception, outbox: &mut OrderOutbox) {
        if self.sinks.is_none() || matches!(self.sink(Stream::Stderr), Sink::SharedFile | Sink::LocalFiles) {
            let colon = if exception.note.is_empty() { "" } else { ": " };
            let line = format!("job.exception type={}{colon}{}", exception.kind, exception.note);
            outbox.send(self.step, self.leader(), Action::Remark(line));
        }
    }

    /// Ends the output log.
    pub fn end(&self, logs: &mut Logs, outbox: &mut OrderOutbox) {
        if self.sinks.is_none() {
            return logs.begin_output(0);
        }
        let tasks = Idset::below(self.task_count).to_string();
        for stream in Stream::BOTH
            .into_iter()
            .filter(|&stream| self.sink(stream) == Sink::Kvs)
        {
            let written = logs.durable.state.counts.written[stream as usize];
            if written > self.limit {
                let dropped = written - self.limit;
                self.warn(
                    format!("{}: {dropped} of {written} bytes were dropped", stream.name()),
                    logs,
                    outbox,
                );
            }
            logs.end_output(stream, &tasks);
        }
    }

    /// The rank that has shared files which are not yet closed, if there is one.
    pub fn file_writer(&self) -> Idset {
        if self.shared_files == SharedFileWriter::None {
            Idset::new()
        } else {
            self.leader()
        }
    }

    pub fn has_open_shared_files(&self) -> bool {
        self.shared_files == SharedFileWriter::Open
    }

    /// Notes that the shared files are being closed, and tells whether they were open.
    pub fn begin_closing_shared_files(&mut self) -> bool {
        let were_open = self.has_open_shared_files();
        if were_open {
            self.shared_files = SharedFileWriter::Closing;
        }
        were_open
    }

    pub fn on_shared_files_closed(&mut self) {
        self.shared_files = SharedFileWriter::None;
    }

    /// Marks the shared files as open again, since their writer may have missed the order to close them.
    pub fn reopen_shared_files(&mut self) {
        self.shared_files = SharedFileWriter::Open;
    }

    /// Keeps a job that is being killed from waiting for a file whose writes hang.
    pub fn abandon_shared_files(&mut self, active: &Idset, is_in_sync: bool, outbox: &mut OrderOutbox) {
        outbox.send(
            self.step,
            self.file_writer().difference(active),
            Action::Terminate(libc::SIGKILL),
        );
        if self.shared_files == SharedFileWriter::Closing && is_in_sync {
            self.on_shared_files_closed();
        }
    }
}

// SPDX-License-Identifier: MPL-2.0
//! A job's standard I/O at rank 0: where output goes, its limits and credit, and input on its way to the tasks.

use std::collections::BTreeMap;
use std::mem;

use ferroflux_format::{Idset, Rank, size};
use ferroflux_job::Exception;
use ferroflux_service::Caller;
use ferroflux_wire::proto::exec::{ShellStdin, Stdin, StdinOnce};
use ferroflux_wire::proto::log::Level;
use ferroflux_wire::proto::shell::{Action, Output, Series, Sink, Stream};
use ferroflux_wire::{Empty, Errno, Error};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::job::{EXEC, Job, Turn};
use super::queries::Query;
use super::record::Creditor;

/// The job's record keeps so much of its input. The tasks get all of it.
const RECORDED_INPUT: u64 = 10 << 20;
/// The last number of so many writers is remembered, so that what they send again is recorded once. The hosts keep
/// the tasks from getting any writer's input twice.
const MOST_WRITERS: usize = 16;

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Stdio {
    pub counts: Counts,
    /// The series and the last number of the input whose writers number none.
    own_series: Option<(u64, u64)>,
    shared_files: SharedFiles,
    /// Input that came before the outline, which says whether it is taken.
    #[serde(skip)]
    early_input: Vec<(Stdin, Writer)>,
}

/// How much has passed.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Counts {
    /// The bytes that the tasks have written to each stream, for the KVS.
    written: [u64; 2],
    read: u64,
    /// The last number of each writer who numbers their input.
    writers: BTreeMap<u64, u64>,
}

/// The files that the leader writes for all nodes.
#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
enum SharedFiles {
    #[default]
    None,
    Open,
    Closing,
}

/// Someone who waits for their input to be taken.
pub(super) enum Writer {
    Ours(Caller<Stdin>),
    /// With who they are, and the number of the piece.
    Numbered(Caller<StdinOnce>, u64, u64),
    Classic(Caller<ShellStdin>),
}

impl Writer {
    pub fn respond(self, result: Result<Empty, Error>, turn: &mut Turn) {
        match self {
            Writer::Ours(caller) => turn.cx.respond(&caller, result),
            Writer::Numbered(caller, ..) => turn.cx.respond(&caller, result),
            Writer::Classic(caller) => turn.cx.respond(&caller, result),
        }
    }
}

impl Job {
    pub(super) fn sinks(&self) -> [Sink; 2] {
        self.run.outline.as_ref().map(|outline| outline.sinks).unwrap_or_default()
    }

    pub(super) fn runs_built_in_shell(&self) -> bool {
        !self.sinks().contains(&Sink::ExecLog)
    }

    pub(super) fn leader(&self) -> Idset {
        Idset::single(self.run.leader().0)
    }

    /// The rank that has shared files open, if any does.
    pub(super) fn file_writer(&self) -> Idset {
        if self.run.stdio.shared_files == SharedFiles::None { Idset::new() } else { self.leader() }
    }

    /// Whether no host that has finished has output to send again.
    pub(super) fn has_all_output(&self) -> bool {
        self.run.stdio.shared_files == SharedFiles::None || self.run.tether.is_whole()
    }

    /// Takes back all that was asked of the shared files.
    pub(super) fn reopen_shared_files(&mut self) {
        self.run.stdio.shared_files = SharedFiles::Open;
        self.retract_file_queries();
    }

    pub(super) fn begin_logs(&mut self, turn: &mut Turn) {
        if let Some(outline) = &self.run.outline {
            self.record.begin_output(turn.wall_time(), outline.task_count);
            outline.input_path.iter().for_each(|path| self.record.redirect_input(turn.wall_time(), Some(path)));
        }
    }

    /// Acts on the outline.
    pub(super) fn begin_stdio(&mut self, turn: &mut Turn) {
        if self.sinks().contains(&Sink::SharedFile) {
            self.run.stdio.shared_files = SharedFiles::Open;
        }
        for (input, writer) in mem::take(&mut self.run.stdio.early_input) {
            self.input(input, writer, turn);
        }
    }

    pub(super) fn output(&mut self, output: Output, turn: &mut Turn) {
        let (stream, sink) = (output.stream, self.sinks()[output.stream as usize]);
        if sink == Sink::SharedFile {
            return turn.order(self.step(), self.leader(), Action::Write(output));
        }
        let (limit, written) = (self.output_limit(), &mut self.run.stdio.counts.written[stream as usize]);
        let room = limit.checked_sub(mem::replace(written, *written + output.data.len() as u64));
        let Some(room) = room.map(|room| usize::try_from(room).unwrap_or(usize::MAX)) else { return };
        let kept = &output.data[..output.data.len().min(room)];
        if sink == Sink::ExecLog {
            let (rank, data) = (self.run.ranks.nth(output.task as usize).unwrap_or(0), String::from_utf8_lossy(kept));
            let context =
                json!({"component": "job-shell", "stream": stream.name(), "rank": rank.to_string(), "data": data});
            return self.record.event(turn.wall_time(), "log", &context);
        }
        self.record.output(turn.wall_time(), stream, output.task, kept);
        if kept.len() < output.data.len() {
            let message = format!(
                "{} has reached the output.limit of {}; the rest is dropped",
                stream.name(),
                size::format(limit)
            );
            self.log(None, Level::Warning as u8, &message, turn);
        }
    }

    fn output_limit(&self) -> u64 {
        self.run.outline.as_ref().and_then(|outline| outline.output_limit).unwrap_or(u64::MAX)
    }

    pub(super) fn wants_credit(&mut self, rank: Rank, turn: &mut Turn) {
        if self.run.tether.will_repeat(rank) {
            return;
        }
        let host = Creditor { rank, heard: self.run.tether.heard.get(&rank).copied().unwrap_or(0) };
        if self.run.stdio.shared_files == SharedFiles::Open {
            self.ask(self.leader(), Action::Flush, Query::Room(host), turn);
        } else {
            self.record.owe(host);
        }
    }

    pub(super) fn redirected(&mut self, stream: Stream, tasks: &Idset, path: &str, turn: &mut Turn) {
        self.record.output_event(
            turn.wall_time(),
            "redirect",
            &json!({"stream": stream.name(), "rank": tasks, "path": path}),
        );
    }

    /// Adds a message to the job's output, and to the file that standard error goes to.
    pub(super) fn log(&mut self, host: Option<Rank>, level: u8, message: &str, turn: &mut Turn) {
        let shell = host.and_then(|host| self.run.ranks.position(host.0)).unwrap_or(0);
        self.record.output_event(turn.wall_time(), "log", &json!({"rank": shell, "level": level, "message": message}));
        if host.is_none() && self.sinks()[Stream::Stderr as usize] != Sink::Kvs {
            turn.order(self.step(), self.leader(), Action::Remark(message.to_owned()));
        }
    }

    /// Tells of an exception in the file that standard error goes to, which may be all that the user reads.
    pub(super) fn remark(&self, exception: &Exception, turn: &mut Turn) {
        if self.run.outline.is_none()
            || matches!(self.sinks()[Stream::Stderr as usize], Sink::SharedFile | Sink::LocalFiles)
        {
            let colon = if exception.note.is_empty() { "" } else { ": " };
            let line = format!("job.exception type={}{colon}{}", exception.kind, exception.note);
            turn.order(self.step(), self.leader(), Action::Remark(line));
        }
    }

    pub(super) fn input(&mut self, input: Stdin, writer: Writer, turn: &mut Turn) {
        let Some(outline) = &self.run.outline else { return self.run.stdio.early_input.push((input, writer)) };
        if outline.input_path.is_some() || !self.runs_built_in_shell() {
            return writer
                .respond(Err(Error::new(Errno::EROFS, "the job's input does not come from the instance")), turn);
        }
        if let Some(last) = input.ranks.as_ref().and_then(Idset::last).filter(|last| *last >= outline.task_count) {
            let error = Error::invalid(format_args!("the job has {} tasks, and no task {last}", outline.task_count));
            return writer.respond(Err(error), turn);
        }
        let counts = &mut self.run.stdio.counts;
        let is_new = !matches!(writer, Writer::Numbered(_, id, number) if counts.writers.get(&id) >= Some(&number));
        let (before, after) = (counts.read, counts.read + if is_new { input.data.len() as u64 } else { 0 });
        if let Some(limit) = outline.input_limit.filter(|limit| after > *limit) {
            let note = format!("stdin has exceeded the input.limit of {}", size::format(limit));
            writer.respond(Err(Error::new(Errno::EFBIG, &note)), turn);
            return self.raise(Exception::fatal(EXEC, note), turn);
        }
        counts.read = after;
        if let (Writer::Numbered(_, id, number), true) = (&writer, is_new) {
            if counts.writers.len() >= MOST_WRITERS && !counts.writers.contains_key(id) {
                counts.writers.pop_first();
            }
            counts.writers.insert(*id, *number);
        }
        if is_new && after <= RECORDED_INPUT {
            let ranks = input.ranks.as_ref().map_or("all".to_owned(), Idset::to_string);
            self.record.input(turn.wall_time(), &ranks, &input.data, input.eof);
        } else if is_new && before <= RECORDED_INPUT {
            self.record.redirect_input(turn.wall_time(), None);
        }
        if before <= RECORDED_INPUT || outline.input_limit.is_some() {
            self.unsaved.note();
        }
        let mut action = Action::Input { tasks: input.ranks, data: input.data, eof: input.eof };
        let (series, number) = match writer {
            Writer::Numbered(_, id, number) => (id, number),
            Writer::Ours(_) | Writer::Classic(_) => {
                let (series, last) = self.run.stdio.own_series.unwrap_or((turn.now().as_micros(), 0));
                *self.run.stdio.own_series.insert((series, last + 1))
            }
        };
        if turn.nodes.is_resumable {
            action = Action::Once(Series::Input(series), number, Box::new(action));
        }
        self.ask(self.run.active.clone(), action, Query::Input(writer), turn);
    }

    /// Has the leader close the shared files, and tells whether they are closed.
    pub(super) fn close_shared_files(&mut self, turn: &mut Turn) -> bool {
        if self.run.stdio.shared_files == SharedFiles::Open {
            self.run.stdio.shared_files = SharedFiles::Closing;
            self.ask(self.leader(), Action::Close, Query::FilesClosed, turn);
        }
        self.run.stdio.shared_files == SharedFiles::None
    }

    pub(super) fn shared_files_closed(&mut self) {
        self.run.stdio.shared_files = SharedFiles::None;
    }

    /// Lets a job that is being killed not wait for a file that takes nothing.
    pub(super) fn abandon_shared_files(&mut self, turn: &mut Turn) {
        if self.run.stdio.shared_files != SharedFiles::None && !self.run.active.contains(self.run.leader().0) {
            turn.order(self.step(), self.leader(), Action::Terminate(libc::SIGKILL));
        }
        if self.run.stdio.shared_files == SharedFiles::Closing && self.run.tether.is_whole() {
            self.shared_files_closed();
        }
    }

    /// Ends the output.
    pub(super) fn end_stdio(&mut self, turn: &mut Turn) {
        for (_, writer) in mem::take(&mut self.run.stdio.early_input) {
            writer.respond(Err(super::not_running(self.id)), turn);
        }
        let Some(outline) = &self.run.outline else { return self.record.begin_output(turn.wall_time(), 0) };
        let (tasks, sinks) = (Idset::below(outline.task_count).to_string(), outline.sinks);
        for stream in Stream::BOTH.into_iter().filter(|&stream| sinks[stream as usize] == Sink::Kvs) {
            let written = self.run.stdio.counts.written[stream as usize];
            if let Some(dropped) = written.checked_sub(self.output_limit()).filter(|dropped| *dropped > 0) {
                let message = format!("{}: {dropped} of {written} bytes were dropped", stream.name());
                self.log(None, Level::Warning as u8, &message, turn);
            }
            self.record.end_output(turn.wall_time(), stream, &tasks);
        }
    }
}

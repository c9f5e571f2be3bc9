// SPDX-License-Identifier: MPL-2.0
//! A job's standard input, on its way to the tasks.
//!
//! The input belongs to the job, and not to one attempt. Each attempt first gets all input that the earlier ones were
//! sent, and its own input log begins with a copy of that.

use std::collections::BTreeMap;
use std::mem;

use bytes::Bytes;
use ferroflux_format::eventlog::{self, RawEntry};
use ferroflux_format::{Idset, size};
use ferroflux_service::{Caller, Context};
use ferroflux_wire::proto::exec::{NoRerun, ShellStdin, Stdin, StdinOnce};
use ferroflux_wire::proto::rexec::Io;
use ferroflux_wire::proto::shell::{Action, Series, StepInfo};
use ferroflux_wire::{Empty, Errno, Error};
use serde::{Deserialize, Serialize};

use super::Logs;
use crate::exec::Exec;
use crate::exec::durable::Durable;
use crate::exec::record::PendingRecord;
use crate::exec::tasks::is_built_in;

/// The most input that the input log keeps. The tasks get the input beyond that too.
pub(super) const RECORDED_INPUT: u64 = 10 << 20;
/// For this many writers the number of the last piece is kept, so that a piece that is sent again is recorded once. The
/// hosts drop duplicates for the tasks, whatever the number of writers.
const MAX_WRITERS: usize = 16;
/// Input pieces are numbered within a series. This series is for those from earlier attempts. The others are named by a
/// random number or a time.
const INHERITED_SERIES: u64 = 0;

#[derive(Default, Serialize, Deserialize)]
pub(in crate::exec) struct JobInput {
    /// Whether the tasks read what is sent to the instance, and not a file.
    is_accepted: bool,
    task_count: u32,
    limit: Option<u64>,
    /// The series and the last number that this service has given to input whose writers don't number it.
    own_series: Option<(u64, u64)>,
    /// The input of earlier attempts, until it is sent to the tasks.
    inherited: InheritedInput,
    /// Input that came before the `StepInfo`, which says whether input is accepted.
    #[serde(skip)]
    early: Vec<(Stdin, InputWriter)>,
}

/// The input that the earlier attempts of a job were sent.
#[derive(Default, Serialize, Deserialize)]
pub(in crate::exec) struct InheritedInput {
    pieces: Vec<InputPiece>,
    /// For each writer, the number of its last piece among them.
    writers: BTreeMap<u64, u64>,
}

#[derive(Serialize, Deserialize)]
struct InputPiece {
    tasks: Option<Idset>,
    data: Vec<u8>,
    eof: bool,
}

/// A request that waits for its input to be taken.
pub(in crate::exec) enum InputWriter {
    Plain(Caller<Stdin>),
    /// With the writer's id, and the number of the piece.
    Numbered(Caller<StdinOnce>, u64, u64),
    Classic(Caller<ShellStdin>),
}

impl InputWriter {
    pub fn numbering(&self) -> Option<(u64, u64)> {
        match *self {
            InputWriter::Numbered(_, writer, number) => Some((writer, number)),
            InputWriter::Plain(_) | InputWriter::Classic(_) => None,
        }
    }

    pub fn respond(self, result: Result<Empty, Error>, cx: &mut Context<Exec>) {
        match self {
            InputWriter::Plain(caller) => cx.respond(&caller, result),
            InputWriter::Numbered(caller, ..) => cx.respond(&caller, result),
            InputWriter::Classic(caller) => cx.respond(&caller, result),
        }
    }
}

impl InheritedInput {
    /// Reads the input log of the attempt before. It fails unless that has all of the input, since a task that gets only
    /// a part would give a wrong result.
    pub fn parse(log: &[u8], writers: BTreeMap<u64, u64>) -> Result<InheritedInput, String> {
        #[derive(Deserialize)]
        struct Redirect {
            path: Option<String>,
        }

        let damaged = || "the job can't run again, since the record of its standard input is damaged".to_owned();
        let (mut pieces, mut total) = (Vec::<InputPiece>::new(), 0);
        for line in eventlog::lines(log) {
            let entry = RawEntry::parse(line).map_err(|_| damaged())?;
            if entry.name == "redirect" && entry.context_as().is_ok_and(|Redirect { path }| path.is_none()) {
                return Err(NoRerun::InputNotKept.to_string());
            }
            if entry.name != "data" {
                continue;
            }
            let mut io: Io = entry.context_as().map_err(|_| damaged())?;
            let tasks = (io.rank != "all")
                .then(|| io.rank.parse())
                .transpose()
                .map_err(|_| damaged())?;
            let data = io.take_bytes().map_err(|_| damaged())?;
            total += data.len() as u64;
            if total > RECORDED_INPUT {
                return Err(damaged());
            }
            match pieces.last_mut() {
                Some(last) if last.tasks == tasks && !last.eof => {
                    last.data.extend(data);
                    last.eof = io.eof;
                }
                _ => pieces.push(InputPiece {
                    tasks,
                    data,
                    eof: io.eof,
                }),
            }
        }
        Ok(InheritedInput { pieces, writers })
    }
}

impl JobInput {
    pub fn inherit(&mut self, inherited: InheritedInput) {
        self.inherited = inherited;
    }

    /// Copies the inherited input to this attempt's log, where the next attempt will look for it.
    pub fn record_inherited(&self, logs: &mut Logs) {
        for InputPiece { tasks, data, eof } in &self.inherited.pieces {
            logs.input(tasks.as_ref(), data, *eof);
            logs.durable.state.counts.read += data.len() as u64;
        }
        logs.durable.state.counts.writers.extend(&self.inherited.writers);
    }

    pub fn open(&mut self, step_info: &StepInfo) {
        self.is_accepted = step_info.input_path.is_none() && is_built_in(step_info);
        self.task_count = step_info.task_count;
        self.limit = step_info.input_limit;
        // Keys that a user typed at a terminal were meant for that attempt, so they are not repeated.
        if !self.is_accepted || step_info.interactive {
            self.inherited.pieces.clear();
        }
    }

    /// The orders that give the tasks the inherited input. After a restart they are sent again with the same numbers,
    /// and the hosts drop those that they have had.
    pub fn take_inherited(&mut self, is_resumable: bool) -> Vec<Action> {
        let mut actions = Vec::new();
        for (number, InputPiece { tasks, data, eof }) in (1..).zip(mem::take(&mut self.inherited.pieces)) {
            let action = Action::Input {
                tasks,
                data: data.into(),
                eof,
            };
            actions.push(numbered(action, INHERITED_SERIES, number, is_resumable));
        }
        actions
    }

    pub fn hold_early(&mut self, piece: Stdin, writer: InputWriter) {
        self.early.push((piece, writer));
    }

    pub fn take_early(&mut self) -> Vec<(Stdin, InputWriter)> {
        mem::take(&mut self.early)
    }

    /// Records a piece of input, and returns the order that passes it to the tasks. `EFBIG` is fatal to the job.
    pub fn accept(
        &mut self,
        piece: Stdin,
        numbering: Option<(u64, u64)>,
        is_resumable: bool,
        logs: &mut Logs,
    ) -> Result<Action, Error> {
        if !self.is_accepted {
            return Err(Error::new(
                Errno::EROFS,
                "the job's input does not come from the instance",
            ));
        }
        if let Some(last) = piece
            .ranks
            .as_ref()
            .and_then(Idset::last)
            .filter(|last| *last >= self.task_count)
        {
            return Err(Error::invalid(format_args!(
                "the job has {} tasks, and no task {last}",
                self.task_count
            )));
        }
        let is_among = |writers: &BTreeMap<u64, u64>| {
            numbering.is_some_and(|(writer, number)| writers.get(&writer).is_some_and(|last| *last >= number))
        };
        if is_among(&self.inherited.writers) {
            // The writer is resending a piece that an earlier attempt took. The tasks got it with the inherited input.
            return Ok(Action::Input {
                tasks: None,
                data: Bytes::new(),
                eof: false,
            });
        }
        if !is_among(&logs.durable.state.counts.writers) {
            self.record(&piece, numbering, logs)?;
        }
        let (series, number) = numbering.unwrap_or_else(|| {
            let (series, last) = self.own_series.unwrap_or((logs.now.as_micros(), 0));
            *self.own_series.insert((series, last + 1))
        });
        let action = Action::Input {
            tasks: piece.ranks,
            data: piece.data,
            eof: piece.eof,
        };
        Ok(numbered(action, series, number, is_resumable))
    }

    fn record(&self, piece: &Stdin, numbering: Option<(u64, u64)>, logs: &mut Logs) -> Result<(), Error> {
        let before = logs.durable.state.counts.read;
        let after = before + piece.data.len() as u64;
        logs.durable.state.counts.read = after;
        if before <= RECORDED_INPUT || self.limit.is_some() {
            logs.durable.mark_changed();
        }
        if let Some(limit) = self.limit.filter(|limit| after > *limit) {
            let note = format!("stdin has exceeded the input.limit of {}", size::format(limit));
            return Err(Error::new(Errno::EFBIG, note));
        }
        if let Some((writer, number)) = numbering {
            let writers = &mut logs.durable.state.counts.writers;
            if writers.len() >= MAX_WRITERS && !writers.contains_key(&writer) {
                writers.pop_first();
            }
            writers.insert(writer, number);
        }
        if after <= RECORDED_INPUT {
            logs.input(piece.ranks.as_ref(), &piece.data, piece.eof);
        } else if before <= RECORDED_INPUT {
            logs.redirect_input(None);
        }
        Ok(())
    }

    /// Whether the input log has all input that was sent, so that another attempt can be given it.
    pub fn is_all_recorded(&self, durable: &Durable, record: &PendingRecord) -> bool {
        let read = durable.state.counts.read;
        read <= RECORDED_INPUT.min(self.limit.unwrap_or(u64::MAX)) && (read == 0 || !record.has_dropped_writes)
    }
}

/// Numbers an order so that hosts can drop duplicates. Only a resumable instance sends an order twice.
fn numbered(action: Action, series: u64, number: u64, is_resumable: bool) -> Action {
    if is_resumable {
        Action::Once(Series::Input(series), number, Box::new(action))
    } else {
        action
    }
}

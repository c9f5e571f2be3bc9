// SPDX-License-Identifier: MPL-2.0
//! Moving a step's standard I/O. Output is read only while there is credit for it, so a task that writes faster than
//! its output is stored waits. While the broker is away, the spool takes the place of credit.

use bytes::Bytes;
use ferroflux_format::Idset;
use ferroflux_wire::proto::log::Level;
use ferroflux_wire::proto::shell::{Contribution, Output, StepEvent, StepPhase, Stream};
use mio::event::Event;

use super::output::ReadState;
use super::{EventSource, OutputFiles, Step, TaskChannel, TaskInput, watch};
use crate::failure::StepFailure;
use crate::host::HostContext;

/// Enough reads to empty any pipe. The limit is for a pipe that a stray process keeps filling.
const LAST_READS: usize = 64;

/// How much input may wait for a task before the writer is held up. Among several tasks it is usual that only one
/// reads, and the others must not hold it up soon.
pub(super) fn input_allowance(task_count: u32) -> usize {
    if task_count > 1 { 32 << 20 } else { 256 << 10 }
}

impl Step {
    /// Adds a warning to the job's output.
    pub(super) fn warn(&self, message: String, cx: &mut HostContext) {
        let (rank, level) = (cx.rank, Level::Warning as u8);
        cx.tell(self.id, StepEvent::Log { rank, level, message });
    }

    pub(super) fn input(&mut self, ranks: Option<&Idset>, data: &Bytes, eof: bool, cx: &HostContext) {
        for task in 0..self.processes.len() {
            let process = &mut self.processes[task];
            if let Some(input) = process
                .input
                .as_mut()
                .filter(|_| ranks.is_none_or(|ranks| ranks.contains(process.rank)))
            {
                input.push(data, eof);
                self.feed(task, cx);
            }
        }
    }

    pub(super) fn feed(&mut self, task: usize, cx: &HostContext) {
        let source = EventSource {
            step: self.serial,
            task,
            channel: TaskChannel::Input,
        };
        self.processes[task]
            .input
            .take_if(|input| !input.drain(|descriptor| watch(cx, descriptor, source)));
    }

    pub(super) fn output_arrived(&mut self, task: usize, stream: Stream, event: &Event, cx: &mut HostContext) {
        let Some(reader) = &mut self.processes[task].outputs[stream as usize] else {
            return;
        };
        reader.is_hung_up |= event.is_read_closed();
        if reader.is_ready {
            return;
        }
        if reader.is_hung_up && !event.is_readable() && !reader.is_terminal() {
            self.close_output(task, stream, cx);
        } else {
            reader.is_ready = true;
            self.ready.push_back((task, stream));
        }
    }

    /// Reads the outputs that are ready, in turn, while there is room for their output.
    pub(super) fn pump(&mut self, cx: &mut HostContext) {
        while !self.credit.is_exhausted() && !self.spool.is_empty() {
            match self.spool.pop() {
                Ok(Some(output)) => self.send(output, cx),
                Ok(None) => {}
                Err(error) => self.fail(
                    StepFailure::new(format_args!("can't read the spooled output: {error}")),
                    cx,
                ),
            }
        }
        while self.has_room_for_output()
            && let Some((task, stream)) = self.ready.pop_front()
        {
            if self.read(task, stream, cx) == ReadState::More {
                self.ready.push_back((task, stream));
            }
        }
    }

    pub(super) fn has_room_for_output(&self) -> bool {
        (!self.credit.is_exhausted() || self.may_spool && self.spool.has_room())
            && !self.files.as_ref().is_some_and(OutputFiles::is_full)
    }

    fn read(&mut self, task: usize, stream: Stream, cx: &mut HostContext) -> ReadState {
        let Some(reader) = &mut self.processes[task].outputs[stream as usize] else {
            return ReadState::Closed;
        };
        let size = self.credit.quantum().min(cx.buffer.len());
        let (data, rest) = reader.read(&mut cx.buffer[..size]);
        reader.is_ready = rest == ReadState::More;
        self.pass_on(task, stream, data, cx);
        if rest == ReadState::Closed {
            self.close_output(task, stream, cx);
        }
        rest
    }

    pub(super) fn pass_on(&mut self, task: usize, stream: Stream, data: Bytes, cx: &mut HostContext) {
        let mut output = (!data.is_empty()).then(|| Output {
            stream,
            task: self.processes[task].rank,
            data,
        });
        if let Some(files) = &mut self.files {
            output = output.and_then(|output| files.accept(output));
        }
        match output.filter(|_| !self.is_abandoned) {
            Some(output) if !self.spool.is_empty() || self.may_spool && self.credit.is_exhausted() => {
                self.spool.push(output);
            }
            Some(output) => self.send(output, cx),
            None => {}
        }
    }

    fn send(&mut self, output: Output, cx: &mut HostContext) {
        let wants_credit = self.credit.spend(output.data.len());
        cx.tell(self.id, StepEvent::Output(output));
        if wants_credit {
            cx.tell(self.id, StepEvent::WantCredit(cx.rank));
        }
    }

    fn close_output(&mut self, task: usize, stream: Stream, cx: &mut HostContext) {
        if let Some(mut reader) = self.processes[task].outputs[stream as usize].take() {
            self.open_outputs -= 1;
            self.pass_on(task, stream, reader.take_unfinished_line(), cx);
            if self.processes[task].outputs.iter().all(Option::is_none) {
                self.check_exit(task, cx);
                if self.processes[task].status.is_none() {
                    cx.exits.expect(self.processes[task].pid());
                }
            }
        }
    }

    /// Takes the tasks' last output, with or without credit. It does not wait for other processes that hold their
    /// pipes.
    pub(super) fn close_outputs(&mut self, cx: &mut HostContext) {
        self.ready.clear();
        for (task, stream) in (0..self.processes.len()).flat_map(|task| Stream::BOTH.map(|stream| (task, stream))) {
            for _ in 0..LAST_READS {
                if self.read(task, stream, cx) != ReadState::More {
                    break;
                }
            }
            self.close_output(task, stream, cx);
        }
    }

    pub(super) fn answer_queries(&mut self, cx: &mut HostContext) {
        let mut answer = |query| {
            cx.tell(
                self.id,
                StepEvent::Reached(StepPhase::Answer(query), Contribution::of(cx.rank)),
            )
        };
        let mut backlogs = self
            .processes
            .iter()
            .filter_map(|process| process.input.as_ref())
            .map(TaskInput::backlog);
        if !self.input_queries.is_empty() && backlogs.all(|backlog| backlog <= self.input_allowance) {
            for query in self.input_queries.drain(..) {
                answer(query);
            }
        }
        if !self.files.as_ref().is_some_and(OutputFiles::is_full) {
            for query in self.file_queries.drain(..) {
                answer(query);
            }
        }
    }
}

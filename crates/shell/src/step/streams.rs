// SPDX-License-Identifier: MPL-2.0
//! Moving a step's standard I/O. Output is read only while there is credit for it, so a task that writes faster than
//! its output is stored waits. While the broker is away, the spool takes the place of credit.

use bytes::Bytes;
use ferroflux_format::Idset;
use ferroflux_wire::proto::shell::{News, Output, Phase, Stream, Tally};
use mio::event::Event;

use super::outlet::Rest;
use super::{Channel, Files, Inlet, Source, Step, watch};
use crate::failure::Failure;
use crate::host::World;

/// Reads that empty any pipe, and leave one that a stray process keeps filling.
const LAST_READS: usize = 64;

/// How much input may wait for a task before the writer is held up. Among several tasks it is usual that only one
/// reads, and the others must not hold it up soon.
pub(super) fn input_allowance(task_count: u32) -> usize {
    if task_count > 1 { 32 << 20 } else { 256 << 10 }
}

impl Step {
    pub(super) fn input(&mut self, ranks: Option<&Idset>, data: &Bytes, eof: bool, world: &World) {
        for task in 0..self.processes.len() {
            let process = &mut self.processes[task];
            if let Some(inlet) =
                process.inlet.as_mut().filter(|_| ranks.is_none_or(|ranks| ranks.contains(process.rank)))
            {
                inlet.push(data, eof);
                self.feed(task, world);
            }
        }
    }

    pub(super) fn feed(&mut self, task: usize, world: &World) {
        let source = Source { step: self.serial, task, channel: Channel::Input };
        self.processes[task].inlet.take_if(|inlet| !inlet.drain(|descriptor| watch(world, descriptor, source)));
    }

    pub(super) fn output_arrived(&mut self, task: usize, stream: Stream, event: &Event, world: &mut World) {
        let Some(outlet) = &mut self.processes[task].outlets[stream as usize] else { return };
        outlet.is_hung_up |= event.is_read_closed();
        if outlet.is_ready {
            return;
        }
        if outlet.is_hung_up && !event.is_readable() && !outlet.is_terminal() {
            self.close_outlet(task, stream, world);
        } else {
            outlet.is_ready = true;
            self.ready.push_back((task, stream));
        }
    }

    /// Reads the outlets that are ready, in turn, while there is room for their output.
    pub(super) fn pump(&mut self, world: &mut World) {
        while !self.credit.is_exhausted() && !self.spool.is_empty() {
            match self.spool.pop() {
                Ok(output) => output.into_iter().for_each(|output| self.send(output, world)),
                Err(error) => self.fail(Failure::new(format_args!("can't read the spooled output: {error}")), world),
            }
        }
        while (!self.credit.is_exhausted() || self.may_spool && self.spool.has_room())
            && !self.files.as_ref().is_some_and(Files::is_full)
            && let Some((task, stream)) = self.ready.pop_front()
        {
            if self.read(task, stream, world) == Rest::More {
                self.ready.push_back((task, stream));
            }
        }
    }

    fn read(&mut self, task: usize, stream: Stream, world: &mut World) -> Rest {
        let Some(outlet) = &mut self.processes[task].outlets[stream as usize] else { return Rest::Closed };
        let size = self.credit.quantum().min(world.buffer.len());
        let (data, rest) = outlet.read(&mut world.buffer[..size]);
        outlet.is_ready = rest == Rest::More;
        self.pass_on(task, stream, data, world);
        if rest == Rest::Closed {
            self.close_outlet(task, stream, world);
        }
        rest
    }

    fn pass_on(&mut self, task: usize, stream: Stream, data: Bytes, world: &mut World) {
        let mut output = (!data.is_empty()).then(|| Output { stream, task: self.processes[task].rank, data });
        if let Some(files) = &mut self.files {
            output = output.and_then(|output| files.accept(output));
        }
        match output.filter(|_| !self.is_abandoned) {
            Some(output) if !self.spool.is_empty() || self.may_spool && self.credit.is_exhausted() => {
                self.spool.push(output);
            }
            Some(output) => self.send(output, world),
            None => {}
        }
    }

    fn send(&mut self, output: Output, world: &mut World) {
        let wants_credit = self.credit.spend(output.data.len());
        world.tell(self.id, News::Output(output));
        if wants_credit {
            world.tell(self.id, News::WantCredit(world.rank));
        }
    }

    fn close_outlet(&mut self, task: usize, stream: Stream, world: &mut World) {
        if let Some(mut outlet) = self.processes[task].outlets[stream as usize].take() {
            self.open_outlets -= 1;
            self.pass_on(task, stream, outlet.take_unfinished_line(), world);
            if self.processes[task].outlets.iter().all(Option::is_none) {
                self.check_exit(task, world);
                if self.processes[task].status.is_none() {
                    world.exits.expect(self.processes[task].pid());
                }
            }
        }
    }

    /// Takes what the tasks wrote, with or without credit, and waits for no other process that has their pipes.
    pub(super) fn close_outlets(&mut self, world: &mut World) {
        self.ready.clear();
        for (task, stream) in (0..self.processes.len()).flat_map(|task| Stream::BOTH.map(|stream| (task, stream))) {
            (0..LAST_READS).find(|_| self.read(task, stream, world) != Rest::More);
            self.close_outlet(task, stream, world);
        }
    }

    pub(super) fn answer_queries(&mut self, world: &mut World) {
        let mut answer = |query| world.tell(self.id, News::Reached(Phase::Answer(query), Tally::of(world.rank)));
        let mut backlogs = self.processes.iter().filter_map(|process| process.inlet.as_ref()).map(Inlet::backlog);
        if !self.input_queries.is_empty() && backlogs.all(|backlog| backlog <= self.input_allowance) {
            self.input_queries.drain(..).for_each(&mut answer);
        }
        if !self.files.as_ref().is_some_and(Files::is_full) {
            self.file_queries.drain(..).for_each(answer);
        }
    }
}

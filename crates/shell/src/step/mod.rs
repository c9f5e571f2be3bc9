// SPDX-License-Identifier: MPL-2.0
//! A step whose tasks have been started on this node, until its last report.
//!
//! It is over when its tasks have exited and their output is closed. Then their process groups are killed, its files
//! are closed and its directory is removed, and only then is the finish reported.

mod credit;
mod files;
mod inlet;
mod outlet;
mod pmi;
mod process;
mod source;
mod spool;
mod streams;
mod usage;

use std::collections::VecDeque;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::{io, mem};

use ferroflux_format::Idset;
use ferroflux_imp::cgroup::Counters;
use ferroflux_sys::pty;
use ferroflux_wire::proto::log::Level;
use ferroflux_wire::proto::shell::{Action, News, Order, Phase, StepId, Stream, Tally, Task};
use mio::Interest;
use mio::event::Event;
use mio::unix::SourceFd;

use crate::descriptors::Lease;
use crate::failure::{Failure, FaultOf};
use crate::host::{Done, World};
use crate::job_directory::JobDirectory;
use crate::launch::Launched;
use credit::Credit;
pub use files::Files;
pub use inlet::Inlet;
pub use outlet::Outlet;
pub use pmi::Pmi;
pub use process::Process;
use source::Channel;
pub use source::{Serial, Source};
use spool::Spool;
pub use spool::SpoolSpace;

/// This node's share of a step.
pub struct Step {
    pub id: StepId,
    serial: Serial,
    stage: Stage,
    /// By rank. Empty once they are all over.
    processes: Vec<Process>,
    running_tasks: usize,
    open_outlets: usize,
    /// The outlets that have something to read, in turn.
    ready: VecDeque<(usize, Stream)>,
    credit: Credit,
    /// Output that waits for credit. More is added only while the broker is away.
    spool: Spool,
    may_spool: bool,
    /// Whether it has told that only its spool is left.
    is_spooling: bool,
    is_abandoned: bool,
    files: Option<Files>,
    pmi: Option<Box<Pmi>>,
    /// The queries that are answered when the tasks have taken enough input, and how much may be left then.
    input_queries: Vec<u32>,
    input_allowance: usize,
    /// The queries that are answered when the files have room again.
    file_queries: Vec<u32>,
    pub directory: Option<Arc<JobDirectory>>,
    counters: Counters,
    /// The host's resident size while it started the tasks.
    host_rss: u64,
    pub lease: Option<Lease>,
    /// The signal of `--signal`, if the tasks are the brokers of an instance.
    instance_warning: Option<i32>,
    has_failed: bool,
    is_killed: bool,
}

enum Stage {
    Running,
    /// The finish has been reported, and the files stay open for the output of other nodes.
    Serving,
    /// The files are to be closed, and then this is to be reported.
    Closing(Option<(Phase, Tally)>),
    /// A worker is closing them.
    Cleaning(Option<(Phase, Tally)>),
    Over,
}

impl Step {
    /// Takes over from a launch, and reports it.
    pub fn new(
        id: StepId,
        serial: Serial,
        mut launched: Launched,
        directory: Arc<JobDirectory>,
        world: &mut World,
    ) -> Step {
        let task_count = launched.outline.as_ref().map_or(0, |outline| outline.task_count);
        let redirects = launched.files.as_mut().map(|files| mem::take(&mut files.redirects)).unwrap_or_default();
        let rank = world.rank;
        let logs = launched.notes.0.into_iter().map(|(level, message)| News::Log { rank, level: level as u8, message });
        let opened = launched.outline.map(|outline| News::Opened(Box::new(outline)));
        opened.into_iter().chain(redirects).chain(logs).for_each(|news| world.tell(id, news));
        let processes = launched.processes;
        let mut step = Step {
            id,
            serial,
            stage: Stage::Running,
            running_tasks: processes.len(),
            open_outlets: processes.iter().map(|process| process.outlets.iter().flatten().count()).sum(),
            processes,
            ready: VecDeque::new(),
            credit: Credit::new(launched.node_count),
            spool: Spool::new(&world.spool_space),
            may_spool: false,
            is_spooling: false,
            is_abandoned: false,
            files: launched.files,
            pmi: launched.pmi,
            input_queries: Vec::new(),
            input_allowance: streams::input_allowance(task_count),
            file_queries: Vec::new(),
            directory: Some(directory),
            counters: launched.counters,
            host_rss: launched.host_rss,
            lease: launched.lease,
            instance_warning: launched.instance_warning,
            has_failed: false,
            is_killed: false,
        };
        let watched = step.watch_processes(world).map_err(|error| Failure {
            fault: FaultOf::Either,
            ..Failure::new(format_args!("can't watch the tasks: {error}"))
        });
        if let Some(failure) = launched.failure.or(watched.err()) {
            step.fail(failure, world);
        }
        let idle = if step.processes.is_empty() { Idset::single(rank.0) } else { Idset::new() };
        world.tell(id, News::Reached(Phase::Started, Tally { idle, ..Tally::of(rank) }));
        for task in 0..step.processes.len() {
            world.exits.watch(step.processes[task].pid(), (serial, task));
            // Its SIGCHLD may have come while the worker still had the launch.
            step.check_exit(task, world);
        }
        step
    }

    fn watch_processes(&self, world: &World) -> io::Result<()> {
        for (task, process) in self.processes.iter().enumerate() {
            let watch = |descriptor, channel| watch(world, descriptor, Source { step: self.serial, task, channel });
            process.pmi.iter().try_for_each(|socket| watch(socket.as_fd(), Channel::Pmi))?;
            for (outlet, stream) in process.outlets.iter().zip(Stream::BOTH) {
                outlet.iter().try_for_each(|outlet| watch(outlet.as_fd(), Channel::Output(stream)))?;
            }
        }
        Ok(())
    }

    /// Whether its tasks, or what they started, may still run.
    pub fn is_running(&self) -> bool {
        matches!(self.stage, Stage::Running)
    }

    /// Whether it has nothing more to do or say.
    pub fn is_over(&self) -> bool {
        matches!(self.stage, Stage::Over)
    }

    /// Takes an event. It may be for a descriptor that has been closed since.
    pub fn event(&mut self, Source { task, channel, .. }: Source, event: &Event, world: &mut World) {
        match channel {
            _ if task >= self.processes.len() => {}
            Channel::Pmi => self.serve_pmi(task, world),
            Channel::Input => self.feed(task, world),
            Channel::Output(stream) => self.output_arrived(task, stream, event, world),
        }
    }

    /// Looks whether a task has exited, and reports it once.
    pub fn check_exit(&mut self, task: usize, world: &mut World) {
        if let Some(process) = self.processes.get_mut(task)
            && process.notice_exit(self.host_rss)
        {
            world.exits.forget(process.pid());
            self.running_tasks -= 1;
            let (local_id, task) = (task as u32, process.describe(world.rank));
            if let Some(complaint) = self.counters.out_of_memory_message() {
                self.blame_memory(task, complaint, world);
            }
            world.tell(self.id, News::Exited { task, local_id });
            self.check_finalized(Some(local_id as usize), world);
        }
    }

    /// Says once that the job has run out of memory. That ends the step, unless the task which has exited did well.
    fn blame_memory(&mut self, task: Task, complaint: String, world: &mut World) {
        let note = format!("task {} on {}: {complaint}", task.rank, ferroflux_sys::hostname());
        match task.status.map_or(0, |status| status.exit_code()) {
            0 if self.running_tasks > 0 || self.has_failed => {}
            0 => world.tell(self.id, News::Log { rank: world.rank, level: Level::Warning as u8, message: note }),
            exit_code => self.fail(Failure { note, exit_code, fault: FaultOf::Job }, world),
        }
    }

    pub fn obey(&mut self, order: Order, world: &mut World) {
        let (query, mut answer) = (order.query, Tally::of(world.rank));
        match order.action {
            Action::Launch(_) => {}
            // These go no further than the ledger.
            Action::Welcome(_) | Action::Resume(_) | Action::Limit(_) | Action::Stored(_) | Action::Forget => {}
            Action::Once(..) | Action::RunUntil(_) => {}
            // The host does these for all steps of the attempt at once.
            Action::Pause | Action::Continue => {}
            Action::Lease(_) | Action::Unknown => {}
            Action::Spool(may_spool) => self.may_spool = may_spool,
            Action::Abandon => {
                self.is_abandoned = true;
                self.spool.clear();
                self.terminate(libc::SIGKILL, world);
                return self.obey(Order { query, action: Action::Close, ..order }, world);
            }
            Action::LeaveBarrier(data) => self.leave_barrier(&data, world),
            Action::Named { local_id, result } => self.answer_name(local_id, result, world),
            Action::Signal(signum) if self.instance_warning == Some(signum) => {
                for process in &self.processes {
                    process.warn_broker(signum);
                }
            }
            Action::Signal(signum) => self.signal(signum),
            Action::Terminate(signum) => self.terminate(signum, world),
            Action::Resize(rows, columns) => self.resize(rows, columns),
            Action::Credit => self.credit.grant(),
            Action::ListTasks => answer.tasks = self.list_tasks(world),
            Action::Remark(line) => {
                self.files.iter_mut().filter(|_| !self.has_failed).for_each(|files| files.remark(&line))
            }
            Action::Write(output) => drop(self.files.as_mut().map(|files| files.accept(output))),
            Action::Flush => return self.file_queries.extend(query),
            Action::Input { tasks, data, eof } => {
                self.input(tasks.as_ref(), &data, eof, world);
                return self.input_queries.extend(query);
            }
            Action::Close if matches!(self.stage, Stage::Serving) => {
                self.stage = Stage::Closing(query.map(|query| (Phase::Answer(query), answer)));
                return;
            }
            Action::Close => self.files.iter_mut().for_each(|files| files.is_shared = false),
        }
        if let Some(query) = query {
            world.tell(self.id, News::Reached(Phase::Answer(query), answer));
        }
    }

    /// The process ids of the tasks, which are also those of their process groups.
    pub fn pids(&self) -> impl Iterator<Item = u32> {
        self.processes.iter().map(Process::pid)
    }

    fn signal(&mut self, signum: i32) {
        // A script that dies with its children does not wait for them, so its own figures would lack their use.
        self.sample_usage();
        for process in &self.processes {
            process.signal(signum);
        }
    }

    fn terminate(&mut self, signum: i32, world: &mut World) {
        self.signal(signum);
        if signum != libc::SIGKILL {
            return;
        }
        if let Some(files) = self.files.as_mut().filter(|files| files.is_stuck()) {
            files.give_up();
        }
        if mem::replace(&mut self.is_killed, true) && matches!(self.stage, Stage::Cleaning(_)) {
            self.conclude(world);
        }
    }

    fn resize(&self, rows: u16, columns: u16) {
        let outlets = self.processes.iter().flat_map(|process| process.outlets.iter().flatten());
        outlets.filter(|outlet| outlet.is_terminal()).for_each(|outlet| drop(pty::resize(outlet, rows, columns)));
    }

    fn list_tasks(&mut self, world: &World) -> Vec<Task> {
        match &self.stage {
            Stage::Closing(Some((_, tally))) | Stage::Cleaning(Some((_, tally))) => tally.tasks.clone(),
            _ => {
                self.sample_usage();
                self.measured_tasks(world.rank)
            }
        }
    }

    fn fail(&mut self, failure: Failure, world: &mut World) {
        if !mem::replace(&mut self.has_failed, true) {
            self.files.iter_mut().for_each(|files| files.remark(&failure.note));
            world.tell(self.id, failure.into_news(world.rank));
        }
    }

    /// Takes the result of a batch of writes.
    pub fn written(&mut self, result: Result<(), Failure>, world: &mut World) {
        self.files.iter_mut().for_each(|files| files.written(result.is_ok()));
        result.unwrap_or_else(|failure| self.fail(failure, world));
    }

    /// Takes the result of the last writes.
    pub fn cleaned(&mut self, result: Result<(), Failure>, world: &mut World) {
        self.written(result, world);
        self.conclude(world);
    }

    /// Does all that can be done now. It is called after whatever has happened to the step.
    pub fn advance(&mut self, world: &mut World) {
        self.pump(world);
        if self.is_running() && self.running_tasks == 0 {
            if self.is_killed {
                self.close_outlets(world);
            }
            if self.open_outlets == 0 && self.spool.is_empty() {
                self.finish(world);
            } else if self.open_outlets == 0 && !mem::replace(&mut self.is_spooling, true) {
                world.tell(self.id, News::Spooling(world.rank));
            }
        }
        if matches!(self.stage, Stage::Closing(_)) && !self.files.as_ref().is_some_and(Files::is_writing) {
            self.clean_up(world);
        }
        if let Some(batch) = self.files.as_mut().and_then(Files::next_batch) {
            let serial = self.serial;
            world.workers.submit(move |_| Done::Written(serial, batch.write()));
            self.pump(world);
        }
        self.answer_queries(world);
    }

    fn finish(&mut self, world: &mut World) {
        let tally = Tally { tasks: self.final_tasks(world.rank), ..Tally::of(world.rank) };
        self.processes.drain(..).for_each(Process::dispose);
        self.stage = if self.files.as_ref().is_some_and(|files| files.is_shared) {
            world.tell(self.id, News::Reached(Phase::Finished, tally));
            Stage::Serving
        } else {
            Stage::Closing(Some((Phase::Finished, tally)))
        };
    }

    fn clean_up(&mut self, world: &mut World) {
        let batch = self.files.take().map(Files::last_batch);
        let directory = self
            .directory
            .take()
            .and_then(Arc::into_inner)
            .filter(|directory| !directory.remove_if_empty(&mut world.removed));
        if batch.is_none() && directory.is_none() {
            return self.conclude(world);
        }
        if let Stage::Closing(report) = &mut self.stage {
            self.stage = Stage::Cleaning(report.take());
        }
        let serial = self.serial;
        world.workers.submit(move |_| {
            let written = batch.map_or(Ok(()), files::Batch::write);
            directory.iter().for_each(JobDirectory::remove);
            Done::Cleaned(serial, written)
        });
    }

    fn conclude(&mut self, world: &mut World) {
        if let Stage::Closing(report) | Stage::Cleaning(report) = mem::replace(&mut self.stage, Stage::Over) {
            report.into_iter().for_each(|(phase, tally)| world.tell(self.id, News::Reached(phase, tally)));
        }
    }
}

fn watch(world: &World, descriptor: BorrowedFd, source: Source) -> io::Result<()> {
    let interest = if source.channel == Channel::Input { Interest::WRITABLE } else { Interest::READABLE };
    world.registry.register(&mut SourceFd(&descriptor.as_raw_fd()), source.into(), interest)
}

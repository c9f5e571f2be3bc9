// SPDX-License-Identifier: MPL-2.0
//! A step whose tasks have been started on this node, until its last report.
//!
//! It is over when its tasks have exited and their output is closed. Then their process groups are killed, its files
//! are closed and its directory is removed, and only then is the finish reported.

mod barrier;
mod credit;
mod files;
mod input;
mod output;
mod pmi;
mod pmix;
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
use ferroflux_imp::cgroup::CgroupCounters;
use ferroflux_sys::pty;
use ferroflux_wire::proto::shell::{Action, Contribution, Order, StartedTask, StepEvent, StepId, StepPhase, Stream};
use mio::Interest;
use mio::event::Event;
use mio::unix::SourceFd;

use crate::descriptors::DescriptorLease;
use crate::failure::{FaultOf, StepFailure};
use crate::host::{HostContext, WorkResult};
use crate::job_directory::JobDirectory;
use crate::launch::LaunchResult;
use crate::pmix::ServerProcess;
use barrier::BarrierQueue;
use credit::OutputCredit;
pub use files::OutputFiles;
pub use input::TaskInput;
pub use output::TaskOutput;
pub use pmi::StepPmi;
pub use pmix::StepPmix;
pub use process::TaskProcess;
use source::TaskChannel;
pub use source::{EventSource, StepSerial};
use spool::Spool;
pub use spool::SpoolSpace;

/// This node's share of a step.
pub struct Step {
    pub id: StepId,
    serial: StepSerial,
    stage: StepStage,
    /// By rank. Empty once they are all over.
    processes: Vec<TaskProcess>,
    running_tasks: usize,
    open_outputs: usize,
    /// The outputs that have something to read, in turn.
    ready: VecDeque<(usize, Stream)>,
    credit: OutputCredit,
    /// Output that waits for credit. More is added only while the broker is away.
    spool: Spool,
    may_spool: bool,
    /// Whether it has reported that only its spool is left.
    is_spooling: bool,
    is_abandoned: bool,
    files: Option<OutputFiles>,
    pmi: Option<Box<StepPmi>>,
    pmix: Option<Box<StepPmix>>,
    /// The PMIx server, from when it is killed until a worker collects it.
    killed_server: Option<ServerProcess>,
    barriers: BarrierQueue,
    /// The queries that are answered when the tasks have taken enough input, and how much may be left then.
    input_queries: Vec<u32>,
    input_allowance: usize,
    /// The queries that are answered when the files have room again.
    file_queries: Vec<u32>,
    pub directory: Option<Arc<JobDirectory>>,
    counters: CgroupCounters,
    /// The host's resident size while it started the tasks.
    host_rss: u64,
    pub lease: Option<DescriptorLease>,
    /// The signal of `--signal`, if the tasks are the brokers of an instance.
    instance_warning: Option<i32>,
    has_failed: bool,
    is_killed: bool,
}

enum StepStage {
    Running,
    /// The finish has been reported, and the files stay open for the output of other nodes.
    Serving,
    /// The files are to be closed, and then this is to be reported.
    Closing(Option<(StepPhase, Contribution)>),
    /// A worker is closing them.
    Cleaning(Option<(StepPhase, Contribution)>),
    Over,
}

impl Step {
    /// Takes over from a launch, and reports it.
    pub fn new(
        id: StepId,
        serial: StepSerial,
        mut launched: LaunchResult,
        directory: Arc<JobDirectory>,
        cx: &mut HostContext,
    ) -> Step {
        let task_count = launched.outline.as_ref().map_or(0, |outline| outline.task_count);
        let redirects = launched
            .files
            .as_mut()
            .map(|files| mem::take(&mut files.redirects))
            .unwrap_or_default();
        let rank = cx.rank;
        let logs = launched.notes.0.into_iter().map(|(level, message)| StepEvent::Log {
            rank,
            level: level as u8,
            message,
        });
        let opened = launched.outline.map(|outline| StepEvent::Opened(Box::new(outline)));
        for news in opened.into_iter().chain(redirects).chain(logs) {
            cx.tell(id, news);
        }
        let processes = launched.processes;
        let mut step = Step {
            id,
            serial,
            stage: StepStage::Running,
            running_tasks: processes.len(),
            open_outputs: processes
                .iter()
                .map(|process| process.outputs.iter().flatten().count())
                .sum(),
            processes,
            ready: VecDeque::new(),
            credit: OutputCredit::new(launched.node_count),
            spool: Spool::new(&cx.spool_space),
            may_spool: false,
            is_spooling: false,
            is_abandoned: false,
            files: launched.files,
            pmi: launched.pmi,
            pmix: launched.pmix,
            killed_server: None,
            barriers: BarrierQueue::default(),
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
        let watched = step.watch_processes(cx).map_err(|error| StepFailure {
            fault: FaultOf::Either,
            ..StepFailure::new(format_args!("can't watch the tasks: {error}"))
        });
        if let Some(failure) = launched.failure.or(watched.err()) {
            step.fail(failure, cx);
        }
        let idle = if step.processes.is_empty() {
            Idset::single(rank.0)
        } else {
            Idset::new()
        };
        cx.tell(
            id,
            StepEvent::Reached(
                StepPhase::Started,
                Contribution {
                    idle,
                    ..Contribution::of(rank)
                },
            ),
        );
        for task in 0..step.processes.len() {
            cx.exits.watch(step.processes[task].pid(), (serial, task));
            // Its SIGCHLD may have come while the worker still had the launch.
            step.check_exit(task, cx);
        }
        step
    }

    fn watch_processes(&self, cx: &HostContext) -> io::Result<()> {
        for (task, process) in self.processes.iter().enumerate() {
            let watch = |descriptor, channel| {
                let source = EventSource {
                    step: self.serial,
                    task,
                    channel,
                };
                watch(cx, descriptor, source)
            };
            if let Some(socket) = &process.pmi {
                watch(socket.as_fd(), TaskChannel::Pmi)?;
            }
            for (reader, stream) in process.outputs.iter().zip(Stream::BOTH) {
                if let Some(reader) = reader {
                    watch(reader.as_fd(), TaskChannel::Output(stream))?;
                }
            }
        }
        self.watch_pmix_listener(cx)
    }

    /// Whether its tasks, or their children, may still run.
    pub fn is_running(&self) -> bool {
        matches!(self.stage, StepStage::Running)
    }

    /// Whether it has nothing more to do or report.
    pub fn is_over(&self) -> bool {
        matches!(self.stage, StepStage::Over)
    }

    /// Takes an event. It may be for a descriptor that has been closed since.
    pub fn event(&mut self, EventSource { task, channel, .. }: EventSource, event: &Event, cx: &mut HostContext) {
        match channel {
            _ if task >= self.processes.len() => {}
            TaskChannel::Pmi => self.serve_pmi(task, cx),
            TaskChannel::Pmix => self.serve_pmix(cx),
            TaskChannel::Input => self.feed(task, cx),
            TaskChannel::Output(stream) => self.output_arrived(task, stream, event, cx),
        }
    }

    /// Checks whether a task has exited, and reports it once.
    pub fn check_exit(&mut self, task: usize, cx: &mut HostContext) {
        if let Some(process) = self.processes.get_mut(task)
            && process.notice_exit(self.host_rss)
        {
            cx.exits.forget(process.pid());
            self.running_tasks -= 1;
            let (local_id, task) = (task as u32, process.describe(cx.rank));
            // Its last reports come first: that it has finalized, or aborted.
            self.read_pmix_reports(cx);
            if let Some(message) = self.counters.out_of_memory_message() {
                self.report_out_of_memory(task, message, cx);
            }
            self.explain_broken_pipe(local_id as usize, cx);
            cx.tell(self.id, StepEvent::Exited { task, local_id });
            self.check_finalized(Some(local_id as usize), cx);
        }
    }

    /// Reports once that the job has run out of memory. That fails the step, unless the task which has exited
    /// succeeded.
    fn report_out_of_memory(&mut self, task: StartedTask, message: String, cx: &mut HostContext) {
        let note = format!("task {} on {}: {message}", task.rank, ferroflux_sys::hostname());
        match task.status.map_or(0, |status| status.exit_code()) {
            0 if self.running_tasks > 0 || self.has_failed => {}
            0 => self.warn(note, cx),
            exit_code => self.fail(
                StepFailure {
                    note,
                    exit_code,
                    fault: FaultOf::Job,
                },
                cx,
            ),
        }
    }

    pub fn obey(&mut self, order: Order, cx: &mut HostContext) {
        let query = order.query;
        let mut answer = Contribution::of(cx.rank);
        match order.action {
            Action::Launch(_) | Action::Port(_) => {}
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
                self.terminate(libc::SIGKILL, cx);
                let order = Order {
                    query,
                    action: Action::Close,
                    ..order
                };
                return self.obey(order, cx);
            }
            Action::LeaveBarrier(data) => self.leave_barrier(&data, cx),
            Action::Named { local_id, result } => self.answer_name(local_id, result, cx),
            Action::Signal(signum) if self.instance_warning == Some(signum) => {
                for process in &self.processes {
                    process.warn_broker(signum);
                }
            }
            Action::Signal(signum) => self.signal(signum),
            Action::Terminate(signum) => self.terminate(signum, cx),
            Action::Resize(rows, columns) => self.resize(rows, columns),
            Action::Credit => self.credit.grant(),
            Action::ListTasks => answer.tasks = self.list_tasks(cx),
            Action::Remark(line) => {
                if let Some(files) = &mut self.files
                    && !self.has_failed
                {
                    files.remark(&line);
                }
            }
            Action::Write(output) => {
                if let Some(files) = &mut self.files {
                    files.accept(output);
                }
            }
            Action::Flush => return self.file_queries.extend(query),
            Action::Input { tasks, data, eof } => {
                self.input(tasks.as_ref(), &data, eof, cx);
                return self.input_queries.extend(query);
            }
            Action::Close if matches!(self.stage, StepStage::Serving) => {
                self.stage = StepStage::Closing(query.map(|query| (StepPhase::Answer(query), answer)));
                return;
            }
            Action::Close => {
                if let Some(files) = &mut self.files {
                    files.is_shared = false;
                }
            }
        }
        if let Some(query) = query {
            cx.tell(self.id, StepEvent::Reached(StepPhase::Answer(query), answer));
        }
    }

    /// The process ids of the tasks, which are also those of their process groups.
    pub fn pids(&self) -> impl Iterator<Item = u32> {
        self.processes.iter().map(TaskProcess::pid)
    }

    fn signal(&mut self, signum: i32) {
        // A script that dies with its children does not wait for them, so its own figures would lack their use.
        self.sample_usage();
        for process in &self.processes {
            process.signal(signum);
        }
    }

    fn terminate(&mut self, signum: i32, cx: &mut HostContext) {
        self.signal(signum);
        if signum != libc::SIGKILL {
            return;
        }
        if let Some(files) = self.files.as_mut().filter(|files| files.is_stuck()) {
            files.give_up();
        }
        // At the second kill, a clean-up that hangs on a file system is no longer waited for.
        if mem::replace(&mut self.is_killed, true) && matches!(self.stage, StepStage::Cleaning(_)) {
            self.conclude(cx);
        }
    }

    fn resize(&self, rows: u16, columns: u16) {
        let outputs = self
            .processes
            .iter()
            .flat_map(|process| process.outputs.iter().flatten());
        for reader in outputs.filter(|reader| reader.is_terminal()) {
            let _ = pty::resize(reader, rows, columns);
        }
    }

    fn list_tasks(&mut self, cx: &HostContext) -> Vec<StartedTask> {
        match &self.stage {
            StepStage::Closing(Some((_, contribution))) | StepStage::Cleaning(Some((_, contribution))) => {
                contribution.tasks.clone()
            }
            _ => {
                self.sample_usage();
                self.measured_tasks(cx.rank)
            }
        }
    }

    fn fail(&mut self, failure: StepFailure, cx: &mut HostContext) {
        if !mem::replace(&mut self.has_failed, true) {
            if let Some(files) = &mut self.files {
                files.remark(&failure.note);
            }
            cx.tell(self.id, failure.into_news(cx.rank));
        }
    }

    /// Takes the result of a batch of writes.
    pub fn written(&mut self, result: Result<(), StepFailure>, cx: &mut HostContext) {
        if let Some(files) = &mut self.files {
            files.written(result.is_ok());
        }
        if let Err(failure) = result {
            self.fail(failure, cx);
        }
    }

    /// Takes the result of the last writes.
    pub fn cleaned(&mut self, result: Result<(), StepFailure>, cx: &mut HostContext) {
        self.written(result, cx);
        self.conclude(cx);
    }

    /// Makes all the progress that is possible now. It is called after every event of the step.
    pub fn advance(&mut self, cx: &mut HostContext) {
        self.pump(cx);
        self.resume_pmix(cx);
        let waits_for_pmix = !self.is_killed && self.pmix.as_ref().is_some_and(|pmix| pmix.is_busy());
        if self.is_running() && self.running_tasks == 0 && !waits_for_pmix {
            if self.is_killed {
                self.close_outputs(cx);
            }
            if self.open_outputs == 0 && self.spool.is_empty() {
                self.finish(cx);
            } else if self.open_outputs == 0 && !mem::replace(&mut self.is_spooling, true) {
                cx.tell(self.id, StepEvent::Spooling(cx.rank));
            }
        }
        if matches!(self.stage, StepStage::Closing(_)) && !self.files.as_ref().is_some_and(OutputFiles::is_writing) {
            self.clean_up(cx);
        }
        if let Some(batch) = self.files.as_mut().and_then(OutputFiles::next_batch) {
            let serial = self.serial;
            cx.workers.submit(move |_| WorkResult::Written(serial, batch.write()));
            self.pump(cx);
            self.resume_pmix(cx);
        }
        self.answer_queries(cx);
    }

    fn finish(&mut self, cx: &mut HostContext) {
        let contribution = Contribution {
            tasks: self.final_tasks(cx.rank),
            ..Contribution::of(cx.rank)
        };
        for process in self.processes.drain(..) {
            process.dispose();
        }
        self.killed_server = self.pmix.take().and_then(|pmix| pmix.end());
        self.stage = if self.files.as_ref().is_some_and(|files| files.is_shared) {
            cx.tell(self.id, StepEvent::Reached(StepPhase::Finished, contribution));
            StepStage::Serving
        } else {
            StepStage::Closing(Some((StepPhase::Finished, contribution)))
        };
    }

    fn clean_up(&mut self, cx: &mut HostContext) {
        let batch = self.files.take().map(OutputFiles::last_batch);
        let directory = self
            .directory
            .take()
            .and_then(Arc::into_inner)
            .filter(|directory| !directory.remove_if_empty(&mut cx.removed));
        let server = self.killed_server.take();
        if batch.is_none() && directory.is_none() && server.is_none() {
            return self.conclude(cx);
        }
        if let StepStage::Closing(report) = &mut self.stage {
            self.stage = StepStage::Cleaning(report.take());
        }
        let serial = self.serial;
        cx.workers.submit(move |_| {
            // This waits for the server to die, so that it makes no more files in the directory.
            drop(server);
            let written = batch.map_or(Ok(()), files::WriteBatch::write);
            if let Some(directory) = directory {
                directory.remove();
            }
            WorkResult::Cleaned(serial, written)
        });
    }

    fn conclude(&mut self, cx: &mut HostContext) {
        if let StepStage::Closing(report) | StepStage::Cleaning(report) = mem::replace(&mut self.stage, StepStage::Over)
            && let Some((phase, contribution)) = report
        {
            cx.tell(self.id, StepEvent::Reached(phase, contribution));
        }
    }
}

fn watch(cx: &HostContext, descriptor: BorrowedFd, source: EventSource) -> io::Result<()> {
    let interest = if source.channel == TaskChannel::Input {
        Interest::WRITABLE
    } else {
        Interest::READABLE
    };
    cx.registry
        .register(&mut SourceFd(&descriptor.as_raw_fd()), source.into(), interest)
}

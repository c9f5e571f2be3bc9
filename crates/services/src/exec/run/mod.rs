// SPDX-License-Identifier: MPL-2.0
//! Following the tasks of a job, by what its hosts tell. They may tell anything but output more than once.

mod exit_timeout;
mod launch_wait;

use std::collections::BTreeMap;
use std::mem;

use ferroflux_format::eventlog::{self, RawEntry};
use ferroflux_format::{Idset, Rank, Timestamp, duration};
use ferroflux_job::{Exception, WaitStatus};
use ferroflux_pmi::{NameRequest, Request};
use ferroflux_wire::proto::exec::{TaskList, shell_service};
use ferroflux_wire::proto::shell::{Action, News, Outline, Phase, StepId, Tally, Task};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::added::AddedStep;
use super::ending::Ending;
use super::job::{EXEC, Job, Turn};
use super::pmi::Pmi;
use super::queries::Queries;
use super::resume::Tether;
use super::stdio::Stdio;
use exit_timeout::{Cause, ExitTimeout};
use launch_wait::LaunchWait;

/// What is known of a job's tasks.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Run {
    /// The ranks that the job was launched on.
    pub ranks: Idset,
    /// Those of them that have neither finished nor been lost.
    pub active: Idset,
    started: Idset,
    /// The ranks that it holds by having grown. It may have been launched on one, and shrunk by it since.
    pub grown: Idset,
    /// The ranks whose loss ends the job, if not all do.
    pub critical: Option<Idset>,
    pub lost: Idset,
    pub outline: Option<Outline>,
    /// The tasks of the ranks that have finished.
    pub tasks: Vec<Task>,
    pub was_warned: bool,
    exit_timeout: ExitTimeout,
    pub launch_wait: LaunchWait,
    /// The status of a job that a host could not run, whatever its tasks did.
    failure: Option<WaitStatus>,
    pub stdio: Stdio,
    pub ending: Ending,
    pub queries: Queries,
    pub pmi: Pmi,
    pub tether: Tether,
    pub logged: Logged,
    pub last_step: u32,
    #[serde(skip)]
    pub added: BTreeMap<u32, AddedStep>,
}

/// Which events the execution eventlog has, of those that come once.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Logged {
    pub init: bool,
    pub start: bool,
    task_exit: bool,
    shell_exit: bool,
}

impl Logged {
    pub fn in_eventlog(text: &[u8]) -> Logged {
        let events: Vec<RawEntry> = eventlog::lines(text).filter_map(|line| RawEntry::parse(line).ok()).collect();
        let [init, start, task_exit, shell_exit] = ["shell.init", "shell.start", "shell.task-exit", "shell-exit"]
            .map(|name| events.iter().any(|event| event.name == name));
        Logged { init, start, task_exit, shell_exit }
    }
}

#[derive(Serialize)]
struct ShellInit {
    service: String,
    /// Where that service is.
    #[serde(rename = "leader-rank")]
    leader_rank: Rank,
    size: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    pty: Option<&'static str>,
    /// Set with `pty`, since the output has what the terminal shows too.
    #[serde(skip_serializing_if = "Option::is_none")]
    capture: Option<u8>,
}

#[derive(Serialize)]
struct ShellStart<'a> {
    taskmap: WrappedMap<'a>,
}

#[derive(Serialize)]
struct WrappedMap<'a> {
    version: u32,
    map: &'a RawValue,
}

#[derive(Serialize)]
struct TaskExit {
    localid: u32,
    rank: u32,
    state: &'static str,
    pid: u32,
    wait_status: WaitStatus,
    signaled: u8,
    exitcode: u8,
}

#[derive(Serialize)]
struct ShellExit {
    rank: Rank,
    wait_status: WaitStatus,
    #[serde(skip_serializing_if = "Idset::is_empty")]
    active_ranks: Idset,
}

impl Run {
    pub fn new(jobspec: &RawValue) -> Run {
        Run { exit_timeout: ExitTimeout::new(jobspec), ..Run::default() }
    }

    pub fn begin(&mut self, ranks: &Idset) {
        (self.ranks, self.active) = (ranks.clone(), ranks.clone());
    }

    /// The job's first rank, which writes the files that all share.
    pub fn leader(&self) -> Rank {
        Rank(self.ranks.first().unwrap_or(0))
    }

    /// The ranks on which tasks of any step may run.
    pub fn busy_ranks(&self) -> Idset {
        self.added.values().fold(self.active.clone(), |ranks, step| ranks.union(&step.active))
    }
}

impl Job {
    pub(super) fn step(&self) -> StepId {
        StepId::main(ferroflux_job::AttemptId::first(self.id))
    }

    /// Takes news of the tasks of the jobspec.
    pub(super) fn hear(&mut self, news: News, turn: &mut Turn) {
        match news {
            News::Opened(outline) => self.opened(*outline, turn),
            News::Reached(Phase::Started, tally) => self.started(&tally, turn),
            News::Reached(Phase::Barrier, tally) => {
                if let Some(failure) = self.run.pmi.enter(self.step(), &self.run.ranks, tally, turn) {
                    self.hear(failure, turn);
                }
            }
            News::Reached(Phase::Finished, tally) => self.finished(tally, turn),
            News::Reached(Phase::Answer(query), tally) => self.answered(query, tally, turn),
            News::Output(output) => self.output(output, turn),
            News::Redirect { stream, tasks, path } => self.redirected(stream, &tasks, &path, turn),
            News::WantCredit(host) => self.wants_credit(host, turn),
            News::Log { rank, level, message } => self.log(Some(rank), level, &message, turn),
            News::Exited { task, local_id } => self.exited(task, local_id, turn),
            News::Failed { note, exit_code, .. } => {
                let wait_status = Some(WaitStatus::exited(exit_code));
                self.run.failure = self.run.failure.or(wait_status.filter(|_| self.ended_by.is_none()));
                self.raise(Exception { wait_status, ..Exception::fatal(EXEC, note) }, turn);
            }
            News::Lost { ranks, cause } => self.lose(&ranks, &cause, turn),
            News::Name { rank, local_id, request } => {
                let result = self.serve_name(&request, true);
                turn.order(self.step(), Idset::single(rank.0), Action::Named { local_id, result });
            }
            News::Numbered(rank, number, news) => self.hear_numbered(rank, number, *news, turn),
            News::Replaying(rank, round) => self.run.tether.begin_replay(rank, round),
            News::Resumed(rank, round) => self.run.tether.end_replay(rank, round),
            News::Spooling(rank) => _ = self.run.tether.spooling.insert(rank.0),
            News::Warned => self.run.was_warned = true,
            News::Expired => self.time_out(turn),
            News::Unfinalized(task) if self.holds(task.broker) => {
                self.run.exit_timeout.on_unfinalized_exit(task, turn.now());
            }
            News::LaunchWaits(rank, is_waiting) => self.run.launch_wait.set(rank, is_waiting, turn.now()),
            News::Unfinalized(_) | News::Here { .. } | News::Gone { .. } | News::Unknown => {}
        }
    }

    pub(super) fn serve_name(&mut self, request: &str, is_new: bool) -> Result<String, i32> {
        let count = self.run.pmi.names.len();
        let result = self.run.pmi.serve_name(request, is_new);
        if self.run.pmi.names.len() != count
            && let Ok(Request::Name(NameRequest::Publish { service, .. } | NameRequest::Unpublish { service })) =
                Request::parse(request)
        {
            self.unsaved.note_name(service);
        }
        result
    }

    fn opened(&mut self, outline: Outline, turn: &mut Turn) {
        if self.run.outline.is_some() {
            return;
        }
        let pty = outline.interactive.then_some(super::terminal::METHOD);
        self.run.outline = Some(outline);
        if self.runs_built_in_shell() && !mem::replace(&mut self.run.logged.init, true) {
            self.begin_logs(turn);
            let (service, leader_rank) = (shell_service(self.id), Rank::LEADER);
            let init = ShellInit { service, leader_rank, size: self.run.ranks.len(), pty, capture: pty.map(|_| 1) };
            self.record.event(turn.wall_time(), "shell.init", &init);
        }
        self.begin_stdio(turn);
    }

    fn started(&mut self, tally: &Tally, turn: &mut Turn) {
        self.run.started.insert_all(&tally.ranks);
        self.run.pmi.excuse(self.step(), &self.run.ranks, &tally.idle, turn);
        if !self.run.active.is_subset(&self.run.started) || mem::replace(&mut self.run.logged.start, true) {
            return;
        }
        self.run.tether.launch = None;
        let outline = self.run.outline.as_ref().filter(|_| self.runs_built_in_shell() && self.run.failure.is_none());
        if let Some(map) = outline.and_then(|outline| serde_json::from_str(&outline.taskmap).ok()) {
            self.record.event(turn.wall_time(), "shell.start", &ShellStart { taskmap: WrappedMap { version: 1, map } });
        }
    }

    fn exited(&mut self, task: Task, local_id: u32, turn: &mut Turn) {
        let (Some(status), Some(outline)) = (task.status, &self.run.outline) else { return };
        if !self.holds(task.broker) {
            return;
        }
        let ends_the_job = outline.exit_on_error && outline.task_count > 1 && status != WaitStatus::SUCCESS;
        if self.runs_built_in_shell() && !mem::replace(&mut self.run.logged.task_exit, true) {
            let (signaled, exitcode) = (status.signal().unwrap_or(0), status.exit_code());
            let Task { rank, pid, .. } = task;
            let exit =
                TaskExit { localid: local_id, rank, state: "Exited", pid, wait_status: status, signaled, exitcode };
            self.record.event(turn.wall_time(), "shell.task-exit", &exit);
        }
        self.run.exit_timeout.on_exit(task, turn.now());
        if ends_the_job {
            let why = if self.runs_built_in_shell() { ", and exit-on-error is set" } else { "" };
            let note = format!("{} {status}{why}", self.name_of(task));
            self.raise(Exception { wait_status: Some(status), ..Exception::fatal(EXEC, note) }, turn);
        }
    }

    fn name_of(&self, task: Task) -> String {
        let host = self.resources.host(task.broker).unwrap_or_else(|| format!("rank {}", task.broker));
        if self.runs_built_in_shell() {
            format!("task {} on {host}", task.rank)
        } else {
            format!("the job shell on {host}")
        }
    }

    /// Whether a rank has not been taken from the job.
    pub(super) fn holds(&self, rank: Rank) -> bool {
        self.resources.ranks().contains(rank.0)
    }

    /// A node's status is that of a shell which exits with the greatest exit code of its tasks. The job's is the
    /// greatest of its nodes' (RFC 32).
    fn finished(&mut self, mut tally: Tally, turn: &mut Turn) {
        tally.tasks.retain(|task| self.run.active.contains(task.broker.0));
        self.run.active.remove_all(&tally.ranks);
        for tasks in tally.tasks.chunk_by(|one, next| one.broker == next.broker) {
            let status = tasks.iter().filter_map(|task| task.status).max_by_key(|status| status.exit_code());
            let (rank, status) = (tasks[0].broker, status.unwrap_or_default());
            let wait_status = if self.runs_built_in_shell() { WaitStatus::exited(status.exit_code()) } else { status };
            if self.holds(rank) {
                self.worsen_status(wait_status);
            }
            if rank == self.run.leader() && !mem::replace(&mut self.run.logged.shell_exit, true) {
                let exit = ShellExit { rank, wait_status, active_ranks: self.run.active.clone() };
                self.record.event(turn.wall_time(), "shell-exit", &exit);
            }
        }
        self.run.tasks.extend(tally.tasks);
    }

    /// When the tasks that are left have run too long after the exit that started the `exit-timeout`.
    pub(super) fn exit_deadline(&self) -> Option<Timestamp> {
        let outline = self.run.outline.as_ref().filter(|outline| outline.task_count > 1)?;
        let cause = self.run.exit_timeout.cause().filter(|_| self.ended_by.is_none() && !self.run.active.is_empty())?;
        (!self.run.tether.doubts(&self.run.active)).then_some(())?;
        Some(cause.since + duration::saturating(outline.exit_timeout?))
    }

    /// Ends the job at its `exit-timeout`. It gets the status of the task that was the cause, not of those that are killed.
    fn raise_exit_timeout(&mut self, Cause { since, task, left_mpi }: Cause, deadline: Timestamp, turn: &mut Turn) {
        let (name, status) = (self.name_of(task), task.status.unwrap_or_default());
        let how = if left_mpi { " without finalizing MPI" } else { "" };
        let timeout = duration::Fsd(deadline.since(since));
        let note = format!("{name} {status}{how}, and other tasks outlasted the exit-timeout of {timeout}");
        let wait_status = Some(if status == WaitStatus::SUCCESS { WaitStatus::exited(1) } else { status });
        self.raise(Exception { wait_status, ..Exception::fatal(EXEC, note) }, turn);
    }

    /// Does what is due, and closes a job whose tasks are over.
    pub(super) fn settle_run(&mut self, turn: &mut Turn) {
        if let Some((_, signum)) = self.warning(turn).filter(|(time, _)| *time <= turn.now()) {
            self.run.was_warned = true;
            self.signal(signum, turn);
        }
        self.run.exit_timeout.set_in_barrier(self.run.pmi.is_in_barrier(), turn.now());
        if let Some(deadline) = self.exit_deadline().filter(|deadline| *deadline <= turn.now())
            && let Some(cause) = self.run.exit_timeout.cause()
        {
            self.raise_exit_timeout(cause, deadline, turn);
        }
        self.settle_ending(turn);
        if self.run.active.is_empty()
            && self.has_all_output()
            && self.close_shared_files(turn)
            && self.run.added.is_empty()
        {
            self.conclude(turn);
        }
    }

    /// Sends a signal to every task.
    pub(super) fn signal(&mut self, signum: i32, turn: &mut Turn) {
        self.run.tether.hold_signal(signum);
        self.steps().for_each(|(step, ranks)| turn.order(step, ranks.clone(), Action::Signal(signum)));
    }

    /// Each step with its active ranks.
    pub(super) fn steps(&self) -> impl Iterator<Item = (StepId, &Idset)> {
        let added = self.run.added.iter().map(|(&number, step)| {
            (StepId { attempt: ferroflux_job::AttemptId::first(self.id), number }, &step.active)
        });
        [(self.step(), &self.run.active)].into_iter().chain(added)
    }

    fn conclude(&mut self, turn: &mut Turn) {
        self.run.tasks.sort_unstable_by_key(|task| task.rank);
        if self.claim.is_guests && self.run.ranks.len() > 1 {
            // Whatever the guest's shell has claimed, it has no more files to write.
            turn.order(self.step(), self.run.ranks.lowest(1), Action::Close);
        }
        self.drop_queries(turn);
        self.end_stdio(turn);
        if self.run.tasks.is_empty() {
            self.worsen_status(WaitStatus::exited(WaitStatus(self.ended_by.unwrap_or(0)).exit_code()));
        } else {
            let list = TaskList { usage: None, tasks: mem::take(&mut self.run.tasks) };
            self.record.put(self.id, TaskList::KEY, serde_json::to_vec(&list).expect("a task's keys are strings"));
        }
        self.status = self.run.failure.or(self.status);
        self.close(turn);
    }
}

// SPDX-License-Identifier: MPL-2.0
//! The tasks of a job's jobspec: where they have started and finished, and their events in the execution eventlog.

mod exit_timeout;

use std::collections::BTreeMap;
use std::mem;
use std::time::Duration;

use exit_timeout::{ExitTimeout, FirstExit};
use ferroflux_format::eventlog::{self, RawEntry};
use ferroflux_format::{Idset, JobId, Rank, Timestamp, duration};
use ferroflux_job::{Exception, NodeFault, Usage, WaitStatus};
use ferroflux_resource::ResourceSet;
use ferroflux_wire::proto::exec::{Raised, shell_service};
use ferroflux_wire::proto::shell::{Contribution, Sink, StartedTask, StepInfo};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::job::EXEC;
use super::record::PendingRecord;

/// The main step of a job. It is not saved, since after a restart the hosts report all of it again.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Tasks {
    /// The ranks that the job was launched on.
    pub ranks: Idset,
    /// Those of them that have neither finished nor been lost.
    pub active: Idset,
    /// The ranks that the job has grown by. One of them may also be in `ranks`, if the job gave it up and then got it
    /// back.
    pub grown: Idset,
    pub step_info: Option<StepInfo>,
    /// The tasks of the ranks that have finished.
    pub finished: Vec<StartedTask>,
    /// Whether the tasks have had the signal of `--signal`.
    pub was_warned: bool,
    /// The status of a job that a host could not run, whatever its tasks did.
    pub failure: Option<WaitStatus>,
    pub logged: Logged,
    /// The ranks whose launch is over, and those of them that started no task.
    launched: Idset,
    idle: Idset,
    /// A failed launch that has not been reported yet.
    fault: Option<(Exception, NodeFault)>,
    exit_timeout: ExitTimeout,
    /// The ranks on which the launch waits for file descriptors, and since when any has.
    waiting: Idset,
    waiting_since: Option<Timestamp>,
}

/// Which of the events that occur only once are in the execution eventlog already.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Logged {
    pub init: bool,
    pub start: bool,
    task_exit: bool,
    shell_exit: bool,
}

impl Logged {
    pub fn in_eventlog(text: &[u8]) -> Logged {
        let events: Vec<RawEntry> = eventlog::lines(text)
            .filter_map(|line| RawEntry::parse(line).ok())
            .collect();
        let [init, start, task_exit, shell_exit] = ["shell.init", "shell.start", "shell.task-exit", "shell-exit"]
            .map(|name| events.iter().any(|event| event.name == name));
        Logged {
            init,
            start,
            task_exit,
            shell_exit,
        }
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
    /// It is set together with `pty`, to say that the terminal's output is in the output log too.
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

/// Whether the built-in shell runs the tasks. With another job shell, that shell is the only task of each node.
pub(super) fn is_built_in(step_info: &StepInfo) -> bool {
    !step_info.sinks.contains(&Sink::ExecLog)
}

/// The sum of the usages that were measured, if any was.
pub(super) fn total_usage(parts: impl IntoIterator<Item = Option<Usage>>) -> Option<Usage> {
    let mut total: Option<Usage> = None;
    for part in parts.into_iter().flatten() {
        total.get_or_insert_default().add(part);
    }
    total
}

impl Tasks {
    pub fn new(jobspec: &RawValue) -> Tasks {
        Tasks {
            exit_timeout: ExitTimeout::new(jobspec),
            ..Tasks::default()
        }
    }

    pub fn begin(&mut self, ranks: &Idset) {
        self.ranks = ranks.clone();
        self.active = ranks.clone();
    }

    fn has_built_in_shell(&self) -> bool {
        self.step_info.as_ref().is_none_or(is_built_in)
    }

    pub fn needs_init_event(&self, step_info: &StepInfo) -> bool {
        is_built_in(step_info) && !self.logged.init
    }

    pub fn on_opened(&mut self, step_info: StepInfo, job: JobId, record: &mut PendingRecord, wall_time: Timestamp) {
        if self.needs_init_event(&step_info) {
            self.logged.init = true;
            let pty = step_info.interactive.then_some(super::terminal::METHOD);
            let (service, leader_rank) = (shell_service(job), Rank::LEADER);
            let init = ShellInit {
                service,
                leader_rank,
                size: self.ranks.len(),
                pty,
                capture: pty.map(|_| 1),
            };
            record.event(wall_time, "shell.init", &init);
        }
        self.step_info = Some(step_info);
    }

    pub fn on_started(&mut self, contribution: &Contribution, record: &mut PendingRecord, wall_time: Timestamp) {
        self.launched.insert_all(&contribution.ranks);
        self.idle.insert_all(&contribution.idle);
        if !self.active.is_subset(&self.launched) || mem::replace(&mut self.logged.start, true) {
            return;
        }
        let step_info = self
            .step_info
            .as_ref()
            .filter(|step_info| is_built_in(step_info) && self.failure.is_none());
        if let Some(map) = step_info.and_then(|step_info| serde_json::from_str(&step_info.taskmap).ok()) {
            let context = ShellStart {
                taskmap: WrappedMap { version: 1, map },
            };
            record.event(wall_time, "shell.start", &context);
        }
    }

    pub fn has_fault(&self) -> bool {
        self.fault.is_some()
    }

    /// Records a failed launch. A certain fault replaces any uncertain ones, since its nodes will be drained.
    pub fn add_fault(&mut self, exception: Exception, rank: Rank, is_certain: bool) {
        match &mut self.fault {
            Some((_, fault)) if fault.is_certain == is_certain => _ = fault.ranks.insert(rank.0),
            Some(_) if !is_certain => {}
            _ => {
                let fault = NodeFault {
                    ranks: Idset::single(rank.0),
                    is_certain,
                    no_task_started: false,
                };
                self.fault = Some((exception, fault));
            }
        }
    }

    /// Returns the failed launch, once no rank is still launching. A rank that was lost may have started tasks.
    pub fn take_settled_fault(&mut self) -> Option<Raised> {
        let (exception, fault) = self.fault.take_if(|_| self.active.is_subset(&self.launched))?;
        let fault = NodeFault {
            no_task_started: self.ranks.is_subset(&self.idle),
            ..fault
        };
        Some(Raised {
            exception,
            fault: Some(fault),
            cut: None,
        })
    }

    /// Handles the exit of a task, and returns an exception if that ends the job.
    pub fn on_exited(
        &mut self,
        task: StartedTask,
        local_id: u32,
        held: &ResourceSet,
        record: &mut PendingRecord,
        now: Timestamp,
        wall_time: Timestamp,
    ) -> Option<Exception> {
        let (status, step_info) = (task.status?, self.step_info.as_ref()?);
        if !held.ranks().contains(task.broker.0) {
            return None;
        }
        if is_built_in(step_info) && !mem::replace(&mut self.logged.task_exit, true) {
            let (signaled, exitcode) = (status.signal().unwrap_or(0), status.exit_code());
            let StartedTask { rank, pid, .. } = task;
            let exit = TaskExit {
                localid: local_id,
                rank,
                state: "Exited",
                pid,
                wait_status: status,
                signaled,
                exitcode,
            };
            record.event(wall_time, "shell.task-exit", &exit);
        }
        self.exit_timeout.on_exit(task, now);
        if !step_info.exit_on_error || step_info.task_count <= 1 || status == WaitStatus::SUCCESS {
            return None;
        }
        let why = if is_built_in(step_info) {
            ", and exit-on-error is set"
        } else {
            ""
        };
        let note = format!("{} {status}{why}", self.name_of(task, held));
        Some(Exception {
            wait_status: Some(status),
            ..Exception::fatal(EXEC, note)
        })
    }

    pub fn on_unfinalized(&mut self, task: StartedTask, held: &ResourceSet, now: Timestamp) {
        if held.ranks().contains(task.broker.0) {
            self.exit_timeout.on_unfinalized_exit(task, now);
        }
    }

    /// Handles the finish of some ranks, and returns the greatest status of those that the job still holds (RFC 32). A
    /// node's status is that of a shell which exits with the greatest exit code of its tasks.
    pub fn on_finished(
        &mut self,
        mut contribution: Contribution,
        held: &ResourceSet,
        record: &mut PendingRecord,
        wall_time: Timestamp,
    ) -> WaitStatus {
        contribution.tasks.retain(|task| self.active.contains(task.broker.0));
        self.active.remove_all(&contribution.ranks);
        let mut greatest = WaitStatus::SUCCESS;
        for tasks in contribution.tasks.chunk_by(|one, next| one.broker == next.broker) {
            let status = tasks
                .iter()
                .filter_map(|task| task.status)
                .max_by_key(|status| status.exit_code());
            let (rank, status) = (tasks[0].broker, status.unwrap_or_default());
            let wait_status = if self.has_built_in_shell() {
                WaitStatus::exited(status.exit_code())
            } else {
                status
            };
            if held.ranks().contains(rank.0) {
                greatest.0 = greatest.0.max(wait_status.0);
            }
            if self.ranks.first() == Some(rank.0) && !mem::replace(&mut self.logged.shell_exit, true) {
                let context = ShellExit {
                    rank,
                    wait_status,
                    active_ranks: self.active.clone(),
                };
                record.event(wall_time, "shell-exit", &context);
            }
        }
        self.finished.extend(contribution.tasks);
        greatest
    }

    /// All tasks by rank: those that the hosts have `listed`, and those that have finished. A finished task replaces
    /// its listed entry, which is older.
    pub fn list(&self, listed: impl Iterator<Item = StartedTask>) -> Vec<StartedTask> {
        let by_rank: BTreeMap<u32, StartedTask> = listed
            .chain(self.finished.iter().copied())
            .map(|task| (task.rank, task))
            .collect();
        by_rank.into_values().collect()
    }

    fn name_of(&self, task: StartedTask, held: &ResourceSet) -> String {
        let host = held
            .host(task.broker)
            .unwrap_or_else(|| format!("rank {}", task.broker));
        if self.has_built_in_shell() {
            format!("task {} on {host}", task.rank)
        } else {
            format!("the job shell on {host}")
        }
    }

    pub fn set_in_barrier(&mut self, is_in_barrier: bool, now: Timestamp) {
        self.exit_timeout.set_in_barrier(is_in_barrier, now);
    }

    /// When the `exit-timeout` ends, if it runs.
    pub fn exit_deadline(&self) -> Option<Timestamp> {
        let step_info = self
            .step_info
            .as_ref()
            .filter(|step_info| step_info.task_count > 1 && !self.active.is_empty())?;
        Some(self.exit_timeout.trigger()?.since + duration::saturating(step_info.exit_timeout?))
    }

    /// The exception for an `exit-timeout` that has ended. It has the status of the task that started the timeout.
    pub fn exit_timeout_exception(&self, held: &ResourceSet) -> Option<Exception> {
        let FirstExit { since, task, left_mpi } = self.exit_timeout.trigger()?;
        let (name, status) = (self.name_of(task, held), task.status.unwrap_or_default());
        let how = if left_mpi { " without finalizing MPI" } else { "" };
        let timeout = duration::Fsd(self.exit_deadline()?.since(since));
        let note = format!("{name} {status}{how}, and other tasks outlasted the exit-timeout of {timeout}");
        let wait_status = Some(if status == WaitStatus::SUCCESS {
            WaitStatus::exited(1)
        } else {
            status
        });
        Some(Exception {
            wait_status,
            ..Exception::fatal(EXEC, note)
        })
    }

    /// Whether the launch waits for file descriptors somewhere. That time does not count toward the job's limit.
    pub fn is_launch_waiting(&self) -> bool {
        self.waiting_since.is_some()
    }

    pub fn set_launch_waits(&mut self, rank: Rank, is_waiting: bool, now: Timestamp) {
        if is_waiting {
            self.waiting.insert(rank.0);
            self.waiting_since.get_or_insert(now);
        } else {
            self.waiting.remove_all(&Idset::single(rank.0));
        }
    }

    /// Returns how long the launch waited for file descriptors, once no active rank waits any more.
    pub fn take_launch_delay(&mut self, now: Timestamp) -> Option<Duration> {
        self.waiting_since
            .take_if(|_| self.waiting.is_disjoint(&self.active))
            .map(|since| now.since(since))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn launched_on_three_ranks() -> Tasks {
        let mut tasks = Tasks::default();
        tasks.begin(&Idset::below(3));
        tasks
    }

    fn report_launch(tasks: &mut Tasks, rank: u32, started_any: bool) {
        let idle = if started_any { Idset::new() } else { Idset::single(rank) };
        let contribution = Contribution {
            idle,
            ..Contribution::of(Rank(rank))
        };
        tasks.on_started(&contribution, &mut PendingRecord::default(), Timestamp::ZERO);
    }

    fn fail(tasks: &mut Tasks, rank: u32, is_certain: bool) {
        tasks.add_fault(Exception::fatal(EXEC, format!("on {rank}")), Rank(rank), is_certain);
        report_launch(tasks, rank, false);
    }

    #[test]
    fn a_fault_is_reported_when_every_rank_has_said_whether_it_started_a_task() {
        for started_any in [false, true] {
            let mut tasks = launched_on_three_ranks();
            fail(&mut tasks, 0, false);
            fail(&mut tasks, 2, false);
            assert_eq!(tasks.take_settled_fault(), None);
            report_launch(&mut tasks, 1, started_any);
            let expected = NodeFault {
                ranks: "0,2".parse().unwrap(),
                is_certain: false,
                no_task_started: !started_any,
            };
            assert_eq!(tasks.take_settled_fault().unwrap().fault, Some(expected));
            assert_eq!(tasks.take_settled_fault(), None);
        }
    }

    #[test]
    fn a_sure_fault_displaces_doubtful_ones_and_a_lost_rank_may_have_started() {
        let mut tasks = launched_on_three_ranks();
        fail(&mut tasks, 0, false);
        fail(&mut tasks, 1, true);
        tasks.active.remove_all(&Idset::single(2));
        let raised = tasks.take_settled_fault().unwrap();
        assert_eq!(raised.exception.note, "on 1");
        assert_eq!(
            raised.fault,
            Some(NodeFault {
                ranks: Idset::single(1),
                is_certain: true,
                no_task_started: false
            })
        );
    }
}

// SPDX-License-Identifier: MPL-2.0
//! The processes of jobs. Each follows its job's script, and all that it does goes into the history.

use std::time::Duration;

use ferroflux_format::{Idset, Rank};
use ferroflux_job::{AttemptId, WaitStatus};
use ferroflux_resource::ResourceSet;
use ferroflux_wire::proto::shell::{self, Blame, Contribution, Launch, Output, StepEvent, StepInfo, StepPhase, Stream};

use crate::check::{self, Promise};
use crate::history::Task;
use crate::plan::{NODE_FAULT, Script, ScriptId};
use crate::world::World;

/// How often a step of a paused task looks whether the task has been continued.
const PAUSE_POLL: Duration = Duration::from_millis(100);

/// The value that a task puts before its barrier, as an MPI library does.
fn address(rank: Rank, bytes: usize) -> Option<String> {
    let digits = rank.to_string();
    (bytes > 0).then(|| {
        format!(
            "address-{rank}={}{digits}\n",
            "0".repeat(bytes.saturating_sub(digits.len()))
        )
    })
}

impl World {
    /// Starts a job's task on a node, whether or not it has been started before: to prevent that is the product's work.
    pub(super) fn start_task(&mut self, rank: Rank, id: AttemptId, launch: &Launch) {
        if self.now < self.nodes[rank.index()].faulty_until {
            return self.fail_launch(rank, id);
        }
        let resources: ResourceSet = serde_json::from_slice(&launch.resources).expect("a launch holds R");
        let script = launch
            .jobspec
            .as_deref()
            .and_then(ScriptId::named_in)
            .expect("a launch holds the jobspec");
        let Script { barrier, pmi_bytes, .. } = self.history.scripts[script.0];
        let task = Task {
            script,
            number: resources
                .ranks()
                .position(rank.0)
                .expect("a job is launched on its own ranks") as u32,
            ranks: resources.ranks().clone(),
            cores: resources
                .children(rank)
                .map_or_else(Idset::new, |children| children.cores.clone()),
            started: self.now,
            is_in_barrier: barrier.is_some(),
            output: Vec::new(),
            paused_since: None,
            paused_for: Duration::ZERO,
            signalled: None,
            ended: None,
        };
        self.note(format_args!(
            "rank {rank} starts task {} of {id} on cores {}",
            task.number, task.cores
        ));
        if let Err(violation) = check::may_start(&self.history, &self.nodes[rank.index()].attempts, id, rank, &task) {
            return self.violate(violation.promise, violation.detail);
        }
        let task_count = resources.node_count() as u32;
        self.history.tasks.insert((id, rank), task);
        self.node(rank).attempts.insert(id);
        let outline = StepInfo {
            task_count,
            taskmap: format!("[[0,{task_count},1,1]]"),
            ..StepInfo::default()
        };
        self.tell(rank, id, StepEvent::Opened(Box::new(outline)));
        self.tell(rank, id, StepEvent::Reached(StepPhase::Started, Contribution::of(rank)));
        if let Some(least) = barrier {
            let delay = least + self.dice.up_to(least / 2);
            self.after_running(rank, id, delay, move |world| {
                let data = address(rank, pmi_bytes).unwrap_or_default().as_str().into();
                world.tell(
                    rank,
                    id,
                    StepEvent::Reached(
                        StepPhase::Barrier,
                        Contribution {
                            data,
                            ..Contribution::of(rank)
                        },
                    ),
                );
            });
        } else {
            self.start_work(rank, id);
        }
    }

    /// Reports a launch on a faulty node, as a real host does.
    fn fail_launch(&mut self, rank: Rank, id: AttemptId) {
        self.note(format_args!("rank {rank} cannot launch {id}"));
        self.history.failed_launches.entry(id).or_default().insert(rank.0);
        let note = NODE_FAULT.to_owned();
        let failed = StepEvent::Failed {
            note,
            exit_code: 1,
            blame: Blame::Node(rank),
        };
        self.tell(rank, id, failed);
        self.tell(
            rank,
            id,
            StepEvent::Reached(
                StepPhase::Started,
                Contribution {
                    idle: Idset::single(rank.0),
                    ..Contribution::of(rank)
                },
            ),
        );
        self.tell(
            rank,
            id,
            StepEvent::Reached(StepPhase::Finished, Contribution::of(rank)),
        );
    }

    fn living(&mut self, rank: Rank, id: AttemptId) -> Option<&mut Task> {
        self.history
            .tasks
            .get_mut(&(id, rank))
            .filter(|task| task.ended.is_none())
    }

    pub(super) fn leave_barrier(&mut self, rank: Rank, id: AttemptId, data: &[u8]) {
        let Some(task) = self.living(rank, id).filter(|task| task.is_in_barrier) else {
            return;
        };
        task.is_in_barrier = false;
        let next = task
            .ranks
            .ranks()
            .find(|&other| other > rank)
            .or(task.ranks.ranks().next())
            .unwrap_or(rank);
        let (script, count) = (task.script, task.ranks.len());
        let address = address(next, self.history.scripts[script.0].pmi_bytes);
        let addresses: Vec<_> = data.split_inclusive(|&byte| byte == b'\n').collect();
        // A node that could not launch has put nothing, and the job is being ended for that.
        let is_whole = !self.history.failed_launches.contains_key(&id);
        if is_whole
            && address.is_some_and(|address| addresses.len() < count || !addresses.contains(&address.as_bytes()))
        {
            return self.violate(
                Promise::Survival,
                format_args!("job {id} leaves its barrier without all its keys"),
            );
        }
        self.start_work(rank, id);
    }

    fn start_work(&mut self, rank: Rank, id: AttemptId) {
        let Task { script, number, .. } = self.history.tasks[&(id, rank)];
        let script = self.history.scripts[script.0];
        let extra = if id.number.is_first() {
            script.extra_first_work
        } else {
            Duration::ZERO
        };
        let work = script.work + extra - self.dice.up_to(script.work / 2);
        for line in 0..script.lines {
            let delay = self.dice.up_to(work);
            self.after_running(rank, id, delay, move |world| world.write_line(rank, id, line));
        }
        let status = WaitStatus::exited(if number == 0 { script.exit_code_of(id.number) } else { 0 });
        self.after_running(rank, id, work, move |world| world.end_task(rank, id, status));
    }

    fn write_line(&mut self, rank: Rank, id: AttemptId, line: u32) {
        let Some(task) = self.living(rank, id) else { return };
        let data = format!("line {line} of task {}\n", task.number);
        task.output.extend_from_slice(data.as_bytes());
        let output = Output {
            stream: Stream::Stdout,
            task: task.number,
            data: data.into(),
        };
        self.tell(rank, id, StepEvent::Output(output));
    }

    /// Sends a task a signal that ends it, unless it ignores that.
    pub(super) fn signal_task(&mut self, rank: Rank, id: AttemptId, signum: i32) {
        let now = self.now;
        let Some(task) = self.living(rank, id) else { return };
        task.signalled.get_or_insert(now);
        let script = task.script;
        let end = move |world: &mut World| world.end_task(rank, id, WaitStatus(signum));
        if signum == libc::SIGKILL {
            end(self);
        } else if !self.history.scripts[script.0].ignores_sigterm {
            self.after_running(rank, id, Duration::ZERO, end);
        }
    }

    pub(super) fn pause_task(&mut self, rank: Rank, id: AttemptId) {
        let now = self.now;
        let Some(task) = self.living(rank, id) else { return };
        task.paused_since.get_or_insert(now);
        let script = task.script;
        self.note(format_args!("rank {rank} pauses {id}"));
        self.history.mark("task paused");
        if !self.history.scripts[script.0].may_requeue() || !self.was_recently_cut_off(rank) {
            self.violate(
                Promise::Survival,
                format_args!("job {id} is paused on rank {rank} without cause"),
            );
        }
    }

    pub(super) fn continue_task(&mut self, rank: Rank, id: AttemptId) {
        let now = self.now;
        let Some(task) = self.living(rank, id) else { return };
        let Some(since) = task.paused_since.take() else { return };
        task.paused_for += now.since(since);
        self.note(format_args!("rank {rank} continues {id}"));
        self.history.mark("task continued");
        if let Err(violation) = check::may_run(&self.history, id, rank) {
            self.violate(violation.promise, violation.detail);
        }
    }

    /// Acts once a task has run for `time` more, not counting its pauses. Nothing happens if the task ends first.
    fn after_running(&mut self, rank: Rank, id: AttemptId, time: Duration, action: impl FnOnce(&mut World) + 'static) {
        let due = self.running_time(rank, id) + time;
        self.at_running_time(rank, id, due, Box::new(action));
    }

    fn at_running_time(&mut self, rank: Rank, id: AttemptId, due: Duration, action: Box<dyn FnOnce(&mut World)>) {
        let Some(is_paused) = self.living(rank, id).map(|task| task.paused_since.is_some()) else {
            return;
        };
        let wait = if is_paused {
            PAUSE_POLL
        } else {
            due.saturating_sub(self.running_time(rank, id))
        };
        if wait.is_zero() {
            action(self);
        } else {
            self.after(wait, move |world| world.at_running_time(rank, id, due, action));
        }
    }

    fn running_time(&self, rank: Rank, id: AttemptId) -> Duration {
        let task = &self.history.tasks[&(id, rank)];
        task.paused_since.unwrap_or(self.now).since(task.started) - task.paused_for
    }

    fn end_task(&mut self, rank: Rank, id: AttemptId, status: WaitStatus) {
        let Some(number) = self.record_exit(rank, id, status) else {
            return;
        };
        if self.stage(rank).is_none() || self.stage(Rank::LEADER).is_none() {
            self.history.mark("task ended with no broker");
        }
        let usage = Some(self.history.tasks[&(id, rank)].usage(id));
        let task = shell::StartedTask {
            rank: number,
            broker: rank,
            pid: 1000 + number,
            status: Some(status),
            usage,
        };
        self.tell(rank, id, StepEvent::Exited { task, local_id: 0 });
        self.tell(
            rank,
            id,
            StepEvent::Reached(
                StepPhase::Finished,
                Contribution {
                    tasks: vec![task],
                    ..Contribution::of(rank)
                },
            ),
        );
    }

    /// Ends a task without telling its host, and gives its number if it was alive.
    pub(super) fn record_exit(&mut self, rank: Rank, id: AttemptId, status: WaitStatus) -> Option<u32> {
        let now = self.now;
        let task = self.living(rank, id)?;
        task.ended = Some((now, status));
        let number = task.number;
        self.node(rank).attempts.remove(&id);
        self.note(format_args!("rank {rank}: task {number} of {id} {status}"));
        Some(number)
    }
}

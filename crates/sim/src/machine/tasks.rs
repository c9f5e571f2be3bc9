// SPDX-License-Identifier: MPL-2.0
//! The processes of jobs. Each follows its job's script, and all that it does goes into the history.

use ferroflux_format::{Idset, JobId, Rank};
use ferroflux_job::WaitStatus;
use ferroflux_resource::ResourceSet;
use ferroflux_wire::proto::shell::{self, Launch, News, Outline, Output, Phase, Stream, Tally};

use crate::check::{self, Promise};
use crate::history::Task;
use crate::plan::{Script, ScriptId};
use crate::world::World;

/// What a task puts before its barrier, as an MPI library puts its address.
fn card(rank: Rank, bytes: usize) -> Option<String> {
    let digits = rank.to_string();
    (bytes > 0).then(|| format!("card-{rank}={}{digits}\n", "0".repeat(bytes.saturating_sub(digits.len()))))
}

impl World {
    /// Starts a job's task on a node, whether or not it has been started before: to prevent that is the product's work.
    pub(super) fn start_task(&mut self, rank: Rank, job: JobId, launch: &Launch) {
        let resources: ResourceSet = serde_json::from_slice(&launch.resources).expect("a launch holds R");
        let script = launch.jobspec.as_deref().and_then(ScriptId::named_in).expect("a launch holds the jobspec");
        let Script { barrier, card_bytes, .. } = self.history.scripts[script.0];
        let task = Task {
            script,
            number: resources.ranks().position(rank.0).expect("a job is launched on its own ranks") as u32,
            ranks: resources.ranks().clone(),
            cores: resources.children(rank).map_or_else(Idset::new, |children| children.cores.clone()),
            started: self.now,
            is_in_barrier: barrier.is_some(),
            output: Vec::new(),
            signalled: None,
            ended: None,
        };
        self.note(format_args!("rank {rank} starts task {} of {job} on cores {}", task.number, task.cores));
        if let Err(violation) = check::may_start(&self.history, &self.nodes[rank.index()].jobs, job, rank, &task) {
            return self.violate(violation.promise, violation.detail);
        }
        let task_count = resources.node_count() as u32;
        self.history.tasks.insert((job, rank), task);
        self.node(rank).jobs.insert(job);
        let outline = Outline { task_count, taskmap: format!("[[0,{task_count},1,1]]"), ..Outline::default() };
        self.tell(rank, job, News::Opened(Box::new(outline)));
        self.tell(rank, job, News::Reached(Phase::Started, Tally::of(rank)));
        if let Some(least) = barrier {
            let delay = least + self.dice.up_to(least / 2);
            self.after(delay, move |world| {
                if world.living(rank, job).is_some() {
                    let tally =
                        Tally { data: card(rank, card_bytes).unwrap_or_default().as_str().into(), ..Tally::of(rank) };
                    world.tell(rank, job, News::Reached(Phase::Barrier, tally));
                }
            });
        } else {
            self.set_to_work(rank, job);
        }
    }

    fn living(&mut self, rank: Rank, job: JobId) -> Option<&mut Task> {
        self.history.tasks.get_mut(&(job, rank)).filter(|task| task.ended.is_none())
    }

    pub(super) fn leave_barrier(&mut self, rank: Rank, job: JobId, data: &[u8]) {
        let Some(task) = self.living(rank, job).filter(|task| task.is_in_barrier) else { return };
        task.is_in_barrier = false;
        let next = task.ranks.ranks().find(|&other| other > rank).or(task.ranks.ranks().next()).unwrap_or(rank);
        let (script, count) = (task.script, task.ranks.len());
        let card = card(next, self.history.scripts[script.0].card_bytes);
        let cards: Vec<_> = data.split_inclusive(|&byte| byte == b'\n').collect();
        if card.is_some_and(|card| cards.len() < count || !cards.contains(&card.as_bytes())) {
            return self.violate(Promise::Survival, format_args!("job {job} leaves its barrier without all its keys"));
        }
        self.set_to_work(rank, job);
    }

    fn set_to_work(&mut self, rank: Rank, job: JobId) {
        let Task { script, number, .. } = self.history.tasks[&(job, rank)];
        let script = self.history.scripts[script.0];
        let work = script.work - self.dice.up_to(script.work / 2);
        for line in 0..script.lines {
            let delay = self.dice.up_to(work);
            self.after(delay, move |world| world.write_line(rank, job, line));
        }
        let status = WaitStatus::exited(if number == 0 { script.exit_code } else { 0 });
        self.after(work, move |world| world.end_task(rank, job, status));
    }

    fn write_line(&mut self, rank: Rank, job: JobId, line: u32) {
        let Some(task) = self.living(rank, job) else { return };
        let data = format!("line {line} of task {}\n", task.number);
        task.output.extend_from_slice(data.as_bytes());
        let output = Output { stream: Stream::Stdout, task: task.number, data: data.into() };
        self.tell(rank, job, News::Output(output));
    }

    /// Sends a task a signal that ends it, unless it is stubborn.
    pub(super) fn signal_task(&mut self, rank: Rank, job: JobId, signum: i32) {
        let now = self.now;
        let Some(task) = self.living(rank, job) else { return };
        task.signalled.get_or_insert(now);
        let script = task.script;
        if signum == libc::SIGKILL || !self.history.scripts[script.0].is_stubborn {
            self.end_task(rank, job, WaitStatus(signum));
        }
    }

    fn end_task(&mut self, rank: Rank, job: JobId, status: WaitStatus) {
        let Some(number) = self.bury_task(rank, job, status) else { return };
        if self.stage(rank).is_none() || self.stage(Rank::LEADER).is_none() {
            self.history.mark("task ended with no broker");
        }
        let task = shell::Task { rank: number, broker: rank, pid: 1000 + number, status: Some(status), usage: None };
        self.tell(rank, job, News::Exited { task, local_id: 0 });
        self.tell(rank, job, News::Reached(Phase::Finished, Tally { tasks: vec![task], ..Tally::of(rank) }));
    }

    /// Ends a task without a word to anyone, and gives its number if it was alive.
    pub(super) fn bury_task(&mut self, rank: Rank, job: JobId, status: WaitStatus) -> Option<u32> {
        let now = self.now;
        let task = self.living(rank, job)?;
        task.ended = Some((now, status));
        let number = task.number;
        self.node(rank).jobs.remove(&job);
        self.note(format_args!("rank {rank}: task {number} of {job} {status}"));
        Some(number)
    }
}

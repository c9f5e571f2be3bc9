// SPDX-License-Identifier: MPL-2.0
//! The true history of a run, as the models saw it. The checkers compare the instance's records with it.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use ferroflux_format::{Idset, JobId, Rank, Timestamp};
use ferroflux_job::{AttemptId, AttemptNumber, Usage, WaitStatus};

use crate::campaign::Campaign;
use crate::plan::{Script, ScriptId};

/// How often each fault was injected, and each rare situation was reached.
pub type Marks = BTreeMap<&'static str, u64>;

#[derive(Default)]
pub struct History {
    pub scripts: Vec<Script>,
    /// The jobs whose ids a user was given.
    pub accepted: BTreeMap<JobId, ScriptId>,
    /// The jobs that a user tried to cancel, and whether that was answered.
    pub cancels: BTreeMap<JobId, bool>,
    /// The jobs that a user tried to requeue, and whether that was answered.
    pub requeues: BTreeMap<JobId, bool>,
    pub campaign: Campaign,
    /// How many commits were sent. They are numbered from 0.
    pub commits: u32,
    pub answered_commits: BTreeSet<u32>,
    pub tasks: BTreeMap<(AttemptId, Rank), Task>,
    /// The faulty nodes on which each attempt could not be launched.
    pub failed_launches: BTreeMap<AttemptId, Idset>,
    pub effects: Vec<FaultEffect>,
    pub full_disk_times: Vec<Range<Timestamp>>,
    pub marks: Marks,
    /// Whether users have stopped making requests.
    pub is_closed: bool,
}

/// The life of a task.
#[derive(Clone, Debug)]
pub struct Task {
    pub script: ScriptId,
    /// Its rank among the tasks of its job.
    pub number: u32,
    /// The nodes of its job.
    pub ranks: Idset,
    pub cores: Idset,
    pub started: Timestamp,
    /// Whether it has yet to pass its barrier.
    pub is_in_barrier: bool,
    pub output: Vec<u8>,
    /// When its host paused it, if it is paused.
    pub paused_since: Option<Timestamp>,
    /// How long its pauses that are over have lasted.
    pub paused_for: Duration,
    /// When it was first told to end.
    pub signalled: Option<Timestamp>,
    pub ended: Option<(Timestamp, WaitStatus)>,
}

/// How a fault may show in the records of the jobs on some ranks.
#[derive(Clone, Debug)]
pub struct FaultEffect {
    pub harm: Harm,
    pub ranks: Idset,
    pub from: Timestamp,
    pub until: Timestamp,
}

/// The worst that a fault may do to the jobs on its ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Harm {
    /// News of them comes late.
    Delay,
    /// They run on without a broker, and fail only if that lasts too long.
    Absence,
    /// They may fail.
    Failure,
}

impl History {
    pub fn mark(&mut self, what: &'static str) {
        *self.marks.entry(what).or_default() += 1;
    }

    pub fn add_script(&mut self, script: Script) -> ScriptId {
        self.scripts.push(script);
        ScriptId(self.scripts.len() - 1)
    }

    pub fn tasks_of(&self, id: AttemptId) -> impl Iterator<Item = &Task> + Clone {
        self.tasks
            .range((id, Rank(0))..=(id, Rank(u32::MAX)))
            .map(|(_, task)| task)
    }

    /// The tasks of all attempts of a job.
    pub fn tasks_of_job(&self, job: JobId) -> impl Iterator<Item = (&(AttemptId, Rank), &Task)> {
        let last = AttemptId {
            job,
            number: AttemptNumber::MAX,
        };
        self.tasks
            .range((AttemptId::first(job), Rank(0))..=(last, Rank(u32::MAX)))
    }

    /// Whether an attempt could not be launched on any of its nodes.
    pub fn has_failed_everywhere(&self, id: AttemptId, ranks: &Idset) -> bool {
        self.failed_launches.get(&id) == Some(ranks)
    }

    /// The use of all tasks of an attempt.
    pub fn usage_of(&self, id: AttemptId) -> Usage {
        let mut total = Usage::default();
        for task in self.tasks_of(id) {
            total.add(task.usage(id));
        }
        total
    }
}

impl Task {
    /// A made-up use, which differs between the tasks and attempts of a job. Whole seconds are exact in JSON.
    pub fn usage(&self, id: AttemptId) -> Usage {
        let amount = u64::from(self.number) + 10 * u64::from(id.number.0) + 1;
        Usage {
            cpu_time: Duration::from_secs(amount),
            max_rss: amount << 20,
        }
    }
}

// SPDX-License-Identifier: MPL-2.0
//! What really happened, as the models saw it. The checkers hold the instance's records against this.

use std::collections::{BTreeMap, BTreeSet};

use ferroflux_format::{Idset, JobId, Rank, Timestamp};
use ferroflux_job::WaitStatus;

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
    /// How many commits were sent. They are numbered from 0.
    pub commits: u32,
    pub answered_commits: BTreeSet<u32>,
    pub tasks: BTreeMap<(JobId, Rank), Task>,
    pub upsets: Vec<Upset>,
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
    /// When it was first told to end.
    pub signalled: Option<Timestamp>,
    pub ended: Option<(Timestamp, WaitStatus)>,
}

/// A fault that may show in the records of jobs.
#[derive(Clone, Debug)]
pub struct Upset {
    pub harm: Harm,
    pub ranks: Idset,
    pub from: Timestamp,
    pub until: Timestamp,
}

/// What a fault may do to the jobs on its ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Harm {
    /// Nothing, but that they are heard of late.
    Delay,
    /// They run on without a broker, and fail only if that lasts too long.
    Absence,
    /// They may fail.
    Ruin,
}

impl History {
    pub fn mark(&mut self, what: &'static str) {
        *self.marks.entry(what).or_default() += 1;
    }

    pub fn add_script(&mut self, script: Script) -> ScriptId {
        self.scripts.push(script);
        ScriptId(self.scripts.len() - 1)
    }

    pub fn tasks_of(&self, job: JobId) -> impl Iterator<Item = &Task> + Clone {
        self.tasks.range((job, Rank(0))..=(job, Rank(u32::MAX))).map(|(_, task)| task)
    }
}

// SPDX-License-Identifier: MPL-2.0
//! What the hosts tell rank 0, and how the relays merge it.

use ferroflux_format::{Idset, JobId, Rank};
use serde::{Deserialize, Serialize};

#[cfg(doc)]
use super::{Action, Resume};
use super::{Incarnation, Output, Sink, StepId, Stream, Task};

/// Something that hosts tell rank 0.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Notice {
    /// The tasks that it is about.
    pub step: StepId,
    /// What happened.
    pub news: News,
}

/// What a [`Notice`] says.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum News {
    /// How the step is laid out. Each host sends it before any output, and only the first reaches rank 0.
    Opened(Box<Outline>),
    /// Some ranks have reached a point. It is passed up when all the ranks below have.
    Reached(Phase, Tally),
    /// Output that does not go to a file on the node that made it.
    Output(Output),
    /// A stream of some tasks goes to a file.
    Redirect {
        /// The stream.
        stream: Stream,
        /// The task ranks.
        tasks: Idset,
        /// The file.
        path: String,
    },
    /// The host of this rank asks to be told when its output so far has been stored.
    WantCredit(Rank),
    /// A message for the job's output.
    Log {
        /// The host's rank.
        rank: Rank,
        /// A severity of RFC 5424.
        level: u8,
        /// The text.
        message: String,
    },
    /// A task has exited. Only the first of these, and the first with a failure, reach rank 0.
    Exited {
        /// The task.
        task: Task,
        /// Its position among the tasks of its node.
        local_id: u32,
    },
    /// A task publishes, unpublishes or looks up a name by PMI.
    Name {
        /// The host's rank.
        rank: Rank,
        /// The task's position among those of its node.
        local_id: u32,
        /// The request, as a line of the wire protocol.
        request: String,
    },
    /// The step can't go on.
    Failed {
        /// Why.
        note: String,
        /// The exit code that the step should have, whatever its tasks do.
        exit_code: u8,
    },
    /// These ranks can't be reached, and contribute to no more phases.
    Lost {
        /// The broker ranks.
        ranks: Idset,
        /// What was lost.
        cause: Loss,
    },
    /// A node's host can be reached. It takes no order before [`Action::Welcome`].
    Here {
        /// Its rank.
        rank: Rank,
        /// Its memory.
        incarnation: Incarnation,
        /// The jobs that the node knows of.
        jobs: Vec<JobId>,
    },
    /// These ranks can't be reached for now.
    Gone {
        /// The broker ranks.
        ranks: Idset,
        /// Whether only a host is missing, which its broker is starting.
        is_starting: bool,
    },
    /// News that must not be taken twice, with its number among those of this rank for the step. The first is 1.
    Numbered(Rank, u64, Box<News>),
    /// The answer of this rank to the [`Resume`] of this round begins.
    Replaying(Rank, u32),
    /// That answer is complete.
    Resumed(Rank, u32),
    /// The tasks of this rank have all exited, but their output is still in the spool.
    Spooling(Rank),
    /// The tasks have had the signal of [`Outline::warning`].
    Warned,
    /// Some tasks still ran at the time limit.
    Expired,
    /// This task has exited with code 0 and left others without their peer: it had not finalized PMI, or they wait for it
    /// in a barrier. A host says so once for a step.
    Unfinalized(Task),
    /// The launch on this rank has begun or ceased to wait for file descriptors.
    LaunchWaits(Rank, bool),
}

/// Why ranks can't be reached.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Loss {
    /// Their broker, or one above it, is gone.
    Node,
    /// Their shell host is gone, for this reason.
    Host(String),
}

/// What rank 0 must know of a step, which every host works out alike.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Outline {
    /// The number of tasks.
    pub task_count: u32,
    /// The task map (RFC 34), as JSON.
    pub taskmap: String,
    /// Where each [`Stream`] goes.
    pub sinks: [Sink; 2],
    /// The file that standard input comes from.
    pub input_path: Option<String>,
    /// Whether a user is expected at the terminal of task 0.
    pub interactive: bool,
    /// The most bytes of each stream to keep in the KVS.
    pub output_limit: Option<u64>,
    /// The most bytes of input to accept.
    pub input_limit: Option<u64>,
    /// The seconds that the other tasks may run on after an exit that starts the timeout.
    pub exit_timeout: Option<f64>,
    /// Whether a task's failure ends the others.
    pub exit_on_error: bool,
    /// A signal, and how many seconds before the time limit to send it.
    pub warning: Option<(i32, f64)>,
}

/// A point that every rank of a step reaches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Phase {
    /// Its tasks run.
    Started,
    /// Its tasks are all in a PMI barrier.
    Barrier,
    /// Its tasks have exited and their output has been sent.
    Finished,
    /// It has done the order with this query number.
    Answer(u32),
}

/// What some ranks bring to a [`Phase`].
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Tally {
    /// The broker ranks.
    pub ranks: Idset,
    /// At the start, those of them that have no task to run.
    pub idle: Idset,
    /// Their tasks, at the finish or when asked.
    pub tasks: Vec<Task>,
    /// The keys and values that their tasks put before a barrier.
    pub pairs: Vec<(String, String)>,
    /// The size of all pairs that were merged into it. Past [`Tally::MAX_PAIR_BYTES`] it keeps none of them.
    pub pair_bytes: u64,
    /// In a resumable instance, which barrier it is. The first is 1.
    pub barrier: u64,
}

impl Tally {
    /// What all nodes of a step may put. Each gets it all in one message, and one that is too large breaks its link.
    pub const MAX_PAIR_BYTES: u64 = 256 << 20;
    /// What a pair counts for beside its text.
    const PAIR_OVERHEAD: usize = 64;

    /// The contribution of a rank that brings nothing else.
    pub fn of(rank: Rank) -> Tally {
        Tally { ranks: Idset::single(rank.0), ..Tally::default() }
    }

    /// Adds the contribution of other ranks.
    pub fn merge(&mut self, other: Tally) {
        self.ranks.insert_all(&other.ranks);
        self.idle.insert_all(&other.idle);
        self.tasks.extend(other.tasks);
        let bytes: usize = other.pairs.iter().map(|(key, value)| key.len() + value.len() + Self::PAIR_OVERHEAD).sum();
        self.pair_bytes = self.pair_bytes.saturating_add(other.pair_bytes.max(bytes as u64));
        if self.pair_bytes > Self::MAX_PAIR_BYTES {
            self.pairs = Vec::new();
        } else {
            self.pairs.extend(other.pairs);
        }
        self.barrier = self.barrier.max(other.barrier);
    }
}

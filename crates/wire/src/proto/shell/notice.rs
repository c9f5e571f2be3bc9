// SPDX-License-Identifier: MPL-2.0
//! The notices that hosts send to rank 0, and how the relays merge them.

use bytes::BytesMut;
use ferroflux_format::{Idset, Rank};
use ferroflux_job::AttemptId;
use serde::{Deserialize, Serialize};

use super::encoding::{self, extensible, open_enum};
#[cfg(doc)]
use super::{Action, Resume};
use super::{Incarnation, Output, Sink, StartedTask, StepId, Stream};

/// A message from hosts to rank 0.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Notice {
    /// The tasks that it is about.
    pub step: StepId,
    /// The event. It must stay the last field, so that an unknown one can be skipped.
    pub news: StepEvent,
}

/// The event that a [`Notice`] reports.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(remote = "Self")]
pub enum StepEvent {
    /// How the step is laid out. Each host sends it before any output, and only the first reaches rank 0.
    Opened(Box<StepInfo>),
    /// Some ranks have reached a point. It is passed up when all the ranks below have.
    Reached(StepPhase, Contribution),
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
        task: StartedTask,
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
    /// The step can't go on. If its launch has failed, this comes before [`StepPhase::Started`].
    Failed {
        /// Why.
        note: String,
        /// The exit code that the step should have, whatever its tasks do.
        exit_code: u8,
        /// Whose fault it is.
        blame: Blame,
    },
    /// These ranks can't be reached, and contribute to no more phases.
    Lost {
        /// The broker ranks.
        ranks: Idset,
        /// Whether a broker or a host was lost.
        cause: Loss,
    },
    /// A node's host can be reached. It takes no order before [`Action::Welcome`].
    Here {
        /// Its rank.
        rank: Rank,
        /// The id of its ledger.
        incarnation: Incarnation,
        /// The attempts in its ledger.
        attempts: Vec<AttemptId>,
    },
    /// These ranks can't be reached for now.
    Gone {
        /// The broker ranks.
        ranks: Idset,
        /// Whether only a host is missing, which its broker is starting.
        is_starting: bool,
    },
    /// An event that must not be applied twice, with its number among those of this rank for the step. The first is 1.
    Numbered(Rank, u64, Box<StepEvent>),
    /// This rank begins its answer to the [`Resume`] of this round.
    Replaying(Rank, u32),
    /// That answer is complete.
    Resumed(Rank, u32),
    /// The tasks of this rank have all exited, but their output is still in the spool.
    Spooling(Rank),
    /// The tasks have had the signal of [`StepInfo::warning`].
    Warned,
    /// Some tasks still ran at the time limit.
    Expired,
    /// This task has exited with code 0 and left others without their peer: it had not finalized PMI, or they wait for
    /// it in a barrier. A host says so once for a step.
    Unfinalized(StartedTask),
    /// The launch on this rank has begun or stopped waiting for file descriptors.
    LaunchWaits(Rank, bool),
    /// The first node of a job on several has reserved this port for it, or has found none free.
    Port(Option<u16>),
    /// An event of a later release. It is ignored.
    #[serde(other)]
    Unknown,
}
open_enum!(StepEvent);

/// Whose fault a failure is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Blame {
    /// The job's: it would fail on any node, as with a bad signature or option.
    Job,
    /// This node's: any job would fail on it, as with a full run directory.
    Node(Rank),
    /// This node's or the job's, as with a missing directory or program.
    MaybeNode(Rank),
}

/// Why ranks can't be reached.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Loss {
    /// Their broker, or one above it, is gone.
    Node,
    /// Their shell host is gone, for this reason.
    Host(String),
}

/// The facts that rank 0 needs about a step. Every host computes the same ones.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(remote = "Self")]
pub struct StepInfo {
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
extensible!(StepInfo {
    task_count,
    taskmap,
    sinks,
    input_path,
    interactive,
    output_limit,
    input_limit,
    exit_timeout,
    exit_on_error,
    warning
});

/// A point that every rank of a step reaches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum StepPhase {
    /// Its tasks run.
    Started,
    /// Its tasks are all in a PMI barrier.
    Barrier,
    /// Its tasks have exited and their output has been sent.
    Finished,
    /// It has done the order with this query number.
    Answer(u32),
}

/// The contribution of some ranks to a [`StepPhase`].
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(remote = "Self")]
pub struct Contribution {
    /// The broker ranks.
    pub ranks: Idset,
    /// At the start, those of them that have surely started no task.
    pub idle: Idset,
    /// Their tasks, at the finish or when asked.
    pub tasks: Vec<StartedTask>,
    /// The data that their tasks put before a barrier. Brokers only concatenate it, and only hosts can read it.
    pub data: BytesMut,
    /// The size of all data that was merged. Past [`Contribution::MAX_DATA_SIZE`] the data itself is dropped.
    pub data_size: u64,
    /// In a resumable instance, which barrier it is. The first is 1.
    pub barrier: u64,
}
extensible!(Contribution {
    ranks,
    idle,
    tasks,
    data,
    data_size,
    barrier
});

impl Contribution {
    /// The most barrier data of a step. Each node gets it all in one message, and a larger one would break its link.
    pub const MAX_DATA_SIZE: u64 = 256 << 20;

    /// An empty contribution from one rank.
    pub fn of(rank: Rank) -> Contribution {
        Contribution {
            ranks: Idset::single(rank.0),
            ..Contribution::default()
        }
    }

    /// Adds the contribution of other ranks.
    pub fn merge(&mut self, other: Contribution) {
        self.ranks.insert_all(&other.ranks);
        self.idle.insert_all(&other.idle);
        self.tasks.extend(other.tasks);
        self.data_size = self
            .data_size
            .saturating_add(other.data_size.max(other.data.len() as u64));
        if self.data_size > Self::MAX_DATA_SIZE {
            self.data = BytesMut::new();
        } else {
            self.data.extend_from_slice(&other.data);
        }
        self.barrier = self.barrier.max(other.barrier);
    }
}

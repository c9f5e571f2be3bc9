// SPDX-License-Identifier: MPL-2.0
//! The orders that rank 0 sends to the hosts.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use ferroflux_format::{Idset, Rank, Timestamp};
use serde::{Deserialize, Serialize};

use super::encoding::{self, extensible, open_enum};
#[cfg(doc)]
use super::{Contribution, StepEvent, StepPhase};
use super::{Incarnation, Output, StepId};

/// A message from rank 0 to the hosts of some ranks.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Order {
    /// The tasks that it is about.
    pub step: StepId,
    /// The broker ranks that it is for.
    pub ranks: Idset,
    /// If set, each host contributes to [`StepPhase::Answer`] with this number once it has done the action.
    pub query: Option<u32>,
    /// The action. It must stay the last field, so that an unknown one can be skipped.
    pub action: Action,
}

/// The action that an [`Order`] asks for.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(remote = "Self")]
pub enum Action {
    /// Start the tasks, unless they are started. The host contributes to [`StepPhase::Started`] and [`StepPhase::Finished`].
    Launch(Arc<Launch>),
    /// Send them a signal.
    Signal(i32),
    /// Send them a signal that should end them. From now on no rank's finish waits for another's.
    Terminate(i32),
    /// Write to the standard input of some tasks, or of all. It is done when they have taken the data.
    Input {
        /// The task ranks.
        tasks: Option<Idset>,
        /// The data.
        data: Bytes,
        /// Whether to close the input afterwards.
        eof: bool,
    },
    /// Set the size of their terminals, in rows and columns.
    Resize(u16, u16),
    /// Write another node's output to the file that all share.
    Write(Output),
    /// Add a line to the file that standard error goes to.
    Remark(String),
    /// Nothing; it is done when earlier writes are.
    Flush,
    /// Close the shared files, since no node has more to write.
    Close,
    /// The output that was sent before a [`StepEvent::WantCredit`] has been stored.
    Credit,
    /// Every task has entered the PMI barrier, and this is the [`Contribution::data`] of all nodes.
    LeaveBarrier(Bytes),
    /// The answer to a [`StepEvent::Name`].
    Named {
        /// The task's position among those of its node.
        local_id: u32,
        /// The port, or a PMI error code.
        result: Result<String, i32>,
    },
    /// Answer with the tasks, and their use so far.
    ListTasks,
    /// Kill the tasks, and drop what they have written. The step is never launched again.
    Abandon,
    /// The answer to [`StepEvent::Here`]. The orders before it were dropped, and each attempt now waits for a [`Resume`].
    Welcome(Incarnation),
    /// Repeat every notice that may have been lost, and take orders again.
    Resume(Resume),
    /// The time limit, which the host enforces while its broker is away.
    Limit(Option<TimeLimit>),
    /// The [`StepEvent::Numbered`] up to this number are stored.
    Stored(u64),
    /// The attempt's end is stored. Abandon any tasks that are left, and remove it from the ledger.
    Forget,
    /// Do the action, unless one with this number or a later one of the series has been done.
    Once(Series, u64, Box<Action>),
    /// Whether output that has no credit goes to the spool. Only a host's own ledger orders this.
    Spool(bool),
    /// Asks the node's relay to keep sending [`Action::RunUntil`] while it is in touch with rank 0. Hosts ignore it.
    Lease(Duration),
    /// The tasks of all steps of the attempt may run until this time of the wall clock. Then the host pauses them,
    /// until it gets a later time. An attempt that never gets this order is never paused.
    RunUntil(Timestamp),
    /// Pause the tasks of all steps of the attempt. Only a host's own ledger orders this.
    Pause,
    /// Let them run again, if they are paused. Only a host's own ledger orders this.
    Continue,
    /// The port of a [`StepEvent::Port`]. A launch that has a [`Launch::port_chooser`] waits for it.
    Port(Option<u16>),
    /// An action of a later release. The host does nothing, and answers the order's query.
    #[serde(other)]
    Unknown,
}
open_enum!(Action);

/// See [`Action::Resume`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Resume {
    /// Distinguishes the answer from the answers to earlier orders.
    pub round: u32,
    /// The launch, in case the ledger lacks the attempt. Without it, the host then reports the attempt as lost.
    pub launch: Option<Arc<Launch>>,
}

/// See [`Action::Limit`].
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct TimeLimit {
    /// When the tasks get `SIGALRM`.
    pub expiration: Timestamp,
    /// How much later they are killed.
    pub kill_timeout: Duration,
}

/// A series of orders that must not be done twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Series {
    /// The writes of this rank's output to the shared files.
    Output(Rank),
    /// The input from one writer.
    Input(u64),
    /// The ends of PMI barriers.
    Barrier,
    /// The answers to the task at this position among those of its node.
    Name(u32),
}

/// The limits of a job's cgroup, besides the cores and GPUs of R.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Containment {
    /// Why it has one.
    pub rule: Rule,
    /// The memory that it was given on each node, or [`Self::ALL_MEMORY`].
    pub memory: ferroflux_resource::MemorySizes,
    /// The bytes that it may use for each core, where it was given none.
    pub memory_per_core: Option<u64>,
}

impl Containment {
    /// Stands for the memory of a node that the job holds as a whole.
    pub const ALL_MEMORY: u64 = u64::MAX;
}

/// Why a job is contained.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Rule {
    /// It is the owner's, and asks for memory.
    Asked,
    /// It is the owner's, and the site says so.
    Required,
    /// It is a guest's.
    Guest {
        /// The path of `flux-imp`.
        imp: String,
    },
}

/// Everything that a host needs to start its share of a step.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(remote = "Self")]
pub struct Launch {
    /// The signed request, which holds the environment.
    pub signed: Bytes,
    /// The jobspec with its defaults and updates, in place of the one in `signed`.
    pub jobspec: Option<Bytes>,
    /// How the job is contained, if it is.
    pub containment: Option<Box<Containment>>,
    /// The step's R.
    pub resources: Bytes,
    /// A program to run once on each node in place of the built-in shell.
    pub job_shell: Option<String>,
    /// Whether an earlier attempt may have written to the output files, so that they must not be emptied.
    pub appends_output: bool,
    /// For a job on several nodes, the rank that reserves the job's port. A job on one node needs no messages for that.
    pub port_chooser: Option<Rank>,
}
extensible!(Launch { signed, jobspec, containment, resources, job_shell; 1 => appends_output, 2 => port_chooser });

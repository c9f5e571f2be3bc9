// SPDX-License-Identifier: MPL-2.0
//! Internal: what the execution service, the relays and the shell hosts of one instance say to each other.
//!
//! [`Order`]s go from rank 0 down the tree to the hosts, and [`Notice`]s come back up. Each link keeps its messages in
//! order. The encoding is binary. A host can outlive its broker's version, so any change needs a new [`PROTOCOL`].
//!
//! In a resumable instance hosts outlive their brokers, and whatever is on its way when a link breaks is lost. The
//! relays remember nothing that matters. A host comes back with [`News::Here`], and the execution service has it
//! [`Resume`] each of its jobs, which makes it say again all that may have been lost.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use ferroflux_format::{Idset, JobId, Rank, Timestamp};
use serde::{Deserialize, Serialize};

use crate::job::WaitStatus;
use crate::{Empty, Raw, empty_body, rpc};

/// The version of what a host and its broker say to each other.
pub const PROTOCOL: u32 = 2;

/// Implements [`Body`](crate::Body) with a compact binary encoding.
macro_rules! binary_body {
    ($($body:ty),+) => {$(
        impl $crate::Body for $body {
            fn encode(&self) -> Option<$crate::Bytes> {
                let bytes = postcard::to_extend(self, Vec::with_capacity(256));
                Some(bytes.expect("binary payloads have only sequences of known length").into())
            }

            fn decode(payload: Option<$crate::Bytes>) -> Result<Self, $crate::Error> {
                postcard::from_bytes(&payload.unwrap_or_default())
                    .map_err(|error| $crate::Error::protocol(format_args!("bad payload: {error}")))
            }
        }
    )+};
}
pub(super) use binary_body;

/// A set of tasks that start together: those of a job's jobspec, or some that were added to it later.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct StepId {
    /// The job.
    pub job: JobId,
    /// 0 for the tasks of the jobspec.
    pub number: u32,
}

impl StepId {
    /// In place of a step, for what is about whole nodes.
    pub const NODE: StepId = StepId { job: JobId(u64::MAX), number: u32::MAX };

    /// The tasks of a job's jobspec.
    pub fn main(job: JobId) -> StepId {
        StepId { job, number: 0 }
    }

    /// Whether these are the tasks of the jobspec.
    pub fn is_main(self) -> bool {
        self.number == 0
    }
}

/// Names an unbroken memory of what a node has launched. A host that exits cleanly leaves it to the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Incarnation(pub u64);

/// The name of a job's guest namespace in the KVS (RFC 16).
pub fn guest_namespace(job: JobId) -> String {
    format!("job-{}", job.0)
}

/// One of a task's output streams.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Stream {
    /// Standard output.
    Stdout,
    /// Standard error.
    Stderr,
}

impl Stream {
    /// Both, in the order of their numbers as `usize`.
    pub const BOTH: [Stream; 2] = [Stream::Stdout, Stream::Stderr];

    /// Its name in RFC 24.
    pub fn name(self) -> &'static str {
        ["stdout", "stderr"][self as usize]
    }
}

/// A task that was started.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Task {
    /// Its rank among the tasks.
    pub rank: u32,
    /// The broker on whose node it runs.
    pub broker: Rank,
    /// Its process id.
    pub pid: u32,
    /// How it ended, once it has.
    pub status: Option<WaitStatus>,
}

/// Something for the hosts of some ranks to do.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Order {
    /// The tasks that it is about.
    pub step: StepId,
    /// The broker ranks that it is for.
    pub ranks: Idset,
    /// If set, each host contributes to [`Phase::Answer`] with this number once it has done the action.
    pub query: Option<u32>,
    /// What to do.
    pub action: Action,
}

/// What an [`Order`] asks for.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Action {
    /// Start the tasks, unless they are started. The host contributes to [`Phase::Started`] and [`Phase::Finished`].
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
    /// The output that was sent before a [`News::WantCredit`] has been stored.
    Credit,
    /// Every task has entered the PMI barrier, and these are the pairs that they put.
    LeaveBarrier(Arc<[(String, String)]>),
    /// The answer to a [`News::Name`].
    Named {
        /// The task's position among those of its node.
        local_id: u32,
        /// The port, or a PMI error code.
        result: Result<String, i32>,
    },
    /// Answer with the tasks.
    ListTasks,
    /// Kill the tasks, and drop what they have written. The step is never launched again.
    Abandon,
    /// The answer to [`News::Here`]. The orders before it were dropped, and each job now waits for a [`Resume`].
    Welcome(Incarnation),
    /// Say again all that may have been lost, and go on.
    Resume(Resume),
    /// The time limit, which the host keeps by itself while its broker is away.
    Limit(Option<TimeLimit>),
    /// The [`News::Numbered`] up to this number are stored.
    Stored(u64),
    /// The job's end is stored. Abandon what is left of it, and forget it.
    Forget,
    /// Do the action, unless one with this number or a later one of the series has been done.
    Once(Series, u64, Box<Action>),
    /// Whether output that has no credit goes to the spool. Only a host's own ledger orders this.
    Spool(bool),
}

/// See [`Action::Resume`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Resume {
    /// Tells the answer from those to earlier orders.
    pub round: u32,
    /// What to launch if the host knows nothing of the job. Without it, the job is lost then.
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

/// What a job's cgroup holds it to, besides the cores and GPUs of R.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Containment {
    /// Why it has one.
    pub rule: Rule,
    /// The memory that it was given.
    pub memory: ferroflux_resource::MemorySizes,
    /// The bytes that it may use for each core, where it was given none.
    pub memory_per_core: Option<u64>,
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

/// All that a host needs to start its share of a step.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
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
}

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
    /// The seconds that the other tasks may run on after the first has exited.
    pub exit_timeout: Option<f64>,
    /// Whether a task's failure ends the others.
    pub exit_on_error: bool,
    /// A signal, and how many seconds before the time limit to send it.
    pub warning: Option<(i32, f64)>,
}

/// Where a stream goes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Sink {
    /// To the job's output in the KVS.
    #[default]
    Kvs,
    /// To one file, which the first of several nodes writes.
    SharedFile,
    /// To files that each node writes for itself.
    LocalFiles,
    /// To the execution eventlog, since it is the output of a job shell.
    ExecLog,
}

/// A piece of a task's output.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Output {
    /// The stream.
    pub stream: Stream,
    /// The task's rank.
    pub task: u32,
    /// The bytes.
    pub data: Bytes,
}

/// Puts the rank of its task in front of each line of output.
#[derive(Debug, Default)]
pub struct Labeller {
    /// The streams of tasks that are in the middle of a line.
    in_line: HashSet<(u32, Stream)>,
}

impl Labeller {
    /// The next piece of output, with its labels.
    pub fn label(&mut self, output: &Output) -> Bytes {
        let (writer, label) = ((output.task, output.stream), format!("{}: ", output.task));
        let mut labelled = Vec::with_capacity(output.data.len() + label.len());
        let mut in_line = self.in_line.remove(&writer);
        for line in output.data.split_inclusive(|&byte| byte == b'\n') {
            labelled.extend_from_slice(if in_line { b"" } else { label.as_bytes() });
            labelled.extend_from_slice(line);
            in_line = !line.ends_with(b"\n");
        }
        self.in_line.extend(in_line.then_some(writer));
        labelled.into()
    }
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

/// A batch of orders, for a relay or a host.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Orders(pub Vec<Order>);

/// A batch of notices, for the relay above or the execution service.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Notices(pub Vec<Notice>);

empty_body! {
    /// Asks a child's relay for nothing. The request fails when the child is lost.
    WatchRelay,
    /// The execution service asks the relay of rank 0 for notices, which it holds while nobody does.
    FollowNotices,
    /// Ends that stream.
    PauseNotices,
    /// Takes the last [`Deposit`].
    Withdraw,
}

/// A host asks its broker's relay for orders. At the stream's orderly end it ends its tasks and exits. After any other,
/// a host with an incarnation waits for the next broker.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct FollowOrders {
    /// Its memory, in a resumable instance.
    pub incarnation: Option<Incarnation>,
    /// The jobs that it knows of.
    pub jobs: Vec<JobId>,
}

/// What an execution service that stops leaves with the relay, which lives as long as the tasks do, for its successor.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Deposit(pub Bytes);

/// What a host is told of its broker: the argument of `flux shell-host`, as JSON.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HostSettings {
    /// The broker's rank.
    pub rank: Rank,
    /// The directory in which jobs get theirs.
    pub rundir: PathBuf,
    /// The ids of the jobs that the instance is nested in, each after a slash.
    pub jobid_path: String,
    /// The job that the instance runs as.
    pub enclosing_job: Option<JobId>,
    /// How deeply the instance is nested.
    pub instance_level: u32,
    /// Whether the host outlives its broker.
    pub is_resumable: bool,
}

impl HostSettings {
    /// The subcommand of `flux` that is a host.
    pub const COMMAND: &str = "shell-host";
    /// The argument, followed by a dead host's process id, that makes it end what that host left running.
    pub const SWEEP: &str = "--sweep";
}

binary_body!(Orders, Notices, Deposit, FollowOrders);
rpc!(Orders => none, "shell-relay.orders");
rpc!(Notices => none, "shell-relay.notices");
rpc!(WatchRelay => Empty, "shell-relay.watch");
rpc!(FollowOrders => stream Orders, "shell-relay.follow-orders");
rpc!(FollowNotices => stream Notices, "shell-relay.follow-notices");
rpc!(PauseNotices => none, "shell-relay.pause-notices");
rpc!(Withdraw => Raw, "shell-relay.withdraw");
rpc!(Deposit => none, "shell-relay.deposit");

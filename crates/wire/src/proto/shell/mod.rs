// SPDX-License-Identifier: MPL-2.0
//! Internal: what the execution service, the relays and the shell hosts of one instance say to each other.
//!
//! [`Order`]s go from rank 0 down the tree to the hosts, and [`Notice`]s come back up. Each link keeps its messages in
//! order. The encoding is binary. A host can outlive its broker's version, so any change needs a new [`PROTOCOL`],
//! except a new variant at the end of [`News`], which an earlier host merely never sends.
//!
//! In a resumable instance hosts outlive their brokers, and whatever is on its way when a link breaks is lost. The
//! relays remember nothing that matters. A host comes back with [`News::Here`], and the execution service has it
//! [`Resume`] each of its jobs, which makes it say again all that may have been lost.

mod notice;
mod order;
mod output;

use std::path::PathBuf;

use bytes::Bytes;
use ferroflux_format::{JobId, Rank};
use serde::{Deserialize, Serialize};

pub use self::notice::*;
pub use self::order::*;
pub use self::output::*;
use crate::body::binary_body;
use crate::{Empty, Raw, empty_body, rpc};
use ferroflux_job::WaitStatus;

/// The version of what a host and its broker say to each other.
pub const PROTOCOL: u32 = 2;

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

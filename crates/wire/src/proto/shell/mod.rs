// SPDX-License-Identifier: MPL-2.0
//! Internal: the host protocol, which the execution service, the relays and the shell hosts of one instance speak.
//!
//! [`Order`]s go from rank 0 down the tree to the hosts, and [`Notice`]s come back up. Each link keeps its messages in
//! order. `encoding.rs` describes the encoding, and how to add to it.
//!
//! In a resumable instance hosts outlive their brokers, and messages in transit are lost when a link breaks. The relays
//! keep no state that must survive. A host comes back with [`StepEvent::Here`], and the execution service sends a [`Resume`]
//! for each of its attempts. The host then repeats every notice that may have been lost.

mod encoding;
mod notice;
mod order;
mod output;
#[cfg(test)]
mod tests;

use std::fmt;
use std::path::PathBuf;

use bytes::Bytes;
use ferroflux_format::{JobId, Rank};
use ferroflux_job::{AttemptId, Usage, WaitStatus};
use serde::{Deserialize, Serialize};

use self::encoding::{extensible, framed_body};
pub use self::notice::*;
pub use self::order::*;
pub use self::output::*;
use crate::body::binary_body;
use crate::{Empty, Raw, empty_body, rpc};

/// The versions of the host protocol that this release speaks.
pub const PROTOCOL: VersionRange = VersionRange { oldest: 3, newest: 3 };

/// A range of protocol versions, with both ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct VersionRange {
    /// The first version.
    pub oldest: u32,
    /// The last version.
    pub newest: u32,
}

impl VersionRange {
    /// Whether the two have a version in common.
    pub fn overlaps(self, other: VersionRange) -> bool {
        self.oldest <= other.newest && other.oldest <= self.newest
    }
}

impl fmt::Display for VersionRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.oldest == self.newest {
            self.newest.fmt(f)
        } else {
            write!(f, "{} to {}", self.oldest, self.newest)
        }
    }
}

/// A set of tasks that start together: those of the jobspec, or some that were added to a running attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct StepId {
    /// The attempt that the tasks belong to.
    pub attempt: AttemptId,
    /// 0 for the tasks of the jobspec.
    pub number: u32,
}

impl StepId {
    /// Used in place of a step by messages that are about a whole node.
    pub const NODE: StepId = StepId {
        attempt: AttemptId::first(JobId(u64::MAX)),
        number: u32::MAX,
    };

    /// The tasks of the jobspec.
    pub const fn main(attempt: AttemptId) -> StepId {
        StepId { attempt, number: 0 }
    }

    /// Whether these are the tasks of the jobspec.
    pub fn is_main(self) -> bool {
        self.number == 0
    }

    /// The job that the tasks belong to.
    pub fn job(self) -> JobId {
        self.attempt.job
    }
}

/// The random id of a host's ledger, which records every launch on its node. A host that exits cleanly passes the
/// ledger and its id to the next host. So the same id proves that no launch has been forgotten.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Incarnation(pub u64);

/// The name of a job's guest namespace in the KVS (RFC 16).
pub fn guest_namespace(job: JobId) -> String {
    format!("job-{}", job.0)
}

/// A task that was started.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(remote = "Self")]
pub struct StartedTask {
    /// Its rank among the tasks.
    pub rank: u32,
    /// The broker on whose node it runs.
    pub broker: Rank,
    /// Its process id.
    pub pid: u32,
    /// How it ended, once it has.
    pub status: Option<WaitStatus>,
    /// Its use so far, with that of its child processes. The first task of a node also has any use that only the job's
    /// cgroup has counted, so the tasks of all steps add up to the attempt.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub usage: Option<Usage>,
}
extensible!(StartedTask { rank, broker, pid, status; 1 => usage });

/// A batch of orders, for a relay or a host.
#[derive(Clone, Debug, Default)]
pub struct Orders(pub Vec<Order>);

/// A batch of notices, for the relay above or the execution service.
#[derive(Clone, Debug, Default)]
pub struct Notices(pub Vec<Notice>);

empty_body! {
    /// A request that a child's relay never answers. It fails when the child is lost.
    WatchRelay,
    /// The execution service asks the relay of rank 0 for notices. The relay buffers them while nobody is asking.
    FollowNotices,
    /// Ends that stream.
    PauseNotices,
    /// Takes the last [`SaveExecState`].
    TakeExecState,
}

/// A host asks its broker's relay for orders. If the stream ends normally, the host ends its tasks and exits. If it
/// breaks, a host with an incarnation waits for the next broker.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(remote = "Self")]
pub struct FollowOrders {
    /// The versions that the host speaks.
    pub versions: VersionRange,
    /// The id of its ledger, in a resumable instance.
    pub incarnation: Option<Incarnation>,
    /// The attempts in its ledger.
    pub attempts: Vec<AttemptId>,
}
extensible!(FollowOrders {
    versions,
    incarnation,
    attempts
});

/// The state of an execution service that is stopping. The relay keeps it for the next one.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SaveExecState(pub Bytes);

/// The facts that a host needs about its broker: the argument of `flux shell-host`, as JSON.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HostSettings {
    /// The broker's rank.
    pub rank: Rank,
    /// The directory in which the jobs' directories are made.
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
    /// The option, followed by a dead host's process id, that kills the processes which that host left running.
    pub const SWEEP: &str = "--sweep";
}

framed_body!(Orders, Notices);
binary_body!(SaveExecState, FollowOrders);
rpc!(Orders => none, "shell-relay.orders");
rpc!(Notices => none, "shell-relay.notices");
rpc!(WatchRelay => Empty, "shell-relay.watch");
rpc!(FollowOrders => stream Orders, "shell-relay.follow-orders");
rpc!(FollowNotices => stream Notices, "shell-relay.follow-notices");
rpc!(PauseNotices => none, "shell-relay.pause-notices");
rpc!(TakeExecState => Raw, "shell-relay.withdraw");
rpc!(SaveExecState => none, "shell-relay.deposit");

// SPDX-License-Identifier: MPL-2.0
//! The state of the queues (RFC 33), and waiting for them to empty.

use serde::{Deserialize, Serialize};

use crate::{Empty, empty_body, json_body, rpc};

empty_body! {
    /// Asks for the names of the queues.
    QueueList,
    /// Waits until no job is active.
    Drain,
    /// Waits until no job is running, and the scheduler has no request.
    Idle,
    /// Asks how many jobs wait and run.
    AllocQuery,
}

/// The answer to [`QueueList`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct QueueNames {
    /// The names; none if there is only the anonymous queue.
    pub queues: Vec<String>,
}

/// Asks for the state of one queue.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct QueueStatus {
    /// The queue; none for the anonymous one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
}

/// The answer to [`QueueStatus`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct QueueState {
    /// Whether jobs may be submitted.
    pub enable: bool,
    /// Why they may not.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub disable_reason: Option<String>,
    /// Whether jobs are given resources.
    pub start: bool,
    /// Why they are not.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stop_reason: Option<String>,
    /// Why a queue that is itself started does not schedule: `scheduler` or `parent`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub blocked: Option<String>,
    /// The queue whose resources this one shares, if it is virtual.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub parent: Option<String>,
}

/// Allows or forbids submission.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct QueueEnable {
    /// The queue; none for the anonymous one, or with `all`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// Every queue.
    #[serde(default)]
    pub all: bool,
    /// Whether to allow it.
    pub enable: bool,
    /// The reason that submitters are told. It is required to disable a queue.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// Forget the change at a restart.
    #[serde(default)]
    pub nocheckpoint: bool,
}

/// Starts or stops scheduling.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct QueueStart {
    /// The queue; none for the anonymous one, or with `all`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// Every queue.
    #[serde(default)]
    pub all: bool,
    /// Whether to start it.
    pub start: bool,
    /// Why it is stopped.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// Forget the change at a restart.
    #[serde(default)]
    pub nocheckpoint: bool,
}

/// The answer to [`Idle`].
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Idled {
    /// How many jobs are pending.
    pub pending: usize,
}

/// The answer to [`AllocQuery`].
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct AllocCounts {
    /// Jobs that may be scheduled, and that the scheduler has not been asked about.
    pub queue_length: usize,
    /// Requests that the scheduler has not answered.
    pub alloc_pending: usize,
    /// Jobs in RUN or CLEANUP.
    pub running: usize,
}

json_body!(
    QueueNames,
    QueueStatus,
    QueueState,
    QueueEnable,
    QueueStart,
    Idled,
    AllocCounts
);
rpc!(QueueList => QueueNames, "job-manager.queue-list");
rpc!(QueueStatus => QueueState, "job-manager.queue-status");
rpc!(QueueEnable => Empty, "job-manager.queue-enable");
rpc!(QueueStart => Empty, "job-manager.queue-start");
rpc!(Drain => Empty, "job-manager.drain");
rpc!(Idle => Idled, "job-manager.idle");
rpc!(AllocQuery => AllocCounts, "job-manager.alloc-query");

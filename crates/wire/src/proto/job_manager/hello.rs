// SPDX-License-Identifier: MPL-2.0
//! How a scheduler (RFC 27) and an execution service (RFC 32) introduce themselves to the job manager.

use std::sync::Arc;

use ferroflux_format::{Idset, Timestamp, UserId};
use ferroflux_resource::ResourceSet;
use serde::{Deserialize, Serialize};

use crate::{Empty, Event, empty_body, json_body, rpc};
use ferroflux_job::{AttemptId, Priority};

/// Asks which jobs hold resources. The job manager forgets any scheduler that it had.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct SchedHello {
    /// The scheduler understands [`HeldResources::free`].
    #[serde(default, rename = "partial-ok")]
    pub partial_ok: bool,
}

/// A job that holds resources.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HeldResources {
    /// The job and the attempt.
    #[serde(flatten, with = "crate::proto::id_and_attempt")]
    pub id: AttemptId,
    /// Its priority.
    pub priority: Priority,
    /// Its user.
    pub userid: UserId,
    /// When it was submitted.
    pub t_submit: Timestamp,
    /// The ranks of its R that it has given back already.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub free: Option<Idset>,
    /// Its R with the present expiration, for a scheduler in this process. Any other reads R from the KVS.
    #[serde(skip)]
    pub resources: Option<Arc<ResourceSet>>,
}

/// Says that the scheduler takes requests.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct SchedReady {
    /// Whether the number of open `sched.alloc` requests is limited.
    pub mode: ReadyMode,
    /// The limit, from 1 up, in limited mode.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub limit: Option<u32>,
    /// Ours: `sched.alloc` need carry only the job's demand, and not its whole jobspec. Such a scheduler leaves the
    /// KVS alone: the job manager writes R together with the `alloc` event.
    #[serde(default, rename = "demand-only", skip_serializing_if = "std::ops::Not::not")]
    pub demand_only: bool,
}

/// How many `sched.alloc` requests may be open at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ReadyMode {
    /// Any number.
    Unlimited,
    /// [`SchedReady::limit`].
    Limited,
}

/// The answer to [`SchedReady`].
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct QueueDepth {
    /// How many jobs wait for resources.
    pub count: usize,
}

/// Names the service that runs jobs. It fails while another has jobs that it has not released.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ExecHello {
    /// The first word of its topics.
    pub service: String,
}

empty_body! {
    /// Ours: published when the job manager has started. If it was reloaded, it knows no scheduler, execution service
    /// or follower, and each introduces itself again.
    Started
}

impl Event for Started {
    const TOPIC: &'static str = "job-manager.started";
}

json_body!(SchedHello, HeldResources, SchedReady, QueueDepth, ExecHello);
rpc!(SchedHello => stream HeldResources, "job-manager.sched-hello");
rpc!(SchedReady => QueueDepth, "job-manager.sched-ready");
rpc!(ExecHello => Empty, "job-manager.exec-hello");

// SPDX-License-Identifier: MPL-2.0
//! Questions to a scheduler: can a job ever run, what is in use, and why does a job wait.

use std::collections::BTreeMap;
use std::sync::Arc;

use ferroflux_format::{Idset, JobId, Timestamp};
use ferroflux_jobspec::Demand;
use ferroflux_resource::ResourceSet;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::{Empty, empty_body, json_body, rpc};

/// Asks whether a job could run if every node were up and idle. If not, the error's text says what is short.
///
/// The answer depends only on the demand, the instance's resources and their properties.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Feasibility<J = Arc<Demand>> {
    /// The resources that the job asks for.
    pub jobspec: J,
}

/// A [`Feasibility`] check that carries the job's whole jobspec.
pub type FeasibilityWhole = Feasibility<Box<RawValue>>;

/// Ours: asks whether the nodes that are up, other than some, could run a job once they are idle.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CanRunElsewhere {
    /// The resources that the job asks for.
    pub jobspec: Arc<Demand>,
    /// The ranks to leave out.
    pub avoid: Idset,
}

/// The answer to [`CanRunElsewhere`].
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Elsewhere {
    /// Whether they could.
    pub can_run: bool,
}

empty_body! {
    /// Asks for the scheduler's view of the resources.
    ResourceStatus,
    /// Ours: asks what is in use of the pools that R does not list, such as memory and power.
    GetPoolUsage,
}

/// The answer to [`ResourceStatus`]. No set has a `scheduling` key.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ResourceView {
    /// All resources that are scheduled.
    pub all: ResourceSet,
    /// The resources that jobs hold.
    pub allocated: ResourceSet,
    /// The nodes that take no new job.
    pub down: ResourceSet,
}

/// Ours: asks why jobs wait. Reasons are worked out when asked for, so ask only for jobs that will be shown.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GetReasons {
    /// The jobs.
    pub ids: Vec<JobId>,
}

/// The answer to [`GetReasons`].
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Reasons {
    /// One for each job that waits at the scheduler, in the order of the request.
    pub jobs: Vec<Reason>,
}

/// Why one job waits. The fields are the annotations of the same names under `sched` (RFC 27).
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Reason {
    /// The job.
    pub id: JobId,
    /// A few words, such as `needs 4 cores, 1 free`.
    pub reason_pending: Arc<str>,
    /// When the job is expected to start, if it has a reservation.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub t_estimate: Option<Timestamp>,
}

/// Ours: asks in detail why a job waits. It fails with `ENOENT` if the job is not waiting at the scheduler.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Explain {
    /// The job.
    pub id: JobId,
}

/// The answer to [`Explain`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Explanation {
    /// The short reason and the estimate.
    #[serde(flatten)]
    pub reason: Reason,
    /// The policy of the job's queue.
    pub policy: String,
    /// The job's need of each type of resource.
    pub resources: Vec<Supply>,
    /// How many nodes the instance has.
    pub nodes: u64,
    /// Why nodes can't take a part of the job. A node counts for the first condition that it fails.
    pub ruled_out: Vec<RuledOut>,
    /// How many waiting jobs come first and could use the same nodes, unless private mode hides that.
    pub ahead_count: Option<u64>,
    /// The first few of them.
    pub ahead: Vec<JobId>,
}

/// How much of one type of resource a job needs, and how much is on the nodes that it may use.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Supply {
    /// The type.
    #[serde(rename = "type")]
    pub kind: String,
    /// The unit of the amounts, such as `B`, unless they count whole resources.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unit: Option<String>,
    /// The least that the job takes.
    pub needed: u64,
    /// How much is up and not in use.
    pub free: u64,
    /// How much there is.
    pub total: u64,
}

/// A condition, and how many nodes fail it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RuledOut {
    /// The reason why the nodes are of no use, such as `down or drained`.
    pub condition: String,
    /// How many they are.
    pub nodes: u64,
}

/// The answer to [`GetPoolUsage`].
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct PoolUsage {
    /// The amount that jobs hold of each pool, by its JGF id.
    pub pools: BTreeMap<String, u64>,
}

json_body!(
    PoolUsage,
    Feasibility,
    FeasibilityWhole,
    ResourceView,
    GetReasons,
    Reasons,
    Explain,
    Explanation
);
json_body!(CanRunElsewhere, Elsewhere);
rpc!(CanRunElsewhere => Elsewhere, "sched.can-run-elsewhere");
rpc!(Feasibility => Empty, "feasibility.check");
rpc!(FeasibilityWhole => Empty, "feasibility.check");
rpc!(ResourceStatus => ResourceView, "sched.resource-status");
rpc!(GetPoolUsage => PoolUsage, "sched.pool-usage");
rpc!(GetReasons => Reasons, "sched.reasons");
rpc!(Explain => Explanation, "sched.explain");

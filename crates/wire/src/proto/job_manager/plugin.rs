// SPDX-License-Identifier: MPL-2.0
//! Ours: how an outside program adds validation, priorities or dependency schemes to the job manager.
//!
//! The program offers a service, and sends [`PluginHello`]. The job manager then calls `SERVICE.validate`,
//! `SERVICE.priority` and `SERVICE.depend`, as far as the hello asked for them.

use std::sync::Arc;

use ferroflux_format::{JobId, UserId};
use ferroflux_jobspec::Dependency;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::{Empty, json_body, rpc};
use ferroflux_job::{Priority, Urgency};

/// Registers a plug-in, until it disconnects.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PluginHello {
    /// The service that it offers, which is also its name.
    pub service: String,
    /// It takes [`Validate`].
    #[serde(default)]
    pub validate: bool,
    /// It takes [`AssignPriorities`]. Only one plug-in may.
    #[serde(default)]
    pub priority: bool,
    /// The dependency schemes for which it takes [`AwaitDependency`].
    #[serde(default)]
    pub schemes: Vec<String>,
}

/// A job as a plug-in sees it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Candidate {
    /// Its id.
    pub id: JobId,
    /// Its user.
    pub userid: UserId,
    /// Its urgency.
    pub urgency: Urgency,
    /// Its jobspec, with the site's defaults and every update, and without the environment.
    pub jobspec: Arc<RawValue>,
}

/// Asks whether jobs may be submitted, or updated, to be as shown. An error refuses them all.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Validate {
    /// The jobs.
    pub jobs: Vec<Candidate>,
}

/// The answer to [`Validate`].
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Objections {
    /// The jobs that are refused, each with the reason that its user is told.
    #[serde(default)]
    pub refused: Vec<(JobId, String)>,
}

/// Asks for the priorities of jobs in the state PRIORITY, other than held and expedited ones.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AssignPriorities {
    /// The jobs.
    pub jobs: Vec<Candidate>,
}

/// The answer to [`AssignPriorities`], in which a job that is left out gets its urgency as its priority. As a request,
/// it changes the priorities of jobs that wait for resources, other than held and expedited ones.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Priorities {
    /// Each job and its priority.
    pub jobs: Vec<(JobId, Priority)>,
}

/// Is answered once a dependency is met, or fails with the reason why it never will be.
///
/// It is sent again after a restart of the plug-in or of the job manager.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AwaitDependency {
    /// The job that waits.
    pub id: JobId,
    /// Its user.
    pub userid: UserId,
    /// The dependency.
    pub dependency: Dependency,
}

json_body!(
    PluginHello,
    Validate,
    Objections,
    AssignPriorities,
    Priorities,
    AwaitDependency
);
rpc!(PluginHello => Empty, "job-manager.plugin-hello");
rpc!(Priorities => Empty, "job-manager.prioritize");
rpc!(Validate => Objections, "plugin.validate");
rpc!(AssignPriorities => Priorities, "plugin.priority");
rpc!(AwaitDependency => Empty, "plugin.depend");

// SPDX-License-Identifier: MPL-2.0
//! The JSON that `flux-imp exec` reads from its caller, and that the job shell reads from it.

use std::path::PathBuf;

use ferroflux_format::{Idset, JobId, UserId};
use ferroflux_sign::Purpose;
use serde::{Deserialize, Serialize};

use crate::cgroup::Counters;

/// The only argument that a job shell is given.
pub const SHELL_ARGUMENT: &str = "guest-shell";

/// What the instance owner asks for.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct Request {
    /// The guest's signed request.
    #[serde(rename = "J")]
    pub signed: String,
    /// The job, as the owner numbers it.
    pub job: JobId,
    /// Whether J adds tasks to a job that is running.
    #[serde(default)]
    pub adds_tasks: bool,
    /// What the job gets of this node.
    #[serde(rename = "R")]
    pub limits: Limits,
}

impl Request {
    /// What J must have been signed for.
    pub fn purpose(&self) -> Purpose {
        if self.adds_tasks { Purpose::AddTo(self.job) } else { Purpose::Job }
    }
}

/// The local R, in the kernel's terms. Where a part is absent the job has all that its owner has.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    /// Hardware threads.
    pub cpus: Option<Idset>,
    /// Bytes of memory.
    pub memory: Option<u64>,
    /// The device files of its GPUs. They are compared with those of [`crate::gpus::all`], and never opened.
    pub gpus: Option<Vec<PathBuf>>,
}

/// The standard input of the job shell.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Handover {
    /// What the IMP has checked.
    pub request: Request,
    /// Who called it.
    pub owner: UserId,
    /// An empty directory of the guest's, which is removed when the shell has gone.
    pub directory: PathBuf,
    /// The counters of the job's cgroup.
    #[serde(default)]
    pub counters: Counters,
}

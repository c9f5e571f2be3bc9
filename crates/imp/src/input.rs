// SPDX-License-Identifier: MPL-2.0
//! The JSON that `flux-imp exec` reads from its caller, and that the job shell reads from it.

use std::path::PathBuf;

use ferroflux_format::{Idset, JobId, UserId};
use ferroflux_sign::Purpose;
use serde::{Deserialize, Serialize};

use crate::cgroup::CgroupCounters;

/// The only argument that a job shell is given.
pub const SHELL_ARGUMENT: &str = "guest-shell";

/// The instance owner's request.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct ExecRequest {
    /// The guest's signed request.
    #[serde(rename = "J")]
    pub signed: String,
    /// The job, as the owner numbers it.
    pub job: JobId,
    /// Whether J adds tasks to a job that is running.
    #[serde(default)]
    pub adds_tasks: bool,
    /// The job's share of this node.
    #[serde(rename = "R")]
    pub limits: KernelLimits,
}

impl ExecRequest {
    /// The purpose that J must have been signed for.
    pub fn purpose(&self) -> Purpose {
        if self.adds_tasks {
            Purpose::AddTo(self.job)
        } else {
            Purpose::Job
        }
    }
}

/// The local R, in the kernel's terms. Where a part is absent the job has the same limit as the owner.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct KernelLimits {
    /// Hardware threads.
    pub cpus: Option<Idset>,
    /// Bytes of memory.
    pub memory: Option<u64>,
    /// The device files of its GPUs. They are compared with those of [`crate::gpus::all`], and never opened.
    pub gpus: Option<Vec<PathBuf>>,
}

/// The standard input of the job shell.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ShellInput {
    /// The request, which the IMP has checked.
    pub request: ExecRequest,
    /// The user who called the IMP.
    pub owner: UserId,
    /// An empty directory of the guest's, which is removed when the shell has gone.
    pub directory: PathBuf,
    /// The counters of the job's cgroup.
    #[serde(default)]
    pub counters: CgroupCounters,
}

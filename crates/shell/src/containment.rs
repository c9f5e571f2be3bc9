// SPDX-License-Identifier: MPL-2.0
//! A job's limits on this node, and the cgroups of the instance owner's jobs. The IMP makes those of guests.

use std::io;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering};

use ferroflux_format::{JobId, UserId};
use ferroflux_imp::cgroup::{Cgroup, CgroupCounters, Controller, OwnCgroups};
use ferroflux_imp::input::KernelLimits;
use ferroflux_jobspec::shell_options::{Affinity, Binding};
use ferroflux_resource::{Children, ResourceSet};
use ferroflux_sys::topology::gpu_files;
use ferroflux_wire::proto::shell::{Containment, Rule};

use crate::node::LocalNode;
use crate::plan::StepPlan;

static OWN_CGROUPS: LazyLock<OwnCgroups> =
    LazyLock::new(|| OwnCgroups::find(UserId(rustix::process::geteuid().as_raw())));

/// This node's part of R, in the kernel's terms. Cores that the node lacks, as made-up ones, limit nothing.
pub fn limits(node: &LocalNode, resources: &ResourceSet, containment: &Containment) -> KernelLimits {
    let rank = node.settings.rank;
    let Children { cores, gpus } = resources.children(rank).cloned().unwrap_or_default();
    // An instance that deals in whole nodes need not list what is in them.
    let is_listed = !cores.is_empty() || !gpus.is_empty();
    let memory = match containment.memory.of(rank) {
        Containment::ALL_MEMORY => None,
        // Tasks that have only a GPU still run, and count as one core.
        0 if is_listed => containment
            .memory_per_core
            .map(|bytes| bytes.saturating_mul(cores.len().max(1) as u64)),
        bytes => Some(bytes),
    };
    KernelLimits {
        cpus: node.topology.cpus(&cores).filter(|cpus| !cpus.is_empty()),
        memory: memory.filter(|bytes| *bytes > 0),
        gpus: is_listed.then(|| gpu_files(&gpus, &node.topology)),
    }
}

/// The cgroup of one of the owner's jobs.
#[derive(Debug)]
pub struct JobCgroup {
    pub cgroup: Cgroup,
    pub counters: CgroupCounters,
    /// Whether its tasks can reach only their own GPUs.
    pub hides_gpus: bool,
}

impl JobCgroup {
    /// Makes one, unless no cgroup was delegated to us.
    pub fn create(plan: &StepPlan, containment: &Containment) -> io::Result<Option<JobCgroup>> {
        static MADE: AtomicU64 = AtomicU64::new(0);
        let mut limits = limits(plan.node, &plan.resources, containment);
        if let Rule::Asked = containment.rule {
            // Such a job is held to its memory, and may still choose not to be bound.
            let binds = |affinity: &Affinity| matches!(affinity.binding, Binding::On | Binding::PerTask);
            limits
                .cpus
                .take_if(|_| !binds(&plan.options.cpu_affinity) || plan.options.cpu_affinity.dry_run);
            limits
                .gpus
                .take_if(|_| !binds(&plan.options.gpu_affinity) || plan.options.gpu_affinity.dry_run);
        }
        if OWN_CGROUPS.is_empty() {
            return Ok(None);
        }
        let JobId(job) = plan.step.job();
        // This also keeps the attempts of one job apart.
        let serial = MADE.fetch_add(1, Ordering::Relaxed);
        let cgroup = OWN_CGROUPS.create(&format!("{}{job}.{serial}", prefix(std::process::id())), &limits)?;
        let hides_gpus = limits.gpus.is_some() && OWN_CGROUPS.enforces(Controller::Devices);
        Ok(Some(JobCgroup {
            counters: cgroup.counters(&limits),
            cgroup,
            hides_gpus,
        }))
    }
}

fn prefix(host: u32) -> String {
    format!("flux-job.{host}.")
}

/// Destroys the cgroups of a host that has died, unless its id has gone to another process, which may be a host too.
pub fn sweep(host: u32) {
    if ferroflux_sys::signal::kill(host, 0).is_err() {
        for cgroup in OWN_CGROUPS.children(|name| name.starts_with(&prefix(host))) {
            cgroup.destroy();
        }
    }
}

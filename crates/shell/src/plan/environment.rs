// SPDX-License-Identifier: MPL-2.0
//! The variables that tasks get: the submitter's, and those that describe their job and rank.

use std::os::unix::ffi::OsStrExt;

use ferroflux_jobspec::ByteString;
use ferroflux_sys::local;
use ferroflux_sys::spawn::SpawnEnvironment;
use ferroflux_sys::topology::show_gpus;
use ferroflux_wire::proto::shell::guest_namespace;

use super::{StepPlan, TaskPlacement, UserMessages, pmix};
use crate::address::JobAddress;

/// The variables that a submitter who is itself a task, or behind a proxy, must not pass on.
const STALE: &[&str] = &[
    "FLUX_ENCLOSING_ID",
    "FLUX_JOB_FIRST_HOST",
    "FLUX_JOB_PORT",
    "FLUX_PMI_LIBRARY_PATH",
    "FLUX_PROXY_REMOTE",
    "PMI_FD",
    "PMI_RANK",
    "PMI_SIZE",
    "PMI_SPAWNED",
];

impl StepPlan<'_> {
    /// The variables of all tasks on this node, given the environment of the jobspec.
    pub(super) fn common_environment(&self, submitted: &ferroflux_jobspec::Environment) -> SpawnEnvironment {
        let mut environment = SpawnEnvironment::default();
        let is_stale = |name: &str| STALE.contains(&name) || pmix::is_server_variable(name);
        for (name, value) in submitted.iter().filter(|(name, _)| !is_stale(name.as_str())) {
            if let Some(value) = value {
                environment.add(name.to_bytes(), value.to_bytes());
            }
        }
        let (host, job, tmpdir) = (
            &self.node.settings,
            self.step.job().to_string(),
            self.tmpdir.as_os_str().as_bytes(),
        );
        self.point_at_instance(&mut environment);
        local::correct_hostname(&mut environment);
        environment.set("FLUX_JOB_ID_PATH", format!("{}/{job}", host.jobid_path));
        environment.set("FLUX_JOB_ID", job);
        environment.set("FLUX_JOB_SIZE", self.layout.taskmap.task_count().to_string());
        environment.set("FLUX_JOB_NNODES", self.resources.node_count().to_string());
        environment.set("FLUX_JOB_TMPDIR", tmpdir);
        environment.set("FLUX_TERMINUS_SESSION", "0");
        if let Some(enclosing) = host.enclosing_job {
            environment.set("FLUX_ENCLOSING_ID", enclosing.to_string());
        }
        if self.options.mpi.is_none() {
            // Open MPI names its shared memory by rank alone, so jobs on one node would use each other's.
            // Version 5 also leaves it behind in /dev/shm, and takes this name for `btl_sm_backing_directory`.
            environment.set("OMPI_MCA_btl_vader_backing_directory", tmpdir);
        }
        environment
    }

    /// Makes the submitter's `TMPDIR` work on this node. Like anything that touches a job's files, it may hang.
    pub fn prepare_tmpdir(&mut self, notes: &mut UserMessages) {
        if let Err(replaced) = local::prepare_tmpdir(&mut self.environment, self.directory.as_deref()) {
            notes.warn(format!("{}: {replaced}", self.host));
        }
    }

    /// Gives the tasks the job's first host and its port. The main step completes `address`, and others only read it.
    pub fn take_address(&mut self, address: &JobAddress, notes: &mut UserMessages) {
        if self.runs_job_shell() {
            return;
        }
        if self.step.is_main() {
            let first_rank = self.resources.ranks().ranks().next();
            if let Some(host) = first_rank.and_then(|rank| self.resources.host(rank)) {
                address.set_first_host(host);
            }
            if address.port_or_reserve().is_none() && self.position == 0 {
                notes.warn(format!(
                    "{} can't reserve a port, so FLUX_JOB_PORT is not set",
                    self.host
                ));
            }
        }
        self.first_host = address.first_host().map(str::to_owned);
        self.port = address.port();
        if let Some(host) = &self.first_host {
            self.environment.set("FLUX_JOB_FIRST_HOST", host);
        }
        if let Some(port) = self.port {
            self.environment.set("FLUX_JOB_PORT", port.to_string());
        }
    }

    /// A job shell gets the broker's own environment.
    pub(super) fn job_shell_environment(&self) -> SpawnEnvironment {
        let mut environment = SpawnEnvironment::inherited();
        self.point_at_instance(&mut environment);
        environment
    }

    fn point_at_instance(&self, environment: &mut SpawnEnvironment) {
        environment.set("FLUX_URI", &self.node.uri);
        environment.set("FLUX_KVS_NAMESPACE", guest_namespace(self.step.job()));
        environment.set("FLUX_JOB_ATTEMPT", self.step.attempt.number.to_string());
    }

    /// The whole environment of one task.
    pub(super) fn task_environment(
        &self,
        placement: &TaskPlacement,
        local_id: u32,
        hides_gpus: bool,
        notes: &mut UserMessages,
    ) -> Result<SpawnEnvironment, String> {
        let mut environment = self.environment.clone();
        for (name, value) in self.jobspec.tasks[placement.program]
            .attributes
            .environment
            .iter()
            .flat_map(|own| own.iter())
        {
            match value {
                Some(value) => environment.set(name.to_bytes(), value.to_bytes()),
                None => environment.remove(name.to_bytes()),
            }
        }
        environment.set("FLUX_TASK_RANK", placement.rank.to_string());
        environment.set("FLUX_TASK_LOCAL_ID", local_id.to_string());
        environment.set("FLUX_TASK_NCORES", placement.core_count().to_string());
        self.add_pmi_variables(placement.rank, &mut environment, notes);
        self.add_pmix_rank(placement.rank, &mut environment);
        let affinity = &self.options.gpu_affinity;
        let gpus = self.assigned(affinity, |children| &children.gpus, placement, local_id);
        if let Some(gpus) = gpus.map_err(|why| format!("gpu-affinity: {why}"))? {
            if !affinity.dry_run {
                let contained_to = hides_gpus.then_some(&self.children.gpus);
                show_gpus(&gpus, contained_to, &self.node.topology, &mut environment);
            }
            if affinity.verbose {
                notes.inform(format!("gpu-affinity: task {}: gpus: {gpus}", placement.rank));
            }
        }
        let tags = self.tags(placement.rank, local_id);
        for (name, template) in &self.options.env_expand {
            environment.set(ByteString::decode(name), tags.expand(template));
        }
        if environment.get("TMPDIR") != self.environment.get("TMPDIR")
            && let Err(replaced) = local::prepare_tmpdir(&mut environment, self.directory.as_deref())
        {
            notes.warn(format!("{}: {replaced}", self.host));
        }
        Ok(environment)
    }
}

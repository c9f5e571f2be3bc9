// SPDX-License-Identifier: MPL-2.0
//! The setup of PMI (RFC 13) for a step: the tasks' variables, the C libraries, and the server's view of the step.

use std::os::fd::RawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use ferroflux_format::Taskmap;
use ferroflux_jobspec::Task;
use ferroflux_jobspec::shell_options::Pmi;
use ferroflux_pmi::{KeyScope, Server, ServerConfig, mapping};
use ferroflux_sys::spawn::SpawnEnvironment;

use super::{StepPlan, UserMessages};

/// The number of a task's PMI socket. Shell scripts use those below 10 for their own redirections.
pub const PMI_FD: RawFd = 18;

/// The inputs of a PMI server. Most steps never speak PMI, so the server is made only for the first request.
pub struct PmiPlan {
    config: ServerConfig,
    /// Unless `pmi-simple.nomap` is set.
    taskmap: Option<Taskmap>,
    instance_level: u32,
    interface_hint: Option<String>,
}

impl PmiPlan {
    /// The keys under `flux.` are for a broker that starts as this job.
    pub fn server(&self) -> Server {
        let mut server = Server::new(self.config.clone());
        if let Some(taskmap) = &self.taskmap {
            server.preset(mapping::KEY, &taskmap.to_pmi());
            server.preset("flux.taskmap", &format!(r#"{{"version":1,"map":{taskmap}}}"#));
        }
        server.preset("flux.instance-level", &(self.instance_level + 1).to_string());
        if let Some(hint) = &self.interface_hint {
            server.preset("flux.tbon-interface-hint", hint);
        }
        server
    }
}

/// Whether a task is a command of `flux` that reads the preset keys. The broker of flux-core learns its level from one.
fn is_pmi_command(task: &Task) -> bool {
    let [program, subcommand, ..] = &task.command[..] else {
        return false;
    };
    program.as_str().rsplit('/').next() == Some("flux") && ["broker", "start", "pmi"].contains(&subcommand.as_str())
}

impl StepPlan<'_> {
    /// Whether the tasks get the variables and libraries of PMI. Another job shell has a server of its own.
    fn offers_pmi(&self) -> bool {
        self.options.pmi != Pmi::Off && !self.runs_job_shell()
    }

    /// Whether the tasks get a PMI socket too.
    ///
    /// A lone task has no peers to find, and is often a script. A socket can serve only one of the MPI programs that
    /// it runs, and none whose parent has closed it. Without `PMI_FD` each program is a world of its own.
    pub fn serves_pmi(&self) -> bool {
        let is_lone_task = self.layout.taskmap.task_count() == 1
            && self.options.pmi == Pmi::Auto
            && !self.jobspec.tasks.iter().any(is_pmi_command);
        self.offers_pmi() && !is_lone_task
    }

    pub fn pmi(&self) -> Option<PmiPlan> {
        let (placements, universe_size) = (&self.layout.placements, self.layout.taskmap.task_count());
        self.serves_pmi().then(|| PmiPlan {
            config: ServerConfig {
                kvs_name: match self.step.number {
                    0 => self.step.job().to_string(),
                    number => format!("{}.{number}", self.step.job()),
                },
                universe_size,
                appnums: placements.iter().map(|placement| placement.program as u32).collect(),
                scope: if placements.len() == universe_size as usize {
                    KeyScope::Whole
                } else {
                    KeyScope::Part
                },
            },
            taskmap: (!self.options.pmi_simple.nomap.0).then(|| self.layout.taskmap.clone()),
            instance_level: self.node.settings.instance_level,
            interface_hint: self.node.interface_hint.clone(),
        })
    }

    /// Open MPI 4 loads `FLUX_PMI_LIBRARY_PATH`. Programs that were linked with Slurm's libraries find ours first.
    pub(super) fn add_pmi_variables(&self, rank: u32, environment: &mut SpawnEnvironment, notes: &mut UserMessages) {
        if !self.offers_pmi() {
            return;
        }
        if self.serves_pmi() {
            environment.set("PMI_FD", PMI_FD.to_string());
        }
        environment.set("PMI_RANK", rank.to_string());
        environment.set("PMI_SIZE", self.layout.taskmap.task_count().to_string());
        match self.pmi_libraries() {
            Ok(directory) => {
                let library = directory.join(ferroflux_libpmi::LIBPMI);
                environment.set("FLUX_PMI_LIBRARY_PATH", library.as_os_str().as_bytes());
                let others = environment.get("LD_LIBRARY_PATH").filter(|others| !others.is_empty());
                let search_path: Vec<_> = [directory.as_os_str().as_bytes()].into_iter().chain(others).collect();
                environment.set("LD_LIBRARY_PATH", search_path.join(&b':'));
            }
            Err(why) => notes.warn(format!(
                "pmi: {} has no libpmi.so, which Open MPI needs: {why}",
                self.host
            )),
        }
    }

    /// The directory of the C libraries, which are written for the first task that may need them.
    fn pmi_libraries(&self) -> Result<&Path, String> {
        if let Some(directory) = self.node.pmi_libraries.get() {
            return Ok(directory);
        }
        let directory = crate::pmi_libraries::install(&self.node.settings)?;
        Ok(self.node.pmi_libraries.get_or_init(|| directory))
    }
}

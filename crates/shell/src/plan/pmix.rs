// SPDX-License-Identifier: MPL-2.0
//! The setup of PMIx for a step: the tasks' variables, and the server's view of the step.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::num::NonZero;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::thread;

use ferroflux_format::jobid::Encoding;
use ferroflux_format::{Hostlist, Taskmap};
use ferroflux_jobspec::ByteString;
use ferroflux_jobspec::shell_options::Pmi;
use ferroflux_pmix::server::{Job, Node, SERVER_NAMESPACE};
use ferroflux_sys::spawn::{SpawnEnvironment, describe};

use super::{StepPlan, UserMessages};
use crate::pmix::PmixListener;

/// A client takes the server's address from the newest of these that it knows, and speaks that version's encoding.
const ADDRESS_VARIABLES: [&str; 4] = [
    "PMIX_SERVER_URI41",
    "PMIX_SERVER_URI4",
    "PMIX_SERVER_URI3",
    "PMIX_SERVER_URI21",
];

/// Open MPI 4 prefers PMIx, with a priority of 100, once it finds its variables. Its PMIx may be built in, so that the
/// node has no libpmix for a server. This keeps it on PMI-1, which needs nothing. Open MPI 5 ignores it.
const OPEN_MPI_4_PRIORITY: (&str, &str) = ("OMPI_MCA_pmix_flux_priority", "101");

/// Whether a PMIx server sets this variable for its clients. A submitter's would lead a job's tasks to the wrong server.
/// Settings of the library, such as `PMIX_MCA_*`, are not among them.
pub(super) fn is_server_variable(name: &str) -> bool {
    const NAMES: [&str; 9] = [
        "BFROP_BUFFER_TYPE",
        "GDS_MODULE",
        "HOSTNAME",
        "ID",
        "NAMESPACE",
        "PTL_MODULE",
        "RANK",
        "SECURITY_MODE",
        "VERSION",
    ];
    const PREFIXES: [&str; 4] = ["DSTORE_", "LAUNCHER_", "SERVER_", "SYSTEM_"];
    match name.strip_prefix("PMIX_") {
        Some(rest) => NAMES.contains(&rest) || PREFIXES.iter().any(|prefix| rest.starts_with(prefix)),
        None => name == OPEN_MPI_4_PRIORITY.0,
    }
}

/// The inputs of a PMIx server. Most steps never start one, so the lists that it needs are made only then.
pub struct PmixPlan {
    /// The path of `flux`.
    pub program: PathBuf,
    /// The library that `-o pmix.library` names.
    pub library: Option<PathBuf>,
    /// The server's directory, which is inside the job's.
    pub directory: PathBuf,
    namespace: String,
    taskmap: Taskmap,
    hosts: Hostlist,
    position: usize,
    program_count: u32,
    appnums: Vec<u32>,
}

impl PmixPlan {
    /// Whether all tasks of the step are on this node.
    pub fn is_whole(&self) -> bool {
        self.appnums.len() == self.taskmap.task_count() as usize
    }

    /// The step as libpmix is told it, for tasks that have the effective `group`.
    pub fn job(&self, group: u32) -> Job {
        let own_host = self.hosts.get(self.position);
        let (mut nodes, mut own_index, mut tasks_on_host) = (Vec::new(), 0, 0);
        let mut seen = BTreeSet::new();
        for (position, host) in self.hosts.iter().enumerate() {
            let name = node_name(&host, position, seen.insert(host.clone()));
            let ranks: Vec<u32> = self.taskmap.tasks_on(position as u32).iter().collect();
            if position == self.position {
                own_index = nodes.len();
            }
            if Some(host) == own_host {
                tasks_on_host += ranks.len();
            }
            if !ranks.is_empty() {
                nodes.push(Node { name, ranks });
            }
        }
        Job {
            namespace: self.namespace.clone(),
            nodes,
            own_index,
            program_count: self.program_count,
            appnums: self.appnums.clone(),
            group,
            is_oversubscribed: tasks_on_host > thread::available_parallelism().map_or(1, NonZero::get),
        }
    }
}

/// The name of the node at `position`. Each broker is a node, and libpmix tells nodes apart by name, up to the first
/// dot. So only the first broker of a host has the host's name.
fn node_name(host: &str, position: usize, is_first_on_host: bool) -> String {
    if is_first_on_host {
        host.to_owned()
    } else {
        format!("{}_{position}", host.replace('.', "_"))
    }
}

impl StepPlan<'_> {
    /// Whether the tasks are offered PMIx. One task has no peers to find, and brokers are served better by PMI-1.
    pub fn serves_pmix(&self) -> bool {
        let is_wanted = match self.options.pmi {
            Pmi::Auto | Pmi::Simple => !self.jobspec.tasks.iter().all(|task| task.is_broker()),
            Pmi::Pmix => true,
            Pmi::Off => false,
        };
        self.layout.taskmap.task_count() > 1
            && is_wanted
            && !self.layout.placements.is_empty()
            && !self.runs_job_shell()
    }

    /// Opens the port for PMIx clients, and adds the variables that lead all tasks to it.
    pub fn offer_pmix(&mut self, notes: &mut UserMessages) -> Option<(PmixPlan, PmixListener)> {
        if !self.serves_pmix() {
            return None;
        }
        let plan = self.pmix_plan();
        let environment = &mut self.environment;
        environment.add("PMIX_NAMESPACE", &plan.namespace);
        if self.options.pmi != Pmi::Pmix {
            environment.add(OPEN_MPI_4_PRIORITY.0, OPEN_MPI_4_PRIORITY.1);
        }
        let (address, listener) = match PmixListener::bind().and_then(|listener| Ok((listener.address()?, listener))) {
            Ok(bound) => bound,
            Err(error) => {
                // Other programs can still run. A client that has a namespace but no rank fails, as it should.
                let (host, why) = (&self.host, describe(&error));
                notes.warn(format!(
                    "pmix: {host} can't listen on 127.0.0.1, which Open MPI 5 needs: {why}"
                ));
                return None;
            }
        };
        let uri = format!("{SERVER_NAMESPACE}.0;tcp4://{address}");
        for name in ADDRESS_VARIABLES {
            environment.add(name, &uri);
        }
        let is_first_on_host = plan.hosts.position(&self.host) == Some(self.position);
        environment.add("PMIX_HOSTNAME", node_name(&self.host, self.position, is_first_on_host));
        environment.add("PMIX_SECURITY_MODE", "native");
        // Every version has this store, and it needs no other variable. The server's version is not known yet.
        environment.add("PMIX_GDS_MODULE", "hash");
        Some((plan, listener))
    }

    pub(super) fn add_pmix_rank(&self, rank: u32, environment: &mut SpawnEnvironment) {
        if self.serves_pmix() && self.environment.get(ADDRESS_VARIABLES[0]).is_some() {
            environment.set("PMIX_RANK", rank.to_string());
        }
    }

    fn pmix_plan(&self) -> PmixPlan {
        let (job, step) = (self.step.job().encode(Encoding::F58Plain), self.step.number);
        // As for a program, a name without a slash is searched for.
        let locate = |name: &String| match ByteString::decode(name) {
            path if name.contains('/') => self.resolve(&path),
            name => OsStr::from_bytes(&name).into(),
        };
        PmixPlan {
            program: self.node.program.clone(),
            library: self.options.pmix.library.as_ref().map(locate),
            directory: self.tmpdir.join(format!(".pmix.{step}")),
            namespace: format!("flux.{job}.{}.{step}", self.step.attempt.number),
            taskmap: self.layout.taskmap.clone(),
            hosts: self.resources.hosts().clone(),
            position: self.position,
            program_count: self.jobspec.tasks.len() as u32,
            appnums: self.layout.placements.iter().map(|task| task.program as u32).collect(),
        }
    }
}

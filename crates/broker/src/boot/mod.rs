// SPDX-License-Identifier: MPL-2.0
//! Bootstrap (RFC 8): how a broker learns its rank, finds its neighbours, and notices that it runs as a job.

mod address;
mod configured;
mod exchange;
mod launched;
mod launcher;
mod pmix;

use std::env;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use configured::Bootstrap;
use exchange::Exchange;
use ferroflux_client::Uri;
use ferroflux_format::{Hostlist, Idset, JobId, Rank};
use ferroflux_wire::Error;
use launched::Launched;
use launcher::Launcher;
pub use pmix::{PMIX_CLIENT_COMMAND, run_pmix_client};

use crate::attributes::Attributes;
use crate::settings::{Tbon, Timing};
use crate::simulated::SimulatedSetup;
use crate::sockets::Sockets;
use crate::{COMPATIBLE_VERSION, Config, Tree};

/// A broker's position in its instance.
pub struct TreePosition {
    pub tree: Tree,
    /// The host of each rank. Ranks other than 0 get it from their parent.
    pub hosts: Arc<Hostlist>,
    pub hostname: String,
    pub enclosing_job: Option<JobId>,
    is_launched: bool,
}

impl TreePosition {
    /// Whether a launcher started all brokers at once, so that one which leaves does not come back.
    pub fn is_launched(&self) -> bool {
        self.is_launched
    }

    /// Formats ranks with their host names, for messages.
    pub fn describe(&self, ranks: &Idset) -> String {
        let hosts: Hostlist = ranks.ranks().filter_map(|rank| self.hosts.get(rank.index())).collect();
        if hosts.is_empty() {
            format!("rank {ranks}")
        } else {
            format!("{hosts} (rank {ranks})")
        }
    }
}

enum BootMethod {
    Single,
    Launched(Exchange),
    Configured(configured::ConfiguredHosts),
}

/// A broker that knows its rank.
pub struct Boot {
    pub rank: Rank,
    pub place: TreePosition,
    /// The socket of the enclosing instance.
    pub enclosing: Option<PathBuf>,
    method: BootMethod,
}

/// Learns the rank and the tree, without waiting for another broker.
pub fn begin(config: &Config, attributes: &mut Attributes, may_nest: bool) -> Result<Boot, Error> {
    attributes.set_default("hostname", ferroflux_sys::hostname());
    let hostname = attributes.get("hostname").unwrap_or_default().to_owned();
    let method = choose_method(config, attributes.get("broker.boot-method"), may_nest)?;
    let (name, rank, hosts, size) = match &method {
        BootMethod::Single => ("single", Rank::LEADER, Hostlist::from_iter([&hostname]), 1),
        BootMethod::Launched(launcher) => (launcher.method(), launcher.rank, Hostlist::new(), launcher.size),
        BootMethod::Configured(hosts) => ("config", hosts.rank_of(&hostname)?, hosts.names(), hosts.size()),
    };
    attributes.set("broker.boot-method", name);
    let tree = choose_tree(&method, size, config.table("tbon")?, attributes)?;
    let may_nest = may_nest && !matches!(method, BootMethod::Configured(_));
    let enclosing = may_nest.then(|| find_enclosing(size, attributes)).flatten();
    let (enclosing_job, enclosing) = enclosing.unzip();
    let is_launched = matches!(method, BootMethod::Launched(_));
    let place = TreePosition {
        tree,
        hosts: Arc::new(hosts),
        hostname,
        enclosing_job,
        is_launched,
    };
    describe(rank, &place.tree, attributes)?;
    Ok(Boot {
        rank,
        place,
        enclosing,
        method,
    })
}

/// Takes the rank and the tree from a simulation.
pub fn simulate(role: &SimulatedSetup, attributes: &mut Attributes) -> Result<TreePosition, Error> {
    let hostname = role.hosts.get(role.rank.index()).unwrap_or_default();
    attributes.set("hostname", &hostname);
    attributes.set("hostlist", &role.hosts);
    attributes.set("broker.boot-method", if role.is_launched { "simple" } else { "config" });
    describe(role.rank, &role.tree, attributes)?;
    let (tree, hosts, is_launched) = (role.tree.clone(), role.hosts.clone(), role.is_launched);
    Ok(TreePosition {
        tree,
        hosts,
        hostname,
        enclosing_job: None,
        is_launched,
    })
}

fn choose_method(config: &Config, named: Option<&str>, may_nest: bool) -> Result<BootMethod, Error> {
    match (named, config.optional::<Bootstrap>("bootstrap")?) {
        (Some("single"), _) => Ok(BootMethod::Single),
        (Some("config") | None, Some(table)) => Ok(table.hosts()?.map_or(BootMethod::Single, BootMethod::Configured)),
        (Some("config"), None) => Err(Error::invalid(
            "broker.boot-method is config, but there is no [bootstrap]",
        )),
        _ if !may_nest => Ok(BootMethod::Single),
        (Some("pmix"), _) => Exchange::by_pmix().map(BootMethod::Launched),
        (Some(_), _) => Exchange::by_pmi().map(BootMethod::Launched),
        (None, None) => match launcher::detect() {
            Launcher::None => Ok(BootMethod::Single),
            Launcher::Pmi => Exchange::by_pmi().map(BootMethod::Launched),
            Launcher::Pmix => Exchange::by_pmix().map(BootMethod::Launched),
            Launcher::SlurmWithoutPmi => Err(Error::invalid(
                "srun started several brokers without PMI, so they cannot find each other; use `srun --mpi=pmi2` or \
                 `--mpi=pmix`, or -Sbroker.boot-method=single for an instance in each task",
            )),
            Launcher::Unreachable => Err(Error::invalid(
                "the launcher started several brokers without PMI-1 (PMI_FD) or PMIx, so they cannot find each other; \
                 have it offer one of those, as PALS does with `--pmi=pmix`, or use MPICH's mpiexec or \
                 `srun --mpi=pmi2`; or give -Sbroker.boot-method=single for an instance in each process",
            )),
        },
    }
}

fn choose_tree(method: &BootMethod, size: u32, tbon: Tbon, attributes: &mut Attributes) -> Result<Tree, Error> {
    let default = if matches!(method, BootMethod::Configured(_)) {
        "custom"
    } else {
        "kary:32"
    };
    let topo = attributes
        .get("tbon.fanout")
        .map(|fanout| format!("kary:{fanout}"))
        .or(tbon.topo);
    attributes.set_default("tbon.topo", topo.as_deref().unwrap_or(default));
    if let Some(hint) = tbon.interface_hint {
        attributes.set_default("tbon.interface-hint", hint);
    }
    let tree = match (attributes.get("tbon.topo").unwrap_or(default), method) {
        ("custom", BootMethod::Configured(hosts)) => Tree::from_parents(hosts.parents()?),
        (name, BootMethod::Configured(hosts)) if hosts.has_parents() => {
            return Err(Error::invalid(format_args!(
                "tbon.topo is {name}, but bootstrap.hosts names parents"
            )));
        }
        ("custom", _) => Tree::named("kary:0", size),
        (name, _) => Tree::named(name, size),
    };
    tree.map_err(|error| Error::invalid(format_args!("tbon.topo: {error}")))
}

/// A broker is nested when its instance has one broker for each task of a job.
fn find_enclosing(size: u32, attributes: &mut Attributes) -> Option<(JobId, PathBuf)> {
    let job = env::var("FLUX_JOB_ID").ok().and_then(|text| text.parse::<JobId>().ok());
    let job = job.filter(|_| env::var("FLUX_JOB_SIZE").is_ok_and(|tasks| tasks == size.to_string()));
    let (job, uri) = (job?, Uri::from_env().ok()??);
    let path = env::var("FLUX_JOB_ID_PATH").unwrap_or_else(|_| format!("/{job}"));
    attributes.set("instance-level", path.matches('/').count());
    attributes.set("jobid-path", path);
    attributes.set("jobid", job);
    attributes.set("parent-uri", &uri);
    if let Ok(namespace) = env::var("FLUX_KVS_NAMESPACE") {
        attributes.set("parent-kvs-namespace", namespace);
    }
    Some((job, uri.path().into()))
}

fn describe(rank: Rank, tree: &Tree, attributes: &mut Attributes) -> Result<(), Error> {
    attributes.set("rank", rank);
    attributes.set("size", tree.size());
    attributes.set("version", COMPATIBLE_VERSION);
    attributes.set("ferroflux.version", env!("CARGO_PKG_VERSION"));
    attributes.set("broker.pid", std::process::id());
    attributes.set("broker.uuid", uuid::Uuid::new_v4());
    attributes.set("tbon.level", tree.level(rank));
    attributes.set(
        "tbon.maxlevel",
        (0..tree.size()).map(|rank| tree.level(Rank(rank))).max().unwrap_or(0),
    );
    attributes.set("tbon.descendants", tree.subtree(rank).len() - 1);
    attributes.set_default("instance-level", 0);
    attributes.set_default("jobid-path", "/");
    attributes.set_default("broker.critical-ranks", tree.critical_ranks());
    attributes.set_default("broker.quorum", tree.size());
    match attributes.number("broker.quorum") {
        quorum if (1..=tree.size()).contains(&quorum) => Ok(()),
        quorum => Err(Error::invalid(format_args!(
            "broker.quorum: expected 1 to {}, found {quorum}",
            tree.size()
        ))),
    }
}

impl Boot {
    /// On a rank that joins by configuration, a file whose path identifies the instance: its certificate.
    pub fn shared_file(&self) -> Option<&Path> {
        match &self.method {
            BootMethod::Configured(hosts) if self.rank != Rank::LEADER => hosts.certificate(),
            _ => None,
        }
    }

    /// Opens the sockets to the neighbours, if there are any. Under a launcher this waits for all brokers.
    pub fn connect(&mut self, timing: Timing, attributes: &mut Attributes) -> Result<Option<Sockets>, Error> {
        let sockets = match std::mem::replace(&mut self.method, BootMethod::Single) {
            BootMethod::Single => None,
            BootMethod::Launched(launcher) => Launched { launcher }.connect(&mut self.place, timing, attributes)?,
            BootMethod::Configured(hosts) => hosts.connect(self.rank, &self.place.tree, timing, attributes)?,
        };
        attributes.set("hostlist", &self.place.hosts);
        attributes.set_default("broker.mapping", format_args!("[[0,{},1,1]]", self.place.tree.size()));
        Ok(sockets)
    }
}

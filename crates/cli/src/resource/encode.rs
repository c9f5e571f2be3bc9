// SPDX-License-Identifier: MPL-2.0
//! `flux R encode` and `flux R parse-config`: making a resource set.

use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use ferroflux_format::{Hostlist, Idset};
use ferroflux_resource::{Children, ConfigEntry, Configured, Graph, MemorySizes, ResourceSet, Shape};
use ferroflux_service::Config;
use ferroflux_sys::inventory::{read_hwloc, read_json};
use ferroflux_sys::topology::{DiscoveryScope, discover};

use super::stream::{assign_properties, print_json};
use crate::command::Run;

/// Make a resource set
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux R encode -H 'node[0-3]' -c 0-47 -g 0-3 -p fast:0-1")]
pub struct Encode {
    /// The ranks [default: one for each host, or 0]
    #[arg(short, long, value_name = "IDSET")]
    ranks: Option<Idset>,
    /// The host of each rank [default: this host]
    #[arg(short = 'H', long, value_name = "HOSTLIST")]
    hosts: Option<Hostlist>,
    /// The cores of each rank [default: 0, unless there are GPUs]
    #[arg(short, long, value_name = "IDSET")]
    cores: Option<Idset>,
    /// The GPUs of each rank
    #[arg(short, long, value_name = "IDSET")]
    gpus: Option<Idset>,
    /// Give a property to all ranks, or to some; may be repeated
    #[arg(short, long = "property", value_name = "NAME[:RANKS]")]
    properties: Vec<String>,
    /// Take the cores and GPUs from this machine
    #[arg(short, long, conflicts_with_all = ["cores", "gpus", "xml"])]
    local: bool,
    /// Take the cores and GPUs from hwloc XML
    #[arg(short = 'f', long, value_name = "FILE", conflicts_with_all = ["cores", "gpus"])]
    xml: Option<PathBuf>,
    /// Include a graph; with --local or --xml it has the sockets, NUMA domains and memory
    #[arg(long)]
    graph: bool,
}

impl Run for Encode {
    fn run(self) -> Result<ExitCode> {
        let topology = match &self.xml {
            Some(path) => Some(read_hwloc(path)?),
            None => self.local.then(|| discover(DiscoveryScope::Given)).transpose()?,
        };
        let mut children = match &topology {
            Some(topology) => topology.children(),
            None => Children {
                cores: self.cores.unwrap_or_default(),
                gpus: self.gpus.unwrap_or_default(),
            },
        };
        if children.is_empty() {
            children.cores.insert(0);
        }
        let ranks = self
            .ranks
            .unwrap_or_else(|| Idset::below(self.hosts.as_ref().map_or(1, Hostlist::len) as u32));
        let mut resources = ResourceSet::uniform(ranks, Hostlist::new(), children)?;
        let this_host = ferroflux_sys::hostname;
        let count = resources.node_count();
        resources.set_hosts(
            self.hosts
                .unwrap_or_else(|| std::iter::repeat_n(this_host(), count).collect()),
        )?;
        assign_properties(&mut resources, &self.properties)?;
        if self.graph {
            let graph = match &topology {
                Some(topology) => Graph::cluster(
                    &resources,
                    |_| (),
                    |all, ()| topology.shape(all, topology.total_memory()),
                ),
                None => Graph::flat(&resources),
            };
            resources.scheduling = Some(Arc::new(graph.into()));
        }
        print_json(&resources)
    }
}

/// Make the resource set that a configuration describes in resource.config or resource.path
///
/// R lists only cores and GPUs, so the set has a graph if the entries give memory.
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux R parse-config /etc/flux/system/conf.d | flux R decode --short")]
pub struct ParseConfig {
    /// A TOML or JSON file, or a directory of TOML files
    path: PathBuf,
}

impl Run for ParseConfig {
    fn run(self) -> Result<ExitCode> {
        let config = Config::from_path(&self.path)?;
        let entries: Option<Vec<ConfigEntry>> = config.optional("resource.config")?;
        let (mut resources, memory) = match (entries, config.optional::<PathBuf>("resource.path")?) {
            (Some(entries), _) => {
                let configured = Configured::new(&entries)?;
                let memory = configured.memory_in(&configured.resources);
                (configured.resources, memory)
            }
            (None, Some(path)) => (read_json(&path)?, MemorySizes::default()),
            (None, None) => bail!("{} has neither resource.config nor resource.path", self.path.display()),
        };
        if let Some(path) = config.optional::<PathBuf>("resource.scheduling")? {
            resources.scheduling = Some(read_json(&path)?);
        }
        if memory != MemorySizes::default() {
            ensure!(
                resources.scheduling.is_none(),
                "resource.config gives memory beside resource.scheduling"
            );
            let graph = Graph::cluster(
                &resources,
                |rank| memory.of(rank),
                |all, &bytes| Shape::flat(all, bytes),
            );
            resources.scheduling = Some(Arc::new(graph.into()));
        }
        print_json(&resources)
    }
}

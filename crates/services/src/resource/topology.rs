// SPDX-License-Identifier: MPL-2.0
//! The `topology` service, on every rank: tells of the broker's hardware, and gathers that of the brokers below it.
//!
//! A survey is split along the tree and equal topologies are merged on the way back, so rank 0 does work for each
//! child and each kind of node.

use std::collections::BTreeMap;
use std::sync::Arc;

use ferroflux_format::{Hostlist, Idset, Rank};
use ferroflux_imp::cgroup;
use ferroflux_resource::Topology;
use ferroflux_service::{
    Access, Caller, Config, Context, Hosted, Join, Methods, Module, ModuleSpec, Ranks, Service, Setup, Tree,
};
use ferroflux_sys::topology::{DiscoveryScope, discover};
use ferroflux_wire::Error;
use ferroflux_wire::proto::module::{ConfigCheck, ConfigVerdict};
use ferroflux_wire::proto::resource::{Hardware, HardwareSurvey, LocalTopology, Surveyed, TopologyGet, UnenforcedGet};

use super::enforcement::Enforcement;
use super::settings::ResourceTable;

/// The module.
pub const MODULE: ModuleSpec = ModuleSpec {
    ranks: Ranks::All,
    ..ModuleSpec::new("topology", build)
};

pub(super) struct TopologyService {
    pub enforcement: Enforcement,
    rank: Rank,
    tree: Tree,
    hosts: Arc<Hostlist>,
    scope: DiscoveryScope,
    /// Found when it is first asked for.
    topology: Option<Arc<Topology>>,
}

fn scope_of(config: &Config) -> Result<DiscoveryScope, Error> {
    Ok(if config.table::<ResourceTable>("resource")?.norestrict {
        DiscoveryScope::Whole
    } else {
        DiscoveryScope::Given
    })
}

/// Scales the memory of each NUMA domain down, so that they have no more than `limit` bytes together.
fn within(mut topology: Topology, limit: Option<u64>) -> Topology {
    let total = topology.total_memory();
    if let Some(limit) = limit.filter(|&limit| limit < total) {
        let mut left = limit;
        for bytes in topology.memory.values_mut() {
            *bytes = (u128::from(*bytes) * u128::from(limit) / u128::from(total)) as u64;
            left -= *bytes;
        }
        // What the rounding has left over is given out too, so that a job can ask for the whole limit.
        if let Some(largest) = topology.memory.values_mut().max() {
            *largest += left;
        }
    }
    topology
}

fn build(setup: &Setup) -> Result<Box<dyn Module>, Error> {
    Ok(Hosted::boxed(TopologyService {
        enforcement: Enforcement::new(setup),
        rank: setup.rank,
        tree: setup.tree.clone(),
        hosts: setup.hosts.clone(),
        scope: scope_of(&setup.config)?,
        topology: None,
    }))
}

impl Service for TopologyService {
    fn methods(methods: &mut Methods<Self>) {
        methods.answer(Access::Anyone, |service, TopologyGet, _, _| {
            Ok(LocalTopology {
                topology: service.local()?,
            })
        });
        methods.defer(Access::Owner, Self::survey);
        // The scope decides how cores are numbered, and jobs hold cores by their numbers.
        methods.answer(Access::Owner, |service, ConfigCheck { config, .. }, _, _| {
            if scope_of(&Config::from_json(config)?)? != service.scope {
                return Err(Error::invalid(
                    "configuration: resource.norestrict: a change takes a restart of the brokers",
                ));
            }
            Ok(ConfigVerdict::default())
        });
        methods.defer(Access::Anyone, |service, UnenforcedGet, caller, cx| {
            let has_gpus = service.local().is_ok_and(|topology| !topology.gpus.is_empty());
            service
                .enforcement
                .ask(caller, service.tree.children(service.rank), has_gpus, cx);
            Ok(())
        });
    }

    fn reconfigure(&mut self, config: &Config, _: &mut Context<Self>) {
        self.enforcement.configure(config);
    }
}

impl TopologyService {
    fn local(&mut self) -> Result<Arc<Topology>, Error> {
        let found = || {
            discover(self.scope)
                .map(|topology| Arc::new(within(topology, self.memory_share())))
                .map_err(|error| Error::from(error).context("discovery"))
        };
        let topology = self.topology.clone().map_or_else(found, Ok)?;
        Ok(self.topology.insert(topology).clone())
    }

    /// This broker's part of its cgroup's memory, if the cgroup has less than the machine. Brokers on one host are
    /// taken to be in one cgroup, as the tasks of a Slurm step are, and get equal parts.
    fn memory_share(&self) -> Option<u64> {
        if self.scope == DiscoveryScope::Whole {
            return None;
        }
        let system = rustix::system::sysinfo();
        let installed = system.totalram.saturating_mul(system.mem_unit.into());
        let limit = cgroup::memory_limit().filter(|&limit| limit < installed)?;
        let host = self.hosts.get(self.rank.index()).unwrap_or_default();
        Some(limit / self.hosts.positions(&host).count().max(1) as u64)
    }

    fn survey(
        &mut self,
        request: HardwareSurvey,
        caller: &Caller<HardwareSurvey>,
        cx: &mut Context<Self>,
    ) -> Result<(), Error> {
        let mut found = Surveyed::default();
        if request.ranks.contains(self.rank.0) {
            let topology = match self.local() {
                Ok(topology) => topology,
                // Another try would fail too, and jobs would wait for this node without a word.
                Err(error) => {
                    cx.fail(error.clone());
                    return Err(error);
                }
            };
            found.add(Hardware {
                ranks: Idset::single(self.rank.0),
                topology,
            });
        }
        let mut by_child: BTreeMap<Rank, Idset> = BTreeMap::new();
        for rank in request.ranks.intersection(&Idset::below(self.tree.size())).ranks() {
            if let Some(child) = self.tree.child_toward(self.rank, rank) {
                by_child.entry(child).or_default().insert(rank.0);
            }
        }
        let join = Join::default();
        for (child, ranks) in by_child {
            cx.to(child).call(HardwareSurvey { ranks }, join.branch());
        }
        let caller = caller.clone();
        join.wait(cx, move |_, parts, cx| {
            // The ranks below a child that has failed to answer are left out.
            for hardware in parts.into_iter().flatten().flat_map(|part| part.kinds) {
                found.add(hardware);
            }
            cx.reply(&caller, found);
        });
        Ok(())
    }
}

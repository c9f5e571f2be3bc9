// SPDX-License-Identifier: MPL-2.0
//! The `topology` service, on every rank: tells of the broker's hardware, and gathers that of the brokers below it.
//!
//! A survey is split along the tree and equal topologies are merged on the way back, so rank 0 does work for each
//! child and each kind of node.

use std::collections::BTreeMap;
use std::sync::Arc;

use ferroflux_format::{Idset, Rank};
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

fn build(setup: &Setup) -> Result<Box<dyn Module>, Error> {
    Ok(Hosted::boxed(TopologyService {
        enforcement: Enforcement::new(setup),
        rank: setup.rank,
        tree: setup.tree.clone(),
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
                .map(Arc::new)
                .map_err(|error| Error::from(error).context("discovery"))
        };
        let topology = self.topology.clone().map_or_else(found, Ok)?;
        Ok(self.topology.insert(topology).clone())
    }

    fn survey(
        &mut self,
        request: HardwareSurvey,
        caller: &Caller<HardwareSurvey>,
        cx: &mut Context<Self>,
    ) -> Result<(), Error> {
        let mut found = Surveyed::default();
        if request.ranks.contains(self.rank.0) {
            found.add(Hardware {
                ranks: Idset::single(self.rank.0),
                topology: self.local()?,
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

// SPDX-License-Identifier: MPL-2.0
//! The options that narrow a listing of resources.

use std::collections::BTreeMap;
use std::str::FromStr;

use anyhow::{Result, bail};
use ferroflux_client::Client;
use ferroflux_format::hostlist::HostlistError;
use ferroflux_format::{Hostlist, Idset};
use ferroflux_jobspec::policy::Policies;
use ferroflux_resource::ResourceSet;
use ferroflux_service::Config;
use ferroflux_wire::proto::broker::ConfigGet;

/// Nodes, by rank or by name. Those that do not exist match nothing.
#[derive(Clone)]
pub enum Targets {
    Ranks(Idset),
    Hosts(Hostlist),
}

impl FromStr for Targets {
    type Err = HostlistError;

    fn from_str(text: &str) -> Result<Self, HostlistError> {
        text.parse().map(Self::Ranks).or_else(|_| text.parse().map(Self::Hosts))
    }
}

impl Targets {
    /// Those of the ranks of `resources` that are meant.
    pub fn among(&self, resources: &ResourceSet) -> Idset {
        match self {
            Self::Ranks(ranks) => resources.ranks().intersection(ranks),
            Self::Hosts(hosts) => resources.ranks_on(hosts),
        }
    }
}

#[derive(clap::Args)]
#[command(about = None, long_about = None)]
pub struct Filter {
    /// Only the nodes of these queues
    #[arg(short, long = "queue", value_name = "QUEUE,...", value_delimiter = ',')]
    pub queues: Vec<String>,
    /// Only these ranks or hosts
    #[arg(short, long, value_name = "TARGETS")]
    pub include: Option<Targets>,
}

impl Filter {
    /// The ranks of `resources` that pass.
    pub fn ranks(&self, flux: &mut Client, resources: &ResourceSet) -> Result<Idset> {
        let queues = if self.queues.is_empty() {
            NamedQueues::default()
        } else {
            NamedQueues::fetch(flux, resources)?
        };
        self.ranks_among(&queues, resources)
    }

    /// The ranks of `resources` that pass, given the queues.
    pub fn ranks_among(&self, queues: &NamedQueues, resources: &ResourceSet) -> Result<Idset> {
        let included = self
            .include
            .as_ref()
            .map_or_else(|| resources.ranks().clone(), |only| only.among(resources));
        if self.queues.is_empty() {
            return Ok(included);
        }
        let mut served = Idset::new();
        for name in &self.queues {
            match queues.0.get(name) {
                Some(queue) => served.insert_all(&queue.ranks),
                None if queues.0.is_empty() => bail!("there is no queue {name}: this instance has no named queues"),
                None => bail!("there is no queue {name}: the queues are {}", queues.names().join(", ")),
            }
        }
        Ok(included.intersection(&served))
    }
}

/// The named queues of an instance.
#[derive(Default)]
pub struct NamedQueues(pub BTreeMap<String, QueueNodes>);

pub struct QueueNodes {
    pub ranks: Idset,
    /// Whether it only shares the nodes of its parent.
    pub is_virtual: bool,
}

impl NamedQueues {
    pub fn fetch(flux: &mut Client, resources: &ResourceSet) -> Result<Self> {
        Self::new(&Config::from_json(flux.call(&ConfigGet)?)?, resources)
    }

    pub fn new(config: &Config, resources: &ResourceSet) -> Result<Self> {
        let policies = Policies::new(config.table("policy")?, config.table("queues")?)?;
        let queues = policies.named().iter().map(|(name, queue)| {
            (
                name.clone(),
                QueueNodes {
                    ranks: queue.requires.matching(resources),
                    is_virtual: queue.parent.is_some(),
                },
            )
        });
        Ok(Self(queues.collect()))
    }

    fn names(&self) -> Vec<&str> {
        self.0.keys().map(String::as_str).collect()
    }
}

// SPDX-License-Identifier: MPL-2.0
//! The inventory that the `[[resource.config]]` entries of a configuration describe.

use std::collections::BTreeMap;

use ferroflux_format::{Hostlist, Idset, Rank, size};
use rustc_hash::FxHashMap;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize};

use crate::graph::kind;
use crate::{Children, Graph, ResourceSet, SetError, Shape};

/// One entry, which adds to what earlier entries said of its hosts.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table with the key `hosts`")]
pub struct ConfigEntry {
    hosts: Hostlist,
    #[serde(default)]
    cores: Idset,
    #[serde(default)]
    gpus: Idset,
    #[serde(default, deserialize_with = "memory_size")]
    memory: Option<u64>,
    #[serde(default)]
    properties: Vec<String>,
}

fn memory_size<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<u64>, D::Error> {
    let text = String::deserialize(deserializer)?;
    match size::parse(&text).map_err(D::Error::custom)? {
        bytes if bytes >> 20 == 0 => Err(D::Error::custom(format!(
            "{text:?} is below 1M; give a unit, as in \"8G\""
        ))),
        bytes => Ok(Some(bytes)),
    }
}

/// Why entries describe no inventory.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ConfigError {
    /// There are no entries.
    #[error("resource.config has no entries")]
    Empty,
    /// The entry at this index names no host.
    #[error("resource.config[{0}]: hosts is empty")]
    NoHosts(usize),
    /// The entry at this index is not valid.
    #[error("resource.config[{0}]: {1}")]
    Entry(usize, SetError),
    /// No entry gives these hosts a core.
    #[error("resource.config gives no cores to {0}")]
    NoCores(Hostlist),
}

/// How many bytes of memory ranks have. Those that are not listed have none to allocate.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct MemorySizes(BTreeMap<u64, Idset>);

impl MemorySizes {
    /// The memory inside the nodes of a graph, where it is counted in a unit of bytes.
    pub fn of_graph(graph: &Graph) -> Self {
        let bytes = |shape: &Shape| {
            let pools = shape
                .parts()
                .iter()
                .map(|part| &part.pool)
                .filter(|pool| pool.is(kind::MEMORY));
            let sizes = pools.filter_map(|pool| pool.size.checked_mul(size::unit(pool.unit())?));
            sizes.fold(0, u64::saturating_add)
        };
        let by_shape: Vec<u64> = graph.shapes().iter().map(|shape| bytes(shape)).collect();
        let nodes = graph
            .nodes()
            .iter()
            .filter_map(|&(_, vertex)| graph.vertex(vertex).node.as_ref());
        nodes.map(|node| (node.rank, by_shape[node.shape.0 as usize])).collect()
    }

    /// The memory of one rank.
    pub fn of(&self, rank: Rank) -> u64 {
        self.0
            .iter()
            .find(|(_, ranks)| ranks.contains(rank.0))
            .map_or(0, |(&bytes, _)| bytes)
    }
}

impl FromIterator<(Rank, u64)> for MemorySizes {
    fn from_iter<I: IntoIterator<Item = (Rank, u64)>>(sizes: I) -> Self {
        let mut by_size: BTreeMap<u64, Idset> = BTreeMap::new();
        for (rank, bytes) in sizes.into_iter().filter(|&(_, bytes)| bytes > 0) {
            by_size.entry(bytes).or_default().insert(rank.0);
        }
        Self(by_size)
    }
}

/// The inventory that a list of entries describes.
#[derive(Clone, Debug)]
pub struct Configured {
    /// The hosts, ranked in the order in which they first appear, with their cores, GPUs and properties.
    pub resources: ResourceSet,
    /// The bytes of memory of each host that was given some. The last entry to give any decides.
    memory: FxHashMap<String, u64>,
}

impl Configured {
    /// The memory of the ranks of `resources`, which are these hosts in any order.
    pub fn memory_in(&self, resources: &ResourceSet) -> MemorySizes {
        resources
            .targets()
            .filter_map(|target| Some((target.rank, *self.memory.get(&target.host?)?)))
            .collect()
    }

    /// Adds the entries up.
    pub fn new(entries: &[ConfigEntry]) -> Result<Self, ConfigError> {
        let mut ranks: FxHashMap<String, Rank> = FxHashMap::default();
        let mut builder = ResourceSet::builder();
        let mut memory = FxHashMap::default();
        let mut covered = Vec::new();
        for (index, entry) in entries.iter().enumerate() {
            let children = Children {
                cores: entry.cores.clone(),
                gpus: entry.gpus.clone(),
            };
            children.check().map_err(|error| ConfigError::Entry(index, error))?;
            if entry.hosts.is_empty() {
                return Err(ConfigError::NoHosts(index));
            }
            let mut own = Idset::new();
            for host in entry.hosts.iter() {
                let next = Rank(ranks.len() as u32);
                let rank = *ranks.entry(host.clone()).or_insert(next);
                if ranks.len() > ResourceSet::MAX_RANKS {
                    return Err(ConfigError::Entry(index, SetError::TooManyRanks));
                }
                builder.add(rank, &host, &children);
                own.insert(rank.0);
                memory.extend(entry.memory.map(|bytes| (host, bytes)));
            }
            covered.push(own);
        }
        let mut resources = builder.finish();
        for (index, (entry, ranks)) in entries.iter().zip(&covered).enumerate() {
            for name in &entry.properties {
                resources
                    .add_property(name, ranks)
                    .map_err(|error| ConfigError::Entry(index, error))?;
            }
        }
        let bare = resources
            .groups()
            .iter()
            .filter(|group| group.children.cores.is_empty());
        match bare.flat_map(|group| group.ranks.ranges()).collect::<Idset>() {
            _ if resources.is_empty() => Err(ConfigError::Empty),
            bare if bare.is_empty() => Ok(Self { resources, memory }),
            bare => Err(ConfigError::NoCores(resources.hosts_of(&bare))),
        }
    }
}

// SPDX-License-Identifier: MPL-2.0
//! Which jobs get a cgroup, and how much memory they may use.

use ferroflux_format::{Rank, size};
use ferroflux_jobspec::Resource;
use ferroflux_resource::{MemorySizes, ResourceSet};
use ferroflux_service::Config;
use ferroflux_wire::proto::shell::{Containment, Rule};
use serde::{Deserialize, Deserializer, Serialize, de};
use serde_json::value::RawValue;

use super::ExecSettings;

/// The table `[exec.cgroup]`.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub(super) struct CgroupSettings {
    owner_jobs: OwnerJobs,
    #[serde(deserialize_with = "bytes")]
    memory_per_core: Option<u64>,
    /// Whether the scheduler gives every job whole nodes. It is not a key of this table.
    #[serde(skip)]
    is_node_exclusive: bool,
}

impl CgroupSettings {
    /// Reads the one setting of the scheduler that matters here.
    pub fn follow_scheduler(&mut self, config: &Config) {
        self.is_node_exclusive = self.memory_per_core.is_some() && crate::sched::is_node_exclusive(config);
    }
}

/// Which of the instance owner's jobs get a cgroup.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum OwnerJobs {
    None,
    /// Those that ask for memory.
    #[default]
    Memory,
    All,
}

fn bytes<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<u64>, D::Error> {
    size::parse(&String::deserialize(deserializer)?)
        .map(Some)
        .map_err(de::Error::custom)
}

/// The facts that a job's containment depends on, besides its resources and the configuration.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct CgroupNeeds {
    pub is_guest: bool,
    asks_for_memory: bool,
    /// Whether it holds each of its nodes as a whole. This is worked out only where `memory-per-core` is set.
    #[serde(default)]
    has_whole_nodes: bool,
}

/// Whether a request asks only for whole nodes. A slot makes its contents exclusive.
fn asks_only_for_whole_nodes(resources: &[Resource], in_exclusive: bool) -> bool {
    resources.iter().all(|vertex| {
        if vertex.kind == Resource::NODE {
            return vertex.is_whole_node(in_exclusive);
        }
        let is_exclusive = vertex.exclusive.unwrap_or(in_exclusive || vertex.is_slot());
        !vertex.with.is_empty() && asks_only_for_whole_nodes(&vertex.with, is_exclusive)
    })
}

impl CgroupNeeds {
    pub fn new(is_guest: bool, jobspec: &RawValue, settings: &ExecSettings) -> CgroupNeeds {
        #[derive(Deserialize)]
        struct Jobspec {
            resources: Vec<Resource>,
        }

        let mut needs = CgroupNeeds {
            is_guest,
            ..CgroupNeeds::default()
        };
        // A text search avoids parsing the many jobspecs that ask for no memory, unless the site limits every job.
        let text = jobspec.get();
        if (settings.cgroup.memory_per_core.is_some() || text.contains(Resource::MEMORY))
            && let Ok(Jobspec { resources }) = serde_json::from_str(text)
        {
            needs.asks_for_memory = Resource::walk(&resources).any(|vertex| vertex.kind == Resource::MEMORY);
            needs.has_whole_nodes = settings.cgroup.is_node_exclusive || asks_only_for_whole_nodes(&resources, false);
        }
        needs
    }

    /// The memory that the job has on each node. Where it has none, `memory-per-core` applies.
    fn memory(self, resources: &ResourceSet, has_default: bool) -> MemorySizes {
        let graph = resources.graph();
        let given = graph
            .filter(|_| self.asks_for_memory)
            .map(|graph| MemorySizes::of_graph(graph))
            .unwrap_or_default();
        if !has_default {
            return given;
        }
        // The R of a job that has both whole and shared nodes has a graph, which tells them apart.
        let is_whole = |rank: Rank| {
            self.has_whole_nodes
                || graph.is_some_and(|graph| graph.node(rank).is_some_and(|node| graph.vertex(node).pool.exclusive))
        };
        let on_node = |rank| match given.of(rank) {
            0 if is_whole(rank) => Containment::ALL_MEMORY,
            bytes => bytes,
        };
        resources.ranks().ranks().map(|rank| (rank, on_node(rank))).collect()
    }

    pub fn containment(self, resources: &ResourceSet, settings: &ExecSettings) -> Option<Box<Containment>> {
        let rule = match settings.cgroup.owner_jobs {
            // If `exec.imp` was removed from the configuration since the job began, the path is empty and the launch
            // fails.
            _ if self.is_guest => Rule::Guest {
                imp: settings.imp.clone().unwrap_or_default(),
            },
            OwnerJobs::All => Rule::Required,
            OwnerJobs::Memory if self.asks_for_memory => Rule::Asked,
            OwnerJobs::Memory | OwnerJobs::None => return None,
        };
        let memory_per_core = settings.cgroup.memory_per_core;
        Some(Box::new(Containment {
            rule,
            memory: self.memory(resources, memory_per_core.is_some()),
            memory_per_core,
        }))
    }
}

#[cfg(test)]
mod tests {
    use ferroflux_jobspec::shape;

    use super::*;

    #[test]
    fn whole_nodes_are_told_from_shared_ones() {
        let is_whole = |text| asks_only_for_whole_nodes(&shape::parse(text).unwrap(), false);
        assert!(
            [
                "slot=2/node",
                "node{+x}/slot/core",
                "node/slot{t,+x}/core",
                "rack/slot/node"
            ]
            .into_iter()
            .all(is_whole)
        );
        assert!(
            ![
                "slot/core",
                "node/slot/core",
                "slot/node{-x}/core",
                "[slot{a}/node;slot{b}/core]"
            ]
            .into_iter()
            .any(is_whole)
        );
    }
}

// SPDX-License-Identifier: MPL-2.0
//! Which jobs get a cgroup, and how much memory they may use.

use ferroflux_format::size;
use ferroflux_jobspec::Resource;
use ferroflux_resource::{MemorySizes, ResourceSet};
use ferroflux_wire::proto::shell::{Containment, Rule};
use serde::{Deserialize, Deserializer, Serialize, de};
use serde_json::value::RawValue;

use super::Settings;

/// The table `[exec.cgroup]`.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub(super) struct CgroupSettings {
    owner_jobs: OwnerJobs,
    #[serde(deserialize_with = "bytes")]
    memory_per_core: Option<u64>,
}

/// Which of the instance owner's jobs get one.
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
    size::parse(&String::deserialize(deserializer)?).map(Some).map_err(de::Error::custom)
}

/// What a job's containment depends on, besides its resources and the configuration.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Claim {
    pub is_guests: bool,
    asks_for_memory: bool,
}

impl Claim {
    pub fn new(is_guests: bool, jobspec: &RawValue) -> Claim {
        #[derive(Deserialize)]
        struct Jobspec {
            resources: Vec<Resource>,
        }

        let asks = |Jobspec { resources }| Resource::walk(&resources).any(|vertex| vertex.kind == Resource::MEMORY);
        // Few jobspecs have the word, and the others are not parsed.
        let text = jobspec.get();
        Claim {
            is_guests,
            asks_for_memory: text.contains(Resource::MEMORY) && serde_json::from_str(text).is_ok_and(asks),
        }
    }

    pub fn containment(self, resources: &ResourceSet, settings: &Settings) -> Option<Box<Containment>> {
        let rule = match settings.cgroup.owner_jobs {
            // If the IMP has left the configuration since the job began, the empty path fails to run.
            _ if self.is_guests => Rule::Guest { imp: settings.imp.clone().unwrap_or_default() },
            OwnerJobs::All => Rule::Required,
            OwnerJobs::Memory if self.asks_for_memory => Rule::Asked,
            OwnerJobs::Memory | OwnerJobs::None => return None,
        };
        let memory = resources.graph().filter(|_| self.asks_for_memory).map(|graph| MemorySizes::of_graph(graph));
        let memory_per_core = settings.cgroup.memory_per_core.filter(|_| !self.asks_for_memory);
        Some(Box::new(Containment { rule, memory: memory.unwrap_or_default(), memory_per_core }))
    }
}

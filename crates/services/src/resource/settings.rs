// SPDX-License-Identifier: MPL-2.0
//! The `[resource]` and `[fake-resources]` tables of the configuration.

use std::num::NonZeroU32;
use std::path::PathBuf;
use std::time::Duration;

use ferroflux_format::duration::Fsd;
use ferroflux_format::{Idset, json};
use ferroflux_resource::verify::{Policy, VerifyMode};
use ferroflux_resource::{ConfigEntry, Configured};
use ferroflux_service::Config;
use ferroflux_wire::{Error, Json};
use serde::de::Error as _;
use serde::{Deserialize, Deserializer};

use super::inventory::InstanceInventory;

/// The module's argument that means the same as `resource.noverify`.
pub const NOVERIFY: &str = "noverify";
/// The module's argument that has every rank of the inventory count as online, whether it has a broker or not.
pub const FORCE_UP: &str = "monitor-force-up";

/// The service's configuration and arguments.
#[derive(Clone, Debug, PartialEq)]
pub struct ResourceSettings {
    pub table: ResourceTable,
    pub fake: Option<FakeTable>,
    /// Whether the brokers were listed under `[bootstrap]`, so that one that is lost may come back.
    pub listed_brokers: bool,
    pub arguments: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case", expecting = "a table")]
pub struct ResourceTable {
    /// An R file.
    pub path: Option<PathBuf>,
    pub config: Option<Vec<ConfigEntry>>,
    /// A JSON file that becomes the `scheduling` key of R.
    pub scheduling: Option<PathBuf>,
    pub exclude: String,
    pub norestrict: bool,
    noverify: bool,
    #[serde(deserialize_with = "verification")]
    verify: Option<Policy>,
    /// Whether a nested instance sets aside the R of its job.
    pub rediscover: bool,
    pub journal_max: usize,
    /// How long events stay in the KVS.
    pub history: Fsd,
}

impl Default for ResourceTable {
    fn default() -> Self {
        Self {
            path: None,
            config: None,
            scheduling: None,
            exclude: String::new(),
            norestrict: false,
            noverify: false,
            verify: None,
            rediscover: false,
            journal_max: 100_000,
            history: Fsd(Duration::from_hours(90 * 24)),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(
    deny_unknown_fields,
    rename_all = "kebab-case",
    expecting = "a table with the key `nnodes`"
)]
pub struct FakeTable {
    pub nnodes: NonZeroU32,
    pub cores_per_node: Option<NonZeroU32>,
    pub gpus_per_node: Option<u32>,
    pub host_prefix: Option<String>,
    pub hwloc_xml_path: Option<PathBuf>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a boolean or a table of modes")]
struct VerifyTable {
    default: Option<VerifyMode>,
    hostname: Option<VerifyMode>,
    core: Option<VerifyMode>,
    gpu: Option<VerifyMode>,
    memory: Option<VerifyMode>,
}

fn verification<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Policy>, D::Error> {
    let table: VerifyTable = match Json::deserialize(deserializer)? {
        Json::Bool(strict) => {
            return Ok(Some(Policy::all(if strict {
                VerifyMode::Strict
            } else {
                VerifyMode::Ignore
            })));
        }
        table => json::from_value(&table).map_err(D::Error::custom)?,
    };
    let modes = [table.hostname, table.core, table.gpu, table.memory];
    let [hostname, core, gpu, memory] = modes.map(|mode| mode.or(table.default).unwrap_or(VerifyMode::Strict));
    Ok(Some(Policy {
        hostname,
        core,
        gpu,
        memory,
    }))
}

impl ResourceSettings {
    /// Reads and checks the tables. The files that they name are not opened.
    pub fn read(config: &Config) -> Result<Self, Error> {
        let settings = Self {
            table: config.table("resource")?,
            fake: config.optional("fake-resources")?,
            listed_brokers: config.get("bootstrap.hosts").is_some(),
            arguments: Vec::new(),
        };
        let table = &settings.table;
        let sources = [table.config.is_some(), table.path.is_some(), settings.fake.is_some()];
        let fault = match sources {
            [true, _, true] | [_, true, true] => "fake-resources can't be used with resource.config or resource.path",
            [false, false, false] if table.scheduling.is_some() => {
                "resource.scheduling needs resource.config, resource.path or fake-resources"
            }
            _ => {
                let entries = table.config.as_deref().map(Configured::new).transpose();
                return entries
                    .map(|_| settings)
                    .map_err(|error| Error::invalid(error).context("configuration"));
            }
        };
        Err(Error::invalid(fault).context("configuration"))
    }

    /// The settings under another configuration, with the same arguments.
    pub fn renewed(&self, config: &Config) -> Result<Self, Error> {
        Ok(Self {
            arguments: self.arguments.clone(),
            ..Self::read(config)?
        })
    }

    /// The first key that decides the inventory and has another value in `new`.
    pub fn changed_inventory_key(&self, new: &ResourceSettings) -> Option<&'static str> {
        let changes = [
            ("resource.config", self.table.config != new.table.config),
            ("resource.path", self.table.path != new.table.path),
            ("resource.scheduling", self.table.scheduling != new.table.scheduling),
            ("resource.rediscover", self.table.rediscover != new.table.rediscover),
            ("fake-resources", self.fake != new.fake),
        ];
        changes
            .into_iter()
            .find_map(|(key, is_changed)| is_changed.then_some(key))
    }

    /// The keys that name the files from which the inventory is read, in words, unless it is read from none.
    pub fn file_keys(&self) -> Option<&'static str> {
        let has_xml = self.fake.as_ref().is_some_and(|fake| fake.hwloc_xml_path.is_some());
        match (self.table.path.is_some(), self.table.scheduling.is_some()) {
            (true, true) => Some("resource.path or resource.scheduling"),
            (true, false) => Some("resource.path"),
            (false, true) => Some("resource.scheduling"),
            (false, false) => has_xml.then_some("fake-resources.hwloc-xml-path"),
        }
    }

    /// The ranks of an inventory that `exclude` names.
    pub fn excluded_from(&self, inventory: &InstanceInventory) -> Result<Idset, Error> {
        if self.table.exclude.is_empty() {
            return Ok(Idset::new());
        }
        inventory
            .resolve(&self.table.exclude)
            .map_err(|error| error.context("configuration: resource.exclude"))
    }

    /// Whether every rank of the inventory counts as online.
    pub fn is_all_online(&self) -> bool {
        self.fake.is_some() || self.arguments.iter().any(|word| word == FORCE_UP)
    }

    /// Whether the inventory is described here, rather than found.
    pub fn has_inventory(&self) -> bool {
        self.table.config.is_some() || self.table.path.is_some() || self.fake.is_some()
    }

    /// How nodes are checked against the inventory as they join, if they are.
    pub fn verification(&self) -> Option<Policy> {
        let default = self.has_inventory().then_some(Policy::all(VerifyMode::AllowExtra));
        let policy = self
            .table
            .verify
            .or(default)
            .filter(|&policy| policy != Policy::all(VerifyMode::Ignore));
        let noverify = self.table.noverify || self.arguments.iter().any(|word| word == NOVERIFY);
        policy.filter(|_| !noverify && self.fake.is_none())
    }
}

// SPDX-License-Identifier: MPL-2.0
//! A whole jobspec (RFC 14), and reading one from JSON or YAML.

use ferroflux_format::{json, text};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::attributes::null_as_default;
use crate::{Attributes, JobspecError, Resource, RetryPolicy, System, Task, TaskCount};

/// The most scalars, and starts and ends of lists and maps, that aliases may repeat.
const MAX_ALIASED_ITEMS: usize = 20_000;

/// A request to run programs on resources.
///
/// Its constructors also [validate](Jobspec::validate) it. `Deserialize` checks only the shape, which is enough for a
/// jobspec that ingest has accepted.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(
    deny_unknown_fields,
    expecting = "a jobspec: an object with version, resources, tasks and attributes"
)]
pub struct Jobspec {
    /// The attributes. They are written first: see [`crate::redact`].
    #[serde(deserialize_with = "null_as_default")]
    pub attributes: Attributes,
    /// The resources to allocate.
    pub resources: Vec<Resource>,
    /// The programs to run.
    pub tasks: Vec<Task>,
    /// 1 for the subset of RFC 25, which every Flux implementation runs.
    pub version: u32,
}

impl Jobspec {
    /// The version of a jobspec that goes beyond RFC 25, as in the examples of RFC 14.
    pub const GENERAL_VERSION: u32 = 999;

    /// A jobspec with no time limit and no other attribute, with the lowest version that can express it.
    pub fn new(resources: Vec<Resource>, tasks: Vec<Task>) -> Jobspec {
        let system = System {
            duration: Some(0.0),
            ..System::default()
        };
        let simple_task = matches!(
            &tasks[..],
            [Task {
                count: TaskCount::PerSlot(1) | TaskCount::Total(_),
                ..
            }]
        );
        let version = if simple_task {
            version_for(&resources)
        } else {
            Jobspec::GENERAL_VERSION
        };
        Jobspec {
            attributes: Attributes {
                system,
                ..Attributes::default()
            },
            resources,
            tasks,
            version,
        }
    }

    /// Reads and validates JSON.
    pub fn from_json(bytes: &[u8]) -> Result<Jobspec, JobspecError> {
        json::parse::<Jobspec>(bytes)?.validated()
    }

    /// Reads JSON that was validated when it was submitted. Other crates call this and not a generic parser, which would
    /// compile the whole reader again in each of them.
    pub fn from_stored_json(bytes: &[u8]) -> Result<Jobspec, json::JsonError> {
        serde_json::from_slice(bytes).or_else(|_| {
            // A store of format 1 may hold any value under the retry keys, which had no meaning then. Drop bad ones.
            let mut document: Value = json::parse(bytes)?;
            if let Some(Value::Object(system)) = document.pointer_mut("/attributes/system") {
                system.retain(|key, value| {
                    !RetryPolicy::KEYS.contains(&key.as_str()) || RetryPolicy::check_type(key, value).is_ok()
                });
            }
            json::from_value(&document)
        })
    }

    /// Converts and validates a parsed document.
    pub fn from_value(document: &Value) -> Result<Jobspec, JobspecError> {
        if !document.is_object() {
            return Err(JobspecError::at(
                "",
                "expected an object with version, resources, tasks and attributes",
            ));
        }
        json::from_value::<Jobspec>(document)?.validated()
    }

    /// Reads and validates a file as a user saved it, in JSON or YAML.
    pub fn from_file_contents(bytes: &[u8]) -> Result<Jobspec, JobspecError> {
        Jobspec::from_value(&Jobspec::parse_document(bytes)?)
    }

    /// Parses a file as a user saved it, in JSON or YAML, and checks nothing more.
    pub fn parse_document(bytes: &[u8]) -> Result<Value, JobspecError> {
        let text = text::decode(bytes)?;
        let start = text.trim_start();
        // Only JSON opens with a quoted key or with `//`, and its own parser describes its faults best.
        let is_json = start.starts_with("//")
            || start
                .strip_prefix('{')
                .is_some_and(|rest| rest.trim_start().starts_with('"'));
        serde_json::from_str(&text).or_else(|error| match parse_yaml(&text) {
            Err(_) if is_json => Err(JobspecError::at("", text::with_lookalike(error, &text))),
            parsed => parsed,
        })
    }

    /// Writes compact JSON.
    pub fn to_json(&self) -> Vec<u8> {
        let mut json = Vec::with_capacity(512);
        serde_json::to_writer(&mut json, self).expect("a jobspec's keys are all strings");
        json
    }

    /// The name that the user gave the job, or else the base name of its first command.
    pub fn name(&self) -> &str {
        let program = self
            .tasks
            .first()
            .and_then(|task| task.command.first())
            .map_or("", |program| program.as_str());
        let base_name = program.rsplit('/').find(|part| !part.is_empty()).unwrap_or(program);
        self.attributes.system.job.name.as_deref().unwrap_or(base_name)
    }

    fn validated(self) -> Result<Jobspec, JobspecError> {
        self.validate().map(|()| self)
    }
}

/// Parses YAML. The parser limits the depth, the number of nodes and the expansion of aliases.
fn parse_yaml(text: &str) -> Result<Value, JobspecError> {
    let alias_limits = serde_saphyr::alias_limits! { max_total_replayed_events: MAX_ALIASED_ITEMS };
    let options = serde_saphyr::options! { strict_booleans: true, with_snippet: false, alias_limits: alias_limits };
    serde_saphyr::from_str_with_options(text, options)
        .map_err(|error| JobspecError::Yaml(text::with_lookalike(error, text)))
}

/// 1 if the resources have one of the shapes of RFC 25: slots of cores and perhaps GPUs, perhaps on nodes.
pub(crate) fn version_for(resources: &[Resource]) -> u32 {
    let plain = Resource::walk(resources).all(|vertex| {
        matches!(vertex.count, ferroflux_format::Count::Exact(_)) && vertex.id.is_none() && vertex.unit.is_none()
    });
    let slots = match resources {
        [node] if node.kind == Resource::NODE => &node.with[..],
        slots => slots,
    };
    let mut leaves = match slots {
        [slot] if slot.is_slot() && slot.with.iter().all(|leaf| leaf.with.is_empty()) => {
            slot.with.iter().map(|leaf| leaf.kind.as_str()).collect()
        }
        _ => Vec::new(),
    };
    leaves.sort_unstable();
    let simple = matches!(leaves[..], [Resource::CORE] | [Resource::CORE, Resource::GPU]);
    if plain && simple { 1 } else { Jobspec::GENERAL_VERSION }
}

// SPDX-License-Identifier: MPL-2.0
//! The options that say how many tasks run where, and on which processors and GPUs.

use std::num::NonZeroU32;
use std::str::FromStr;

use ferroflux_format::{Idset, Taskmap};
use serde::{Deserialize, Serialize};

/// The `per-resource` option.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PerResource {
    /// The type of resource.
    #[serde(rename = "type")]
    pub kind: ResourceKind,
    /// The tasks for each; one if absent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub count: Option<NonZeroU32>,
}

/// The type of resource that the `per-resource` option counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ResourceKind {
    /// Nodes.
    Node,
    /// Cores.
    Core,
}

/// The `taskmap` option: which task ranks run on which node.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(try_from = "SchemeTable", into = "SchemeTable")]
pub enum TaskmapScheme {
    /// Consecutive ranks share a node.
    Block,
    /// Ranks are dealt to the nodes in turn, this many at a time.
    Cyclic(NonZeroU32),
    /// As this map says (RFC 34).
    Manual(Taskmap),
    /// In the order of the hosts in this file, which is read again from the top if it is too short.
    Hostfile(String),
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct SchemeTable {
    scheme: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    value: Option<String>,
}

impl TaskmapScheme {
    /// Reads a scheme from its name, and the value that follows the colon in `NAME:VALUE`.
    pub fn new(name: &str, value: Option<&str>) -> Result<TaskmapScheme, String> {
        match (name, value) {
            ("block", None) => Ok(TaskmapScheme::Block),
            ("cyclic", stride) => {
                let stride = stride.unwrap_or("1");
                stride
                    .parse()
                    .map(TaskmapScheme::Cyclic)
                    .map_err(|_| format!("cyclic: bad stride {stride:?}"))
            }
            ("manual", Some(map)) => map
                .parse()
                .map(TaskmapScheme::Manual)
                .map_err(|error| format!("{error}")),
            ("hostfile", Some(path)) => Ok(TaskmapScheme::Hostfile(path.to_owned())),
            _ => Err(format!(
                "bad task map {name:?}: expected block, cyclic[:N], manual:MAP or hostfile:FILE"
            )),
        }
    }
}

/// Reads `NAME` or `NAME:VALUE`.
impl FromStr for TaskmapScheme {
    type Err = String;

    fn from_str(text: &str) -> Result<TaskmapScheme, String> {
        match text.split_once(':') {
            Some((name, value)) => TaskmapScheme::new(name, Some(value)),
            None => TaskmapScheme::new(text, None),
        }
    }
}

impl TryFrom<SchemeTable> for TaskmapScheme {
    type Error = String;

    fn try_from(table: SchemeTable) -> Result<TaskmapScheme, String> {
        // flux-core's commands send an empty value for none.
        TaskmapScheme::new(&table.scheme, table.value.as_deref().filter(|value| !value.is_empty()))
    }
}

impl From<TaskmapScheme> for SchemeTable {
    fn from(scheme: TaskmapScheme) -> SchemeTable {
        let (name, value) = match scheme {
            TaskmapScheme::Block => ("block", None),
            TaskmapScheme::Cyclic(NonZeroU32::MIN) => ("cyclic", None),
            TaskmapScheme::Cyclic(stride) => ("cyclic", Some(stride.to_string())),
            TaskmapScheme::Manual(map) => ("manual", Some(map.to_string())),
            TaskmapScheme::Hostfile(path) => ("hostfile", Some(path)),
        };
        SchemeTable {
            scheme: name.to_owned(),
            value,
        }
    }
}

/// The `cpu-affinity` or `gpu-affinity` option.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(try_from = "String")]
pub struct Affinity {
    /// The processors or GPUs of each task.
    pub binding: Binding,
    /// Whether to log it.
    pub verbose: bool,
    /// Whether only to log it.
    pub dry_run: bool,
}

/// The processors or GPUs that a task gets.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Binding {
    /// Every one that the job has on the node; in a jobspec beyond version 1, those of its slot if R lists the slots.
    #[default]
    On,
    /// Whatever it inherits.
    Off,
    /// An even share of those.
    PerTask,
    /// The entry of this list at its position on the node, in the system's own numbering.
    Map(Vec<Idset>),
}

impl TryFrom<String> for Affinity {
    type Error = String;

    fn try_from(text: String) -> Result<Affinity, String> {
        let mut affinity = Affinity::default();
        let mut rest = text.as_str();
        loop {
            let (word, after) = rest.split_once(',').unwrap_or((rest, "on"));
            match word {
                "verbose" => affinity.verbose = true,
                "dry-run" => {
                    affinity.verbose = true;
                    affinity.dry_run = true;
                }
                _ => break,
            }
            rest = after;
        }
        affinity.binding = match (rest, rest.strip_prefix("map:")) {
            ("on", _) => Binding::On,
            ("off", _) => Binding::Off,
            ("per-task", _) => Binding::PerTask,
            (_, Some(list)) => Binding::Map(list.split(';').map(parse_map_entry).collect::<Result<_, _>>()?),
            _ => return Err(format!("expected on, off, per-task or map:LIST, not {rest:?}")),
        };
        Ok(affinity)
    }
}

/// More processors than any node has.
const LARGEST_MAPPED_ID: u32 = 65_535;

/// Reads a list such as `0-3,8`, a mask such as `0x10f`, or one in 32-bit words such as `0x1,0x0000000f`.
fn parse_map_entry(entry: &str) -> Result<Idset, String> {
    let ids = if entry.starts_with("0x") {
        let words: String = entry
            .split(',')
            .map(|word| format!("{:0>8}", word.trim_start_matches("0x")))
            .collect();
        let digits: Option<Vec<u32>> = words.chars().rev().map(|digit| digit.to_digit(16)).collect();
        let bits = |digits: Vec<u32>| {
            digits
                .into_iter()
                .flat_map(|digit| [1, 2, 4, 8].map(|bit| digit & bit != 0))
        };
        digits.map(|digits| {
            (0..)
                .zip(bits(digits))
                .filter(|(_, set)| *set)
                .map(|(id, _): (u32, _)| id)
                .collect()
        })
    } else {
        entry
            .split(',')
            .try_fold(Idset::new(), |ids, piece| Some(ids.union(&piece.parse().ok()?)))
    };
    ids.filter(|ids: &Idset| ids.last().is_some_and(|last| last <= LARGEST_MAPPED_ID))
        .ok_or_else(|| format!("bad map entry {entry:?}: expected a list such as 0-3,8 or a mask such as 0x10f"))
}

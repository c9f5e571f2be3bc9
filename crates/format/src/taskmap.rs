// SPDX-License-Identifier: MPL-2.0
//! Which node runs each task of a job (RFC 34), and the PMI form of the same (RFC 13).
//!
//! Nodes are numbered from 0 within the job. A map with no blocks means that the placement is unknown.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::{Idset, json};

/// The most tasks, and the most nodes, that a parsed map may hold.
pub const MAX_TASKS: u32 = 1 << 26;

/// The placement of a job's tasks on its nodes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Taskmap {
    blocks: Vec<Block>,
}

/// `repeat` rounds, in each of which `nodes` consecutive nodes take `per_node` consecutive tasks each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Block {
    first_node: u32,
    nodes: u32,
    per_node: u32,
    repeat: u32,
}

/// Text that is not a task map.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("invalid task map: {0}")]
pub struct TaskmapError(String);

fn invalid(reason: impl fmt::Display) -> TaskmapError {
    TaskmapError(reason.to_string())
}

impl Block {
    fn tasks(self) -> u32 {
        self.nodes.saturating_mul(self.per_node).saturating_mul(self.repeat)
    }
}

impl Taskmap {
    /// Consecutive tasks on each node in turn: node `n` gets `counts[n]` of them.
    pub fn block(counts: &[u32]) -> Taskmap {
        Taskmap::from_runs((0..).zip(counts.iter().copied()))
    }

    /// Tasks dealt to the nodes in turn, `stride` at a time, until node `n` has `counts[n]` of them.
    pub fn cyclic(counts: &[u32], stride: u32) -> Taskmap {
        let mut wanting: Vec<(u32, u32)> = (0..).zip(counts.iter().copied()).collect();
        let rounds = std::iter::from_fn(|| {
            wanting.retain(|&(_, left)| left > 0);
            let deal = |(node, left): &mut (u32, u32)| {
                let dealt = stride.max(1).min(*left);
                *left -= dealt;
                (*node, dealt)
            };
            Some(wanting.iter_mut().map(deal).collect::<Vec<_>>()).filter(|round| !round.is_empty())
        });
        Taskmap::from_runs(rounds.flatten())
    }

    /// Builds the most compact map from `(node, number of tasks)` pairs in task order.
    pub fn from_runs(runs: impl IntoIterator<Item = (u32, u32)>) -> Taskmap {
        let mut map = Taskmap::default();
        let mut open: Option<Block> = None;
        let mut runs = runs.into_iter().filter(|&(_, tasks)| tasks > 0).peekable();
        while let Some((node, mut per_node)) = runs.next() {
            while let Some((_, more)) = runs.next_if(|&(next, _)| next == node) {
                per_node = per_node.saturating_add(more);
            }
            match &mut open {
                Some(block)
                    if block.per_node == per_node && block.first_node.checked_add(block.nodes) == Some(node) =>
                {
                    block.nodes += 1;
                }
                _ => map.close(open.replace(Block {
                    first_node: node,
                    nodes: 1,
                    per_node,
                    repeat: 1,
                })),
            }
        }
        map.close(open);
        map
    }

    fn close(&mut self, block: Option<Block>) {
        match (self.blocks.last_mut(), block) {
            (Some(last), Some(block))
                if Block {
                    repeat: block.repeat,
                    ..*last
                } == block =>
            {
                last.repeat += block.repeat
            }
            _ => self.blocks.extend(block),
        }
    }

    /// Whether the placement is unknown.
    pub fn is_unknown(&self) -> bool {
        self.blocks.is_empty()
    }

    /// The number of tasks.
    pub fn task_count(&self) -> u32 {
        self.blocks
            .iter()
            .fold(0, |sum, block| sum.saturating_add(block.tasks()))
    }

    /// The number of nodes: one more than the highest that has a task.
    pub fn node_count(&self) -> u32 {
        self.blocks
            .iter()
            .map(|block| block.first_node.saturating_add(block.nodes))
            .max()
            .unwrap_or(0)
    }

    /// The node that runs a task.
    pub fn node_of(&self, mut task: u32) -> Option<u32> {
        for block in &self.blocks {
            match task.checked_sub(block.tasks()) {
                Some(rest) => task = rest,
                None => return Some(block.first_node + task / block.per_node % block.nodes),
            }
        }
        None
    }

    /// The tasks that a node runs.
    pub fn tasks_on(&self, node: u32) -> Idset {
        let mut tasks = Idset::new();
        let mut first_task = 0;
        for block in &self.blocks {
            if let Some(place) = node.checked_sub(block.first_node).filter(|&place| place < block.nodes) {
                for round in 0..block.repeat {
                    let first = first_task + (round * block.nodes + place) * block.per_node;
                    tasks.insert_range(first..=first + (block.per_node - 1));
                }
            }
            first_task += block.tasks();
        }
        tasks
    }

    /// How many tasks each node runs.
    pub fn counts(&self) -> Vec<u32> {
        let mut counts = vec![0; self.node_count() as usize];
        for block in &self.blocks {
            let nodes = counts
                .iter_mut()
                .skip(block.first_node as usize)
                .take(block.nodes as usize);
            for count in nodes {
                *count += block.per_node * block.repeat;
            }
        }
        counts
    }

    /// The raw form: each node's tasks as an idset, joined by semicolons.
    pub fn to_raw(&self) -> String {
        (0..self.node_count())
            .map(|node| self.tasks_on(node).to_string())
            .collect::<Vec<_>>()
            .join(";")
    }

    /// The value of `PMI_process_mapping`; empty if the placement is unknown.
    pub fn to_pmi(&self) -> String {
        if self.is_unknown() {
            return String::new();
        }
        let rounds = self.blocks.iter().map(
            |&Block {
                 first_node,
                 nodes,
                 per_node,
                 repeat,
             }| { format!(",({first_node},{nodes},{per_node})").repeat(repeat as usize) },
        );
        format!("(vector{})", rounds.collect::<String>())
    }

    fn from_blocks(blocks: impl IntoIterator<Item = [u32; 4]>) -> Result<Taskmap, TaskmapError> {
        let mut map = Taskmap::default();
        let mut tasks = 0u32;
        for [first_node, nodes, per_node, repeat] in blocks {
            let block = Block {
                first_node,
                nodes,
                per_node,
                repeat,
            };
            tasks = tasks.saturating_add(block.tasks());
            if block.tasks() == 0 {
                return Err(invalid("a block has no nodes, no tasks or no repeats"));
            }
            if tasks > MAX_TASKS || first_node.saturating_add(nodes) > MAX_TASKS {
                return Err(invalid(format_args!("more than {MAX_TASKS} tasks or nodes")));
            }
            map.close(Some(block));
        }
        Ok(map)
    }

    fn from_pmi(triples: &str) -> Result<Taskmap, TaskmapError> {
        let as_json = format!("[{}", triples.replace('(', "[").replace(')', "]"));
        let triples: Vec<[u32; 3]> = json::parse(as_json.as_bytes())
            .map_err(|_| invalid("expected (vector,(first node,nodes,tasks per node),...)"))?;
        Taskmap::from_blocks(
            triples
                .into_iter()
                .map(|[first_node, nodes, per_node]| [first_node, nodes, per_node, 1]),
        )
    }

    fn from_raw(text: &str) -> Result<Taskmap, TaskmapError> {
        let mut runs = Vec::new();
        for (node, tasks) in (0..).zip(text.split(';')) {
            runs.extend(
                tasks
                    .parse::<Idset>()
                    .map_err(invalid)?
                    .ranges()
                    .map(|range| (range.into_inner(), node)),
            );
        }
        runs.sort_unstable();
        let mut expected = 0;
        for &((first, last), _) in &runs {
            match first.cmp(&expected) {
                std::cmp::Ordering::Less => return Err(invalid(format_args!("task {first} is on two nodes"))),
                std::cmp::Ordering::Greater => return Err(invalid(format_args!("task {expected} is on no node"))),
                _ if last >= MAX_TASKS => return Err(invalid(format_args!("more than {MAX_TASKS} tasks"))),
                _ => expected = last + 1,
            }
        }
        Ok(Taskmap::from_runs(
            runs.into_iter().map(|((first, last), node)| (node, last - first + 1)),
        ))
    }

    fn rows(&self) -> Vec<[u32; 4]> {
        self.blocks
            .iter()
            .map(|block| [block.first_node, block.nodes, block.per_node, block.repeat])
            .collect()
    }
}

impl FromStr for Taskmap {
    type Err = TaskmapError;

    /// Reads the JSON array, its wrapped form, the PMI form or the raw form.
    fn from_str(text: &str) -> Result<Taskmap, TaskmapError> {
        let text = text.trim();
        if let Some(triples) = text.strip_prefix("(vector,") {
            Taskmap::from_pmi(triples)
        } else if text.starts_with(['[', '{']) {
            json::parse::<Encoded>(text.as_bytes()).map_err(invalid)?.decode()
        } else {
            Taskmap::from_raw(text)
        }
    }
}

/// The bare JSON array, such as `[[0,4,2,1]]`.
impl fmt::Display for Taskmap {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.pad(&serde_json::to_string(&self.rows()).map_err(|_| fmt::Error)?)
    }
}

#[derive(Serialize, Deserialize)]
#[serde(
    untagged,
    expecting = "expected a list of [first node, nodes, tasks per node, repeat], bare or under \"map\""
)]
enum Encoded {
    Bare(Vec<[u32; 4]>),
    Wrapped { version: u32, map: Vec<[u32; 4]> },
}

impl Encoded {
    fn decode(self) -> Result<Taskmap, TaskmapError> {
        match self {
            Encoded::Bare(map) | Encoded::Wrapped { version: 1, map } => Taskmap::from_blocks(map),
            Encoded::Wrapped { version, .. } => Err(invalid(format_args!("unknown version {version}"))),
        }
    }
}

/// The wrapped form: `{"version":1,"map":[...]}`.
impl Serialize for Taskmap {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        Encoded::Wrapped {
            version: 1,
            map: self.rows(),
        }
        .serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Taskmap {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Encoded::deserialize(deserializer)?
            .decode()
            .map_err(serde::de::Error::custom)
    }
}

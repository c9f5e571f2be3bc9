// SPDX-License-Identifier: MPL-2.0
//! Pictures of a graph: a tree for a terminal, and Graphviz's DOT.

mod dot;
mod tree;

use std::collections::BTreeMap;

use ferroflux_format::{Idset, Rank, size};
use serde_json::Value;

use super::{Graph, Labels, Place, Pool, kind};
use crate::ResourceSet;

/// The usage and the remarks that a picture shows beside the graph itself.
#[derive(Clone, Debug, Default)]
pub struct UsageMarks {
    /// The cores and GPUs that are in use.
    pub allocated: ResourceSet,
    /// How much is in use of other pools, as [`Graph::pools_in`] gives it.
    pub pools: BTreeMap<String, u64>,
    /// Remarks, each with the ranks that it is about.
    pub notes: Vec<(String, Idset)>,
}

impl UsageMarks {
    fn notes_on(&self, rank: Rank) -> impl Iterator<Item = &str> {
        self.notes
            .iter()
            .filter(move |(_, ranks)| ranks.contains(rank.0))
            .map(|(note, _)| note.as_str())
    }

    /// The ids that are in use, of those that a core or GPU vertex stands for.
    fn busy(&self, graph: &Graph, place: Place) -> Idset {
        let held = graph.rank(place).and_then(|rank| self.allocated.children(rank));
        let busy = graph.part(place).zip(held).map(|(part, held)| {
            part.ids.intersection(if part.pool.is(kind::CORE) {
                &held.cores
            } else {
                &held.gpus
            })
        });
        busy.unwrap_or_default()
    }

    /// How much is in use of any other pool.
    fn taken(&self, graph: &Graph, place: Place) -> u64 {
        if self.pools.is_empty() {
            0
        } else {
            self.pools.get(&*graph.identity(place).key()).copied().unwrap_or(0)
        }
    }
}

/// An amount of a pool, with its unit.
fn amount(pool: &Pool, count: u64) -> String {
    match size::unit(pool.unit()).and_then(|unit| unit.checked_mul(count)) {
        Some(bytes) => size::format(bytes),
        None => format!("{count} {}", pool.unit()).trim_end().to_owned(),
    }
}

/// The size of a pool, unless it is a single thing.
fn size_of(pool: &Pool) -> Option<String> {
    match (&pool.unit, pool.size) {
        (None, 1) => None,
        (None, size) => Some(format!("size {size}")),
        (Some(_), size) => Some(amount(pool, size)),
    }
}

/// The properties and tags of a pool, and whether it is down.
fn labels_of(pool: &Pool) -> Vec<String> {
    let shown = |(name, value): &(String, Option<Value>)| match value {
        Some(Value::String(text)) if !text.is_empty() => format!("{name}={text}"),
        Some(Value::String(_)) | None => name.clone(),
        Some(other) => format!("{name}={other}"),
    };
    let labels = [&pool.properties, &pool.tags]
        .into_iter()
        .flat_map(|Labels(labels)| labels);
    labels
        .map(shown)
        .chain(pool.is_down().then(|| "down".to_owned()))
        .collect()
}

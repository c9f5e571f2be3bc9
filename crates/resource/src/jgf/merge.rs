// SPDX-License-Identifier: MPL-2.0
//! The union of two graphs. It is made on their JGF, where the vertices inside nodes exist one by one.
//!
//! Two vertices are the same if they have one path and rank. Those of the second graph keep their ids where they can.

use std::collections::hash_map::Entry;

use rustc_hash::{FxHashMap, FxHashSet};
use serde::Deserialize;
use serde_json::Value;

use crate::graph::{Graph, kind};

impl Graph {
    /// Both graphs as one. `amount` gives the size of a pool from which both have taken some.
    pub(crate) fn merge(&self, other: &Self, amount: fn(u64, u64) -> u64) -> Result<Self, serde_json::Error> {
        let (mut ours, mut theirs) = (serde_json::to_value(self)?, serde_json::to_value(other)?);
        let (mut vertices, mut edges) = (take_list(&mut ours, "nodes"), take_list(&mut ours, "edges"));
        let mut by_path: FxHashMap<_, usize> = self
            .places()
            .map(|place| (self.path(place), self.rank(place)))
            .zip(0..)
            .collect();
        let keys: FxHashSet<String> = self.places().map(|place| self.key(place)).collect();
        let mut next_number = self.unused_number().max(other.unused_number());
        let mut new_keys = FxHashMap::default();
        for (place, mut vertex) in other.places().zip(take_list(&mut theirs, "nodes")) {
            let index = match by_path.entry((other.path(place), other.rank(place))) {
                Entry::Occupied(same) => {
                    add_amount(&mut vertices[*same.get()]["metadata"], &vertex["metadata"], amount);
                    *same.get()
                }
                Entry::Vacant(_) => {
                    if keys.contains(&other.key(place)) {
                        vertex["id"] = next_number.to_string().into();
                        vertex["metadata"]["uniq_id"] = next_number.into();
                        next_number += 1;
                    }
                    vertices.push(vertex);
                    vertices.len() - 1
                }
            };
            new_keys.insert(Value::from(other.key(place)), vertices[index]["id"].clone());
        }
        let known: FxHashSet<Value> = edges.iter().cloned().collect();
        for mut edge in take_list(&mut theirs, "edges") {
            for end in ["source", "target"] {
                edge[end] = new_keys.get(&edge[end]).cloned().unwrap_or_default();
            }
            edges.extend(Some(edge).filter(|edge| !known.contains(edge)));
        }
        (ours["nodes"], ours["edges"]) = (vertices.into(), edges.into());
        Self::deserialize(ours)
    }
}

fn take_list(graph: &mut Value, key: &str) -> Vec<Value> {
    graph[key].as_array_mut().map(std::mem::take).unwrap_or_default()
}

fn add_amount(ours: &mut Value, theirs: &Value, amount: fn(u64, u64) -> u64) {
    let taken = |metadata: &Value| metadata["size"].as_u64().filter(|_| metadata["exclusive"] == true);
    let size = match (taken(ours), taken(theirs)) {
        (Some(_), Some(_)) if ours["type"] == kind::NODE => return,
        (Some(one), Some(another)) => amount(one, another),
        (None, Some(only)) => only,
        (_, None) => return,
    };
    (ours["size"], ours["exclusive"]) = (size.into(), true.into());
}

// SPDX-License-Identifier: MPL-2.0
//! The vertices and edges of a JGF document, held compactly until all have been read.
//!
//! A large graph repeats itself, so pools, relations and the pieces of paths are each stored once.

use std::borrow::Cow;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use serde_json::{Map, Value};

use crate::graph::identity::VertexIdentity;
use crate::graph::{CONTAINMENT, GraphError, Pool, Relation};

/// Marks the absence of an index.
pub(super) const NONE: u32 = u32::MAX;

/// Enough for 100,000 nodes of 600 parts, and few enough that every index fits below [`NONE`].
const MAX_VERTICES: usize = if cfg!(test) { 4 } else { 1 << 26 };
const MAX_EDGES: usize = 4 * MAX_VERTICES;

/// A JGF id, which stands for a vertex that may not have been read yet.
#[derive(Clone, Copy)]
pub(super) struct JgfId(u32);

/// A path, cut at its last slash.
#[derive(Clone, Copy)]
pub(super) struct SplitPath(u32, u32);

pub(super) struct StagedVertex {
    pub pool: Arc<Pool>,
    pub identity: VertexIdentity,
    /// Whether `identity` has its number yet.
    pub numbered: bool,
    /// Negative if the vertex says that it has none.
    pub rank: Option<i32>,
    /// The containment path, if that is the only one. Otherwise any paths are in `identity`.
    pub path: Option<SplitPath>,
}

pub(super) struct StagedEdge {
    pub source: JgfId,
    pub target: JgfId,
    pub relation: u32,
}

/// A relation's subsystem, relationship, other metadata and other outer keys.
pub(super) type RelationFields = (Arc<str>, Arc<str>, Map<String, Value>, Map<String, Value>);

/// Strings, each stored once.
#[derive(Default)]
pub(super) struct Words {
    index: FxHashMap<Arc<str>, u32>,
    words: Vec<Arc<str>>,
}

impl Words {
    fn number(&mut self, word: &str) -> u32 {
        self.index.get(word).copied().unwrap_or_else(|| {
            let (word, number) = (Arc::<str>::from(word), self.words.len() as u32);
            self.words.push(word.clone());
            self.index.insert(word, number);
            number
        })
    }

    pub fn share(&mut self, word: &str) -> Arc<str> {
        let number = self.number(word);
        self.words[number as usize].clone()
    }

    pub fn split(&mut self, path: &str) -> SplitPath {
        let (directory, leaf) = path.split_at(path.rfind('/').unwrap_or(0));
        SplitPath(self.number(directory), self.number(leaf))
    }

    /// The two pieces, of which the second starts with the slash.
    pub fn pieces(&self, path: SplitPath) -> (&str, &str) {
        (&self.words[path.0 as usize], &self.words[path.1 as usize])
    }

    pub fn join(&self, path: SplitPath) -> String {
        let (directory, leaf) = self.pieces(path);
        [directory, leaf].concat()
    }
}

/// The JGF ids seen so far. Most are decimal numbers, which need no text.
#[derive(Default)]
pub(super) struct JgfIds {
    decimal: FxHashMap<u32, JgfId>,
    textual: FxHashMap<Box<str>, JgfId>,
    /// For each key, the index of its vertex.
    vertices: Vec<u32>,
}

impl JgfIds {
    pub fn key(&mut self, text: &str) -> JgfId {
        let fresh = JgfId(self.vertices.len() as u32);
        let key = match decimal(text).and_then(|number| u32::try_from(number).ok()) {
            Some(number) => *self.decimal.entry(number).or_insert(fresh),
            None => self
                .textual
                .get(text)
                .copied()
                .unwrap_or_else(|| *self.textual.entry(text.into()).or_insert(fresh)),
        };
        if key.0 == fresh.0 {
            self.vertices.push(NONE);
        }
        key
    }

    /// The index of the vertex with this key, for the edge at `edge`.
    pub fn resolve(&self, key: JgfId, edge: usize) -> Result<u32, GraphError> {
        Some(self.vertices[key.0 as usize])
            .filter(|&vertex| vertex != NONE)
            .ok_or_else(|| GraphError::DanglingEdge {
                index: edge,
                key: self.text(key),
            })
    }

    /// Slow, and only for errors.
    fn text(&self, key: JgfId) -> String {
        let decimal = self
            .decimal
            .iter()
            .find(|(_, other)| other.0 == key.0)
            .map(|(number, _)| number.to_string());
        let textual = || {
            self.textual
                .iter()
                .find(|(_, other)| other.0 == key.0)
                .map(|(text, _)| text.to_string())
        };
        decimal.or_else(textual).unwrap_or_default()
    }
}

/// The number of which `text` is the usual decimal form, if it is one that Fluxion can hold.
pub(super) fn decimal(text: &str) -> Option<u64> {
    let plain = text.bytes().all(|byte| byte.is_ascii_digit()) && (text.len() == 1 || !text.starts_with('0'));
    text.parse::<i64>().ok().filter(|_| plain).map(i64::unsigned_abs)
}

#[derive(Default)]
pub(super) struct StagedGraph {
    pub words: Words,
    pub keys: JgfIds,
    pub vertices: Vec<StagedVertex>,
    pub edges: Vec<StagedEdge>,
    pub relations: Vec<Arc<Relation>>,
    pub extra: Map<String, Value>,
    pools: FxHashSet<Arc<Pool>>,
    relation_index: FxHashMap<RelationFields, u32>,
}

impl StagedGraph {
    pub fn pool(&mut self, pool: Pool) -> Arc<Pool> {
        self.pools.get(&pool).cloned().unwrap_or_else(|| {
            let pool = Arc::new(pool);
            self.pools.insert(pool.clone());
            pool
        })
    }

    pub fn relation(&mut self, fields: RelationFields) -> u32 {
        *self
            .relation_index
            .entry(fields)
            .or_insert_with_key(|(subsystem, relationship, metadata, outer)| {
                let mut relation = Relation::new(subsystem, relationship);
                relation.metadata = metadata.clone();
                relation.outer = outer.clone();
                self.relations.push(Arc::new(relation));
                self.relations.len() as u32 - 1
            })
    }

    pub fn add_vertex(&mut self, key: JgfId, vertex: StagedVertex) -> Result<(), GraphError> {
        let index = self.vertices.len();
        if index == MAX_VERTICES {
            return Err(GraphError::TooLarge(MAX_VERTICES, "vertices"));
        }
        if std::mem::replace(&mut self.keys.vertices[key.0 as usize], index as u32) != NONE {
            return Err(GraphError::DuplicateId {
                index,
                key: self.keys.text(key),
            });
        }
        self.vertices.push(vertex);
        Ok(())
    }

    pub fn add_edge(&mut self, edge: StagedEdge) -> Result<(), GraphError> {
        if self.edges.len() == MAX_EDGES {
            return Err(GraphError::TooLarge(MAX_EDGES, "edges"));
        }
        self.edges.push(edge);
        Ok(())
    }

    /// The containment path that a vertex was given.
    pub fn given_path(&self, vertex: u32) -> Option<Cow<'_, str>> {
        let vertex = &self.vertices[vertex as usize];
        match vertex.path {
            Some(path) => Some(self.words.join(path).into()),
            None => vertex
                .identity
                .paths()?
                .iter()
                .find(|(name, _)| &**name == CONTAINMENT)
                .map(|(_, path)| path.into()),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::Graph;

    #[test]
    fn a_graph_past_its_limits_is_refused() {
        let read = |vertices: usize, edges: usize| {
            let vertex = |id: usize| json!({"id": id.to_string(), "metadata": {"type": "rack", "id": id}});
            let edge = json!({"source": "0", "target": "1", "metadata": {"subsystem": "power"}});
            let graph = json!({"nodes": Vec::from_iter((0..vertices).map(vertex)), "edges": vec![edge; edges]});
            serde_json::from_str::<Graph>(&graph.to_string())
                .err()
                .map(|error| error.to_string())
                .unwrap_or_default()
        };
        assert_eq!(read(MAX_VERTICES, MAX_EDGES), "");
        assert!(read(MAX_VERTICES + 1, 0).contains("the graph has more than 4 vertices"));
        assert!(read(2, MAX_EDGES + 1).contains("the graph has more than 16 edges"));
    }
}

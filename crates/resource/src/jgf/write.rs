// SPDX-License-Identifier: MPL-2.0
//! Writing JGF as a stream. The vertices inside nodes exist one by one only here.

use serde::ser::{SerializeMap, SerializeSeq};
use serde::{Serialize, Serializer};
use serde_json::{Map, Value};

use crate::graph::identity::main_path;
use crate::graph::{Graph, Labels, Paths, Place, Relation};

impl Serialize for Graph {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        write_all(&mut map, &self.extra)?;
        map.serialize_entry("nodes", &Vertices(self))?;
        map.serialize_entry("edges", &Edges(self))?;
        map.end()
    }
}

fn write_all<M: SerializeMap>(map: &mut M, keys: &Map<String, Value>) -> Result<(), M::Error> {
    for (key, value) in keys {
        map.serialize_entry(key, value)?;
    }
    Ok(())
}

struct Vertices<'a>(&'a Graph);

impl Serialize for Vertices<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.places().map(|place| WrittenVertex(self.0, place)))
    }
}

struct WrittenVertex<'a>(&'a Graph, Place);

impl Serialize for WrittenVertex<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let identity = self.0.identity(self.1);
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry("id", &identity.key())?;
        map.serialize_entry("metadata", &Metadata(self.0, self.1))?;
        if let Some(rare_fields) = &identity.rare_fields {
            write_all(&mut map, &rare_fields.outer())?;
        }
        map.end()
    }
}

struct Metadata<'a>(&'a Graph, Place);

impl Serialize for Metadata<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self(graph, place) = *self;
        let (pool, identity, paths) = (graph.pool(place), graph.identity(place), graph.paths(place));
        let kept = identity
            .rare_fields
            .as_ref()
            .map(|rare_fields| rare_fields.metadata())
            .unwrap_or_default();
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry("type", &pool.kind)?;
        map.serialize_entry("basename", pool.basename())?;
        map.serialize_entry("name", &pool.name())?;
        map.serialize_entry("id", &pool.id.unwrap_or(-1))?;
        map.serialize_entry("uniq_id", &identity.number)?;
        if !kept.contains_key("uuid") {
            map.serialize_entry("uuid", &graph.uuid_at(place, main_path(&paths)))?;
        }
        if !kept.contains_key("rank") {
            let rank = graph
                .rank(place)
                .filter(|_| !graph.part(place).is_some_and(|part| part.unranked));
            map.serialize_entry("rank", &rank.map_or(-1, |rank| i64::from(rank.0)))?;
        }
        map.serialize_entry("exclusive", &pool.exclusive)?;
        map.serialize_entry("size", &pool.size)?;
        map.serialize_entry("unit", pool.unit())?;
        map.serialize_entry("properties", &LabelObject(&pool.properties))?;
        if pool.tags.0.iter().any(|(_, value)| value.is_some()) {
            map.serialize_entry("tags", &LabelObject(&pool.tags))?;
        } else if !pool.tags.is_empty() {
            map.serialize_entry("tags", &pool.tags.names().collect::<Vec<_>>())?;
        }
        if let Some(state) = &pool.state {
            map.serialize_entry("state", state)?;
        }
        if let Some(down) = pool.down.or(pool.is_down().then_some(true)) {
            map.serialize_entry("status", &u8::from(down))?;
        }
        map.serialize_entry("paths", &PathObject(&paths))?;
        write_all(&mut map, &kept)?;
        map.end()
    }
}

/// Labels as an object. Fluxion wants a string for each, so one without a value gets the empty string.
struct LabelObject<'a>(&'a Labels);

impl Serialize for LabelObject<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let empty = Value::String(String::new());
        serializer.collect_map(
            self.0
                .0
                .iter()
                .map(|(name, value)| (name, value.as_ref().unwrap_or(&empty))),
        )
    }
}

struct PathObject<'a>(&'a Paths);

impl Serialize for PathObject<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(subsystem, path)| (subsystem, path)))
    }
}

struct Edges<'a>(&'a Graph);

impl Serialize for Edges<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let graph = self.0;
        let plain = Relation::contains();
        let mut list = serializer.serialize_seq(None)?;
        for lower in graph.places() {
            if let Some(part) = graph.part(lower) {
                let upper = Place {
                    vertex: lower.vertex,
                    part: part.parent,
                };
                list.serialize_element(&WrittenEdge {
                    graph,
                    upper,
                    lower,
                    relation: part.link.as_deref().unwrap_or(&plain),
                })?;
            }
            for edge in graph.edges_above(lower) {
                list.serialize_element(&WrittenEdge {
                    graph,
                    upper: edge.upper,
                    lower,
                    relation: &edge.relation,
                })?;
            }
        }
        list.end()
    }
}

struct WrittenEdge<'a> {
    graph: &'a Graph,
    upper: Place,
    lower: Place,
    relation: &'a Relation,
}

#[derive(Serialize)]
struct EdgeMetadata<'a> {
    subsystem: &'a str,
    relationship: &'a str,
    #[serde(flatten)]
    other: &'a Map<String, Value>,
}

impl Serialize for WrittenEdge<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self {
            graph,
            upper,
            lower,
            relation,
        } = *self;
        let (source, target) = if relation.is_upward() {
            (lower, upper)
        } else {
            (upper, lower)
        };
        let metadata = EdgeMetadata {
            subsystem: &relation.subsystem,
            relationship: &relation.relationship,
            other: &relation.metadata,
        };
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry("source", &graph.identity(source).key())?;
        map.serialize_entry("target", &graph.identity(target).key())?;
        map.serialize_entry("metadata", &metadata)?;
        write_all(&mut map, &relation.outer)?;
        map.end()
    }
}

// SPDX-License-Identifier: MPL-2.0
//! Reading JGF as a stream: each vertex and edge goes straight to the [`StagedGraph`], with Fluxion's defaults filled
//! in.

use std::fmt;
use std::sync::Arc;

use serde::de::{DeserializeSeed, Error, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value};
use smallvec::SmallVec;
use uuid::Uuid;

use super::stage::{SplitPath, StagedEdge, StagedGraph, StagedVertex, Words, decimal};
use crate::graph::identity::{RareFields, VertexIdentity};
use crate::graph::{CONTAINMENT, Graph, Labels, Pool, kind};

impl<'de> Deserialize<'de> for Graph {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut stage = StagedGraph::default();
        Object(GraphReader(&mut stage)).deserialize(deserializer)?;
        super::assemble::assemble(stage).map_err(D::Error::custom)
    }
}

/// Reads the keys of one JSON object.
trait ReadObject {
    type Output;
    const EXPECTED: &str;
    fn read<'de, A: MapAccess<'de>>(self, map: A) -> Result<Self::Output, A::Error>;
}

/// Turns a [`ReadObject`] into a serde `DeserializeSeed`.
struct Object<R>(R);

impl<'de, R: ReadObject> DeserializeSeed<'de> for Object<R> {
    type Value = R::Output;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<R::Output, D::Error> {
        deserializer.deserialize_map(self)
    }
}

impl<'de, R: ReadObject> Visitor<'de> for Object<R> {
    type Value = R::Output;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(R::EXPECTED)
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<R::Output, A::Error> {
        self.0.read(map)
    }
}

/// Passes a borrowed string to a function, with no copy. An integer is passed as its digits.
struct Text<F>(F);

impl<'de, T, F: FnOnce(&str) -> T> DeserializeSeed<'de> for Text<F> {
    type Value = T;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<T, D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<T, F: FnOnce(&str) -> T> Visitor<'_> for Text<F> {
    type Value = T;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a string")
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<T, E> {
        Ok(self.0(text))
    }

    fn visit_u64<E: Error>(self, number: u64) -> Result<T, E> {
        Ok(self.0(&number.to_string()))
    }
}

fn next_word<'de, A: MapAccess<'de>>(map: &mut A, words: &mut Words) -> Result<Arc<str>, A::Error> {
    map.next_value_seed(Text(|word: &str| words.share(word)))
}

fn keep<'de, A: MapAccess<'de>>(map: &mut A, key: String, kept: &mut Map<String, Value>) -> Result<(), A::Error> {
    kept.insert(key, map.next_value()?);
    Ok(())
}

struct GraphReader<'a>(&'a mut StagedGraph);

impl ReadObject for GraphReader<'_> {
    type Output = ();
    const EXPECTED: &'static str = "a graph with the keys `nodes` and `edges`";

    fn read<'de, A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        let mut has_vertices = false;
        while let Some(key) = map.next_key::<String>()? {
            has_vertices |= key == "nodes";
            match key.as_str() {
                "nodes" | "edges" => map.next_value_seed(JgfList {
                    stage: self.0,
                    of_vertices: key == "nodes",
                })?,
                _ => keep(&mut map, key, &mut self.0.extra)?,
            }
        }
        if has_vertices {
            Ok(())
        } else {
            Err(Error::missing_field("nodes"))
        }
    }
}

struct JgfList<'a> {
    stage: &'a mut StagedGraph,
    of_vertices: bool,
}

impl<'de> DeserializeSeed<'de> for JgfList<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_seq(self)
    }
}

impl<'de> Visitor<'de> for JgfList<'_> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(if self.of_vertices {
            "a list of vertices"
        } else {
            "a list of edges"
        })
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<(), A::Error> {
        if self.of_vertices {
            while list.next_element_seed(Object(VertexReader(self.stage)))?.is_some() {}
        } else {
            while list.next_element_seed(Object(EdgeReader(self.stage)))?.is_some() {}
        }
        Ok(())
    }
}

#[derive(Deserialize)]
#[serde(field_identifier, rename_all = "snake_case")]
enum VertexField {
    Id,
    Metadata,
    Other(String),
}

struct VertexReader<'a>(&'a mut StagedGraph);

impl ReadObject for VertexReader<'_> {
    type Output = ();
    const EXPECTED: &'static str = "a vertex with the keys `id` and `metadata`";

    fn read<'de, A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        let stage = self.0;
        let (mut id, mut metadata, mut outer) = (None, None, Map::new());
        while let Some(field) = map.next_key()? {
            match field {
                VertexField::Id => {
                    let read = |text: &str| {
                        (
                            stage.keys.key(text),
                            decimal(text).ok_or_else(|| Box::<str>::from(text)),
                        )
                    };
                    id = Some(map.next_value_seed(Text(read))?);
                }
                VertexField::Metadata => {
                    metadata = Some(map.next_value_seed(Object(MetadataReader(&mut stage.words)))?)
                }
                VertexField::Other(key) => keep(&mut map, key, &mut outer)?,
            }
        }
        let (key, id) = id.ok_or_else(|| A::Error::missing_field("id"))?;
        let metadata = metadata.ok_or_else(|| A::Error::missing_field("metadata"))?;
        let vertex = metadata.into_vertex(id, outer, stage);
        stage.add_vertex(key, vertex).map_err(A::Error::custom)
    }
}

#[derive(Deserialize)]
#[serde(field_identifier, rename_all = "snake_case")]
enum MetadataField {
    Type,
    Basename,
    Name,
    Id,
    UniqId,
    Uuid,
    Rank,
    Size,
    Unit,
    Exclusive,
    Properties,
    Tags,
    State,
    Status,
    Paths,
    Other(String),
}

type SplitPaths = SmallVec<[(Arc<str>, SplitPath); 2]>;

/// A vertex's metadata as it was written.
struct Metadata {
    pool: Pool,
    has_id: bool,
    number: Option<u64>,
    uuid: Uuid,
    rank: Option<i32>,
    paths: SplitPaths,
    other: Map<String, Value>,
}

struct MetadataReader<'a>(&'a mut Words);

impl ReadObject for MetadataReader<'_> {
    type Output = Metadata;
    const EXPECTED: &'static str = "an object with the key `type`";

    fn read<'de, A: MapAccess<'de>>(self, mut map: A) -> Result<Metadata, A::Error> {
        let words = self.0;
        let mut pool = Pool::new(Arc::<str>::default(), None);
        let (mut has_id, mut number, mut uuid, mut rank) = (false, None, Uuid::nil(), None);
        let (mut paths, mut other) = (SplitPaths::new(), Map::new());
        while let Some(field) = map.next_key()? {
            match field {
                MetadataField::Type => pool.kind = next_word(&mut map, words)?,
                MetadataField::Basename => pool.basename = Some(next_word(&mut map, words)?),
                MetadataField::Name => pool.name = Some(next_word(&mut map, words)?),
                MetadataField::Id => {
                    pool.id = map.next_value::<Option<i64>>()?.filter(|&id| id != -1);
                    has_id = true;
                }
                MetadataField::UniqId => number = u64::try_from(map.next_value::<i64>()?).ok(),
                MetadataField::Uuid => {
                    match map.next_value_seed(Text(|text: &str| usual_uuid(text).ok_or_else(|| text.into())))? {
                        Ok(parsed) => uuid = parsed,
                        Err(text) => drop(other.insert("uuid".to_owned(), Value::String(text))),
                    }
                }
                MetadataField::Rank => rank = map.next_value()?,
                MetadataField::Size => pool.size = map.next_value()?,
                MetadataField::Unit => pool.unit = Some(next_word(&mut map, words)?).filter(|unit| !unit.is_empty()),
                MetadataField::Exclusive => pool.exclusive = map.next_value()?,
                MetadataField::Properties => pool.properties = next_labels(&mut map)?,
                MetadataField::Tags => pool.tags = next_labels(&mut map)?,
                MetadataField::State => pool.state = map.next_value()?,
                MetadataField::Status => match map.next_value::<i64>()? {
                    status @ (0 | 1) => pool.down = Some(status == 1),
                    status => {
                        return Err(Error::custom(format!(
                            "status: expected 0 (up) or 1 (down), found {status}"
                        )));
                    }
                },
                MetadataField::Paths => paths = map.next_value_seed(Object(PathsReader(words)))?,
                MetadataField::Other(key) => keep(&mut map, key, &mut other)?,
            }
        }
        if pool.kind.is_empty() {
            return Err(Error::missing_field("type"));
        }
        // As a type of its own it would be accepted, and then no job would be given it.
        let mut counted = [kind::NODE, kind::CORE, kind::GPU, kind::MEMORY].into_iter();
        if let Some(meant) = counted.find(|name| pool.kind.eq_ignore_ascii_case(name) && !pool.is(name)) {
            return Err(Error::custom(format!("type: write {meant:?}, not {:?}", pool.kind)));
        }
        Ok(Metadata {
            pool,
            has_id,
            number,
            uuid,
            rank,
            paths,
            other,
        })
    }
}

/// The UUID, if writing it gives `text` back.
fn usual_uuid(text: &str) -> Option<Uuid> {
    let usual = text.len() == 36 && !text.bytes().any(|byte| byte.is_ascii_uppercase());
    Uuid::try_parse(text).ok().filter(|uuid| usual && !uuid.is_nil())
}

fn next_labels<'de, A: MapAccess<'de>>(map: &mut A) -> Result<Labels, A::Error> {
    let labels = match map.next_value()? {
        Value::Null => Some(Vec::new()),
        Value::Object(labels) => Some(labels.into_iter().map(|(name, value)| (name, Some(value))).collect()),
        Value::Array(names) => names
            .iter()
            .map(|name| Some((name.as_str()?.to_owned(), None)))
            .collect(),
        _ => None,
    };
    labels
        .map(Labels)
        .ok_or_else(|| Error::custom("properties and tags must be an object or a list of names"))
}

impl Metadata {
    /// `key` is the vertex's JGF id, as a number if it is one.
    fn into_vertex(
        self,
        key: Result<u64, Box<str>>,
        outer: Map<String, Value>,
        stage: &mut StagedGraph,
    ) -> StagedVertex {
        let Self { mut pool, paths, .. } = self;
        let number = self.number.or(key.as_ref().ok().copied());
        // Only Fluxion's form has paths, and only there does a vertex without an id get one.
        if !self.has_id && !paths.is_empty() {
            let name = pool.name.as_deref().filter(|_| pool.is(kind::NODE)).unwrap_or_default();
            let suffix = &name[name.trim_end_matches(|last: char| last.is_ascii_digit()).len()..];
            pool.id = suffix.parse().ok().or(number.map(|number| number as i64));
        }
        pool.basename.take_if(|basename| *basename == pool.kind);
        let name = pool.name.take();
        pool.name = name.filter(|name| **name != *pool.name());

        let path = match &paths[..] {
            [(subsystem, path)] if &**subsystem == CONTAINMENT => Some(*path),
            _ => None,
        };
        let in_full = || {
            paths
                .iter()
                .map(|(subsystem, path)| (subsystem.clone(), stage.words.join(*path)))
                .collect()
        };
        let as_text = |keys: Map<String, Value>| (!keys.is_empty()).then(|| Value::Object(keys).to_string().into());
        let rare_fields = RareFields {
            key: key.map_or_else(Some, |key| (Some(key) != number).then(|| key.to_string().into())),
            paths: (path.is_none() && !paths.is_empty()).then(in_full),
            metadata: as_text(self.other),
            outer: as_text(outer),
        };
        let rare_fields = (rare_fields != RareFields::default()).then(|| Box::new(rare_fields));
        let identity = VertexIdentity {
            number: number.unwrap_or_default(),
            uuid: self.uuid,
            rare_fields,
        };
        StagedVertex {
            pool: stage.pool(pool),
            identity,
            numbered: number.is_some(),
            rank: self.rank,
            path,
        }
    }
}

struct PathsReader<'a>(&'a mut Words);

impl ReadObject for PathsReader<'_> {
    type Output = SplitPaths;
    const EXPECTED: &'static str = "an object that maps subsystems to paths";

    fn read<'de, A: MapAccess<'de>>(self, mut map: A) -> Result<SplitPaths, A::Error> {
        let mut paths = SplitPaths::new();
        while let Some(subsystem) = map.next_key_seed(Text(|word: &str| self.0.share(word)))? {
            paths.push((subsystem, map.next_value_seed(Text(|path: &str| self.0.split(path)))?));
        }
        Ok(paths)
    }
}

#[derive(Deserialize)]
#[serde(field_identifier, rename_all = "snake_case")]
enum EdgeField {
    Source,
    Target,
    Metadata,
    Other(String),
}

struct EdgeReader<'a>(&'a mut StagedGraph);

impl ReadObject for EdgeReader<'_> {
    type Output = ();
    const EXPECTED: &'static str = "an edge with the keys `source` and `target`";

    fn read<'de, A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        let stage = self.0;
        let (mut source, mut target, mut metadata, mut outer) = (None, None, ParsedEdgeMetadata::default(), Map::new());
        while let Some(field) = map.next_key()? {
            match field {
                EdgeField::Source => source = Some(map.next_value_seed(Text(|text: &str| stage.keys.key(text)))?),
                EdgeField::Target => target = Some(map.next_value_seed(Text(|text: &str| stage.keys.key(text)))?),
                EdgeField::Metadata => metadata = map.next_value_seed(Object(EdgeMetadataReader(&mut stage.words)))?,
                EdgeField::Other(key) => keep(&mut map, key, &mut outer)?,
            }
        }
        // Earlier releases of Fluxion wrote `"name": {SUBSYSTEM: RELATIONSHIP}`.
        let named = metadata
            .other
            .get("name")
            .and_then(Value::as_object)
            .and_then(|name| name.iter().next());
        let (subsystem, relationship) = named
            .and_then(|(key, value)| Some((key.as_str(), value.as_str()?)))
            .unwrap_or((CONTAINMENT, "contains"));
        let subsystem = metadata.subsystem.unwrap_or_else(|| stage.words.share(subsystem));
        let relationship = metadata.relationship.unwrap_or_else(|| stage.words.share(relationship));
        let edge = StagedEdge {
            source: source.ok_or_else(|| A::Error::missing_field("source"))?,
            target: target.ok_or_else(|| A::Error::missing_field("target"))?,
            relation: stage.relation((subsystem, relationship, metadata.other, outer)),
        };
        stage.add_edge(edge).map_err(A::Error::custom)
    }
}

#[derive(Deserialize)]
#[serde(field_identifier, rename_all = "snake_case")]
enum EdgeMetadataField {
    Subsystem,
    Relationship,
    Other(String),
}

#[derive(Default)]
struct ParsedEdgeMetadata {
    subsystem: Option<Arc<str>>,
    relationship: Option<Arc<str>>,
    other: Map<String, Value>,
}

struct EdgeMetadataReader<'a>(&'a mut Words);

impl ReadObject for EdgeMetadataReader<'_> {
    type Output = ParsedEdgeMetadata;
    const EXPECTED: &'static str = "an object with the keys `subsystem` and `relationship`";

    fn read<'de, A: MapAccess<'de>>(self, mut map: A) -> Result<ParsedEdgeMetadata, A::Error> {
        let mut metadata = ParsedEdgeMetadata::default();
        while let Some(field) = map.next_key()? {
            match field {
                EdgeMetadataField::Subsystem => metadata.subsystem = Some(next_word(&mut map, self.0)?),
                EdgeMetadataField::Relationship => metadata.relationship = Some(next_word(&mut map, self.0)?),
                EdgeMetadataField::Other(key) => keep(&mut map, key, &mut metadata.other)?,
            }
        }
        Ok(metadata)
    }
}

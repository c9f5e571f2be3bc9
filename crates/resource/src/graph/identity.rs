// SPDX-License-Identifier: MPL-2.0
//! The identity of a vertex: its JGF id, UUID and paths, and the keys of its JGF that we don't know.
//!
//! This is the only thing stored for each vertex inside a node, so it is small. A generated graph stores not even
//! this: its numbers are counted and its UUIDs follow from its paths, so they hold over a restart.

use std::borrow::Cow;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use uuid::Uuid;

use super::{CONTAINMENT, Graph, MAX_DEPTH, PartId, Place};

/// For each subsystem, the path from its root to a vertex.
pub type Paths = Vec<(Arc<str>, String)>;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct VertexIdentity {
    /// Fluxion's `uniq_id`.
    pub number: u64,
    /// Nil when none was given.
    #[serde(default, skip_serializing_if = "Uuid::is_nil")]
    pub uuid: Uuid,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rare_fields: Option<Box<RareFields>>,
}

/// The part of an identity that most vertices lack.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct RareFields {
    /// The JGF id, where that is not the number.
    pub key: Option<Box<str>>,
    /// The paths as given, where they may not follow from the edges.
    pub paths: Option<Paths>,
    /// Keys of `metadata` to be written as they were read, as the text of a JSON object.
    pub metadata: Option<Box<str>>,
    /// The same for keys beside `id` and `metadata`.
    pub outer: Option<Box<str>>,
}

impl RareFields {
    pub fn metadata(&self) -> Map<String, Value> {
        kept_keys(self.metadata.as_deref())
    }

    pub fn outer(&self) -> Map<String, Value> {
        kept_keys(self.outer.as_deref())
    }
}

fn kept_keys(text: Option<&str>) -> Map<String, Value> {
    text.and_then(|text| serde_json::from_str(text).ok())
        .unwrap_or_default()
}

impl VertexIdentity {
    pub fn numbered(number: u64) -> Self {
        Self {
            number,
            ..Self::default()
        }
    }

    pub fn key(&self) -> Cow<'_, str> {
        match self
            .rare_fields
            .as_ref()
            .and_then(|rare_fields| rare_fields.key.as_deref())
        {
            Some(key) => Cow::Borrowed(key),
            None => Cow::Owned(self.number.to_string()),
        }
    }

    pub fn paths(&self) -> Option<&Paths> {
        self.rare_fields.as_ref()?.paths.as_ref()
    }
}

/// The identities of the parts of one node.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum PartIdentities {
    /// Numbered in order from this.
    Counted(u64),
    Listed(Arc<[VertexIdentity]>),
}

impl PartIdentities {
    pub fn get(&self, part: PartId) -> Cow<'_, VertexIdentity> {
        match self {
            Self::Counted(first) => Cow::Owned(VertexIdentity::numbered(first + u64::from(part.0))),
            Self::Listed(identities) => Cow::Borrowed(&identities[part.0 as usize]),
        }
    }
}

impl Graph {
    pub(crate) fn identity(&self, place: Place) -> Cow<'_, VertexIdentity> {
        let vertex = self.vertex(place.vertex);
        match (place.part, &vertex.node) {
            (Some(part), Some(node)) => node.identities.get(part),
            _ => Cow::Borrowed(&vertex.identity),
        }
    }

    /// A number above that of every vertex, and above every id that reads as a number.
    pub(crate) fn unused_number(&self) -> u64 {
        let highest = |place| {
            let identity = self.identity(place);
            let key = identity
                .rare_fields
                .as_ref()
                .and_then(|rare_fields| rare_fields.key.as_ref()?.parse::<i64>().ok());
            identity.number.max(key.map_or(0, i64::unsigned_abs))
        };
        self.places().map(highest).max().map_or(0, |highest| highest + 1)
    }

    /// The id of a vertex in JGF.
    pub fn key(&self, place: Place) -> String {
        self.identity(place).key().into_owned()
    }

    /// The UUID of a vertex: the one that it was given, or else one made from its path and rank.
    pub fn uuid(&self, place: Place) -> Uuid {
        self.uuid_at(place, &self.path(place))
    }

    /// As [`Self::uuid`], for a caller that has the path at hand.
    pub(crate) fn uuid_at(&self, place: Place, path: &str) -> Uuid {
        let identity = self.identity(place);
        if !identity.uuid.is_nil() {
            return identity.uuid;
        }
        // FNV-1a. The number is part of it because brokers that share a host share a path.
        const BASIS: u128 = 0x6c62_272e_07bb_0142_62b8_2175_6295_c58d;
        const PRIME: u128 = (1 << 88) + 0x13b;
        let bytes = identity.number.to_le_bytes().into_iter().chain(path.bytes());
        let hash = bytes.fold(BASIS, |hash, byte| (hash ^ u128::from(byte)).wrapping_mul(PRIME));
        uuid::Builder::from_custom_bytes(hash.to_be_bytes()).into_uuid()
    }

    /// The path of a vertex in the containment subsystem, or else in the first that it belongs to.
    pub fn path(&self, place: Place) -> String {
        main_path(&self.paths(place)).to_owned()
    }

    /// The path of a vertex in each subsystem that it belongs to.
    pub fn paths(&self, place: Place) -> Paths {
        if let Some(paths) = self.identity(place).paths() {
            return paths.clone();
        }
        let mut subsystems: Vec<&Arc<str>> = self
            .edges_above(place)
            .iter()
            .chain(self.edges_below(place))
            .map(|edge| &edge.relation.subsystem)
            .collect();
        subsystems.dedup();
        subsystems.sort();
        subsystems.dedup();
        let mut paths: Paths = subsystems
            .into_iter()
            .map(|name| (name.clone(), self.path_in(place, name)))
            .collect();
        if (paths.is_empty() || place.part.is_some()) && !paths.iter().any(|(name, _)| &**name == CONTAINMENT) {
            paths.insert(0, (CONTAINMENT.into(), self.path_in(place, CONTAINMENT)));
        }
        paths
    }

    /// Follows first parents up to a root, or to a vertex whose path was given. The bound ends a walk round a loop.
    fn path_in(&self, place: Place, subsystem: &str) -> String {
        let mut path = String::new();
        let upwards = std::iter::successors(Some(place), |&lower| self.parents(lower, subsystem).next());
        for step in upwards.take(MAX_DEPTH + 1) {
            let identity = self.identity(step);
            if let Some((_, given)) = identity
                .paths()
                .into_iter()
                .flatten()
                .find(|(name, _)| &**name == subsystem)
            {
                path.insert_str(0, given);
                break;
            }
            path.insert_str(0, &self.pool(step).name());
            path.insert(0, '/');
        }
        path
    }
}

/// The containment path, or else the first.
pub(crate) fn main_path(paths: &Paths) -> &str {
    paths
        .iter()
        .find(|(name, _)| &**name == CONTAINMENT)
        .or(paths.first())
        .map_or("", |(_, path)| path)
}

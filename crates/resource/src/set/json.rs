// SPDX-License-Identifier: MPL-2.0
//! R as JSON (RFC 20). All three versions of the RFC's text are read, and the newest is written.
//!
//! A graph is read as a stream, and never held as JSON.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use ferroflux_format::json::{self, JsonError};
use ferroflux_format::{Hostlist, Idset, Timestamp};
use serde::de::{Error as _, IgnoredAny, MapAccess, Visitor};
use serde::ser::SerializeMap;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value;

use super::fraction::FractionEntry;
use super::{Children, Group, Properties, ResourceSet, Scheduling, SetError, Slots};

impl ResourceSet {
    /// Reads R. Other crates call this and not a generic parser, which would compile the whole reader again in each.
    pub fn from_json(bytes: &[u8]) -> Result<ResourceSet, JsonError> {
        json::parse_payload(bytes)
    }
}

#[derive(Serialize)]
struct Written<'a> {
    version: u8,
    execution: WrittenExecution<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    scheduling: Option<&'a Scheduling>,
    #[serde(skip_serializing_if = "Option::is_none")]
    attributes: Option<&'a Value>,
}

#[derive(Serialize)]
struct WrittenExecution<'a> {
    #[serde(rename = "R_lite")]
    groups: &'a [Group],
    starttime: Timestamp,
    expiration: Timestamp,
    #[serde(skip_serializing_if = "Option::is_none")]
    nodelist: Option<&'a [Hostlist]>,
    #[serde(skip_serializing_if = "Properties::is_empty")]
    properties: &'a Properties,
    #[serde(skip_serializing_if = "Option::is_none")]
    nslots: Option<u32>,
    #[serde(skip_serializing_if = "Slots::is_empty")]
    slots: &'a Slots,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    gpu_fractions: Vec<FractionEntry>,
}

impl Serialize for ResourceSet {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let nodelist = match (self.ranks.is_empty(), self.hosts.is_empty()) {
            (true, _) => Some(&[][..]),
            (false, true) => None,
            (false, false) => Some(std::slice::from_ref(&self.hosts)),
        };
        let execution = WrittenExecution {
            groups: &self.groups,
            starttime: self.starttime.unwrap_or_default(),
            expiration: self.expiration.unwrap_or_default(),
            nodelist,
            properties: &self.properties,
            nslots: self.nslots,
            slots: &self.slots,
            gpu_fractions: self
                .gpu_fractions
                .iter()
                .map(|(&(rank, gpu), &fraction)| FractionEntry { rank, gpu, fraction })
                .collect(),
        };
        Written {
            version: 1,
            execution,
            scheduling: self.scheduling.as_deref(),
            attributes: self.attributes.as_deref(),
        }
        .serialize(serializer)
    }
}

#[derive(Deserialize)]
#[serde(expecting = "a resource set (RFC 20)")]
struct ParsedSet {
    version: i64,
    execution: Option<ReadExecution>,
    scheduling: Option<Arc<Scheduling>>,
    attributes: Option<Arc<Value>>,
}

#[derive(Deserialize)]
#[serde(expecting = "an object with the key R_lite")]
struct ReadExecution {
    #[serde(rename = "R_lite")]
    groups: Vec<ReadGroup>,
    starttime: Option<Timestamp>,
    expiration: Option<Timestamp>,
    nodelist: Option<Vec<Hostlist>>,
    properties: Option<Properties>,
    nslots: Option<u32>,
    #[serde(default)]
    slots: Slots,
    #[serde(default)]
    gpu_fractions: Vec<FractionEntry>,
}

#[derive(Deserialize)]
struct ReadGroup {
    rank: Idset,
    children: ReadChildren,
}

/// Other writers may list any types of resource below a node.
#[derive(Deserialize)]
struct ReadChildren {
    #[serde(default)]
    core: Idset,
    #[serde(default)]
    gpu: Idset,
    #[serde(flatten)]
    other: BTreeMap<String, IgnoredAny>,
}

impl ReadExecution {
    fn into_set(self) -> Result<ResourceSet, SetError> {
        let mut hosts = Hostlist::new();
        for list in self.nodelist.iter().flatten() {
            hosts.append(list);
        }
        let mut groups = Vec::with_capacity(self.groups.len());
        let mut ignored_types = BTreeSet::new();
        for ReadGroup { rank, children } in self.groups {
            groups.push(Group {
                ranks: rank,
                children: Children {
                    cores: children.core,
                    gpus: children.gpu,
                },
            });
            ignored_types.extend(children.other.into_keys());
        }
        if let Some(plural) = ["cores", "gpus"].into_iter().find(|name| ignored_types.contains(*name)) {
            return Err(SetError::MisspeltType(plural.to_owned()));
        }
        let mut set = ResourceSet::new(groups, hosts)?;
        if self.nodelist.is_some() && set.hosts.len() != set.node_count() {
            return Err(SetError::HostCount {
                hosts: set.hosts.len(),
                ranks: set.node_count(),
            });
        }
        for (name, ranks) in self.properties.iter().flatten() {
            // Other writers leave a property's ranks as they are when they cut a set down.
            super::check_property(name)?;
            set.adopt_property(name, ranks);
        }
        for group in self.slots.values().flatten().flatten() {
            group.children.check()?;
        }
        let fractions = self.gpu_fractions.iter().map(|it| ((it.rank, it.gpu), it.fraction));
        set.adopt_fractions(&fractions.collect());
        let set_time = |time: &Timestamp| *time != Timestamp::ZERO;
        Ok(ResourceSet {
            starttime: self.starttime.filter(set_time),
            expiration: self.expiration.filter(set_time),
            nslots: self.nslots.filter(|&count| count > 0),
            slots: self.slots,
            ignored_types,
            ..set
        })
    }
}

impl ParsedSet {
    fn into_set(self) -> Result<ResourceSet, SetError> {
        if self.version != 1 {
            return Err(SetError::Version(self.version));
        }
        let graph = self
            .scheduling
            .as_ref()
            .and_then(|scheduling| scheduling.graph.as_ref());
        let set = match (self.execution, graph) {
            (Some(execution), _) => execution.into_set()?,
            (None, Some(graph)) => graph.execution(),
            (None, None) => return Err(SetError::NoExecution),
        };
        Ok(ResourceSet {
            scheduling: self.scheduling,
            attributes: self.attributes,
            ..set
        })
    }
}

impl<'de> Deserialize<'de> for ResourceSet {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        ParsedSet::deserialize(deserializer)?
            .into_set()
            .map_err(D::Error::custom)
    }
}

impl Serialize for Scheduling {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        for (key, value) in &self.other {
            map.serialize_entry(key, value)?;
        }
        if let Some(graph) = &self.graph {
            map.serialize_entry("graph", graph)?;
        }
        map.end()
    }
}

impl<'de> Deserialize<'de> for Scheduling {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(SchedulingVisitor)
    }
}

struct SchedulingVisitor;

impl<'de> Visitor<'de> for SchedulingVisitor {
    type Value = Scheduling;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("an object, such as one with the key `graph`")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Scheduling, A::Error> {
        let mut scheduling = Scheduling::default();
        while let Some(key) = map.next_key::<String>()? {
            let writer = scheduling.other.get("writer").and_then(Value::as_str);
            if key == "graph" && writer.is_none_or(|writer| writer.split(':').next() == Some("fluxion")) {
                scheduling.graph = Some(map.next_value()?);
            } else {
                scheduling.other.insert(key, map.next_value()?);
            }
        }
        Ok(scheduling)
    }
}

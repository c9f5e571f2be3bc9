// SPDX-License-Identifier: MPL-2.0
//! Resource sets and graphs that several tests use.

use std::sync::Arc;

use ferroflux_format::{Idset, json};
use ferroflux_resource::graph::Place;
use ferroflux_resource::{Children, Graph, Group, ResourceSet};
use proptest::test_runner::{Config, RngSeed};
use serde_json::{Value, json};

pub fn seeded() -> Config {
    Config {
        rng_seed: RngSeed::Fixed(1),
        cases: 128,
        failure_persistence: None,
        ..Config::default()
    }
}

pub fn ids(text: &str) -> Idset {
    text.parse().unwrap()
}

pub fn children(cores: &str, gpus: &str) -> Children {
    Children {
        cores: ids(cores),
        gpus: ids(gpus),
    }
}

/// A set of `(ranks, cores, gpus)`, in which rank N is on the host `nN`.
pub fn set(groups: &[(&str, &str, &str)]) -> ResourceSet {
    let ranks: Idset = groups
        .iter()
        .flat_map(|(ranks, ..)| ids(ranks).iter().collect::<Vec<_>>())
        .collect();
    let groups = groups.iter().map(|(ranks, cores, gpus)| Group {
        ranks: ids(ranks),
        children: children(cores, gpus),
    });
    ResourceSet::new(groups, ranks.iter().map(|rank| format!("n{rank}")).collect()).unwrap()
}

pub fn read<T: serde::de::DeserializeOwned>(document: &Value) -> Result<T, String> {
    json::parse(document.to_string().as_bytes()).map_err(|error| error.to_string())
}

/// The one vertex with this path.
pub fn place(graph: &Graph, path: &str) -> Place {
    graph
        .places()
        .find(|&place| graph.path(place) == path)
        .unwrap_or_else(|| panic!("no vertex {path}"))
}

pub fn names(graph: &Graph, places: impl IntoIterator<Item = Place>) -> String {
    places
        .into_iter()
        .map(|place| graph.pool(place).name())
        .collect::<Vec<_>>()
        .join(" ")
}

/// Writes JGF as RFC 40 has it, with ids that are names and no paths or ranks.
#[derive(Default)]
pub struct Jgf {
    pub vertices: Vec<Value>,
    pub edges: Vec<Value>,
}

impl Jgf {
    pub fn vertex(&mut self, key: &str, container: Option<&str>, metadata: Value) {
        self.vertices.push(json!({"id": key, "metadata": metadata}));
        if let Some(container) = container {
            self.edge(container, key, "containment", "contains");
        }
    }

    pub fn edge(&mut self, source: &str, target: &str, subsystem: &str, relationship: &str) {
        let metadata = json!({"subsystem": subsystem, "relationship": relationship});
        self.edges
            .push(json!({"source": source, "target": target, "metadata": metadata}));
    }

    pub fn to_json(&self) -> Value {
        json!({"nodes": self.vertices, "edges": self.edges})
    }

    /// Two racks of two nodes, each with two sockets of two cores and 4 GB. A feed supplies a PDU for each rack.
    pub fn site() -> Self {
        let mut jgf = Self::default();
        jgf.vertex("site", None, json!({"type": "cluster", "name": "site"}));
        jgf.vertex("licence", Some("site"), json!({"type": "licence", "size": 10}));
        jgf.vertex(
            "feed",
            None,
            json!({"type": "power", "name": "feed", "size": 900, "unit": "W"}),
        );
        for rack in 0..2 {
            let (key, pdu) = (format!("rack{rack}"), format!("pdu{rack}"));
            jgf.vertex(&key, Some("site"), json!({"type": "rack", "id": rack}));
            jgf.vertex(
                &pdu,
                None,
                json!({"type": "power", "basename": "pdu", "id": rack, "size": 600, "unit": "W"}),
            );
            jgf.edge(&pdu, "feed", "power", "conduit_of");
            for id in [2 * rack, 2 * rack + 1] {
                jgf.node(&key, id);
                jgf.edge(&pdu, &format!("n{id}"), "power", "supplies");
            }
        }
        jgf
    }

    fn node(&mut self, rack: &str, id: u32) {
        let node = format!("n{id}");
        self.vertex(&node, Some(rack), json!({"type": "node", "basename": "n", "id": id}));
        for id in 0..2 {
            let socket = format!("{node}s{id}");
            self.vertex(&socket, Some(&node), json!({"type": "socket", "id": id}));
            for id in [2 * id, 2 * id + 1] {
                self.vertex(
                    &format!("{node}c{id}"),
                    Some(&socket),
                    json!({"type": "core", "id": id}),
                );
            }
            let memory = json!({"type": "memory", "id": id, "size": 4, "unit": "GB"});
            self.vertex(&format!("{socket}m"), Some(&socket), memory);
        }
    }
}

pub fn site() -> Arc<Graph> {
    read(&Jgf::site().to_json()).unwrap()
}

/// The R of [`site`], with its graph.
pub fn site_resources() -> ResourceSet {
    read(&json!({"version": 1, "scheduling": {"graph": Jgf::site().to_json()}})).unwrap()
}

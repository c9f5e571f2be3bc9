// SPDX-License-Identifier: MPL-2.0
//! The tree of resources that a job asks for (RFC 14).

use ferroflux_format::Count;
use ferroflux_resource::{GpuFraction, ResourceSet};
use serde::{Deserialize, Serialize};

/// One vertex of a request: some number of a type of resource, each of which contains the resources in `with`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a resource: an object with a type and a count")]
pub struct Resource {
    /// The type to match, or [`Resource::SLOT`] to group resources for tasks.
    #[serde(rename = "type")]
    pub kind: String,
    /// How many, for each of the parent.
    pub count: Count,
    /// The unit of `count`, such as `GB`. For GPUs, a percentage asks for that fraction of each.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unit: Option<String>,
    /// Whether no other job may use it. The default is true at and below a slot, and false elsewhere.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exclusive: Option<bool>,
    /// The name by which tasks refer to a slot.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub label: Option<String>,
    /// Which resources of the type may match.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
    /// The resources that each one must contain.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub with: Vec<Resource>,
}

impl Resource {
    /// The reserved type of a task slot.
    pub const SLOT: &str = "slot";
    /// The type of a node.
    pub const NODE: &str = "node";
    /// The type of a processor core.
    pub const CORE: &str = "core";
    /// The type of a GPU.
    pub const GPU: &str = "gpu";
    /// The type of a pool of memory.
    pub const MEMORY: &str = "memory";

    /// Exactly `count` of a type, holding `with`.
    pub fn new(kind: &str, count: u64, with: Vec<Resource>) -> Resource {
        let (kind, count) = (kind.to_owned(), Count::Exact(count));
        Resource {
            kind,
            count,
            unit: None,
            exclusive: None,
            label: None,
            id: None,
            with,
        }
    }

    /// Exactly `count` labelled slots, each holding `with`.
    pub fn slot(label: &str, count: u64, with: Vec<Resource>) -> Resource {
        Resource {
            label: Some(label.to_owned()),
            ..Resource::new(Resource::SLOT, count, with)
        }
    }

    /// Whether this is a task slot.
    pub fn is_slot(&self) -> bool {
        self.kind == Resource::SLOT
    }

    /// The fraction of each GPU that this asks for, unless it asks for whole ones or for something else.
    pub fn gpu_fraction(&self) -> Option<GpuFraction> {
        let unit = self.unit.as_deref()?;
        GpuFraction::from_unit(unit).filter(|_| self.kind == Resource::GPU && self.with.is_empty())
    }

    /// For a node: whether the job holds all of it. `in_exclusive` tells whether it lies in a slot or in something else
    /// that is exclusive. The schema of RFC 25 has a job ask for whole nodes on the slot inside them.
    pub fn is_whole_node(&self, in_exclusive: bool) -> bool {
        let by_slot = || {
            self.with
                .iter()
                .any(|slot| slot.is_slot() && slot.exclusive == Some(true))
        };
        self.exclusive.unwrap_or_else(|| in_exclusive || by_slot())
    }

    /// Every vertex of a request, parents first.
    pub fn walk(resources: &[Resource]) -> impl Iterator<Item = &Resource> {
        let mut pending: Vec<&Resource> = resources.iter().rev().collect();
        std::iter::from_fn(move || {
            let vertex = pending.pop()?;
            pending.extend(vertex.with.iter().rev());
            Some(vertex)
        })
    }

    /// The smallest total count of the vertices that `wanted` selects, and whether it is exact: no range can raise it.
    pub fn total(resources: &[Resource], wanted: &impl Fn(&Resource) -> bool) -> (u64, bool) {
        resources.iter().fold((0, true), |(sum, exact), vertex| {
            let (each, each_exact) = if wanted(vertex) {
                (1, true)
            } else {
                Resource::total(&vertex.with, wanted)
            };
            let fixed = each == 0 || (each_exact && vertex.count.exact().is_some());
            (
                sum.saturating_add(each.saturating_mul(vertex.count.min())),
                exact && fixed,
            )
        })
    }

    /// How many of a type a request amounts to, with each count at the value that `value` picks. Fractions of GPUs are
    /// added up, and their sum is rounded up.
    pub fn amount(resources: &[Resource], kind: &str, value: fn(&Count) -> u64) -> u64 {
        let parts = Resource::parts(resources, kind, value);
        u64::try_from(parts.div_ceil(GpuFraction::PARTS.into())).unwrap_or(u64::MAX)
    }

    /// [`Self::amount`] in the parts that fractions are counted in.
    fn parts(resources: &[Resource], kind: &str, value: fn(&Count) -> u64) -> u128 {
        let mut sum = 0u128;
        for vertex in resources {
            let each = if vertex.kind == kind {
                vertex
                    .gpu_fraction()
                    .map_or(GpuFraction::PARTS, GpuFraction::parts)
                    .into()
            } else {
                Resource::parts(&vertex.with, kind, value)
            };
            sum = sum.saturating_add(each.saturating_mul(value(&vertex.count).into()));
        }
        sum
    }

    /// A request for `nodes` nodes like those of a job that asked for `resources` and holds `held`. There is none
    /// unless the job asked for one kind of node or one kind of slot.
    pub fn on_nodes(
        resources: &[Resource],
        held: &ResourceSet,
        nodes: u64,
        is_node: impl Fn(&Resource) -> bool,
    ) -> Option<Resource> {
        let times = |vertex: &Resource, count| Resource {
            count: Count::Exact(count),
            ..vertex.clone()
        };
        match resources {
            [node] if is_node(node) => Some(times(node, nodes)),
            [slot] if slot.is_slot() => match &slot.with[..] {
                [node] if is_node(node) && node.count.exact() == Some(1) => Some(times(slot, nodes)),
                inner if Resource::walk(inner).any(&is_node) => None,
                inner => {
                    // As many slots on each as the job has on its fullest node.
                    let cores = held
                        .groups()
                        .iter()
                        .map(|group| group.children.cores.len() as u64)
                        .max();
                    let in_slot = Resource::total(inner, &|vertex| vertex.kind == Resource::CORE).0;
                    let slots = cores.and_then(|cores| cores.checked_div(in_slot)).unwrap_or(1).max(1);
                    let slots = Resource {
                        exclusive: None,
                        ..times(slot, slots)
                    };
                    Some(Resource::new(Resource::NODE, nodes, vec![slots]))
                }
            },
            _ => None,
        }
    }
}

/// The smallest numbers of resources that would satisfy a request. Zero means that it does not name the type.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Totals {
    /// Nodes.
    pub nodes: u64,
    /// Cores.
    pub cores: u64,
    /// GPUs, with the sum of any fractions rounded up.
    pub gpus: u64,
    /// Task slots.
    pub slots: u64,
    /// Whether it asks for whole nodes, and so gets however many cores and GPUs they have.
    pub whole_nodes: bool,
}

impl Totals {
    /// Adds up a request, taking each range at its minimum.
    pub fn of(resources: &[Resource]) -> Totals {
        let total = |kind: &str| Resource::total(resources, &|vertex| vertex.kind == kind).0;
        Totals {
            nodes: total(Resource::NODE),
            cores: total(Resource::CORE),
            gpus: Resource::amount(resources, Resource::GPU, |count| count.min()),
            slots: total(Resource::SLOT),
            whole_nodes: has_whole_nodes(resources, false),
        }
    }
}

fn has_whole_nodes(resources: &[Resource], inherited: bool) -> bool {
    resources.iter().any(|vertex| {
        let exclusive = vertex.exclusive.unwrap_or(inherited || vertex.is_slot());
        if vertex.kind == Resource::NODE {
            vertex.is_whole_node(inherited)
        } else {
            has_whole_nodes(&vertex.with, exclusive)
        }
    })
}

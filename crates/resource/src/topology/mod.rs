// SPDX-License-Identifier: MPL-2.0
//! The hardware of one node: cores with their threads, GPUs, and the NUMA domains and packages that hold them.
//!
//! Cores are numbered as hwloc numbers them, from 0 and without gaps, and those numbers are the core ids of R.

mod hwloc;

use std::collections::BTreeMap;

use ferroflux_format::Idset;
use serde::{Deserialize, Serialize};

use crate::graph::shape::push_leaves;
use crate::graph::{PartId, Pool, ShapePart, kind};
use crate::{Children, Shape};

pub use hwloc::HwlocError;

/// How many leading bits of a domain's size are kept. Nodes of one model report sizes that differ by a few MiB, and
/// would otherwise each need a shape of their own.
const MEMORY_BITS: u32 = 10;

/// The hardware of one node.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Topology {
    /// The cores. The index of each is its id.
    pub cores: Vec<Core>,
    /// The GPUs, by ascending id.
    pub gpus: Vec<Gpu>,
    /// The bytes of memory in each NUMA domain that has a core, by the system's number for the domain.
    pub memory: BTreeMap<u32, u64>,
}

/// A core.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Core {
    /// Its hardware threads, by the numbers that `sched_setaffinity` takes.
    pub cpus: Idset,
    /// Its package, counted from 0.
    pub package: u32,
    /// Its NUMA domain.
    pub domain: u32,
}

/// A GPU.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Gpu {
    /// Its id in R: its place among all GPUs of the node, also those that the instance does not have.
    pub id: u32,
    /// Who made it.
    pub vendor: Vendor,
    /// The NUMA domain that it is nearest to, if it is nearer to one than to the others.
    pub domain: Option<u32>,
    /// The name by which the instance was given it, if the driver's files do not say which device that is. The UUID of
    /// a MIG instance is such a name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
}

/// The maker of a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Vendor {
    /// NVIDIA.
    Nvidia,
    /// AMD.
    Amd,
    /// Intel.
    Intel,
    /// Another.
    Other,
}

/// The cores and GPUs of one NUMA domain of one package.
#[derive(Default)]
struct Locality {
    children: Children,
    memory: u64,
}

impl Topology {
    /// A topology of these parts. The size of each domain is rounded down, by less than 0.2%.
    pub fn new(cores: Vec<Core>, mut gpus: Vec<Gpu>, mut memory: BTreeMap<u32, u64>) -> Self {
        gpus.sort_by_key(|gpu| gpu.id);
        memory.retain(|domain, _| cores.iter().any(|core| core.domain == *domain));
        for bytes in memory.values_mut() {
            *bytes &= u64::MAX << (u64::BITS - bytes.leading_zeros()).saturating_sub(MEMORY_BITS);
        }
        Self { cores, gpus, memory }
    }

    /// The cores and GPUs, as R lists them.
    pub fn children(&self) -> Children {
        Children {
            cores: Idset::below(self.cores.len() as u32),
            gpus: self.gpus.iter().map(|gpu| gpu.id).collect(),
        }
    }

    /// The hardware threads of some cores, or `None` if the node lacks one of the cores.
    pub fn cpus(&self, cores: &Idset) -> Option<Idset> {
        cores.iter().try_fold(Idset::new(), |mut cpus, core| {
            cpus.insert_all(&self.cores.get(core as usize)?.cpus);
            Some(cpus)
        })
    }

    /// The GPU with this id.
    pub fn gpu(&self, id: u32) -> Option<&Gpu> {
        self.gpus.iter().find(|gpu| gpu.id == id)
    }

    /// The bytes of memory in all.
    pub fn total_memory(&self) -> u64 {
        self.memory
            .values()
            .fold(0, |total, &bytes| total.saturating_add(bytes))
    }

    /// The inside of a node that has this hardware, of which it offers `offered` and `memory` bytes.
    ///
    /// Sockets hold the cores, GPUs and memory, through NUMA domains where a socket has several. Each domain gives
    /// its share of the memory. Cores and GPUs that this topology lacks go directly into the node.
    pub fn shape(&self, offered: &Children, memory: u64) -> Shape {
        let (mut localities, mut loose) = self.localities(offered);
        let of_domain = |domain: &u32| u128::from(self.memory.get(domain).copied().unwrap_or_default());
        let total: u128 = localities.keys().map(|(_, domain)| of_domain(domain)).sum();
        let mut left = memory >> 20;
        let mut last = None;
        for ((_, domain), locality) in localities.iter_mut().filter(|((_, domain), _)| of_domain(domain) > 0) {
            let share = (u128::from(memory >> 20) * of_domain(domain) / total) as u64;
            locality.memory = share << 20;
            left -= share;
            last = Some(locality);
        }
        last.unwrap_or(&mut loose).memory += left << 20;

        let localities: Vec<_> = localities.into_iter().collect();
        let mut parts = Vec::new();
        let push = |parts: &mut Vec<ShapePart>, kind: &str, id: u32, parent| {
            parts.push(ShapePart::new(Pool::new(kind, Some(id.into())), parent));
            Some(PartId(parts.len() as u32 - 1))
        };
        let mut number = 0;
        for package in localities.chunk_by(|one, another| one.0.0 == another.0.0) {
            let socket = push(&mut parts, kind::SOCKET, package[0].0.0, None);
            for (_, locality) in package {
                let parent = if package.len() > 1 {
                    push(&mut parts, kind::NUMA, number, socket)
                } else {
                    socket
                };
                push_leaves(&mut parts, parent, &locality.children, locality.memory, number);
                number += 1;
            }
        }
        push_leaves(&mut parts, None, &loose.children, loose.memory, number);
        Shape::new(parts)
    }

    /// Sorts `offered` by package and domain. The second result holds what has no known place.
    fn localities(&self, offered: &Children) -> (BTreeMap<(u32, u32), Locality>, Locality) {
        let mut localities: BTreeMap<(u32, u32), Locality> = BTreeMap::new();
        let mut loose = Locality::default();
        for id in offered.cores.iter() {
            let core = self.cores.get(id as usize);
            let locality = core.map(|core| localities.entry((core.package, core.domain)).or_default());
            locality.unwrap_or(&mut loose).children.cores.insert(id);
        }
        for id in offered.gpus.iter() {
            let domain = self.gpu(id).and_then(|gpu| gpu.domain);
            let near = localities.iter_mut().find(|((_, other), _)| Some(*other) == domain);
            near.map_or(&mut loose, |(_, locality)| locality)
                .children
                .gpus
                .insert(id);
        }
        (localities, loose)
    }
}

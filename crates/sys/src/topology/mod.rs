// SPDX-License-Identifier: MPL-2.0
//! Finding the hardware of this node in sysfs.
//!
//! Cores come in hwloc's order: by package, NUMA domain, L3 cache and L2 cache, each placed by its lowest hardware
//! thread. A level that sysfs lacks is taken to have one member, so that a container still gets its cores.

mod gpus;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::path::Path;
use std::{fs, io};

use ferroflux_format::Idset;
use ferroflux_resource::Topology;
use ferroflux_resource::topology::Core;
pub use gpus::{gpu_files, show_gpus};

use crate::affinity::CpuMask;

/// How much of the node to report.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DiscoveryScope {
    /// The hardware threads that this thread may run on, and the GPUs that its environment makes visible.
    Given,
    /// Everything that is online.
    Whole,
}

/// The hardware of this node.
pub fn discover(scope: DiscoveryScope) -> io::Result<Topology> {
    let root = Path::new("/sys");
    let cpus = match list(&root.join("devices/system/cpu/online")).filter(|_| scope == DiscoveryScope::Whole) {
        Some(online) => online,
        None => CpuMask::of_this_thread()?.cpus(),
    };
    let mut topology = read(root, &cpus);
    topology.gpus = gpus::discover(scope);
    if topology.memory.is_empty() {
        let system = rustix::system::sysinfo();
        let memory = BTreeMap::from([(0, system.totalram.saturating_mul(system.mem_unit.into()))]);
        topology = Topology::new(topology.cores, topology.gpus, memory);
    }
    Ok(topology)
}

/// The cores and memory of the hardware threads `cpus`, as the sysfs tree at `root` describes them.
fn read(root: &Path, cpus: &Idset) -> Topology {
    let (domains, memory) = domains(&root.join("devices/system/node"));
    let [mut drawers, mut books, mut packages, mut l3_caches, mut l2_caches] = Default::default();
    // Only IBM Z has books and drawers, which hold its packages.
    let first = cpus.first().unwrap_or_default();
    let has_books = root
        .join(format!("devices/system/cpu/cpu{first}/topology/book_siblings_list"))
        .exists();
    let mut unplaced = cpus.clone();
    let mut cores = Vec::new();
    while let Some(cpu) = unplaced.first() {
        let directory = root.join(format!("devices/system/cpu/cpu{cpu}"));
        let sharing = |file: &str| list(&directory.join(file)).filter(|threads| threads.contains(cpu));
        let threads = sharing("topology/thread_siblings_list").unwrap_or_else(|| Idset::single(cpu));
        let package = lowest_thread(&mut packages, cpu, || sharing("topology/core_siblings_list"));
        let l3_cache = lowest_thread(&mut l3_caches, cpu, || sharing("cache/index3/shared_cpu_list"));
        let l2_cache = lowest_thread(&mut l2_caches, cpu, || sharing("cache/index2/shared_cpu_list"));
        let book = has_books.then(|| {
            let drawer = lowest_thread(&mut drawers, cpu, || sharing("topology/drawer_siblings_list"));
            (
                drawer,
                lowest_thread(&mut books, cpu, || sharing("topology/book_siblings_list")),
            )
        });
        let domain = domains.iter().find(|(_, threads)| threads.contains(cpu));
        let order = (
            book,
            package,
            domain.map(|(_, threads)| threads.first()),
            l3_cache,
            l2_cache,
            threads.first(),
        );
        let domain = domain.map_or(0, |(number, _)| *number);
        cores.push((
            order,
            Core {
                cpus: threads.intersection(&unplaced),
                package,
                domain,
            },
        ));
        unplaced.remove_all(&threads);
    }
    cores.sort_by_key(|(order, _)| *order);
    let packages: Idset = cores.iter().map(|(_, core)| core.package).collect();
    let counted = |core: Core| Core {
        package: packages.position(core.package).unwrap_or_default() as u32,
        ..core
    };
    Topology::new(
        cores.into_iter().map(|(_, core)| counted(core)).collect(),
        Vec::new(),
        memory,
    )
}

/// The lowest hardware thread of the group that `cpu` is in, or 0 if it is in none. Each group is read only once.
fn lowest_thread(groups: &mut Vec<Idset>, cpu: u32, read: impl FnOnce() -> Option<Idset>) -> u32 {
    if !groups.iter().any(|group| group.contains(cpu)) {
        groups.extend(read());
    }
    groups
        .iter()
        .find(|group| group.contains(cpu))
        .and_then(Idset::first)
        .unwrap_or_default()
}

/// The hardware threads and the bytes of memory of each NUMA domain.
fn domains(directory: &Path) -> (Vec<(u32, Idset)>, BTreeMap<u32, u64>) {
    let (mut threads, mut memory) = (Vec::new(), BTreeMap::new());
    for number in list(&directory.join("online")).unwrap_or_default().iter() {
        let domain = directory.join(format!("node{number}"));
        threads.extend(list(&domain.join("cpulist")).map(|cpus| (number, cpus)));
        let kibibytes = text(&domain.join("meminfo")).and_then(|text| value_after(&text, "MemTotal:"));
        memory.extend(kibibytes.map(|kibibytes| (number, kibibytes.saturating_mul(1024))));
    }
    (threads, memory)
}

fn text(file: &Path) -> Option<String> {
    fs::read_to_string(file).ok()
}

fn list(file: &Path) -> Option<Idset> {
    text(file)?.trim().parse().ok()
}

/// The number that follows the word `key`.
fn value_after(text: &str, key: &str) -> Option<u64> {
    text.split_whitespace()
        .skip_while(|&word| word != key)
        .nth(1)?
        .parse()
        .ok()
}

// SPDX-License-Identifier: MPL-2.0
//! The GPUs of this node: which an instance has, which device files they need, and how a task is told of them.
//!
//! A GPU's id is its place among all GPUs of the node: NVIDIA's, then AMD's, then Intel's. Those that this process
//! can't open keep their places, because the R of a nested instance has the ids of the enclosing one. A vendor's
//! library counts only its own GPUs, and only those that it can open. So the numbers in its variable are not ids.

mod amd;
mod files;
mod intel;
mod nvidia;
#[cfg(test)]
mod tests;

use std::path::PathBuf;
use std::sync::LazyLock;

use ferroflux_format::Idset;
use ferroflux_resource::Topology;
use ferroflux_resource::topology::{Gpu, Vendor};

use super::DiscoveryScope;
use crate::spawn::SpawnEnvironment;
use files::{Access, SystemFiles};

/// Read when a job first has a GPU, because a driver may take long to answer.
static OF_THIS_NODE: LazyLock<NodeGpus> = LazyLock::new(|| NodeGpus::read(&SystemFiles::of_this_node()));

/// The GPUs that an instance on this node has.
pub(super) fn discover(scope: DiscoveryScope) -> Vec<Gpu> {
    NodeGpus::read(&SystemFiles::of_this_node()).offered(scope, &|name| std::env::var(name).ok())
}

/// The device files that a job needs for its `gpus`.
pub fn gpu_files(gpus: &Idset, topology: &Topology) -> Vec<PathBuf> {
    NodeGpus::needed_for(gpus).files(gpus, topology)
}

/// Lets a task see `gpus` and no others. If its cgroup will keep it to some GPUs, those are `contained_to`.
pub fn show_gpus(gpus: &Idset, contained_to: Option<&Idset>, topology: &Topology, environment: &mut SpawnEnvironment) {
    NodeGpus::needed_for(gpus).show(gpus, contained_to, topology, environment);
}

/// Looks up an environment variable.
type Variables<'a> = &'a dyn Fn(&str) -> Option<String>;

/// A GPU, or a partition of one that is scheduled as a GPU.
#[derive(Clone)]
struct Device {
    vendor: Vendor,
    /// The PCI address of its card, if that is known.
    address: Option<String>,
    /// The NUMA domain that it is nearest to.
    domain: Option<u32>,
    /// The UUID of its card, as its vendor's variable has it: `GPU-` and hexadecimal digits.
    uuid: Option<String>,
    /// What stands for it in its vendor's variable, if its number does not.
    name: Option<String>,
    /// How many devices its vendor's library may count it as.
    tiles: usize,
    /// Its device files.
    files: Vec<PathBuf>,
    access: Access,
}

impl Device {
    /// A device of which nothing more is known yet.
    fn new(vendor: Vendor, access: Access) -> Device {
        Device {
            vendor,
            address: None,
            domain: None,
            uuid: None,
            name: None,
            tiles: 1,
            files: Vec::new(),
            access,
        }
    }

    /// The card at a PCI address, with its files in `/dev/dri`.
    fn at(system: &SystemFiles, vendor: Vendor, address: &str) -> Device {
        Device {
            address: Some(address.to_owned()),
            domain: system.numa_domain(address),
            files: system.drm_files(address),
            ..Device::new(vendor, Access::Open)
        }
    }

    /// Whether an entry of its vendor's variable is its card's UUID, or the start of it.
    fn has_uuid(&self, entry: &str) -> bool {
        let start = self.uuid.as_ref().and_then(|uuid| uuid.get(..entry.len()));
        entry.len() > "GPU-".len() && start.is_some_and(|start| start.eq_ignore_ascii_case(entry))
    }
}

/// A device with its id.
type Numbered<'a> = (u32, &'a Device);

/// One of a task's GPUs.
struct Shown<'a> {
    id: u32,
    /// Its place among the vendor's GPUs that the task can open.
    number: usize,
    /// The place of its first tile among the tiles of those.
    first_tile: usize,
    device: Option<&'a Device>,
    /// See [`Gpu::name`].
    given_name: Option<&'a str>,
}

/// All GPUs of a node.
struct NodeGpus {
    /// By id.
    devices: Vec<Device>,
    /// The device files of GPUs that this process may open and that none of `devices` is known to need.
    unclaimed: Vec<PathBuf>,
    /// Whether `devices` are only a guess, which serves configured GPUs and is not reported as discovered.
    is_guess: bool,
}

impl NodeGpus {
    fn read(system: &SystemFiles) -> NodeGpus {
        let mut devices = nvidia::find(system);
        let is_guess = devices.first().is_some_and(|first| first.address.is_none()) && !nvidia::has_driver(system);
        devices.extend(amd::find(system));
        devices.extend(intel::find(system));
        let mut unclaimed = system.open_gpu_files();
        unclaimed.retain(|file| !devices.iter().any(|device| device.files.contains(file)));
        NodeGpus {
            devices,
            unclaimed,
            is_guess,
        }
    }

    /// This node's GPUs, unless a job that has `gpus` can do without reading them.
    fn needed_for(gpus: &Idset) -> &'static NodeGpus {
        static NONE: NodeGpus = NodeGpus {
            devices: Vec::new(),
            unclaimed: Vec::new(),
            is_guess: false,
        };
        if gpus.is_empty() { &NONE } else { &OF_THIS_NODE }
    }

    fn device(&self, id: u32) -> Option<&Device> {
        self.devices.get(id as usize)
    }

    /// The GPUs that an instance has, by ascending id.
    ///
    /// A request can't say which vendor's GPU it needs, so only the first vendor on the node counts. The others' are
    /// most often there to drive a screen.
    fn offered(&self, scope: DiscoveryScope, variables: Variables) -> Vec<Gpu> {
        let mut devices: Vec<Numbered> = (0..).zip(&self.devices).collect();
        devices.retain(|(_, device)| device.access != Access::Absent);
        let Some(vendor) = devices
            .first()
            .filter(|_| !self.is_guess)
            .map(|(_, device)| device.vendor)
        else {
            return Vec::new();
        };
        devices.retain(|(_, device)| device.vendor == vendor);
        let mut gpus = Vec::new();
        if scope == DiscoveryScope::Given {
            devices.retain(|(_, device)| device.access == Access::Open);
            devices = match vendor {
                Vendor::Amd => amd::visible(devices, variables),
                Vendor::Intel => intel::visible(devices, variables),
                Vendor::Nvidia | Vendor::Other => nvidia::visible(devices, variables, &mut gpus),
            };
        }
        for (id, device) in devices {
            gpus.push(Gpu {
                id,
                vendor,
                domain: device.domain,
                name: None,
            });
        }
        gpus.sort_by_key(|gpu| gpu.id);
        gpus.dedup();
        gpus
    }

    /// The device files of `gpus`. Where it is not known which those are, it lists all that they may be.
    fn files(&self, gpus: &Idset, topology: &Topology) -> Vec<PathBuf> {
        let mut files = Vec::new();
        for id in gpus.iter() {
            if given_name(topology, id).is_some() {
                for device in &self.devices {
                    if device.vendor == Vendor::Nvidia && device.access == Access::Open {
                        files.extend_from_slice(&device.files);
                    }
                }
                files.extend_from_slice(&self.unclaimed);
            } else {
                let known = self.device(id).map(|device| &device.files);
                files.extend_from_slice(known.filter(|files| !files.is_empty()).unwrap_or(&self.unclaimed));
            }
        }
        files.sort();
        files.dedup();
        files
    }

    fn show(
        &self,
        gpus: &Idset,
        contained_to: Option<&Idset>,
        topology: &Topology,
        environment: &mut SpawnEnvironment,
    ) {
        let of = |vendor| self.shown(vendor, gpus, contained_to, topology);
        let has = |vendor| {
            topology.gpus.iter().any(|gpu| gpu.vendor == vendor) || self.devices.iter().any(|it| it.vendor == vendor)
        };
        let of_nvidia = of(Vendor::Nvidia);
        nvidia::show(&of_nvidia, environment);
        if has(Vendor::Amd) {
            amd::show(&of(Vendor::Amd), !of_nvidia.is_empty(), environment);
        }
        if has(Vendor::Intel) {
            intel::show(&of(Vendor::Intel), environment);
        }
    }

    /// Those of `gpus` that a vendor made. A configured GPU that the node lacks is taken for NVIDIA's.
    fn shown<'a>(
        &'a self,
        vendor: Vendor,
        gpus: &Idset,
        contained_to: Option<&Idset>,
        topology: &'a Topology,
    ) -> Vec<Shown<'a>> {
        let (mut shown, mut before) = (Vec::new(), Vec::new());
        for id in 0..gpus.last().map_or(0, |last| last + 1) {
            let given_name = given_name(topology, id);
            let device = self.device(id).filter(|_| given_name.is_none());
            let is_counted = match device {
                Some(device) => device.vendor == vendor && device.access == Access::Open,
                None => vendor == Vendor::Nvidia,
            };
            if !is_counted || contained_to.is_some_and(|allowed| !allowed.contains(id)) {
                continue;
            }
            if gpus.contains(id) {
                let (number, first_tile) = (before.len(), before.iter().sum());
                shown.push(Shown {
                    id,
                    number,
                    first_tile,
                    device,
                    given_name,
                });
            }
            before.push(device.map_or(1, |device| device.tiles));
        }
        shown
    }
}

fn given_name(topology: &Topology, id: u32) -> Option<&str> {
    topology.gpu(id)?.name.as_deref()
}

/// The entries of a vendor's variable.
fn entries(list: &str) -> impl Iterator<Item = &str> {
    list.split(',').map(str::trim)
}

/// The value of a vendor's variable. An empty one would mean "all" to some libraries, and -1 means "none" to each.
fn list_of(entries: impl IntoIterator<Item = impl ToString>) -> String {
    let entries: Vec<String> = entries.into_iter().map(|entry| entry.to_string()).collect();
    if entries.is_empty() {
        "-1".to_owned()
    } else {
        entries.join(",")
    }
}

/// The one item that there is. A UUID that is cut so short that it fits several GPUs names none.
fn only<T>(mut items: impl Iterator<Item = T>) -> Option<T> {
    items.next().filter(|_| items.next().is_none())
}

// SPDX-License-Identifier: MPL-2.0
//! Finding NVIDIA and AMD GPUs: the PCI devices that those vendors' drivers have bound.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use ferroflux_format::Idset;
use ferroflux_resource::topology::{Gpu, Vendor};
use rustix::fs::{Access, access};
use rustix::io::Errno;

use super::{text, value_after};

/// The PCI classes of display controllers and of processing accelerators. The drivers bind bridges too.
const CLASSES: [&str; 2] = ["0x03", "0x12"];

/// The device files of each GPU, by its id.
static FILES: LazyLock<Vec<Vec<PathBuf>>> = LazyLock::new(|| {
    let (root, nvidia) = (Path::new("/sys"), |minor: u64| {
        PathBuf::from(format!("/dev/nvidia{minor}"))
    });
    let files = |address: &String| {
        let information = text(&Path::new("/proc/driver/nvidia/gpus").join(address).join("information"));
        let drm = root.join("bus/pci/devices").join(address).join("drm");
        let drm = names(&drm)
            .map(|name| Path::new("/dev/dri").join(name))
            .filter(|file| file.exists());
        information
            .and_then(|text| value_after(&text, "Minor:"))
            .map(nvidia)
            .into_iter()
            .chain(drm)
            .collect()
    };
    match addresses(root).1 {
        // Without sysfs, the best guess is that NVIDIA's come in the order of their files.
        none if none.is_empty() => (0..)
            .map(nvidia)
            .take_while(|file| file.exists())
            .map(|file| vec![file])
            .collect(),
        addresses => addresses.iter().map(files).collect(),
    }
});

/// The device files of some GPUs.
pub fn gpu_files(gpus: &Idset) -> Vec<PathBuf> {
    (0..)
        .zip(&*FILES)
        .filter(|(id, _)| gpus.contains(*id))
        .flat_map(|(_, files)| files.clone())
        .collect()
}

/// The GPUs that this process's cgroup keeps it from. A vendor's library does not count them.
pub fn withheld_gpus() -> Idset {
    let is_withheld = |file: &PathBuf| access(file, Access::READ_OK) == Err(Errno::PERM);
    (0..)
        .zip(&*FILES)
        .filter(|(_, files)| files.iter().any(is_withheld))
        .map(|(id, _)| id)
        .collect()
}

/// The GPUs of the node. NVIDIA's are numbered in PCI order, and AMD's in the order that ROCm uses.
///
/// R has one list of GPUs, and each vendor's runtime counts from 0, so on a node with both only NVIDIA's count.
pub fn find(root: &Path) -> Vec<Gpu> {
    let (vendor, addresses) = addresses(root);
    let domain = |address: &str| {
        text(&root.join("bus/pci/devices").join(address).join("numa_node"))?
            .trim()
            .parse()
            .ok()
    };
    addresses
        .iter()
        .zip(0..)
        .map(|(address, id)| Gpu {
            id,
            vendor,
            domain: domain(address),
        })
        .collect()
}

/// Their vendor and their PCI addresses, by id.
fn addresses(root: &Path) -> (Vendor, Vec<String>) {
    let mut vendor = Vendor::Nvidia;
    let mut addresses = bound(root, "nvidia");
    if addresses.is_empty() {
        vendor = Vendor::Amd;
        addresses = bound(root, "amdgpu");
    }
    if vendor == Vendor::Amd && !addresses.is_empty() {
        let agents = rocm_agents(root);
        addresses = if agents.is_empty() { addresses } else { agents };
    }
    (vendor, addresses)
}

/// Drops the GPUs that their vendor's variable hides, which counts them from 0. A list of UUIDs can't be matched, and
/// hides none.
pub fn keep_visible(gpus: &mut Vec<Gpu>, variable: impl Fn(&str) -> Option<String>) {
    let visible = |gpu: &Gpu| -> Option<Idset> {
        let ids = variable(gpu.vendor.visibility_variable())?;
        // CUDA reads up to the first id that is not valid, and -1 is the usual way to name none.
        let named = ids
            .split(',')
            .map(str::trim)
            .take_while(|id| !id.is_empty() && !id.starts_with('-'));
        named.map(|id| id.parse::<u32>().ok()).collect()
    };
    let mut numbers = 0..;
    gpus.retain(|gpu| {
        numbers
            .next()
            .zip(visible(gpu))
            .is_none_or(|(number, ids)| ids.contains(number))
    });
}

fn names(directory: &Path) -> impl Iterator<Item = String> {
    fs::read_dir(directory)
        .into_iter()
        .flatten()
        .filter_map(|entry| entry.ok()?.file_name().into_string().ok())
}

/// The addresses of the GPUs that a driver has, in ascending order.
fn bound(root: &Path, driver: &str) -> Vec<String> {
    let is_gpu = |address: &String| {
        let class = text(&root.join("bus/pci/devices").join(address).join("class")).unwrap_or_default();
        CLASSES.iter().any(|prefix| class.starts_with(prefix))
    };
    let mut addresses: Vec<String> = names(&root.join("bus/pci/drivers").join(driver))
        .filter(is_gpu)
        .collect();
    addresses.sort();
    addresses
}

/// The PCI address of each GPU that the kernel offers to ROCm, in its order. A partitioned GPU comes several times.
fn rocm_agents(root: &Path) -> Vec<String> {
    let directory = root.join("class/kfd/kfd/topology/nodes");
    let numbers: Idset = names(&directory).filter_map(|name| name.parse::<u32>().ok()).collect();
    let address = |number: u32| {
        let properties = text(&directory.join(format!("{number}/properties")))?;
        let [units, domain, location] =
            ["simd_count", "domain", "location_id"].map(|key| value_after(&properties, key));
        let location = location.filter(|_| units > Some(0))?;
        Some(format!(
            "{:04x}:{:02x}:{:02x}.0",
            domain.unwrap_or(0),
            location >> 8,
            location >> 3 & 0x1f
        ))
    };
    numbers.iter().filter_map(address).collect()
}

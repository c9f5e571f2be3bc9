// SPDX-License-Identifier: MPL-2.0
//! AMD's GPUs, in the order in which the kernel offers them to ROCm. Each partition of a card is a GPU.

use ferroflux_resource::topology::Vendor;

use super::files::{Access, SystemFiles, render_node};
use super::{Device, Numbered, Shown, Variables, entries, list_of, nvidia, only};
use crate::spawn::SpawnEnvironment;
use crate::topology::value_after;

/// The variable that lists the GPUs which ROCm's lowest layer may use.
const VISIBLE: &str = "ROCR_VISIBLE_DEVICES";
const HIP_VISIBLE: &str = "HIP_VISIBLE_DEVICES";
const OPENCL_VISIBLE: &str = "GPU_DEVICE_ORDINAL";
/// The kernel has a directory here for each processor and each GPU.
const NODES: &str = "/sys/class/kfd/kfd/topology/nodes";

pub(super) fn find(system: &SystemFiles) -> Vec<Device> {
    let nodes = system.numbers(NODES, "").into_iter();
    let devices: Vec<_> = nodes.filter_map(|node| gpu_of_node(system, node)).collect();
    if !devices.is_empty() {
        return devices;
    }
    let card = |address: &String| Device {
        access: system.render_access(address),
        ..Device::at(system, Vendor::Amd, address)
    };
    system.bound_to("amdgpu").iter().map(card).collect()
}

/// The GPU that a node is, unless it is a processor.
fn gpu_of_node(system: &SystemFiles, node: u32) -> Option<Device> {
    // The kernel refuses to describe a GPU that the reader's cgroup denies. It always describes a processor.
    let Some(properties) = system.text(&format!("{NODES}/{node}/properties")) else {
        return Some(Device::new(Vendor::Amd, Access::Denied));
    };
    let property = |key| value_after(&properties, key);
    let location = property("location_id").filter(|_| property("simd_count") > Some(0))?;
    // The bits of the PCI function hold the number of the partition.
    let (domain, bus, slot) = (property("domain").unwrap_or(0), location >> 8, location >> 3 & 0x1f);
    let mut device = Device::at(system, Vendor::Amd, &format!("{domain:04x}:{bus:02x}:{slot:02x}.0"));
    device.uuid = property("unique_id")
        .filter(|&id| id != 0)
        .map(|id| format!("GPU-{id:016x}"));
    if let Some(file) = property("drm_render_minor").map(render_node) {
        device.access = system.access(&file);
        // Only a card's first partition has the card's files. Each of the others has a render node of its own.
        if !device.files.contains(&file) {
            device.files = vec![file];
        }
    }
    Some(device)
}

/// Those of the `open` devices that a HIP program would see: ROCr's variable picks some, and another picks from those.
pub(super) fn visible<'a>(open: Vec<Numbered<'a>>, variables: Variables) -> Vec<Numbered<'a>> {
    let first = variables(VISIBLE);
    let second = [HIP_VISIBLE, nvidia::VISIBLE, OPENCL_VISIBLE]
        .into_iter()
        .find_map(variables);
    // A launcher that does not know the vendor puts one list in every variable. It means that list, applied once.
    let second = second.filter(|second| first.as_ref() != Some(second));
    let mut visible = open;
    for list in [first, second].into_iter().flatten() {
        let listed = |entry: &str| match entry.parse::<usize>() {
            Ok(number) => visible.get(number).copied(),
            Err(_) => only(visible.iter().filter(|(_, device)| device.has_uuid(entry))).copied(),
        };
        // The list ends at the first entry that is no GPU.
        visible = entries(&list).map_while(listed).collect();
    }
    visible
}

/// Sets ROCr's variable, and keeps the others from narrowing its list further. CUDA's has been set already.
pub(super) fn show(gpus: &[Shown], has_nvidia_too: bool, environment: &mut SpawnEnvironment) {
    environment.set(VISIBLE, list_of(gpus.iter().map(|gpu| gpu.number)));
    environment.remove(HIP_VISIBLE);
    environment.remove(OPENCL_VISIBLE);
    if gpus.is_empty() {
        return;
    }
    if has_nvidia_too {
        // HIP reads CUDA's variable only if its own is not set.
        environment.set(HIP_VISIBLE, list_of(0..gpus.len()));
    } else {
        environment.remove(nvidia::VISIBLE);
    }
}

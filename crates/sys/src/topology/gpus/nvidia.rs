// SPDX-License-Identifier: MPL-2.0
//! NVIDIA's GPUs, in PCI order. A GPU that is divided by MIG counts once for each of its compute instances.

use std::path::{Path, PathBuf};

use ferroflux_format::Idset;
use ferroflux_resource::topology::{Gpu, Vendor};

use super::files::{Access, SystemFiles};
use super::{Device, Numbered, Shown, Variables, entries, list_of, only};
use crate::spawn::SpawnEnvironment;
use crate::topology::value_after;

/// The variable that lists the GPUs which CUDA may use.
pub(super) const VISIBLE: &str = "CUDA_VISIBLE_DEVICES";
/// Tells a nested instance the ids of GPUs that are known only by a [name](Gpu::name), as `ID=NAME,…`.
const NAMES: &str = "FLUX_GPU_NAMES";
/// The driver has a directory here for each GPU. NVIDIA's container runtime leaves only those that it granted.
const GPUS: &str = "/proc/driver/nvidia/gpus";

pub(super) fn find(system: &SystemFiles) -> Vec<Device> {
    let mut addresses = system.bound_to("nvidia");
    addresses.extend(system.names(GPUS));
    addresses.sort();
    addresses.dedup();
    if addresses.is_empty() {
        return find_by_files(system);
    }
    let mut devices = Vec::new();
    let mut has_mig = false;
    for address in &addresses {
        let (card, minor) = card_at(system, address);
        let instances = minor.map_or_else(Vec::new, |minor| mig_instances(system, &card, minor));
        if instances.is_empty() {
            devices.push(card);
        } else {
            has_mig = true;
            devices.extend(instances);
        }
    }
    // CUDA's numbers don't follow the PCI order once any GPU is divided.
    if has_mig {
        for card in devices.iter_mut().filter(|device| device.name.is_none()) {
            card.name.clone_from(&card.uuid);
        }
    }
    devices
}

/// Whether the driver's control file exists, without which no GPU can be used.
pub(super) fn has_driver(system: &SystemFiles) -> bool {
    system.exists("/dev/nvidiactl")
}

/// For a sandbox that shows neither PCI devices nor the driver's directory: the GPUs in the order of their files.
fn find_by_files(system: &SystemFiles) -> Vec<Device> {
    let device = |minor: u32| {
        let file = device_file(minor.into());
        let access = system.access(&file);
        Device {
            files: vec![file],
            ..Device::new(Vendor::Nvidia, access)
        }
    };
    system.numbers("/dev", "nvidia").into_iter().map(device).collect()
}

fn device_file(minor: u64) -> PathBuf {
    format!("/dev/nvidia{minor}").into()
}

/// The GPU at a PCI address, and the number of its device file.
fn card_at(system: &SystemFiles, address: &str) -> (Device, Option<u64>) {
    let mut card = Device::at(system, Vendor::Nvidia, address);
    if system.exists(GPUS) && !system.exists(format!("{GPUS}/{address}")) {
        card.access = Access::Absent;
    }
    let information = system
        .text(&format!("{GPUS}/{address}/information"))
        .unwrap_or_default();
    // Until a GPU is first used, some drivers print question marks for its UUID.
    let uuid = information.lines().find_map(|line| line.strip_prefix("GPU UUID:"));
    card.uuid = uuid
        .filter(|uuid| !uuid.contains('?'))
        .map(|uuid| uuid.trim().to_owned());
    let minor = value_after(&information, "Minor:");
    if let Some(file) = minor.map(device_file) {
        // The files of all GPUs are made together, so one that is missing beside others has been left out.
        card.access = if system.numbers("/dev", "nvidia").is_empty() {
            access_once_made(system, &file)
        } else {
            system.access(&file)
        };
        card.files.push(file);
    }
    (card, minor)
}

/// The access to a device file that CUDA makes at its first use. It can do that on the host, and not in a container.
fn access_once_made(system: &SystemFiles, file: &Path) -> Access {
    match system.access(file) {
        Access::Absent if system.has_host_dev() => Access::Open,
        access => access,
    }
}

/// The compute instances of a card. Each needs the card's files, its own capability file and its GPU instance's.
fn mig_instances(system: &SystemFiles, card: &Device, minor: u64) -> Vec<Device> {
    let Some(uuid) = &card.uuid else { return Vec::new() };
    let capability = |directory: &str| {
        let minor = value_after(&system.text(&format!("{directory}/access"))?, "DeviceFileMinor:")?;
        Some(PathBuf::from(format!("/dev/nvidia-caps/nvidia-cap{minor}")))
    };
    let mig = format!("/proc/driver/nvidia/capabilities/gpu{minor}/mig");
    let mut instances = Vec::new();
    for gpu_instance in system.numbers(&mig, "gi") {
        let outer = format!("{mig}/gi{gpu_instance}");
        for compute_instance in system.numbers(&outer, "ci") {
            let mut instance = card.clone();
            instance.name = Some(format!("MIG-{uuid}/{gpu_instance}/{compute_instance}"));
            for file in [capability(&outer), capability(&format!("{outer}/ci{compute_instance}"))]
                .into_iter()
                .flatten()
            {
                instance.access = instance.access.max(access_once_made(system, &file));
                instance.files.push(file);
            }
            instances.push(instance);
        }
    }
    instances
}

/// Those of the `open` devices that CUDA's variable lists. Entries that are GPUs, but can't be matched with a device,
/// are added to `named`. As in CUDA, the list ends at the first entry that is no GPU.
pub(super) fn visible<'a>(open: Vec<Numbered<'a>>, variables: Variables, named: &mut Vec<Gpu>) -> Vec<Numbered<'a>> {
    let Some(list) = variables(VISIBLE).filter(|_| !open.is_empty()) else {
        return open;
    };
    // A number or a card's UUID stands for all MIG instances of the card.
    let cards: Vec<_> = open
        .chunk_by(|(_, one), (_, next)| one.address.is_some() && one.address == next.address)
        .collect();
    let lacks_uuids = open.iter().any(|(_, device)| device.uuid.is_none());
    let (mut listed, mut names) = (Vec::new(), Vec::new());
    for entry in entries(&list) {
        let card = match entry.parse::<usize>() {
            Ok(number) => cards.get(number),
            Err(_) => only(cards.iter().filter(|card| card[0].1.has_uuid(entry))),
        };
        if let Some(card) = card {
            listed.extend_from_slice(card);
        } else if let Some(&instance) = open.iter().find(|(_, device)| device.name.as_deref() == Some(entry)) {
            listed.push(instance);
        } else if entry.starts_with("MIG-") || (entry.starts_with("GPU-") && lacks_uuids) {
            if !names.contains(&entry) {
                names.push(entry);
            }
        } else {
            break;
        }
    }
    let taken = listed.iter().map(|(id, _)| *id).collect();
    *named = number_names(&names, taken, &variables(NAMES).unwrap_or_default());
    listed
}

/// Gives each name the id that it has in the enclosing instance, or else the lowest that is not `taken`.
fn number_names(names: &[&str], mut taken: Idset, outer_ids: &str) -> Vec<Gpu> {
    let mut gpus = Vec::new();
    for &name in names {
        let outer =
            entries(outer_ids).find_map(|entry| entry.strip_suffix(name)?.strip_suffix('=')?.parse::<u16>().ok());
        let mut id = outer.map_or(0, u32::from);
        while taken.contains(id) {
            id += 1;
        }
        taken.insert(id);
        gpus.push(Gpu {
            id,
            vendor: Vendor::Nvidia,
            domain: None,
            name: Some(name.to_owned()),
        });
    }
    gpus
}

pub(super) fn show(gpus: &[Shown], environment: &mut SpawnEnvironment) {
    let entry = |gpu: &Shown| {
        let name = gpu.given_name.or_else(|| gpu.device?.name.as_deref());
        name.map_or_else(|| gpu.number.to_string(), str::to_owned)
    };
    environment.set(VISIBLE, list_of(gpus.iter().map(entry)));
    environment.set("CUDA_DEVICE_ORDER", "PCI_BUS_ID");
    let names: Vec<_> = gpus
        .iter()
        .filter_map(|gpu| Some(format!("{}={}", gpu.id, gpu.given_name?)))
        .collect();
    if !names.is_empty() {
        environment.set(NAMES, names.join(","));
    }
}

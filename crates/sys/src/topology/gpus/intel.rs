// SPDX-License-Identifier: MPL-2.0
//! Intel's discrete GPUs, in PCI order. A card is one GPU, however many tiles it has.
//!
//! Level Zero's variable numbers the tiles of all cards in a row, unless the hierarchy is `COMPOSITE`. It then numbers
//! cards, and has `CARD.TILE` for a tile.

use ferroflux_resource::topology::Vendor;

use super::files::{SystemFiles, pci_directory};
use super::{Device, Numbered, Shown, Variables, entries, list_of};
use crate::spawn::SpawnEnvironment;

/// The variable that lists the GPUs which Level Zero and Intel's OpenCL may use.
const VISIBLE: &str = "ZE_AFFINITY_MASK";
const HIERARCHY: &str = "ZE_FLAT_DEVICE_HIERARCHY";
const COMPOSITE: &str = "COMPOSITE";
/// The address of the graphics that are built into a processor. Level Zero numbers them after all cards.
const INTEGRATED: &str = "0000:00:02.0";

pub(super) fn find(system: &SystemFiles) -> Vec<Device> {
    let mut addresses = [system.bound_to("i915"), system.bound_to("xe")].concat();
    addresses.retain(|address| address != INTEGRATED);
    addresses.sort();
    let card = |address: &String| Device {
        access: system.render_access(address),
        tiles: tile_count(system, address),
        ..Device::at(system, Vendor::Intel, address)
    };
    addresses.iter().map(card).collect()
}

/// The driver `xe` lists the tiles in the PCI device, and `i915` in its DRM card.
fn tile_count(system: &SystemFiles, address: &str) -> usize {
    let device = pci_directory(address);
    let mut tiles = system.numbers(&device, "tile").len();
    for card in system.numbers(&format!("{device}/drm"), "card") {
        tiles = tiles.max(system.numbers(&format!("{device}/drm/card{card}/gt"), "gt").len());
    }
    tiles.max(1)
}

/// Those of the `open` cards of which the variable lists every tile. A job would use them all.
pub(super) fn visible<'a>(open: Vec<Numbered<'a>>, variables: Variables) -> Vec<Numbered<'a>> {
    let Some(list) = variables(VISIBLE).filter(|list| !list.is_empty() && list != "default") else {
        return open;
    };
    let is_composite = variables(HIERARCHY).is_some_and(|hierarchy| hierarchy == COMPOSITE);
    let is_listed = |name: String| entries(&list).any(|entry| entry == name);
    let (mut visible, mut first_tile) = (Vec::new(), 0);
    for (number, (id, card)) in open.into_iter().enumerate() {
        let has_tile = |tile: usize| {
            let counted = if is_composite { number } else { first_tile + tile };
            is_listed(counted.to_string()) || is_listed(format!("{number}.{tile}"))
        };
        if (0..card.tiles).all(has_tile) {
            visible.push((id, card));
        }
        first_tile += card.tiles;
    }
    visible
}

pub(super) fn show(gpus: &[Shown], environment: &mut SpawnEnvironment) {
    environment.set("ZE_ENABLE_PCI_ID_DEVICE_ORDER", "1");
    if environment.get(HIERARCHY) == Some(COMPOSITE.as_bytes()) {
        environment.set(VISIBLE, list_of(gpus.iter().map(|gpu| gpu.number)));
        return;
    }
    let tiles = |gpu: &Shown| gpu.first_tile..gpu.first_tile + gpu.device.map_or(1, |device| device.tiles);
    environment.set(VISIBLE, list_of(gpus.iter().flat_map(tiles)));
    // The default differs between releases of the library, and the list depends on it.
    if !gpus.is_empty() && environment.get(HIERARCHY).is_none() {
        environment.set(HIERARCHY, "FLAT");
    }
}

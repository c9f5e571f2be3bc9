// SPDX-License-Identifier: MPL-2.0
//! Reading a topology from the XML that `lstopo` writes, in the forms of hwloc 1 and 2.

use std::collections::BTreeMap;

use ferroflux_format::Idset;
use roxmltree::{Document, Node, ParsingOptions};

use super::{Core, Gpu, Topology, Vendor};
use crate::Children;

/// The stems of the names that hwloc gives to GPUs. A device that several backends report counts under the first.
const BACKENDS: &[(&str, Vendor)] = &[
    ("cuda", Vendor::Nvidia),
    ("nvml", Vendor::Nvidia),
    ("rsmi", Vendor::Amd),
    ("ze", Vendor::Intel),
    ("opencl", Vendor::Other),
];

/// Why hwloc XML could not be read.
#[derive(Debug, thiserror::Error)]
pub enum HwlocError {
    /// The text is not XML.
    #[error("invalid XML: {0}")]
    Xml(#[from] roxmltree::Error),
    /// The XML is of something else.
    #[error("not an hwloc topology: it has no object of type PU")]
    NoProcessors,
    /// An object lacks an attribute, or its value can't be read.
    #[error("line {line}: missing or invalid {name}")]
    Attribute {
        /// The line of the object.
        line: u32,
        /// The attribute.
        name: &'static str,
    },
}

/// A NUMA domain, and the hardware threads that are near it.
struct Domain {
    number: u32,
    cpus: Idset,
    memory: u64,
}

impl Topology {
    /// Reads hwloc XML.
    pub fn from_hwloc(xml: &str) -> Result<Self, HwlocError> {
        let options = ParsingOptions {
            allow_dtd: true,
            ..Default::default()
        };
        let document = Document::parse_with_options(xml, options)?;
        let root = document.root_element();
        let domains = domains(root)?;
        let cores = cores(root, &domains)?;
        let memory: BTreeMap<_, _> = domains.iter().map(|domain| (domain.number, domain.memory)).collect();
        Ok(Self::new(cores, gpus(root, &domains)?, memory))
    }
}

fn is(object: &Node, kind: &str) -> bool {
    object.has_tag_name("object") && object.attribute("type") == Some(kind)
}

fn attribute<T>(object: Node, name: &'static str, parse: impl Fn(&str) -> Option<T>) -> Result<T, HwlocError> {
    let invalid = || HwlocError::Attribute {
        line: object.document().text_pos_at(object.range().start).row,
        name,
    };
    object.attribute(name).and_then(parse).ok_or_else(invalid)
}

fn os_index(object: Node) -> Result<u32, HwlocError> {
    attribute(object, "os_index", |text| text.parse().ok())
}

/// Reads words of 32 bits, the highest first, as in `0x000000ff,,0x1`.
fn bitmap(text: &str) -> Option<Idset> {
    let mut bits = Idset::new();
    for (word, first) in text.rsplit(',').zip((0..Children::MAX).step_by(32)) {
        let word = if word.is_empty() {
            0
        } else {
            u32::from_str_radix(word.strip_prefix("0x")?, 16).ok()?
        };
        bits.extend((0..32).filter(|bit| word >> bit & 1 == 1).map(|bit| first + bit));
    }
    Some(bits)
}

/// hwloc 1 has no NUMA object on a machine with one domain, and gives the memory to the machine.
fn domains(root: Node) -> Result<Vec<Domain>, HwlocError> {
    let holds_memory = |object: &Node| is(object, "NUMANode") || object.has_attribute("local_memory");
    let domain = |object: Node| {
        let memory = || attribute(object, "local_memory", |text| text.parse().ok());
        Ok(Domain {
            number: os_index(object)?,
            cpus: attribute(object, "cpuset", bitmap)?,
            memory: if object.has_attribute("local_memory") {
                memory()?
            } else {
                0
            },
        })
    };
    root.descendants().filter(holds_memory).map(domain).collect()
}

/// A hardware thread that is in no core counts as a core.
fn cores(root: Node, domains: &[Domain]) -> Result<Vec<Core>, HwlocError> {
    let mut cores: Vec<Core> = Vec::new();
    let (mut last_core, mut packages) = (None, Vec::new());
    for thread in root.descendants().filter(|object| is(object, "PU")) {
        let cpu = os_index(thread)?;
        let core = thread.ancestors().find(|object| is(object, "Core")).unwrap_or(thread);
        if let Some(same) = cores.last_mut().filter(|_| last_core == Some(core)) {
            same.cpus.insert(cpu);
            continue;
        }
        last_core = Some(core);
        packages.push(
            thread
                .ancestors()
                .find(|object| is(object, "Package") || is(object, "Socket")),
        );
        packages.dedup();
        let domain = domains
            .iter()
            .find(|domain| domain.cpus.contains(cpu))
            .map_or(0, |domain| domain.number);
        cores.push(Core {
            cpus: Idset::single(cpu),
            package: packages.len() as u32 - 1,
            domain,
        });
    }
    if cores.is_empty() {
        Err(HwlocError::NoProcessors)
    } else {
        Ok(cores)
    }
}

/// GPUs get the numbers that their drivers gave them, unless those clash.
fn gpus(root: Node, domains: &[Domain]) -> Result<Vec<Gpu>, HwlocError> {
    let mut gpus = Vec::new();
    for device in root.descendants() {
        let named = |&(stem, vendor): &(&str, Vendor)| {
            let names = device
                .children()
                .filter(|child| is(child, "OSDev"))
                .filter_map(|child| child.attribute("name"));
            let digits = names.filter_map(|name| name.strip_prefix(stem)?.rsplit('d').next());
            let numbers: Vec<u32> = digits
                .filter_map(|digits| digits.parse::<u16>().ok())
                .map(u32::from)
                .collect();
            (!numbers.is_empty()).then_some((numbers, vendor))
        };
        let Some((numbers, vendor)) = BACKENDS.iter().find_map(named) else {
            continue;
        };
        let host = device.ancestors().find(|object| object.has_attribute("cpuset"));
        let near = host
            .map(|host| attribute(host, "cpuset", bitmap))
            .transpose()?
            .filter(|cpus| !cpus.is_empty());
        let domain = near.and_then(|cpus| domains.iter().find(|domain| cpus.is_subset(&domain.cpus)));
        gpus.extend(numbers.into_iter().map(|id| Gpu {
            id,
            vendor,
            domain: domain.map(|domain| domain.number),
            name: None,
        }));
    }
    if gpus.iter().map(|gpu| gpu.id).collect::<Idset>().len() < gpus.len() {
        for (gpu, id) in gpus.iter_mut().zip(0..) {
            gpu.id = id;
        }
    }
    Ok(gpus)
}

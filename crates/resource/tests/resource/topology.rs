// SPDX-License-Identifier: MPL-2.0
//! hwloc XML, and the shapes that topologies give.

use ferroflux_resource::graph::{CONTAINMENT, UsageMarks};
use ferroflux_resource::topology::Vendor;
use ferroflux_resource::{Graph, Topology};

use crate::fixture::{children, ids, set};

/// One package with two NUMA domains, as hwloc 2 writes it. The second has a GPU that two backends report.
const VERSION_2: &str = r#"<?xml version="1.0"?><!DOCTYPE topology SYSTEM "hwloc2.dtd"><topology version="2.0">
<object type="Machine" os_index="0" cpuset="0x00000003,,0x00000003"><object type="Package" cpuset="0x3,,0x3">
  <object type="Group" cpuset="0x1,,0x1">
    <object type="NUMANode" os_index="0" cpuset="0x1,,0x1" local_memory="1073741824"/>
    <object type="Core"><object type="PU" os_index="0"/><object type="PU" os_index="64"/></object></object>
  <object type="Group" cpuset="0x2,,0x2">
    <object type="NUMANode" os_index="1" cpuset="0x2,,0x2" local_memory="3221229568"/>
    <object type="Core"><object type="PU" os_index="1"/><object type="PU" os_index="65"/></object>
    <object type="PCIDev"><object type="OSDev" name="card0"/><object type="OSDev" name="opencl0d0"/>
      <object type="OSDev" name="rsmi0"/></object></object>
</object></object></topology>"#;

const VERSION_1: &str = r#"<topology><object type="Machine" os_index="0" cpuset="0x3" local_memory="2147483648">
  <object type="Socket"><object type="PU" os_index="0"/></object>
  <object type="Socket"><object type="PU" os_index="1"/></object>
  <object type="PCIDev"><object type="OSDev" name="cuda1"/><object type="OSDev" name="nvml1"/></object>
  <object type="PCIDev"><object type="OSDev" name="cuda0"/></object>
</object></topology>"#;

fn drawn(topology: &Topology, cores: &str, gpus: &str, memory: u64) -> String {
    let graph = Graph::cluster(
        &set(&[("0", cores, gpus)]),
        |_| (),
        |offered, ()| topology.shape(offered, memory),
    );
    graph.tree(CONTAINMENT, &UsageMarks::default()).to_string()
}

#[test]
fn numa_domains_hold_their_cores_gpus_and_share_of_memory() {
    let topology = Topology::from_hwloc(VERSION_2).unwrap();
    assert_eq!(topology.cpus(&ids("1")), Some(ids("1,65")));
    assert_eq!(topology.cpus(&ids("1-2")), None);
    assert_eq!(
        (topology.gpu(0).unwrap().vendor, topology.total_memory()),
        (Vendor::Amd, 4 << 30)
    );
    let expected = "\
cluster0
└─ n0
   ├─ socket0
   │  ├─ numanode0
   │  │  ├─ core0
   │  │  └─ memory0  (512M)
   │  └─ numanode1
   │     ├─ core1
   │     ├─ gpu0
   │     └─ memory1  (1.5G)
   └─ core2
";
    assert_eq!(drawn(&topology, "0-2", "0", 2 << 30), expected);
}

#[test]
fn sockets_share_the_memory_of_a_single_domain() {
    let topology = Topology::from_hwloc(VERSION_1).unwrap();
    assert_eq!(topology.children(), children("0-1", "0-1"));
    let tree = drawn(&topology, "0-1", "", topology.total_memory());
    assert!(
        tree.contains("memory0  (1G)") && tree.contains("memory1  (1G)") && !tree.contains("numa"),
        "{tree}"
    );
}

#[test]
fn other_files_are_refused() {
    for (xml, cause) in [
        ("{}", "invalid XML"),
        ("<html/>", "not an hwloc topology"),
        (
            "<topology>\n<object type=\"PU\" os_index=\"x\"/></topology>",
            "line 2: missing or invalid os_index",
        ),
    ] {
        let error = Topology::from_hwloc(xml).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

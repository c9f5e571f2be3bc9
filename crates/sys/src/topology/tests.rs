// SPDX-License-Identifier: MPL-2.0
//! Discovery on made-up sysfs trees.

use tempfile::TempDir;

use super::*;

struct Sysfs(TempDir);

impl Sysfs {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    /// Two packages that take turns at the numbers, each a domain with two cores of two threads.
    fn interleaved() -> Self {
        let sysfs = Self::new();
        let packages = ["0,2,4,6", "1,3,5,7"];
        for cpu in 0..8 {
            sysfs.cpu(
                cpu,
                "topology/thread_siblings_list",
                &format!("{},{}", cpu % 4, cpu % 4 + 4),
            );
            sysfs.cpu(cpu, "topology/core_siblings_list", packages[cpu as usize % 2]);
        }
        sysfs.write("devices/system/node/online", "0-1,8");
        for (number, cpus) in [(0, packages[0]), (1, packages[1]), (8, "")] {
            sysfs.write(&format!("devices/system/node/node{number}/cpulist"), cpus);
            let total = format!(
                "\nNode {number} MemTotal: {} kB\nNode {number} MemFree: 1 kB",
                (4 << 20) + number
            );
            sysfs.write(&format!("devices/system/node/node{number}/meminfo"), &total);
        }
        sysfs
    }

    fn write(&self, file: &str, content: &str) {
        let path = self.0.path().join(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, format!("{content}\n")).unwrap();
    }

    fn cpu(&self, cpu: u32, file: &str, content: &str) {
        self.write(&format!("devices/system/cpu/cpu{cpu}/{file}"), content);
    }

    fn read(&self, cpus: &str) -> Topology {
        read(self.0.path(), &cpus.parse().unwrap())
    }
}

/// Each core as `THREADS@PACKAGE/DOMAIN`.
fn cores(topology: &Topology) -> Vec<String> {
    topology
        .cores
        .iter()
        .map(|core| format!("{}@{}/{}", core.cpus, core.package, core.domain))
        .collect()
}

#[test]
fn cores_are_ordered_by_package_and_memory_without_cores_is_left_out() {
    let topology = Sysfs::interleaved().read("0-7");
    assert_eq!(cores(&topology), ["0,4@0/0", "2,6@0/0", "1,5@1/1", "3,7@1/1"]);
    assert_eq!(topology.memory, BTreeMap::from([(0, 4 << 30), (1, 4 << 30)]));
}

#[test]
fn only_the_given_threads_are_found() {
    let topology = Sysfs::interleaved().read("3,5,7");
    assert_eq!(cores(&topology), ["5@0/1", "3,7@0/1"]);
    assert_eq!(topology.total_memory(), 4 << 30);
}

#[test]
fn cores_that_share_a_cache_or_a_book_are_neighbours() {
    for group in [
        "cache/index3/shared_cpu_list",
        "cache/index2/shared_cpu_list",
        "topology/book_siblings_list",
    ] {
        let sysfs = Sysfs::new();
        for cpu in 0..4 {
            sysfs.cpu(cpu, group, ["0,2", "1,3"][cpu as usize % 2]);
        }
        assert_eq!(
            cores(&sysfs.read("0-3")),
            ["0@0/0", "2@0/0", "1@0/0", "3@0/0"],
            "{group}"
        );
    }
}

#[test]
fn a_missing_or_garbled_tree_gives_a_core_for_each_thread() {
    let sysfs = Sysfs::new();
    sysfs.cpu(2, "topology/thread_siblings_list", "7-9");
    sysfs.cpu(3, "topology/thread_siblings_list", "what");
    assert_eq!(cores(&sysfs.read("2-4")), ["2@0/0", "3@0/0", "4@0/0"]);
}

#[test]
fn this_machine_has_the_threads_that_we_may_run_on() {
    let topology = discover(DiscoveryScope::Given).unwrap();
    let threads = topology.cpus(&topology.children().cores).unwrap();
    assert_eq!(threads, CpuMask::of_this_thread().unwrap().cpus());
    assert!(topology.total_memory() > 0);
}

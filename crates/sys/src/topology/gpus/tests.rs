// SPDX-License-Identifier: MPL-2.0
//! GPUs on made-up trees of /sys, /proc and /dev.

use std::fs;

use tempfile::TempDir;

use super::*;

/// A device file with this content stands for one that the cgroup denies.
const DENIED: &str = "denied";
const CUDA: &str = "CUDA_VISIBLE_DEVICES";
const ROCR: &str = "ROCR_VISIBLE_DEVICES";
const HIP: &str = "HIP_VISIBLE_DEVICES";
const ZE: &str = "ZE_AFFINITY_MASK";

struct Node(TempDir);

fn address(number: u32) -> String {
    format!("0000:{number:x}1:00.0")
}

impl Node {
    fn new() -> Node {
        Node(tempfile::tempdir().unwrap())
    }

    fn write(&self, file: &str, content: &str) {
        let path = self.0.path().join(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }

    fn remove(&self, file: &str) {
        let path = self.0.path().join(file);
        fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path)).unwrap();
    }

    fn pci(&self, driver: &str, address: &str, class: &str, drm: &[String]) {
        self.write(&format!("sys/bus/pci/drivers/{driver}/{address}"), "");
        self.write(&format!("sys/bus/pci/devices/{address}/class"), class);
        for name in drm {
            self.write(&format!("sys/bus/pci/devices/{address}/drm/{name}/dev"), "");
            self.write(&format!("dev/dri/{name}"), "");
        }
    }

    /// Adds four cards. Their files are numbered against the PCI order, as they may be.
    fn with_nvidia(self) -> Node {
        for number in 0..4 {
            let (address, minor) = (address(number), 3 - number);
            self.pci("nvidia", &address, "0x030200", &[]);
            let information = format!("Model: \t\t A100\nGPU UUID: \t GPU-a{number}ff-0\nDevice Minor: \t {minor}\n");
            self.write(&format!("proc/driver/nvidia/gpus/{address}/information"), &information);
            self.write(&format!("dev/nvidia{minor}"), "");
        }
        self
    }

    /// Divides the second card into two GPU instances, of which the later has two compute instances.
    fn with_mig(self) -> Node {
        for (instance, minor) in [
            ("gi2", 21),
            ("gi2/ci0", 22),
            ("gi10", 93),
            ("gi10/ci0", 94),
            ("gi10/ci1", 95),
        ] {
            let access = format!("proc/driver/nvidia/capabilities/gpu2/mig/{instance}/access");
            self.write(&access, &format!("DeviceFileMinor: {minor}\nDeviceFileMode: 292\n"));
            self.write(&format!("dev/nvidia-caps/nvidia-cap{minor}"), "");
        }
        self
    }

    /// Adds cards, which ROCm counts against the PCI order. GPU N is the node N + 8, and has `renderD` 128 + N.
    fn with_amd(self, cards: u32, partitions: u32) -> Node {
        self.write(
            "sys/class/kfd/kfd/topology/nodes/0/properties",
            "simd_count 0\nlocation_id 0",
        );
        for gpu in 0..cards * partitions {
            let (card, partition, minor) = (15 - gpu / partitions, gpu % partitions, 128 + gpu);
            if partition == 0 {
                self.pci(
                    "amdgpu",
                    &address(card),
                    "0x120000",
                    &[format!("card{gpu}"), format!("renderD{minor}")],
                );
            }
            self.write(&format!("dev/dri/renderD{minor}"), "");
            let (location, unique) = ((card * 16 + 1) << 8 | partition, 0xabc0 + gpu);
            self.write(
                &format!("sys/class/kfd/kfd/topology/nodes/{}/properties", gpu + 8),
                &format!(
                    "simd_count 9\nlocation_id {location}\ndomain 0\ndrm_render_minor {minor}\nunique_id {unique}"
                ),
            );
        }
        self
    }

    /// Adds integrated graphics and three cards of two tiles.
    fn with_intel(self, driver: &str) -> Node {
        self.pci(driver, "0000:00:02.0", "0x030000", &["renderD200".into()]);
        for number in 0..3 {
            let address = address(number + 5);
            self.pci(
                driver,
                &address,
                "0x038000",
                &[format!("card2{number}"), format!("renderD21{number}")],
            );
            for tile in 0..2 {
                let tile = if driver == "xe" {
                    format!("tile{tile}")
                } else {
                    format!("drm/card2{number}/gt/gt{tile}")
                };
                self.write(&format!("sys/bus/pci/devices/{address}/{tile}/id"), "");
            }
        }
        self
    }

    fn gpus(&self) -> NodeGpus {
        NodeGpus::read(&SystemFiles {
            root: self.0.path().to_owned(),
            is_denied: |file| fs::read_to_string(file).is_ok_and(|text| text == DENIED),
        })
    }

    /// An instance that is started with these variables.
    fn instance(&self, variables: &[(&str, &str)]) -> Instance {
        self.instance_in(&environment(variables))
    }

    fn instance_in(&self, environment: &SpawnEnvironment) -> Instance {
        let node = self.gpus();
        let gpus = node.offered(DiscoveryScope::Given, &|name| value(environment, name));
        Instance {
            node,
            topology: Topology {
                gpus,
                ..Topology::default()
            },
        }
    }
}

struct Instance {
    node: NodeGpus,
    topology: Topology,
}

impl Instance {
    fn ids(&self) -> String {
        self.topology.children().gpus.to_string()
    }

    /// The environment of a job that has `gpus`, and was submitted with `variables`.
    fn job(&self, gpus: &str, is_contained: bool, variables: &[(&str, &str)]) -> SpawnEnvironment {
        let (gpus, mut environment) = (gpus.parse().unwrap(), environment(variables));
        self.node
            .show(&gpus, is_contained.then_some(&gpus), &self.topology, &mut environment);
        environment
    }

    fn sees(&self, gpus: &str, variable: &str) -> String {
        value(&self.job(gpus, false, &[]), variable).unwrap_or_else(|| "unset".into())
    }

    /// The names of the device files that a job with `gpus` may open.
    fn files(&self, gpus: &str) -> String {
        let files = self.node.files(&gpus.parse().unwrap(), &self.topology);
        let names: Vec<_> = files
            .iter()
            .map(|file| file.file_name().unwrap().to_str().unwrap())
            .collect();
        names.join(" ")
    }
}

fn environment(variables: &[(&str, &str)]) -> SpawnEnvironment {
    let mut environment = SpawnEnvironment::default();
    for &(name, value) in variables {
        environment.set(name, value);
    }
    environment
}

fn value(environment: &SpawnEnvironment, name: &str) -> Option<String> {
    Some(String::from_utf8_lossy(environment.get(name)?).into_owned())
}

#[test]
fn nvidia_gpus_come_in_pci_order_without_their_switches() {
    let node = Node::new().with_nvidia();
    node.pci("nvidia", "0000:05:00.0", "0x068000", &[]);
    node.pci("ast", "0000:02:00.0", "0x030000", &["card0".into()]);
    node.write("sys/bus/pci/drivers/nvidia/bind", "");
    node.write(&format!("sys/bus/pci/devices/{}/numa_node", address(0)), "-1\n");
    node.write(&format!("sys/bus/pci/devices/{}/numa_node", address(3)), "1\n");
    let instance = node.instance(&[]);
    let domains: Vec<_> = instance.topology.gpus.iter().map(|gpu| gpu.domain).collect();
    assert_eq!(domains, [None, None, None, Some(1)]);
    assert_eq!([instance.files("0"), instance.files("")], ["nvidia3", ""]);
    assert_eq!(
        [
            instance.sees("1,3", CUDA),
            instance.sees("", CUDA),
            instance.sees("1", ROCR)
        ],
        ["1,3", "-1", "unset"]
    );
    assert_eq!(value(&instance.job("1,3", true, &[]), CUDA).unwrap(), "0,1");
}

#[test]
fn cudas_variable_is_read_as_cuda_reads_it() {
    let node = Node::new().with_nvidia();
    for (list, ids) in [
        ("3, 1", "1,3"),
        ("1,1", "1"),
        ("-1", ""),
        ("", ""),
        ("NoDevFiles", ""),
        ("0,x,1", "0"),
        ("0,4,1", "0"),
        ("GPU-a2ff-0", "2"),
        ("GPU-A3,0", "0,3"),
        ("GPU-a", ""),
        ("GPU-b0,1", ""),
    ] {
        assert_eq!(node.instance(&[(CUDA, list)]).ids(), ids, "{list}");
    }
    assert_eq!(node.instance(&[(CUDA, "GPU-a2")]).sees("2", CUDA), "2");
}

#[test]
fn in_a_device_cgroup_gpus_keep_their_ids_and_are_numbered_from_zero() {
    let node = Node::new().with_nvidia();
    node.write("dev/nvidia3", DENIED);
    node.write("dev/nvidia1", DENIED);
    let instance = node.instance(&[(CUDA, "0,1")]);
    assert_eq!([instance.ids(), instance.sees("3", CUDA)], ["1,3", "1"]);
    assert_eq!(
        instance.sees("0", CUDA),
        "-1",
        "a configured GPU that is denied must not turn into another"
    );
    assert_eq!(node.gpus().offered(DiscoveryScope::Whole, &|_| None).len(), 4);
}

#[test]
fn a_container_has_only_the_gpus_that_were_put_in_it() {
    let [by_files, by_directory] = [Node::new().with_nvidia(), Node::new().with_nvidia()];
    for number in [0, 1, 3] {
        by_files.remove(&format!("dev/nvidia{}", 3 - number));
        by_directory.remove(&format!("proc/driver/nvidia/gpus/{}", address(number)));
    }
    for node in [by_files, by_directory] {
        let instance = node.instance(&[]);
        assert_eq!([instance.ids(), instance.sees("2", CUDA)], ["2", "0"]);
        assert_eq!(node.gpus().offered(DiscoveryScope::Whole, &|_| None).len(), 1);
    }
}

#[test]
fn files_that_cuda_has_yet_to_make_count_on_a_host_and_not_in_a_container() {
    let node = Node::new().with_nvidia();
    node.remove("dev");
    node.write("proc/self/mounts", "udev /dev devtmpfs rw 0 0\n");
    assert_eq!(node.instance(&[]).ids(), "0-3");
    node.write(
        "proc/self/mounts",
        "udev /dev devtmpfs rw 0 0\ntmpfs /dev tmpfs rw 0 0\n",
    );
    assert_eq!(node.instance(&[]).ids(), "");
}

#[test]
fn a_sandbox_with_only_device_files_has_those_gpus() {
    let node = Node::new();
    node.write("dev/nvidia5", "");
    assert_eq!(
        [node.instance(&[]).ids(), node.instance(&[]).files("0")],
        ["", "nvidia5"]
    );
    node.write("dev/nvidiactl", "");
    assert_eq!(
        [node.instance(&[]).ids(), node.instance(&[]).sees("0", CUDA)],
        ["0", "0"]
    );
    assert_eq!(node.instance(&[(CUDA, "GPU-77")]).sees("0", CUDA), "GPU-77");
}

#[test]
fn each_mig_instance_is_a_gpu_with_its_capability_files() {
    let node = Node::new().with_nvidia().with_mig();
    let instance = node.instance(&[]);
    assert_eq!(instance.ids(), "0-5");
    assert_eq!(instance.sees("3-4", CUDA), "MIG-GPU-a1ff-0/10/1,GPU-a2ff-0");
    assert_eq!(instance.files("3"), "nvidia-cap93 nvidia-cap95 nvidia2");
    assert_eq!(node.instance_in(&instance.job("3-4", false, &[])).ids(), "3-4");
    assert_eq!(node.instance(&[(CUDA, "1")]).ids(), "1-3");
    node.write("dev/nvidia-caps/nvidia-cap21", DENIED);
    node.write("dev/nvidia-caps/nvidia-cap94", DENIED);
    assert_eq!(node.instance(&[]).ids(), "0,3-5");
}

#[test]
fn mig_uuids_reach_the_jobs_and_keep_their_ids_in_a_nested_instance() {
    let node = Node::new().with_nvidia().with_mig();
    let outer = node.instance(&[(CUDA, "MIG-x,MIG-y,MIG-y,MIG-z")]);
    assert_eq!([outer.ids(), outer.sees("1", CUDA)], ["0-2", "MIG-y"]);
    assert!(outer.files("0").contains("nvidia-cap94"));
    let inner = node.instance_in(&outer.job("1-2", false, &[]));
    assert_eq!([inner.ids(), inner.sees("2", CUDA)], ["1-2", "MIG-z"]);
    let mixed = node.instance(&[(CUDA, "MIG-x,GPU-a0")]);
    assert_eq!(mixed.sees("0-1", CUDA), "GPU-a0ff-0,MIG-x");
}

#[test]
fn amd_gpus_come_in_the_order_of_rocm_or_else_of_pci() {
    let node = Node::new().with_amd(2, 1);
    assert_eq!(node.instance(&[]).files("0"), "card0 renderD128");
    node.remove("sys/class/kfd");
    assert_eq!(node.instance(&[]).files("0"), "card1 renderD129");
}

#[test]
fn amd_gpus_that_a_cgroup_hides_keep_their_places() {
    let node = Node::new().with_amd(4, 1);
    for hidden in [8, 11] {
        node.remove(&format!("sys/class/kfd/kfd/topology/nodes/{hidden}/properties"));
    }
    let inner = node.instance(&[(ROCR, "0,1")]);
    assert_eq!(
        [inner.ids(), inner.sees("1", ROCR), inner.sees("1-2", ROCR)],
        ["1-2", "0", "0,1"]
    );
    assert_eq!(
        [inner.sees("1-2", CUDA), inner.files("2")],
        ["unset", "card2 renderD130"]
    );
    node.remove("dev/dri/renderD129");
    assert_eq!(node.instance(&[]).ids(), "2", "a container may lack a render node");
}

#[test]
fn each_partition_of_an_amd_card_has_its_own_render_node() {
    let instance = Node::new().with_amd(2, 4).instance(&[]);
    assert_eq!([instance.ids(), instance.files("1")], ["0-7", "renderD129"]);
    assert_eq!(instance.files("3-5"), "card4 renderD131 renderD132 renderD133");
}

#[test]
fn hips_variables_narrow_rocrs_list_and_do_not_reach_jobs() {
    let node = Node::new().with_amd(4, 1);
    for (variables, ids) in [
        (&[(HIP, "2,3")][..], "2-3"),
        (&[(CUDA, "2,3")], "2-3"),
        (&[("GPU_DEVICE_ORDINAL", "1")], "1"),
        (&[(HIP, "1"), (CUDA, "2")], "1"),
        (&[(ROCR, "3,1"), (HIP, "0")], "3"),
        (&[(ROCR, "2,3"), (CUDA, "2,3")], "2-3"),
        (&[(ROCR, "GPU-000000000000abc2,0,x,1")], "0,2"),
        (&[(ROCR, "-1")], ""),
    ] {
        assert_eq!(node.instance(variables).ids(), ids, "{variables:?}");
    }
    let inherited = [(HIP, "2,3"), (CUDA, "2,3"), ("GPU_DEVICE_ORDINAL", "2,3")];
    let instance = node.instance(&inherited);
    let job = instance.job("3", false, &inherited);
    assert_eq!(value(&job, ROCR).unwrap(), "3");
    assert_eq!(inherited.map(|(name, _)| value(&job, name)), [None, None, None]);
    assert_eq!([instance.sees("", ROCR), instance.sees("", CUDA)], ["-1", "-1"]);
}

#[test]
fn intel_cards_are_found_under_either_driver_and_shown_by_their_tiles() {
    let composite = ("ZE_FLAT_DEVICE_HIERARCHY", "COMPOSITE");
    for driver in ["i915", "xe"] {
        let node = Node::new().with_intel(driver);
        let instance = node.instance(&[]);
        assert_eq!([instance.ids(), instance.files("1")], ["0-2", "card21 renderD211"]);
        assert_eq!(
            [instance.sees("1", ZE), instance.sees("", ZE), instance.sees("1", CUDA)],
            ["2,3", "-1", "-1"]
        );
        assert_eq!(value(&instance.job("2", true, &[]), ZE).unwrap(), "0,1");
        assert_eq!(value(&instance.job("2", false, &[composite]), ZE).unwrap(), "2");
        for submitted in [&[][..], &[composite]] {
            assert_eq!(node.instance_in(&instance.job("0,2", false, submitted)).ids(), "0,2");
        }
        assert_eq!(node.instance(&[(ZE, "1,2,3")]).ids(), "1");
        assert_eq!(node.instance(&[(ZE, "0.0,2.0,2.1"), composite]).ids(), "2");
        node.write("dev/dri/renderD210", DENIED);
        assert_eq!(
            [node.instance(&[]).ids(), node.instance(&[]).sees("1", ZE)],
            ["1-2", "0,1"]
        );
    }
}

#[test]
fn of_mixed_vendors_the_first_is_offered_and_each_is_told_of_its_own() {
    let node = Node::new().with_nvidia().with_amd(2, 1).with_intel("xe");
    let instance = node.instance(&[]);
    assert_eq!([instance.ids(), node.instance(&[(CUDA, "-1")]).ids()], ["0-3", ""]);
    assert_eq!(
        [CUDA, ROCR, HIP, ZE].map(|name| instance.sees("2", name)),
        ["2", "-1", "unset", "-1"]
    );
    assert_eq!(
        [CUDA, ROCR, HIP, ZE].map(|name| instance.sees("2,5-6", name)),
        ["2", "1", "0", "0,1"]
    );
    node.remove("proc/driver/nvidia/gpus");
    node.write("proc/driver/nvidia/gpus", "");
    let container = node.instance(&[]);
    assert_eq!([container.ids(), container.sees("5", ROCR)], ["4-5", "1"]);
}

#[test]
fn a_configured_gpu_of_an_unknown_kind_gets_the_files_that_no_other_has() {
    let node = Node::new().with_nvidia();
    node.write("dev/dri/renderD128", "");
    node.write("dev/dri/renderD129", DENIED);
    assert_eq!(node.instance(&[]).files("4"), "renderD128");
    assert_eq!(Node::new().instance(&[]).sees("1-2", CUDA), "1,2");
}

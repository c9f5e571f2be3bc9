// SPDX-License-Identifier: MPL-2.0
//! Choosing hierarchies and writing limits, on directories that look like the kernel's. The kernel's own are used by
//! the tests of guests in the package `ferroflux`.

use tempfile::TempDir;

use super::*;

/// A machine with these files, each given as `PATH=TEXT`.
fn machine(files: &[&str]) -> TempDir {
    let root = tempfile::tempdir().unwrap();
    for (path, text) in files.iter().map(|file| file.split_once('=').unwrap()) {
        let path = root.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    root
}

fn home(root: &TempDir, memberships: &str, mounted: &str) -> OwnCgroups {
    let root = root.path().display();
    let mounts = format!(
        "1 0 0:1 {mounted} {root}/memory rw shared:1 - cgroup cgroup rw,memory\n\
         2 0 0:2 {mounted} {root}/unified rw - cgroup2 cgroup2 rw,nsdelegate\n"
    );
    OwnCgroups::among(memberships, &mounts, UserId(geteuid().as_raw()), false)
}

#[test]
fn each_controller_comes_from_the_version_that_has_it() {
    let root = machine(&[
        "memory/a/cgroup.procs=",
        "memory/a/memory.limit_in_bytes=900\n",
        "memory/memory.limit_in_bytes=500\n",
        "unified/cgroup.procs=",
        "unified/cgroup.controllers=cpuset io\n",
        "unified/cpuset.cpus.effective=0-3\n",
    ]);
    for (memberships, mounted) in [
        ("4:memory:/a\n0::/\n", "/"),
        ("4:memory:/box/a\n0::/box/flux-self\n", "/box"),
    ] {
        let home = home(&root, memberships, mounted);
        assert_eq!((home.memory(), home.cpus()), (Some(500), "0-3".parse().ok()));
        assert_eq!(
            home.0.iter().map(|place| place.is_v2).collect::<Vec<_>>(),
            [true, false]
        );
    }
    assert!(home(&root, "4:memory:/../memory/a\n0::/elsewhere\n", "/").is_empty());
}

#[test]
fn version_2_hands_down_its_controllers_and_takes_the_limits() {
    let root = machine(&[
        "cgroup.subtree_control=",
        "cpuset.cpus=",
        "memory.max=",
        "memory.swap.max=",
    ]);
    let controllers = vec![Controller::Cores, Controller::Memory, Controller::Devices];
    let place = CgroupDirectory {
        directory: root.path().into(),
        is_v2: true,
        controllers,
    };
    place.enable_controllers().unwrap();
    place
        .limit(
            root.path(),
            &KernelLimits {
                cpus: "2-3".parse().ok(),
                memory: Some(4096),
                gpus: None,
            },
        )
        .unwrap();
    let files = ["cgroup.subtree_control", "cpuset.cpus", "memory.max", "memory.swap.max"];
    assert_eq!(
        files.map(|file| read(root.path(), file)),
        ["+cpuset +memory", "2-3", "4096", "0"]
    );
}

#[test]
fn the_memory_limit_is_the_least_above_us_also_in_a_container() {
    let root = machine(&[
        "memory/memory.limit_in_bytes=9223372036854771712\n",
        "memory/memory.stat=rss 5\nhierarchical_memory_limit 300\nhierarchical_memsw_limit 200\n",
        "unified/memory.max=800\n",
        "unified/job/memory.max=600\n",
        "unified/job/step/memory.max=700\n",
        "unified/job/step/task/memory.max=max\n",
    ]);
    let root = root.path().display();
    let mounts = format!(
        "1 0 0:1 /docker/a {root}/memory ro - cgroup cgroup rw,memory\n\
         2 0 0:2 / {root}/unified ro - cgroup2 cgroup2 rw\n"
    );
    let limit = |memberships| own::memory_limit_among(memberships, &mounts);
    assert_eq!(limit("4:memory:/docker/a\n0::/\n"), Some(300));
    assert_eq!(limit("0::/job/step/task\n"), Some(600));
    assert_eq!(limit("0::/\n"), Some(800));
    assert_eq!(limit(""), None);
}

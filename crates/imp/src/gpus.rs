// SPDX-License-Identifier: MPL-2.0
//! The device files that each stand for one GPU or MIG instance. Those that all share, such as `/dev/nvidiactl`, are not among them.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::fs::{Access, access, major, minor};
use rustix::io::Errno;

const NVIDIA_MAJOR: u32 = 195;
/// The files of MIG's capabilities, without their minor numbers.
const CAPABILITY: &str = "/dev/nvidia-caps/nvidia-cap";
/// The lower minor numbers are those of configuring and monitoring MIG, which belong to no instance.
const FIRST_INSTANCE_MINOR: u32 = 3;

/// The major and minor number of a character device.
pub type Device = (u32, u32);

/// All of this node's, including those of NVIDIA's that are made only at their first use.
pub fn all() -> BTreeMap<PathBuf, Device> {
    let known =
        entries("/proc/driver/nvidia/gpus").filter_map(|gpu| number_in(&gpu.join("information"), "Device Minor:"));
    let known = known.map(|minor| (format!("/dev/nvidia{minor}").into(), (NVIDIA_MAJOR, minor)));
    let present = entries("/dev")
        .chain(entries("/dev/dri"))
        .chain(entries("/dev/nvidia-caps"))
        .filter(|path| is_gpu(path))
        .filter_map(|path| {
            let status = fs::symlink_metadata(&path)
                .ok()
                .filter(|status| status.file_type().is_char_device())?;
            Some((path, (major(status.rdev()), minor(status.rdev()))))
        });
    known.chain(mig_capabilities()).chain(present).collect()
}

/// The capability files of all GPU instances and compute instances. MIG instances share their card's own file.
fn mig_capabilities() -> Vec<(PathBuf, Device)> {
    let mut minors = Vec::new();
    for gpu_instance in entries("/proc/driver/nvidia/capabilities").flat_map(|gpu| entries(gpu.join("mig"))) {
        for instance in entries(&gpu_instance).chain([gpu_instance.clone()]) {
            minors.extend(number_in(&instance.join("access"), "DeviceFileMinor:"));
        }
    }
    if minors.is_empty() {
        return Vec::new();
    }
    // The kernel picks the major number when the driver is loaded.
    let drivers = fs::read_to_string("/proc/devices").unwrap_or_default();
    let major = drivers
        .lines()
        .find_map(|line| line.strip_suffix(" nvidia-caps")?.trim().parse().ok());
    let file = |minor| Some((format!("{CAPABILITY}{minor}").into(), (major?, minor)));
    minors.into_iter().filter_map(file).collect()
}

/// The number on the line that starts with `key`, in one of the files of NVIDIA's driver.
fn number_in(file: &Path, key: &str) -> Option<u32> {
    let information = fs::read_to_string(file).ok()?;
    information
        .lines()
        .find_map(|line| line.strip_prefix(key))?
        .trim()
        .parse()
        .ok()
}

/// Whether this process's cgroup keeps it from a device. The file's own permissions would give `EACCES`.
pub fn is_withheld(path: &Path) -> bool {
    access(path, Access::READ_OK) == Err(Errno::PERM)
}

fn is_gpu(path: &Path) -> bool {
    let number = |stem| path.to_str()?.strip_prefix(stem)?.parse::<u32>().ok();
    ["/dev/nvidia", "/dev/dri/card", "/dev/dri/renderD"]
        .into_iter()
        .any(|stem| number(stem).is_some())
        || number(CAPABILITY) >= Some(FIRST_INSTANCE_MINOR)
}

fn entries(directory: impl AsRef<Path>) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(directory)
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path())
}

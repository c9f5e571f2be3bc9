// SPDX-License-Identifier: MPL-2.0
//! The device files that each stand for one GPU. Those that all share, such as `/dev/nvidiactl`, are not among them.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::fs::{Access, access, major, minor};
use rustix::io::Errno;

const NVIDIA_MAJOR: u32 = 195;

/// The major and minor number of a character device.
pub type Device = (u32, u32);

/// All of this node's, including those of NVIDIA's that are made only at their first use.
pub fn all() -> BTreeMap<PathBuf, Device> {
    let known = entries("/proc/driver/nvidia/gpus").filter_map(|gpu| nvidia_minor(&gpu));
    let known = known.map(|minor| (format!("/dev/nvidia{minor}").into(), (NVIDIA_MAJOR, minor)));
    let present = entries("/dev")
        .chain(entries("/dev/dri"))
        .filter(|path| is_gpu(path))
        .filter_map(|path| {
            let status = fs::symlink_metadata(&path)
                .ok()
                .filter(|status| status.file_type().is_char_device())?;
            Some((path, (major(status.rdev()), minor(status.rdev()))))
        });
    known.chain(present).collect()
}

/// The number of the device file of the GPU that has this directory in `/proc/driver/nvidia/gpus`.
fn nvidia_minor(directory: &Path) -> Option<u32> {
    let information = fs::read_to_string(directory.join("information")).ok()?;
    information
        .lines()
        .find_map(|line| line.strip_prefix("Device Minor:"))?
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
}

fn entries(directory: &str) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(directory)
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path())
}

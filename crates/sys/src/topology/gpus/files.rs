// SPDX-License-Identifier: MPL-2.0
//! Reading what /sys, /proc and /dev say of GPUs. Paths are absolute, also where the tests move the root.

use std::fs;
use std::path::{Path, PathBuf};

use rustix::io::Errno;

/// The PCI classes of display controllers and of processing accelerators. The drivers bind bridges too.
const CLASSES: [&str; 2] = ["0x03", "0x12"];

/// Whether this process can use a device. The later variants are the worse.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Access {
    Open,
    /// A device cgroup forbids it.
    Denied,
    /// It belongs to the host, and was not put in this container.
    Absent,
}

/// The file system of a node.
pub(super) struct SystemFiles {
    pub root: PathBuf,
    /// Whether this process's cgroup keeps it from a device file.
    pub is_denied: fn(&Path) -> bool,
}

impl SystemFiles {
    pub fn of_this_node() -> SystemFiles {
        SystemFiles {
            root: "/".into(),
            // The file's own permissions would give EACCES. Those differ between users, so they say nothing of jobs.
            is_denied: |file| rustix::fs::access(file, rustix::fs::Access::READ_OK) == Err(Errno::PERM),
        }
    }

    fn path(&self, path: impl AsRef<Path>) -> PathBuf {
        let path = path.as_ref();
        self.root.join(path.strip_prefix("/").unwrap_or(path))
    }

    pub fn text(&self, file: &str) -> Option<String> {
        fs::read_to_string(self.path(file)).ok()
    }

    pub fn exists(&self, file: impl AsRef<Path>) -> bool {
        self.path(file).exists()
    }

    /// The names in a directory, in ascending order.
    pub fn names(&self, directory: &str) -> Vec<String> {
        let entries = fs::read_dir(self.path(directory)).into_iter().flatten();
        let mut names: Vec<_> = entries
            .filter_map(|entry| entry.ok()?.file_name().into_string().ok())
            .collect();
        names.sort();
        names
    }

    /// The numbers of the names in a directory that are `stem` and a number, in ascending order.
    pub fn numbers(&self, directory: &str, stem: &str) -> Vec<u32> {
        let names = self.names(directory);
        let mut numbers: Vec<u32> = names
            .iter()
            .filter_map(|name| name.strip_prefix(stem)?.parse().ok())
            .collect();
        numbers.sort_unstable();
        numbers
    }

    /// The PCI addresses of the GPUs that a driver has, in ascending order.
    pub fn bound_to(&self, driver: &str) -> Vec<String> {
        let mut addresses = self.names(&format!("/sys/bus/pci/drivers/{driver}"));
        addresses.retain(|address| {
            let class = self
                .text(&format!("{}/class", pci_directory(address)))
                .unwrap_or_default();
            CLASSES.iter().any(|prefix| class.starts_with(prefix))
        });
        addresses
    }

    pub fn numa_domain(&self, address: &str) -> Option<u32> {
        self.text(&format!("{}/numa_node", pci_directory(address)))?
            .trim()
            .parse()
            .ok()
    }

    /// The files that `/dev/dri` has for a PCI device.
    pub fn drm_files(&self, address: &str) -> Vec<PathBuf> {
        let names = self.names(&format!("{}/drm", pci_directory(address)));
        let files = names.iter().map(|name| Path::new("/dev/dri").join(name));
        files.filter(|file| self.exists(file)).collect()
    }

    /// The access to the render node of a PCI device, which is the file that computing takes.
    pub fn render_access(&self, address: &str) -> Access {
        match self
            .numbers(&format!("{}/drm", pci_directory(address)), "renderD")
            .first()
        {
            Some(&minor) => self.access(&render_node(minor.into())),
            None => Access::Open,
        }
    }

    /// The access to a device file that the kernel makes by itself.
    pub fn access(&self, file: &Path) -> Access {
        if !self.exists(file) {
            Access::Absent
        } else if (self.is_denied)(&self.path(file)) {
            Access::Denied
        } else {
            Access::Open
        }
    }

    /// Whether /dev is the kernel's own, and not one that was put together for a container.
    pub fn has_host_dev(&self) -> bool {
        let mounts = self.text("/proc/self/mounts").unwrap_or_default();
        // A line has the source, the mount point and the type. A later mount covers an earlier one.
        let fields = mounts.lines().map(|line| line.split(' ').collect::<Vec<_>>());
        let on_dev = fields.rev().find(|fields| fields.get(1) == Some(&"/dev"));
        on_dev.is_some_and(|fields| fields.get(2) == Some(&"devtmpfs"))
    }

    /// The device files that each stand for one GPU, as far as this process may open them.
    pub fn open_gpu_files(&self) -> Vec<PathBuf> {
        let mut files = Vec::new();
        for (directory, stem) in [("/dev", "nvidia"), ("/dev/dri", "card"), ("/dev/dri", "renderD")] {
            for number in self.numbers(directory, stem) {
                files.push(PathBuf::from(format!("{directory}/{stem}{number}")));
            }
        }
        files.retain(|file| self.access(file) == Access::Open);
        files
    }
}

pub(super) fn pci_directory(address: &str) -> String {
    format!("/sys/bus/pci/devices/{address}")
}

pub(super) fn render_node(minor: u64) -> PathBuf {
    format!("/dev/dri/renderD{minor}").into()
}

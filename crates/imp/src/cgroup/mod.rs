// SPDX-License-Identifier: MPL-2.0
//! A job's cgroup: one directory of the same name below our own in each hierarchy.
//!
//! Each controller is taken from version 1 or 2, wherever the machine has it. A limit whose controller is missing is
//! not enforced, and [`OwnCgroups::enforces`] tells beforehand.

mod counters;
mod devices;
mod ending;
mod own;
#[cfg(test)]
mod tests;

use std::fmt::Display;
use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, chown};
use std::path::{Path, PathBuf};

use ferroflux_format::UserId;
use rustix::process::geteuid;

use crate::gpus::{self, Device};
use crate::input::KernelLimits;
pub use counters::CgroupCounters;
use own::CgroupDirectory;
pub use own::{OwnCgroups, memory_limit};

/// The child that is a guest's own.
const DELEGATED: &str = "user";
/// With these, no tree that a guest can make is too deep or too large to be removed.
const MAX_LEVELS: u32 = 12;
const MAX_DESCENDANTS: u32 = 4096;

/// A controller of the kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Controller {
    /// Confine to hardware threads.
    Cores,
    /// Limit memory.
    Memory,
    /// Withhold devices.
    Devices,
    /// Stop all its processes at once, on a machine without version 2.
    Freezer,
}

impl Controller {
    const ALL: [Controller; 4] = [
        Controller::Cores,
        Controller::Memory,
        Controller::Devices,
        Controller::Freezer,
    ];

    fn name(self) -> &'static str {
        ["cpuset", "memory", "devices", "freezer"][self as usize]
    }
}

/// A job's cgroup. It stays until it is destroyed.
#[derive(Debug)]
pub struct Cgroup {
    name: String,
    directories: Vec<CgroupDirectory>,
    is_delegated: bool,
}

impl OwnCgroups {
    /// Makes a cgroup, or fails and leaves nothing.
    pub fn create(&self, name: &str, limits: &KernelLimits) -> io::Result<Cgroup> {
        let mut cgroup = Cgroup {
            name: name.to_owned(),
            directories: Vec::new(),
            is_delegated: false,
        };
        for parent in &self.0 {
            if let Err(error) = cgroup.add_directory(parent, limits) {
                cgroup.destroy();
                return Err(error);
            }
        }
        Ok(cgroup)
    }

    /// The cgroups right below ours that our effective user made, and whose names are `wanted`.
    pub fn children(&self, wanted: impl Fn(&str) -> bool) -> Vec<Cgroup> {
        let mut found: Vec<Cgroup> = Vec::new();
        for parent in &self.0 {
            for directory in children(&parent.directory) {
                let Some(name) = directory.file_name().and_then(|name| name.to_str()).map(str::to_owned) else {
                    continue;
                };
                if wanted(&name) && own::is_owned_by(&directory, UserId(geteuid().as_raw())) {
                    let place = CgroupDirectory {
                        directory,
                        ..parent.clone()
                    };
                    match found.iter_mut().find(|cgroup| cgroup.name == name) {
                        Some(cgroup) => cgroup.directories.push(place),
                        None => found.push(Cgroup {
                            name,
                            directories: vec![place],
                            is_delegated: false,
                        }),
                    }
                }
            }
        }
        found
    }
}

impl CgroupDirectory {
    fn limit(&self, parent: &Path, limits: &KernelLimits) -> io::Result<()> {
        let set = |file, value: &dyn Display| write(&self.directory, file, value);
        // A kernel that does not account for swap lacks these files.
        let set_swap = |file, value| {
            if self.directory.join(file).exists() {
                set(file, &value)
            } else {
                Ok(())
            }
        };
        self.controllers
            .iter()
            .try_for_each(|controller| match (controller, self.is_v2, limits) {
                (Controller::Cores, false, KernelLimits { cpus, .. }) => {
                    set("cpuset.mems", &read(parent, "cpuset.mems"))?;
                    set(
                        "cpuset.cpus",
                        &cpus
                            .as_ref()
                            .map_or_else(|| read(parent, "cpuset.cpus"), ToString::to_string),
                    )
                }
                (Controller::Cores, true, KernelLimits { cpus: Some(cpus), .. }) => set("cpuset.cpus", cpus),
                (
                    Controller::Memory,
                    false,
                    KernelLimits {
                        memory: Some(bytes), ..
                    },
                ) => {
                    // Old kernels let the cgroups below escape the limit without this.
                    let _ = set("memory.use_hierarchy", &1);
                    set("memory.limit_in_bytes", bytes)?;
                    set_swap("memory.memsw.limit_in_bytes", *bytes)
                }
                (
                    Controller::Memory,
                    true,
                    KernelLimits {
                        memory: Some(bytes), ..
                    },
                ) => {
                    set("memory.max", bytes)?;
                    set_swap("memory.swap.max", 0)
                }
                (
                    Controller::Devices,
                    is_v2,
                    KernelLimits {
                        gpus: Some(granted), ..
                    },
                ) => {
                    let others = gpus::all().into_iter().filter(|(path, _)| !granted.contains(path));
                    let denied: Vec<Device> = others.map(|(_, device)| device).collect();
                    if is_v2 && !denied.is_empty() {
                        return devices::deny(&self.directory, &denied)
                            .map_err(|error| with_path(&self.directory, error));
                    }
                    denied
                        .iter()
                        .try_for_each(|(major, minor)| set("devices.deny", &format!("c {major}:{minor} rwm")))
                }
                _ => Ok(()),
            })
    }
}

impl Cgroup {
    fn add_directory(&mut self, parent: &CgroupDirectory, limits: &KernelLimits) -> io::Result<()> {
        if parent.is_v2 {
            parent.enable_controllers()?;
        }
        let place = CgroupDirectory {
            directory: make(&parent.directory, &self.name)?,
            ..parent.clone()
        };
        let limited = place.limit(&parent.directory, limits);
        self.directories.push(place);
        limited
    }

    /// Puts the job's processes in a child that belongs to `user`, who can then contain jobs of their own within the
    /// limits. That is done only in version 2: in version 1 a user could move a process between two of their jobs.
    pub fn delegate(&mut self, user: UserId) -> io::Result<()> {
        let Some(place) = self.directories.iter().find(|place| place.is_v2) else {
            return Ok(());
        };
        write(&place.directory, "cgroup.max.depth", MAX_LEVELS)?;
        write(&place.directory, "cgroup.max.descendants", MAX_DESCENDANTS)?;
        place.enable_controllers()?;
        let child = make(&place.directory, DELEGATED)?;
        for file in ["", "cgroup.procs", "cgroup.subtree_control", "cgroup.threads"] {
            chown(child.join(file), Some(user.0), None).map_err(|error| with_path(&child, error))?;
        }
        self.is_delegated = true;
        Ok(())
    }

    /// The `cgroup.procs` files, to which a process writes `0` to enter the cgroup.
    pub fn procs_files(&self) -> io::Result<Vec<File>> {
        let open = |place: &CgroupDirectory| {
            let child = if place.is_v2 && self.is_delegated {
                DELEGATED
            } else {
                ""
            };
            let path = place.directory.join(child).join("cgroup.procs");
            File::options()
                .write(true)
                .open(&path)
                .map_err(|error| with_path(&path, error))
        };
        self.directories.iter().map(open).collect()
    }

    /// Stops or continues all its processes at once, and returns whether that worked. It takes version 2, in which a
    /// frozen process can still be killed.
    pub fn set_frozen(&self, is_frozen: bool) -> bool {
        self.directories
            .iter()
            .any(|place| place.is_v2 && write(&place.directory, "cgroup.freeze", u8::from(is_frozen)).is_ok())
    }
}

fn make(parent: &Path, name: &str) -> io::Result<PathBuf> {
    let directory = parent.join(name);
    DirBuilder::new()
        .mode(0o755)
        .create(&directory)
        .map_err(|error| with_path(&directory, error))?;
    Ok(directory)
}

fn children(directory: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries
        .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
        .map(|entry| entry.path())
}

/// The text of a file, which is empty if there is none.
fn read(directory: &Path, file: &str) -> String {
    fs::read_to_string(directory.join(file))
        .unwrap_or_default()
        .trim_end()
        .to_owned()
}

fn write(directory: &Path, file: &str, value: impl Display) -> io::Result<()> {
    let path = directory.join(file);
    let written = File::options()
        .write(true)
        .open(&path)
        .and_then(|mut it| it.write_all(value.to_string().as_bytes()));
    written.map_err(|error| with_path(&path, error))
}

fn with_path(path: &Path, error: io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}

// SPDX-License-Identifier: MPL-2.0
//! Finding the cgroup that this process is in, in each hierarchy that we use, and the controllers that work below it.

use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use ferroflux_format::{Idset, UserId};
use rustix::fs::{Access, access, getxattr};
use rustix::process::geteuid;

use super::{Controller, read, with_path, write};

/// Version 2 lets a cgroup enable controllers for its children only while it holds no process, so its processes move to
/// this child. A process that is there counts as being in the parent.
const LEAF: &str = "flux-self";

/// A cgroup in one hierarchy.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct CgroupDirectory {
    pub directory: PathBuf,
    pub is_v2: bool,
    /// The controllers that work below it. It has none if it serves only to keep track of processes.
    pub controllers: Vec<Controller>,
}

/// Our own cgroups, as far as we may make others below them.
#[derive(Clone, Debug, Default)]
pub struct OwnCgroups(pub(super) Vec<CgroupDirectory>);

impl OwnCgroups {
    /// Finds them, and changes nothing. `owner` is the instance owner: the caller of the IMP, or else our own user.
    pub fn find(owner: UserId) -> OwnCgroups {
        OwnCgroups::among(&read_own("cgroup"), &read_own("mountinfo"), owner, geteuid().is_root())
    }

    /// The cgroups that the IMP would find if we called it.
    pub fn of_imp(owner: UserId) -> OwnCgroups {
        OwnCgroups::among(&read_own("cgroup"), &read_own("mountinfo"), owner, true)
    }

    pub(super) fn among(memberships: &str, mounts: &str, owner: UserId, is_root: bool) -> OwnCgroups {
        let locate = |name| {
            let (mount, directory) = locate(name, memberships, mounts, "rw")?;
            let needed = if is_root { Access::EXISTS } else { Access::WRITE_OK };
            access(directory.join("cgroup.procs"), needed)
                .ok()
                .map(|()| (mount, directory))
        };
        let mut home = OwnCgroups::default();
        let unified = locate("");
        // Only root may set the rules for devices. The freezer stops a job that forks faster than it can be killed.
        let is_wanted = |controller: &Controller| match controller {
            Controller::Devices => is_root,
            Controller::Freezer => unified.is_none(),
            Controller::Cores | Controller::Memory => true,
        };
        for controller in Controller::ALL.into_iter().filter(is_wanted) {
            let Some((_, directory)) = locate(controller.name()) else {
                continue;
            };
            match home.0.iter_mut().find(|place| place.directory == directory) {
                Some(place) => place.controllers.push(controller),
                None => home.0.push(CgroupDirectory {
                    directory,
                    is_v2: false,
                    controllers: vec![controller],
                }),
            }
        }
        if let Some((mount, directory)) = unified {
            let is_delegated = directory == mount || is_delegated(&directory, owner);
            let offered = read(
                &directory,
                if is_delegated {
                    "cgroup.controllers"
                } else {
                    "cgroup.subtree_control"
                },
            );
            let works = |controller: &Controller| match controller {
                Controller::Devices => is_root && !home.enforces(Controller::Devices),
                other => offered.split_whitespace().any(|name| name == other.name()),
            };
            let controllers = Controller::ALL.into_iter().filter(works).collect();
            let entry = CgroupDirectory {
                directory,
                is_v2: true,
                controllers,
            };
            home.0.insert(0, entry);
        }
        home
    }

    /// Moves this process to the cgroup `name` beside ours, in version 2. That takes the right to write `cgroup.procs`
    /// in the parent of the two. Without version 2 it does nothing.
    pub fn move_to_sibling(&self, name: &Path) -> io::Result<()> {
        let Some(own) = self.0.iter().find(|place| place.is_v2) else {
            return Ok(());
        };
        let leaf = own.directory.with_file_name(name).join(LEAF);
        match fs::create_dir(&leaf) {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => Err(with_path(&leaf, error)),
            _ => write(&leaf, "cgroup.procs", 0),
        }
    }

    /// Whether no cgroup can be made at all.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether a cgroup that is made here has this controller.
    pub fn enforces(&self, controller: Controller) -> bool {
        self.directory_with(controller).is_some()
    }

    fn directory_with(&self, controller: Controller) -> Option<&CgroupDirectory> {
        self.0.iter().find(|place| place.controllers.contains(&controller))
    }

    /// The hardware threads that we have, unless no cgroup says.
    pub fn cpus(&self) -> Option<Idset> {
        let place = self.directory_with(Controller::Cores)?;
        let file = if place.is_v2 {
            "cpuset.cpus.effective"
        } else {
            "cpuset.effective_cpus"
        };
        read(&place.directory, file).parse().ok()
    }

    /// The least limit on memory of our cgroup and those above it.
    pub fn memory(&self) -> Option<u64> {
        let place = self.directory_with(Controller::Memory)?;
        least_memory_limit(&place.directory, place.is_v2)
    }

    /// The names of the cgroups that root made and that we are in, from the inside out.
    pub fn enclosing(&self) -> impl Iterator<Item = &str> {
        let directories = self.0.iter().take(1).flat_map(|place| place.directory.ancestors());
        directories
            .filter(|path| is_owned_by(path, UserId(0)))
            .filter_map(|path| path.file_name()?.to_str())
    }
}

impl CgroupDirectory {
    /// Lets the children of a cgroup of version 2 have its controllers.
    pub fn enable_controllers(&self) -> io::Result<()> {
        /// A process may start another while they are being moved.
        const ROUNDS: usize = 16;
        let enabled = read(&self.directory, "cgroup.subtree_control");
        let names = self
            .controllers
            .iter()
            .filter(|it| **it != Controller::Devices)
            .map(|it| it.name());
        let missing = names.filter(|name| enabled.split_whitespace().all(|other| other != *name));
        let change: String = missing.map(|name| format!("+{name} ")).collect();
        if change.is_empty() {
            return Ok(());
        }
        let leaf = self.directory.join(LEAF);
        for _ in 0..ROUNDS {
            match write(&self.directory, "cgroup.subtree_control", &change) {
                Err(error) if error.kind() == io::ErrorKind::ResourceBusy => {}
                outcome => return outcome,
            }
            fs::create_dir_all(&leaf).map_err(|error| with_path(&leaf, error))?;
            for pid in read(&self.directory, "cgroup.procs").lines() {
                let _ = write(&leaf, "cgroup.procs", pid);
            }
        }
        write(&self.directory, "cgroup.subtree_control", &change)
    }
}

/// The most memory that this process's cgroups allow. Unlike [`OwnCgroups::memory`], it needs no right to change them.
pub fn memory_limit() -> Option<u64> {
    memory_limit_among(&read_own("cgroup"), &read_own("mountinfo"))
}

pub(super) fn memory_limit_among(memberships: &str, mounts: &str) -> Option<u64> {
    let limit = |name: &str| least_memory_limit(&locate(name, memberships, mounts, "")?.1, name.is_empty());
    limit(Controller::Memory.name()).or_else(|| limit(""))
}

/// The least limit on memory of a cgroup and those above it.
fn least_memory_limit(directory: &Path, is_v2: bool) -> Option<u64> {
    let file = if is_v2 { "memory.max" } else { "memory.limit_in_bytes" };
    let visible = directory
        .ancestors()
        .filter_map(|cgroup| read(cgroup, file).parse().ok());
    // Version 1 also tells of the cgroups that a namespace or a container's mount hides.
    let statistics = read(directory, "memory.stat");
    let inherited = statistics
        .lines()
        .find_map(|line| line.strip_prefix("hierarchical_memory_limit ")?.parse().ok());
    visible.chain(inherited).min()
}

fn read_own(file: &str) -> String {
    String::from_utf8_lossy(&fs::read(Path::new("/proc/self").join(file)).unwrap_or_default()).into_owned()
}

/// Where the hierarchy of a controller of version 1 is mounted, and our cgroup in it. The empty name is version 2.
/// Only mounts whose flags begin with `mode` count.
fn locate(name: &str, memberships: &str, mounts: &str, mode: &str) -> Option<(PathBuf, PathBuf)> {
    let has_name = |list: &str| list.split(',').any(|item| item == name);
    let lines = memberships
        .lines()
        .filter_map(|line| line.split_once(':')?.1.split_once(':'));
    let own = lines
        .filter(|(list, _)| has_name(list))
        .map(|(_, path)| Path::new(path))
        .next()?;
    let own = own
        .parent()
        .filter(|_| name.is_empty() && own.ends_with(LEAF))
        .unwrap_or(own);
    if own.components().any(|component| component == Component::ParentDir) {
        return None;
    }
    mounts.lines().rev().find_map(|line| {
        let (mount, file_system) = line.split_once(" - ")?;
        let [_, _, _, root, point, flags, ..] = mount.split(' ').collect::<Vec<_>>()[..] else {
            return None;
        };
        let [kind, _, options] = file_system.split(' ').collect::<Vec<_>>()[..] else {
            return None;
        };
        let fits = if name.is_empty() {
            kind == "cgroup2"
        } else {
            kind == "cgroup" && has_name(options)
        };
        Some((
            point.into(),
            Path::new(point).join(
                own.strip_prefix(root)
                    .ok()
                    .filter(|_| fits && flags.starts_with(mode))?,
            ),
        ))
    })
}

/// Root owns every cgroup that was not given away, so for root only systemd's mark counts.
fn is_delegated(directory: &Path, owner: UserId) -> bool {
    let has_mark = |name| getxattr(directory, name, &mut [0u8; 8][..]).is_ok();
    (owner != UserId(0) && is_owned_by(directory, owner)) || has_mark("user.delegate") || has_mark("trusted.delegate")
}

pub(super) fn is_owned_by(path: &Path, user: UserId) -> bool {
    fs::symlink_metadata(path).is_ok_and(|status| status.uid() == user.0)
}

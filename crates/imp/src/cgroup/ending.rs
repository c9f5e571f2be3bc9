// SPDX-License-Identifier: MPL-2.0
//! Signalling the processes of a cgroup, and removing it with all below.
//!
//! A job may make cgroups whose paths are longer than the kernel takes, so they are reached by descriptors.

use std::collections::BTreeSet;
use std::ffi::{CStr, CString};
use std::fs::File;
use std::io::{self, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::thread;
use std::time::Duration;

use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags, RawDir, openat, statat, unlinkat};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, Signal, kill_process, pidfd_open, pidfd_send_signal};

use super::{Cgroup, CgroupDirectory, write};

const MAX_RETRY_DELAY: Duration = Duration::from_millis(500);
/// How many pidfds are open at once.
const BATCH: usize = 64;

impl Cgroup {
    /// Sends a signal to each process in it and below it.
    pub fn signal(&self, signal: Signal) {
        if let Some(place) = self.directories.first() {
            place.walk(&mut |entry| entry.signal(signal));
        }
    }

    /// Kills its processes, and removes it with every cgroup below. It waits for as long as a process can't be killed.
    pub fn destroy(&self) {
        self.destroy_with(|_| {});
    }

    /// Destroys it, and returns the names of the cgroups that root had made there, its own among them.
    pub fn destroy_and_list(&self) -> BTreeSet<String> {
        let mut names = BTreeSet::new();
        self.destroy_with(|CgroupEntry { parent, name }| {
            if statat(parent, name, AtFlags::empty()).is_ok_and(|status| status.st_uid == 0) {
                names.extend(name.to_string_lossy().rsplit('/').next().map(str::to_owned));
            }
        });
        names
    }

    fn destroy_with(&self, mut visit: impl FnMut(CgroupEntry)) {
        let mut pause = Duration::from_millis(1);
        // The first place, which tracks the processes, goes last.
        while !self.directories.iter().rev().all(|place| place.remove(&mut visit)) {
            self.kill();
            thread::sleep(pause);
            pause = MAX_RETRY_DELAY.min(pause * 2);
        }
    }

    fn kill(&self) {
        let set = |file, value| {
            self.directories
                .iter()
                .any(|place| write(&place.directory, file, value).is_ok())
        };
        if !set("cgroup.kill", "1") {
            // A process that version 2 has frozen can die, and one that version 1 has frozen must thaw first.
            let _ = set("cgroup.freeze", "1") || set("freezer.state", "FROZEN");
            self.signal(Signal::KILL);
            for place in &self.directories {
                place.walk(&mut |entry| drop(entry.thaw()));
            }
        }
    }
}

impl CgroupDirectory {
    fn walk(&self, visit: &mut dyn FnMut(CgroupEntry)) {
        if let Ok(name) = CString::new(self.directory.as_os_str().as_bytes()) {
            CgroupEntry {
                parent: CWD,
                name: &name,
            }
            .walk(visit);
        }
    }

    /// Removes the cgroups that are empty, and returns whether no process is in the way.
    fn remove(&self, visit: &mut impl FnMut(CgroupEntry)) -> bool {
        let mut is_busy = false;
        self.walk(&mut |entry| {
            visit(entry);
            is_busy |= unlinkat(entry.parent, entry.name, AtFlags::REMOVEDIR) == Err(Errno::BUSY);
        });
        !is_busy
    }
}

/// A cgroup, by its name in an open directory or by its whole path.
#[derive(Clone, Copy)]
struct CgroupEntry<'a> {
    parent: BorrowedFd<'a>,
    name: &'a CStr,
}

impl CgroupEntry<'_> {
    /// Visits every cgroup below it, and then itself.
    fn walk(self, visit: &mut dyn FnMut(CgroupEntry)) {
        if let Ok(directory) = self.directory() {
            for name in &children(&directory) {
                CgroupEntry {
                    parent: directory.as_fd(),
                    name,
                }
                .walk(visit);
            }
        }
        visit(self);
    }

    fn directory(self) -> io::Result<OwnedFd> {
        Ok(openat(
            self.parent,
            self.name,
            OFlags::DIRECTORY | OFlags::CLOEXEC,
            Mode::empty(),
        )?)
    }

    fn file(self, name: &str, access: OFlags) -> io::Result<File> {
        Ok(openat(self.directory()?, name, access | OFlags::CLOEXEC, Mode::empty())?.into())
    }

    fn processes(self) -> Vec<Pid> {
        let list = self
            .file("cgroup.procs", OFlags::RDONLY)
            .and_then(io::read_to_string)
            .unwrap_or_default();
        list.lines()
            .filter_map(|pid| Pid::from_raw(pid.parse().ok()?))
            .collect()
    }

    /// A process id may be reused after it was listed. So this opens a pidfd for each, and signals only those that are
    /// still listed afterwards.
    ///
    /// Before Linux 5.3, and in some containers, there are no pidfds. The signal then goes to the id, right after the
    /// second listing. To hit another process, the kernel would have to use up all ids in that moment. When the
    /// cgroup is killed it is frozen first, if it can be, so that no process exits by itself.
    fn signal(self, signal: Signal) {
        for batch in self.processes().chunks(BATCH) {
            let pin = |&pid: &Pid| (pid, pidfd_open(pid, PidfdFlags::empty()));
            let pinned: Vec<_> = batch.iter().map(pin).collect();
            let listed = self.processes();
            for (pid, pidfd) in pinned.into_iter().filter(|(pid, _)| listed.contains(pid)) {
                let sent = pidfd.and_then(|pidfd| pidfd_send_signal(pidfd, signal));
                if sent.is_err_and(|error| error != Errno::SRCH) {
                    let _ = kill_process(pid, signal);
                }
            }
        }
    }

    fn thaw(self) -> io::Result<()> {
        self.file("freezer.state", OFlags::WRONLY)?.write_all(b"THAWED")
    }
}

fn children(directory: &OwnedFd) -> Vec<CString> {
    // A name may be as long as a path.
    let mut buffer = vec![MaybeUninit::uninit(); 4 * libc::PATH_MAX as usize];
    let (mut entries, mut names) = (RawDir::new(directory, &mut buffer), Vec::new());
    while let Some(Ok(entry)) = entries.next() {
        if entry.file_type() == FileType::Directory && ![c".", c".."].contains(&entry.file_name()) {
            names.push(entry.file_name().to_owned());
        }
    }
    names
}

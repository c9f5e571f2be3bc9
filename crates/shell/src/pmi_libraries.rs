// SPDX-License-Identifier: MPL-2.0
//! Putting `libpmi.so` and `libpmi2.so` where tasks can load them.
//!
//! They are written to the run directory. But hardened systems mount `/tmp`, `/var/tmp`, `/dev/shm` and `/run` with
//! `noexec`, and no library can be loaded from there. The host then keeps them in memory, and the run directory has
//! links to the host's descriptors in `/proc`. Tasks may follow those, since they run as the same user as their host,
//! and they do not outlive it.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use ferroflux_libpmi::LIBRARIES;
use ferroflux_sys::mounts;
use ferroflux_sys::spawn::describe;
use ferroflux_wire::proto::shell::HostSettings;
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};

/// Provides the libraries, and returns their directory.
pub fn install(HostSettings { rundir, rank, .. }: &HostSettings) -> Result<PathBuf, String> {
    let is_in_memory = mounts::is_noexec(rundir);
    // Brokers may share a run directory, and the links of each lead to its own host.
    let directory = if is_in_memory {
        rundir.join(format!("pmi-{rank}"))
    } else {
        rundir.join("pmi")
    };
    let fill = || {
        // Guests may pass through the run directory, and tasks load what is here.
        DirBuilder::new().recursive(true).mode(0o700).create(&directory)?;
        if is_in_memory {
            link_to_memory(&directory)
        } else {
            ferroflux_libpmi::write_libraries(&directory)
        }
    };
    match fill() {
        Ok(()) => Ok(directory),
        Err(error) => Err(format!("can't write to {directory:?}: {}", describe(&error))),
    }
}

fn link_to_memory(directory: &Path) -> io::Result<()> {
    static IN_MEMORY: OnceLock<Vec<(&str, File)>> = OnceLock::new();
    // Several launches may get here at once. They all link to the files of the first.
    let mut made = Vec::new();
    for (name, content) in LIBRARIES {
        made.push((name, sealed_file(name, content)?));
    }
    // This is the id under which /proc knows the process, which differs from its own in some containers.
    let process = Path::new("/proc").join(fs::read_link("/proc/self")?);
    for (name, file) in IN_MEMORY.get_or_init(|| made) {
        ferroflux_libpmi::link_library(directory, name, &process.join(format!("fd/{}", file.as_raw_fd())))?;
    }
    Ok(())
}

/// A file in memory that no task can change.
fn sealed_file(name: &str, content: &[u8]) -> io::Result<File> {
    let mut file = File::from(memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?);
    file.write_all(content)?;
    fcntl_add_seals(&file, SealFlags::WRITE | SealFlags::GROW | SealFlags::SHRINK)?;
    Ok(file)
}

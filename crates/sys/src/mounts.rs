// SPDX-License-Identifier: MPL-2.0
//! What the file system of a path allows.

use std::path::Path;

use rustix::fs::{StatVfsMountFlags, statvfs};

/// Whether it is mounted so that no program can be run from it, and no library loaded.
pub fn is_noexec(path: &Path) -> bool {
    statvfs(path).is_ok_and(|mount| mount.f_flag.contains(StatVfsMountFlags::NOEXEC))
}

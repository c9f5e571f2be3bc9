// SPDX-License-Identifier: MPL-2.0
//! The variables that describe a node, and so are often wrong in an environment that was copied from another.

use std::env;
use std::ffi::OsStr;
use std::fs::DirBuilder;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Access, access};

use crate::spawn::{SpawnEnvironment, describe};

/// The directory that takes the place of a `TMPDIR` which can't be used.
pub const DEFAULT_TMPDIR: &str = "/tmp";

/// A `TMPDIR` that could not be used, and was replaced.
#[derive(Debug, thiserror::Error)]
#[error("TMPDIR is set to {DEFAULT_TMPDIR}, since {:?} can't be used: {}", .0, describe(.1))]
pub struct TmpdirReplaced(PathBuf, io::Error);

/// Makes `HOSTNAME` name this node, if it is set.
pub fn correct_hostname(environment: &mut SpawnEnvironment) {
    if environment.get("HOSTNAME").is_some() {
        environment.set("HOSTNAME", crate::hostname());
    }
}

/// Creates the directory that `TMPDIR` names, or else replaces the variable. A relative path starts at `cwd`.
pub fn prepare_tmpdir(environment: &mut SpawnEnvironment, cwd: Option<&Path>) -> Result<(), TmpdirReplaced> {
    let Some(value) = environment.get("TMPDIR").filter(|value| !value.is_empty()) else {
        return Ok(());
    };
    let path = cwd.unwrap_or(Path::new("")).join(OsStr::from_bytes(value));
    if let Err(error) = ensure_writable_directory(&path) {
        environment.set("TMPDIR", DEFAULT_TMPDIR);
        return Err(TmpdirReplaced(path, error));
    }
    Ok(())
}

/// Where this process puts temporary files: `TMPDIR`, which is created if it is missing, or else [`DEFAULT_TMPDIR`].
pub fn tmpdir() -> PathBuf {
    let path = env::temp_dir();
    if path.is_absolute() && ensure_writable_directory(&path).is_ok() {
        path
    } else {
        DEFAULT_TMPDIR.into()
    }
}

/// Like [`tmpdir`], for a directory that will hold a socket, whose address must be short and be text.
pub fn socket_tmpdir() -> PathBuf {
    // A socket's path has at most 107 bytes, and the names of its directory and of itself need some of them.
    const MAX_BYTES: usize = 60;
    if env::temp_dir().to_str().is_some_and(|path| path.len() <= MAX_BYTES) {
        tmpdir()
    } else {
        DEFAULT_TMPDIR.into()
    }
}

fn ensure_writable_directory(path: &Path) -> io::Result<()> {
    // The dot makes the check fail for anything but a directory.
    let check = || access(path.join("."), Access::WRITE_OK).map_err(io::Error::from);
    match check() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            DirBuilder::new().recursive(true).mode(0o700).create(path)?;
            check()
        }
        result => result,
    }
}

// SPDX-License-Identifier: MPL-2.0
//! Finding out why a program that exists could not be run.
//!
//! exec gives the same error for a missing script as for a script whose interpreter is missing. This module looks at
//! the file, after the failure, to tell such cases apart.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{Access, access};

use super::{Command, describe, script};
use crate::mounts;

/// How a script begins that an editor has saved with a byte order mark.
pub(super) const MARKED_SCRIPT: &[u8; 5] = b"\xef\xbb\xbf#!";

/// The cause of exec's `error`, if there is more to say than the error does.
pub(super) fn explain(command: &Command, error: &io::Error) -> Option<String> {
    if !matches!(error.raw_os_error(), Some(libc::ENOENT | libc::EACCES | libc::ENOEXEC)) {
        return None;
    }
    let program = command.find_program()?;
    if mounts::is_noexec(&program) {
        return Some("its file system is mounted noexec".into());
    }
    access(&program, Access::EXEC_OK).ok()?;
    explain_by_header(&program, error)
}

/// The cause of exec's `error`, as far as the start of the program's file tells it.
pub(super) fn explain_by_header(program: &Path, error: &io::Error) -> Option<String> {
    let header = script::read_header(program)?;
    if header.starts_with(MARKED_SCRIPT) {
        return Some("a byte order mark hides its #! line; save it as UTF-8 without one".into());
    }
    if header.starts_with(b"\x7fELF") && error.raw_os_error() == Some(libc::ENOENT) {
        return Some("its ELF interpreter (the dynamic loader) is missing; it may be built for another system".into());
    }
    let (interpreter, _) = script::interpreter_in(&header)?;
    let path = Path::new(OsStr::from_bytes(interpreter));
    if interpreter.ends_with(b"\r") {
        return Some(format!(
            "it has CRLF line ends, so its interpreter reads as {path:?}; convert it with dos2unix"
        ));
    }
    Some(format!("can't run its interpreter {path:?}: {}", describe(error)))
}

// SPDX-License-Identifier: MPL-2.0
//! Finding out why a program that exists could not be run.
//!
//! exec gives the same error for a missing script as for a script whose interpreter is missing. This module looks at
//! the file, after the failure, to tell such cases apart.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{Access, StatVfsMountFlags, access, statvfs};

use super::{Command, describe};

/// How a script begins that an editor has saved with a byte order mark.
pub(super) const MARKED_SCRIPT: &[u8; 5] = b"\xef\xbb\xbf#!";
/// How much of a `#!` line the kernel reads.
const HEADER_BYTES: u64 = 256;

/// The cause of exec's `error`, if there is more to say than the error does.
pub(super) fn explain(command: &Command, error: &io::Error) -> Option<String> {
    let errno = error
        .raw_os_error()
        .filter(|errno| [libc::ENOENT, libc::EACCES, libc::ENOEXEC].contains(errno))?;
    let program = command.find_program()?;
    if statvfs(&program).is_ok_and(|mount| mount.f_flag.contains(StatVfsMountFlags::NOEXEC)) {
        return Some("its file system is mounted noexec".into());
    }
    access(&program, Access::EXEC_OK).ok()?;
    let mut header = Vec::new();
    File::open(&program)
        .ok()?
        .take(HEADER_BYTES)
        .read_to_end(&mut header)
        .ok()?;
    if header.starts_with(MARKED_SCRIPT) {
        return Some("a byte order mark hides its #! line; save it as UTF-8 without one".into());
    }
    if header.starts_with(b"\x7fELF") && errno == libc::ENOENT {
        return Some("its ELF interpreter (the dynamic loader) is missing; it may be built for another system".into());
    }
    let line = header.strip_prefix(b"#!")?.split(|byte| *byte == b'\n').next()?;
    let interpreter = line.split(|byte| b" \t".contains(byte)).find(|word| !word.is_empty())?;
    let path = Path::new(OsStr::from_bytes(interpreter));
    if interpreter.ends_with(b"\r") {
        return Some(format!(
            "it has CRLF line ends, so its interpreter reads as {path:?}; convert it with dos2unix"
        ));
    }
    Some(format!("can't run its interpreter {path:?}: {}", describe(error)))
}

// SPDX-License-Identifier: MPL-2.0
//! Reading a script's `#!` line as the kernel does, for when the kernel has refused to run the script.

use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use super::{Command, Strings};
use crate::mounts;

/// How much of a `#!` line the kernel reads.
const HEADER_BYTES: u64 = 256;

/// The start of a file.
pub(super) fn read_header(path: &Path) -> Option<Vec<u8>> {
    let mut header = Vec::new();
    let file = File::open(path).ok()?;
    file.take(HEADER_BYTES).read_to_end(&mut header).ok()?;
    Some(header)
}

/// The interpreter that a header names, and the rest of the line, which is one argument unless it is empty.
pub(super) fn interpreter_in(header: &[u8]) -> Option<(&[u8], &[u8])> {
    let line = header.strip_prefix(b"#!")?.split(|byte| *byte == b'\n').next()?;
    let line = trim_blanks(line);
    let (interpreter, rest) = line.split_at(line.iter().position(is_blank).unwrap_or(line.len()));
    (!interpreter.is_empty()).then(|| (interpreter, trim_blanks(rest)))
}

fn is_blank(byte: &u8) -> bool {
    b" \t".contains(byte)
}

fn trim_blanks(text: &[u8]) -> &[u8] {
    let start = text.iter().position(|byte| !is_blank(byte)).unwrap_or(0);
    let end = text.iter().rposition(|byte| !is_blank(byte)).map_or(0, |last| last + 1);
    &text[start..end]
}

/// The program's path, and the arguments that run it through its interpreter, if it is an executable script in
/// [`Command::own_scripts`] and that directory is mounted `noexec`.
pub(super) fn through_interpreter(command: &Command) -> Option<(PathBuf, Strings)> {
    let directory = command.own_scripts?.canonicalize().ok()?;
    let script = command.find_program()?;
    let is_own = script.canonicalize().ok()?.starts_with(directory);
    let is_executable = script.metadata().ok()?.permissions().mode() & 0o111 != 0;
    if !is_own || !is_executable || !mounts::is_noexec(&script) {
        return None;
    }
    let header = read_header(&script)?;
    let mut words: Vec<&[u8]> = match interpreter_in(&header) {
        Some((interpreter, b"")) => vec![interpreter],
        Some((interpreter, argument)) => vec![interpreter, argument],
        // A binary can't be run, and a byte order mark hides the interpreter that was meant.
        None if header.contains(&0) || header.starts_with(super::diagnosis::MARKED_SCRIPT) => return None,
        None => vec![b"/bin/sh"],
    };
    words.push(script.as_os_str().as_bytes());
    words.extend(command.arguments.iter().skip(1));
    let arguments = words.into_iter().collect();
    Some((script, arguments))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rest_of_the_line_is_one_argument() {
        let parts = |interpreter: &'static str, rest: &'static str| Some((interpreter.as_bytes(), rest.as_bytes()));
        assert_eq!(interpreter_in(b"#!/bin/sh\necho a"), parts("/bin/sh", ""));
        assert_eq!(interpreter_in(b"#! /bin/env\t-S a  b \n"), parts("/bin/env", "-S a  b"));
        assert_eq!(interpreter_in(b"#!/bin/sh\r\n"), parts("/bin/sh\r", ""));
        for header in ["", "#!", "#!  \n/bin/sh", " #!/bin/sh"] {
            assert_eq!(interpreter_in(header.as_bytes()), None);
        }
    }
}

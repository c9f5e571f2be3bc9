// SPDX-License-Identifier: MPL-2.0
//! Choosing the scripts of a directory such as `prolog.d`.
//!
//! Every entry is run, or is named on standard output as left out, or makes the request fail. All are checked before
//! the first one runs.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use ferroflux_sign::site;

use crate::Result;

/// The endings of the copies that editors and package managers leave, and the one that turns a script off.
const UNUSED_ENDINGS: [&str; 11] = [
    "~",
    ".bak",
    ".orig",
    ".disabled",
    ".dpkg-old",
    ".dpkg-new",
    ".dpkg-dist",
    ".dpkg-tmp",
    ".rpmnew",
    ".rpmorig",
    ".rpmsave",
];

/// The scripts to run, in order of name. Only root can have changed them.
pub fn list(directory: &Path) -> Result<Vec<PathBuf>> {
    if directory
        .symlink_metadata()
        .is_err_and(|error| error.kind() == ErrorKind::NotFound)
    {
        report_skipped(directory, "it does not exist");
        return Ok(Vec::new());
    }
    site::check_path(directory)?;
    let entries = fs::read_dir(directory).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut entries: Vec<PathBuf> = entries.map_err(|error| format!("{}: {error}", directory.display()))?;
    entries.sort();
    let mut scripts = Vec::new();
    for path in entries {
        match reason_to_skip(&path)? {
            Some(reason) => report_skipped(&path, reason),
            None => scripts.push(path),
        }
    }
    Ok(scripts)
}

/// Why an entry is not meant to run, if it is not. The error is for one that is meant to, and must not or can't.
fn reason_to_skip(path: &Path) -> Result<Option<&'static str>> {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    if name.starts_with('.') || UNUSED_ENDINGS.iter().any(|ending| name.ends_with(ending)) {
        return Ok(Some("it is hidden, a backup, or disabled"));
    }
    site::check_path(path)?;
    let status = path.metadata()?;
    if !status.is_file() {
        return Ok(Some("it is not a file"));
    }
    if status.permissions().mode() & 0o111 != 0 {
        return Ok(None);
    }
    let mut start = Vec::new();
    File::open(path)?.take(2).read_to_end(&mut start)?;
    if start == b"#!" {
        return Err(format!(
            "{} is not executable: chmod +x it, or end its name with .disabled",
            path.display()
        )
        .into());
    }
    Ok(Some("it is not executable"))
}

fn report_skipped(path: &Path, reason: &str) {
    let _ = writeln!(io::stdout(), "flux-imp: skipped {}: {reason}", path.display());
}

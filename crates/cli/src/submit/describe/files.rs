// SPDX-License-Identifier: MPL-2.0
//! Reading the files that options name, and `--add-file`.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use ferroflux_jobspec::{ByteString, File, NestedInstance};
use ferroflux_sys::input;

/// Reads a file that describes a job, or standard input for `-`.
pub fn read_file(path: &Path) -> Result<Vec<u8>> {
    if path == "-" {
        input::read_from(io::stdin())
    } else {
        input::read(path)
    }
    .with_context(|| format!("cannot read {}", path.display()))
}

/// The path that the text of an option stands for.
pub fn path_of(text: &str) -> PathBuf {
    let path = PathBuf::from(ByteString::from_encoded(text).to_os_string());
    match (path.strip_prefix("~"), std::env::home_dir()) {
        (Ok(below), Some(home)) => home.join(below),
        _ => path,
    }
}

/// Reads files for any number of jobs. The contents of a pipe are kept, since it can be read only once.
#[derive(Default)]
pub struct FileReader {
    piped: RefCell<BTreeMap<PathBuf, Vec<u8>>>,
}

impl FileReader {
    /// The contents of the file that the text of an option names.
    pub fn read(&self, name: &str) -> Result<Vec<u8>> {
        let path = path_of(name);
        if let Some(bytes) = self.piped.borrow().get(&path) {
            return Ok(bytes.clone());
        }
        let bytes = read_file(&path)?;
        if !path.is_file() {
            self.piped.borrow_mut().insert(path, bytes.clone());
        }
        Ok(bytes)
    }

    /// Reads `[NAME[:PERMS]=]ARG`, where `ARG` is a path, or is the contents if it has a newline.
    pub fn archive_entry(&self, argument: &str) -> Result<(String, File)> {
        let base_name = argument.rsplit('/').next().unwrap_or(argument);
        let (name, source) = argument.split_once('=').unwrap_or((base_name, argument));
        let octal = |(name, digits)| Some((name, Some(u32::from_str_radix(digits, 8).ok()?)));
        let (name, permissions) = name.rsplit_once(':').and_then(octal).unwrap_or((name, None));
        ensure!(permissions.unwrap_or(0) <= 0o777, "permissions go from 0 to 777");
        let is_reserved = [NestedInstance::SCRIPT, NestedInstance::CONFIG].contains(&name);
        ensure!(!is_reserved, "the name {name} is reserved: write OTHERNAME={source}");
        // A shell's double quotes leave `\n` as it is, which is a newline here unless a file has that name.
        let is_escaped = source.contains("\\n") && !source.contains('\n') && !path_of(source).exists();
        if source.contains('\n') || is_escaped {
            ensure!(source != argument, "text needs a name for its file: write NAME=TEXT");
            let text = if is_escaped {
                &source.replace("\\n", "\n")
            } else {
                source
            };
            return Ok((
                name.to_owned(),
                File::regular(&ByteString::decode(text), permissions.unwrap_or(0o600)),
            ));
        }
        let own_permissions = || fs::metadata(path_of(source)).map_or(0o600, |metadata| metadata.mode());
        Ok((
            name.to_owned(),
            File::regular(&self.read(source)?, permissions.unwrap_or_else(own_permissions)),
        ))
    }
}

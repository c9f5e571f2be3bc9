// SPDX-License-Identifier: MPL-2.0
//! Reading a site's security configuration, and deciding whether only root can have changed a path.

use std::fmt::Display;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use ferroflux_format::text;
use serde::de::DeserializeOwned;
use toml::{Table, Value};

use crate::SignError;

const MAX_LINKS: u32 = 16;
const OTHERS_WRITE: u32 = 0o022;
const STICKY: u32 = 0o1000;

/// Reads the `*.toml` files of a directory, merged in order of name. It and they must pass [`check_path`].
pub fn read_trusted<T: DeserializeOwned>(directory: &Path) -> Result<T, SignError> {
    read(directory, check_path)
}

pub(crate) fn read<T: DeserializeOwned>(
    directory: &Path,
    check: fn(&Path) -> Result<(), SignError>,
) -> Result<T, SignError> {
    check(directory)?;
    let entries = fs::read_dir(directory).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut files: Vec<PathBuf> = entries.map_err(|error| at(directory, error))?;
    let is_hidden = |file: &Path| {
        file.file_name()
            .is_some_and(|name| name.as_encoded_bytes().starts_with(b"."))
    };
    files.retain(|file| file.extension() == Some("toml".as_ref()) && !is_hidden(file));
    files.sort();
    let mut all = Table::new();
    for file in files {
        check(&file)?;
        let bytes = fs::read(&file).map_err(|error| at(&file, error))?;
        let text = text::decode(&bytes).map_err(|error| at(&file, error))?;
        merge(&mut all, text.parse().map_err(|error| at(&file, error))?);
    }
    all.try_into().map_err(|error| at(directory, error))
}

/// Checks that a path, each directory on the way to it and each link that is followed belong to root, and that nobody
/// else may write to them. A sticky directory may be passed through, since nobody can replace root's entries there. The
/// check goes from the root down, so no other user can swap a component after it has been checked.
pub fn check_path(path: &Path) -> Result<(), SignError> {
    let distrust = |part: &Path, why: &str| at(path, format_args!("not trusted, since {} {why}", part.display()));
    if !path.is_absolute() {
        return Err(at(path, "the path must be absolute"));
    }
    let (mut reached, mut rest, mut links) = (PathBuf::new(), path.to_owned(), 0);
    loop {
        let mut components = rest.components();
        match components.next() {
            None => return Ok(()),
            Some(Component::ParentDir) => drop(reached.pop()),
            Some(component) => reached.push(component),
        }
        rest = components.as_path().to_owned();
        let status = fs::symlink_metadata(&reached).map_err(|error| at(&reached, error))?;
        let is_sticky_passage = status.is_dir() && status.mode() & STICKY != 0 && rest.components().next().is_some();
        if status.uid() != 0 {
            return Err(distrust(&reached, "does not belong to root"));
        } else if status.is_symlink() && links == MAX_LINKS {
            return Err(distrust(&reached, "leads through too many links"));
        } else if status.is_symlink() {
            rest = fs::read_link(&reached).map_err(|error| at(&reached, error))?.join(rest);
            reached.pop();
            links += 1;
        } else if status.mode() & OTHERS_WRITE != 0 && !is_sticky_passage {
            return Err(distrust(&reached, "can be written by others than root"));
        }
    }
}

fn merge(below: &mut Table, above: Table) {
    for (name, value) in above {
        match (below.get_mut(&name), value) {
            (Some(Value::Table(inner)), Value::Table(table)) => merge(inner, table),
            (_, value) => drop(below.insert(name, value)),
        }
    }
}

fn at(path: &Path, why: impl Display) -> SignError {
    SignError::Settings(format!("{}: {}", path.display(), why.to_string().trim_end()))
}

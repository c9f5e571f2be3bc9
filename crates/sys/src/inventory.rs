// SPDX-License-Identifier: MPL-2.0
//! Reading the files that describe a machine: R, JGF and hwloc XML.

use std::fmt::Display;
use std::fs;
use std::path::{Path, PathBuf};

use ferroflux_format::{json, text};
use ferroflux_resource::Topology;
use serde::de::DeserializeOwned;

/// A file that could not be read, and why.
#[derive(Debug, thiserror::Error)]
#[error("{}: {cause}", .path.display())]
pub struct FileError {
    path: PathBuf,
    cause: String,
}

fn at(path: &Path, cause: impl Display) -> FileError {
    FileError { path: path.to_owned(), cause: cause.to_string() }
}

/// Reads a JSON file.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T, FileError> {
    let bytes = fs::read(path).map_err(|error| at(path, error))?;
    json::parse(&text::normalize(&bytes).map_err(|error| at(path, error))?).map_err(|error| at(path, error))
}

/// Reads a file of hwloc XML.
pub fn read_hwloc(path: &Path) -> Result<Topology, FileError> {
    let bytes = fs::read(path).map_err(|error| at(path, error))?;
    Topology::from_hwloc(&text::decode(&bytes).map_err(|error| at(path, error))?).map_err(|error| at(path, error))
}

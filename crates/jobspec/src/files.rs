// SPDX-License-Identifier: MPL-2.0
//! Files that travel inside a jobspec, such as a batch script (RFC 37).

use std::borrow::Cow;
use std::collections::BTreeMap;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use serde::{Deserialize, Serialize};
use serde_json::Value;

const TYPE_MASK: u32 = 0o170_000;
const REGULAR: u32 = 0o100_000;
const DIRECTORY: u32 = 0o040_000;
const SYMLINK: u32 = 0o120_000;

/// An archive, by path relative to the job's temporary directory. A directory sorts before what it holds.
pub type Files = BTreeMap<String, File>;

/// A regular file, a directory or a symbolic link.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a file: an object with a mode and data")]
pub struct File {
    mode: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    data: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    encoding: Option<FileEncoding>,
    #[serde(skip_serializing_if = "Option::is_none")]
    size: Option<u64>,
    /// When it was last modified, in seconds since the epoch.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mtime: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    ctime: Option<i64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum FileEncoding {
    #[serde(rename = "utf-8")]
    Utf8,
    Base64,
}

/// The decoded content of a [`File`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Content<'a> {
    /// A regular file with these bytes.
    Regular(Cow<'a, [u8]>),
    /// A regular file of this many zero bytes, which need not be stored.
    Zeros(u64),
    /// An empty directory.
    Directory,
    /// A symbolic link to this target.
    Symlink(&'a str),
}

/// An entry of an archive that cannot be created.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum FileError {
    /// The path could lead out of the archive's directory.
    #[error("a file's name must be a relative path with no empty, . or .. part")]
    Path,
    /// The path goes through an entry that is not a directory.
    #[error("{0:?} is not a directory")]
    NotInDirectory(String),
    /// The mode has no type that an archive can hold.
    #[error("mode {0:#o} is not that of a regular file, a directory or a symbolic link")]
    Mode(u32),
    /// The data does not suit the type or the encoding.
    #[error("the data is not {0}")]
    Data(&'static str),
}

impl File {
    /// A regular file, kept readable in the jobspec if it is text.
    pub fn regular(bytes: &[u8], permissions: u32) -> File {
        let (encoding, data) = match str::from_utf8(bytes) {
            Ok(text) if !text.contains('\0') => (FileEncoding::Utf8, text.to_owned()),
            _ => (FileEncoding::Base64, BASE64.encode(bytes)),
        };
        File {
            encoding: Some(encoding),
            size: Some(bytes.len() as u64),
            ..File::json(data.into(), permissions)
        }
    }

    /// A regular file that holds a JSON document.
    pub fn json(data: Value, permissions: u32) -> File {
        let mode = REGULAR | permissions & 0o777;
        File {
            mode,
            data: Some(data),
            encoding: None,
            size: None,
            mtime: None,
            ctime: None,
        }
    }

    /// The permission bits, without set-id or sticky bits.
    pub fn permissions(&self) -> u32 {
        self.mode & 0o777
    }

    /// Decodes the entry.
    pub fn content(&self) -> Result<Content<'_>, FileError> {
        let text = || {
            self.data
                .as_ref()
                .and_then(Value::as_str)
                .ok_or(FileError::Data("a string"))
        };
        let bytes = match (self.mode & TYPE_MASK, self.encoding, &self.data) {
            (DIRECTORY, ..) => return Ok(Content::Directory),
            (SYMLINK, ..) => return text().map(Content::Symlink),
            (REGULAR, _, None) => return Ok(Content::Zeros(self.size.unwrap_or(0))),
            (REGULAR, None, Some(json)) => json.to_string().into_bytes().into(),
            (REGULAR, Some(FileEncoding::Utf8), _) => text()?.as_bytes().into(),
            (REGULAR, Some(FileEncoding::Base64), _) => {
                BASE64.decode(text()?).or(Err(FileError::Data("base64")))?.into()
            }
            _ => return Err(FileError::Mode(self.mode)),
        };
        Ok(Content::Regular(bytes))
    }
}

/// Checks that an entry can be decoded, and that creating it stays inside the archive's directory.
pub fn check(files: &Files, path: &str) -> Result<(), FileError> {
    if path.len() > 4096 || path.contains('\0') || path.split('/').any(|part| matches!(part, "" | "." | "..")) {
        return Err(FileError::Path);
    }
    let mut parents = path.match_indices('/').map(|(slash, _)| &path[..slash]);
    match parents.find(|&parent| files.get(parent).is_some_and(|file| file.mode & TYPE_MASK != DIRECTORY)) {
        Some(parent) => Err(FileError::NotInDirectory(parent.to_owned())),
        None => files.get(path).map_or(Ok(()), |file| file.content().map(drop)),
    }
}

// SPDX-License-Identifier: MPL-2.0
//! Finding and loading libpmix.
#![allow(unsafe_code)]

use std::error::Error;
use std::ffi::{CStr, OsStr, OsString, c_char};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{env, fs};

use libloading::os::unix::{self, RTLD_GLOBAL, RTLD_NOW};

use crate::abi::Status;

/// The name of the library in versions 3 to 6.
pub const SONAME: &str = "libpmix.so.2";

/// Why libpmix could not be used.
#[derive(Debug, thiserror::Error)]
pub enum PmixError {
    /// It has the dynamic loader's reason for each path that was tried.
    #[error("can't load libpmix: {}", .0.join("; "))]
    Load(Vec<String>),
    #[error("{library:?} is not libpmix: it lacks {function}")]
    Function { library: PathBuf, function: &'static str },
    #[error("{function} failed: {reason}")]
    Call { function: &'static str, reason: String },
    #[error("can't close the port of libpmix to other users: {0}")]
    Socket(std::io::Error),
    #[error("can't create the directory for the tasks' files: {0}")]
    Directory(std::io::Error),
}

/// A loaded libpmix. It is never unloaded, since its threads may still run.
pub struct Library {
    handle: &'static unix::Library,
    path: PathBuf,
}

impl Library {
    /// Loads the first of `candidates` that can be loaded.
    pub fn open(candidates: &[PathBuf]) -> Result<Library, PmixError> {
        let mut reasons = Vec::new();
        for path in candidates {
            // SAFETY: the initialisers of libpmix have no conditions. Its plugins need its symbols to be global.
            match unsafe { unix::Library::open(Some(path), RTLD_NOW | RTLD_GLOBAL) } {
                Ok(handle) => {
                    return Ok(Library {
                        handle: Box::leak(Box::new(handle)),
                        path: path.clone(),
                    });
                }
                Err(error) => reasons.push(error.source().unwrap_or(&error).to_string()),
            }
        }
        Err(PmixError::Load(reasons))
    }

    /// The path that it was loaded by.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Looks up a function.
    ///
    /// # Safety
    /// `F` must be the type of a pointer to that function.
    pub unsafe fn function<F: Copy>(&self, name: &'static str) -> Result<F, PmixError> {
        // SAFETY: the caller vouches for the type, and the library stays loaded.
        match unsafe { self.handle.get::<F>(name) } {
            Ok(symbol) => Ok(*symbol),
            Err(_) => Err(PmixError::Function {
                library: self.path.clone(),
                function: name,
            }),
        }
    }

    /// Turns the status that `function` has returned into a result.
    pub fn check(&self, function: &'static str, status: Status) -> Result<(), PmixError> {
        if status == Status::SUCCESS || status == Status::DONE {
            return Ok(());
        }
        // SAFETY: this is its type in pmix.h, and it returns a static string for any status.
        let reason = unsafe {
            let describe = self.function::<unsafe extern "C" fn(Status) -> *const c_char>("PMIx_Error_string")?;
            CStr::from_ptr(describe(status)).to_string_lossy().into_owned()
        };
        Err(PmixError::Call { function, reason })
    }
}

/// The libpmix that a process has loaded, if any.
pub fn mapped_by(pid: u32) -> Option<PathBuf> {
    find_in_maps(&fs::read(format!("/proc/{pid}/maps")).ok()?)
}

fn find_in_maps(maps: &[u8]) -> Option<PathBuf> {
    maps.split(|byte| *byte == b'\n').find_map(|line| {
        // The path is the last field, and no other has a slash.
        let path = Path::new(OsStr::from_bytes(&line[line.iter().position(|byte| *byte == b'/')?..]));
        // A Python wheel adds a hash to the name, as in `libpmix-1a2b3c4d.so.2.13.8`.
        let name = path.file_name()?.as_bytes();
        let is_libpmix = name.starts_with(b"libpmix.so") || name.starts_with(b"libpmix-");
        (is_libpmix && !name.ends_with(b" (deleted)")).then(|| path.to_owned())
    })
}

/// The places to look for libpmix in an environment, the best first: the active conda environment, the `lib` beside
/// each directory of `PATH`, and then wherever the dynamic loader looks.
pub fn candidates(variable: impl Fn(&str) -> Option<OsString>) -> Vec<PathBuf> {
    let mut prefixes: Vec<PathBuf> = variable("CONDA_PREFIX").into_iter().map(PathBuf::from).collect();
    for directory in env::split_paths(&variable("PATH").unwrap_or_default()) {
        prefixes.extend(directory.parent().map(Path::to_owned));
    }
    let mut paths = Vec::new();
    for prefix in prefixes.iter().filter(|prefix| prefix.is_absolute()) {
        let path = prefix.join("lib").join(SONAME);
        if !paths.contains(&path) && path.exists() {
            paths.push(path);
        }
    }
    paths.push(SONAME.into());
    paths
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_library_is_told_from_its_plugins_in_a_memory_map() {
        let find = |path: &str| {
            let maps = format!("7f00-7f01 rw-p 0 00:00 0   [heap]\n7f01-7f02 r--p 0 fe:01 42   {path}\n");
            find_in_maps(maps.as_bytes())
        };
        for path in ["/my env/lib/libpmix.so.2.13.8", "/wheel/libpmix-1a2b3c4d.so.2.13.8"] {
            assert_eq!(find(path), Some(path.into()));
        }
        assert_eq!(find("/lib/libpmix_mca_common_dstore.so.1"), None);
        assert_eq!(find("/lib/libpmix.so.2.6.2 (deleted)"), None);
    }

    #[test]
    fn an_environment_is_searched_before_the_system() {
        let prefix = tempfile::tempdir().unwrap();
        let library = prefix.path().join("lib").join(SONAME);
        fs::create_dir(prefix.path().join("lib")).unwrap();
        fs::write(&library, "").unwrap();
        let search_path = format!("bin:/nowhere/bin:{}/bin", prefix.path().display());
        let found = candidates(|name| (name == "PATH").then(|| search_path.clone().into()));
        assert_eq!(found, [library, SONAME.into()]);
        let error = Library::open(&found[..1]).err().unwrap().to_string();
        assert!(error.contains("libpmix.so.2: file too short"), "{error}");
    }
}

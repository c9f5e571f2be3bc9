// SPDX-License-Identifier: MPL-2.0
//! Commands from outside: a program `flux-NAME`, or a Python script `flux-NAME.py`, runs as `flux NAME`.

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::fs::{Access, access};

use super::OptionsArgs;

/// The variables that list directories, in the order of the search.
const SEARCH_PATHS: [&str; 3] = ["FLUX_EXEC_PATH_PREPEND", "FLUX_EXEC_PATH", "PATH"];

/// Finds the program that `flux NAME` runs. A name with a slash is the program itself.
pub fn find(name: &OsStr, options: &OptionsArgs) -> Option<PathBuf> {
    if name.as_encoded_bytes().contains(&b'/') {
        return Some(name.into());
    }
    let lists: Vec<_> = SEARCH_PATHS.into_iter().filter_map(env::var_os).collect();
    let directories = lists
        .iter()
        .flat_map(env::split_paths)
        .filter(|path| !path.as_os_str().is_empty());
    let file = |suffix: &str| ["flux-".as_ref(), name, suffix.as_ref()].join(OsStr::new(""));
    let candidates = directories.flat_map(|directory| ["", ".py"].map(|suffix| directory.join(file(suffix))));
    for path in candidates {
        options.announce(format_args!("trying {}", path.display()));
        let is_runnable = if is_script(&path) {
            path.is_file()
        } else {
            is_program(&path)
        };
        if is_runnable {
            return Some(path);
        }
    }
    None
}

/// Whether this user may run the file.
pub fn is_program(path: &Path) -> bool {
    path.is_file() && access(path, Access::EXEC_OK).is_ok()
}

fn is_script(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "py")
}

/// Replaces this process with the program, and so returns only its failure. A script runs under `flux python`.
pub fn run(program: &Path, arguments: &[OsString]) -> anyhow::Error {
    let error = match env::current_exe() {
        Ok(flux) if is_script(program) => Command::new(flux).arg("python").arg(program).args(arguments).exec(),
        _ => Command::new(program).args(arguments).exec(),
    };
    anyhow::Error::new(error).context(format!("cannot run {}", program.display()))
}

// SPDX-License-Identifier: MPL-2.0
//! The files of the Python package. `cargo install` installs only the executable, so that carries them.

use std::fs::{self, DirBuilder};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::{env, io};

use anyhow::{Context, Result};

macro_rules! files {
    ($($name:literal,)*) => {
        &[$(($name, include_str!(concat!("../../../../python/flux/", $name)))),*]
    };
}

const FILES: &[(&str, &str)] = files![
    "__init__.py",
    "_json.py",
    "_native.py",
    "constants.py",
    "core/__init__.py",
    "core/connection.py",
    "core/handle.py",
    "core/reactor.py",
    "eventlog.py",
    "future.py",
    "hostlist.py",
    "idset.py",
    "job/JobID.py",
    "job/Jobspec.py",
    "job/__init__.py",
    "job/array.py",
    "job/event.py",
    "job/executor.py",
    "job/executor_future.py",
    "job/executor_worker.py",
    "job/info.py",
    "job/journal.py",
    "job/kill.py",
    "job/list.py",
    "job/record.py",
    "job/rerun.py",
    "job/submit.py",
    "job/wait.py",
    "kvs.py",
    "message.py",
    "py.typed",
    "resource/ResourceSet.py",
    "resource/__init__.py",
    "resource/list.py",
    "rpc.py",
    "util.py",
];

/// Gives a directory for `PYTHONPATH`, which holds the package and `bin/flux`, as `pip install --target` lays them out.
///
/// It is in the user's cache, where jobs on other nodes are likely to find it too, or else among the temporary files.
pub fn write_out(flux: &Path) -> Result<PathBuf> {
    let cache = env::var_os("XDG_CACHE_HOME")
        .map(PathBuf::from)
        .filter(|path| path.is_absolute());
    let cache = cache.or_else(|| Some(env::home_dir()?.join(".cache")));
    cache
        .and_then(|cache| write_in(&cache.join("ferroflux"), flux).ok())
        .map(Ok)
        .unwrap_or_else(|| {
            let spare =
                ferroflux_sys::local::tmpdir().join(format!("ferroflux-{}", rustix::process::geteuid().as_raw()));
            write_in(&spare, flux).with_context(|| format!("cannot write the Python package to {}", spare.display()))
        })
}

fn write_in(cache: &Path, flux: &Path) -> io::Result<PathBuf> {
    DirBuilder::new().recursive(true).mode(0o700).create(cache)?;
    // Python will run what it finds there.
    let metadata = fs::symlink_metadata(cache)?;
    if metadata.uid() != rustix::process::geteuid().as_raw() || metadata.mode() & 0o022 != 0 {
        return Err(io::Error::other("the directory is open to other users"));
    }
    let mut hasher = DefaultHasher::new();
    (FILES, flux).hash(&mut hasher);
    let site = cache.join(format!("python-{:016x}", hasher.finish()));
    if site.join("bin/flux").exists() && FILES.iter().all(|(name, _)| site.join("flux").join(name).exists()) {
        return Ok(site);
    }
    let draft = tempfile::tempdir_in(cache)?;
    // Each file appears at once, so this also mends what a cleaner of old files has left, while others use it.
    for (name, text) in FILES {
        let (written, path) = (draft.path().join("file"), site.join("flux").join(name));
        fs::create_dir_all(path.parent().unwrap_or(&site))?;
        fs::write(&written, text)?;
        fs::rename(written, path)?;
    }
    fs::create_dir_all(site.join("bin"))?;
    symlink(flux, draft.path().join("link"))?;
    fs::rename(draft.path().join("link"), site.join("bin/flux"))?;
    Ok(site)
}

// SPDX-License-Identifier: MPL-2.0
//! The small files of a state directory that belong to the broker, and where that directory really is.
//!
//! | File | Holds |
//! |---|---|
//! | `uri` | The address of the broker that uses the directory. That broker locks the file, so an unlocked one is stale |
//! | `rundir-parent` | The directory in which the run directories were made, unless that is `/tmp` |
//! | `rundir-name` | The path after which they are named: that of the state directory, before any move |
//!
//! An instance must be able to start on a full disk, so a failure to write any of them is ignored.

use std::ffi::OsString;
use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use ferroflux_client::Uri;
use ferroflux_format::UserId;
use ferroflux_wire::{Errno, Error};

use crate::directories::{USUAL_ROOT, is_private, is_sticky};

const ADDRESS: &str = "uri";
const RUNDIR_PARENT: &str = "rundir-parent";
const RUNDIR_NAME: &str = "rundir-name";
/// The directory of the module `kvs`.
const STORE: &str = "store";

/// A broker that was just killed may hold its lock a moment longer.
const LOCK_ATTEMPTS: u32 = 50;
const LOCK_PAUSE: Duration = Duration::from_millis(10);

/// The directory that holds the state of `owner`, when `given` is named as the `statedir`.
///
/// That is `given` itself, unless it is shared as `/tmp` is. Other users could plant files there, so the state goes in
/// a private directory inside. State that exists is found wherever it is, whatever the mode has become since.
pub fn locate(given: &Path, owner: UserId) -> PathBuf {
    let inner = given.join(format!("flux-state-{owner}"));
    let has_state = |path: &Path| is_private(&path.join(STORE), owner) && path.join("store/manifest.json").exists();
    let is_shared = is_sticky(given) && fs::metadata(given).is_ok_and(|found| found.mode() & 0o022 != 0);
    if !has_state(given) && (is_shared || is_private(&inner, owner)) {
        inner
    } else {
        given.to_owned()
    }
}

/// Fails if a broker is using the state directory, and says how to reach that one.
pub fn check_unused(state: &Path) -> Result<(), Error> {
    for _ in 0..LOCK_ATTEMPTS {
        if address_of_user(state).is_none() {
            return Ok(());
        }
        std::thread::sleep(LOCK_PAUSE);
    }
    Err(in_use(state))
}

/// The error for a state directory that another broker has.
pub(crate) fn in_use(state: &Path) -> Error {
    let advice = address_of_user(state).map(|uri| format!("; reach its instance with `flux proxy {uri}`"));
    let (state, advice) = (state.display(), advice.unwrap_or_default());
    Error::new(
        Errno::EBUSY,
        format_args!("another broker is using the statedir {state}{advice}"),
    )
}

fn address_of_user(state: &Path) -> Option<Uri> {
    let file = File::open(state.join(ADDRESS)).ok()?;
    match file.try_lock_shared() {
        Err(TryLockError::WouldBlock) => Some(io::read_to_string(file).ok()?.trim().parse::<Uri>().ok()?.nearest()),
        _ => None,
    }
}

/// The locked file with a broker's address. It is removed when this is dropped.
pub(crate) struct AddressFile {
    path: PathBuf,
    _lock: File,
}

impl AddressFile {
    /// Writes the address of the broker that listens at `socket`.
    pub fn publish(state: &Path, socket: &Path) -> io::Result<AddressFile> {
        let path = state.join(ADDRESS);
        let mut file = File::create(&path)?;
        writeln!(file, "{}", Uri::Local(socket.into()).to_remote())?;
        file.try_lock()?;
        Ok(AddressFile { path, _lock: file })
    }
}

impl Drop for AddressFile {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

/// The two values from which the paths of an instance's run directories are computed.
#[derive(Clone)]
pub(crate) struct RundirPlace {
    /// The directory that holds them.
    pub parent: PathBuf,
    /// The path whose hash is in their names.
    pub name: PathBuf,
}

impl RundirPlace {
    /// The places where the last start may have left run directories with running jobs, the likeliest first.
    pub fn recorded(state: &Path) -> Vec<RundirPlace> {
        let parent = read_path(&state.join(RUNDIR_PARENT)).unwrap_or_else(|| USUAL_ROOT.into());
        let own = canonical(state);
        // If the former path still has a store, this is a copy, and the jobs belong to the original.
        let has_moved = |former: &PathBuf| canonical(former) == own || !former.join(STORE).exists();
        let former = read_path(&state.join(RUNDIR_NAME)).filter(has_moved);
        former
            .into_iter()
            .chain([own])
            .map(|name| RundirPlace {
                parent: parent.clone(),
                name,
            })
            .collect()
    }

    /// Notes this place for the next start.
    pub fn record(&self, state: &Path) {
        for (file, value, default) in [(RUNDIR_PARENT, &self.parent, USUAL_ROOT), (RUNDIR_NAME, &self.name, "")] {
            let file = state.join(file);
            if read_path(&file).unwrap_or_else(|| default.into()) != *value {
                let _ = fs::write(file, value.as_os_str().as_bytes());
            }
        }
    }
}

/// A full disk can leave a file empty.
fn read_path(file: &Path) -> Option<PathBuf> {
    fs::read(file)
        .ok()
        .filter(|bytes| !bytes.is_empty())
        .map(|bytes| OsString::from_vec(bytes).into())
}

pub(crate) fn canonical(path: &Path) -> PathBuf {
    path.canonicalize().unwrap_or_else(|_| path.into())
}

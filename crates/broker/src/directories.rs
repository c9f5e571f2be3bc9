// SPDX-License-Identifier: MPL-2.0
//! A broker's directories: its run directory, with its socket, and the state directory of a durable instance.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, symlink};
use std::path::{self, Path, PathBuf};
use std::{env, io};

use ferroflux_format::{Rank, UserId};
use ferroflux_sys::ageing::AgeingGuard;
use ferroflux_wire::{Errno, Error};

use crate::attributes::Attributes;
use crate::statedir::{self, AddressFile, RundirPlace};

const STICKY: u32 = 0o1000;
pub(crate) const USUAL_ROOT: &str = "/tmp";
/// The file that a broker locks in a [`StableRundir`]. The lock on the directory itself is for an [`AgeingGuard`].
const LOCK: &str = "broker.lock";

/// A directory that may be removed when it is dropped, unless it [`is_kept`].
struct ManagedDirectory {
    path: PathBuf,
    is_removed: bool,
}

impl Drop for ManagedDirectory {
    fn drop(&mut self) {
        if self.is_removed && !is_kept(&self.path) {
            let _ = fs::remove_dir_all(&self.path);
        }
    }
}

pub struct Directories {
    run: ManagedDirectory,
    state: Option<ManagedDirectory>,
    socket: PathBuf,
    /// A directory in which this program has the name `flux`.
    bin: PathBuf,
    stable: Option<StableRundir>,
    address: Option<AddressFile>,
    _ageing_guards: Vec<AgeingGuard>,
}

/// A run directory whose path is the same after a restart.
struct StableRundir {
    place: RundirPlace,
    _lock: File,
}

impl Directories {
    /// Creates the missing directories, and records all of them in the attributes. `cluster` is a file whose path
    /// identifies the instance. A rank with no `statedir` uses it to get the same run directory after a restart.
    pub fn new(
        rank: Rank,
        owner: UserId,
        cluster: Option<&Path>,
        attributes: &mut Attributes,
    ) -> Result<Directories, Error> {
        let given = |name: &str| {
            attributes
                .get(name)
                .map(path::absolute)
                .transpose()
                .map_err(|e| at(e, name.as_ref()))
        };
        let is_removed = |name, default| attributes.get(name).map_or(default, |flag| flag == "1");
        let state = match given("statedir")? {
            None => None,
            Some(path) if rank == Rank::LEADER => {
                let is_removed = is_removed("statedir-cleanup", false);
                Some(ManagedDirectory {
                    path: ensure_statedir(&path, is_removed, owner)?,
                    is_removed,
                })
            }
            Some(path) => Some(ManagedDirectory {
                path: statedir::locate(&path, owner),
                is_removed: false,
            }),
        };
        let (path, is_new, stable) = match given("rundir")? {
            Some(path) if !is_sticky(&path) => {
                let is_new = !path.exists();
                ensure_owned(&path, owner).map_err(|error| error.context("rundir"))?;
                if state.is_some() {
                    check_locks(&path)?;
                }
                (path, is_new, None)
            }
            // A directory like /tmp gets the run directory inside it.
            parent => {
                let parent = match parent {
                    Some(parent) if state.is_some() => check_locks(&parent).map(|()| parent)?,
                    Some(parent) => parent,
                    None => default_parent(state.is_some() || cluster.is_some()),
                };
                let stable = match &state {
                    Some(state) => Some(lock_stable(
                        &state.path,
                        &RundirPlace::recorded(&state.path),
                        &parent,
                        rank,
                        owner,
                    )?),
                    None => cluster.and_then(|cluster| lock_stable(cluster, &[], &parent, rank, owner).ok()),
                };
                match stable {
                    Some((path, stable)) => (path, true, Some(stable)),
                    None => (temporary_in(&parent)?, true, None),
                }
            }
        };
        let run = ManagedDirectory {
            path,
            is_removed: is_removed("rundir-cleanup", is_new),
        };
        let socket = match attributes.get("local-uri") {
            None => run.path.join(format!("local-{rank}")),
            Some(uri) => {
                let wrong = || Error::invalid(format_args!("local-uri: expected local://PATH, found {uri:?}"));
                path::absolute(uri.strip_prefix("local://").ok_or_else(wrong)?)?
            }
        };
        let bin = bin_directory(&run.path).map_err(|error| Error::from(error).context("cannot find this program"))?;
        attributes.set("rundir", run.path.display());
        attributes.set("local-uri", format_args!("local://{}", socket.display()));
        if let Some(state) = &state {
            attributes.set("statedir", state.path.display());
        }
        // A guard touches every file below its directory. A `statedir` outside /tmp may be among a user's own files, or
        // on a parallel file system whose site forbids that.
        let stored = state
            .as_ref()
            .filter(|state| rank == Rank::LEADER && is_cleaned_by_age(&state.path));
        let guarded = [&run].into_iter().chain(stored);
        Ok(Directories {
            _ageing_guards: guarded.map(|directory| AgeingGuard::new(&directory.path)).collect(),
            run,
            state,
            socket,
            bin,
            stable,
            address: None,
        })
    }

    /// The directories of a simulated broker. They do not exist.
    pub fn simulated(is_durable: bool) -> Directories {
        let directory = |name| ManagedDirectory {
            path: Path::new("/dev/null").join(name),
            is_removed: false,
        };
        let (run, state) = (directory("run"), is_durable.then(|| directory("state")));
        let (socket, bin) = (run.path.join("local"), run.path.join("bin"));
        Directories {
            socket,
            bin,
            run,
            state,
            stable: None,
            _ageing_guards: Vec::new(),
            address: None,
        }
    }

    /// Notes in the state directory how to reach this broker, and where the next one finds the running jobs. A broker
    /// in recovery mode runs no jobs, so it leaves the second as it is.
    pub fn publish(&mut self, is_in_recovery: bool) {
        let Some(state) = &self.state else { return };
        self.address = AddressFile::publish(&state.path, &self.socket).ok();
        if let Some(stable) = self.stable.as_ref().filter(|_| !is_in_recovery) {
            stable.place.record(&state.path);
        }
    }

    pub fn run(&self) -> &Path {
        &self.run.path
    }

    pub fn state(&self) -> Option<&Path> {
        self.state.as_ref().map(|state| state.path.as_path())
    }

    pub fn has_lasting_state(&self) -> bool {
        self.state.as_ref().is_some_and(|state| !state.is_removed)
    }

    pub fn socket(&self) -> &Path {
        &self.socket
    }

    /// Opens or closes the socket to other users. A run directory that is to outlast the broker is the site's,
    /// and keeps its mode.
    pub fn admit_guests(&self, is_open: bool) -> Result<(), Error> {
        use std::os::unix::fs::PermissionsExt;
        let set =
            |path: &Path, mode| fs::set_permissions(path, fs::Permissions::from_mode(mode)).map_err(|e| at(e, path));
        set(&self.socket, if is_open { 0o777 } else { 0o700 })?;
        if self.run.is_removed && is_open {
            set(&self.run.path, 0o711)
        } else {
            Ok(())
        }
    }

    pub fn bin(&self) -> &Path {
        &self.bin
    }

    pub fn executable(&self) -> PathBuf {
        self.bin.join("flux")
    }
}

/// Whether a helper that outlives its broker has a file `*.keep` in a run directory.
pub fn is_kept(run: &Path) -> bool {
    let mut entries = fs::read_dir(run).into_iter().flatten().flatten();
    entries.any(|entry| entry.path().extension().is_some_and(|extension| extension == "keep"))
}

fn at(error: io::Error, path: &Path) -> Error {
    Error::from(error).context(path.display())
}

/// Whether a path is in one of the directories from which systems remove old files by default.
fn is_cleaned_by_age(path: &Path) -> bool {
    let is_below = |top: &str| {
        Some(
            path.canonicalize()
                .ok()?
                .starts_with(Path::new(top).canonicalize().ok()?),
        )
    };
    [USUAL_ROOT, "/var/tmp"]
        .into_iter()
        .any(|top| is_below(top) == Some(true))
}

/// Where run directories are made, unless `rundir` says. That is `TMPDIR`, if it has the locks that may be needed.
fn default_parent(needs_locks: bool) -> PathBuf {
    let tmpdir = ferroflux_sys::local::socket_tmpdir();
    if needs_locks && tmpdir != Path::new(USUAL_ROOT) && check_locks(&tmpdir).is_err() {
        USUAL_ROOT.into()
    } else {
        tmpdir
    }
}

/// Fails if files in a directory can't be locked. A broker finds the jobs of the one before it by such locks.
fn check_locks(directory: &Path) -> Result<(), Error> {
    // A directory that takes no file fails later, with a better message.
    match tempfile::tempfile_in(directory).map(|file| file.try_lock()) {
        Ok(Err(TryLockError::Error(error))) => Err(without_locks(error, directory)),
        _ => Ok(()),
    }
}

fn without_locks(error: io::Error, rundir: &Path) -> Error {
    Error::from(error).context(format_args!(
        "{}: with a statedir, the rundir needs a file system with locks (on Lustre, the mount option `flock`)",
        rundir.display()
    ))
}

fn temporary_in(parent: &Path) -> Result<PathBuf, Error> {
    use std::os::unix::fs::PermissionsExt;
    let made = tempfile::Builder::new()
        .prefix("flux-")
        .permissions(fs::Permissions::from_mode(0o700))
        .tempdir_in(parent);
    made.map(tempfile::TempDir::keep)
        .map_err(|error| Error::from(error).context("cannot make a run directory"))
}

pub(crate) fn is_sticky(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|found| found.is_dir() && found.mode() & STICKY != 0)
}

/// Whether a path is a directory, and no link, that only `owner` can write to.
pub(crate) fn is_private(path: &Path, owner: UserId) -> bool {
    fs::symlink_metadata(path).is_ok_and(|found| found.is_dir() && found.uid() == owner.0 && found.mode() & 0o022 == 0)
}

/// Makes or checks a directory of the owner's.
fn ensure_owned(path: &Path, owner: UserId) -> Result<(), Error> {
    match DirBuilder::new().mode(0o700).create(path) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(at(error, path)),
        _ => {}
    }
    match fs::metadata(path).map_err(|error| at(error, path))? {
        found if !found.is_dir() => Err(Error::from(Errno::ENOTDIR).context(path.display())),
        found if found.uid() != owner.0 => Err(Error::denied(format_args!("{} is another user's", path.display()))),
        _ => Ok(()),
    }
}

/// Makes or checks a directory whose name is predictable, so that another user could have made it first.
fn ensure_private(path: &Path, owner: UserId, attribute: &str) -> Result<(), Error> {
    match DirBuilder::new().mode(0o700).create(path) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(at(error, path)),
        _ if is_private(path, owner) => Ok(()),
        _ => Err(Error::denied(format_args!(
            "{} is in the way: remove it, or set {attribute}",
            path.display()
        ))),
    }
}

/// Makes or checks the directory that holds the state, when `given` is named as the `statedir`.
fn ensure_statedir(given: &Path, is_removed: bool, owner: UserId) -> Result<PathBuf, Error> {
    // A directory like /tmp must not be removed itself.
    if is_removed && is_sticky(given) {
        return temporary_in(given);
    }
    let path = statedir::locate(given, owner);
    let claimed = if path == given {
        ensure_owned(&path, owner)
    } else {
        ensure_private(&path, owner, "another statedir")
    };
    claimed.map_err(|error| error.context("statedir"))?;
    statedir::check_unused(&path)?;
    Ok(path)
}

/// Locks a run directory that has the same path after a restart, so that `FLUX_URI` stays valid and the shell host is
/// found again. It is in `parent`, and named after `state`. But if a run directory still exists in one of the `earlier`
/// places, it may have running jobs, so it is used instead.
fn lock_stable(
    state: &Path,
    earlier: &[RundirPlace],
    parent: &Path,
    rank: Rank,
    owner: UserId,
) -> Result<(PathBuf, StableRundir), Error> {
    let path_in = |place: &RundirPlace| {
        let name = cityhasher::hash::<u64>(place.name.as_os_str().as_bytes());
        place.parent.join(format!("flux-{owner}-{name:016x}-{rank}"))
    };
    let place = match earlier.iter().find(|place| is_private(&path_in(place), owner)) {
        Some(left) => left.clone(),
        None => RundirPlace {
            parent: parent.into(),
            name: statedir::canonical(state),
        },
    };
    let path = path_in(&place);
    ensure_private(&path, owner, "rundir")?;
    let lock = File::create(path.join(LOCK)).map_err(|error| at(error, &path))?;
    match lock.try_lock() {
        Ok(()) => Ok((path, StableRundir { place, _lock: lock })),
        Err(TryLockError::Error(error)) => Err(without_locks(error, &path)),
        Err(TryLockError::WouldBlock) => Err(statedir::in_use(state)),
    }
}

/// The directory of this program, or one with a link to it if the program has another name.
fn bin_directory(run: &Path) -> io::Result<PathBuf> {
    let program = env::current_exe()?;
    if let Some(directory) = program.parent().filter(|_| program.ends_with("flux")) {
        return Ok(directory.into());
    }
    let directory = run.join("bin");
    DirBuilder::new().recursive(true).mode(0o700).create(&directory)?;
    match symlink(program, directory.join("flux")) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error),
        _ => Ok(directory),
    }
}

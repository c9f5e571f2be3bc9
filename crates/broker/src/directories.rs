// SPDX-License-Identifier: MPL-2.0
//! A broker's places on disk: its run directory, with its socket, and the state directory of a durable instance.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, symlink};
use std::path::{self, Path, PathBuf};
use std::{env, io};

use ferroflux_format::{Rank, UserId};
use ferroflux_wire::{Errno, Error};

use crate::attributes::Attributes;

/// A socket's path has at most 107 bytes, and the run directory's name and the socket's need some of them.
const MAX_PARENT_BYTES: usize = 60;
const STICKY: u32 = 0o1000;
const USUAL_ROOT: &str = "/tmp";
/// The file in a `statedir` that says where the run directory was last made, unless that is [`USUAL_ROOT`].
const ROOT_NOTE: &str = "rundir-parent";

/// A directory that may be removed when it is dropped, unless it [`is_kept`].
struct Directory {
    path: PathBuf,
    is_removed: bool,
}

impl Drop for Directory {
    fn drop(&mut self) {
        if self.is_removed && !is_kept(&self.path) {
            let _ = fs::remove_dir_all(&self.path);
        }
    }
}

pub struct Directories {
    run: Directory,
    state: Option<Directory>,
    socket: PathBuf,
    /// Where this program is called `flux`.
    bin: PathBuf,
    _lock: Option<File>,
}

impl Directories {
    /// Makes those that are missing, and notes them all in the attributes. `cluster` is a file that stands for the
    /// instance, on a rank that can come back without a `statedir` of its own.
    pub fn new(
        rank: Rank,
        owner: UserId,
        cluster: Option<&Path>,
        attributes: &mut Attributes,
    ) -> Result<Directories, Error> {
        let given = |name: &str| attributes.get(name).map(path::absolute).transpose().map_err(|e| at(e, name.as_ref()));
        let is_removed = |name, default| attributes.get(name).map_or(default, |flag| flag == "1");
        let state = match given("statedir")? {
            Some(path) if rank == Rank::LEADER => {
                let (path, is_scratch) = claim(path, owner).map_err(|error| error.context("statedir"))?;
                Some(Directory { path, is_removed: is_removed("statedir-cleanup", is_scratch) })
            }
            other => other.map(|path| Directory { path, is_removed: false }),
        };
        let (path, is_new, lock) = match (given("rundir")?, &state) {
            (Some(path), _) => {
                let existed = path.exists();
                let (path, is_scratch) = claim(path, owner).map_err(|error| error.context("rundir"))?;
                (path, is_scratch || !existed, None)
            }
            (None, Some(state)) => {
                let noted = fs::read_to_string(state.path.join(ROOT_NOTE)).unwrap_or_else(|_| USUAL_ROOT.into());
                let (path, lock) = lock_stable(&state.path, Some(noted.as_ref()), rank, owner)?;
                if let Some(root) = path.parent().filter(|root| rank == Rank::LEADER && *root != Path::new(&noted)) {
                    // An instance must be able to start on a full disk.
                    let _ = fs::write(state.path.join(ROOT_NOTE), root.as_os_str().as_bytes());
                }
                (path, true, Some(lock))
            }
            (None, None) => match cluster.and_then(|cluster| lock_stable(cluster, None, rank, owner).ok()) {
                Some((path, lock)) => (path, true, Some(lock)),
                None => (scratch_in(&temporary_root())?, true, None),
            },
        };
        let run = Directory { path, is_removed: is_removed("rundir-cleanup", is_new) };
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
        state.iter().for_each(|state| attributes.set("statedir", state.path.display()));
        Ok(Directories { run, state, socket, bin, _lock: lock })
    }

    /// Those of a simulated broker, which do not exist.
    pub fn simulated(is_durable: bool) -> Directories {
        let directory = |name| Directory { path: Path::new("/dev/null").join(name), is_removed: false };
        let (run, state) = (directory("run"), is_durable.then(|| directory("state")));
        Directories { socket: run.path.join("local"), bin: run.path.join("bin"), run, state, _lock: None }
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

    /// Lets other users reach the socket, or no longer. A run directory that is to outlast the broker is the site's,
    /// and keeps its mode.
    pub fn admit_guests(&self, is_open: bool) -> Result<(), Error> {
        use std::os::unix::fs::PermissionsExt;
        let set =
            |path: &Path, mode| fs::set_permissions(path, fs::Permissions::from_mode(mode)).map_err(|e| at(e, path));
        set(&self.socket, if is_open { 0o777 } else { 0o700 })?;
        if self.run.is_removed && is_open { set(&self.run.path, 0o711) } else { Ok(()) }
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

fn temporary_root() -> PathBuf {
    let root = env::temp_dir();
    let fits = root.is_absolute() && root.as_os_str().len() <= MAX_PARENT_BYTES && root.to_str().is_some();
    if fits { root } else { USUAL_ROOT.into() }
}

fn scratch_in(parent: &Path) -> Result<PathBuf, Error> {
    use std::os::unix::fs::PermissionsExt;
    let made =
        tempfile::Builder::new().prefix("flux-").permissions(fs::Permissions::from_mode(0o700)).tempdir_in(parent);
    made.map(tempfile::TempDir::keep).map_err(|error| Error::from(error).context("cannot make a run directory"))
}

/// Makes or checks a directory of the owner's. One like /tmp gets a new one inside, and then the flag is set.
fn claim(path: PathBuf, owner: UserId) -> Result<(PathBuf, bool), Error> {
    match DirBuilder::new().mode(0o700).create(&path) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(at(error, &path)),
        _ => {}
    }
    match fs::metadata(&path).map_err(|error| at(error, &path))? {
        found if !found.is_dir() => Err(Error::from(Errno::ENOTDIR).context(path.display())),
        found if found.mode() & STICKY != 0 => Ok((scratch_in(&path)?, true)),
        found if found.uid() != owner.0 => Err(Error::denied(format_args!("{} is another user's", path.display()))),
        _ => Ok((path, false)),
    }
}

/// The run directory of a durable instance has the same name after a restart, so that `FLUX_URI` stays valid. One that
/// is left in `last_root` may have running jobs, so it is taken whatever `TMPDIR` is now.
fn lock_stable(state: &Path, last_root: Option<&Path>, rank: Rank, owner: UserId) -> Result<(PathBuf, File), Error> {
    let state = state.canonicalize().unwrap_or_else(|_| state.into());
    let name = cityhasher::hash::<u64>(state.as_os_str().as_bytes());
    let name = format!("flux-{owner}-{name:016x}-{rank}");
    let is_ours = |found: fs::Metadata| found.is_dir() && found.uid() == owner.0 && found.mode() & 0o022 == 0;
    let left = last_root.map(|root| root.join(&name)).filter(|path| fs::symlink_metadata(path).is_ok_and(is_ours));
    let path = left.unwrap_or_else(|| temporary_root().join(name));
    let _ = DirBuilder::new().mode(0o700).create(&path);
    // The name can be foreseen, so another user may have taken it.
    if !is_ours(fs::symlink_metadata(&path).map_err(|error| at(error, &path))?) {
        return Err(Error::denied(format_args!("{} is in the way: remove it, or set rundir", path.display())));
    }
    let lock = File::open(&path).map_err(|error| at(error, &path))?;
    match lock.try_lock() {
        Ok(()) => Ok((path, lock)),
        Err(TryLockError::Error(error)) => Err(at(error, &path)),
        Err(TryLockError::WouldBlock) => {
            Err(Error::new(Errno::EBUSY, format_args!("another broker is using the statedir {}", state.display())))
        }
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

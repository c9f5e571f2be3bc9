// SPDX-License-Identifier: MPL-2.0
//! A store's files in a directory of the file system, which one process holds at a time.

use std::fs::{self, DirBuilder, OpenOptions, TryLockError};
use std::io;
use std::ops::Range;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use ferroflux_wire::{Errno, Error};
use rustix::fs::{FallocateFlags, fallocate, statvfs};

use super::{Disk, File};

/// A process that was just killed may hold its lock a moment longer.
const LOCK_ATTEMPTS: u32 = 50;
const LOCK_PAUSE: Duration = Duration::from_millis(10);
/// The file that occupies the reserved space.
const RESERVE: &str = "reserve";

/// Whether a store must outlive its machine.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Durability {
    /// Writes are synced.
    Synced,
    /// Writes are left to the kernel.
    Unsynced,
}

/// A locked directory.
#[derive(Debug)]
pub struct DirectoryDisk {
    path: PathBuf,
    durability: Durability,
    /// The lock lasts as long as this is open. It is on a file because NFS does not lock directories.
    _lock: fs::File,
}

impl DirectoryDisk {
    /// Where the store is within a state directory or a run directory.
    pub fn path_in(parent: &Path) -> PathBuf {
        parent.join("store")
    }

    /// Locks a directory, and makes it if it is missing. Fails with `EBUSY` if another process has it. Where
    /// the file system has no locks, only an [`Durability::Unsynced`] store can be had.
    pub fn lock(path: &Path, durability: Durability) -> Result<DirectoryDisk, Error> {
        let at_path = |error: io::Error| Error::from(error).context(path.display());
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(path)
            .map_err(at_path)?;
        let lock = private_file().create(true).open(path.join("lock")).map_err(at_path)?;
        let mut outcome = lock.try_lock();
        for _ in 0..LOCK_ATTEMPTS {
            if matches!(outcome, Err(TryLockError::WouldBlock)) {
                std::thread::sleep(LOCK_PAUSE);
                outcome = lock.try_lock();
            }
        }
        match outcome {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => {
                let cause = format_args!("{} is in use by another broker or command", path.display());
                return Err(Error::new(Errno::EBUSY, cause));
            }
            // A scratch store is in its broker's run directory, where no other broker or command looks for one.
            Err(TryLockError::Error(_)) if durability == Durability::Unsynced => {}
            Err(TryLockError::Error(error)) => {
                return Err(Error::from(error).context(format_args!(
                    "{}: a statedir needs a file system with locks (on Lustre, the mount option `flock`), so that no \
                     two brokers write to it",
                    path.display()
                )));
            }
        }
        let directory = DirectoryDisk {
            path: path.to_owned(),
            durability,
            _lock: lock,
        };
        directory
            .sync(&path.join(".."))
            .and_then(|()| directory.sync(path))
            .map_err(at_path)?;
        Ok(directory)
    }

    fn sync(&self, directory: &Path) -> io::Result<()> {
        if self.is_durable() {
            fs::File::open(directory)?.sync_all()
        } else {
            Ok(())
        }
    }

    fn open_with(&self, name: &str, options: &OpenOptions) -> io::Result<Arc<dyn File>> {
        Ok(Arc::new(OpenFile(options.open(self.path.join(name))?, self.durability)))
    }
}

/// Opens a SQLite file. That of a scratch store has one user and is not locked, since its file system may lack locks.
pub(crate) fn open_database(path: &Path, durability: Durability) -> rusqlite::Result<rusqlite::Connection> {
    match durability {
        Durability::Synced => rusqlite::Connection::open(path),
        Durability::Unsynced => rusqlite::Connection::open_with_flags_and_vfs(path, Default::default(), "unix-none"),
    }
}

fn private_file() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.read(true).write(true).mode(0o600);
    options
}

impl Disk for DirectoryDisk {
    fn is_durable(&self) -> bool {
        self.durability == Durability::Synced
    }

    fn list(&self) -> io::Result<Vec<(String, u64)>> {
        let describe = |entry: fs::DirEntry| Ok((entry.file_name().to_string_lossy().into(), entry.metadata()?.len()));
        fs::read_dir(&self.path)?.map(|entry| describe(entry?)).collect()
    }

    fn open(&self, name: &str) -> io::Result<Arc<dyn File>> {
        self.open_with(name, &private_file())
    }

    fn create(&self, name: &str) -> io::Result<Arc<dyn File>> {
        let file = self.open_with(name, private_file().create(true).truncate(true))?;
        self.sync(&self.path).map(|()| file)
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        fs::rename(self.path.join(from), self.path.join(to))?;
        self.sync(&self.path)
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        fs::remove_file(self.path.join(name))?;
        self.sync(&self.path)
    }

    fn database(&self, name: &str) -> rusqlite::Result<rusqlite::Connection> {
        let connection = open_database(&self.path.join(name), self.durability)?;
        connection.execute_batch(match self.durability {
            Durability::Synced => "PRAGMA synchronous = EXTRA",
            Durability::Unsynced => "PRAGMA synchronous = OFF; PRAGMA journal_mode = MEMORY",
        })?;
        Ok(connection)
    }

    fn usage(&self) -> io::Result<u64> {
        let files =
            fs::read_dir(&self.path)?.filter(|entry| !entry.as_ref().is_ok_and(|entry| entry.file_name() == RESERVE));
        files
            .map(|entry| entry?.metadata().map(|file| file.len().min(file.blocks() * 512)))
            .sum()
    }

    fn available(&self) -> Option<u64> {
        // A tmpfs with no limit reports no blocks at all.
        let status = statvfs(&self.path).ok().filter(|status| status.f_blocks > 0)?;
        Some(status.f_bavail.saturating_mul(status.f_frsize))
    }

    fn reserve(&self) -> u64 {
        fs::metadata(self.path.join(RESERVE)).map_or(0, |file| file.len())
    }

    fn set_reserve(&self, size: u64) -> io::Result<()> {
        let file = private_file().create(true).open(self.path.join(RESERVE))?;
        let before = file.metadata()?.len();
        let grown = if size > before {
            fallocate(&file, FallocateFlags::empty(), 0, size)
        } else {
            Ok(())
        };
        file.set_len(if grown.is_ok() { size } else { before })
            .and(grown.map_err(Into::into))
    }
}

struct OpenFile(fs::File, Durability);

impl File for OpenFile {
    fn size(&self) -> io::Result<u64> {
        Ok(self.0.metadata()?.len())
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        self.0.read_exact_at(buffer, offset)
    }

    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        self.0.write_all_at(bytes, offset)
    }

    fn truncate(&self, size: u64) -> io::Result<()> {
        self.0.set_len(size)
    }

    fn sync(&self) -> io::Result<()> {
        if self.1 == Durability::Synced {
            self.0.sync_data()
        } else {
            Ok(())
        }
    }

    fn punch(&self, range: Range<u64>) -> io::Result<()> {
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        Ok(fallocate(&self.0, flags, range.start, range.end - range.start)?)
    }
}

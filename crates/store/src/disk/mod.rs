// SPDX-License-Identifier: MPL-2.0
//! The store's interface to a disk: a flat set of files. [`DirectoryDisk`] is the real one. [`MemoryDisk`] is for tests,
//! and fills up, fails and loses power on demand.

mod directory;
mod memory;

use std::io;
use std::ops::Range;
use std::sync::Arc;

pub(crate) use directory::open_database;
pub use directory::{DirectoryDisk, Durability};
pub use memory::MemoryDisk;

/// The files of one store. A change to the set of names is durable when it returns.
pub trait Disk: Send + Sync {
    /// Whether [`File::sync`] does anything, and so whether a write may take long.
    fn is_durable(&self) -> bool;

    /// The name and size of each file.
    fn list(&self) -> io::Result<Vec<(String, u64)>>;

    /// Opens a file that exists.
    fn open(&self, name: &str) -> io::Result<Arc<dyn File>>;

    /// Makes an empty file, in place of any of that name.
    fn create(&self, name: &str) -> io::Result<Arc<dyn File>>;

    /// Renames a file over another, atomically.
    fn rename(&self, from: &str, to: &str) -> io::Result<()>;

    /// Removes a file. Whoever has it open can still read it.
    fn remove(&self, name: &str) -> io::Result<()>;

    /// Opens or makes a SQLite database. It is listed and removed like a file.
    fn database(&self, name: &str) -> rusqlite::Result<rusqlite::Connection>;

    /// The disk space that all files use, not counting their holes.
    fn usage(&self) -> io::Result<u64> {
        Ok(self.list()?.iter().map(|(_, size)| size).sum())
    }

    /// How many more bytes the disk would take, if that is known.
    fn available(&self) -> Option<u64> {
        None
    }

    /// The size of the reserve: disk space that is allocated in advance, to be released when the disk is full.
    fn reserve(&self) -> u64 {
        0
    }

    /// Resizes the reserve, or fails and leaves it unchanged. The change need not survive a power cut.
    fn set_reserve(&self, _size: u64) -> io::Result<()> {
        Ok(())
    }
}

/// An open file.
pub trait File: Send + Sync {
    /// Its size in bytes.
    fn size(&self) -> io::Result<u64>;

    /// Fills `buffer` from `offset`.
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()>;

    /// Writes all of `bytes` at `offset`. After an error, any part of them may have been written.
    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()>;

    /// Cuts the file to `size` bytes.
    fn truncate(&self, size: u64) -> io::Result<()>;

    /// Returns once all that was written would survive a power cut.
    fn sync(&self) -> io::Result<()>;

    /// Frees the disk space of a range, which then reads as zeros.
    fn punch(&self, _range: Range<u64>) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

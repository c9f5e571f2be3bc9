// SPDX-License-Identifier: MPL-2.0
//! A disk on which a sync does nothing: to the store, the same as if its syncs were taken out.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use ferroflux_store::disk::{Disk, File, MemoryDisk};

/// Passes all on but the syncs of the log.
pub struct Unsynced<T>(pub T);

fn unsync(name: &str, file: Arc<dyn File>) -> Arc<dyn File> {
    if name.ends_with(".log") {
        Arc::new(Unsynced(file))
    } else {
        file
    }
}

impl Disk for Unsynced<MemoryDisk> {
    fn is_durable(&self) -> bool {
        self.0.is_durable()
    }

    fn list(&self) -> io::Result<Vec<(String, u64)>> {
        self.0.list()
    }

    fn open(&self, name: &str) -> io::Result<Arc<dyn File>> {
        Ok(unsync(name, self.0.open(name)?))
    }

    fn create(&self, name: &str) -> io::Result<Arc<dyn File>> {
        Ok(unsync(name, self.0.create(name)?))
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        self.0.rename(from, to)
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        self.0.remove(name)
    }

    fn database(&self, name: &str) -> rusqlite::Result<rusqlite::Connection> {
        self.0.database(name)
    }
}

impl File for Unsynced<Arc<dyn File>> {
    fn size(&self) -> io::Result<u64> {
        self.0.size()
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        self.0.read_at(buffer, offset)
    }

    /// Syncs the earlier writes first, so that a crash can lose only the last record.
    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        self.0.sync()?;
        self.0.write_at(bytes, offset)
    }

    fn truncate(&self, size: u64) -> io::Result<()> {
        self.0.truncate(size)
    }

    fn sync(&self) -> io::Result<()> {
        Ok(())
    }

    fn punch(&self, range: Range<u64>) -> io::Result<()> {
        self.0.punch(range)
    }
}

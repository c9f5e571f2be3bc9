// SPDX-License-Identifier: MPL-2.0
//! A disk in memory, for tests and simulations.
//!
//! Its databases are SQLite's own in memory. Their transactions count as synced, and never fail.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard};

use ferroflux_wire::Errno;
use rusqlite::Connection;
use uuid::Uuid;

use super::{Disk, File};

/// The unit in which unsynced writes reach the disk, or do not.
const SECTOR: usize = 512;

/// A disk whose faults are chosen by its user. Clones are the same disk.
#[derive(Clone, Default)]
pub struct MemoryDisk(Arc<Mutex<DiskState>>);

#[derive(Default)]
struct DiskState {
    /// Every file that was ever created, since a removed file can still be read through an open handle.
    contents: Vec<FileContent>,
    names: BTreeMap<String, usize>,
    /// The address of each database, and a connection that keeps it alive.
    databases: BTreeMap<String, (String, Connection)>,
    capacity: Option<usize>,
    /// How many more changes succeed.
    changes_left: Option<u32>,
}

#[derive(Default)]
struct FileContent {
    current: Vec<u8>,
    synced: Vec<u8>,
}

fn failure(errno: Errno) -> io::Error {
    io::Error::from_raw_os_error(errno.0.cast_signed())
}

impl MemoryDisk {
    /// Leaves room for only so many more bytes; `None` lifts the limit.
    pub fn set_room(&self, room: Option<usize>) {
        let mut state = self.state();
        state.capacity = room.map(|room| state.used() + room);
    }

    /// Fails every write, sync and change of a name after the next `changes`; `None` mends the disk.
    pub fn fail_after(&self, changes: Option<u32>) {
        self.state().changes_left = changes;
    }

    /// Cuts the power. `survives` is asked about each file's new size, and each sector, that was not synced.
    pub fn cut_power(&self, mut survives: impl FnMut() -> bool) {
        for FileContent { current, synced } in &mut self.state().contents {
            if current == synced {
                continue;
            }
            if survives() {
                synced.resize(current.len(), 0);
            }
            for (old, new) in synced.chunks_mut(SECTOR).zip(current.chunks(SECTOR)) {
                if survives() {
                    let length = old.len().min(new.len());
                    old[..length].copy_from_slice(&new[..length]);
                }
            }
            current.clone_from(synced);
        }
    }

    fn state(&self) -> MutexGuard<'_, DiskState> {
        self.0.lock().expect("nothing panics while it holds the disk")
    }

    fn change(&self) -> io::Result<MutexGuard<'_, DiskState>> {
        let mut state = self.state();
        if let Some(left) = &mut state.changes_left {
            *left = left.checked_sub(1).ok_or_else(|| failure(Errno::EIO))?;
        }
        Ok(state)
    }
}

impl DiskState {
    fn used(&self) -> usize {
        self.names
            .values()
            .map(|&number| self.contents[number].current.len())
            .sum()
    }
}

impl Disk for MemoryDisk {
    fn is_durable(&self) -> bool {
        true
    }

    fn list(&self) -> io::Result<Vec<(String, u64)>> {
        let state = self.state();
        let files = state
            .names
            .iter()
            .map(|(name, &number)| (name.clone(), state.contents[number].current.len() as u64));
        let size = |database: &Connection| {
            let query = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size";
            // Only a database that is being written cannot be asked, and that one is not empty.
            database
                .query_row(query, [], |row| row.get(0))
                .map_or(1, i64::cast_unsigned)
        };
        Ok(files
            .chain(
                state
                    .databases
                    .iter()
                    .map(|(name, (_, keeper))| (name.clone(), size(keeper))),
            )
            .collect())
    }

    fn open(&self, name: &str) -> io::Result<Arc<dyn File>> {
        let number = *self.state().names.get(name).ok_or_else(|| failure(Errno::ENOENT))?;
        Ok(Arc::new(MemoryFile(self.clone(), number)))
    }

    fn create(&self, name: &str) -> io::Result<Arc<dyn File>> {
        let mut state = self.change()?;
        let number = state.contents.len();
        state.contents.push(FileContent::default());
        state.names.insert(name.to_owned(), number);
        Ok(Arc::new(MemoryFile(self.clone(), number)))
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        let mut state = self.change()?;
        let number = state.names.remove(from).ok_or_else(|| failure(Errno::ENOENT))?;
        state.names.insert(to.to_owned(), number);
        drop(state);
        // A real rename can take effect and then fail to be synced.
        self.change().map(drop)
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        let mut state = self.change()?;
        state.names.remove(name);
        state.databases.remove(name);
        Ok(())
    }

    fn database(&self, name: &str) -> rusqlite::Result<Connection> {
        let mut state = self.state();
        if !state.databases.contains_key(name) {
            let address = format!("file:{}?mode=memory&cache=shared", Uuid::new_v4());
            let keeper = Connection::open(&address)?;
            state.databases.insert(name.to_owned(), (address, keeper));
        }
        Connection::open(&state.databases[name].0)
    }
}

struct MemoryFile(MemoryDisk, usize);

impl File for MemoryFile {
    fn size(&self) -> io::Result<u64> {
        Ok(self.0.state().contents[self.1].current.len() as u64)
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        let (state, start) = (self.0.state(), offset as usize);
        let bytes = state.contents[self.1].current.get(start..start + buffer.len());
        buffer.copy_from_slice(bytes.ok_or(io::ErrorKind::UnexpectedEof)?);
        Ok(())
    }

    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        let (mut state, start) = (self.0.change()?, offset as usize);
        let fitting = state.capacity.map_or(bytes.len(), |capacity| {
            capacity.saturating_sub(state.used()).min(bytes.len())
        });
        let content = &mut state.contents[self.1].current;
        content.resize(content.len().max(start + fitting), 0);
        content[start..start + fitting].copy_from_slice(&bytes[..fitting]);
        if fitting < bytes.len() {
            Err(failure(Errno::ENOSPC))
        } else {
            Ok(())
        }
    }

    fn truncate(&self, size: u64) -> io::Result<()> {
        self.0.change()?.contents[self.1].current.truncate(size as usize);
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        let FileContent { current, synced } = &mut self.0.change()?.contents[self.1];
        synced.clone_from(current);
        Ok(())
    }

    /// The hole reaches the disk at once, which is the worst case, and frees no room.
    fn punch(&self, range: std::ops::Range<u64>) -> io::Result<()> {
        let FileContent { current, synced } = &mut self.0.change()?.contents[self.1];
        for bytes in [current, synced] {
            for byte in bytes.iter_mut().take(range.end as usize).skip(range.start as usize) {
                *byte = 0;
            }
        }
        Ok(())
    }
}

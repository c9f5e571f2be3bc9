// SPDX-License-Identifier: MPL-2.0
//! Builds the next record of the log, and writes it whole or not at all.

use std::io;
use std::sync::Arc;

use ferroflux_wire::Error;
use ferroflux_wire::binary::Pack;

use super::{Extent, HEADER_SIZE, Log, MAGIC, RecordItem, Segment, unwritten};
use crate::disk::Disk;

/// A segment that has reached this size takes no more records.
const SEGMENT_SIZE: u64 = if cfg!(test) { 1 << 14 } else { 1 << 28 };

/// The memory that is kept from one record to the next.
const KEPT_CAPACITY: usize = 1 << 19;

pub(crate) struct Appender {
    pub disk: Arc<dyn Disk>,
    pub log: Arc<Log>,
    /// The address after the last record that was synced.
    end: u64,
    /// The next record, with room for its header.
    record: Vec<u8>,
    /// Set while the last segment may hold bytes of a failed write past `end`.
    needs_trim: bool,
}

impl Appender {
    /// Goes on from `end`. It writes nothing yet.
    pub fn new(disk: Arc<dyn Disk>, log: Arc<Log>, end: u64) -> Appender {
        Appender {
            disk,
            log,
            end,
            record: vec![0; HEADER_SIZE],
            needs_trim: false,
        }
    }

    /// The size of the log.
    pub fn end(&self) -> u64 {
        self.end
    }

    /// The address at which the next item will be.
    pub fn mark(&self) -> u64 {
        self.end + self.record.len() as u64
    }

    /// Takes back the items that were added since `mark`.
    pub fn rewind(&mut self, mark: u64) {
        self.record.truncate((mark - self.end) as usize);
    }

    /// Takes back every item.
    pub fn discard(&mut self) {
        self.record.truncate(HEADER_SIZE);
        self.record.shrink_to(KEPT_CAPACITY);
    }

    /// The size of the items that wait to be written.
    pub fn waiting(&self) -> usize {
        self.record.len() - HEADER_SIZE
    }

    pub fn add(&mut self, item: RecordItem, bytes: &[u8]) {
        self.record.push(item as u8);
        self.record.pack_bytes(bytes);
    }

    /// Adds bytes that can be read once they are flushed.
    pub fn add_data(&mut self, bytes: &[u8]) -> Extent {
        self.add(RecordItem::Data, bytes);
        let length = u32::try_from(bytes.len()).expect("values are cut into parts, and nodes are small");
        Extent {
            address: self.mark() - u64::from(length),
            length,
            checksum: crc32fast::hash(bytes),
        }
    }

    /// Writes and syncs the items. If that fails they are dropped, and their addresses will be given out again.
    pub fn flush(&mut self) -> Result<(), Error> {
        if self.waiting() == 0 {
            return Ok(());
        }
        let result = self.write();
        if result.is_ok() {
            self.end = self.mark();
        } else {
            // If this fails too, it is tried again before the next write.
            let _ = self.trim();
        }
        self.discard();
        result.map_err(unwritten)
    }

    /// Truncates the log at `end`, which removes the remains of a failed or torn write, and syncs it.
    pub fn trim(&mut self) -> io::Result<()> {
        self.needs_trim = true;
        if let Some(Segment { base, file }) = self.log.segment_of(self.end) {
            file.truncate(self.end - base)?;
            file.sync()?;
        }
        self.needs_trim = false;
        Ok(())
    }

    fn write(&mut self) -> io::Result<()> {
        if self.needs_trim {
            self.trim()?;
        }
        let segment = match self.log.segment_of(self.end) {
            Some(segment) if self.end - segment.base < SEGMENT_SIZE => segment,
            _ => self.start_segment()?,
        };
        let (header, body) = self.record.split_at_mut(HEADER_SIZE);
        header[..4].copy_from_slice(&MAGIC);
        header[4..12].copy_from_slice(&(body.len() as u64).to_le_bytes());
        header[12..].copy_from_slice(&self.log.checksum(self.end, body).to_le_bytes());
        segment.file.write_at(&self.record, self.end - segment.base)?;
        segment.file.sync()
    }

    fn start_segment(&mut self) -> io::Result<Segment> {
        let segment = Segment {
            base: self.end,
            file: self.disk.create(&self.log.manifest.segment_name(self.end))?,
        };
        self.log
            .segments
            .write()
            .expect("nothing panics while it adds a segment")
            .push(segment.clone());
        Ok(segment)
    }
}

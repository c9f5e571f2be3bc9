// SPDX-License-Identifier: MPL-2.0
//! Reads a log from its start, and tells a torn end from damage.
//!
//! Bytes that are not a record are a torn end only if no record follows them, and nothing is known to have been
//! synced beyond them.

use std::ops::Range;

use ferroflux_wire::Error;
use ferroflux_wire::binary::Unpacker;

use super::{HEADER_SIZE, Log, MAGIC, Segment};

/// How much is read at a time.
const WINDOW_SIZE: u64 = 1 << 20;

/// One result of a scan.
pub(crate) enum Scanned<'a> {
    /// The address and body of a sound record.
    Record(u64, &'a [u8]),
    /// A range of the log that is missing or corrupt.
    Damage(Error),
}

pub(crate) struct Scan<'a> {
    log: &'a Log,
    /// The segments, each with the address at which it ends.
    segments: Vec<(Segment, u64)>,
    /// The log is known to have reached this address.
    synced: u64,
    position: u64,
    window: Vec<u8>,
    window_start: u64,
}

impl<'a> Scan<'a> {
    /// `synced` is an address that the log is known to have reached. Even if it is 0, a missing first record is damage,
    /// since every log has one.
    pub fn new(log: &'a Log, synced: u64) -> Result<Scan<'a>, Error> {
        let with_end = |segment: &Segment| Ok((segment.clone(), segment.base + segment.file.size()?));
        let segments = log.segments().iter().map(with_end).collect::<Result<_, Error>>()?;
        let position = log.manifest.start;
        Ok(Scan {
            log,
            segments,
            synced: synced.max(position + 1),
            position,
            window: Vec::new(),
            window_start: 0,
        })
    }

    /// Starts the scan at `address`, which must be the start of a record.
    pub fn skip_to(self, address: u64) -> Scan<'a> {
        Scan {
            position: self.position.max(address),
            ..self
        }
    }

    /// Ends the scan at the synced address, since a writer may be appending beyond it.
    pub fn up_to_synced(mut self) -> Scan<'a> {
        self.segments.retain(|(segment, _)| segment.base < self.synced);
        for (_, end) in &mut self.segments {
            *end = self.synced.min(*end);
        }
        self
    }

    /// The address after what has been scanned.
    pub fn position(&self) -> u64 {
        self.position
    }

    pub fn next(&mut self) -> Result<Option<Scanned<'_>>, Error> {
        let address = self.position;
        if let Some(body) = self.record_at(address)? {
            self.position = body.end;
            return Ok(self.read(body)?.map(|body| Scanned::Record(address, body)));
        }
        // There is no valid record here. That is damage if a later record exists, or if the log was synced beyond this
        // address. A segment is created only after the previous one is synced, so its base counts as synced too.
        // Otherwise it is the end of the log, or a torn last write that was never acknowledged.
        let synced = self
            .synced
            .max(self.segments.last().map_or(0, |(segment, _)| segment.base));
        self.position = match self.find_record(address + 1)? {
            Some(next) => next,
            None if address < synced => synced,
            None => return Ok(None),
        };
        let cause = format_args!(
            "the next {} bytes are missing or fail their checksum",
            self.position - address
        );
        Ok(Some(Scanned::Damage(self.log.damaged(address, cause))))
    }

    /// Where the body is, if a sound record is at `address`.
    fn record_at(&mut self, address: u64) -> Result<Option<Range<u64>>, Error> {
        let (log, start) = (self.log, address + HEADER_SIZE as u64);
        let mut header = Unpacker::new(self.read(address..start)?.unwrap_or_default());
        let (Ok(MAGIC), Ok(length), Ok(checksum)) = (header.array(), header.array(), header.array()) else {
            return Ok(None);
        };
        let body = start..start.saturating_add(u64::from_le_bytes(length));
        let is_sound = |bytes| log.checksum(address, bytes) == u32::from_le_bytes(checksum);
        Ok(self.read(body.clone())?.is_some_and(is_sound).then_some(body))
    }

    /// The address of the first sound record from `from` on.
    fn find_record(&mut self, from: u64) -> Result<Option<u64>, Error> {
        let spans: Vec<_> = self
            .segments
            .iter()
            .map(|(segment, end)| segment.base.max(from)..*end)
            .collect();
        for address in spans.into_iter().flatten() {
            if self.record_at(address)?.is_some() {
                return Ok(Some(address));
            }
        }
        Ok(None)
    }

    /// The bytes of a range, if one segment holds them all.
    fn read(&mut self, range: Range<u64>) -> Result<Option<&[u8]>, Error> {
        if range.start < self.window_start || range.end > self.window_start + self.window.len() as u64 {
            let holder = self.segments.iter().rfind(|(segment, _)| segment.base <= range.start);
            let Some((segment, end)) = holder.filter(|(_, end)| range.end <= *end) else {
                return Ok(None);
            };
            self.window_start = range.start;
            self.window.resize(
                (range.end.max(range.start + WINDOW_SIZE).min(*end) - range.start) as usize,
                0,
            );
            let read = segment.file.read_at(&mut self.window, range.start - segment.base);
            read.map_err(|error| self.log.damaged(range.start, Error::from(error)))?;
        }
        Ok(Some(
            &self.window[(range.start - self.window_start) as usize..(range.end - self.window_start) as usize],
        ))
    }
}

// SPDX-License-Identifier: MPL-2.0
//! The log: everything in a store is appended to it once, and found again by its address.
//!
//! Addresses run on from one segment file to the next. A segment is a row of records, each of which is one write and
//! one sync:
//!
//! | Bytes | Field |
//! |---|---|
//! | 4 | [`MAGIC`] |
//! | 8 | The length of the body, little-endian |
//! | 4 | The CRC-32 of the store's id, the record's address and the body, little-endian |
//! | any | The body: items, each a byte for its [`RecordItem`] kind, a length and that many bytes |
//!
//! No record is written until the one before is synced, so only the last can be torn.

mod appender;
mod scan;

use std::fmt::Display;
use std::io;
use std::ops::Range;
use std::sync::{Arc, RwLock};

pub(crate) use appender::Appender;
use ferroflux_wire::binary::{Malformed, Pack, Unpacker};
use ferroflux_wire::{Errno, Error};
pub(crate) use scan::{Scan, Scanned};

use crate::disk::{Disk, File};
use crate::manifest::Manifest;

const MAGIC: [u8; 4] = *b"\xffFFL";
const HEADER_SIZE: usize = 16;

/// The kinds of item in a record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RecordItem {
    /// Part of a value, or a node of the tree. It means nothing until an [`Extent`] refers to it.
    Data = 0,
    /// The edits of one transaction.
    Transaction = 1,
    /// Namespaces whose trees are wholly in the log.
    Namespaces = 2,
    /// The digest of a blob, and where its bytes are.
    Blob = 3,
}

impl RecordItem {
    /// Reads the next item of a record's body.
    pub fn unpack<'a>(input: &mut Unpacker<'a>) -> Result<(RecordItem, &'a [u8]), Malformed> {
        let kinds = [
            RecordItem::Data,
            RecordItem::Transaction,
            RecordItem::Namespaces,
            RecordItem::Blob,
        ];
        Ok((*kinds.get(usize::from(input.byte()?)).ok_or(Malformed)?, input.bytes()?))
    }
}

/// A range of bytes in the log, with the checksum that is verified at every read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Extent {
    pub address: u64,
    pub length: u32,
    pub checksum: u32,
}

impl Extent {
    pub fn pack(&self, out: &mut Vec<u8>) {
        out.pack_number(self.address);
        out.pack_number(self.length.into());
        out.extend_from_slice(&self.checksum.to_le_bytes());
    }

    pub fn unpack(input: &mut Unpacker) -> Result<Extent, Malformed> {
        Ok(Extent {
            address: input.number()?,
            length: input.number()?,
            checksum: u32::from_le_bytes(input.array()?),
        })
    }
}

#[derive(Clone)]
struct Segment {
    base: u64,
    file: Arc<dyn File>,
}

/// One generation of the log. Any thread may read it while its [`Appender`] writes.
pub(crate) struct Log {
    pub manifest: Manifest,
    /// In order of address.
    segments: RwLock<Vec<Segment>>,
}

impl Log {
    /// Opens the segments that are among `files`.
    pub fn open(disk: &dyn Disk, manifest: Manifest, files: &[(String, u64)]) -> Result<Arc<Log>, Error> {
        let mut segments = Vec::new();
        for (name, _) in files {
            if let Some(base) = manifest.segment_base(name) {
                segments.push(Segment {
                    base,
                    file: disk.open(name).map_err(|error| Error::from(error).context(name))?,
                });
            }
        }
        segments.sort_by_key(|segment| segment.base);
        Ok(Arc::new(Log {
            manifest,
            segments: RwLock::new(segments),
        }))
    }

    /// Adds the bytes of an extent to `out`.
    pub fn read(&self, extent: Extent, out: &mut Vec<u8>) -> Result<(), Error> {
        let segment = self
            .segment_of(extent.address)
            .ok_or_else(|| self.damaged(extent.address, "it is missing"))?;
        let start = out.len();
        out.resize(start + extent.length as usize, 0);
        let read = segment.file.read_at(&mut out[start..], extent.address - segment.base);
        read.map_err(|error| self.damaged(extent.address, Error::from(error)))?;
        if crc32fast::hash(&out[start..]) != extent.checksum {
            return Err(self.damaged(extent.address, "the checksum is wrong"));
        }
        Ok(())
    }

    /// The addresses of each segment, in order.
    pub fn spans(&self) -> io::Result<Vec<Range<u64>>> {
        self.segments()
            .iter()
            .map(|segment| Ok(segment.base..segment.base + segment.file.size()?))
            .collect()
    }

    /// Frees the disk space of a range within one segment.
    pub fn punch(&self, range: Range<u64>) -> io::Result<()> {
        let punch = |Segment { base, file }| file.punch(range.start - base..range.end - base);
        self.segment_of(range.start).map_or(Ok(()), punch)
    }

    /// The error for damage at an address.
    pub fn damaged(&self, address: u64, cause: impl Display) -> Error {
        let base = self.segment_of(address).map_or(0, |segment| segment.base);
        damaged(format_args!(
            "{}, byte {}: {cause}",
            self.manifest.segment_name(base),
            address - base
        ))
    }

    fn segments(&self) -> std::sync::RwLockReadGuard<'_, Vec<Segment>> {
        self.segments.read().expect("nothing panics while it adds a segment")
    }

    fn segment_of(&self, address: u64) -> Option<Segment> {
        let segments = self.segments();
        segments[..segments.partition_point(|segment| segment.base <= address)]
            .last()
            .cloned()
    }

    fn checksum(&self, address: u64, body: &[u8]) -> u32 {
        let mut hasher = crc32fast::Hasher::new();
        hasher.update(self.manifest.id.as_bytes());
        hasher.update(&address.to_le_bytes());
        hasher.update(body);
        hasher.finalize()
    }
}

/// The error for a write that the disk has refused. Whatever the cause, it is `ENOSPC` or `EIO`, which tell the
/// services to keep their data and try again.
pub(crate) fn unwritten(error: io::Error) -> Error {
    use io::ErrorKind::{FileTooLarge, QuotaExceeded, StorageFull};
    let errno = if matches!(error.kind(), StorageFull | QuotaExceeded | FileTooLarge) {
        Errno::ENOSPC
    } else {
        Errno::EIO
    };
    Error {
        errno,
        ..Error::from(error).context("cannot write to the store")
    }
}

const DAMAGED: &str = "the store is damaged (see flux fsck)";

/// The error for a store that is not as it was written.
pub(crate) fn damaged(place: impl Display) -> Error {
    Error::new(Errno::EIO, place).context(DAMAGED)
}

/// The text of an error without the advice to run `flux fsck`, for that command itself to print.
pub(crate) fn describe(error: &Error) -> String {
    error.to_string().replace(&format!("{DAMAGED}: "), "")
}

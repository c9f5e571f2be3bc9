// SPDX-License-Identifier: MPL-2.0
//! Verifies the older part of the log in the background, while the store is in use.
//!
//! Reading all of a large log would make a start slow. So a start verifies only the latest segments, and an *audit*
//! reads the others afterwards. If the audit finds damage it creates a marker file. The next start then verifies
//! everything, and so refuses to open the store.

use std::ops::Range;
use std::sync::Arc;

use ferroflux_wire::Error;

use crate::Writer;
use crate::disk::Disk;
use crate::log::{Log, Scan, Scanned};

/// A start verifies at least this many bytes at the end of the log.
const VERIFIED_BYTES: u64 = if cfg!(test) { 1 << 16 } else { 1 << 28 };
/// One step of an audit verifies about this many.
const STEP_BYTES: u64 = VERIFIED_BYTES / 8;
/// An empty file that says that the log was found damaged.
pub(crate) const MARK: &str = "damaged";

/// The address from which a start verifies the log. It is no later than `checkpoint`, since the start replays from
/// there, and no later than a gap between segments, which the start must report.
pub(crate) fn first_verified(segments: &[Range<u64>], checkpoint: u64) -> u64 {
    let latest = segments
        .last()
        .map_or(0, |last| last.end.saturating_sub(VERIFIED_BYTES).min(checkpoint));
    let mut address = 0;
    for segment in segments {
        if segment.start != address || segment.end > latest {
            break;
        }
        address = segment.end;
    }
    address
}

/// A verification of the part of the log that the start skipped.
pub struct Audit {
    disk: Arc<dyn Disk>,
    log: Arc<Log>,
    left: Range<u64>,
}

impl Writer {
    /// The audit that the start has left to do, if any.
    pub fn take_audit(&mut self) -> Option<Audit> {
        let (disk, log) = (self.appender.disk.clone(), self.appender.log.clone());
        let left = log.manifest.start..std::mem::take(&mut self.unverified);
        (!left.is_empty()).then_some(Audit { disk, log, left })
    }
}

impl Audit {
    /// Verifies the next records, and returns the audit if there are more. This may run concurrently with the writer.
    pub fn step(mut self) -> Result<Option<Audit>, Error> {
        match self.verify() {
            Ok(reached) => self.left.start = reached,
            Err(error) => {
                // If the marker can't be created, the next audit finds the damage again.
                let _ = self.disk.create(MARK);
                return Err(error);
            }
        }
        Ok((!self.left.is_empty()).then_some(self))
    }

    /// Gives the address that it has reached.
    fn verify(&self) -> Result<u64, Error> {
        let mut scan = Scan::new(&self.log, self.left.end)?
            .up_to_synced()
            .skip_to(self.left.start);
        while scan.position() < self.left.start + STEP_BYTES {
            match scan.next()? {
                Some(Scanned::Record(..)) => {}
                Some(Scanned::Damage(error)) => return Err(error),
                None => return Ok(self.left.end),
            }
        }
        Ok(scan.position())
    }
}

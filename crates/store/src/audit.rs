// SPDX-License-Identifier: MPL-2.0
//! Which part of the log a start verifies, and the verifying of the rest while the store is in use.
//!
//! A start that read all of a large log would take as long as the store is old. So it reads the latest segments, and
//! the others are read afterwards. Damage that is found then leaves a mark, which makes the next start read everything
//! and so be refused.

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

/// Where a start may begin to read. It replays what follows `checkpoint`, and a gap between segments must be found.
pub(crate) fn first_verified(segments: &[Range<u64>], checkpoint: u64) -> u64 {
    let latest = segments.last().map_or(0, |last| last.end.saturating_sub(VERIFIED_BYTES).min(checkpoint));
    let mut address = 0;
    for segment in segments {
        if segment.start != address || segment.end > latest {
            break;
        }
        address = segment.end;
    }
    address
}

/// The verifying of what a start has passed over.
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
    /// Verifies the next records, and gives what is left. This may run beside the writer.
    pub fn step(mut self) -> Result<Option<Audit>, Error> {
        // If the disk refuses the mark, the next audit finds the damage again.
        self.left.start = self.verify().inspect_err(|_| drop(self.disk.create(MARK)))?;
        Ok((!self.left.is_empty()).then_some(self))
    }

    /// Gives the address that it has reached.
    fn verify(&self) -> Result<u64, Error> {
        let mut scan = Scan::new(&self.log, self.left.end)?.up_to_synced().skip_to(self.left.start);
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

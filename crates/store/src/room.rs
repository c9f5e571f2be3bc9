// SPDX-License-Identifier: MPL-2.0
//! Freeing space on a full disk, where even a removal needs space for its log record.
//!
//! The store keeps a reserve file, which it shrinks to make room. Transactions that end a job may use half of it, and
//! those that remove keys three quarters. The rest is for [`Writer::collect_in_place`], which collects garbage by punching holes
//! in the log's files when there is no room for a copy.

use std::ops::Range;

use ferroflux_wire::proto::kvs::Op;
use ferroflux_wire::{Errno, Error};

use crate::catalog::Catalog;
use crate::collect::LiveBytes;
use crate::draft::{Commit, Undo};
use crate::log::{self, Appender, Log, RecordItem};
use crate::manifest::Manifest;
use crate::tree::Verbatim;
use crate::view::View;
use crate::{StoreTransaction, Versions, Writer, path};

/// The unit in which file systems allocate space.
const BLOCK_SIZE: u64 = if cfg!(test) { 64 } else { 4096 };
/// A shorter log has nothing worth freeing, and gets no reserve.
const SHORT_LOG: u64 = 1 << 16;
const RESERVE_SIZES: Range<u64> = 1 << 18..1 << 28;
/// The most for a store that is not durable. It is often on tmpfs, where the reserve takes memory.
const LARGEST_UNSYNCED_RESERVE: u64 = 1 << 24;

impl StoreTransaction {
    /// How many bytes of `reserve` this transaction must leave unused. `None` if it may not use the reserve at all.
    fn reserve_to_keep(&self, reserve: u64) -> Option<u64> {
        let frees = |op: &Op| matches!(op, Op::Unlink(key) | Op::Prune(key) if path::may_hold_much(key));
        if !self.cred.is_owner() {
            None
        } else if self.ops.iter().any(frees) {
            Some(reserve / 4)
        } else {
            self.ends_job.then_some(reserve / 2)
        }
    }
}

impl Writer {
    /// The size of a full reserve for a log of this size.
    fn reserve_for(&self, log_size: u64) -> u64 {
        let largest = if self.is_durable() {
            RESERVE_SIZES.end
        } else {
            LARGEST_UNSYNCED_RESERVE
        };
        if log_size < SHORT_LOG {
            0
        } else {
            (RESERVE_SIZES.start + log_size / 16).min(largest)
        }
    }

    /// Fits the reserve to the log and the record that is about to be written, if they have grown enough to matter.
    pub(crate) fn resize_reserve(&mut self) {
        let (disk, size) = (&self.appender.disk, self.appender.mark());
        if size < self.reserve_due {
            return;
        }
        self.reserve_due = size + SHORT_LOG.max(size / 16);
        let (held, wanted) = (disk.reserve(), self.reserve_for(size));
        if held != wanted && disk.set_reserve(wanted).is_err() && held < wanted / 2 {
            // Without any reserve, the next job to fill the disk could be neither canceled nor purged. So half of what
            // is free is taken now. If this fails too, it is tried again later.
            let _ = disk.set_reserve(wanted.min(held + disk.available().unwrap_or(0) / 2));
        }
    }

    /// Notes that a record of `size` bytes was not written.
    pub(crate) fn note_failed_write(&mut self, size: usize) {
        self.reserve_due = self.reserve_due.min(self.log_size() + SHORT_LOG);
        self.refused_size = size as u64;
    }

    /// Commits once more, each alone, those transactions that found no room and may use the reserve.
    pub(crate) fn retry_from_reserve(
        &mut self,
        transactions: &[StoreTransaction],
        results: &mut [Result<Commit, Error>],
    ) {
        let is_full = |result: &Result<Commit, Error>| result.as_ref().is_err_and(|error| error.errno == Errno::ENOSPC);
        // The shares are fractions of the reserve that was really allocated, which on a nearly full disk is less than
        // the wanted size.
        let whole = self
            .reserve_for(self.log_size())
            .min(self.largest_reserve.max(self.appender.disk.reserve()));
        self.largest_reserve = whole;
        for (transaction, result) in transactions.iter().zip(results) {
            let Some(kept) = transaction.reserve_to_keep(whole).filter(|_| is_full(result)) else {
                continue;
            };
            let alone = std::slice::from_ref(transaction);
            // The group may have failed only for the size of its other transactions.
            if transactions.len() > 1 {
                *result = self.commit_group(alone, Versions::Each).remove(0);
            }
            // Release just enough of the reserve for this record, which can touch a partial block at each end.
            let disk = &self.appender.disk;
            let left = disk
                .reserve()
                .checked_sub(self.refused_size + 2 * BLOCK_SIZE)
                .filter(|left| *left >= kept);
            if is_full(result) && left.is_some_and(|left| disk.set_reserve(left).is_ok()) {
                self.reserve_due = self.log_size() + self.refused_size + SHORT_LOG;
                *result = self.commit_group(alone, Versions::Each).remove(0);
            }
        }
    }

    /// Collects garbage in place. It frees the blocks that hold nothing else, and drops the blobs as a copy does.
    ///
    /// Earlier views can afterwards read only what is still referred to.
    pub fn collect_in_place(&mut self) -> Result<(), Error> {
        let disk = self.appender.disk.clone();
        self.reserve_due = u64::MAX;
        if disk.reserve() > 0 {
            disk.set_reserve(0)?;
        }
        let hollowed = self.restart_log().and_then(|()| self.punch_garbage());
        // The reserve is not refilled yet, since a copying collection may need that space.
        self.reserve_due = self.log_size() + SHORT_LOG;
        hollowed
    }

    /// Writes a record from which the whole state can be read, and makes it the first of the log.
    fn restart_log(&mut self) -> Result<(), Error> {
        self.spill(Undo::default())?;
        let (disk, start) = (self.appender.disk.clone(), self.log_size());
        let manifest = self.appender.log.manifest.starting_at(start);
        let namespaces = self.head.encode(&mut Verbatim)?;
        self.appender.add(RecordItem::Namespaces, &namespaces);
        self.flush()?;

        // The catalog must not outlive the blobs that it lists.
        self.catalog = Catalog::new(disk.clone(), manifest.catalog_name());
        self.checkpointed = 0;
        self.unhashed = self
            .head
            .namespaces()
            .map(|(_, namespace)| namespace.root.clone())
            .collect();
        let files = disk.list()?;
        for (name, _) in files
            .iter()
            .filter(|(name, _)| name.starts_with(&manifest.catalog_name()))
        {
            disk.remove(name)?;
        }
        self.adopt(manifest, &files)
    }

    fn adopt(&mut self, manifest: Manifest, files: &[(String, u64)]) -> Result<(), Error> {
        let disk = self.appender.disk.clone();
        let log = Log::open(&*disk, manifest, files)?;
        self.manifest_in_doubt = true;
        manifest.write(&*disk).map_err(log::unwritten)?;
        let head = View {
            namespaces: self.head.namespaces.clone(),
            ..View::new(log.clone())
        };
        let (appender, catalog) = (
            Appender::new(disk.clone(), log, self.log_size()),
            Catalog::new(disk, manifest.catalog_name()),
        );
        *self = Writer {
            checkpointed: manifest.start,
            ..Writer::new(self.options, head, appender, catalog)
        };
        Ok(())
    }

    fn punch_garbage(&mut self) -> Result<(), Error> {
        let log = &self.appender.log;
        let mut blocks = Blocks::new(log.spans()?, log.manifest.start);
        LiveBytes::of(&self.head, &mut |extent| {
            blocks.keep(extent.address..extent.address + u64::from(extent.length))
        })?;
        let punched = blocks.holes().try_for_each(|hole| log.punch(hole));
        punched.map_err(|error| {
            Error::from(error).context("the disk has no room for a copy, and cannot make holes in a file")
        })
    }
}

/// For each segment, its first address and which of its whole blocks before the start of the log are in use.
struct Blocks(Vec<(u64, Vec<bool>)>);

impl Blocks {
    fn new(segments: Vec<Range<u64>>, start: u64) -> Blocks {
        let count = |segment: &Range<u64>| segment.end.min(start).saturating_sub(segment.start) / BLOCK_SIZE;
        Blocks(
            segments
                .iter()
                .map(|segment| (segment.start, vec![false; count(segment) as usize]))
                .collect(),
        )
    }

    fn keep(&mut self, range: Range<u64>) {
        let segments = self.0.partition_point(|(base, _)| *base <= range.start);
        if let Some((base, used)) = self.0[..segments].last_mut() {
            let (first, end) = (
                (range.start - *base) / BLOCK_SIZE,
                (range.end - *base).div_ceil(BLOCK_SIZE),
            );
            for is_used in used.iter_mut().take(end as usize).skip(first as usize) {
                *is_used = true;
            }
        }
    }

    fn holes(&self) -> impl Iterator<Item = Range<u64>> {
        self.0.iter().flat_map(|(base, used)| {
            let mut end = *base;
            used.chunk_by(|a, b| a == b).filter_map(move |run| {
                let start = end;
                end += run.len() as u64 * BLOCK_SIZE;
                (!run[0]).then_some(start..end)
            })
        })
    }
}

// SPDX-License-Identifier: MPL-2.0
//! Getting room back on a disk that is full, where even that takes some.
//!
//! A durable store holds a reserve back. Only transactions that remove keys may draw on it, and the last of it is for
//! hollowing: a collection in place, which punches the garbage out of the log's files where there is no room for a copy.

use std::ops::Range;

use ferroflux_wire::proto::kvs::Op;
use ferroflux_wire::{Errno, Error};

use crate::catalog::Catalog;
use crate::collect::Tally;
use crate::draft::{Commit, Undo};
use crate::log::{self, Appender, Item, Log};
use crate::manifest::Manifest;
use crate::tree::Verbatim;
use crate::view::View;
use crate::{Transaction, Versions, Writer, path};

/// The unit in which file systems give room.
const BLOCK_SIZE: u64 = if cfg!(test) { 64 } else { 4096 };
/// A shorter log has nothing worth freeing, and gets no reserve.
const SHORT_LOG: u64 = 1 << 16;
const RESERVE_SIZES: Range<u64> = 1 << 18..1 << 28;

fn reserve_for(log_size: u64) -> u64 {
    if log_size < SHORT_LOG { 0 } else { (RESERVE_SIZES.start + log_size / 16).min(RESERVE_SIZES.end) }
}

impl Transaction {
    fn makes_room(&self) -> bool {
        let frees = |op: &Op| matches!(op, Op::Unlink(key) | Op::Prune(key) if path::may_hold_much(key));
        self.cred.is_owner() && self.ops.iter().any(frees)
    }
}

impl Writer {
    /// Fits the reserve to the log and the record that is about to be written, if they have grown enough to matter.
    pub(crate) fn tend_reserve(&mut self) {
        let (disk, size) = (&self.appender.disk, self.appender.mark());
        if size >= self.reserve_due && disk.is_durable() {
            self.reserve_due = size + SHORT_LOG.max(size / 16);
            if disk.reserve() != reserve_for(size) {
                // A disk that has no room for it is tried again later.
                let _ = disk.set_reserve(reserve_for(size));
            }
        }
    }

    /// Notes that a record of `size` bytes was not written.
    pub(crate) fn note_refusal(&mut self, size: usize) {
        self.reserve_due = self.reserve_due.min(self.log_size() + SHORT_LOG);
        self.refused_size = size as u64;
    }

    /// Commits once more, each from the reserve, those transactions that found no room and would make some.
    pub(crate) fn retry_removals(&mut self, transactions: &[Transaction], results: &mut [Result<Commit, Error>]) {
        for (transaction, result) in transactions.iter().zip(results) {
            if !(result.as_ref().is_err_and(|error| error.errno == Errno::ENOSPC) && transaction.makes_room()) {
                continue;
            }
            let alone = std::slice::from_ref(transaction);
            if transactions.len() > 1 {
                *result = self.commit_group(alone, Versions::Each).remove(0);
            }
            let (disk, kept) = (&self.appender.disk, reserve_for(self.log_size()) / 4);
            let left = disk.reserve().checked_sub(self.refused_size + 2 * BLOCK_SIZE).filter(|left| *left >= kept);
            if result.is_err() && left.is_some_and(|left| disk.set_reserve(left).is_ok()) {
                self.reserve_due = self.log_size() + self.refused_size + SHORT_LOG;
                *result = self.commit_group(alone, Versions::Each).remove(0);
            }
        }
    }

    /// Collects garbage in place. It frees the blocks that hold nothing else, and drops the blobs as a copy does.
    ///
    /// Earlier views can afterwards read only what is still referred to.
    pub fn hollow(&mut self) -> Result<(), Error> {
        let disk = self.appender.disk.clone();
        self.reserve_due = u64::MAX;
        if disk.reserve() > 0 {
            disk.set_reserve(0)?;
        }
        let hollowed = self.restart_log().and_then(|()| self.punch_garbage());
        // What is left of the reserve may make the room for a copy.
        self.reserve_due = self.log_size() + SHORT_LOG;
        hollowed
    }

    /// Writes a record from which the whole state can be read, and makes it the first of the log.
    fn restart_log(&mut self) -> Result<(), Error> {
        self.spill(Undo::default())?;
        let (disk, start) = (self.appender.disk.clone(), self.log_size());
        let manifest = self.appender.log.manifest.starting_at(start);
        let namespaces = self.head.encode(&mut Verbatim)?;
        self.appender.add(Item::Namespaces, &namespaces);
        self.flush()?;

        // The catalog must not outlive the blobs that it lists.
        (self.catalog, self.checkpointed) = (Catalog::new(disk.clone(), manifest.catalog_name()), 0);
        self.unhashed = self.head.namespaces().map(|(_, namespace)| namespace.root.clone()).collect();
        let files = disk.list()?;
        files
            .iter()
            .filter(|(name, _)| name.starts_with(&manifest.catalog_name()))
            .try_for_each(|(name, _)| disk.remove(name))?;
        self.adopt(manifest, &files)
    }

    fn adopt(&mut self, manifest: Manifest, files: &[(String, u64)]) -> Result<(), Error> {
        let disk = self.appender.disk.clone();
        let log = Log::open(&*disk, manifest, files)?;
        self.manifest_in_doubt = true;
        manifest.write(&*disk).map_err(log::unwritten)?;
        let head = View { namespaces: self.head.namespaces.clone(), ..View::new(log.clone()) };
        let (appender, catalog) =
            (Appender::new(disk.clone(), log, self.log_size()), Catalog::new(disk, manifest.catalog_name()));
        *self = Writer { checkpointed: manifest.start, ..Writer::new(self.options, head, appender, catalog) };
        Ok(())
    }

    fn punch_garbage(&mut self) -> Result<(), Error> {
        let log = &self.appender.log;
        let mut blocks = Blocks::new(log.spans()?, log.manifest.start);
        Tally::of(&self.head, &mut |extent| blocks.keep(extent.address..extent.address + u64::from(extent.length)))?;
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
        Blocks(segments.iter().map(|segment| (segment.start, vec![false; count(segment) as usize])).collect())
    }

    fn keep(&mut self, range: Range<u64>) {
        let segments = self.0.partition_point(|(base, _)| *base <= range.start);
        if let Some((base, used)) = self.0[..segments].last_mut() {
            let (first, end) = ((range.start - *base) / BLOCK_SIZE, (range.end - *base).div_ceil(BLOCK_SIZE));
            used.iter_mut().take(end as usize).skip(first as usize).for_each(|used| *used = true);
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

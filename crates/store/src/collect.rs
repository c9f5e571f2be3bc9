// SPDX-License-Identifier: MPL-2.0
//! Garbage collection: copies what the namespaces refer to into a new generation of the log, and removes the old.
//!
//! The bulk is copied from a snapshot while commits go on. Then the writer itself copies what is new since, which is
//! little, and switches. Blobs are not copied: those of the live tree come back when it is hashed again.

use ferroflux_wire::Error;
use ferroflux_wire::proto::kvs::Op;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::Writer;
use crate::catalog::Catalog;
use crate::log::{self, Appender, Extent, Log, RecordItem};
use crate::tree::{Encoder, NodeId, NodeLink, Nodes, Placer, Stored};
use crate::view::{Namespace, View};

/// The size of the records that are written.
const RECORD_SIZE: usize = if cfg!(test) { 1 << 12 } else { 1 << 22 };

/// A collection is worth its time at a start if it frees this many bytes, and a quarter of the log.
const WORTHWHILE_BYTES: u64 = 1 << 20;
/// Measuring the garbage reads every directory. In a log longer than this, a start does so only if the keys that were
/// removed could have held a quarter of it, at this many bytes each.
const MEASURED_BYTES: u64 = 1 << 26;
const REMOVAL_BYTES: u64 = 1 << 16;

/// A garbage collection that is under way. There may be only one at a time.
pub struct Collection {
    /// Kept alive so that no [`NodeId`] of a node in memory is reused while the copier remembers it.
    snapshot: View,
    copier: Copier,
}

impl Collection {
    /// Copies the snapshot. This takes long, and may run beside the writer.
    pub fn copy(mut self) -> Result<Collection, Error> {
        self.snapshot.encode(&mut self.copier)?;
        self.copier.appender.flush().map(|()| self)
    }
}

impl Writer {
    /// Collects garbage in one go.
    pub fn collect(&mut self) -> Result<(), Error> {
        let copied = self.start_collection().and_then(Collection::copy);
        self.finish_collection(copied)
    }

    /// Removes the namespaces that `is_leftover` picks, and then collects garbage if there is much. This is for the
    /// start of an instance, which must not depend on it: a failure is only a warning.
    pub fn clean_up_at_start(&mut self, is_leftover: impl Fn(&str) -> bool) {
        let leftovers = self.head.namespaces().filter(|(name, _)| is_leftover(name));
        let removed = self.apply(
            leftovers
                .map(|(name, _)| Op::RemoveNamespace(name.to_owned()))
                .collect(),
        );
        let tidied = removed.and_then(|_| {
            if self.is_worth_collecting()? {
                self.collect()
            } else {
                Ok(())
            }
        });
        if let Err(error) = tidied {
            self.warnings.push(error.context("cannot collect garbage"));
        }
    }

    /// Whether enough of the log is garbage for a collection to be worth its time.
    fn is_worth_collecting(&mut self) -> Result<bool, Error> {
        let (size, removed) = (
            self.log_size(),
            u64::from(self.catalog.removals.unsigned_abs()) * REMOVAL_BYTES,
        );
        if size < WORTHWHILE_BYTES || (size > MEASURED_BYTES && removed < size / 4) {
            return Ok(false);
        }
        self.catalog.removals = 0;
        Ok(size.saturating_sub(LiveBytes::of(&self.head, &mut |_| {})?) >= WORTHWHILE_BYTES.max(size / 4))
    }

    /// Begins a collection. Give the result of [`Collection::copy`] to [`Writer::finish_collection`].
    pub fn start_collection(&mut self) -> Result<Collection, Error> {
        self.repair_manifest()?;
        let (disk, manifest) = (self.appender.disk.clone(), self.appender.log.manifest);
        manifest.remove_other_generations(&*disk)?;
        let log = Log::open(&*disk, manifest.next_generation(), &[])?;
        let copier = Copier {
            from: self.head.nodes().clone(),
            appender: Appender::new(disk, log, 0),
            nodes: FxHashMap::default(),
            data: FxHashMap::default(),
            buffer: Vec::new(),
        };
        Ok(Collection {
            snapshot: self.head.clone(),
            copier,
        })
    }

    /// Switches to the copy, or removes it if it failed. After a switch, what was found in an earlier view may be read
    /// through that view, but must not be given to the writer.
    pub fn finish_collection(&mut self, copied: Result<Collection, Error>) -> Result<(), Error> {
        let switched = copied.and_then(|mut collection| self.switch(&mut collection.copier));
        let swept = self.repair_manifest().and_then(|()| {
            Ok(self
                .appender
                .log
                .manifest
                .remove_other_generations(&*self.appender.disk)?)
        });
        self.reserve_due = 0;
        self.resize_reserve();
        switched.and(swept)
    }

    fn switch(&mut self, copier: &mut Copier) -> Result<(), Error> {
        let namespaces = self.head.encode(copier)?;
        copier.appender.add(RecordItem::Namespaces, &namespaces);
        copier.appender.flush()?;
        let (disk, log, end) = (
            self.appender.disk.clone(),
            copier.appender.log.clone(),
            copier.appender.end(),
        );
        let mut head = View::new(log.clone());
        head.namespaces.extend(Namespace::unpack_all(&namespaces)?);
        let catalog = Catalog::new(disk.clone(), log.manifest.catalog_name());
        let mut next = Writer::new(
            self.options,
            head,
            Appender::new(disk.clone(), log.clone(), end),
            catalog,
        );
        next.checkpoint()?;
        // Replacing the manifest is the switch. If that reports a failure it may still have happened, while this writer
        // goes on with the old generation. The flag then makes it write the old manifest back.
        self.manifest_in_doubt = true;
        log.manifest.write(&*disk)?;
        *self = next;
        Ok(())
    }

    /// Makes sure that the manifest names this generation, since nothing written to another would be found again.
    pub(crate) fn repair_manifest(&mut self) -> Result<(), Error> {
        if self.manifest_in_doubt {
            self.appender
                .log
                .manifest
                .write(&*self.appender.disk)
                .map_err(log::unwritten)?;
            self.manifest_in_doubt = false;
        }
        Ok(())
    }
}

/// Copies each node and extent once, so that what was shared stays shared.
struct Copier {
    from: Nodes,
    appender: Appender,
    nodes: FxHashMap<NodeId, Stored>,
    /// The new address of each extent, by its old one.
    data: FxHashMap<u64, u64>,
    buffer: Vec<u8>,
}

impl Copier {
    fn flush_if_full(&mut self) -> Result<(), Error> {
        if self.appender.waiting() >= RECORD_SIZE {
            self.appender.flush()
        } else {
            Ok(())
        }
    }
}

impl Placer for Copier {
    fn place_node(&mut self, link: &NodeLink, scratch: &mut Vec<u8>) -> Result<Stored, Error> {
        if let Some(stored) = self.nodes.get(&link.id()) {
            return Ok(*stored);
        }
        let (node, start) = (self.from.load(link)?, scratch.len());
        let depth = Encoder {
            placer: self,
            out: scratch,
        }
        .node(&node)?;
        let stored = Stored {
            extent: self.appender.add_data(&scratch[start..]),
            depth,
        };
        scratch.truncate(start);
        self.nodes.insert(link.id(), stored);
        self.flush_if_full().map(|()| stored)
    }

    fn place_data(&mut self, extent: Extent) -> Result<Extent, Error> {
        if let Some(&address) = self.data.get(&extent.address) {
            return Ok(Extent { address, ..extent });
        }
        self.buffer.clear();
        self.from.log.read(extent, &mut self.buffer)?;
        let copy = self.appender.add_data(&self.buffer);
        self.data.insert(extent.address, copy.address);
        self.flush_if_full().map(|()| copy)
    }
}

/// Measures the bytes that a [`Copier`] would copy.
pub(crate) struct LiveBytes<'a> {
    nodes: &'a Nodes,
    seen: FxHashSet<NodeId>,
    visit: &'a mut dyn FnMut(Extent),
    bytes: u64,
}

impl LiveBytes<'_> {
    /// Gives the number of bytes that a view refers to, and calls `visit` for each extent of the log among them.
    pub fn of(view: &View, visit: &mut dyn FnMut(Extent)) -> Result<u64, Error> {
        let mut counter = LiveBytes {
            nodes: view.nodes(),
            seen: FxHashSet::default(),
            visit,
            bytes: 0,
        };
        view.encode(&mut counter).map(|_| counter.bytes)
    }
}

impl Placer for LiveBytes<'_> {
    fn place_node(&mut self, link: &NodeLink, scratch: &mut Vec<u8>) -> Result<Stored, Error> {
        if self.seen.insert(link.id()) {
            if let NodeLink::Stored(stored) = link {
                (self.visit)(stored.extent);
            }
            let (node, start) = (self.nodes.load(link)?, scratch.len());
            Encoder {
                placer: self,
                out: scratch,
            }
            .node(&node)?;
            self.bytes += scratch.drain(start..).len() as u64;
        }
        // Only the length of an encoding counts here, and any extent takes about as many bytes as this one.
        Ok(Stored {
            extent: Extent {
                address: self.bytes,
                length: 0,
                checksum: 0,
            },
            depth: 0,
        })
    }

    fn place_data(&mut self, extent: Extent) -> Result<Extent, Error> {
        if self.seen.insert(NodeId::Stored(extent.address)) {
            (self.visit)(extent);
            self.bytes += u64::from(extent.length);
        }
        Ok(extent)
    }
}

// SPDX-License-Identifier: MPL-2.0
//! Puts the bytes of values, and the nodes that are in memory, into the next record of the log.

use std::sync::Arc;

use bytes::Bytes;
use ferroflux_wire::Error;
use ferroflux_wire::proto::content::Blobref;
use ferroflux_wire::proto::kvs;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::log::Appender;
use crate::tree::{Encoder, NodeId, NodeLink, Placer, Stored, ValueContent, ValuePart};

/// flux-core keeps a value in its directory if it takes at most 72 characters of base64.
const INLINE_SIZE: usize = 54;

/// The most bytes in a part. Each part has one checksum, so a read always fetches whole parts.
const PART_SIZE: usize = if cfg!(test) { 100 } else { 1 << 16 };

/// How many bytes of shared pieces are remembered.
const SHARED_SIZE: usize = 1 << 21;

/// The parts of one write. None is a run.
pub(crate) type Parts = SmallVec<[ValuePart; 4]>;

/// Adds the bytes of one write to the log, however short they are.
pub(crate) fn store(appender: &mut Appender, bytes: &[u8]) -> Parts {
    let mut parts = Parts::new();
    if bytes.is_empty() {
        push(&mut parts, ValueContent::Stored(appender.add_data(bytes)));
    }
    for chunk in bytes.chunks(PART_SIZE) {
        push(&mut parts, ValueContent::Stored(appender.add_data(chunk)));
    }
    parts
}

fn push(parts: &mut Parts, content: ValueContent) {
    parts.push(ValuePart::Bytes {
        begins_write: parts.is_empty(),
        content,
    });
}

/// The shared pieces that were written lately, such as the environments of jobs.
#[derive(Default)]
pub(crate) struct SharedPieces {
    /// By checksum: the bytes, and their parts.
    known: FxHashMap<u32, (Bytes, Parts)>,
    size: usize,
}

impl SharedPieces {
    /// Adds a value to the log. A short value is kept inline instead, and a shared piece that was written recently is
    /// reused.
    pub fn stage(&mut self, appender: &mut Appender, value: &kvs::Value) -> Parts {
        let mut parts = Parts::new();
        if value.size() <= INLINE_SIZE {
            push(&mut parts, ValueContent::Inline((*value.to_bytes()).into()));
            return parts;
        }
        for piece in value.0.iter().filter(|piece| !piece.bytes.is_empty()) {
            let is_shared = piece.shared && (INLINE_SIZE..SHARED_SIZE).contains(&piece.bytes.len());
            let stored = if is_shared {
                self.share(appender, &piece.bytes)
            } else {
                store(appender, &piece.bytes)
            };
            for part in stored {
                if let ValuePart::Bytes { content, .. } = part {
                    push(&mut parts, content);
                }
            }
        }
        parts
    }

    /// Forgets the pieces from an address on, which were never written.
    pub fn forget_from(&mut self, address: u64) {
        let is_written = |part: &ValuePart| matches!(part, ValuePart::Bytes { content: ValueContent::Stored(extent), .. } if extent.address < address);
        self.known.retain(|_, (_, parts)| parts.iter().all(is_written));
    }

    fn share(&mut self, appender: &mut Appender, bytes: &[u8]) -> Parts {
        let checksum = crc32fast::hash(bytes);
        if let Some((_, parts)) = self.known.get(&checksum).filter(|(known, _)| known == bytes) {
            return parts.clone();
        }
        let (parts, cost) = (store(appender, bytes), bytes.len() + size_of::<(Bytes, Parts)>());
        if self.size + cost > SHARED_SIZE {
            *self = SharedPieces::default();
        }
        self.size += cost;
        // A copy, since the piece may be a slice of a large message.
        self.known
            .insert(checksum, (Bytes::copy_from_slice(bytes), parts.clone()));
        parts
    }
}

/// Writes the nodes that are only in memory, each once.
pub(crate) struct Spill<'a> {
    appender: &'a mut Appender,
    placed: FxHashMap<NodeId, Stored>,
    /// The new address of each node whose digest is known.
    pub digests: Vec<(u64, Blobref)>,
}

impl<'a> Spill<'a> {
    pub fn new(appender: &'a mut Appender) -> Spill<'a> {
        Spill {
            appender,
            placed: FxHashMap::default(),
            digests: Vec::new(),
        }
    }
}

impl Placer for Spill<'_> {
    fn place_node(&mut self, link: &NodeLink, scratch: &mut Vec<u8>) -> Result<Stored, Error> {
        let node = match link {
            NodeLink::Stored(stored) => return Ok(*stored),
            NodeLink::Memory(node) => node,
        };
        let is_shared = Arc::strong_count(node) > 1;
        if is_shared && let Some(stored) = self.placed.get(&link.id()) {
            return Ok(*stored);
        }
        let start = scratch.len();
        let depth = Encoder {
            placer: self,
            out: scratch,
        }
        .node(node)?;
        let stored = Stored {
            extent: self.appender.add_data(&scratch[start..]),
            depth,
        };
        scratch.truncate(start);
        if is_shared {
            self.placed.insert(link.id(), stored);
        }
        self.digests
            .extend(node.digest.get().map(|digest| (stored.extent.address, *digest)));
        Ok(stored)
    }
}

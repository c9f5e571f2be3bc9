// SPDX-License-Identifier: MPL-2.0
//! A value: a list of parts whose bytes stay in the log.
//!
//! Parts are gathered into runs, and runs into longer runs, so an append or a read at an offset costs the logarithm
//! of their number. The value remembers where each write to it began: those are the blobs of its `valref` (RFC 11).

use std::sync::Arc;

use ferroflux_wire::Error;

use super::nodes::misplaced;
use super::{NodeKind, NodeLink, Nodes};
use crate::log::Extent;

/// This many parts of one level are gathered into a run of the next.
const RUN_LENGTH: usize = if cfg!(test) { 3 } else { 16 };

/// A value. Its bytes are read through the [`crate::View`] that it was found in.
#[derive(Clone, Debug, Default)]
pub struct StoredValue(pub(crate) Arc<[ValuePart]>);

#[derive(Clone, Debug)]
pub(crate) enum ValuePart {
    Bytes { begins_write: bool, content: ValueContent },
    Run { link: NodeLink, size: u64, level: u8 },
}

#[derive(Clone, Debug)]
pub(crate) enum ValueContent {
    /// So few bytes that they are kept in the directory.
    Inline(Arc<[u8]>),
    Stored(Extent),
}

impl ValueContent {
    pub fn size(&self) -> u64 {
        match self {
            ValueContent::Inline(bytes) => bytes.len() as u64,
            ValueContent::Stored(extent) => extent.length.into(),
        }
    }

    /// Adds the bytes to `out`.
    pub fn read(&self, nodes: &Nodes, out: &mut Vec<u8>) -> Result<(), Error> {
        match self {
            ValueContent::Inline(bytes) => out.extend_from_slice(bytes),
            ValueContent::Stored(extent) => nodes.log.read(*extent, out)?,
        }
        Ok(())
    }
}

impl ValuePart {
    fn size(&self) -> u64 {
        match self {
            ValuePart::Bytes { content, .. } => content.size(),
            ValuePart::Run { size, .. } => *size,
        }
    }

    fn level(&self) -> u8 {
        if let ValuePart::Run { level, .. } = self {
            *level
        } else {
            0
        }
    }
}

impl StoredValue {
    /// The number of bytes.
    pub fn size(&self) -> u64 {
        self.0.iter().map(ValuePart::size).sum()
    }

    /// The bytes, if the value is one short write: a `val` in a tree object.
    pub(crate) fn as_inline(&self) -> Option<&[u8]> {
        if let [
            ValuePart::Bytes {
                content: ValueContent::Inline(bytes),
                ..
            },
        ] = &*self.0
        {
            Some(bytes)
        } else {
            None
        }
    }

    /// This value with more parts, none of which is a run.
    pub(crate) fn extended(&self, more: &[ValuePart]) -> StoredValue {
        if self.0.len() + more.len() < RUN_LENGTH {
            return StoredValue(self.0.iter().chain(more).cloned().collect());
        }
        let mut parts = self.0.to_vec();
        for part in more {
            parts.push(part.clone());
            while let Some(start) = parts.len().checked_sub(RUN_LENGTH)
                && parts[start].level() == parts[parts.len() - 1].level()
            {
                let level = parts[start].level() + 1;
                let run = StoredValue(parts.drain(start..).collect());
                parts.push(ValuePart::Run {
                    size: run.size(),
                    link: NodeLink::new(NodeKind::Run(run)),
                    level,
                });
            }
        }
        StoredValue(parts.into())
    }

    /// The pieces of the value, from the one that holds `offset`.
    pub(crate) fn pieces<'a>(&self, offset: u64, nodes: &'a Nodes) -> Pieces<'a> {
        Pieces {
            nodes,
            current: (self.clone(), 0),
            above: Vec::new(),
            position: 0,
            from: offset,
        }
    }

    /// At most `limit` bytes from `offset`.
    pub(crate) fn read(&self, offset: u64, limit: u64, nodes: &Nodes) -> Result<Vec<u8>, Error> {
        let wanted = self.size().saturating_sub(offset).min(limit) as usize;
        let (mut out, mut pieces) = (Vec::with_capacity(wanted), self.pieces(offset, nodes));
        while out.len() < wanted
            && let Some(piece) = pieces.next().transpose()?
        {
            piece.content.read(nodes, &mut out)?;
            out.drain(..offset.saturating_sub(piece.start) as usize);
        }
        out.truncate(wanted);
        Ok(out)
    }

    /// The bytes from `offset` to where the next write that is not empty begins.
    pub(crate) fn read_write(&self, offset: u64, nodes: &Nodes) -> Result<Vec<u8>, Error> {
        for piece in self.pieces(offset, nodes) {
            let piece = piece?;
            if piece.begins_write && piece.start > offset {
                return self.read(offset, piece.start - offset, nodes);
            }
        }
        self.read(offset, u64::MAX, nodes)
    }
}

/// A part that is not a run, and its place in the value.
pub(crate) struct Piece {
    pub start: u64,
    pub begins_write: bool,
    pub content: ValueContent,
}

pub(crate) struct Pieces<'a> {
    nodes: &'a Nodes,
    /// A list of parts, and the index of the next.
    current: (StoredValue, usize),
    above: Vec<(StoredValue, usize)>,
    position: u64,
    from: u64,
}

impl Pieces<'_> {
    fn advance(&mut self) -> Result<Option<Piece>, Error> {
        loop {
            let Some(part) = self.current.0.0.get(self.current.1) else {
                let Some(above) = self.above.pop() else { return Ok(None) };
                self.current = above;
                continue;
            };
            self.current.1 += 1;
            let (start, end) = (self.position, self.position + part.size());
            match part {
                _ if start < self.from && end <= self.from => self.position = end,
                ValuePart::Bytes { begins_write, content } => {
                    self.position = end;
                    return Ok(Some(Piece {
                        start,
                        begins_write: *begins_write,
                        content: content.clone(),
                    }));
                }
                ValuePart::Run { link, .. } => {
                    let NodeKind::Run(run) = &self.nodes.load(link)?.kind else {
                        return Err(misplaced());
                    };
                    self.above.push(std::mem::replace(&mut self.current, (run.clone(), 0)));
                }
            }
        }
    }
}

impl Iterator for Pieces<'_> {
    type Item = Result<Piece, Error>;

    fn next(&mut self) -> Option<Self::Item> {
        self.advance().transpose()
    }
}

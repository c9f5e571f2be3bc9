// SPDX-License-Identifier: MPL-2.0
//! The binary form of nodes and entries. It is part of the store's format.
//!
//! An encoded node can refer only to addresses in the log, so children are written before their parents.

use std::sync::Arc;

use ferroflux_wire::Error;
use ferroflux_wire::binary::{Malformed, Pack, Unpacker};
use ferroflux_wire::proto::kvs::Symlink;

use super::{Directory, FANOUT, NodeKind, NodeLink, Stored, StoredValue, TreeEntry, TreeNode, ValueContent, ValuePart};
use crate::log::{self, Extent};

const LEAF: u8 = 0;
const BRANCH: u8 = 1;
const RUN: u8 = 2;

const VALUE: u8 = 0;
const DIRECTORY: u8 = 1;
const SYMLINK: u8 = 2;
const NAMESPACE_SYMLINK: u8 = 3;

const INLINE_PART: u8 = 0;
const STORED_PART: u8 = 2;
const RUN_PART: u8 = 4;
const BEGINS_WRITE: u8 = 1;

/// Gives the log address of each node and extent that an encoding refers to, writing it first if necessary.
pub(crate) trait Placer {
    /// The implementation may append to `scratch`, but must restore its length.
    fn place_node(&mut self, link: &NodeLink, scratch: &mut Vec<u8>) -> Result<Stored, Error>;

    fn place_data(&mut self, extent: Extent) -> Result<Extent, Error> {
        Ok(extent)
    }
}

/// A [`Placer`] that writes nothing, for trees that are entirely in the log already.
pub(crate) struct Verbatim;

impl Placer for Verbatim {
    fn place_node(&mut self, link: &NodeLink, _: &mut Vec<u8>) -> Result<Stored, Error> {
        match link {
            NodeLink::Stored(stored) => Ok(*stored),
            NodeLink::Memory(_) => Err(log::damaged("a node was not written before its parent")),
        }
    }
}

pub(crate) struct Encoder<'a> {
    pub placer: &'a mut dyn Placer,
    pub out: &'a mut Vec<u8>,
}

impl Encoder<'_> {
    /// Writes a node, and gives its depth.
    pub fn node(&mut self, node: &TreeNode) -> Result<u8, Error> {
        match &node.kind {
            NodeKind::Leaf(entries) => {
                self.out.push(LEAF);
                self.out.pack_count(entries.len());
                for (name, entry) in entries {
                    self.out.pack_text(name);
                    self.entry(entry)?;
                }
            }
            NodeKind::Branch(buckets) => {
                self.out.push(BRANCH);
                for bucket in buckets.iter() {
                    self.directory(bucket)?;
                }
            }
            NodeKind::Run(run) => {
                self.out.push(RUN);
                self.parts(&run.0)?;
            }
        }
        Ok(node.depth())
    }

    pub fn entry(&mut self, entry: &TreeEntry) -> Result<(), Error> {
        match entry {
            TreeEntry::Value(value) => {
                self.out.push(VALUE);
                self.parts(&value.0)
            }
            TreeEntry::Directory(directory) => {
                self.out.push(DIRECTORY);
                self.directory(directory)
            }
            TreeEntry::Symlink(link) => {
                self.out.push(if link.namespace.is_some() {
                    NAMESPACE_SYMLINK
                } else {
                    SYMLINK
                });
                if let Some(namespace) = &link.namespace {
                    self.out.pack_text(namespace);
                }
                self.out.pack_text(&link.target);
                Ok(())
            }
        }
    }

    pub fn directory(&mut self, directory: &Directory) -> Result<(), Error> {
        self.out.pack_count(directory.length);
        directory.link.as_ref().map_or(Ok(()), |link| self.link(link))
    }

    pub fn parts(&mut self, parts: &[ValuePart]) -> Result<(), Error> {
        self.out.pack_count(parts.len());
        for part in parts {
            match part {
                ValuePart::Bytes {
                    begins_write,
                    content: ValueContent::Inline(bytes),
                } => {
                    self.out.push(INLINE_PART | u8::from(*begins_write));
                    self.out.pack_bytes(bytes);
                }
                ValuePart::Bytes {
                    begins_write,
                    content: ValueContent::Stored(extent),
                } => {
                    self.out.push(STORED_PART | u8::from(*begins_write));
                    self.placer.place_data(*extent)?.pack(self.out);
                }
                ValuePart::Run { link, size, level } => {
                    self.out.extend_from_slice(&[RUN_PART, *level]);
                    self.out.pack_number(*size);
                    self.link(link)?;
                }
            }
        }
        Ok(())
    }

    fn link(&mut self, link: &NodeLink) -> Result<(), Error> {
        let Stored { extent, depth } = self.placer.place_node(link, self.out)?;
        extent.pack(self.out);
        self.out.push(depth);
        Ok(())
    }
}

impl NodeKind {
    pub(super) fn unpack(bytes: &[u8]) -> Result<NodeKind, Malformed> {
        let mut input = Unpacker::new(bytes);
        let kind = match input.byte()? {
            LEAF => NodeKind::Leaf(list(&mut input, |input| {
                Ok((input.text()?.into(), TreeEntry::unpack(input)?))
            })?),
            BRANCH => {
                let mut buckets = Box::<[Directory; FANOUT]>::default();
                for bucket in buckets.iter_mut() {
                    *bucket = Directory::unpack(&mut input)?;
                }
                NodeKind::Branch(buckets)
            }
            RUN => NodeKind::Run(StoredValue::unpack(&mut input)?),
            _ => return Err(Malformed),
        };
        input.finish().map(|()| kind)
    }
}

impl TreeEntry {
    pub(crate) fn unpack(input: &mut Unpacker) -> Result<TreeEntry, Malformed> {
        Ok(match input.byte()? {
            VALUE => TreeEntry::Value(StoredValue::unpack(input)?),
            DIRECTORY => TreeEntry::Directory(Directory::unpack(input)?),
            kind @ (SYMLINK | NAMESPACE_SYMLINK) => {
                let namespace = (kind == NAMESPACE_SYMLINK)
                    .then(|| input.text())
                    .transpose()?
                    .map(str::to_owned);
                TreeEntry::Symlink(Arc::new(Symlink {
                    namespace,
                    target: input.text()?.to_owned(),
                }))
            }
            _ => return Err(Malformed),
        })
    }
}

impl Directory {
    pub(crate) fn unpack(input: &mut Unpacker) -> Result<Directory, Malformed> {
        let length = input.number()?;
        Ok(Directory {
            link: (length > 0).then(|| NodeLink::unpack(input)).transpose()?,
            length,
        })
    }
}

impl StoredValue {
    pub(crate) fn unpack(input: &mut Unpacker) -> Result<StoredValue, Malformed> {
        // Most values have one part, which is worth an allocation less.
        if input.rest().first() == Some(&1) {
            input.byte()?;
            return Ok(StoredValue([ValuePart::unpack(input)?].into()));
        }
        list(input, ValuePart::unpack).map(|parts| StoredValue(parts.into()))
    }
}

impl ValuePart {
    fn unpack(input: &mut Unpacker) -> Result<ValuePart, Malformed> {
        let kind = input.byte()?;
        let content = match kind & !BEGINS_WRITE {
            INLINE_PART => ValueContent::Inline(input.bytes()?.into()),
            STORED_PART => ValueContent::Stored(Extent::unpack(input)?),
            RUN_PART => {
                return Ok(ValuePart::Run {
                    level: input.byte()?,
                    size: input.number()?,
                    link: NodeLink::unpack(input)?,
                });
            }
            _ => return Err(Malformed),
        };
        Ok(ValuePart::Bytes {
            begins_write: kind & BEGINS_WRITE != 0,
            content,
        })
    }
}

impl NodeLink {
    fn unpack(input: &mut Unpacker) -> Result<NodeLink, Malformed> {
        Ok(NodeLink::Stored(Stored {
            extent: Extent::unpack(input)?,
            depth: input.byte()?,
        }))
    }
}

/// Like [`Unpacker::list`], with one allocation: these bytes have passed their checksum.
fn list<T>(input: &mut Unpacker, item: impl Fn(&mut Unpacker) -> Result<T, Malformed>) -> Result<Vec<T>, Malformed> {
    let count: usize = input.number()?;
    let mut items = Vec::with_capacity(count.min(input.rest().len()));
    for _ in 0..count {
        items.push(item(input)?);
    }
    Ok(items)
}

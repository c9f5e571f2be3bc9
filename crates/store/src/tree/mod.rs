// SPDX-License-Identifier: MPL-2.0
//! The copy-on-write tree of keys.
//!
//! A node is in memory from when it is changed until the next spill writes it to the log, and after that is read back
//! on demand. A clone of any part of the tree is a snapshot of it.

mod codec;
mod directory;
mod nodes;
mod value;

use std::sync::{Arc, OnceLock};

pub(crate) use codec::{Encoder, Placer, Verbatim};
pub use directory::Directory;
pub(crate) use directory::{FANOUT, bucket_of, can_split};
use ferroflux_wire::proto::content::Blobref;
use ferroflux_wire::proto::kvs::{EntryKind, Symlink};
pub(crate) use nodes::{Nodes, misplaced};
use smol_str::SmolStr;
pub use value::StoredValue;
pub(crate) use value::{ValueContent, ValuePart};

use crate::log::Extent;

/// The target of a name in a directory.
#[derive(Clone, Debug)]
pub enum TreeEntry {
    /// A value.
    Value(StoredValue),
    /// A directory.
    Directory(Directory),
    /// A symbolic link.
    Symlink(Arc<Symlink>),
}

impl TreeEntry {
    /// Which of the three it is.
    pub fn kind(&self) -> EntryKind {
        match self {
            TreeEntry::Value(_) => EntryKind::Value,
            TreeEntry::Directory(_) => EntryKind::Directory,
            TreeEntry::Symlink(link) => EntryKind::Symlink(Symlink::clone(link)),
        }
    }

    /// The number of names in the longest key below it.
    pub(crate) fn depth(&self) -> u8 {
        if let TreeEntry::Directory(directory) = self {
            directory.depth()
        } else {
            0
        }
    }
}

/// A reference to a node, in memory or in the log.
#[derive(Clone, Debug)]
pub(crate) enum NodeLink {
    Memory(Arc<TreeNode>),
    Stored(Stored),
}

/// A node in the log.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Stored {
    pub extent: Extent,
    /// See [`TreeEntry::depth`].
    pub depth: u8,
}

/// The identity of a node. That of a node in memory is its address, so it is unique only while a link to the node is
/// held.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum NodeId {
    Memory(usize),
    Stored(u64),
}

impl NodeLink {
    fn new(kind: NodeKind) -> NodeLink {
        NodeLink::Memory(Arc::new(TreeNode::new(kind)))
    }

    pub fn id(&self) -> NodeId {
        match self {
            NodeLink::Memory(node) => NodeId::Memory(Arc::as_ptr(node).addr()),
            NodeLink::Stored(stored) => NodeId::Stored(stored.extent.address),
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct TreeNode {
    pub kind: NodeKind,
    /// The address of its tree object, once that is in the content store.
    pub digest: OnceLock<Blobref>,
    depth: OnceLock<u8>,
}

#[derive(Clone, Debug)]
pub(crate) enum NodeKind {
    /// A few entries of a directory, sorted by name.
    Leaf(Vec<(SmolStr, TreeEntry)>),
    /// The entries of a directory, divided by the hashes of their names.
    Branch(Box<[Directory; FANOUT]>),
    /// Consecutive parts of a long value.
    Run(StoredValue),
}

impl TreeNode {
    fn new(kind: NodeKind) -> TreeNode {
        TreeNode {
            kind,
            digest: OnceLock::new(),
            depth: OnceLock::new(),
        }
    }

    fn depth(&self) -> u8 {
        *self.depth.get_or_init(|| match &self.kind {
            NodeKind::Leaf(entries) => entries
                .iter()
                .map(|(_, entry)| entry.depth().saturating_add(1))
                .max()
                .unwrap_or(0),
            NodeKind::Branch(buckets) => buckets.iter().map(Directory::depth).max().unwrap_or(0),
            NodeKind::Run(_) => 0,
        })
    }
}

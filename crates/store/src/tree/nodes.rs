// SPDX-License-Identifier: MPL-2.0
//! Reads nodes back from the log, and keeps the few that were read last.

use std::cell::RefCell;
use std::mem;
use std::sync::{Arc, OnceLock};

use ferroflux_wire::Error;
use rustc_hash::FxHashMap;

use super::{NodeKind, NodeLink, Stored, TreeNode};
use crate::log::{self, Log};

/// The cache holds between this many nodes and twice as many. It can be small, since the kernel's page cache has the
/// rest.
const CACHED_NODES: usize = 256;

/// A reader of one generation of the log. A clone has a cache of its own.
pub(crate) struct Nodes {
    pub log: Arc<Log>,
    cache: RefCell<NodeCache>,
}

#[derive(Default)]
struct NodeCache {
    recent: FxHashMap<u64, Arc<TreeNode>>,
    older: FxHashMap<u64, Arc<TreeNode>>,
}

impl Nodes {
    pub fn new(log: Arc<Log>) -> Nodes {
        Nodes {
            log,
            cache: RefCell::default(),
        }
    }

    pub fn load(&self, link: &NodeLink) -> Result<Arc<TreeNode>, Error> {
        let stored = match link {
            NodeLink::Memory(node) => return Ok(node.clone()),
            NodeLink::Stored(stored) => stored,
        };
        let (cache, address) = (&mut *self.cache.borrow_mut(), stored.extent.address);
        if let Some(node) = cache.recent.get(&address) {
            return Ok(node.clone());
        }
        let node = cache
            .older
            .remove(&address)
            .map_or_else(|| self.read(stored).map(Arc::new), Ok)?;
        if cache.recent.len() == CACHED_NODES {
            mem::swap(&mut cache.recent, &mut cache.older);
            cache.recent.clear();
        }
        cache.recent.insert(address, node.clone());
        Ok(node)
    }

    /// Gives a node that can be changed: reads it into memory if it is stored, and copies it if it is shared.
    pub fn edit<'a>(&self, link: &'a mut NodeLink) -> Result<&'a mut NodeKind, Error> {
        match link {
            NodeLink::Memory(node) => {
                let node = Arc::make_mut(node);
                node.digest = OnceLock::new();
                node.depth = OnceLock::new();
                Ok(&mut node.kind)
            }
            NodeLink::Stored(stored) => {
                *link = NodeLink::Memory(Arc::new(self.read(stored)?));
                self.edit(link)
            }
        }
    }

    fn read(&self, stored: &Stored) -> Result<TreeNode, Error> {
        let mut bytes = Vec::new();
        self.log.read(stored.extent, &mut bytes)?;
        NodeKind::unpack(&bytes)
            .map(TreeNode::new)
            .map_err(|cause| self.log.damaged(stored.extent.address, cause))
    }
}

impl Clone for Nodes {
    fn clone(&self) -> Nodes {
        Nodes::new(self.log.clone())
    }
}

/// The error for part of a value that is found in a directory, or the reverse.
pub(crate) fn misplaced() -> Error {
    log::damaged("a node is of the wrong kind")
}

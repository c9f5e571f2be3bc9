// SPDX-License-Identifier: MPL-2.0
//! A directory: a trie over the hashes of its names, with small sorted leaves.
//!
//! A change copies one leaf and the branches above it, whatever the size of the directory. The branches divide names
//! as the buckets of an `hdir` do (RFC 11), so that hashing after a change is as local as the change.

use std::mem;

use ferroflux_wire::Error;
use smol_str::SmolStr;

use super::nodes::misplaced;
use super::{NodeKind, NodeLink, Nodes, TreeEntry};

/// The number of buckets in a branch.
pub(crate) const FANOUT: usize = 16;

/// A leaf with more entries than this is split, and a branch with half as many becomes a leaf again.
const LEAF_SIZE: usize = if cfg!(test) { 4 } else { 32 };

/// The bucket of a name in a branch that has `level` others above it.
pub(crate) fn bucket_of(name: &str, level: u32) -> usize {
    cityhasher::hash::<u32>(name).unbounded_shr(level * FANOUT.ilog2()) as usize % FANOUT
}

/// Whether any of the hash is left to divide names by at this level.
pub(crate) fn can_split(level: u32) -> bool {
    level * FANOUT.ilog2() < u32::BITS
}

/// Changes an entry in place, makes it or removes it.
pub(crate) type Change<'a> = &'a mut dyn FnMut(&mut Option<TreeEntry>) -> Result<(), Error>;

/// A directory, or one bucket of it.
#[derive(Clone, Debug, Default)]
pub struct Directory {
    /// Absent when it is empty.
    pub(crate) link: Option<NodeLink>,
    pub(crate) length: usize,
}

impl Directory {
    /// Builds one from entries that are sorted by name.
    pub(crate) fn from_sorted(entries: Vec<(SmolStr, TreeEntry)>, level: u32) -> Directory {
        let length = entries.len();
        let kind = if length > LEAF_SIZE && can_split(level) {
            NodeKind::Branch(Box::new(Directory::split(entries, level)))
        } else {
            NodeKind::Leaf(entries)
        };
        Directory {
            link: (length > 0).then(|| NodeLink::new(kind)),
            length,
        }
    }

    /// Divides sorted entries among the buckets of a branch.
    pub(crate) fn split(entries: Vec<(SmolStr, TreeEntry)>, level: u32) -> [Directory; FANOUT] {
        let mut buckets: [Vec<_>; FANOUT] = Default::default();
        for entry in entries {
            buckets[bucket_of(&entry.0, level)].push(entry);
        }
        buckets.map(|bucket| Directory::from_sorted(bucket, level + 1))
    }

    pub(crate) fn depth(&self) -> u8 {
        match &self.link {
            None => 0,
            Some(NodeLink::Memory(node)) => node.depth(),
            Some(NodeLink::Stored(stored)) => stored.depth,
        }
    }

    pub(crate) fn get(&self, name: &str, nodes: &Nodes) -> Result<Option<TreeEntry>, Error> {
        self.get_at(name, 0, nodes)
    }

    fn get_at(&self, name: &str, level: u32, nodes: &Nodes) -> Result<Option<TreeEntry>, Error> {
        let Some(link) = &self.link else { return Ok(None) };
        match &nodes.load(link)?.kind {
            NodeKind::Leaf(entries) => Ok(search(entries, name).ok().map(|index| entries[index].1.clone())),
            NodeKind::Branch(buckets) => buckets[bucket_of(name, level)].get_at(name, level + 1, nodes),
            NodeKind::Run(_) => Err(misplaced()),
        }
    }

    /// Every entry, sorted by name.
    pub(crate) fn entries(&self, nodes: &Nodes) -> Result<Vec<(SmolStr, TreeEntry)>, Error> {
        let (entries, lost) = self.readable_entries(nodes);
        lost.map_or(Ok(entries), Err)
    }

    /// The entries that can be read, sorted by name, and why the others cannot.
    pub(crate) fn readable_entries(&self, nodes: &Nodes) -> (Vec<(SmolStr, TreeEntry)>, Option<Error>) {
        let (mut entries, mut lost) = (Vec::with_capacity(self.length), None);
        let mut links: Vec<NodeLink> = self.link.iter().cloned().collect();
        while let Some(link) = links.pop() {
            match nodes.load(&link).as_ref().map(|node| &node.kind) {
                Ok(NodeKind::Leaf(leaf)) => entries.extend_from_slice(leaf),
                Ok(NodeKind::Branch(buckets)) => links.extend(buckets.iter().filter_map(|bucket| bucket.link.clone())),
                Ok(NodeKind::Run(_)) => lost = Some(misplaced()),
                Err(error) => lost = Some(error.clone()),
            }
        }
        entries.sort_unstable_by(|a, b| a.0.cmp(&b.0));
        (entries, lost)
    }

    /// Runs `change` on the entry of a name. After an error the directory must be thrown away.
    pub(crate) fn update(&mut self, name: &str, nodes: &Nodes, change: Change) -> Result<(), Error> {
        self.update_at(name, 0, nodes, change)
    }

    fn update_at(&mut self, name: &str, level: u32, nodes: &Nodes, change: Change) -> Result<(), Error> {
        match nodes.edit(
            self.link
                .get_or_insert_with(|| NodeLink::new(NodeKind::Leaf(Vec::new()))),
        )? {
            NodeKind::Leaf(entries) => {
                update_leaf(entries, name, change)?;
                self.length = entries.len();
                if self.length == 0 || self.length > LEAF_SIZE {
                    *self = Directory::from_sorted(mem::take(entries), level);
                }
            }
            NodeKind::Branch(buckets) => {
                let bucket = &mut buckets[bucket_of(name, level)];
                self.length -= bucket.length;
                bucket.update_at(name, level + 1, nodes, change)?;
                self.length += bucket.length;
                if self.length <= LEAF_SIZE / 2 {
                    *self = Directory::from_sorted(self.entries(nodes)?, level);
                }
            }
            NodeKind::Run(_) => return Err(misplaced()),
        }
        Ok(())
    }
}

fn search(entries: &[(SmolStr, TreeEntry)], name: &str) -> Result<usize, usize> {
    // Names are short, so comparing them in line beats a call to memcmp.
    entries.binary_search_by(|(other, _)| other.bytes().cmp(name.bytes()))
}

fn update_leaf(entries: &mut Vec<(SmolStr, TreeEntry)>, name: &str, change: Change) -> Result<(), Error> {
    let place = search(entries, name);
    let mut slot = place
        .ok()
        .map(|index| mem::replace(&mut entries[index].1, TreeEntry::Directory(Directory::default())));
    change(&mut slot)?;
    match (place, slot) {
        (Ok(index), Some(entry)) => entries[index].1 = entry,
        (Ok(index), None) => drop(entries.remove(index)),
        (Err(index), Some(entry)) => entries.insert(index, (name.into(), entry)),
        (Err(_), None) => {}
    }
    Ok(())
}

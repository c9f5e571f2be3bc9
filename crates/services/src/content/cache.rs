// SPDX-License-Identifier: MPL-2.0
//! A cache of the most recently used blobs, with a bound on their total size.

use std::mem;

use ferroflux_wire::Bytes;
use ferroflux_wire::proto::content::Blobref;
use rustc_hash::FxHashMap;

/// The cache has two halves of this size. When the recent one is full, the older one is dropped.
const HALF_SIZE: usize = 1 << 23;

/// The overhead of an entry, in bytes.
const ENTRY_COST: usize = 128;

#[derive(Default)]
pub(super) struct Cache {
    recent: FxHashMap<Blobref, Bytes>,
    recent_size: usize,
    older: FxHashMap<Blobref, Bytes>,
}

impl Cache {
    pub fn get(&mut self, blobref: Blobref) -> Option<Bytes> {
        if let Some(bytes) = self.older.remove(&blobref) {
            self.keep(blobref, bytes);
        }
        self.recent.get(&blobref).cloned()
    }

    /// Keeps a copy, since the bytes may be a slice of a large buffer.
    pub fn insert(&mut self, blobref: Blobref, bytes: &[u8]) {
        if bytes.len() + ENTRY_COST <= HALF_SIZE {
            self.keep(blobref, Bytes::copy_from_slice(bytes));
        }
    }

    pub fn count(&self) -> usize {
        self.recent.len() + self.older.len()
    }

    pub fn size(&self) -> usize {
        self.recent.values().chain(self.older.values()).map(Bytes::len).sum()
    }

    fn keep(&mut self, blobref: Blobref, bytes: Bytes) {
        let cost = bytes.len() + ENTRY_COST;
        if self.recent_size + cost > HALF_SIZE {
            self.older = mem::take(&mut self.recent);
            self.recent_size = 0;
        }
        self.recent_size += cost;
        self.recent.insert(blobref, bytes);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_blob_in_use_stays_while_the_size_is_bounded() {
        let (mut cache, blobref) = (Cache::default(), |number| Blobref::Sha1([number; 20]));
        cache.insert(blobref(0), b"busy");
        for number in 1..=40 {
            cache.insert(blobref(number), &vec![0; HALF_SIZE / 4]);
            assert_eq!(cache.get(blobref(0)).unwrap(), "busy");
            assert!(cache.size() <= 2 * HALF_SIZE);
        }
        assert_eq!(cache.get(blobref(1)), None);
        cache.insert(blobref(99), &vec![0; HALF_SIZE]);
        assert_eq!(cache.get(blobref(99)), None);
    }
}

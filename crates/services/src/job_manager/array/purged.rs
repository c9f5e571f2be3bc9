// SPDX-License-Identifier: MPL-2.0
//! Bounds what is remembered of purged jobs: in arrays whose jobs are all purged, and in a guest's other arrays.
//!
//! Choosing the arrays to forget visits all of them. So it is done only when the bound is passed, and then makes room
//! for many more.

use std::cmp::Reverse;

use ferroflux_format::{JobId, UserId};
use ferroflux_wire::{Errno, Error};
use rustc_hash::FxHashMap;

use super::{ARRAY_OVERHEAD, Array, Arrays};

/// Such arrays are remembered until they have this many jobs together, at 16 bytes each.
const MOST_PURGED_JOBS: u64 = if cfg!(test) { 224 } else { 1 << 21 };
/// How many of those are kept when some are forgotten.
const KEPT_PURGED_JOBS: u64 = MOST_PURGED_JOBS / 8 * 7;

/// The size of an array, counted in jobs.
fn size_of_array(array: &Array) -> u64 {
    ARRAY_OVERHEAD + jobs_ever_in(array)
}

fn jobs_ever_in(array: &Array) -> u64 {
    array.members.all().len() as u64 + array.replaced
}

impl Arrays {
    /// Checks that a guest may add a job to an array. One job keeps all that is known of its array's purged jobs in
    /// memory, so a guest could otherwise fill that without a limit.
    pub(super) fn check_guest_memory(&self, guest: UserId) -> Result<(), Error> {
        let counts = self.purged_of_live_arrays.get_or_init(|| {
            let mut counts = FxHashMap::default();
            for array in self.by_id.values().filter(|array| array.records > 0 || array.is_open()) {
                *counts.entry(array.userid()).or_default() += jobs_ever_in(array).saturating_sub(array.records);
            }
            counts
        });
        if counts.get(&guest).is_some_and(|&count| count > MOST_PURGED_JOBS) {
            let cause = format_args!(
                "a guest's arrays may have {MOST_PURGED_JOBS} purged jobs; an array counts until all its jobs are purged"
            );
            return Err(Error::new(Errno::EDQUOT, cause));
        }
        Ok(())
    }

    /// Notes that the records of jobs have been removed, and forgets the arrays that have long been without any.
    pub fn on_purged(&mut self, ids: &[JobId]) {
        self.purged_of_live_arrays.take();
        let mut emptied = 0;
        for id in ids {
            self.successors.remove(id);
            // The header is saved for the time of the array's last end, which the history no longer has.
            if let Some(array) = self.places.get(id.0).and_then(|(array, _)| self.change(array)) {
                array.records = array.records.saturating_sub(1);
                if array.records == 0 {
                    emptied += size_of_array(array);
                }
            }
        }
        match self.room_for_purged.checked_sub(emptied) {
            Some(room) => self.room_for_purged = room,
            None => self.forget_oldest_purged(),
        }
    }

    /// Keeps the arrays that ended last. One that is too large by itself is forgotten, and displaces no other.
    fn forget_oldest_purged(&mut self) {
        let mut purged = Vec::new();
        for (&id, array) in &self.by_id {
            if array.records == 0 && !array.is_open() {
                purged.push((array.header.t_last_end, id, size_of_array(array)));
            }
        }
        purged.sort_unstable_by_key(|&entry| Reverse(entry));
        let (mut kept, mut is_full) = (0, false);
        for (_, id, size) in purged {
            let is_too_large = size > KEPT_PURGED_JOBS;
            is_full |= !is_too_large && kept + size > KEPT_PURGED_JOBS;
            if is_too_large || is_full {
                self.unsaved.insert(id);
                self.remove(id);
            } else {
                kept += size;
            }
        }
        self.places.retain_groups(|id| self.by_id.contains_key(&id));
        self.room_for_purged = MOST_PURGED_JOBS - kept;
    }
}

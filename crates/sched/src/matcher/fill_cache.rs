// SPDX-License-Identifier: MPL-2.0
//! A cache of matches inside a node, for nodes that are built and used alike.
//!
//! A search inside one node is bounded, but a wide job would repeat it for each of thousands of nodes.

use super::{LocalityPolicy, NodeSpace};
use crate::free_cells::FreeCells;
use crate::grant::Taken;
use crate::pattern::{NodeUnits, PartId};

/// How many results are cached. Each lookup goes through all of them, so they are few.
const KEPT: usize = 16;

/// The placement, the model of the node, the most units that are wanted, and how they are to lie.
type FillKey = (PartId, u32, u64, LocalityPolicy);

struct CachedFill {
    key: FillKey,
    free_cells: FreeCells,
    preferred: Option<FreeCells>,
    answer: Option<(u64, Taken)>,
}

/// The latest results of [`NodeSpace::fill_up_to`] in one run of the matcher.
#[derive(Default)]
pub(super) struct FillCache {
    entries: Vec<CachedFill>,
}

impl FillCache {
    /// [`NodeSpace::fill_up_to`] for a node of this model.
    pub fn fill_up_to(
        &mut self,
        room: NodeSpace,
        model: u32,
        placement: &NodeUnits,
        most: u64,
    ) -> Option<(u64, Taken)> {
        if placement.exact && !placement.local {
            // This takes no longer than looking it up.
            return room.fill_up_to(placement, most);
        }
        let key = (placement.id, model, most, room.locality);
        let is_same = |entry: &&CachedFill| {
            entry.key == key && entry.free_cells == *room.free_cells && entry.preferred.as_ref() == room.preferred
        };
        if let Some(entry) = self.entries.iter().rev().find(is_same) {
            return entry.answer.clone();
        }
        if self.entries.len() == KEPT {
            self.entries.remove(0);
        }
        let (answer, preferred) = (room.fill_up_to(placement, most), room.preferred.cloned());
        self.entries.push(CachedFill {
            key,
            free_cells: room.free_cells.clone(),
            preferred,
            answer: answer.clone(),
        });
        answer
    }
}

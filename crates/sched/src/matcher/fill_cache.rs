// SPDX-License-Identifier: MPL-2.0
//! Filling nodes that are built and used alike only once.
//!
//! A search inside one node is bounded, but a wide job would repeat it for each of thousands of nodes.

use super::{Locality, Room};
use crate::grant::Taken;
use crate::pattern::{PartId, Placement};
use crate::stock::Stock;

/// How many answers are kept. Each is compared with every question, so they are few.
const KEPT: usize = 16;

/// The placement, the model of the node, the most units that are wanted, and how they are to lie.
type Question = (PartId, u32, u64, Locality);

struct Entry {
    question: Question,
    stock: Stock,
    preferred: Option<Stock>,
    answer: Option<(u64, Taken)>,
}

/// The latest answers of [`Room::fill_up_to`] in one run of the matcher.
#[derive(Default)]
pub(super) struct Memo {
    entries: Vec<Entry>,
}

impl Memo {
    /// [`Room::fill_up_to`] for a node of this model.
    pub fn fill_up_to(&mut self, room: Room, model: u32, placement: &Placement, most: u64) -> Option<(u64, Taken)> {
        if placement.exact && !placement.local {
            // This takes no longer than looking it up.
            return room.fill_up_to(placement, most);
        }
        let question = (placement.id, model, most, room.locality);
        let is_same = |entry: &&Entry| {
            entry.question == question && entry.stock == *room.stock && entry.preferred.as_ref() == room.preferred
        };
        if let Some(entry) = self.entries.iter().rev().find(is_same) {
            return entry.answer.clone();
        }
        if self.entries.len() == KEPT {
            self.entries.remove(0);
        }
        let (answer, preferred) = (room.fill_up_to(placement, most), room.preferred.cloned());
        self.entries.push(Entry { question, stock: room.stock.clone(), preferred, answer: answer.clone() });
        answer
    }
}

// SPDX-License-Identifier: MPL-2.0
//! Matching inside one node.
//!
//! Parts that need particular cells go first, for all units. The *loose* parts, which any free cells satisfy, then take
//! the rest.

use std::ops::Range;

use smallvec::SmallVec;

use super::skips::{Skips, search};
use crate::bits::{Span, directed};
use crate::free_cells::{FreeCells, Take};
use crate::grant::{ClaimRole, Taken};
use crate::machine::CellLayout;
use crate::pattern::{Contents, NodeUnits, PatternPart, Pick};

/// How many choices a search inside one node may make.
const BUDGET: u32 = 400;

/// How much it matters that each slot lies in one NUMA domain.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LocalityPolicy {
    Require,
    Prefer,
    Ignore,
}

/// One node, and how to choose in it.
#[derive(Clone, Copy)]
pub(crate) struct NodeSpace<'a> {
    pub layout: &'a CellLayout,
    pub free_cells: &'a FreeCells,
    /// The free cells to take first.
    pub preferred: Option<&'a FreeCells>,
    /// Whether to take the highest ids first.
    pub descending: bool,
    pub locality: LocalityPolicy,
}

impl NodeSpace<'_> {
    /// Finds a place for so many units of a placement.
    pub fn fill(self, placement: &NodeUnits, units: u64) -> Option<Taken> {
        let attempt = |room: NodeSpace, skips: &mut Skips| {
            let mut filling = FillRun {
                room,
                free_cells: room.free_cells.clone(),
                taken: Taken::new(),
                skips,
            };
            filling
                .place(&placement.with, units, room.layout.below(0))
                .then_some(filling.taken)
        };
        let has_domains = !self.layout.domains.is_empty();
        let plain = NodeSpace {
            locality: LocalityPolicy::Ignore,
            ..self
        };
        match attempt(if has_domains { self } else { plain }, &mut Skips::default()) {
            None if has_domains && self.locality == LocalityPolicy::Require => None,
            None if !placement.exact => search(BUDGET, |skips| attempt(plain, skips)),
            // Amounts are rounded up in each domain, which can cost the last slot its place.
            None if has_domains && self.locality == LocalityPolicy::Prefer => attempt(plain, &mut Skips::default()),
            found => found,
        }
    }

    /// Finds a place for as many units as there is room for, up to `most`.
    pub fn fill_up_to(self, placement: &NodeUnits, most: u64) -> Option<(u64, Taken)> {
        let (mut best, mut fails, mut units) = (None, most + 1, most);
        loop {
            match self.fill(placement, units) {
                Some(taken) => best = Some((units, taken)),
                None => fails = units,
            }
            let fits = best.as_ref().map_or(0, |(units, _)| *units);
            if fits + 1 == fails {
                return best;
            }
            units = fits.midpoint(fails);
        }
    }
}

/// One try at placing units in a node.
struct FillRun<'a> {
    room: NodeSpace<'a>,
    free_cells: FreeCells,
    taken: Taken,
    skips: &'a mut Skips,
}

impl FillRun<'_> {
    fn take(&mut self, take: Take, role: ClaimRole) {
        self.free_cells.take(take);
        self.taken.push((take, role));
    }

    fn place(&mut self, contents: &Contents, times: u64, range: Range<u32>) -> bool {
        self.place_particular(contents, times, &range) && self.place_loose(contents, times, &range)
    }

    fn place_particular(&mut self, contents: &Contents, times: u64, range: &Range<u32>) -> bool {
        contents.parts.iter().filter(|part| !part.is_loose()).all(|part| {
            let units = times.saturating_mul(part.count());
            match part {
                PatternPart::Slots(slots) => self.place_particular(&slots.with, units, range),
                PatternPart::Amount(pick) => self.take_amount(pick, units, range),
                // Each instance needs containers or divided GPUs that differ, but may use those of another.
                PatternPart::Cells(pick)
                    if pick.fraction.is_some() || (!pick.exclusive && !pick.with.parts.is_empty()) =>
                {
                    (0..times).all(|_| self.choose(pick, pick.count, range))
                }
                PatternPart::Cells(pick) => self.choose(pick, units, range),
                PatternPart::Nodes(_) => false,
            }
        })
    }

    fn place_loose(&mut self, contents: &Contents, times: u64, range: &Range<u32>) -> bool {
        contents.parts.iter().all(|part| {
            let units = times.saturating_mul(part.count());
            match part {
                PatternPart::Slots(slots) if self.room.locality != LocalityPolicy::Ignore && slots.wants_locality() => {
                    let left = self.place_in_domains(&slots.with, units, range);
                    left == 0
                        || (self.room.locality == LocalityPolicy::Prefer && self.place_loose(&slots.with, left, range))
                }
                PatternPart::Slots(slots) => self.place_loose(&slots.with, units, range),
                _ => !part.is_loose() || self.take_loose(part, units, range),
            }
        })
    }

    /// Puts loose slots each in one domain, and returns how many found none.
    fn place_in_domains(&mut self, slot: &Contents, mut left: u64, range: &Range<u32>) -> u64 {
        let layout = self.room.layout;
        for domain in layout
            .domains
            .iter()
            .filter(|domain| range.start <= domain.start && domain.end <= range.end)
        {
            // A kind that no domain has, such as memory that belongs to the whole node, comes from anywhere in the
            // node.
            let source = |kind| {
                if layout.kind_index(kind).is_some_and(|kind_index| kind_index.local) {
                    domain
                } else {
                    range
                }
            };
            let times_free = |need: &(_, u64)| self.free_cells.times_free(layout, &[*need], source(need.0));
            let slots = slot.needs.iter().map(times_free).fold(left, u64::min);
            let mark = (self.free_cells.clone(), self.taken.len());
            let placed = slot.parts.iter().all(|part| match part {
                PatternPart::Cells(pick) | PatternPart::Amount(pick) => {
                    self.take_loose(part, slots * pick.count, source(pick.kind))
                }
                _ => false,
            });
            if placed { left -= slots } else { self.undo(mark) }
        }
        left
    }

    fn undo(&mut self, (free_cells, taken): (FreeCells, usize)) {
        self.free_cells = free_cells;
        self.taken.truncate(taken);
    }

    fn take_loose(&mut self, part: &PatternPart, count: u64, range: &Range<u32>) -> bool {
        match part {
            PatternPart::Cells(pick) => self.take_cells(pick, count, range),
            PatternPart::Amount(pick) => self.take_amount(pick, count, range),
            _ => false,
        }
    }

    fn take_cells(&mut self, pick: &Pick, mut left: u64, range: &Range<u32>) -> bool {
        let NodeSpace {
            layout,
            preferred,
            descending,
            ..
        } = self.room;
        for source in preferred.into_iter().map(Some).chain([None]) {
            for span in directed(layout.cells_of(pick.kind, range.clone()), descending) {
                let free = self
                    .free_cells
                    .within(source.map_or(span, |source| source.within(span)));
                if left > 0 && free.mask != 0 {
                    let cells = free.first(left, descending);
                    self.take(Take::Cells(cells), ClaimRole::Unit(pick.id));
                    left -= cells.len();
                }
            }
        }
        left == 0
    }

    fn take_amount(&mut self, pick: &Pick, mut left: u64, range: &Range<u32>) -> bool {
        let NodeSpace {
            layout,
            preferred,
            descending,
            ..
        } = self.room;
        for source in preferred.into_iter().map(Some).chain([None]) {
            for &pool in directed(layout.pools_of(pick.kind, range.clone()).iter(), descending) {
                let wanted = source.map_or(left, |source| source.free_amount(pool).min(left));
                let amount = self.free_cells.portion(layout, pool, wanted);
                if amount > 0 && pick.accepts(layout.cell(layout.pool(pool).cell)) {
                    self.take(Take::Amount { pool, amount }, ClaimRole::Listed);
                    left = left.saturating_sub(amount);
                }
            }
        }
        left == 0
    }

    /// Chooses so many different cells for a pick, one by one.
    fn choose(&mut self, pick: &Pick, mut left: u64, range: &Range<u32>) -> bool {
        let NodeSpace {
            layout,
            preferred,
            descending,
            ..
        } = self.room;
        let cells = layout.cells_of(pick.kind, range.clone()).flat_map(Span::members);
        let mut cells: SmallVec<[u32; 16]> = directed(cells, descending).collect();
        if pick.fraction.is_some() {
            // Filling the fullest GPU first keeps whole ones for the jobs that need them.
            cells.sort_by_key(|&cell| self.free_cells.free_parts(cell));
        } else if pick.shares_gpus() {
            cells.sort_by_key(|&cell| self.free_cells.share_count(cell));
        }
        if let Some(preferred) = preferred {
            cells.sort_by_key(|&cell| !preferred.can_share(cell));
        }
        for cell in cells {
            if left > 0 && pick.accepts(layout.cell(cell)) && self.is_open(pick, cell) && !self.skips.skip_next() {
                left -= u64::from(self.try_cell(pick, cell));
            }
        }
        left == 0
    }

    fn is_open(&self, pick: &Pick, cell: u32) -> bool {
        if pick.exclusive {
            return self
                .free_cells
                .is_untouched(self.room.layout, self.room.layout.subtree(cell));
        }
        if let Some(fraction) = pick.fraction {
            return self.free_cells.has(Take::Fraction(cell, fraction));
        }
        // A job may share a cell with other jobs, but may not pick the same cell twice.
        let is_ours = || self.taken.iter().any(|(take, _)| *take == Take::Share(cell));
        self.free_cells.can_share(cell) && !(pick.with.parts.is_empty() && is_ours())
    }

    fn try_cell(&mut self, pick: &Pick, cell: u32) -> bool {
        let (layout, before) = (self.room.layout, self.taken.len());
        let mark = (self.free_cells.clone(), before);
        if !self.place(&pick.with, 1, layout.below(cell)) {
            self.undo(mark);
            return false;
        }
        let (own_role, role_of_rest) = pick.roles();
        match (pick.exclusive, self.taken.len() == before) {
            (true, _) => self.take(Take::Cells(Span::of(cell)), own_role),
            (false, true) => match pick.fraction {
                Some(fraction) => self.take(Take::Fraction(cell, fraction), own_role),
                None => self.take(Take::Share(cell), own_role),
            },
            (false, false) => self.take(Take::Visit(cell), own_role),
        }
        if pick.exclusive {
            for take in self.free_cells.remainder(layout, layout.below(cell)) {
                self.take(take, role_of_rest);
            }
        }
        true
    }
}

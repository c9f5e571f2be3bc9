// SPDX-License-Identifier: MPL-2.0
//! The free part of one [`CellLayout`]: the inside of a node, or the resources above the nodes.
//!
//! A cell is free, shared or held. To hold a cell is to hold all below it, so a job that only passes through a cell
//! leaves no mark on it. The cells that it holds further down are enough to keep others from holding the whole.
//!
//! A shared cell is either open to any number of jobs, or is a GPU that is handed out in fractions, but never both.

use std::ops::Range;

use ferroflux_resource::GpuFraction;
use smallvec::{SmallVec, smallvec};

use crate::bits::Span;
use crate::machine::{Cell, CellLayout, KindId, PoolCell};

/// A part of a layout that a job has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Take {
    /// Cells, held as a whole.
    Cells(Span),
    /// An amount of a pool.
    Amount { pool: u32, amount: u64 },
    /// A cell that others may share too, and none may hold.
    Share(u32),
    /// A fraction of a GPU. Others may have fractions of the rest.
    Fraction(u32, GpuFraction),
    /// A cell that the request named on the way to others. It is listed in R and withholds nothing.
    Visit(u32),
}

/// The free part of a layout.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct FreeCells {
    cells: SmallVec<[u64; 2]>,
    pools: SmallVec<[u64; 2]>,
    /// One entry for each share or fraction of a cell.
    shares: Vec<Share>,
}

/// A cell that a job has with others, and the job's fraction of it if it has a fixed one.
type Share = (u32, Option<GpuFraction>);

impl FreeCells {
    /// All cells and pools of a layout that are up.
    pub fn fresh(cells: &[Cell], pools: &[PoolCell]) -> FreeCells {
        let mut words: SmallVec<[u64; 2]> = smallvec![0; cells.len().div_ceil(64)];
        for span in (0..)
            .zip(cells)
            .filter(|(_, cell)| cell.up)
            .map(|(index, _)| Span::of(index))
        {
            words[span.index()] |= span.mask;
        }
        let sizes = pools
            .iter()
            .map(|pool| if cells[pool.cell as usize].up { pool.size } else { 0 });
        FreeCells {
            cells: words,
            pools: sizes.collect(),
            shares: Vec::new(),
        }
    }

    /// The cells of `span` that are free.
    pub fn within(&self, span: Span) -> Span {
        span.and(self.cells[span.index()])
    }

    pub fn free_amount(&self, pool: u32) -> u64 {
        self.pools[pool as usize]
    }

    /// How much of a kind is free in `range`.
    pub fn free_in(&self, layout: &CellLayout, kind: KindId, range: Range<u32>) -> u64 {
        let cells = layout
            .cells_of(kind, range.clone())
            .map(|span| self.within(span).len())
            .sum();
        layout
            .pools_of(kind, range)
            .iter()
            .map(|&pool| self.free_amount(pool))
            .fold(cells, u64::saturating_add)
    }

    /// How much of a kind is free.
    pub fn free(&self, layout: &CellLayout, kind: KindId) -> u64 {
        let Some(kind_index) = layout.kind_index(kind) else {
            return 0;
        };
        let cells = kind_index
            .mask
            .iter()
            .zip(&self.cells)
            .map(|(mask, free)| u64::from((mask & free).count_ones()))
            .sum();
        kind_index
            .pools
            .iter()
            .map(|&pool| self.free_amount(pool))
            .fold(cells, u64::saturating_add)
    }

    /// Whether no job holds the cell, or a fraction of it.
    pub fn can_share(&self, cell: u32) -> bool {
        self.within(Span::of(cell)).mask != 0 || self.shares.contains(&(cell, None))
    }

    /// How many shares or fractions of a cell are taken.
    pub fn share_count(&self, cell: u32) -> usize {
        self.shares.iter().filter(|(shared, _)| *shared == cell).count()
    }

    /// How many of the [`GpuFraction::PARTS`] of a cell can still be handed out.
    pub fn free_parts(&self, cell: u32) -> u32 {
        if self.within(Span::of(cell)).mask != 0 {
            return GpuFraction::PARTS;
        }
        let of_cell = self.shares.iter().filter(|(shared, _)| *shared == cell);
        match of_cell
            .filter_map(|(_, fraction)| fraction.map(GpuFraction::parts))
            .sum()
        {
            // The cell is in use in some other way than by fractions.
            0 => 0,
            taken => GpuFraction::PARTS - taken,
        }
    }

    /// How many times a fraction fits on the GPUs.
    pub fn fractions_free(&self, layout: &CellLayout, fraction: GpuFraction) -> u64 {
        let gpus = layout.cells_of(KindId::GPU, layout.whole()).flat_map(Span::members);
        gpus.map(|gpu| u64::from(self.free_parts(gpu) / fraction.parts())).sum()
    }

    /// Whether no job has any part of `range`.
    pub fn is_untouched(&self, layout: &CellLayout, range: Range<u32>) -> bool {
        Span::covering(range.clone()).all(|span| self.within(span) == layout.fresh.within(span))
            && layout
                .pools_in(range)
                .all(|pool| self.free_amount(pool) == layout.fresh.free_amount(pool))
    }

    /// The free cells and amounts in `range`.
    pub fn remainder(&self, layout: &CellLayout, range: Range<u32>) -> SmallVec<[Take; 4]> {
        let cells = Span::covering(range.clone())
            .map(|span| self.within(span))
            .filter(|span| span.mask != 0);
        let pools = layout
            .pools_in(range)
            .map(|pool| (pool, self.free_amount(pool)))
            .filter(|(_, amount)| *amount > 0);
        cells
            .map(Take::Cells)
            .chain(pools.map(|(pool, amount)| Take::Amount { pool, amount }))
            .collect()
    }

    /// Whether all of `take` is there to be taken.
    pub fn has(&self, take: Take) -> bool {
        match take {
            Take::Cells(span) => self.within(span) == span,
            Take::Amount { pool, amount } => self.free_amount(pool) >= amount,
            Take::Share(cell) => self.can_share(cell),
            Take::Fraction(cell, fraction) => self.free_parts(cell) >= fraction.parts(),
            Take::Visit(_) => true,
        }
    }

    /// Removes something that [is free](Self::has).
    pub fn take(&mut self, take: Take) {
        debug_assert!(self.has(take), "{take:?} is not free");
        match take {
            Take::Cells(span) => self.cells[span.index()] &= !span.mask,
            Take::Amount { pool, amount } => self.pools[pool as usize] -= amount,
            Take::Share(cell) => self.add_share((cell, None)),
            Take::Fraction(cell, fraction) => self.add_share((cell, Some(fraction))),
            Take::Visit(_) => {}
        }
    }

    fn add_share(&mut self, share: Share) {
        let span = Span::of(share.0);
        self.cells[span.index()] &= !span.mask;
        self.shares.push(share);
    }

    /// Undoes [`Self::take`].
    pub fn give(&mut self, take: Take) {
        match take {
            Take::Cells(span) => self.cells[span.index()] |= span.mask,
            Take::Amount { pool, amount } => self.pools[pool as usize] += amount,
            Take::Share(cell) => self.remove_share((cell, None)),
            Take::Fraction(cell, fraction) => self.remove_share((cell, Some(fraction))),
            Take::Visit(_) => {}
        }
    }

    fn remove_share(&mut self, share: Share) {
        if let Some(place) = self.shares.iter().rposition(|&other| other == share) {
            self.shares.swap_remove(place);
        }
        if self.share_count(share.0) == 0 {
            self.give(Take::Cells(Span::of(share.0)));
        }
    }

    /// The cells and amounts that are free in both.
    pub fn intersection(&self, other: &FreeCells) -> FreeCells {
        let mut shares: Vec<Share> = Vec::new();
        for &(cell, fraction) in self.shares.iter().chain(&other.shares) {
            if fraction.is_none() {
                shares.extend((self.can_share(cell) && other.can_share(cell)).then_some((cell, None)));
            } else if !shares.iter().any(|(shared, _)| *shared == cell) {
                // One entry stands for all that is taken of the GPU on the side where more of it is.
                let free = self.free_parts(cell).min(other.free_parts(cell));
                shares.push((cell, GpuFraction::from_parts(GpuFraction::PARTS - free)));
            }
        }
        FreeCells {
            cells: self
                .cells
                .iter()
                .zip(&other.cells)
                .map(|(ours, theirs)| ours & theirs)
                .collect(),
            pools: self
                .pools
                .iter()
                .zip(&other.pools)
                .map(|(ours, theirs)| *ours.min(theirs))
                .collect(),
            shares,
        }
    }

    /// The cells and amounts that are free here and not in `other`.
    pub fn difference(&self, other: &FreeCells) -> FreeCells {
        FreeCells {
            cells: self
                .cells
                .iter()
                .zip(&other.cells)
                .map(|(ours, theirs)| ours & !theirs)
                .collect(),
            pools: self
                .pools
                .iter()
                .zip(&other.pools)
                .map(|(ours, theirs)| ours.saturating_sub(*theirs))
                .collect(),
            shares: Vec::new(),
        }
    }

    /// How many times `needs` are free in `range`, going by totals alone.
    pub fn times_free(&self, layout: &CellLayout, needs: &[(KindId, u64)], range: &Range<u32>) -> u64 {
        let times = |&(kind, amount): &(KindId, u64)| self.free_in(layout, kind, range.clone()) / amount;
        needs.iter().map(times).min().unwrap_or(u64::MAX)
    }

    /// As much of `wanted` as a pool has, rounded up to its grain.
    pub fn portion(&self, layout: &CellLayout, pool: u32, wanted: u64) -> u64 {
        let rounded = wanted
            .checked_next_multiple_of(layout.pool(pool).grain)
            .unwrap_or(u64::MAX);
        rounded.min(self.free_amount(pool))
    }
}

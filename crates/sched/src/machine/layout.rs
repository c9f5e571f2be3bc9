// SPDX-License-Identifier: MPL-2.0
//! A containment tree flattened for matching: the inside of one shape of node, or the resources above the nodes.
//!
//! Cells are in preorder, so a subtree is a range. A cell is held as a whole, which is one bit, unless it is a pool,
//! of which jobs hold amounts.

use std::cmp::Reverse;
use std::ops::Range;

use ferroflux_resource::Children;
use smallvec::{SmallVec, smallvec};

use super::KindId;
use crate::bits::Span;
use crate::free_cells::FreeCells;

/// One vertex that a job can hold.
#[derive(Clone, Debug)]
pub(crate) struct Cell {
    pub kind: KindId,
    /// The number that the `id` of a request is compared with. For a core or a GPU it is the id that R has.
    pub id: Option<u32>,
    /// The vertex of the graph, or of the shape, that the cell stands for. Pooled cores have a cell each.
    pub vertex: u32,
    /// The cell after the last one of its subtree.
    pub end: u32,
    /// Whether jobs can have it.
    pub up: bool,
}

/// A cell that is handed out in amounts, which count in the base unit of its kind.
#[derive(Clone, Debug)]
pub(crate) struct PoolCell {
    pub cell: u32,
    pub size: u64,
    /// The pool's own unit. Amounts are multiples of it, since JGF has only whole sizes.
    pub grain: u64,
}

/// The cells of one kind.
#[derive(Clone, Debug)]
pub(crate) struct KindIndex {
    pub kind: KindId,
    /// Those that are held as a whole, as a word for each word of the layout.
    pub mask: SmallVec<[u64; 2]>,
    /// Those that are pools, as indices into [`CellLayout::pools`].
    pub pools: Vec<u32>,
    /// How much there is in all.
    pub total: u64,
    /// Whether any has cells below it.
    pub nested: bool,
    /// Whether any lies in one of [`CellLayout::domains`].
    pub local: bool,
}

/// The cells of a tree, with indexes to find them quickly.
#[derive(Clone, Debug)]
pub(crate) struct CellLayout {
    pub cells: Vec<Cell>,
    /// In the order of their cells.
    pub pools: Vec<PoolCell>,
    pub kind_indexes: Vec<KindIndex>,
    /// The subtrees that hold some of the cores but not all, such as NUMA domains and sockets: the innermost first.
    pub domains: Vec<Range<u32>>,
    /// The cells that are free when no job is there.
    pub fresh: FreeCells,
}

impl CellLayout {
    /// Indexes a tree.
    pub fn new(cells: Vec<Cell>, pools: Vec<PoolCell>) -> CellLayout {
        let fresh = FreeCells::fresh(&cells, &pools);
        let mut layout = CellLayout {
            cells,
            pools,
            kind_indexes: Vec::new(),
            domains: Vec::new(),
            fresh,
        };
        layout.fill_shelves();
        layout.find_domains();
        layout
    }

    fn fill_shelves(&mut self) {
        let words = self.cells.len().div_ceil(64);
        let mut pools = (0..).zip(&self.pools).peekable();
        for (index, cell) in (0..).zip(&self.cells) {
            let place = self
                .kind_indexes
                .iter()
                .position(|kind_index| kind_index.kind == cell.kind)
                .unwrap_or_else(|| {
                    let (kind, mask) = (cell.kind, smallvec![0; words]);
                    self.kind_indexes.push(KindIndex {
                        kind,
                        mask,
                        pools: Vec::new(),
                        total: 0,
                        nested: false,
                        local: false,
                    });
                    self.kind_indexes.len() - 1
                });
            let kind_index = &mut self.kind_indexes[place];
            kind_index.nested |= cell.end > index + 1;
            match pools.next_if(|(_, pool)| pool.cell == index) {
                _ if !cell.up => {}
                Some((number, pool)) => {
                    kind_index.pools.push(number);
                    kind_index.total = kind_index.total.saturating_add(pool.size);
                }
                None => {
                    let span = Span::of(index);
                    kind_index.mask[span.index()] |= span.mask;
                    kind_index.total += 1;
                }
            }
        }
    }

    fn find_domains(&mut self) {
        let containers = (0..)
            .zip(&self.cells)
            .filter(|(index, cell)| cell.kind != KindId::CORE && cell.end > index + 1);
        let is_domain = |range: &Range<u32>| {
            (1..self.total(KindId::CORE)).contains(&self.fresh.free_in(self, KindId::CORE, range.clone()))
        };
        let domains: Vec<_> = containers
            .map(|(index, cell)| index..cell.end)
            .filter(is_domain)
            .collect();
        for cell in domains.iter().flat_map(Range::clone) {
            let kind = self.cells[cell as usize].kind;
            for kind_index in self
                .kind_indexes
                .iter_mut()
                .filter(|kind_index| kind_index.kind == kind)
            {
                kind_index.local = true;
            }
        }
        // Siblings stay in the order of their cores, whatever else they hold.
        let depth = |inner: &Range<u32>| domains.iter().filter(|outer| outer.contains(&inner.start)).count();
        self.domains.clone_from(&domains);
        self.domains.sort_by_cached_key(|domain| Reverse(depth(domain)));
    }

    pub fn cell(&self, cell: u32) -> &Cell {
        &self.cells[cell as usize]
    }

    pub fn pool(&self, pool: u32) -> &PoolCell {
        &self.pools[pool as usize]
    }

    /// The pool that a cell is, if it is one.
    pub fn pool_at(&self, cell: u32) -> Option<u32> {
        self.pools_in(cell..cell + 1).next()
    }

    /// Adds the cores and GPUs among `cells` to `children`, by the ids that R has for them.
    pub fn list(&self, cells: impl Iterator<Item = u32>, children: &mut Children) {
        for cell in cells.map(|cell| self.cell(cell)).filter(|cell| cell.up) {
            match (cell.kind, cell.id) {
                (KindId::CORE, Some(id)) => children.cores.extend([id]),
                (KindId::GPU, Some(id)) => children.gpus.extend([id]),
                _ => {}
            }
        }
    }

    /// Every cell.
    pub fn whole(&self) -> Range<u32> {
        0..self.cells.len() as u32
    }

    /// The range of a cell's subtree, with the cell.
    pub fn subtree(&self, cell: u32) -> Range<u32> {
        cell..self.cells[cell as usize].end
    }

    /// The range of a cell's subtree, without the cell.
    pub fn below(&self, cell: u32) -> Range<u32> {
        cell + 1..self.cells[cell as usize].end
    }

    pub fn kind_index(&self, kind: KindId) -> Option<&KindIndex> {
        self.kind_indexes.iter().find(|kind_index| kind_index.kind == kind)
    }

    /// How much there is of a kind.
    pub fn total(&self, kind: KindId) -> u64 {
        self.kind_index(kind).map_or(0, |kind_index| kind_index.total)
    }

    /// The cells of a kind in `range` that are held as a whole.
    pub fn cells_of(&self, kind: KindId, range: Range<u32>) -> impl DoubleEndedIterator<Item = Span> {
        let mask = self.kind_index(kind).map_or(&[][..], |kind_index| &kind_index.mask);
        Span::covering(range).map(|span| span.and(mask.get(span.index()).copied().unwrap_or(0)))
    }

    /// The pools of a kind in `range`.
    pub fn pools_of(&self, kind: KindId, range: Range<u32>) -> &[u32] {
        let pools = self.kind_index(kind).map_or(&[][..], |kind_index| &kind_index.pools);
        let before = |limit| pools.partition_point(|&pool| self.pools[pool as usize].cell < limit);
        &pools[before(range.start)..before(range.end.max(range.start))]
    }

    /// The pools of every kind in `range`.
    pub fn pools_in(&self, range: Range<u32>) -> Range<u32> {
        let before = |limit| self.pools.partition_point(|pool| pool.cell < limit) as u32;
        before(range.start)..before(range.end)
    }

    /// The kind of a pool.
    pub fn pool_kind(&self, pool: u32) -> KindId {
        self.cells[self.pools[pool as usize].cell as usize].kind
    }
}

// SPDX-License-Identifier: MPL-2.0
//! The free resources of the whole machine at one moment.
//!
//! A node is idle, partly used or held as a whole. Only a partly used one has [`FreeCells`], so whole nodes come and go
//! 64 at a time. Those records are kept in pages that copies share until one writes, so a copy to plan with is cheap.
//! Whether a node is up is not recorded here.

use std::sync::Arc;

use ferroflux_resource::GpuFraction;

use crate::bits::{NodeSet, Span};
use crate::free_cells::{FreeCells, Take};
use crate::machine::{CellLayout, KindId, Machine};

/// A part of the machine that a job has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ResourceClaim {
    /// Whole nodes.
    Nodes(Span),
    /// Something inside a node.
    Inside { node: u32, take: Take },
    /// Something above the nodes.
    Above(Take),
}

impl ResourceClaim {
    /// The nodes that the claim is on.
    pub fn nodes(self) -> Option<Span> {
        match self {
            ResourceClaim::Nodes(span) => Some(span),
            ResourceClaim::Inside { node, .. } => Some(Span::of(node)),
            ResourceClaim::Above(_) => None,
        }
    }

    /// The part of the claim that is on `nodes`, and the rest.
    pub fn split(self, nodes: &NodeSet) -> (Option<ResourceClaim>, Option<ResourceClaim>) {
        let some = |span: Span| (span.mask != 0).then_some(ResourceClaim::Nodes(span));
        match self {
            ResourceClaim::Nodes(span) => (some(nodes.within(span)), some(span.and(!nodes.within(span).mask))),
            ResourceClaim::Inside { node, .. } if nodes.contains(node) => (Some(self), None),
            ResourceClaim::Inside { .. } | ResourceClaim::Above(_) => (None, Some(self)),
        }
    }

    /// Whether the claim is an amount of a pool, or a fraction of a GPU.
    pub fn is_amount(self) -> bool {
        matches!(
            self,
            ResourceClaim::Inside {
                take: Take::Amount { .. } | Take::Fraction(..),
                ..
            } | ResourceClaim::Above(Take::Amount { .. })
        )
    }

    /// Whether the claim keeps anything from other jobs.
    pub fn withholds(self) -> bool {
        !matches!(
            self,
            ResourceClaim::Inside {
                take: Take::Visit(_),
                ..
            } | ResourceClaim::Above(Take::Visit(_))
        )
    }
}

/// The free part of a machine.
#[derive(Clone, Debug)]
pub(crate) struct FreeResources {
    idle: NodeSet,
    partial: NodeSet,
    /// The partly used nodes that have a free core.
    open: NodeSet,
    /// For each word of `partial`, the free cells of its members in order.
    pages: Vec<Option<Arc<Vec<FreeCells>>>>,
    above: FreeCells,
    idle_nodes: u64,
    /// How much is free of each kind.
    totals: Vec<i128>,
}

impl FreeResources {
    /// The machine with no job on it.
    pub fn fresh(machine: &Machine) -> FreeResources {
        let none = NodeSet::none(machine.node_count());
        let mut available = FreeResources {
            pages: vec![None; none.words.len()],
            idle: none.clone(),
            partial: none.clone(),
            open: none,
            above: machine.above.fresh.clone(),
            idle_nodes: 0,
            totals: vec![0; machine.kinds.len()],
        };
        available.count_layout(&machine.above, 1);
        for &span in &machine.nodes {
            available.set_idle(machine, span, true);
        }
        available
    }

    pub fn idle(&self) -> &NodeSet {
        &self.idle
    }

    pub fn partial(&self) -> &NodeSet {
        &self.partial
    }

    /// The partly used nodes that have a free core.
    pub fn open(&self) -> &NodeSet {
        &self.open
    }

    pub fn above(&self) -> &FreeCells {
        &self.above
    }

    pub fn idle_nodes(&self) -> u64 {
        self.idle_nodes
    }

    /// Whether every node is held as a whole.
    pub fn is_exhausted(&self) -> bool {
        self.idle_nodes == 0 && self.partial.spans().next().is_none()
    }

    /// Whether at least `amount` of a kind is free, wherever it may be.
    pub fn has_total(&self, kind: KindId, amount: u64) -> bool {
        self.totals[kind.index()] >= amount.into()
    }

    /// The free cells of a node, unless a job holds all of it.
    pub fn free_cells<'a>(&'a self, machine: &'a Machine, node: u32) -> Option<&'a FreeCells> {
        if self.partial.contains(node) {
            return self.pages[Span::of(node).index()]
                .as_ref()?
                .get(self.place_in_page(node));
        }
        self.idle.contains(node).then(|| &machine.layout_of(node).fresh)
    }

    fn place_in_page(&self, node: u32) -> usize {
        let span = Span::of(node);
        (self.partial.words[span.index()] & (span.mask - 1)).count_ones() as usize
    }

    /// The free resources below a cell that is above the nodes, its nodes included.
    pub fn remainder(&self, machine: &Machine, cell: u32) -> Vec<ResourceClaim> {
        let above = self.above.remainder(&machine.above, machine.above.below(cell));
        let nodes = machine
            .reach(cell)
            .nodes
            .iter()
            .flat_map(|&span| self.rest_of(machine, span));
        above.into_iter().map(ResourceClaim::Above).chain(nodes).collect()
    }

    /// The free resources of some nodes.
    pub fn rest_of(&self, machine: &Machine, nodes: Span) -> Vec<ResourceClaim> {
        let mut claims = Vec::from_iter(
            Some(self.idle.within(nodes))
                .filter(|idle| idle.mask != 0)
                .map(ResourceClaim::Nodes),
        );
        for node in self.partial.within(nodes).members() {
            let layout = machine.layout_of(node);
            let free = self
                .free_cells(machine, node)
                .map(|free_cells| free_cells.remainder(layout, layout.whole()));
            claims.extend(
                free.into_iter()
                    .flatten()
                    .map(|take| ResourceClaim::Inside { node, take }),
            );
        }
        claims
    }

    /// How much of a kind is free to a job that may use `nodes`.
    pub fn free_to(&self, machine: &Machine, kind: KindId, nodes: &NodeSet) -> u64 {
        let above = match machine.supply(kind) {
            Some(supply) if supply.has_conduits => return supply.limit(&self.above),
            _ => self.above.free(&machine.above, kind),
        };
        let partial = self.partial.intersection(nodes);
        let rests = partial
            .members()
            .filter_map(|node| Some(self.free_cells(machine, node)?.free(machine.layout_of(node), kind)));
        rests
            .fold(above, u64::saturating_add)
            .saturating_add(machine.total_inside(kind, &self.idle.intersection(nodes)))
    }

    /// Whether all of a claim is free.
    pub fn has(&self, machine: &Machine, claim: ResourceClaim) -> bool {
        match claim {
            ResourceClaim::Nodes(span) => self.idle.within(span) == span,
            ResourceClaim::Inside { node, take } => self
                .free_cells(machine, node)
                .is_some_and(|free_cells| free_cells.has(take)),
            ResourceClaim::Above(take) => self.above.has(take),
        }
    }

    /// Removes a claim that [is free](Self::has).
    pub fn take(&mut self, machine: &Machine, claim: ResourceClaim) {
        debug_assert!(self.has(machine, claim), "{claim:?} is not free");
        self.change(machine, claim, false);
    }

    /// Removes as much of an [amount](ResourceClaim::is_amount) as is free.
    pub fn take_up_to(&mut self, machine: &Machine, mut claim: ResourceClaim) {
        let (free_cells, take) = match &mut claim {
            ResourceClaim::Nodes(_) => return,
            ResourceClaim::Inside { node, take } => (self.free_cells(machine, *node), take),
            ResourceClaim::Above(take) => (Some(&self.above), take),
        };
        match (free_cells, take) {
            (Some(free_cells), Take::Amount { pool, amount }) => *amount = free_cells.free_amount(*pool).min(*amount),
            (Some(free_cells), Take::Fraction(cell, fraction)) => {
                match GpuFraction::from_parts(free_cells.free_parts(*cell)) {
                    Some(free) => *fraction = free.min(*fraction),
                    None => return,
                }
            }
            _ => return,
        }
        self.take(machine, claim);
    }

    /// Undoes [`Self::take`].
    pub fn give(&mut self, machine: &Machine, claim: ResourceClaim) {
        self.change(machine, claim, true);
    }

    pub fn take_all(&mut self, machine: &Machine, claims: &[ResourceClaim]) {
        for &claim in claims {
            self.take(machine, claim);
        }
    }

    pub fn give_all(&mut self, machine: &Machine, claims: &[ResourceClaim]) {
        for &claim in claims {
            self.give(machine, claim);
        }
    }

    fn change(&mut self, machine: &Machine, claim: ResourceClaim, giving: bool) {
        let apply = |free_cells: &mut FreeCells, take| {
            if giving {
                free_cells.give(take)
            } else {
                free_cells.take(take)
            }
        };
        let sign = if giving { 1 } else { -1 };
        match claim {
            ResourceClaim::Nodes(span) => self.set_idle(machine, span, giving),
            ResourceClaim::Inside {
                take: Take::Visit(_), ..
            } => {}
            ResourceClaim::Inside { node, take } => {
                self.count_take(machine.layout_of(node), take, sign);
                self.edit(machine, node, |free_cells| apply(free_cells, take));
            }
            ResourceClaim::Above(take) => {
                self.count_take(&machine.above, take, sign);
                apply(&mut self.above, take);
            }
        }
    }

    /// Moves nodes from held to idle, or back.
    fn set_idle(&mut self, machine: &Machine, span: Span, idle: bool) {
        self.idle.set(span, idle);
        self.idle_nodes = if idle {
            self.idle_nodes + span.len()
        } else {
            self.idle_nodes - span.len()
        };
        for (layout, nodes) in machine.by_layout(span) {
            self.count_layout(
                layout,
                if idle {
                    nodes.len().into()
                } else {
                    -i128::from(nodes.len())
                },
            );
        }
    }

    /// Changes the free cells of a node that is not held as a whole. The caller must update the totals.
    fn edit(&mut self, machine: &Machine, node: u32, change: impl FnOnce(&mut FreeCells)) {
        let (span, layout, place) = (Span::of(node), machine.layout_of(node), self.place_in_page(node));
        let page = Arc::make_mut(self.pages[span.index()].get_or_insert_default());
        let was_idle = !self.partial.contains(node);
        if was_idle {
            page.insert(place, layout.fresh.clone());
        }
        change(&mut page[place]);
        let is_idle = page[place] == layout.fresh;
        self.open
            .set(span, !is_idle && page[place].free(layout, KindId::CORE) > 0);
        if is_idle {
            page.remove(place);
        }
        if page.is_empty() {
            self.pages[span.index()] = None;
        }
        self.idle.set(span, is_idle);
        self.partial.set(span, !is_idle);
        self.idle_nodes = self.idle_nodes + u64::from(is_idle) - u64::from(was_idle);
    }

    fn count_layout(&mut self, layout: &CellLayout, times: i128) {
        for kind_index in &layout.kind_indexes {
            self.totals[kind_index.kind.index()] += i128::from(kind_index.total) * times;
        }
    }

    /// Shares and fractions are not counted, so the totals are upper bounds where there are any.
    fn count_take(&mut self, layout: &CellLayout, take: Take, sign: i128) {
        match take {
            Take::Cells(span) => {
                for kind_index in &layout.kind_indexes {
                    self.totals[kind_index.kind.index()] +=
                        sign * i128::from(span.and(kind_index.mask[span.index()]).len());
                }
            }
            Take::Amount { pool, amount } => self.totals[layout.pool_kind(pool).index()] += sign * i128::from(amount),
            Take::Share(_) | Take::Fraction(..) | Take::Visit(_) => {}
        }
    }

    /// Subtracts from the totals the resources that are free in `before` and not in `after`.
    fn count_loss(&mut self, layout: &CellLayout, before: &FreeCells, after: Option<&FreeCells>) {
        for kind in layout.kind_indexes.iter().map(|kind_index| kind_index.kind) {
            let left = after.map_or(0, |free_cells| free_cells.free(layout, kind));
            self.totals[kind.index()] -= i128::from(before.free(layout, kind) - left);
        }
    }

    /// The resources that are free in both.
    pub fn intersection(&self, machine: &Machine, other: &FreeResources) -> FreeResources {
        let mut both = self.clone();
        both.above = self.above.intersection(&other.above);
        both.count_loss(&machine.above, &self.above, Some(&both.above.clone()));
        for &span in &machine.nodes {
            let word = span.index();
            let held = !(other.idle.words[word] | other.partial.words[word]);
            let lost = self.idle.within(span.and(held));
            if lost.mask != 0 {
                both.set_idle(machine, lost, false);
            }
            if let (Some(ours), Some(theirs)) = (&self.pages[word], &other.pages[word])
                && Arc::ptr_eq(ours, theirs)
            {
                continue;
            }
            let theirs = other.partial.words[word] & (self.idle.words[word] | self.partial.words[word]);
            for node in span.and(theirs | (self.partial.words[word] & held)).members() {
                if let Some(ours) = self.free_cells(machine, node) {
                    both.narrow(machine, node, ours, other.free_cells(machine, node));
                }
            }
        }
        both
    }

    /// Keeps free in a node only the cells that `theirs` has too. At least one of the two is partly used.
    fn narrow(&mut self, machine: &Machine, node: u32, ours: &FreeCells, theirs: Option<&FreeCells>) {
        let layout = machine.layout_of(node);
        let common = theirs.map(|theirs| ours.intersection(theirs));
        if common.as_ref() == Some(ours) {
            return;
        }
        self.count_loss(layout, ours, common.as_ref());
        let held = common.is_none();
        self.edit(machine, node, |free_cells| {
            *free_cells = common.unwrap_or_else(|| layout.fresh.clone())
        });
        if held {
            self.idle.set(Span::of(node), false);
            self.idle_nodes -= 1;
        }
    }
}

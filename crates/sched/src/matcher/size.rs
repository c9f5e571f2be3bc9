// SPDX-License-Identifier: MPL-2.0
//! Keeping a job within the size limits of its queue.
//!
//! A request does not say how large its job will be: a whole node brings all its cores and GPUs, and slots span as
//! many nodes as it takes. So each place is measured once it is found. If it is too large, the matcher tries again with
//! the nodes in the order that adds the least of what was exceeded.

use std::cmp::Reverse;

use ferroflux_jobspec::policy::Size;

use super::{Attempt, Bias, Order};
use crate::MatchPolicy;
use crate::bits::{NodeSet, Span, directed};
use crate::machine::{Kind, Machine};
use crate::pattern::Placement;
use crate::stock::Take;
use crate::vacancy::Claim;

/// The most that a job may get.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct SizeLimit {
    pub most: Size,
    /// Whether the job gets all of each node that it is on.
    pub node_exclusive: bool,
}

impl SizeLimit {
    /// `None` if nothing is limited.
    pub fn new(most: Size, node_exclusive: bool) -> Option<SizeLimit> {
        (most != Size::UNLIMITED).then_some(SizeLimit { most, node_exclusive })
    }

    /// The nodes, cores and GPUs of a job that has `claims`.
    pub fn measure(self, machine: &Machine, claims: impl Iterator<Item = Claim>) -> Size {
        let (mut size, mut nodes) = (Size::default(), NodeSet::none(machine.node_count()));
        for claim in claims {
            let Some(span) = claim.nodes() else { continue };
            let added = span.and(!nodes.within(span).mask);
            nodes.set(added, true);
            size.nodes += added.len();
            match claim {
                Claim::Inside { node, take } if !self.node_exclusive => {
                    let cells = match take {
                        Take::Cells(cells) => cells,
                        Take::Share(cell) => Span::of(cell),
                        Take::Amount { .. } | Take::Visit(_) => continue,
                    };
                    let shelf = |kind| machine.layout_of(node).shelf(kind);
                    let count = |kind| shelf(kind).map_or(0, |shelf| cells.and(shelf.mask[cells.index()]).len());
                    size.cores += count(Kind::CORE);
                    size.gpus += count(Kind::GPU);
                }
                _ => {
                    for (layout, alike) in machine.by_layout(added) {
                        size.cores += layout.total(Kind::CORE) * alike.len();
                        size.gpus += layout.total(Kind::GPU) * alike.len();
                    }
                }
            }
        }
        size
    }

    /// Whether a job may have all of a node.
    pub fn admits_whole(self, machine: &Machine, node: u32) -> bool {
        let layout = machine.layout_of(node);
        layout.total(Kind::CORE) <= self.most.cores && layout.total(Kind::GPU) <= self.most.gpus
    }

    /// Whether `order` adds the least of something of which a place of this size has too much.
    pub(super) fn calls_for(self, order: Order, size: Size) -> bool {
        match order {
            Order::FewestNodes => size.nodes > self.most.nodes,
            Order::FewestGpus => size.gpus > self.most.gpus,
            Order::FewestCores => size.cores > self.most.cores,
            Order::Preferred | Order::Plain => false,
        }
    }
}

impl Attempt<'_> {
    /// The nodes of `scope` that have room, one in each span, sorted so that `units` take the least.
    pub(super) fn smallest_order(&self, placement: &Placement, units: u64, scope: &[Span]) -> Vec<Span> {
        let candidates = scope.iter().flat_map(|&span| self.candidates(placement, span).members());
        let mut nodes: Vec<u32> = directed(candidates, self.matcher.policy == MatchPolicy::High).collect();
        nodes.sort_by_cached_key(|&node| {
            let total = |kind| self.matcher.machine.layout_of(node).total(kind);
            let brings = match self.order {
                Order::FewestGpus => (total(Kind::GPU), total(Kind::CORE)),
                Order::FewestCores => (total(Kind::CORE), total(Kind::GPU)),
                Order::FewestNodes | Order::Preferred | Order::Plain => (0, 0),
            };
            // Among nodes that are equally good for the limit, the usual preferences hold.
            let tier = self.tiers(placement).iter().position(|tier| tier.contains(node));
            let is_second_choice = match self.matcher.bias {
                Some(Bias::Busy(now)) => now.idle().contains(node),
                Some(Bias::Free(now)) => !now.idle().contains(node),
                None => self.vacancy.idle().contains(node),
            };
            (brings, Reverse(self.capacity(placement, node).min(units)), tier, is_second_choice)
        });
        nodes.into_iter().map(Span::of).collect()
    }
}

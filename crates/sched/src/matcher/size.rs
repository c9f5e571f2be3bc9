// SPDX-License-Identifier: MPL-2.0
//! Keeping a job within the size limits of its queue.
//!
//! A request does not say how large its job will be: a whole node brings all its cores and GPUs, and slots span as
//! many nodes as it takes. So each place is measured once it is found. If it is too large, the matcher tries again with
//! the nodes in the order that adds the least of the resource that was over its limit.

use std::cmp::Reverse;

use ferroflux_jobspec::policy::Size;
use ferroflux_resource::GpuFraction;

use super::{Bias, MatchRun, NodeOrder};
use crate::MatchPolicy;
use crate::bits::{NodeSet, Span, directed};
use crate::free_cells::Take;
use crate::free_resources::ResourceClaim;
use crate::machine::{KindId, Machine};
use crate::pattern::NodeUnits;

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
    pub fn measure(self, machine: &Machine, claims: impl Iterator<Item = ResourceClaim>) -> Size {
        let (mut size, mut nodes) = (Size::default(), NodeSet::none(machine.node_count()));
        let mut gpu_parts = 0;
        for claim in claims {
            let Some(span) = claim.nodes() else { continue };
            let added = span.and(!nodes.within(span).mask);
            nodes.set(added, true);
            size.nodes += added.len();
            match claim {
                ResourceClaim::Inside { node, take } if !self.node_exclusive => {
                    let cells = match take {
                        Take::Cells(cells) => cells,
                        Take::Share(cell) => Span::of(cell),
                        Take::Fraction(_, fraction) => {
                            gpu_parts += u64::from(fraction.parts());
                            continue;
                        }
                        Take::Amount { .. } | Take::Visit(_) => continue,
                    };
                    let kind_index = |kind| machine.layout_of(node).kind_index(kind);
                    let count =
                        |kind| kind_index(kind).map_or(0, |kind_index| cells.and(kind_index.mask[cells.index()]).len());
                    size.cores += count(KindId::CORE);
                    size.gpus += count(KindId::GPU);
                }
                _ => {
                    for (layout, alike) in machine.by_layout(added) {
                        size.cores += layout.total(KindId::CORE) * alike.len();
                        size.gpus += layout.total(KindId::GPU) * alike.len();
                    }
                }
            }
        }
        size.gpus += gpu_parts.div_ceil(GpuFraction::PARTS.into());
        size
    }

    /// Whether a job may have all of a node.
    pub fn admits_whole(self, machine: &Machine, node: u32) -> bool {
        let layout = machine.layout_of(node);
        layout.total(KindId::CORE) <= self.most.cores && layout.total(KindId::GPU) <= self.most.gpus
    }

    /// Whether `order` minimizes a resource of which a place of this size has too much.
    pub(super) fn calls_for(self, order: NodeOrder, size: Size) -> bool {
        match order {
            NodeOrder::FewestNodes => size.nodes > self.most.nodes,
            NodeOrder::FewestGpus => size.gpus > self.most.gpus,
            NodeOrder::FewestCores => size.cores > self.most.cores,
            NodeOrder::Preferred | NodeOrder::IdleGpus | NodeOrder::Plain => false,
        }
    }
}

impl MatchRun<'_> {
    /// The nodes of `scope` that have room, one in each span, sorted so that `units` take the least.
    pub(super) fn smallest_order(&self, placement: &NodeUnits, units: u64, scope: &[Span]) -> Vec<Span> {
        let candidates = scope
            .iter()
            .flat_map(|&span| self.candidates(placement, span).members());
        let mut nodes: Vec<u32> = directed(candidates, self.matcher.policy == MatchPolicy::High).collect();
        nodes.sort_by_cached_key(|&node| {
            let total = |kind| self.matcher.machine.layout_of(node).total(kind);
            let brings = match self.order {
                NodeOrder::FewestGpus => (total(KindId::GPU), total(KindId::CORE)),
                NodeOrder::FewestCores => (total(KindId::CORE), total(KindId::GPU)),
                NodeOrder::FewestNodes | NodeOrder::Preferred | NodeOrder::IdleGpus | NodeOrder::Plain => (0, 0),
            };
            // Among nodes that are equally good for the limit, the usual preferences hold.
            let tier = self.tiers(placement).iter().position(|tier| tier.contains(node));
            let is_second_choice = match self.matcher.bias {
                Some(Bias::Busy(now)) => now.idle().contains(node),
                Some(Bias::Free(now)) => !now.idle().contains(node),
                None => self.available.idle().contains(node),
            };
            (
                brings,
                Reverse(self.capacity(placement, node).min(units)),
                tier,
                is_second_choice,
            )
        });
        nodes.into_iter().map(Span::of).collect()
    }
}

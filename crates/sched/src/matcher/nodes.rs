// SPDX-License-Identifier: MPL-2.0
//! Choosing nodes for the units of a placement.
//!
//! The nodes are gone through in rounds, the best first. Each node is given as many units as it can take.

use smallvec::{SmallVec, smallvec};

use super::{Bias, LocalityPolicy, MatchRun, NodeOrder, NodeSpace};
use crate::MatchPolicy;
use crate::bits::{NodeSet, Span, directed};
use crate::free_cells::{FreeCells, Take};
use crate::free_resources::{FreeResources, ResourceClaim};
use crate::grant::ClaimRole;
use crate::machine::KindId;
use crate::pattern::{Itemize, NodeUnits, NodeUse};

/// The nodes that a round looks at.
#[derive(Clone, Copy)]
enum NodeFilter<'a> {
    All,
    PartlyUsed,
    Idle,
    /// Those that are in the set, or those that are not.
    Set(&'a NodeSet, bool),
}

/// One pass over the nodes.
#[derive(Clone, Copy)]
struct Round<'a> {
    among: NodeFilter<'a>,
    /// Whether to take only the resources that the bias prefers.
    strict: bool,
    locality: LocalityPolicy,
}

impl<'a> MatchRun<'a> {
    pub(super) fn place_on_nodes(&mut self, placement: &NodeUnits, mut left: u64, scope: &[Span]) -> bool {
        if !matches!(
            self.order,
            NodeOrder::Preferred | NodeOrder::IdleGpus | NodeOrder::Plain
        ) {
            let nodes = self.smallest_order(placement, left, scope);
            let locality = if placement.local {
                LocalityPolicy::Prefer
            } else {
                LocalityPolicy::Ignore
            };
            let round = Round {
                among: NodeFilter::All,
                strict: false,
                locality,
            };
            return self.fill_in_rounds(placement, left, &[round], &nodes, false) == 0;
        }
        let tiers = self.tiers(placement);
        if tiers.is_empty() {
            return self.fill_by_policy(placement, left, scope) == 0;
        }
        for tier in tiers {
            let nodes: SmallVec<[Span; 16]> = scope
                .iter()
                .map(|&span| tier.within(span))
                .filter(|span| span.mask != 0)
                .collect();
            left = self.fill_by_policy(placement, left, &nodes);
            if left == 0 {
                return true;
            }
        }
        false
    }

    /// Sets of nodes of which each is used up before the next. There are none if all nodes are as good.
    pub(super) fn tiers<'t>(&self, placement: &'t NodeUnits) -> &'t [NodeSet]
    where
        'a: 't,
    {
        match self.matcher.bias {
            _ if self.order == NodeOrder::Plain => &[],
            Some(_) => self.matcher.tiers,
            None => &placement.tiers,
        }
    }

    /// Puts units on the nodes of `scope` as the match policy says, and returns how many found no room.
    fn fill_by_policy(&mut self, placement: &NodeUnits, left: u64, scope: &[Span]) -> u64 {
        let policy = self.matcher.policy;
        let compact = (policy == MatchPolicy::Compact).then(|| self.compact_order(placement, left, scope));
        let nodes = compact.as_deref().unwrap_or(scope);
        self.fill_in_rounds(
            placement,
            left,
            &self.rounds(placement),
            nodes,
            policy == MatchPolicy::High,
        )
    }

    /// Goes through `spans` once in each round, and returns how many units found no room.
    fn fill_in_rounds(
        &mut self,
        placement: &NodeUnits,
        mut left: u64,
        rounds: &[Round],
        spans: &[Span],
        descending: bool,
    ) -> u64 {
        let in_bulk = placement.node_use == NodeUse::Whole && placement.draws.is_empty() && !self.skips.is_active();
        for &round in rounds {
            for &span in directed(spans.iter(), descending) {
                let nodes = self.candidates(placement, self.among(round.among, span));
                if in_bulk && nodes.mask != 0 {
                    let nodes = nodes.first(left, descending);
                    self.take(ResourceClaim::Nodes(nodes), ClaimRole::Unit(placement.id));
                    left -= nodes.len();
                } else {
                    let mut nodes = directed(nodes.members(), descending);
                    while let Some(node) = nodes.next().filter(|_| left > 0) {
                        left -= self.use_node(placement, node, left, round);
                    }
                }
                if left == 0 {
                    return 0;
                }
            }
        }
        left
    }

    fn rounds(&self, placement: &NodeUnits) -> SmallVec<[Round<'a>; 4]> {
        let whole = placement.node_use == NodeUse::Whole;
        let biased = |among, strict| Round {
            among,
            strict,
            locality: LocalityPolicy::Ignore,
        };
        let mut rounds: SmallVec<[Round; 4]> = match self.matcher.bias {
            Some(Bias::Busy(now)) => {
                let busy = NodeFilter::Set(now.idle(), false);
                smallvec![biased(busy, true), biased(busy, false), biased(NodeFilter::All, false)]
            }
            Some(Bias::Free(now)) => {
                let (idle, partial) = (NodeFilter::Set(now.idle(), true), NodeFilter::Set(now.partial(), true));
                smallvec![
                    biased(NodeFilter::All, true),
                    biased(idle, false),
                    biased(partial, false),
                    biased(NodeFilter::All, false)
                ]
            }
            None => {
                let policy = self.matcher.policy;
                let packs = policy == MatchPolicy::First && !whole;
                let amongs = if packs {
                    &[NodeFilter::PartlyUsed, NodeFilter::Idle][..]
                } else {
                    &[NodeFilter::All]
                };
                let wants_locality = self.order != NodeOrder::Plain && placement.local;
                let fussy = wants_locality && !whole && policy != MatchPolicy::Compact;
                let usual = if wants_locality {
                    LocalityPolicy::Prefer
                } else {
                    LocalityPolicy::Ignore
                };
                let localities = fussy.then_some(LocalityPolicy::Require).into_iter().chain([usual]);
                let rounds = |locality| {
                    amongs.iter().map(move |&among| Round {
                        among,
                        strict: false,
                        locality,
                    })
                };
                localities.flat_map(rounds).collect()
            }
        };
        rounds.retain(|round| !(whole && round.strict));
        rounds
    }

    fn among(&self, among: NodeFilter, span: Span) -> Span {
        match among {
            NodeFilter::All => span,
            NodeFilter::PartlyUsed => self.available.partial().within(span),
            NodeFilter::Idle => self.available.idle().within(span),
            NodeFilter::Set(nodes, true) => nodes.within(span),
            NodeFilter::Set(nodes, false) => span.and(!nodes.within(span).mask),
        }
    }

    /// The nodes of `span` that are worth a closer look.
    pub(super) fn candidates(&self, placement: &NodeUnits, span: Span) -> Span {
        let available: &FreeResources = self.available;
        let partial = match placement.node_use {
            NodeUse::Whole => 0,
            _ if placement.with.needs.iter().any(|(kind, _)| *kind == KindId::CORE) => {
                available.open().within(span).mask
            }
            _ => available.partial().within(span).mask,
        };
        let named = self.is_named.as_ref().filter(|_| placement.node_use == NodeUse::Shared);
        let free = (available.idle().within(span).mask | partial) & !named.map_or(0, |named| named.within(span).mask);
        self.matcher.nodes.within(placement.hosts.within(span.and(free)))
    }

    /// The most units that a node could take, going by totals alone.
    pub(super) fn capacity(&self, placement: &NodeUnits, node: u32) -> u64 {
        let (machine, layout) = (self.matcher.machine, self.matcher.machine.layout_of(node));
        let Some(free_cells) = self.available.free_cells(machine, node) else {
            return 0;
        };
        let mut most = match placement.node_use {
            NodeUse::Packed if placement.with.needs.is_empty() => layout.cells.len() as u64,
            NodeUse::Packed => u64::MAX,
            NodeUse::Whole | NodeUse::Shared => 1,
        };
        if self.order == NodeOrder::IdleGpus && placement.shared_gpus > 0 {
            most = most.min(free_cells.free(layout, KindId::GPU) / placement.shared_gpus);
        }
        let inside = placement.room_in(layout, free_cells);
        most.min(inside)
            .min(machine.times_supplied(node, &placement.draws, self.available.above()))
    }

    /// The free cells of a node that the bias prefers.
    fn preferred(&self, node: u32, free_cells: &FreeCells) -> Option<FreeCells> {
        let machine = self.matcher.machine;
        Some(match self.matcher.bias? {
            Bias::Busy(now) => now
                .free_cells(machine, node)
                .map_or_else(|| free_cells.clone(), |free| free_cells.difference(free)),
            Bias::Free(now) => now.free_cells(machine, node).map_or_else(
                || free_cells.difference(free_cells),
                |free| free_cells.intersection(free),
            ),
        })
    }

    /// Puts at most `left` units on a node, and returns how many.
    fn use_node(&mut self, placement: &NodeUnits, node: u32, left: u64, round: Round) -> u64 {
        self.skips.looks += 1;
        let mut most = self.capacity(placement, node).min(left);
        while most > 0 && self.skips.skip_next() {
            most -= 1;
        }
        let mark = self.mark();
        let units = match placement.node_use {
            _ if most == 0 => return 0,
            NodeUse::Whole => {
                self.take(ResourceClaim::Nodes(Span::of(node)), ClaimRole::Unit(placement.id));
                1
            }
            NodeUse::Shared | NodeUse::Packed => self.fill_node(placement, node, most, round).unwrap_or(0),
        };
        if units > 0 && !self.draw(node, &placement.draws, units) {
            self.undo(mark);
            return 0;
        }
        units
    }

    fn fill_node(&mut self, placement: &NodeUnits, node: u32, mut most: u64, round: Round) -> Option<u64> {
        let (machine, layout) = (self.matcher.machine, self.matcher.machine.layout_of(node));
        // The node's own cell is held by a job that was given the rest of it.
        let free_cells = self
            .available
            .free_cells(machine, node)
            .filter(|free_cells| free_cells.can_share(0))?;
        let preferred = self.preferred(node, free_cells);
        if let Some(preferred) = preferred.as_ref().filter(|_| round.strict) {
            most = most.min(preferred.times_free(layout, &placement.with.needs, &layout.whole()));
        }
        let descending = self.matcher.policy == MatchPolicy::High;
        let room = NodeSpace {
            layout,
            free_cells,
            preferred: preferred.as_ref(),
            descending,
            locality: round.locality,
        };
        let model = machine.node(node).model;
        let (units, taken) = (most > 0).then(|| self.fill_cache.fill_up_to(room, model, placement, most))??;

        if placement.node_use == NodeUse::Shared {
            self.is_named
                .get_or_insert_with(|| NodeSet::none(machine.node_count()))
                .set(Span::of(node), true);
            self.named.push(node);
        }
        if taken.is_empty() {
            // The job holds nothing inside the node, so it takes a share of it. That keeps other jobs from taking the
            // whole node.
            let claim = ResourceClaim::Inside {
                node,
                take: Take::Share(0),
            };
            self.take(claim, ClaimRole::Unit(placement.id));
        } else if self.pattern.itemize == Itemize::Always {
            for _ in 0..units {
                let claim = ResourceClaim::Inside {
                    node,
                    take: Take::Visit(0),
                };
                self.take(claim, ClaimRole::Unit(placement.id));
            }
        }
        for (take, role) in taken {
            self.take(ResourceClaim::Inside { node, take }, role);
        }
        Some(units)
    }
}

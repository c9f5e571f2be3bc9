// SPDX-License-Identifier: MPL-2.0
//! Finding a place for a [`Pattern`] in a [`FreeResources`].
//!
//! The matcher is greedy. Where that can miss a place (see [`Pattern::exact`]), it then backtracks within a bound.

mod above;
mod compact;
mod fill_cache;
mod inside;
mod nodes;
mod room_count;
mod size;
mod skips;

use ferroflux_jobspec::policy::Size;

use crate::MatchPolicy;
use crate::bits::{NodeSet, Span};
use crate::free_resources::{FreeResources, ResourceClaim};
use crate::grant::{ClaimRole, Grant, GrantItem};
use crate::machine::{Cell, Machine};
use crate::pattern::{Pattern, Pick};
use fill_cache::FillCache;
use skips::{Skips, search};

pub(crate) use inside::{LocalityPolicy, NodeSpace};
pub(crate) use room_count::RoomCount;
pub(crate) use size::SizeLimit;

/// How many choices of nodes and containers a search may make.
const BUDGET: u32 = 20_000;
/// The same for a reservation, which is searched for at one moment after another.
const RESERVATION_BUDGET: u32 = 500;

/// Which resources a reservation prefers, going by those that are free now.
#[derive(Clone, Copy)]
pub(crate) enum Bias<'a> {
    /// Those that are in use, so that the others can be backfilled.
    Busy(&'a FreeResources),
    /// Those that are free, so that they are kept for the job.
    Free(&'a FreeResources),
}

/// Finds places for requests, among some nodes and by a match policy.
#[derive(Clone, Copy)]
pub(crate) struct Matcher<'a> {
    pub machine: &'a Machine,
    /// The nodes that the job may use.
    pub nodes: &'a NodeSet,
    pub policy: MatchPolicy,
    /// Whether the job gets the rest of each node that it is on.
    pub node_exclusive: bool,
    pub bias: Option<Bias<'a>>,
    /// For a reservation that may use nodes which are away: those that are up, and then the others. Otherwise empty.
    pub tiers: &'a [NodeSet],
}

/// The order in which one run of the matcher takes nodes.
#[derive(Clone, Copy, PartialEq, Eq)]
enum NodeOrder {
    /// By the match policy, sparing nodes with scarce resources and keeping slots within NUMA domains.
    Preferred,
    /// The same, but only nodes that have an idle GPU for each that the job shares.
    IdleGpus,
    /// By the match policy alone.
    Plain,
    /// The nodes with the most room first.
    FewestNodes,
    /// The nodes with the fewest GPUs first.
    FewestGpus,
    /// The nodes with the fewest cores first.
    FewestCores,
}

/// Why one run of the matcher failed.
#[derive(Clone, Copy)]
enum MatchFailure {
    NoRoom,
    /// It found a place of this size, which is over the job's limit.
    TooLarge(Size),
}

impl<'a> Matcher<'a> {
    /// A matcher for asking whether there is any place at all.
    pub fn any(machine: &'a Machine, nodes: &'a NodeSet) -> Self {
        Matcher {
            machine,
            nodes,
            policy: MatchPolicy::First,
            node_exclusive: false,
            bias: None,
            tiers: &[],
        }
    }

    /// Finds a place, and takes it out of `available`. If there is none, `available` is as it was.
    pub fn take(self, pattern: &Pattern, available: &mut FreeResources) -> Option<Grant> {
        if !has_enough(pattern, available) {
            return None;
        }
        let mut attempt = |matcher, order, skips: &mut Skips| {
            let (items, named, fill_cache) = Default::default();
            MatchRun {
                matcher,
                pattern,
                available,
                order,
                skips,
                items,
                named,
                is_named: None,
                fill_cache,
            }
            .run()
        };
        if pattern.shares_gpus
            && self.bias.is_none()
            && let Ok(grant) = attempt(self, NodeOrder::IdleGpus, &mut Skips::default())
        {
            return Some(grant);
        }
        let mut result = attempt(self, NodeOrder::Preferred, &mut Skips::default());
        if let Some(limit) = pattern.limit {
            for order in [NodeOrder::FewestNodes, NodeOrder::FewestGpus, NodeOrder::FewestCores] {
                if matches!(result, Err(MatchFailure::TooLarge(size)) if limit.calls_for(order, size)) {
                    result = attempt(self, order, &mut Skips::default());
                }
            }
        }
        let plain = Matcher {
            policy: MatchPolicy::First,
            bias: None,
            ..self
        };
        let budget = if let Some(Bias::Busy(_)) = self.bias {
            RESERVATION_BUDGET
        } else {
            BUDGET
        };
        match result {
            Ok(grant) => Some(grant),
            Err(_) if !pattern.exact => search(budget, |skips| attempt(plain, NodeOrder::Plain, skips).ok()),
            // A node that is visited twice has its amounts rounded up twice, so a simpler order may still fit.
            Err(_)
                if pattern
                    .with
                    .needs
                    .iter()
                    .any(|&(kind, _)| self.machine.kinds[kind].is_pooled()) =>
            {
                attempt(plain, NodeOrder::Plain, &mut Skips::default()).ok()
            }
            Err(_) => None,
        }
    }

    /// Finds a place, and leaves it free.
    pub fn find(self, pattern: &Pattern, available: &mut FreeResources) -> Option<Grant> {
        let grant = self.take(pattern, available)?;
        for claim in grant.claims().rev() {
            available.give(self.machine, claim);
        }
        Some(grant)
    }
}

/// Whether the totals of `available` are enough for `pattern`. If so, a match may still fail.
pub(crate) fn has_enough(pattern: &Pattern, available: &FreeResources) -> bool {
    available.idle_nodes() >= pattern.whole_nodes
        && pattern
            .with
            .needs
            .iter()
            .all(|&(kind, amount)| available.has_total(kind, amount))
}

/// One run of the matcher.
struct MatchRun<'a> {
    matcher: Matcher<'a>,
    pattern: &'a Pattern,
    available: &'a mut FreeResources,
    order: NodeOrder,
    skips: &'a mut Skips,
    /// The claims that have been taken so far.
    items: Vec<GrantItem>,
    /// The nodes that stand for a shared `node` of the request, which no other may be.
    named: Vec<u32>,
    /// The same as a set.
    is_named: Option<NodeSet>,
    fill_cache: FillCache,
}

/// A state of an [`MatchRun`] that it can be rolled back to.
#[derive(Clone, Copy, Default)]
struct UndoPoint {
    items: usize,
    named: usize,
}

impl MatchRun<'_> {
    fn run(mut self) -> Result<Grant, MatchFailure> {
        let scope = above::MatchScope {
            cell: None,
            nodes: &self.matcher.machine.nodes,
        };
        if !self.place(&self.pattern.with, 1, scope) {
            self.undo(UndoPoint::default());
            return Err(MatchFailure::NoRoom);
        }
        if let Some(limit) = self.pattern.limit {
            let listed = self.items.iter().filter(|item| item.role != ClaimRole::Withheld);
            let size = limit.measure(self.matcher.machine, listed.map(|item| item.claim));
            if size.check(limit.most).is_err() {
                self.undo(UndoPoint::default());
                return Err(MatchFailure::TooLarge(size));
            }
        }
        if self.matcher.node_exclusive {
            let partly = self
                .items
                .iter()
                .filter(|item| matches!(item.claim, ResourceClaim::Inside { .. }));
            for node in partly.filter_map(|item| item.claim.nodes()).collect::<Vec<_>>() {
                let rest = self.available.rest_of(self.matcher.machine, node);
                for claim in rest {
                    self.take(claim, ClaimRole::Listed);
                }
            }
        }
        Ok(Grant { items: self.items })
    }

    fn take(&mut self, claim: ResourceClaim, role: ClaimRole) {
        self.available.take(self.matcher.machine, claim);
        self.items.push(GrantItem { claim, role });
    }

    fn mark(&self) -> UndoPoint {
        UndoPoint {
            items: self.items.len(),
            named: self.named.len(),
        }
    }

    fn undo(&mut self, mark: UndoPoint) {
        for item in self.items.drain(mark.items..).rev() {
            self.available.give(self.matcher.machine, item.claim);
        }
        if let Some(is_named) = &mut self.is_named {
            for node in self.named.drain(mark.named..) {
                is_named.set(Span::of(node), false);
            }
        }
    }
}

impl Pick {
    /// Whether the `id` of the request allows a cell.
    fn accepts(&self, cell: &Cell) -> bool {
        self.ids
            .as_ref()
            .is_none_or(|ids| cell.id.is_some_and(|id| ids.contains(id)))
    }

    /// The role of a cell that is picked, and that of the rest of it if it is held.
    ///
    /// A job that asks for a container alone gets all in it. One that asks for some of its contents gets exactly those.
    fn roles(&self) -> (ClaimRole, ClaimRole) {
        if self.with.parts.is_empty() {
            (ClaimRole::Unit(self.id), ClaimRole::Listed)
        } else {
            (ClaimRole::Listed, ClaimRole::Withheld)
        }
    }
}

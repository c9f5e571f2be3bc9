// SPDX-License-Identifier: MPL-2.0
//! Finding a place for a [`Pattern`] in a [`Vacancy`].
//!
//! The matcher is greedy. Where that can miss a place (see [`Pattern::exact`]), it then backtracks within a bound.

mod above;
mod compact;
mod inside;
mod memo;
mod nodes;
mod script;
mod size;
mod tally;

use ferroflux_jobspec::policy::Size;

use crate::MatchPolicy;
use crate::bits::{NodeSet, Span};
use crate::grant::{Grant, Item, Role};
use crate::machine::{Cell, Machine};
use crate::pattern::{Pattern, Pick};
use crate::vacancy::{Claim, Vacancy};
use memo::Memo;
use script::{Script, search};

pub(crate) use inside::{Locality, Room};
pub(crate) use size::SizeLimit;
pub(crate) use tally::Tally;

/// How many choices of nodes and containers a search may make.
const BUDGET: u32 = 20_000;
/// The same for a reservation, which is searched for at one moment after another.
const RESERVATION_BUDGET: u32 = 500;

/// Which resources a reservation would rather have, going by what is free now.
#[derive(Clone, Copy)]
pub(crate) enum Bias<'a> {
    /// Those that are in use, so that the others can be backfilled.
    Busy(&'a Vacancy),
    /// Those that are free, so that they are kept for the job.
    Free(&'a Vacancy),
}

/// Where and how to look.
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
enum Order {
    /// By the match policy, sparing nodes with scarce resources and keeping slots within NUMA domains.
    Preferred,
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
enum Miss {
    NoRoom,
    /// It found a place of this size, which is over the job's limit.
    TooLarge(Size),
}

impl<'a> Matcher<'a> {
    /// A matcher for asking whether there is any place at all.
    pub fn any(machine: &'a Machine, nodes: &'a NodeSet) -> Self {
        Matcher { machine, nodes, policy: MatchPolicy::First, node_exclusive: false, bias: None, tiers: &[] }
    }

    /// Finds a place, and takes it out of `vacancy`. If there is none, `vacancy` is as it was.
    pub fn take(self, pattern: &Pattern, vacancy: &mut Vacancy) -> Option<Grant> {
        if !has_enough(pattern, vacancy) {
            return None;
        }
        let mut attempt = |matcher, order, script: &mut Script| {
            let (items, named, memo) = Default::default();
            Attempt { matcher, pattern, vacancy, order, script, items, named, is_named: None, memo }.run()
        };
        let mut result = attempt(self, Order::Preferred, &mut Script::default());
        if let Some(limit) = pattern.limit {
            for order in [Order::FewestNodes, Order::FewestGpus, Order::FewestCores] {
                if matches!(result, Err(Miss::TooLarge(size)) if limit.calls_for(order, size)) {
                    result = attempt(self, order, &mut Script::default());
                }
            }
        }
        let plain = Matcher { policy: MatchPolicy::First, bias: None, ..self };
        let budget = if let Some(Bias::Busy(_)) = self.bias { RESERVATION_BUDGET } else { BUDGET };
        match result {
            Ok(grant) => Some(grant),
            Err(_) if !pattern.exact => search(budget, |script| attempt(plain, Order::Plain, script).ok()),
            // A node that is come to twice rounds its amounts up twice.
            Err(_) if pattern.with.needs.iter().any(|&(kind, _)| self.machine.kinds[kind].is_pooled()) => {
                attempt(plain, Order::Plain, &mut Script::default()).ok()
            }
            Err(_) => None,
        }
    }

    /// Finds a place, and leaves it free.
    pub fn find(self, pattern: &Pattern, vacancy: &mut Vacancy) -> Option<Grant> {
        let grant = self.take(pattern, vacancy)?;
        grant.claims().rev().for_each(|claim| vacancy.give(self.machine, claim));
        Some(grant)
    }
}

/// Whether the totals of `vacancy` leave any hope for `pattern`.
pub(crate) fn has_enough(pattern: &Pattern, vacancy: &Vacancy) -> bool {
    vacancy.idle_nodes() >= pattern.whole_nodes
        && pattern.with.needs.iter().all(|&(kind, amount)| vacancy.has_total(kind, amount))
}

/// One run of the matcher.
struct Attempt<'a> {
    matcher: Matcher<'a>,
    pattern: &'a Pattern,
    vacancy: &'a mut Vacancy,
    order: Order,
    script: &'a mut Script,
    /// What has been taken out of the vacancy.
    items: Vec<Item>,
    /// The nodes that stand for a shared `node` of the request, which no other may be.
    named: Vec<u32>,
    /// The same as a set.
    is_named: Option<NodeSet>,
    memo: Memo,
}

/// A moment of an [`Attempt`] to go back to.
#[derive(Clone, Copy, Default)]
struct Mark {
    items: usize,
    named: usize,
}

impl Attempt<'_> {
    fn run(mut self) -> Result<Grant, Miss> {
        let scope = above::Scope { cell: None, nodes: &self.matcher.machine.nodes };
        if !self.place(&self.pattern.with, 1, scope) {
            self.undo(Mark::default());
            return Err(Miss::NoRoom);
        }
        if let Some(limit) = self.pattern.limit {
            let listed = self.items.iter().filter(|item| item.role != Role::Withheld);
            let size = limit.measure(self.matcher.machine, listed.map(|item| item.claim));
            if size.check(limit.most).is_err() {
                self.undo(Mark::default());
                return Err(Miss::TooLarge(size));
            }
        }
        if self.matcher.node_exclusive {
            let partly = self.items.iter().filter(|item| matches!(item.claim, Claim::Inside { .. }));
            for node in partly.filter_map(|item| item.claim.nodes()).collect::<Vec<_>>() {
                let rest = self.vacancy.rest_of(self.matcher.machine, node);
                rest.into_iter().for_each(|claim| self.take(claim, Role::Listed));
            }
        }
        Ok(Grant { items: self.items })
    }

    fn take(&mut self, claim: Claim, role: Role) {
        self.vacancy.take(self.matcher.machine, claim);
        self.items.push(Item { claim, role });
    }

    fn mark(&self) -> Mark {
        Mark { items: self.items.len(), named: self.named.len() }
    }

    fn undo(&mut self, mark: Mark) {
        self.items.drain(mark.items..).rev().for_each(|item| self.vacancy.give(self.matcher.machine, item.claim));
        if let Some(is_named) = &mut self.is_named {
            self.named.drain(mark.named..).for_each(|node| is_named.set(Span::of(node), false));
        }
    }
}

impl Pick {
    /// Whether the `id` of the request allows a cell.
    fn accepts(&self, cell: &Cell) -> bool {
        self.ids.as_ref().is_none_or(|ids| cell.id.is_some_and(|id| ids.contains(id)))
    }

    /// The role of a cell that is picked, and that of the rest of it if it is held.
    ///
    /// A job that asks for a container alone gets all in it. One that asks for some of its contents gets exactly those.
    fn roles(&self) -> (Role, Role) {
        if self.with.parts.is_empty() { (Role::Unit(self.id), Role::Listed) } else { (Role::Listed, Role::Withheld) }
    }
}

// SPDX-License-Identifier: MPL-2.0
//! A request (RFC 14) with its counts fixed and its types looked up in one machine, in the form that is matched.
//!
//! Every part is placed some number of times. These *units* are placed in order, and since all counts are even, the
//! number of a unit tells which instance of each enclosing slot it belongs to.

mod compile;
mod exact;
mod hosts;
mod scarcity;

use ferroflux_format::Idset;
use ferroflux_resource::GpuFraction;
use smallvec::SmallVec;

use crate::bits::NodeSet;
use crate::grant::Taken;
use crate::machine::KindId;
use crate::matcher::SizeLimit;

pub(crate) use compile::compile;

/// Amounts of several kinds, each above zero.
pub(crate) type Needs = SmallVec<[(KindId, u64); 3]>;

/// An index into [`Pattern::owners`].
pub(crate) type PartId = u32;

/// Adds `times` times `more` to `needs`.
pub(crate) fn add_needs(needs: &mut Needs, more: &[(KindId, u64)], times: u64) {
    for &(kind, amount) in more {
        match needs.iter_mut().find(|(known, _)| *known == kind) {
            Some((_, sum)) => *sum = sum.saturating_add(amount.saturating_mul(times)),
            None => needs.push((kind, amount.saturating_mul(times))),
        }
    }
}

/// One vertex of a request.
#[derive(Clone, Debug)]
pub(crate) enum PatternPart {
    /// Cells of one kind.
    Cells(Pick),
    /// An amount from pools of one kind.
    Amount(Pick),
    /// Instances of a slot.
    Slots(SlotGroup),
    /// Nodes, or room in nodes.
    Nodes(NodeUnits),
}

/// A number of cells of one kind.
#[derive(Clone, Debug)]
pub(crate) struct Pick {
    pub id: PartId,
    pub kind: KindId,
    pub count: u64,
    /// Whether each cell is held exclusively, with all of its contents.
    pub exclusive: bool,
    /// For GPUs that are not exclusive: the fraction of each, unless any number of jobs may share them.
    pub fraction: Option<GpuFraction>,
    pub ids: Option<Idset>,
    /// The contents that each cell must have.
    pub with: Contents,
    /// Whether any free cells of the kind will do, and taking them takes nothing else.
    pub loose: bool,
}

/// A number of slots with the same contents.
#[derive(Clone, Debug)]
pub(crate) struct SlotGroup {
    pub count: u64,
    pub with: Contents,
}

/// The parts below one vertex of a request, in the order in which they are placed.
#[derive(Clone, Debug, Default)]
pub(crate) struct Contents {
    pub parts: Vec<PatternPart>,
    /// The least amounts that one instance keeps from other jobs.
    pub needs: Needs,
}

/// How a [`NodeUnits`] uses nodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum NodeUse {
    /// Each unit is a node of its own, held as a whole.
    Whole,
    /// Each unit is on a node of its own, where other jobs may run too.
    Shared,
    /// Each unit is within a node, and a node takes as many as fit.
    Packed,
}

/// Units that each lie within one node.
#[derive(Clone, Debug)]
pub(crate) struct NodeUnits {
    pub id: PartId,
    pub count: u64,
    pub node_use: NodeUse,
    /// The resources that a unit takes inside its node.
    pub with: Contents,
    /// The amounts that a unit draws from the pools above its node.
    pub draws: Needs,
    /// The nodes that could take a unit if they were idle.
    pub hosts: NodeSet,
    /// The same nodes in the order in which to use them up, unless all are as good.
    pub tiers: Vec<NodeSet>,
    /// Whether it is proven that no other node could.
    pub certain: bool,
    /// Whether the first try always finds room in a node that has it.
    pub exact: bool,
    /// Whether its slots are large enough to straddle NUMA domains, and small enough not to.
    pub local: bool,
    /// How many GPUs a unit [shares](Pick::shares_gpus).
    pub shared_gpus: u64,
    /// The first fraction of a GPU that a unit asks for, and how many times it does.
    pub fractions: Option<(GpuFraction, u64)>,
}

/// The instances of a labelled slot.
#[derive(Clone, Debug)]
pub(crate) struct Label {
    pub name: String,
    pub instances: u64,
}

/// Which slots the units of a part belong to.
#[derive(Clone, Debug)]
pub(crate) struct SlotMembership {
    /// How many units the job has of the part.
    pub units: u64,
    /// Indices into [`Pattern::labels`].
    pub labels: SmallVec<[u32; 2]>,
    /// For whole nodes: where their contents go in each model of node.
    pub plans: Vec<Taken>,
}

/// When R lists the cores and GPUs of each slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Itemize {
    /// Never, since the slots take the cores and GPUs in order.
    Never,
    /// Only if NUMA domains have made the slots take them out of order.
    IfDisordered,
    Always,
}

/// A request, ready to be matched.
#[derive(Clone, Debug)]
pub(crate) struct Pattern {
    pub with: Contents,
    pub labels: Vec<Label>,
    pub owners: Vec<SlotMembership>,
    /// How many nodes it names.
    pub nodes: u64,
    /// How many of those it holds as a whole.
    pub whole_nodes: u64,
    /// Whether it asks only for nodes, cores and GPUs, which R can state without a graph.
    pub plain: bool,
    /// Whether any part [shares GPUs](Pick::shares_gpus).
    pub shares_gpus: bool,
    pub itemize: Itemize,
    /// Whether the first try finds a place whenever there is one. It can miss one where parts compete for the same
    /// resources.
    pub exact: bool,
    /// The most that the job may get, if its queue sets a limit.
    pub limit: Option<SizeLimit>,
}

impl PatternPart {
    /// The contents of each unit of the part.
    pub fn contents(&self) -> &Contents {
        match self {
            PatternPart::Cells(pick) | PatternPart::Amount(pick) => &pick.with,
            PatternPart::Slots(slots) => &slots.with,
            PatternPart::Nodes(placement) => &placement.with,
        }
    }

    pub fn count(&self) -> u64 {
        match self {
            PatternPart::Cells(pick) | PatternPart::Amount(pick) => pick.count,
            PatternPart::Slots(slots) => slots.count,
            PatternPart::Nodes(placement) => placement.count,
        }
    }

    pub fn is_loose(&self) -> bool {
        matches!(self, PatternPart::Cells(pick) | PatternPart::Amount(pick) if pick.loose)
    }
}

impl Pick {
    /// Whether it asks for GPUs that any number of jobs may use at once.
    pub fn shares_gpus(&self) -> bool {
        !self.exclusive && self.kind == KindId::GPU && self.fraction.is_none() && self.with.parts.is_empty()
    }
}

impl SlotGroup {
    /// Whether an instance is several things that are best kept in one NUMA domain.
    pub fn wants_locality(&self) -> bool {
        let several = !matches!(
            self.with.parts[..],
            [PatternPart::Amount(_) | PatternPart::Cells(Pick { count: 1, .. })]
        );
        several && self.with.parts.iter().all(PatternPart::is_loose)
    }
}

impl Contents {
    pub fn new(parts: Vec<PatternPart>) -> Contents {
        let mut needs = Needs::new();
        for part in &parts {
            match part {
                PatternPart::Cells(pick) if !pick.exclusive => {}
                PatternPart::Cells(pick) | PatternPart::Amount(pick) => {
                    add_needs(&mut needs, &[(pick.kind, 1)], pick.count)
                }
                PatternPart::Nodes(placement) => add_needs(&mut needs, &placement.draws, placement.count),
                PatternPart::Slots(_) => {}
            }
            add_needs(&mut needs, &part.contents().needs, part.count());
        }
        Contents { parts, needs }
    }

    /// Every part at any depth, with its number of units in one instance of the contents.
    pub fn walk(&self) -> impl Iterator<Item = (&PatternPart, u64)> {
        let mut pending: Vec<_> = self.parts.iter().rev().map(|part| (part, part.count())).collect();
        std::iter::from_fn(move || {
            let (part, units) = pending.pop()?;
            pending.extend(
                part.contents()
                    .parts
                    .iter()
                    .rev()
                    .map(|inner| (inner, units.saturating_mul(inner.count()))),
            );
            Some((part, units))
        })
    }

    /// Every placement at any depth, with its number of units in one instance of the contents.
    pub fn placements(&self) -> impl Iterator<Item = (&NodeUnits, u64)> {
        self.walk().filter_map(|(part, units)| match part {
            PatternPart::Nodes(placement) => Some((placement, units)),
            _ => None,
        })
    }
}

impl Pattern {
    /// The same pattern with a size limit.
    pub fn within(mut self, limit: Option<SizeLimit>) -> Pattern {
        // The matcher sorts nodes by size and not containers, so only a search finds a small enough rack.
        let has_containers = || {
            let is_container =
                |part: &PatternPart| matches!(part, PatternPart::Cells(pick) if !pick.kind.is_child() && !pick.loose);
            self.with.walk().any(|(part, _)| is_container(part))
        };
        self.exact &= limit.is_none() || !has_containers();
        Pattern { limit, ..self }
    }

    /// Whether every node that it is on is held as a whole.
    pub fn has_only_whole_nodes(&self) -> bool {
        self.with
            .placements()
            .all(|(placement, _)| placement.node_use == NodeUse::Whole)
    }

    /// The number of task slots.
    pub fn slot_count(&self) -> u64 {
        self.labels
            .iter()
            .map(|label| label.instances)
            .fold(0, u64::saturating_add)
    }
}

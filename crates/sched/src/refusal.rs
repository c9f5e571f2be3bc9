// SPDX-License-Identifier: MPL-2.0
//! Proving that a request can never be met, and saying why with the numbers.
//!
//! A request for which the matcher finds no place on the idle machine is refused even without a proof, since its job
//! would wait for ever.

use ferroflux_jobspec::policy::Excess;
use ferroflux_resource::Constraint;

use crate::bits::NodeSet;
use crate::machine::{KindId, Machine};
use crate::matcher::Matcher;
use crate::pattern::{NodeUnits, NodeUse, Pattern, PatternPart};
use crate::site::Site;

/// A job may always have this many slots, even if the machine has fewer cores.
const SLOTS_ALLOWED: u64 = 1 << 16;

/// Why a job can never run.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Infeasible {
    /// The machine has nothing of this type. The second field lists the types that it has.
    #[error("the job asks for {0:?}, but the instance has none; its types of resource are {1}")]
    UnknownType(String, String),
    /// This type is not counted in that unit.
    #[error("the job counts {0:?} in {1:?}, but the instance does not")]
    Unit(String, String),
    /// The `id` of a vertex of this type is not a set of ids.
    #[error("the id {1:?} of {0:?} is not a set of numbers such as \"0-3\"")]
    BadId(String, String),
    /// A slot has this `id`.
    #[error("the job gives a slot the id {0:?}, but slots have none; give it to a resource in the slot")]
    SlotId(String),
    /// The first type is asked for inside the second, which holds none.
    #[error("the job asks for {0:?} inside {1:?}, but no {1} contains any")]
    NotInside(String, String),
    /// The job would get no node.
    #[error("the job asks for no node or core to run on")]
    Nowhere,
    /// No node meets this constraint.
    #[error("no node meets the constraint {0}")]
    Constraint(String),
    /// There is too little of something.
    #[error("the job asks for {asked}, but {but}")]
    Short {
        /// The job's request, in words.
        asked: String,
        /// The resources that exist, in words.
        but: String,
    },
    /// There is enough of everything, but not arranged as the job asks.
    #[error("the instance has enough of each resource, but not in the arrangement that the job asks for")]
    Shape,
    /// A container of this type would take the nodes that the job asks for beside it.
    #[error(
        "the job asks for {0:?} beside nodes, but it would take the nodes that it serves and leave too few; \
         put the nodes inside it, or ask for it as not exclusive"
    )]
    Beside(String),
    /// The search for a place gave up, though nothing proves that there is none.
    #[error("no place was found for the job even on idle nodes: its parts compete for the same resources")]
    NoPlace,
    /// Every place that was found is over a limit of the job's queue.
    #[error(
        "the job would get more than its queue allows, counting each node that it is on and all of a whole node: {0}"
    )]
    TooLarge(Excess),
    /// The scheduler has a job with this id already.
    #[error("the scheduler has the job already")]
    Duplicate,
}

/// The most slots that a job may have. It bounds the size of R, since slots of a few bytes would fit without end.
pub(crate) fn most_slots(site: &Site) -> u64 {
    site.machine
        .total_inside(KindId::CORE, &site.present)
        .max(SLOTS_ALLOWED)
}

/// Checks that a pattern might fit the `allowed` nodes if they were up and idle.
pub(crate) fn check(
    site: &Site,
    pattern: &Pattern,
    constraint: &Constraint,
    allowed: &NodeSet,
) -> Result<(), Infeasible> {
    let checker = FeasibilityCheck {
        site,
        machine: &site.machine,
        allowed,
        narrowed: *allowed != site.present,
    };
    checker.check_constraint(constraint)?;
    checker.check_totals(pattern)?;
    match Matcher::any(&site.machine, allowed).take(pattern, &mut site.fresh.clone()) {
        Some(grant) if grant.listed().all(|claim| claim.nodes().is_none()) => Err(Infeasible::Nowhere),
        Some(_) => Ok(()),
        None => {
            checker.check_limit(pattern)?;
            for (placement, units) in pattern.with.placements() {
                checker.check_room(placement, units)?;
            }
            if pattern.exact {
                return Err(Infeasible::Shape);
            }
            crate::arrangement::check(&site.machine, &pattern.with)?;
            Err(Infeasible::NoPlace)
        }
    }
}

struct FeasibilityCheck<'a> {
    site: &'a Site,
    machine: &'a Machine,
    allowed: &'a NodeSet,
    /// Whether the constraints rule out any node.
    narrowed: bool,
}

impl FeasibilityCheck<'_> {
    fn check_constraint(&self, constraint: &Constraint) -> Result<(), Infeasible> {
        if self.allowed.len() > 0 || constraint.is_any() {
            return Ok(());
        }
        let unmet = |condition: &Constraint| {
            !self
                .machine
                .nodes_at(&condition.matching(&self.site.inventory))
                .overlaps(&self.site.present)
        };
        let culprit = constraint.conditions().into_iter().find(unmet);
        Err(Infeasible::Constraint(format!(
            "'{}'",
            culprit.as_ref().unwrap_or(constraint)
        )))
    }

    /// For a pattern that has no place: fails if it would have one but for its size limit.
    fn check_limit(&self, pattern: &Pattern) -> Result<(), Infeasible> {
        let Some(limit) = pattern.limit else { return Ok(()) };
        let unlimited = Pattern {
            limit: None,
            ..pattern.clone()
        };
        match Matcher::any(self.machine, self.allowed).take(&unlimited, &mut self.site.fresh.clone()) {
            Some(grant) => limit
                .measure(self.machine, grant.listed())
                .check(limit.most)
                .map_err(Infeasible::TooLarge),
            None => Ok(()),
        }
    }

    fn check_totals(&self, pattern: &Pattern) -> Result<(), Infeasible> {
        let short = |kind: KindId, asked: u64, total: u64| {
            if asked <= total {
                return Ok(());
            }
            let info = &self.machine.kinds[kind];
            let but = if !self.narrowed || !(info.inside || info.is_node) {
                format!("the instance has {}", info.words(total))
            } else if info.is_node {
                format!("its queue and constraints allow only {total}")
            } else {
                format!(
                    "the nodes that its queue and constraints allow have {}",
                    info.words(total)
                )
            };
            Err(Infeasible::Short {
                asked: info.words(asked),
                but,
            })
        };
        short(KindId::NODE, pattern.nodes, self.allowed.len())?;
        for &(kind, amount) in &pattern.with.needs {
            short(kind, amount, self.site.fresh.free_to(self.machine, kind, self.allowed))?;
        }
        for (part, _) in pattern.with.walk() {
            if let PatternPart::Cells(pick) = part {
                short(
                    pick.kind,
                    pick.count,
                    self.site.fresh.free_to(self.machine, pick.kind, self.allowed),
                )?;
            }
        }
        match (pattern.slot_count(), most_slots(self.site)) {
            (slots, most) if slots <= most => Ok(()),
            (slots, most) => Err(Infeasible::Short {
                asked: format!("{slots} slots"),
                but: format!("a job may have {most}"),
            }),
        }
    }

    /// Checks that the nodes could hold the units of one placement, if it had them to itself.
    fn check_room(&self, placement: &NodeUnits, units: u64) -> Result<(), Infeasible> {
        self.check_one_node(placement)?;
        let room_in = |node| {
            let layout = self.machine.layout_of(node);
            let times = placement.room_in(layout, &layout.fresh);
            let supplied = self
                .machine
                .times_supplied(node, &placement.draws, self.site.fresh.above());
            times.min(supplied).min(if placement.node_use == NodeUse::Packed {
                u64::MAX
            } else {
                1
            })
        };
        let room = placement
            .hosts
            .intersection(self.allowed)
            .members()
            .map(room_in)
            .fold(0, u64::saturating_add);
        if room >= units || !placement.certain {
            return Ok(());
        }
        let needs = placement.with.needs.iter().chain(&placement.draws);
        let each: Vec<_> = needs
            .map(|&(kind, amount)| self.machine.kinds[kind].words(amount))
            .chain(placement.fractions.map(|(fraction, _)| format!("{fraction} of a gpu")))
            .collect();
        let each = if each.is_empty() {
            "of a certain type or id".to_owned()
        } else {
            format!("with {}", each.join(" and "))
        };
        let (noun, plural) = (
            if placement.node_use == NodeUse::Packed {
                "slot"
            } else {
                "node"
            },
            if units == 1 { "" } else { "s" },
        );
        let but = match room {
            0 => "no node that it may use is built that way".to_owned(),
            _ => format!("the nodes that it may use have room for {room}"),
        };
        Err(Infeasible::Short {
            asked: format!("{units} {noun}{plural} {each}"),
            but,
        })
    }

    fn check_one_node(&self, placement: &NodeUnits) -> Result<(), Infeasible> {
        let above = self.site.fresh.above();
        let most = |of_node: &dyn Fn(u32) -> u64| self.allowed.members().map(of_node).max().unwrap_or(0);
        let inside = placement
            .with
            .needs
            .iter()
            .map(|&(kind, amount)| (kind, amount, most(&|node| self.machine.layout_of(node).total(kind))));
        let drawn = placement.draws.iter().map(|&(kind, amount)| {
            (
                kind,
                amount,
                most(&|node| self.machine.times_supplied(node, &[(kind, 1)], above)),
            )
        });
        let Some((kind, amount, most)) = inside.chain(drawn).find(|(_, amount, most)| amount > most) else {
            return Ok(());
        };
        let info = &self.machine.kinds[kind];
        let but = format!("no node that it may use has more than {}", info.words(most));
        Err(Infeasible::Short {
            asked: format!("{} on one node", info.words(amount)),
            but,
        })
    }
}

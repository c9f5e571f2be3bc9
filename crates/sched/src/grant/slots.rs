// SPDX-License-Identifier: MPL-2.0
//! Which cores and GPUs each labelled slot got: the key `execution.slots` of R.

use std::collections::BTreeMap;

use ferroflux_format::Idset;
use ferroflux_resource::{Children, Group, ResourceSet, Slots};

use super::render::groups;
use super::{ClaimRole, Grant};
use crate::bits::Span;
use crate::free_cells::Take;
use crate::free_resources::ResourceClaim;
use crate::machine::Machine;
use crate::pattern::{Itemize, PartId, Pattern};

/// Assigns the units of a grant to the instances of its slots.
struct SlotAssigner<'a> {
    machine: &'a Machine,
    pattern: &'a Pattern,
    /// For each part, how many of its units have been assigned.
    assigned: Vec<u64>,
    /// For each label, the cores and GPUs of each instance.
    hands: Vec<Vec<Vec<ResourceClaim>>>,
}

/// The cores and GPUs of each slot. It is empty if they follow from the order of those in `resources`.
pub(super) fn itemize(machine: &Machine, pattern: &Pattern, grant: &Grant, resources: &ResourceSet) -> Slots {
    if pattern.itemize == Itemize::Never {
        return Slots::new();
    }
    let hands = pattern
        .labels
        .iter()
        .map(|label| vec![Vec::new(); label.instances as usize])
        .collect();
    let mut assigner = SlotAssigner {
        machine,
        pattern,
        assigned: vec![0; pattern.owners.len()],
        hands,
    };
    for item in &grant.items {
        assigner.assign(item.claim, item.role);
    }
    let mut slots = Slots::new();
    for (label, hands) in pattern.labels.iter().zip(assigner.hands) {
        let mut instances: Vec<_> = hands.iter().map(|hand| slot_groups(machine, hand)).collect();
        instances.sort_by_key(|groups| {
            groups
                .first()
                .map(|group| (group.ranks.first(), group.children.cores.first()))
        });
        slots.insert(label.name.clone(), instances);
    }
    if pattern.itemize == Itemize::IfDisordered && slots.values().all(|slots| are_in_order(slots, resources)) {
        slots.clear();
    }
    slots
}

impl SlotAssigner<'_> {
    fn assign(&mut self, claim: ResourceClaim, role: ClaimRole) {
        let (ClaimRole::Unit(part), machine) = (role, self.machine) else {
            return;
        };
        match claim {
            ResourceClaim::Nodes(span) => {
                for node in span.members() {
                    self.deal_unit(part, [ResourceClaim::Nodes(Span::of(node))]);
                    let plan = &self.pattern.owners[part as usize].plans[machine.node(node).model as usize];
                    for &(take, role) in plan {
                        self.assign(ResourceClaim::Inside { node, take }, role);
                    }
                }
            }
            ResourceClaim::Inside {
                node,
                take: Take::Cells(span),
            } => {
                for cell in span.members() {
                    let all_of_it = Span::covering(machine.layout_of(node).subtree(cell));
                    self.deal_unit(
                        part,
                        all_of_it.map(|span| ResourceClaim::Inside {
                            node,
                            take: Take::Cells(span),
                        }),
                    );
                }
            }
            ResourceClaim::Above(Take::Cells(span)) => {
                for cell in span.members() {
                    self.deal_unit(
                        part,
                        machine.reach(cell).nodes.iter().copied().map(ResourceClaim::Nodes),
                    );
                }
            }
            ResourceClaim::Inside { .. } | ResourceClaim::Above(_) => self.deal_unit(part, [claim]),
        }
    }

    fn deal_unit(&mut self, part: PartId, claims: impl IntoIterator<Item = ResourceClaim>) {
        let (owner, assigned) = (&self.pattern.owners[part as usize], &mut self.assigned[part as usize]);
        for claim in claims {
            for &label in &owner.labels {
                let units_in_each = owner.units / self.pattern.labels[label as usize].instances;
                self.hands[label as usize][(*assigned / units_in_each) as usize].push(claim);
            }
        }
        *assigned += 1;
    }
}

/// The groups of one slot, by lowest rank. A whole node stands for anything that the slot has inside it.
fn slot_groups(machine: &Machine, hand: &[ResourceClaim]) -> Vec<Group> {
    let mut whole = Idset::new();
    for claim in hand {
        if let ResourceClaim::Nodes(span) = claim {
            whole.extend(span.members());
        }
    }
    let stands_alone =
        |claim: &ResourceClaim| !matches!(claim, ResourceClaim::Inside { node, .. } if whole.contains(*node));
    let mut groups = groups(machine, hand.iter().copied().filter(stands_alone));
    groups.sort_by_key(|group| group.ranks.first());
    groups
}

/// Whether each slot has the lowest cores and GPUs of its rank that the slots before it left.
fn are_in_order(slots: &[Vec<Group>], resources: &ResourceSet) -> bool {
    let mut left: BTreeMap<_, Children> = resources
        .children_by_rank()
        .map(|(rank, all)| (rank.0, all.clone()))
        .collect();
    slots.iter().flatten().all(|Group { ranks, children }| {
        let Some(left) = ranks.first().and_then(|rank| left.get_mut(&rank)) else {
            return false;
        };
        let lowest = left.combine(children, |left, ours| left.lowest(ours.len()));
        *left = left.combine(children, Idset::difference);
        lowest == *children
    })
}

// SPDX-License-Identifier: MPL-2.0
//! Which nodes could take a unit of a placement. Each model of node is tried once.

use ferroflux_format::{Hostlist, Idset};
use ferroflux_jobspec::Resource;

use super::{Contents, Needs, NodeUnits, NodeUse, PartId, PatternPart, exact, scarcity};
use crate::Infeasible;
use crate::bits::NodeSet;
use crate::free_cells::FreeCells;
use crate::grant::Taken;
use crate::machine::{CellLayout, KindId, Machine};
use crate::matcher::{LocalityPolicy, NodeSpace};

impl NodeUnits {
    /// A placement on nodes of one kind, or of any. It comes with where its contents go in each model of node.
    pub(super) fn new(
        machine: &Machine,
        (id, count, node_use): (PartId, u64, NodeUse),
        (with, draws): (Contents, Needs),
        kind: Option<KindId>,
    ) -> (NodeUnits, Vec<Taken>) {
        let (hosts, exact) = (
            NodeSet::none(machine.node_count()),
            exact::inside(&with, node_use == NodeUse::Packed),
        );
        let wants_locality = with
            .walk()
            .any(|(part, _)| matches!(part, PatternPart::Slots(slots) if slots.wants_locality()));
        let shared_gpus = with
            .walk()
            .filter(|(part, _)| matches!(part, PatternPart::Cells(pick) if pick.shares_gpus()))
            .fold(0, |sum, (_, units)| units.saturating_add(sum));
        let fractions = with.walk().find_map(|(part, units)| match part {
            PatternPart::Cells(pick) => Some((pick.fraction?, units)),
            _ => None,
        });
        let mut placement = NodeUnits {
            id,
            count,
            node_use,
            with,
            draws,
            hosts,
            tiers: Vec::new(),
            certain: true,
            exact,
            local: false,
            shared_gpus,
            fractions,
        };
        let mut plans = Vec::with_capacity(machine.models.len());
        for layout in machine.models.iter().map(|model| &model.layout) {
            let room = |locality| NodeSpace {
                layout,
                free_cells: &layout.fresh,
                preferred: None,
                descending: false,
                locality,
            };
            let has_enough = layout.fresh.times_free(layout, &placement.with.needs, &layout.whole()) > 0;
            let eligible = has_enough && kind.is_none_or(|kind| kind == layout.cell(0).kind);
            let plan = eligible
                .then(|| room(LocalityPolicy::Prefer).fill(&placement, 1))
                .flatten();
            placement.certain &= plan.is_some() || !eligible || exact;
            if plan.is_some() && wants_locality && !placement.local && !layout.domains.is_empty() {
                placement.local = room(LocalityPolicy::Require).fill(&placement, 1).is_some();
            }
            plans.push(plan);
        }
        for (model, nodes) in machine.nodes.iter().flat_map(|&span| machine.by_model(span)) {
            placement.hosts.set(nodes, plans[model].is_some());
        }
        let models: Vec<usize> = (0..plans.len()).filter(|&model| plans[model].is_some()).collect();
        placement.tiers = scarcity::tiers(machine, &placement, &models);
        (placement, plans.into_iter().map(Option::unwrap_or_default).collect())
    }

    /// The most units that the free cells of a node could take, going by totals alone.
    pub fn room_in(&self, layout: &CellLayout, free_cells: &FreeCells) -> u64 {
        let room = free_cells.times_free(layout, &self.with.needs, &layout.whole());
        match self.fractions {
            Some((fraction, times)) => room.min(free_cells.fractions_free(layout, fraction) / times),
            None => room,
        }
    }

    /// Keeps only the nodes that the `id` of a request names, by their numbers or by their host names.
    pub(super) fn narrow_to_ids(&mut self, machine: &Machine, vertex: &Resource) -> Result<(), Infeasible> {
        let Some(text) = &vertex.id else { return Ok(()) };
        let names = match text.parse::<Idset>() {
            Ok(ids) => Ok(ids),
            Err(_) => Err(text
                .parse::<Hostlist>()
                .map_err(|_| Infeasible::BadId(vertex.kind.clone(), text.clone()))?),
        };
        self.hosts = self.hosts.filter(|node| {
            let pool = &machine.graph.vertex(machine.node(node).vertex).pool;
            match &names {
                Ok(ids) => pool
                    .id
                    .and_then(|id| id.try_into().ok())
                    .is_some_and(|id| ids.contains(id)),
                Err(hosts) => hosts.contains(&pool.name()),
            }
        });
        Ok(())
    }
}

// SPDX-License-Identifier: MPL-2.0
//! Finding the claims of a job that already runs, from its R.
//!
//! Cores and GPUs are read from `R_lite`, and all else from the subgraph. Without a subgraph, a job that has all cores
//! and GPUs of a node is taken to hold the node, unless it has only a fraction of one of those GPUs.

use std::collections::BTreeMap;

use ferroflux_format::{Idset, Rank};
use ferroflux_resource::graph::PartId;
use ferroflux_resource::{Children, GpuFractions, GraphError, ResourceSet, Selection};

use crate::bits::{Span, spans_of};
use crate::free_cells::Take;
use crate::free_resources::{FreeResources, ResourceClaim};
use crate::machine::{CellLayout, KindId, Machine};

/// Why a job can't be given back the resources that it had.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum RestoreError {
    /// The scheduler knows the job already.
    #[error("the scheduler has the job already")]
    Duplicate,
    /// A rank has fewer cores or GPUs than the job had there.
    #[error("rank {0} no longer has {1}")]
    Missing(Rank, Children),
    /// Another job has some of the resources.
    #[error("another job has some of its resources")]
    Taken,
    /// Its subgraph is not part of the machine.
    #[error(transparent)]
    Graph(#[from] GraphError),
}

struct Restorer<'a> {
    machine: &'a Machine,
    available: &'a mut FreeResources,
    claims: Vec<ResourceClaim>,
}

/// Takes the resources of a job out of `available`, but for the ranks that it has `freed`.
///
/// Ranks that the machine lacks are passed over: a node can be excluded while a job still runs on it.
pub(crate) fn restore(
    machine: &Machine,
    available: &mut FreeResources,
    resources: &ResourceSet,
    freed: &Idset,
) -> Result<Vec<ResourceClaim>, RestoreError> {
    let lacked = resources
        .ranks()
        .ranks()
        .filter(|&rank| machine.node_at(rank).is_none())
        .collect();
    let kept = resources.after_release(&freed.union(&lacked));
    let shorthand = kept
        .scheduling
        .as_ref()
        .is_some_and(|scheduling| scheduling.is_shorthand());
    let selection = kept
        .graph()
        .map(|subgraph| machine.graph.locate(subgraph, shorthand))
        .transpose()?;
    let mut restorer = Restorer {
        machine,
        available,
        claims: Vec::new(),
    };
    let result = restorer.restore(&kept, selection.as_ref(), freed);
    let Restorer { available, claims, .. } = restorer;
    if let Err(error) = result {
        available.give_all(machine, &claims);
        return Err(error);
    }
    Ok(claims)
}

impl Restorer<'_> {
    fn take(&mut self, claim: ResourceClaim) -> Result<(), RestoreError> {
        if !self.available.has(self.machine, claim) {
            return Err(RestoreError::Taken);
        }
        self.available.take(self.machine, claim);
        match (self.claims.last_mut(), claim) {
            (Some(ResourceClaim::Nodes(last)), ResourceClaim::Nodes(next)) if last.word == next.word => {
                last.mask |= next.mask
            }
            _ => self.claims.push(claim),
        }
        Ok(())
    }

    fn restore(
        &mut self,
        kept: &ResourceSet,
        selection: Option<&Selection>,
        freed: &Idset,
    ) -> Result<(), RestoreError> {
        let machine = self.machine;
        let vertices: BTreeMap<_, _> = selection.iter().flat_map(|it| it.vertices.iter().copied()).collect();
        let parts: BTreeMap<_, _> = selection
            .iter()
            .flat_map(|it| &it.nodes)
            .map(|it| (it.node, &it.parts[..]))
            .collect();
        for (node, children) in kept
            .children_by_rank()
            .filter_map(|(rank, it)| Some((machine.node_at(rank)?, it)))
        {
            let (vertex, all) = (machine.node(node).vertex, &machine.model_of(node).children);
            let missing = children.combine(all, Idset::difference);
            if !missing.is_empty() {
                return Err(RestoreError::Missing(machine.node(node).rank, missing));
            }
            let rank = machine.node(node).rank;
            let has_fraction = || kept.gpu_fractions.range((rank, 0)..=(rank, u32::MAX)).next().is_some();
            let whole = match selection {
                Some(_) => vertices.contains_key(&vertex),
                None => children == all && self.available.idle().contains(node) && !has_fraction(),
            };
            if whole {
                self.take(ResourceClaim::Nodes(Span::of(node)))?;
            } else {
                self.restore_inside(node, children, &kept.gpu_fractions, parts.get(&vertex).copied())?;
            }
        }
        let cells = vertices
            .iter()
            .filter_map(|(&vertex, &amount)| Some((machine.cell_of(vertex)?, amount)));
        self.restore_above(cells.collect(), freed)
    }

    fn restore_inside(
        &mut self,
        node: u32,
        children: &Children,
        fractions: &GpuFractions,
        parts: Option<&[(PartId, u64)]>,
    ) -> Result<(), RestoreError> {
        let layout = self.machine.layout_of(node);
        let amounts = parts.map(|parts| parts.iter().copied().collect::<BTreeMap<_, _>>());
        let (mut held, mut takes) = (Vec::new(), Vec::new());
        for (number, cell) in (0..).zip(&layout.cells).skip(1) {
            let amount = amounts
                .as_ref()
                .map(|amounts| amounts.get(&PartId(cell.vertex)).copied());
            let listed = |ids: &Idset| cell.id.is_some_and(|id| ids.contains(id));
            if cell.kind == KindId::GPU
                && let Some(&fraction) = cell
                    .id
                    .and_then(|id| fractions.get(&(self.machine.node(node).rank, id)))
            {
                takes.push(Take::Fraction(number, fraction));
                continue;
            }
            match (cell.kind, amount) {
                (KindId::CORE, _) if !listed(&children.cores) => {}
                (KindId::GPU, _) if !listed(&children.gpus) => {}
                (KindId::CORE | KindId::GPU, Some(None | Some(0))) => takes.push(Take::Share(number)),
                (KindId::CORE | KindId::GPU, _) => held.push(number),
                (_, Some(Some(amount))) => match take_of(layout, number, amount) {
                    Take::Cells(_) => held.push(number),
                    take => takes.push(take),
                },
                _ => {}
            }
        }
        takes.extend(spans_of(held.iter().copied()).into_iter().map(Take::Cells));
        if takes.is_empty() {
            takes.push(Take::Share(0));
        }
        for take in takes {
            self.take(ResourceClaim::Inside { node, take })?;
        }
        for cell in held {
            let rest = self
                .available
                .free_cells(self.machine, node)
                .map(|free_cells| free_cells.remainder(layout, layout.below(cell)));
            for take in rest.into_iter().flatten() {
                self.take(ResourceClaim::Inside { node, take })?;
            }
        }
        Ok(())
    }

    fn restore_above(&mut self, cells: Vec<(u32, u64)>, freed: &Idset) -> Result<(), RestoreError> {
        let (machine, freed) = (self.machine, self.machine.nodes_at(freed));
        let takes = || {
            cells
                .iter()
                .map(|&(cell, amount)| (cell, take_of(&machine.above, cell, amount)))
        };
        for (_, take) in takes() {
            self.take(ResourceClaim::Above(take))?;
        }
        for (cell, _) in takes().filter(|(_, take)| matches!(take, Take::Cells(_))) {
            let rest = self.available.remainder(machine, cell).into_iter();
            for claim in rest.filter_map(|claim| claim.split(&freed).1) {
                self.take(claim)?;
            }
        }
        Ok(())
    }
}

/// The part of a cell that an amount, in the unit of the cell's vertex, stands for. An amount of 0 means that it is
/// shared.
fn take_of(layout: &CellLayout, cell: u32, amount: u64) -> Take {
    match layout.pool_at(cell) {
        Some(pool) => Take::Amount {
            pool,
            amount: amount.saturating_mul(layout.pool(pool).grain),
        },
        None if amount == 0 => Take::Share(cell),
        None => Take::Cells(Span::of(cell)),
    }
}

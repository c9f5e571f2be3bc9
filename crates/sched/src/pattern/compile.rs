// SPDX-License-Identifier: MPL-2.0
//! Turning the resources of a jobspec into a [`Pattern`]. A range counts as its minimum.
//!
//! Exclusivity is inherited, and a slot turns it on. A leaf of the request is a resource that the job wants to use,
//! so it is exclusive unless it says otherwise itself. A node is the exception: it only inherits its exclusivity.

use std::cmp::Reverse;

use ferroflux_jobspec::Resource;
use smallvec::SmallVec;

use super::{
    Contents, Itemize, Label, Needs, NodeUnits, NodeUse, PartId, Pattern, PatternPart, Pick, SlotGroup, SlotMembership,
};
use super::{add_needs, exact};
use crate::Infeasible;
use crate::machine::{KindId, Machine};

/// The settings that a vertex of a request inherits from those that contain it.
#[derive(Clone)]
struct Inherited {
    /// How many times the job has the container.
    instances: u64,
    exclusive: bool,
    labels: SmallVec<[u32; 2]>,
}

/// Where a type is looked for, when no node encloses it.
#[derive(Clone, Copy, PartialEq, Eq)]
enum VertexLevel {
    Inside,
    Node,
    /// A pool above the nodes.
    Pool,
    /// Something else above the nodes, such as a rack.
    Above,
}

struct Compiler<'a> {
    machine: &'a Machine,
    labels: Vec<Label>,
    owners: Vec<SlotMembership>,
}

pub(crate) fn compile(machine: &Machine, resources: &[Resource]) -> Result<Pattern, Infeasible> {
    let mut compiler = Compiler {
        machine,
        labels: Vec::new(),
        owners: Vec::new(),
    };
    let scope = Inherited {
        instances: 1,
        exclusive: false,
        labels: SmallVec::new(),
    };
    for slot in Resource::walk(resources).filter(|vertex| vertex.is_slot()) {
        check_slot(slot)?;
    }
    let (with, unplaced) = compiler.above(resources, &scope, false)?;
    if !unplaced.is_empty() {
        return Err(Infeasible::Nowhere);
    }
    let count = |tenures: &[NodeUse]| {
        let placements = with
            .placements()
            .filter(|(placement, _)| tenures.contains(&placement.node_use));
        placements.map(|(_, units)| units).fold(0, u64::saturating_add)
    };
    let is_plain = |vertex: &Resource| match vertex.kind.as_str() {
        Resource::SLOT | Resource::NODE => true,
        Resource::CORE | Resource::GPU => vertex.exclusive != Some(false),
        _ => false,
    };
    let shares_gpus = with.placements().any(|(placement, _)| placement.shared_gpus > 0);
    Ok(Pattern {
        nodes: count(&[NodeUse::Whole, NodeUse::Shared]),
        whole_nodes: count(&[NodeUse::Whole]),
        plain: Resource::walk(resources).all(is_plain),
        shares_gpus,
        itemize: itemize(&with),
        exact: exact::above(machine, &with, false),
        limit: None,
        labels: compiler.labels,
        owners: compiler.owners,
        with,
    })
}

/// A slot is not a vertex of the graph, so it has no id or unit to match.
fn check_slot(slot: &Resource) -> Result<(), Infeasible> {
    match (&slot.id, slot.unit.as_deref()) {
        (Some(id), _) => Err(Infeasible::SlotId(id.clone())),
        (None, None | Some("")) => Ok(()),
        (None, Some(unit)) => Err(Infeasible::Unit(slot.kind.clone(), unit.to_owned())),
    }
}

/// Decides whether R lists each slot. Only slots of cores, GPUs and amounts, perhaps on nodes, can be left unlisted.
fn itemize(contents: &Contents) -> Itemize {
    let [PatternPart::Nodes(placement)] = &contents.parts[..] else {
        return Itemize::Always;
    };
    let [PatternPart::Slots(slots)] = &placement.with.parts[..] else {
        return Itemize::Always;
    };
    if !slots.with.parts.iter().all(PatternPart::is_loose) {
        Itemize::Always
    } else if placement.local {
        Itemize::IfDisordered
    } else {
        Itemize::Never
    }
}

impl Inherited {
    /// The scope for the contents of `vertex`.
    fn within(&self, vertex: &Resource) -> Inherited {
        Inherited {
            instances: self.instances.saturating_mul(vertex.count.min()),
            exclusive: vertex.exclusive.unwrap_or(self.exclusive || vertex.is_slot()),
            labels: self.labels.clone(),
        }
    }
}

impl Compiler<'_> {
    fn kind(&self, vertex: &Resource) -> Result<KindId, Infeasible> {
        self.machine.kinds.find(&vertex.kind).ok_or_else(|| {
            let known = self
                .machine
                .kinds
                .iter()
                .filter(|(_, info)| info.exists())
                .map(|(_, info)| &*info.name);
            Infeasible::UnknownType(vertex.kind.clone(), known.collect::<Vec<_>>().join(", "))
        })
    }

    /// The level of a vertex. A slot has the highest level of its contents, and pools fit in at any level.
    fn level(&self, vertex: &Resource, in_slot: bool) -> Result<VertexLevel, Infeasible> {
        if vertex.is_slot() {
            let levels = vertex
                .with
                .iter()
                .map(|inner| self.level(inner, true))
                .collect::<Result<Vec<_>, _>>()?;
            let highest = [VertexLevel::Above, VertexLevel::Node, VertexLevel::Inside]
                .into_iter()
                .find(|level| levels.contains(level));
            return Ok(highest.unwrap_or(VertexLevel::Pool));
        }
        let kind = self.kind(vertex)?;
        Ok(match &self.machine.kinds[kind] {
            info if info.is_node => VertexLevel::Node,
            info if info.inside && (in_slot || !info.above) => VertexLevel::Inside,
            info if info.is_pooled() => VertexLevel::Pool,
            _ => VertexLevel::Above,
        })
    }

    /// The count of a vertex in the base unit of its kind.
    fn amount(&self, vertex: &Resource, kind: KindId) -> Result<u64, Infeasible> {
        let info = &self.machine.kinds[kind];
        let worth = match vertex.unit.as_deref() {
            None | Some("") => info.grain,
            Some(_) if vertex.gpu_fraction().is_some() => 1,
            Some(unit) => info
                .worth(unit)
                .ok_or_else(|| Infeasible::Unit(vertex.kind.clone(), unit.to_owned()))?,
        };
        Ok(vertex.count.min().saturating_mul(worth))
    }

    fn owner(&mut self, scope: &Inherited) -> PartId {
        self.owners.push(SlotMembership {
            units: scope.instances,
            labels: scope.labels.clone(),
            plans: Vec::new(),
        });
        self.owners.len() as PartId - 1
    }

    /// The scope for the contents of a slot.
    fn enter_slot(&mut self, slot: &Resource, scope: &Inherited) -> Inherited {
        let mut scope = scope.within(slot);
        scope.labels.push(self.labels.len() as u32);
        self.labels.push(Label {
            name: slot.label.clone().unwrap_or_default(),
            instances: scope.instances,
        });
        scope
    }

    /// A pick of `vertex`, whose contents are known.
    fn pick(&mut self, vertex: &Resource, scope: &Inherited, with: Contents) -> Result<PatternPart, Infeasible> {
        let (kind, inner) = (self.kind(vertex)?, scope.within(vertex));
        let info = &self.machine.kinds[kind];
        if info.is_pooled() && !vertex.with.is_empty() {
            return Err(Infeasible::NotInside(vertex.with[0].kind.clone(), vertex.kind.clone()));
        }
        let parse = |text: &String| {
            text.parse()
                .map_err(|_| Infeasible::BadId(vertex.kind.clone(), text.clone()))
        };
        let ids = vertex.id.as_ref().map(parse).transpose()?;
        let fraction = vertex.gpu_fraction();
        let exclusive = if vertex.with.is_empty() {
            vertex.exclusive != Some(false) && fraction.is_none()
        } else {
            inner.exclusive
        };
        let loose = ids.is_none() && (info.is_pooled() || (exclusive && !info.nested && vertex.with.is_empty()));
        let pick = Pick {
            id: self.owner(&inner),
            kind,
            count: self.amount(vertex, kind)?,
            exclusive,
            fraction,
            ids,
            with,
            loose,
        };
        Ok(if info.is_pooled() {
            PatternPart::Amount(pick)
        } else {
            PatternPart::Cells(pick)
        })
    }

    /// Compiles the contents of a node, `times` over in each unit. Amounts from pools above the node are added to
    /// `draws`.
    fn inside(
        &mut self,
        vertices: &[Resource],
        scope: &Inherited,
        times: u64,
        draws: &mut Needs,
    ) -> Result<Contents, Infeasible> {
        let mut parts = Vec::new();
        for vertex in vertices {
            let (count, inner_times) = (vertex.count.min(), times.saturating_mul(vertex.count.min()));
            if vertex.is_slot() {
                let scope = self.enter_slot(vertex, scope);
                parts.push(PatternPart::Slots(SlotGroup {
                    count,
                    with: self.inside(&vertex.with, &scope, inner_times, draws)?,
                }));
                continue;
            }
            let kind = self.kind(vertex)?;
            let (info, supply) = (&self.machine.kinds[kind], self.machine.supply(kind));
            let drawn = supply.is_some_and(|supply| !info.inside || supply.has_conduits);
            if drawn && vertex.with.is_empty() && vertex.id.is_none() {
                add_needs(draws, &[(kind, self.amount(vertex, kind)?)], times);
            } else if !info.inside {
                return Err(Infeasible::NotInside(vertex.kind.clone(), Resource::NODE.to_owned()));
            }
            if info.inside {
                let with = self.inside(&vertex.with, &scope.within(vertex), inner_times, draws)?;
                parts.push(self.pick(vertex, scope, with)?);
            }
        }
        Ok(Contents::new(parts))
    }

    fn node(&mut self, vertex: &Resource, scope: &Inherited) -> Result<PatternPart, Infeasible> {
        let (kind, inner, mut draws) = (self.kind(vertex)?, scope.within(vertex), Needs::new());
        let whole = vertex.is_whole_node(scope.exclusive);
        let node_use = if whole { NodeUse::Whole } else { NodeUse::Shared };
        let with = self.inside(&vertex.with, &inner, 1, &mut draws)?;
        let units = (self.owner(&inner), self.amount(vertex, kind)?, node_use);
        let (mut placement, plans) = NodeUnits::new(self.machine, units, (with, draws), Some(kind));
        placement.narrow_to_ids(self.machine, vertex)?;
        if whole {
            self.owners[placement.id as usize].plans = plans;
        }
        Ok(PatternPart::Nodes(placement))
    }

    /// Room on any nodes for something that lies inside one. Each slot or cell may go on another node.
    fn packed(&mut self, vertex: &Resource, scope: &Inherited) -> Result<PatternPart, Infeasible> {
        let is_amount = !vertex.is_slot() && self.machine.kinds[self.kind(vertex)?].is_pooled();
        let count = if is_amount { 1 } else { vertex.count.min() };
        let unit = Resource {
            count: ferroflux_format::Count::Exact(vertex.count.min() / count),
            ..vertex.clone()
        };
        let mut scope = Inherited {
            instances: scope.instances.saturating_mul(count),
            ..scope.clone()
        };
        let (next_label, mut draws) = (self.labels.len() as u32, Needs::new());
        let with = self.inside(&[unit], &scope, 1, &mut draws)?;
        scope.labels.extend(vertex.is_slot().then_some(next_label));
        let units = (self.owner(&scope), count, NodeUse::Packed);
        Ok(PatternPart::Nodes(
            NodeUnits::new(self.machine, units, (with, draws), None).0,
        ))
    }

    /// Compiles the vertices that no node encloses. If they have no nodes, it also returns the amounts that must flow
    /// to nodes.
    ///
    /// With `for_node`, they are the contents of a slot of one node, and its pools are those that serve that node.
    fn above(
        &mut self,
        vertices: &[Resource],
        scope: &Inherited,
        for_node: bool,
    ) -> Result<(Contents, Needs), Infeasible> {
        let (mut parts, mut flows) = (Vec::new(), Needs::new());
        for vertex in vertices {
            match self.level(vertex, false)? {
                VertexLevel::Inside => parts.push(self.packed(vertex, scope)?),
                _ if vertex.is_slot() => {
                    let scope = self.enter_slot(vertex, scope);
                    let (with, unplaced) = self.above(&vertex.with, &scope, self.is_one_node(&vertex.with)?)?;
                    add_needs(&mut flows, &unplaced, vertex.count.min());
                    parts.push(PatternPart::Slots(SlotGroup {
                        count: vertex.count.min(),
                        with,
                    }));
                }
                VertexLevel::Node => parts.push(self.node(vertex, scope)?),
                VertexLevel::Pool if self.is_drawn(vertex, for_node)? => {
                    let kind = self.kind(vertex)?;
                    add_needs(&mut flows, &[(kind, self.amount(vertex, kind)?)], 1);
                }
                VertexLevel::Pool | VertexLevel::Above => {
                    let (with, unplaced) = self.above(&vertex.with, &scope.within(vertex), false)?;
                    add_needs(&mut flows, &unplaced, vertex.count.min());
                    parts.push(self.pick(vertex, scope, with)?);
                }
            }
        }
        parts.sort_by_cached_key(precedence);
        let mut contents = Contents::new(parts);
        let units = contents
            .placements()
            .map(|(_, units)| units)
            .fold(0, u64::saturating_add);
        if units > 0 && !flows.is_empty() {
            let each: Needs = flows
                .drain(..)
                .map(|(kind, amount)| (kind, amount.div_ceil(units)))
                .collect();
            contents = drawing(contents, &each);
        }
        Ok((contents, flows))
    }

    /// Whether a pool beside nodes is drawn through them, and not from anywhere.
    fn is_drawn(&self, vertex: &Resource, for_node: bool) -> Result<bool, Infeasible> {
        let drawn = self
            .machine
            .supply(self.kind(vertex)?)
            .is_some_and(|supply| for_node || supply.has_conduits);
        Ok(drawn && vertex.with.is_empty() && vertex.id.is_none())
    }

    /// Whether `vertices` are one node and pools.
    fn is_one_node(&self, vertices: &[Resource]) -> Result<bool, Infeasible> {
        let mut others = Vec::new();
        for vertex in vertices {
            others.extend(Some((self.level(vertex, false)?, vertex)).filter(|(level, _)| *level != VertexLevel::Pool));
        }
        Ok(matches!(others[..], [(VertexLevel::Node, node)] if !node.is_slot() && node.count.min() == 1))
    }
}

/// The most constrained parts are placed first, and among those the largest.
fn precedence(part: &PatternPart) -> impl Ord + use<> {
    let placement = match part {
        PatternPart::Nodes(placement) => Some(placement),
        _ => part.contents().placements().next().map(|(placement, _)| placement),
    };
    let has_containers = matches!(part, PatternPart::Cells(_))
        || matches!(part, PatternPart::Slots(slots) if slots.with.parts.iter().any(|part| matches!(part, PatternPart::Cells(_))));
    let size = |placement: &NodeUnits| {
        placement
            .with
            .needs
            .iter()
            .find(|(kind, _)| *kind == KindId::CORE)
            .copied()
    };
    let constraint_order =
        placement.map(|placement| (placement.hosts.len(), placement.node_use, Reverse(size(placement))));
    (part.is_loose(), !has_containers, constraint_order)
}

/// The same contents, with every unit of every placement drawing `each` too.
fn drawing(contents: Contents, each: &Needs) -> Contents {
    let add = |part| match part {
        PatternPart::Nodes(mut placement) => {
            add_needs(&mut placement.draws, each, 1);
            PatternPart::Nodes(placement)
        }
        PatternPart::Slots(slots) => PatternPart::Slots(SlotGroup {
            with: drawing(slots.with, each),
            ..slots
        }),
        PatternPart::Cells(pick) => PatternPart::Cells(Pick {
            with: drawing(pick.with, each),
            ..pick
        }),
        PatternPart::Amount(_) => part,
    };
    Contents::new(contents.parts.into_iter().map(add).collect())
}

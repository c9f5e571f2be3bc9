// SPDX-License-Identifier: MPL-2.0
//! Why a job waits. None of this is kept: it is worked out when someone asks.

use std::sync::Arc;

use ferroflux_format::{JobId, Timestamp};
use ferroflux_resource::GpuFraction;
use rustc_hash::FxHashMap;

use super::Scheduler;
use super::plan::Plan;
use crate::backlog::{QueuePosition, RequestEntry};
use crate::bits::NodeSet;
use crate::machine::KindId;
use crate::matcher::Matcher;
use crate::pattern::{NodeUnits, NodeUse};
use crate::request::CompiledRequest;
use crate::{Infeasible, QueuePolicy, amount_in_words};

/// How many of the jobs ahead are named.
const AHEAD_SHOWN: usize = 10;

/// Why a job waits, in short.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WaitCause {
    /// The job.
    pub id: JobId,
    /// A few words.
    pub text: Arc<str>,
    /// When it is expected to start, if it has a reservation.
    pub estimate: Option<Timestamp>,
}

/// How much of one type of resource a job needs, and how much is within its reach.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TypeSupply {
    /// The type.
    pub kind: String,
    /// The base unit of the amounts; empty for whole resources.
    pub unit: String,
    /// The least that the job takes.
    pub needed: u64,
    /// How much is up and not in use.
    pub free: u64,
    /// How much there is.
    pub total: u64,
}

/// Why a job waits, in detail.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WaitDetail {
    /// The short form.
    pub reason: WaitCause,
    /// The policy of its queue.
    pub policy: QueuePolicy,
    /// The resources that it needs.
    pub supplies: Vec<TypeSupply>,
    /// How many nodes the instance has.
    pub nodes: u64,
    /// Each condition that some of them fail, with how many. A node counts for the first condition that it fails.
    pub ruled_out: Vec<(String, u64)>,
    /// How many waiting jobs come first and could use the same nodes.
    pub ahead_count: u64,
    /// The first few of those.
    pub ahead: Vec<JobId>,
}

/// Why a node that is up and allowed can't take a part of a job.
#[derive(Clone, Copy)]
enum NodeObstacle {
    /// It could not even if it were idle.
    Unfit,
    InUse,
    Held,
    /// It has less than this free.
    Lacks(KindId, u64),
    /// None of its GPUs has this much free.
    LacksFraction(GpuFraction),
}

impl Scheduler {
    /// Why each of `jobs` waits. Those that don't are left out.
    pub fn reasons(&self, jobs: &[JobId], now: Timestamp) -> Vec<WaitCause> {
        let timeline = Plan::forecast(self, now);
        let (mut texts, held): (_, Arc<str>) = (FxHashMap::default(), "held".into());
        let reason = |&id: &JobId| {
            if let Some((_, refusal)) = self.set_aside.get(&id) {
                // Other users see this text, so it must not quote the job's constraints.
                let text = match refusal {
                    Infeasible::Constraint(_) => "no node meets its constraints".into(),
                    other => other.to_string().into(),
                };
                return Some(WaitCause {
                    id,
                    text,
                    estimate: None,
                });
            }
            let (position, group) = self.backlog.find(id)?;
            let text = texts.entry(self.backlog.group(group).request);
            let text = text.or_insert_with(|| Arc::<str>::from(self.obstacle(self.backlog.entry(group))));
            Some(WaitCause {
                id,
                text: if position.is_held() { &held } else { text }.clone(),
                estimate: timeline.start_of(id),
            })
        };
        jobs.iter().filter_map(reason).collect()
    }

    /// Why a job waits, unless it does not.
    pub fn explain(&self, id: JobId, now: Timestamp) -> Option<WaitDetail> {
        if let Some((job, refusal)) = self.set_aside.get(&id) {
            let nodes = self.site.present.len();
            let condition = match refusal {
                Infeasible::Constraint(constraint) => format!("not matching {constraint}"),
                _ => "unable to hold the job, even when idle".to_owned(),
            };
            return Some(WaitDetail {
                reason: self.reasons(&[id], now).pop()?,
                policy: self.settings.policy_of(job.demand.queue.as_deref()),
                supplies: Vec::new(),
                nodes,
                ruled_out: vec![(condition, nodes)],
                ahead_count: 0,
                ahead: Vec::new(),
            });
        }
        let (position, group) = self.backlog.find(id)?;
        let request = &self.backlog.entry(group).request;
        let (ahead_count, ahead) = self.ahead(position, request);
        let supply = |(kind, needed, free)| {
            let info = &self.site.machine.kinds[kind];
            let total = match kind {
                KindId::NODE => request.allowed.len(),
                _ => self.site.fresh.free_to(&self.site.machine, kind, &request.allowed),
            };
            TypeSupply {
                kind: info.name.to_string(),
                unit: info.base.clone(),
                needed,
                free,
                total,
            }
        };
        Some(WaitDetail {
            reason: self.reasons(&[id], now).pop()?,
            policy: self
                .settings
                .policy_of(self.backlog.group(group).needs.demand.queue.as_deref()),
            supplies: self.needs(request).map(supply).collect(),
            nodes: self.site.present.len(),
            ruled_out: self.ruled_out(request),
            ahead_count,
            ahead,
        })
    }

    /// Each kind that a request takes, with how much it needs and how much is free.
    fn needs(
        &self,
        CompiledRequest { least, usable, .. }: &CompiledRequest,
    ) -> impl Iterator<Item = (KindId, u64, u64)> {
        let hosts = |(placement, _)| self.sift(placement, usable.clone(), &mut |_, _| {});
        let free_nodes = move || least.with.placements().map(hosts).reduce(|all, more| all.union(&more));
        let nodes = (least.nodes > 0).then(|| (KindId::NODE, least.nodes, free_nodes().map_or(0, |nodes| nodes.len())));
        let free = |kind| self.available.free_to(&self.site.machine, kind, usable);
        nodes.into_iter().chain(
            least
                .with
                .needs
                .iter()
                .map(move |&(kind, amount)| (kind, amount, free(kind))),
        )
    }

    fn obstacle(&self, entry: &RequestEntry) -> String {
        let (machine, CompiledRequest { least, usable, .. }) = (&self.site.machine, &entry.request);
        if entry.needs_down_nodes(&self.site) {
            return "needs nodes that are down or drained".to_owned();
        }
        if entry.request.has_nodes_away() && !entry.request.fits_idle(&self.site, usable) {
            return "needs nodes that are away".to_owned();
        }
        // Where nodes are short for want of something in them, that is the better reason.
        let short = self.needs(&entry.request).filter(|(_, needed, free)| needed > free);
        match short.min_by_key(|(kind, ..)| (*kind == KindId::NODE) == (least.whole_nodes == 0)) {
            Some((KindId::NODE, 1, _)) if let Some(scarcest) = self.scarcest(&entry.request) => scarcest,
            Some((kind, needed, free)) => {
                let info = &machine.kinds[kind];
                format!(
                    "needs {}, {} free",
                    info.words(needed),
                    amount_in_words(free, &info.base)
                )
            }
            None if Matcher::any(machine, usable)
                .take(least, &mut self.available.clone())
                .is_some() =>
            {
                "behind other jobs".to_owned()
            }
            None => self
                .scarcest(&entry.request)
                .unwrap_or_else(|| "free resources are too scattered".to_owned()),
        }
    }

    /// The resource that the last nodes lack to take any part of a request, if they lack an amount of something.
    fn scarcest(&self, request: &CompiledRequest) -> Option<String> {
        request.least.with.placements().find_map(|(placement, _)| {
            let mut last = None;
            let left = self.sift(placement, request.usable.clone(), &mut |fault, nodes| {
                last = (nodes > 0).then_some(fault).or(last);
            });
            let lacked = match last.filter(|_| left.len() == 0)? {
                NodeObstacle::Lacks(kind, amount) => self.site.machine.kinds[kind].words(amount),
                NodeObstacle::LacksFraction(fraction) => format!("{fraction} of a gpu"),
                _ => return None,
            };
            Some(format!("needs a node with {lacked} free"))
        })
    }

    fn ruled_out(&self, request: &CompiledRequest) -> Vec<(String, u64)> {
        let mut found = Vec::new();
        let mut report = |condition, nodes| found.extend((nodes > 0).then_some((condition, nodes)));
        let mut left = self.site.present.clone();
        for condition in request.constraints.conditions() {
            let meeting = self.site.machine.nodes_at(&condition.matching(&self.site.inventory));
            report(format!("not matching '{condition}'"), left.retain(&meeting));
        }
        report(
            "too large for the limits of its queue".to_owned(),
            left.retain(&request.allowed),
        );
        report("away".to_owned(), left.retain(&left.difference(&self.site.away)));
        report("down or drained".to_owned(), left.retain(&self.site.up));
        report(
            "avoided, since jobs have failed there".to_owned(),
            left.retain(&request.usable),
        );
        // Of several kinds of node or slot, the first is the most constrained.
        if let Some((placement, _)) = request.least.with.placements().next() {
            let words = |fault| match fault {
                NodeObstacle::Unfit => "too small, or not of the kind asked for".to_owned(),
                NodeObstacle::InUse => "in use".to_owned(),
                NodeObstacle::Held => "held exclusively".to_owned(),
                NodeObstacle::LacksFraction(fraction) => format!("without {fraction} of a gpu free"),
                NodeObstacle::Lacks(kind, amount) => {
                    format!("without {} free", self.site.machine.kinds[kind].words(amount))
                }
            };
            self.sift(placement, left, &mut |fault, nodes| report(words(fault), nodes));
        }
        found
    }

    /// The `nodes` that could take a unit of a placement now. It reports how many fail each condition.
    fn sift(&self, placement: &NodeUnits, mut nodes: NodeSet, report: &mut impl FnMut(NodeObstacle, u64)) -> NodeSet {
        let (machine, available) = (&self.site.machine, &self.available);
        report(NodeObstacle::Unfit, nodes.retain(&placement.hosts));
        match placement.node_use {
            NodeUse::Whole => report(NodeObstacle::InUse, nodes.retain(available.idle())),
            _ => report(
                NodeObstacle::Held,
                nodes.retain(&available.idle().union(available.partial())),
            ),
        }
        let mut require = |(kind, amount): (KindId, u64), among: &NodeSet, lacks: &dyn Fn(u32) -> bool| {
            let enough = nodes.difference(&nodes.intersection(among).filter(lacks));
            report(NodeObstacle::Lacks(kind, amount), nodes.retain(&enough));
        };
        for &need @ (kind, amount) in &placement.with.needs {
            let free = |node| {
                available
                    .free_cells(machine, node)
                    .map_or(0, |free_cells| free_cells.free(machine.layout_of(node), kind))
            };
            require(need, available.partial(), &|node| free(node) < amount);
        }
        for &draw in &placement.draws {
            require(draw, &self.site.present, &|node| {
                machine.times_supplied(node, &[draw], available.above()) == 0
            });
        }
        if let Some((fraction, times)) = placement.fractions {
            let has_room = |node| {
                let free_cells = available.free_cells(machine, node);
                free_cells.is_some_and(|it| it.fractions_free(machine.layout_of(node), fraction) >= times)
            };
            let enough = nodes.filter(has_room);
            report(NodeObstacle::LacksFraction(fraction), nodes.retain(&enough));
        }
        nodes
    }

    /// Counts the jobs before `position` that could use the nodes of `request`, and names the first few.
    fn ahead(&self, position: QueuePosition, request: &CompiledRequest) -> (u64, Vec<JobId>) {
        let mut count = 0;
        let mut first: Vec<QueuePosition> = Vec::new();
        for (_, group) in self.backlog.heads_after(None).take_while(|(head, _)| *head < position) {
            let entry = self.backlog.entry(group);
            if entry.request.usable.overlaps(&request.allowed) && !entry.needs_down_nodes(&self.site) {
                for job in self.backlog.jobs_ahead(group, position).filter(|job| !job.is_held()) {
                    count += 1;
                    if first.len() < AHEAD_SHOWN || first.last().is_some_and(|&last| job < last) {
                        first.insert(first.partition_point(|&earlier| earlier < job), job);
                        first.truncate(AHEAD_SHOWN);
                    }
                }
            }
        }
        (count, first.iter().map(QueuePosition::job).collect())
    }
}

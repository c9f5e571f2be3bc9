// SPDX-License-Identifier: MPL-2.0
//! Adding nodes to a job that runs.

use ferroflux_format::{Idset, Timestamp};
use ferroflux_job::AttemptId;
use ferroflux_jobspec::policy::{Excess, Size};
use ferroflux_jobspec::{Demand, Resource};
use ferroflux_resource::ResourceSet;

use super::plan::Plan;
use super::{Scheduler, Start};
use crate::Infeasible;
use crate::bits::NodeSet;
use crate::grant::summarize;
use crate::matcher::{Matcher, SizeLimit};
use crate::pattern::NodeUnits;
use crate::request::CompiledRequest;

/// Why a job did not grow.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum GrowError {
    /// The job holds no resources.
    #[error("the job holds no resources")]
    NotRunning,
    /// No nodes were asked for.
    #[error("a job must grow by at least 1 node")]
    Zero,
    /// The job's request is not one kind of node or slot.
    #[error("only a job whose nodes are all asked for alike can grow: one kind of node, or one kind of slot")]
    Irregular,
    /// The job may use only this many other nodes that could take a part of it.
    #[error("the instance has only {0} more of the nodes that the job may use")]
    TooFew(u64),
    /// The resources that the job asked for no longer exist, or there are too few of them.
    #[error(transparent)]
    Impossible(#[from] Infeasible),
    /// The nodes are down or in use.
    #[error("not enough nodes are free now")]
    Busy,
    /// The nodes are free, but a waiting job is to have them.
    #[error("the free nodes are reserved for a job that waits")]
    Reserved,
}

impl GrowError {
    /// Restates an excess of what was to be added as one of the whole job, which has `held` already.
    fn counting(self, held: Size) -> GrowError {
        let GrowError::Impossible(Infeasible::TooLarge(Excess::TooMany(kind, added, room))) = self else {
            return self;
        };
        let held = match kind {
            Resource::NODE => held.nodes,
            Resource::CORE => held.cores,
            _ => held.gpus,
        };
        Infeasible::TooLarge(Excess::TooMany(kind, held + added, held + room)).into()
    }
}

impl Scheduler {
    /// Gives a job more nodes until its end, each like those that `demand` got it, and returns what was added.
    pub fn grow(
        &mut self,
        id: AttemptId,
        demand: &Demand,
        nodes: u32,
        now: Timestamp,
    ) -> Result<ResourceSet, GrowError> {
        let end = self.running.end_of(id).ok_or(GrowError::NotRunning)?;
        let (machine, used) = (&self.site.machine, self.running.used_by(id));
        let mut own = NodeSet::none(machine.node_count());
        for span in used
            .iter()
            .chain(self.running.left_by(id))
            .filter_map(|claim| claim.nodes())
        {
            own.set(span, true);
        }
        let held = summarize(&self.site, used.iter().copied());
        let more = |nodes, limit| -> Result<CompiledRequest, GrowError> {
            let resources = [self.more_of(&demand.resources, &held, nodes)?];
            Ok(CompiledRequest::new(
                &self.site,
                &resources,
                &demand.constraints,
                limit,
                &Idset::new(),
            )?)
        };
        let one = more(1, None)?;
        let others =
            |(placement, _): (&NodeUnits, _)| placement.hosts.intersection(&one.allowed).difference(&own).len();
        if let Some(others) = one
            .least
            .with
            .placements()
            .map(others)
            .find(|&others| others < nodes.into())
        {
            return Err(GrowError::TooFew(others));
        }

        let (most, held) = (self.settings.size_limit_of(demand.queue.as_deref()), Size::of(&held));
        let room = Size {
            nodes: most.nodes.saturating_sub(held.nodes),
            cores: most.cores.saturating_sub(held.cores),
            gpus: most.gpus.saturating_sub(held.gpus),
        };
        let request = more(
            nodes,
            SizeLimit::new(room, self.settings.node_exclusive).filter(|_| most != Size::UNLIMITED),
        );
        let request = request.map_err(|error| error.counting(held))?;
        let (pattern, usable) = (&request.least, request.usable.difference(&own));
        Matcher::any(machine, &usable)
            .find(pattern, &mut self.available)
            .ok_or(GrowError::Busy)?;

        let timeline = Plan::reservations(self, now);
        let free = timeline.window(machine, (now, timeline.release_of(end)), &self.available, pattern);
        let matcher = Scheduler::matcher(&self.site, &self.settings, &usable);
        let grant = free
            .and_then(|free| matcher.take(pattern, &mut free.into_owned()))
            .ok_or(GrowError::Reserved)?;
        for claim in grant.claims() {
            self.available.take(machine, claim);
        }
        self.running.extend(id, grant.claims());
        let format = self.settings.match_format;
        Ok(Start {
            id,
            site: &self.site,
            pattern,
            grant: &grant,
            format,
            start: now,
            limit: end,
        }
        .resources())
    }

    /// A request for so many nodes like those of a job that asked for `resources` and holds `held`.
    fn more_of(&self, resources: &[Resource], held: &ResourceSet, nodes: u32) -> Result<Resource, GrowError> {
        if nodes == 0 {
            return Err(GrowError::Zero);
        }
        let kinds = &self.site.machine.kinds;
        let is_node = |vertex: &Resource| kinds.find(&vertex.kind).is_some_and(|kind| kinds[kind].is_node);
        Resource::on_nodes(resources, held, nodes.into(), is_node).ok_or(GrowError::Irregular)
    }
}

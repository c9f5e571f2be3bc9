// SPDX-License-Identifier: MPL-2.0
//! Adding nodes to a job that runs.

use ferroflux_format::{Count, JobId, Timestamp};
use ferroflux_jobspec::{Demand, Resource};
use ferroflux_resource::ResourceSet;

use super::plan::Plan;
use super::{Scheduler, Start};
use crate::Refusal;
use crate::bits::NodeSet;
use crate::grant::summarize;
use crate::matcher::Matcher;
use crate::pattern::Placement;
use crate::request::Request;
use crate::vacancy::Claim;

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
    /// What the job asked for is not to be had any more, or not that often.
    #[error(transparent)]
    Impossible(#[from] Refusal),
    /// The nodes are down or in use.
    #[error("not enough nodes are free now")]
    Busy,
    /// The nodes are free, but a waiting job is to have them.
    #[error("the free nodes are reserved for a job that waits")]
    Reserved,
}

impl Scheduler {
    /// Gives a job more nodes until its end, each like those that `demand` got it, and returns what was added.
    pub fn grow(&mut self, id: JobId, demand: &Demand, nodes: u32, now: Timestamp) -> Result<ResourceSet, GrowError> {
        let holding = self.running.get(id).ok_or(GrowError::NotRunning)?;
        let (machine, times) = (&self.site.machine, (now, holding.end()));
        let mut own = NodeSet::none(machine.node_count());
        holding.claims.iter().filter_map(|claim| claim.nodes()).for_each(|span| own.set(span, true));
        let more = |nodes| -> Result<Request, GrowError> {
            Ok(Request::new(
                &self.site,
                &[self.more_of(&demand.resources, &holding.claims, nodes)?],
                &demand.constraints,
            )?)
        };
        let one = more(1)?;
        let others =
            |(placement, _): (&Placement, _)| placement.hosts.intersection(&one.allowed).difference(&own).len();
        if let Some(others) = one.least.with.placements().map(others).find(|&others| others < nodes.into()) {
            return Err(GrowError::TooFew(others));
        }

        let request = more(nodes)?;
        let (pattern, usable) = (&request.least, request.usable.difference(&own));
        Matcher::any(machine, &usable).find(pattern, &mut self.vacancy).ok_or(GrowError::Busy)?;

        let free = Plan::outlook(self, now).window(machine, times, &self.vacancy, pattern);
        let matcher = Scheduler::matcher(&self.site, &self.settings, &usable);
        let grant = free.and_then(|free| matcher.take(pattern, &mut free.into_owned())).ok_or(GrowError::Reserved)?;
        grant.claims().for_each(|claim| self.vacancy.take(machine, claim));
        self.running.get_mut(id).ok_or(GrowError::NotRunning)?.claims.extend(grant.claims());
        Ok(Start { id, site: &self.site, pattern, grant: &grant, format: self.settings.match_format, times }
            .resources())
    }

    /// A request for so many nodes like those of a job that asked for `resources` and holds `claims`.
    fn more_of(&self, resources: &[Resource], claims: &[Claim], nodes: u32) -> Result<Resource, GrowError> {
        let is_node = |vertex: &Resource| {
            self.site.machine.kinds.find(&vertex.kind).is_some_and(|kind| self.site.machine.kinds[kind].is_node)
        };
        let times = |vertex: &Resource, count| Resource { count: Count::Exact(count), ..vertex.clone() };
        match resources {
            _ if nodes == 0 => Err(GrowError::Zero),
            [node] if is_node(node) => Ok(times(node, nodes.into())),
            [slot] if slot.is_slot() => match &slot.with[..] {
                [node] if is_node(node) && node.count.exact() == Some(1) => Ok(times(slot, nodes.into())),
                inner if Resource::walk(inner).any(is_node) => Err(GrowError::Irregular),
                inner => {
                    // As many slots on each as the job has on its fullest node.
                    let held = summarize(&self.site, claims.iter().copied());
                    let cores = held.groups().iter().map(|group| group.children.cores.len() as u64).max();
                    let in_slot = Resource::total(inner, &|vertex| vertex.kind == Resource::CORE).0;
                    let slots = cores.and_then(|cores| cores.checked_div(in_slot)).unwrap_or(1).max(1);
                    let slots = Resource { exclusive: None, ..times(slot, slots) };
                    Ok(Resource::new(Resource::NODE, nodes.into(), vec![slots]))
                }
            },
            _ => Err(GrowError::Irregular),
        }
    }
}

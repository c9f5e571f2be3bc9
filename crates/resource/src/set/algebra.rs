// SPDX-License-Identifier: MPL-2.0
//! Set algebra on R. Hosts, properties, slots and the graph are kept in step with the cores and GPUs.
//!
//! Work is done for each run of like ranks, not for each rank, except where hosts must be listed afresh.

use std::collections::VecDeque;
use std::sync::Arc;

use ferroflux_format::{Hostlist, Idset, Rank};
use rustc_hash::FxHashMap;

use super::builder::Grouper;
use super::{Children, Group, ResourceSet, Scheduling, SetError, Slots};
use crate::Graph;
use crate::graph::divide::Keep;

impl ResourceSet {
    /// The same set without its `scheduling` key, as the job manager and the execution system pass it about.
    #[must_use]
    pub fn without_scheduling(&self) -> Self {
        Self {
            scheduling: None,
            ..self.clone()
        }
    }

    /// The part of the set that is on `ranks`.
    #[must_use]
    pub fn restrict(&self, ranks: &Idset) -> Self {
        if self.ranks.is_subset(ranks) {
            return self.clone();
        }
        let mut grouper = Grouper::default();
        for group in &self.groups {
            *grouper.ranks_with(&group.children) = group.ranks.intersection(ranks);
        }
        self.subset(grouper.finish(), |graph| graph)
    }

    /// The part of the set that is not on `ranks`.
    #[must_use]
    pub fn without(&self, ranks: &Idset) -> Self {
        self.restrict(&self.ranks.difference(ranks))
    }

    /// The resources that a job with this set keeps once it has given back `ranks`. Unlike [`Self::without`], it keeps
    /// all that it has taken of the pools above the nodes, such as storage in a rack that it has left.
    #[must_use]
    pub fn after_release(&self, ranks: &Idset) -> Self {
        if self.ranks.is_disjoint(ranks) {
            return self.clone();
        }
        let mut kept = self.without_scheduling().without(ranks);
        kept.scheduling = self.with_graph(|graph| graph.follow_keeping(self, &kept, Some, &graph.pools_taken()));
        kept
    }

    /// The resources that are in this set and not in `other`. A rank with nothing left is left out.
    #[must_use]
    pub fn difference(&self, other: &Self) -> Self {
        let part = self.sweep(other, |ours, theirs| match theirs {
            None => ours.cloned(),
            Some(theirs) => Some(ours?.combine(theirs, Idset::difference)).filter(|left| !left.is_empty()),
        });
        self.subset(part, |graph| graph.divide(self, other, Keep::Rest))
    }

    /// The resources that are in both sets.
    #[must_use]
    pub fn intersection(&self, other: &Self) -> Self {
        let part = self.sweep(other, |ours, theirs| {
            Some(ours?.combine(theirs?, Idset::intersection)).filter(|both| !both.is_empty() || ours == theirs)
        });
        self.subset(part, |graph| graph.divide(self, other, Keep::Common))
    }

    /// The resources that are in either set. The result is valid while both are.
    pub fn union(&self, other: &Self) -> Result<Self, SetError> {
        self.join(other, u64::max)
    }

    /// The two sets together. They may share ranks, but no core or GPU.
    pub fn append(&self, other: &Self) -> Result<Self, SetError> {
        let shared = self.sweep(other, |ours, theirs| {
            Some(ours?.combine(theirs?, Idset::intersection)).filter(|both| !both.is_empty())
        });
        if !shared.is_empty() {
            return Err(SetError::Overlap(shared.to_string()));
        }
        let mut joined = self.join(other, u64::saturating_add)?;
        joined.nslots = self
            .nslots
            .zip(other.nslots)
            .map(|(ours, theirs)| ours.saturating_add(theirs));
        if !self.slots.is_empty() && !other.slots.is_empty() {
            joined.slots = self.slots.clone();
            for (label, slots) in &other.slots {
                joined.slots.entry(label.clone()).or_default().extend_from_slice(slots);
            }
        }
        Ok(joined)
    }

    /// The set as an instance inside it sees it: ranks count from 0, and so do the cores of each. GPUs keep their ids.
    #[must_use]
    pub fn remap(&self) -> Self {
        let moves = self.ranks.ranks().zip((0..).map(Rank)).collect();
        self.moved(&moves, |children| Children {
            cores: Idset::below(children.cores.len() as u32),
            ..children.clone()
        })
    }

    /// The set with each rank changed to the position of its host in `hosts`.
    pub fn rerank(&self, hosts: &Hostlist) -> Result<Self, SetError> {
        if hosts.len() > Self::MAX_RANKS {
            return Err(SetError::TooManyRanks);
        }
        if self.hosts.len() != self.node_count() {
            return Err(SetError::HostCount {
                hosts: self.hosts.len(),
                ranks: self.node_count(),
            });
        }
        let mut positions: FxHashMap<String, VecDeque<Rank>> = FxHashMap::default();
        for (host, rank) in hosts.iter().zip(0..) {
            positions.entry(host).or_default().push_back(Rank(rank));
        }
        let moves = self.ranks.ranks().zip(self.hosts.iter()).map(|(rank, host)| {
            let position = positions.get_mut(&host).and_then(VecDeque::pop_front);
            Ok((rank, position.ok_or(SetError::MissingHost(host))?))
        });
        Ok(self.moved(&moves.collect::<Result<_, SetError>>()?, Children::clone))
    }

    /// Gives every rank a new number, and new ids for its cores and GPUs.
    fn moved(&self, moves: &FxHashMap<Rank, Rank>, renumber: impl Fn(&Children) -> Children) -> Self {
        let moved = |ranks: &Idset| ranks.ranks().map(|rank| moves[&rank]).collect::<Idset>();
        let mut grouper = Grouper::default();
        for group in &self.groups {
            grouper
                .ranks_with(&renumber(&group.children))
                .insert_all(&moved(&group.ranks));
        }
        let mut hosts: Vec<(Rank, String)> = self
            .ranks
            .ranks()
            .map(|rank| moves[&rank])
            .zip(self.hosts.iter())
            .collect();
        hosts.sort_unstable();
        let mut result = Self {
            hosts: hosts.iter().map(|(_, host)| host).collect(),
            properties: self
                .properties
                .iter()
                .map(|(name, ranks)| (name.clone(), moved(ranks)))
                .collect(),
            starttime: self.starttime,
            expiration: self.expiration,
            attributes: self.attributes.clone(),
            ..grouper.finish()
        };
        result.scheduling = self.with_graph(|graph| graph.follow(self, &result, |rank| moves.get(&rank).copied()));
        result
    }

    /// Completes `part`, which holds some of our cores and GPUs and nothing else yet. `trim` finishes its graph.
    fn subset(&self, mut part: Self, trim: impl FnOnce(Graph) -> Graph) -> Self {
        part.hosts = self.hosts_of(&part.ranks);
        for (name, ranks) in &self.properties {
            part.adopt_property(name, ranks);
        }
        part.starttime = self.starttime;
        part.expiration = self.expiration;
        part.attributes = self.attributes.clone();
        part.adopt_fractions(&self.gpu_fractions);
        part.slots = self.slots_within(&part);
        part.nslots = Some(part.slots.values().map(Vec::len).sum::<usize>() as u32).filter(|&count| count > 0);
        part.scheduling = self.with_graph(|graph| trim(graph.follow(self, &part, Some)));
        part
    }

    /// Our slots that `part` holds in full.
    fn slots_within(&self, part: &Self) -> Slots {
        let holds = |group: &Group| {
            group.ranks.is_subset(&part.ranks)
                && part
                    .groups
                    .iter()
                    .filter(|ours| !ours.ranks.is_disjoint(&group.ranks))
                    .all(|ours| group.children.combine(&ours.children, Idset::difference).is_empty())
        };
        let kept = |slots: &[Vec<Group>]| {
            slots
                .iter()
                .filter(|slot| slot.iter().all(holds))
                .cloned()
                .collect::<Vec<_>>()
        };
        self.slots
            .iter()
            .map(|(label, slots)| (label.clone(), kept(slots)))
            .filter(|(_, slots)| !slots.is_empty())
            .collect()
    }

    /// Our `scheduling` key with its graph changed.
    fn with_graph(&self, change: impl FnOnce(&Graph) -> Graph) -> Option<Arc<Scheduling>> {
        let scheduling = self.scheduling.as_ref()?;
        let graph = scheduling.graph.as_deref().map(change).map(Arc::new);
        Some(Arc::new(Scheduling {
            graph,
            other: scheduling.other.clone(),
        }))
    }

    /// The union. `amount` says how much of a pool it has when both sets have taken some.
    fn join(&self, other: &Self, amount: fn(u64, u64) -> u64) -> Result<Self, SetError> {
        let mut joined = self.sweep(other, |ours, theirs| match (ours, theirs) {
            (Some(ours), Some(theirs)) => Some(ours.combine(theirs, Idset::union)),
            _ => ours.or(theirs).cloned(),
        });
        joined.hosts = self.joined_hosts(other, &joined.ranks)?;
        for (name, ranks) in self.properties.iter().chain(&other.properties) {
            joined.adopt_property(name, ranks);
        }
        joined.gpu_fractions = self.joined_fractions(other);
        joined.starttime = self.starttime.max(other.starttime);
        joined.expiration = self.expiration.into_iter().chain(other.expiration).min();
        joined.attributes = self.attributes.clone().or_else(|| other.attributes.clone());
        joined.scheduling = match (self.graph(), other.graph()) {
            (Some(ours), Some(theirs)) => {
                let (ours, theirs) = (ours.follow(self, self, Some), theirs.follow(other, other, Some));
                let merged = ours
                    .merge(&theirs, amount)
                    .map_err(|error| SetError::Graphs(error.to_string()))?;
                self.with_graph(|_| merged)
            }
            (Some(_), None) => self.with_graph(|graph| graph.follow(self, &joined, Some)),
            (None, Some(_)) => other.with_graph(|graph| graph.follow(other, &joined, Some)),
            (None, None) => self.scheduling.clone().or_else(|| other.scheduling.clone()),
        };
        Ok(joined)
    }

    fn joined_hosts(&self, other: &Self, ranks: &Idset) -> Result<Hostlist, SetError> {
        let mut ours = self.ranks.iter().zip(self.hosts.iter()).peekable();
        let mut theirs = other.ranks.iter().zip(other.hosts.iter()).peekable();
        let mut hosts = Hostlist::new();
        for rank in ranks.iter() {
            match (
                ours.next_if(|next| next.0 == rank),
                theirs.next_if(|next| next.0 == rank),
            ) {
                (Some((_, one)), Some((_, another))) if one != another => {
                    return Err(SetError::HostConflict(rank, one, another));
                }
                (Some((_, host)), _) | (_, Some((_, host))) => hosts.push(&host),
                (None, None) => return Ok(Hostlist::new()),
            }
        }
        Ok(hosts)
    }

    /// The bare set that has, on each run of ranks, what `combine` makes of the two sets' children there.
    fn sweep(&self, other: &Self, combine: impl Fn(Option<&Children>, Option<&Children>) -> Option<Children>) -> Self {
        let sides = [self.runs(), other.runs()];
        let edges = sides
            .iter()
            .flatten()
            .flat_map(|(ranks, _)| [*ranks.start(), ranks.end().saturating_add(1)]);
        let mut edges: Vec<u32> = edges.collect();
        edges.sort_unstable();
        edges.dedup();
        let mut grouper = Grouper::default();
        for (&first, &beyond) in edges.iter().zip(edges.iter().skip(1)) {
            let [ours, theirs] = sides.each_ref().map(|runs| {
                let (ranks, children) = runs.get(runs.partition_point(|(ranks, _)| *ranks.end() < first))?;
                ranks.contains(&first).then_some(*children)
            });
            if let Some(children) = combine(ours, theirs) {
                grouper.ranks_with(&children).insert_range(first..=beyond - 1);
            }
        }
        grouper.finish()
    }
}

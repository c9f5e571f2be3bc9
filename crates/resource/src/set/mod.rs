// SPDX-License-Identifier: MPL-2.0
//! The resource set R, version 1 (RFC 20).
//!
//! Ranks that have the same cores and GPUs form one group, so a set's size grows with its kinds of node and not its
//! node count. Groups are disjoint, differ in their children and are ordered by lowest rank. Hosts follow ascending
//! rank.

mod algebra;
mod builder;
mod fraction;
mod json;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::ops::RangeInclusive;
use std::sync::Arc;

use ferroflux_format::{Hostlist, Idset, Rank, Timestamp};
use rustc_hash::FxHashSet;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use smallvec::SmallVec;

use crate::Graph;

pub use builder::ResourceSetBuilder;
pub use fraction::{FractionError, GpuFraction, GpuFractions};

/// For each property, the ranks that have it.
pub type Properties = BTreeMap<String, Idset>;

/// For each slot label, the cores and GPUs of each slot with that label.
pub type Slots = BTreeMap<String, Vec<Vec<Group>>>;

const ILLEGAL_IN_PROPERTY: &str = "!&'\"^`|()";

/// Why a resource set is not valid, or an operation on one can't be done.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum SetError {
    /// The version is not 1.
    #[error("version: expected 1, found {0}")]
    Version(i64),
    /// There is neither `execution` nor a graph to derive it from.
    #[error("missing field `execution`")]
    NoExecution,
    /// These ranks are in more than one entry of `R_lite`.
    #[error("R_lite lists rank {0} more than once")]
    RepeatedRanks(Idset),
    /// The numbers of hosts and of ranks differ.
    #[error("the nodelist has {hosts} hosts for {ranks} ranks")]
    HostCount {
        /// How many hosts there are.
        hosts: usize,
        /// How many ranks there are.
        ranks: usize,
    },
    /// There are more ranks than a set may hold, or one is too high.
    #[error("a resource set holds at most {} ranks, each below 2^31", ResourceSet::MAX_RANKS)]
    TooManyRanks,
    /// A core or GPU id is too high.
    #[error("core and GPU ids must be below {}", Children::MAX)]
    TooManyChildren,
    /// This is not a valid name for a property.
    #[error(
        "invalid property name {0:?}: it must not be empty, or hold control characters or any of {ILLEGAL_IN_PROPERTY}"
    )]
    PropertyName(String),
    /// A property was given to ranks that the set lacks.
    #[error("the property {0:?} names rank {1}, which the set lacks")]
    PropertyRanks(String, Idset),
    /// `R_lite` has a type that is surely a misspelling of `core` or `gpu`.
    #[error("R_lite lists {0:?} among a node's children: the names are \"core\" and \"gpu\"")]
    MisspeltType(String),
    /// Sets that must be disjoint share these resources.
    #[error("the sets overlap in {0}")]
    Overlap(String),
    /// Two sets put one rank on different hosts.
    #[error("rank {0} is on {1:?} in one set and on {2:?} in another")]
    HostConflict(u32, String, String),
    /// A list of hosts lacks one that the set has.
    #[error("the list of hosts lacks {0:?}")]
    MissingHost(String),
    /// The graphs of two sets contradict each other.
    #[error("the graphs can't be joined: {0}")]
    Graphs(String),
}

/// Checks that `name` may name a property.
pub fn check_property(name: &str) -> Result<(), SetError> {
    let illegal = |character: char| character.is_control() || ILLEGAL_IN_PROPERTY.contains(character);
    if name.is_empty() || name.contains(illegal) {
        Err(SetError::PropertyName(name.to_owned()))
    } else {
        Ok(())
    }
}

/// The cores and GPUs of one execution target, by logical id.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Children {
    /// The cores.
    #[serde(rename = "core", default)]
    pub cores: Idset,
    /// The GPUs.
    #[serde(rename = "gpu", default, skip_serializing_if = "Idset::is_empty")]
    pub gpus: Idset,
}

impl Children {
    /// Core and GPU ids are below this.
    pub const MAX: u32 = 1 << 20;

    /// Whether there are neither cores nor GPUs.
    pub fn is_empty(&self) -> bool {
        self.cores.is_empty() && self.gpus.is_empty()
    }

    /// Checks that no id is too high.
    pub fn check(&self) -> Result<(), SetError> {
        if self.cores.last().max(self.gpus.last()) < Some(Self::MAX) {
            Ok(())
        } else {
            Err(SetError::TooManyChildren)
        }
    }

    /// Applies an operation on idsets to the cores and to the GPUs.
    #[must_use]
    pub fn combine(&self, other: &Self, operation: impl Fn(&Idset, &Idset) -> Idset) -> Self {
        Self {
            cores: operation(&self.cores, &other.cores),
            gpus: operation(&self.gpus, &other.gpus),
        }
    }
}

/// The short form, such as `core[0-3],gpu0`.
impl fmt::Display for Children {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.cores.is_empty(), self.gpus.is_empty()) {
            (true, true) => Ok(()),
            (false, true) => write!(formatter, "core{:#}", self.cores),
            (true, false) => write!(formatter, "gpu{:#}", self.gpus),
            (false, false) => write!(formatter, "core{:#},gpu{:#}", self.cores, self.gpus),
        }
    }
}

/// An entry of `R_lite`: ranks that have the same cores and GPUs.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Group {
    /// The ranks.
    #[serde(rename = "rank")]
    pub ranks: Idset,
    /// The cores and GPUs of each.
    pub children: Children,
}

/// One execution target of a set.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ExecutionTarget<'a> {
    /// Its rank.
    pub rank: Rank,
    /// Its host, unless the set has no nodelist.
    pub host: Option<String>,
    /// Its cores and GPUs.
    pub children: &'a Children,
}

/// The `scheduling` key of R.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Scheduling {
    /// The resource graph, if there is one in JGF.
    pub graph: Option<Arc<Graph>>,
    /// All other keys, carried unchanged.
    pub other: Map<String, Value>,
}

impl Scheduling {
    /// Whether the graph leaves out what is below its exclusive vertices.
    pub fn is_shorthand(&self) -> bool {
        self.other
            .get("writer")
            .is_some_and(|writer| writer == "fluxion:jgf_shorthand")
    }
}

impl From<Graph> for Scheduling {
    fn from(graph: Graph) -> Self {
        Self {
            graph: Some(Arc::new(graph)),
            other: Map::new(),
        }
    }
}

/// A set of concrete resources. Its serde form is R, and it displays in short form: `rank[0-1]/core[0-3] rank2/core0`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ResourceSet {
    groups: SmallVec<[Group; 1]>,
    ranks: Idset,
    /// One for each rank, or none at all.
    hosts: Hostlist,
    /// Each names some of `ranks`, and no others.
    properties: Properties,
    /// When the set becomes valid.
    pub starttime: Option<Timestamp>,
    /// When it stops being valid.
    pub expiration: Option<Timestamp>,
    /// In an allocation, how many slots it holds.
    pub nslots: Option<u32>,
    /// In an allocation, the resources of each slot: our key `execution.slots`. Empty if the slots are the cores in
    /// order.
    pub slots: Slots,
    /// In an allocation, the GPUs of which it holds a fraction: our key `execution.gpu_fractions`.
    pub gpu_fractions: GpuFractions,
    /// The scheduler's own description of the set.
    pub scheduling: Option<Arc<Scheduling>>,
    /// The `attributes` key, carried unchanged.
    pub attributes: Option<Arc<Value>>,
    /// The types other than cores and GPUs that `R_lite` listed when the set was read. The set does not hold those.
    pub ignored_types: BTreeSet<String>,
}

impl ResourceSet {
    /// The most ranks that a set which is read or configured may hold.
    pub const MAX_RANKS: usize = 1 << 20;

    /// Starts a set that is given one rank at a time.
    pub fn builder() -> ResourceSetBuilder {
        ResourceSetBuilder::default()
    }

    /// The entries of `R_lite`, by lowest rank.
    pub fn groups(&self) -> &[Group] {
        &self.groups
    }

    /// The ranks.
    pub fn ranks(&self) -> &Idset {
        &self.ranks
    }

    /// The host of each rank, in ascending order of rank. Empty if the set came without a nodelist.
    pub fn hosts(&self) -> &Hostlist {
        &self.hosts
    }

    /// Names the host of each rank, in ascending order of rank.
    pub fn set_hosts(&mut self, hosts: Hostlist) -> Result<(), SetError> {
        if hosts.len() != self.node_count() {
            return Err(SetError::HostCount {
                hosts: hosts.len(),
                ranks: self.node_count(),
            });
        }
        self.hosts = hosts;
        Ok(())
    }

    /// Whether there are no ranks.
    pub fn is_empty(&self) -> bool {
        self.ranks.is_empty()
    }

    /// How many ranks there are.
    pub fn node_count(&self) -> usize {
        self.ranks.len()
    }

    /// How many cores there are in all.
    pub fn core_count(&self) -> usize {
        self.groups
            .iter()
            .map(|group| group.ranks.len() * group.children.cores.len())
            .sum()
    }

    /// How many GPUs there are in all, also those of which the set holds a fraction.
    pub fn gpu_count(&self) -> usize {
        self.groups
            .iter()
            .map(|group| group.ranks.len() * group.children.gpus.len())
            .sum()
    }

    /// The cores and GPUs of one rank.
    pub fn children(&self, rank: Rank) -> Option<&Children> {
        self.groups
            .iter()
            .find(|group| group.ranks.contains(rank.0))
            .map(|group| &group.children)
    }

    /// The host of one rank.
    pub fn host(&self, rank: Rank) -> Option<String> {
        self.hosts.get(self.ranks.position(rank.0)?)
    }

    /// The hosts of those of `ranks` that the set has, in ascending order of rank.
    pub fn hosts_of(&self, ranks: &Idset) -> Hostlist {
        let (mut hosts, wanted) = (Hostlist::new(), self.ranks.intersection(ranks));
        let (mut wanted, mut before) = (wanted.ranges().peekable(), 0);
        for ours in self.ranks.ranges() {
            let index = |rank: &u32| before + (rank - ours.start()) as usize;
            while let Some(run) = wanted.next_if(|run| run.end() <= ours.end()) {
                hosts.append_range(&self.hosts, index(run.start())..index(run.end()) + 1);
            }
            before = index(ours.end()) + 1;
        }
        hosts
    }

    /// The ranks that are on any of `hosts`.
    pub fn ranks_on(&self, hosts: &Hostlist) -> Idset {
        let ours = self.ranks.iter().zip(self.hosts.iter());
        // A list can name far more hosts than would fit in memory.
        if hosts.len() > Self::MAX_RANKS.min(4 * self.node_count()) {
            return ours
                .filter(|(_, host)| hosts.contains(host))
                .map(|(rank, _)| rank)
                .collect();
        }
        let wanted: FxHashSet<String> = hosts.iter().collect();
        ours.filter(|(_, host)| wanted.contains(host))
            .map(|(rank, _)| rank)
            .collect()
    }

    /// Each rank with its cores and GPUs, in ascending order.
    pub fn children_by_rank(&self) -> impl Iterator<Item = (Rank, &Children)> {
        self.runs()
            .into_iter()
            .flat_map(|(ranks, children)| ranks.map(move |rank| (Rank(rank), children)))
    }

    /// Each rank with its host, cores and GPUs, in ascending order.
    pub fn targets(&self) -> impl Iterator<Item = ExecutionTarget<'_>> {
        let mut hosts = self.hosts.iter();
        self.children_by_rank().map(move |(rank, children)| ExecutionTarget {
            rank,
            host: hosts.next(),
            children,
        })
    }

    /// Consecutive ranks that have the same children, in ascending order.
    fn runs(&self) -> SmallVec<[(RangeInclusive<u32>, &Children); 2]> {
        let mut runs: SmallVec<[_; 2]> = self
            .groups
            .iter()
            .flat_map(|group| group.ranks.ranges().map(|ranks| (ranks, &group.children)))
            .collect();
        runs.sort_unstable_by_key(|(ranks, _)| *ranks.start());
        runs
    }

    /// The graph in the `scheduling` key.
    pub fn graph(&self) -> Option<&Arc<Graph>> {
        self.scheduling.as_ref()?.graph.as_ref()
    }

    /// The graph in the `scheduling` key, unless it is in shorthand.
    pub fn whole_graph(&self) -> Option<&Arc<Graph>> {
        self.scheduling
            .as_ref()
            .filter(|scheduling| !scheduling.is_shorthand())?
            .graph
            .as_ref()
    }

    /// The properties. Each has at least one rank.
    pub fn properties(&self) -> &Properties {
        &self.properties
    }

    /// The ranks that have a property.
    pub fn ranks_with(&self, property: &str) -> Idset {
        self.properties.get(property).cloned().unwrap_or_default()
    }

    /// Gives a property to ranks, all of which must be in the set.
    pub fn add_property(&mut self, name: &str, ranks: &Idset) -> Result<(), SetError> {
        check_property(name)?;
        if !ranks.is_subset(&self.ranks) {
            return Err(SetError::PropertyRanks(name.to_owned(), ranks.difference(&self.ranks)));
        }
        self.adopt_property(name, ranks);
        Ok(())
    }

    /// Takes a property from ranks, where they have it.
    pub fn remove_property(&mut self, name: &str, ranks: &Idset) {
        if let Some(holders) = self.properties.get_mut(name) {
            holders.remove_all(ranks);
            if holders.is_empty() {
                self.properties.remove(name);
            }
        }
    }

    /// Gives an allocation the properties that its ranks have in the inventory, but for those that start with `+`,
    /// which stay in their instance.
    pub fn inherit_properties(&mut self, inventory: &Properties) {
        for (name, ranks) in inventory.iter().filter(|(name, _)| !name.starts_with('+')) {
            self.adopt_property(name, ranks);
        }
    }

    /// Gives a property to those of `ranks` that are in the set.
    pub fn adopt_property(&mut self, name: &str, ranks: &Idset) {
        let ours = self.ranks.intersection(ranks);
        if !ours.is_empty() {
            self.properties.entry(name.to_owned()).or_default().insert_all(&ours);
        }
    }
}

impl fmt::Display for ResourceSet {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, group) in self.groups.iter().enumerate() {
            write!(
                formatter,
                "{}rank{:#}/{}",
                if index == 0 { "" } else { " " },
                group.ranks,
                group.children
            )?;
        }
        Ok(())
    }
}

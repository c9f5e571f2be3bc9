// SPDX-License-Identifier: MPL-2.0
//! Making a resource set, from whole groups or one rank at a time.

use std::collections::BTreeMap;

use ferroflux_format::{Hostlist, Idset, Rank};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::{Children, Group, ResourceSet, SetError};

/// Groups under construction: ranks with equal children end up in one.
#[derive(Debug, Default)]
pub(super) struct Grouper {
    groups: SmallVec<[Group; 1]>,
    /// Left empty while there is one group, which is the common case.
    index: FxHashMap<Children, usize>,
}

impl Grouper {
    /// The ranks that have these children, to be added to.
    pub fn ranks_with(&mut self, children: &Children) -> &mut Idset {
        let position = match self.groups.first() {
            Some(first) if first.children != *children => match self.index.get(children) {
                Some(&position) => position,
                None => *self.index.entry(children.clone()).or_insert(self.groups.len()),
            },
            _ => 0,
        };
        if position == self.groups.len() {
            self.groups.push(Group {
                ranks: Idset::new(),
                children: children.clone(),
            });
        }
        &mut self.groups[position].ranks
    }

    /// A set of the groups, with no hosts yet.
    pub fn finish(mut self) -> ResourceSet {
        self.groups.retain(|group| !group.ranks.is_empty());
        self.groups.sort_unstable_by_key(|group| group.ranks.first());
        let ranks = match &self.groups[..] {
            [only] => only.ranks.clone(),
            groups => groups.iter().flat_map(|group| group.ranks.ranges()).collect(),
        };
        ResourceSet {
            groups: self.groups,
            ranks,
            ..ResourceSet::default()
        }
    }
}

/// Builds a resource set one rank at a time. It is fastest when ranks come in ascending order, each once.
#[derive(Debug, Default)]
pub struct ResourceSetBuilder {
    grouper: Grouper,
    hosts: Hostlist,
    highest: Option<Rank>,
    out_of_order: Vec<(Rank, String, Children)>,
}

impl ResourceSetBuilder {
    /// Adds cores and GPUs of a rank, to any that it has already.
    pub fn add(&mut self, rank: Rank, host: &str, children: &Children) -> &mut Self {
        if Some(rank) <= self.highest {
            self.out_of_order.push((rank, host.to_owned(), children.clone()));
        } else {
            self.highest = Some(rank);
            self.grouper.ranks_with(children).insert(rank.0);
            self.hosts.push(host);
        }
        self
    }

    /// The set. The builder is left empty.
    pub fn finish(&mut self) -> ResourceSet {
        let Self {
            grouper,
            hosts,
            out_of_order,
            ..
        } = std::mem::take(self);
        let set = ResourceSet {
            hosts,
            ..grouper.finish()
        };
        if out_of_order.is_empty() {
            return set;
        }
        let mut targets: BTreeMap<Rank, (String, Children)> = BTreeMap::new();
        let in_order = set
            .targets()
            .map(|target| (target.rank, target.host.unwrap_or_default(), target.children.clone()));
        for (rank, host, children) in in_order.chain(out_of_order) {
            let (_, known) = targets.entry(rank).or_insert((host, Children::default()));
            *known = known.combine(&children, Idset::union);
        }
        for (rank, (host, children)) in &targets {
            self.add(*rank, host, children);
        }
        self.finish()
    }
}

impl ResourceSet {
    /// A set of disjoint groups. `hosts` follows ascending rank, and may be empty if the hosts are not known.
    pub fn new(groups: impl IntoIterator<Item = Group>, hosts: Hostlist) -> Result<Self, SetError> {
        let mut grouper = Grouper::default();
        let mut seen = Idset::new();
        for group in groups {
            group.children.check()?;
            for ranks in group.ranks.ranges() {
                let repeated = seen.last() >= Some(*ranks.start()) && !seen.is_disjoint(&ranks.clone().into());
                if repeated {
                    return Err(SetError::RepeatedRanks(seen.intersection(&ranks.into())));
                }
                seen.insert_range(ranks.clone());
                grouper.ranks_with(&group.children).insert_range(ranks);
            }
        }
        if seen.len() > Self::MAX_RANKS || seen.last() >= Some(1 << 31) {
            return Err(SetError::TooManyRanks);
        }
        if !hosts.is_empty() && hosts.len() != seen.len() {
            return Err(SetError::HostCount {
                hosts: hosts.len(),
                ranks: seen.len(),
            });
        }
        Ok(Self {
            hosts,
            ..grouper.finish()
        })
    }

    /// A set in which every rank has the same cores and GPUs.
    pub fn uniform(ranks: Idset, hosts: Hostlist, children: Children) -> Result<Self, SetError> {
        Self::new([Group { ranks, children }], hosts)
    }
}

// SPDX-License-Identifier: MPL-2.0
//! The resources and constraints of a job, compiled for one site.

use std::borrow::Cow;

use ferroflux_format::{Count, Idset};
use ferroflux_jobspec::Resource;
use ferroflux_resource::Constraint;

use crate::Infeasible;
use crate::bits::NodeSet;
use crate::free_resources::FreeResources;
use crate::grant::Grant;
use crate::matcher::{Matcher, SizeLimit};
use crate::pattern::{Pattern, compile};
use crate::refusal::{check, most_slots};
use crate::site::Site;

/// A request that is not known to be impossible.
#[derive(Debug)]
pub(crate) struct CompiledRequest {
    resources: Vec<Resource>,
    pub constraints: Constraint,
    /// The resources with every range at its minimum.
    pub least: Pattern,
    /// The nodes that meet the constraints, and are not too large for the limit.
    pub allowed: NodeSet,
    /// The ranks to keep off while the other nodes will do.
    avoid: Idset,
    /// The allowed nodes that are up, less those that are being avoided.
    pub usable: NodeSet,
    /// The usable nodes and the allowed nodes that are away, if any is away.
    expected: Option<NodeSet>,
}

impl CompiledRequest {
    pub fn new(
        site: &Site,
        resources: &[Resource],
        constraints: &Constraint,
        limit: Option<SizeLimit>,
        avoid: &Idset,
    ) -> Result<CompiledRequest, Infeasible> {
        let least = compile(&site.machine, resources)?.within(limit);
        let (resources, constraints) = (resources.to_vec(), constraints.clone());
        let mut request = CompiledRequest {
            resources,
            constraints,
            least,
            allowed: NodeSet::default(),
            avoid: avoid.clone(),
            usable: NodeSet::default(),
            expected: None,
        };
        request.review(site).map(|()| request)
    }

    /// Updates the allowed nodes after properties have changed or nodes have left.
    pub fn review(&mut self, site: &Site) -> Result<(), Infeasible> {
        self.allowed = site
            .machine
            .nodes_at(&self.constraints.matching(&site.inventory))
            .intersection(&site.present);
        check(site, &self.least, &self.constraints, &self.allowed)?;
        // The matcher would reject these nodes itself, but only after it had tried them in every match.
        if let Some(limit) = self.least.limit
            && (limit.node_exclusive || self.least.has_only_whole_nodes())
        {
            self.allowed = self.allowed.filter(|node| limit.admits_whole(&site.machine, node));
        }
        self.note_up(site);
        Ok(())
    }

    /// Updates the usable nodes after nodes have come up or gone down.
    pub fn note_up(&mut self, site: &Site) {
        let mut nodes = Cow::Borrowed(&self.allowed);
        // A job that only the avoided nodes can run is better tried there than left to wait.
        if !self.avoid.is_empty() && self.fits_elsewhere(site, &self.avoid) {
            nodes = Cow::Owned(self.allowed.difference(&site.machine.nodes_at(&self.avoid)));
        }
        self.usable = nodes.intersection(&site.up);
        self.expected = nodes
            .overlaps(&site.away)
            .then(|| nodes.intersection(&site.up.union(&site.away)));
    }

    /// Whether the nodes that are up, other than `ranks`, could run the job if they were idle.
    pub fn fits_elsewhere(&self, site: &Site, ranks: &Idset) -> bool {
        self.fits_idle(
            site,
            &self
                .allowed
                .intersection(&site.up)
                .difference(&site.machine.nodes_at(ranks)),
        )
    }

    /// Whether `nodes` could run the job if they were idle.
    pub fn fits_idle(&self, site: &Site, nodes: &NodeSet) -> bool {
        Matcher::any(&site.machine, nodes)
            .take(&self.least, &mut site.fresh.clone())
            .is_some()
    }

    /// The nodes that a reservation may count on.
    pub fn reservable(&self) -> &NodeSet {
        self.expected.as_ref().unwrap_or(&self.usable)
    }

    /// Whether some of the nodes that it may use are away.
    pub fn has_nodes_away(&self) -> bool {
        self.expected.is_some()
    }

    /// The usable nodes other than `ranks`. A request with a range has no such choice, since it could get less on them.
    pub fn first_choice(&self, site: &Site, ranks: &Idset) -> Option<NodeSet> {
        let has_range = Resource::walk(&self.resources).any(|vertex| vertex.count.exact().is_none());
        (!has_range).then(|| self.usable.difference(&site.machine.nodes_at(ranks)))
    }

    /// Takes resources for the job out of `available`, with each range as large as fits. Returns the pattern that was
    /// matched.
    pub fn take(
        &self,
        site: &Site,
        matcher: Matcher,
        available: &mut FreeResources,
    ) -> Option<(Cow<'_, Pattern>, Grant)> {
        let counts = Resource::walk(&self.resources).map(|vertex| &vertex.count);
        let ranges: Vec<&Count> = counts.filter(|count| count.exact().is_none()).collect();
        if ranges.is_empty() {
            return Some((Cow::Borrowed(&self.least), matcher.take(&self.least, available)?));
        }
        let (mut best, most_slots) = (
            (Cow::Borrowed(&self.least), matcher.find(&self.least, available)?),
            most_slots(site),
        );
        grow_evenly(&ranges, |values| {
            let pattern = compile(
                &site.machine,
                &with_counts(&self.resources, &mut values.iter().copied()),
            );
            let pattern = pattern.ok().filter(|pattern| pattern.slot_count() <= most_slots);
            let pattern = pattern.map(|pattern| pattern.within(self.least.limit));
            let found = pattern.and_then(|pattern| Some((matcher.find(&pattern, available)?, pattern)));
            found
                .map(|(grant, pattern)| best = (Cow::Owned(pattern), grant))
                .is_some()
        });
        for claim in best.1.claims() {
            available.take(&site.machine, claim);
        }
        Some(best)
    }
}

/// The same resources with each range, in preorder, fixed at the next of `values`.
fn with_counts(resources: &[Resource], values: &mut impl Iterator<Item = u64>) -> Vec<Resource> {
    let fix = |vertex: &Resource| {
        let count = Count::Exact(
            vertex
                .count
                .exact()
                .or_else(|| values.next())
                .unwrap_or(vertex.count.min()),
        );
        Resource {
            count,
            with: with_counts(&vertex.with, values),
            ..vertex.clone()
        }
    };
    resources.iter().map(fix).collect()
}

/// Raises all ranges from their minimums by the same amount. A range that can't take its next step
/// stays behind while the others go on. The last values that `fits` accepts are the result.
fn grow_evenly(ranges: &[&Count], mut fits: impl FnMut(&[u64]) -> bool) {
    /// More than any machine has of anything, in any unit.
    const HIGHEST: u64 = 1 << 62;
    /// Enough for a dozen ranges to reach their limits. With more, some may get less than there is.
    const TRIES: usize = 400;
    let at = |range: &Count, level: u64| {
        range
            .largest_up_to(range.min().saturating_add(level))
            .unwrap_or(range.min())
    };
    let mut values: Vec<u64> = ranges.iter().map(|range| range.min()).collect();
    let (mut rising, mut level): (Vec<usize>, u64) = ((0..ranges.len()).collect(), 0);
    let mut tries = 0..TRIES;
    let mut raise = |which: &[usize], level| {
        let mut raised = values.clone();
        for &index in which {
            raised[index] = at(ranges[index], level);
        }
        let accepted = raised == values || (tries.next().is_some() && fits(&raised));
        if accepted {
            values = raised;
        }
        accepted
    };
    while !rising.is_empty() {
        let mut step = 1;
        while raise(&rising, level + step) {
            level += step;
            step *= 2;
            if level >= HIGHEST {
                return;
            }
        }
        while step > 1 {
            step /= 2;
            level += if raise(&rising, level + step) { step } else { 0 };
        }
        level += 1;
        rising.retain(|&index| raise(&[index], level));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The counts that the ranges grow to if they share `budget`.
    fn grown(ranges: &[&str], budget: u64) -> Vec<u64> {
        let ranges: Vec<Count> = ranges.iter().map(|text| text.parse().unwrap()).collect();
        let mut best: Vec<u64> = ranges.iter().map(Count::min).collect();
        grow_evenly(&ranges.iter().collect::<Vec<_>>(), |values| {
            let fits = values.iter().sum::<u64>() <= budget;
            if fits {
                best = values.to_vec();
            }
            fits
        });
        best
    }

    #[test]
    fn ranges_grow_evenly_and_use_what_others_leave() {
        assert_eq!(grown(&["1+", "1+"], 11), [6, 5]);
        assert_eq!(grown(&["1-3", "1+"], 100), [3, 97]);
        assert_eq!(grown(&["1-64:2:*", "1+"], 30), [8, 22]);
        assert_eq!(grown(&["2-1000:2:^"], 255), [16]);
        assert_eq!(grown(&["4,9,16,25"], 1000), [25]);
    }
}

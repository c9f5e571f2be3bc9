// SPDX-License-Identifier: MPL-2.0
//! The resources that running jobs hold, and until when. Each attempt of a job has a holding of its own.
//!
//! A job's time limit says nothing of the nodes that it has left to an epilog or to housekeeping. Those are kept apart,
//! with the time at which they are expected back.

use std::collections::BTreeSet;
use std::time::Duration;

use ferroflux_format::Timestamp;
use ferroflux_job::AttemptId;
use rustc_hash::FxHashMap;

use crate::bits::NodeSet;
use crate::free_resources::ResourceClaim;

/// When resources were given out, and when they are due and expected back.
#[derive(Clone, Copy, Debug)]
pub(super) struct HoldingTimes {
    pub start: Timestamp,
    /// The end of the time limit, or [`Timestamp::MAX`] if there is none.
    pub limit: Timestamp,
    /// The end of the job's estimate, if it has one.
    pub expected_end: Option<Timestamp>,
}

impl HoldingTimes {
    /// The best guess at the end. A job that has outrun its estimate is expected to run as long again as it has so far.
    fn likely_end(&self, now: Timestamp) -> Timestamp {
        match self.expected_end {
            None => self.limit,
            Some(end) if end > now => end.min(self.limit),
            Some(_) => (now + now.since(self.start)).min(self.limit),
        }
    }
}

#[derive(Debug)]
struct Holding {
    claims: Vec<ResourceClaim>,
    times: HoldingTimes,
}

/// Holdings by their attempts and by their limits.
#[derive(Debug, Default)]
struct Holdings {
    by_job: FxHashMap<AttemptId, Holding>,
    /// Those that have a limit.
    ends: BTreeSet<(Timestamp, AttemptId)>,
}

impl Holdings {
    fn insert(&mut self, job: AttemptId, holding: Holding) {
        if holding.times.limit < Timestamp::MAX {
            self.ends.insert((holding.times.limit, job));
        }
        self.by_job.insert(job, holding);
    }

    fn remove(&mut self, job: AttemptId) -> Option<Holding> {
        let holding = self.by_job.remove(&job)?;
        self.ends.remove(&(holding.times.limit, job));
        Some(holding)
    }

    /// Removes and returns a job's claims on `nodes`.
    fn split_off(&mut self, job: AttemptId, nodes: &NodeSet) -> Vec<ResourceClaim> {
        let Some(holding) = self.by_job.get_mut(&job) else {
            return Vec::new();
        };
        let (taken, kept): (Vec<_>, Vec<_>) = holding.claims.iter().map(|claim| claim.split(nodes)).unzip();
        holding.claims = kept.into_iter().flatten().collect();
        taken.into_iter().flatten().collect()
    }

    fn by_end(&self) -> impl Iterator<Item = (Timestamp, &[ResourceClaim])> {
        self.ends.iter().map(|(end, job)| (*end, &self.by_job[job].claims[..]))
    }
}

#[derive(Debug, Default)]
pub(super) struct Running {
    /// The resources that each job uses, until its time limit. Every job is here until it is freed, even if it uses
    /// nothing.
    in_use: Holdings,
    /// The resources that jobs have left to an epilog or to housekeeping.
    in_cleanup: Holdings,
}

impl Running {
    pub fn len(&self) -> usize {
        self.in_use.by_job.len()
    }

    /// The end of a job's time limit, if it runs. [`Timestamp::MAX`] if it has no time limit.
    pub fn end_of(&self, job: AttemptId) -> Option<Timestamp> {
        self.in_use.by_job.get(&job).map(|holding| holding.times.limit)
    }

    /// The resources that a job uses.
    pub fn used_by(&self, job: AttemptId) -> &[ResourceClaim] {
        self.in_use.by_job.get(&job).map_or(&[], |holding| &holding.claims)
    }

    /// The resources that a job has left to be cleaned up.
    pub fn left_by(&self, job: AttemptId) -> &[ResourceClaim] {
        self.in_cleanup.by_job.get(&job).map_or(&[], |holding| &holding.claims)
    }

    pub fn insert(&mut self, job: AttemptId, claims: Vec<ResourceClaim>, times: HoldingTimes) {
        self.in_use.insert(job, Holding { claims, times });
    }

    /// Adds to the resources that a running job uses.
    pub fn extend(&mut self, job: AttemptId, claims: impl Iterator<Item = ResourceClaim>) {
        if let Some(holding) = self.in_use.by_job.get_mut(&job) {
            holding.claims.extend(claims);
        }
    }

    /// Changes the end of a job's time limit, and tells whether it runs.
    pub fn set_end(&mut self, job: AttemptId, end: Timestamp) -> bool {
        let Some(mut holding) = self.in_use.remove(job) else {
            return false;
        };
        holding.times.limit = end;
        self.in_use.insert(job, holding);
        true
    }

    /// Moves a job's resources on `nodes` to cleanup. All of its resources in cleanup are then expected back at `end`.
    pub fn clean_up(&mut self, job: AttemptId, nodes: &NodeSet, end: Timestamp) {
        let mut claims = self.in_use.split_off(job, nodes);
        let Some(used) = self.in_use.by_job.get_mut(&job) else {
            return;
        };
        // Its resources above the nodes, such as licences, come back with the last of them.
        if used.claims.iter().all(|claim| claim.nodes().is_none()) {
            claims.append(&mut used.claims);
        }
        if let Some(earlier) = self.in_cleanup.remove(job) {
            claims.extend(earlier.claims);
        }
        let times = HoldingTimes {
            start: used.times.start,
            limit: end,
            expected_end: None,
        };
        self.in_cleanup.insert(job, Holding { claims, times });
    }

    /// Removes a job, and returns all that it held.
    pub fn remove(&mut self, job: AttemptId) -> Option<Vec<ResourceClaim>> {
        let mut claims = self.in_use.remove(job)?.claims;
        if let Some(left) = self.in_cleanup.remove(job) {
            claims.extend(left.claims);
        }
        Some(claims)
    }

    /// Removes and returns a job's claims on `nodes`, whether in use or in cleanup.
    pub fn remove_nodes(&mut self, job: AttemptId, nodes: &NodeSet) -> Vec<ResourceClaim> {
        let mut claims = self.in_use.split_off(job, nodes);
        claims.extend(self.in_cleanup.split_off(job, nodes));
        claims
    }

    /// Every claim, in no particular order.
    pub fn claims(&self) -> impl Iterator<Item = ResourceClaim> {
        let holdings = self.in_use.by_job.values().chain(self.in_cleanup.by_job.values());
        holdings.flat_map(|holding| holding.claims.iter().copied())
    }

    /// The holdings that have a limit, each with the time by which it is free again, the earliest first.
    pub fn by_release(&self, cleanup_time: Duration) -> impl Iterator<Item = (Timestamp, &[ResourceClaim])> {
        let mut in_use = self
            .in_use
            .by_end()
            .map(move |(end, claims)| (end + cleanup_time, claims))
            .peekable();
        let mut in_cleanup = self.in_cleanup.by_end().peekable();
        std::iter::from_fn(move || match in_cleanup.peek() {
            Some(&(cleaned, _)) => in_use.next_if(|(end, _)| *end < cleaned).or_else(|| in_cleanup.next()),
            None => in_use.next(),
        })
    }

    /// Like [`Running::by_release`], with each job ending when it is likely to and not at its time limit.
    pub fn by_expected_release(&self, now: Timestamp, cleanup_time: Duration) -> Vec<(Timestamp, &[ResourceClaim])> {
        let mut releases: Vec<_> = self.in_cleanup.by_end().collect();
        for Holding { claims, times } in self.in_use.by_job.values() {
            let end = times.likely_end(now);
            if end < Timestamp::MAX {
                releases.push((end + cleanup_time, &claims[..]));
            }
        }
        releases.sort_unstable_by_key(|&(end, _)| end);
        releases
    }
}

// SPDX-License-Identifier: MPL-2.0
//! What running jobs hold, and until when.
//!
//! A job's time limit says nothing of the nodes that it has left to an epilog or to housekeeping. Those are kept apart,
//! with the time at which they are expected back.

use std::collections::BTreeSet;
use std::time::Duration;

use ferroflux_format::{JobId, Timestamp};
use rustc_hash::FxHashMap;

use crate::bits::NodeSet;
use crate::vacancy::Claim;

#[derive(Debug)]
struct Holding {
    claims: Vec<Claim>,
    /// [`Timestamp::MAX`] if there is no end.
    end: Timestamp,
}

/// Holdings by their jobs and by their ends.
#[derive(Debug, Default)]
struct Holdings {
    by_job: FxHashMap<JobId, Holding>,
    /// Those that have an end.
    ends: BTreeSet<(Timestamp, JobId)>,
}

impl Holdings {
    fn insert(&mut self, job: JobId, claims: Vec<Claim>, end: Timestamp) {
        if end < Timestamp::MAX {
            self.ends.insert((end, job));
        }
        self.by_job.insert(job, Holding { claims, end });
    }

    fn remove(&mut self, job: JobId) -> Option<Vec<Claim>> {
        let holding = self.by_job.remove(&job)?;
        self.ends.remove(&(holding.end, job));
        Some(holding.claims)
    }

    /// Takes away what a job has on `nodes`.
    fn split_off(&mut self, job: JobId, nodes: &NodeSet) -> Vec<Claim> {
        let Some(holding) = self.by_job.get_mut(&job) else { return Vec::new() };
        let (taken, kept): (Vec<_>, Vec<_>) = holding.claims.iter().map(|claim| claim.split(nodes)).unzip();
        holding.claims = kept.into_iter().flatten().collect();
        taken.into_iter().flatten().collect()
    }

    fn by_end(&self) -> impl Iterator<Item = (Timestamp, &[Claim])> {
        self.ends.iter().map(|(end, job)| (*end, &self.by_job[job].claims[..]))
    }
}

#[derive(Debug, Default)]
pub(super) struct Running {
    /// What each job uses, until its time limit. Every job is here until it is freed, even if it uses nothing.
    in_use: Holdings,
    /// What jobs have left to be cleaned up.
    in_cleanup: Holdings,
}

impl Running {
    pub fn len(&self) -> usize {
        self.in_use.by_job.len()
    }

    /// When a job is over, if it runs. [`Timestamp::MAX`] if it has no time limit.
    pub fn end_of(&self, job: JobId) -> Option<Timestamp> {
        self.in_use.by_job.get(&job).map(|holding| holding.end)
    }

    /// What a job uses.
    pub fn used_by(&self, job: JobId) -> &[Claim] {
        self.in_use.by_job.get(&job).map_or(&[], |holding| &holding.claims)
    }

    /// What a job has left to be cleaned up.
    pub fn left_by(&self, job: JobId) -> &[Claim] {
        self.in_cleanup.by_job.get(&job).map_or(&[], |holding| &holding.claims)
    }

    pub fn insert(&mut self, job: JobId, claims: Vec<Claim>, end: Timestamp) {
        self.in_use.insert(job, claims, end);
    }

    /// Adds to what a running job uses.
    pub fn extend(&mut self, job: JobId, claims: impl Iterator<Item = Claim>) {
        if let Some(holding) = self.in_use.by_job.get_mut(&job) {
            holding.claims.extend(claims);
        }
    }

    /// Changes when a job is over, and tells whether it runs.
    pub fn set_end(&mut self, job: JobId, end: Timestamp) -> bool {
        let Some(claims) = self.in_use.remove(job) else { return false };
        self.in_use.insert(job, claims, end);
        true
    }

    /// Takes note that a job has left `nodes` to be cleaned up, and that all it has left is expected back at `end`.
    pub fn clean_up(&mut self, job: JobId, nodes: &NodeSet, end: Timestamp) {
        let mut claims = self.in_use.split_off(job, nodes);
        let Some(used) = self.in_use.by_job.get_mut(&job) else { return };
        // What it holds above the nodes comes back with the last of them.
        if used.claims.iter().all(|claim| claim.nodes().is_none()) {
            claims.append(&mut used.claims);
        }
        claims.extend(self.in_cleanup.remove(job).unwrap_or_default());
        self.in_cleanup.insert(job, claims, end);
    }

    /// Removes a job, and returns all that it held.
    pub fn remove(&mut self, job: JobId) -> Option<Vec<Claim>> {
        let mut claims = self.in_use.remove(job)?;
        if let Some(left) = self.in_cleanup.remove(job) {
            claims.extend(left);
        }
        Some(claims)
    }

    /// Takes away what a job holds on `nodes`.
    pub fn remove_nodes(&mut self, job: JobId, nodes: &NodeSet) -> Vec<Claim> {
        let mut claims = self.in_use.split_off(job, nodes);
        claims.extend(self.in_cleanup.split_off(job, nodes));
        claims
    }

    /// Every claim, in no particular order.
    pub fn claims(&self) -> impl Iterator<Item = Claim> {
        let holdings = self.in_use.by_job.values().chain(self.in_cleanup.by_job.values());
        holdings.flat_map(|holding| holding.claims.iter().copied())
    }

    /// What is held, with when it is expected back: the earliest first. What is held without end is left out.
    pub fn by_release(&self, cleanup_time: Duration) -> impl Iterator<Item = (Timestamp, &[Claim])> {
        let mut in_use = self.in_use.by_end().map(move |(end, claims)| (end + cleanup_time, claims)).peekable();
        let mut in_cleanup = self.in_cleanup.by_end().peekable();
        std::iter::from_fn(move || match in_cleanup.peek() {
            Some(&(cleaned, _)) => in_use.next_if(|(end, _)| *end < cleaned).or_else(|| in_cleanup.next()),
            None => in_use.next(),
        })
    }
}

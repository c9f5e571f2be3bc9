// SPDX-License-Identifier: MPL-2.0
//! What running jobs hold, and until when.

use std::collections::BTreeSet;

use ferroflux_format::{JobId, Timestamp};
use rustc_hash::FxHashMap;

use crate::vacancy::Claim;

#[derive(Debug)]
pub(super) struct Holding {
    pub claims: Vec<Claim>,
    /// [`Timestamp::MAX`] if the job has no end.
    end: Timestamp,
}

impl Holding {
    pub fn end(&self) -> Timestamp {
        self.end
    }
}

#[derive(Debug, Default)]
pub(super) struct Running {
    holdings: FxHashMap<JobId, Holding>,
    /// The jobs that have an end.
    ends: BTreeSet<(Timestamp, JobId)>,
}

impl Running {
    pub fn len(&self) -> usize {
        self.holdings.len()
    }

    pub fn get(&self, job: JobId) -> Option<&Holding> {
        self.holdings.get(&job)
    }

    pub fn get_mut(&mut self, job: JobId) -> Option<&mut Holding> {
        self.holdings.get_mut(&job)
    }

    pub fn insert(&mut self, job: JobId, claims: Vec<Claim>, end: Timestamp) {
        if end < Timestamp::MAX {
            self.ends.insert((end, job));
        }
        self.holdings.insert(job, Holding { claims, end });
    }

    pub fn remove(&mut self, job: JobId) -> Option<Vec<Claim>> {
        let holding = self.holdings.remove(&job)?;
        self.ends.remove(&(holding.end, job));
        Some(holding.claims)
    }

    /// Every claim, in no particular order.
    pub fn claims(&self) -> impl Iterator<Item = Claim> {
        self.holdings.values().flat_map(|holding| holding.claims.iter().copied())
    }

    /// What the jobs that have an end hold, the first to end first.
    pub fn by_end(&self) -> impl Iterator<Item = (Timestamp, &[Claim])> {
        self.ends.iter().map(|(end, job)| (*end, &self.holdings[job].claims[..]))
    }
}

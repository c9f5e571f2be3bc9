// SPDX-License-Identifier: MPL-2.0
//! The bound on how many of an array's jobs run at once.
//!
//! The scheduler may grant every request that it has at the same moment. So a job is *admitted* before it asks for
//! resources, and counts against the bound from then until it ends, goes back to the queue, or is held for another
//! reason.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use ferroflux_format::JobId;
use ferroflux_job::Priority;
use rustc_hash::{FxHashMap, FxHashSet};

pub struct Throttle {
    limit: u32,
    /// The jobs that run or may ask for resources. After the limit is lowered, more than that may still run.
    admitted: FxHashSet<JobId>,
    /// The jobs that nothing but the limit holds back, in the order in which they are admitted.
    waiting: BTreeSet<(Reverse<Priority>, JobId)>,
    /// The priority under which each of those is listed.
    priorities: FxHashMap<JobId, Priority>,
}

impl Throttle {
    pub fn new(limit: u32, running: impl Iterator<Item = JobId>) -> Throttle {
        Throttle {
            limit,
            admitted: running.collect(),
            waiting: BTreeSet::new(),
            priorities: FxHashMap::default(),
        }
    }

    pub fn limit(&self) -> u32 {
        self.limit
    }

    pub fn raise_limit(&mut self, limit: u32) {
        self.limit = limit;
    }

    pub fn is_admitted(&self, id: JobId) -> bool {
        self.admitted.contains(&id)
    }

    pub fn is_waiting(&self, id: JobId) -> bool {
        self.priorities.contains_key(&id)
    }

    /// Whether a job waits although there is room for it.
    pub fn can_admit(&self) -> bool {
        self.admitted.len() < self.limit as usize && !self.waiting.is_empty()
    }

    /// Makes a job wait for its turn, unless it has had that.
    pub fn enqueue(&mut self, id: JobId, priority: Priority) {
        if self.is_admitted(id) {
            return;
        }
        if let Some(former) = self.priorities.insert(id, priority) {
            self.waiting.remove(&(Reverse(former), id));
        }
        self.waiting.insert((Reverse(priority), id));
    }

    /// Admits the next job, if there is room.
    pub fn admit_next(&mut self) -> Option<JobId> {
        let &(_, id) = self.waiting.first().filter(|_| self.can_admit())?;
        self.admit(id);
        Some(id)
    }

    /// Counts a job against the limit, whether or not there is room.
    pub fn admit(&mut self, id: JobId) {
        self.stop_waiting(id);
        self.admitted.insert(id);
    }

    pub fn remove(&mut self, id: JobId) {
        self.stop_waiting(id);
        self.admitted.remove(&id);
    }

    fn stop_waiting(&mut self, id: JobId) {
        if let Some(priority) = self.priorities.remove(&id) {
            self.waiting.remove(&(Reverse(priority), id));
        }
    }

    /// Every job that is admitted or waits.
    pub fn jobs(&self) -> impl Iterator<Item = JobId> {
        self.admitted
            .iter()
            .copied()
            .chain(self.waiting.iter().map(|&(_, id)| id))
    }
}

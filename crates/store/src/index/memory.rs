// SPDX-License-Identifier: MPL-2.0
//! A job index in memory: the buffer in front of the one on disk, and its stand-in where there is no disk.

use std::collections::BTreeMap;

use ferroflux_format::JobId;
use ferroflux_wire::proto::job_list::JobInfo;
use rustc_hash::FxHashMap;

use super::{IndexError, IndexPosition, IndexQuery, JobIndex, ResultVisitor, result_of};

/// A [`JobIndex`] that never fails.
#[derive(Debug, Default)]
pub struct MemoryIndex {
    jobs: BTreeMap<IndexPosition, Box<JobInfo>>,
    positions: FxHashMap<JobId, IndexPosition>,
}

impl MemoryIndex {
    /// Adds one job without copying it.
    pub fn push(&mut self, job: JobInfo) {
        if let Some(replaced) = self.positions.insert(job.id, IndexPosition::of(&job)) {
            self.jobs.remove(&replaced);
        }
        self.jobs.insert(IndexPosition::of(&job), Box::new(job));
    }

    /// The jobs, earliest first.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &JobInfo> {
        self.jobs.values().map(|job| &**job)
    }
}

impl JobIndex for MemoryIndex {
    fn insert(&mut self, jobs: &mut dyn Iterator<Item = &JobInfo>) -> Result<(), IndexError> {
        for job in jobs {
            self.push(job.clone());
        }
        Ok(())
    }

    fn remove(&mut self, ids: &[JobId]) -> Result<(), IndexError> {
        for position in ids.iter().filter_map(|id| self.positions.remove(id)) {
            self.jobs.remove(&position);
        }
        Ok(())
    }

    fn clear(&mut self) -> Result<(), IndexError> {
        *self = Self::default();
        Ok(())
    }

    fn get(&mut self, id: JobId) -> Result<Option<JobInfo>, IndexError> {
        Ok(self
            .positions
            .get(&id)
            .and_then(|position| self.jobs.get(position))
            .map(|job| JobInfo::clone(job)))
    }

    fn latest(&mut self, query: &IndexQuery) -> Result<Vec<JobInfo>, IndexError> {
        let recent = self
            .jobs
            .range(..query.before)
            .rev()
            .take_while(|(position, _)| position.ended > query.since);
        let admitted = recent.map(|(_, job)| &**job).filter(|job| {
            query.userid.is_none_or(|userid| userid == job.userid) && query.results.contains(result_of(job))
        });
        Ok(admitted.take(query.limit).cloned().collect())
    }

    fn for_each_result(&mut self, visitor: ResultVisitor<'_>) -> Result<(), IndexError> {
        for job in self.iter() {
            visitor(job.id, job.queue.as_deref(), result_of(job));
        }
        Ok(())
    }
}

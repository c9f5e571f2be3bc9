// SPDX-License-Identifier: MPL-2.0
//! The inactive jobs: the latest in memory, and the rest in the job index.
//!
//! Its methods may block on the disk. A write that fails leaves the jobs in memory, to be written later. Any other
//! fault breaks the archive: it answers nothing until [`Archive::reconcile`] has emptied it, to be filled again.

use std::cmp::Reverse;

use ferroflux_format::JobId;
use ferroflux_job::State;
use ferroflux_store::index::{IndexError, IndexPosition, IndexQuery, JobIndex, MemoryIndex};
use ferroflux_wire::proto::job_list::{JobConstraint, JobInfo};

use super::counts::JobCounts;

/// How many jobs are written at a time.
pub const BATCH_JOBS: usize = 512;
/// After this many faults the disk is given up, and every job is kept in memory.
const MAX_FAULTS: u8 = 3;

/// The archive must be reconciled before it can answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BrokenIndex;

/// The result of one step of a search.
pub struct SearchPage {
    /// Latest first.
    pub jobs: Vec<JobInfo>,
    /// Where the search goes on, unless it is over.
    pub next: Option<IndexPosition>,
}

pub struct Archive {
    recent: MemoryIndex,
    disk: Box<dyn JobIndex + Send>,
    /// How many jobs in memory cause the next write.
    write_at: usize,
    counts: JobCounts,
    broken: bool,
    faults: u8,
    /// Messages for the log, which the thread that holds the archive cannot write itself.
    pub warnings: Vec<String>,
}

impl Archive {
    pub fn new(disk: Box<dyn JobIndex + Send>) -> Self {
        Archive {
            recent: MemoryIndex::default(),
            disk,
            write_at: BATCH_JOBS,
            counts: JobCounts::default(),
            broken: false,
            faults: 0,
            warnings: Vec::new(),
        }
    }

    pub fn is_broken(&self) -> bool {
        self.broken
    }

    pub fn counts(&self) -> Result<&JobCounts, BrokenIndex> {
        if self.broken {
            Err(BrokenIndex)
        } else {
            Ok(&self.counts)
        }
    }

    /// Adds jobs, which must be new to it.
    pub fn add(&mut self, jobs: Vec<JobInfo>) {
        for job in jobs {
            self.counts.adjust(job.queue.as_deref(), State::Inactive, job.result, 1);
            self.recent.push(job);
        }
        let held = self.recent.iter().len();
        if held < self.write_at || self.broken {
            return;
        }
        let written = self.disk.insert(&mut self.recent.iter());
        match written {
            Ok(()) => {
                self.recent = MemoryIndex::default();
                self.write_at = BATCH_JOBS;
            }
            Err(error @ IndexError::Unavailable(_)) => {
                self.warnings
                    .push(format!("{error}; {held} inactive jobs stay in memory for now"));
                self.write_at = held * 2;
            }
            Err(error) => self.mark_broken(&error),
        }
    }

    /// Removes every job that is not among `ids`, and returns those of `ids` that the archive lacks.
    pub fn reconcile(&mut self, mut ids: Vec<JobId>) -> Vec<JobId> {
        ids.sort_unstable();
        loop {
            if self.broken {
                self.clear_disk();
            }
            if let Ok(lacking) = self.unless_broken(|archive| archive.compare(&ids)) {
                return lacking;
            }
        }
    }

    /// The job of each of `ids`, in the same order.
    pub fn get(&mut self, ids: &[JobId]) -> Result<Vec<Option<JobInfo>>, BrokenIndex> {
        self.unless_broken(|archive| ids.iter().map(|&id| archive.find(id)).collect())
    }

    /// Reads the jobs that `query` selects, and returns those that match `constraint`.
    pub fn search(&mut self, query: &IndexQuery, constraint: &JobConstraint) -> Result<SearchPage, BrokenIndex> {
        let mut jobs = self.unless_broken(|archive| {
            let mut jobs = archive.recent.latest(query)?;
            jobs.append(&mut archive.disk.latest(query)?);
            Ok(jobs)
        })?;
        jobs.sort_by_key(|job| Reverse(IndexPosition::of(job)));
        jobs.truncate(query.limit);
        let next = jobs.last().filter(|_| jobs.len() == query.limit).map(IndexPosition::of);
        jobs.retain(|job| constraint.matches(job));
        Ok(SearchPage { jobs, next })
    }

    /// Removes jobs that were purged. If that fails, the next [`Archive::reconcile`] removes them.
    pub fn purge(&mut self, ids: &[JobId]) {
        let _ = self.unless_broken(|archive| {
            for &id in ids {
                if let Some(job) = archive.find(id)? {
                    archive.counts.purge(job.queue.as_deref(), job.result);
                }
            }
            archive.remove(ids)
        });
    }

    fn find(&mut self, id: JobId) -> Result<Option<JobInfo>, IndexError> {
        self.recent
            .get(id)?
            .map_or_else(|| self.disk.get(id), |job| Ok(Some(job)))
    }

    fn remove(&mut self, ids: &[JobId]) -> Result<(), IndexError> {
        self.recent.remove(ids).and_then(|()| self.disk.remove(ids))
    }

    fn compare(&mut self, sorted_ids: &[JobId]) -> Result<Vec<JobId>, IndexError> {
        let (mut held, mut stale) = (vec![false; sorted_ids.len()], Vec::new());
        self.counts.reset();
        for index in [&mut self.recent as &mut dyn JobIndex, &mut *self.disk] {
            index.for_each_result(&mut |id, queue, result| match sorted_ids.binary_search(&id) {
                Ok(place) => {
                    held[place] = true;
                    self.counts.adjust(queue, State::Inactive, Some(result), 1);
                }
                Err(_) => stale.push(id),
            })?;
        }
        self.remove(&stale)?;
        Ok(sorted_ids
            .iter()
            .zip(held)
            .filter(|(_, held)| !held)
            .map(|(&id, _)| id)
            .collect())
    }

    fn unless_broken<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T, IndexError>) -> Result<T, BrokenIndex> {
        if self.broken {
            return Err(BrokenIndex);
        }
        work(self).map_err(|error| {
            self.mark_broken(&error);
            BrokenIndex
        })
    }

    fn mark_broken(&mut self, error: &IndexError) {
        self.warnings
            .push(format!("{error}; it will be rebuilt from the jobs' records"));
        self.faults += 1;
        self.broken = true;
    }

    fn clear_disk(&mut self) {
        if self.disk.clear().is_err() || self.faults >= MAX_FAULTS {
            self.warnings
                .push("the job index can't be kept on disk, so inactive jobs stay in memory".into());
            self.disk = Box::new(MemoryIndex::default());
        }
        self.broken = false;
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::ops::Range;
    use std::path::Path;

    use ferroflux_format::Timestamp;
    use ferroflux_job::JobResult;
    use ferroflux_store::index::SqliteIndex;
    use ferroflux_wire::proto::job_list::ResultSet;

    use super::*;

    fn open(path: &Path) -> Archive {
        Archive::new(Box::new(SqliteIndex::new(path.to_owned(), false)))
    }

    fn ids(range: Range<u64>) -> Vec<JobId> {
        range.map(JobId).collect()
    }

    fn jobs(range: Range<u64>) -> Vec<JobInfo> {
        let (state, result) = (State::Inactive, Some(JobResult::Completed));
        let job = |id| JobInfo {
            id: JobId(id),
            t_inactive: Some(Timestamp::from_secs(id)),
            state,
            result,
            ..JobInfo::default()
        };
        range.map(job).collect()
    }

    /// Every job, earliest first, found in steps of 100.
    fn contents(archive: &mut Archive) -> Vec<JobId> {
        let (mut found, mut next) = (Vec::new(), Some(IndexPosition::END));
        while let Some(before) = next {
            let query = IndexQuery {
                before,
                since: Timestamp::ZERO,
                userid: None,
                results: ResultSet::ALL,
                limit: 100,
            };
            let step = archive.search(&query, &JobConstraint::default()).unwrap();
            found.extend(step.jobs.iter().map(|job| job.id));
            next = step.next;
        }
        assert_eq!(archive.counts().unwrap().all.successful, found.len() as u64);
        found.into_iter().rev().collect()
    }

    #[test]
    fn a_reopened_archive_drops_what_was_purged_and_names_what_it_lacks() {
        let directory = tempfile::tempdir().unwrap();
        let mut archive = open(&directory.path().join("index"));
        archive.add(jobs(1..601));
        archive.add(jobs(601..651));
        archive.purge(&[JobId(1), JobId(650), JobId(9999)]);
        assert_eq!(
            (contents(&mut archive), archive.counts.all.inactive_purged),
            (ids(2..650), 2)
        );

        archive = open(&directory.path().join("index"));
        assert_eq!(archive.reconcile(ids(100..700)), ids(601..700));
        assert_eq!(contents(&mut archive), ids(100..601));
    }

    #[test]
    fn jobs_that_cannot_be_written_stay_until_they_can() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("later/index");
        let mut archive = open(&path);
        archive.add(jobs(1..601));
        assert_eq!((contents(&mut archive), archive.warnings.len()), (ids(1..601), 1));

        fs::create_dir(path.parent().unwrap()).unwrap();
        archive.add(jobs(601..1201));
        assert_eq!((contents(&mut archive), archive.recent.iter().len()), (ids(1..1201), 0));
    }

    #[test]
    fn a_damaged_index_answers_nothing_until_it_is_reconciled() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("index");
        fs::write(&path, [b'x'; 8192]).unwrap();
        let mut archive = open(&path);
        archive.add(jobs(5..6));
        assert_eq!(archive.get(&ids(1..2)), Err(BrokenIndex));
        assert_eq!(archive.get(&ids(5..6)), Err(BrokenIndex));
        assert_eq!(archive.reconcile(ids(1..6)), ids(1..5));
        assert_eq!(contents(&mut archive), ids(5..6));
    }
}

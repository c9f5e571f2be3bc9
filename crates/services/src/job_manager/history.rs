// SPDX-License-Identifier: MPL-2.0
//! The few bytes that stay in memory of an inactive job, for dependencies, waiting, purging and `flux job last`.

use std::collections::{BTreeMap, VecDeque};
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use ferroflux_format::{JobId, Timestamp, UserId};
use ferroflux_job::{JobRecord, Outcome};
use ferroflux_service::Access;
use ferroflux_wire::Error;
use ferroflux_wire::proto::job_manager::{self, Ids};
use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};

use super::interner::Interner;
use super::jobs::{Job, JobChange, Jobs};
use super::slice::{parse_slice, take_slice};
use super::{Topics, check_count};

const PAGE_JOBS: usize = if cfg!(test) { 7 } else { 4096 };

/// How far a job came, in any of its attempts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum FurthestStage {
    Queued,
    Allocated,
    Started,
}

impl FurthestStage {
    pub fn of(job: &JobRecord) -> FurthestStage {
        match (job.has_ever_started(), job.attempt_count() > 0) {
            (true, _) => FurthestStage::Started,
            (false, true) => FurthestStage::Allocated,
            (false, false) => FurthestStage::Queued,
        }
    }
}

/// A [`JobEnd`] and its time, as the ledger has them.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct InactiveJob {
    pub userid: UserId,
    pub time: Timestamp,
    pub reach: FurthestStage,
    pub outcome: Outcome,
}

impl InactiveJob {
    pub fn of(job: &JobRecord) -> InactiveJob {
        let time = job.t_inactive().unwrap_or_default();
        InactiveJob {
            userid: job.userid(),
            time,
            reach: FurthestStage::of(job),
            outcome: job.outcome(),
        }
    }
}

/// How a job ended. Most jobs of a user end alike, and share one of these.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct JobEnd {
    pub userid: UserId,
    pub reach: FurthestStage,
    pub outcome: Outcome,
}

impl Hash for JobEnd {
    fn hash<H: Hasher>(&self, state: &mut H) {
        let exception = self
            .outcome
            .exception
            .as_ref()
            .map(|exception| (&exception.kind, &exception.note));
        (self.userid, self.outcome.status, exception).hash(state);
    }
}

/// Jobs in the order in which they became inactive, in a form that is short and quick to read.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct HistoryPage {
    /// Each with whether the results of its jobs wait to be reaped.
    #[serde(rename = "fates")]
    ends: Vec<(JobEnd, bool)>,
    /// For each job: its id and its time in microseconds, each as the difference from the job before, and an index into
    /// `ends`.
    jobs: Vec<(i64, i64, usize)>,
}

#[derive(Default)]
pub(super) struct History {
    by_id: BTreeMap<JobId, Arc<JobEnd>>,
    /// In the order in which they became inactive, with the time of that.
    order: VecDeque<(JobId, Timestamp)>,
    /// The jobs of `order` that are purged. Taking one out of the middle would move all the others, so they stay until
    /// they reach the front or are the majority.
    removed: FxHashSet<JobId>,
    ends: Interner<JobEnd>,
    /// The end of the latest job, which the next one most likely has too.
    last_end: Option<Arc<JobEnd>>,
}

impl History {
    pub fn on_transition(&mut self, job: &Job, change: JobChange) {
        if let JobChange::Retired = change {
            self.add(job.id(), InactiveJob::of(job));
        }
    }

    pub fn check_invariants(&self, jobs: &Jobs) -> Result<(), String> {
        check_count("inactive jobs", self.oldest_first().count(), self.by_id.len())?;
        match jobs.iter().find(|job| self.by_id.contains_key(&job.id())) {
            Some(job) => Err(format!("job {} is both active and inactive", job.id())),
            None => Ok(()),
        }
    }

    pub fn len(&self) -> usize {
        self.by_id.len()
    }

    pub fn get(&self, id: JobId) -> Option<&JobEnd> {
        self.by_id.get(&id).map(|end| &**end)
    }

    pub fn add(
        &mut self,
        id: JobId,
        InactiveJob {
            userid,
            time,
            reach,
            outcome,
        }: InactiveJob,
    ) {
        let end = JobEnd { userid, reach, outcome };
        let end = self
            .last_end
            .take()
            .filter(|last| **last == end)
            .unwrap_or_else(|| self.ends.intern(end.into()));
        self.last_end = Some(end.clone());
        self.insert(id, time, end);
    }

    /// Adds the jobs of a page. It calls `each` with every id, and with the result if `flux job wait` has not taken
    /// that yet.
    pub fn add_page(&mut self, page: HistoryPage, mut each: impl FnMut(JobId, Option<&Outcome>)) -> Result<(), Error> {
        let share = |(end, has_result): (JobEnd, bool)| (self.ends.intern(end.into()), has_result);
        let ends: Vec<_> = page.ends.into_iter().map(share).collect();
        let (mut id, mut micros) = (0_u64, 0_u64);
        for (id_step, time_step, end) in page.jobs {
            id = id.wrapping_add_signed(id_step);
            micros = micros.wrapping_add_signed(time_step);
            let (end, has_result) = ends.get(end).ok_or_else(|| Error::invalid("a job's end is missing"))?;
            each(JobId(id), has_result.then_some(&end.outcome));
            self.insert(JobId(id), Timestamp::from_micros(micros), end.clone());
        }
        Ok(())
    }

    fn insert(&mut self, id: JobId, time: Timestamp, end: Arc<JobEnd>) {
        if self.by_id.insert(id, end).is_none() {
            self.order.push_back((id, time));
        }
    }

    /// Removes a job, in a time that does not depend on where it is in the order.
    pub fn remove(&mut self, id: JobId) {
        if self.by_id.remove(&id).is_none() {
            return;
        }
        self.removed.insert(id);
        while self.order.front().is_some_and(|(id, _)| self.removed.remove(id)) {
            self.order.pop_front();
        }
        if self.removed.len() > self.by_id.len() {
            let removed = std::mem::take(&mut self.removed);
            self.order.retain(|(id, _)| !removed.contains(id));
        }
    }

    /// The jobs of one user, by id.
    pub fn ids_of(&self, user: UserId) -> impl Iterator<Item = JobId> {
        let own = self.by_id.iter().filter(move |(_, end)| end.userid == user);
        own.map(|(&id, _)| id)
    }

    pub fn ids(&self) -> Vec<JobId> {
        self.oldest_first().map(|(id, _)| id).collect()
    }

    /// Each job, and when it became inactive.
    pub fn oldest_first(&self) -> impl Iterator<Item = (JobId, Timestamp)> {
        self.order.iter().copied().filter(|(id, _)| !self.removed.contains(id))
    }

    /// All jobs, oldest first, in the form that the ledger stores.
    pub fn pages(&self, has_result: impl Fn(JobId) -> bool) -> impl Iterator<Item = HistoryPage> {
        let mut jobs = self.oldest_first();
        std::iter::from_fn(move || {
            let (mut page, mut places, mut last) = (HistoryPage::default(), FxHashMap::default(), (0, 0));
            for (id, time) in jobs.by_ref().take(PAGE_JOBS) {
                let (end, has_result) = (&self.by_id[&id], has_result(id));
                let place = *places.entry((Arc::as_ptr(end), has_result)).or_insert_with(|| {
                    page.ends.push((JobEnd::clone(end), has_result));
                    page.ends.len() - 1
                });
                let step = |to: u64, from| to.wrapping_sub(from).cast_signed();
                page.jobs
                    .push((step(id.0, last.0), step(time.as_micros(), last.1), place));
                last = (id.0, time.as_micros());
            }
            (!page.jobs.is_empty()).then_some(page)
        })
    }
}

pub(super) fn methods(topics: &mut Topics) {
    topics.query(
        Access::Anyone,
        |manager, job_manager::JobHistoryQuery { slice }, caller, _| {
            let user = caller.cred().userid;
            let invalid = || {
                Error::invalid(format_args!(
                    "invalid slice {slice:?}: expected [START:STOP] or [START:STOP:STEP]"
                ))
            };
            let slice = parse_slice(&slice).ok_or_else(invalid)?;
            // The usual request is for the latest few, and need not go through the rest.
            let most = match slice {
                (None | Some(0..), Some(stop), 1..) => usize::try_from(stop).unwrap_or(usize::MAX),
                _ => usize::MAX,
            };
            let active = manager
                .jobs
                .iter()
                .rev()
                .filter(|job| job.userid() == user && job.is_recorded());
            let inactive = manager.history.by_id.iter().rev().filter(|(_, end)| end.userid == user);
            let mut ids: Vec<_> = active.take(most).map(Job::id).collect();
            ids.extend(inactive.take(most).map(|(id, _)| *id));
            ids.sort_by(|a, b| b.cmp(a));
            Ok(Ids {
                jobs: take_slice(&ids, slice),
            })
        },
    );
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn jobs_are_removed_from_anywhere_and_leave_nothing_behind() {
        let (mut history, mut expected) = (History::default(), Vec::from_iter((1..=8).map(JobId)));
        for &id in &expected {
            history.add(id, InactiveJob::of(&JobRecord::default()));
        }
        for id in [8, 2, 2, 1, 5, 7, 6, 4, 3].map(JobId) {
            history.remove(id);
            expected.retain(|&other| other != id);
            assert_eq!((history.ids(), history.len()), (expected.clone(), expected.len()));
            assert!(history.order.len() <= 2 * expected.len());
        }
    }
}

// SPDX-License-Identifier: MPL-2.0
//! The few bytes that stay in memory of an inactive job: what dependencies, waiting, purging and `flux job last` need.

use std::collections::{BTreeMap, VecDeque};
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use ferroflux_format::{JobId, Timestamp, UserId};
use ferroflux_job::{Fold, Outcome};
use ferroflux_service::Access;
use ferroflux_wire::Error;
use ferroflux_wire::proto::job_manager::{self, Ids};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::Topics;
use super::interner::Interner;
use super::slice::{parse_slice, take_slice};

const PAGE_JOBS: usize = if cfg!(test) { 7 } else { 4096 };

/// How far a job came.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Reach {
    Queued,
    Allocated,
    Started,
}

impl Reach {
    pub fn of(fold: &Fold) -> Reach {
        match (fold.has_started(), fold.was_allocated()) {
            (true, _) => Reach::Started,
            (false, true) => Reach::Allocated,
            (false, false) => Reach::Queued,
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Finished {
    pub userid: UserId,
    pub time: Timestamp,
    pub reach: Reach,
    pub outcome: Outcome,
}

impl Finished {
    pub fn of(fold: &Fold, time: Timestamp) -> Finished {
        Finished { userid: fold.userid, time, reach: Reach::of(fold), outcome: fold.outcome.clone() }
    }
}

/// What jobs of one user that ended alike have in common, which is most of them.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Fate {
    pub userid: UserId,
    pub reach: Reach,
    pub outcome: Outcome,
}

impl Hash for Fate {
    fn hash<H: Hasher>(&self, state: &mut H) {
        let exception = self.outcome.exception.as_ref().map(|exception| (&exception.kind, &exception.note));
        (self.userid, self.outcome.status, exception).hash(state);
    }
}

/// Jobs in the order in which they became inactive, in a form that is short and quick to read.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Page {
    /// Each with whether the results of its jobs wait to be reaped.
    fates: Vec<(Fate, bool)>,
    /// For each job, how far its id and its time in microseconds are from those of the job before, and which fate it had.
    jobs: Vec<(i64, i64, usize)>,
}

#[derive(Default)]
pub(super) struct History {
    by_id: BTreeMap<JobId, Arc<Fate>>,
    /// In the order in which they became inactive, with the time of that.
    order: VecDeque<(JobId, Timestamp)>,
    fates: Interner<Fate>,
    /// That of the latest job.
    last_fate: Option<Arc<Fate>>,
}

impl History {
    pub fn len(&self) -> usize {
        self.order.len()
    }

    pub fn get(&self, id: JobId) -> Option<&Fate> {
        self.by_id.get(&id).map(|fate| &**fate)
    }

    pub fn add(&mut self, id: JobId, Finished { userid, time, reach, outcome }: Finished) {
        let fate = Fate { userid, reach, outcome };
        let fate =
            self.last_fate.take().filter(|last| **last == fate).unwrap_or_else(|| self.fates.intern(fate.into()));
        self.last_fate = Some(fate.clone());
        self.insert(id, time, fate);
    }

    /// Adds the jobs of a page. It shows `each` their ids, and their results if those wait to be reaped.
    pub fn add_page(&mut self, page: Page, mut each: impl FnMut(JobId, Option<&Outcome>)) -> Result<(), Error> {
        let share = |(fate, has_result): (Fate, bool)| (self.fates.intern(fate.into()), has_result);
        let fates: Vec<_> = page.fates.into_iter().map(share).collect();
        let (mut id, mut micros) = (0_u64, 0_u64);
        for (id_step, time_step, fate) in page.jobs {
            (id, micros) = (id.wrapping_add_signed(id_step), micros.wrapping_add_signed(time_step));
            let (fate, has_result) = fates.get(fate).ok_or_else(|| Error::invalid("a job's fate is missing"))?;
            each(JobId(id), has_result.then_some(&fate.outcome));
            self.insert(JobId(id), Timestamp::from_micros(micros), fate.clone());
        }
        Ok(())
    }

    fn insert(&mut self, id: JobId, time: Timestamp, fate: Arc<Fate>) {
        if self.by_id.insert(id, fate).is_none() {
            self.order.push_back((id, time));
        }
    }

    /// The older the job, the less this costs.
    pub fn remove(&mut self, id: JobId) {
        if self.by_id.remove(&id).is_some() {
            self.order.iter().position(|(other, _)| *other == id).map(|position| self.order.remove(position));
        }
    }

    pub fn ids(&self) -> Vec<JobId> {
        self.order.iter().map(|(id, _)| *id).collect()
    }

    /// Each job, and when it became inactive.
    pub fn oldest_first(&self) -> impl Iterator<Item = (JobId, Timestamp)> {
        self.order.iter().copied()
    }

    /// All that is known of the jobs, oldest first.
    pub fn pages(&self, has_result: impl Fn(JobId) -> bool) -> impl Iterator<Item = Page> {
        let mut jobs = self.oldest_first();
        std::iter::from_fn(move || {
            let (mut page, mut places, mut last) = (Page::default(), FxHashMap::default(), (0, 0));
            for (id, time) in jobs.by_ref().take(PAGE_JOBS) {
                let (fate, has_result) = (&self.by_id[&id], has_result(id));
                let place = *places.entry((Arc::as_ptr(fate), has_result)).or_insert_with(|| {
                    page.fates.push((Fate::clone(fate), has_result));
                    page.fates.len() - 1
                });
                let step = |to: u64, from| to.wrapping_sub(from).cast_signed();
                page.jobs.push((step(id.0, last.0), step(time.as_micros(), last.1), place));
                last = (id.0, time.as_micros());
            }
            (!page.jobs.is_empty()).then_some(page)
        })
    }
}

pub(super) fn serve(topics: &mut Topics) {
    topics.query(Access::Anyone, |manager, job_manager::History { slice }, caller, _| {
        let user = caller.cred().userid;
        let invalid =
            || Error::invalid(format_args!("invalid slice {slice:?}: expected [START:STOP] or [START:STOP:STEP]"));
        let slice = parse_slice(&slice).ok_or_else(invalid)?;
        // The usual request is for the latest few, and need not go through the rest.
        let most = match slice {
            (None | Some(0..), Some(stop), 1..) => usize::try_from(stop).unwrap_or(usize::MAX),
            _ => usize::MAX,
        };
        let active = manager.jobs.iter().rev().filter(|(_, job)| job.fold.userid == user && job.recorded);
        let inactive = manager.history.by_id.iter().rev().filter(|(_, fate)| fate.userid == user);
        let mut ids: Vec<_> = active.take(most).map(|(id, _)| *id).collect();
        ids.extend(inactive.take(most).map(|(id, _)| *id));
        ids.sort_by(|a, b| b.cmp(a));
        Ok(Ids { jobs: take_slice(&ids, slice) })
    });
}

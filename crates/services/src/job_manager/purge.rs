// SPDX-License-Identifier: MPL-2.0
//! Removing inactive jobs and their records, on request or when they pass the configured limits.

use std::time::Duration;

use ferroflux_format::{JobId, Timestamp, duration};
use ferroflux_service::{Access, Caller, Timer};
use ferroflux_wire::Error;
use ferroflux_wire::proto::job_manager::{Change, Purge, PurgeId, Purged};

use super::{Cx, JobManager, Topics, job};

/// The configured limits spare a job for this long, so that whoever waited for it can still read its record.
const GRACE: Duration = Duration::from_secs(2);
/// How long the configured limits wait for more jobs to pass them, so that one transaction removes many.
const PATIENCE: Duration = Duration::from_millis(100);
/// The most jobs that one transaction removes.
const SLICE: usize = 10_000;

#[derive(Default)]
pub(super) struct Purger {
    /// When the next job passes a configured limit.
    next: Option<(Timestamp, Timer)>,
}

pub(super) fn serve(topics: &mut Topics) {
    topics.removal(Access::Owner, JobManager::purge_oldest);
    topics.removal(Access::Owner, JobManager::purge_one);
}

impl JobManager {
    fn purge_oldest(&mut self, request: Purge, _: &Caller<Purge>, cx: &mut Cx) -> Result<Purged, Error> {
        let age_limit = (request.age_limit >= 0.0).then(|| duration::saturating(request.age_limit));
        let surplus = self.surplus(age_limit, request.num_limit.try_into().ok(), cx.wall_time());
        if !request.force {
            return Ok(Purged { count: surplus.count() });
        }
        let ids = surplus.take(request.batch.min(SLICE)).map(|(id, _)| id).collect();
        Ok(self.purge(ids))
    }

    fn purge_one(&mut self, PurgeId { id, force }: PurgeId, _: &Caller<PurgeId>, _: &mut Cx) -> Result<Purged, Error> {
        if self.jobs.contains_key(&id) {
            return Err(Error::invalid(format_args!("job {id} is active, and only inactive jobs can be purged")));
        }
        self.history.get(id).ok_or_else(|| job::unknown(id))?;
        Ok(if force { self.purge(vec![id]) } else { Purged { count: 1 } })
    }

    /// The jobs that are past either limit, oldest first, and when each became inactive.
    fn surplus(
        &self,
        age_limit: Option<Duration>,
        num_limit: Option<usize>,
        now: Timestamp,
    ) -> impl Iterator<Item = (JobId, Timestamp)> {
        let excess = num_limit.map_or(0, |limit| self.history.len().saturating_sub(limit));
        let jobs = self.history.oldest_first().enumerate();
        jobs.take_while(move |(older, (_, time))| *older < excess || age_limit.is_some_and(|age| *time + age <= now))
            .map(|(_, job)| job)
    }

    fn purge(&mut self, ids: Vec<JobId>) -> Purged {
        let count = ids.len();
        if count > 0 {
            ids.iter().for_each(|&id| self.history.remove(id));
            self.commits.ledger.waste += count;
            self.commits.add(Change::Purged(ids));
            // New ids must stay above these.
            self.save_checkpoint();
        }
        Purged { count }
    }

    /// Sets the timer for the next job that will pass a configured limit.
    pub(super) fn schedule_purge(&mut self, cx: &mut Cx) {
        let (age_limit, num_limit) = (self.settings.inactive_age_limit, self.settings.inactive_num_limit);
        let lifetime = if num_limit.is_some_and(|limit| self.history.len() > limit) { Some(GRACE) } else { age_limit };
        let Some(lifetime) = lifetime else { return };
        let Some((_, oldest)) = self.history.oldest_first().next() else { return };
        let due = oldest + lifetime.max(GRACE);
        if self.purger.next.is_some_and(|(set_for, _)| set_for <= due) {
            return;
        }
        self.purger.next.inspect(|(_, timer)| cx.cancel(*timer));
        let timer = cx.at(cx.to_steady(due).max(cx.now()) + PATIENCE, |manager, cx| {
            let (now, settings) = (cx.wall_time(), &manager.settings);
            let surplus = manager.surplus(settings.inactive_age_limit, settings.inactive_num_limit, now);
            let ids = surplus.take_while(|(_, time)| *time + GRACE <= now).take(SLICE).map(|(id, _)| id).collect();
            manager.purge(ids);
            manager.purger.next = None;
        });
        self.purger.next = Some((due, timer));
    }
}

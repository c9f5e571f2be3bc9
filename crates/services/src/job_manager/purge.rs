// SPDX-License-Identifier: MPL-2.0
//! Removes inactive jobs and their records, on request or when they pass the configured limits.

use std::time::Duration;

use ferroflux_format::{JobId, Timestamp, duration};
use ferroflux_service::{Access, Caller, Timer};
use ferroflux_wire::Error;
use ferroflux_wire::proto::job_manager::{Purge, PurgeId, Purged};

use super::history::History;
use super::{Cx, JobManager, ManagerSettings, Topics, jobs, queue, resume};

/// The configured limits spare a job for this long, so that whoever waited for it can still read its record.
const GRACE: Duration = Duration::from_secs(2);
/// How long the configured limits wait for more jobs to pass them, so that one transaction removes many.
const BATCH_DELAY: Duration = Duration::from_millis(100);
/// The most jobs that one transaction removes.
const SLICE: usize = 10_000;

#[derive(Default)]
pub(super) struct Purger {
    /// When the next job passes a configured limit.
    next: Option<(Timestamp, Timer)>,
}

impl Purger {
    /// Sets the timer for the next job that will pass a configured limit.
    pub fn schedule(&mut self, history: &History, settings: &ManagerSettings, cx: &mut Cx) {
        let has_too_many = settings.inactive_num_limit.is_some_and(|limit| history.len() > limit);
        let lifetime = if has_too_many {
            Some(GRACE)
        } else {
            settings.inactive_age_limit
        };
        let Some(lifetime) = lifetime else { return };
        let Some((_, oldest)) = history.oldest_first().next() else {
            return;
        };
        let due = oldest + lifetime.max(GRACE);
        match self.next {
            Some((set_for, _)) if set_for <= due => return,
            Some((_, timer)) => cx.cancel(timer),
            None => {}
        }
        self.next = Some((
            due,
            cx.at(cx.to_steady(due).max(cx.now()) + BATCH_DELAY, purge_by_limits),
        ));
    }
}

pub(super) fn methods(topics: &mut Topics) {
    topics.removal(Access::Owner, purge_oldest);
    topics.removal(Access::Owner, purge_one);
}

fn purge_by_limits(manager: &mut JobManager, cx: &mut Cx) {
    manager.purger.next = None;
    let (now, settings) = (cx.wall_time(), &manager.settings);
    let surplus = surplus(
        &manager.history,
        settings.inactive_age_limit,
        settings.inactive_num_limit,
        now,
    );
    let ids = surplus
        .take_while(|(_, time)| *time + GRACE <= now)
        .take(SLICE)
        .map(|(id, _)| id)
        .collect();
    purge(manager, ids);
}

fn purge_oldest(manager: &mut JobManager, request: Purge, _: &Caller<Purge>, cx: &mut Cx) -> Result<Purged, Error> {
    let age_limit = (request.age_limit >= 0.0).then(|| duration::saturating(request.age_limit));
    let surplus = surplus(
        &manager.history,
        age_limit,
        request.num_limit.try_into().ok(),
        cx.wall_time(),
    );
    if !request.force {
        return Ok(Purged { count: surplus.count() });
    }
    let ids = surplus.take(request.batch.min(SLICE)).map(|(id, _)| id).collect();
    Ok(purge(manager, ids))
}

fn purge_one(manager: &mut JobManager, request: PurgeId, _: &Caller<PurgeId>, _: &mut Cx) -> Result<Purged, Error> {
    let PurgeId { id, force } = request;
    if manager.jobs.get(id).is_some() {
        return Err(Error::invalid(format_args!(
            "job {id} is active, and only inactive jobs can be purged"
        )));
    }
    manager.history.get(id).ok_or_else(|| jobs::unknown(id))?;
    Ok(if force {
        purge(manager, vec![id])
    } else {
        Purged { count: 1 }
    })
}

/// The jobs that are past either limit, oldest first, and when each became inactive.
fn surplus(
    history: &History,
    age_limit: Option<Duration>,
    num_limit: Option<usize>,
    now: Timestamp,
) -> impl Iterator<Item = (JobId, Timestamp)> {
    let excess = num_limit.map_or(0, |limit| history.len().saturating_sub(limit));
    let jobs = history.oldest_first().enumerate();
    jobs.take_while(move |(older, (_, time))| *older < excess || age_limit.is_some_and(|age| *time + age <= now))
        .map(|(_, job)| job)
}

fn purge(manager: &mut JobManager, ids: Vec<JobId>) -> Purged {
    let count = ids.len();
    if count > 0 {
        resume::before_purge(manager, &ids);
        for &id in &ids {
            manager.history.remove(id);
        }
        manager.arrays.on_purged(&ids);
        manager.ledger.count_purged(count);
        manager.commits.add_purged(ids);
        // The checkpoint has the largest id, and new ids must stay above those of the purged jobs.
        queue::save_checkpoint(manager);
    }
    Purged { count }
}

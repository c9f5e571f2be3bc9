// SPDX-License-Identifier: MPL-2.0
//! Moving the time at which a running job is ended: after an update, when a nested instance's own time changes, and
//! when the wall clock jumps.

use std::sync::Arc;
use std::time::Duration;

use ferroflux_format::clock::ClockStep;
use ferroflux_format::{JobId, Timestamp};
use ferroflux_job::{Event, State};
use ferroflux_wire::proto::log::Level;
use ferroflux_wire::proto::resource::{Journal, JournalEvents};
use ferroflux_wire::proto::{exec, sched};
use ferroflux_wire::{Errno, Target};
use serde::Deserialize;

use super::exec::Launch;
use super::{Cx, JobManager};
use crate::common::unless_zero;

/// How soon the resource service is followed again after it has gone.
const RETRY_DELAY: Duration = Duration::from_secs(1);

/// The context of a `resource-update` event.
#[derive(Deserialize)]
struct ResourceUpdate {
    expiration: Timestamp,
}

impl JobManager {
    /// Changes when a running job is ended. The scheduler has been told.
    pub(super) fn set_expiration(&mut self, id: JobId, expiration: Timestamp, cx: &mut Cx) {
        let of_job = self.jobs.get_mut(&id).and_then(|job| job.resources.as_mut());
        let of_lease = self.leases.0.get_mut(&id).map(|lease| &mut lease.held);
        for resources in of_job.into_iter().chain(of_lease) {
            Arc::make_mut(resources).expiration = unless_zero(expiration);
        }
        self.post(id, Event::ResourceUpdate { expiration }, cx);
        self.after_commit(move |manager, cx| {
            let started = manager.jobs.get(&id).is_some_and(|job| job.launch == Launch::Open);
            let Some(service) = manager.executor.service().filter(|_| started) else { return };
            cx.to(Target::Any).service(service).call(exec::Expiration { id, expiration }, move |_, answer, cx| {
                if let Some(error) = answer.err().filter(|error| error.errno != Errno::ENOENT) {
                    cx.log(Level::Warning, format_args!("the new time limit of job {id} is not enforced: {error}"));
                }
            });
        });
    }

    /// Follows the end of this instance's time, which the enclosing instance may move.
    pub(super) fn follow_instance_end(&mut self, cx: &mut Cx) {
        let (mut end, mut is_live) = (None, false);
        cx.stream(Journal, move |manager, response, cx| {
            let Ok(JournalEvents { events, resources }) = response else {
                cx.after(RETRY_DELAY, Self::follow_instance_end);
                return;
            };
            is_live |= events.is_empty();
            if let Some(inventory) = resources {
                end = inventory.expiration;
            }
            let updates = events.iter().filter(|event| event.name == "resource-update");
            for ResourceUpdate { expiration } in updates.filter_map(|event| event.context_as().ok()) {
                let former = std::mem::replace(&mut end, unless_zero(expiration));
                if is_live {
                    manager.move_instance_end(former, end, cx);
                }
            }
        });
    }

    /// A job that was to end with the instance gets as much of its own time limit as there now is, and no job is
    /// left with more time than the instance.
    fn move_instance_end(&mut self, former: Option<Timestamp>, end: Option<Timestamp>, cx: &mut Cx) {
        let or_never = |time: Option<Timestamp>| time.unwrap_or(Timestamp::MAX);
        for id in self.select(|job| job.fold.state == State::Run) {
            let job = &self.jobs[&id];
            let Some(resources) = &job.resources else { continue };
            let present = or_never(resources.expiration);
            let own = or_never(resources.starttime.zip(job.demand.duration).map(|(start, limit)| start + limit));
            let new = if present == or_never(former) { own } else { present }.min(or_never(end));
            if new != present {
                let expiration = if new == Timestamp::MAX { Timestamp::ZERO } else { new };
                self.impose_expiration(id, expiration, cx);
            }
        }
    }

    /// Leaves each running job the time that it had before the wall clock jumped.
    pub(super) fn move_expirations(&mut self, step: ClockStep, cx: &mut Cx) {
        for id in self.select(|job| job.fold.state == State::Run) {
            if let Some(expiration) = self.jobs[&id].resources.as_ref().and_then(|resources| resources.expiration) {
                self.impose_expiration(id, step.apply(expiration), cx);
            }
        }
    }

    /// Makes a change that the scheduler is told of, but has no say in.
    fn impose_expiration(&mut self, id: JobId, expiration: Timestamp, cx: &mut Cx) {
        cx.call(sched::Expiration { id: ferroflux_job::AttemptId::first(id), expiration }, |_, _, _| {});
        self.set_expiration(id, expiration, cx);
    }
}

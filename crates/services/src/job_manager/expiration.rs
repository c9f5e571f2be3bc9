// SPDX-License-Identifier: MPL-2.0
//! Moves the time at which a running job is ended: after an update, when a nested instance's own time changes, and
//! when the wall clock jumps.

use std::time::Duration;

use ferroflux_format::clock::ClockStep;
use ferroflux_format::{JobId, Timestamp};
use ferroflux_job::{Event, State};
use ferroflux_wire::proto::log::Level;
use ferroflux_wire::proto::resource::{Journal, JournalEvents};
use ferroflux_wire::proto::{exec, sched};
use ferroflux_wire::{Errno, Target};
use serde::Deserialize;

use super::{Cx, JobManager};
use crate::common::unless_zero;

/// The delay before the resource service's journal is requested again, after its stream has ended.
const RETRY_DELAY: Duration = Duration::from_secs(1);

/// The context of a `resource-update` event.
#[derive(Deserialize)]
struct ResourceUpdate {
    expiration: Timestamp,
}

/// Changes when a running job is ended. The scheduler has been told.
pub(super) fn set(manager: &mut JobManager, id: JobId, expiration: Timestamp, cx: &mut Cx) {
    manager.post(id, Event::ResourceUpdate { expiration }, cx);
    manager.commits.after_commit(move |manager, cx| {
        let Some(service) = manager.exec.service_of(id) else {
            return;
        };
        cx.to(Target::Any)
            .service(service)
            .call(exec::ExecExpiration { id, expiration }, move |_, answer, cx| {
                if let Some(error) = answer.err().filter(|error| error.errno != Errno::ENOENT) {
                    cx.log(
                        Level::Warning,
                        format_args!("the new time limit of job {id} is not enforced: {error}"),
                    );
                }
            });
    });
}

/// Watches this instance's own expiration, which the enclosing instance may change.
pub(super) fn follow_instance_end(cx: &mut Cx) {
    // The journal first sends its history, and then an empty response. Only the events after that are new.
    let (mut end, mut is_live) = (None, false);
    cx.stream(Journal, move |manager, response, cx| {
        let Ok(JournalEvents { events, resources }) = response else {
            cx.after(RETRY_DELAY, |_, cx| follow_instance_end(cx));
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
                move_instance_end(manager, former, end, cx);
            }
        }
        if manager.shutdown.set_allocation_end(end) {
            manager.review_requests(cx);
        }
    });
}

/// Updates the running jobs after the instance's expiration has changed. A job that was to end with the instance now
/// gets as much of its own time limit as fits. No job may end later than the instance.
fn move_instance_end(manager: &mut JobManager, former: Option<Timestamp>, end: Option<Timestamp>, cx: &mut Cx) {
    let or_never = |time: Option<Timestamp>| time.unwrap_or(Timestamp::MAX);
    for id in manager.jobs.select(|job| job.state() == State::Run) {
        let job = &manager.jobs[id];
        let Some(resources) = job.resources() else { continue };
        let present = or_never(resources.expiration);
        let own = or_never(
            resources
                .starttime
                .zip(job.demand().duration)
                .map(|(start, limit)| start + limit),
        );
        let new = if present == or_never(former) { own } else { present }.min(or_never(end));
        if new != present {
            set_and_tell_scheduler(
                manager,
                id,
                if new == Timestamp::MAX { Timestamp::ZERO } else { new },
                cx,
            );
        }
    }
}

/// Moves each running job's expiration with a jump of the wall clock, so that it keeps its remaining time.
pub(super) fn follow_clock_step(manager: &mut JobManager, step: ClockStep, cx: &mut Cx) {
    for id in manager.jobs.select(|job| job.state() == State::Run) {
        if let Some(expiration) = manager.jobs[id].resources().and_then(|resources| resources.expiration) {
            set_and_tell_scheduler(manager, id, step.apply(expiration), cx);
        }
    }
}

/// Changes a job's expiration. The scheduler is told, but its answer is ignored.
fn set_and_tell_scheduler(manager: &mut JobManager, id: JobId, expiration: Timestamp, cx: &mut Cx) {
    let request = sched::SchedExpiration {
        id: manager.scheduler.name_of(&manager.jobs[id]),
        expiration,
    };
    cx.call(request, |_, _, _| {});
    set(manager, id, expiration, cx);
}

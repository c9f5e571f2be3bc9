// SPDX-License-Identifier: MPL-2.0
//! Moves the time at which a running job is ended: after an update, when the instance's own end changes, and
//! when the wall clock jumps.

use std::time::Duration;

use ferroflux_format::clock::ClockStep;
use ferroflux_format::{JobId, Timestamp};
use ferroflux_job::{Event, State};
use ferroflux_service::Setup;
use ferroflux_wire::proto::broker::{BATCH_JOB, TIME_LIMIT};
use ferroflux_wire::proto::log::Level;
use ferroflux_wire::proto::resource::{Journal, JournalEvents};
use ferroflux_wire::proto::{exec, sched};
use ferroflux_wire::{Errno, Target};
use serde::Deserialize;

use super::{Cx, JobManager, time_left};
use crate::common::unless_zero;

/// The delay before the resource service's journal is requested again, after its stream has ended.
const RETRY_DELAY: Duration = Duration::from_secs(1);

/// The context of a `resource-update` event.
#[derive(Deserialize)]
struct ResourceUpdate {
    expiration: Timestamp,
}

/// The instance's expiration, and the one before its last change.
#[derive(Clone, Copy, Default)]
pub(super) struct InstanceEnd {
    former: Option<Timestamp>,
    present: Option<Timestamp>,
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

/// Whether the instance may have an expiration, which [`follow_instance_end`] must then watch.
pub(super) fn may_expire(setup: &Setup) -> bool {
    let has = |attribute| setup.attributes.contains_key(attribute);
    setup.enclosing_job.is_some() || has(TIME_LIMIT) || has(BATCH_JOB)
}

/// Watches this instance's own expiration, which the enclosing instance or a batch system may change.
pub(super) fn follow_instance_end(cx: &mut Cx) {
    // The journal first sends its history, and then an empty response. Only the events after that are new.
    let (mut end, mut is_live) = (None, false);
    cx.stream(Journal, move |manager, response, cx| {
        let Ok(JournalEvents { events, resources }) = response else {
            cx.after(RETRY_DELAY, |_, cx| follow_instance_end(cx));
            return;
        };
        is_live |= events.is_empty();
        // The history has the events of earlier runs too, so only the last of these counts.
        for event in &events {
            match &*event.name {
                "restart" => end = None,
                "resource-define" => end = resources.as_ref().and_then(|inventory| inventory.expiration),
                "resource-update" => {
                    if let Ok(ResourceUpdate { expiration }) = event.context_as() {
                        end = unless_zero(expiration);
                    }
                }
                _ => {}
            }
        }
        if is_live {
            set_instance_end(manager, end, cx);
        }
    });
}

fn set_instance_end(manager: &mut JobManager, end: Option<Timestamp>, cx: &mut Cx) {
    let former = manager.instance_end.present;
    if end == former {
        return;
    }
    manager.instance_end = InstanceEnd { former, present: end };
    for id in manager.jobs.select(|job| job.state() == State::Run) {
        follow_moved_end(manager, id, cx);
    }
    time_left::set_end(manager, end, cx);
    if manager.shutdown.set_allocation_end(end) {
        manager.review_requests(cx);
    }
}

/// Updates a job that has just got resources, if the scheduler gave them before it heard that the instance's end moved.
pub(super) fn correct_grant(manager: &mut JobManager, id: JobId, cx: &mut Cx) {
    if manager.instance_end.former.is_some() {
        follow_moved_end(manager, id, cx);
    }
}

/// Updates a running job after the instance's expiration has changed. A job that was to end with the instance now gets
/// as much of its own time limit as fits. No job may end later than the instance.
fn follow_moved_end(manager: &mut JobManager, id: JobId, cx: &mut Cx) {
    let InstanceEnd { former, present: end } = manager.instance_end;
    let or_never = |time: Option<Timestamp>| time.unwrap_or(Timestamp::MAX);
    let job = &manager.jobs[id];
    let Some(resources) = job.resources() else { return };
    let present = or_never(resources.expiration);
    let limit = job.demand().duration;
    let own = or_never(resources.starttime.zip(limit).map(|(start, limit)| start + limit));
    let ends_with_instance = limit.is_none() || present == or_never(former);
    let new = if ends_with_instance { own } else { present }.min(or_never(end));
    if new != present {
        let expiration = if new == Timestamp::MAX { Timestamp::ZERO } else { new };
        set_and_tell_scheduler(manager, id, expiration, cx);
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

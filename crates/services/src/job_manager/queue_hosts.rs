// SPDX-License-Identifier: MPL-2.0
//! Keeps a pending job on its queue's present nodes (RFC 33).
//!
//! A queue's `hosts` or `requires` are added to a job's constraints at submission, and the jobspec records which part
//! that is. When the queue changes, the part is replaced with a `jobspec-update`, which any scheduler then sees.

use std::sync::Arc;

use ferroflux_format::JobId;
use ferroflux_job::{Detail, Event, Object};
use ferroflux_jobspec::Demand;
use serde_json::json;

use super::{Cx, JobManager};

/// The updates that give a jobspec the constraints of `demand`. Only the job manager sets these keys.
pub(super) fn constraint_updates(demand: &Demand) -> Object {
    Object::from_iter([
        ("attributes.system.constraints".to_owned(), json!(demand.constraints)),
        (
            "attributes.system.queue_constraints".to_owned(),
            json!(demand.queue_constraints),
        ),
    ])
}

/// Brings every pending job up to date after a start or a new configuration. One that no longer fits will wait.
pub(super) fn refresh_all(manager: &mut JobManager, cx: &mut Cx) {
    manager.scheduler.readmit_until(manager.jobs.last_arrival());
    if !manager.settings.policies.named().is_empty() {
        for id in manager.jobs.select(|job| job.is_recorded()) {
            refresh(manager, id, cx);
        }
    }
}

/// Gives a pending job its queue's present requirements, if it has others.
pub(super) fn refresh(manager: &mut JobManager, id: JobId, cx: &mut Cx) {
    let Some(job) = manager.jobs.get(id).filter(|job| job.state().is_pending()) else {
        return;
    };
    let Some(demand) = manager.settings.policies.refreshed(job.demand()) else {
        return;
    };
    let event = Event::JobspecUpdate(Arc::new(constraint_updates(&demand)));
    let request = manager.jobs.intern(demand.into(), job.summary().clone());
    manager.post_with(id, event, Detail::Jobspec(request.demand, request.summary), cx);
    manager.advance(id, cx);
}

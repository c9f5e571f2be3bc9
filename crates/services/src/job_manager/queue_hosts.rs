// SPDX-License-Identifier: MPL-2.0
//! Keeping a pending job on its queue's present nodes (RFC 33).
//!
//! A queue's `hosts` or `requires` are added to a job's constraints at submission, and the jobspec records which part
//! that is. When the queue changes, the part is replaced with a `jobspec-update`, which any scheduler then sees.

use std::sync::Arc;

use ferroflux_format::JobId;
use ferroflux_job::{Event, Object};
use ferroflux_jobspec::Demand;
use ferroflux_wire::proto::job_manager::Detail;
use serde_json::json;

use super::{Cx, JobManager};

/// The updates that give a jobspec the constraints of `demand`. Only the job manager sets these keys.
pub(super) fn constraint_updates(demand: &Demand) -> Object {
    Object::from_iter([
        ("attributes.system.constraints".to_owned(), json!(demand.constraints)),
        ("attributes.system.queue_constraints".to_owned(), json!(demand.queue_constraints)),
    ])
}

impl JobManager {
    /// Brings every pending job up to date after a start or a new configuration. One that no longer fits will wait.
    pub(super) fn follow_queues(&mut self, cx: &mut Cx) {
        self.scheduler.readmit_until = self.intake.last_arrival;
        if !self.settings.policies.named().is_empty() {
            for id in self.select(|job| job.recorded) {
                self.follow_queue(id, cx);
            }
        }
    }

    /// Gives a pending job its queue's present requirements, if it has others.
    pub(super) fn follow_queue(&mut self, id: JobId, cx: &mut Cx) {
        let Some(job) = self.jobs.get_mut(&id).filter(|job| job.fold.state.is_pending()) else { return };
        let Some(demand) = self.settings.policies.refreshed(&job.demand) else { return };
        let updates = constraint_updates(&demand);
        job.updates.get_or_insert_default().extend(updates.clone());
        job.demand = self.intake.demands.intern(demand.into());
        let detail = Detail::Jobspec(job.demand.clone(), job.summary.clone());
        self.withdraw_request(id);
        self.post_with(id, Event::JobspecUpdate(Arc::new(updates)), detail, cx);
    }
}

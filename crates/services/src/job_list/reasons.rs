// SPDX-License-Identifier: MPL-2.0
//! Adds to jobs why they wait for resources. That is worked out only when someone asks.
//!
//! The scheduler answers for the jobs that it has, and the job manager for those that it holds back.

use std::time::Duration;

use ferroflux_format::{JobId, Timestamp};
use ferroflux_job::{Object, Priority, State, object};
use ferroflux_service::Join;
use ferroflux_wire::proto::job_list::{Annotations, JobInfo};
use ferroflux_wire::proto::job_manager::{GetHolds, Hold};
use ferroflux_wire::proto::sched::{GetReasons, Reason};
use rustc_hash::FxHashMap;
use serde_json::json;

use super::{Cx, JobList};

/// A service that takes longer is busy, and the jobs go without its reasons.
const TIMEOUT: Duration = Duration::from_millis(500);

/// Runs `then` on `jobs`, with the reasons among their annotations. A scheduler from outside gives none here, but
/// annotates jobs itself (RFC 27).
pub fn add(
    mut jobs: Vec<JobInfo>,
    list: &mut JobList,
    cx: &mut Cx,
    then: impl FnOnce(&mut JobList, Vec<JobInfo>, &mut Cx) + 'static,
) {
    let waits = |job: &&JobInfo| job.state == State::Sched && job.priority != Some(Priority::HELD);
    let ids: Vec<_> = jobs.iter().filter(waits).map(|job| job.id).collect();
    if ids.is_empty() {
        return then(list, jobs, cx);
    }
    let join = Join::default();
    let (from_manager, from_scheduler) = (join.branch(), join.branch());
    cx.call(GetHolds { ids: ids.clone() }, |list, answer, cx| {
        let holds = answer.map(|holds| holds.jobs).unwrap_or_default();
        from_manager(list, holds.into_iter().filter_map(reason_of_hold).collect(), cx);
    });
    cx.call(GetReasons { ids }, |list, answer, cx| {
        from_scheduler(list, answer.unwrap_or_default().jobs, cx)
    });
    join.wait_at_most(TIMEOUT, cx, |list, answers: Vec<Option<Vec<Reason>>>, cx| {
        let reasons: FxHashMap<_, _> = answers
            .iter()
            .flatten()
            .flatten()
            .map(|reason| (reason.id, reason))
            .collect();
        for job in &mut jobs {
            if let Some(reason) = reasons.get(&job.id) {
                annotate(job, &reason.reason_pending, reason.t_estimate);
            }
        }
        then(list, jobs, cx);
    });
}

/// A job that waits only for a commit reaches the scheduler within milliseconds, which is not worth a reason.
fn reason_of_hold((id, hold): (JobId, Hold)) -> Option<Reason> {
    (!matches!(hold, Hold::Uncommitted)).then(|| Reason {
        id,
        reason_pending: hold.to_string().into(),
        t_estimate: None,
    })
}

fn annotate(job: &mut JobInfo, reason: &str, estimate: Option<Timestamp>) {
    let sched = json!({ "reason_pending": reason, "t_estimate": estimate });
    let mut annotations = job.parse_annotations();
    object::merge(&mut annotations, &Object::from_iter([("sched".to_owned(), sched)]));
    job.annotations = Annotations::of(&annotations);
}

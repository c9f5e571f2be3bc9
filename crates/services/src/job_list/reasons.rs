// SPDX-License-Identifier: MPL-2.0
//! Adds to the jobs that are about to be sent why they wait, which the scheduler works out only when asked.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use ferroflux_wire::job::{Object, Priority, State, object};
use ferroflux_wire::proto::job_list::JobInfo;
use ferroflux_wire::proto::sched::{GetReasons, Reason};
use serde_json::json;

use super::{Cx, JobList};

/// A scheduler that takes longer is busy, and the jobs go without reasons.
const PATIENCE: Duration = Duration::from_millis(500);

/// Runs `then` on `jobs`, with the reasons among their annotations. A scheduler from outside gives none here, but
/// annotates jobs itself (RFC 27).
pub fn add(
    jobs: Vec<JobInfo>,
    list: &mut JobList,
    cx: &mut Cx,
    then: impl FnOnce(&mut JobList, Vec<JobInfo>, &mut Cx) + 'static,
) {
    let waits = |job: &&JobInfo| job.state == State::Sched && job.priority != Some(Priority::HELD);
    let ids: Vec<_> = jobs.iter().filter(waits).map(|job| job.id).collect();
    if ids.is_empty() {
        return then(list, jobs, cx);
    }
    let for_answer = Rc::new(Cell::new(Some((jobs, then))));
    let for_timeout = Rc::clone(&for_answer);
    let timer = cx.after(PATIENCE, move |list, cx| {
        if let Some((jobs, then)) = for_timeout.take() {
            then(list, jobs, cx);
        }
    });
    cx.call(GetReasons { ids }, move |list, answer, cx| {
        cx.cancel(timer);
        if let Some((mut jobs, then)) = for_answer.take() {
            annotate(&mut jobs, &answer.unwrap_or_default().jobs);
            then(list, jobs, cx);
        }
    });
}

/// The reasons are in the order of the jobs.
fn annotate(jobs: &mut [JobInfo], reasons: &[Reason]) {
    let mut jobs = jobs.iter_mut();
    for reason in reasons {
        let Some(job) = jobs.find(|job| job.id == reason.id) else { return };
        let sched = json!({ "reason_pending": reason.reason_pending, "t_estimate": reason.t_estimate });
        let mut annotations = job.parse_annotations();
        object::merge(&mut annotations, &Object::from_iter([("sched".to_owned(), sched)]));
        job.annotations = serde_json::to_string(&annotations).ok();
    }
}

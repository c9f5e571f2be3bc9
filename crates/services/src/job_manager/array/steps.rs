// SPDX-License-Identifier: MPL-2.0
//! The steps that follow from a change to an array: canceling its jobs for `max-fails`, admitting jobs under
//! `max-running`, and releasing the jobs that depend on it.
//!
//! They are taken once all messages of a wake-up have been served, in that order. So the failure that exceeds the bound
//! lets no further job start.

use ferroflux_format::{ArrayId, JobId};
use ferroflux_job::{Exception, State};

use super::submissions::GRACE;
use crate::job_manager::{Cx, JobManager, control, depend, resume};

/// How many jobs each step visits in one flush, so that a large array does not delay other requests.
const SLICE: usize = if cfg!(test) { 3 } else { 4096 };

pub fn flush(manager: &mut JobManager, cx: &mut Cx) {
    let left = manager.arrays.submissions.take_left();
    manager.arrays.abandon(left);
    set_timer(manager, cx);
    // Steps that post events wait for the transaction that is under way. Otherwise all slices would end up in the next
    // one, which would hold the broker. The end of the transaction brings another flush.
    let may_post = !manager.commits.is_busy();
    let mut budget = SLICE;
    for id in std::mem::take(&mut manager.arrays.unreviewed) {
        let budget = if may_post { &mut budget } else { &mut 0 };
        if !review(manager, id, budget, cx) {
            manager.arrays.unreviewed.insert(id);
        }
    }
    resume::save(manager);
    if may_post && !(manager.arrays.unreviewed.is_empty() && manager.to_advance.is_empty()) {
        cx.wake();
    }
}

/// Takes the next steps for an array, and returns whether they were the last. Each job that is visited is taken from
/// `budget`.
fn review(manager: &mut JobManager, id: ArrayId, budget: &mut usize, cx: &mut Cx) -> bool {
    if let Some(array) = manager.arrays.by_id.get_mut(&id) {
        let is_canceling = array.judge_failures();
        let visited = array.take_unvisited(*budget);
        *budget -= visited.len();
        if is_canceling {
            cancel(manager, id, visited, cx);
        } else {
            review_requests(manager, visited, cx);
        }
    }
    // Admitting posts no event, so it does not wait for a transaction.
    let admitted = manager.arrays.by_id.get_mut(&id).map(|array| array.admit(SLICE));
    review_requests(manager, admitted.unwrap_or_default(), cx);
    let has_released_all = depend::release_array_dependents(manager, id, budget, cx);
    has_released_all
        && manager
            .arrays
            .get(id)
            .is_none_or(|array| !array.can_admit() && !array.has_unvisited())
}

fn review_requests(manager: &mut JobManager, ids: Vec<JobId>, cx: &mut Cx) {
    for id in ids {
        if manager.jobs.get(id).is_some_and(|job| job.state() == State::Sched) {
            manager.review_request(id, cx);
        }
    }
}

fn cancel(manager: &mut JobManager, array: ArrayId, mut ids: Vec<JobId>, cx: &mut Cx) {
    // A job whose tasks have ended keeps its own result.
    ids.retain(|&id| {
        manager
            .jobs
            .get(id)
            .is_some_and(|job| job.state() < State::Cleanup || job.will_run_again())
    });
    let bound = manager
        .arrays
        .get(array)
        .and_then(|array| array.header.bounds.max_fails);
    if let Some(bound) = bound.filter(|_| !ids.is_empty()) {
        let note = format!("array {array} has had more failures than max-fails={bound}");
        let exception = Exception {
            userid: Some(manager.owner),
            ..Exception::fatal(Exception::CANCEL, note)
        };
        control::raise_on_each(manager, &ids, exception, cx);
    }
}

/// While there are submissions, looks now and then for those whose time is up.
fn set_timer(manager: &mut JobManager, cx: &mut Cx) {
    if manager.arrays.has_timer || manager.arrays.submissions.is_empty() {
        return;
    }
    manager.arrays.has_timer = true;
    cx.after(GRACE / 4, |manager, cx| {
        let arrays = &mut manager.arrays;
        arrays.has_timer = false;
        let expired = arrays.submissions.expire(cx.now());
        arrays.abandon(expired);
    });
}

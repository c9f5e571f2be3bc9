// SPDX-License-Identifier: MPL-2.0
//! What a guest sees of another user's job: its id, user, name, state, size, times, queue and hosts.
//!
//! A constraint is matched before this, against the whole job, so an operator may test only what is public here.

use ferroflux_wire::proto::job_list::JobInfo;
use ferroflux_wire::{Cred, Json};
use serde_json::json;

/// The scheduler's annotations that belong to a job's state and times (RFC 27).
const PUBLIC_ANNOTATIONS: [&str; 2] = ["reason_pending", "t_estimate"];

/// The job as a caller may see it.
pub fn as_seen_by(cred: Cred, job: JobInfo) -> JobInfo {
    if cred.sees_all() || cred.userid == job.userid {
        return job;
    }
    // The public fields are listed, and not the private ones, so that a new field is private.
    JobInfo {
        annotations: public_annotations(&job),
        id: job.id,
        userid: job.userid,
        name: job.name,
        state: job.state,
        result: job.result,
        urgency: job.urgency,
        priority: job.priority,
        // That there was an exception is part of the state. Its type is a word that the user may have chosen.
        exception_type: job.exception_type.map(|_| String::new()),
        ntasks: job.ntasks,
        ncores: job.ncores,
        nnodes: job.nnodes,
        t_submit: job.t_submit,
        t_depend: job.t_depend,
        t_priority: job.t_priority,
        t_sched: job.t_sched,
        t_run: job.t_run,
        t_cleanup: job.t_cleanup,
        t_inactive: job.t_inactive,
        duration: job.duration,
        expiration: job.expiration,
        queue: job.queue,
        ranks: job.ranks,
        nodelist: job.nodelist,
        ..JobInfo::default()
    }
}

fn public_annotations(job: &JobInfo) -> Option<String> {
    let Some(Json::Object(mut sched)) = job.parse_annotations().remove("sched") else { return None };
    sched.retain(|key, _| PUBLIC_ANNOTATIONS.contains(&key.as_str()));
    (!sched.is_empty()).then(|| json!({ "sched": sched }).to_string())
}

// SPDX-License-Identifier: MPL-2.0
//! Hides the private fields of a job from other users. The table of fields says which are public.
//!
//! A constraint is matched before this, against the whole job, so an operator may test only public fields.

use ferroflux_job::Object;
use ferroflux_wire::proto::job_list::{Annotations, JobInfo};
use ferroflux_wire::{Cred, Json};

/// The scheduler's annotations that belong to a job's state and times (RFC 27).
const PUBLIC_ANNOTATIONS: [&str; 2] = ["reason_pending", "t_estimate"];

/// The job as a caller may see it.
pub fn as_seen_by(cred: Cred, job: JobInfo) -> JobInfo {
    if cred.sees_all() || cred.userid == job.userid {
        return job;
    }
    JobInfo {
        annotations: public_annotations(&job),
        // That there was an exception is part of the state. Its type is a word that the user may have chosen.
        exception_type: job.exception_type.as_ref().map(|_| String::new()),
        ..job.into_public()
    }
}

fn public_annotations(job: &JobInfo) -> Option<Annotations> {
    let Some(Json::Object(mut sched)) = job.parse_annotations().remove("sched") else {
        return None;
    };
    sched.retain(|key, _| PUBLIC_ANNOTATIONS.contains(&key.as_str()));
    if sched.is_empty() {
        None
    } else {
        Annotations::of(&Object::from_iter([("sched".to_owned(), sched.into())]))
    }
}

// SPDX-License-Identifier: MPL-2.0
//! Adds to the jobs that are about to be sent why they wait, which is worked out only when someone asks.
//!
//! The scheduler answers for the jobs that it has. For the others the reason is that their queue is stopped.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use ferroflux_format::Timestamp;
use ferroflux_job::{Object, Priority, State, object};
use ferroflux_wire::proto::job_list::JobInfo;
use ferroflux_wire::proto::job_manager::{QueueState, QueueStatus};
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
    let waits = |job: &JobInfo| job.state == State::Sched && job.priority != Some(Priority::HELD);
    let unexplained: Vec<_> = (0..jobs.len()).filter(|&index| waits(&jobs[index])).collect();
    if unexplained.is_empty() {
        return then(list, jobs, cx);
    }
    Enquiry { jobs, unexplained, then: Box::new(then) }.ask_scheduler(cx);
}

type Then = Box<dyn FnOnce(&mut JobList, Vec<JobInfo>, &mut Cx)>;

struct Enquiry {
    jobs: Vec<JobInfo>,
    /// The places among `jobs` of those that wait for no known reason.
    unexplained: Vec<usize>,
    then: Then,
}

impl Enquiry {
    fn ask_scheduler(self, cx: &mut Cx) {
        let ids = self.unexplained.iter().map(|&index| self.jobs[index].id).collect();
        let for_answer = Rc::new(Cell::new(Some(self)));
        let for_timeout = Rc::clone(&for_answer);
        let timer = cx.after(PATIENCE, move |list, cx| {
            if let Some(enquiry) = for_timeout.take() {
                (enquiry.then)(list, enquiry.jobs, cx);
            }
        });
        cx.call(GetReasons { ids }, move |list, answer, cx| {
            cx.cancel(timer);
            if let Some(mut enquiry) = for_answer.take() {
                enquiry.take_reasons(&answer.unwrap_or_default().jobs);
                let queues = enquiry.unexplained.iter().map(|&index| enquiry.jobs[index].queue.clone()).collect();
                enquiry.ask_about_queues(queues, list, cx);
            }
        });
    }

    /// The reasons are in the order of the jobs.
    fn take_reasons(&mut self, reasons: &[Reason]) {
        let mut reasons = reasons.iter().peekable();
        self.unexplained.retain(|&index| {
            let job = &mut self.jobs[index];
            let reason = reasons.next_if(|reason| reason.id == job.id);
            reason.inspect(|reason| annotate(job, &reason.reason_pending, reason.t_estimate)).is_none()
        });
    }

    fn ask_about_queues(mut self, mut queues: BTreeSet<Option<String>>, list: &mut JobList, cx: &mut Cx) {
        let Some(name) = queues.pop_first() else { return (self.then)(list, self.jobs, cx) };
        cx.call(QueueStatus { name: name.clone() }, move |list, answer, cx| {
            if let Ok(QueueState { start: false, stop_reason, .. }) = answer {
                let reason = stop_reason.map_or("queue stopped".into(), |why| format!("queue stopped: {why}"));
                for &index in &self.unexplained {
                    if self.jobs[index].queue == name {
                        annotate(&mut self.jobs[index], &reason, None);
                    }
                }
            }
            self.ask_about_queues(queues, list, cx);
        });
    }
}

fn annotate(job: &mut JobInfo, reason: &str, estimate: Option<Timestamp>) {
    let sched = json!({ "reason_pending": reason, "t_estimate": estimate });
    let mut annotations = job.parse_annotations();
    object::merge(&mut annotations, &Object::from_iter([("sched".to_owned(), sched)]));
    job.annotations = serde_json::to_string(&annotations).ok();
}

// SPDX-License-Identifier: MPL-2.0
//! Where a job's priority comes from: its urgency (RFC 30), or a plug-in. Holding and expediting always work.

use std::time::Duration;

use bytes::Bytes;
use ferroflux_format::JobId;
use ferroflux_job::{Event, Priority, State, Urgency};
use ferroflux_service::Caller;
use ferroflux_wire::proto::job_manager::{AssignPriorities, Priorities};
use ferroflux_wire::proto::log::Level;
use ferroflux_wire::{Empty, Error, Target};
use rustc_hash::{FxHashMap, FxHashSet};

use super::Plugins;
use crate::job_manager::jobs::Job;
use crate::job_manager::{Cx, JobManager, stored};

/// How soon a plug-in that failed to answer is asked again.
const RETRY_DELAY: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct PriorityRequests {
    /// The jobs that the plug-in is yet to be asked about.
    due: Vec<JobId>,
    /// The jobs in `due`, and those that the plug-in has been asked about and has not answered.
    open: FxHashSet<JobId>,
}

fn is_hold_or_expedite(urgency: Urgency) -> bool {
    [Urgency::HOLD, Urgency::EXPEDITE].contains(&urgency)
}

impl Plugins {
    /// The priority of a job in the state PRIORITY, unless it must wait for a plug-in.
    pub fn find_priority(&mut self, job: &Job) -> Option<Priority> {
        let is_ready = self.are_ready() == Ok(true);
        if is_hold_or_expedite(job.urgency()) || (is_ready && self.priority_service().is_none()) {
            return Some(job.urgency().into());
        }
        if is_ready && job.is_recorded() && self.priority_requests.open.insert(job.id()) {
            self.priority_requests.due.push(job.id());
        }
        None
    }

    fn priority_service(&self) -> Option<&str> {
        self.services(|hello| hello.priority).next()
    }

    pub fn ask_for_priorities(&mut self, cx: &mut Cx) {
        for ids in std::mem::take(&mut self.priority_requests.due).chunks(stored::READ_SLICE) {
            stored::read_jobspecs(ids.to_vec(), cx, send_request);
        }
    }
}

fn send_request(manager: &mut JobManager, jobspecs: Vec<(JobId, Result<Bytes, Error>)>, cx: &mut Cx) {
    // An answer holds only if the job has had no event since the question, so each job's count of events is kept.
    let event_count = |id| manager.jobs.get(id).map(|job| job.event_count());
    let asked: Vec<_> = jobspecs.iter().map(|(id, _)| (*id, event_count(*id))).collect();
    let candidate = |(id, jobspec): (JobId, Result<Bytes, Error>)| {
        let job = manager.jobs.get(id)?;
        stored::candidate(id, job.userid(), job.urgency(), &jobspec.ok()?).ok()
    };
    let jobs = jobspecs.into_iter().filter_map(candidate).collect();
    let Some(service) = manager.plugins.priority_service() else {
        return close_requests(manager, asked);
    };
    cx.to(Target::Any)
        .service(service)
        .call(AssignPriorities { jobs }, |manager, answer, cx| match answer {
            Ok(Priorities { jobs }) => {
                let given = FxHashMap::from_iter(jobs);
                for &(id, events) in &asked {
                    let is_unchanged = |job: &&Job| job.state() == State::Priority && Some(job.event_count()) == events;
                    if let Some(job) = manager.jobs.get(id).filter(is_unchanged) {
                        manager.post(
                            id,
                            Event::Priority(given.get(&id).copied().unwrap_or(job.urgency().into())),
                            cx,
                        );
                    }
                }
                close_requests(manager, asked);
            }
            Err(error) => {
                cx.log(
                    Level::Warning,
                    format_args!("{} jobs wait for a priority: {error}", asked.len()),
                );
                cx.after(RETRY_DELAY, |manager, _| close_requests(manager, asked));
            }
        });
}

/// Ends the requests for these jobs. When they are advanced, the plug-in is asked again about any that still has no
/// priority.
fn close_requests(manager: &mut JobManager, asked: Vec<(JobId, Option<u32>)>) {
    for (id, _) in asked {
        manager.plugins.priority_requests.open.remove(&id);
        manager.to_advance.push_back(id);
    }
}

pub fn reprioritize(
    manager: &mut JobManager,
    new: Priorities,
    _: &Caller<Priorities>,
    cx: &mut Cx,
) -> Result<Empty, Error> {
    for (id, priority) in new.jobs {
        let job = manager.jobs.get(id).filter(|job| !is_hold_or_expedite(job.urgency()));
        if job.is_some_and(|job| job.state() == State::Sched && job.priority() != Some(priority)) {
            manager.post(id, Event::Priority(priority), cx);
            manager.review_request(id, cx);
        }
    }
    Ok(Empty)
}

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

use crate::job_manager::{Cx, JobManager, record};

/// How soon a plug-in that failed to answer is asked again.
const RETRY_DELAY: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Questions {
    /// The jobs that the plug-in is yet to be asked about.
    due: Vec<JobId>,
    /// Those, and the ones that it has not answered about.
    open: FxHashSet<JobId>,
}

fn is_extreme(urgency: Urgency) -> bool {
    [Urgency::HOLD, Urgency::EXPEDITE].contains(&urgency)
}

impl JobManager {
    /// The priority of a job in the state PRIORITY, unless it must wait for a plug-in.
    pub(in crate::job_manager) fn find_priority(&mut self, id: JobId, urgency: Urgency) -> Option<Priority> {
        let (ready, decided) = (self.plugins_ready() == Ok(true), self.priority_service().is_some());
        if is_extreme(urgency) || ready && !decided {
            return Some(urgency.into());
        }
        if ready && self.jobs[&id].recorded && self.plugins.questions.open.insert(id) {
            self.plugins.questions.due.push(id);
        }
        None
    }

    fn priority_service(&self) -> Option<&str> {
        self.plugins.services(|hello| hello.priority).next()
    }

    pub(in crate::job_manager) fn ask_for_priorities(&mut self, cx: &mut Cx) {
        for ids in std::mem::take(&mut self.plugins.questions.due).chunks(record::READ_SLICE) {
            record::read_jobspecs(ids.to_vec(), cx, Self::send_question);
        }
    }

    fn send_question(&mut self, jobspecs: Vec<(JobId, Result<Bytes, Error>)>, cx: &mut Cx) {
        // An answer holds only if the job has had no event since the question.
        let asked: Vec<_> =
            jobspecs.iter().map(|(id, _)| (*id, self.jobs.get(id).map(|job| job.fold.events))).collect();
        let candidate = |(id, jobspec): (JobId, Result<Bytes, Error>)| {
            let fold = &self.jobs.get(&id)?.fold;
            record::candidate(id, fold.userid, fold.urgency, &jobspec.ok()?).ok()
        };
        let jobs = jobspecs.into_iter().filter_map(candidate).collect();
        let Some(service) = self.priority_service() else { return self.close_questions(asked) };
        cx.to(Target::Any).service(service).call(AssignPriorities { jobs }, |manager, answer, cx| match answer {
            Ok(Priorities { jobs }) => {
                let given = FxHashMap::from_iter(jobs);
                for &(id, events) in &asked {
                    let fold = manager.jobs.get(&id).map(|job| &job.fold);
                    if let Some(fold) = fold.filter(|fold| fold.state == State::Priority && Some(fold.events) == events)
                    {
                        manager.post(id, Event::Priority(given.get(&id).copied().unwrap_or(fold.urgency.into())), cx);
                    }
                }
                manager.close_questions(asked);
            }
            Err(error) => {
                cx.log(Level::Warning, format_args!("{} jobs wait for a priority: {error}", asked.len()));
                cx.after(RETRY_DELAY, |manager, _| manager.close_questions(asked));
            }
        });
    }

    /// Lets jobs go on, or be asked about again.
    fn close_questions(&mut self, asked: Vec<(JobId, Option<u32>)>) {
        for (id, _) in asked {
            self.plugins.questions.open.remove(&id);
            self.agenda.push_back(id);
        }
    }

    pub(super) fn reprioritize(
        &mut self,
        new: Priorities,
        _: &Caller<Priorities>,
        cx: &mut Cx,
    ) -> Result<Empty, Error> {
        for (id, priority) in new.jobs {
            let fold = self.jobs.get(&id).map(|job| &job.fold).filter(|fold| !is_extreme(fold.urgency));
            if fold.is_some_and(|fold| fold.state == State::Sched && fold.priority != priority) {
                self.post(id, Event::Priority(priority), cx);
                self.review_request(id);
            }
        }
        Ok(Empty)
    }
}

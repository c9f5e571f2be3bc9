// SPDX-License-Identifier: MPL-2.0
//! The jobs of one request, from the time that they are checked until their submitter is answered.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::SystemTime;

use bytes::Bytes;
use ferroflux_format::{JobId, UserId};
use ferroflux_jobspec::Demand;
use ferroflux_service::{Caller, Context};
use ferroflux_wire::proto::ingest::{Accepted, Submit, SubmitBatch, SubmitResult, Ticket, Verdicts};
use ferroflux_wire::proto::job_manager::{self, NewJob};
use ferroflux_wire::{Errno, Error};

use super::check::CheckedJob;
use super::{Ingest, SharedVerdict};

/// The caller that waits for the answer, by the topic that it used.
pub enum SubmitCaller {
    Single(Caller<Submit>),
    Batch(Caller<SubmitBatch>, Option<Ticket>),
}

/// A request whose jobs have been checked.
pub struct Submission {
    client: SubmitCaller,
    jobs: Vec<Result<CheckedJob, Error>>,
}

/// A request whose jobs are with the job manager, or were refused before that.
pub struct AdmittedSubmission {
    client: SubmitCaller,
    jobs: Vec<Result<JobId, Error>>,
}

impl AdmittedSubmission {
    /// The ids for the job manager to remember, if the request has a ticket with which its submitter may ask again.
    pub fn ticket(&self) -> Option<(UserId, Ticket, job_manager::Receipt)> {
        let SubmitCaller::Batch(caller, Some(ticket)) = &self.client else {
            return None;
        };
        let ids = self.jobs.iter().map(|job| job.as_ref().ok().copied()).collect();
        Some((caller.cred().userid, *ticket, job_manager::Receipt { ids }))
    }
}

impl Submission {
    pub fn new(client: SubmitCaller, jobs: Vec<Result<CheckedJob, Error>>) -> Submission {
        Submission { client, jobs }
    }

    /// Its user, and the index and J of each job whose signature must be verified. `None` if there is no such job.
    pub fn signatures(&self) -> Option<(UserId, VecDeque<(usize, Bytes)>)> {
        let jobs = self.jobs.iter().enumerate();
        let envelopes: VecDeque<_> = jobs
            .filter_map(|(index, job)| Some((index, job.as_ref().ok()?.to_verify()?)))
            .collect();
        let user = self.jobs[envelopes.front()?.0].as_ref().ok()?.kind.userid;
        Some((user, envelopes))
    }

    pub fn refuse_job(&mut self, index: usize, error: Error) {
        self.jobs[index] = Err(error);
    }

    /// Refuses a job if it would begin after its signature `expires`.
    pub fn limit_job(&mut self, index: usize, expires: SystemTime) {
        if let Ok(job) = &self.jobs[index]
            && let Err(error) = job.check_begins_before(expires)
        {
            self.refuse_job(index, error);
        }
    }

    /// Calls `judge` for each kind of job that needs a feasibility check.
    pub fn ask_feasibility(&mut self, mut judge: impl FnMut(&Arc<Demand>) -> SharedVerdict) {
        for job in self.jobs.iter().flatten() {
            job.kind.feasible.get_or_init(|| judge(&job.kind.demand));
        }
    }

    /// Whether every verdict has come.
    pub fn is_judged(&self) -> bool {
        self.jobs.iter().flatten().all(|job| job.kind.verdict().is_some())
    }

    /// Gives an id to each job that has passed, and adds it to `admitted`.
    pub fn admit(self, mut next_id: impl FnMut() -> Option<JobId>, admitted: &mut Vec<NewJob>) -> AdmittedSubmission {
        let mut admit = |job: CheckedJob| {
            job.kind.verdict().cloned().transpose()?;
            let id = next_id().ok_or_else(|| Error::new(Errno::EOVERFLOW, "the instance has run out of job ids"))?;
            admitted.push(job.into_job(id));
            Ok(id)
        };
        AdmittedSubmission {
            client: self.client,
            jobs: self.jobs.into_iter().map(|job| admit(job?)).collect(),
        }
    }

    /// Refuses every job.
    pub fn refuse(self, error: &Error) -> AdmittedSubmission {
        AdmittedSubmission {
            client: self.client,
            jobs: self.jobs.into_iter().map(|job| job.and(Err(error.clone()))).collect(),
        }
    }
}

impl Ingest {
    /// Answers submitters. `refusal` gives the job manager's objection to a job, if it had one.
    pub(super) fn answer(
        &mut self,
        admitted: Vec<AdmittedSubmission>,
        mut refusal: impl FnMut(JobId) -> Option<Error>,
        cx: &mut Context<Self>,
    ) {
        for AdmittedSubmission { client, jobs } in admitted {
            let results: Vec<_> = jobs
                .into_iter()
                .map(|job| job.and_then(|id| refusal(id).map_or(Ok(id), Err)))
                .collect();
            let accepted = results.iter().flatten().count();
            self.accepted += accepted as u64;
            self.refused += (results.len() - accepted) as u64;
            match client {
                SubmitCaller::Single(caller) => {
                    if let Some(result) = results.into_iter().next() {
                        cx.respond(&caller, result.map(|id| Accepted { id }));
                    }
                }
                SubmitCaller::Batch(caller, _) => {
                    let reply = Verdicts {
                        jobs: results.into_iter().map(SubmitResult::from).collect(),
                    };
                    cx.reply(&caller, reply);
                }
            }
        }
    }
}

// SPDX-License-Identifier: MPL-2.0
//! The jobs of one request, from the time that they are checked until their submitter is answered.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::SystemTime;

use bytes::Bytes;
use ferroflux_format::{JobId, UserId};
use ferroflux_jobspec::Demand;
use ferroflux_service::{Caller, Context};
use ferroflux_wire::proto::ingest::{Accepted, Submit, SubmitBatch, Ticket, Verdict, Verdicts};
use ferroflux_wire::proto::job_manager::{self, NewJob};
use ferroflux_wire::{Errno, Error};

use super::check::Candidate;
use super::{Feasible, Ingest};

/// Who waits for the answer, and in which form.
pub enum Client {
    Single(Caller<Submit>),
    Batch(Caller<SubmitBatch>, Option<Ticket>),
}

/// A request whose jobs have been checked.
pub struct Submission {
    client: Client,
    jobs: Vec<Result<Candidate, Error>>,
}

/// A request whose jobs are with the job manager, or were refused before that.
pub struct Receipt {
    client: Client,
    jobs: Vec<Result<JobId, Error>>,
}

impl Receipt {
    /// What the job manager is to remember of the request, if its submitter may ask again.
    pub fn ticket(&self) -> Option<(UserId, Ticket, job_manager::Receipt)> {
        let Client::Batch(caller, Some(ticket)) = &self.client else { return None };
        let ids = self.jobs.iter().map(|job| job.as_ref().ok().copied()).collect();
        Some((caller.cred().userid, *ticket, job_manager::Receipt { ids }))
    }
}

impl Submission {
    pub fn new(client: Client, jobs: Vec<Result<Candidate, Error>>) -> Submission {
        Submission { client, jobs }
    }

    /// Its user and the place and J of each job whose signature must be verified, unless there is none.
    pub fn signatures(&self) -> Option<(UserId, VecDeque<(usize, Bytes)>)> {
        let jobs = self.jobs.iter().enumerate();
        let envelopes: VecDeque<_> =
            jobs.filter_map(|(index, job)| Some((index, job.as_ref().ok()?.to_verify()?))).collect();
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

    /// Has `judge` start on each demand that needs a verdict.
    pub fn ask_feasibility(&mut self, mut judge: impl FnMut(&Arc<Demand>) -> Feasible) {
        for job in self.jobs.iter().flatten() {
            job.kind.feasible.get_or_init(|| judge(&job.kind.demand));
        }
    }

    /// Whether every verdict has come.
    pub fn is_judged(&self) -> bool {
        self.jobs.iter().flatten().all(|job| job.kind.verdict().is_some())
    }

    /// Gives an id to each job that has passed, and adds it to `admitted`.
    pub fn admit(self, mut next_id: impl FnMut() -> Option<JobId>, admitted: &mut Vec<NewJob>) -> Receipt {
        let mut admit = |job: Candidate| {
            job.kind.verdict().cloned().transpose()?;
            let id = next_id().ok_or_else(|| Error::new(Errno::EOVERFLOW, "the instance has run out of job ids"))?;
            admitted.push(job.into_job(id));
            Ok(id)
        };
        Receipt { client: self.client, jobs: self.jobs.into_iter().map(|job| admit(job?)).collect() }
    }

    /// Refuses every job.
    pub fn refuse(self, error: &Error) -> Receipt {
        Receipt { client: self.client, jobs: self.jobs.into_iter().map(|job| job.and(Err(error.clone()))).collect() }
    }
}

impl Ingest {
    /// Answers submitters. `refusal` gives the job manager's objection to a job, if it had one.
    pub(super) fn answer(
        &mut self,
        receipts: Vec<Receipt>,
        mut refusal: impl FnMut(JobId) -> Option<Error>,
        cx: &mut Context<Self>,
    ) {
        for Receipt { client, jobs } in receipts {
            let results = jobs.into_iter().map(|job| job.and_then(|id| refusal(id).map_or(Ok(id), Err)));
            let results = results.inspect(|result| match result {
                Ok(_) => self.accepted += 1,
                Err(_) => self.refused += 1,
            });
            match client {
                Client::Single(caller) => {
                    results.for_each(|result| cx.respond(&caller, result.map(|id| Accepted { id })))
                }
                Client::Batch(caller, _) => cx.reply(&caller, Verdicts { jobs: results.map(Verdict::from).collect() }),
            }
        }
    }
}

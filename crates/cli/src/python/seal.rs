// SPDX-License-Identifier: MPL-2.0
//! Signs the jobs of a Python program, and packs those with the same environment into batches.

use anyhow::Result;
use ferroflux_client::Signer;
use ferroflux_format::UserId;
use ferroflux_job::{Flags, Urgency};
use ferroflux_jobspec::redact;
use ferroflux_sign::parts;
use ferroflux_wire::Rpc;
use ferroflux_wire::proto::ingest::{JobKind, Submit, SubmitBatch};
use serde::{Deserialize, Serialize};

/// Jobs to submit to an instance of `owner`.
#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct Lot {
    jobs: Vec<Job>,
    owner: UserId,
    /// Whether the instance may have our topic for batches.
    in_batches: bool,
}

#[derive(Deserialize)]
struct Job {
    /// The jobspec, or J if it is signed.
    text: String,
    urgency: Urgency,
    flags: Flags,
    is_signed: bool,
}

/// A topic, its payload, and how many jobs of the lot that holds.
#[derive(Serialize)]
pub struct Request(&'static str, String, usize);

impl Request {
    fn new<R: Rpc + Serialize>(request: &R, jobs: usize) -> Result<Request> {
        Ok(Request(R::TOPIC, serde_json::to_string(request)?, jobs))
    }
}

impl Lot {
    /// The requests that submit the jobs in order. A jobspec that is wrong is left for the instance to refuse.
    pub fn seal(self) -> Result<Vec<Request>> {
        let signer = Signer::for_owner(self.owner)?;
        let cut = |job| Cut::of(job).filter(|_| self.in_batches && signer.is_owner());
        let jobs: Vec<_> = self.jobs.iter().map(|job| (job, cut(job))).collect();
        let mut requests = Vec::new();
        for run in jobs.chunk_by(|a, b| a.1.as_ref().zip(b.1.as_ref()).is_some_and(|(a, b)| a.variables == b.variables))
        {
            if let Some(batch) = batch(run, self.owner) {
                requests.push(Request::new(&batch, run.len())?);
                continue;
            }
            for &(&Job { ref text, urgency, flags, is_signed }, _) in run {
                let envelope = if is_signed { text.clone() } else { signer.sign(text.as_bytes())? };
                requests.push(Request::new(&Submit { envelope, urgency, flags }, 1)?);
            }
        }
        Ok(requests)
    }
}

/// A jobspec in the parts of a batch.
struct Cut<'a> {
    variables: &'a str,
    body: Vec<u8>,
}

impl<'a> Cut<'a> {
    fn of(job: &'a Job) -> Option<Cut<'a>> {
        let split = redact::split(job.text.as_bytes()).ok().filter(|_| !job.is_signed)?;
        Some(Cut { variables: split.environment?.get(), body: redact::body(&split.redacted)? })
    }
}

/// One request for jobs that all have the same variables, if they can have one.
fn batch(jobs: &[(&Job, Option<Cut>)], user: UserId) -> Option<SubmitBatch> {
    let environment = redact::parse_environment(jobs.first()?.1.as_ref()?.variables.as_bytes()).ok()?;
    let mut batch = SubmitBatch { opening: parts::opening(&redact::head(&environment), user), ..Default::default() };
    for (job, cut) in jobs {
        let kind = JobKind { closing: parts::closing(&cut.as_ref()?.body), urgency: job.urgency, flags: job.flags };
        if batch.kinds.last() != Some(&kind) {
            batch.kinds.push(kind);
        }
        batch.jobs.push((batch.kinds.len() - 1, String::new()));
    }
    Some(batch)
}

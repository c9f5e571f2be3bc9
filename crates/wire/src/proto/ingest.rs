// SPDX-License-Identifier: MPL-2.0
//! Submitting jobs: the topics of `job-ingest`.

use ferroflux_format::{JobId, Timestamp};
use serde::{Deserialize, Serialize};

use crate::proto::job_manager::{ArraySubmission, Placement};
use crate::{Errno, Error, empty_body, json_body, rpc};
use ferroflux_job::{Flags, Urgency};

/// Submits one job. It is answered once the job is recorded.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Submit {
    /// The jobspec in its envelope (RFC 39).
    #[serde(rename = "J")]
    pub envelope: String,
    /// The job's urgency.
    pub urgency: Urgency,
    /// The job's flags.
    pub flags: Flags,
}

/// The answer to [`Submit`].
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Accepted {
    /// The new job.
    pub id: JobId,
}

/// Ours: submits many jobs whose envelopes begin alike. Ids ascend in the order of `jobs`.
///
/// The J of each job is `opening`, its own `middle`, and the `closing` of its kind, joined. The parts are cut as
/// `ferroflux_jobspec::redact` says, so what is common is sent, checked and stored once. An error refuses every job.
///
/// Signed jobs share nothing. Their batch has no `opening` and no middles, and each job has a kind that is its whole J.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct SubmitBatch {
    /// The header, and the environment that all the jobs have.
    pub opening: String,
    /// The distinct jobs, without their own variables.
    pub kinds: Vec<JobKind>,
    /// Each job: an index into `kinds`, and the middle of its J, which holds its own variables.
    pub jobs: Vec<(usize, String)>,
    /// With this, the submitter can ask for the jobs' ids again if the answer is lost.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ticket: Option<Ticket>,
    /// The submission to an array that the jobs are part of.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub array: Option<ArraySubmission>,
    /// The placement of each job. Jobs beyond the end of the list have the default one.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub placements: Vec<Placement>,
}

/// Names one [`SubmitBatch`] among all of a user's: the time by the submitter's clock, and a random number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Ticket(pub Timestamp, pub u64);

/// The part that several jobs of a [`SubmitBatch`] have in common.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct JobKind {
    /// The rest of the jobspec, and the signature.
    pub closing: String,
    /// The jobs' urgency.
    pub urgency: Urgency,
    /// The jobs' flags.
    pub flags: Flags,
}

/// The answer to [`SubmitBatch`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Verdicts {
    /// The result for each job, in order.
    pub jobs: Vec<SubmitResult>,
}

/// The result for one job: its id, or an error number and a cause.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(untagged)]
pub enum SubmitResult {
    /// It is recorded.
    Accepted(JobId),
    /// It was refused.
    Refused(u32, String),
}

impl From<Result<JobId, Error>> for SubmitResult {
    fn from(result: Result<JobId, Error>) -> SubmitResult {
        result.map_or_else(
            |error| SubmitResult::Refused(error.errno.0, error.text),
            SubmitResult::Accepted,
        )
    }
}

impl From<SubmitResult> for Result<JobId, Error> {
    fn from(verdict: SubmitResult) -> Self {
        match verdict {
            SubmitResult::Accepted(id) => Ok(id),
            SubmitResult::Refused(errno, text) => Err(Error {
                errno: Errno(errno),
                text,
            }),
        }
    }
}

empty_body! {
    /// Asks rank 0 for the time that job ids have reached.
    GetClock
}

/// The answer to [`GetClock`].
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Clock {
    /// The millisecond field of a job id (RFC 19).
    pub timestamp: u64,
}

json_body!(Submit, Accepted, SubmitBatch, Verdicts, Clock);
rpc!(GetClock => Clock, "job-ingest.getinfo");
rpc!(Submit => Accepted, "job-ingest.submit");
rpc!(SubmitBatch => Verdicts, "job-ingest.submit-batch");

// SPDX-License-Identifier: MPL-2.0
//! The `job-list` service (RFC 43): a summary of each job, for every user.
//!
//! Jobs are listed pending first (by priority, then id), then running (latest start first), then inactive (latest
//! end first). The fields of a job are the table in `fields.rs`, which is also the place for a new one.

mod constraint;
mod derived;
mod fields;
mod stats;
mod table;
mod value;

use bytes::Bytes;
pub use constraint::{Comparison, JobConstraint, Moment, ResultSet};
use ferroflux_format::{JobId, Timestamp};
pub use fields::JobInfo;
use serde::{Deserialize, Serialize};
pub use stats::{Counts, GetJobStats, JobStats, QueueCounts, StateCounts};
pub use table::AttributeSet;
pub use value::{Annotations, AttemptSpan, FieldValue};

use crate::{Body, Error, decode_json, empty_body, encode_json, json_body, rpc};
use ferroflux_job::State;

/// Which jobs to list. The default is all of them.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct JobFilter {
    /// The most jobs to list, or 0 for no limit.
    pub max_entries: usize,
    /// Leaves out the jobs that were inactive by this time.
    #[serde(default)]
    pub since: Timestamp,
    /// The constraint that a job must match.
    #[serde(default)]
    pub constraint: JobConstraint,
}

/// Lists jobs, in one response or as a stream.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ListJobs {
    /// Which jobs.
    #[serde(flatten)]
    pub filter: JobFilter,
    /// The names of the attributes to send, or `all`.
    pub attrs: Vec<String>,
}

/// A response to [`ListJobs`].
#[derive(Clone, Debug, Deserialize)]
pub struct ListedJobs {
    /// The next jobs.
    pub jobs: Vec<JobInfo>,
    /// 1 if more responses follow.
    #[serde(default)]
    pub version: u32,
    /// Which attributes go on the wire.
    #[serde(skip)]
    pub attributes: AttributeSet,
}

impl Body for ListedJobs {
    fn encode(&self) -> Option<Bytes> {
        #[derive(Serialize)]
        struct Response<J> {
            jobs: Vec<J>,
            version: u32,
        }
        let jobs = self.jobs.iter().map(|job| job.only(self.attributes)).collect();
        Some(encode_json(&Response {
            jobs,
            version: self.version,
        }))
    }

    fn decode(payload: Option<Bytes>) -> Result<Self, Error> {
        decode_json(payload.as_deref())
    }
}

/// Fetches one job. It fails with `ENOENT` if there is none.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ListId {
    /// The job.
    pub id: JobId,
    /// The names of the attributes to send, or `all`.
    pub attrs: Vec<String>,
    /// Holds the response until the job has reached this state, or one after it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub state: Option<State>,
}

/// The response to [`ListId`].
#[derive(Clone, Debug, Deserialize)]
pub struct OneJob {
    /// The job.
    pub job: JobInfo,
    /// Which attributes go on the wire.
    #[serde(skip)]
    pub attributes: AttributeSet,
}

impl Body for OneJob {
    fn encode(&self) -> Option<Bytes> {
        #[derive(Serialize)]
        struct Response<J> {
            job: J,
        }
        Some(encode_json(&Response {
            job: self.job.only(self.attributes),
        }))
    }

    fn decode(payload: Option<Bytes>) -> Result<Self, Error> {
        decode_json(payload.as_deref())
    }
}

empty_body! {
    /// Asks which attributes there are.
    ListAttributes
}

/// The response to [`ListAttributes`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AttributeNames {
    /// Their names, and `all`.
    pub attrs: Vec<String>,
}

/// Which jobs a [`Fetch`] is for.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Wanted {
    /// These, in this order. Unknown ids are ignored.
    Ids(Vec<JobId>),
    /// Those that pass a filter.
    Filter(JobFilter),
}

/// Streams jobs with all their attributes, in a compact encoding. This topic is internal to Ferroflux.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Fetch {
    /// Which jobs.
    pub wanted: Wanted,
    /// Whether to find out why each waiting job waits, and when it may start.
    pub reasons: bool,
    /// The [`JobInfo::RECORD_VERSION`] that the client reads. Any other than the service's gets `ENOSYS`.
    pub version: u32,
}

/// A response to [`Fetch`]. On the wire it is the jobs' records, one after another.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ListPage(pub Vec<JobInfo>);

impl Body for ListPage {
    fn encode(&self) -> Option<Bytes> {
        let mut records = Vec::with_capacity(self.0.len() * 128);
        for job in &self.0 {
            job.write_record(&mut records);
        }
        (!records.is_empty()).then(|| records.into())
    }

    fn decode(payload: Option<Bytes>) -> Result<Self, Error> {
        let mut records = payload.as_deref().unwrap_or_default();
        let mut jobs = Vec::new();
        while !records.is_empty() {
            jobs.push(JobInfo::read_record(&mut records).ok_or_else(|| Error::protocol("a job record is damaged"))?);
        }
        Ok(ListPage(jobs))
    }
}

json_body!(ListJobs, ListId, AttributeNames, Fetch);
rpc!(ListJobs => either ListedJobs, "job-list.list");
rpc!(ListId => OneJob, "job-list.list-id");
rpc!(ListAttributes => AttributeNames, "job-list.list-attrs");
rpc!(Fetch => stream ListPage, "job-list.fetch");

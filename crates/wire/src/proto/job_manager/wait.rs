// SPDX-License-Identifier: MPL-2.0
//! Waiting for jobs to end.

use ferroflux_format::JobId;
use serde::{Deserialize, Serialize};

use crate::{json_body, rpc};
use ferroflux_job::Outcome;

/// Waits for a job that has the `waitable` flag, and takes its result, which can be taken once. It fails with
/// `ECHILD` if there is no such job.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Wait {
    /// The job, or [`JobId::ANY`] for whichever ends first.
    #[serde(with = "id_or_any")]
    pub id: JobId,
}

/// The answer to [`Wait`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Reaped {
    /// The job.
    pub id: JobId,
    /// Whether it completed.
    pub success: bool,
    /// Why it did not; empty if it did.
    pub errstr: String,
}

/// Ours: waits for any jobs to be inactive. Each is reported once, and the stream ends after the last. It fails at
/// once if one is unknown, or is another's and the caller is a guest.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WaitOutcomes {
    /// The jobs.
    pub ids: Vec<JobId>,
}

/// Jobs that are inactive.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Outcomes {
    /// Each job, and how it ended.
    pub jobs: Vec<(JobId, Outcome)>,
}

json_body!(Wait, Reaped, WaitOutcomes, Outcomes);
rpc!(Wait => Reaped, "job-manager.wait");
rpc!(WaitOutcomes => stream Outcomes, "job-manager.outcomes");

/// A job id, with [`JobId::ANY`] as -1.
pub(super) mod id_or_any {
    use ferroflux_format::JobId;
    use serde::{Deserialize, Deserializer, Serializer, de};

    pub fn serialize<S: Serializer>(id: &JobId, serializer: S) -> Result<S::Ok, S::Error> {
        if *id == JobId::ANY {
            serializer.serialize_i64(-1)
        } else {
            serializer.serialize_u64(id.0)
        }
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<JobId, D::Error> {
        match i128::deserialize(deserializer)? {
            -1 => Ok(JobId::ANY),
            number => number
                .try_into()
                .map(JobId)
                .map_err(|_| de::Error::custom("expected a job id, or -1 for any")),
        }
    }
}

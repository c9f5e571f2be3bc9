// SPDX-License-Identifier: MPL-2.0
//! How ingest hands jobs to the job manager.

use std::sync::Arc;

use bytes::Bytes;
use ferroflux_format::{JobId, UserId};
use ferroflux_jobspec::{Demand, Dependency, Summary};
use serde::{Deserialize, Serialize};

use super::{ArraySubmission, Placement};
use crate::proto::ingest::Ticket;
use crate::proto::kvs::Piece;
use crate::{Errno, Error, empty_body, json_body, rpc};
use ferroflux_job::{Flags, Invocation, Urgency};

/// Ours: takes jobs that ingest has validated. It is answered once those that were not refused are committed. An
/// error refuses them all.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct SubmitJobs {
    /// The jobs, in the order in which they were submitted.
    pub jobs: Vec<NewJob>,
    /// The batches among them that came with a ticket, each with its submitter.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tickets: Vec<(UserId, Ticket, Receipt)>,
}

/// Ours: asks which jobs of the caller's batch were accepted. From then on the batch is refused, should it still be on
/// its way, so the others can be sent again. It fails with `ERANGE` if the batch is too old to tell.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct GetReceipt {
    /// The ticket of the batch.
    pub ticket: Ticket,
}

/// The jobs that a batch made.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Receipt {
    /// For each of its jobs, the id if it was accepted. It is empty if the batch never arrived.
    pub ids: Vec<Option<JobId>>,
}
json_body!(GetReceipt, Receipt);
rpc!(GetReceipt => Receipt, "job-manager.receipt");

/// A job on its way from ingest.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NewJob {
    /// Its id.
    pub id: JobId,
    /// Who submitted it.
    pub userid: UserId,
    /// Its urgency, which ingest has checked against the submitter's role.
    pub urgency: Urgency,
    /// Its flags, which ingest has checked against the submitter's role.
    pub flags: Flags,
    /// The value of its key `J`.
    #[serde(with = "text_pieces")]
    pub signed: Vec<Piece>,
    /// The value of its key `jobspec`: JSON, with the site's defaults and without the environment.
    #[serde(with = "text_bytes")]
    pub jobspec: Bytes,
    /// Its request to the scheduler.
    pub demand: Arc<Demand>,
    /// The fields that listings show.
    pub summary: Arc<Summary>,
    /// Its command and input, for listings.
    pub invocation: Arc<Invocation>,
    /// The submission to an array that it is part of.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub array: Option<Arc<ArraySubmission>>,
    /// Its place in that array, and the job that it replaces.
    #[serde(default)]
    pub placement: Placement,
    /// Its dependencies.
    pub dependencies: Vec<Dependency>,
    /// Whether private mode hides other users' jobs from its submitter, so that it can't depend on one.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_confined: bool,
}

/// The answer to [`SubmitJobs`]. Each job that is not listed was accepted.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Submitted {
    /// The jobs that were refused.
    pub refused: Vec<Refusal>,
}

/// Why one job of a batch was refused.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Refusal {
    /// The job.
    pub id: JobId,
    errnum: u32,
    errstr: String,
}

impl Refusal {
    /// The refusal of job `id` with `error`.
    pub fn new(id: JobId, error: Error) -> Self {
        Self {
            id,
            errnum: error.errno.0,
            errstr: error.text,
        }
    }

    /// The error for the submitter.
    pub fn into_error(self) -> Error {
        Error {
            errno: Errno(self.errnum),
            text: self.errstr,
        }
    }
}

empty_body! {
    /// Asks for the largest job id so far, above which new ids must begin.
    GetInfo
}

/// The answer to [`GetInfo`].
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Info {
    /// The largest id of any job that was accepted, purged ones included; 0 if there was none.
    pub max_jobid: JobId,
}

json_body!(SubmitJobs, Submitted, Info);
rpc!(SubmitJobs => Submitted, "job-manager.submit");
rpc!(GetInfo => Info, "job-manager.getinfo");

/// Bytes that are known to be UTF-8, as a JSON string.
mod text_bytes {
    use serde::{Deserializer, Serializer};

    use super::*;

    pub fn serialize<S: Serializer>(bytes: &Bytes, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&String::from_utf8_lossy(bytes))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Bytes, D::Error> {
        String::deserialize(deserializer).map(Bytes::from)
    }
}

/// Pieces of text, as pairs of a JSON string and whether it is shared.
mod text_pieces {
    use serde::{Deserializer, Serializer};

    use super::*;

    pub fn serialize<S: Serializer>(pieces: &[Piece], serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(
            pieces
                .iter()
                .map(|piece| (String::from_utf8_lossy(&piece.bytes), piece.shared)),
        )
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<Piece>, D::Error> {
        let pieces = Vec::<(String, bool)>::deserialize(deserializer)?;
        Ok(pieces
            .into_iter()
            .map(|(text, shared)| Piece {
                bytes: text.into(),
                shared,
            })
            .collect())
    }
}

// SPDX-License-Identifier: MPL-2.0
//! Writes an [`AttemptId`] as the keys `id` and `attempt` of a payload. Use it with `#[serde(flatten, with = "...")]`.
//!
//! The first attempt has no key `attempt`, so its payloads are those of the RFCs.

use ferroflux_format::JobId;
use ferroflux_job::{AttemptId, AttemptNumber};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

#[derive(Serialize, Deserialize)]
struct IdMembers {
    id: JobId,
    #[serde(default, skip_serializing_if = "AttemptNumber::is_first")]
    attempt: AttemptNumber,
}

pub fn serialize<S: Serializer>(id: &AttemptId, serializer: S) -> Result<S::Ok, S::Error> {
    IdMembers {
        id: id.job,
        attempt: id.number,
    }
    .serialize(serializer)
}

pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<AttemptId, D::Error> {
    IdMembers::deserialize(deserializer).map(|keys| AttemptId {
        job: keys.id,
        number: keys.attempt,
    })
}

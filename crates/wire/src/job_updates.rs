// SPDX-License-Identifier: MPL-2.0
//! A job's `R` and `jobspec` as they are now: the stored value, with the updates of its eventlog applied (RFC 21).

use std::collections::BTreeMap;

use bytes::Bytes;
use serde_json::value::{RawValue, to_raw_value};

use crate::{Error, Json};
use ferroflux_job::{JobRecord, object};

/// Applies the updates that `job` has had to `value`, which it has stored under `key`.
pub fn with_updates(key: &str, value: Bytes, job: &JobRecord) -> Result<Bytes, Error> {
    match (
        key,
        job.attempt().and_then(|attempt| attempt.updated_expiration),
        job.jobspec_updates(),
    ) {
        ("R", Some(time), _) => with_expiration(&value, time.as_secs_f64())
            .map(Bytes::from)
            .map_err(Error::invalid),
        ("jobspec", _, Some(updates)) => {
            let mut jobspec: Json = serde_json::from_slice(&value).map_err(Error::invalid)?;
            object::apply_updates(&mut jobspec, updates).map_err(Error::invalid)?;
            Ok(jobspec.to_string().into())
        }
        _ => Ok(value),
    }
}

/// Only `execution` is parsed. The graph beside it may take hundreds of megabytes, and is copied as text.
fn with_expiration(resources: &[u8], expiration: f64) -> serde_json::Result<Vec<u8>> {
    let mut members: BTreeMap<String, &RawValue> = serde_json::from_slice(resources)?;
    let mut execution: object::Object = serde_json::from_str(members.get("execution").map_or("{}", |raw| raw.get()))?;
    execution.insert("expiration".to_owned(), expiration.into());
    let execution = to_raw_value(&execution)?;
    members.insert("execution".to_owned(), &execution);
    serde_json::to_vec(&members)
}

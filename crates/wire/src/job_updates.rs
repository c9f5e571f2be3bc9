// SPDX-License-Identifier: MPL-2.0
//! A job's `R` and `jobspec` as they are now: what is stored, with the updates of its eventlog applied (RFC 21).

use std::collections::BTreeMap;

use bytes::Bytes;
use serde_json::value::{RawValue, to_raw_value};

use crate::{Error, Json};
use ferroflux_job::{Event, object};

/// `value`, which a job has stored under `key`, with the updates that `events` hold for that key.
pub fn with_updates<'a>(key: &str, value: Bytes, events: impl IntoIterator<Item = &'a Event>) -> Result<Bytes, Error> {
    let mut jobspec_updates = Vec::new();
    let mut last_expiration = None;
    for event in events {
        match event {
            Event::JobspecUpdate(changes) if key == "jobspec" => jobspec_updates.push(changes),
            Event::ResourceUpdate { expiration } if key == "R" => last_expiration = Some(expiration.as_secs_f64()),
            _ => {}
        }
    }
    if let Some(expiration) = last_expiration {
        return with_expiration(&value, expiration).map(Bytes::from).map_err(Error::invalid);
    }
    if jobspec_updates.is_empty() {
        return Ok(value);
    }
    let mut jobspec: Json = serde_json::from_slice(&value).map_err(Error::invalid)?;
    for changes in jobspec_updates {
        object::apply_updates(&mut jobspec, changes).map_err(Error::invalid)?;
    }
    Ok(jobspec.to_string().into())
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

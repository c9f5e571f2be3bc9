// SPDX-License-Identifier: MPL-2.0
//! Whether a job may run again, as its jobspec says in `attributes.system`.

use std::time::Duration;

use ferroflux_format::duration;
use ferroflux_format::json::{self, JsonError};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::System;

/// When a job gets another attempt.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct RetryPolicy {
    /// How many more attempts may follow a failure of any kind but a cancel.
    pub retries: u16,
    /// How long the job waits after such a failure.
    pub delay: Duration,
    /// Whether the job runs again when the instance has cut an attempt short. Retries imply it.
    pub requeue: bool,
}

impl RetryPolicy {
    /// Its keys in `attributes.system`.
    pub const KEYS: [&str; 3] = ["retry", "retry-delay", "requeue"];

    /// Checks that a value has the type that one of those keys takes. The error's path is the key.
    pub fn check_type(key: &str, value: &Value) -> Result<(), JsonError> {
        json::from_value::<System>(&json!({key: value})).map(drop)
    }

    /// The policy of a job with these attributes.
    pub fn of(system: &System) -> RetryPolicy {
        let retries = system.retry.unwrap_or(0);
        RetryPolicy {
            retries,
            delay: duration::saturating(system.retry_delay.unwrap_or(0.0)),
            requeue: retries > 0 || system.requeue == Some(true),
        }
    }
}

// SPDX-License-Identifier: MPL-2.0
//! Whether a job may run again, as its jobspec says in `attributes.system`.

mod causes;
mod growth;

use std::sync::Arc;
use std::time::Duration;

use ferroflux_format::duration;
use ferroflux_format::json::{self, JsonError};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub use self::causes::{BadRetryCause, RetryCauses};
pub use self::growth::{BadRetryGrowth, GrowthFactor, RetryGrowth};
use crate::System;

/// When a job gets another attempt.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct RetryPolicy {
    /// How many more attempts may follow a failure of any kind but a cancel.
    pub retries: u16,
    /// How long the job waits after such a failure.
    pub delay: Duration,
    /// Whether the job runs again when the instance has cut an attempt short. Retries imply it.
    pub requeue: bool,
    /// The failures that are retried, unless all are.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub causes: Option<Arc<RetryCauses>>,
    /// How its limits grow after they have ended an attempt.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub growth: Option<RetryGrowth>,
}

impl RetryPolicy {
    /// Its keys in `attributes.system`.
    pub const KEYS: [&str; 5] = ["retry", "retry-delay", "retry-on", "retry-grow", "requeue"];

    /// Checks that a value has the type that one of those keys takes. The error's path is the key.
    pub fn check_type(key: &str, value: &Value) -> Result<(), JsonError> {
        json::from_value::<System>(&json!({key: value})).map(drop)
    }

    /// The policy of a job with these attributes.
    pub fn of(system: &System) -> RetryPolicy {
        let retries = system.retry.unwrap_or(0);
        // A limit is made to grow only for the sake of a retry, so `retry-on` need not name it again.
        let growth = system.retry_grow.unwrap_or_default();
        let causes = system.retry_on.as_ref().map(|named| RetryCauses {
            exit_codes: named.exit_codes.clone(),
            timeout: named.timeout || growth.time.is_some(),
            out_of_memory: named.out_of_memory || growth.memory.is_some(),
        });
        RetryPolicy {
            causes: causes.map(Arc::new),
            growth: system.retry_grow,
            retries,
            delay: duration::saturating(system.retry_delay.unwrap_or(0.0)),
            requeue: retries > 0 || system.requeue == Some(true),
        }
    }
}

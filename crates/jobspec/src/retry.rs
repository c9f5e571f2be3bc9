// SPDX-License-Identifier: MPL-2.0
//! Whether a job may run again, as its jobspec says in `attributes.system`.

use std::time::Duration;

use ferroflux_format::duration;
use serde::{Deserialize, Serialize};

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

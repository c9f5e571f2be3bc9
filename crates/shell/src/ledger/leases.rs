// SPDX-License-Identifier: MPL-2.0
//! The times until which the tasks of some attempts may run.
//!
//! Rank 0 starts another attempt of a job whose node it has lost. The old tasks must not still be running then, even if
//! their node is only cut off. So they run on a lease, which the relay renews while it is in touch with rank 0. When a
//! lease expires the tasks are paused, not killed, so that a long outage of rank 0 loses no work.

use std::collections::BTreeMap;

use ferroflux_format::Timestamp;
use ferroflux_job::AttemptId;
use ferroflux_wire::proto::shell::Action;

/// The leases that have not expired.
#[derive(Clone, Debug, Default)]
pub(super) struct RunLeases(BTreeMap<AttemptId, RunLease>);

#[derive(Clone, Debug)]
struct RunLease {
    until: Timestamp,
    /// Whether the attempt had no lease just before, so that its tasks may be paused.
    is_new: bool,
}

impl RunLeases {
    pub fn renew(&mut self, attempt: AttemptId, until: Timestamp) {
        self.0.entry(attempt).or_insert(RunLease { until, is_new: true }).until = until;
    }

    /// When [`RunLeases::expire`] next has something to do.
    pub fn deadline(&self) -> Option<Timestamp> {
        self.0
            .values()
            .map(|lease| if lease.is_new { Timestamp::ZERO } else { lease.until })
            .min()
    }

    /// Returns the attempts to pause or to continue.
    pub fn expire(&mut self, now: Timestamp) -> Vec<(AttemptId, Action)> {
        let mut actions = Vec::new();
        self.0.retain(|&attempt, lease| {
            if lease.until <= now {
                actions.push((attempt, Action::Pause));
                return false;
            }
            if lease.is_new {
                lease.is_new = false;
                actions.push((attempt, Action::Continue));
            }
            true
        });
        actions
    }
}

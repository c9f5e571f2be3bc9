// SPDX-License-Identifier: MPL-2.0
//! Keeping two attempts of a job from overlapping when a node is lost.
//!
//! Rank 0 can't tell a dead node from one that is cut off and still computes. So the tasks of a job that may run again
//! have a lease: they may run only for a fixed time after their node's last contact with rank 0. The node's relay renews
//! the lease (see `relay::lease`), and its host pauses the tasks when the lease runs out. There is no contact after
//! rank 0 has heard of the loss, so one lease later the tasks have surely stopped, and only then is the finish reported.
//!
//! An instance that is ending can't wait so long. It reports the finish at once, with the time before which the next
//! attempt must not begin.
//!
//! This takes for granted that the clocks run at about the same rate, and that the host itself is not stopped.

use std::time::Duration;

use ferroflux_format::Timestamp;

use super::durable::Durable;

/// The shortest lease. A shorter one would pause tasks whenever rank 0 is busy for a moment.
pub(super) const SHORTEST: Duration = Duration::from_secs(5);
/// The time that a host gets to pause the tasks once their lease has run out.
const MARGIN: Duration = Duration::from_secs(1);

/// The length of the lease, if a node may be away for `node_timeout`. The last contact can be two renewal periods old,
/// so the lease is longer by that much, and a node that comes back in time has paused nothing. It is `None` if the
/// timeout is infinite.
pub(super) fn duration(node_timeout: Duration) -> Option<Duration> {
    let lease = node_timeout.checked_add((node_timeout / 8).max(Duration::from_secs(2)))?;
    Some(lease.max(SHORTEST))
}

/// When the tasks on a node that was lost at `lost_at` have surely been paused.
pub(super) fn surely_paused(lease: Duration, lost_at: Timestamp) -> Timestamp {
    lost_at + lease + MARGIN
}

/// The time by which the tasks that an attempt gave up on lost nodes are certain to be paused.
#[derive(Default, serde::Serialize, serde::Deserialize)]
pub(super) struct LostTasks {
    paused_by: Option<Timestamp>,
}

impl LostTasks {
    /// Notes tasks on a node that was lost at `lost_at`. The finish waits for their lease, if they have one.
    pub fn add(&mut self, lost_at: Timestamp, durable: &mut Durable) {
        if let Some(lease) = durable.lease {
            self.paused_by = self.paused_by.max(Some(surely_paused(lease, lost_at)));
        } else {
            durable.state.tasks_may_run = true;
            durable.mark_changed();
        }
    }

    /// The time that the finish has to wait for, if that is still to come.
    pub fn deadline(&self, now: Timestamp) -> Option<Timestamp> {
        self.paused_by.filter(|time| *time > now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lease_outlasts_the_node_timeout_by_two_renewals() {
        for timeout in [0, 1, 4, 17, 300, 86_400].map(Duration::from_secs) {
            let lease = duration(timeout).unwrap();
            assert!(
                lease - 2 * crate::relay::renewal_period(lease) >= timeout,
                "{timeout:?}"
            );
        }
        assert_eq!(duration(Duration::MAX), None);
    }

    #[test]
    fn lost_tasks_are_waited_for_or_else_may_still_run() {
        let at = Timestamp::from_secs;
        let lose = |lease| {
            let (mut lost, mut durable) = (LostTasks::default(), Durable::default());
            durable.lease = lease;
            lost.add(at(100), &mut durable);
            (lost.deadline(at(101)), durable.state.tasks_may_run)
        };
        assert_eq!(lose(Some(SHORTEST)), (Some(at(106)), false));
        assert_eq!(lose(None), (None, true));
    }
}

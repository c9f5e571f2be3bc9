// SPDX-License-Identifier: MPL-2.0
//! Decides which nodes are drained because jobs fail on them. It does no I/O: the job manager carries out its answers.
//!
//! | Evidence | Answer |
//! |---|---|
//! | A launch failed, surely because of the node | Drain it at once |
//! | A launch failed, perhaps because of the job | Try the job elsewhere, and count it against the node if it starts there |
//! | Jobs fail at once on the node, and similar jobs succeed elsewhere | Test the node ([`quick_failures`]), and count a failed test against it |
//!
//! Such evidence drains the node if it comes from the instance owner's job, or from the jobs of two guests. One guest
//! is not enough, since a guest can make a job fail on any node at will.
//!
//! Nothing is kept for each job. A job's earlier faults come from its record, so they outlive a restart.

mod quick_failures;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::time::Duration;

use ferroflux_format::{Idset, JobId, Rank, Timestamp, UserId};
use ferroflux_job::NodeFault;
use ferroflux_wire::proto::sched::Restriction;

use quick_failures::QuickFailures;
pub(super) use quick_failures::{AttemptEnd, QUICK_FAILURE_TIME, RunningAttempt};

/// How many other nodes a job tries after a fault that may be its own.
const MAX_OTHER_TRIES: usize = 2;
/// How long a fault counts as evidence against a node.
const EVIDENCE_LIFETIME: Duration = Duration::from_secs(3600);
/// For this long after a drain, a fault on the node is taken to be that of a job which was there already.
const DRAIN_SETTLING_TIME: Duration = Duration::from_secs(60);

/// A failure to launch one attempt of a job.
#[derive(Clone, Copy)]
pub(super) struct LaunchFault<'a> {
    pub time: Timestamp,
    pub fault: &'a NodeFault,
    /// The note of its exception.
    pub note: &'a str,
}

/// Nodes to drain, with the reason. The resource service recognizes the reason's first words, and hides the rest from
/// guests.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct NodeDrain {
    pub ranks: Idset,
    pub reason: String,
}

/// The next step for a job whose launch has failed.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum FaultResponse {
    /// Drain these nodes before the job's resources are freed, and requeue the job.
    Drain(NodeDrain),
    /// Requeue the job if nodes other than these could run it. Otherwise see [`NodeHealth::on_no_other_node`].
    TryElsewhere { avoid: Idset },
    /// The fault is the job's own.
    Fail,
}

/// Something that the job manager must do about a node on which jobs fail at once.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum HealthAction {
    Drain(NodeDrain),
    /// Pass this to the scheduler, ahead of any resources that are freed.
    Restrict(Restriction),
    /// Write this to the log.
    Warn(String),
    /// Call [`NodeHealth::on_tick`] after [`QUICK_FAILURE_TIME`].
    SetTimer,
}

pub(super) struct NodeHealth {
    owner: UserId,
    is_enabled: bool,
    /// For each node, the guest whose job last gave evidence against it, and when.
    guest_evidence: BTreeMap<Rank, (UserId, Timestamp)>,
    /// When each node was last drained from here.
    drained: BTreeMap<Rank, Timestamp>,
    quick_failures: QuickFailures,
    has_timer: bool,
}

/// The ranks that a job's next attempt avoids. `earlier` are its launch faults since it last started.
pub(super) fn ranks_to_avoid(earlier: &[LaunchFault]) -> Idset {
    earlier
        .iter()
        .flat_map(|earlier| earlier.fault.ranks.ranges())
        .collect()
}

impl NodeHealth {
    pub fn new(owner: UserId) -> NodeHealth {
        NodeHealth {
            owner,
            is_enabled: true,
            guest_evidence: BTreeMap::new(),
            drained: BTreeMap::new(),
            quick_failures: QuickFailures::default(),
            has_timer: false,
        }
    }

    /// Turns drains on or off. Without them, a job whose launch fails is still tried on other nodes.
    pub fn set_enabled(&mut self, is_enabled: bool) {
        self.is_enabled = is_enabled;
    }

    /// Decides about a job whose launch has failed. `earlier` are its launch faults since it last started, oldest
    /// first.
    pub fn on_launch_fault(&mut self, job: JobId, launch: LaunchFault, earlier: &[LaunchFault]) -> FaultResponse {
        let LaunchFault { time, fault, .. } = launch;
        if self.is_enabled && fault.is_certain {
            // A job that has a certain fault on node after node may be causing it, so only its first fault drains a
            // node. But a node that has just been drained is known to be faulty, whatever the job's earlier faults.
            let is_known = fault.ranks.ranks().all(|rank| self.was_drained_around(rank, time));
            if earlier.is_empty() || is_known {
                return FaultResponse::Drain(self.drain_for_launch(job, launch));
            }
        }
        let is_doubtful = |earlier: &&LaunchFault| {
            !(earlier.fault.is_certain
                && earlier
                    .fault
                    .ranks
                    .ranks()
                    .all(|rank| self.was_drained_around(rank, earlier.time)))
        };
        if earlier.iter().filter(is_doubtful).count() >= MAX_OTHER_TRIES {
            return FaultResponse::Fail;
        }
        FaultResponse::TryElsewhere {
            avoid: ranks_to_avoid(earlier).union(&fault.ranks),
        }
    }

    /// Decides about a job that was to try other nodes, when no other could run it. If the fault is certainly the
    /// node's, this returns the nodes to drain, and the job waits for them and does not fail.
    pub fn on_no_other_node(&mut self, job: JobId, launch: LaunchFault) -> Option<NodeDrain> {
        (self.is_enabled && launch.fault.is_certain).then(|| self.drain_for_launch(job, launch))
    }

    fn drain_for_launch(&mut self, job: JobId, LaunchFault { time, fault, note }: LaunchFault) -> NodeDrain {
        self.drain(time, fault.ranks.clone(), format!("launch of job {job} failed: {note}"))
    }

    /// Counts a job's `earlier` launch faults against their nodes, now that its tasks have started on `ranks`. Returns
    /// the nodes to drain.
    pub fn on_start(
        &mut self,
        now: Timestamp,
        job: JobId,
        user: UserId,
        ranks: &Idset,
        earlier: &[LaunchFault],
    ) -> Vec<NodeDrain> {
        let mut drains = Vec::new();
        for LaunchFault { time, fault, note } in earlier {
            if !self.is_enabled || now.since(*time) > EVIDENCE_LIFETIME {
                continue;
            }
            let mut faulty = Idset::new();
            for rank in fault.ranks.difference(ranks).ranks() {
                // A node that was drained for this fault may have been mended and undrained since.
                if !self.was_drained_around(rank, *time) && self.record_evidence(now, rank, user) {
                    faulty.insert(rank.0);
                }
            }
            if !faulty.is_empty() {
                let reason = format!("launch of job {job} failed: {note}; it then started on rank {ranks}");
                drains.push(self.drain(now, faulty, reason));
            }
        }
        drains
    }

    /// Handles the end of an attempt whose tasks started. `running` lists the other attempts, and is seldom called.
    pub fn on_end<'a, I: Iterator<Item = RunningAttempt<'a>>>(
        &mut self,
        now: Timestamp,
        attempt: RunningAttempt,
        end: AttemptEnd,
        running: impl Fn() -> I,
    ) -> Vec<HealthAction> {
        let mut actions = Vec::new();
        if self.is_enabled
            && let Some((rank, reason)) = self.quick_failures.on_end(now, attempt, end, running, &mut actions)
        {
            if self.record_evidence(now, rank, attempt.user) {
                actions.push(HealthAction::Drain(self.drain(now, Idset::single(rank.0), reason)));
            } else {
                actions.push(HealthAction::Warn(format!(
                    "rank {rank} is not drained on one guest's word: {reason}"
                )));
            }
        }
        self.keep_timer_running(&mut actions);
        actions
    }

    /// Advances the tests of nodes as time passes, in case no attempt ends.
    pub fn on_tick<'a, I: Iterator<Item = RunningAttempt<'a>>>(
        &mut self,
        now: Timestamp,
        running: impl Fn() -> I,
    ) -> Vec<HealthAction> {
        let mut actions = Vec::new();
        let is_settled = |rank, since| !self.is_enabled || self.drained.get(&rank).is_some_and(|&time| time >= since);
        self.quick_failures.on_tick(now, running, is_settled, &mut actions);
        self.has_timer = false;
        self.keep_timer_running(&mut actions);
        actions
    }

    fn keep_timer_running(&mut self, actions: &mut Vec<HealthAction>) {
        if self.quick_failures.is_testing() && !self.has_timer {
            self.has_timer = true;
            actions.push(HealthAction::SetTimer);
        }
    }

    /// Records that the jobs of `user` point to a fault of `rank`, and tells whether that is enough to drain it.
    fn record_evidence(&mut self, now: Timestamp, rank: Rank, user: UserId) -> bool {
        let before = self.guest_evidence.insert(rank, (user, now));
        user == self.owner || before.is_some_and(|(other, time)| other != user && now.since(time) <= EVIDENCE_LIFETIME)
    }

    /// Records that `ranks` are being drained, and returns the order for that.
    pub fn drain(&mut self, now: Timestamp, ranks: Idset, reason: String) -> NodeDrain {
        for rank in ranks.ranks() {
            self.guest_evidence.remove(&rank);
            self.drained.insert(rank, now);
        }
        NodeDrain { ranks, reason }
    }

    /// Whether a node was drained from here shortly before `time`, or at any time since.
    fn was_drained_around(&self, rank: Rank, time: Timestamp) -> bool {
        self.drained
            .get(&rank)
            .is_some_and(|&drained| drained + DRAIN_SETTLING_TIME >= time)
    }
}

// SPDX-License-Identifier: MPL-2.0
//! The queue policies: the order in which a pass tries the waiting jobs, and which of them get a reservation.
//!
//! A pass asks [`Plan::next`] for a candidate, tries to start it, and calls [`Plan::note_blocked`] if it can't. The
//! first blocked jobs of each queue, as many as its policy allows, get reservations, which no later job may delay.
//!
//! Three things keep this cheap and fair:
//!
//! - Only the head of each group is tried, since the jobs behind a blocked head can't start either. Those become
//!   candidates only to get reservations, and only while their queue has some left to give.
//! - A reservation is deferred: its place is computed only once a later job fits the free resources, and so could get
//!   in its way. On a full machine that never happens.
//! - All queues are walked together, in one order. So a job is never delayed by a later one of another queue that
//!   shares its nodes.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use ferroflux_format::{JobId, Timestamp};
use smallvec::SmallVec;

use super::Scheduler;
use crate::QueuePolicy;
use crate::backlog::{Backlog, GroupId, QueuePosition};
use crate::matcher::Matcher;
use crate::site::Site;
use crate::timeline::{ReservationRequest, Timeline};

/// The state of one queue during a pass. A virtual queue shares that of its parent.
struct QueueProgress {
    name: Option<String>,
    policy: QueuePolicy,
    /// How many of its jobs have a reservation, deferred or computed.
    reservations: usize,
    max_reservations: usize,
    /// It is there only if more jobs wait than the queue's depth.
    depth: Option<DepthCounter>,
}

/// Counts the blocked jobs of one queue, to tell when its depth is reached.
///
/// A blocked group may have jobs on both sides of a later candidate, and only those ahead of the candidate count. So
/// the jobs of blocked groups are counted one by one, as the pass moves beyond them.
struct DepthCounter {
    /// How many more blocked jobs there may be ahead of a candidate.
    left: usize,
    /// The next jobs of the blocked groups, which have not been counted.
    uncounted: BinaryHeap<Reverse<QueuePosition>>,
}

impl DepthCounter {
    /// Whether the job at `position` is within the depth. Positions must be asked about in order.
    fn reaches(&mut self, backlog: &Backlog, position: QueuePosition) -> bool {
        while self.left > 0
            && let Some(&Reverse(ahead)) = self.uncounted.peek()
            && ahead < position
        {
            self.uncounted.pop();
            self.uncounted.extend(backlog.successors(ahead).map(Reverse));
            self.left -= 1;
        }
        self.left > 0
    }
}

impl QueueProgress {
    /// Counts the jobs of a blocked group, whose first is at `head`, against the depth.
    fn count_group(&mut self, scheduler: &Scheduler, head: QueuePosition, group: GroupId) {
        if let Some(depth) = &mut self.depth
            && !scheduler.backlog.entry(group).needs_down_nodes(&scheduler.site)
        {
            depth.uncounted.push(Reverse(head));
        }
    }
}

/// A waiting job that a pass has reached.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct PassCandidate {
    pub position: QueuePosition,
    pub group: GroupId,
    /// Whether it is the first of its group. If not, the first is blocked, and this one can only get a reservation.
    pub is_head: bool,
    /// Its index in [`Plan::queues`].
    queue: usize,
}

/// One walk through the backlog.
pub(super) struct Plan {
    pub timeline: Timeline,
    now: Timestamp,
    /// Whether jobs are taken to end as their estimates say, and not at their time limits.
    uses_estimates: bool,
    queues: SmallVec<[QueueProgress; 2]>,
    /// The last head that was reached.
    last: Option<QueuePosition>,
    /// Jobs behind a blocked head that may yet get a reservation.
    followers: BinaryHeap<Reverse<PassCandidate>>,
    /// The jobs whose reservations are not in the timeline yet, in order.
    deferred: Vec<(JobId, GroupId)>,
    /// The heads of the groups that are to be backfilled in the order of their expected run times.
    pub shortest_first: Vec<(QueuePosition, GroupId)>,
}

impl Plan {
    pub fn new(now: Timestamp, site: &Site) -> Plan {
        Plan {
            timeline: Timeline::new(now, site),
            now,
            uses_estimates: false,
            queues: SmallVec::new(),
            last: None,
            followers: BinaryHeap::new(),
            deferred: Vec::new(),
            shortest_first: Vec::new(),
        }
    }

    /// The reservations that the waiting jobs have, given that none of them can start now.
    pub fn reservations(scheduler: &Scheduler, now: Timestamp) -> Timeline {
        Plan::new(now, &scheduler.site).block_all(scheduler)
    }

    /// Like [`Plan::reservations`], if each job runs for as long as it is expected to. This is for users to read.
    pub fn forecast(scheduler: &Scheduler, now: Timestamp) -> Timeline {
        Plan {
            uses_estimates: true,
            ..Plan::new(now, &scheduler.site)
        }
        .block_all(scheduler)
    }

    fn block_all(mut self, scheduler: &Scheduler) -> Timeline {
        while let Some(candidate) = self.next(scheduler) {
            self.note_blocked(scheduler, candidate);
        }
        self.compute_reservations(scheduler);
        self.timeline
    }

    /// The next job that its queue's policy lets start, or gives a reservation if it can't start.
    ///
    /// It merges two ordered sequences: the heads of the groups, and the followers.
    pub fn next(&mut self, scheduler: &Scheduler) -> Option<PassCandidate> {
        for (position, group) in scheduler
            .backlog
            .heads_after(self.last)
            .take_while(|(head, _)| !head.is_held())
        {
            if self
                .followers
                .peek()
                .is_some_and(|follower| follower.0.position < position)
            {
                break;
            }
            self.last = Some(position);
            let index = self.queue_of(scheduler, group);
            let queue = &mut self.queues[index];
            if queue
                .depth
                .as_mut()
                .is_some_and(|depth| !depth.reaches(&scheduler.backlog, position))
            {
                continue;
            }
            let has_blocked_job = queue.reservations > 0;
            match queue.policy {
                // No job passes a blocked job of its own queue.
                QueuePolicy::Fcfs if has_blocked_job => {}
                // These are tried after the walk, in another order.
                QueuePolicy::EasyShortest if has_blocked_job => {
                    queue.count_group(scheduler, position, group);
                    self.shortest_first.push((position, group));
                }
                _ => {
                    return Some(PassCandidate {
                        position,
                        group,
                        is_head: true,
                        queue: index,
                    });
                }
            }
        }
        self.followers.pop().map(|follower| follower.0)
    }

    /// The index of a group's queue, which is added when its first group is reached.
    fn queue_of(&mut self, Scheduler { backlog, settings, .. }: &Scheduler, group: GroupId) -> usize {
        let name = settings.real_queue_of(backlog.group(group).needs.demand.queue.as_deref());
        if let Some(index) = self.queues.iter().position(|queue| queue.name.as_deref() == name) {
            return index;
        }
        let (policy, depths) = (settings.policy_of(name), settings.depths_of(name));
        self.queues.push(QueueProgress {
            name: name.map(str::to_owned),
            policy,
            reservations: 0,
            max_reservations: depths.reservations(policy),
            depth: (backlog.len() > depths.queue).then(|| DepthCounter {
                left: depths.queue,
                uncounted: BinaryHeap::new(),
            }),
        });
        self.queues.len() - 1
    }

    /// Records that a job can't start, and gives it a deferred reservation if its queue has one left.
    ///
    /// A job that needs nodes which are not expected back is ignored, or it would hold up the others without end.
    pub fn note_blocked(&mut self, scheduler: &Scheduler, candidate: PassCandidate) {
        let queue = &mut self.queues[candidate.queue];
        if candidate.is_head {
            queue.count_group(scheduler, candidate.position, candidate.group);
        }
        if queue.reservations >= queue.max_reservations
            || scheduler
                .backlog
                .entry(candidate.group)
                .needs_down_nodes(&scheduler.site)
        {
            return;
        }
        queue.reservations += 1;
        self.deferred.push((candidate.position.job(), candidate.group));
        if queue.reservations < queue.max_reservations {
            for position in scheduler
                .backlog
                .successors(candidate.position)
                .filter(|next| !next.is_held())
            {
                self.followers.push(Reverse(PassCandidate {
                    position,
                    is_head: false,
                    ..candidate
                }));
            }
        }
    }

    /// Whether some reservations are not in the timeline yet.
    pub fn has_deferred_reservations(&self) -> bool {
        !self.deferred.is_empty()
    }

    /// Finds a time and a place for each deferred reservation, in the order of the jobs.
    pub fn compute_reservations(
        &mut self,
        Scheduler {
            site,
            settings,
            backlog,
            available,
            running,
            ..
        }: &Scheduler,
    ) {
        let expected = self
            .uses_estimates
            .then(|| running.by_expected_release(self.now, site.cleanup_time));
        for (job, group) in self.deferred.drain(..) {
            let (request, needs) = (&backlog.entry(group).request, &backlog.group(group).needs);
            // Nodes that are up are reserved first, so that the job loses nothing if the others never return.
            let tiers = request.has_nodes_away().then(|| [site.up.clone(), site.away.clone()]);
            let matcher = Matcher {
                tiers: tiers.as_ref().map_or(&[], |tiers| tiers),
                ..Scheduler::matcher(site, settings, request.reservable())
            };
            let wanted = ReservationRequest {
                job,
                matcher,
                pattern: &request.least,
                duration: needs.demand.duration,
            };
            if let Some(expected) = &expected {
                let wanted = ReservationRequest {
                    duration: needs.expected_duration(),
                    ..wanted
                };
                self.timeline.reserve(site, wanted, available, expected.iter().copied());
            } else {
                self.timeline
                    .reserve(site, wanted, available, running.by_release(site.cleanup_time));
            }
        }
    }
}

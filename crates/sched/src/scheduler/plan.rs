// SPDX-License-Identifier: MPL-2.0
//! The queue policies: the order in which waiting jobs are looked at, and which of them are owed a reservation.
//!
//! All queues are gone through together, by priority, so a job is never delayed by a later one of another queue that
//! shares its nodes. Reservations are only worked out once there is a job that might get in their way.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use ferroflux_format::{JobId, Timestamp};
use smallvec::SmallVec;

use super::Scheduler;
use crate::QueuePolicy;
use crate::backlog::{Backlog, GroupId, Position};
use crate::matcher::Matcher;
use crate::site::Site;
use crate::timeline::{Timeline, Wish};

/// The state of one queue in a pass.
struct Line {
    queue: Option<String>,
    policy: QueuePolicy,
    /// How many of its jobs have been promised a reservation.
    promised: usize,
    /// How many may be.
    most_promised: usize,
    /// Only if the backlog is longer than the queue's depth.
    depth: Option<Depth>,
}

/// Counts the blocked jobs of one queue, to tell when its depth is reached.
struct Depth {
    /// How many more jobs may be looked at.
    left: usize,
    /// For each blocked group, the first of its jobs that has not been counted.
    uncounted: BinaryHeap<Reverse<(Position, GroupId)>>,
}

impl Depth {
    /// Whether the job at `position` is within the depth. Positions must be asked about in order.
    fn reaches(&mut self, backlog: &Backlog, position: Position) -> bool {
        while self.left > 0
            && let Some(&Reverse((ahead, group))) = self.uncounted.peek()
            && ahead < position
        {
            self.uncounted.pop();
            self.uncounted.extend(backlog.group(group).after(ahead).map(|next| Reverse((next, group))));
            self.left -= 1;
        }
        self.left > 0
    }
}

impl Line {
    /// Takes note that no job of a group starts, from its first at `head` on.
    fn count_group(&mut self, scheduler: &Scheduler, head: Position, group: GroupId) {
        if let Some(depth) = &mut self.depth
            && !scheduler.backlog.entry(group).is_stalled(&scheduler.site)
        {
            depth.uncounted.push(Reverse((head, group)));
        }
    }
}

/// A waiting job whose turn has come.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Turn {
    pub position: Position,
    pub group: GroupId,
    /// Whether it may start, which it can't if an earlier job of its group could not.
    pub is_head: bool,
    line: usize,
}

/// One walk through the backlog.
pub(super) struct Plan {
    pub timeline: Timeline,
    lines: SmallVec<[Line; 2]>,
    last: Option<Position>,
    /// Jobs that are not the first of their groups and may yet be promised a reservation.
    followers: BinaryHeap<Reverse<Turn>>,
    /// The jobs whose reservations are not in the timeline yet.
    owed: Vec<(JobId, GroupId)>,
    /// The first jobs of the groups that are to be backfilled in order of their time limits.
    pub shortest_first: Vec<(Position, GroupId)>,
}

impl Plan {
    pub fn new(now: Timestamp, site: &Site) -> Plan {
        Plan {
            timeline: Timeline::new(now, site),
            lines: SmallVec::new(),
            last: None,
            followers: BinaryHeap::new(),
            owed: Vec::new(),
            shortest_first: Vec::new(),
        }
    }

    /// The reservations that the waiting jobs have, if none of them can start now.
    pub fn outlook(scheduler: &Scheduler, now: Timestamp) -> Timeline {
        let mut plan = Plan::new(now, &scheduler.site);
        while let Some(turn) = plan.next(scheduler) {
            plan.note_blocked(scheduler, turn);
        }
        plan.settle(scheduler);
        plan.timeline
    }

    /// The next job that its queue's policy lets start, or owes a reservation if it can't.
    pub fn next(&mut self, scheduler: &Scheduler) -> Option<Turn> {
        for (position, group) in scheduler.backlog.heads_after(self.last).take_while(|(head, _)| !head.is_held()) {
            if self.followers.peek().is_some_and(|follower| follower.0.position < position) {
                break;
            }
            self.last = Some(position);
            let line = self.line(scheduler, group);
            if self.lines[line].depth.as_mut().is_some_and(|depth| !depth.reaches(&scheduler.backlog, position)) {
                continue;
            }
            match self.lines[line] {
                Line { policy: QueuePolicy::Fcfs, promised: 1.., .. } => {}
                Line { policy: QueuePolicy::EasyShortest, promised: 1.., .. } => {
                    self.lines[line].count_group(scheduler, position, group);
                    self.shortest_first.push((position, group));
                }
                _ => return Some(Turn { position, group, is_head: true, line }),
            }
        }
        self.followers.pop().map(|follower| follower.0)
    }

    fn line(&mut self, Scheduler { backlog, settings, .. }: &Scheduler, group: GroupId) -> usize {
        let queue = settings.line_of(backlog.group(group).demand.queue.as_deref());
        self.lines.iter().position(|line| line.queue.as_deref() == queue).unwrap_or_else(|| {
            let (policy, depths) = (settings.policy_of(queue), settings.depths_of(queue));
            self.lines.push(Line {
                queue: queue.map(str::to_owned),
                policy,
                promised: 0,
                most_promised: depths.reservations(policy),
                depth: (backlog.len() > depths.queue)
                    .then(|| Depth { left: depths.queue, uncounted: BinaryHeap::new() }),
            });
            self.lines.len() - 1
        })
    }

    /// Takes note that a job can't start. One that needs nodes that are not expected back is as if it were not there.
    pub fn note_blocked(&mut self, scheduler: &Scheduler, turn: Turn) {
        let line = &mut self.lines[turn.line];
        if turn.is_head {
            line.count_group(scheduler, turn.position, turn.group);
        }
        if line.promised >= line.most_promised || scheduler.backlog.entry(turn.group).is_stalled(&scheduler.site) {
            return;
        }
        line.promised += 1;
        self.owed.push((turn.position.job, turn.group));
        if line.promised < line.most_promised {
            let next = scheduler.backlog.group(turn.group).after(turn.position).filter(|next| !next.is_held());
            self.followers.extend(next.map(|position| Reverse(Turn { position, is_head: false, ..turn })));
        }
    }

    /// Whether some reservations are not in the timeline yet.
    pub fn owes(&self) -> bool {
        !self.owed.is_empty()
    }

    /// Works out the reservations that are owed.
    pub fn settle(&mut self, Scheduler { site, settings, backlog, vacancy, running, .. }: &Scheduler) {
        for (job, group) in self.owed.drain(..) {
            let (request, duration) = (&backlog.entry(group).request, backlog.group(group).demand.duration);
            // Nodes that are up are reserved first, so that the job loses nothing if the others never return.
            let tiers = request.has_nodes_away().then(|| [site.up.clone(), site.away.clone()]);
            let matcher = Matcher {
                tiers: tiers.as_ref().map_or(&[], |tiers| tiers),
                ..Scheduler::matcher(site, settings, request.reservable())
            };
            self.timeline.reserve(
                site,
                Wish { job, matcher, pattern: &request.least, duration },
                vacancy,
                running.by_release(site.cleanup_time),
            );
        }
    }
}

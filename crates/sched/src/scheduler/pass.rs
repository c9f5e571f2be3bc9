// SPDX-License-Identifier: MPL-2.0
//! A scheduling pass: starting every job that can start now.

use std::borrow::Cow;
use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::time::Duration;

use ferroflux_format::{JobId, Timestamp};
use ferroflux_resource::ResourceSet;

use super::plan::Plan;
use super::{Freed, Scheduler};
use crate::MatchFormat;
use crate::backlog::{GroupId, Position};
use crate::grant::{Grant, render};
use crate::matcher::{Matcher, has_enough};
use crate::pattern::Pattern;
use crate::site::Site;

/// A job that has been given resources.
pub struct Start<'a> {
    /// The job.
    pub id: JobId,
    pub(super) site: &'a Site,
    pub(super) pattern: &'a Pattern,
    pub(super) grant: &'a Grant,
    pub(super) format: MatchFormat,
    /// From when to when it has them.
    pub(super) times: (Timestamp, Timestamp),
}

impl Start<'_> {
    /// The job's R.
    pub fn resources(&self) -> ResourceSet {
        let mut resources = render(self.site, self.pattern, self.grant, self.format);
        resources.starttime = Some(self.times.0);
        resources.expiration = Some(self.times.1).filter(|&end| end < Timestamp::MAX);
        resources
    }
}

impl Scheduler {
    /// Starts the jobs that can start at `now`. It costs nothing if nothing has happened since the last time.
    pub fn schedule(&mut self, now: Timestamp, mut started: impl FnMut(Start)) {
        if !std::mem::take(&mut self.stirred) || self.backlog.len() == 0 {
            return;
        }
        match std::mem::replace(&mut self.freed, Freed::Nothing) {
            Freed::Nothing => {}
            Freed::Nodes(nodes) => self.backlog.requests.note_freed(Some(&nodes)),
            Freed::Anything => self.backlog.requests.note_freed(None),
        }
        let mut plan = Plan::new(now, &self.site);
        while self.has_hope()
            && let Some(turn) = plan.next(self)
        {
            if !(turn.is_head && self.try_start(&mut plan, (turn.position, turn.group), now, &mut started)) {
                plan.note_blocked(self, turn);
            }
        }
        self.backfill_shortest_first(plan, now, &mut started);
    }

    /// Whether any waiting job might still fit.
    fn has_hope(&self) -> bool {
        !self.backlog.requests.are_all_misfits() && !self.vacancy.is_exhausted()
    }

    fn backfill_shortest_first(&mut self, mut plan: Plan, now: Timestamp, started: &mut impl FnMut(Start)) {
        let by_duration = |(position, group)| {
            Reverse((self.backlog.group(group).demand.duration.unwrap_or(Duration::MAX), position, group))
        };
        let mut candidates: BinaryHeap<_> = plan.shortest_first.drain(..).map(by_duration).collect();
        while self.has_hope()
            && let Some(Reverse((duration, position, group))) = candidates.pop()
        {
            let next = self.backlog.group(group).after(position).filter(|next| !next.is_held());
            if self.try_start(&mut plan, (position, group), now, started) {
                candidates.extend(next.map(|position| Reverse((duration, position, group))));
            }
        }
    }

    /// Starts the first job of a group, if it fits and delays no reservation.
    fn try_start(
        &mut self,
        plan: &mut Plan,
        (position, group): (Position, GroupId),
        now: Timestamp,
        started: &mut impl FnMut(Start),
    ) -> bool {
        let (entry, machine) = (self.backlog.entry(group), &self.site.machine);
        let (request, requests) = (&entry.request, &self.backlog.requests);
        if !entry.is_misfit() && plan.owes() {
            let place = Matcher::any(machine, &request.usable).find(&request.least, &mut self.vacancy);
            requests.set_misfit(entry, place.is_none());
        }
        if entry.is_misfit() {
            return false;
        }
        plan.settle(self);

        let times = (now, plan.timeline.end_of(now, self.backlog.group(group).demand.duration));
        let occupied = (now, plan.timeline.release_of(times.1));
        let matcher = Scheduler::matcher(&self.site, &self.settings, &request.usable);
        let found = match plan.timeline.window(machine, occupied, &self.vacancy, &request.least) {
            Some(Cow::Owned(mut free)) => request.take(&self.site, matcher, &mut free).inspect(|(_, grant)| {
                grant.claims().for_each(|claim| self.vacancy.take(machine, claim));
            }),
            Some(Cow::Borrowed(_)) => {
                let found = request.take(&self.site, matcher, &mut self.vacancy);
                requests.set_misfit(entry, found.is_none());
                found
            }
            None => {
                requests.set_misfit(entry, !has_enough(&request.least, &self.vacancy));
                None
            }
        };
        let Some((pattern, grant)) = found else { return false };
        let (id, claims) = (position.job, grant.claims().collect::<Vec<_>>());
        plan.timeline.occupy(machine, occupied, &claims);
        self.running.insert(id, claims, times.1);
        started(Start {
            id,
            site: &self.site,
            pattern: &pattern,
            grant: &grant,
            format: self.settings.match_format,
            times,
        });
        self.backlog.remove(id)
    }
}

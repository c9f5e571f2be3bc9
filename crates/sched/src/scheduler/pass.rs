// SPDX-License-Identifier: MPL-2.0
//! A scheduling pass, which starts every job that can start now, and the decisions that come out of it.

use std::borrow::Cow;
use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::mem;
use std::time::Duration;

use ferroflux_format::Timestamp;
use ferroflux_job::AttemptId;
use ferroflux_resource::ResourceSet;

use super::plan::Plan;
use super::running::HoldingTimes;
use super::{Freed, Scheduler};
use crate::backlog::{GroupId, QueuePosition};
use crate::free_resources::FreeResources;
use crate::grant::{Grant, render};
use crate::matcher::{Matcher, has_enough};
use crate::pattern::Pattern;
use crate::site::Site;
use crate::{Infeasible, MatchFormat};

/// Something that the scheduler has decided, and that its caller must carry out.
pub enum Decision<'a> {
    /// A job gets resources.
    Start(Start<'a>),
    /// A job that was waiting can never run, because nodes have left or lost a property. It waits no more.
    Deny(AttemptId, Infeasible),
}

/// A job that has been given resources.
pub struct Start<'a> {
    /// The job and the attempt.
    pub id: AttemptId,
    pub(super) site: &'a Site,
    pub(super) pattern: &'a Pattern,
    pub(super) grant: &'a Grant,
    pub(super) format: MatchFormat,
    pub(super) start: Timestamp,
    /// [`Timestamp::MAX`] if the job has no time limit.
    pub(super) limit: Timestamp,
}

impl Start<'_> {
    /// The job's R.
    pub fn resources(&self) -> ResourceSet {
        let mut resources = render(self.site, self.pattern, self.grant, self.format);
        resources.starttime = Some(self.start);
        resources.expiration = Some(self.limit).filter(|&limit| limit < Timestamp::MAX);
        resources
    }
}

impl Scheduler {
    /// Starts the jobs that can start at `now`, and passes each decision to `decide`. It costs nothing if nothing has
    /// happened since the last call.
    pub fn schedule(&mut self, now: Timestamp, mut decide: impl FnMut(Decision)) {
        for (id, refusal) in mem::take(&mut self.denials) {
            decide(Decision::Deny(id, refusal));
        }
        while mem::take(&mut self.needs_pass) && self.backlog.len() > 0 {
            self.pass(now, &mut decide);
        }
    }

    fn pass(&mut self, now: Timestamp, decide: &mut impl FnMut(Decision)) {
        match mem::replace(&mut self.freed, Freed::Nothing) {
            Freed::Nothing => {}
            Freed::Nodes(nodes) => self.backlog.requests.note_freed(Some(&nodes)),
            Freed::Anything => self.backlog.requests.note_freed(None),
        }
        let mut plan = Plan::new(now, &self.site);
        while self.should_continue_pass()
            && let Some(candidate) = plan.next(self)
        {
            let has_started =
                candidate.is_head && self.try_start(&mut plan, (candidate.position, candidate.group), now, decide);
            if !has_started {
                plan.note_blocked(self, candidate);
            }
        }
        self.backfill_shortest_first(plan, now, decide);
    }

    /// A pass ends early once no waiting job can fit. It also ends when a start has used up a
    /// [restriction](Scheduler::restrict), since that regroups the jobs which the plan refers to. A new pass then
    /// follows.
    fn should_continue_pass(&self) -> bool {
        !self.needs_pass && !self.backlog.requests.none_can_fit() && !self.available.is_exhausted()
    }

    /// Tries the groups that the `easy-shortest` policy has put aside, in the order of their expected run times.
    fn backfill_shortest_first(&mut self, mut plan: Plan, now: Timestamp, decide: &mut impl FnMut(Decision)) {
        if !self.should_continue_pass() {
            return;
        }
        let by_duration = |(position, group)| {
            Reverse((
                self.backlog
                    .group(group)
                    .needs
                    .expected_duration()
                    .unwrap_or(Duration::MAX),
                position,
                group,
            ))
        };
        let mut candidates: BinaryHeap<_> = plan.shortest_first.drain(..).map(by_duration).collect();
        while self.should_continue_pass()
            && let Some(Reverse((duration, position, group))) = candidates.pop()
        {
            if self.try_start(&mut plan, (position, group), now, decide)
                && let Some(next) = self.backlog.head_of(group)
                && !next.is_held()
            {
                candidates.push(Reverse((duration, next, group)));
            }
        }
    }

    /// Starts the first job of a group, if it fits now and delays no reservation. Returns whether it started.
    ///
    /// Most calls are for jobs that can't start, so the checks go from the cheapest to the dearest.
    fn try_start(
        &mut self,
        plan: &mut Plan,
        (position, group): (QueuePosition, GroupId),
        now: Timestamp,
        decide: &mut impl FnMut(Decision),
    ) -> bool {
        let (entry, machine) = (self.backlog.entry(group), &self.site.machine);
        let (request, requests) = (&entry.request, &self.backlog.requests);

        // Computing reservations is the dearest part of a pass. Before paying for it, make sure that this job would fit
        // if there were none. If it would not, no job with its request is matched again until something is freed.
        if !entry.cannot_fit() && plan.has_deferred_reservations() {
            let place = Matcher::any(machine, &request.usable).find(&request.least, &mut self.available);
            requests.set_cannot_fit(entry, place.is_none());
        }
        if entry.cannot_fit() {
            return false;
        }
        plan.compute_reservations(self);

        // The job may use only resources that no reservation takes before the job's time limit and cleanup are over.
        // Its estimate is not trusted here, since a job that outran it would delay the reservation.
        let needs = &self.backlog.group(group).needs;
        let limit = plan.timeline.end_of(now, needs.demand.duration);
        let occupied = (now, plan.timeline.release_of(limit));
        let (site, settings) = (&self.site, &self.settings);
        let last_resort = self.backlog.last_resort(position.job());
        let take = |free: &mut FreeResources| {
            if let Some(nodes) = last_resort.and_then(|ranks| request.first_choice(site, ranks))
                && let Some(found) = request.take(site, Scheduler::matcher(site, settings, &nodes), free)
            {
                return Some(found);
            }
            request.take(site, Scheduler::matcher(site, settings, &request.usable), free)
        };
        let found = match plan.timeline.window(machine, occupied, &self.available, &request.least) {
            // Reservations take some of the free resources, so the match runs on a copy without those. A failure does
            // not mark the request, because a job with the same request and a shorter limit may still fit.
            Some(Cow::Owned(mut unreserved)) => {
                let found = take(&mut unreserved);
                for claim in found.iter().flat_map(|(_, grant)| grant.claims()) {
                    self.available.take(machine, claim);
                }
                found
            }
            // No reservation is in the way, so a failure holds for every job with this request.
            Some(Cow::Borrowed(_)) => {
                let found = take(&mut self.available);
                requests.set_cannot_fit(entry, found.is_none());
                found
            }
            // The totals are too small. That marks the request only if they are so even without the reservations.
            None => {
                requests.set_cannot_fit(entry, !has_enough(&request.least, &self.available));
                None
            }
        };
        let Some((pattern, grant)) = found else { return false };

        // Later jobs of this pass must see these resources as taken, also at the start of each reservation.
        let claims: Vec<_> = grant.claims().collect();
        plan.timeline.occupy(machine, occupied, &claims);
        let times = HoldingTimes {
            start: now,
            limit,
            expected_end: needs.estimate.map(|estimate| now + estimate),
        };
        let id = self
            .backlog
            .waiting_attempt(position.job())
            .expect("the head of a group waits");
        let format = self.settings.match_format;
        decide(Decision::Start(Start {
            id,
            site: &self.site,
            pattern: &pattern,
            grant: &grant,
            format,
            start: now,
            limit,
        }));
        if !self.restrictions.is_empty() {
            self.count_restricted_start(self.backlog.user_of(id.job), &claims);
        }
        self.running.insert(id, claims, times);
        self.backlog.remove(id.job);
        true
    }
}

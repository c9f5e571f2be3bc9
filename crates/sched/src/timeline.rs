// SPDX-License-Identifier: MPL-2.0
//! The reservations of waiting jobs, and the resources that they leave free. It is computed afresh for each pass.
//!
//! The free resources shrink only when a reservation starts. So a job fits an interval if it fits at the interval's
//! start and at the start of each reservation within it, and only those moments are kept.
//!
//! A job that is blocked by jobs without a time limit gets a reservation at the *horizon*, when all jobs are over. That
//! holds off only other jobs without a limit. One amount of a pool is as good as another, so the amount that such a
//! reservation takes is subtracted from the amount that is free now, and not only from the pool's size.

use std::borrow::Cow;
use std::time::Duration;

use ferroflux_format::{JobId, Timestamp};

use crate::free_resources::{FreeResources, ResourceClaim};
use crate::grant::Grant;
use crate::machine::Machine;
use crate::matcher::{Bias, Matcher, RoomCount, has_enough};
use crate::pattern::Pattern;
use crate::site::Site;

#[derive(Debug)]
struct Reservation {
    job: JobId,
    start: Timestamp,
    end: Timestamp,
    claims: Vec<ResourceClaim>,
    /// The resources that are free just after it has started.
    available: FreeResources,
}

/// A job that is to get a reservation.
#[derive(Clone, Copy)]
pub(crate) struct ReservationRequest<'a> {
    pub job: JobId,
    pub matcher: Matcher<'a>,
    pub pattern: &'a Pattern,
    pub duration: Option<Duration>,
}

#[derive(Debug)]
pub(crate) struct Timeline {
    now: Timestamp,
    horizon: Timestamp,
    cleanup_time: Duration,
    /// By their starts, which lie after `now` and before `horizon`.
    reservations: Vec<Reservation>,
    /// The resources that the reservations at the horizon leave free, if there are any such reservations.
    last: Option<FreeResources>,
    /// The amounts of pools that those reservations take.
    kept: Vec<ResourceClaim>,
}

impl Timeline {
    pub fn new(now: Timestamp, site: &Site) -> Timeline {
        Timeline {
            now,
            horizon: site.horizon(),
            cleanup_time: site.cleanup_time,
            reservations: Vec::new(),
            last: None,
            kept: Vec::new(),
        }
    }

    /// When a job that starts at `start` is over.
    pub fn end_of(&self, start: Timestamp, duration: Option<Duration>) -> Timestamp {
        duration.map_or(self.horizon, |duration| (start + duration).min(self.horizon))
    }

    /// When the resources of a job that is over at `end` are free again.
    pub fn release_of(&self, end: Timestamp) -> Timestamp {
        (end + self.cleanup_time).min(self.horizon)
    }

    /// When a job's reservation starts, unless it has none before the horizon.
    pub fn start_of(&self, job: JobId) -> Option<Timestamp> {
        self.reservations
            .iter()
            .find(|reservation| reservation.job == job)
            .map(|reservation| reservation.start)
    }

    /// The free resources at the start of each reservation between `start` and `end`.
    fn moments(&self, start: Timestamp, end: Timestamp) -> impl Iterator<Item = &FreeResources> {
        let within = self
            .reservations
            .iter()
            .skip_while(move |it| it.start <= start)
            .take_while(move |it| it.start < end);
        within.map(|reservation| &reservation.available)
    }

    /// The resources that stay free from `start` until `end`, of those in `at_start`. `None` if they are too few for
    /// `pattern`; borrowed if no reservation takes any of it.
    pub fn window<'v>(
        &self,
        machine: &Machine,
        (start, end): (Timestamp, Timestamp),
        at_start: &'v FreeResources,
        pattern: &Pattern,
    ) -> Option<Cow<'v, FreeResources>> {
        let last = self.last.as_ref().filter(|_| end >= self.horizon);
        let suffices = |available: &FreeResources| has_enough(pattern, available);
        if !suffices(at_start) || !self.moments(start, end).chain(last).all(suffices) {
            return None;
        }
        let narrow =
            |free: Cow<FreeResources>, later| Some(free.intersection(machine, later)).filter(suffices).map(Cow::Owned);
        let mut free = self.moments(start, end).try_fold(Cow::Borrowed(at_start), narrow)?;
        let Some(last) = last else { return Some(free) };
        for &claim in &self.kept {
            free.to_mut().take_up_to(machine, claim);
        }
        narrow(free, last)
    }

    /// Records that claims, which lie in the [window](Self::window), are held from `start` until `end`.
    pub fn occupy(&mut self, machine: &Machine, (start, end): (Timestamp, Timestamp), claims: &[ResourceClaim]) {
        let within = self
            .reservations
            .iter_mut()
            .filter(|reservation| (start..end).contains(&reservation.start));
        for reservation in within {
            reservation.available.take_all(machine, claims);
        }
    }

    /// Reserves the earliest place for a job that can't start now. `running` lists the holdings, the first to end
    /// first.
    pub fn reserve<'r>(
        &mut self,
        site: &Site,
        wanted: ReservationRequest,
        present: &FreeResources,
        running: impl Iterator<Item = (Timestamp, &'r [ResourceClaim])>,
    ) {
        match self.earliest(wanted, present, running) {
            Some(reservation) => {
                self.occupy(&site.machine, (reservation.start, reservation.end), &reservation.claims);
                let place = self
                    .reservations
                    .partition_point(|earlier| earlier.start <= reservation.start);
                self.reservations.insert(place, reservation);
            }
            None => {
                // Nothing says which job will end first, so it is the free resources that must be kept.
                let matcher = Matcher {
                    bias: Some(Bias::Free(present)),
                    ..wanted.matcher
                };
                let grant = matcher.take(wanted.pattern, self.last.get_or_insert_with(|| site.fresh.clone()));
                self.kept
                    .extend(grant.iter().flat_map(Grant::claims).filter(|claim| claim.is_amount()));
            }
        }
    }

    /// Finds the earliest time and a place for a job, or `None` if there is none before the horizon.
    ///
    /// It sweeps forward over the moments at which the free resources change: a running job or a reservation ends, or a
    /// reservation starts. At each it updates one copy of the free resources, and tries a match only if cheap counts
    /// allow one. The match must hold for the job's whole duration, so it runs on the [window](Self::window) from that
    /// moment. It prefers resources that are busy now, which leaves the most for backfill.
    fn earliest<'r>(
        &self,
        ReservationRequest {
            job,
            matcher,
            pattern,
            duration,
        }: ReservationRequest,
        present: &FreeResources,
        running: impl Iterator<Item = (Timestamp, &'r [ResourceClaim])>,
    ) -> Option<Reservation> {
        let (machine, matcher) = (
            matcher.machine,
            Matcher {
                bias: Some(Bias::Busy(present)),
                ..matcher
            },
        );
        // A job that is past its time is about to end.
        let soon = self.now + Duration::from_micros(1);
        let mut running = running.map(|(end, claims)| (end.max(soon), claims)).peekable();
        let mut starts = self.reservations.iter().peekable();
        let mut ends: Vec<_> = self.reservations.iter().collect();
        ends.sort_by_key(|reservation| reservation.end);
        let mut ends = ends.into_iter().peekable();
        let mut available = Cow::Borrowed(present);
        // The count is made only once a match has failed although the totals were enough. Most searches never need it.
        let mut room_count: Option<RoomCount> = None;
        // A node that is away may be back at any moment, so the job need not wait for another to end.
        let mut nodes_return = (!matcher.tiers.is_empty()).then_some(soon);
        loop {
            let next = [
                nodes_return.take(),
                running.peek().map(|(end, _)| *end),
                ends.peek().map(|it| it.end),
                starts.peek().map(|it| it.start),
            ];
            let start = next.into_iter().flatten().min().filter(|&time| time < self.horizon)?;
            let available = available.to_mut();
            let mut change = |apply: fn(&mut FreeResources, &Machine, &[ResourceClaim]), claims: &[ResourceClaim]| {
                apply(available, machine, claims);
                if let Some(room_count) = &mut room_count {
                    room_count.update(claims, available);
                }
            };
            while let Some((_, claims)) = running.next_if(|(end, _)| *end == start) {
                change(FreeResources::give_all, claims);
            }
            while let Some(over) = ends.next_if(|reservation| reservation.end == start) {
                change(FreeResources::give_all, &over.claims);
            }
            while let Some(begun) = starts.next_if(|reservation| reservation.start == start) {
                change(FreeResources::take_all, &begun.claims);
            }
            if !has_enough(pattern, available) || room_count.as_ref().is_some_and(RoomCount::is_short) {
                continue;
            }
            let end = self.release_of(self.end_of(start, duration));
            let grant = match self.window(machine, (start, end), available, pattern) {
                Some(Cow::Owned(mut free)) => matcher.take(pattern, &mut free),
                Some(Cow::Borrowed(_)) => matcher.find(pattern, available),
                None => None,
            };
            if let Some(claims) = grant.map(|grant| grant.claims().collect::<Vec<_>>()) {
                available.take_all(machine, &claims);
                return Some(Reservation {
                    job,
                    start,
                    end,
                    claims,
                    available: available.clone(),
                });
            }
            room_count = room_count.or_else(|| RoomCount::new(matcher, pattern, available));
        }
    }
}

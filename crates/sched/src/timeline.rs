// SPDX-License-Identifier: MPL-2.0
//! The future of the machine, as far as reservations have claimed it. It is worked out afresh for each pass.
//!
//! What is free only shrinks when a reservation starts. So a job fits an interval if it fits what is free at its
//! start and at the start of each reservation within it, and only those moments are kept.
//!
//! A job that endless ones block is given a reservation at the horizon, when all jobs are over. That holds off other
//! endless jobs and no timed one. Since one amount of a pool is as good as another, what such a reservation takes of a
//! pool is kept out of what is free, and not only out of the pool's size.

use std::borrow::Cow;
use std::time::Duration;

use ferroflux_format::{JobId, Timestamp};

use crate::grant::Grant;
use crate::machine::Machine;
use crate::matcher::{Bias, Matcher, Tally, has_enough};
use crate::pattern::Pattern;
use crate::site::Site;
use crate::vacancy::{Claim, Vacancy};

#[derive(Debug)]
struct Reservation {
    job: JobId,
    start: Timestamp,
    end: Timestamp,
    claims: Vec<Claim>,
    /// What is free once it has started.
    vacancy: Vacancy,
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
    /// What the reservations at the horizon leave, if there are any.
    last: Option<Vacancy>,
    /// The amounts of pools that those reservations take.
    kept: Vec<Claim>,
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
        self.reservations.iter().find(|reservation| reservation.job == job).map(|reservation| reservation.start)
    }

    /// What is free at the start of each reservation between `start` and `end`.
    fn moments(&self, start: Timestamp, end: Timestamp) -> impl Iterator<Item = &Vacancy> {
        let within =
            self.reservations.iter().skip_while(move |it| it.start <= start).take_while(move |it| it.start < end);
        within.map(|reservation| &reservation.vacancy)
    }

    /// What stays free from `start` until `end`, given what is free at `start`. `None` if that is too little for
    /// `pattern`; borrowed if no reservation takes any of it.
    pub fn window<'v>(
        &self,
        machine: &Machine,
        (start, end): (Timestamp, Timestamp),
        at_start: &'v Vacancy,
        pattern: &Pattern,
    ) -> Option<Cow<'v, Vacancy>> {
        let last = self.last.as_ref().filter(|_| end >= self.horizon);
        let suffices = |vacancy: &Vacancy| has_enough(pattern, vacancy);
        if !suffices(at_start) || !self.moments(start, end).chain(last).all(suffices) {
            return None;
        }
        let narrow =
            |free: Cow<Vacancy>, later| Some(free.intersection(machine, later)).filter(suffices).map(Cow::Owned);
        let mut free = self.moments(start, end).try_fold(Cow::Borrowed(at_start), narrow)?;
        let Some(last) = last else { return Some(free) };
        self.kept.iter().for_each(|&claim| free.to_mut().take_up_to(machine, claim));
        narrow(free, last)
    }

    /// Takes note that claims, which lie in the [window](Self::window), are held from `start` until `end`.
    pub fn occupy(&mut self, machine: &Machine, (start, end): (Timestamp, Timestamp), claims: &[Claim]) {
        let within = self.reservations.iter_mut().filter(|reservation| (start..end).contains(&reservation.start));
        within.for_each(|reservation| reservation.vacancy.take_all(machine, claims));
    }

    /// Reserves the earliest place for a job that can't start now. `running` is what jobs hold, by their ends.
    pub fn reserve<'r>(
        &mut self,
        site: &Site,
        wanted: ReservationRequest,
        present: &Vacancy,
        running: impl Iterator<Item = (Timestamp, &'r [Claim])>,
    ) {
        match self.earliest(wanted, present, running) {
            Some(reservation) => {
                self.occupy(&site.machine, (reservation.start, reservation.end), &reservation.claims);
                let place = self.reservations.partition_point(|earlier| earlier.start <= reservation.start);
                self.reservations.insert(place, reservation);
            }
            None => {
                // Nothing says which job will end first, so it is the free resources that must be kept.
                let matcher = Matcher { bias: Some(Bias::Free(present)), ..wanted.matcher };
                let grant = matcher.take(wanted.pattern, self.last.get_or_insert_with(|| site.fresh.clone()));
                self.kept.extend(grant.iter().flat_map(Grant::claims).filter(|claim| claim.is_amount()));
            }
        }
    }

    fn earliest<'r>(
        &self,
        ReservationRequest { job, matcher, pattern, duration }: ReservationRequest,
        present: &Vacancy,
        running: impl Iterator<Item = (Timestamp, &'r [Claim])>,
    ) -> Option<Reservation> {
        let (machine, matcher) = (matcher.machine, Matcher { bias: Some(Bias::Busy(present)), ..matcher });
        // A job that is past its time is about to end.
        let soon = self.now + Duration::from_micros(1);
        let mut running = running.map(|(end, claims)| (end.max(soon), claims)).peekable();
        let mut starts = self.reservations.iter().peekable();
        let mut ends: Vec<_> = self.reservations.iter().collect();
        ends.sort_by_key(|reservation| reservation.end);
        let mut ends = ends.into_iter().peekable();
        let mut vacancy = Cow::Borrowed(present);
        // There is none until a match has failed in spite of the totals.
        let mut tally: Option<Tally> = None;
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
            let vacancy = vacancy.to_mut();
            let mut change = |apply: fn(&mut Vacancy, &Machine, &[Claim]), claims: &[Claim]| {
                apply(vacancy, machine, claims);
                tally.iter_mut().for_each(|tally| tally.update(claims, vacancy));
            };
            while let Some((_, claims)) = running.next_if(|(end, _)| *end == start) {
                change(Vacancy::give_all, claims);
            }
            while let Some(over) = ends.next_if(|reservation| reservation.end == start) {
                change(Vacancy::give_all, &over.claims);
            }
            while let Some(begun) = starts.next_if(|reservation| reservation.start == start) {
                change(Vacancy::take_all, &begun.claims);
            }
            if !has_enough(pattern, vacancy) || tally.as_ref().is_some_and(Tally::is_short) {
                continue;
            }
            let end = self.release_of(self.end_of(start, duration));
            let grant = match self.window(machine, (start, end), vacancy, pattern) {
                Some(Cow::Owned(mut free)) => matcher.take(pattern, &mut free),
                Some(Cow::Borrowed(_)) => matcher.find(pattern, vacancy),
                None => None,
            };
            if let Some(claims) = grant.map(|grant| grant.claims().collect::<Vec<_>>()) {
                vacancy.take_all(machine, &claims);
                return Some(Reservation { job, start, end, claims, vacancy: vacancy.clone() });
            }
            tally = tally.or_else(|| Tally::new(matcher, pattern, vacancy));
        }
    }
}

// SPDX-License-Identifier: MPL-2.0
//! The fold from a job's events to its state and outcome (RFC 21).
//!
//! It takes any sequence of events: one that makes no sense in the present state leaves the state as it is. It is kept
//! small, because the job manager and job-list hold one for every active job.

use ferroflux_format::{Timestamp, UserId};

use crate::{BadEvent, Event, Flags, JobEvent, Outcome, Priority, State, Urgency, parse_eventlog};

/// What a job's events so far add up to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fold {
    /// The job's state.
    pub state: State,
    /// Who submitted it.
    pub userid: UserId,
    /// When it was submitted.
    pub t_submit: Timestamp,
    /// Its present urgency.
    pub urgency: Urgency,
    /// Its latest priority. It has one if [`Fold::has_priority`].
    pub priority: Priority,
    /// Its flags.
    pub flags: Flags,
    /// How many events there have been.
    pub events: u32,
    /// How many dependencies are not yet met.
    pub dependencies: u32,
    /// How many prolog actions have started and not finished.
    pub prologs: u8,
    /// How many epilog actions have started and not finished.
    pub epilogs: u8,
    /// What is known of how it ends.
    pub outcome: Outcome,
    milestones: u8,
}

const PRIORITIZED: u8 = 1;
const ALLOCATED: u8 = 1 << 1;
const STARTED: u8 = 1 << 2;
const RELEASED: u8 = 1 << 3;
const FREED: u8 = 1 << 4;

impl Default for Fold {
    fn default() -> Self {
        Self {
            state: State::New,
            userid: UserId(u32::MAX),
            t_submit: Timestamp::default(),
            urgency: Urgency::DEFAULT,
            priority: Priority::HELD,
            flags: Flags::NONE,
            events: 0,
            dependencies: 0,
            prologs: 0,
            epilogs: 0,
            outcome: Outcome::default(),
            milestones: 0,
        }
    }
}

impl Fold {
    /// Folds a whole eventlog.
    pub fn replay(eventlog: &[u8]) -> Result<Self, BadEvent> {
        let mut fold = Self::default();
        for event in parse_eventlog(eventlog) {
            fold.apply(&event?);
        }
        Ok(fold)
    }

    /// Takes the next event, and returns the new state if it changed.
    pub fn apply(&mut self, event: &JobEvent) -> Option<State> {
        self.events = self.events.saturating_add(1);
        if self.state == State::Inactive {
            return None;
        }
        self.record(event);
        let next = next_state(self.state, &event.event)?;
        self.state = next;
        Some(next)
    }

    fn record(&mut self, event: &JobEvent) {
        match &event.event {
            &Event::Submit { userid, urgency, flags } => {
                (self.userid, self.urgency, self.flags, self.t_submit) = (userid, urgency, flags, event.timestamp);
            }
            Event::SetFlags(names) => {
                names.iter().filter_map(|name| Flags::named(name)).for_each(|flag| self.flags |= flag)
            }
            Event::DependencyAdd(_) => self.dependencies = self.dependencies.saturating_add(1),
            Event::DependencyRemove(_) => self.dependencies = self.dependencies.saturating_sub(1),
            &Event::Priority(priority) => {
                self.priority = priority;
                self.milestones |= PRIORITIZED;
            }
            &Event::Urgency { urgency, .. } => self.urgency = urgency,
            Event::Alloc { .. } => self.milestones |= ALLOCATED,
            Event::PrologStart(_) => self.prologs = self.prologs.saturating_add(1),
            Event::PrologFinish(..) => self.prologs = self.prologs.saturating_sub(1),
            Event::Start => self.milestones |= STARTED,
            &Event::Finish(status) => self.outcome.status = Some(status),
            Event::EpilogStart(_) => self.epilogs = self.epilogs.saturating_add(1),
            Event::EpilogFinish(..) => self.epilogs = self.epilogs.saturating_sub(1),
            Event::Release { is_final: true, .. } => self.milestones |= RELEASED,
            Event::Free => self.milestones |= FREED,
            Event::Exception(exception) if exception.is_fatal() => {
                self.outcome.exception.get_or_insert_with(|| exception.clone());
            }
            _ => {}
        }
    }

    /// Whether there has been a `priority` event.
    pub fn has_priority(&self) -> bool {
        self.milestones & PRIORITIZED != 0
    }

    /// Whether there has been an `alloc` event.
    pub fn was_allocated(&self) -> bool {
        self.milestones & ALLOCATED != 0
    }

    /// Whether there has been a `start` event.
    pub fn has_started(&self) -> bool {
        self.milestones & STARTED != 0
    }

    /// Whether there has been a final `release` event.
    pub fn is_released(&self) -> bool {
        self.milestones & RELEASED != 0
    }

    /// Whether there has been an `alloc` event and no `free` event.
    pub fn holds_resources(&self) -> bool {
        self.milestones & (ALLOCATED | FREED) == ALLOCATED
    }
}

/// The state diagram of RFC 21.
fn next_state(state: State, event: &Event) -> Option<State> {
    match (state, event) {
        (State::New, Event::Validate) => Some(State::Depend),
        (State::Depend, Event::Depend) => Some(State::Priority),
        (State::Priority, Event::Priority(_)) => Some(State::Sched),
        (State::Sched, Event::Urgency { .. } | Event::JobspecUpdate(_) | Event::FluxRestart) => Some(State::Priority),
        (State::Sched, Event::Alloc { .. }) => Some(State::Run),
        (State::Run, Event::Finish(_)) => Some(State::Cleanup),
        (_, Event::Exception(exception)) if exception.is_fatal() && state < State::Cleanup => Some(State::Cleanup),
        (State::Cleanup, Event::Clean) => Some(State::Inactive),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::{Exception, JobResult, Released, Severity, WaitStatus};

    /// The first letters of the states that a job passes through.
    fn path(events: Vec<Event>) -> (String, Fold) {
        let submit = Event::Submit { userid: UserId(7), urgency: Urgency::DEFAULT, flags: Flags::NONE };
        let queued = [submit, Event::Validate, Event::Depend, Event::Priority(Priority(16))];
        let mut fold = Fold::default();
        let states = queued
            .into_iter()
            .chain(events)
            .filter_map(|event| fold.apply(&JobEvent { timestamp: Timestamp::default(), event }))
            .map(State::abbreviation)
            .collect();
        (states, fold)
    }

    fn exception(kind: &str, severity: Severity) -> Event {
        Event::Exception(Arc::new(Exception { severity, ..Exception::fatal(kind, "") }))
    }

    #[test]
    fn a_job_that_completes_passes_through_every_state() {
        let (states, fold) = path(vec![
            Event::Alloc { annotations: None },
            Event::Start,
            exception("note", Severity::LEAST),
            Event::Finish(WaitStatus::SUCCESS),
            Event::Release { ranks: Released::All, is_final: true },
            Event::Free,
            Event::Clean,
        ]);
        assert_eq!(states, "DPSRCI");
        assert_eq!((fold.outcome.result(), fold.events, fold.userid), (JobResult::Completed, 11, UserId(7)));
        assert!(fold.has_started() && fold.is_released() && !fold.holds_resources());
    }

    #[test]
    fn a_new_urgency_asks_for_a_new_priority() {
        let urgency = Event::Urgency { urgency: Urgency::HOLD, userid: UserId(7) };
        let (states, fold) = path(vec![urgency, Event::Priority(Priority::HELD), Event::FluxRestart]);
        assert_eq!((states.as_str(), fold.priority), ("DPSPSP", Priority::HELD));
    }

    #[test]
    fn the_first_fatal_exception_decides_the_result() {
        let events = vec![exception("timeout", Severity::FATAL), exception("cancel", Severity::FATAL), Event::Clean];
        let (states, fold) = path(events);
        assert_eq!((states.as_str(), fold.outcome.result()), ("DPSCI", JobResult::Timeout));
    }
}

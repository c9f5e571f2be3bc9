// SPDX-License-Identifier: MPL-2.0
//! The model of a job, and how its events change that model (RFC 21).
//!
//! Any sequence of events is accepted: one that makes no sense in the present state leaves the state as it is. The job
//! manager and job-list hold a record for every active job, so the fields that most waiting jobs lack are boxed.

use std::collections::BTreeMap;
use std::sync::Arc;

use ferroflux_format::{ArrayId, JobId, Timestamp, UserId};
use ferroflux_jobspec::{Demand, Summary};
use ferroflux_resource::ResourceSet;
use serde::{Deserialize, Serialize};

use crate::{
    Attempt, AttemptNumber, BadEvent, Element, Event, Exception, Flags, Invocation, JobEvent, Object, Outcome,
    PastAttempt, Priority, State, Urgency, Usage, object, parse_eventlog,
};

/// The key of the annotations under which memos are shown (RFC 27).
const MEMOS: &str = "user";

/// The state of one job. [`JobRecord::apply`] adds an event to it, and [`JobRecord::learn`] a fact that no event holds.
#[derive(Clone, Debug, PartialEq)]
pub struct JobRecord {
    state: State,
    userid: UserId,
    urgency: Urgency,
    priority: Option<Priority>,
    flags: Flags,
    event_count: u32,
    times: QueueTimes,
    // The parts of its `Element`. They are separate fields because an `Option<Element>` would add padding.
    place: PlaceKind,
    array: ArrayId,
    index: u32,
    cc: u32,
    request: Option<RequestParts>,
    invocation: Option<Arc<Invocation>>,
    attempt: Option<Box<Attempt>>,
    extra: Option<Box<Extra>>,
}

// Keep the record small: there is one for each waiting job, and there may be a million.
const _: () = assert!(size_of::<JobRecord>() <= 112);

/// Which of a record's `array`, `index` and `cc` have a meaning.
#[derive(Clone, Copy, Debug, PartialEq)]
enum PlaceKind {
    /// None of them: the job is in no array.
    Alone,
    /// `array` and `index`.
    Element,
    /// All three.
    Copy,
}

/// When a job was submitted, and when it first entered each pending state. A time that has not come is zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct QueueTimes {
    /// The time of the `submit` event.
    pub submit: Timestamp,
    /// When it entered DEPEND.
    pub depend: Timestamp,
    /// When it first entered PRIORITY.
    pub priority: Timestamp,
    /// When it first entered SCHED.
    pub sched: Timestamp,
}

/// The parts of a jobspec that are kept in memory. Jobs with equal parts share them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RequestParts {
    /// The part that the scheduler needs.
    pub demand: Arc<Demand>,
    /// The part that listings and policies need.
    pub summary: Arc<Summary>,
}

/// The fields that most waiting jobs lack.
#[derive(Clone, Debug, Default, PartialEq)]
struct Extra {
    /// The unmet dependencies, each with the index of the event that added it. There may be very many.
    dependencies: BTreeMap<Arc<str>, u32>,
    annotations: Option<Arc<Object>>,
    jobspec_updates: Option<Object>,
    worst_exception: Option<Arc<Exception>>,
    past_attempts: Vec<PastAttempt>,
    end: EndTimes,
}

/// When a job entered CLEANUP and INACTIVE. A job that has an attempt keeps them there, so that an ordinary job never
/// allocates an [`Extra`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct EndTimes {
    cleanup: Option<Timestamp>,
    inactive: Option<Timestamp>,
}

/// A fact about a job that its eventlog does not hold. The journal sends it along with the event that it belongs to,
/// and a reader of the KVS finds it under another key.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Detail {
    /// Nothing.
    #[default]
    None,
    /// With `submit`: the jobspec.
    Submission(Arc<Demand>, Arc<Summary>, Arc<Invocation>),
    /// With `jobspec-update`: the parts of the jobspec that can change.
    Jobspec(Arc<Demand>, Arc<Summary>),
    /// With `alloc` and `resize`: the resources that the job now holds.
    Resources(Arc<ResourceSet>),
    /// With `finish`: the measured processor time and memory.
    Usage(Usage),
}

/// The states of a job before and after an event. They are equal if the event did not change the state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Transition {
    /// The state before.
    pub from: State,
    /// The state after.
    pub to: State,
}

impl Transition {
    /// The new state, if the event changed it.
    pub fn entered(self) -> Option<State> {
        (self.from != self.to).then_some(self.to)
    }

    /// Whether the job went back to the queue for its next attempt.
    pub fn is_requeue(self) -> bool {
        self.from == State::Cleanup && self.to == State::Priority
    }
}

impl Default for JobRecord {
    fn default() -> Self {
        Self {
            state: State::New,
            userid: UserId(u32::MAX),
            urgency: Urgency::DEFAULT,
            priority: None,
            flags: Flags::NONE,
            event_count: 0,
            times: QueueTimes::default(),
            place: PlaceKind::Alone,
            array: ArrayId(JobId(0)),
            index: 0,
            cc: 0,
            request: None,
            invocation: None,
            attempt: None,
            extra: None,
        }
    }
}

impl JobRecord {
    /// Builds the record of a job from its whole eventlog.
    pub fn replay(eventlog: &[u8]) -> Result<Self, BadEvent> {
        let mut record = Self::default();
        for event in parse_eventlog(eventlog) {
            record.apply(&event?);
        }
        Ok(record)
    }

    /// Applies the job's next event. An inactive job only counts it.
    pub fn apply(&mut self, event: &JobEvent) -> Transition {
        let from = self.state;
        self.event_count = self.event_count.saturating_add(1);
        if from != State::Inactive {
            self.record(event);
            if let Some(state) = self.next_state(&event.event) {
                self.enter(state, event.timestamp);
            }
        }
        Transition { from, to: self.state }
    }

    /// Adds a fact that the eventlog does not hold. Call it after the event that it belongs to, or after all events.
    pub fn learn(&mut self, detail: Detail) {
        match (detail, &mut self.attempt) {
            (Detail::Submission(demand, summary, invocation), _) => {
                self.request = Some(RequestParts { demand, summary });
                self.invocation = Some(invocation);
            }
            (Detail::Jobspec(demand, summary), _) => self.request = Some(RequestParts { demand, summary }),
            (Detail::Resources(resources), Some(attempt)) => attempt.set_resources(resources),
            (Detail::Usage(usage), Some(attempt)) => attempt.usage = Some(usage),
            _ => {}
        }
    }

    /// Replaces the annotations. A scheduler changes them without an event (RFC 27).
    pub fn set_annotations(&mut self, annotations: Arc<Object>) {
        self.extra_mut().annotations = Some(annotations);
    }

    fn record(&mut self, JobEvent { timestamp, event }: &JobEvent) {
        match event {
            &Event::Submit {
                userid,
                urgency,
                flags,
                ref membership,
            } => {
                self.userid = userid;
                self.urgency = urgency;
                self.flags = flags;
                self.times.submit = *timestamp;
                if let Some(element) = membership.as_ref().and_then(|membership| membership.element) {
                    self.place = element.cc.map_or(PlaceKind::Element, |_| PlaceKind::Copy);
                    self.array = element.array;
                    self.index = element.index;
                    self.cc = element.cc.unwrap_or(0);
                }
            }
            Event::JobspecUpdate(updates) => {
                self.extra_mut()
                    .jobspec_updates
                    .get_or_insert_default()
                    .extend(Object::clone(updates));
            }
            Event::SetFlags(names) => {
                for flag in names.iter().filter_map(|name| Flags::named(name)) {
                    self.flags |= flag;
                }
            }
            Event::DependencyAdd(description) => {
                let index = self.event_count;
                self.extra_mut().dependencies.insert(description.clone(), index);
            }
            Event::DependencyRemove(description) => {
                self.extra_mut().dependencies.remove(description);
            }
            &Event::Priority(priority) => self.priority = Some(priority),
            &Event::Urgency { urgency, .. } => self.urgency = urgency,
            Event::Alloc { annotations } => {
                self.attempt.get_or_insert_with(|| {
                    Box::new(Attempt {
                        t_run: *timestamp,
                        ..Attempt::default()
                    })
                });
                match annotations {
                    Some(annotations) => self.set_annotations(annotations.clone()),
                    None => self.drop_scheduler_annotations(),
                }
            }
            Event::Exception(exception) if exception.requeue.is_none() => {
                let worst = self
                    .extra_mut()
                    .worst_exception
                    .get_or_insert_with(|| exception.clone());
                if exception.severity < worst.severity {
                    *worst = exception.clone();
                }
            }
            Event::Memo(memo) => {
                let update = Object::from_iter([(MEMOS.to_owned(), Object::clone(memo).into())]);
                object::merge(
                    Arc::make_mut(self.extra_mut().annotations.get_or_insert_default()),
                    &update,
                );
            }
            _ => {
                if let Some(attempt) = &mut self.attempt {
                    attempt.apply(*timestamp, event);
                }
            }
        }
    }

    /// The state diagram of RFC 21, with two more edges: `requeue` leads from RUN to CLEANUP as `finish` does, and the
    /// `free` after it leads back to PRIORITY, unless a fatal exception has come in between.
    fn next_state(&self, event: &Event) -> Option<State> {
        match (self.state, event) {
            (State::New, Event::Validate) => Some(State::Depend),
            (State::Depend, Event::Depend) => Some(State::Priority),
            (State::Priority, Event::Priority(_)) => Some(State::Sched),
            (State::Sched, Event::Urgency { .. } | Event::JobspecUpdate(_) | Event::FluxRestart) => {
                Some(State::Priority)
            }
            (State::Sched, Event::Alloc { .. }) => Some(State::Run),
            (State::Run, Event::Finish(_) | Event::Requeue(_)) => Some(State::Cleanup),
            (State::Cleanup, Event::Free) if self.will_run_again() => Some(State::Priority),
            (State::Cleanup, Event::Clean) => Some(State::Inactive),
            (State::Cleanup, _) => None,
            (_, Event::Exception(exception)) if exception.is_fatal() => Some(State::Cleanup),
            _ => None,
        }
    }

    fn enter(&mut self, state: State, time: Timestamp) {
        let keep_first = |first: &mut Timestamp| {
            if *first == Timestamp::ZERO {
                *first = time;
            }
        };
        match state {
            State::New | State::Run => {}
            State::Depend => keep_first(&mut self.times.depend),
            State::Priority if self.state == State::Cleanup => self.archive_attempt(),
            State::Priority => keep_first(&mut self.times.priority),
            State::Sched => keep_first(&mut self.times.sched),
            State::Cleanup => {
                self.end_times_mut().cleanup = Some(time);
                if self.attempt.is_none() {
                    self.drop_scheduler_annotations();
                }
            }
            State::Inactive => self.end_times_mut().inactive = Some(time),
        }
        self.state = state;
    }

    /// Moves the attempt that has ended to `past_attempts`, and clears its traces, so that the job is like any other
    /// pending one.
    fn archive_attempt(&mut self) {
        let Some(attempt) = self.attempt.take() else { return };
        let Attempt {
            t_run,
            has_started,
            requeue: Some(requeue),
            end,
            ..
        } = *attempt
        else {
            return;
        };
        let extra = self.extra_mut();
        let t_end = end.cleanup.unwrap_or(t_run);
        extra.past_attempts.push(PastAttempt {
            t_run,
            t_end,
            has_started,
            requeue,
        });
        extra.worst_exception = None;
        // If the attempt ran a nested instance, its `uri` memo is now out of date. The next attempt posts its own.
        if let Some(annotations) = &mut extra.annotations
            && annotations.get(MEMOS).is_some_and(|memos| memos.get("uri").is_some())
        {
            let update = Object::from_iter([(MEMOS.to_owned(), serde_json::json!({"uri": null}))]);
            object::merge(Arc::make_mut(annotations), &update);
        }
        self.drop_scheduler_annotations();
    }

    fn drop_scheduler_annotations(&mut self) {
        if let Some(annotations) = self.extra.as_mut().and_then(|extra| extra.annotations.as_mut()) {
            Arc::make_mut(annotations).retain(|key, _| key == MEMOS);
        }
    }

    fn end_times_mut(&mut self) -> &mut EndTimes {
        match &mut self.attempt {
            Some(attempt) => &mut attempt.end,
            None => &mut self.extra.get_or_insert_default().end,
        }
    }

    fn end_time(&self, time: fn(EndTimes) -> Option<Timestamp>) -> Option<Timestamp> {
        let of_attempt = self.attempt().and_then(|attempt| time(attempt.end));
        of_attempt.or_else(|| time(self.extra.as_ref()?.end))
    }

    fn extra_mut(&mut self) -> &mut Extra {
        self.extra.get_or_insert_default()
    }
}

impl JobRecord {
    /// The job's state.
    #[inline]
    pub fn state(&self) -> State {
        self.state
    }

    /// Who submitted it.
    #[inline]
    pub fn userid(&self) -> UserId {
        self.userid
    }

    /// Its present urgency.
    #[inline]
    pub fn urgency(&self) -> Urgency {
        self.urgency
    }

    /// The priority of its last `priority` event.
    #[inline]
    pub fn priority(&self) -> Option<Priority> {
        self.priority
    }

    /// Its flags.
    #[inline]
    pub fn flags(&self) -> Flags {
        self.flags
    }

    /// How many events it has had.
    #[inline]
    pub fn event_count(&self) -> u32 {
        self.event_count
    }

    /// When it was submitted and entered the pending states.
    #[inline]
    pub fn times(&self) -> QueueTimes {
        self.times
    }

    /// When it entered CLEANUP, if it is there or inactive.
    pub fn t_cleanup(&self) -> Option<Timestamp> {
        self.end_time(|end| end.cleanup)
    }

    /// When it became inactive.
    pub fn t_inactive(&self) -> Option<Timestamp> {
        self.end_time(|end| end.inactive)
    }

    /// Its place, if it was submitted as part of an array. It keeps that after another job has replaced it.
    #[inline]
    pub fn element(&self) -> Option<Element> {
        (self.place != PlaceKind::Alone).then(|| Element {
            array: self.array,
            index: self.index,
            cc: (self.place == PlaceKind::Copy).then_some(self.cc),
        })
    }

    /// Its command and input, once a [`Detail::Submission`] has given them.
    pub fn invocation(&self) -> Option<&Invocation> {
        self.invocation.as_deref()
    }

    /// Its request, once a [`Detail`] has given it.
    #[inline]
    pub fn request(&self) -> Option<&RequestParts> {
        self.request.as_ref()
    }

    /// Its `jobspec-update` events merged into one, in which the latest value of each key wins.
    pub fn jobspec_updates(&self) -> Option<&Object> {
        self.extra.as_ref()?.jobspec_updates.as_ref()
    }

    /// Its annotations, among them its memos, if it has any.
    pub fn annotations(&self) -> Option<&Arc<Object>> {
        self.extra
            .as_ref()?
            .annotations
            .as_ref()
            .filter(|annotations| !annotations.is_empty())
    }

    /// Whether a dependency is unmet.
    pub fn has_dependencies(&self) -> bool {
        self.extra.as_ref().is_some_and(|extra| !extra.dependencies.is_empty())
    }

    /// The descriptions of its unmet dependencies, in the order in which they were added.
    pub fn dependencies(&self) -> Vec<&Arc<str>> {
        let mut unmet: Vec<_> = self.extra.iter().flat_map(|extra| &extra.dependencies).collect();
        unmet.sort_unstable_by_key(|&(_, index)| index);
        unmet.into_iter().map(|(description, _)| description).collect()
    }

    /// The first of the most severe exceptions since the job last entered the queue.
    pub fn worst_exception(&self) -> Option<&Arc<Exception>> {
        self.extra.as_ref()?.worst_exception.as_ref()
    }

    /// Its first fatal exception.
    pub fn fatal_exception(&self) -> Option<&Arc<Exception>> {
        self.worst_exception().filter(|exception| exception.is_fatal())
    }

    /// How it ended, as far as that is known. The attempts that were requeued do not count.
    pub fn outcome(&self) -> Outcome {
        let status = self.attempt().and_then(|attempt| attempt.status);
        Outcome {
            status,
            exception: self.fatal_exception().cloned(),
        }
    }

    /// Its present or last attempt. A job that waits has none, and neither has one that ended while it waited.
    #[inline]
    pub fn attempt(&self) -> Option<&Attempt> {
        self.attempt.as_deref()
    }

    /// The attempts after which it went back to the queue, from the first.
    pub fn past_attempts(&self) -> &[PastAttempt] {
        self.extra.as_ref().map_or(&[], |extra| &extra.past_attempts)
    }

    /// The number of its present attempt, or of the next one if it waits.
    pub fn attempt_number(&self) -> AttemptNumber {
        u16::try_from(self.past_attempts().len()).map_or(AttemptNumber::MAX, AttemptNumber)
    }

    /// How many times it has been given resources.
    pub fn attempt_count(&self) -> usize {
        self.past_attempts().len() + usize::from(self.attempt.is_some())
    }

    /// The measured usage of its last attempt. For a job that waits to run again, that is the attempt before.
    pub fn usage(&self) -> Option<Usage> {
        match self.attempt() {
            Some(attempt) => attempt.usage,
            None => self.past_attempts().last()?.requeue.usage,
        }
    }

    /// The R of its present or last attempt.
    pub fn resources(&self) -> Option<&Arc<ResourceSet>> {
        self.attempt()?.resources.as_ref()
    }

    /// Whether it has had an `alloc` event and no `free` event since.
    pub fn holds_resources(&self) -> bool {
        self.attempt().is_some_and(|attempt| !attempt.is_freed)
    }

    /// Whether any of its attempts has had a `start` event.
    pub fn has_ever_started(&self) -> bool {
        self.attempt().is_some_and(|attempt| attempt.has_started)
            || self.past_attempts().iter().any(|past| past.has_started)
    }

    /// Whether its attempt has ended with `requeue`, and nothing has ended the job since.
    pub fn will_run_again(&self) -> bool {
        self.attempt().is_some_and(|attempt| attempt.requeue.is_some()) && self.fatal_exception().is_none()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::WaitStatus;

    #[test]
    fn an_ordinary_job_has_no_extra_fields() {
        let mut record = JobRecord::default();
        let events = [
            Event::Validate,
            Event::Depend,
            Event::Priority(Urgency::DEFAULT.into()),
            Event::Alloc { annotations: None },
            Event::Start,
            Event::Finish(WaitStatus::SUCCESS),
            Event::Free,
            Event::Clean,
        ];
        for (timestamp, event) in (1..).map(Timestamp::from_secs).zip(events) {
            record.apply(&JobEvent { timestamp, event });
        }
        assert_eq!(
            [record.t_cleanup(), record.t_inactive()],
            [6, 8].map(|seconds| Some(Timestamp::from_secs(seconds)))
        );
        assert_eq!(record.extra, None);
    }
}

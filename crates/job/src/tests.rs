// SPDX-License-Identifier: MPL-2.0
//! Tests of how events change a [`JobRecord`], on made-up eventlogs.

use std::sync::Arc;

use ferroflux_format::{Timestamp, UserId};

use super::*;

const ALLOC: Event = Event::Alloc { annotations: None };
const PRIORITY: Event = Event::Priority(Priority(16));

/// The first letters of the states that a job passes through, and its record at the end.
fn path(events: Vec<Event>) -> (String, JobRecord) {
    let submit = Event::Submit {
        userid: UserId(7),
        urgency: Urgency::DEFAULT,
        flags: Flags::NONE,
        membership: None,
    };
    let (mut states, mut job) = (String::new(), JobRecord::default());
    for event in [submit, Event::Validate, Event::Depend, PRIORITY]
        .into_iter()
        .chain(events)
    {
        let transition = job.apply(&JobEvent {
            timestamp: Timestamp::default(),
            event,
        });
        states.extend(transition.entered().map(State::abbreviation));
    }
    (states, job)
}

fn exception(kind: &str, severity: Severity) -> Event {
    Event::Exception(Arc::new(Exception {
        severity,
        ..Exception::fatal(kind, "")
    }))
}

fn requeue() -> Event {
    Event::Requeue(serde_json::from_str(r#"{"attempt":0,"cause":"failure","status":256}"#).unwrap())
}

#[test]
fn a_job_that_completes_passes_through_every_state() {
    let (states, job) = path(vec![
        ALLOC,
        Event::Start,
        exception("note", Severity::LEAST),
        Event::Finish(WaitStatus::SUCCESS),
        Event::Release {
            ranks: Released::All,
            is_final: true,
        },
        Event::Free,
        Event::Clean,
    ]);
    assert_eq!(states, "DPSRCI");
    assert_eq!(
        (job.outcome().result(), job.event_count(), job.userid()),
        (JobResult::Completed, 11, UserId(7))
    );
    assert!(job.has_ever_started() && !job.holds_resources());
}

#[test]
fn a_new_urgency_asks_for_a_new_priority() {
    let urgency = Event::Urgency {
        urgency: Urgency::HOLD,
        userid: UserId(7),
    };
    let (states, job) = path(vec![urgency, Event::Priority(Priority::HELD), Event::FluxRestart]);
    assert_eq!((states.as_str(), job.priority()), ("DPSPSP", Some(Priority::HELD)));
}

#[test]
fn the_first_fatal_exception_decides_the_result() {
    let events = vec![
        exception("timeout", Severity::FATAL),
        exception("cancel", Severity::FATAL),
        Event::Clean,
    ];
    let (states, job) = path(events);
    assert_eq!((states.as_str(), job.outcome().result()), ("DPSCI", JobResult::Timeout));
}

#[test]
fn only_the_last_attempt_decides_the_result() {
    let finish = Event::Finish(WaitStatus::SUCCESS);
    let (states, job) = path(vec![
        ALLOC,
        requeue(),
        Event::Free,
        PRIORITY,
        ALLOC,
        finish,
        Event::Free,
        Event::Clean,
    ]);
    assert_eq!(
        (states.as_str(), job.outcome().result(), job.attempt_count()),
        ("DPSRCPSRCI", JobResult::Completed, 2)
    );
}

#[test]
fn a_cancel_after_a_requeue_ends_the_job() {
    let (states, job) = path(vec![
        ALLOC,
        requeue(),
        exception("cancel", Severity::FATAL),
        Event::Free,
        Event::Clean,
    ]);
    assert_eq!(
        (states.as_str(), job.outcome().result(), job.attempt_count()),
        ("DPSRCI", JobResult::Canceled, 1)
    );
}

#[test]
fn a_requeued_job_keeps_its_memos_but_not_its_address() {
    let memo = Event::Memo(serde_json::from_str(r#"{"uri":"local:///gone","step":3}"#).unwrap());
    let (_, job) = path(vec![ALLOC, memo, requeue(), Event::Free]);
    assert_eq!(
        serde_json::to_string(&job.annotations()).unwrap(),
        r#"{"user":{"step":3}}"#
    );
}

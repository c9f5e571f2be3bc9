// SPDX-License-Identifier: MPL-2.0
//! An instance that has an end.

use ferroflux_service::testkit::Request;
use ferroflux_wire::proto::broker::TIME_LIMIT;
use ferroflux_wire::proto::job_manager::{Drain, WaitOutcomes};
use ferroflux_wire::proto::resource::Journal;

use super::*;

const TOO_LONG: &str = "limit exceeds the instance's time left";

fn lasting(id: u64, seconds: u64) -> NewJob {
    job(id, json!({"duration": seconds}))
}

/// A job manager whose instance has `seconds` left, and its request for the resource service's journal.
pub(super) fn ending_in(seconds: u64, setup: Setup) -> (Rig, Request<Journal>) {
    let attributes = std::sync::Arc::new([(TIME_LIMIT.to_owned(), "1h".to_owned())].into());
    let mut rig = Rig::with_setup(Setup { attributes, ..setup }).ignoring_protocols();
    rig.ignore("sched.expiration");
    rig.ignore("runner.expiration");
    rig.connect(json!({"mode": "unlimited"}));
    let journal = rig.take_request::<Journal>();
    let mut inventory = resources("0");
    inventory["execution"]["expiration"] = json!(rig.now + Duration::from_secs(seconds));
    let event = |name: &str| json!({"timestamp": 1, "name": name, "context": {"expiration": 2}});
    // The first three events are those of an earlier run.
    let names = [
        "restart",
        "resource-define",
        "resource-update",
        "restart",
        "resource-define",
    ];
    for response in [
        json!({"events": names.map(event), "R": inventory}),
        json!({"events": []}),
    ] {
        rig.respond(&journal, Ok(from_value(response).unwrap()));
    }
    (rig, journal)
}

fn move_end(rig: &mut Rig, journal: &Request<Journal>, end: Timestamp) {
    let event = json!({"timestamp": 1, "name": "resource-update", "context": {"expiration": end}});
    rig.respond(journal, Ok(from_value(json!({"events": [event]})).unwrap()));
}

#[test]
fn a_job_is_kept_while_its_limit_does_not_fit() {
    let (mut rig, journal) = ending_in(100, setup(""));
    rig.submit([lasting(1, 101), lasting(2, 60), plain(3)]);
    assert_eq!([1, 2, 3].map(|id| rig.hold(id)), [TOO_LONG, "", ""]);
    rig.pass(41);
    assert_eq!([1, 2, 3].map(|id| rig.hold(id)), [TOO_LONG, TOO_LONG, ""]);
    // This grant has crossed the withdrawal of the request.
    rig.grant(2, "0");
    assert_eq!(rig.states([2]), "S");

    let later = rig.now + Duration::from_secs(500);
    move_end(&mut rig, &journal, later);
    rig.complete(1);
    assert_eq!(rig.states([1]), "I");
}

#[test]
fn no_job_is_kept_without_a_statedir() {
    let without = Setup {
        statedir: None,
        ..setup("")
    };
    let (mut rig, _journal) = ending_in(100, without);
    rig.submit([lasting(1, 101)]);
    rig.complete(1);
    assert_eq!(rig.states([1]), "I");
}

#[test]
fn waits_fail_once_nothing_else_can_run() {
    let (mut rig, _journal) = ending_in(1000, setup(""));
    rig.submit([lasting(1, 2000), plain(2)]);
    rig.submit([dependent(3, &["afterok:1"])]);
    let drain = rig.send_as(CLIENT, Drain);
    let wait = rig.send_as(CLIENT, WaitOutcomes { ids: vec![JobId(3)] });
    rig.pass(20);
    assert!(rig.answers(drain).is_empty() && rig.answers(wait).is_empty());
    rig.complete(2);
    rig.pass(2);
    for tag in [drain, wait] {
        let error = rig.answers(tag).remove(0).unwrap_err();
        assert!(error.text.contains("1 job has a time limit longer"), "{error}");
    }
    assert_eq!(rig.states(1..=3), "SID");
}

#[test]
fn an_end_that_is_withdrawn_at_the_last_moment_kills_nothing_and_keeps_jobs_a_little_longer() {
    let (mut rig, journal) = ending_in(100, setup(""));
    let mut granted = resources("0");
    granted["execution"]["expiration"] = json!(rig.now + Duration::from_secs(100));
    rig.submit([plain(1), lasting(2, 600)]);
    rig.pass(97);
    move_end(&mut rig, &journal, Timestamp::ZERO);
    // The scheduler made this grant before it heard of that.
    rig.answer_alloc(json!({"id": 1, "type": 0, "R": granted}));
    assert_eq!(
        rig.record(1).attempt().unwrap().updated_expiration,
        Some(Timestamp::ZERO)
    );
    rig.pass(60);
    assert_eq!(rig.hold(2), TOO_LONG);
    rig.pass(70);
    assert_eq!(rig.hold(2), "");
}

#[test]
fn jobs_are_kept_if_a_withdrawal_leaves_a_later_end_but_not_after_an_extension() {
    let (mut rig, journal) = ending_in(100, setup(""));
    let [own_end, extended] = [9000, 5000].map(|seconds| rig.now + Duration::from_secs(seconds));
    rig.submit([lasting(1, 600)]);
    rig.pass(97);
    move_end(&mut rig, &journal, own_end);
    rig.pass(10);
    assert_eq!(rig.hold(1), TOO_LONG);
    move_end(&mut rig, &journal, extended);
    assert_eq!(rig.hold(1), "");
    rig.pass(200);
    rig.submit([lasting(2, 6000)]);
    assert_eq!(rig.hold(2), TOO_LONG);
}

#[test]
fn a_job_that_fails_after_the_end_is_requeued_for_the_next_start() {
    let (mut rig, journal) = ending_in(100, setup(""));
    rig.submit([1, 2].map(super::attempts::requeuing));
    rig.grant(1, "0");
    rig.grant(2, "1");
    rig.pass(97);
    move_end(&mut rig, &journal, Timestamp::ZERO);
    rig.finish(1, 256);
    rig.pass(20);
    rig.finish(2, 256);
    assert_eq!(
        (rig.states(1..=2), rig.hold(2)),
        ("IS".into(), "instance shutting down".into())
    );
}

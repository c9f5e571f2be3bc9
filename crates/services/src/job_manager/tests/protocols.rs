// SPDX-License-Identifier: MPL-2.0
//! The allocation protocol (RFC 27) and the execution protocol (RFC 32), as an outside program sees them.

use ferroflux_wire::proto::job_manager::{QueueStart, SetUrgency};

use super::*;

fn urgency(id: u64, urgency: i64) -> SetUrgency {
    SetUrgency {
        id: JobId(id),
        urgency: urgency.try_into().unwrap(),
    }
}

#[test]
fn a_job_passes_through_both_protocols() {
    let mut rig = Rig::new("");
    rig.submit([job(1, json!({"duration": 0, "cwd": "/work"}))]);
    let alloc: Json = rig.next_sent().unwrap().body().unwrap();
    assert_eq!((&alloc["priority"], &alloc["userid"]), (&json!(16), &json!(1000)));
    assert_eq!(alloc["jobspec"]["attributes"]["system"]["cwd"], "/work");

    rig.answer_alloc(json!({"id": 1, "type": 1, "annotations": {"sched": {"t_estimate": 5, "pool": "a"}}}));
    rig.kvs
        .values
        .insert(JobId(1).kvs_key("R"), resources("3").to_string().into());
    rig.answer_alloc(json!({"id": 1, "type": 0, "annotations": {"sched": {"t_estimate": null}}}));
    let start = rig.next_sent().unwrap();
    assert_eq!(start.topic, "runner.start");
    assert_eq!(start.body::<Start>().unwrap().resources.to_string(), "rank3/core0");

    rig.finish(1, 0);
    assert_eq!(rig.take_sent(), ["sched.free 1"]);
    assert_eq!(
        rig.events(1),
        "submit validate depend priority alloc start finish release free clean"
    );
    let eventlog = String::from_utf8(rig.kvs.values[&JobId(1).kvs_key("eventlog")].clone()).unwrap();
    assert!(
        eventlog.contains(r#""context":{"annotations":{"sched":{"pool":"a"}}}"#),
        "{eventlog}"
    );
}

#[test]
fn a_scheduler_with_a_limit_always_has_the_most_urgent_requests() {
    let mut rig = Rig::bare("");
    rig.submit((1..=4).map(plain));
    rig.connect(json!({"mode": "limited", "limit": 2}));
    assert_eq!(rig.take_sent(), ["sched.alloc 1", "sched.alloc 2"]);
    rig.call(urgency(4, 20)).unwrap();
    rig.call(urgency(1, 17)).unwrap();
    assert_eq!(rig.take_sent(), ["sched.cancel 2", "sched.prioritize null"]);
    rig.answer_alloc(json!({"id": 2, "type": 3}));
    assert_eq!(rig.take_sent(), ["sched.alloc 4"]);
    rig.answer_alloc(json!({"id": 4, "type": 2, "note": "too big"}));
    assert_eq!(rig.take_sent(), ["sched.alloc 2"]);
    assert_eq!(
        rig.record(4).outcome().to_string(),
        "Fatal exception type=alloc too big"
    );
}

#[test]
fn resources_that_cross_a_withdrawal_go_straight_back() {
    let mut rig = Rig::new("");
    rig.submit((1..=2).map(plain));
    rig.take_sent();
    rig.call(cancel(1)).unwrap();
    rig.call(from_value::<QueueStart>(json!({"start": false})).unwrap())
        .unwrap();
    assert_eq!(
        (rig.take_sent(), rig.states(1..=2)),
        (vec!["sched.cancel 1".into(), "sched.cancel 2".into()], "CS".into())
    );
    rig.grant(1, "0");
    rig.grant(2, "1");
    assert_eq!(
        (rig.take_sent(), rig.states(1..=2)),
        (vec!["sched.free 1".into(), "sched.free 2".into()], "IS".into())
    );
}

#[test]
fn the_next_scheduler_hears_what_is_held_and_what_is_wanted() {
    let mut rig = Rig::new("");
    rig.submit((1..=2).map(plain));
    rig.grant(1, "0-3");
    rig.take_sent();
    rig.progress(1, "release", json!({"ranks": "1-2", "final": false}));
    let free: Json = rig.next_sent().unwrap().body().unwrap();
    assert_eq!(
        (&free["final"], &free["R"]["execution"]["R_lite"][0]["rank"]),
        (&json!(false), &json!("1-2"))
    );

    rig.respond_keyed::<AllocWhole>(Err::<Json, _>(Errno::ENOSYS.into()));
    rig.submit([plain(3)]);
    assert!(rig.take_sent().is_empty());
    for _ in ["a new scheduler", "a new job manager"] {
        let held = rig.connect(json!({"mode": "unlimited"}));
        assert_eq!(
            (held.len(), &held[0]["id"], &held[0]["free"]),
            (1, &json!(1), &json!("1-2"))
        );
        assert_eq!(rig.take_sent(), ["sched.alloc 2", "sched.alloc 3", "runner.start 1"]);
        rig.crash();
    }
}

#[test]
fn a_reattached_job_logs_nothing_twice_and_hears_its_exception_again() {
    let mut rig = Rig::new("");
    rig.submit([plain(1)]);
    rig.grant(1, "0");
    rig.progress(1, "start", json!({}));
    rig.take_sent();
    rig.call(cancel(1)).unwrap();
    assert_eq!(rig.take_sent(), ["job-exception 1"]);
    assert!(
        rig.call(ExecHello {
            service: "other".into()
        })
        .is_err()
    );

    rig.crash();
    rig.connect(json!({"mode": "unlimited"}));
    assert!(rig.next_sent().unwrap().body::<Start>().unwrap().reattach);
    assert_eq!(rig.take_sent(), ["job-exception 1"]);
    rig.finish(1, 15);
    assert_eq!(rig.take_sent(), ["sched.free 1"]);
    assert_eq!(
        rig.events(1),
        "submit validate depend priority alloc start exception finish release free clean"
    );
}

#[test]
fn answers_that_make_no_sense_change_nothing() {
    let mut rig = Rig::new("");
    rig.submit([NewJob {
        urgency: Urgency::HOLD,
        ..plain(1)
    }]);
    for id in [1, 99] {
        rig.grant(id, "0");
        for kind in 1..=3 {
            rig.answer_alloc(json!({"id": id, "type": kind, "annotations": {"a": 1}}));
        }
        rig.finish(id, 0);
    }
    assert_eq!(
        (rig.events(1).as_str(), rig.take_sent().len()),
        ("submit validate depend priority", 0)
    );
    assert!(
        rig.call(from_value::<SchedReady>(json!({"mode": "limited"})).unwrap())
            .is_err()
    );
}

#[test]
fn what_an_outside_scheduler_gives_beyond_the_size_limits_goes_back() {
    let mut rig = Rig::new("policy.limits.job-size.max.nnodes = 1");
    rig.submit([plain(1), plain(2)]);
    rig.take_sent();
    rig.grant(1, "0-1");
    rig.grant(2, "2");
    assert_eq!(rig.take_sent(), ["sched.free 1", "runner.start 2"]);
    assert!(
        rig.record(1)
            .outcome()
            .to_string()
            .ends_with("the node count of 2 exceeds the policy limit of 1")
    );
}

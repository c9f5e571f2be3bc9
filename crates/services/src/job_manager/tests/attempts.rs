// SPDX-License-Identifier: MPL-2.0
//! Retries and requeues: which ends are followed by another attempt, and that a restart changes no decision.

use ferroflux_job::{JobResult, RequeueCause, Severity};
use ferroflux_service::Phase;
use ferroflux_wire::proto::job_manager::{JobException, RequeueJob, SetUrgency, Wait};
use ferroflux_wire::proto::resource::Journal;

use super::*;

const FAILED: i32 = 1 << 8;
const QUEUED: &str = "submit validate depend priority";

fn retrying(id: u64, retries: u16) -> NewJob {
    job(id, json!({"duration": 0, "retry": retries}))
}

pub(super) fn requeuing(id: u64) -> NewJob {
    job(id, json!({"duration": 0, "requeue": true}))
}

fn requeue(id: u64, hold: bool) -> RequeueJob {
    RequeueJob { id: JobId(id), hold }
}

impl Rig {
    fn run(&mut self, id: u64) {
        self.grant(id, "0");
        self.progress(id, "start", json!({}));
    }

    fn lose_node(&mut self, id: u64) {
        self.progress(
            id,
            "exception",
            json!({"type": "node-failure", "severity": 0, "cut": "node-lost"}),
        );
    }

    pub(super) fn causes(&self, id: u64) -> Vec<RequeueCause> {
        self.record(id)
            .past_attempts()
            .iter()
            .map(|past| past.requeue.cause)
            .collect()
    }

    fn has_key(&self, id: u64, key: &str) -> bool {
        self.kvs.get(JobId(id).kvs_key(key)).is_ok()
    }
}

#[test]
fn dependents_and_waiters_see_only_the_last_attempt() {
    let mut rig = Rig::new("").ignoring_protocols();
    rig.submit([
        NewJob {
            flags: Flags::WAITABLE,
            ..retrying(1, 2)
        },
        dependent(2, &["afterok:1"]),
    ]);
    let wait = rig.send_as(CLIENT, Wait { id: JobId(1) });
    rig.grant(1, "0");
    rig.finish(1, FAILED);
    assert_eq!((rig.states(1..=2), rig.answers(wait)), ("SD".into(), Vec::new()));
    rig.complete(1);
    assert_eq!(
        (rig.states(1..=2), &rig.answers(wait).remove(0).unwrap()["success"]),
        ("IS".into(), &json!(true))
    );
    assert_eq!(
        rig.events(1),
        format!("{QUEUED} alloc start requeue release free priority alloc start finish release free clean")
    );
}

#[test]
fn the_keys_of_an_attempt_move_before_the_next_one_asks_for_resources() {
    let mut rig = Rig::new("");
    rig.submit([retrying(1, 1)]);
    rig.grant(1, "0");
    rig.take_sent();
    for key in ["guest.output", "exec"] {
        rig.kvs.values.insert(JobId(1).kvs_key(key), b"{}".into());
    }
    rig.slow_disk();
    rig.finish(1, FAILED);
    assert_eq!(
        (rig.take_sent(), rig.hold(1)),
        (vec!["sched.free 1".into()], "being recorded".into())
    );
    rig.fast_disk();
    assert_eq!(rig.take_sent(), ["sched.alloc 1"]);
    let keys = ["R", "guest.output", "exec", "attempt.0.R", "attempt.0.guest.output"];
    assert_eq!(keys.map(|key| rig.has_key(1, key)), [false, false, false, true, true]);

    rig.grant(1, "1");
    let start: Start = rig.next_sent().unwrap().body().unwrap();
    assert_eq!((start.attempt.0, start.reattach, start.may_rerun), (1, false, true));
}

#[test]
fn a_retry_waits_for_its_delay_even_across_a_restart() {
    let mut rig = Rig::new("");
    rig.submit([job(1, json!({"duration": 0, "retry": 1, "retry-delay": 60}))]);
    rig.grant(1, "0");
    rig.finish(1, FAILED);
    rig.pass(30);
    rig.crash_and_connect();
    rig.pass(29);
    assert_eq!((rig.take_sent().len(), rig.hold(1)), (0, "retry delay".into()));
    rig.pass(1);
    assert_eq!(rig.take_sent(), ["sched.alloc 1"]);
}

#[test]
fn an_interrupted_attempt_stays_in_run_until_its_tasks_have_ended() {
    let mut rig = Rig::new("");
    rig.submit([plain(1)]);
    rig.run(1);
    rig.take_sent();
    rig.call(requeue(1, true)).unwrap();
    assert!(rig.take_event::<JobException>().severity == Severity::FATAL && rig.states([1]) == "R");

    // The execution service repeats the exception as a fatal one, and the tasks catch the signal and succeed.
    rig.crash_and_connect();
    assert_eq!(rig.take_sent(), ["runner.start 1", "job-exception 1"]);
    rig.progress(1, "exception", json!({"type": "requeue", "severity": 0}));
    rig.finish(1, 0);
    assert_eq!(
        rig.events(1),
        format!("{QUEUED} alloc start urgency exception requeue release free priority")
    );
    assert_eq!(
        (rig.take_sent(), rig.hold(1)),
        (vec!["sched.free 1".into()], "held".into())
    );
    assert!(rig.call(requeue(1, false)).unwrap_err().text.contains("not running"));
    rig.call(SetUrgency {
        id: JobId(1),
        urgency: Urgency::DEFAULT,
    })
    .unwrap();
    assert_eq!(rig.take_sent(), ["sched.alloc 1"]);
}

#[test]
fn a_cancel_at_any_point_wins() {
    let reports = [
        ("exception", json!({"type": "timeout", "severity": 0})),
        ("finish", json!({"status": FAILED})),
        ("release", json!({"ranks": "all", "final": true})),
    ];
    for before in 0..=reports.len() {
        let mut rig = Rig::new("").ignoring_protocols();
        rig.submit([retrying(1, 5)]);
        rig.run(1);
        for (kind, data) in &reports[..before] {
            rig.progress(1, kind, data.clone());
        }
        rig.call(cancel(1)).unwrap();
        for (kind, data) in &reports[before..] {
            rig.progress(1, kind, data.clone());
        }
        rig.answer_alloc(json!({"id": 1, "type": 3}));
        let record = rig.record(1);
        assert_eq!(
            (record.state(), record.outcome().result()),
            (State::Inactive, JobResult::Canceled),
            "{before}"
        );
        assert_eq!(record.attempt_count(), 1);
    }
}

#[test]
fn a_lost_node_requeues_only_a_job_that_allows_it_and_only_so_often() {
    let mut rig = Rig::new("job-manager.max-requeues = 2").ignoring_protocols();
    rig.submit([plain(1), requeuing(2), requeuing(3)]);
    for id in [1, 2, 2, 2] {
        rig.run(id);
        rig.lose_node(id);
        rig.finish(id, 9);
    }
    rig.run(3);
    rig.finish(3, FAILED);
    assert_eq!(rig.states(1..=3), "III");
    assert_eq!(
        [1, 2, 3].map(|id| rig.causes(id)),
        [vec![], vec![RequeueCause::NodeLost; 2], vec![]]
    );
    assert_eq!(rig.record(2).outcome().exception.unwrap().kind, "node-failure");
}

#[test]
fn a_job_whose_tasks_may_still_run_does_not_run_again() {
    let mut rig = Rig::new("").ignoring_protocols();
    rig.submit([retrying(1, 3), retrying(2, 3)]);
    for id in [1, 2] {
        rig.run(id);
        if id == 1 {
            rig.lose_node(id);
        }
        rig.progress(id, "finish", json!({"status": 9, "no_rerun": "tasks-may-run"}));
        rig.progress(id, "release", json!({"ranks": "all", "final": true}));
        assert_eq!((rig.states([id]), rig.causes(id)), ("I".into(), Vec::new()));
        assert!(rig.record(id).outcome().to_string().contains("may still be running"));
    }
}

#[test]
fn a_user_cannot_pass_off_an_exception_as_a_requeue() {
    let mut rig = Rig::new("").ignoring_protocols();
    rig.submit([plain(1)]);
    rig.run(1);
    let raise = json!({"id": 1, "type": "x", "severity": 1, "requeue": "request"});
    rig.call(from_value::<Raise>(raise).unwrap()).unwrap();
    rig.finish(1, 0);
    assert!(rig.record(1).outcome().is_success());
}

#[test]
fn a_shutdown_requeues_a_job_only_if_there_will_be_a_next_start() {
    for (has_statedir, states) in [(true, "IS"), (false, "II")] {
        let setup = setup("");
        let mut rig = Rig::with_setup(Setup {
            statedir: setup.statedir.clone().filter(|_| has_statedir),
            ..setup
        });
        rig.connect(json!({"mode": "unlimited"}));
        rig.submit([plain(1), requeuing(2)]);
        rig.run(1);
        rig.run(2);
        rig.take_sent();
        rig.enter(Phase::Quiesce);
        rig.finish(1, 15);
        assert!(!rig.has_finished(Phase::Quiesce));
        rig.finish(2, 15);
        assert!(rig.has_finished(Phase::Quiesce) && !rig.take_sent().contains(&"sched.alloc 2".into()));
        rig.crash_and_connect();
        assert_eq!(
            (rig.states(1..=2).as_str(), rig.take_sent().len()),
            (states, usize::from(has_statedir))
        );
    }
}

#[test]
fn the_end_of_the_allocation_requeues_a_job_and_its_own_time_limit_does_not() {
    let until = |expiration: u64| {
        let mut resources = resources("0");
        resources["execution"]["expiration"] = expiration.into();
        resources
    };
    let mut rig = Rig::with_setup(Setup {
        enclosing_job: Some(JobId(9)),
        ..setup("")
    })
    .ignoring_protocols();
    rig.connect(json!({"mode": "unlimited"}));
    let journal = rig.take_request::<Journal>();
    let history = json!({"events": [{"timestamp": 1, "name": "resource-define"}], "R": until(2000)});
    for response in [history, json!({"events": []})] {
        rig.respond(&journal, Ok(from_value(response).unwrap()));
    }
    rig.submit([requeuing(1), requeuing(2)]);
    for (id, expiration) in [(1, 1500), (2, 2000)] {
        rig.answer_alloc(json!({"id": id, "type": 0, "R": until(expiration)}));
        rig.progress(id, "exception", json!({"type": "timeout", "severity": 0}));
        rig.finish(id, 14);
    }
    assert_eq!(
        (rig.states(1..=2), rig.causes(2)),
        ("IS".into(), vec![RequeueCause::Shutdown])
    );
    assert_eq!(rig.hold(2), "instance shutting down");
}

#[test]
fn a_limit_grows_once_for_each_attempt_whenever_the_job_manager_crashes() {
    for is_committed in [false, true] {
        let mut rig = Rig::new("").ignoring_protocols();
        let time_out = |rig: &mut Rig| rig.progress(1, "exception", json!({"type": "timeout", "severity": 0}));
        rig.submit([job(1, json!({"duration": 10, "retry": 1, "retry-grow": "time=3"}))]);
        rig.run(1);
        if !is_committed {
            rig.slow_disk();
        }
        time_out(&mut rig);
        rig.crash_and_connect();
        // The execution service repeats why it has stopped the tasks.
        time_out(&mut rig);
        rig.finish(1, FAILED);
        assert_eq!(rig.states([1]), "S");
        assert_eq!(rig.events(1).matches("jobspec-update").count(), 1);
        rig.crash_and_connect();
        assert_eq!(
            rig.service().jobs[JobId(1)].demand().duration,
            Some(Duration::from_secs(30))
        );
    }
}

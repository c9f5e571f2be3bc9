// SPDX-License-Identifier: MPL-2.0
//! An acknowledged change is durable: slow and full disks, crashes, and the ledger.

use ferroflux_job::attempt_key;
use ferroflux_jobspec::Dependency;
use ferroflux_wire::proto::ingest::Ticket;
use ferroflux_wire::proto::job_manager::RequeueJob;
use ferroflux_wire::proto::job_manager::{
    GetInfo, GetReceipt, Purge, QueueStart, QueueStatus, RaiseAll, Receipt, Wait,
};
use ferroflux_wire::proto::kvs::ApplyFromReserve;
use proptest::prelude::*;

use super::*;

#[test]
fn nothing_is_told_before_it_is_committed() {
    let mut rig = Rig::new("");
    rig.slow_disk();
    let request = SubmitJobs {
        jobs: vec![plain(1)],
        ..Default::default()
    };
    let tag = rig.send_as(CLIENT, request);
    assert!(rig.answers(tag).is_empty() && rig.take_sent().is_empty());
    rig.sync();
    assert_eq!(
        (rig.answers(tag).len(), rig.take_sent()),
        (1, vec!["sched.alloc 1".into()])
    );
    rig.grant(1, "0");
    assert!(rig.take_sent().is_empty());
    rig.sync();
    assert_eq!(rig.take_sent(), ["runner.start 1"]);
}

#[test]
fn a_full_disk_refuses_new_jobs_and_loses_no_event() {
    let mut rig = Rig::new("").ignoring_protocols();
    rig.submit([plain(1)]);
    rig.grant(1, "0");
    rig.kvs.is_full = true;
    let jobs = vec![
        dependent(2, &["string:a?type=out", "afterok:1"]),
        dependent(3, &["string:a", "singleton"]),
    ];
    for jobs in [jobs, vec![plain(4)]] {
        assert_eq!(
            rig.call(SubmitJobs {
                jobs,
                ..Default::default()
            })
            .unwrap_err()
            .errno,
            Errno::ENOSPC
        );
    }
    rig.finish(1, 0);
    rig.pass(5);
    assert_eq!(rig.states([1]), "R");

    rig.kvs.is_full = false;
    rig.pass(1);
    rig.submit([dependent(5, &["string:a", "singleton"])]);
    assert_eq!(rig.states(1..=5), "INNNS");
    rig.crash();
    assert_eq!(rig.service().stats()["active_jobs"], 1);
}

#[test]
fn a_receipt_tells_exactly_which_jobs_a_batch_made_or_that_it_cannot() {
    let ticket = |id| Ticket(Timestamp::from_secs(id), 7);
    let batch = |id| SubmitJobs {
        jobs: vec![plain(id), dependent(id + 1, &["afterok:9999"])],
        tickets: vec![(
            OWNER,
            ticket(id),
            Receipt {
                ids: vec![None, Some(JobId(id)), Some(JobId(id + 1))],
            },
        )],
    };
    let ask = |rig: &mut Rig, id| {
        rig.call(GetReceipt { ticket: ticket(id) })
            .map(|receipt| receipt["ids"].clone())
    };
    let mut rig = Rig::new("").ignoring_protocols();
    rig.call(batch(10)).unwrap();
    rig.slow_disk();
    rig.send_as(CLIENT, batch(20));
    rig.crash();
    assert_eq!(
        (ask(&mut rig, 10), ask(&mut rig, 20)),
        (Ok(json!([null, 10, null])), Ok(json!([])))
    );

    // The batch that was asked about arrives late, and another meets a full disk.
    rig.call(batch(20)).unwrap();
    rig.kvs.is_full = true;
    rig.call(batch(30)).unwrap_err();
    rig.kvs.is_full = false;
    rig.pass(1);
    assert_eq!(
        (rig.states([10, 20, 30]).as_str(), ask(&mut rig, 30)),
        ("SNN", Ok(json!([])))
    );

    for number in 4..20 {
        rig.call(batch(number * 10)).unwrap();
    }
    rig.with(|manager, _| manager.ledger.invalidate());
    rig.submit([plain(500)]);
    rig.crash();
    assert_eq!(ask(&mut rig, 190), Ok(json!([null, 190, null])));
    assert_eq!(ask(&mut rig, 10).unwrap_err().errno, Errno::ERANGE);
}

#[test]
fn dependencies_survive_a_restart() {
    let mut rig = Rig::new("").ignoring_protocols();
    rig.submit([
        dependent(1, &["string:a?type=out"]),
        dependent(2, &["afterok:1"]),
        dependent(3, &["string:a"]),
        dependent(4, &["singleton"]),
        job(
            5,
            json!({"duration": 0, "dependencies": [{"scheme": "begin-time", "value": "1060"}]}),
        ),
    ]);
    rig.crash();
    rig.connect(json!({"mode": "unlimited"}));
    rig.submit([dependent(6, &["string:a"])]);
    assert_eq!(rig.states(1..=6), "SDDDDD");
    rig.complete(1);
    assert_eq!(rig.states(1..=6), "ISSDDS");
    for id in [2, 3, 6] {
        rig.complete(id);
    }
    rig.pass(60);
    assert_eq!(rig.states(1..=6), "IIISSI");
}

#[test]
fn a_restart_finds_the_same_with_the_ledger_and_without() {
    for damage in [Some(&b""[..]), Some(b"nonsense\n"), None] {
        let mut rig = Rig::new("").ignoring_protocols();
        rig.submit((1..=4).map(plain));
        for id in [3, 1] {
            rig.now += Duration::from_secs(1);
            rig.complete(id);
        }
        match damage {
            Some(text) => rig.kvs.values.get_mut(ledger::KEY).unwrap().extend(text),
            None => _ = rig.kvs.values.remove(ledger::KEY),
        }
        rig.kvs.values.insert(JobId(4).kvs_key("eventlog"), b"torn".into());
        for _ in 0..2 {
            rig.crash();
            assert_eq!(rig.service().history.ids(), [JobId(3), JobId(1)]);
            assert_eq!(rig.service().jobs.select(|_| true), [JobId(2)]);
        }
        assert!(
            rig.log.iter().any(|line| line.contains("job.0000.0000.0000.0004")),
            "{:?}",
            rig.log
        );
    }
}

#[test]
fn a_long_history_is_packed_and_a_restart_finds_all_of_it() {
    let mut rig = Rig::new("").ignoring_protocols();
    rig.submit((1..=101).map(|id| NewJob {
        flags: if id % 9 == 0 { Flags::WAITABLE } else { Flags::NONE },
        ..plain(id)
    }));
    for id in (1..=100).map(|turn| turn * 37 % 101) {
        rig.now += Duration::from_millis(id);
        if id % 4 == 0 {
            rig.call(cancel(id)).unwrap();
            rig.answer_alloc(json!({"id": id, "type": 3}));
        } else {
            rig.grant(id, "0");
            rig.finish(id, (id as i32 % 3) << 8);
        }
    }
    let known = |rig: &Rig| {
        let JobManager { history, waiters, .. } = rig.service();
        let all = |(id, time)| json!([id, time, history.get(id), waiters.has_result(id)]);
        (
            history.oldest_first().map(all).collect::<Vec<_>>(),
            rig.service().jobs.select(|_| true),
        )
    };
    let before = known(&rig);
    let rows = ledger::rows(&rig.kvs.values[ledger::KEY])
        .filter(|row| matches!(row, Ok(ledger::Row::Done(..))))
        .count();
    assert!(
        before.0.len() == 100 && rows <= 27,
        "{} jobs, {rows} rows",
        before.0.len()
    );
    rig.crash();
    assert_eq!(known(&rig), before);
}

#[test]
fn purging_empties_the_store_but_ids_still_grow() {
    let mut rig = Rig::bare("");
    rig.submit((1..=3000).map(|id| NewJob {
        flags: if id <= 2 { Flags::WAITABLE } else { Flags::NONE },
        ..plain(id)
    }));
    let cancel_all = json!({"dry_run": false, "userid": OWNER, "states": 62, "type": "cancel", "severity": 0});
    rig.call(from_value::<RaiseAll>(cancel_all).unwrap()).unwrap();
    assert_eq!(rig.call(Wait { id: JobId::ANY }).unwrap()["id"], 1);
    rig.crash();
    assert_eq!(rig.call(Wait { id: JobId::ANY }).unwrap()["id"], 2);
    assert_eq!(rig.call(Wait { id: JobId::ANY }).unwrap_err().errno, Errno::ECHILD);

    let purge = Purge {
        age_limit: -1.0,
        num_limit: 0,
        batch: usize::MAX,
        force: true,
    };
    assert_eq!(rig.call(purge).unwrap()["count"], 3000);
    assert!(
        rig.kvs.values.values().map(Vec::len).sum::<usize>() < 200,
        "{:?}",
        rig.kvs.values.keys()
    );
    rig.crash();
    assert_eq!(rig.call(GetInfo).unwrap()["max_jobid"], 3000);
}

#[test]
fn the_configured_limits_purge_the_oldest_jobs() {
    let mut rig = Rig::new("[job-manager]\ninactive-num-limit = 2\ninactive-age-limit = '1h'").ignoring_protocols();
    rig.submit((1..=3).map(plain));
    for id in [2, 1, 3] {
        rig.complete(id);
    }
    for (seconds, states) in [(1, "III"), (2, "INI"), (3000, "INI"), (600, "NNN")] {
        rig.pass(seconds);
        assert_eq!(rig.states(1..=3), states);
    }
}

#[test]
fn the_switches_of_queues_are_kept_unless_asked_not_to_be() {
    for (config, expected) in [
        ("[queues.a]\n[queues.b]", [true, false]),
        (
            "[queues.a]\n[queues.b]\n[job-manager]\nstop-queues-on-restart = true",
            [false, false],
        ),
    ] {
        let mut rig = Rig::new(config).ignoring_protocols();
        for (name, nocheckpoint) in [("a", false), ("b", true)] {
            rig.call(QueueStart {
                name: Some(name.into()),
                all: false,
                start: true,
                reason: None,
                nocheckpoint,
            })
            .unwrap();
        }
        rig.crash();
        rig.connect(json!({"mode": "unlimited"}));
        let started = ["a", "b"].map(|name| {
            rig.call(QueueStatus {
                name: Some(name.into()),
            })
            .unwrap()["start"]
                == true
        });
        assert_eq!(started, expected);
    }
}

#[derive(Clone, Debug)]
enum Move {
    /// Submits a job with these dependencies and this many retries.
    Submit(&'static [&'static str], u16),
    Cancel(u64),
    Requeue(u64),
    /// The scheduler handles its oldest request, or the execution service sends its next report.
    Serve,
    Sync,
    FailOnce,
    Crash,
}

fn any_move() -> impl Strategy<Value = Move> {
    const DEPENDENCIES: &[&[&str]] = &[
        &[],
        &["singleton"],
        &["string:a?type=inout"],
        &["afterany:1", "string:a"],
    ];
    prop_oneof![
        3 => (proptest::sample::select(DEPENDENCIES), 0..3u16).prop_map(|(list, retries)| Move::Submit(list, retries)),
        1 => (1..8u64).prop_map(Move::Cancel),
        2 => (1..4u64).prop_map(Move::Requeue),
        12 => Just(Move::Serve),
        9 => Just(Move::Sync),
        1 => Just(Move::FailOnce),
        1 => Just(Move::Crash),
    ]
}

/// A scheduler with endless resources, and an execution service whose jobs fail unless their id is even.
#[derive(Default)]
struct Peers {
    started: BTreeSet<(u64, u64)>,
    reports: VecDeque<(u64, &'static str, Json)>,
}

impl Peers {
    /// Takes one step, and tells whether there was one to take.
    fn serve(&mut self, rig: &mut Rig) -> bool {
        if let Some((id, kind, data)) = self.reports.pop_front() {
            rig.progress(id, kind, data);
            return true;
        }
        let Some(request) = rig.next_sent() else { return false };
        let body: Json = request.body().unwrap();
        let (id, attempt) = (
            body["id"].as_u64().unwrap_or_default(),
            body["attempt"].as_u64().unwrap_or_default(),
        );
        match &*request.topic {
            "sched.alloc" => rig.grant(id, "0"),
            "runner.start" => {
                assert_eq!(
                    rig.record(id).attempt_count() as u64,
                    attempt + 1,
                    "job {id} is started too early"
                );
                assert!(
                    self.started.insert((id, attempt)) || body["reattach"] == true,
                    "job {id} was started twice"
                );
                self.reports.extend([
                    (id, "start", json!({})),
                    (id, "finish", json!({"status": (id % 2) << 8})),
                    (id, "release", json!({"ranks": "all", "final": true})),
                ]);
            }
            _ => {}
        }
        true
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 64,
        rng_seed: proptest::test_runner::RngSeed::Fixed(21),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn every_accepted_job_ends_once_whatever_happens(moves in proptest::collection::vec(any_move(), 0..160)) {
        let (mut rig, mut peers) = (Rig::new(""), Peers::default());
        rig.intercept(ApplyFromReserve::TOPIC);
        let (mut submissions, mut accepted) = (Vec::new(), Vec::new());
        for next in moves {
            rig.slow_disk();
            match next {
                Move::Submit(dependencies, retries) => {
                    let parsed: Vec<Dependency> = dependencies.iter().map(|text| text.parse().unwrap()).collect();
                    let system = json!({"duration": 0, "job": {"name": "a"}, "dependencies": parsed, "retry": retries});
                    let jobs = vec![job(submissions.len() as u64 + 1, system)];
                    submissions.push(rig.send_as(CLIENT, SubmitJobs { jobs, ..Default::default() }));
                }
                Move::Cancel(id) => _ = rig.send_as(CLIENT, cancel(id)),
                Move::Requeue(id) => _ = rig.send_as(CLIENT, RequeueJob { id: JobId(id), hold: false }),
                Move::Serve => _ = peers.serve(&mut rig),
                Move::Sync => rig.sync(),
                Move::FailOnce => {
                    rig.kvs.is_full = true;
                    rig.sync();
                    // A transaction that ends a canceled job asks for the reserve next, which is spent too.
                    if rig.has_request::<ApplyFromReserve>() {
                        rig.serve::<ApplyFromReserve>(|_| Err(Errno::ENOSPC.into()));
                    }
                    rig.kvs.is_full = false;
                    rig.pass(1);
                }
                Move::Crash => {
                    peers.reports.clear();
                    rig.crash();
                    rig.connect(json!({"mode": "limited", "limit": 2}));
                }
            }
            for (id, &tag) in (1..).zip(&submissions) {
                accepted.extend(rig.answers(tag).contains(&Ok(json!({"refused": []}))).then_some(id));
            }
        }
        rig.fast_disk();
        while peers.serve(&mut rig) {}
        rig.take_all(|message| matches!(message.kind, Kind::Response { .. }));
        prop_assert_eq!((rig.service().jobs.len(), rig.service().allocations.attempts()), (0, Vec::new()));
        for id in accepted {
            let (events, record) = (rig.events(id), rig.record(id));
            let count = |name| events.split(' ').filter(|event| *event == name).count();
            prop_assert!(events.ends_with("clean") && count("clean") == 1, "job {}: {}", id, events);
            prop_assert!(count("finish") <= 1 && count("start") <= count("alloc"), "job {}: {}", id, events);
            prop_assert_eq!([count("alloc"), count("free")], [record.attempt_count(); 2], "job {}: {}", id, events);
            for past in record.past_attempts() {
                prop_assert!(rig.kvs.get(JobId(id).kvs_key(&attempt_key(past.requeue.attempt, "R"))).is_ok());
            }
        }
    }
}

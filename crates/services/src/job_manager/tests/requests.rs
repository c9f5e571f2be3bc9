// SPDX-License-Identifier: MPL-2.0
//! Requests of clients that the commands cannot make, or cannot make as another user.

use ferroflux_wire::proto::job_manager::{
    CancelJournal, EventsJournal, QueueEnable, QueueStart, RaiseAll, RequeueJob, SetUrgency, Update, Wait, WaitOutcomes,
};
use ferroflux_wire::proto::sched::{Feasibility, SchedExpiration};
use ferroflux_wire::{Empty, Roles};

use super::*;

const GUEST: Cred = Cred {
    userid: UserId(2000),
    roles: Roles::USER,
};

fn of_guest(job: NewJob) -> NewJob {
    NewJob {
        userid: GUEST.userid,
        ..job
    }
}

fn raise_all(user: UserId) -> RaiseAll {
    from_value(json!({"dry_run": false, "userid": user, "states": 62, "type": "cancel", "severity": 0})).unwrap()
}

#[test]
fn a_guest_acts_only_on_their_own_jobs() {
    let mut rig = Rig::bare("");
    rig.submit([plain(1), of_guest(plain(2))]);
    rig.cred = GUEST;
    let urgency = |id, urgency| SetUrgency { id: JobId(id), urgency };
    for refusal in [
        rig.call(cancel(1)),
        rig.call(raise_all(UserId::UNKNOWN)),
        rig.call(urgency(1, Urgency::HOLD)),
        rig.call(urgency(2, Urgency::EXPEDITE)),
        rig.call(RequeueJob {
            id: JobId(1),
            hold: false,
        }),
        rig.call(WaitOutcomes { ids: vec![JobId(1)] }),
        rig.call(EventsJournal::default()),
    ] {
        assert_eq!(refusal.unwrap_err().errno, Errno::EPERM);
    }
    assert_eq!(rig.call(raise_all(GUEST.userid)).unwrap()["count"], 1);
    assert_eq!(rig.states(1..=2), "SI");
}

#[test]
fn only_the_owner_passes_a_limit_and_the_job_is_then_immutable() {
    let mut rig = Rig::bare("[policy.limits]\nduration = '1m'");
    rig.submit([of_guest(job(1, json!({"duration": 10})))]);
    let mut update = |cred, seconds: u32| {
        rig.cred = cred;
        let request: Update = from_value(json!({"id": 1, "updates": {"attributes.system.duration": seconds}})).unwrap();
        let tag = rig.send_as(CLIENT, request);
        if rig.has_request::<Feasibility>() {
            rig.serve::<Feasibility>(|_| Ok(Empty));
        }
        rig.answers(tag)
            .remove(0)
            .err()
            .map(|error| error.text)
            .unwrap_or_default()
    };
    assert_eq!(update(GUEST, 60), "");
    assert!(update(GUEST, 61).contains("exceeds the policy limit of 1m"));
    assert_eq!(update(Cred::owner(OWNER), 600), "");
    assert!(update(GUEST, 30).contains("immutable"));
}

#[test]
fn names_join_the_jobs_of_different_users_only_in_the_global_scope() {
    let mut rig = Rig::bare("");
    let refusals = rig.submit([
        dependent(1, &["string:dat?type=out&scope=global", "string:own?type=out"]),
        of_guest(dependent(2, &["string:dat?scope=global"])),
        of_guest(dependent(3, &["string:dat"])),
        of_guest(dependent(4, &["string:own?scope=global"])),
        of_guest(dependent(5, &["fluid:1?scope=global"])),
        of_guest(dependent(6, &["fluid:1"])),
        of_guest(dependent(7, &["string:dat?type=inout&scope=global"])),
    ]);
    assert_eq!(rig.states(1..=7), "SDSSDNN");
    assert!(
        refusals[0].contains("scope=global") && refusals[1].contains("only the instance owner"),
        "{refusals:?}"
    );
    rig.call(cancel(1)).unwrap();
    assert_eq!(rig.states(1..=5), "ISSSS");
}

#[test]
fn a_long_chain_fails_to_its_end_without_recursion() {
    const LENGTH: u64 = 10_000;
    let mut rig = Rig::bare("");
    let link = |id: u64| NewJob {
        id: JobId(id),
        dependencies: vec![format!("afterok:{}", id - 1).parse().unwrap()],
        ..plain(0)
    };
    rig.submit([plain(1)].into_iter().chain((2..=LENGTH).map(link)));
    rig.call(cancel(1)).unwrap();
    assert_eq!(rig.record(LENGTH).outcome().exception.unwrap().kind, "dependency");
    assert!(rig.service().jobs.len() == 0);
}

#[test]
fn no_more_callers_wait_than_there_are_waitable_jobs() {
    let mut rig = Rig::new("").ignoring_protocols();
    rig.submit((1..=2).map(|id| NewJob {
        flags: Flags::WAITABLE,
        ..plain(id)
    }));
    let [first, second, chosen] = [JobId::ANY, JobId::ANY, JobId(1)].map(|id| rig.send_as(CLIENT, Wait { id }));
    assert_eq!(rig.answers(second).remove(0).unwrap_err().errno, Errno::ECHILD);
    rig.complete(1);
    rig.grant(2, "0");
    rig.finish(2, 3 << 8);
    assert_eq!(
        rig.answers(chosen),
        [Ok(json!({"id": 1, "success": true, "errstr": ""}))]
    );
    assert_eq!(
        rig.answers(first),
        [Ok(
            json!({"id": 2, "success": false, "errstr": "task(s) exited with exit code 3"})
        )]
    );
}

#[test]
fn the_journal_gives_the_past_and_then_each_event_once() {
    let mut rig = Rig::new("").ignoring_protocols();
    rig.submit((1..=2).map(plain));
    rig.complete(1);
    let deny = Some([("depend".to_owned(), json!(1))].into());
    let request = EventsJournal {
        full: true,
        allow: None,
        deny,
    };
    let journal = rig.send_as(CLIENT, request);
    rig.grant(2, "0");
    rig.submit([plain(3)]);
    rig.send_as(CLIENT, CancelJournal { matchtag: journal.0 });
    let brief = |message: Json| {
        let names = message["events"]
            .as_array()
            .unwrap()
            .iter()
            .map(|event| event["name"].as_str().unwrap());
        let extras = ["jobspec", "R"].into_iter().filter(|key| message.get(key).is_some());
        format!(
            "{}: {}",
            message["id"],
            names.chain(extras).collect::<Vec<_>>().join(" ")
        )
    };
    let messages: Vec<_> = rig
        .answers(journal)
        .into_iter()
        .map(|it| it.map_or("end".to_owned(), brief))
        .collect();
    let first = "1: submit validate priority alloc start finish release free clean jobspec R";
    let live = ["2: alloc R", "3: submit jobspec", "3: validate", "3: priority", "end"];
    assert_eq!(
        messages,
        [&[first, "2: submit validate priority jobspec", "-1: "][..], &live].concat()
    );
}

#[test]
fn each_job_that_waits_in_the_job_manager_says_why() {
    let mut rig = Rig::bare("");
    rig.submit([
        plain(1),
        dependent(2, &["singleton", "string:a"]),
        NewJob {
            urgency: Urgency::HOLD,
            ..plain(3)
        },
    ]);
    rig.submit([dependent(4, &["singleton"])]);
    assert_eq!(
        [1, 3, 4].map(|id| rig.hold(id)),
        ["no scheduler is loaded", "held", "depends on singleton"]
    );
    rig.connect(json!({"mode": "limited", "limit": 1}));
    assert_eq!([1, 2].map(|id| rig.hold(id)), ["", "scheduler's queue is full"]);
    rig.call(from_value::<QueueStart>(json!({"start": false, "reason": "repairs"})).unwrap())
        .unwrap();
    assert_eq!([2, 3].map(|id| rig.hold(id)), ["queue stopped: repairs", "held"]);
    assert_eq!(rig.take_sent(), ["sched.alloc 1", "sched.cancel 1"]);
}

#[test]
fn a_guest_gets_more_attempts_only_where_a_new_job_would_be_taken() {
    let mut rig = Rig::new("[policy.limits]\nduration = '1m'").ignoring_protocols();
    rig.submit([1, 2].map(|id| of_guest(job(id, json!({"duration": 10})))));
    rig.grant(1, "0");
    rig.grant(2, "1");
    let requeue = |id| RequeueJob {
        id: JobId(id),
        hold: false,
    };
    let update = |id: u64, updates: Json| from_value::<Update>(json!({"id": id, "updates": updates})).unwrap();
    let enable =
        |enable: bool| from_value::<QueueEnable>(json!({"all": true, "enable": enable, "reason": "repairs"})).unwrap();

    // The owner has given one attempt more time than the queue allows. The guest may not repeat that at will.
    let extended = rig.send_as(CLIENT, update(1, json!({"attributes.system.duration": 600})));
    rig.serve::<SchedExpiration>(|_| Ok(Empty));
    rig.ignore("runner.expiration");
    rig.answers(extended).remove(0).unwrap();
    rig.cred = GUEST;
    assert!(
        rig.call(requeue(1))
            .unwrap_err()
            .text
            .contains("exceeds the policy limit")
    );

    rig.cred = Cred::owner(OWNER);
    rig.call(enable(false)).unwrap();
    rig.cred = GUEST;
    for refusal in [
        rig.call(requeue(2)),
        rig.call(update(2, json!({"attributes.system.retry": 9}))),
    ] {
        assert!(refusal.unwrap_err().text.contains("disabled: repairs"));
    }

    rig.cred = Cred::owner(OWNER);
    rig.call(requeue(1)).unwrap();
    rig.call(enable(true)).unwrap();
    rig.cred = GUEST;
    rig.call(update(2, json!({"attributes.system.retry": 9}))).unwrap();
    rig.call(requeue(2)).unwrap();
}

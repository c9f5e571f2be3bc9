// SPDX-License-Identifier: MPL-2.0
//! The limits on a guest's use of the services, and the answers that private mode hides.

use std::time::Duration;

use ferroflux_client::job::{Flags, Urgency};
use ferroflux_client::jobspec::{Jobspec, Slots};
use ferroflux_format::{JobId, Rank, Timestamp, UserId};
use ferroflux_wire::proto::ingest::{Accepted, Submit};
use ferroflux_wire::proto::kvs::{Apply, Key, Op};
use ferroflux_wire::{Cred, Errno, Error, Json, Message, Payload, Roles};
use serde_json::json;

use super::{GUEST, ask, request};
use crate::harness::Instance;

/// Submits a job as the owner does for another user, without a signature.
fn submit_for(instance: &Instance, user: UserId) -> Result<JobId, Error> {
    let envelope = ferroflux_sign::wrap(&Jobspec::from_command(["true"], Slots::default()).to_json(), user);
    let submit = Payload::of(Submit {
        envelope,
        urgency: Urgency::DEFAULT,
        flags: Flags::NONE,
    });
    let mut flux = instance.client();
    flux.send_message(&Message {
        cred: Cred::owner(user),
        ..request(user, Rank::LEADER, "job-ingest.submit", submit, 1)
    })?;
    flux.recv()?.into_result().map(|Accepted { id }| id)
}

fn call(instance: &Instance, topic: &str, payload: Json) -> Result<Message, Error> {
    ask(instance.client(), GUEST, topic, Payload::of(payload))
}

#[track_caller]
fn assert_fails<T: std::fmt::Debug>(result: Result<T, Error>, errno: Errno, cause: &str) {
    let error = result.unwrap_err();
    assert!(error.errno == errno && error.text.contains(cause), "{error:?}");
}

#[test]
fn a_guest_has_only_so_many_jobs_even_over_a_reload() {
    let instance = Instance::start("--conf=access.limits.jobs=2");
    instance.run("flux queue stop; flux submit --cc=1-3 true");
    let [first, _] = [(); 2].map(|()| submit_for(&instance, GUEST).unwrap());
    assert_fails(submit_for(&instance, GUEST), Errno::EDQUOT, "access.limits.jobs");
    instance.run("flux module reload job-manager");
    assert_fails(submit_for(&instance, GUEST), Errno::EDQUOT, "access.limits.jobs");
    submit_for(&instance, UserId(GUEST.0 + 1)).unwrap();
    instance.run(&format!("flux cancel {first}; event {first} clean"));
    submit_for(&instance, GUEST).unwrap();
}

#[test]
fn a_guest_who_has_filled_a_record_can_still_cancel_the_job() {
    let instance = Instance::start("--conf=access.limits.job-data=4K");
    instance.run("flux queue stop");
    let id = submit_for(&instance, GUEST).unwrap();
    let memo = |size: usize| {
        call(
            &instance,
            "job-manager.memo",
            json!({"id": id, "memo": {"k": "x".repeat(size)}}),
        )
    };
    assert_fails(memo(4096), Errno::EDQUOT, "access.limits.job-data");
    assert!((0..100).take_while(|_| memo(1).is_ok()).count() < 32);
    let raise = |severity: u8| {
        call(
            &instance,
            "job-manager.raise",
            json!({"id": id, "type": "cancel", "severity": severity}),
        )
    };
    assert_fails(raise(1), Errno::EDQUOT, "access.limits.job-data");
    raise(0).unwrap();
    instance.run(&format!("event {id} clean"));
    submit_for(&instance, GUEST).unwrap();
}

#[test]
fn a_guest_writes_only_so_much_to_a_namespace() {
    let instance = Instance::start("--conf=access.limits.namespace-writes=64K");
    instance.run(&format!("flux kvs namespace create -o {GUEST} theirs"));
    let put = |path: String, size: usize| {
        let ops = vec![Op::put(Key::new("theirs", path), vec![0; size])];
        ask(instance.client(), GUEST, "kvs.apply", Payload::of(Apply { ops }))
    };
    assert_fails(put("a.".repeat(120), 0), Errno::ENAMETOOLONG, "nest");
    put("a".into(), 40_000).unwrap();
    assert_fails(put("a".into(), 40_000), Errno::EDQUOT, "access.limits.namespace-writes");
    instance.run(&format!(
        "flux kvs namespace remove theirs; flux kvs namespace create -o {GUEST} theirs"
    ));
    put("a".into(), 40_000).unwrap();
}

#[test]
fn a_guest_has_only_so_many_watches_until_they_go() {
    let instance = Instance::start("");
    instance.run(&format!(
        "flux kvs namespace create -o {GUEST} theirs; flux kvs put -N theirs a=1"
    ));
    let (mut flux, watch) = (
        instance.client(),
        json!({"namespace": "theirs", "key": "a", "flags": 4}),
    );
    let mut open = |tag| {
        flux.send_message(&request(
            GUEST,
            Rank::LEADER,
            "kvs-watch.lookup",
            Payload::of(watch.clone()),
            tag,
        ))?;
        flux.recv()?.into_result::<Json>()
    };
    assert_fails(
        (1..2000).try_for_each(|tag| open(tag).map(drop)),
        Errno::EAGAIN,
        "too many open requests",
    );
    assert_eq!(instance.run("flux kvs get -N theirs --watch --count=1 a"), "1");
    drop(flux);
    instance.run("eventually '[[ $(flux module stats --parse watchers kvs) == 0 ]]'");
    call(&instance, "kvs-watch.lookup", watch).unwrap();
}

#[test]
fn private_mode_hides_the_jobs_of_others_from_all_but_admins() {
    let instance = Instance::start("--conf=access.private-mode=true");
    let script = "flux submit -N1 --exclusive --wait-event=start sleep inf >/dev/null; flux submit true";
    let (others, own) = (
        instance.run(script).parse::<JobId>().unwrap(),
        submit_for(&instance, GUEST).unwrap(),
    );
    instance.run(&format!("eventually 'flux job explain {own} | grep Ahead'"));
    for topic in ["job-list.list-id", "sched.explain"] {
        assert_eq!(
            call(&instance, topic, json!({"id": others, "attrs": []}))
                .unwrap_err()
                .errno,
            Errno::ENOENT
        );
        let answer = call(&instance, topic, json!({"id": own, "attrs": []}))
            .unwrap()
            .body::<Json>()
            .unwrap();
        assert!(!answer.to_string().contains(&others.0.to_string()), "{answer}");
    }
    for topic in ["job-list.job-stats", "job-list.stats-get"] {
        assert_fails(call(&instance, topic, json!({})), Errno::EPERM, "private mode");
        let (mut flux, mut message) = (instance.client(), request(GUEST, Rank::LEADER, topic, Payload::None, 1));
        message.cred.roles = Roles::USER.with(Roles::ADMIN);
        flux.send_message(&message).unwrap();
        flux.recv().unwrap().into_result::<Json>().unwrap();
    }
}

#[test]
fn a_guest_cannot_push_out_receipts_with_tickets_from_the_future() {
    let instance = Instance::start("-Sstatedir=state");
    let receipt = |time: Timestamp| call(&instance, "job-manager.receipt", json!({"ticket": [time, 1]}));
    receipt(Timestamp::now()).unwrap();
    assert_fails(
        receipt(Timestamp::now() + Duration::from_secs(86400)),
        Errno::ERANGE,
        "future",
    );
}

// SPDX-License-Identifier: MPL-2.0
//! Every topic, called by a guest and compared with the table in docs/reference/topics.md.

use std::collections::{BTreeMap, BTreeSet};

use ferroflux_client::Client;
use ferroflux_format::{JobId, Rank};
use ferroflux_wire::proto::exec::{Stdin, StdinOnce, TasksInput, shell_service};
use ferroflux_wire::proto::kvs::{Apply, Key, KvsValues, Op, ReadMany};
use ferroflux_wire::proto::module::ListTopics;
use ferroflux_wire::proto::shell::guest_namespace;
use ferroflux_wire::{Errno, Error, Json, Kind, Matchtag, Message, Payload};
use serde_json::json;

use super::{GUEST, ask, request};
use crate::harness::Instance;

/// The columns of the table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Who {
    AnyGuest,
    ForTheirOwn,
    OwnerAlone,
}

fn documented() -> BTreeMap<String, Who> {
    let page = include_str!("../../../../../docs/reference/topics.md");
    let (_, section) = page.split_once("\n## Who may call each topic\n").unwrap();
    let quoted = |cell: &'static str| cell.split('`').skip(1).step_by(2);
    let mut table = BTreeMap::new();
    for row in section
        .split("\n## ")
        .next()
        .unwrap()
        .lines()
        .filter(|line| line.starts_with("| `"))
    {
        let mut cells = row.split('|').skip(1);
        let service = cells.next().and_then(|cell| quoted(cell).next()).unwrap();
        for (cell, who) in cells.zip([Who::AnyGuest, Who::ForTheirOwn, Who::OwnerAlone]) {
            for method in quoted(cell) {
                assert_eq!(
                    table.insert(format!("{service}.{method}"), who),
                    None,
                    "{service}.{method} is there twice"
                );
            }
        }
    }
    table
}

/// Whether the broker turns a guest away before the topic's handler sees the request.
fn is_closed(mut flux: Client, rank: Rank, topic: &str) -> bool {
    // A request that is let in may never be answered. A refusal comes before the answer to a later request.
    let ping = format!("{}.ping", topic.split('.').next().unwrap());
    flux.queue_message(&request(GUEST, rank, topic, Payload::None, 1))
        .unwrap();
    flux.send_message(&request(GUEST, rank, &ping, Payload::of(json!({})), 2))
        .unwrap();
    let first = flux.recv().unwrap();
    let is_refusal = first.kind
        == Kind::Response {
            error: Some(Errno::EPERM),
            tag: Matchtag(1),
        };
    is_refusal && first.into_result::<Json>().unwrap_err().text == format!("{topic} is only for the instance owner")
}

/// A well-formed request about the job `id`, or about its namespace.
fn about(id: JobId, topic: &str) -> Payload {
    let key = Key::new(guest_namespace(id), "output");
    let mut fields = json!({
        "id": id, "ids": [id], "userid": 0xffff_ffff_u32, "states": 62, "dry_run": false, "type": "cancel",
        "severity": 0, "signum": 9, "urgency": 0, "memo": {}, "volatile": false, "nnodes": 1, "ranks": "0",
        "updates": {"attributes.system.job.name": "x"}, "keys": ["J"], "key": "R", "path": "eventlog", "flags": 0,
        "offset": 0, "limit": 9, "wait": false, "rows": 1, "cols": 1, "J": "", "stream": "stdin", "rank": "all",
        "namespace": key.namespace, "rootseq": 0, "at_least": 0, "ops": [{"key": "a", "flags": 0, "dirent": null}],
    });
    let input = Stdin {
        id,
        ranks: None,
        data: "x".into(),
        eof: true,
    };
    match topic {
        "job-exec.stdin" => return Payload::of(input),
        "job-exec.stdin-once" => {
            return Payload::of(StdinOnce {
                writer: 1,
                number: 1,
                input,
            });
        }
        "job-exec.run-input" => {
            return Payload::of(TasksInput {
                id,
                step: 1,
                data: "x".into(),
            });
        }
        "kvs.apply" => {
            return Payload::of(Apply {
                ops: vec![Op::put(key, "x")],
            });
        }
        "kvs.read-many" => return Payload::of(ReadMany { keys: vec![key] }),
        "kvs.read" | "kvs.list" | "kvs.stat" => fields["key"] = json!(key),
        "job-exec.shell-barrier" => fields["rank"] = json!(0),
        "job-exec.terminal" => fields["type"] = json!("detach"),
        _ => {}
    }
    Payload::of(fields)
}

/// Has a guest call each topic that is for their own jobs, about the job `id`.
pub(super) fn ask_about(instance: &Instance, id: JobId) -> Vec<(String, Result<(), Error>)> {
    let personal = documented()
        .into_iter()
        .filter(|(_, who)| *who == Who::ForTheirOwn)
        .map(|(topic, _)| topic);
    let call = |topic: String| {
        let address = if topic == "job-exec.terminal" {
            format!("{}.terminal", shell_service(id))
        } else {
            topic.clone()
        };
        let outcome = match ask(instance.client(), GUEST, &address, about(id, &topic)) {
            Ok(response) if topic == "kvs.read-many" => {
                response.body::<KvsValues>().unwrap().values.remove(0).map(drop)
            }
            other => other.map(drop),
        };
        (topic, outcome)
    };
    personal
        .chain([format!("{}.stdin", shell_service(id))])
        .map(call)
        .collect()
}

#[test]
fn a_guest_cannot_open_or_close_the_array_of_another_user() {
    let instance = Instance::start("-s1");
    let id: JobId = instance.run("flux submit --cc=1 --urgency=hold true").parse().unwrap();
    let submission = json!({"key": 1, "target": {"resume": id}});
    let closing = json!({"submission": submission, "is_complete": true});
    for (topic, payload) in [
        ("job-manager.array-open", submission),
        ("job-manager.array-close", closing),
    ] {
        let error = ask(instance.client(), GUEST, topic, Payload::of(payload)).unwrap_err();
        assert!(error.text.contains("has no array"), "{topic}: {error}");
    }
}

#[test]
fn each_topic_treats_a_guest_as_the_manual_says() {
    let (instance, table) = (Instance::start("-s2"), documented());
    let id: JobId = instance
        .run("id=$(flux submit sleep inf); event $id start; echo $id")
        .parse()
        .unwrap();
    let (mut faults, mut rows) = (BTreeSet::new(), BTreeSet::new());
    for rank in [Rank(0), Rank(1)] {
        for (module, topics) in instance.client().call_to(rank, &ListTopics).unwrap().modules {
            for declared in topics {
                let topic = declared.replace('*', &module);
                let row = [&topic, &declared]
                    .into_iter()
                    .find_map(|name| table.get_key_value(name));
                let (closed, listed) = (is_closed(instance.client(), rank, &topic), row.map(|(_, who)| *who));
                rows.extend(row.map(|(name, _)| name));
                if listed.is_none_or(|who| closed != (who == Who::OwnerAlone)) {
                    faults.insert(format!(
                        "{topic}: closed to guests is {closed}, and the table has {listed:?}"
                    ));
                }
            }
        }
    }
    faults.extend(
        table
            .keys()
            .filter(|row| !rows.contains(row))
            .map(|row| format!("{row} is not a topic")),
    );

    for (topic, outcome) in ask_about(&instance, id) {
        if !matches!(&outcome, Err(Error { errno: Errno::EPERM, text }) if text.contains("other user")) {
            faults.insert(format!("{topic}: a request about another user's job gave {outcome:?}"));
        }
    }
    assert!(
        faults.is_empty(),
        "the table in docs/reference/topics.md and the broker differ: {faults:#?}"
    );
    assert_eq!(instance.run(&format!("field {id} state")), "RUN");
}

#[test]
fn an_outside_service_hears_only_the_topics_that_the_site_opens() {
    let instance = Instance::start(r#"--conf='access.guest-topics=["outside.open"]'"#);
    let (mut server, mut guest) = (instance.client(), instance.client());
    server.offer("outside").unwrap();
    assert!(is_closed(instance.client(), Rank::LEADER, "outside.closed"));
    guest
        .send_message(&request(GUEST, Rank::LEADER, "outside.open", Payload::None, 1))
        .unwrap();
    let heard: Message = server
        .recv_matching(|message| message.method() != "disconnect")
        .unwrap();
    assert_eq!((&*heard.topic, heard.cred.userid), ("outside.open", GUEST));
}

#[test]
fn a_guest_cannot_reach_the_enclosing_instance_as_the_owner() {
    let instance = Instance::start("");
    let uri = instance.run("flux uri --local $(flux alloc --bg -n1)").parse().unwrap();
    let nested = || Client::connect_to(&uri).unwrap();
    assert!(
        nested()
            .call_json("enclosing.attr.get", json!({"name": "size"}))
            .is_ok()
    );
    assert!(is_closed(nested(), Rank::LEADER, "enclosing.attr.list"));
}

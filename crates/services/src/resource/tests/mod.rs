// SPDX-License-Identifier: MPL-2.0
//! The service against made-up brokers, for what is hard to bring about in a real instance.

mod bench;

use std::time::Duration;

use ferroflux_format::Rank;
use ferroflux_resource::MemorySizes;
use ferroflux_service::Phase;
use ferroflux_wire::proto::broker::{CancelRequest, GroupGet};
use ferroflux_wire::proto::job_info::UpdateWatch;
use ferroflux_wire::proto::resource::{
    Acquire, AcquireCancel, Acquired, Drain, DrainMode, InventoryGet, Journal, JournalEvents, PropertyAdd,
    PropertyRemove, ResourceStatus, StatusGet,
};
use ferroflux_wire::{Errno, Json};
use serde_json::json;

use bench::{Bench, Surroundings};

const ONLINE: &str = GroupGet::ONLINE;
const FAKE: &str = "fake-resources = {nnodes = 4, host-prefix = 'n'}";
const LISTED: &str = "bootstrap.hosts = []";

fn drain(targets: &str, reason: &str, mode: Option<DrainMode>) -> Drain {
    Drain {
        targets: targets.into(),
        reason: Some(reason.into()),
        mode,
    }
}

fn drains(bench: &mut Bench) -> Json {
    json!(bench.call(StatusGet).unwrap().drain)
}

/// Two brokers of two cores, both online, whose resources have been acquired.
fn discovered(config: &str) -> (Bench, ferroflux_wire::Matchtag) {
    let mut bench = Bench::start("n[0-1]", config, Surroundings::default());
    let tag = bench.send(Acquire);
    bench.report("0", 2);
    bench.group(ONLINE, "0-1");
    bench.report("1", 2);
    assert_eq!(json!(bench.acquired(tag).up), "0-1");
    (bench, tag)
}

#[test]
fn discovery_waits_for_every_broker_and_tries_a_silent_one_again() {
    let mut bench = Bench::start("n[0-2]", "", Surroundings::default());
    let tag = bench.send(Acquire);
    bench.report("0", 2);
    bench.group(ONLINE, "0-2");
    let status = bench.send(StatusGet);
    assert!(bench.responses::<ResourceStatus>(status).is_empty());
    bench.report("1", 4);
    assert_eq!(bench.responses::<ResourceStatus>(status).len(), 1);
    assert!(
        bench
            .call(InventoryGet)
            .unwrap_err()
            .text
            .ends_with("until these hosts join: n2")
    );
    bench.advance(Duration::from_secs(2));
    bench.report("2", 4);
    let first = bench.acquired(tag);
    assert_eq!(
        first.resources.unwrap().to_string(),
        "rank0/core[0-1] rank[1-2]/core[0-3]"
    );
    assert_eq!(MemorySizes::of_graph(&first.graph.unwrap()).of(Rank(2)), 4 << 30);
}

#[test]
fn an_earlier_run_speaks_for_a_broker_that_is_late() {
    let mut bench = Bench::start("n[0-1]", LISTED, discovered(LISTED).0.surroundings());
    let tag = bench.send(Acquire);
    bench.report("0", 2);
    bench.group(ONLINE, "0");
    bench.reach_quorum();
    let first = bench.acquired(tag);
    assert_eq!(
        (first.resources.unwrap().to_string(), json!(first.up)),
        ("rank[0-1]/core[0-1]".into(), json!("0"))
    );
    bench.group(ONLINE, "0-1");
    assert_eq!(bench.updates(tag), json!([{"up": "1"}]));
}

#[test]
fn a_broker_that_is_late_keeps_its_memory_over_any_number_of_restarts() {
    let mut bench = discovered(LISTED).0;
    for _ in 0..2 {
        bench = Bench::start("n[0-1]", LISTED, bench.surroundings());
        let tag = bench.send(Acquire);
        bench.report("0", 4);
        bench.group(ONLINE, "0");
        bench.reach_quorum();
        let sizes = MemorySizes::of_graph(&bench.acquired(tag).graph.unwrap());
        assert_eq!([Rank(0), Rank(1)].map(|rank| sizes.of(rank)), [4 << 30, 2 << 30]);
    }
}

#[test]
fn a_lost_broker_shrinks_the_instance_unless_it_can_come_back() {
    for (config, update) in [
        ("", json!({"down": "1", "shrink": "1"})),
        (LISTED, json!({"down": "1"})),
    ] {
        let (mut bench, tag) = discovered(config);
        bench.group(GroupGet::TORPID, "1");
        bench.group(GroupGet::TORPID, "");
        bench.group(ONLINE, "0");
        assert_eq!(bench.updates(tag), json!([{"down": "1"}, {"up": "1"}, update]));
    }
}

#[test]
fn the_scheduler_hears_nothing_of_a_shutdown() {
    let (mut bench, tag) = discovered("");
    bench.enter(Phase::Quiesce);
    bench.group(ONLINE, "0");
    assert_eq!(bench.updates(tag), json!([]));
}

#[test]
fn there_is_one_acquirer_at_a_time() {
    let (mut bench, matchtag) = discovered("");
    assert_eq!(bench.call(Acquire).unwrap_err().errno, Errno::EBUSY);
    bench.send(AcquireCancel(CancelRequest { matchtag }));
    assert_eq!(
        bench.responses::<Acquired>(matchtag).remove(0).unwrap_err().errno,
        Errno::ECANCELED
    );
    bench.group(ONLINE, "0");
    let again = bench.call(Acquire).unwrap();
    assert_eq!(
        (
            again.resources.unwrap().node_count(),
            again.graph.unwrap().nodes().len()
        ),
        (1, 1)
    );
}

#[test]
fn a_node_is_never_up_before_it_has_been_verified() {
    let mut bench = Bench::start(
        "n[0-1]",
        "resource.config = [{hosts = 'n[0-1]', cores = '0-3'}]",
        Surroundings::default(),
    );
    let tag = bench.send(Acquire);
    assert_eq!(json!(bench.acquired(tag).up), "");
    bench.report("0", 8);
    bench.group(ONLINE, "0-1");
    bench.report("1", 4);
    bench.group(ONLINE, "0");
    bench.group(ONLINE, "0-1");
    bench.report("1", 2);
    assert_eq!(bench.updates(tag), json!([{"up": "0"}, {"up": "1"}, {"down": "1"}]));
    assert_eq!(drains(&mut bench)["1"]["reason"], "missing resources: core[2-3]");
}

#[test]
fn each_mode_of_a_second_drain_replaces_more() {
    let mut bench = Bench::start("n0", FAKE, Surroundings::default());
    bench.call(drain("0-2", "old", None)).unwrap();
    bench.call(drain("3", "", None)).unwrap();
    bench.advance(Duration::from_secs(5));
    assert_eq!(bench.call(drain("0", "new", None)).unwrap_err().errno, Errno::EEXIST);
    for (targets, mode) in [
        ("0,3", DrainMode::Update),
        ("1", DrainMode::Overwrite),
        ("2", DrainMode::ForceOverwrite),
    ] {
        bench.call(drain(targets, "new", Some(mode))).unwrap();
    }
    let expected = json!({
        "0": {"timestamp": 0.0, "reason": "old"},
        "1,3": {"timestamp": 0.0, "reason": "new"},
        "2": {"timestamp": 5.0, "reason": "new"},
    });
    assert_eq!(drains(&mut bench), expected);
    assert_eq!(drains(&mut Bench::start("n0", FAKE, bench.surroundings())), expected);
}

#[test]
fn drains_and_properties_follow_their_hosts_and_outlast_their_events() {
    let config =
        "[resource]\nnoverify = true\nhistory = '1d'\nconfig = [{hosts = 'a,b,c', cores = '0', properties = ['x']}]";
    let mut bench = Bench::start("a,b,c", config, Surroundings::default());
    bench.call(drain("b", "fan", None)).unwrap();
    bench
        .call(PropertyAdd {
            name: "y".into(),
            targets: "a".into(),
        })
        .unwrap();
    bench
        .call(PropertyRemove(PropertyAdd {
            name: "x".into(),
            targets: "b,c".into(),
        }))
        .unwrap();
    bench.advance(Duration::from_secs(2 * 86_400));
    for _ in 0..2 {
        bench = Bench::start("c,a,b", config, bench.surroundings());
        let status = bench.call(StatusGet).unwrap();
        assert_eq!(json!(status.drain), json!({"2": {"timestamp": 0.0, "reason": "fan"}}));
        assert_eq!(json!(status.resources.properties()), json!({"x": "1", "y": "1"}));
        assert!(!String::from_utf8_lossy(&bench.kvs.values["resource.eventlog"]).contains("fan"));
    }
    // The clock has been set back to before the checkpoint.
    bench.now = Default::default();
    bench = Bench::start("c,a,b", config, bench.surroundings());
    bench.call(drain("c", "disk", None)).unwrap();
    assert_eq!(
        drains(&mut Bench::start("c,a,b", config, bench.surroundings()))["0"]["reason"],
        "disk"
    );
}

#[test]
fn a_damaged_line_costs_only_itself_and_exclusion_ends_a_drain() {
    let mut bench = Bench::start("n0", FAKE, Surroundings::default());
    bench
        .kvs
        .values
        .get_mut("resource.eventlog")
        .unwrap()
        .extend(b"{\"timest\n");
    bench.call(drain("1-2", "fan", None)).unwrap();
    bench = Bench::start("n0", &format!("{FAKE}\nresource.exclude = 'n2'"), bench.surroundings());
    assert!(
        bench.log[0].starts_with("line 2 of resource.eventlog is damaged"),
        "{:?}",
        bench.log
    );
    assert_eq!(drains(&mut bench), json!({"1": {"timestamp": 0.0, "reason": "fan"}}));
    assert!(bench.call(drain("2", "", None)).unwrap_err().text.contains("excluded"));
}

#[test]
fn a_full_journal_begins_with_a_truncate_event() {
    let mut bench = Bench::start(
        "n0",
        &format!("{FAKE}\nresource.journal-max = 2"),
        Surroundings::default(),
    );
    bench.call(drain("0", "", None)).unwrap();
    let tag = bench.send(Journal);
    bench.group(ONLINE, "0");
    let responses: Vec<_> = bench
        .responses::<JournalEvents>(tag)
        .into_iter()
        .map(Result::unwrap)
        .collect();
    let names = |response: &JournalEvents| response.events.iter().map(|entry| entry.name.clone()).collect();
    let names: Vec<Vec<String>> = responses.iter().map(names).collect();
    assert_eq!(
        json!(names),
        json!([["truncate", "resource-define", "drain"], [], ["online"]])
    );
    assert!(responses[0].resources.is_some() && responses[2].resources.is_none());
}

#[test]
fn a_nested_instance_has_its_job_and_follows_it() {
    let job = |groups: Json, hosts: &str, expiration: u32| {
        let execution =
            json!({"R_lite": groups, "nodelist": [hosts], "expiration": expiration, "properties": {"ssd": "7"}});
        json!({"R": {"version": 1, "execution": execution}})
    };
    let group = |ranks: &str, cores: &str| json!({"rank": ranks, "children": {"core": cores}});
    let surroundings = Surroundings {
        nested: true,
        ..Surroundings::default()
    };
    let mut bench = Bench::start("a,b", "", surroundings);
    let tag = bench.send(Acquire);
    let watch = bench.take_request::<UpdateWatch>();
    bench.respond(
        &watch,
        Ok(job(json!([group("4", "0-3"), group("7", "2-3")]), "a,b", 100)),
    );
    let mut status = job(json!([group("4,7", "0-3")]), "a,b", 0);
    for (key, value) in [
        ("drain", json!({})),
        ("online", json!("")),
        ("offline", json!("")),
        ("exclude", json!("")),
    ] {
        status[key] = value;
    }
    status["memory"] = json!({"3145728": "4,7"});
    bench.serve(|StatusGet| Ok(serde_json::from_value(status).unwrap()));
    bench.report("0", 4);
    bench.group(ONLINE, "0-1");
    bench.report("1", 2);

    let first = bench.acquired(tag);
    let expected = json!({"R_lite": [group("0", "0-3"), group("1", "0-1")], "nodelist": ["a,b"],
        "starttime": 0.0, "expiration": 100.0, "properties": {"ssd": "1"}});
    assert_eq!(json!(first.resources)["execution"], expected);
    assert_eq!(
        json!(MemorySizes::of_graph(&first.graph.unwrap())),
        json!({"3145728": "0"}),
        "b is only partly ours"
    );

    bench.respond(&watch, Ok(job(json!([group("4", "0-3")]), "a", 200)));
    assert_eq!(
        bench.updates(tag),
        json!([{"down": "1", "shrink": "1"}, {"expiration": 200.0}])
    );
}

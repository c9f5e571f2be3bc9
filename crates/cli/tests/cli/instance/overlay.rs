// SPDX-License-Identifier: MPL-2.0
//! Instances of several brokers under `flux start -sN`: routing, events and the loss of a broker.

use crate::harness::{Sandbox, assert_mentions, outside};

#[test]
fn requests_find_their_way_through_each_shape_of_tree() {
    let script = r#"
        flux exec -r all flux getattr rank | sort -n | xargs
        flux exec -r 6 flux getattr tbon.level; flux overlay parentof 6
        flux exec -r 3 flux ping -c1 n6 | grep -c '^6!broker'
        flux exec -r 6 flux ping -c1 upstream!broker | sed -n '2s/!.*//p'
        flux exec -r 5 flux getattr hostlist; flux overlay lookup 1-2; flux overlay lookup n4"#;
    for (topology, level, parent) in [("kary:2", 2, 2), ("kary:1", 6, 5), ("binomial", 2, 4), ("kary:0", 1, 0)] {
        let output = Sandbox::new().inside(&format!("-s7 --test-hosts='n[0-6]' -Stbon.topo={topology}"), script);
        assert_eq!(
            output,
            format!("0 1 2 3 4 5 6\n{level}\n{parent}\n1\n{parent}\nn[0-6]\nn[1-2]\n4"),
            "{topology}"
        );
    }
}

#[test]
fn every_rank_sees_events_in_one_order() {
    let script = r#"
        for rank in 0 2 3; do
            flux exec -r $rank flux event sub t. >got$rank &
            eventually "flux event pub t.ready; test -s got$rank"
        done
        flux exec -r 1-3 sh -c 'for n in $(seq 20); do flux event pub t.$(flux getattr rank).$n; done'
        flux event pub t.end
        for rank in 0 2 3; do eventually "grep t.end got$rank"; grep -v ready got$rank >order$rank; done
        cmp order0 order2; cmp order0 order3; wc -l <order0; kill -KILL $(jobs -p)"#;
    assert_eq!(Sandbox::new().inside("-s4 -Stbon.topo=kary:2", script), "61");
}

#[test]
fn a_new_configuration_reaches_every_rank() {
    let script = r#"
        flux config set -t fsd tbon.torpid_max 1m; flux exec -r all flux config get tbon.torpid_max | xargs
        flux exec -r 2 flux config set -t fsd tbon.torpid_max 2m; flux exec -r all flux config get tbon.torpid_max | xargs"#;
    assert_mentions(
        &Sandbox::new().inside("-s3 -Stbon.topo=kary:1", script),
        &["1m 1m 1m\n2m 2m 2m"],
    );
}

#[test]
fn a_broker_counts_the_messages_to_and_from_its_neighbours() {
    let script = r#"
        flux module stats --clear broker; flux ping -c30 -i0 1 >/dev/null
        for count in sent received; do flux module stats -p overlay.$count -t int broker; done"#;
    let output = Sandbox::new().inside("-s2", script);
    let counts: Vec<u32> = output.lines().map(|count| count.parse().unwrap()).collect();
    assert!(matches!(counts[..], [30..45, 30..45]), "{counts:?}");
}

#[test]
fn brokers_on_one_machine_use_no_network() {
    let script = "flux getattr tbon.endpoint; flux exec -r 1 flux getattr tbon.parent-endpoint";
    assert_mentions(
        &Sandbox::new().inside("-s2 --test-hosts=a,b", script),
        &["ipc://", "ipc://"],
    );
    let output = Sandbox::new().inside("-s2 -Stbon.prefertcp=1 -Stbon.interface-hint=lo", script);
    assert_mentions(&output, &["tcp://127.0.0.1:", "tcp://127.0.0.1:"]);
}

#[test]
fn a_lost_broker_takes_its_subtree_and_fails_open_requests() {
    let script = r#"
        one=$(flux exec -r 1 flux getattr broker.pid); three=$(flux exec -r 3 flux getattr broker.pid)
        kill -STOP $three; fails flux ping -c1 3 & pinger=$!
        kill -KILL $one; wait $pinger; kill -CONT $three
        flux overlay status --wait=degraded; flux overlay errors; fails flux ping -c1 1
        flux uptime | grep -o '2 offline'; flux ping -c1 2 | grep -c seq
        eventually "! test -e /proc/$three""#;
    let output = Sandbox::new().inside(
        "-s4 --test-hosts='n[0-3]' -Stbon.topo=kary:2 --test-exit-mode=leader",
        script,
    );
    let status = "0 n0: degraded\n├─ 1 n1: lost the connection has closed\n│  └─ 3 n3: unreachable\n└─ 2 n2: full\n";
    assert_mentions(
        &output,
        &[
            "n1 (rank 1) is not connected",
            status,
            "n1: the",
            "n3: lost parent",
            "not connected",
            "2 offline\n1",
        ],
    );
}

#[test]
fn a_broker_that_is_told_to_stop_leaves_in_good_order() {
    let script = "kill $(flux exec -r 1 flux getattr broker.pid); flux overlay status --wait=partial --no-pretty";
    let output = Sandbox::new().inside("-s2 --test-hosts=a,b --test-exit-mode=leader", script);
    assert_eq!(output, "0 a: partial\n1 b: offline");
}

#[test]
fn a_silent_broker_is_torpid_until_it_speaks() {
    let script = r#"
        pid=$(flux exec -r 1 flux getattr broker.pid); flux dmesg -C
        kill -STOP $pid; eventually 'flux dmesg | grep "rank 1) does not answer"'
        kill -CONT $pid; eventually 'flux dmesg | grep "rank 1) answers again"'; flux overlay status --summary"#;
    let options = "-s2 --test-hosts=a,b --conf=heartbeat.period=50ms -Stbon.torpid_min=0.1s -Stbon.torpid_max=0.5s";
    assert_eq!(Sandbox::new().inside(options, script), "0 a: full");
}

/// A broker is lost after about three seconds of silence.
const SHORT_TIMEOUT: &str = "--conf=heartbeat.period=50ms --conf=heartbeat.timeout=3s -Stbon.torpid_min=0.1s \
    -Stbon.torpid_max=0.5s --test-exit-mode=leader";

#[test]
fn a_broker_that_stays_silent_is_lost_and_its_job_runs_elsewhere() {
    let script = r#"
        pid=$(flux exec -r 1 flux getattr broker.pid); flux resource drain 0
        id=$(flux submit --requeue sh -c 'test {{attempt}} = 1 || { echo $$ >task; exec sleep 300; }')
        eventually 'test -s task'; flux resource undrain 0
        kill -STOP $pid; event $id clean; flux overlay errors; flux jobs -no '{result} on {ranks}' $id
        kill -CONT $pid; eventually "! test -e /proc/$(<task)""#;
    assert_mentions(
        &Sandbox::new().inside(&format!("-s2 {SHORT_TIMEOUT}"), script),
        &["it has been silent for", "COMPLETED on 0"],
    );
}

#[test]
fn brokers_that_are_stopped_together_do_not_lose_each_other() {
    // The pause has to outlast the timeout, so no event can end it. The brokers go on in either order.
    let script = r#"
        zero=$(flux getattr broker.pid); one=$(flux exec -r 1 flux getattr broker.pid)
        two=$(flux exec -r 2 flux getattr broker.pid)
        kill -STOP $zero $one $two; sleep 4
        for pid in $one $zero $two; do kill -CONT $pid; sleep 0.1; done
        flux exec -r all flux getattr rank | sort | xargs"#;
    assert_eq!(Sandbox::new().inside(&format!("-s3 {SHORT_TIMEOUT}"), script), "0 1 2");
}

#[test]
fn brokers_stop_from_the_leaves_up() {
    let script = r#"
        flux start -s3 -Stbon.topo=kary:1 -Slog-stderr-mode=local -Slog-stderr-level=6 true 2>log
        sed -n 's/.*info\[\(.\)\]: .* -> \(init\|exit\).*/\2\1/p' log | xargs"#;
    assert_eq!(outside(script), "init0 init1 init2 exit2 exit1 exit0");
}

#[test]
fn a_broker_that_cannot_start_ends_them_all() {
    assert_mentions(
        &outside("fails flux start -s3 --conf=nonsense.key=1 true"),
        &["[nonsense] is not supported"],
    );
}

// SPDX-License-Identifier: MPL-2.0
//! Queues (RFC 33): their switches, defaults, limits and access.

use super::on_nodes;
use crate::harness::assert_mentions;

const SITE: &str = r#"
[[resource.config]]
hosts = "n[1-2]"
properties = ["big"]
[policy.jobspec.defaults.system]
queue = "batch"
duration = "1h"
[queues.batch]
requires = ["big"]
[queues.urgent]
parent = "batch"
[queues.debug]
hosts = "n0"
policy.limits = { duration = "10m", job-size.max.nnodes = 1 }
"#;

#[test]
fn the_anonymous_queue_has_two_switches() {
    let script = r#"
        flux queue status; flux queue stop -m later; id=$(flux submit true)
        flux queue disable -m 'for repair'; fails flux submit true
        fails flux queue drain -t 0.05; flux queue idle; flux queue status -v | tail -1
        fails flux queue start batch
        flux queue enable; flux queue start; results $id"#;
    let expected = [
        "Job submission is enabled\nScheduling is started\nScheduling is stopped: later\n",
        "job submission is disabled: for repair\n",
        "timed out",
        "1 jobs\n0 running jobs\n",
        "no named queues",
        "Job submission is enabled\nScheduling is started\nCOMPLETED",
    ];
    assert_mentions(&on_nodes(1, "", script), &expected);
}

#[test]
fn a_queue_gives_its_nodes_defaults_and_limits() {
    let script = r#"
        flux queue start --all --quiet
        show() { event $1 clean; flux jobs -no '{queue} {nodelist} {duration:.0f}' $1; }
        show $(flux submit -N2 true); show $(flux submit -q debug -t 1m true); show $(flux submit -q urgent -N2 true)
        fails flux submit -q debug true; fails flux submit -q nowhere true; fails flux queue stop
        flux queue list -no '{queuem} {parent} {limits.timelimit!F} {limits.range.nnodes} {resources.free.nnodes}'"#;
    let expected = [
        "batch n[1-2] 3600\ndebug n0 60\nurgent n[1-2] 3600\n",
        "queue debug: the time limit of 1h exceeds the policy limit of 10m",
        "choose one of batch, debug, urgent",
        "--all",
        "batch*  inf 0-inf 2\ndebug  10m 0-1 1\nurgent batch inf 0-inf 2",
    ];
    assert_mentions(&on_nodes(3, SITE, script), &expected);
}

#[test]
fn a_virtual_queue_waits_for_its_parent() {
    let script = r#"
        flux queue start urgent; id=$(flux submit -q urgent true); flux queue idle
        flux queue start batch --quiet; results $id"#;
    assert_eq!(
        on_nodes(3, SITE, script),
        "urgent: Scheduling is stopped: parent queue 'batch' is stopped\n1 jobs\nCOMPLETED"
    );
}

#[test]
fn a_pending_job_moves_to_a_queue_that_it_fits() {
    let script = r#"
        flux queue start debug --quiet; id=$(flux submit --requires='not rank:1' true); wide=$(flux submit -t 1m -N2 true)
        fails flux update $id queue=debug; fails flux update $wide queue=debug
        flux update $id queue=debug duration=5m; results $id; flux jobs -no '{queue} {nodelist}' $id"#;
    let expected = [
        "exceeds the policy limit of 10m",
        "node count of 2",
        "COMPLETED\ndebug n0",
    ];
    assert_mentions(&on_nodes(3, SITE, script), &expected);
}

#[test]
fn access_is_by_user_or_by_group_and_follows_the_configuration() {
    let script = r#"
        access() { { cat instance.toml; echo "[policy.access]"; echo "$1"; } | flux config load; }
        access 'allow-user = ["somebody-else"]'; fails flux submit true
        access "allow-user = ['$(id -un)']"; flux run echo user
        access "allow-group = ['$(id -gn)']"; flux run echo group
        access 'allow-group = []'; fails flux submit true
        fails access 'allow-users = []'"#;
    assert_mentions(
        &on_nodes(1, "", script),
        &["does not admit", "user\ngroup\n", "does not admit", "allow-users"],
    );
}

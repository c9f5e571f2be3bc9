// SPDX-License-Identifier: MPL-2.0
//! Growing and shrinking running jobs.

use super::on_nodes;
use crate::harness::assert_mentions;

#[test]
fn a_job_gains_and_gives_back_nodes_and_its_record_follows() {
    let script = r#"
        id=$(flux submit -N2 sh -c "$gate" open); event $id start
        flux job grow $id -N1; field $id nodelist; flux job exec $id flux getattr rank | sort | xargs
        flux job shrink $id n1; flux module reload job-manager; flux module reload sched
        flux jobs -no '{state} {nnodes} {nodelist}' $id
        flux run -N2 flux getattr rank | sort | xargs
        flux job grow $id -N1
        flux job eventlog -p R-history $id | cut -d' ' -f2 | xargs
        touch open; results $id; flux run -N4 true"#;
    let expected = "n2\nn[0-2]\n0 1 2\nRUN 2 n[0,2]\n1 3\nn1\nalloc grow shrink grow\nCOMPLETED";
    assert_eq!(on_nodes(4, "", script), expected);
}

#[test]
fn a_resize_that_cannot_be_done_changes_nothing() {
    let script = r#"
        id=$(flux submit -N1 sleep 300); other=$(flux submit -N1 sleep 300); event $id start; event $other start
        fails flux job grow $id -N2; fails flux job grow $(flux submit --urgency=hold true) -N1
        fails flux job shrink $id 0; fails flux job shrink $id 1; fails flux job shrink $id elsewhere
        flux cancel $other; event $other clean; fails flux job grow $id -N2
        field $id nodelist; flux run -N2 true"#;
    let expected = [
        "flux-job",
        "is not running",
        "no node",
        "is not on rank 1",
        "lacks a host",
        "policy limit of 2\nn0",
    ];
    assert_mentions(
        &on_nodes(3, "[policy.limits]\njob-size.max.nnodes = 2", script),
        &expected,
    );
}

#[test]
fn an_instance_shrinks_but_does_not_grow() {
    let script = r#"
        id=$(flux alloc --bg -N3); fails flux job grow $id -N1
        flux job shrink $id n2
        eventually "test \$(flux proxy $id flux resource list -s up -no {nnodes}) = 2"
        flux proxy $id flux run -N2 true; flux run -N2 echo free"#;
    assert_mentions(&on_nodes(4, "", script), &["is an instance cannot grow", "free\nfree"]);
}

#[test]
fn a_shrink_that_would_end_the_job_is_refused() {
    let script = r#"
        id=$(flux alloc --bg -N3 --broker-opts=-Stbon.topo=kary:1)
        fails flux job shrink $id n0; fails flux job shrink $id n1
        flux proxy $id flux run -N3 true; flux cancel $id; event $id clean
        id=$(flux submit -N1 sleep 300); event $id start; flux job grow $id -N1
        fails flux job shrink $id n0; flux job shrink $id n1; flux jobs -no '{state} {nodelist}' $id"#;
    assert_mentions(
        &on_nodes(3, "", script),
        &["depends on n0", "depends on n1", "none of its tasks", "RUN n0"],
    );
}

#[test]
fn an_instance_is_not_resized_while_it_starts() {
    let script = r#"
        printf '#!/bin/sh\nexec sleep 300\n' >flux; chmod +x flux
        id=$(flux submit -N2 ./flux broker); event $id start
        fails flux job grow $id -N1; fails flux job shrink $id n1"#;
    assert_mentions(
        &on_nodes(3, "", script),
        &["is an instance cannot grow", "is still starting"],
    );
}

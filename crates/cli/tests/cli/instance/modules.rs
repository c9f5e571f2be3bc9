// SPDX-License-Identifier: MPL-2.0
//! `flux module`, with built-in modules and with the example of an outside one.

use std::path::Path;

use crate::harness::{assert_mentions, inside};

/// Runs a script in which `$counter` is the example, which `cargo test` builds.
fn with_counter(script: &str) -> String {
    let counter = Path::new(env!("CARGO_BIN_EXE_flux")).with_file_name("examples/counter");
    inside(&format!("counter='{}'\n{script}", counter.display()))
}

#[test]
fn a_built_in_module_is_removed_and_loaded() {
    let script = r#"
        flux module list | awk '$1 == "job-list" {print $3}'
        flux module remove job-list; fails flux ping -c1 job-list; fails flux module remove job-list
        flux module remove -f job-list; flux module reload -f job-list; fails flux module load job-list
        fails flux module load no-such; fails flux module reload job-list an-argument; flux ping -c1 job-list"#;
    let causes = [
        "R\n",
        "No service matching job-list",
        "no module named job-list",
        "loaded already",
        "one of",
        "kvs",
    ];
    assert_mentions(
        &inside(script),
        &[&causes[..], &["takes no arguments", "job-list.ping"]].concat(),
    );
}

#[test]
fn requests_wait_while_a_module_is_reloaded() {
    let script = r#"
        flux ping -c2000 -i0 job-list >pings & pinger=$!
        while kill -0 $pinger 2>/dev/null; do flux module reload job-list; done
        wait $pinger; grep -c seq= pings"#;
    assert_eq!(inside(script), "2000");
}

#[test]
fn debug_flags_and_statistics_are_read_and_changed() {
    let script = r#"
        flux module debug --set=0x6 kvs; flux module debug --clearbit=2 kvs; flux module debug -s1 kvs
        flux module debug -C kvs; flux module stats --clear broker
        test $(flux module stats -p routed -t int broker) -lt 20; flux module stats -R kvs | grep -c maxrss"#;
    assert_eq!(inside(script), "0x6\n0x4\n0x5\n0x0\n1");
}

#[test]
fn an_outside_module_has_the_same_life_cycle() {
    let script = r#"
        flux module load --name=tally $counter 41; flux module stats -p next tally
        flux ping -c1 tally | grep -c tally.ping; flux module list | awk '$1 == "tally" {print $3}'
        flux module reload tally; flux module stats -p next tally
        flux module reload tally 7; flux module stats -p next tally
        flux module remove tally; flux module list | grep -c tally || true
        flux module load $counter"#;
    assert_eq!(with_counter(script), "41\n1\nR\n41\n7\n0");
}

#[test]
fn an_outside_module_that_fails_is_only_an_error_to_its_callers() {
    let script = r#"
        fails flux module load $counter not-a-number; fails flux module load ./missing; fails flux module load ./c.so
        printf '#!/bin/sh\necho $$ >pid; exec %s\n' $counter >wrapped; chmod +x wrapped
        flux module load ./wrapped; kill -STOP $(cat pid)
        fails flux module stats wrapped &
        eventually 'flux module list | grep "wrapped .* 1$"'; kill -KILL $(cat pid); wait $!
        eventually '! flux module list | grep wrapped'; flux getattr size"#;
    let expected = [
        "counter: its program has ended",
        "No such file",
        "C libraries",
        "the service has gone",
        "\n1",
    ];
    assert_mentions(&with_counter(script), &expected);
}

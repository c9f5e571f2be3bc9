// SPDX-License-Identifier: MPL-2.0
//! Commands that wait for jobs while their instance is killed, or shut down, and started again.

use crate::harness::{assert_mentions, outside};

/// `up OPTIONS` starts an instance in the background, `crash` kills it, and `readers N` waits for commands to follow
/// that many logs.
const PRELUDE: &str = r#"
    up() {
        until read -r uri < <(env -u FLUX_URI flux start "$@" sh -c 'echo $FLUX_URI; exec sleep infinity'); do :; done
        export FLUX_URI=$uri; broker=$(flux getattr broker.pid)
    }
    gone() { eventually "! ls /proc/$broker/task/*/fd/* | grep -q ."; }
    crash() { kill -9 $broker; gone; }
    readers() { eventually "flux module stats job-info | grep -E 'watchers\": ?$1\b'"; }
    state=-Sstatedir=$PWD/state
"#;
const NOTICE: &str = "flux: the instance has gone away; waiting up to 5m for it to restart";

fn run(script: &str) -> String {
    outside(&format!("{PRELUDE}{script}"))
}

#[test]
fn commands_that_wait_for_a_pending_job_go_on_after_a_kill_and_a_shutdown() {
    let output = run(r#"up $state
        flux run --urgency=hold sh -c 'cat; exit 3' <<<input >run 2>&1 & run=$!
        readers 3; id=$(flux job last)
        flux job attach --read-only $id >attach 2>&1 & others+=" $!"
        flux watch $id >watch 2>&1 & others+=" $!"
        flux job status $id >status 2>&1 & status=$!
        flux job wait-event $id clean >event 2>&1 & others+=" $!"
        flux job eventlog --follow $id >log 2>&1 & others+=" $!"
        readers 10; crash
        for file in run attach watch status event log; do eventually "grep away $file"; done
        up $state; readers 10; flux shutdown -q; gone
        up $state; flux job urgency $id default >/dev/null
        wait $run || echo $?; wait $status || echo $?; wait $others || true
        for file in run attach watch status event log; do grep -c away $file; done | xargs
        grep -h input run attach watch; grep -c ' clean' event; head -1 run
        grep -v away log | cmp - <(flux job eventlog $id)"#);
    assert_eq!(output, format!("3\n3\n2 2 2 2 2 2\ninput\ninput\ninput\n1\n{NOTICE}"));
}

#[test]
fn a_sweep_that_is_cut_submits_each_job_once() {
    let output = run(r#"up $state
        flux submit --cc=1-4000 --job-name={cc} --urgency=hold --env=-* --wait true >ids 2>errors & sweep=$!
        for count in 1 1000; do eventually "test \$(wc -l <ids) -ge $count"; crash; up $state; done
        eventually 'test $(wc -l <ids) -ge 2000'; flux shutdown -q; gone; up $state
        eventually 'test $(wc -l <ids) -ge 4000'
        flux jobs -c0 -no {id} | cmp - ids; flux jobs -c0 -no {name} | cmp - <(seq 4000)
        flux cancel --all 2>/dev/null; wait $sweep || tail -1 errors"#);
    assert!(output.starts_with("4000 of 4000 jobs were canceled"), "{output}");
}

#[test]
fn a_command_gives_up_when_the_instance_cannot_or_does_not_come_back() {
    let output = run(
        r#"lose() { readers 3; crash; "$@"; wait $command || { echo $?; cat said; }; }
        hold() { flux run --urgency=hold true 2>said & command=$!; }
        up; hold; lose true
        up $state; FLUX_RESTART_TIMEOUT=0.1s hold; lose true
        up $state; hold; lose eval 'eventually "grep away said"; kill $command'
        up $state; hold; lose eval 'rm -r state; up $state'
        FLUX_RESTART_TIMEOUT=soon fails flux run true"#,
    );
    assert_mentions(
        &output,
        &[
            "1\nflux-run: the connection to the instance was lost\n1\n",
            "has not come back within",
            "143\n",
            "goes on\n1\n",
            "another instance has taken its place",
            "FLUX_RESTART_TIMEOUT: invalid duration",
        ],
    );
}

#[test]
fn a_timeout_runs_on_while_the_instance_is_away() {
    let output = run(r#"up $state; id=$(flux submit --urgency=hold true)
        fails flux job wait-event -t 5s $id start >said & command=$!
        eventually "test -s said || flux module stats job-info | grep -E 'watchers\": ?1'"; crash; wait $command; cat said"#);
    assert_mentions(&output, &["wait-event timeout"]);
}

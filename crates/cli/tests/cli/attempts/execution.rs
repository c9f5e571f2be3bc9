// SPDX-License-Identifier: MPL-2.0
//! Input, output and measured use over attempts, and how attempts are kept from overlapping.

use crate::harness::{Sandbox, assert_mentions, inside, outside};

/// `start SCRIPT` runs a script in an instance that always has the same `statedir`. `hold FILE` waits for a file.
const RESTARTS: &str = r#"
start() { flux start -Sstatedir=state bash -ec "$1" || test $? -ge 129; }
crash() { kill -9 $(flux getattr broker.pid); }
hold() { until test -e $1; do sleep 0.02; done; }
export -f crash hold
"#;

#[test]
fn each_attempt_reads_all_of_the_input() {
    let script = r#"
        seq 100000 | flux run --retry=2 sh -c 'test $FLUX_JOB_ATTEMPT = 0 && head -1 >first || wc -l >>counts
            test $FLUX_JOB_ATTEMPT = 2' 2>/dev/null
        cat first counts
        id=$(flux submit --wait-event=start sh -c 'cat >>read; test $FLUX_JOB_ATTEMPT = 1 || sleep 300')
        echo hello | flux job attach $id & attach=$!
        eventually "flux job eventlog -p input $id | grep eof"; eventually 'grep hello read'; kill -9 $attach
        flux job requeue $id; event $id clean; cat read"#;
    assert_eq!(inside(script), "1\n100000\n100000\nhello\nhello");
}

#[test]
fn a_job_whose_input_was_too_large_to_keep_is_not_run_again() {
    let script = r#"
        head -c 11M /dev/zero | tr '\0' x | fails flux run --retry=1 sh -c 'wc -c >>counts; false'
        cat counts; field $(flux job last) attempts"#;
    assert_mentions(&inside(script), &["--input=FILE", "\n11534336\n1"]);
}

#[test]
fn shared_and_local_output_files_keep_every_attempt() {
    let script = r#"
        echo stale | tee shared local.0 >local.1
        flux run -N2 --retry=1 --output=shared --error='local.{{task.id}}' \
            sh -c 'echo {{attempt}}; echo {{attempt}} >&2; test {{attempt}} = 1' 2>/dev/null
        for file in shared local.0 local.1; do xargs <$file; done"#;
    assert_eq!(Sandbox::new().inside("-s2", script), "0 0 1 1\n0 1\n0 1");
}

#[test]
fn tasks_behind_a_broker_that_hangs_are_paused_before_the_next_attempt_starts() {
    let script = r#"
        flux resource drain 0
        id=$(flux submit --requeue bash -c 'test $FLUX_JOB_ATTEMPT = 1 || { echo $$ >pid; exec sleep 300; }
            grep -o "State:.." /proc/$(cat pid)/status')
        eventually 'test -s pid'; flux resource undrain 0
        broker=$(flux exec -r1 flux getattr broker.pid); kill -STOP $broker; flux overlay disconnect 1
        eventually "flux job eventlog $id | grep node-failure"; flux module reload job-exec
        flux job attach $id 2>/dev/null
        kill -CONT $broker; eventually "! kill -0 $(cat pid)""#;
    assert_eq!(
        Sandbox::new().inside("-s2 --test-exit-mode=leader", script),
        "State:\tT"
    );
}

#[test]
fn a_long_outage_of_rank_0_pauses_an_attempt_and_loses_no_work() {
    let script = r#"
        start 'flux submit --retry=1 bash -ec "test {{attempt}} = 1; echo \$\$ >pid; hold go; echo done" >id
            eventually "test -s pid"; crash'
        eventually "grep '^State:.T' /proc/$(cat pid)/status"; touch go
        start 'flux job attach $(cat id); field $(cat id) attempts'"#;
    assert_eq!(outside(&format!("{RESTARTS}{script}")), "done\n2");
}

#[test]
fn a_job_whose_tasks_get_the_signal_that_ends_the_allocation_runs_again() {
    let script = r#"
        start 'flux submit --requeue sh -c "test {{attempt}} = 1 || { echo \$\$ >pid; exec sleep 300; }" >id
            eventually "test -s pid"
            trap "" TERM; kill -TERM $(flux getattr broker.pid); eventually "flux getattr broker.terminated"
            flux queue stop --quiet; kill -TERM $(cat pid); event $(cat id) requeue'
        start 'flux queue start --quiet; event $(cat id) clean
            field $(cat id) result; flux job eventlog $(cat id) | grep -o "cause=[^ ]*"'"#;
    assert_eq!(outside(&format!("{RESTARTS}{script}")), "COMPLETED\ncause=\"shutdown\"");
}

#[test]
fn flux_run_ends_with_its_instance_and_leaves_its_job_for_the_next_start() {
    let ways = [("kill $!", 143), ("FLUX_URI=$(cat uri) flux shutdown --quiet", 129)];
    for (stop, code) in ways {
        let script = format!(
            r#"{RESTARTS}
            echo 'echo $FLUX_URI >uri; echo $FLUX_JOB_ATTEMPT >>ran; test -e go || exec sleep 300' >task
            flux start -Sstatedir=state flux run --requeue sh task 2>/dev/null &
            eventually 'test -s ran'; {stop}; wait $! || echo $?; touch go
            start 'flux queue drain; flux jobs -ano "{{result}} {{attempts}}"'; xargs <ran"#
        );
        assert_eq!(outside(&script), format!("{code}\nCOMPLETED 2\n0 1"), "{stop}");
    }
}

#[test]
fn the_use_of_an_added_step_counts_live_and_after_a_restart() {
    let script = r#"
        echo 'until test $(cut -d" " -f14 /proc/$$/stat) -ge 50; do for i in {1..20000}; do :; done; done' >spin
        start 'id=$(flux submit bash -c "echo >up; hold go"); echo $id >id; eventually "test -s up"
            flux job exec -n $id bash spin
            flux job usage --json $id | grep -o "cpu_time.: *[0-9.]*" | cut -d: -f2; flux kvs put synced=1; crash'
        touch go
        start 'event $(cat id) clean; field $(cat id) cpu_time'"#;
    let output = outside(&format!("{RESTARTS}{script}"));
    let seconds: Vec<f64> = output.split_whitespace().map(|word| word.parse().unwrap()).collect();
    assert!(
        matches!(seconds[..], [live, total] if live >= 0.5 && total >= 0.5),
        "{output}"
    );
}

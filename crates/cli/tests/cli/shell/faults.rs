// SPDX-License-Identifier: MPL-2.0
//! Nodes, hosts and services that go away.

use super::{FUNCTIONS, cluster};
use crate::harness::{assert_mentions, outside};

#[test]
fn a_lost_node_fails_its_jobs_and_those_below_it() {
    let script = r#"
        safe=$(submit --requires=rank:2 sleep 300)
        wide=$(submit -N4 -n4 sh -c 'echo $$ >pid.$FLUX_TASK_RANK; exec sleep 300'); written pid.{0..3}
        kill -9 $(flux exec -r 1 flux getattr broker.pid)
        exception $wide; event $wide clean; for file in pid.*; do gone $(cat $file); done
        field $wide result; field $safe state"#;
    assert_mentions(&cluster(4, script), &["node-failure", "n[1,3]", "FAILED\nRUN"]);
}

#[test]
fn a_batch_job_outlives_a_node_that_it_does_not_depend_on() {
    let script = r#"
        id=$(flux batch -N3 -o cpu-affinity=off --output=out --wrap 'echo >up; until test -e go; do sleep 0.05; done')
        written up; kill -9 $(flux exec -r 2 flux getattr broker.pid)
        exception $id; touch go; event $id clean; field $id result"#;
    assert_mentions(&cluster(3, script), &["node-failure", "severity=2", "COMPLETED"]);
}

#[test]
fn a_host_that_dies_takes_its_jobs_along_and_is_replaced() {
    let script = r#"
        id=$(submit sh -c 'sleep 300 & echo $$ $! $PPID >pids; wait'); written pids; read task child host <pids
        kill -9 $host; exception $id; gone $task; gone $child; run echo alive"#;
    assert_mentions(&cluster(1, script), &["shell host", "alive"]);
}

#[test]
fn output_that_a_dead_host_was_to_write_is_not_lost_in_silence() {
    let script = r#"
        id=$(submit -N2 --output=out sh -c 'test $FLUX_TASK_RANK = 0 && echo $$ $PPID >pids && exit
            until test -e go; do sleep 0.05; done; echo lost')
        written pids; read task host <pids; eventually "test ! -e /proc/$task"
        kill -9 $host; gone $host; touch go; exception $id"#;
    assert_mentions(&cluster(2, script), &["shell host"]);
}

#[test]
fn a_killed_instance_leaves_no_task() {
    let script = r#"
        cat >inside.sh <<'END'
flux submit sh -c 'trap "" TERM HUP; setsid sleep 300 & echo $$ $! $PPID >pids; wait' >/dev/null
eventually 'test -s pids'; kill -9 $(flux getattr broker.pid)
END
        flux start bash inside.sh 2>/dev/null || true
        for pid in $(cat pids); do gone $pid; echo gone; done"#;
    assert_eq!(outside(&format!("{FUNCTIONS}{script}")), "gone\ngone\ngone");
}

#[test]
fn a_killed_instance_leaves_no_task_on_other_nodes_or_in_a_batch_job() {
    let script = r#"
        echo 'trap "" TERM HUP; setsid sleep 300 & echo $$ $! $PPID >pids.$1.$FLUX_TASK_RANK; wait' >task
        cat >inside.sh <<'END'
flux submit -o cpu-affinity=off -N2 -n2 sh task outer >/dev/null
flux batch -o cpu-affinity=off -N2 -n2 --wrap flux run -o cpu-affinity=off -N2 sh task inner >/dev/null
flux exec -r1 sh task exec &
for file in pids.{outer,inner}.{0,1} pids.exec.; do eventually "test -s $file"; done; kill -9 $(flux getattr broker.pid)
END
        printf '%s\n' '[resource]' 'noverify = true' 'config = [{ hosts = "a,b", cores = "0-1" }]' >conf.toml
        flux start -s2 --test-hosts=a,b -c conf.toml bash inside.sh 2>/dev/null || true
        for pid in $(cat pids.{outer,inner}.*) $(cut -d' ' -f1 pids.exec.); do gone $pid; echo gone; done | wc -l"#;
    assert_eq!(outside(&format!("{FUNCTIONS}{script}")), "13");
}

#[test]
fn running_jobs_keep_their_output_status_and_limits_over_reloads() {
    let script = r#"
        id=$(submit -N2 -n2 sh -c 'echo before; echo >up.$FLUX_TASK_RANK; until test -e go; do sleep 0.05; done
            seq 200000; echo >done.$FLUX_TASK_RANK; exit 3')
        endless=$(submit sleep 300); mock=$(submit -S exec.test.run_duration=1h true)
        written up.0 up.1; event $mock start
        flux module reload job-exec; flux module reload job-manager; flux module remove job-exec
        touch go; flux cancel $endless; flux module load job-exec
        flux job attach $id 2>/dev/null | wc -l; code flux job status $id
        event $endless clean; field $mock state"#;
    assert_eq!(cluster(2, script), "400002\n3\nRUN");
}

#[test]
fn every_job_runs_once_through_reloads_under_load() {
    let script = r#"
        submit --quiet --cc=1-150 sh -c 'echo {cc} >>ran'
        until test -z "$(flux jobs -no {id})"; do flux module reload job-exec; flux module reload job-manager; done
        sort -u ran | wc -l; wc -l <ran; flux jobs -c0 -f completed -no {id} | wc -l"#;
    assert_eq!(cluster(2, script), "150\n150\n150");
}

#[test]
fn a_job_that_damages_its_namespace_fails_alone() {
    let script = r#"
        id=$(submit sh -c 'flux kvs unlink -f output; flux kvs mkdir output; echo lost; sleep 300')
        exception $id; event $id clean; run echo alive; flux kvs namespace list | grep -c job- || true"#;
    assert_mentions(&cluster(1, script), &["can't write the job's record", "alive\n0"]);
}

// SPDX-License-Identifier: MPL-2.0
//! Single brokers of a configured instance that go, and come back or don't.

use super::cluster;
use crate::harness::assert_mentions;

#[test]
fn a_job_outlives_each_broker_in_turn() {
    let script = r#"
        up a b c d; full
        task='for turn in a b c d; do hold $turn.go; seq -f "$turn%.0f" 40000; echo >$turn.$FLUX_TASK_RANK; done; exit 5'
        kept=$(submit -N4 -n4 bash -c "$task"); filed=$(submit -N4 -n4 -l --output=file bash -c "$task")
        for job in $kept $filed; do event -p exec $job shell.start; done
        for host in a b c d; do touch $host.go; down $host; up $host; full; written $host.{0..3}; done
        flux job attach -l $kept >out 2>/dev/null || echo $?; code flux job status $filed
        for turn in a b c d; do seq -f "$turn%.0f" 40000; done >expected
        for task in 0 1 2 3; do for file in out file; do sed -n "s/^$task: //p" $file | cmp - expected; done; done
        flux shutdown --quiet"#;
    assert_eq!(cluster(script), "5\n5");
}

#[test]
fn a_node_that_stays_away_fails_its_jobs_and_ends_them_when_it_is_back() {
    let script = r#"
        OPTIONS=--conf=exec.node-timeout=0.1s; up a b c d; full
        id=$(submit --requires=host:d bash -c 'echo $$ >pid; exec sleep 300'); written pid
        down d; event $id clean; field $id exception.type; kill -0 $(cat pid)
        up d; gone $(cat pid); flux run -o cpu-affinity=off --requires=host:d echo again; flux shutdown --quiet"#;
    assert_eq!(cluster(script), "node-failure\nagain");
}

#[test]
fn a_node_that_comes_back_ends_its_paused_attempt_while_the_next_one_runs() {
    let script = r#"
        OPTIONS=--conf=exec.node-timeout=0.1s; up a b c d; full; flux resource drain a,b,d
        id=$(submit --requeue bash -c 'echo $$ >pid.{{attempt}}; hold go; echo {{attempt}}'); written pid.0
        flux resource undrain a; down c; written pid.1; grep -o '^State:.T' /proc/$(cat pid.0)/status
        up c; gone $(cat pid.0); touch go; flux job attach $id 2>/dev/null; flux shutdown --quiet"#;
    assert_eq!(cluster(script), "State:\tT\n1");
}

#[test]
fn what_is_sent_to_a_node_that_is_away_waits_for_it() {
    let script = r#"
        up a b c d; full
        reader=$(submit --requires=host:c bash -c 'echo >up.0; cat'); doomed=$(submit --requires=host:c sleep 300)
        signaled=$(submit --requires=host:b bash -c 'trap "exit 7" USR1; echo >up.1; hold never')
        written up.{0,1}; event -p exec $doomed shell.start
        stop b
        eventually 'test $(flux module stats job-exec | grep -c "absent_ranks.*[12]") = 3'
        echo hello | flux job attach $reader >out & attach=$!
        eventually 'flux job eventlog -p input $reader | grep hello'
        flux cancel $doomed; flux job kill -s USR1 $signaled; flux module reload job-manager; field $doomed state
        up b; wait $attach; cat out; event $doomed clean; code flux job status $signaled; flux shutdown --quiet"#;
    assert_eq!(cluster(script), "CLEANUP\nhello\n7");
}

#[test]
fn a_hook_waits_for_its_broker() {
    let script = r#"
        printf '%s\n' '[job-manager.prolog]' 'per-rank = true' \
            'command = ["bash", "-c", "echo >>prologs; hold go"]' >>conf.toml
        up a b c d; full; id=$(submit --requires=host:c echo ran); written prologs
        down c; up c; eventually 'test $(wc -l <prologs) = 2'
        down a c; up a; eventually 'flux uptime'; touch go; up c
        flux job attach $id; flux resource drain -n; flux shutdown --quiet"#;
    assert_eq!(cluster(script), "ran");
}

#[test]
fn a_host_that_dies_is_replaced() {
    let script = r#"
        up a b c d; full
        id=$(submit --requires=host:b bash -c 'sleep 300 & echo $PPID $! >pids; wait'); written pids; read host child <pids
        down b; up b; full; flux job tasks $id >/dev/null
        kill -9 $host; event $id clean; field $id exception.note; gone $child
        flux run -o cpu-affinity=off --requires=host:b echo alive; flux shutdown --quiet"#;
    assert_mentions(&cluster(script), &["shell host has died", "alive"]);
}

#[test]
fn a_batch_job_outlives_each_broker_in_turn() {
    let script = r#"
        echo '#!/bin/bash
            for turn in a b c d; do
                flux run -o cpu-affinity=off -N4 bash -c "echo >$turn.\$FLUX_TASK_RANK; hold $turn.go; echo $turn"
            done; exit 3' >script
        up a b c d; full; id=$(flux batch -N4 -o cpu-affinity=off --output=out script)
        for host in a b c d; do written $host.{0..3}; down $host; touch $host.go; up $host; full; done
        code flux job status $id; uniq -c out | xargs; flux shutdown --quiet"#;
    assert_eq!(cluster(script), "3\n4 a 4 b 4 c 4 d");
}

#[test]
fn a_node_that_is_away_keeps_the_time_limit_and_gets_no_job() {
    let script = r#"
        up a b c d; full
        id=$(submit -N2 -n2 -t1h --requires=host:a,c bash -c 'echo $$ >pid.$FLUX_TASK_RANK; exec sleep 300')
        written pid.{0,1}; flux update $id duration=$(field $id runtime | awk '{print $1 + 3}')s
        event $id resource-update; flux job tasks $id >/dev/null
        down c; gone $(cat pid.0); gone $(cat pid.1); eventually 'test $(flux resource list -s down -no {ranks}) = 2'
        next=$(submit --requires=host:c echo ran); field $next state
        up c; event $id clean; field $id result; flux job attach $next; flux shutdown --quiet"#;
    assert_eq!(cluster(script), "SCHED\nTIMEOUT\nran");
}

#[test]
fn a_shutdown_keeps_the_jobs_of_every_node() {
    let script = r#"
        up a b c d; full; id=$(submit -N4 -n4 bash -c 'echo $$ >pid.$FLUX_TASK_RANK; hold go; echo done'); written pid.{0..3}
        flux shutdown --quiet --keep-jobs; for host in a b c d; do gone $(cat $host.pid); done
        touch go; for task in 0 1 2 3; do gone $(cat pid.$task); done
        up d c b a; full; flux job attach $id | xargs; flux shutdown --quiet"#;
    assert_eq!(cluster(script), "done done done done");
}

#[test]
fn a_new_timeout_counts_for_a_node_that_is_already_away() {
    let script = r#"
        up a b c d; full; id=$(submit --requires=host:d bash -c 'echo >up; exec sleep 300'); written up
        down a d; up a; eventually 'flux job eventlog -p exec $id | grep reattach'; up d; full; flux job tasks $id >/dev/null
        down d; eventually 'flux module stats job-exec | grep "absent_ranks.*3"'; field $id state
        printf '%s\n' '[exec]' 'node-timeout = "0"' >>conf.toml; flux config reload
        event $id clean; field $id exception.type; flux shutdown --quiet"#;
    assert_eq!(cluster(script), "RUN\nnode-failure");
}

#[test]
fn a_node_may_be_away_for_five_minutes_only_where_its_broker_can_come_back() {
    let script = r#"
        export timeout="flux module stats -p node-timeout job-exec"
        up a; eventually "$timeout"; $timeout; flux shutdown --quiet; gone $(cat a.pid)
        flux broker -c conf.toml -Shostname=a -Sbroker.quorum=1 $timeout
        unset FLUX_URI; flux start -Sstatedir=other $timeout; flux start --conf=exec.node-timeout=1h $timeout"#;
    assert_eq!(cluster(script).replace('"', ""), "5m\n0s\n1s\n0s");
}

#[test]
fn a_wide_job_keeps_its_reservation_while_a_node_is_away() {
    let script = r#"
        up a b c d; full
        held=$(submit -N1 -t 10m --requires=host:d sleep 300); event -p exec $held shell.start
        wide=$(submit -N4 -t 1h true); week=$(submit -N1 -t 7d true); event $week priority
        down d a; up a; eventually 'test $(flux resource list -s up -no {nnodes}) = 3'
        eventually "flux job explain $wide | grep 'nodes that are away'"; field $week state
        flux resource drain d; event $week clean
        flux resource undrain d; week=$(submit -N1 -t 7d true); eventually "flux job explain $week | grep behind"
        printf '%s\n' '[exec]' 'node-timeout = "1s"' >>conf.toml; flux config reload; event $week clean
        flux job explain $wide | grep -o 'down or drained' | uniq; up d; full; flux shutdown --quiet"#;
    assert_eq!(cluster(script), "SCHED\ndown or drained");
}

// SPDX-License-Identifier: MPL-2.0
//! Signals, time limits, and the end of all that a job started.

use super::{cluster, cluster_with};
use crate::harness::assert_mentions;

const IMPATIENT: &str = "kill-timeout = '0.2s'\nmax-kill-count = 100";

#[test]
fn a_signal_to_a_batch_job_is_no_failure_of_its_nodes() {
    let script = r#"
        cat >script <<'END'
#!/bin/bash
trap 'touch go' TERM
flux submit -o cpu-affinity=off -N2 sh -c 'echo >up.$FLUX_TASK_RANK; until test -e go; do sleep 0.05; done; sleep 2' >inner
until test -e go; do sleep 0.05; done
event $(cat inner) clean; field $(cat inner) result >result
END
        id=$(flux batch -N2 -o cpu-affinity=off --output=out script); written up.0 up.1 inner
        flux job kill $id; event $id clean; cat result"#;
    assert_eq!(cluster(2, script), "COMPLETED");
}

#[test]
fn the_worst_status_is_that_of_the_job() {
    let script = r#"
        code run -N3 sh -c 'exit $FLUX_TASK_RANK'
        code run -n2 sh -c 'test $FLUX_TASK_RANK = 0 && exit 1; kill $$'"#;
    assert_eq!(cluster(3, script), "2\n143");
}

#[test]
fn a_signal_reaches_every_task() {
    let script = r#"
        id=$(submit -N3 sh -c 'trap "echo got; exit" USR1; echo >up.$FLUX_TASK_RANK; while :; do sleep 0.05; done')
        written up.0 up.1 up.2; flux job kill -s USR1 $id; flux job attach $id 2>/dev/null | xargs"#;
    assert_eq!(cluster(3, script), "got got got");
}

#[test]
fn a_time_limit_is_announced_and_then_kept() {
    let script = r#"
        id=$(submit -t 1h --signal=USR2@1m sh -c 'trap "echo >warned" USR2; echo >up; while :; do sleep 0.05; done')
        written up; flux update $id duration=1m; written warned
        id=$(submit -t 0.2s sleep 300); event $id clean; field $id result; field $id returncode"#;
    assert_eq!(cluster(1, script), "TIMEOUT\n142");
}

#[test]
fn tasks_that_ignore_the_first_signal_are_killed() {
    let script = r#"
        id=$(submit -N2 sh -c 'test $FLUX_TASK_RANK = 0 || trap "" TERM; echo >up.$FLUX_TASK_RANK; sleep 300')
        written up.0 up.1; flux cancel $id; event $id clean
        flux job tasks -n $id | awk '{print $5}' | xargs"#;
    assert_eq!(cluster_with(2, IMPATIENT, script), "143 137");
}

#[test]
fn a_node_with_unkillable_tasks_is_drained_and_holds_no_other() {
    let script = r#"
        id=$(submit -N2 sh -c 'test $FLUX_TASK_RANK = 0 || trap "" TERM; echo >up.$FLUX_TASK_RANK; sleep 300')
        written up.0 up.1; flux cancel $id; event $id clean
        flux job eventlog $id | grep ' release ' | cut -d' ' -f3-
        eventually 'flux resource drain | grep unkillable'; flux resource drain -no {ranks}"#;
    let out = cluster_with(
        2,
        "kill-timeout = '0.3s'\nmax-kill-count = 2\nkill-signal = 'SIGCONT'",
        script,
    );
    assert_mentions(&out, &["ranks=\"0\"", "ranks=\"1\"", "\n1"]);
}

#[test]
fn the_first_exit_or_failure_can_end_the_rest() {
    let script = r#"
        first() { submit -N2 "$@" sh -c 'test $FLUX_TASK_RANK = 1 && exit $CODE; exec sleep 300'; }
        exception $(CODE=0 first -o exit-timeout=0.1s)
        id=$(CODE=7 first -o exit-on-error); exception $id; code flux job status $id"#;
    let parts = [
        "task 1 on n1",
        "exit-timeout of",
        "task 1 on n1",
        "exit-on-error",
        "\n7",
    ];
    assert_mentions(&cluster(2, script), &parts);
}

#[test]
fn a_job_lasts_while_its_output_is_open_and_leaves_nothing() {
    let script = r#"
        other=$(submit sh -c '(setsid sleep 300 >/dev/null 2>&1 & echo $! >others); exec sleep 300'); written others
        run sh -c '(sleep 0.1; echo late) &
            sleep 300 >/dev/null 2>&1 & echo $! >grouped
            setsid sh -c "sleep 300 & echo \$! >escaped; wait" >/dev/null 2>&1 &
            env -i setsid sleep 300 >/dev/null 2>&1 & echo $! >nameless
            until test -s escaped; do sleep 0.02; done'
        gone $(cat grouped); gone $(cat escaped); kill -0 $(cat others)
        flux cancel $other; gone $(cat others); gone $(cat nameless)"#;
    assert_eq!(cluster(1, script), "late");
}

#[test]
fn a_process_that_escapes_with_the_output_cannot_keep_a_canceled_job() {
    let script = r#"
        id=$(submit sh -c 'setsid sh -c "echo \$\$ >pid; exec sleep 300" &'); written pid
        flux cancel $id; event $id clean; gone $(cat pid); field $id result"#;
    assert_eq!(cluster_with(1, IMPATIENT, script), "CANCELED");
}

#[test]
fn jobs_that_hang_on_a_file_delay_no_other_and_can_be_canceled() {
    let script = r#"
        mkfifo unopened unread; exec 5<>unread
        for round in 1 2 3; do
            ids=$(submit --cc=1-3 --output=unopened true)
            for id in $ids; do event $id start; done
            run true; flux cancel $ids
        done
        ids=$(submit --output=unread sh -c 'head -c 200000 /dev/zero; echo >up; yes'); written up
        run echo alive
        flux cancel $ids; for id in $ids; do event $id clean; done
        flux resource drain -n | wc -l"#;
    assert_eq!(cluster_with(1, IMPATIENT, script), "alive\n0");
}

// SPDX-License-Identifier: MPL-2.0
//! Commands that wait for running jobs while a broker goes and comes back.

use super::{cluster, instances};
use crate::harness::assert_mentions;

/// A piece of input is under way at each kill, since it is more than the pipes to the tasks hold.
#[test]
fn commands_on_any_node_go_on_whichever_broker_is_killed() {
    let script = r#"
        up a b c d; full
        task='for turn in a b c; do read line; echo $line; echo >$turn.$1.$FLUX_TASK_RANK; hold $turn.read; done; cat; exit 5'
        lines() { for turn in a b c; do echo $turn; done; seq 100000; }
        for host in a c; do
            lines | on $host flux run -l -o cpu-affinity=off -N4 -n4 bash -c "$task" - $host >$host.out & runs+=" $!"
        done
        for host in a b c; do
            written $host.{a,c}.{0..3}; down $host; up $host; full; touch $host.read
        done
        for run in $runs; do wait $run || echo $?; done
        for host in a c; do for task in 0 1 2 3; do sed -n "s/^$task: //p" $host.out | cmp - <(lines); done; done
        flux shutdown --quiet"#;
    assert_eq!(cluster(script), "5\n5");
}

#[test]
fn those_who_wait_get_the_results_of_jobs_that_ended_meanwhile() {
    let script = r#"
        task='echo before; echo $$ >up.$1; hold go; echo after; exit $1'; export task
        start -s2 'waiter() { name=$1; shift; ("$@" >$name 2>/dev/null || echo $? >>$name; echo >$name.done) & }
            waiter wait submit --quiet --wait bash -c "$task" - 3
            waiter watch submit --quiet --watch bash -c "$task" - 4
            waiter run flux run -o cpu-affinity=off bash -c "$task" - 5
            submit --flags=waitable bash -c "$task" - 6 >id
            written up.{3..6} watch run; crash'
        touch go; for job in 3 4 5 6; do gone $(cat up.$job); done
        start -s2 'written {wait,watch,run}.done; fails flux job wait $(cat id) >reaped'; cat wait watch run reaped | xargs"#;
    assert_mentions(&instances(script), &["3 before after 4 before after 5 ", "exit code 6"]);
}

#[test]
fn input_that_was_under_way_at_a_shutdown_arrives_once() {
    let script = r#"
        seq 300000 >in
        start '' 'setsid flux run bash -c "read first; echo >up; hold go; echo \$first; cat" <in >out &
            echo $! >pid; written up; flux shutdown --keep-jobs --background; sleep 300'
        touch go; start '' 'gone $(cat pid)'; cmp in out && echo same"#;
    assert_eq!(instances(script), "same");
}

/// The job of the outer instance only supplies the terminal that a user would have.
#[test]
fn an_interactive_allocation_goes_on() {
    let script = r#"
        up a b c d; full
        { echo 'echo >up'; hold go; echo 'flux run echo $((6 * 7))th; exit 6'; hold done; } |
            env -u FLUX_URI flux start flux run -o pty env FLUX_URI=$FLUX_URI \
                bash -c 'flux alloc -o cpu-affinity=off -N2 --requires=host:c,d sh; echo code $?; echo >done' >out &
        user=$!; written up; down a; up a; full; touch go; wait $user; cat out; flux shutdown --quiet"#;
    assert_mentions(&cluster(script), &["42th", "code 6"]);
}

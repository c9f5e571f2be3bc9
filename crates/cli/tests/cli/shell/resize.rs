// SPDX-License-Identifier: MPL-2.0
//! Jobs that change size, and tasks that are added to them (RFC 8).

use super::cluster;
use crate::harness::assert_mentions;

#[test]
fn added_tasks_run_inside_the_job() {
    let script = r#"
        id=$(submit -N2 -n2 -g1 sh -c 'echo mine >$FLUX_JOB_TMPDIR/file; echo >up.$FLUX_TASK_RANK; exec sleep 300')
        written up.0 up.1
        flux job exec -l $id sh -c 'echo $(cat $FLUX_JOB_TMPDIR/file) $CUDA_VISIBLE_DEVICES' 2>/dev/null | sort
        flux job exec -r1 --tasks-per-node=2 $id seq 300000 2>/dev/null | wc -l
        code flux job exec $id sh -c 'exit $FLUX_TASK_RANK'; code flux job exec $id /no/such
        field $id state; fails flux job exec -r2 $id true"#;
    assert_mentions(
        &cluster(3, script),
        &["0: mine 0\n1: mine 0\n600000\n1\n127\nRUN\n", "0-1, not 2"],
    );
}

#[test]
fn added_tasks_each_get_the_input_of_their_command() {
    let script = r#"
        id=$(submit -N2 sleep 300); seq 400000 >numbers
        flux job exec $id cmp - numbers <numbers && echo whole
        yes | flux job exec $id head -1 | xargs
        echo kept | { flux job exec -n $id wc -c | xargs; cat; }
        coproc flux job exec -r1 $id cat; echo turn >&${COPROC[1]}; head -1 <&${COPROC[0]}"#;
    assert_eq!(cluster(2, script), "whole\ny y\n0 0\nkept\nturn");
}

#[test]
fn added_tasks_end_with_their_command_or_with_the_job() {
    let script = r#"
        id=$(submit sh -c 'until test -e go; do sleep 0.05; done')
        flux job exec $id sh -c 'echo $$ >first; exec sleep 300' 2>/dev/null & written first
        kill $!; gone $(cat first)
        code flux job exec $id sh -c 'touch go; exec sleep 300'; code flux job status $id"#;
    assert_eq!(cluster(1, script), "143\n0");
}

#[test]
fn a_shrink_ends_the_tasks_on_its_nodes_and_not_the_job() {
    let script = r#"
        id=$(submit -N3 -o exit-on-error --output=out sh -c '
            echo $$ >pid.$FLUX_TASK_RANK; until test -e go; do sleep 0.05; done; echo $FLUX_TASK_RANK')
        written pid.0 pid.1 pid.2
        flux job shrink $id 0 >/dev/null; gone $(cat pid.0)
        touch go; code flux job status $id; grep -x . out | sort | xargs"#;
    assert_eq!(cluster(3, script), "0\n1 2");
}

#[test]
fn a_job_uses_and_depends_on_the_nodes_that_it_grows_by() {
    let script = r#"
        id=$(submit -N1 --requires='rank:0-1' sleep 300); event $id start
        flux job grow $id -N1 >/dev/null; flux job exec $id flux getattr rank 2>/dev/null | sort | xargs
        kill -9 $(flux exec -r 1 flux getattr broker.pid); exception $id"#;
    assert_mentions(&cluster(2, script), &["0 1\n", "node-failure"]);
}

#[test]
fn a_job_depends_on_a_node_that_it_gave_back_and_took_again() {
    let script = r#"
        id=$(submit -N2 sleep 300); event $id start
        flux job shrink $id 1; eventually "flux job grow $id -N1"
        kill -9 $(flux exec -r 1 flux getattr broker.pid); exception $id"#;
    assert_mentions(&cluster(2, script), &["node-failure"]);
}

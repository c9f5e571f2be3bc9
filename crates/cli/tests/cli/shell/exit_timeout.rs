// SPDX-License-Identifier: MPL-2.0
//! Which exits start the `exit-timeout`, and the exit code of a job that it ends.

use super::cluster;
use crate::harness::assert_mentions;

/// The jobs run side by side, since each takes the 30 seconds of the default.
#[test]
fn by_default_only_a_failure_or_a_break_with_mpi_starts_it() {
    let script = r#"
        pair() { submit -n2 $1 bash -c "if test \$FLUX_TASK_RANK = 0; then $2; else $3; fi"; }
        hold='until test -e go; do sleep 0.5; done'
        init='echo cmd=init pmi_version=1 pmi_subversion=1 >&18; read <&18'
        plain=$(pair -N2 true "$hold"); finalized=$(pair -N2 'flux pmi barrier' "flux pmi barrier; $hold")
        for id in $plain $finalized; do event -p exec $id shell.task-exit; done
        ids=$(pair -N2 'exit 7' "$hold"; pair -N2 "$init" "$hold"; pair -N2 true 'flux pmi barrier'; pair -N1 true 'flux pmi barrier')
        for id in $ids; do exception $id | grep -o 'task 0.*, and'; code flux job status $id; done
        touch go; flux job status $plain $finalized; echo well"#;
    let left = ["without finalizing MPI", "\n1\n"];
    assert_mentions(
        &cluster(4, script),
        &[&["code 7, and\n7\n"][..], &left, &left, &left, &["well"]].concat(),
    );
}

#[test]
fn the_exit_code_is_that_of_the_cause() {
    let script = r#"
        first() { code run -N2 -n4 -o exit-timeout=0.1s sh -c "ulimit -c 0; test \$FLUX_TASK_RANK = 2 && $1; exec sleep 300"; }
        first 'kill -SEGV $$'; first 'exit 3'; first 'exit 0'"#;
    assert_eq!(cluster(2, script), "139\n3\n1");
}

#[test]
fn an_exit_is_seen_while_another_process_has_the_output() {
    let script = "code run -n4 -o exit-on-error sh -c 'sleep 300 & exit $((FLUX_TASK_RANK == 3 ? 5 : 0))'";
    assert_eq!(cluster(1, script), "5");
}

// SPDX-License-Identifier: MPL-2.0
//! MPI programs as jobs across three brokers.

use super::isolated;
use super::pmix::build_with_open_mpi_5;

/// Runs the program across nodes, aborts it, and runs it in a nested instance.
fn run_with(compiler: &str, more: &str) -> String {
    isolated(&format!(
        r#"{compiler} sum.c -o sum
        flux start -s3 -Stbon.topo=kary:1 bash -ec '
            flux run -N3 --tasks-per-node=2 ./sum
            flux run -N3 ./sum abort >/dev/null 2>&1 || echo exit $?
            flux alloc -N2 flux run -N2 ./sum </dev/null
            {more}'"#
    ))
}

const COMMON: &str = "6 ranks, 2 on a node, sum to 15\nexit 7\n2 ranks, 1 on a node, sum to 1";

#[test]
#[ignore = "needs root and MPICH"]
fn mpich_runs_across_brokers() {
    let out = run_with(
        "mpicc.mpich",
        "flux run -N3 ./sum names; flux alloc -N1 ./sum </dev/null",
    );
    assert_eq!(out, format!("{COMMON}\nharbour\n1 ranks, 1 on a node, sum to 0"));
}

#[test]
#[ignore = "needs root and MPICH"]
fn the_death_of_a_second_mpich_program_is_explained() {
    let out = isolated(
        r#"mpicc.mpich sum.c -o sum
        explanations() { flux start -s2 flux run -N2 sh -c "$1" 2>&1 | grep -c 'second MPI program' || true; }
        explanations './sum; ./sum'; explanations './sum; exit 1'; explanations 'kill -PIPE $$'"#,
    );
    assert_eq!(out, "1\n0\n0");
}

#[test]
#[ignore = "needs root and Open MPI 4"]
fn open_mpi_runs_across_brokers() {
    assert_eq!(run_with("mpicc.openmpi", ""), COMMON);
}

const THREE: &str = "3 ranks, 1 on a node, sum to 3";

/// Two tasks wait in `MPI_Init` for the third while every broker is killed. That happens again during a reduction.
fn restart_after(build: &str) -> String {
    isolated(&format!(
        r#"{build}
        echo 'echo >up.$FLUX_TASK_RANK; while test $FLUX_TASK_RANK = 2 -a ! -e init; do sleep 0.02; done; exec ./sum hold' >task
        start() {{ flux start -s3 -Sstatedir=state bash -ec "$1"; }}
        crash='kill -9 $(flux exec -l flux getattr broker.pid | sort -n | cut -d" " -f2)'
        start "flux submit -N3 -n3 sh task >id; eventually 'ls up.0 up.1 up.2'; $crash" || touch init
        start "eventually 'ls up'; $crash" || touch go
        start 'flux job attach $(cat id)'"#
    ))
}

#[test]
#[ignore = "needs root, MPICH and Open MPI 4"]
fn mpi_runs_over_restarts_of_the_instance() {
    for compiler in ["mpicc.mpich", "mpicc.openmpi"] {
        assert_eq!(restart_after(&format!("{compiler} sum.c -o sum")), THREE, "{compiler}");
    }
}

#[test]
#[ignore = "needs root and Open MPI 5"]
fn pmix_is_served_over_restarts_of_the_instance() {
    assert_eq!(restart_after(&build_with_open_mpi_5()), THREE);
}

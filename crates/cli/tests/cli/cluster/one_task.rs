// SPDX-License-Identifier: MPL-2.0
//! A job of one task may run any number of MPI programs, each as a world of its own.

use super::isolated;

/// Runs the program twice in turn, four times at once, and from Python, which closes inherited descriptors.
fn check_scripts(compile: &str) {
    let out = isolated(&format!(
        r#"{compile}
        cat >script <<'END'
./sum; ./sum
for copy in 1 2 3 4; do ./sum & pids="$pids $!"; done; for pid in $pids; do wait $pid; done
python3 -c 'import subprocess; subprocess.run("./sum", check=True)'
END
        flux start sh -ec 'flux run sh -e script 2>&1; flux run ./sum abort >/dev/null 2>&1 || echo exit $?'"#
    ));
    assert_eq!(out, "1 ranks, 1 on a node, sum to 0\n".repeat(7) + "exit 7");
}

#[test]
#[ignore = "needs root, Python and MPICH"]
fn a_script_runs_programs_of_mpich() {
    check_scripts("mpicc.mpich sum.c -o sum");
}

#[test]
#[ignore = "needs root, Python and Open MPI 4"]
fn a_script_runs_programs_of_open_mpi_4() {
    check_scripts("mpicc.openmpi sum.c -o sum");
}

#[test]
#[ignore = "needs root, Python, and Open MPI 5 in CASE_OPENMPI5"]
fn a_script_runs_programs_of_open_mpi_5() {
    let prefix = std::env::var("CASE_OPENMPI5").expect("CASE_OPENMPI5 names the prefix of Open MPI 5");
    check_scripts(&format!(
        "cc sum.c -I{prefix}/include -L{prefix}/lib -lmpi -Wl,-rpath,{prefix}/lib -o sum"
    ));
}

// SPDX-License-Identifier: MPL-2.0
//! Open MPI 5, which starts only through PMIx. `CASE_OPENMPI5` names its prefix, which must also have mpi4py.

use std::env;

use super::isolated;
use crate::harness::assert_mentions;

/// Defines `$prefix`, and builds `sum` from `sum.c`. No variable leads to the prefix or to its libpmix.
pub fn build_with_open_mpi_5() -> String {
    let prefix = env::var("CASE_OPENMPI5").expect("CASE_OPENMPI5 names the prefix of Open MPI 5");
    format!(
        "export prefix='{prefix}' OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,sm,tcp OMPI_MCA_btl_tcp_if_include=lo
        cc sum.c -I$prefix/include -L$prefix/lib -lmpi -Wl,-rpath,$prefix/lib -o sum\n"
    )
}

/// Runs a script in a chain of three brokers. Afterwards no server, job directory or shared memory may be left.
#[track_caller]
fn on_three_brokers(script: &str) -> String {
    isolated(&format!(
        r#"{}cat >script <<'END_OF_SCRIPT'
{script}
        flux queue drain
        pgrep -af 'flux pmix-server' || true
        find $TMPDIR -name 'jobtmp-*'; ls -A /dev/shm
END_OF_SCRIPT
        flux start -s3 -Stbon.topo=kary:1 bash -e script"#,
        build_with_open_mpi_5()
    ))
}

const SIX: &str = "6 ranks, 2 on a node, sum to 15";

#[test]
#[ignore = "needs root and Open MPI 5"]
fn programs_and_scripts_form_one_world_with_no_option() {
    let out = on_three_brokers(
        "flux run -N3 --tasks-per-node=2 ./sum
        flux run -N3 --tasks-per-node=2 --taskmap=cyclic sh -c './sum; ./sum; ./sum'
        flux run -N1 --tasks-per-node=3 sh -c './sum; ./sum'
        flux run -o pmi=pmix -N2 ./sum
        flux run -o pmi=simple,pmix -N2 ./sum
        flux run -o pmi=pmi2 -N2 ./sum
        flux run ./sum
        flux alloc -N2 flux run -N2 ./sum </dev/null",
    );
    let [one, two, three] = [
        "1 ranks, 1 on a node, sum to 0",
        "2 ranks, 1 on a node, sum to 1",
        "3 ranks, 3 on a node, sum to 3",
    ];
    assert_eq!(
        out,
        [SIX, SIX, SIX, SIX, three, three, two, two, two, one, two].join("\n")
    );
}

#[test]
#[ignore = "needs root and Open MPI 5"]
fn mpi4py_runs_across_brokers_with_its_own_libpmix() {
    let out = on_three_brokers(
        r#"cat >ranks.py <<'END'
import subprocess
from mpi4py import MPI
ranks = MPI.COMM_WORLD.allgather(MPI.COMM_WORLD.rank)
if MPI.COMM_WORLD.rank == 0:
    print(ranks, flush=True)
    subprocess.run("grep -l $prefix/lib/libpmix /proc/$(pgrep -of 'flux [p]mix-server')/maps | wc -l", shell=True)
MPI.COMM_WORLD.barrier()
END
        flux run -N3 --tasks-per-node=2 $prefix/bin/python ranks.py"#,
    );
    assert_eq!(out, "[0, 1, 2, 3, 4, 5]\n1");
}

#[test]
#[ignore = "needs root, Open MPI 5 and the system's libpmix"]
fn the_libpmix_of_the_system_serves_it_too() {
    let out = on_three_brokers(
        "flux run -o pmix.library=libpmix.so.2 -N3 --tasks-per-node=2 sh -c './sum; ./sum'
        flux run -o pmix.library=libpmix.so.2 -N3 ./sum abort 2>errors || echo exit $?
        grep -c 'MPI_ABORT was invoked on rank 2' errors",
    );
    assert_eq!(out, format!("{SIX}\n{SIX}\nexit 7\n1"));
}

#[test]
#[ignore = "needs root and Open MPI 5"]
fn an_abort_ends_the_job_with_its_code_and_its_message() {
    let out = on_three_brokers(
        "flux run -N3 --tasks-per-node=2 --label-io --error=errors ./sum abort 2>&1 || echo exit $?
        cat errors",
    );
    assert_mentions(
        &out,
        &["task 5 aborted with code 7", "exit 7", "5: MPI_ABORT was invoked"],
    );
}

#[test]
#[ignore = "needs root and Open MPI 5"]
fn tasks_that_can_not_be_served_never_run_as_separate_copies() {
    let out = on_three_brokers(
        "for option in -opmix.library=/none/libpmix.so.2 -opmix.library=libc.so.6; do
            fails flux run -N2 $option --output=out ./sum; cat out >>all
        done
        fails flux run -N2 --output=out env PMIX_RANK=9 ./sum; cat out >>all
        id=$(flux submit -N3 ./sum hold); eventually 'ls up'
        kill -9 $(pgrep -of 'flux pmix-server')
        fails flux job attach $id
        echo copies: $(grep -c 'sum to' all)",
    );
    let expected = [
        "/none/libpmix.so.2",
        "Install it",
        "lacks PMIx_server_init",
        "libpmix has refused a task",
        "has died",
        "copies: 0",
    ];
    assert_mentions(&out, &expected);
    assert!(out.ends_with("copies: 0"), "{out}");
}

#[test]
#[ignore = "needs root and Open MPI 5"]
fn a_task_that_leaves_without_finalizing_ends_the_job() {
    let out = on_three_brokers(
        r#"for shape in '-N1 --tasks-per-node=2' -N2; do
            fails flux run $shape -o exit-timeout=0.1 sh -c 'test $FLUX_TASK_RANK = 1 || ./sum' | grep -c 'task 1'
        done
        fails flux run -N2 -o exit-timeout=0.1 $prefix/bin/python -c 'import os, signal; from mpi4py import MPI
os._exit(0) if MPI.COMM_WORLD.rank else signal.pause()' | grep -c 'task 1'
        flux run -N1 --tasks-per-node=2 ./sum"#,
    );
    assert_eq!(out, "1\n1\n1\n2 ranks, 2 on a node, sum to 1");
}

#[test]
#[ignore = "needs root and Open MPI 5"]
fn each_attempt_and_each_step_is_a_world_of_its_own() {
    let out = on_three_brokers(
        r#"flux run -N2 --retry=1 sh -c 'exec ./sum $(test $FLUX_JOB_ATTEMPT = 1 || echo abort)' 2>/dev/null
        id=$(flux submit -N3 ./sum hold); eventually 'ls up'
        flux job exec --rank=1-2 $id ./sum
        flux cancel $id"#,
    );
    assert_eq!(out, "2 ranks, 1 on a node, sum to 1\n2 ranks, 1 on a node, sum to 1");
}

#[test]
#[ignore = "needs root and Open MPI 5"]
fn each_program_of_a_jobspec_has_its_appnum() {
    let out = on_three_brokers(
        r#"echo 'from mpi4py import MPI; w = MPI.COMM_WORLD; n = w.gather(w.Get_attr(MPI.APPNUM)); n and print(n)' >app.py
        flux run --dry-run -N2 $prefix/bin/python app.py | jq '.version = 999 | .tasks += .tasks' >spec
        flux job attach $(flux job submit spec)"#,
    );
    assert_eq!(out, "[0, 0, 1, 1]");
}

#[test]
#[ignore = "needs root and Open MPI 5"]
fn a_call_that_is_not_supported_fails_in_every_task() {
    let out = on_three_brokers(
        r#"cat >calls.py <<'END'
from mpi4py import MPI
world, failures = MPI.COMM_WORLD, 0
for call in (
    lambda: MPI.Publish_name("a", "b"),
    lambda: MPI.Intracomm.Create_from_group(world.group),
    lambda: MPI.COMM_SELF.Spawn("true"),
):
    try:
        call()
    except MPI.Exception:
        failures += 1
print(world.allreduce(failures))
END
        flux run -N2 --tasks-per-node=2 $prefix/bin/python calls.py 2>errors | uniq
        grep -c 'MPI_Comm_spawn is not supported' errors"#,
    );
    assert_eq!(out, "12\n4");
}

#[test]
#[ignore = "needs root and Open MPI 5"]
fn a_program_that_starts_before_the_last_has_finalized_fails_the_job() {
    let out = on_three_brokers(
        r#"echo 'import os; from mpi4py import MPI; os._exit(3)' >crash.py
        for script in '$prefix/bin/python crash.py || ./sum' './sum hold & until test -e up; do sleep 0.02; done; ./sum'; do
            fails flux run -N2 sh -c "$script" | grep -m1 -o 'its previous one still runs'
        done"#,
    );
    assert_eq!(out, ["its previous one still runs"; 2].join("\n"));
}

#[test]
#[ignore = "needs root and Open MPI 5"]
fn communicators_files_and_pools_work_across_brokers() {
    let out = on_three_brokers(
        r#"cat >uses.py <<'END'
from mpi4py import MPI
world = MPI.COMM_WORLD
ends = world.Create_group(world.group.Incl([0, 2])) if world.rank != 1 else MPI.COMM_SELF
sums = world.gather([comm.allreduce(world.rank) for comm in (world.Dup(), world.Split(world.rank // 2), ends)])
file = MPI.File.Open(world, "data", MPI.MODE_WRONLY | MPI.MODE_CREATE)
file.Write_at_all(world.rank, str(world.rank).encode())
file.Close()
if sums:
    print(sums)
END
        cat >pool.py <<'END'
from mpi4py.futures import MPIPoolExecutor
if __name__ == "__main__":
    with MPIPoolExecutor() as pool:
        print(list(pool.map(abs, [-1, -2, -3])))
END
        flux run -N3 $prefix/bin/python uses.py; cat data; echo
        flux run -N3 $prefix/bin/python -m mpi4py.futures pool.py"#,
    );
    assert_eq!(out, "[[3, 1, 2], [3, 1, 1], [3, 2, 2]]\n012\n[1, 2, 3]");
}

#[test]
#[ignore = "needs root and Open MPI 5"]
fn mpirun_works_inside_a_job() {
    let out = on_three_brokers(
        "flux run -N2 $prefix/bin/mpirun --allow-run-as-root --oversubscribe --bind-to none -n 3 ./sum",
    );
    assert_eq!(out, "3 ranks, 3 on a node, sum to 3\n3 ranks, 3 on a node, sum to 3");
}

#[test]
#[ignore = "needs root, Open MPI 4 and 5, MPICH and the system's libpmix"]
fn other_libraries_stay_on_pmi_1_unless_pmix_is_asked_for() {
    let out = on_three_brokers(
        "mpicc.mpich sum.c -o mpich; mpicc.openmpi sum.c -o four; export OMPI_MCA_btl=self,vader,tcp
        flux run -N2 -o pmix.library=/none sh -c './four; ./mpich'
        flux run -N2 -o pmix.library=/none -o pmi=simple ./four
        flux run -N2 sh -c './sum; ./mpich; ./sum'
        flux run -N2 -o pmi=pmix sh -c './four; ./four; ./sum; ./mpich'
        fails flux run -N2 -o pmi=pmix -o pmix.library=/none ./four | grep -c 'Install it'",
    );
    assert_eq!(out, "2 ranks, 1 on a node, sum to 1\n".repeat(10) + "1");
}

#[test]
#[ignore = "needs root and Open MPI 5"]
fn the_server_has_one_port_and_it_is_only_for_the_jobs_user() {
    let out = on_three_brokers(
        r#"id=$(flux submit -N1 --tasks-per-node=2 sh -c 'echo ${PMIX_SERVER_URI4##*:} >port.$PMIX_RANK; exec ./sum hold')
        eventually 'ls up'
        ss -Hltnp | grep -c "pid=$(pgrep -f 'flux pmix-server'),"
        setpriv --reuid=65534 bash -c "cat </dev/tcp/127.0.0.1/$(<port.0)"
        touch go; flux job attach $id 2>&1 | grep -o 'user 65534\|sum to 1' | sort"#,
    );
    assert_eq!(out, "1\nsum to 1\nuser 65534");
}

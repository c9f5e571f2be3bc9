// SPDX-License-Identifier: MPL-2.0
//! Instances that other launchers start.

use super::isolated;
use crate::harness::assert_mentions;

/// Starts a Slurm of one node, which claims four processors. Nothing else can reach it, so it checks no credentials.
const SLURM: &str = r#"
export SLURM_CONF=$PWD/slurm.conf
mkdir state spool
cat >$SLURM_CONF <<END
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SlurmdParameters=config_overrides
StateSaveLocation=$PWD/state
SlurmdSpoolDir=$PWD/spool
TmpFS=$PWD
NodeName=localhost NodeAddr=127.0.0.1 CPUs=4
PartitionName=all Nodes=ALL Default=YES State=UP
END
slurmctld -D >slurmctld.log 2>&1 &
slurmd -D >slurmd.log 2>&1 &
eventually 'test "$(sinfo -ho %T)" = idle'
"#;

#[test]
#[ignore = "needs root and MPICH"]
fn mpiexec_starts_an_instance() {
    let out = isolated(
        r#"launch() { mpiexec.hydra -launcher fork -n 3 "$@" </dev/null; }
        mpicc.mpich sum.c -o sum
        launch flux pmi exchange | cut -d' ' -f2-7
        launch flux start sh -c 'flux getattr size; flux run -N3 ./sum'
        launch flux start sh -c 'exit 5' >/dev/null 2>&1 || echo exit $?"#,
    );
    assert_eq!(
        out,
        "completed pmi exchange on 3 tasks\n3\n3 ranks, 1 on a node, sum to 3\nexit 5"
    );
}

/// Starts instances with an `mpirun` of Open MPI, and has them run a program that was built by `compile`.
fn check_mpirun(mpirun: &str, compile: &str) {
    let out = isolated(&format!(
        r#"export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_oob_tcp_if_include=lo
        launch() {{ {mpirun} --oversubscribe --bind-to none "$@" </dev/null; }}
        {compile}
        cat >script <<'END'
flux getattr size; flux getattr broker.boot-method; flux getattr broker.mapping; flux run -N3 ./sum
env | grep -E '^(PMIX|PRTE|OMPI)_' | grep -vE '^(PMIX_MCA|OMPI_ALLOW|OMPI_MCA_(btl|oob|pml|rmaps|hwloc|orte_tmp))' || true
grep -c pmix /proc/$(flux getattr broker.pid)/maps || true
END
        launch -n 3 flux start -Stbon.topo=kary:1 sh -e script
        launch -n 2 flux start sh -c 'exit 5' >/dev/null 2>&1 || echo exit $?
        launch -n 1 sh -c 'flux start flux getattr size; flux start flux getattr size'
        export -f launch; export OMPI_MCA_pmix=^flux
        flux start flux run -N1 --tasks-per-node=2 bash -c 'test $PMI_RANK = 0 || launch -n 3 flux start flux getattr size'"#
    ));
    let sum = "3 ranks, 1 on a node, sum to 3";
    assert_eq!(out, format!("3\npmix\n[[0,1,3,1]]\n{sum}\n0\nexit 5\n1\n1\n3"));
}

#[test]
#[ignore = "needs root and Open MPI 4"]
fn a_broker_says_that_it_waits_for_the_others_and_goes_on_when_they_come() {
    let out = isolated(
        r#"export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_oob_tcp_if_include=lo
        cat >rank <<'END'
until test $PMIX_RANK = 0 || grep -qs 'still waiting for a broker' errors; do sleep 0.2; done
exec flux start flux getattr size 2>>errors
END
        mpirun.openmpi --oversubscribe --bind-to none -n 2 sh rank </dev/null"#,
    );
    assert_eq!(out, "2");
}

#[test]
#[ignore = "needs root and Open MPI 4"]
fn mpirun_of_open_mpi_4_starts_an_instance() {
    check_mpirun("mpirun.openmpi", "mpicc.openmpi sum.c -o sum");
}

#[test]
#[ignore = "needs root, MPICH, and Open MPI 5 in CASE_OPENMPI5"]
fn mpirun_of_open_mpi_5_starts_an_instance() {
    let prefix = std::env::var("CASE_OPENMPI5").expect("CASE_OPENMPI5 names the prefix of Open MPI 5");
    // With the system's library hidden, the brokers have to find the one that mpirun has loaded.
    let out = isolated(&format!(
        r#"for library in $(ldconfig -p | awk '/libpmix.so.2/ {{print $NF}}'); do mount --bind /dev/null $library; done
        {prefix}/bin/prterun --allow-run-as-root --map-by :oversubscribe -n 2 /usr/bin/env PATH=$PATH \
            flux start flux getattr size </dev/null"#
    ));
    assert_eq!(out, "2");
    check_mpirun(&format!("{prefix}/bin/mpirun"), "mpicc.mpich sum.c -o sum");
}

#[test]
#[ignore = "needs root, Slurm with its pmix plugin, and Open MPI 4"]
fn srun_starts_an_instance_by_pmix() {
    let out = isolated(&format!(
        r#"{SLURM}
        mpicc.openmpi sum.c -o sum
        srun --mpi=pmix -n3 flux start sh -ec 'flux getattr broker.boot-method; flux run -N3 ./sum'
        srun --mpi=pmix -n2 sh -c 'flux start flux getattr size; true'
        srun --mpi=pmix -n1 sh -c 'flux start flux getattr size; flux start -s2 flux run -N2 ./sum'"#
    ));
    assert_eq!(
        out,
        "pmix\n3 ranks, 1 on a node, sum to 3\n2\n1\n2 ranks, 1 on a node, sum to 1"
    );
}

#[test]
#[ignore = "needs root and Open MPI 4"]
fn brokers_that_lack_libpmix_say_so_and_run_nothing() {
    let out = isolated(
        r#"echo 'mount --bind /dev/null $(ldconfig -p | awk "/libpmix.so.2/ {print \$NF; exit}")
            exec flux start touch ran' >rank
        export OMPI_MCA_oob_tcp_if_include=lo
        fails mpirun.openmpi --allow-run-as-root --oversubscribe -n 2 unshare --mount sh -e rank </dev/null
        test ! -e ran"#,
    );
    assert_mentions(&out, &["can't load libpmix", "LD_LIBRARY_PATH"]);
}

#[test]
#[ignore = "needs root, Slurm, MPICH and Open MPI 4"]
fn srun_starts_an_instance() {
    let out = isolated(&format!(
        r#"{SLURM}
        mpicc.mpich sum.c -o mpich; mpicc.openmpi sum.c -o openmpi
        srun --mpi=pmi2 -n3 flux start sh -ec 'flux getattr size; flux run -N3 ./mpich; flux run -N3 ./openmpi'
        srun --mpi=pmi2 -n2 flux start bash -c 'squeue -ho %i -t running >id; eventually "test -e stop"; exit 5' 2>/dev/null &
        eventually 'test -s id'
        flux proxy slurm:$(cat id) flux getattr size
        touch stop; wait $! || echo exit $?"#
    ));
    let sum = "3 ranks, 1 on a node, sum to 3";
    assert_eq!(out, format!("3\n{sum}\n{sum}\n2\nexit 5"));
}

#[test]
#[ignore = "needs root and Slurm"]
fn srun_without_pmi_is_explained() {
    let out = isolated(&format!("{SLURM} fails srun --mpi=none -n2 flux start true"));
    assert_mentions(&out, &["--mpi=pmi2"]);
}

#[test]
#[ignore = "needs root and Slurm"]
fn a_campaign_goes_on_in_the_next_slurm_job() {
    // Slurm ends a job that is canceled as it does one whose time is up, but without a wait of up to half a minute.
    let out = isolated(&format!(
        r#"{SLURM}
        echo 'test $FLUX_JOB_ATTEMPT = 0 || exit 0; touch started; sleep 300' >job
        srun -t 10 --mpi=pmi2 -n2 flux start -Sstatedir=$PWD/kept bash -ec '
            flux job timeleft | awk "{{print (\$1 > 400 && \$1 <= 600)}}"
            flux submit -t 1h true >/dev/null
            flux submit --requeue bash job >/dev/null
            flux queue drain' >first 2>/dev/null &
        eventually 'test -e started'; cat first; scancel --user=root; wait $! || true
        srun -t 120 --mpi=pmi2 -n2 flux start -Sstatedir=$PWD/kept sh -c '
            flux queue drain; flux jobs -ano "{{name}} {{result}} {{attempts}}" | sort'"#
    ));
    assert_eq!(out, "1\nbash COMPLETED 2\ntrue COMPLETED 1");
}

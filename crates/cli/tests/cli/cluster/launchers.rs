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

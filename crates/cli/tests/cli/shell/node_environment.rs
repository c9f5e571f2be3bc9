// SPDX-License-Identifier: MPL-2.0
//! A task's environment describes its own node, and a program that can't run there says why.

use super::machine;
use crate::harness::{assert_mentions, outside};

#[test]
fn the_launchers_variables_stop_at_the_instance_and_settings_do_not() {
    let script = r#"
        export SLURM_PROCID=0 SLURM_NNODES=9 SLURMD_NODENAME=a PMIX_RANK=0 PALS_RANKID=0 MPI_LOCALRANKID=0
        export SLURM_CONF=/etc/s.conf PMIX_MCA_gds=hash
        flux start sh -c 'env; flux run env; flux exec env' | grep -E '^(SLURM|PMIX|PALS|MPI_)' | sort -u"#;
    assert_eq!(outside(script), "PMIX_MCA_gds=hash\nSLURM_CONF=/etc/s.conf");
}

#[test]
fn the_variables_of_mpirun_are_removed_only_under_it() {
    let script = r#"
        export OMPI_MCA_ess=^singleton OMPI_MCA_orte_launch=1 OMPI_MCA_btl=self OMPI_MCA_orte_tmpdir_base=/t
        names() { flux start flux run -o mpi=none env | grep -o '^OMPI_[^=]*' | sed s/OMPI_MCA_// | sort | xargs; }
        names; OMPI_COMM_WORLD_SIZE=1 names"#;
    assert_eq!(
        outside(script),
        "btl ess orte_launch orte_tmpdir_base\nbtl orte_tmpdir_base"
    );
}

#[test]
fn brokers_that_a_launcher_started_together_do_not_each_run_the_script() {
    let script = r#"
        OMPI_COMM_WORLD_SIZE=2 fails flux start touch ran; PALS_RANKID=1 PMI_SIZE=2 fails flux start touch ran
        PMIX_NAMESPACE=gone PMIX_RANK=0 PMIX_SERVER_URI21=nonsense fails flux start touch ran
        test ! -e ran
        OMPI_COMM_WORLD_SIZE=2 flux start -Sbroker.boot-method=single flux start echo alone"#;
    assert_mentions(
        &outside(script),
        &["without PMI-1", "without PMI-1", "bootstrap by PMIx", "alone"],
    );
}

#[test]
fn a_nested_instance_runs_the_flux_that_submitted_it() {
    let script = r#"
        own=$(command -v flux); mkdir other; printf '#!/bin/sh\necho other\n' >other/flux; chmod +x other/flux
        PATH=$PWD/other:$PATH $own alloc -n1 flux getattr instance-level
        $own alloc -n1 --env='-*' flux getattr instance-level"#;
    assert_eq!(machine(script), "1\n1");
}

#[test]
fn commands_work_with_a_tmpdir_that_cannot_be_made_or_is_too_long_for_a_socket() {
    let script = r#"
        for TMPDIR in /proc/nowhere $PWD/$(printf %0100d 0); do flux proxy $FLUX_URI flux getattr rank; done
        TMPDIR=$SANDBOX/new flux start flux getattr rundir | grep -c /new/; TMPDIR=/proc/nowhere flux start printenv TMPDIR"#;
    assert_eq!(machine(script), "0\n0\n1\n/tmp");
}

#[test]
fn hostname_names_the_node_if_it_is_set() {
    let script = r#"
        check='test "$(printenv HOSTNAME)" = "$(uname -n)" && echo node || echo unset'
        for command in run exec 'alloc -n1'; do HOSTNAME=login flux $command sh -c "$check"; done
        flux run --env=-HOSTNAME sh -c "$check""#;
    assert_eq!(machine(script), "node\nnode\nnode\nunset");
}

#[test]
fn a_missing_tmpdir_is_made_and_an_impossible_one_is_replaced() {
    let script = r#"
        show='stat -c "%n %a" $TMPDIR'; touch file
        TMPDIR=a/b flux run sh -c "$show"; TMPDIR=c flux exec sh -c "$show"
        flux run --env='TMPDIR=d/{{task.id}}' sh -c "$show"
        TMPDIR=$PWD/file flux run printenv TMPDIR 2>err; cat err"#;
    assert_mentions(
        &machine(script),
        &[
            "a/b 700\nc 700\nd/0 700\n/tmp\n",
            "file\" can't be used: Not a directory",
        ],
    );
}

#[test]
fn a_nested_instance_finds_flux_on_a_node_that_lacks_the_named_one() {
    let script = r#"
        PATH=/nowhere $(command -v flux) run flux broker /bin/echo bare
        flux run /nowhere/flux broker echo absolute"#;
    assert_eq!(machine(script), "bare\nabsolute");
}

#[test]
fn a_script_that_cannot_be_run_is_not_said_to_be_missing() {
    let script = r#"
        printf '#! /usr/bin/pyton -u\n' >typo; printf '#!/bin/sh\r\ntrue\r\n' >crlf; printf '\357\273\277#!/bin/false\n' >marked
        chmod +x typo crlf marked
        for name in ./typo crlf ./marked ./absent; do PATH=$PATH:$PWD flux run $name 2>&1 || echo $?; done
        flux exec ./typo 2>&1 || true"#;
    let typo = "./typo: can't run its interpreter \"/usr/bin/pyton\": No such file";
    let parts = [
        typo,
        "127",
        "crlf: it has CRLF",
        "127",
        "byte order mark",
        "126",
        "./absent: No such file",
        "127",
        typo,
    ];
    assert_mentions(&machine(script), &parts);
    assert_mentions(
        &outside("printf '#!/no/sh\n' >s; chmod +x s; flux start ./s 2>&1 || true"),
        &["interpreter"],
    );
}

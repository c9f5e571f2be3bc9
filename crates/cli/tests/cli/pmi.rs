// SPDX-License-Identifier: MPL-2.0
//! PMI for the tasks of a job: the wire protocol along the tree, the C libraries, and `flux pmi`.

use crate::harness::{Sandbox, assert_mentions, configured, inside, outside};

/// Defines `ask LINE` for tasks that run under bash: it sends a request and prints the response.
const ASK: &str = r#"
ask() { echo "$1" >&$PMI_FD; read -r -u $PMI_FD response; echo "$response"; }
init() { ask 'cmd=init pmi_version=1 pmi_subversion=1' >/dev/null; }
export -f ask init
"#;

const CHAIN: &str = "-s3 -Stbon.topo=kary:1";

fn chain(script: &str) -> String {
    Sandbox::new().inside(CHAIN, &format!("{ASK}{script}"))
}

#[test]
fn keys_reach_every_task_of_every_node() {
    let out = chain(
        "flux run -N3 --tasks-per-node=2 flux pmi exchange --count=3 | cut -d' ' -f2-7 | uniq -c | xargs
        flux run -N1 --tasks-per-node=3 flux pmi barrier | cut -d' ' -f2-
        flux run -N2 --requires=rank:1-2 flux pmi barrier | cut -d' ' -f2-",
    );
    let barrier = "completed pmi barrier on";
    assert_eq!(
        out,
        format!("3 completed pmi exchange on 6 tasks\n{barrier} 3 tasks\n{barrier} 2 tasks")
    );
}

#[test]
fn the_placement_and_the_level_are_preset() {
    let out = chain(
        "flux run -N3 --tasks-per-node=2 flux pmi get --ranks=5 PMI_process_mapping flux.taskmap flux.instance-level
        fails flux run -o pmi-simple.nomap flux pmi get PMI_process_mapping",
    );
    assert_mentions(
        &out,
        &[
            "(vector,(0,3,2))\n{\"version\":1,\"map\":[[0,3,2,1]]}\n1\n",
            "is not set",
        ],
    );
}

#[test]
fn c_programs_find_the_libraries_without_help() {
    let sandbox = Sandbox::new();
    sandbox.write("pmi.c", include_str!("../../../libpmi/tests/pmi.c"));
    sandbox.write("pmi2.c", include_str!("../../../libpmi/tests/pmi2.c"));
    let script = "flux pmi install sdk
        for name in pmi pmi2; do cc $name.c -Isdk/include -Lsdk/lib -l$name -o $name; done
        rm -r sdk
        for name in pmi pmi2; do flux run -N3 --tasks-per-node=2 ./$name | sort; done
        flux run -N2 --tasks-per-node=2 --taskmap=cyclic ./pmi | sort | tail -1
        LD_LIBRARY_PATH=/mine flux run sh -c 'test -f $FLUX_PMI_LIBRARY_PATH && echo ${LD_LIBRARY_PATH#*:}'";
    let places: String = (0..6)
        .map(|rank| format!("{rank} of 6, among 2 from {}\n", rank / 2 * 2))
        .collect();
    assert_eq!(
        sandbox.inside(CHAIN, script),
        format!("{places}{places}3 of 4, among 2 from 1\n/mine")
    );
}

#[test]
fn each_program_of_a_jobspec_has_its_appnum() {
    let out = chain(
        r#"task='{"command": ["bash", "-c", "init; echo $PMI_RANK $(ask cmd=get_appnum)"], "slot": "s", "count": {"total": 1}}'
        cat >spec <<END
{"version": 999, "resources": [{"type": "slot", "label": "s", "count": 1, "with": [{"type": "core", "count": 1}]}],
 "tasks": [$task, $task], "attributes": {"system": {"duration": 0, "environment": {"BASH_ENV": "$PWD/functions"}}}}
END
        declare -f ask init >functions
        flux job attach $(flux job submit spec) | sort"#,
    );
    assert_eq!(out, "0 cmd=appnum rc=0 appnum=0\n1 cmd=appnum rc=0 appnum=1");
}

#[test]
fn an_abort_ends_the_job_with_its_code() {
    let out = chain(
        r#"for code in 7 256; do
            flux run -N3 bash -c "init; test \$PMI_RANK = 2 && ask 'cmd=abort exitcode=$code error_msg=no luck'
                ask cmd=barrier_in" 2>&1 || echo exit $?
        done"#,
    );
    assert_mentions(
        &out,
        &["task 2 aborted with code 7: no luck", "exit 7", "code 256", "exit 1"],
    );
}

#[test]
fn a_broken_client_fails_only_its_own_job() {
    let script = r#"other=$(flux submit -o pmi=simple bash -c 'init; touch ready; eventually "test -e go"; ask cmd=get_universe_size')
        eventually 'test -e ready'
        try() { fails flux run -o pmi=simple bash -c "$1; sleep 600"; }
        try 'echo nonsense >&$PMI_FD'
        try 'init; head -c 100000 /dev/zero | tr "\0" x >&$PMI_FD'
        try 'init; yes cmd=get_maxes >&$PMI_FD'
        touch go; flux job attach $other"#;
    let out = configured(
        "",
        "[fake-resources]\nnnodes = 1\ncores-per-node = 2",
        &format!("{ASK}{script}"),
    );
    assert_mentions(
        &out,
        &[
            "task 0 broke the PMI protocol: no cmd= in \"nonsense\"",
            "a request of over",
        ],
    );
    assert_mentions(&out, &["does not read its responses", "cmd=universe_size rc=0 size=1"]);
}

#[test]
fn pmi_can_be_turned_off_but_not_misspelt() {
    let out = inside(
        "PMI_FD=5 FLUX_PMI_LIBRARY_PATH=/stale flux run -o pmi=off env | grep -c PMI || true
        fails flux run -o pmi=off flux pmi --method=simple barrier
        flux run -o pmi=pmi2 printenv PMI_RANK PMI_SIZE | xargs
        fails flux run -o pmi=pals true",
    );
    assert_mentions(
        &out,
        &["0\n", "PMI_FD is not set", "\n0 1\n", "simple, pmi1, pmi2, pmix or off"],
    );
}

#[test]
fn only_several_tasks_are_offered_pmix_and_never_the_submitters() {
    let out = inside(
        "export PMIX_RANK=9 PMIX_NAMESPACE=stale PMIX_SERVER_URI2=stale PMIX_DSTORE_21_BASE_PATH=stale PMIX_MCA_psec=native
        two='-N1 --tasks-per-node=2'
        for options in -n1 '-n1 -o pmi=pmix' '-n1 -o pmi=simple' \"$two -o pmi=off\"; do
            flux run $options env | grep ^PMIX | sort -u
        done
        flux run $two env | grep -E '^PMIX.*stale|^PMIX_RANK' | sort
        flux run $two sh -c 'ls -A $FLUX_JOB_TMPDIR'",
    );
    assert_eq!(out, "PMIX_MCA_psec=native\n".repeat(4) + "PMIX_RANK=0\nPMIX_RANK=1");
}

#[test]
fn a_client_of_a_server_that_has_no_library_fails_its_job_with_advice() {
    let out = inside(
        r#"client='cat </dev/tcp/127.0.0.1/${PMIX_SERVER_URI4##*:}; touch disconnected'
        fails flux run -N1 --tasks-per-node=2 -o pmix.library=./missing.so bash -c "$client"
        test ! -e disconnected"#,
    );
    assert_mentions(&out, &["can't load libpmix", "missing.so", "Install it"]);
}

#[test]
fn a_lone_task_has_a_socket_only_if_it_asks_and_its_instances_are_nested_all_the_same() {
    let out = inside(
        r#"show='echo ${PMI_FD-none} $PMI_RANK $PMI_SIZE ${FLUX_PMI_LIBRARY_PATH##*/}'
        flux run sh -c "$show"; flux run -o pmi=simple sh -c "$show"; flux run flux pmi get flux.instance-level
        echo 'test $(flux getattr parent-uri) = $OUTER && flux getattr instance-level' >inner
        OUTER=$FLUX_URI flux run sh -ec 'flux start sh inner; flux start sh inner'"#,
    );
    assert_eq!(out, "none 0 1 libpmi.so\n18 0 1 libpmi.so\n1\n1\n1");
}

#[test]
fn flux_pmi_works_alone_and_gives_up_in_time() {
    let out = outside(
        "flux pmi -v barrier 2>&1
        flux start flux run -o exit-timeout=none -N1 --tasks-per-node=2 sh -c 'test $PMI_RANK = 1 || flux pmi -t 0.1s barrier' 2>&1 ||
            echo exit $?",
    );
    assert_mentions(
        &out,
        &[
            "0: C: cmd=barrier_in\n0: S: cmd=barrier_out rc=0\nsingleton: completed",
            "timed out",
            "exit 1",
        ],
    );
}

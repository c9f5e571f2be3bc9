// SPDX-License-Identifier: MPL-2.0
//! A queue of many jobs, and one node of several that is broken.

use crate::harness::{Sandbox, assert_mentions, configured};

/// Three nodes that each run one job at a time, however many cores this machine has.
const NODES: &str = "-s3 --conf=sched.node-exclusive=true";

/// Waits for all jobs, and prints how many failed and which nodes are drained.
const REPORT: &str = r#"
    flux queue drain
    echo "$(flux jobs -c0 -f failed -no {id} | wc -l) failed"
    flux resource drain -no 'drained {ranks}: {reason}'"#;

fn run(options: &str, config: &str, script: &str) -> String {
    configured(options, config, &format!("{script}{REPORT}"))
}

fn failures(report: &str) -> usize {
    report.split_once(" failed").unwrap().0.parse().unwrap()
}

/// The program `./p{{node.broker_rank}}` is missing on rank 1 alone.
const MISSING_ON_RANK_1: &str = "for rank in 0 2 3; do ln -s $(type -P true) p$rank; done";

#[test]
fn a_prolog_that_fails_on_most_nodes_loses_no_job() {
    let config = r#"job-manager.prolog = { per-rank = true, command = ["sh", "-c", "test $(flux getattr rank) = 2"] }"#;
    let report = run(NODES, config, "flux submit --quiet --cc=1-20 true");
    assert_eq!(failures(&report), 0);
    assert_mentions(&report, &["drained 0: prolog of job", "drained 1: prolog of job"]);
}

#[test]
fn a_node_that_has_lost_its_run_directory_loses_no_job() {
    let report = run(
        NODES,
        "",
        r#"
        flux run -N3 true
        rundir=$(flux exec -r1 flux getattr rundir); mv $rundir $rundir.away
        flux submit --quiet --cc=1-30 true; flux queue drain
        mv $rundir.away $rundir"#,
    );
    assert_eq!((failures(&report), report.lines().count()), (0, 2), "{report}");
    assert_mentions(&report, &["drained 1: launch of job", "can't create the directory"]);
}

#[test]
fn a_program_that_one_node_lacks_drains_that_node_unless_drains_are_turned_off() {
    let script = format!("{MISSING_ON_RANK_1}; flux submit --quiet --cc=1-20 './p{{{{node.broker_rank}}}}'");
    let report = run(NODES, "", &script);
    assert_eq!((failures(&report), report.lines().count()), (0, 2), "{report}");
    assert_mentions(
        &report,
        &[
            "drained 1: launch of job",
            "./p1: No such file",
            "it then started on rank",
        ],
    );
    assert_eq!(run(NODES, "job-manager.auto-drain = false", &script), "0 failed");
}

#[test]
fn a_node_where_every_job_exits_at_once_is_drained_after_few_of_them() {
    let report = run(
        NODES,
        "",
        "flux submit --quiet --cc=1-200 test '{{node.broker_rank}}' != 1",
    );
    assert!(failures(&report) < 60 && report.lines().count() == 2, "{report}");
    assert_mentions(&report, &["drained 1: jobs fail at once", "exited with exit code 1"]);
}

#[test]
fn jobs_on_two_nodes_drain_only_the_one_that_fails_them() {
    let script = "flux submit --quiet -N2 --cc=1-200 test '{{node.broker_rank}}' != 0";
    let report = run("-s4 --conf=sched.node-exclusive=true", "", script);
    assert!(failures(&report) < 80 && report.lines().count() == 2, "{report}");
    assert_mentions(&report, &["drained 0: jobs fail at once"]);
}

#[test]
fn a_retry_goes_to_another_node_if_one_is_free_and_never_waits_for_one() {
    let script = r#"
        flux run --retry=2 sh -c 'echo {{node.broker_rank}}; test {{attempt}} = 2' 2>/dev/null | xargs
        event $(flux submit -N2 --requires=rank:1-2 sleep inf) start
        flux run --retry=2 sh -c 'echo {{node.broker_rank}}; test {{attempt}} = 2' 2>/dev/null | xargs
        flux cancel --all 2>/dev/null; flux queue drain
        flux run --retry=1 --requires=rank:0 false 2>/dev/null || flux jobs -no {attempts} $(flux job last)"#;
    assert_eq!(Sandbox::new().inside(NODES, script), "0 1 2\n0 0 0\n2");
}

#[test]
fn jobs_that_fail_by_themselves_drain_nothing() {
    let script = r#"
        flux submit --quiet --cc=1-60 false
        flux submit --quiet --cc=1-20 no-such-program
        flux submit --quiet --cc=1-120 test {cc} -le 20 -o {cc} -gt 100"#;
    assert_eq!(run(NODES, "", script), "160 failed");
}

#[test]
fn a_node_under_test_stays_avoided_over_a_reload_of_the_scheduler() {
    let failed = Sandbox::new().inside(
        "-s2 --conf=sched.node-exclusive=true",
        r#"
        last=$(flux submit --cc=1-100 sh -c 'test {{node.broker_rank}} = 0 && sleep inf' | tail -1)
        eventually "flux job explain $last | grep 'avoided, since jobs have failed there'"
        flux module reload sched
        eventually "flux job explain $last | grep 'avoided, since jobs have failed there'"
        flux jobs -c0 -f failed -no {id} | wc -l
        flux cancel --all 2>/dev/null"#,
    );
    assert!(failed.parse::<usize>().unwrap() < 30, "{failed} jobs failed");
}

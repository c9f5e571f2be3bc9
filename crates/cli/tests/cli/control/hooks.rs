// SPDX-License-Identifier: MPL-2.0
//! The prolog, the epilog and housekeeping. Each runs a script of the test, with its own name and its rank.

use super::on_nodes;
use crate::harness::{assert_mentions, outside};

fn hook(name: &str, settings: &str) -> String {
    let command = format!(r#"["sh", "-c", "cd $SANDBOX; exec sh hook {name} $(flux getattr rank)"]"#);
    format!("[job-manager.{name}]\ncommand = {command}\n{settings}\n")
}

const DRAINED: &str = r#"drained() { flux resource drain -no '{ranks} {reason}' | sed 's/job [^ ]*/job ID/'; }
"#;

#[test]
fn hooks_run_around_a_job_in_order() {
    let config = hook("prolog", "per-rank = true") + &hook("epilog", "") + &hook("housekeeping", "");
    let script = r#"
        echo 'echo $1 $FLUX_JOB_RANKS $(test $FLUX_JOB_USERID = $(id -u) && echo $FLUX_JOB_ID) >>log' >hook
        id=$(flux submit -N2 sh -c 'echo task >>log'); event $id clean; events $id
        eventually 'test -z "$(flux housekeeping list -n)"'; sed "s/$id/ID/" log | xargs"#;
    let events = "submit validate depend priority alloc prolog-start prolog-finish start finish epilog-start";
    let log = "prolog 0-1 ID prolog 0-1 ID task task epilog 0-1 ID housekeeping 0-1 ID housekeeping 0-1 ID";
    assert_mentions(
        &on_nodes(2, &config, script),
        &[events, "epilog-finish", "free clean\n", log],
    );
}

#[test]
fn a_failing_prolog_drains_its_node_and_the_job_waits_for_others() {
    let config = hook("prolog", "per-rank = true") + &hook("epilog", "per-rank = true");
    let script = r#"
        echo 'case $1$2 in prolog1) echo no scratch >&2; exit 3;; epilog2) exit 4; esac' >hook
        id=$(flux submit -N3 touch ran); event $id free; test ! -e ran
        flux job eventlog $id | grep -o 'prolog on n1[^"]*'; drained
        results $(flux submit true); echo >hook; flux resource undrain 1-2; results $id"#;
    let expected = "prolog on n1 exited with exit code 3: no scratch\n\
                    1 prolog of job ID exited with exit code 3: no scratch\n\
                    2 epilog of job ID exited with exit code 4\nCOMPLETED\nCOMPLETED";
    assert_eq!(on_nodes(3, &config, &format!("{DRAINED}{script}")), expected);
}

#[test]
fn a_failing_prolog_on_rank_0_alone_ends_the_job_and_drains_nothing() {
    let script = r#"
        echo 'echo no licence >&2; exit 3' >hook
        id=$(flux submit true); results $id; field $id exception.note; drained"#;
    let expected = "FAILED\nprolog exited with exit code 3: no licence";
    assert_eq!(
        on_nodes(2, &hook("prolog", ""), &format!("{DRAINED}{script}")),
        expected
    );
}

#[test]
fn a_hook_that_passes_its_time_limit_is_killed() {
    let config = hook("epilog", "per-rank = true\ntimeout = '0.1s'\nkill-timeout = 0.1");
    let script = r#"
        echo 'trap "" TERM; sleep 300' >hook
        results $(flux submit true); drained"#;
    assert_eq!(
        on_nodes(1, &config, &format!("{DRAINED}{script}")),
        "COMPLETED\n0 epilog of job ID timed out"
    );
}

#[test]
fn canceling_a_job_ends_its_prolog_and_drains_nothing() {
    let script = r#"
        echo 'touch began; exec sleep 300' >hook
        id=$(flux submit true); eventually 'test -e began'; flux cancel $id; results $id; events $id; drained"#;
    let expected = "CANCELED\nsubmit validate depend priority alloc prolog-start exception prolog-finish free clean";
    assert_eq!(
        on_nodes(1, &hook("prolog", "per-rank = true"), &format!("{DRAINED}{script}")),
        expected
    );
}

#[test]
fn a_slow_node_in_housekeeping_holds_up_only_itself_even_over_reloads() {
    let script = r#"
        echo 'test $2 != 1 || { echo run >>runs; exec sleep 300; }' >hook
        results $(flux submit -N3 true); eventually 'test -s runs'
        flux run -N2 true; eventually 'test $(flux housekeeping list -n | wc -l) = 1'
        flux module reload sched; flux module reload job-manager; eventually 'test $(wc -l <runs) = 2'
        flux housekeeping list -no '{nodelist} {pending.nnodes}'; flux resource list -s allocated -no {ranks}
        fails flux housekeeping kill -t n2; flux housekeeping kill -t n1
        eventually 'test -z "$(flux housekeeping list -n)"'; drained"#;
    let output = on_nodes(
        3,
        &hook("housekeeping", "release-after = '0'"),
        &format!("{DRAINED}{script}"),
    );
    assert_mentions(
        &output,
        &[
            "COMPLETED\nn1 1\n1\n",
            "no such housekeeping",
            "1 housekeeping of job ID was killed by signal 15",
        ],
    );
}

#[test]
fn a_hook_needs_a_command() {
    let script = r#"
        for conf in prolog.per-rank=true 'epilog.command=[]' 'plugins=[{"load":"x.so"}]' inactive-age-limit=old; do
            fails flux start --conf=job-manager.$conf true
        done"#;
    assert_mentions(
        &outside(script),
        &[
            "prolog: missing field `command`",
            "expected a program",
            "jobtap",
            "\"old\"",
        ],
    );
}

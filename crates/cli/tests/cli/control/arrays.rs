// SPDX-License-Identifier: MPL-2.0
//! `@ID` and `--index` in the commands that take jobs, and the listings of arrays.

use crate::harness::{assert_mentions, configured, inside};

/// `array OPTION... COMMAND...` submits an array, and sets `a` to `@` and the id of its last job.
const ARRAY: &str = r#"array() { a=@$(flux submit "$@" | tail -1); }"#;

fn run(script: &str) -> String {
    configured("--conf=fake-resources.nnodes=2", "", &format!("{ARRAY}\n{script}"))
}

fn run_tasks(script: &str) -> String {
    inside(&format!("{ARRAY}\n{script}"))
}

#[test]
fn an_array_is_waited_for_and_listed_by_status_and_index() {
    let output = run_tasks(
        r#"array --cc=1-5 sh -c 'exit $(({cc} % 4 == 0 ? 3 : 0))'; flux submit --quiet false
        flux job status $a || echo exit $?
        flux job status --index=5,1-2 $a; flux job status --json --index=3-4 $a | jq .waitstatus || true
        flux jobs -no {cc} $a $a | xargs; flux jobs -no {cc} -f completed --index=2-9 -c2 $a | xargs
        flux jobs --json --index=4 $a | jq -c '[.jobs[].cc]'; flux jobs -n -f running $a
        flux usage -no {njobs} --index=1-2 $a; flux job id $a | wc -l; flux pstree $a | grep -c sh; [ $(flux hostlist $a) = $(flux hostlist instance) ]
        flux jobs --arrays -n; flux jobs --arrays -ano '{njobs} {ncompleted} {nfailed} {ncanceled} {progress} {status}'"#,
    );
    assert_eq!(
        output,
        "exit 3\n0\n768\n1 2 3 4 5\n2 3\n[4]\n2\n5\n1\n5 4 1 0 1.0 FAILED"
    );
}

#[test]
fn the_failed_jobs_of_an_array_are_listed_with_their_inputs_timeouts_included() {
    let output = run_tasks(
        r#"a=@$(flux bulksubmit -t {1} sh -c {0} ::: true 'exit 7' 'sleep inf' :::+ 1h 1h 0.1s | tail -1)
        flux job status $a || true; flux jobs -f failed $a
        flux jobs --arrays --json $a | jq -c '.arrays[] | [.nfailed, .ntimeout]'; flux job usage $a"#,
    );
    let parts = [
        "INPUT",
        "exit 7",
        "sleep inf",
        "[2,1]",
        "longest",
        "timed out",
        "ask for --time-limit=1m",
    ];
    assert_mentions(&output, &parts);
    assert!(!output.contains("true"), "{output}");
}

#[test]
fn commands_act_only_on_the_jobs_of_an_array_to_which_they_apply() {
    let output = run(r#"array --cc=1-6 --urgency=hold -t 1h -S exec.test.run_duration=1h true
        show() { flux jobs -no "$1" $a | xargs; }
        flux job urgency --index=1-2 $a default
        eventually "[ \$(flux jobs -nf running $a | wc -l) = 2 ]"
        flux cancel --index=6 $a 2>&1; event $(flux job id --index=6 $a) clean
        flux job urgency $a 0; show {urgency}
        flux update --index=3 $a duration=2h; flux update --index=3-6 $a duration=+1h name=long; show '{name}:{duration!F}'
        flux job memo --index=2-6 $a step=1; show {user.step}
        flux job requeue --hold --index=2-6 $a; event $(flux job id --index=2 $a) free
        flux job purge --force $a
        flux job raise --type=broken $a; flux job status -e 9 $a 2>&1 || echo exit $?; show {exception.type}
        flux job kill $a 2>&1"#);
    assert_eq!(
        output.lines().collect::<Vec<_>>(),
        [
            "flux-cancel: Canceled 1 job (0 errors)",
            "16 16 0 0 0 0",
            "true:1h true:1h long:3h long:2h long:2h true:1h",
            "1 1 1 1",
            "purged 1 inactive jobs, 0 remaining",
            "flux-job: 1 purged job did not complete",
            "exit 9",
            "broken broken broken broken broken",
            "flux-job: Matched 0 jobs: none is running",
        ]
    );
}

#[test]
fn the_bound_of_an_array_is_changed_and_a_cancel_starts_none_of_its_jobs() {
    let output = run(r#"array --cc=1-600 --max-running=1 -S exec.test.run_duration=1h true
        running() { eventually "[ \$(flux jobs --arrays -no {nrunning} $a) = $1 ]"; }
        running 1; flux update $a max-running=3 max-fails=10%; running 3
        flux jobs --arrays -no '{max_running} {max_fails}'; flux top --once | grep -c "@.* 600 .* RUNNING"
        flux cancel $a 2>&1; flux job status $a || flux jobs -no {attempts} $a | grep -c 1"#);
    assert_eq!(output, "3 10%\n1\nflux-cancel: Canceled 600 jobs (0 errors)\n3");
}

#[test]
fn urgency_and_update_take_many_jobs_and_go_on_after_a_failure() {
    let output = run(r#"flux queue stop --quiet; ids=$(flux submit --cc=1-2 true)
        fails flux job urgency 12345 $ids 3; flux update $ids name=both
        flux jobs -no '{urgency} {name}' $ids | xargs"#);
    assert_mentions(&output, &["unknown job id", "3 both 3 both"]);
}

#[test]
fn the_results_and_the_output_of_an_array_are_taken() {
    let output = run_tasks(
        r#"array --cc=1-3 --flags=waitable sh -c 'echo out {cc}; [ {cc} != 2 ]'
        flux job wait --index=1 $a; flux job wait $a 2>err || echo exit $? $(wc -l <err)
        flux job wait $a 2>/dev/null || echo exit $?
        flux watch --index=1,3 $a | sort | xargs"#,
    );
    assert_eq!(output, "exit 1 1\nexit 2\nout 1 out 3");
}

#[test]
fn a_mistake_in_naming_an_array_is_refused_by_its_cause() {
    let output = run(r#"array --cc=1-20 --urgency=hold true; id=${a#@}
        fails flux cancel --index=1 $id; fails flux cancel --all --index=1; fails flux job status --index=99 $a
        fails flux update $id max-running=2; fails flux update --index=1 $a max-running=2
        fails flux update $a max-running=-1; fails flux job attach $a; fails flux jobs @12345
        fails flux jobs --arrays $(flux submit --urgency=hold true); fails flux update $a colour=red
        flux jobs -n | wc -l"#);
    assert_mentions(
        &output,
        &[
            "--index chooses among the jobs of an array",
            "--index needs an array",
            "has no job with the index 99",
            "bounds of an array: write @",
            "bounds of a whole array",
            "max-running: expected a number",
            "names an array",
            "unknown job",
            "no array has the job",
            "failed for 10 more jobs\n21",
        ],
    );
}

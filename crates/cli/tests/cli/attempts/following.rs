// SPDX-License-Identifier: MPL-2.0
//! Following the output and the events of a job over its attempts.

use crate::harness::{assert_mentions, inside};

/// A task that says its attempt, and exits with 10 plus that until attempt 2.
const TASK: &str = r#"echo 'echo try $FLUX_JOB_ATTEMPT; [ $FLUX_JOB_ATTEMPT = 2 ] || exit 1$FLUX_JOB_ATTEMPT' >task"#;

#[test]
fn a_live_command_shows_each_attempt_in_turn() {
    for command in ["run", "submit --quiet --watch"] {
        let output = inside(&format!(
            "{TASK}
            flux {command} --retry=5 sh task 2>&1; flux {command} --retry=1 sh task 2>/dev/null || echo exit $?"
        ));
        let again = [
            "try 0\n",
            "runs again, since attempt 0 failed",
            "code 10\ntry 1\n",
            "attempt 1 failed",
            "code 11\n",
        ];
        assert_mentions(&output, &again);
        assert!(output.ends_with("try 2\ntry 0\ntry 1\nexit 11"), "{output}");
    }
}

#[test]
fn the_exception_of_a_requeued_attempt_is_told_once_and_not_as_fatal() {
    let output = inside("flux run --retry=1 -t 0.2s sh -c '[ $FLUX_JOB_ATTEMPT = 1 ] || sleep 300' 2>&1 | sed -n 1p");
    assert!(
        output.ends_with("since attempt 0 failed: the time limit was reached (timeout)"),
        "{output}"
    );
}

#[test]
fn attach_shows_the_last_attempt_or_the_chosen_one() {
    let output = inside(&format!(
        "{TASK}
        id=$(flux submit --wait --retry=5 sh task); flux job attach $id 2>&1; flux job attach --tail $id
        for n in 0 1 2; do flux job attach --attempt=$n $id 2>/dev/null || echo exit $?; done
        flux job info $id attempt.1.guest.output | grep -c 'try 1'; flux job wait-event -q -p exec -c3 $id shell.start
        fails flux job attach --attempt=3 $id"
    ));
    assert_mentions(&output, &["has no attempt 3: it had 3 attempts"]);
    assert!(
        output.starts_with("try 2\ntry 2\ntry 0\nexit 10\ntry 1\nexit 11\ntry 2\n1\n"),
        "{output}"
    );
}

#[test]
fn attach_shows_the_attempt_that_ran_if_the_next_never_did() {
    let output = inside(&format!(
        "{TASK}
        id=$(flux submit --retry=1 --retry-delay=1h sh task); event -c2 $id priority; flux cancel $id; event $id clean
        flux job attach $id 2>err || echo exit $?; grep -c 'runs again' err || true; fails flux job info $id R"
    ));
    assert_mentions(&output, &["try 0\nexit 1\n0\n", "attempt.0.R"]);
}

#[test]
fn an_attached_command_follows_a_requeue_and_a_reload() {
    let output = inside(
        r#"
        id=$(flux submit sh -c 'echo try $FLUX_JOB_ATTEMPT; [ $FLUX_JOB_ATTEMPT = 1 ] || sleep 300')
        flux job attach $id >out 2>err & eventually 'grep try out'
        flux job requeue --hold $id; eventually 'grep "runs again" err'; flux module reload job-info
        flux job urgency $id default; wait $!; cat out"#,
    );
    assert_eq!(output, "try 0\ntry 1");
}

#[test]
fn each_attempt_gets_the_whole_input() {
    let output = inside(
        r#"
        seq 100000 | flux run --retry=3 sh -c '[ $FLUX_JOB_ATTEMPT != 0 ] && wc -l && [ $FLUX_JOB_ATTEMPT = 2 ]' 2>/dev/null"#,
    );
    assert_eq!(output, "100000\n100000");
}

#[test]
fn terminating_the_command_ends_a_job_that_has_retries() {
    let output = inside(
        r#"
        flux run --retry=100 sh -c 'echo up; exec sleep 300' >out 2>err & eventually 'grep up out'
        kill $!; wait $! || echo $?; grep -c 'runs again' err || true
        id=$(flux job last); event $id clean; field $id result"#,
    );
    assert_eq!(output, "143\n0\nCANCELED");
}

#[test]
fn ctrl_c_at_the_terminal_of_a_job_is_not_retried() {
    let output = inside(
        r#"
        { eventually 'test -e up' >&2; printf '\3'; } |
            flux run --retry=100 -o pty.interactive sh -c 'touch up; exec sleep 300' >/dev/null 2>&1 || echo $?
        id=$(flux job last); event $id clean; field $id result"#,
    );
    assert_eq!(output, "130\nCANCELED");
}

#[test]
fn the_status_line_names_a_retry_delay() {
    inside(
        "id=$(flux submit --retry=1 --retry-delay=1h false); event -c2 $id priority
        flux job attach --show-status $id 2>err & eventually 'grep \"waits for its retry delay\" err'
        flux cancel $id; wait $! || true",
    );
}

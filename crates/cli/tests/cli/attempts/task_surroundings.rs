// SPDX-License-Identifier: MPL-2.0
//! The variables, directories and output files that the tasks of each attempt get.

use crate::harness::inside;

#[test]
fn each_attempt_has_its_number_and_a_directory_of_its_own() {
    let script = r#"
        flux run --retry=1 sh -c 'echo $FLUX_JOB_ATTEMPT {{attempt}} $(ls $FLUX_JOB_TMPDIR) >>log
            echo $FLUX_JOB_TMPDIR >>directories; touch $FLUX_JOB_TMPDIR/left; test {{attempt}} = 1' 2>/dev/null
        cat log; sort -u directories | wc -l"#;
    assert_eq!(inside(script), "0 0\n1 1\n2");
}

#[test]
fn the_number_reaches_the_script_of_a_nested_instance_and_no_other_job() {
    let script = r#"
        FLUX_JOB_ATTEMPT=7 flux run printenv FLUX_JOB_ATTEMPT
        cat >inner <<'END'
echo ${FLUX_JOB_ATTEMPT-unset} $OUTER $(flux run printenv FLUX_JOB_ATTEMPT) >>log
test $OUTER = 1
END
        flux run --retry=1 '--env=OUTER={{attempt}}' flux start sh inner 2>/dev/null; cat log"#;
    assert_eq!(inside(script), "0\n0 0 0\n1 1 0");
}

#[test]
fn only_a_file_that_no_earlier_attempt_has_written_is_emptied() {
    let script = r#"
        echo stale | tee out err.0 >err.1
        flux run --retry=1 --output=out '--error=err.{{attempt}}' \
            sh -c 'echo out {{attempt}}; echo err {{attempt}} >&2; test {{attempt}} = 1' 2>/dev/null
        cat out err.1"#;
    assert_eq!(inside(script), "out 0\nout 1\nerr 1");
}

#[test]
fn commands_for_tasks_follow_the_present_attempt() {
    let script = r#"
        id=$(flux submit --wait-event=start sleep 300)
        flux job requeue --hold $id; eventually "field $id state | grep -x SCHED"
        fails flux job tasks $id | grep -o 'has not started again'
        flux job exec $id printenv FLUX_JOB_ATTEMPT </dev/null &
        flux job urgency $id default >/dev/null 2>&1; wait $!; flux cancel $id"#;
    assert_eq!(inside(script), "has not started again\n1");
}

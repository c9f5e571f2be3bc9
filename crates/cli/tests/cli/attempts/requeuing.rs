// SPDX-License-Identifier: MPL-2.0
//! When the job manager gives a job another attempt.

use crate::harness::{Sandbox, assert_mentions, configured, inside};

/// `causes ID` prints the cause of each `requeue` event of a job, and `ended ID` waits for its result.
const FUNCTIONS: &str = r#"
causes() { flux job eventlog --format=json "$1" | sed -n '/"name":"requeue"/s/.*"cause":"\([a-z-]*\)".*/\1/p' | xargs; }
ended() { event "$1" clean; echo $(field "$1" result) $(causes "$1"); }
"#;

#[track_caller]
fn run(options: &str, config: &str, script: &str) -> String {
    configured(options, config, &format!("{FUNCTIONS}{script}"))
}

#[test]
fn a_job_is_retried_until_it_succeeds_or_its_retries_run_out() {
    let script = r#"
        good=$(flux submit --urgency=hold --retry=3 sh -c '[ $FLUX_JOB_ATTEMPT = 2 ]')
        bad=$(flux submit --retry=1 false)
        slow=$(flux submit --retry=1 -t 0.2s sleep 300)
        after=$(flux submit --dependency=afterok:$good true)
        unneeded=$(flux submit --dependency=afternotok:$good true)
        flux job urgency $good default >/dev/null
        for id in $good $bad $slow $after $unneeded; do ended $id; done"#;
    let expected = "COMPLETED failure failure\nFAILED failure\nTIMEOUT failure\nCOMPLETED\nFAILED";
    assert_eq!(run("", "", script), expected);
}

#[test]
fn a_job_requeues_itself_and_a_reload_changes_nothing() {
    let script = r#"
        id=$(flux submit sh -c '
            [ $FLUX_JOB_ATTEMPT = 0 ] || exit 0
            trap "touch stopping; until [ -e go ]; do sleep 0.02; done; exit 0" TERM
            (trap "" TERM; flux job requeue $FLUX_JOB_ID); sleep 300 & wait')
        eventually 'test -e stopping'
        flux module reload job-manager; flux module reload job-exec
        touch go; ended $id; fails flux job requeue $id"#;
    assert_mentions(&run("", "", script), &["COMPLETED request\n", "inactive"]);
}

#[test]
fn a_job_that_waits_for_its_retry_can_be_updated_and_canceled() {
    let script = r#"
        id=$(flux submit --urgency=hold false); flux update $id retry=5 retry-delay=3600
        flux job urgency $id default >/dev/null; event $id free
        flux resource list -s allocated -no {ncores}; flux cancel $id; ended $id"#;
    assert_eq!(run("", "", script), "0\nCANCELED failure");
}

#[test]
fn a_requeued_instance_is_reached_at_its_new_address() {
    let script = r#"
        id=$(flux batch -n1 --output=/dev/null --wrap sleep 300)
        first=$(flux uri --wait $id); flux job requeue --hold $id
        eventually "field $id state | grep -x SCHED"; echo "[$(field $id uri)]"
        flux job urgency $id default >/dev/null; eventually "flux proxy $id true"
        [[ $(flux uri $id) != $first ]]; flux cancel $id"#;
    assert_eq!(inside(script), "[]");
}

#[test]
fn a_queue_that_requeues_by_default_keeps_its_jobs_over_a_shutdown() {
    let sandbox = Sandbox::new();
    let options = "-Sstatedir=state --conf=policy.jobspec.defaults.system.requeue=true";
    let first = r#"
        flux submit --wait-event=start sh -c 'test -e again || sleep 300' >kept
        flux submit --dependency=afterok:$(<kept) true >next"#;
    sandbox.inside(options, first);
    let second = "ended $(<kept); ended $(<next)";
    sandbox.write("again", "");
    assert_eq!(
        sandbox.inside(options, &format!("{FUNCTIONS}{second}")),
        "COMPLETED shutdown\nCOMPLETED"
    );
}

#[test]
fn a_job_that_the_end_of_the_allocation_cuts_short_runs_in_the_next() {
    let script = r#"
        outer=$(flux submit flux start -Sstatedir=$PWD/state sh -c '
            flux submit --requeue --wait-event=start sh -c "test -e again || sleep 300" >id; touch ready; sleep 300')
        eventually 'test -e ready'
        flux update $outer duration=$(printf %.0fs $(field $outer runtime | awk '{print $1 + 5}')) || flux cancel $outer
        event $outer clean; touch again
        export -f ended causes; flux start -Sstatedir=$PWD/state bash -c 'ended $(<id)'"#;
    assert_eq!(run("", "", script), "COMPLETED shutdown");
}

#[test]
fn a_mistyped_command_drains_nothing_and_a_program_that_one_node_lacks_drains_that_node() {
    let script = r#"
        ended $(flux submit no-such-program); flux resource drain -no {ranks}
        flux resource drain 1; ended $(flux submit ./late); flux resource undrain 1

        # The program appears between the attempts, as if the second node had it and the first did not.
        echo '[ $(flux getattr rank) = 0 ] || cp /bin/true late' >prolog; ended $(flux submit ./late)
        eventually 'flux resource drain -no {ranks} | grep .'; flux resource drain -no '{ranks} {reason}'"#;
    let config =
        "[job-manager.prolog]\nper-rank = true\ncommand = ['sh', '-c', 'cd $SANDBOX; touch prolog; sh prolog']";
    let expected = [
        "FAILED node-fault\nFAILED\nCOMPLETED node-fault\n0 ",
        "late: No such file",
        "on rank 1",
    ];
    assert_mentions(&run("-s2", config, script), &expected);
}

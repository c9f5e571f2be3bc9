// SPDX-License-Identifier: MPL-2.0
//! Attempts and measured use in listings, and in the commands that sum or explain them.

use crate::harness::{Sandbox, assert_mentions, inside};

/// Fails twice, and then completes.
const THIRD_TIME: &str = r#"id=$(flux submit --wait --retry=3 sh -c '[ $FLUX_JOB_ATTEMPT = 2 ] || exit 3')"#;

#[test]
fn attempts_and_use_are_the_same_after_a_reload_a_restart_and_a_restore() {
    let sandbox = Sandbox::new();
    sandbox.outside("mkdir state");
    let list = "flux job list -a; flux jobs -ano '{attempts} {cpu_time} {max_rss}'";
    let first = format!(
        r#"{THIRD_TIME}
        flux run true; flux submit --quiet --urgency=hold true
        held=$(flux submit --wait-event=start sleep 300); flux job requeue --hold $held; event -c2 $held priority
        ({list}) >before; flux module reload job-list; ({list}) | diff - before
        flux jobs -ano '{{attempts}}' | xargs; flux jobs --json $id | grep -oE '"(attempts|cpu_time|max_rss)":' | xargs
        test $(field $id max_rss) -gt 100000"#
    );
    let output = sandbox.inside("-Sstatedir=state -Scontent.dump=dump.tgz", &first);
    assert_eq!(output, "0 1 1 3\nattempts: cpu_time: max_rss:");
    for options in ["-Sstatedir=state", "-Scontent.restore=dump.tgz"] {
        sandbox.inside(options, &format!("({list}) | diff - before"));
    }
}

#[test]
fn explain_tells_how_each_attempt_ended() {
    let output = inside(&format!(
        "{THIRD_TIME}
        flux job explain $id; flux job explain --json $id; flux job status -v $id 2>&1
        id=$(flux submit --retry=1 --retry-delay=1h false); event -c2 $id priority
        flux job explain $id; field $id contextual_info; flux cancel $id; flux job status $id || echo exit $?"
    ));
    let failed = ") failed: task(s) exited with exit code 3\n";
    assert_mentions(
        &output,
        &[
            "INACTIVE",
            "Attempt 0 (",
            failed,
            "Attempt 1 (",
            failed,
            "Attempt 2 (",
            ") completed\n",
        ],
    );
    assert_mentions(
        &output,
        &[
            r#""cause":"failure""#,
            "exit code 0",
            "waits: retry delay until 2",
            "Attempt 0 (",
        ],
    );
    assert!(output.ends_with("\nretry delay\nexit 1"), "{output}");
}

#[test]
fn requeue_takes_several_jobs_and_names_those_that_it_cannot() {
    let output = inside(
        "running=$(flux submit --wait-event=start sleep 300); held=$(flux submit --urgency=hold true)
        fails flux job requeue $held $running | grep -c $held
        event -c2 $running start; field $running attempts; flux cancel --all 2>/dev/null",
    );
    assert_eq!(output, "1\n2");
}

#[test]
fn job_usage_has_each_attempt_and_advice() {
    let output = inside(&format!(
        "{THIRD_TIME}
        flux job usage $id; flux job usage --json $id
        id=$(flux submit -t 1h --wait-event=start sleep 300)
        eventually \"flux job usage --json $id | grep max_rss\"; flux job usage $id; flux cancel $id
        fails flux job usage $(flux submit --urgency=hold true); flux cancel --all 2>/dev/null"
    ));
    let table = [
        "MAX-RSS",
        "0 REQUEUED",
        "1 REQUEUED",
        "2 COMPLETED",
        "Next time, ask for --time-limit=1m\nIf each task is a single process, --mem=",
    ];
    assert_mentions(&output, &table);
    assert_mentions(
        &output,
        &[r#""cpu_time":"#, "0 RUN", "1h", "may need more", "has not run"],
    );
}

#[test]
fn usage_and_the_timeline_count_every_attempt() {
    let output = Sandbox::new().inside(
        "-s2",
        r#"
        id=$(flux submit -N2 --retry=2 --retry-delay=1h sh -c 'sleep 0.2; false'); event -c2 $id priority
        seconds() { flux usage --by=none -no '{njobs} {node_hours:.8f}' | awk '{print $1, ($2 * 3600 >= '$1')}'; }
        seconds 0.4; flux jobs --timeline=- | grep -c 'attempt 0 was requeued'; flux cancel $id
        flux run -N2 --retry=2 sh -c 'sleep 0.2; false' 2>/dev/null || seconds 1.6
        flux jobs --timeline=- | grep -oE '<title>|2 jobs on 2 nodes' | sort | uniq -c | xargs"#,
    );
    assert_eq!(output, "1 1\n1\n2 1\n1 2 jobs on 2 nodes 4 <title>");
}

#[test]
fn another_user_sees_the_attempts_but_not_their_use_or_keys() {
    let output = inside(&format!(
        "{THIRD_TIME}
        export FLUX_HANDLE_USERID=4242 FLUX_HANDLE_ROLEMASK=0x2
        flux jobs -no '{{attempts}} [{{cpu_time}}{{max_rss}}]' $id; flux job explain $id | grep -c Attempt || true
        fails flux job info $id attempt.0.guest.output; fails flux job attach --attempt=0 $id; fails flux job usage $id"
    ));
    assert_mentions(&output, &["3 []\n0\n", "another user", "another user", "another user"]);
}

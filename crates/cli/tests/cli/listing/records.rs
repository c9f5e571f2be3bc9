// SPDX-License-Identifier: MPL-2.0
//! `flux job eventlog`, `wait-event`, `status` and `info`, and `flux watch`.

use super::inside;
use crate::harness::assert_mentions;

#[test]
fn an_eventlog_is_printed_whole_or_followed_to_its_end() {
    let printed = inside(
        r#"id=$(held echo hi)
        flux job eventlog -F $id >followed & flux job eventlog -F -p output -f json $id >output &
        flux job eventlog -T offset $id | head -1
        fails flux job eventlog -p output $id
        flux job urgency $id default; wait
        flux job eventlog $id | cmp - followed; flux job info $id guest.output | cmp - output
        flux job eventlog -p exec $id | tail -1 | cut -d' ' -f2"#,
    );
    assert_mentions(
        &printed,
        &[
            "0.000000 submit userid=",
            "urgency=0",
            "no key guest.output: it has not run",
            "\ndone",
        ],
    );
}

#[test]
fn wait_event_counts_matches_and_says_why_none_came() {
    let printed = inside(
        r#"id=$(held true)
        for kind in a b a; do flux job raise --severity=5 --type=$kind -m "of $kind" $id; done
        flux job wait-event -v -m type=a -m severity=5 -c2 $id exception | grep -c exception
        flux job wait-event -m 'note=of b' $id exception | cut -d' ' -f2,3
        fails flux job wait-event -t 0.05 $id start
        flux cancel $id; fails flux job wait-event $id start; fails flux job wait-event -p exec $id done
        fails flux job wait-event f99zz start"#,
    );
    assert_mentions(
        &printed,
        &[
            "3\nexception type=\"b\"",
            "timeout",
            "never received",
            "never received",
            "not found",
        ],
    );
}

#[test]
fn a_log_that_the_job_writes_is_followed_from_before_it_exists_until_after_it_is_frozen() {
    let printed = inside(
        r#"id=$(held sh -c 'until test -e go; do sleep 0.02; done; flux kvs eventlog append steps one; flux kvs put k=v')
        flux job wait-event -W -p guest.steps $id one >seen &
        flux job urgency $id default
        fails flux job wait-event -p guest.steps $id one
        touch go; wait $!; cut -d' ' -f2 seen; event $id clean
        flux job wait-event -qp guest.steps $id one; flux job info $id guest.k"#,
    );
    assert_mentions(&printed, &["no key guest.steps", "\none\nv"]);
}

#[test]
fn a_reader_outlives_a_reload_of_job_info() {
    let printed = inside(
        r#"id=$(flux submit sh -c 'echo before; until test -e go; do sleep 0.02; done; echo after')
        flux watch $id >seen &
        eventually 'grep before seen'; flux module reload job-info; touch go; wait $!; cat seen"#,
    );
    assert_eq!(printed, "before\nafter");
}

#[test]
fn status_gives_the_largest_exit_code() {
    let printed = inside(
        r#"ok=$(flux submit true); bad=$(flux submit sh -c 'exit 7'); waits=$(held true); dropped=$(held true)
        flux cancel $dropped
        code() { flux job status "$@" 2>/dev/null && echo 0 || echo $?; }
        code $ok; code $ok $bad $dropped; code $dropped; code -e 42 $bad $dropped; code $waits f99zz
        flux job status -jv $bad 2>&1 || true"#,
    );
    assert_mentions(
        &printed,
        &[
            "0\n7\n1\n42\n1\n",
            "\"result\":2",
            "\"waitstatus\":1792",
            "exited with exit code 7",
        ],
    );
}

#[test]
fn info_gives_each_version_of_the_jobspec() {
    let printed = inside(
        r#"id=$(SECRET=x held -t 1m true); flux update --wait $id duration=2m >/dev/null
        for version in '' --base --original; do flux job info $version $id jobspec; done"#,
    );
    let systems = printed
        .lines()
        .map(|line| line.parse::<serde_json::Value>().unwrap()["attributes"]["system"].take());
    let versions: Vec<_> = systems
        .map(|it| (it["duration"].as_f64().unwrap(), it["environment"]["SECRET"] == "x"))
        .collect();
    assert_eq!(versions, [(120.0, false), (60.0, false), (60.0, true)]);
}

#[test]
fn watch_copies_the_output_of_past_and_present_jobs() {
    let printed = inside(
        r#"flux watch --all 2>/dev/null; fails flux watch >/dev/null
        ended sh -c 'echo past; exit 4' >/dev/null
        flux submit --quiet echo present
        flux watch --all >seen 2>/dev/null || echo $?; sort seen
        flux watch --filter=completed; flux watch --active; fails flux watch f99zz"#,
    );
    assert_mentions(&printed, &["4\npast\npresent\npresent\n", "99zz"]);
}

#[test]
fn a_follower_is_told_when_its_log_is_removed() {
    let printed = inside(
        r#"id=$(flux submit sh -c 'flux kvs eventlog append steps first
            until test -s seen; do sleep 0.02; done; flux kvs unlink steps; exec sleep 300')
        fails sh -c "flux job wait-event -v --waitcreate -p guest.steps $id second >seen""#,
    );
    assert_mentions(&printed, &["guest.steps", "was removed"]);
}

#[test]
fn a_long_eventlog_is_followed_whole_from_wherever_others_have_come() {
    let script = r#"id=$(flux submit --urgency=hold echo out)
        for n in 1 2 3 4; do
            flux job memo $id k$n=$(printf %03000d 0); flux job eventlog --follow $id >seen$n & eventually "grep k$n seen$n"
        done
        flux job urgency $id default >/dev/null; flux job attach $id; wait
        for n in 1 2 3 4; do flux job eventlog $id | cmp - seen$n; done; flux job eventlog --follow $id | cmp - seen1"#;
    assert_eq!(inside(script), "out");
}

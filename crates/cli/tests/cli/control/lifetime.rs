// SPDX-License-Identifier: MPL-2.0
//! Reloading the job manager, and the end and the restart of an instance.

use super::on_nodes;
use crate::harness::{assert_mentions, outside};

#[test]
fn reloads_under_load_lose_no_job_and_repeat_none() {
    let script = r#"
        flux submit --quiet --cc=1-150 sh -c 'echo {cc} >>ran'
        until flux queue drain -t 0.02 2>/dev/null; do flux module reload job-manager; done
        wc -l <ran; sort -u ran | wc -l; flux jobs -c0 -f completed -no {id} | wc -l"#;
    assert_eq!(on_nodes(2, "", script), "150\n150\n150");
}

#[test]
fn a_state_directory_keeps_pending_jobs_and_the_switches_of_queues() {
    let script = r#"
        mkdir state; start() { flux start -Sstatedir=$PWD/state bash -ec "$1"; }
        start 'flux submit -xN1 sleep 300 >running; event $(cat running) start
               flux submit echo resumed >pending; flux queue disable -m closed --quiet'
        start 'field $(cat running) result; flux job attach $(cat pending); fails flux submit true'"#;
    assert_mentions(&outside(script), &["CANCELED\nresumed\n", "disabled: closed"]);
}

#[test]
fn a_batch_script_is_told_of_the_jobs_that_it_left_behind() {
    let script = r#"
        batch() { event $(flux batch -N1 --output=out --wrap "$1") clean; cat out; }
        batch 'flux submit --quiet --cc=1-3 sleep 300'; echo then; batch 'flux run true'"#;
    let output = on_nodes(1, "", script);
    assert_mentions(&output, &["3 jobs were still active", "flux queue drain"]);
    assert!(output.ends_with("then"), "{output}");
}

#[test]
fn a_batch_script_that_was_cut_short_is_not_told_to_wait() {
    let script = r#"
        id=$(flux batch -N1 --output=out --wrap 'flux submit --quiet sleep 300; touch up; flux queue drain')
        eventually 'test -e up'; flux job raise -t timeout $id; event $id clean; cat out"#;
    let output = on_nodes(1, "", script);
    assert!(
        output.ends_with("1 job was still active when the instance ended, and got canceled."),
        "{output}"
    );
}

#[test]
fn the_jobs_of_a_nested_instance_share_its_new_time_limit() {
    let script = r#"
        id=$(flux alloc --bg -N1 -t 1h); inner() { flux proxy $id "$@"; }
        job=$(inner flux submit sleep 300); inner flux job wait-event -q $job start
        flux update $id duration=3h; inner flux job wait-event -q $job resource-update
        for left in $(inner flux job timeleft $job) $(inner flux job timeleft); do echo $((left / 3600)); done"#;
    assert_eq!(on_nodes(1, "", script), "2\n2");
}

/// The first eight records fill the 512 MiB of a message. They share one value, in a key that a pending job ignores.
#[test]
fn jobs_are_found_again_however_large_their_records_are() {
    let script = r#"
        flux submit --cc=1-9 --urgency=hold true | flux job id --to=kvs >keys
        taken=$(flux kvs get --raw $(head -1 keys).{eventlog,jobspec} | wc -c)
        head -c $(((64 << 20) - taken - 16)) /dev/zero | flux kvs put --raw ballast=-
        for key in $(head -8 keys); do flux kvs copy ballast $key.R; done
        flux module remove job-list; flux module reload job-manager
        flux cancel --all 2>&1"#;
    assert_mentions(&on_nodes(1, "", script), &["Canceled 9 jobs"]);
}

#[test]
fn waits_outlast_a_reload_but_not_a_removal() {
    let script = r#"
        id=$(flux submit --flags=waitable sh -c 'until test -e go; do sleep 0.02; done'); event $id start
        flux queue drain & drain=$!; flux queue idle & idle=$!; flux job wait $id & waiter=$!
        for _ in $(seq 20); do flux module reload job-manager; done
        touch go; wait $drain; wait $idle; wait $waiter
        flux module remove job-manager; fails flux queue drain; fails flux job wait"#;
    assert_mentions(
        &on_nodes(1, "", script),
        &["0 jobs", "No service matching", "No service matching"],
    );
}

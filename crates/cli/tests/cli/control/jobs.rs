// SPDX-License-Identifier: MPL-2.0
//! Canceling, signaling, reordering, updating, waiting for and purging jobs.

use super::on_nodes;
use crate::harness::assert_mentions;

#[test]
fn urgency_holds_and_orders_jobs() {
    let script = r#"
        flux queue stop --quiet
        submit() { flux submit --urgency=$1 sh -c "echo $2 >>order"; }
        held=$(submit hold held); submit 5 low; submit 16 first; submit 16 second; raised=$(submit 1 raised)
        flux job urgency $raised expedite
        flux queue start --quiet; flux queue idle >idle
        flux job urgency -v $held default 2>old; flux queue drain
        echo; xargs <order; cat idle old
        fails flux job urgency $held 3"#;
    assert_mentions(
        &on_nodes(1, "", script),
        &[
            "raised first second low held\n1 jobs\nold urgency: job held\n",
            "inactive",
        ],
    );
}

#[test]
fn cancel_selects_by_id_or_by_state() {
    let script = r#"
        running=$(flux submit sleep 300); event $running start
        flux submit --quiet --cc=1-3 true
        flux cancel --dry-run --all 2>&1
        flux cancel --states=pending -m 'no time' 2>&1
        field $(flux job last) exception.note; field $running state
        fails flux cancel f1111zzz $running; results $running
        flux cancel --quiet --all 2>&1
        fails flux cancel; fails flux cancel --all $running; fails flux cancel --user=no-such-user"#;
    let expected = [
        "Would cancel 4 jobs",
        "Canceled 3 jobs (0 errors)\nno time\nRUN\n",
        "unknown job id",
        "CANCELED\nerror",
        "no such user",
    ];
    assert_mentions(&on_nodes(1, "", script), &expected);
}

#[test]
fn only_a_fatal_exception_ends_a_job_and_a_signal_reaches_its_tasks() {
    let script = r#"
        id=$(flux submit sh -c 'trap "echo USR1 >>got" USR1; touch ready; while :; do sleep 0.02; done')
        waiting=$(flux submit true); eventually 'test -e ready'
        flux job raise -s3 -t slow $id the disk -- is 100 times slower
        flux job raiseall -f --states=run notice 2>&1
        flux job kill -s USR1 $id; eventually 'test -s got'; field $id state
        fails flux job kill $waiting; fails flux job raise -t 'two words' $id
        flux job killall 2>&1; flux job raise -t oom $id; results $id; field $id exception.type
        flux job eventlog $id | grep -o 'note="the[^"]*"'"#;
    let expected = [
        "on 1 job",
        "RUN\n",
        "is not running",
        "one word",
        "(-f to confirm)\nFAILED\noom\n",
        "the disk is 100 times slower",
    ];
    assert_mentions(&on_nodes(1, "", script), &expected);
}

#[test]
fn an_update_is_all_or_nothing() {
    let script = r#"
        id=$(flux submit --urgency=hold -t 1m true)
        fails flux update $id name=new cwd=/; fails flux update $id duration=-2m
        flux jobs -no '{name} {duration}' $id
        flux update --wait $id duration=+30s name=007 project=p
        flux job memo $id a.b=1 c=text; flux job memo $id c=null
        flux module reload job-manager
        flux job urgency $id default; event $id clean
        flux jobs -no '{name} {duration} {project} {user.a.b} [{user.c}]' $id
        fails flux update $id name=late"#;
    let expected = [
        "cwd cannot be updated",
        "would leave nothing",
        "true 60.0\n007 90.0 p 1 []\n",
        "inactive",
    ];
    assert_mentions(&on_nodes(1, "", script), &expected);
}

#[test]
fn the_time_limit_of_a_running_job_moves_both_ways() {
    let script = r#"
        id=$(flux submit -t 1h sleep 300); event $id start
        flux update $id duration=+1h; test $(flux job timeleft $id) -gt 7000
        flux update $id duration=inf; flux job timeleft $id
        flux update $id duration=1h
        limit=1; until flux update $id duration=$limit 2>/dev/null; do limit=$((limit + 1)); done
        results $id; flux job timeleft $id"#;
    assert_eq!(on_nodes(1, "", script), "4294967295\nTIMEOUT\n0");
}

#[test]
fn the_result_of_a_waitable_job_is_taken_once() {
    let script = r#"
        id=$(flux submit --flags=waitable sh -c 'exit 5')
        flux job wait $id 2>&1 || echo $?
        flux job wait $id 2>/dev/null || echo $?
        flux job wait $(flux submit --urgency=hold true) 2>&1 || echo $?
        id=$(flux submit --flags=waitable true); test $(flux job wait) = $id
        flux submit --quiet --flags=waitable --cc=0-1 sh -c 'exit {cc}'
        flux job wait --all 2>/dev/null || echo $?
        flux job wait --all; flux job wait 2>&1 || echo $?"#;
    let expected = [
        "exit code 5\n1\n2\n",
        "--flags=waitable\n2\n1\n",
        "no more waitable jobs\n2",
    ];
    assert_mentions(&on_nodes(1, "", script), &expected);
}

#[test]
fn purged_jobs_leave_every_listing_and_the_store() {
    let script = r#"
        fails flux job last
        flux submit --cc=1-5 true >ids; flux queue drain; held=$(flux submit --urgency=hold true)
        flux job last '[:0:-1]' | cmp - ids
        fails flux job purge -f $held; flux job purge --num-limit=2; flux job purge -f --age-limit=1h
        flux job purge -f $(tail -1 ids); flux job purge -f --batch=2 --num-limit=1
        flux jobs -ano {id} | wc -l; flux job last 9 | wc -l
        fails flux kvs ls $(flux job id --to=kvs $(head -1 ids)) >/dev/null
        # An array remembers how its purged jobs ended. Nothing is left of any other job.
        flux run --dependency=afterok:$(head -1 ids) echo remembered
        flux cancel $held; flux queue drain; flux job purge -f $held
        fails flux submit --dependency=afterany:$held true"#;
    let expected = [
        "history is empty",
        "is active",
        "use --force to purge 3 of 5 inactive jobs\npurged 0 inactive jobs, 5 remaining\n",
        "purged 1 inactive jobs, 4 remaining\npurged 3 inactive jobs, 1 remaining\n2\n2\n",
        "remembered\n",
        "unknown job id",
    ];
    assert_mentions(&on_nodes(1, "", script), &expected);
}

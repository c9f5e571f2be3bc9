// SPDX-License-Identifier: MPL-2.0
//! Guests' jobs that run more than once, are measured, or are paused.

use super::on_site;

#[test]
#[ignore = "needs root and MUNGE"]
fn a_guests_job_is_retried_and_measured_by_its_cgroup() {
    let script = r#"
        start
        cat >burn <<'END'
import time
while time.process_time() < 0.3: pass
open("burnt", "w")
time.sleep(300)
END
        id=$(as alice flux submit --retry=1 --output=out sh -c 'echo $FLUX_JOB_ATTEMPT; test {{attempt}} = 1 || exit
            python3 $site/burn >/dev/null 2>&1 & until test -e burnt; do sleep 0.1; done')
        as alice flux job attach $id >/dev/null 2>&1; cat home/alice/out
        as alice flux jobs --json $id | jq '.cpu_time >= 0.3'; leftovers"#;
    assert_eq!(on_site(script), "0\n1\ntrue");
}

#[test]
#[ignore = "needs root and MUNGE"]
fn a_guests_tasks_are_stopped_while_their_broker_hangs() {
    let script = r#"
        start -s2; broker=$(as owner flux exec -r1 flux getattr broker.pid)
        id=$(as alice flux submit --requeue --requires=rank:1 sh -c 'echo $$ >pid; exec sleep 300')
        eventually 'test -s home/alice/pid'; status=/proc/$(<home/alice/pid)/status
        kill -STOP $broker; eventually "grep '^State:.T' $status"
        kill -CONT $broker; eventually "grep '^State:.S' $status"
        as alice flux jobs -no '{state} {attempts}' $id"#;
    assert_eq!(on_site(script), "RUN 1");
}

#[test]
#[ignore = "needs root and MUNGE"]
fn a_munged_that_dies_just_after_the_imps_check_is_the_nodes_fault() {
    let script = r#"
        start
        printf '#!/bin/sh\ntouch ~/checked; until test -e ~/go; do sleep 0.02; done; exec %s "$@"' $site/bin/flux >bin/probe
        id=$(FLUX_SIGN_SHELL=$site/bin/probe as alice flux submit true)
        eventually 'test -e home/alice/checked'; mv munge/socket munge/gone; touch home/alice/go
        eventually 'as owner flux resource drain -no {reason} | grep MUNGE'
        mv munge/gone munge/socket; as owner flux resource undrain 0
        as alice flux job attach $id 2>/dev/null; as alice flux jobs -no {attempts} $id"#;
    assert_eq!(on_site(script), "2");
}

#[test]
#[ignore = "needs root and MUNGE"]
fn a_guests_signed_job_gets_the_memory_that_it_has_grown_to() {
    let script = r#"
        start
        id=$(as alice flux submit --mem=60M --retry=1 --retry-grow=mem=4 python3 -c 'held = b"x" * (120 << 20)')
        as alice flux job wait-event -q $id clean; as alice flux jobs -no '{result} {attempts}' $id; leftovers"#;
    assert_eq!(on_site(script), "COMPLETED 2");
}

#[test]
#[ignore = "needs root and MUNGE"]
fn a_guest_reruns_and_resumes_only_their_own_jobs() {
    let script = r#"
        start
        sweep() { as $1 flux submit --resume --wait --cwd=/ --cc=1-2 sh -c '[ {cc} = 1 ] || echo $MENDED $(id -un) | grep yes'; }
        fails sweep alice >/dev/null; id=$(as alice flux job last)
        fails as bob flux job rerun $id | grep -c 'another user'
        as alice flux job rerun --quiet --watch --env=MENDED=yes @$id
        sweep alice >/dev/null; fails sweep bob >/dev/null
        as owner flux jobs -Aano '{username}' | sort | xargs"#;
    assert_eq!(on_site(script), "1\nyes alice\nalice alice alice bob bob");
}

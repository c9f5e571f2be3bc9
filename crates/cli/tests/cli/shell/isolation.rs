// SPDX-License-Identifier: MPL-2.0
//! One job cannot harm another through the shell host, which all jobs of a node share.

use super::{FUNCTIONS, cluster};
use crate::harness::{assert_mentions, outside};

/// Runs a script on one broker with 64 cores and a hard limit of 128 open files.
fn with_few_descriptors(script: &str) -> String {
    outside(&format!(
        r#"cat >inside.sh <<'INSIDE'
{FUNCTIONS}
submit() {{ flux submit -o cpu-affinity=off "$@"; }}
{script}
INSIDE
        printf '%s\n' '[resource]' 'noverify = true' 'config = [{{ hosts = "a", cores = "0-63" }}]' >conf.toml
        ulimit -n 128; flux start -Shostname=a -c conf.toml bash -e inside.sh"#
    ))
}

#[test]
fn a_task_may_signal_its_parent_and_the_parents_group() {
    let script = r#"
        other=$(submit sh -c 'echo >up; until test -e go; do sleep 0.05; done'); written up
        flux exec sh -c 'echo >exec.up; until test -e go; do sleep 0.05; done; echo exec' & written exec.up
        pester='for signal in $(seq 64); do test $signal = 9 || kill -$signal $PPID -$PPID; done; echo sent'
        run bash -c "$pester"; flux exec bash -c "$pester"
        touch go; wait $!; event $other clean; field $other result"#;
    assert_eq!(cluster(1, script), "sent\nsent\nexec\nCOMPLETED");
}

#[test]
fn a_task_cannot_stop_a_host_that_an_earlier_broker_started() {
    let script = r#"
        echo 'echo >up; until test -e go; do sleep 0.05; done; kill -STOP $PPID' >task
        flux start -Sstatedir=state bash -ec 'flux submit sh task >id
            eventually "test -s up"; flux shutdown --keep-jobs' 2>/dev/null || true
        flux start -Sstatedir=state bash -ec 'touch go; event $(cat id) clean; field $(cat id) result'"#;
    assert_eq!(outside(script), "COMPLETED");
}

#[test]
fn jobs_wait_for_descriptors_and_then_all_run() {
    let script = r#"
        submit --quiet --cc=1-40 --output=out.{cc} sh -c 'echo >up.{cc}; until test -e go; do sleep 0.2; done'
        eventually 'test $(ls up.* | wc -l) -ge 15'; for id in $(flux jobs -no {id}); do event $id start; done
        touch go; flux queue drain; flux jobs -ac0 -no {result} | uniq -c | xargs"#;
    assert_eq!(with_few_descriptors(script), "40 COMPLETED");
}

#[test]
fn a_launch_that_waits_holds_up_no_smaller_one_and_can_be_canceled() {
    let script = r#"
        first=$(submit -n15 sh -c 'echo >up; until test -e go; do sleep 0.2; done'); written up
        canceled=$(submit -n15 touch ran); event $canceled start
        flux job attach $(submit echo small); flux cancel $canceled; event $canceled clean
        touch go; event $first clean; test ! -e ran; field $canceled result"#;
    assert_eq!(with_few_descriptors(script), "small\nCANCELED");
}

#[test]
fn the_wait_for_descriptors_is_no_part_of_the_time_limit() {
    let script = r#"
        first=$(submit -n15 sh -c 'echo >up; until test -e go; do sleep 0.2; done'); written up
        late=$(submit -n15 -t 5s true); event $late start
        event $(submit -t 5s sleep 300) clean
        touch go; flux job attach $late 2>&1; field $late result"#;
    assert_mentions(&with_few_descriptors(script), &["had to wait", "COMPLETED"]);
}

#[test]
fn a_job_that_can_never_have_its_descriptors_is_told_the_limit() {
    let script = "flux job attach $(submit -n21 echo fits) | wc -l; exception $(submit -n40 true)";
    assert_mentions(&with_few_descriptors(script), &["21\n", "open files", "is 128"]);
}

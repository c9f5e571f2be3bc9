// SPDX-License-Identifier: MPL-2.0
//! The tasks of a job that may run again, on a node that is cut off.

use crate::harness::Sandbox;

/// Runs a job on rank 1, and stops that broker until `is_paused PID` holds for the task and for a process that it has
/// left in another session. The task writes all the while, so the host's connection to its broker fills up.
#[track_caller]
fn pause_and_continue(options: &str, is_paused: &str) {
    let script = r#"
        cat >task <<'END'
(setsid sleep 300 >/dev/null 2>&1 & echo $! >orphan)
echo $$ >task.pid
until test -e cut; do sleep 0.02; done
head -c 3M /dev/zero
until test -e go; do sleep 0.02; done
END
        id=$(flux submit --requeue --requires=rank:1 -o cpu-affinity=off OPTIONS sh task)
        eventually 'test -s task.pid'
        broker=$(flux exec -r1 flux getattr broker.pid); kill -STOP $broker; touch cut
        eventually "is_paused $(<task.pid) && is_paused $(<orphan)"
        kill -CONT $broker; eventually "! is_paused $(<orphan)"; touch go
        flux job attach $id | wc -c; field $id attempts"#;
    let script = format!("is_paused() {{ {is_paused}; }}\n{}", script.replace("OPTIONS", options));
    assert_eq!(Sandbox::new().inside("-s2", &script), "3145728\n1");
}

#[test]
fn processes_are_stopped_while_their_broker_hangs() {
    pause_and_continue("", "grep -q '^State:.T' /proc/$1/status");
}

#[test]
#[ignore = "needs root"]
fn a_cgroup_is_frozen_while_its_broker_hangs() {
    let cgroup = "$(findmnt -fnt cgroup2 -o target)$(sed -n s/^0:://p /proc/$1/cgroup)";
    pause_and_continue("--mem=100M", &format!("grep -qx 'frozen 1' {cgroup}/cgroup.events"));
}

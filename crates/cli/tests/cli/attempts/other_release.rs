// SPDX-License-Identifier: MPL-2.0
//! A broker that finds the lock file of a shell host whose protocol it does not speak.

use crate::harness::{assert_mentions, outside};

/// `lock_file RANK BYTES` writes the file of a host of protocol 2. `BYTES` is `\0` for a host that has saved nothing, or
/// else the start of its ledger: `\1`, the rank, `\1`, the incarnation, and the number of jobs.
const FUNCTIONS: &str = r#"
mkdir run
lock_file() { printf "\377\377\377\177\45%s\n\2$2" $(</proc/sys/kernel/random/boot_id) >run/shell-host-$1.keep; }
start() { flux start -Sstatedir=state -Srundir=run --conf=resource.noverify=true "$@"; }
"#;

#[test]
fn running_tasks_stop_the_start_and_are_left_alone() {
    let script = r#"
        start flux submit --quiet --urgency=0 true
        lock_file 1 '\0'
        (flock 9; touch locked; exec sleep 300) 9<run/shell-host-1.keep &
        eventually 'test -e locked'
        contents() { find state run/*.keep -type f -exec cksum {} + | sort; }
        before=$(contents)
        fails start -s2 touch ran
        kill -0 $!; test ! -e ran; test "$before" = "$(contents)"
        kill $!; wait $! || true
        start -s2 sh -c 'flux run -N2 true && flux jobs -no {state}'"#;
    assert_mentions(
        &outside(&format!("{FUNCTIONS}{script}")),
        &[
            "jobs are running on this node under a shell host of another release",
            "Start that release again",
            "SCHED",
        ],
    );
}

#[test]
fn results_that_were_not_stored_stop_the_start_until_they_are_given_up() {
    let script = r#"
        lock_file 0 '\1\0\1\7\1unreadable'
        fails start true
        rm run/shell-host-0.keep
        start flux run echo started"#;
    assert_mentions(
        &outside(&format!("{FUNCTIONS}{script}")),
        &[
            "only that release can read them",
            "flux queue stop --all",
            "flux queue idle",
            "flux shutdown",
            "flux queue start --all",
            "run/shell-host-0.keep",
            "started",
        ],
    );
}

#[test]
fn an_empty_ledger_or_one_from_before_a_reboot_stops_nothing() {
    let script = r#"
        lock_file 0 '\1\0\1\7\0\0'; start flux run echo empty
        printf '\1\3old\2\1\0\1\7\1unreadable' >run/shell-host-0.keep; start flux run echo rebooted"#;
    assert_eq!(outside(&format!("{FUNCTIONS}{script}")), "empty\nrebooted");
}

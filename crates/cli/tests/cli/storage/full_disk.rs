// SPDX-License-Identifier: MPL-2.0
//! A real disk that fills up, and files that reach their limit.

use crate::harness::{Sandbox, assert_mentions};

/// Runs a script that has a small file system of its own at `disk`. `fill` takes all its room, and `start SCRIPT`
/// runs an instance on it.
fn on_small_disk(size: &str, script: &str) -> String {
    let sandbox = Sandbox::new();
    let prelude = r#"fill() { cat /dev/zero >>disk/filler 2>/dev/null || true; }; export -f fill
        free() { df --output=avail -k disk | tail -1; }; export -f free
        start() { flux start -Sstatedir=disk/state bash -ec "$1"; }"#;
    sandbox.write(
        "script",
        format!("mkdir disk; mount -t tmpfs -o size={size},mode=700 none disk\n{prelude}\n{script}"),
    );
    sandbox.outside("unshare --mount bash -e script")
}

/// A job that writes a megabyte and ends while the instance can store nothing, with `break` and `mend` around that.
const RUNNING_JOB: &str = r#"
    flux kvs put k=kept; held=$(flux submit --urgency=hold true)
    flux run sh -c "echo first; until test -e go; do sleep 0.02; done; seq 150000; exit 3" >out 2>/dev/null & run=$!
    eventually "grep first out"; break_disk; touch go
    fails flux kvs put big=$(printf %09999d 0)
    eventually "flux module stats kvs | grep -E \"failed-commits.: ?([3-9]|[0-9]{2})\""
    fails flux submit --env=BIG=$(printf %09999d 0) true; flux kvs get k; flux jobs -no {state} | xargs
    mend_disk; flux kvs put k=again; flux job urgency $held default >/dev/null; event $held clean; flux run echo new
    wait $run || echo $?; cmp out <(echo first; seq 150000); flux jobs -an | wc -l; flux fsck -q"#;

#[test]
#[ignore = "needs root, to mount a file system"]
fn a_full_disk_refuses_new_work_harms_no_job_and_recovers() {
    let functions = "break_disk() { fill; }; mend_disk() { rm disk/filler; }";
    let output = on_small_disk(
        "16M",
        &format!("start '{functions}\n{RUNNING_JOB}'; start 'flux kvs get k'"),
    );
    assert_mentions(
        &output,
        &[
            "No space left",
            "flux-submit: ",
            "No space left",
            "\nkept\nSCHED RUN\nnew\n3\n3\nagain",
        ],
    );
}

#[test]
fn a_limit_on_the_size_of_files_is_borne_like_a_full_disk() {
    let functions = r#"limit() { prlimit --pid=$(flux getattr broker.pid) --fsize=$1:; }
        break_disk() { limit $(cat state/store/*.log | wc -c); }; mend_disk() { limit unlimited; }"#;
    let output = Sandbox::new().inside("-Sstatedir=state", &format!("{functions}\n{RUNNING_JOB}"));
    assert_mentions(
        &output,
        &[
            "File too large",
            "flux-submit: ",
            "File too large",
            "\nkept\nSCHED RUN\nnew\n3\n3",
        ],
    );
}

#[test]
fn a_job_can_be_killed_and_a_node_drained_while_nothing_can_be_written() {
    let script = r#"limit() { prlimit --pid=$(flux getattr broker.pid) --fsize=$1:; }
        id=$(flux submit sh -c 'echo $$ >pid; exec sleep inf'); event $id start; eventually "test -s pid"
        limit 1; fails flux resource drain 0 why; fails flux submit true; fails flux cancel $id
        flux job kill $id; eventually "! kill -0 $(cat pid)"; limit unlimited; event $id clean; field $id returncode
        flux resource drain -no {reason}; eventually "flux kvs get checkpoint.resource | grep why" "#;
    let sandbox = Sandbox::new();
    let output = sandbox.inside("-Sstatedir=state", script);
    assert_mentions(
        &output,
        &["recorded only once", "flux-cancel: ", "too large", "143\nwhy"],
    );
    assert_mentions(&sandbox.inside("-Sstatedir=state", "flux resource drain"), &["why"]);
}

#[test]
#[ignore = "needs root, to mount a file system"]
fn purge_and_gc_free_a_disk_that_is_full_and_has_no_room_for_a_copy() {
    let output = on_small_disk(
        "12M",
        r#"head -c 5000000 /dev/urandom >value
        start 'flux kvs put --raw live=- <value; flux submit --cc=1-30 --quiet --wait seq 3000; flux run echo last >/dev/null
            fill; while flux kvs put --append pad=x 2>/dev/null; do flux kvs put --append pad=$(printf %0300d 0) 2>/dev/null || :; done
            fails flux submit true'
        start 'flux jobs -an | wc -l; fails flux submit true; flux job purge --force --num-limit=1 >/dev/null
            flux gc >/dev/null; test $(free) -gt 400; grep -c start disk/state/store/manifest.json
            flux run echo works; flux fsck -q; kill -9 $(flux getattr broker.pid)' || true
        flux fsck -q --statedir=disk/state; rm disk/filler
        start 'flux kvs get --raw live | cmp - value; flux job attach $(flux job last 2 | tail -1); flux gc >/dev/null; flux fsck -q'"#,
    );
    assert_mentions(
        &output,
        &["No space left", "\n31\n", "No space left", "\n1\nworks\nlast"],
    );
}

#[test]
#[ignore = "needs root, to mount a file system"]
fn a_job_that_has_filled_the_disk_can_be_canceled_and_purged_again_and_again() {
    let rounds = r#"for round in 1 2 3; do
            flux dmesg --clear >/dev/null; id=$(flux submit yes); eventually "flux dmesg | grep \"No space left.*flux gc\""
            fill; while flux kvs put --append pad=$(printf %0300d 0) 2>/dev/null; do :; done; fails flux submit true >/dev/null
            flux cancel $id; event $id clean; field $id status; flux job attach $id 2>&1 | grep -c "rest of the output is lost"
            flux job purge --force $id >/dev/null; flux gc >/dev/null; flux run head -c 2000000 /dev/zero | wc -c
        done; flux fsck -q"#;
    for start in ["start", "TMPDIR=$PWD/disk flux start bash -ec"] {
        assert_eq!(
            on_small_disk("24M", &format!("{start} '{rounds}'")),
            ["CANCELED\n1\n2000000"; 3].join("\n")
        );
    }
}

#[test]
fn jobs_outlast_an_instance_that_ends_and_starts_again_while_nothing_can_be_written() {
    let script = r#"start() { flux start -Sstatedir=state bash -ec "$1"; }
        start 'flux submit --wait-event=start sh -c "echo first; until test -e go; do sleep 0.02; done; seq 20000; exit 3" >running
            flux submit --dependency=afterany:$(cat running) echo second >waiting; flux submit --urgency=hold true >held
            eventually "flux job eventlog -p output $(cat running) | grep first"
            cat state/store/*.log | wc -c >size; prlimit --pid=$(flux getattr broker.pid) --fsize=$(cat size):; touch go
            eventually "flux module stats kvs | grep -E \"failed-commits.: ?[1-9]\""; flux shutdown --keep-jobs' || true
        prlimit --fsize=$(cat size): flux start -Sstatedir=state bash -ec '
            flux jobs -no {state} | sort | xargs; fails flux submit true
            prlimit --pid=$(flux getattr broker.pid) --fsize=unlimited:
            flux job attach $(cat waiting); flux job attach $(cat running) 2>/dev/null | cmp - <(echo first; seq 20000)
            field $(cat running) returncode; flux job urgency $(cat held) default >/dev/null; flux job status $(cat held)'"#;
    assert_mentions(
        &Sandbox::new().outside(script),
        &["DEPEND RUN SCHED", "File too large", "second\n3"],
    );
}

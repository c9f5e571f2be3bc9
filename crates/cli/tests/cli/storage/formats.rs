// SPDX-License-Identifier: MPL-2.0
//! State directories that earlier versions wrote. They are never written again: each later version must open them.

use crate::harness::{Sandbox, assert_mentions};

/// Version 1, after a garbage collection, a checkpoint, some more commits and `kill -9`.
const VERSION_1: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/statedir-v1");

#[test]
fn a_store_of_format_1_opens_whole() {
    let sandbox = Sandbox::new();
    let check = sandbox.outside(&format!(
        "cp -r '{VERSION_1}' state; chmod -R u+w state; flux fsck --statedir=state"
    ));
    assert_mentions(&check, &["keys with", "are sound"]);
    let script = r#"
        flux kvs get run.steps latest.name copied.steps; flux kvs get -N side k; flux kvs ls -1 wide | wc -l
        flux kvs ls -1 empty | wc -l; fails flux kvs get gone >/dev/null
        flux kvs get --raw long | cmp - <(seq 2000); test $(flux kvs get log) = $(seq -s, 40),end
        flux content load sha1-4b1568079f8fc1adcdbff5bf24b9be9fc9e4576d
        flux kvs get --at='{"data":["sha1-3098ab25f5207c4d3ba086e62c6cfeda697cb999"],"type":"dirref","ver":1}' run.steps
        flux jobs -Aano '{name} {status} {returncode} {nodelist} {exception.note}' | sort | tr -s ' ' | sed 's/ $//'
        id() { flux jobs -Aan --name=$1 -o {id}; }
        flux job attach $(id good) 2>errors; cat errors; flux job attach $(id bad) 2>/dev/null || echo $?
        flux job info --original $(id held) jobspec | grep -o '"PATH":"[^"]*"'
        flux cancel $(id held); event $(id dependent) clean; field $(id dependent) exception.type"#;
    let expected = "10\ntest\n10\naside\n100\n0\nblob\n10\n\
        bad FAILED 3 node1\ncanceled CANCELED -128 unwanted\ndependent DEPEND\ngood COMPLETED 0 node1\nheld SCHED\n\
        to stdout\nto stderr\nfailing\n3\n\"PATH\":\"/usr/bin:/bin\"\ndependency";
    assert_eq!(sandbox.inside("-Sstatedir=state", script), expected);
}

/// Commit 1212eea on three nodes that lost power while one job ran, two waited, and housekeeping held a node. One job had
/// shrunk, and one result had not been collected. The job `waiting` has the attributes `retry=often` and `requeue=yes`,
/// which that release stored without giving them a meaning.
const VERSION_1_BUSY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/statedir-v1-busy");

#[test]
fn the_jobs_of_a_busy_instance_of_format_1_go_on() {
    let sandbox = Sandbox::new();
    sandbox.outside(&format!("cp -r '{VERSION_1_BUSY}' state; chmod -R u+w state"));
    let config = r#"
        resource = { noverify = true, config = [{ hosts = "node[1-3]", cores = "0-1" }] }
        job-manager.housekeeping.command = ["sh", "-c", "echo $FLUX_JOB_RANKS >>$SANDBOX/housekeeping"]"#;
    sandbox.write("conf.toml", config);
    // The jobs belong to root, so those that had not started can run only if root runs the test.
    let script = r#"
        id() { flux jobs -Aan --name=$1 -o {id}; }
        flux queue start --quiet; flux queue drain
        for name in housekept limited running shrunk waitable; do
            echo $(flux jobs -no '{name} {status} {nodelist} {attempts} {exception.type}' $(id $name))
        done
        event $(id after) alloc; event $(id waiting) alloc; field $(id waiting) duration
        flux job eventlog $(id shrunk) | grep -o 'resize.*'; field $(id running) user.note
        flux job attach $(id running) 2>/dev/null || true
        flux job wait $(id waitable) 2>&1 | grep -o 'exit code.*'
        eventually 'flux resource list -s allocated -no {ncores} | grep -x 0'; grep -x -m1 2 housekeeping"#;
    let expected = "housekept COMPLETED node3 1\nlimited TIMEOUT node1 1 timeout\nrunning FAILED node2 1 exec\n\
        shrunk CANCELED node1 1 cancel\nwaitable FAILED node1 1\n3600.0\n\
        resize change=\"shrink\" nnodes=1 ranks=\"1\"\nkept\nbegan\nexit code 4\n2";
    assert_eq!(
        sandbox.inside("-s3 --test-hosts='node[1-3]' -c conf.toml -Sstatedir=state", script),
        expected
    );
}

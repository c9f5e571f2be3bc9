// SPDX-License-Identifier: MPL-2.0
//! State directories that earlier versions wrote. They are never written again: each later version must open them.

use crate::harness::{Sandbox, assert_mentions};

/// Version 1, after a garbage collection, a checkpoint, some more commits and `kill -9`.
const VERSION_1: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/statedir-v1");

#[test]
fn a_store_of_format_1_opens_whole() {
    let sandbox = Sandbox::new();
    let check = sandbox.outside(&format!("cp -r '{VERSION_1}' state; chmod -R u+w state; flux fsck --statedir=state"));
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

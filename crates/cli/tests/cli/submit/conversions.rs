// SPDX-License-Identifier: MPL-2.0
//! `flux hostlist`, `flux job id` and `flux job taskmap`.

use super::on_two_nodes;
use crate::harness::{assert_mentions, outside};

#[test]
fn hostlists_are_combined_and_filtered() {
    for (arguments, expected) in [
        ("n1,n2 n3 x", "n[1-3],x"),
        ("-e -d '\\n' 'n[08-10]'", "n08\nn09\nn10"),
        ("-c 'n[1-100000]'", "100000"),
        ("-u n10,n9 n9,a", "a,n[9-10]"),
        ("-i n3,n1,n3 'n[1-4]'", "n[1,3]"),
        ("-m n3,n1,n3 n1", "n[3,3]"),
        ("-X n3,n1 n1,a", "a,n3"),
        ("-x n1 n1,n2,n1", "n2"),
        ("-x 0 -S -L2 c,b,a,d", "a,b"),
        ("-n -1-2 'n[1-4]'", "n[3-4]"),
        ("-L -1 'n[1-4]'", "n4"),
        ("-F n3,n1 'n[1-4]'", "2 0"),
        ("-f foo1 foo2", "foo[1-2]"),
        ("< <(printf '\\357\\273\\277n1\\r\\n\\r\\nn2')", "n[1-2]"),
        ("-qi a b || echo $?", "1"),
    ] {
        assert_eq!(outside(&format!("flux hostlist {arguments}")), expected, "{arguments}");
    }
    let errors = outside("fails flux hostlist 'n[3-1]'; fails flux hostlist -n2 a,b; fails flux hostlist foo1");
    assert_mentions(&errors, &["3-1", "only 2 hosts", "--fallback"]);
}

#[test]
fn hosts_and_task_maps_come_from_the_instance_and_its_jobs() {
    let output = on_two_nodes(
        "id=$(flux submit -N2 -n4 --taskmap=cyclic --wait true)
         for query in '' --to=hosts --taskids=1 --ntasks=0 --nodeid=3 --hostname=2; do flux job taskmap $query $id; done
         flux run --requires=rank:1 flux hostlist -l
         flux resource drain 0 test; flux hostlist -e $id instance avail",
    );
    assert_eq!(
        output,
        "[[0,2,1,2]]\nn0: 0,2\nn1: 1,3\n1,3\n2\n1\nn0\nn1\nn0 n1 n0 n1 n1"
    );
}

#[test]
fn task_maps_and_ids_convert_without_an_instance() {
    let output = outside(
        "flux job taskmap '0,2;1,3'; flux job taskmap --to=pmi '[[0,2,2,1]]'; flux job taskmap --to=multiline '1;0'
         flux job id --to=kvs 65536; echo 0x3a 0.0.0.1 | flux job id --to=f58
         env -u LANG flux job id --to=f58 1; LC_ALL=C flux job id --to=f58 1
         fails flux job id ƒ0; fails flux job taskmap --nodeid=2 '0;1'",
    );
    let converted = "[[0,2,1,2]]\n(vector,(0,2,2))\n0: 1\n1: 0\njob.0000.0000.0001.0000\nƒ21\nƒ2\nƒ2\nf2\n";
    assert_mentions(&output, &[converted, "invalid job id", "only 2 tasks"]);
}

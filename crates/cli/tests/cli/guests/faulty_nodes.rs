// SPDX-License-Identifier: MPL-2.0
//! A node on which the jobs of guests fail at once.

use super::on_site;
use crate::harness::assert_mentions;

#[test]
#[ignore = "needs root and MUNGE"]
fn it_takes_two_guests_to_have_a_node_drained() {
    let output = on_site(
        r#"
        start -s2 --conf=sched.node-exclusive=true
        for user in alice bob; do
            as $user flux submit --quiet --cc=1-80 test '{{node.broker_rank}}' != 1
            as owner flux queue drain
            echo "after $user: [$(as owner flux resource drain -no {ranks})]"
        done
        as owner flux resource drain -no {reason}
        echo "[$(as alice flux resource drain -no {reason})]""#,
    );
    assert_mentions(
        &output,
        &["after alice: []", "after bob: [1]", "in a row", "[jobs fail at once]"],
    );
}

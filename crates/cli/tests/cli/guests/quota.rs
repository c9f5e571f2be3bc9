// SPDX-License-Identifier: MPL-2.0
//! The quota on what a guest's jobs store.

use super::on_site;
use crate::harness::assert_mentions;

#[test]
#[ignore = "needs root, MUNGE and cgroups"]
fn a_guest_cannot_fill_the_disk_with_one_job_or_with_many() {
    let output = on_site(
        r#"mkdir disk; mount -t tmpfs -o size=40M,mode=700,uid=$(id -u owner) none disk
        restart() { as owner flux shutdown --quiet; rm home/owner/uri; start -Sstatedir=$site/disk; }
        write() { as $1 flux run sh -c "yes 0123456789012345678901234567890123456789 | head -c $2" 2>&1 >/dev/null; }
        start -Sstatedir=$site/disk
        write alice 2M; first=$(as alice flux job last); as alice flux run yes 2>&1 >/dev/null || echo failed
        write bob 2M; echo others go on
        write alice 3M | grep -c stored-output || true
        as alice flux run echo small jobs work; as alice flux run --output=file seq 1000000; wc -l <home/alice/file
        restart; write alice 3M | grep -c stored-output || true
        as owner flux job purge --force --num-limit=0 >/dev/null; write alice 3M; echo purged
        restart; write alice 100K; df --output=pcent disk | awk 'END {print ($1 + 0 < 50)}'"#,
    );
    assert_mentions(
        &output,
        &[
            "access.limits.stored-output",
            "failed\nothers go on\n1\nsmall jobs work\n1000000\n1\npurged\n1",
        ],
    );
}

#[test]
#[ignore = "needs root, MUNGE and cgroups"]
fn the_input_that_each_attempt_stores_again_counts() {
    let output = on_site(
        r#"start --conf='access.limits.stored-output="1M"'
        yes 0123456789012345678901234567890123456789 | head -c 300K >input
        fails as alice flux run --retry=100 sh -c 'wc -c >>sizes; false' <input | tail -3
        as alice flux job info $(as alice flux job last) guest.input | jq -r .name | xargs
        uniq -c home/alice/sizes; as alice flux run --retry=1 sh -c 'echo small; test {{attempt}} = 1' 2>/dev/null"#,
    );
    assert_mentions(
        &output,
        &["too large to keep", "header redirect\n", " 4 307200\nsmall\nsmall"],
    );
}

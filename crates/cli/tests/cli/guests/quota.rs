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

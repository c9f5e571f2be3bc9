// SPDX-License-Identifier: MPL-2.0
//! The use that a host measures for each task.

use crate::harness::inside;

/// `burn` holds 64 MiB and uses 0.3 s of a processor, creates the file `burnt`, and then sleeps for as long as it is told.
/// `used ID FILTER` applies a filter of jq to the use of a job's first task.
const FUNCTIONS: &str = r#"
cat >burn <<'END'
#!/usr/bin/env python3
import sys, time
held = b"x" * (64 << 20)
while time.process_time() < 0.3: pass
open("burnt", "w")
time.sleep(float(sys.argv[1]))
END
chmod +x burn
used() { event $1 clean; flux job info $1 guest.exec.tasks | jq -c ".tasks[0].usage | $2"; }
"#;

#[test]
fn a_small_task_is_not_charged_the_memory_of_its_host() {
    // The host holds the input that the first job does not read.
    let script = r#"
        id=$(flux submit -N1 --tasks-per-node=2 -o cpu-affinity=off --wait-event=start sleep 300)
        head -c 30M /dev/zero | flux job attach $id >/dev/null 2>&1 &
        host=$(flux module stats shell-relay | jq '."host-pid"')
        eventually "awk '/VmRSS/ { exit \$2 < 30000 }' /proc/$host/status"
        flux cancel $id; wait $! || true
        used $(flux submit true) '.max_rss > 0 and .max_rss < 8e6 and .cpu_time < 0.3'"#;
    assert_eq!(inside(&format!("{FUNCTIONS}{script}")), "true");
}

#[test]
fn the_children_of_a_script_count_even_if_it_is_killed() {
    let script = r#"
        check='[.cpu_time >= 0.25, .max_rss > 64 * 1048576 and .max_rss < 128 * 1048576]'
        used $(flux submit sh -c './burn 0; exit') "$check"
        rm burnt; id=$(flux submit sh -c './burn 300; exit'); eventually 'test -e burnt'
        flux cancel $id; used $id "$check""#;
    assert_eq!(inside(&format!("{FUNCTIONS}{script}")), "[true,true]\n[true,true]");
}

#[test]
#[ignore = "needs root"]
fn a_cgroup_counts_what_nobody_waits_for_but_not_the_page_cache() {
    let script = r#"
        both='for copy in a b; do (mkdir $copy; cd $copy; ../burn 300 &) >/dev/null 2>&1; done
            until test -e a/burnt -a -e b/burnt; do sleep 0.05; done'
        used $(flux submit --mem=500M sh -c "$both") '[.cpu_time >= 0.6, .max_rss > 128 * 1048576]'
        used $(flux submit --mem=500M sh -c 'head -c 200M /dev/zero >scratch; rm scratch') '.max_rss < 2e7'"#;
    assert_eq!(inside(&format!("{FUNCTIONS}{script}")), "[true,true]\ntrue");
}

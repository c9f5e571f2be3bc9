// SPDX-License-Identifier: MPL-2.0
//! Listings stay the same through whatever makes job-list build them again.

use crate::harness::Sandbox;

/// Makes more jobs than are kept in memory, and a few of other kinds, and saves their listing in `before`.
const FILL: &str = r#"
flux submit --quiet --wait --cc=1-600 --job-name=m{cc} --setattr=exec.test.run_duration=0.001s true
id=$(flux submit --urgency=hold -t 1m false); flux job memo $id note=kept; flux update --wait $id duration=2m >/dev/null
flux job urgency $id default; event $id clean
id=$(flux submit --urgency=hold true); flux submit --quiet --dependency=afterany:$id true
id=$(flux submit --urgency=hold true); flux cancel -m why $id; event $id clean
flux jobs -a -c0 --json >before; flux job stats >>before
"#;

const COMPARE: &str = "(flux jobs -a -c0 --json; flux job stats) | cmp - before";

#[test]
fn a_reload_changes_no_listing() {
    let script = format!(
        "{FILL}
        for module in job-list job-manager; do flux module reload $module; {COMPARE}; done
        flux module remove job-list; fails flux jobs >/dev/null; flux run true; flux module load job-list
        flux jobs -a -c0 -no {{id}} | sort -u | wc -l"
    );
    assert_eq!(Sandbox::new().inside("", &script), "605");
}

#[test]
fn a_restart_changes_no_listing_even_if_the_index_is_damaged_or_gone() {
    let sandbox = Sandbox::new();
    sandbox.outside("mkdir state");
    sandbox.inside("-Sstatedir=state -Scontent.dump=dump.tgz", FILL);
    for harm in [
        "test -s state/job-index.sqlite",
        "yes | head -c 40000 | dd of=state/job-index.sqlite bs=1k seek=8 conv=notrunc",
        "echo nonsense >state/job-index.sqlite",
        "rm state/job-index.sqlite",
    ] {
        sandbox.outside(harm);
        sandbox.inside("-Sstatedir=state", COMPARE);
    }
    sandbox.inside("-Scontent.restore=dump.tgz", COMPARE);
}

#[test]
fn purged_jobs_are_gone_at_once() {
    let script = format!(
        "{FILL}
        oldest=$(flux jobs -a -c0 -no {{id}} | tail -1)
        flux job purge --force --num-limit=2 >/dev/null 2>&1
        flux jobs -f inactive -no {{result}} | xargs; flux jobs --stats-only; fails flux jobs $oldest | grep -c unknown
        flux module reload job-list; flux jobs -an | wc -l"
    );
    assert_eq!(
        Sandbox::new().inside("", &script),
        "CANCELED FAILED\n0 running, 0 completed, 2 failed, 2 pending, 600 inactive purged\n1\n4"
    );
}

/// The index has the rows that the release with store format 1 wrote for the jobs of that state directory.
#[test]
fn an_index_of_an_earlier_release_is_rebuilt_without_a_warning() {
    let (sandbox, data) = (Sandbox::new(), concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data"));
    sandbox.outside(&format!(
        "cp -r '{data}/statedir-v1' state; cp '{data}/job-index-v1.sqlite' state/job-index.sqlite; chmod -R u+w state"
    ));
    let script =
        "flux jobs -A -f inactive -no '{name} {status} {attempts} [{cpu_time}]'; flux dmesg | grep 'job index' || true";
    for _start in 0..2 {
        assert_eq!(
            sandbox.inside("-Sstatedir=state", script),
            "canceled CANCELED 0 []\nbad FAILED 1 []\ngood COMPLETED 1 []"
        );
    }
}

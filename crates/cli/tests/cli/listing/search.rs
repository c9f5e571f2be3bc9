// SPDX-License-Identifier: MPL-2.0
//! `flux pgrep`, `flux pkill`, `flux pstree` and `flux jobs --recursive`.

use super::{inside, on_four_hosts};
use crate::harness::assert_mentions;

#[test]
fn pgrep_finds_jobs_and_pkill_cancels_them() {
    let printed = inside(
        r#"a=$(held --job-name=sim-1 true); b=$(held --job-name=plot true); c=$(held --job-name=sim-2 true)
        names() { flux pgrep -no {name} "$@" 2>/dev/null | xargs; }
        code() { "$@" >/dev/null 2>&1 || echo $?; }
        test "$(flux pgrep plot)" = $b
        names '^sim-\d$'; names $a..$b; names $b..$c sim; names -c1 .; names name:s..-1
        code flux pgrep nothing; code flux pgrep '('; code flux pkill; code flux pkill nothing
        flux pkill --wait sim 2>&1; names .; names -f canceled 1"#,
    );
    assert_eq!(
        printed,
        "sim-1 sim-2\nsim-1 plot\nsim-2\nsim-1\nsim-1\n1\n2\n2\n1\nflux-pkill: Canceled 2 jobs\nplot\nsim-1"
    );
}

#[test]
fn the_jobs_inside_instances_are_shown_as_a_tree_and_as_lists() {
    let printed = on_four_hosts(
        "",
        r#"export FLUX_URI_RESOLVE_LOCAL=t
        ended --job-name=old true >/dev/null
        id=$(flux alloc --bg --job-name=outer -N2)
        FLUX_URI=$(flux uri $id) bash -ec 'flux submit --quiet --cc=1-2 --wait-event=start sleep 600; flux submit --quiet true'
        flux pstree; flux pstree -a --ascii; flux pstree -L0 -C; flux pstree -f pending --skip-root
        flux pstree -Xn --detail-format='{instance.stats:<17} {instance.utilization!P:>4} {instance.resources.all.nnodes:1}'
        flux jobs -R --stats -no {name} | sed "s/$id/ID/"
        flux jobs -R --json $id | grep -o '"name":"sleep"' | wc -l"#,
    );
    let expected = [
        ".\n└── outer\n    └── 2*[sleep]",
        ".\n|-- outer\n|   |-- true:S\n|   `-- 2*[sleep:R]\n`-- old:CD",
        ".\n└─outer",
        "outer\n└── true",
        "PD:1 R:2 CD:0 F:0 100% 2 outer\n                         ├── sleep\n                         └── sleep",
        "1 running, 1 completed, 0 failed, 0 pending, 0 inactive purged\nouter",
        "\nID:\n2 running, 0 completed, 0 failed, 1 pending\ntrue\nsleep\nsleep\n2",
    ];
    assert_eq!(printed, expected.join("\n"));
}

#[test]
fn a_job_that_names_its_own_instance_or_a_dead_one_is_not_followed_for_ever() {
    let printed = inside(
        r#"id=$(flux submit --job-name=liar sleep 600); event $id start
        for uri in $FLUX_URI local://$PWD/gone; do
            flux job memo $id uri=$uri; eventually "test \$(field $id uri) = $uri"; flux pstree --skip-root
        done"#,
    );
    assert_mentions(&printed, &["liar\n└── liar\nliar"]);
}

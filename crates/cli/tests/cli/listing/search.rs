// SPDX-License-Identifier: MPL-2.0
//! `flux pgrep`, `flux pkill`, `flux pstree` and `flux jobs --recursive`.

use super::inside;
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
fn a_job_that_names_its_own_instance_or_a_dead_one_is_not_followed_for_ever() {
    let printed = inside(
        r#"id=$(flux submit --job-name=liar sleep 600); event $id start
        for uri in $FLUX_URI local://$PWD/gone; do
            flux job memo $id uri=$uri; eventually "test \$(field $id uri) = $uri"; flux pstree --skip-root
        done"#,
    );
    assert_mentions(&printed, &["liar\n└── liar\nliar"]);
}

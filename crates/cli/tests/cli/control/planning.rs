// SPDX-License-Identifier: MPL-2.0
//! What the scheduler is told of the nodes that jobs have left, and how it takes Fluxion's module arguments.

use super::on_nodes;
use crate::harness::assert_mentions;

#[test]
fn nodes_in_an_epilog_or_in_housekeeping_are_expected_back_before_their_jobs_limit() {
    for hook in ["epilog", "housekeeping"] {
        let config = format!(
            "[job-manager.{hook}]\ncommand = ['sh', '-c', 'touch $SANDBOX/begun; until test -e $SANDBOX/go; do sleep 0.02; done']"
        );
        let script = r#"
            flux submit --quiet -N1 -t 24h true; eventually 'test -e begun'
            wide=$(flux submit -N2 -t 1h true); long=$(flux submit -N1 -t 23h true)
            for module in sched job-manager; do
                eventually "flux job explain $long | grep 'behind other jobs'"
                flux module reload $module
            done
            eventually "flux job explain $long | grep 'behind other jobs'"
            touch go; results $wide $long"#;
        assert_eq!(on_nodes(2, &config, script), "COMPLETED COMPLETED", "{hook}");
    }
}

#[test]
fn a_script_that_loads_fluxion_configures_the_scheduler() {
    let script = r#"
        flux module remove sched-simple
        flux module load sched-fluxion-resource match-policy=high load-allowlist=node,core 2>&1
        flux module load sched-fluxion-qmanager queue-policy=hybrid queue-params=queue-depth=5
        flux run flux getattr rank
        fails flux module reload sched-fluxion-resource load-file=graph.json
        fails flux module reload sched-fluxion-qmanager queue-polcy=easy
        flux module remove -f sched-fluxion-qmanager; flux run echo still
        flux module remove sched-fluxion-qmanager; flux module remove sched-fluxion-resource; flux module load sched-simple"#;
    let expected = ["load-allowlist has no effect", "\n1\n", "load-file is not supported", "queue-polcy", "still"];
    assert_mentions(&on_nodes(2, "", script), &expected);
}

// SPDX-License-Identifier: MPL-2.0
//! The scheduler's forecasts for nodes in an epilog or in housekeeping, and Fluxion's module arguments.

use serde_json::json;

use super::on_nodes;
use crate::harness::{Sandbox, assert_mentions};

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
    let expected = [
        "load-allowlist has no effect",
        "\n1\n",
        "load-file is not supported",
        "queue-polcy",
        "still",
    ];
    assert_mentions(&on_nodes(2, "", script), &expected);
}

#[test]
fn jobs_that_have_shrunk_keep_what_they_hold_above_the_nodes_over_a_reload() {
    let (mut nodes, mut edges) = (vec![json!({"id": "site", "metadata": {"type": "cluster"}})], Vec::new());
    let mut add = |id: String, parent: &str, metadata| {
        edges.push(json!({"source": parent, "target": id}));
        nodes.push(json!({"id": id, "metadata": metadata}));
    };
    for number in 0..2 {
        let rack = format!("rack{number}");
        add(rack.clone(), "site", json!({"type": "rack", "id": number}));
        add(format!("ssd{number}"), &rack, json!({"type": "ssd", "size": 10}));
        for host in [2 * number, 2 * number + 1].map(|rank| format!("n{rank}")) {
            add(host.clone(), &rack, json!({"type": "node", "name": host}));
        }
    }
    let sandbox = Sandbox::new();
    sandbox.write(
        "graph.json",
        json!({"graph": {"nodes": nodes, "edges": edges}}).to_string(),
    );
    let config = "[resource]\nnoverify = true\nscheduling = 'graph.json'\nconfig = [{ hosts = 'n[0-3]', cores = '0' }]";
    sandbox.write("instance.toml", config);
    let script = r#"
        rack=$(flux submit --resources-shape=slot/rack sleep 300); event $rack start; flux job shrink $rack n1
        other=$(flux submit -N1 --requires=host:n1 sleep 300); event $other start
        flux module reload job-manager; flux run -N1 true; flux jobs -no {state} $rack $other
        flux cancel $rack $other; event $rack clean; event $other clean

        echo "job-manager.housekeeping.command = ['sh', '-c', 'until test -e $PWD/go; do sleep 0.02; done']" |
            cat - instance.toml | flux config load
        id=$(flux submit --resources-shape='[ssd=15;slot=4/node]' sleep 300); event $id start; flux job shrink $id 'n[2-3]'
        flux module reload job-manager; flux resource graph | grep -o 'size 10, .* in use'; field $id state; touch go"#;
    let output = sandbox.inside("-s4 --test-hosts='n[0-3]' --config-path=instance.toml", script);
    assert_eq!(output, "RUN\nRUN\nsize 10, 10 in use\nsize 10, 5 in use\nRUN");
}

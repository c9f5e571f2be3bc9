// SPDX-License-Identifier: MPL-2.0
//! A queue's limits and the site's checks bind what a job gets, when it starts and when it grows.

use super::on_nodes;
use crate::harness::assert_mentions;

#[test]
fn a_job_gets_no_more_than_the_limits_of_its_queue() {
    let config = r#"
        [[resource.config]]
        hosts = "n[0-1]"
        cores = "0-3"
        gpus = "0-3"
        [queues]
        cpu.policy.limits.job-size.max.ngpus = 0
        small.policy.limits.job-size.max.ncores = 2
        single.policy.limits.job-size.max.nnodes = 1
    "#;
    let script = r#"
        flux queue start --all --quiet
        on() { id=$(flux submit -S exec.test.run_duration=1ms "$@" true); event $id clean; field $id nodelist; }
        on -q cpu -N2; fails flux submit -q cpu -N3 true
        on -q small -N2; fails flux submit -q small -N1 --gpus-per-node=1 true
        on -q single -n4; fails flux submit -q single -n5 true
        id=$(flux submit -q single --urgency=hold -N1 --requires=host:n0 true); fails flux update $id queue=cpu"#;
    let expected = [
        "n[2-3]\n",
        "gpu count of 4 exceeds the policy limit of 0\nn[2-3]\n",
        "core count of 4 exceeds the policy limit of 2\nn0\n",
        "exceeds the policy limit of 1\n",
        "gpu count of 4 exceeds the policy limit of 0",
    ];
    assert_mentions(&on_nodes(4, config, script), &expected);
}

#[test]
fn a_growth_passes_the_checks_of_a_submission() {
    let config = "[ingest.validator]\nplugins = ['require-instance']\nrequire-instance.minnodes = 3\n";
    let script = r#"
        id=$(flux submit -N1 sleep 300); event $id start
        flux queue disable -m 'for repair' >/dev/null; fails flux job grow $id -N1; flux queue enable >/dev/null
        fails flux job grow $id -N2; fails flux submit --resources-shape='slot=1+/node' true
        { cat instance.toml; echo '[policy.access]'; echo 'allow-user = []'; } | flux config load
        fails flux job grow $id -N1
        flux config load instance.toml; flux job grow $id -N1"#;
    let expected = [
        "disabled: for repair",
        "jobs of 3 nodes or more",
        "jobs of 3 nodes or more",
        "does not admit",
        "\nn1",
    ];
    assert_mentions(&on_nodes(3, config, script), &expected);
}

#[test]
fn an_exclusion_must_name_what_the_instance_has() {
    let script = r#"
        { cat instance.toml; } | sed 's/^noverify.*/&\nexclude = "n2"/' | flux config load
        fails flux submit --requires=-host:n1,m1 true; fails flux submit --requires='not rank:2-4' true
        flux run --requires='-host:n[0,2] -slow' flux getattr rank
        flux alloc -N1 flux run --requires=-host:n1 echo nested"#;
    assert_mentions(
        &on_nodes(3, "", script),
        &["excludes the host \"m1\"", "excludes rank 3-4", "\n1\nnested"],
    );
}

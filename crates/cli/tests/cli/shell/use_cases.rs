// SPDX-License-Identifier: MPL-2.0
//! The use cases of RFC 14 that need no more than configured nodes: which task runs where.

use crate::harness::configured;

const MACHINE: &str = r#"
[resource]
noverify = true
[[resource.config]]
hosts = "n[0-3]"
cores = "0-15"
memory = "64G"
[[resource.config]]
hosts = "n2"
properties = ["amd-mi50"]
"#;

/// `placed RESOURCES TASKS [SYSTEM]` runs a job, and prints what each task says of itself, in the order of ranks.
const FUNCTIONS: &str = r#"
placed() {
    echo "{version: 999, resources: [$1], tasks: [$2],
        attributes: {system: {duration: 3600, shell: {options: {cpu-affinity: 'off'}}, ${3-}}}}" >spec.yaml
    flux job attach $(flux job submit spec.yaml) | sort -n | cut -d' ' -f2 | xargs
}
slot() { echo "{type: slot, label: $1, count: $2, with: [$3]}"; }
task() { echo "{slot: $1, count: $2, command: [/bin/sh, -c, 'echo {{task.id}} ${3-}{{node.name}}'], ${4-}}"; }
cores() { echo "{type: core, count: $1}"; }
memory() { echo "{type: memory, count: $1, unit: GB}"; }
node='{type: node, count: 1}' one='{per_slot: 1}'
"#;

#[track_caller]
fn placements(script: &str) -> Vec<String> {
    let output = configured("-s4 --test-hosts=n[0-3]", MACHINE, &format!("{FUNCTIONS}{script}"));
    output.lines().map(String::from).collect()
}

/// The hosts of tasks in the order of their ranks, from how many each node has.
fn spread(counts: &[usize]) -> String {
    let hosts = counts
        .iter()
        .enumerate()
        .flat_map(|(node, &count)| vec![format!("n{node}"); count]);
    hosts.collect::<Vec<_>>().join(" ")
}

#[test]
fn slots_of_whole_nodes() {
    let script = r#"
        placed "$(slot s 4 "$node")" "$(task s "$one")"
        placed "$(slot s '{min: 3, max: 30, operator: +, operand: 1}' "$node")" "$(task s "$one")"
        placed "$(slot s 4 "$node")" "$(task s '{per_slot: 5}')"
        placed "$(slot s 4 "$node")" "$(task s '{total: 5}')"
        placed "$(slot s 2 "{type: node, count: 1, with: [$(memory '{min: 4}')]}")" "$(task s '{total: 10}')""#;
    assert_eq!(
        placements(script),
        [&[1; 4][..], &[1; 4], &[5; 4], &[2, 1, 1, 1], &[5, 5]].map(spread)
    );
}

#[test]
fn slots_of_cores_and_memory() {
    let script = r#"
        placed "$(slot s 10 "$(cores 2)")" "$(task s "$one")"
        placed "$(slot s 10 "$(memory '{min: 2}'), $(cores 1)")" "$(task s "$one")"
        slots="$(slot reader 10 "$(cores 1), $(memory 4)"), $(slot db 1 "$(cores 6), $(memory 24)")"
        placed "{type: node, count: 1, with: [$slots]}" "$(task reader "$one" r.), $(task db "$one" db.)""#;
    // An open range gets the most that fits: 21 GB for each slot, so three slots on a node.
    assert_eq!(
        placements(script),
        [spread(&[8, 2]), spread(&[3, 3, 3, 1]), "r.n0 ".repeat(10) + "db.n0"]
    );
}

#[test]
fn an_environment_of_a_task_and_a_constraint() {
    let script = r#"
        says='${FOO-unset}.$BAR.' own='attributes: {environment: {FOO: null, BAR: "2"}}'
        tasks="$(task s "$one" "$says"), $(task s "$one" "$says" "$own")"
        placed "$(slot s 1 "$node")" "$tasks" 'environment: {FOO: set, BAR: "1"}'
        placed "$(slot s 1 "$node")" "$(task s "$one")" 'constraints: {properties: [amd-mi50]}'"#;
    assert_eq!(placements(script), ["set.1.n0 unset.2.n0", "n2"]);
}

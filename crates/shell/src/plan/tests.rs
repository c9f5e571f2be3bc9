// SPDX-License-Identifier: MPL-2.0
//! Layouts for the shapes of RFC 14 and the schemes of RFC 34.

use ferroflux_jobspec::{Jobspec, ShellOptions};
use ferroflux_resource::ResourceSet;
use serde_json::{Value, json};

use super::layout::{LayoutInputs, TaskLayout};

fn vertex(kind: &str, count: impl Into<Value>, with: &[Value]) -> Value {
    json!({"type": kind, "count": count.into(), "with": with})
}

fn slot(label: &str, count: impl Into<Value>, with: &[Value]) -> Value {
    json!({"type": "slot", "label": label, "count": count.into(), "with": with})
}

fn cores(count: u32) -> Value {
    vertex("core", count, &[])
}

fn task(slot: &str, count: Value) -> Value {
    json!({"command": ["a"], "slot": slot, "count": count})
}

/// An R in which the nodes `n0`, `n1` and so on have these cores.
fn granted(cores: &[&str]) -> Value {
    let entry = |(rank, cores): (usize, &&str)| json!({"rank": rank.to_string(), "children": {"core": cores}});
    let entries: Vec<_> = cores.iter().enumerate().map(entry).collect();
    json!({"version": 1, "execution": {"R_lite": entries, "nodelist": [format!("n[0-{}]", cores.len() - 1)]}})
}

fn layout(
    request: Value,
    tasks: &[Value],
    options: Value,
    resources: &Value,
    node: usize,
) -> Result<TaskLayout, String> {
    let jobspec = json!({"version": 999, "resources": [request], "tasks": tasks, "attributes": {}});
    let jobspec = Jobspec::from_value(&jobspec).unwrap();
    let resources: ResourceSet = serde_json::from_value(resources.clone()).unwrap();
    let (options, read_hosts) = (ShellOptions::parse(&options).unwrap(), |hosts: &str| {
        Ok(hosts.parse().unwrap())
    });
    let inputs = LayoutInputs {
        jobspec: &jobspec,
        options: &options,
        resources: &resources,
        read_hosts: &read_hosts,
    };
    TaskLayout::new(&inputs, node)
}

fn placed(request: Value, count: Value, options: Value, cores: &[&str]) -> String {
    layout(request, &[task("s", count)], options, &granted(cores), 0).map_or_else(|error| error, |l| l.taskmap.to_raw())
}

#[test]
fn slots_are_fitted_to_the_nodes() {
    let one_each = |request, cores| placed(request, json!({"per_slot": 1}), Value::Null, cores);
    assert_eq!(one_each(slot("s", 4, &[cores(2)]), &["0-5", "0-1"]), "0-2;3");
    assert_eq!(one_each(slot("s", 3, &[cores(1)]), &["0-7", "0-7"]), "0-1;2");
    assert_eq!(
        one_each(vertex("node", 2, &[slot("s", 2, &[cores(1)])]), &["0-7", "0-1"]),
        "0-1;2-3"
    );
    assert_eq!(one_each(slot("s", "2+", &[cores(2)]), &["0-3", "0-5"]), "0-1;2-4");
    assert_eq!(
        one_each(slot("s", 2, &[vertex("node", 2, &[cores(1)])]), &["0"; 4]),
        "0;;1"
    );
}

#[test]
fn every_kind_of_count_is_met() {
    let on_three = |count, options| {
        placed(
            vertex("node", 3, &[slot("s", 2, &[cores(2)])]),
            count,
            options,
            &["0-3"; 3],
        )
    };
    assert_eq!(on_three(json!({"total": 4}), Value::Null), "0-1;2;3");
    assert_eq!(on_three(json!({"total": 8}), Value::Null), "0-2;3-5;6-7");
    assert_eq!(on_three(json!({"per_slot": 2}), Value::Null), "0-3;4-7;8-11");
    assert_eq!(
        on_three(json!({"per_resource": {"type": "core", "count": 2}}), Value::Null),
        "0-7;8-15;16-23"
    );
    assert_eq!(
        on_three(json!({"per_slot": 1}), json!({"per-resource": {"type": "node"}})),
        "0;1;2"
    );
    assert!(on_three(json!({"per_slot": u64::MAX}), Value::Null).starts_with("too many tasks"));
    let nodes = slot("s", 1, &[vertex("node", 2, &[vertex("socket", 2, &[cores(1)])])]);
    let per = |kind| {
        placed(
            nodes.clone(),
            json!({"per_resource": {"type": kind, "count": 1}}),
            Value::Null,
            &["0-1"; 2],
        )
    };
    assert_eq!([per("node"), per("socket")], ["0;1", "0-1;2-3"]);
}

#[test]
fn a_task_gets_no_cores_of_a_slot_that_has_no_task() {
    let core_counts = |total: u32, node| {
        let request = vertex("node", 2, &[slot("s", 2, &[cores(3)])]);
        let tasks = [task("s", json!({"total": total}))];
        let layout = layout(request, &tasks, Value::Null, &granted(&["0-5"; 2]), node).unwrap();
        let counts = layout.placements.iter().map(|placement| placement.core_count());
        counts.collect::<Vec<_>>()
    };
    assert_eq!(core_counts(3, 0), [3, 3]);
    assert_eq!(core_counts(3, 1), [3]);
    assert_eq!(core_counts(6, 1), [2, 2, 2]);
    assert_eq!(core_counts(14, 1), [1; 7]);
}

#[test]
fn schemes_order_the_ranks_and_keep_the_counts() {
    let mapped = |scheme: &str, value: &str| {
        let options = json!({"taskmap": {"scheme": scheme, "value": value}});
        placed(slot("s", 4, &[cores(1)]), json!({"per_slot": 1}), options, &["0-1"; 2])
    };
    assert_eq!(mapped("cyclic", "1"), "0,2;1,3");
    assert_eq!(mapped("manual", "1-2;0,3"), "1-2;0,3");
    assert_eq!(mapped("hostfile", "n1,n0"), "1,3;0,2");
    assert_eq!(
        mapped("manual", "0-2;3"),
        "the task map puts 3 tasks on node 0, which has 2"
    );
    assert_eq!(
        mapped("hostfile", "n0,x"),
        "the host file names \"x\", which the job lacks"
    );
}

#[test]
fn programs_follow_each_other_each_in_its_own_slots() {
    let request = vertex("node", 2, &[slot("a", 1, &[cores(1)]), slot("b", 1, &[cores(2)])]);
    let tasks = [task("a", json!({"per_slot": 1})), task("b", json!({"per_slot": 2}))];
    let mut resources = granted(&["0-2"; 2]);
    assert!(
        layout(request.clone(), &tasks, Value::Null, &resources, 1)
            .unwrap_err()
            .contains("several kinds")
    );
    let on_both = |cores| ["0", "1"].map(|rank| json!([{"rank": rank, "children": {"core": cores}}]));
    resources["execution"]["slots"] = json!({"a": on_both("2"), "b": on_both("0-1")});
    let layout = layout(request, &tasks, Value::Null, &resources, 1).unwrap();
    assert_eq!(layout.taskmap.to_raw(), "0,2-3;1,4-5");
    let placements = layout.placements.iter().map(|placement| {
        (
            placement.rank,
            placement.program,
            placement.children.to_string(),
            placement.position,
        )
    });
    let expected = [
        (1, 0, "core2".to_owned(), 0),
        (4, 1, "core[0-1]".into(), 0),
        (5, 1, "core[0-1]".into(), 1),
    ];
    assert_eq!(placements.collect::<Vec<_>>(), expected);
}

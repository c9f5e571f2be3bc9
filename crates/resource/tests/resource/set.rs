// SPDX-License-Identifier: MPL-2.0
//! R as JSON, and its algebra against a plain set of resources.

use std::collections::BTreeSet;
use std::sync::Arc;

use ferroflux_format::{Rank, Timestamp};
use ferroflux_resource::{Children, Graph, ResourceSet, SetError};
use proptest::prelude::*;
use serde_json::{Value, json};

use crate::fixture::{ids, read, seeded, set, site_resources};

fn document() -> Value {
    json!({"version": 1, "execution": {
        "R_lite": [
            {"rank": "5", "children": {"core": "0-1"}},
            {"rank": "2-3", "children": {"core": "0-7", "gpu": "0"}},
        ],
        "nodelist": ["a[1-2]", "b"],
        "starttime": 0,
        "expiration": 1700000000,
        "properties": {"fast": "3,5"},
    }})
}

#[test]
fn hosts_follow_ascending_rank_and_a_time_of_zero_is_unset() {
    let resources: ResourceSet = read(&document()).unwrap();
    assert_eq!(resources.to_string(), "rank[2-3]/core[0-7],gpu0 rank5/core[0-1]");
    assert_eq!(resources.host(Rank(5)).unwrap(), "b");
    assert_eq!(
        (resources.starttime, resources.expiration),
        (None, Some(Timestamp::from_secs(1_700_000_000)))
    );
    assert_eq!(
        (resources.node_count(), resources.core_count(), resources.gpu_count()),
        (3, 18, 2)
    );
}

#[test]
fn what_belongs_to_other_schedulers_is_carried() {
    let mut document = document();
    document["scheduling"] = json!({"writer": "TreePool", "children": [{"ranks": "2-3"}]});
    document["attributes"] = json!({"system": {"scheduler": {"queue": "batch"}}});
    let written = json!(read::<ResourceSet>(&document).unwrap());
    assert_eq!(
        (&written["scheduling"], &written["attributes"]),
        (&document["scheduling"], &document["attributes"])
    );
}

#[test]
fn a_graph_alone_gives_the_execution_part() {
    let resources = site_resources();
    assert_eq!(
        format!("{resources} {}", resources.hosts()),
        "rank[0-3]/core[0-3] n[0-3]"
    );
}

#[test]
fn a_broken_set_is_refused_with_the_place_and_the_cause() {
    for (pointer, value, cause) in [
        ("/version", json!(2), "version: expected 1, found 2"),
        (
            "/execution/R_lite/1/rank",
            json!("3-0"),
            "execution.R_lite[1].rank: invalid idset",
        ),
        ("/execution/R_lite/0/rank", json!("3"), "rank 3 more than once"),
        (
            "/execution/R_lite/0/rank",
            json!("5-4000000000"),
            "at most 1048576 ranks",
        ),
        (
            "/execution/R_lite/0/children",
            json!({"cores": "0"}),
            "lists \"cores\" among",
        ),
        (
            "/execution/R_lite/0/children/core",
            json!("0-4000000000"),
            "ids must be below",
        ),
        ("/execution/nodelist", json!(["a"]), "1 hosts for 3 ranks"),
        ("/execution/nodelist", json!([]), "0 hosts for 3 ranks"),
        (
            "/execution/properties",
            json!({"a|b": "2"}),
            "invalid property name \"a|b\"",
        ),
        ("/execution", json!(null), "missing field `execution`"),
    ] {
        let mut document = document();
        *document.pointer_mut(pointer).unwrap() = value;
        let error = read::<ResourceSet>(&document).unwrap_err();
        assert!(error.contains(cause), "{pointer}: {error}");
    }
}

#[test]
fn remapping_counts_ranks_and_cores_from_zero_and_keeps_gpus() {
    let mut resources = set(&[("3", "4-5", "1"), ("7", "2,6", "")]);
    resources.add_property("fast", &ids("7")).unwrap();
    let remapped = resources.remap();
    assert_eq!(
        format!("{remapped} {}", remapped.hosts()),
        "rank0/core[0-1],gpu1 rank1/core[0-1] n[3,7]"
    );
    assert_eq!(remapped.ranks_with("fast"), ids("1"));
}

#[test]
fn reranking_follows_the_hosts() {
    let resources = set(&[("0", "0", ""), ("1", "0-1", "")]);
    let reranked = resources.rerank(&"n1,login,n0".parse().unwrap()).unwrap();
    assert_eq!(
        format!("{reranked} {}", reranked.hosts()),
        "rank0/core[0-1] rank2/core0 n[1,0]"
    );
    assert_eq!(
        resources.rerank(&"n1".parse().unwrap()),
        Err(SetError::MissingHost("n0".into()))
    );
}

#[test]
fn sets_that_disagree_on_a_host_are_not_joined() {
    let other = set(&[("1", "0", "")]).remap();
    assert!(matches!(
        set(&[("0", "1", "")]).union(&other),
        Err(SetError::HostConflict(0, ..))
    ));
}

#[test]
fn local_properties_stay_out_of_allocations() {
    let mut inventory = set(&[("0-3", "0", "")]);
    for name in ["+local", "ssd"] {
        inventory.add_property(name, &ids("1-2")).unwrap();
    }
    let mut allocation = set(&[("2-3", "0", "")]);
    allocation.inherit_properties(inventory.properties());
    assert_eq!(json!(allocation.properties()), json!({"ssd": "2"}));
}

/// Each core and GPU as `(rank, is a GPU, id)`.
type Model = BTreeSet<(u32, bool, u32)>;

fn model(resources: &ResourceSet) -> Model {
    let mut model = Model::new();
    for target in resources.targets() {
        assert_eq!(target.host, Some(format!("n{}", target.rank)));
        model.extend(target.children.cores.iter().map(|id| (target.rank.0, false, id)));
        model.extend(target.children.gpus.iter().map(|id| (target.rank.0, true, id)));
    }
    if let Some(graph) = resources.graph() {
        assert_eq!(self::model(&graph.execution()), model, "the graph is out of step");
    }
    model
}

fn build(model: &Model, with_graph: bool) -> ResourceSet {
    let mut builder = ResourceSet::builder();
    for &(rank, is_gpu, id) in model {
        let mut children = Children::default();
        if is_gpu {
            &mut children.gpus
        } else {
            &mut children.cores
        }
        .insert(id);
        builder.add(Rank(rank), &format!("n{rank}"), &children);
    }
    let mut resources = builder.finish();
    resources.scheduling = with_graph.then(|| Arc::new(Graph::flat(&resources).into()));
    resources
}

fn models() -> impl Strategy<Value = Model> {
    prop::collection::btree_set((0..5u32, any::<bool>(), 0..3u32), 0..16)
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn the_algebra_agrees_with_plain_sets(a in models(), b in models(), graphs in any::<[bool; 2]>()) {
        let (left, right) = (build(&a, graphs[0]), build(&b, graphs[1]));
        prop_assert_eq!(model(&left.union(&right).unwrap()), &a | &b);
        prop_assert_eq!(model(&left.difference(&right)), &a - &b);
        prop_assert_eq!(model(&left.intersection(&right)), &a & &b);
        prop_assert_eq!(left.append(&right).ok().map(|both| model(&both)), a.is_disjoint(&b).then(|| &a | &b));
    }

    #[test]
    fn a_set_survives_json(a in models(), with_graph in any::<bool>()) {
        let written = json!(build(&a, with_graph));
        let back: ResourceSet = read(&written).unwrap();
        prop_assert_eq!(model(&back), a);
        prop_assert_eq!(json!(back), written);
    }

    #[test]
    fn remapping_keeps_the_graph_in_step(a in models()) {
        let remapped = build(&a, true).remap();
        prop_assert_eq!(remapped.graph().unwrap().execution(), remapped.without_scheduling());
    }
}

#[test]
fn memory_is_in_the_difference_or_the_intersection_and_not_in_both() {
    let memory = |set: &ResourceSet| {
        let graph = set.graph().unwrap();
        graph
            .places()
            .map(|place| graph.pool(place))
            .filter(|pool| pool.is("memory"))
            .map(|pool| pool.size)
            .sum::<u64>()
    };
    let node = site_resources().restrict(&ids("0"));
    let divided = |other: &ResourceSet| (memory(&node.intersection(other)), memory(&node.difference(other)));
    assert_eq!(divided(&set(&[("0", "0", "")])), (0, 8));
    assert_eq!(divided(&set(&[("0", "0-3", "")])), (8, 0));

    let graph = node.graph().unwrap();
    let part = |path: &str| crate::fixture::place(graph, &format!("/site/rack0/n0/socket0/{path}"));
    let parts = [(part("core0").part.unwrap(), 1), (part("memory0").part.unwrap(), 3)].into();
    let nodes = vec![ferroflux_resource::graph::NodeSelection {
        node: part("core0").vertex,
        parts,
    }];
    let mut job = set(&[("0", "0", "")]);
    job.scheduling = Some(Arc::new(
        graph
            .subgraph(&ferroflux_resource::Selection {
                vertices: Vec::new(),
                nodes,
            })
            .into(),
    ));
    assert_eq!(divided(&job), (3, 5));
}

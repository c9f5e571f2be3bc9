// SPDX-License-Identifier: MPL-2.0
//! The graph's interfaces (RFC 4), its subgraphs, and how it follows R.

use std::sync::Arc;

use ferroflux_format::Rank;
use ferroflux_resource::graph::{Accumulator, CONTAINMENT, Next, NodeSelection, PoolStatus, UsageMarks, packed};
use ferroflux_resource::{Graph, GraphError, MemorySizes, Selection, Shape};
use serde_json::{Value, json};

use crate::fixture::{Jgf, ids, names, place, read, set, site, site_resources};

#[test]
fn walks_go_in_preorder_and_postorder_and_upwards() {
    let graph = site();
    let (socket, node) = (place(&graph, "/site/rack0/n1/socket1"), place(&graph, "/site/rack0/n1"));
    let walker = graph.walker(CONTAINMENT);
    assert_eq!(names(&graph, walker.preorder(socket)), "socket1 core2 core3 memory1");
    assert_eq!(names(&graph, walker.postorder(socket)), "core2 core3 memory1 socket1");
    assert_eq!(
        names(&graph, walker.upwards().preorder(socket)),
        "socket1 n1 rack0 site"
    );
    assert_eq!(
        names(&graph, graph.walker("power").upwards().preorder(node)),
        "n1 pdu0 feed"
    );
    assert_eq!(names(&graph, graph.roots("power")), "feed");
    assert_eq!(graph.ranks_below(place(&graph, "/feed/pdu1")), ids("2-3"));
}

#[test]
fn filters_prune_stop_and_score_through_another_subsystem() {
    let mut graph = Arc::unwrap_or_clone(site());
    graph.tag(place(&graph, "/feed/pdu1"), "spare", Some(json!(250)));
    let (root, mut scores, mut visited) = (place(&graph, "/site"), Accumulator::default(), 0);
    graph.walker(CONTAINMENT).walk(
        root,
        |visit| {
            visited += 1;
            match &*visit.pool().name() {
                "n3" => Next::Stop,
                _ if visit.pool().is("node") => Next::Prune,
                _ => Next::Descend,
            }
        },
        |visit| {
            let supplies = graph.walker("power").upwards().preorder(visit.place);
            let spare = supplies
                .iter()
                .filter_map(|&supply| graph.pool(supply).tags.get("spare")?.as_u64())
                .sum::<u64>();
            visit.pool().is("node").then(|| scores.push(spare, visit.place));
        },
    );
    assert_eq!(
        (visited, names(&graph, scores.iter().map(|(_, place)| place))),
        (8, "n2 n0 n1".into())
    );
}

#[test]
fn setting_a_part_leaves_other_nodes_alone() {
    let mut graph = Arc::unwrap_or_clone(site());
    let [ours, theirs] = ["n0", "n1"].map(|node| place(&graph, &format!("/site/rack0/{node}/socket0/core1")));
    graph.set_state(ours, PoolStatus::Down);
    graph.tag(ours, "hot", None);
    let back: Graph = read(&json!(graph)).unwrap();
    assert!(back.pool(ours).is_down() && back.pool(ours).tags.contains("hot"));
    assert!(!back.pool(theirs).is_down() && back.pool(theirs).tags.is_empty());
    graph.untag(ours, "hot");
    assert!(graph.pool(ours).tags.is_empty());
}

/// Core 2 and 3 GB of n2, two licences and 100 W.
fn selection(graph: &Graph) -> Selection {
    let part = |name| place(graph, &format!("/site/rack1/n2/socket1/{name}")).part.unwrap();
    let mut vertices =
        [("/site/licence", 2), ("/feed/pdu1", 100)].map(|(path, size)| (place(graph, path).vertex, size));
    vertices.sort();
    let parts = [(part("core2"), 1), (part("memory1"), 3)].into();
    Selection {
        vertices: vertices.into(),
        nodes: vec![NodeSelection {
            node: graph.node(Rank(2)).unwrap(),
            parts,
        }],
    }
}

#[test]
fn a_subgraph_has_what_was_taken_and_all_above_it_and_can_be_found_again() {
    let graph = site();
    let subgraph: Graph = read(&json!(graph.subgraph(&selection(&graph)))).unwrap();
    let taken = subgraph.places().filter(|&place| subgraph.pool(place).exclusive);
    let taken: Vec<_> = taken
        .map(|place| format!("{}={}", subgraph.key(place), subgraph.pool(place).size))
        .collect();
    assert_eq!(taken, ["licence=2", "n2c2=1", "n2s1m=3", "pdu1=100"]);
    let path = "/site/rack1/n2/socket1/core2";
    assert_eq!(
        (subgraph.places().count(), subgraph.uuid(place(&subgraph, path))),
        (9, graph.uuid(place(&graph, path)))
    );
    assert_eq!(graph.locate(&subgraph, false).unwrap(), selection(&graph));

    let smaller = graph.fit(&set(&[("0-1", "0-3", "")])).unwrap();
    assert!(matches!(
        smaller.locate(&subgraph, false),
        Err(GraphError::NotInInventory(_))
    ));
}

#[test]
fn a_nested_instance_sees_its_subgraph_under_its_own_numbers() {
    let graph = site();
    let mut job = set(&[("2", "2", "")]);
    job.scheduling = Some(Arc::new(graph.subgraph(&selection(&graph)).into()));
    let inner = job.remap();
    let graph = inner.graph().unwrap();
    assert_eq!(format!("{} {}", graph.execution(), inner.hosts()), "rank0/core0 n2");
    assert_eq!(MemorySizes::of_graph(graph).of(Rank(0)), 3 << 30);
    assert_eq!(graph.pool(place(graph, "/site/licence")).size, 2);
}

#[test]
fn what_served_only_removed_nodes_goes_with_them_and_comes_back_with_them() {
    let all = site_resources();
    let [first, second] = ["0-1", "2-3"].map(|ranks| all.restrict(&ids(ranks)));
    let graph = first.graph().unwrap();
    assert_eq!(
        names(graph, graph.vertex_ids().map(Into::into)),
        "site licence rack0 n0 n1 feed pdu0"
    );
    let sorted = |graph: &Graph, list: &str| {
        let mut items: Vec<String> = json!(graph)[list]
            .as_array()
            .unwrap()
            .iter()
            .map(Value::to_string)
            .collect();
        items.sort();
        items
    };
    let joined = first.append(&second).unwrap();
    for list in ["nodes", "edges"] {
        assert_eq!(
            sorted(joined.graph().unwrap(), list),
            sorted(all.graph().unwrap(), list)
        );
    }
}

#[test]
fn nodes_are_tied_to_r_by_host_name() {
    let reranked = set(&[("0-3", "0-3", "")])
        .rerank(&"n[3,2,1,0]".parse().unwrap())
        .unwrap();
    let graph = site().fit(&reranked).unwrap();
    assert_eq!(graph.ranks_below(place(&graph, "/site/rack1")), ids("0-1"));
    let error = site().fit(&set(&[("3-4", "0", "")])).unwrap_err();
    assert_eq!(
        error,
        GraphError::MissingNode {
            host: "n4".into(),
            rank: 4
        }
    );
}

#[test]
fn the_packed_form_gives_the_same_graph_and_refuses_stray_indices() {
    let graph = site();
    let mut packed = packed::serialize(&graph, serde_json::value::Serializer).unwrap();
    assert_eq!(packed::deserialize(&packed).unwrap(), graph);
    packed["edges"][0]["lower"]["part"] = json!(99);
    assert!(packed::deserialize(&packed).is_err());
}

#[test]
fn a_tree_joins_like_nodes_and_shows_their_use() {
    let graph = site().fit(&set(&[("0-3", "0-1", "")])).unwrap();
    let pools = site().pools_in(&selection(&site()));
    let usage = UsageMarks {
        allocated: set(&[("2", "1", "")]),
        pools,
        notes: vec![("drained: fan\n".into(), ids("3"))],
    };
    let tree = graph.tree(CONTAINMENT, &usage).to_string();
    for line in [
        "site  (1 of 4 nodes in use)",
        "licence  (size 10, 2 in use)",
        "memory1  (4G, 3G in use)",
        "n[0-1]",
        "core[0-1]  (in use: 1)",
        "n3  (drained: fan\\n)",
    ] {
        assert!(
            tree.lines().any(|drawn| drawn.ends_with(line)),
            "no {line:?} in\n{tree}"
        );
    }
    let power = "feed  (900 W)\n├─ pdu0  (600 W)\n│  └─ n[0-1]\n└─ pdu1  (600 W)\n   └─ n[2-3]\n";
    assert_eq!(graph.tree("power", &UsageMarks::default()).to_string(), power);

    let dot = graph.dot(None, &usage).to_string();
    for line in [
        r#""n2c1" [label="core1", style=filled];"#,
        r#""pdu0" -> "n1" [label="power", style=dashed];"#,
    ] {
        assert!(dot.contains(line), "no {line:?} in\n{dot}");
    }
}

#[test]
fn refining_replaces_pooled_cores_and_keeps_the_rest() {
    let mut jgf = Jgf::default();
    jgf.vertex("n0", None, json!({"type": "node", "name": "n0"}));
    jgf.vertex("cores", Some("n0"), json!({"type": "core", "size": 4}));
    jgf.vertex("disk", Some("n0"), json!({"type": "ssd"}));
    jgf.vertex("pdu", None, json!({"type": "power"}));
    for fed in ["cores", "disk"] {
        jgf.edge("pdu", fed, "power", "supplies");
    }
    let coarse: Graph = read(&jgf.to_json()).unwrap();
    let refined = coarse.refine(|_, shape| Some(Shape::flat(shape.children(), 1 << 30)));
    let fine: Graph = read(&json!(refined)).unwrap();
    assert_eq!(
        names(&fine, fine.places()),
        "n0 ssd core0 core1 core2 core3 memory0 power"
    );
    assert_eq!(
        names(&fine, fine.walker("power").preorder(place(&fine, "/power"))),
        "power ssd"
    );
    assert_eq!(fine.refine(|_, _| Some(Shape::default())), fine);
}

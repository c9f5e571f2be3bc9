// SPDX-License-Identifier: MPL-2.0
//! JGF in and out (RFC 40).

use ferroflux_format::Rank;
use ferroflux_resource::Graph;
use proptest::prelude::*;
use serde_json::{Value, json};

use crate::fixture::{Jgf, place, read, seeded, site};

/// Requires that `written` has all that `given` has.
#[track_caller]
fn assert_covers(written: &Value, given: &Value) {
    match given.as_object() {
        Some(keys) => {
            for (key, value) in keys {
                assert_covers(&written[key], value);
            }
        }
        None => assert_eq!(written, given),
    }
}

#[track_caller]
fn assert_survives(given: &Value) -> Value {
    let written = json!(read::<Graph>(given).unwrap());
    for (list, identity) in [
        ("nodes", ["/id", "/id", "/id"]),
        ("edges", ["/source", "/target", "/metadata/subsystem"]),
    ] {
        let (written, given) = (written[list].as_array().unwrap(), given[list].as_array().unwrap());
        assert_eq!(written.len(), given.len());
        for item in given {
            let same = |other: &&Value| {
                identity
                    .iter()
                    .all(|at| item.pointer(at).is_none_or(|id| other.pointer(at) == Some(id)))
            };
            assert_covers(written.iter().find(same).unwrap(), item);
        }
    }
    assert_eq!(
        json!(read::<Graph>(&written).unwrap()),
        written,
        "a second round trip changed it"
    );
    written
}

#[test]
fn nothing_that_was_read_is_lost() {
    let mut jgf = Jgf::site();
    let metadata = json!({
        "type": "ssd", "name": "scratch", "size": 3, "unit": "TiB", "uuid": "0b9f3c1e-52aa-4e0d-9d6b-7f1c2a3b4c5d",
        "properties": {"model": "x9", "wear": 0.25}, "tags": ["new"], "state": "degraded", "ephemeral": {"a": "b"},
    });
    jgf.vertex("disk", Some("n1"), metadata);
    jgf.vertex(
        "odd",
        Some("n1"),
        json!({"type": "fan", "uuid": "not-a-uuid", "state": {"rpm": 3}, "tags": {"k": 1}}),
    );
    jgf.vertices.last_mut().unwrap()["label"] = json!("outer");
    jgf.edge("n1", "rack0", "containment", "in");
    jgf.edge("disk", "n1", "containment", "in");
    jgf.edge("pdu0", "disk", "power", "supplies");
    jgf.edges.last_mut().unwrap()["metadata"]["weight"] = json!(7);
    jgf.edges.last_mut().unwrap()["directed"] = json!(true);
    let mut given = jgf.to_json();
    given["label"] = json!("our site");
    assert_eq!(assert_survives(&given)["label"], "our site");
}

#[test]
fn what_is_written_has_the_fields_of_the_rfc_and_of_fluxion() {
    let written = json!(site());
    let vertices = written["nodes"].as_array().unwrap();
    for key in [
        "type",
        "uuid",
        "basename",
        "name",
        "id",
        "properties",
        "size",
        "unit",
        "uniq_id",
        "rank",
        "paths",
    ] {
        assert!(
            vertices.iter().all(|vertex| vertex["metadata"].get(key).is_some()),
            "{key}"
        );
    }
    for key in ["uuid", "uniq_id"] {
        let distinct: std::collections::HashSet<_> = vertices.iter().map(|vertex| &vertex["metadata"][key]).collect();
        assert_eq!(distinct.len(), vertices.len(), "{key}");
    }
    let node = vertices.iter().find(|vertex| vertex["id"] == "n2").unwrap();
    assert_eq!(
        node["metadata"]["paths"],
        json!({"containment": "/site/rack1/n2", "power": "/feed/pdu1/n2"})
    );
}

#[test]
fn the_defaults_of_fluxion_are_filled_in() {
    let given = json!({
        "nodes": [
            {"id": "0", "metadata": {"type": "cluster", "paths": {"containment": "/cluster0"}}},
            {"id": "1", "metadata": {"type": "node", "name": "host7", "rank": 3, "status": 1,
                "paths": {"containment": "/cluster0/host7"}}},
            {"id": "2", "metadata": {"type": "core", "id": 5, "rank": 3, "paths": {"containment": "/cluster0/host7/core5"}}},
        ],
        "edges": [{"source": "0", "target": "1"}, {"source": "1", "target": "2"}],
    });
    assert_survives(&given);
    let graph: Graph = read(&given).unwrap();
    let node = graph.pool(graph.node(Rank(3)).unwrap().into());
    assert_eq!((node.id, node.is_down()), (Some(7), true));
    assert_eq!(graph.execution().to_string(), "rank3/core5");
}

#[test]
fn nodes_that_are_built_alike_share_a_shape() {
    let graph = site();
    assert_eq!(
        (graph.shapes().len(), graph.vertices().len(), graph.places().count()),
        (1, 11, 43)
    );
    assert_eq!(graph.key(place(&graph, "/site/rack1/n3/socket1/core2")), "n3c2");
}

#[test]
fn pooled_cores_are_numbered_for_r() {
    let mut jgf = Jgf::default();
    jgf.vertex("a", None, json!({"type": "node", "name": "a"}));
    jgf.vertex("cores", Some("a"), json!({"type": "core", "size": 48}));
    assert_eq!(
        read::<Graph>(&jgf.to_json()).unwrap().execution().to_string(),
        "rank0/core[0-47]"
    );
}

#[test]
fn a_broken_graph_is_refused_with_the_place_and_the_cause() {
    type Damage = fn(&mut Jgf);
    let cases: [(Damage, &str); 10] = [
        (
            |jgf| jgf.edge("rack0", "ghost", "power", "supplies"),
            "dangling edge: no vertex has the id \"ghost\"",
        ),
        (
            |jgf| jgf.vertex("rack1", None, json!({"type": "rack"})),
            "graph.nodes[43]: duplicate id \"rack1\"",
        ),
        (
            |jgf| jgf.edge("n0", "site", "containment", "contains"),
            "containment cycle",
        ),
        (
            |jgf| jgf.edge("n0s0", "rack0", "containment", "contains"),
            "containment cycle",
        ),
        (
            |jgf| jgf.edge("rack1", "n0", "containment", "contains"),
            "contained in both \"rack0\" and \"rack1\"",
        ),
        (
            |jgf| jgf.vertex("x", Some("n0"), json!({"type": "node"})),
            "inside another node",
        ),
        (
            |jgf| jgf.vertex("x", None, json!({"name": "x"})),
            "nodes[43].metadata: missing field `type`",
        ),
        (
            |jgf| jgf.vertex("x", Some("n0"), json!({"type": "CORE"})),
            "type: write \"core\", not \"CORE\"",
        ),
        (
            |jgf| jgf.vertex("x", None, json!({"type": "x", "size": -1})),
            "nodes[43].metadata",
        ),
        (
            |jgf| jgf.vertex("x", Some("n0"), json!({"type": "core", "size": 1u64 << 60})),
            "more than 1048576 cores",
        ),
    ];
    for (damage, cause) in cases {
        let mut jgf = Jgf::site();
        damage(&mut jgf);
        let error = read::<Graph>(&jgf.to_json()).unwrap_err();
        assert!(error.contains(cause), "{cause}: {error}");
    }
}

#[test]
fn a_long_chain_is_refused() {
    let mut jgf = Jgf::default();
    for depth in 0..20_000u32 {
        jgf.vertex(
            &depth.to_string(),
            depth.checked_sub(1).map(|above| above.to_string()).as_deref(),
            json!({"type": "box"}),
        );
    }
    assert!(read::<Graph>(&jgf.to_json()).unwrap_err().contains("more than 64 deep"));
}

proptest! {
    #![proptest_config(proptest::test_runner::Config { cases: 512, ..seeded() })]

    #[test]
    fn any_graph_is_refused_or_survives(
        vertices in prop::collection::vec((0..4usize, prop::option::of(-1..3i32), 0..3u64), 1..7),
        edges in prop::collection::btree_map((0..7usize, 0..7usize, any::<bool>()), any::<bool>(), 0..7),
    ) {
        let mut jgf = Jgf::default();
        for (key, (kind, id, size)) in vertices.iter().enumerate() {
            let kind = ["rack", "node", "core", "memory"][*kind];
            jgf.vertex(&key.to_string(), None, json!({"type": kind, "id": id.unwrap_or(-1), "size": size}));
        }
        for ((source, target, contained), upward) in edges.into_iter().filter(|((a, b, _), _)| a.max(b) < &vertices.len()) {
            let subsystem = if contained { "containment" } else { "power" };
            jgf.edge(&source.to_string(), &target.to_string(), subsystem, if upward { "in" } else { "contains" });
        }
        if let Ok(graph) = read::<std::sync::Arc<Graph>>(&jgf.to_json()) {
            assert_survives(&jgf.to_json());
            let part = graph.execution().without(&crate::fixture::ids("0"));
            prop_assert_eq!(graph.fit(&part).unwrap().execution(), part);
        }
    }
}

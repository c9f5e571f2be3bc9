// SPDX-License-Identifier: MPL-2.0
//! Task maps (RFC 34).

use ferroflux_format::Taskmap;
use proptest::prelude::*;

#[test]
fn the_vectors_of_rfc_34_convert_both_ways() {
    for (raw, encoded) in [
        ("", "[]"),
        ("0", "[[0,1,1,1]]"),
        ("0;1", "[[0,2,1,1]]"),
        ("0-1", "[[0,1,2,1]]"),
        ("0-1;2-3", "[[0,2,2,1]]"),
        ("0,2;1,3", "[[0,2,1,2]]"),
        ("1;0", "[[1,1,1,1],[0,1,1,1]]"),
        ("0-3;4-7;8-11;12-15", "[[0,4,4,1]]"),
        ("0,4,8,12;1,5,9,13;2,6,10,14;3,7,11,15", "[[0,4,1,4]]"),
        ("0-1,8-9;2-3,10-11;4-5,12-13;6-7,14-15", "[[0,4,2,2]]"),
        ("0-1;2-3;4-5;6-7;8-11;12-15", "[[0,4,2,1],[4,2,4,1]]"),
        ("0,6;1,7;2,8;3,9;4,10,12,14;5,11,13,15", "[[0,6,1,2],[4,2,1,2]]"),
        (
            "14-15;12-13;10-11;8-9;4-7;0-3",
            "[[5,1,4,1],[4,1,4,1],[3,1,2,1],[2,1,2,1],[1,1,2,1],[0,1,2,1]]",
        ),
        (
            "0-1;2-3;4-5;6-7;8-9;12-13;10-11;14-15",
            "[[0,5,2,1],[6,1,2,1],[5,1,2,1],[7,1,2,1]]",
        ),
        ("12-15;8-11;4-7;0-3", "[[3,1,4,1],[2,1,4,1],[1,1,4,1],[0,1,4,1]]"),
    ] {
        assert_eq!(raw.parse::<Taskmap>().unwrap().to_string(), encoded);
        assert_eq!(encoded.parse::<Taskmap>().unwrap().to_raw(), raw);
    }
}

#[test]
fn regular_layouts_take_one_block() {
    let counts = [256; 4096];
    assert_eq!(Taskmap::block(&counts).to_string(), "[[0,4096,256,1]]");
    assert_eq!(Taskmap::cyclic(&counts, 2).to_string(), "[[0,4096,2,128]]");
    assert_eq!(Taskmap::block(&[2, 2, 2, 2, 4, 4]).to_pmi(), "(vector,(0,4,2),(4,2,4))");
}

#[test]
fn broken_or_huge_maps_are_refused() {
    let huge = "[[0,4294967295,4294967295,2]]";
    for text in [
        "0;0",
        "0;2",
        "[[0,0,1,1]]",
        "[[0,1,1]]",
        r#"{"version":2,"map":[]}"#,
        "(vector,(0,1)",
        huge,
    ] {
        assert!(text.parse::<Taskmap>().is_err(), "{text}");
    }
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn a_placement_survives_every_form(nodes in prop::collection::vec(0..4u32, 1..24)) {
        let map = Taskmap::from_runs(nodes.iter().map(|&node| (node, 1)));
        for text in [map.to_string(), map.to_raw(), map.to_pmi(), serde_json::to_string(&map).unwrap()] {
            prop_assert_eq!(&text.parse::<Taskmap>().unwrap(), &map);
        }
        prop_assert_eq!(map.counts().iter().sum::<u32>() as usize, nodes.len());
        for (task, &node) in (0..).zip(&nodes) {
            prop_assert!(map.node_of(task) == Some(node) && map.tasks_on(node).contains(task));
        }
    }
}

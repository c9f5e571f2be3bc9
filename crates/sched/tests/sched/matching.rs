// SPDX-License-Identifier: MPL-2.0
//! The resources that each kind of request gets (RFC 14), and why some are refused.

use std::sync::Arc;

use ferroflux_format::Rank;
use ferroflux_jobspec::{Demand, Resource};
use ferroflux_resource::graph::{GraphBuilder, Pool};
use ferroflux_resource::{Children, Graph, ResourceSet, Shape};
use ferroflux_sched::{MatchFormat, MatchPolicy, SchedSettings};

use crate::support::{Blueprint, Site, demand, held, ids};

/// Two racks of two nodes, each with two sockets of 4 cores, 1 GPU and 16 GB.
const SMALL: Blueprint = Blueprint {
    clusters: 1,
    racks: 2,
    nodes: 2,
    sockets: 2,
    cores: 4,
    gpus: 1,
    gigabytes: 16,
    cards: true,
    switches: true,
    watts: (1000, 1500),
    storage: 100,
    licences: 3,
};

/// The same with all nodes alike, so that they are taken in the order of their ranks.
const ALIKE: Blueprint = Blueprint { cards: false, ..SMALL };

/// The resources of each slot of a label, in the short form of R.
fn slots(resources: &ResourceSet, label: &str) -> Vec<String> {
    let short = |groups: &Vec<_>| {
        ResourceSet::new(groups.clone(), Default::default())
            .unwrap()
            .to_string()
    };
    resources.slots[label].iter().map(short).collect()
}

fn with_policy(blueprint: Blueprint, match_policy: MatchPolicy) -> Site {
    blueprint.site_with(SchedSettings {
        match_policy,
        ..SchedSettings::default()
    })
}

#[test]
fn slots_are_packed_and_nodes_are_spread() {
    let mut site = ALIKE.site();
    let packed = site.place("slot=10/core");
    assert_eq!(
        (packed.to_string(), packed.nslots),
        ("rank0/core[0-7] rank1/core[0-1]".into(), Some(10))
    );
    assert_eq!(
        (packed.hosts().to_string(), packed.graph(), packed.slots.len()),
        ("n[0-1]".into(), None, 0)
    );
    assert_eq!(
        site.place("node=2/slot/[core;gpu]").to_string(),
        "rank1/core2,gpu0 rank2/core0,gpu0"
    );
    assert_eq!(site.place("node{+x}/slot/core").to_string(), "rank3/core[0-7],gpu[0-1]");
    assert!(!site.fits("slot/node"));
}

#[test]
fn a_node_in_a_slot_is_exclusive_unless_it_says_otherwise() {
    let mut site = ALIKE.site();
    assert_eq!(
        slots(&site.place("slot=2{n}/node/socket=2/core=2"), "n"),
        ["rank0/core[0-7],gpu[0-1]", "rank1/core[0-7],gpu[0-1]"]
    );
    let shared = site.place("slot=2{n}/node{-x}/socket=2/core=2");
    assert_eq!(slots(&shared, "n"), ["rank2/core[0-1,4-5]", "rank3/core[0-1,4-5]"]);
    assert_eq!(site.place("slot=4/core").to_string(), "rank2/core[2-3,6-7]");
}

#[test]
fn an_exclusive_socket_is_withheld_whole_and_listed_as_asked() {
    let mut site = Blueprint {
        racks: 1,
        nodes: 1,
        ..SMALL
    }
    .site();
    let resources = site.place("slot/socket/[core=2;memory=4]");
    assert_eq!(
        (resources.to_string(), held(&resources, "memory")),
        ("rank0/core[0-1]".into(), 4)
    );
    assert!(site.fits("slot=4/core") && !site.fits("slot=5/core") && !site.fits("slot/[core;memory=17]"));
    assert_eq!(slots(&site.place("slot{s}/socket"), "s"), ["rank0/core[4-7],gpu1"]);
}

#[test]
fn each_labelled_slot_is_told_what_it_got() {
    let resources = SMALL
        .site()
        .place("node/[slot=3{reader}/[core;memory=4{unit:GB}];slot{db}/[core=4;gpu;memory=16{unit:GB}]]");
    assert_eq!(
        slots(&resources, "reader"),
        ["rank0/core0", "rank0/core1", "rank0/core2"]
    );
    assert_eq!(slots(&resources, "db"), ["rank0/core[4-7],gpu1"]);
    assert_eq!((held(&resources, "memory"), resources.nslots), (28, Some(4)));
}

#[test]
fn a_slot_stays_in_one_numa_domain_when_it_can() {
    let mut site = Blueprint { racks: 1, ..ALIKE }.site();
    assert_eq!(site.place("slot/core=3").to_string(), "rank0/core[0-2]");
    assert_eq!(site.place("slot/[core=2;gpu]").to_string(), "rank0/core[4-5],gpu1");
    assert_eq!(site.place("slot=2/core=3").to_string(), "rank1/core[0-2,4-6]");
    assert_eq!(site.place("slot/core=3").to_string(), "rank0/core[3,6-7]");
}

#[test]
fn slots_that_are_not_the_cores_in_order_are_listed() {
    let mut site = ALIKE.site();
    assert!(site.place("node{+x}/slot=2/core=4").slots.is_empty());
    assert_eq!(
        slots(&site.place("node{+x}/slot=2{t}/[core=2;gpu]"), "t"),
        ["rank1/core[0-1],gpu0", "rank1/core[4-5],gpu1"]
    );
}

#[test]
fn units_and_ids_select() {
    let mut site = SMALL.site();
    assert_eq!(held(&site.place("slot/[core;memory=2500{unit:MiB}]"), "memory"), 3);
    assert_eq!(
        site.place("node{id:\"2-3\"}/slot/core=2{id:\"5-7\"}").to_string(),
        "rank2/core[5-6]"
    );
    assert_eq!(
        site.place("rack{id:\"1\"}/node{id:\"n[0,3]\"}/slot/core").to_string(),
        "rank3/core0"
    );
    assert_eq!(site.place("slot=2/[core;ib10g]").ranks(), &ids("1,3"));
}

#[test]
fn a_shared_core_is_shared_only_with_those_that_share() {
    let mut site = Blueprint::flat(1, 2).site();
    assert_eq!(
        [
            site.place("slot/core{-x}").to_string(),
            site.place("slot/core{-x}").to_string()
        ],
        ["rank0/core0"; 2]
    );
    assert!(site.fits("slot/core") && !site.fits("slot=2/core") && !site.fits("slot/node"));
}

#[test]
fn ranges_take_the_most_that_fits() {
    let mut site = Blueprint { nodes: 5, ..SMALL }.site();
    site.place("slot/core");
    assert_eq!(site.place("slot=1-100:2:*/node").node_count(), 8);
    let resources = site.place("slot=4/[core;memory=2+{unit:GB}]");
    assert_eq!(held(&resources, "memory"), 4 * 16);
    let even = Blueprint::flat(1, 11).site().place("[slot=1+{a}/core;slot=2+{b}/core]");
    assert_eq!((even.slots["a"].len(), even.slots["b"].len()), (5, 6));
    assert_eq!(
        Blueprint::flat(20, 1)
            .site()
            .place("slot=[4,9,16,25]/node")
            .node_count(),
        16
    );
}

#[test]
fn containers_above_the_nodes_confine_a_job() {
    let mut site = Blueprint { clusters: 2, ..SMALL }.site();
    site.place("slot/node");
    assert_eq!(site.place("switch/slot=2/node").ranks(), &ids("2-3"));
    assert_eq!(site.place("cluster=2/slot/node{-x}/core=6").ranks(), &ids("1,4"));
    let whole_rack = site.place("slot{r}/rack/node");
    assert_eq!((whole_rack.ranks(), held(&whole_rack, "rack")), (&ids("6"), 1));
    assert!(
        site.fits("slot/node") && !site.fits("slot=2/node"),
        "the rest of an exclusive rack is withheld"
    );
    assert_eq!(
        slots(&SMALL.site().place("slot{r}/rack"), "r"),
        ["rank[0-1]/core[0-7],gpu[0-1]"]
    );
}

#[test]
fn pools_above_the_nodes_are_drawn_from() {
    let mut site = SMALL.site();
    assert_eq!(held(&site.place("[licence=2;slot/core]"), "licence"), 2);
    assert!(site.fits("slot/[core;licence]") && !site.fits("slot=2/[core;licence]"));
    // A rack's storage serves its own nodes.
    assert_eq!(site.place("slot=2/[core;ssd=60{unit:GB}]").ranks(), &ids("0,2"));
    assert!(site.fits("rack/[ssd=40;slot/core]") && !site.fits("rack/[ssd=41;slot/core]"));
}

#[test]
fn storage_in_a_slot_is_that_of_the_slots_node() {
    let mut site = SMALL.site();
    assert!(
        site.refusal("slot/[node;ssd=101]")
            .contains("no node that it may use has more than 100G of ssd")
    );
    assert_eq!(site.place("slot=2/[node;ssd=60]").ranks(), &ids("0,2"));
    assert!(!site.fits("slot/[node;ssd=41]") && site.fits("[slot/node;ssd=80]"));
}

#[test]
fn a_store_for_all_racks_goes_to_the_nodes_that_need_least_of_it() {
    let mut graph = GraphBuilder::default();
    let shape = graph.shape(Shape::flat(
        &Children {
            cores: ids("0"),
            gpus: ids(""),
        },
        0,
    ));
    let ssd = |size| Pool {
        size,
        ..Pool::new("ssd", None)
    };
    let cluster = graph.vertex(Pool::new("cluster", None), None);
    graph.vertex(ssd(10), Some(cluster));
    for rank in 0..3 {
        let rack = graph.vertex(Pool::new("rack", Some(rank.into())), Some(cluster));
        (rank > 0).then(|| graph.vertex(ssd(5), Some(rack)));
        graph.node(Pool::new("node", Some(rank.into())), Some(rack), Rank(rank), shape);
    }
    let mut site = Site::new(Arc::new(graph.finish().unwrap()), SchedSettings::default());
    assert_eq!(site.place("slot=2/[core;ssd=10]").ranks(), &ids("1-2"));
}

#[test]
fn power_is_charged_to_every_conduit_on_the_way() {
    let mut site = SMALL.site();
    let resources = site.place("node=2/[slot/core;power=600]");
    assert_eq!(
        (resources.ranks(), held(&resources, "power")),
        (&ids("0,2"), 2 * 600 + 1200)
    );
    assert!(site.fits("[slot/core;power=300]") && !site.fits("[slot/core;power=301]"));
    assert_eq!(
        site.refusal("[slot=4/node;power=2{unit:kW}]"),
        "the job asks for 2 kW of power, but the instance has 1.5 kW of power"
    );
}

#[test]
fn competing_parts_are_sorted_out_by_backtracking() {
    // Filling the first node with two slots of 3 leaves no room for both slots of 2.
    let resources = Blueprint::flat(2, 7)
        .site()
        .place("[slot=2{a}/core=3;slot=4{b}/core=2]");
    assert_eq!(slots(&resources, "a"), ["rank0/core[0-2]", "rank1/core[0-2]"]);
    // The only free GPU is in the first socket, which must not be the exclusive one.
    let mut site = Blueprint {
        racks: 1,
        nodes: 1,
        sockets: 3,
        ..SMALL
    }
    .site();
    site.place("slot/gpu{id:\"2\"}");
    assert_eq!(
        site.place("slot/[socket/core;gpu{id:\"0\"}]").to_string(),
        "rank0/core4,gpu0"
    );
}

#[test]
fn a_job_that_has_no_place_on_idle_nodes_is_refused_and_does_not_wait_for_ever() {
    let mut site = Blueprint::flat(2, 7).site();
    assert!(
        site.refusal("[slot=2{a}/core=5;slot{b}/core=4]")
            .starts_with("no place was found")
    );
    let mut site = Blueprint {
        racks: 2,
        watts: (10, 20),
        ..Blueprint::flat(2, 2)
    }
    .site();
    assert!(site.refusal("[slot/rack=2;pdu]").contains("the job"));
}

#[test]
fn match_policies_choose_differently() {
    let placed = |policy, resources| {
        let blueprint = Blueprint {
            racks: 3,
            nodes: 3,
            ..Blueprint::flat(0, 4)
        };
        let mut site = with_policy(blueprint, policy);
        site.place("node=2{id:\"1,6\"}/slot/core=2");
        site.place("slot/node{id:\"7\"}");
        site.place(resources).ranks().to_string()
    };
    assert_eq!(placed(MatchPolicy::First, "slot=4/core"), "1,6");
    assert_eq!(placed(MatchPolicy::Low, "slot=4/core"), "0");
    assert_eq!(placed(MatchPolicy::High, "slot=5/core"), "6,8");
    assert_eq!(placed(MatchPolicy::Low, "slot=3/node"), "0,2-3");
    assert_eq!(placed(MatchPolicy::Compact, "slot=3/node"), "3-5");
    assert_eq!(placed(MatchPolicy::Compact, "slot=4/node"), "3-5,8");
    assert_eq!(placed(MatchPolicy::Compact, "slot=8/core"), "0,2");
}

#[test]
fn settings_can_give_whole_nodes_and_a_graph() {
    let settings = SchedSettings {
        node_exclusive: true,
        match_format: MatchFormat::Graph,
        ..SchedSettings::default()
    };
    let mut site = Blueprint::flat(2, 4).site_with(settings);
    let resources = site.place("slot=5/core");
    assert_eq!(
        (resources.to_string(), resources.nslots, held(&resources, "core")),
        ("rank[0-1]/core[0-3]".into(), Some(5), 8)
    );
    assert!(!site.fits("slot/core") && !site.fits("slot/node{-x}"));
}

#[test]
fn a_wide_job_fills_each_node_by_what_is_free_in_it() {
    let mut site = Blueprint {
        sockets: 2,
        gpus: 1,
        ..Blueprint::flat(500, 4)
    }
    .site();
    site.place("node{id:\"7\"}/slot/core=2");
    let resources = site.place("slot=500/[socket/core;gpu]");
    assert_eq!(resources.to_string(), "rank[0-6,8-499]/core0,gpu1 rank7/core4,gpu0");
}

#[test]
fn refusals_give_the_numbers() {
    let mut site = SMALL.site();
    for (resources, words) in [
        ("node=5/slot/core", "asks for 5 nodes, but the instance has 4 nodes"),
        ("slot=33/core", "asks for 33 cores, but the instance has 32 cores"),
        (
            "slot/core=9",
            "asks for 9 cores on one node, but no node that it may use has more than 8 cores",
        ),
        (
            "slot/[core;memory=33]",
            "33G of memory on one node, but no node that it may use has more than 32G of memory",
        ),
        (
            "slot=9/core=3",
            "asks for 9 slots with 3 cores, but the nodes that it may use have room for 8",
        ),
        ("slot/socket/core=5", "but no node that it may use is built that way"),
        (
            "slot/[core;power=1001]",
            "no node that it may use has more than 1 kW of power",
        ),
        (
            "switch=3/slot/core",
            "asks for 3 switches, but the instance has 2 switches",
        ),
        ("rack/slot=3/node", "not in the arrangement"),
        (
            "slot/[core;fpga]",
            "asks for \"fpga\", but the instance has none; its types of resource are core, gpu",
        ),
        ("slot/[core;memory=1{unit:W}]", "counts \"memory\" in \"W\""),
        ("slot/core{id:first}", "is not a set of numbers"),
        ("node/rack/slot/core", "no node contains any"),
        ("slot/licence", "no node or core to run on"),
        (
            "slot=100000/memory=1{unit:B}",
            "asks for 100000 slots, but a job may have 65536",
        ),
        (
            "slot=18446744073709551615/[core=18446744073709551615;power=18446744073709551615]",
            "but the instance has",
        ),
    ] {
        let refusal = site.refusal(resources);
        assert!(refusal.contains(words), "{resources}: {refusal}");
    }
}

#[test]
fn a_slot_has_no_id_or_unit() {
    let (mut site, slot) = (SMALL.site(), demand("slot/core", 0).resources.remove(0));
    let mut refusal = |slot| site.try_submit(Demand::new(vec![slot])).unwrap_err();
    assert!(
        refusal(Resource {
            id: Some("7".into()),
            ..slot.clone()
        })
        .contains("gives a slot the id \"7\"")
    );
    assert!(
        refusal(Resource {
            unit: Some("GB".into()),
            ..slot
        })
        .contains("counts \"slot\" in \"GB\"")
    );
}

#[test]
fn hosts_follow_ranks_that_have_gaps() {
    let (ranks, hosts) = (
        ids("1-3,7,10-200"),
        "login,a[08-10],b[1-100],b[300-390]".parse().unwrap(),
    );
    let inventory = ResourceSet::uniform(
        ranks,
        hosts,
        Children {
            cores: ids("0"),
            gpus: ids(""),
        },
    )
    .unwrap();
    let mut site = Site::new(Arc::new(Graph::flat(&inventory)), SchedSettings::default());
    for (count, ranks, hosts) in [
        (2, "1-2", "login,a08"),
        (3, "3,7,10", "a[09-10],b1"),
        (101, "11-111", "b[2-100,300-301]"),
    ] {
        let resources = site.place(&format!("slot={count}/node"));
        assert_eq!(
            (resources.ranks(), resources.hosts().to_string()),
            (&ids(ranks), hosts.into())
        );
    }
}

#[test]
fn a_container_that_would_take_the_nodes_beside_it_is_refused() {
    let mut graph = GraphBuilder::default();
    let shape = graph.shape(Shape::flat(
        &Children {
            cores: ids("0"),
            ..Children::default()
        },
        0,
    ));
    let feeds = Arc::new(ferroflux_resource::graph::Relation::new("power", "feeds"));
    for id in 0..2 {
        let rack = graph.vertex(Pool::new("rack", Some(id.into())), None);
        let pdu = graph.vertex(Pool::new("pdu", Some(id.into())), Some(rack));
        for rank in 20 * id..20 * (id + 1) {
            let node = graph.node(Pool::new("node", Some(rank.into())), Some(rack), Rank(rank), shape);
            graph.connect(pdu, node, &feeds);
        }
    }
    let mut site = Site::new(Arc::new(graph.finish().unwrap()), SchedSettings::default());
    assert!(site.refusal("rack/[slot/node;pdu]").contains("\"pdu\" beside nodes"));
    assert!(site.refusal("[slot=21/node;pdu]").contains("\"pdu\" beside nodes"));
    assert!(site.fits("rack/[slot/node;pdu{-x}]") && site.fits("[slot=20/node;pdu]"));
}

// SPDX-License-Identifier: MPL-2.0
//! Why jobs wait.

use ferroflux_jobspec::Demand;
use ferroflux_resource::Properties;

use crate::support::{Blueprint, demand, ids};

#[test]
fn each_kind_of_wait_has_its_reason() {
    let mut site = Blueprint {
        gigabytes: 8,
        ..Blueprint::flat(3, 4)
    }
    .site();
    site.scheduler.set_up(&ids("2"), false);
    site.submit("node=2/slot/[core=3;memory=6]", 100);
    for (resources, reason) in [
        ("slot=8/core", "needs 8 cores, 2 free"),
        ("node/slot/[core;memory=5]", "needs 5G of memory, 4G free"),
        ("slot=2/node/core=4", "needs 2 nodes, 0 free"),
        ("slot/core=2", "needs a node with 2 cores free"),
        ("node/slot=2/[core;memory]", "needs a node with 2 cores free"),
        (
            "[slot{a}/core{id:\"3\"};slot{b}/core{id:\"0\"}]",
            "free resources are too scattered",
        ),
        ("slot/core", "behind other jobs"),
        ("slot=9/core", "needs nodes that are down or drained"),
    ] {
        let job = site.submit(resources, 200);
        assert_eq!(site.reason(job), reason);
    }
}

#[test]
fn an_explanation_counts_what_rules_nodes_out_and_who_is_ahead() {
    let mut site = Blueprint {
        gigabytes: 8,
        cards: true,
        ..Blueprint::flat(12, 2)
    }
    .site();
    site.scheduler
        .change_properties(&Properties::from([("new".to_owned(), ids("2-11"))]), &Properties::new());
    site.scheduler.set_up(&ids("2-3"), false);
    site.submit("slot/node{id:\"5\"}", 100);
    site.submit("node=2{id:\"7,9\"}/slot/[core;memory=6]", 100);
    let ahead: Vec<_> = (0..12).map(|_| site.submit("slot=10/node", 100)).collect();
    let job = Demand {
        constraints: "new".parse().unwrap(),
        ..demand("node=2/slot/[core;ib10g;memory=4]", 100)
    };
    let job = site.try_submit(job).unwrap();

    let explanation = site.scheduler.explain(job.job, site.now).unwrap();
    let ruled_out: Vec<_> = explanation
        .ruled_out
        .iter()
        .map(|(condition, nodes)| format!("{nodes} {condition}"))
        .collect();
    let expected = [
        "2 not matching 'new'",
        "2 down or drained",
        "4 too small, or not of the kind asked for",
        "1 held exclusively",
        "2 without 4G of memory free",
    ];
    assert_eq!(ruled_out, expected);
    let nodes = &explanation.supplies[0];
    assert_eq!(
        (nodes.kind.as_str(), nodes.needed, nodes.free, nodes.total),
        ("node", 2, 1, 10)
    );
    assert_eq!(
        (explanation.ahead_count, &explanation.ahead[..]),
        (12, &ahead.iter().map(|id| id.job).collect::<Vec<_>>()[..10])
    );
}

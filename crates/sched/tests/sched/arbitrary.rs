// SPDX-License-Identifier: MPL-2.0
//! Requests of any shape, sensible or not: none panics the scheduler, overdraws anything, or leaves anything behind.

use std::time::Duration;

use ferroflux_jobspec::{Demand, Resource};
use ferroflux_sched::{MatchFormat, MatchPolicy, QueuePolicy, SchedSettings};
use proptest::prelude::*;
use proptest::sample::select;

use crate::model::UsageModel;
use crate::support::{Blueprint, ids, seeded};

const MACHINE: Blueprint = Blueprint {
    clusters: 1,
    racks: 2,
    nodes: 2,
    sockets: 2,
    cores: 3,
    gpus: 1,
    gigabytes: 4,
    cards: true,
    switches: true,
    watts: (8, 12),
    storage: 6,
    licences: 3,
};

/// Containers, each of which may hold those after it. A request has some of them, in this order.
const CONTAINERS: [&str; 7] = ["slot", "switch", "rack", "slot", "node", "slot", "socket"];
const LEAVES: &[&str] = &[
    "core", "core", "core", "core", "gpu", "memory", "socket", "ib10g", "power", "ssd", "licence", "node", "rack",
];

fn vertex(kind: impl Strategy<Value = &'static str>) -> impl Strategy<Value = Resource> {
    let count = prop_oneof![8 => Just("1"), 3 => Just("2"), 1 => select(&["3", "1+", "1-4:2:*", "4294967295"][..])];
    let exclusive = prop::option::weighted(0.3, any::<bool>());
    let id = prop::option::weighted(0.1, select(&["0", "1-3"][..]));
    (kind, count, exclusive, id).prop_map(|(kind, count, exclusive, id)| Resource {
        count: count.parse().unwrap(),
        exclusive,
        id: id.filter(|_| kind != Resource::SLOT).map(String::from),
        ..Resource::new(kind, 1, Vec::new())
    })
}

/// A chain of containers, each with perhaps a leaf beside the next.
fn chain() -> impl Strategy<Value = Vec<Resource>> {
    let link = |kind| {
        prop::option::weighted(
            0.35,
            (vertex(Just(kind)), prop::option::weighted(0.2, vertex(select(LEAVES)))),
        )
    };
    (
        CONTAINERS.map(link),
        prop::collection::vec(vertex(select(LEAVES)), 1..3),
    )
        .prop_map(|(links, leaves)| {
            links
                .into_iter()
                .flatten()
                .rev()
                .fold(leaves, |with, (container, beside)| {
                    [Resource { with, ..container }].into_iter().chain(beside).collect()
                })
        })
}

fn label_slots(resources: &mut [Resource], labels: &mut impl Iterator<Item = u32>) {
    for vertex in resources {
        vertex.label = labels
            .next()
            .filter(|_| vertex.is_slot())
            .map(|number| number.to_string());
        label_slots(&mut vertex.with, labels);
    }
}

fn demands() -> impl Strategy<Value = Demand> {
    (
        prop::collection::vec(chain(), 1..3),
        prop::option::weighted(0.8, 1..5u64),
    )
        .prop_map(|(chains, seconds)| {
            let mut resources = chains.concat();
            label_slots(&mut resources, &mut (0..));
            Demand {
                duration: seconds.map(Duration::from_secs),
                ..Demand::new(resources)
            }
        })
}

proptest! {
    #![proptest_config(seeded(20))]

    #[test]
    fn any_request_is_safe(
        demands in prop::collection::vec(demands(), 1..25),
        queue_policy in select(QueuePolicy::ALL),
        match_policy in select(MatchPolicy::ALL),
        node_exclusive in prop::bool::weighted(0.1),
    ) {
        let match_format = MatchFormat::Graph;
        let mut site = MACHINE.site_with(SchedSettings { queue_policy, match_policy, node_exclusive, match_format, ..SchedSettings::default() });
        let jobs: Vec<_> = demands.into_iter().filter_map(|demand| Some((site.try_submit(demand.clone()).ok()?, demand))).collect();
        let mut copy = MACHINE.site();
        while let Some(&first) = site.running.keys().next() {
            UsageModel::new(&site, site.running.values());
            copy.running.clone_from(&site.running);
            copy.reload();
            prop_assert_eq!(copy.scheduler.allocated().to_string(), site.scheduler.allocated().to_string());
            for (job, demand) in &jobs {
                prop_assert_eq!(site.scheduler.explain(job.job, site.now).is_some(), site.scheduler.knows(*job) && !site.runs(*job));
                let _ = copy.scheduler.grow(*job, demand, 1, site.now);
            }
            site.scheduler.free_ranks(first, &ids("0,3"));
            site.now += Duration::from_secs(1);
            site.end(first);
        }
        prop_assert_eq!(site.scheduler.waiting_jobs(), 0, "a job that was accepted has not run");
        prop_assert!(site.fits("[slot=2/rack;licence=3]") && site.fits("[slot=4/node;power=12]"));
    }
}

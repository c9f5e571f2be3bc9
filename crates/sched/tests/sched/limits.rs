// SPDX-License-Identifier: MPL-2.0
//! Size limits bind what a job gets, and not only what it names.

use ferroflux_jobspec::Demand;
use ferroflux_jobspec::policy::Size;
use ferroflux_sched::{MatchPolicy, SchedSettings};
use proptest::prelude::*;
use proptest::sample::select;

use crate::support::{Blueprint, EPOCH, Site, attempt, demand, ids, job, seeded};

const ANY: Size = Size::UNLIMITED;

fn within(size_limit: Size) -> SchedSettings {
    SchedSettings {
        size_limit,
        ..SchedSettings::default()
    }
}

/// Two large nodes with GPUs, and then two small ones without.
fn site(settings: SchedSettings) -> Site {
    Blueprint::mixed(&[(8, 4, 0), (8, 4, 0), (4, 0, 0), (4, 0, 0)], settings)
}

#[test]
fn a_whole_node_counts_with_all_its_cores_and_gpus() {
    let mut site = site(within(Size { gpus: 0, ..ANY }));
    assert!(
        site.refusal("slot=3/node")
            .ends_with("the gpu count of 4 exceeds the policy limit of 0")
    );
    let first = site.submit("slot=1-4/node", 100);
    assert_eq!(site.running[&first].ranks(), &ids("2-3"));
    let second = site.submit("slot/node", 100);
    assert_eq!((site.runs(second), site.estimate(second)), (false, Some(100)));
    let ruled_out = site.scheduler.explain(second.job, EPOCH).unwrap().ruled_out;
    assert_eq!(ruled_out[0], ("too large for the limits of its queue".to_owned(), 2));
    assert!(site.fits("slot=16/core"), "it may use the cores of a GPU node");
}

#[test]
fn small_nodes_are_chosen_where_the_first_would_exceed_the_limit() {
    let mut site = Blueprint::mixed(
        &[(8, 0, 0), (8, 0, 0), (4, 0, 0), (4, 0, 0)],
        within(Size { cores: 10, ..ANY }),
    );
    assert_eq!(site.place("slot=2/node").ranks(), &ids("2-3"));
    assert!(site.refusal("slot=3/node").contains("core count"));
}

#[test]
fn slots_count_the_nodes_that_they_span() {
    let mut site = Blueprint::flat(3, 4).site_with(within(Size { nodes: 1, ..ANY }));
    assert!(
        site.refusal("slot=5/core")
            .ends_with("the node count of 2 exceeds the policy limit of 1")
    );
    assert!(
        site.refusal("[node/slot{a}/core;slot=4{b}/core]")
            .contains("node count")
    );
    for seconds in [300, 100, 200] {
        let job = site.submit("slot=3/core", seconds);
        assert_eq!(site.running[&job].node_count(), 1);
    }
    let blocked = site.submit("slot=2/core", 10);
    assert_eq!((site.runs(blocked), site.estimate(blocked)), (false, Some(100)));
}

#[test]
fn node_exclusive_scheduling_counts_the_rest_of_each_node() {
    let mut site = site(SchedSettings {
        node_exclusive: true,
        ..within(Size { gpus: 1, ..ANY })
    });
    assert!(site.refusal("slot/[core;gpu]").contains("gpu count of 4"));
    assert!(site.fits("slot=8/core") && site.refusal("slot=9/core").contains("gpu count"));
}

#[test]
fn growth_stays_within_the_limit() {
    let mut site = site(within(Size { cores: 10, ..ANY }));
    let (job, asked) = (site.submit("slot/node", 0), demand("slot/node", 0));
    assert_eq!(site.scheduler.grow(job, &asked, 1, EPOCH).unwrap().ranks(), &ids("3"));
    let error = site.scheduler.grow(job, &asked, 1, EPOCH).unwrap_err().to_string();
    assert!(error.ends_with("exceeds the policy limit of 10"), "{error}");
}

#[test]
fn a_waiting_job_follows_new_limits_and_is_never_lost_to_them() {
    let mut site = site(SchedSettings::default());
    let blocker = site.submit("slot=4/node", 0);
    let [named, implied] = ["node=3/slot/core", "slot=24/core"].map(|resources| site.submit(resources, 0));
    site.scheduler.configure(within(Size { nodes: 2, ..ANY }));
    site.end(blocker);
    assert!(site.runs(named), "what it names was checked at submission");
    site.end(named);
    assert!(site.reason(implied).ends_with("policy limit of 2"));
    site.scheduler.configure(SchedSettings::default());
    site.pass();
    assert!(site.runs(implied));
}

#[test]
fn a_readmitted_job_that_does_not_fit_waits_and_holds_up_no_other() {
    let mut site = Blueprint::flat(2, 1).site();
    let choosy = Demand {
        constraints: "fast".parse().unwrap(),
        ..demand("slot/node", 0)
    };
    site.scheduler
        .readmit(job(attempt(90), demand("slot=3/node", 0)))
        .unwrap();
    site.scheduler.readmit(job(attempt(91), choosy)).unwrap();
    assert_eq!(
        site.reason(attempt(90)),
        "the job asks for 3 nodes, but the instance has 2 nodes"
    );
    // Other users see the reason, so only the explanation has the constraint.
    assert_eq!(site.reason(attempt(91)), "no node meets its constraints");
    assert_eq!(
        site.scheduler.explain(attempt(91).job, EPOCH).unwrap().ruled_out,
        [("not matching 'fast'".to_owned(), 2)]
    );
    assert!(site.fits("slot=2/node") && site.scheduler.explain(attempt(90).job, EPOCH).is_some());
    site.scheduler
        .change_properties(&[("fast".to_owned(), ids("1"))].into(), &Default::default());
    site.pass();
    assert!(site.runs(attempt(91)) && site.scheduler.cancel(attempt(90)));
    assert_eq!(site.scheduler.waiting_jobs(), 0);
}

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn every_accepted_job_runs_and_none_exceeds_the_limit(
        nodes in prop::collection::vec((1..6u32, 0..3u32, Just(0u64)), 1..6),
        (most_nodes, cores, gpus) in (1..4u64, 4..12u64, 1..4u64),
        requests in prop::collection::vec(select(&[
            "slot/node", "slot=1-9/node", "slot=4/core", "slot=1+/core", "slot/[core;gpu]", "slot/socket",
            "[slot{a}/node;slot=2{b}/core]", "slot/cluster",
        ][..]), 1..10),
        match_policy in select(MatchPolicy::ALL),
        node_exclusive in any::<bool>(),
    ) {
        let limit = Size { nodes: most_nodes, cores, gpus };
        let mut site = Blueprint::mixed(&nodes, SchedSettings { match_policy, node_exclusive, ..within(limit) });
        for resources in requests {
            // Some are too large for the machine or for the limit.
            let _ = site.try_submit(demand(resources, 10));
        }
        while let Some((&job, resources)) = site.running.first_key_value() {
            prop_assert_eq!(Size::of(resources).check(limit), Ok(()));
            site.end(job);
        }
        prop_assert_eq!(site.scheduler.waiting_jobs(), 0);
    }
}

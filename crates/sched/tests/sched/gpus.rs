// SPDX-License-Identifier: MPL-2.0
//! GPUs that several jobs have at once: shared without a bound, or in fractions.

use std::collections::BTreeMap;

use ferroflux_resource::GpuFraction;
use ferroflux_sched::{MatchFormat, SchedSettings};
use proptest::prelude::*;

use crate::support::{Blueprint, Site, seeded};

/// Nodes with 32 cores and so many GPUs.
fn site(nodes: u32, gpus: u32, settings: SchedSettings) -> Site {
    Blueprint {
        gpus,
        ..Blueprint::flat(nodes, 32)
    }
    .site_with(settings)
}

fn fraction(slots: u32, percent: u32) -> String {
    format!("slot={slots}/[core;gpu{{unit:\"{percent}%\"}}]")
}

/// Starts a job, and returns its GPUs as `RANK:IDS`.
fn gpus_of(site: &mut Site, request: &str) -> String {
    let resources = site.place(request);
    let ranks = resources.children_by_rank();
    let ranks: Vec<_> = ranks.map(|(rank, it)| format!("{rank}:{}", it.gpus)).collect();
    ranks.join(" ")
}

#[test]
fn jobs_that_share_gpus_take_the_idle_ones_of_every_node_and_then_the_least_shared() {
    let mut site = site(2, 2, SchedSettings::default());
    let mut placed = Vec::new();
    for _ in 0..7 {
        placed.push(gpus_of(&mut site, "slot/[core;gpu{-x}]"));
        site.reload();
    }
    assert_eq!(placed, ["0:0", "0:1", "1:0", "1:1", "0:0", "0:1", "0:0"]);
}

#[test]
fn fractions_fill_the_fullest_gpu_and_never_span_two() {
    let mut site = site(1, 3, SchedSettings::default());
    let placed = [50, 75, 25, 25].map(|percent| gpus_of(&mut site, &fraction(1, percent)));
    assert_eq!(placed, ["0:0", "0:1", "0:1", "0:0"]);
    assert_eq!(gpus_of(&mut site, &fraction(1, 75)), "0:2");
    assert!(!site.fits(&fraction(1, 50)) && site.fits(&fraction(2, 25)));
    assert!(!site.fits("slot/gpu") && !site.fits("slot/gpu{-x}") && !site.fits("slot/node"));
}

#[test]
fn r_has_the_sum_for_each_gpu_and_the_gpu_of_each_slot() {
    let resources = site(1, 2, SchedSettings::default()).place(&fraction(3, 40));
    let json = serde_json::to_value(&resources).unwrap();
    assert_eq!(
        json["execution"]["gpu_fractions"],
        serde_json::json!([{"rank": 0, "gpu": 0, "fraction": 0.8}, {"rank": 0, "gpu": 1, "fraction": 0.4}])
    );
    let slots = resources.slots.values().flatten();
    let gpus: Vec<_> = slots.map(|slot| slot[0].children.gpus.to_string()).collect();
    assert_eq!(gpus, ["0", "0", "1"]);
    assert_eq!(resources.gpu_amount(), 1.2);
}

#[test]
fn fractions_follow_their_ranks_when_a_job_shrinks_or_grows() {
    let resources = site(2, 1, SchedSettings::default()).place(&fraction(2, 75));
    let second = "1".parse().unwrap();
    let (kept, given) = (resources.without(&second), resources.restrict(&second));
    assert_eq!((kept.gpu_amount(), given.gpu_amount()), (0.75, 0.75));
    assert_eq!(kept.append(&given).unwrap().gpu_fractions, resources.gpu_fractions);
}

#[test]
fn a_job_with_all_cores_and_a_fraction_does_not_become_the_whole_node_at_a_reload() {
    let mut site = site(
        1,
        1,
        SchedSettings {
            match_format: MatchFormat::Plain,
            ..SchedSettings::default()
        },
    );
    site.place("slot/[core=32;gpu{unit:\"50%\"}]");
    site.reload();
    assert!(site.fits("slot/gpu{unit:\"50%\"}") && !site.fits("slot/gpu{unit:\"51%\"}"));
}

#[test]
fn a_job_on_exclusive_nodes_has_its_gpus_whole() {
    let mut site = site(
        1,
        2,
        SchedSettings {
            node_exclusive: true,
            ..SchedSettings::default()
        },
    );
    assert_eq!(site.place(&fraction(1, 25)).gpu_amount(), 2.0);
}

#[test]
fn small_fractions_do_not_starve_a_large_one() {
    for seconds in [0, 100] {
        let mut site = site(1, 1, SchedSettings::default());
        let first = site.submit(&fraction(1, 50), seconds);
        let large = site.submit(&fraction(1, 90), seconds);
        let small = site.submit(&fraction(1, 25), 2 * seconds);
        assert!(site.runs(first) && !site.runs(large) && !site.runs(small));
        assert!(site.reason(large).contains("needs a node with 0.9 of a gpu free"));
        site.end(first);
        assert!(site.runs(large) && !site.runs(small));
    }
}

#[test]
fn fractions_that_can_never_fit_are_refused() {
    let mut site = site(1, 2, SchedSettings::default());
    for (request, cause) in [
        (fraction(9, 25), "0.25 of a gpu"),
        (fraction(3, 60), "room for 2"),
        (fraction(1, 150), "150%"),
    ] {
        let refusal = site.refusal(&request);
        assert!(refusal.contains(cause), "{refusal}");
    }
}

proptest! {
    #![proptest_config(seeded(64))]

    /// A percentage of 100 stands for whole GPUs.
    #[test]
    fn no_gpu_is_handed_out_beyond_its_whole(
        steps in prop::collection::vec((1..3u32, prop::sample::select(vec![10, 25, 50, 70, 100]), 0..4u64, 0..3), 1..40),
        match_format in prop::sample::select(vec![MatchFormat::Plain, MatchFormat::Graph]),
    ) {
        let mut site = site(2, 2, SchedSettings { match_format, ..SchedSettings::default() });
        for (slots, percent, minutes, then) in steps {
            let request = if percent == 100 { format!("slot={slots}/[core;gpu]") } else { fraction(slots, percent) };
            site.submit(&request, 60 * minutes);
            match (then, site.running.keys().next().copied()) {
                (0, Some(oldest)) => site.end(oldest),
                (1, _) if percent == 10 => site.reload(),
                _ => {}
            }
            let mut taken = BTreeMap::<_, u32>::new();
            for resources in site.running.values() {
                for (rank, children) in resources.children_by_rank() {
                    for gpu in children.gpus.iter() {
                        let fraction = resources.gpu_fractions.get(&(rank, gpu));
                        *taken.entry((rank, gpu)).or_default() += fraction.map_or(GpuFraction::PARTS, |it| it.parts());
                    }
                }
            }
            prop_assert!(taken.values().all(|&parts| parts <= GpuFraction::PARTS), "{taken:?}");
        }
    }
}

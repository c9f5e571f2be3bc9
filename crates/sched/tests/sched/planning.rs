// SPDX-License-Identifier: MPL-2.0
//! Reservations with nodes that are away or being cleaned up, scarce resources, and the depths of a queue.

use std::time::Duration;

use ferroflux_format::Idset;
use ferroflux_sched::{Depths, MatchPolicy, QueuePolicy, SchedSettings};

use crate::support::{Blueprint, EPOCH, Site, held, ids};

fn take_away(site: &mut Site, ranks: &str) {
    site.scheduler.set_up(&ids(ranks), false);
    site.scheduler.set_away(&ids(ranks));
}

#[test]
fn a_node_that_is_away_counts_for_a_reservation_until_it_is_given_up() {
    let mut site = Blueprint::flat(3, 1).site();
    site.submit("slot/node", 600);
    take_away(&mut site, "0");
    let [wide, long, short] = [(3, 100), (1, 601), (1, 600)].map(|(n, t)| site.submit(&format!("slot={n}/node"), t));
    assert_eq!(
        (site.estimate(wide), site.runs(long), site.runs(short)),
        (Some(600), false, true)
    );
    assert_eq!(site.reason(wide), "needs nodes that are away");
    site.scheduler.set_away(&Idset::new());
    site.pass();
    assert_eq!((site.estimate(wide), site.runs(long)), (None, true));
}

#[test]
fn an_idle_node_that_is_away_takes_no_job_and_is_reserved_last() {
    let mut site = Blueprint::flat(3, 1).site();
    take_away(&mut site, "0-1");
    let [pair, single] = ["slot=2/node", "slot/node"].map(|resources| site.submit(resources, 100));
    assert_eq!((site.estimate(pair), site.runs(single)), (Some(0), false));
    site.scheduler.set_up(&ids("1"), true);
    site.pass();
    assert_eq!(site.running[&pair].ranks(), &ids("1-2"));
}

#[test]
fn nodes_in_cleanup_are_expected_back_apart_from_their_job() {
    let mut site = Blueprint {
        licences: 1,
        ..Blueprint::flat(3, 1)
    }
    .site();
    let job = site.submit("[licence;slot=2/node]", 86_400);
    let in_seconds = |seconds| EPOCH + Duration::from_secs(seconds);
    site.scheduler.clean_up(job, &ids("0"), in_seconds(30));
    let pair = site.submit("slot=2/node", 100);
    assert_eq!(site.estimate(pair), Some(30));
    site.end(pair);
    let all = site.submit("[licence;slot=3/node]", 100);
    assert_eq!(site.estimate(all), Some(86_400));
    site.scheduler.clean_up(job, &ids("0-1"), in_seconds(50));
    assert_eq!(site.estimate(all), Some(50));
    site.scheduler.free_ranks(job, &ids("0"));
    assert_eq!(site.scheduler.allocated().ranks(), &ids("1"));
    site.end(job);
    assert!(site.runs(all));
}

#[test]
fn a_job_backfills_only_if_its_own_cleanup_ends_in_time() {
    let mut site = Blueprint::flat(2, 1).site();
    site.scheduler.set_cleanup_time(Duration::from_secs(20));
    site.submit("slot/node", 100);
    let [wide, long, short] = [(2, 10), (1, 101), (1, 100)].map(|(n, t)| site.submit(&format!("slot={n}/node"), t));
    assert_eq!((site.estimate(wide), site.runs(long)), (Some(120), false));
    assert_eq!(site.running[&short].expiration, Some(EPOCH + Duration::from_secs(100)));
}

#[test]
fn nodes_with_something_scarce_are_used_last() {
    let nodes = [(2, 2, 8), (2, 0, 64), (2, 0, 8), (2, 0, 9), (2, 2, 8)];
    for &match_policy in MatchPolicy::ALL {
        let settings = SchedSettings {
            match_policy,
            ..SchedSettings::default()
        };
        let mut site = Blueprint::mixed(&nodes, settings);
        site.place("slot/[core;gpu]");
        assert_eq!(site.place("slot=4/core").ranks(), &ids("2-3"), "{match_policy}");
        assert_eq!(site.place("slot/node").ranks(), &ids("1"), "{match_policy}");
        assert!(
            site.fits("slot=3/core"),
            "{match_policy}: the GPU nodes are used when the others are full"
        );
    }
}

#[test]
fn hybrid_protects_as_many_jobs_as_its_depth() {
    for (hybrid, passes) in [(1, true), (2, false)] {
        let depths = Depths {
            hybrid,
            ..Depths::default()
        };
        let mut site = Blueprint::flat(4, 1).site_with(SchedSettings {
            queue_policy: QueuePolicy::Hybrid,
            depths,
            ..SchedSettings::default()
        });
        let asked = [(3, 100), (2, 100), (4, 100), (1, 250)];
        let [.., long] = asked.map(|(n, t)| site.submit(&format!("slot={n}/core"), t));
        assert_eq!(site.runs(long), passes);
    }
}

#[test]
fn no_job_beyond_the_queue_depth_backfills() {
    for queue_policy in [QueuePolicy::Easy, QueuePolicy::EasyShortest, QueuePolicy::Hybrid] {
        let depths = Depths {
            queue: 3,
            ..Depths::default()
        };
        let mut site = Blueprint::flat(2, 1).site_with(SchedSettings {
            queue_policy,
            depths,
            ..SchedSettings::default()
        });
        site.submit("slot/node", 100);
        let blocked = [100, 200, 100].map(|seconds| site.submit("slot=2/node", seconds));
        let short = site.submit("slot/node", 10);
        assert!(!site.runs(short), "{queue_policy}");
        site.end(blocked[2]);
        assert!(site.runs(short), "{queue_policy}");
    }
}

#[test]
fn storage_in_a_rack_that_a_job_has_left_stays_its_own_over_a_reload() {
    let mut site = Blueprint {
        racks: 2,
        storage: 10,
        ..Blueprint::flat(1, 2)
    }
    .site();
    let job = site.submit("[ssd=15;slot=2/node]", 0);
    site.scheduler.free_ranks(job, &ids("0"));
    let kept = site.running[&job].after_release(&ids("0"));
    assert_eq!((kept.ranks(), held(&kept, "ssd")), (&ids("1"), 15));
    site.running.insert(job, kept);
    site.reload();
    assert!(site.fits("[ssd=5;slot/node]") && !site.fits("[ssd=6;slot/node]"));
}

// SPDX-License-Identifier: MPL-2.0
//! Changes under running jobs: reloads, partial frees, growth, and nodes and properties that come and go.

use std::time::Duration;

use ferroflux_format::Idset;
use ferroflux_jobspec::Demand;
use ferroflux_resource::Properties;
use ferroflux_sched::{GrowError, RestoreError};

use crate::support::{Blueprint, EPOCH, attempt, demand, ids};

#[test]
fn ranks_come_back_one_by_one_and_pools_above_them_last() {
    let mut site = Blueprint {
        licences: 1,
        ..Blueprint::flat(3, 2)
    }
    .site();
    let job = site.submit("[licence;slot=3/node]", 0);
    site.scheduler.free_ranks(job, &ids("1"));
    assert_eq!(site.scheduler.allocated().ranks(), &ids("0,2"));
    assert!(site.fits("slot/node") && !site.fits("slot=3/core") && !site.fits("slot/[core;licence]"));
    site.end(job);
    assert!(site.fits("[licence;slot=3/node]"));
}

#[test]
fn a_reload_keeps_what_is_withheld_and_what_is_shared() {
    let mut site = Blueprint {
        racks: 2,
        sockets: 2,
        ..Blueprint::flat(2, 2)
    }
    .site();
    for resources in [
        "slot/rack/node",
        "slot/socket/core",
        "slot/core{-x}",
        "slot/node{-x,id:\"3\"}",
    ] {
        site.place(resources);
    }
    site.reload();
    assert!(site.fits("slot=5/core") && !site.fits("slot=6/core") && !site.fits("slot/node"));
    assert!(site.fits("slot=6/core{-x}"));
}

#[test]
fn a_reload_keeps_shared_devices_and_containers_from_being_held() {
    let machine = Blueprint {
        racks: 2,
        cards: true,
        sockets: 2,
        ..Blueprint::flat(2, 2)
    };
    for (shared, exclusive) in [
        (
            "node{id:\"1\"}/slot/[core;ib10g{-x}]",
            "node{id:\"1\"}/slot/[core;ib10g]",
        ),
        (
            "node{id:\"0\"}/slot/[core;socket{-x,id:\"1\"}]",
            "node{id:\"0\"}/slot/socket",
        ),
        ("[rack{-x,id:\"1\"};slot/core]", "slot/rack"),
    ] {
        let mut site = machine.site();
        let job = site.submit(shared, 0);
        site.reload();
        assert!(site.fits(shared) && !site.fits(exclusive), "{shared}");
        site.end(job);
        assert!(site.fits(exclusive) && site.fits("slot=2/rack"), "{shared}");
    }
}

#[test]
fn a_restore_leaves_out_freed_ranks_and_refuses_what_cannot_be() {
    let resources = Blueprint::flat(3, 4).site().place("slot=3/node");
    let mut site = Blueprint::flat(2, 4).site();
    site.scheduler.restore(attempt(90), &resources, &ids("0")).unwrap();
    assert_eq!(
        site.scheduler.restore(attempt(91), &resources, &Idset::new()),
        Err(RestoreError::Taken)
    );
    assert_eq!(
        site.place("slot=1+/node").ranks(),
        &ids("0"),
        "a failed restore takes nothing"
    );
    let error = Blueprint::flat(3, 2)
        .site()
        .scheduler
        .restore(attempt(90), &resources, &Idset::new())
        .unwrap_err();
    assert_eq!(error.to_string(), "rank 0 no longer has core[2-3]");
}

#[test]
fn a_job_grows_by_nodes_like_its_own() {
    for (resources, added) in [
        ("slot/node", "rank[1-2]/core[0-3]"),
        ("node/slot=3/core", "rank[1-2]/core[0-2]"),
        ("slot=2/core", "rank[1-2]/core[0-1]"),
    ] {
        let mut site = Blueprint::flat(4, 4).site();
        let job = site.submit(resources, 60);
        let grown = site.scheduler.grow(job, &demand(resources, 60), 2, site.now).unwrap();
        assert_eq!(
            (grown.to_string(), grown.expiration),
            (added.into(), site.running[&job].expiration)
        );
        assert!(!site.fits("slot=2/node"));
        site.end(job);
        assert!(site.fits("slot=4/node"));
    }
}

#[test]
fn growth_that_cannot_be_says_why() {
    let mut site = Blueprint::flat(3, 1).site();
    let (job, asked) = (site.submit("slot/node", 100), demand("slot/node", 100));
    site.submit("slot/node", 50);
    site.submit("slot=2/node", 50);
    let mut grow = |job, asked: &Demand, nodes| site.scheduler.grow(job, asked, nodes, EPOCH).unwrap_err();
    assert_eq!(
        [1, 2, 0].map(|nodes| grow(job, &asked, nodes)),
        [GrowError::Reserved, GrowError::Busy, GrowError::Zero]
    );
    assert_eq!(grow(job, &asked, 3), GrowError::TooFew(2));
    assert_eq!(grow(job, &demand("rack/slot/node", 0), 1), GrowError::Irregular);
    assert_eq!(grow(attempt(99), &asked, 1), GrowError::NotRunning);
}

#[test]
fn a_waiting_job_that_has_become_impossible_is_denied() {
    let mut site = Blueprint::flat(3, 1).site();
    let fast = Properties::from([("fast".to_owned(), ids("1"))]);
    let choosy = Demand {
        constraints: "fast".parse().unwrap(),
        ..demand("slot/node", 0)
    };
    assert_eq!(
        site.try_submit(choosy.clone()).unwrap_err(),
        "no node meets the constraint 'fast'"
    );
    site.scheduler.change_properties(&fast, &Properties::new());
    let [first, second] = [(); 2].map(|()| site.try_submit(choosy.clone()).unwrap());
    assert_eq!(site.running[&first].properties(), &fast);
    let wide = site.submit("slot=3/node", 0);

    site.scheduler.change_properties(&Properties::new(), &fast);
    site.scheduler.shrink(&ids("2"));
    site.pass();
    let lost_property = (second, "no node meets the constraint 'fast'".into());
    let lost_node = (wide, "the job asks for 3 nodes, but the instance has 2 nodes".into());
    assert_eq!(site.denied, [lost_property, lost_node]);
    site.scheduler.set_up(&ids("2"), true);
    assert_eq!(site.place("slot=1+/node").ranks(), &ids("0"));
}

#[test]
fn a_new_time_limit_moves_the_reservation() {
    let mut site = Blueprint::flat(2, 1).site();
    let [first, blocked, filler] =
        [("slot/node", 10), ("slot=2/node", 10), ("slot/node", 50)].map(|(r, t)| site.submit(r, t));
    assert!(site.scheduler.set_end(first, Some(EPOCH + Duration::from_secs(60))));
    site.pass();
    assert_eq!((site.estimate(blocked), site.runs(filler)), (Some(60), true));
}

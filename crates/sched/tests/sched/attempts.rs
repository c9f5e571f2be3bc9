// SPDX-License-Identifier: MPL-2.0
//! Several attempts of one job, ranks that an attempt avoids, and ranks that are restricted for a user.

use ferroflux_format::{Idset, Rank, UserId};
use ferroflux_job::{AttemptId, AttemptNumber};
use ferroflux_sched::{Account, Infeasible};

use crate::support::{Blueprint, EPOCH, Site, demand, ids, job};

fn submit_avoiding(site: &mut Site, resources: &str, ranks: &str) -> AttemptId {
    site.try_submit_with(demand(resources, 0), |job| job.avoid = ids(ranks))
        .unwrap()
}

#[test]
fn an_attempt_runs_while_the_one_before_it_still_holds_a_node() {
    let mut site = Blueprint::flat(2, 1).site();
    let first = site.submit("slot/node", 0);
    let [second, third, fourth] = [1, 2, 3].map(|number| AttemptId {
        number: AttemptNumber(number),
        ..first
    });
    let mut submit = |id| site.scheduler.submit(job(id, demand("slot/node", 0)));
    assert_eq!(
        [submit(first), submit(second), submit(fourth)],
        [Err(Infeasible::Duplicate), Ok(()), Err(Infeasible::Duplicate)]
    );
    site.pass();
    site.scheduler.submit(job(third, demand("slot/node", 0))).unwrap();
    assert!(
        !site.scheduler.cancel(second),
        "a cancel of one attempt leaves another alone"
    );
    site.scheduler.free(first);
    assert_eq!(site.scheduler.allocated().ranks(), &ids("1"));
    site.pass();
    assert!(site.runs(third));
}

#[test]
fn a_job_waits_for_a_busy_node_rather_than_take_one_that_it_avoids() {
    let mut site = Blueprint::flat(2, 1).site();
    let first = submit_avoiding(&mut site, "slot/core", "0");
    let second = submit_avoiding(&mut site, "slot/core", "0");
    assert!(!site.runs(second) && site.fits("slot/core"));
    let ruled_out = site.scheduler.explain(second.job, EPOCH).unwrap().ruled_out;
    assert_eq!(ruled_out[0], ("avoided, since jobs have failed there".to_owned(), 1));
    site.end(first);
    assert_eq!(site.running[&second].ranks(), &ids("1"));
}

#[test]
fn ranks_are_not_avoided_once_no_other_node_could_run_the_job() {
    let mut site = Blueprint::flat(2, 1).site();
    let wide = submit_avoiding(&mut site, "slot=2/node", "0");
    assert!(site.runs(wide));
    site.end(wide);
    let [_, waiting] = [(); 2].map(|()| submit_avoiding(&mut site, "slot/core", "0"));
    site.scheduler.set_up(&ids("1"), false);
    site.pass();
    assert_eq!(site.running[&waiting].ranks(), &ids("0"));
}

#[test]
fn elsewhere_means_nodes_that_are_up_and_large_enough_whether_busy_or_not() {
    let mut site = Blueprint::mixed(&[(2, 0, 0), (2, 0, 0), (1, 0, 0)], Default::default());
    site.place("slot=3/node");
    let two_cores = demand("slot/core=2", 0);
    assert!(site.scheduler.can_run_elsewhere(&two_cores, &ids("0")));
    assert!(!site.scheduler.can_run_elsewhere(&two_cores, &ids("0-1")));
    assert!(
        !site
            .scheduler
            .can_run_elsewhere(&demand("slot/core=3", 0), &Idset::new())
    );
    site.scheduler.set_up(&ids("1"), false);
    assert!(!site.scheduler.can_run_elsewhere(&two_cores, &ids("0")));
}

#[test]
fn a_restricted_node_takes_so_many_more_jobs_of_that_user_and_any_number_of_others() {
    let mut site = Blueprint::flat(2, 4).site();
    let user = UserId(0);
    site.scheduler.restrict(user, Rank(0), Some(0));
    for seconds in [10, 20].repeat(4) {
        site.submit("slot/core", seconds);
    }
    let on_rank_0 = |site: &Site| {
        site.running
            .values()
            .filter(|resources| resources.ranks().contains(0))
            .count()
    };
    assert_eq!((on_rank_0(&site), site.running.len()), (0, 4));
    site.scheduler.restrict(user, Rank(0), Some(2));
    site.pass();
    assert_eq!(on_rank_0(&site), 2);
    site.try_submit_with(demand("slot/core", 5), |job| job.account = Account::of(UserId(1)))
        .unwrap();
    assert_eq!(on_rank_0(&site), 3);
    site.scheduler.restrict(user, Rank(0), None);
    site.pass();
    assert_eq!(on_rank_0(&site), 4);
}

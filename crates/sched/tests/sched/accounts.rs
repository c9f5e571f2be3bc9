// SPDX-License-Identifier: MPL-2.0
//! Accounts, their shares, and estimates of run times.

use std::time::Duration;

use ferroflux_format::UserId;
use ferroflux_job::AttemptId;
use ferroflux_sched::{Account, AccountShare, QueuePolicy, ReplayOptions, SchedSettings, Trace};
use proptest::prelude::*;

use crate::support::{Blueprint, EPOCH, Site, demand, seeded};

fn submit_as(site: &mut Site, account: &Account, resources: &str, seconds: u64) -> AttemptId {
    site.try_submit_with(demand(resources, seconds), |job| job.account = account.clone())
        .unwrap()
}

fn submit_estimated(site: &mut Site, resources: &str, limit: u64, estimate: u64) -> AttemptId {
    site.try_submit_with(demand(resources, limit), |job| {
        job.estimate = Some(Duration::from_secs(estimate))
    })
    .unwrap()
}

/// Ends the running jobs one by one, and returns them in that order.
fn run_all(site: &mut Site) -> Vec<AttemptId> {
    let mut order = Vec::new();
    while let Some(&id) = site.running.keys().next() {
        order.push(id);
        site.end(id);
    }
    order
}

#[test]
fn a_greater_share_goes_first_but_not_before_a_hold_or_an_expedited_job() {
    let mut site = Blueprint::flat(1, 1).site();
    let plain = Account::of(UserId(1));
    let favored = Account {
        bank: Some("physics".into()),
        ..plain.clone()
    };
    let [running, ordinary, expedited, first, held] =
        [&plain, &plain, &plain, &favored, &favored].map(|account| submit_as(&mut site, account, "slot/core", 0));
    site.scheduler.prioritize(expedited.job, u32::MAX);
    site.scheduler.prioritize(held.job, 0);
    site.scheduler
        .set_share(favored.clone(), AccountShare(AccountShare::DEFAULT.0 + 1));
    let later = submit_as(&mut site, &favored, "slot/node", 0);
    assert_eq!(
        site.scheduler.explain(ordinary.job, EPOCH).unwrap().ahead,
        [expedited.job, first.job, later.job]
    );
    assert_eq!(run_all(&mut site), [running, expedited, first, later, ordinary]);
}

#[test]
fn a_share_outlives_a_change_of_settings_and_can_be_taken_back() {
    let mut site = Blueprint::flat(1, 1).site();
    let [one, other] = [1, 2].map(|user| Account::of(UserId(user)));
    let [running, first, second, third] =
        [&one, &one, &other, &other].map(|account| submit_as(&mut site, account, "slot/core", 0));
    site.scheduler.set_share(one.clone(), AccountShare::MIN);
    site.scheduler.configure(SchedSettings {
        node_exclusive: true,
        ..SchedSettings::default()
    });
    site.end(running);
    site.scheduler.set_share(one, AccountShare::DEFAULT);
    assert_eq!(run_all(&mut site), [second, first, third]);
}

#[test]
fn equal_jobs_of_many_users_and_with_close_estimates_form_one_group() {
    let mut site = Blueprint::flat(1, 1).site();
    for user in 0..1000 {
        let submitted = site.try_submit_with(demand("slot/core", 0), |job| {
            job.account = Account::of(UserId(user));
            job.estimate = Some(Duration::from_secs(8200 + u64::from(user)));
        });
        submitted.unwrap();
    }
    assert_eq!(
        (site.scheduler.waiting_jobs(), site.scheduler.waiting_groups()),
        (999, 1)
    );
}

#[test]
fn an_estimate_orders_backfill_but_lets_no_job_delay_a_reservation() {
    let mut site = Blueprint::flat(1, 2).site_under(QueuePolicy::EasyShortest);
    let [_, brief, _] = [("slot/core", 100), ("slot/core", 5), ("slot=2/core", 10)].map(|(r, t)| site.submit(r, t));
    let too_long = submit_estimated(&mut site, "slot/core", 200, 1);
    let short_limit = site.submit("slot/core", 20);
    let short_estimate = submit_estimated(&mut site, "slot/core", 90, 10);
    site.end(brief);
    assert_eq!(
        [too_long, short_limit, short_estimate].map(|job| site.runs(job)),
        [false, false, true]
    );
}

#[test]
fn the_expected_start_follows_the_estimates_of_running_jobs_up_to_their_limits() {
    let mut site = Blueprint::flat(1, 1).site();
    let running = submit_estimated(&mut site, "slot/core", 100, 10);
    let waiting = site.submit("slot/core", 100);
    assert_eq!(
        site.running[&running].expiration,
        Some(EPOCH + Duration::from_secs(100))
    );
    for (now, expected) in [(0, 10), (30, 60), (70, 100)] {
        site.now = EPOCH + Duration::from_secs(now);
        assert_eq!(site.estimate(waiting), Some(expected));
    }
}

#[test]
fn a_replay_knows_the_users_and_run_times_of_the_trace() {
    let line = |run, limit, user| format!("1 0 0 {run} 1 -1 -1 1 {limit} -1 1 {user} 1 -1 -1 -1 -1 -1\n");
    let trace = Trace::parse(&[line(10, 10, 1), line(10, 10, 1), line(10, 10, 2)].concat(), Some(1)).unwrap();
    assert_eq!(trace.starts(&ReplayOptions::default(), || {}), [0.0, 10.0, 20.0]);
    let options = ReplayOptions {
        favored_users: vec![UserId(2)],
        ..ReplayOptions::default()
    };
    assert_eq!(trace.starts(&options, || {}), [10.0, 20.0, 0.0]);

    let wide = "1 0 0 10 2 -1 -1 2 10 -1 1 1 1 -1 -1 -1 -1 -1\n".to_owned();
    let trace = Trace::parse(
        &[line(99, 99, 1), wide, line(20, 20, 1), line(5, 50, 1)].concat(),
        Some(2),
    )
    .unwrap();
    let options = ReplayOptions::from(QueuePolicy::EasyShortest);
    assert_eq!(trace.starts(&options, || {}), [0.0, 99.0, 0.0, 20.0]);
    assert_eq!(
        trace.starts(
            &ReplayOptions {
                exact_estimates: true,
                ..options
            },
            || {}
        ),
        [0.0, 99.0, 5.0, 0.0]
    );
}

proptest! {
    #![proptest_config(seeded(150))]

    #[test]
    fn with_equal_shares_accounts_change_nothing(
        queue_policy in prop::sample::select(QueuePolicy::ALL),
        depth in prop::sample::select(&[3, usize::MAX][..]),
        jobs in prop::collection::vec((0..4u32, 1..=3u32, 1..=2u64, 0..4u32), 1..30),
    ) {
        let run = |has_accounts: bool| {
            let mut settings = SchedSettings { queue_policy, ..SchedSettings::default() };
            settings.depths.queue = depth;
            settings.depths.hybrid = 4;
            let mut site = Blueprint::flat(1, 4).site_with(settings);
            let mut ids = Vec::new();
            for &(user, cores, tens, priority) in &jobs {
                let submitted = site.try_submit_with(demand(&format!("slot={cores}/core"), tens * 10), |job| {
                    job.account = Account::of(UserId(if has_accounts { user } else { 0 }));
                    job.priority = priority;
                });
                ids.push(submitted.unwrap());
            }
            let explanations: Vec<_> = ids.iter().map(|id| site.scheduler.explain(id.job, EPOCH)).collect();
            (explanations, run_all(&mut site))
        };
        prop_assert_eq!(run(true), run(false));
    }
}

// SPDX-License-Identifier: MPL-2.0
//! Which jobs pass which, under each queue policy.

use std::fmt::Write;
use std::time::Duration;

use ferroflux_job::AttemptId;
use ferroflux_jobspec::Demand;
use ferroflux_sched::{QueuePolicy, SchedSettings, Trace, TraceJob};
use proptest::prelude::*;

use crate::support::{Blueprint, EPOCH, Site, demand, ids, seeded};

fn cores(site: &mut Site, count: u32, seconds: u64) -> AttemptId {
    site.submit(&format!("slot={count}/core"), seconds)
}

#[test]
fn only_a_job_that_delays_no_reservation_backfills() {
    for (policy, backfills) in [(QueuePolicy::Fcfs, false), (QueuePolicy::Easy, true)] {
        let mut site = Blueprint::flat(1, 4).site_under(policy);
        let [_, blocked, long, short] = [(3, 600), (4, 600), (1, 601), (1, 600)].map(|(n, t)| cores(&mut site, n, t));
        assert_eq!(
            [blocked, long, short].map(|id| site.runs(id)),
            [false, false, backfills]
        );
        assert_eq!((site.estimate(blocked), site.estimate(long)), (Some(600), None));
    }
}

#[test]
fn a_reservation_takes_busy_resources_before_idle_ones() {
    let mut site = Blueprint::flat(2, 4).site();
    site.submit("node=2/slot/core=3{id:\"1-3\"}", 100);
    let [blocked, long, longer] = [(7, 100), (1, 900), (1, 901)].map(|(n, t)| cores(&mut site, n, t));
    assert_eq!([blocked, long, longer].map(|id| site.runs(id)), [false, true, false]);
}

#[test]
fn conservative_protects_every_job_and_easy_only_the_first() {
    for (policy, passes) in [(QueuePolicy::Easy, true), (QueuePolicy::Conservative, false)] {
        let mut site = Blueprint::flat(4, 1).site_under(policy);
        let [_, first, second, long] = [(3, 100), (2, 100), (4, 100), (1, 250)].map(|(n, t)| cores(&mut site, n, t));
        assert_eq!(site.runs(long), passes);
        assert_eq!(
            [first, second].map(|id| site.estimate(id)),
            [Some(100), (!passes).then_some(200)]
        );
    }
}

#[test]
fn reservations_among_partly_used_nodes_start_at_the_first_moment_with_room() {
    let mut site = Blueprint::flat(40, 4).site_under(QueuePolicy::Conservative);
    for seconds in 101..=140 {
        site.submit("node/slot/core=3", seconds);
    }
    let asked = [
        ("node=5/slot/core=2", 1000),
        ("slot=6/core=4", 3),
        ("slot=8/core=4", 1000),
    ];
    let jobs = asked.map(|(resources, seconds)| site.submit(resources, seconds));
    assert_eq!(jobs.map(|id| site.estimate(id)), [105, 111, 114].map(Some));
}

#[test]
fn shortest_first_reorders_only_the_backfill() {
    let mut site = Blueprint::flat(4, 1).site_under(QueuePolicy::EasyShortest);
    let [_, last_core, head, long, short] =
        [(3, 100), (1, 9), (4, 999), (1, 90), (1, 20)].map(|(n, t)| cores(&mut site, n, t));
    site.end(last_core);
    assert_eq!([long, short].map(|id| site.runs(id)), [false, true]);
    assert_eq!(site.estimate(head), Some(100));
}

#[test]
fn an_endless_job_cannot_take_what_a_blocked_one_waits_for() {
    let mut site = Blueprint {
        gpus: 1,
        ..Blueprint::flat(1, 4)
    }
    .site();
    site.place("slot/[core;gpu]");
    let blocked = site.submit("slot/[core=2;gpu]", 0);
    let [spare, endless, timed] = [(1, 0), (1, 0), (2, 86_400)].map(|(n, t)| cores(&mut site, n, t));
    assert_eq!(
        [blocked, spare, endless, timed].map(|id| site.runs(id)),
        [false, true, false, true]
    );
    assert_eq!(site.estimate(blocked), None);
}

#[test]
fn endless_jobs_cannot_nibble_at_a_pool_that_a_blocked_one_waits_for() {
    for kind in ["memory", "ssd", "power"] {
        let mut site = Blueprint {
            gigabytes: 16,
            storage: 16,
            watts: (16, 16),
            ..Blueprint::flat(1, 8)
        }
        .site();
        let ask = |site: &mut Site, amount, seconds| site.submit(&format!("slot/[core;{kind}={amount}]"), seconds);
        let [first, blocked, endless, timed] = [(6, 0), (12, 0), (1, 0), (4, 60)].map(|(n, t)| ask(&mut site, n, t));
        assert_eq!(
            [blocked, endless, timed].map(|id| site.runs(id)),
            [false, false, true],
            "{kind}"
        );
        site.end(first);
        assert!(site.runs(blocked), "{kind}");
    }
}

#[test]
fn an_endless_job_may_have_the_rest_of_a_pool() {
    let mut site = Blueprint {
        gigabytes: 16,
        gpus: 1,
        ..Blueprint::flat(1, 8)
    }
    .site();
    site.place("slot/[core;gpu;memory=6]");
    site.submit("slot/[core;gpu;memory=7]", 0);
    assert!(site.fits("slot/[core;memory=3]") && !site.fits("slot/[core;memory=4]"));
}

#[test]
fn the_end_of_the_instance_limits_jobs_and_starves_none() {
    let mut site = Blueprint::flat(1, 2).site();
    let end = EPOCH + Duration::from_secs(1000);
    site.scheduler.set_expiration(Some(end));
    let [first, _, untimed, too_long, short] =
        [(1, 0), (2, 0), (1, 0), (1, 5000), (1, 10)].map(|(n, t)| cores(&mut site, n, t));
    assert_eq!([untimed, too_long, short].map(|id| site.runs(id)), [false, false, true]);
    assert_eq!(
        [first, short].map(|id| site.running[&id].expiration),
        [Some(end), Some(EPOCH + Duration::from_secs(10))]
    );
}

#[test]
fn jobs_that_wait_for_a_drained_node_hide_no_other() {
    for &policy in QueuePolicy::ALL {
        let mut site = Blueprint::flat(2, 2).site_under(policy);
        site.scheduler.set_up(&ids("1"), false);
        let stalled: Vec<_> = (1..300).map(|seconds| site.submit("slot=2/node", seconds)).collect();
        let [runs, blocked, behind] = [(1, 50), (2, 50), (1, 60)].map(|(n, t)| cores(&mut site, n, t));
        assert_eq!([runs, blocked, behind].map(|id| site.runs(id)), [true, false, false]);
        site.scheduler.set_up(&ids("1"), true);
        site.end(runs);
        assert!(site.runs(stalled[0]));
    }
}

#[test]
fn each_queue_has_its_policy_and_respects_the_reservations_of_others() {
    let queues = [("strict".to_owned(), QueuePolicy::Fcfs)].into();
    let parents = [("virtual".to_owned(), "strict".to_owned())].into();
    let mut site = Blueprint::flat(1, 4).site_with(SchedSettings {
        queues,
        parents,
        ..SchedSettings::default()
    });
    let jobs = [
        ("strict", 2, 100),
        ("strict", 4, 100),
        ("virtual", 1, 10),
        ("loose", 1, 200),
        ("loose", 1, 10),
    ];
    let jobs = jobs.map(|(queue, cores, seconds)| {
        site.try_submit(Demand {
            queue: Some(queue.into()),
            ..demand(&format!("slot={cores}/core"), seconds)
        })
        .unwrap()
    });
    assert_eq!(jobs.map(|id| site.runs(id)), [true, false, false, false, true]);
}

#[test]
fn priority_orders_jobs_and_zero_holds_them() {
    let mut site = Blueprint::flat(1, 1).site();
    let [first, second, third, fourth] = [(); 4].map(|()| cores(&mut site, 1, 0));
    site.scheduler.prioritize(fourth.job, 17);
    site.scheduler.prioritize(second.job, 0);
    for (ending, next) in [(first, Some(fourth)), (fourth, Some(third)), (third, None)] {
        site.end(ending);
        assert_eq!(site.running.keys().next().copied(), next);
    }
    assert_eq!(site.reason(second), "held");
}

/// The policies as the literature has them, on a count of processors. It gives the start of each job.
fn textbook(jobs: &[TraceJob], size: u32, policy: QueuePolicy) -> Vec<f64> {
    let (mut starts, mut waiting, mut running) = (vec![0.0; jobs.len()], Vec::new(), Vec::<usize>::new());
    let mut arrivals = (0..jobs.len()).peekable();
    loop {
        let ends = running.iter().map(|&job| starts[job] + jobs[job].run);
        let Some(now) = ends
            .chain(arrivals.peek().map(|&job| jobs[job].submit))
            .reduce(f64::min)
        else {
            return starts;
        };
        running.retain(|&job| starts[job] + jobs[job].run > now);
        waiting.extend(std::iter::from_fn(|| arrivals.next_if(|&job| jobs[job].submit == now)));
        let free_at = |time, running: &[usize], starts: &[f64]| {
            size - running
                .iter()
                .filter(|&&job| starts[job] + jobs[job].limit > time)
                .map(|&job| jobs[job].cores)
                .sum::<u32>()
        };
        while let Some(&job) = waiting
            .first()
            .filter(|&&job| jobs[job].cores <= free_at(now, &running, &starts))
        {
            starts[job] = now;
            running.push(waiting.remove(0));
        }
        let Some(head) = waiting
            .first()
            .map(|&job| jobs[job].cores)
            .filter(|_| policy != QueuePolicy::Fcfs)
        else {
            continue;
        };
        let limits = running.iter().map(|&job| starts[job] + jobs[job].limit);
        let shadow = limits
            .filter(|&time| free_at(time, &running, &starts) >= head)
            .reduce(f64::min)
            .unwrap();
        let mut candidates = waiting[1..].to_vec();
        if policy == QueuePolicy::EasyShortest {
            candidates.sort_by(|&one, &other| jobs[one].limit.total_cmp(&jobs[other].limit));
        }
        for job in candidates {
            let harmless =
                now + jobs[job].limit <= shadow || jobs[job].cores + head <= free_at(shadow, &running, &starts);
            if harmless && jobs[job].cores <= free_at(now, &running, &starts) {
                starts[job] = now;
                running.push(job);
                waiting.retain(|&other| other != job);
            }
        }
    }
}

proptest! {
    #![proptest_config(seeded(60))]

    #[test]
    fn a_replay_starts_each_job_when_the_textbook_does(
        jobs in prop::collection::vec((0..200u32, 1..40u32, 1..=70u32, 1..6u32), 1..50),
    ) {
        let mut log = "; MaxProcs: 70\n".to_owned();
        for (submit, run, cores, tens) in jobs {
            writeln!(log, "1 {submit} 0 {run} {cores} 0 0 {cores} {tens}0 0 1 1 1 1 1 1 1 1").unwrap();
        }
        let trace = Trace::parse(&log, None).unwrap();
        for policy in [QueuePolicy::Fcfs, QueuePolicy::Easy, QueuePolicy::EasyShortest] {
            prop_assert_eq!(trace.starts(&policy.into(), || {}), textbook(trace.jobs(), 70, policy), "{}", policy);
        }
    }

    /// Jobs run to their limits, so an estimate can only slip if another job got in the way.
    #[test]
    fn backfill_never_delays_the_first_job(
        jobs in prop::collection::vec((0..4usize, 1..4u32, 1..5u32, 1..30u64), 1..30),
        policy in prop::sample::select(QueuePolicy::ALL),
    ) {
        let blueprint = Blueprint { sockets: 2, gpus: 1, gigabytes: 8, watts: (9, 12), racks: 2, ..Blueprint::flat(2, 2) };
        let mut site = blueprint.site_under(policy);
        let submit = |(form, count, size, seconds)| {
            let resources = match form {
                0 => format!("slot={count}/node"),
                1 => format!("node={count}/slot/[core={size};gpu]"),
                2 => format!("slot={count}/[core;power={size}]"),
                _ => format!("slot={count}/[core={size};memory={}]", 2 * size),
            };
            site.submit(&resources, seconds)
        };
        let mut waiting: Vec<AttemptId> = jobs.into_iter().map(submit).collect();
        waiting.retain(|&id| !site.runs(id));
        for head in waiting {
            let waits = |site: &Site| site.scheduler.knows(head) && !site.runs(head);
            let promised = waits(&site).then(|| site.estimate(head).unwrap());
            while waits(&site) {
                site.now = site.running.values().filter_map(|resources| resources.expiration).min().unwrap();
                prop_assert!(Some(site.now.since(EPOCH).as_secs()) <= promised);
                let over: Vec<_> = site.running.extract_if(.., |_, it| it.expiration == Some(site.now)).collect();
                for (id, _) in over {
site.scheduler.free(id);
}
                site.pass();
            }
        }
    }
}

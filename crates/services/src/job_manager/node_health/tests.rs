// SPDX-License-Identifier: MPL-2.0
//! Launch faults, and sweeps on a model of a cluster whose scheduler obeys restrictions.

use std::sync::Arc;

use ferroflux_job::WaitStatus;
use ferroflux_jobspec::Demand;

use super::*;

const OWNER: UserId = UserId(1);
const GUESTS: [UserId; 2] = [UserId(2), UserId(3)];
const JOB: JobId = JobId(7);
const START: Timestamp = Timestamp::from_secs(1_000_000);

fn fault(rank: u32, is_certain: bool) -> NodeFault {
    NodeFault {
        ranks: Idset::single(rank),
        is_certain,
        no_task_started: true,
    }
}

fn launch(fault: &NodeFault) -> LaunchFault<'_> {
    LaunchFault {
        time: START,
        fault,
        note: "no space left",
    }
}

fn elsewhere(avoid: &str) -> FaultResponse {
    FaultResponse::TryElsewhere {
        avoid: avoid.parse().unwrap(),
    }
}

#[test]
fn a_sure_fault_drains_at_once_but_one_job_drains_only_one_node() {
    let mut health = NodeHealth::new(OWNER);
    let faults = [0, 1, 2, 3].map(|rank| fault(rank, true));
    let launches = faults.each_ref().map(launch);
    let drain = NodeDrain {
        ranks: Idset::single(0),
        reason: format!("launch of job {JOB} failed: no space left"),
    };
    let responses = [0, 1, 2, 3].map(|index| health.on_launch_fault(JOB, launches[index], &launches[..index]));
    assert_eq!(
        responses,
        [
            FaultResponse::Drain(drain),
            elsewhere("0-1"),
            elsewhere("0-2"),
            FaultResponse::Fail
        ]
    );

    health.on_launch_fault(JobId(8), launches[3], &[]);
    let response = health.on_launch_fault(JOB, launches[3], &launches[..3]);
    assert!(
        matches!(response, FaultResponse::Drain(_)),
        "a job is not blamed for a node that another has drained"
    );
}

#[test]
fn a_doubtful_fault_is_tried_on_two_other_nodes() {
    let mut health = NodeHealth::new(OWNER);
    let faults = [0, 1, 2].map(|rank| fault(rank, false));
    let launches = faults.each_ref().map(launch);
    let responses = [0, 1, 2].map(|index| health.on_launch_fault(JOB, launches[index], &launches[..index]));
    assert_eq!(responses, [elsewhere("0"), elsewhere("0-1"), FaultResponse::Fail]);
}

#[test]
fn a_start_elsewhere_drains_for_the_owner_or_for_two_guests() {
    let doubtful = fault(0, false);
    let start = |health: &mut NodeHealth, now, user, rank| {
        health.on_start(now, JOB, user, &Idset::single(rank), &[launch(&doubtful)])
    };
    let reason = format!("launch of job {JOB} failed: no space left; it then started on rank 1");
    assert_eq!(
        start(&mut NodeHealth::new(OWNER), START, OWNER, 1),
        [NodeDrain {
            ranks: Idset::single(0),
            reason
        }]
    );
    assert_eq!(
        start(&mut NodeHealth::new(OWNER), START, OWNER, 0),
        [],
        "it has started on the same node"
    );
    assert_eq!(
        start(&mut NodeHealth::new(OWNER), START + 2 * EVIDENCE_LIFETIME, OWNER, 1),
        []
    );

    let mut health = NodeHealth::new(OWNER);
    let drains = [GUESTS[0], GUESTS[0], GUESTS[1], OWNER].map(|user| start(&mut health, START, user, 1).len());
    assert_eq!(
        drains,
        [0, 0, 1, 0],
        "and a node is drained only once for the same fault"
    );
}

#[test]
fn when_turned_off_it_drains_nothing_and_still_moves_jobs() {
    let mut cluster = Cluster::new(2, 1);
    cluster.health.set_enabled(false);
    let sure = fault(0, true);
    assert_eq!(cluster.health.on_launch_fault(JOB, launch(&sure), &[]), elsewhere("0"));
    assert_eq!(
        cluster
            .health
            .on_start(START, JOB, OWNER, &Idset::single(1), &[launch(&sure)]),
        []
    );
    assert!(cluster.sweep(OWNER, 200, 1000, |_, rank| rank == 1) > 190);
    assert_eq!(cluster.drained, Idset::new());
}

struct ModelJob {
    user: UserId,
    ranks: Idset,
    t_run: Timestamp,
    t_start: Timestamp,
    t_end: Timestamp,
    fails: bool,
}

impl ModelJob {
    fn attempt<'a>(&'a self, demand: &'a Arc<Demand>) -> RunningAttempt<'a> {
        RunningAttempt {
            job: JOB,
            user: self.user,
            name: "sim",
            demand,
            ranks: &self.ranks,
            t_run: self.t_run,
            t_start: Some(self.t_start),
        }
    }
}

struct Cluster {
    health: NodeHealth,
    nodes: u32,
    cores: usize,
    /// How many nodes each job takes a core of.
    width: usize,
    /// How long each job waits for its prolog.
    prolog: Duration,
    now: Timestamp,
    next_tick: Timestamp,
    drained: Idset,
    restrictions: BTreeMap<(UserId, u32), u32>,
}

impl Cluster {
    fn new(nodes: u32, cores: usize) -> Cluster {
        let health = NodeHealth::new(OWNER);
        Cluster {
            health,
            nodes,
            cores,
            width: 1,
            prolog: Duration::ZERO,
            now: START,
            next_tick: Timestamp::MAX,
            drained: Idset::new(),
            restrictions: BTreeMap::new(),
        }
    }

    /// Runs a sweep whose good points take `millis`, and returns how many failed. `fails` gets a point and its rank.
    fn sweep(&mut self, user: UserId, points: u32, millis: u64, fails: impl Fn(u32, u32) -> bool) -> u32 {
        let demand = Arc::new(Demand::new(Vec::new()));
        let mut running: Vec<ModelJob> = Vec::new();
        let (mut next_point, mut failed) = (0, 0);
        loop {
            while next_point < points
                && let Some(ranks) = self.place(user, &running)
            {
                let fails = ranks.iter().any(|rank| fails(next_point, rank));
                let t_start = self.now + self.prolog;
                let t_end = t_start + Duration::from_millis(if fails { 5 } else { millis });
                running.push(ModelJob {
                    user,
                    ranks,
                    t_run: self.now,
                    t_start,
                    t_end,
                    fails,
                });
                next_point += 1;
            }
            let first = (0..running.len()).min_by_key(|&index| running[index].t_end);
            let actions = match first {
                None if self.next_tick == Timestamp::MAX => break,
                Some(index) if running[index].t_end < self.next_tick => {
                    let job = running.remove(index);
                    self.now = job.t_end;
                    failed += u32::from(job.fails);
                    let end = if job.fails {
                        AttemptEnd::Failed(WaitStatus(256))
                    } else {
                        AttemptEnd::Succeeded
                    };
                    self.health.on_end(self.now, job.attempt(&demand), end, || {
                        running.iter().map(|job| job.attempt(&demand))
                    })
                }
                _ => {
                    self.now = std::mem::replace(&mut self.next_tick, Timestamp::MAX);
                    self.health
                        .on_tick(self.now, || running.iter().map(|job| job.attempt(&demand)))
                }
            };
            for action in actions {
                self.carry_out(action);
            }
        }
        assert_eq!(
            (next_point, self.restrictions.len()),
            (points, 0),
            "every point runs, and no restriction stays"
        );
        failed
    }

    fn place(&mut self, user: UserId, running: &[ModelJob]) -> Option<Idset> {
        let has_room = |&rank: &u32| {
            !self.drained.contains(rank)
                && self.restrictions.get(&(user, rank)) != Some(&0)
                && running.iter().filter(|job| job.ranks.contains(rank)).count() < self.cores
        };
        let ranks: Idset = (0..self.nodes).filter(has_room).take(self.width).collect();
        if ranks.len() < self.width {
            return None;
        }
        for rank in ranks.iter() {
            if let Some(jobs) = self.restrictions.get_mut(&(user, rank)) {
                *jobs -= 1;
            }
        }
        Some(ranks)
    }

    fn carry_out(&mut self, action: HealthAction) {
        match action {
            HealthAction::Drain(drain) => self.drained.insert_all(&drain.ranks),
            HealthAction::Restrict(Restriction {
                userid,
                rank,
                jobs: Some(jobs),
            }) => {
                self.restrictions.insert((userid, rank.0), jobs);
            }
            HealthAction::Restrict(Restriction {
                userid,
                rank,
                jobs: None,
            }) => {
                self.restrictions.remove(&(userid, rank.0));
            }
            HealthAction::Warn(_) => {}
            HealthAction::SetTimer => self.next_tick = self.now + QUICK_FAILURE_TIME,
        }
    }
}

/// Nodes, cores, and the milliseconds that a good point takes: as short as a failure, longer, and longer than a tick.
const SHAPES: [(u32, usize, u64); 6] = [
    (2, 1, 5),
    (2, 1, 1000),
    (2, 4, 60_000),
    (4, 2, 5),
    (4, 4, 300),
    (3, 1, 30_000),
];

#[test]
fn a_node_that_fails_every_job_is_drained_after_few_of_them() {
    for (nodes, cores, millis) in SHAPES {
        for bad in [0, nodes - 1] {
            let mut cluster = Cluster::new(nodes, cores);
            let failed = cluster.sweep(OWNER, 400, millis, |_, rank| rank == bad);
            assert_eq!(cluster.drained, Idset::single(bad), "{nodes} {cores} {millis}");
            assert!(failed <= 32, "{failed} failed with {nodes} {cores} {millis}");
        }
    }
}

#[test]
fn a_long_prolog_neither_hides_such_a_node_nor_has_a_sound_one_drained() {
    for (nodes, cores, millis) in SHAPES {
        let sweep = |fails: &dyn Fn(u32, u32) -> bool| {
            let mut cluster = Cluster::new(nodes, cores);
            cluster.prolog = 3 * QUICK_FAILURE_TIME;
            (cluster.sweep(OWNER, 400, millis, fails), cluster.drained)
        };
        let (failed, drained) = sweep(&|_, rank| rank == 1);
        assert_eq!(drained, Idset::single(1), "{nodes} {cores} {millis}");
        assert!(failed <= 32, "{failed} failed with {nodes} {cores} {millis}");
        assert_eq!(sweep(&|point, _| (50..300).contains(&point)).1, Idset::new());
    }
}

#[test]
fn two_such_nodes_are_both_drained_and_so_is_one_that_breaks_in_a_sweep() {
    let mut cluster = Cluster::new(4, 2);
    assert!(cluster.sweep(OWNER, 400, 1000, |_, rank| rank % 2 == 1) <= 50);
    assert_eq!(cluster.drained.to_string(), "1,3");

    let mut cluster = Cluster::new(4, 2);
    assert!(
        cluster.sweep(OWNER, 400, 1000, |point, rank| point % 97 == 0
            || (point > 100 && rank == 2))
            <= 50
    );
    assert_eq!(cluster.drained.to_string(), "2");
}

#[test]
fn of_the_nodes_of_wide_jobs_only_the_faulty_one_is_drained() {
    for (nodes, width, millis) in [(4, 2, 5), (4, 2, 1000), (5, 2, 60_000), (12, 4, 1000), (24, 8, 300)] {
        for bad in 0..nodes / width * width {
            let mut cluster = Cluster {
                width: width as usize,
                ..Cluster::new(nodes, 1)
            };
            let failed = cluster.sweep(OWNER, 300, millis, |_, rank| rank == bad);
            assert!(failed <= 40, "{failed} failed with {nodes} {width} {millis} {bad}");
            // A node that the scheduler has no use for gets no trial, and does no harm.
            assert!(
                cluster.drained.is_subset(&Idset::single(bad)),
                "{nodes} {width} {millis} {bad}"
            );
            assert!(
                bad >= width || cluster.drained.contains(bad),
                "{nodes} {width} {millis} {bad}"
            );
        }
    }
}

#[test]
fn a_sweep_that_failed_everywhere_does_not_hide_a_faulty_node_from_the_next() {
    let mut cluster = Cluster::new(3, 2);
    cluster.sweep(OWNER, 5000, 1000, |_, _| true);
    cluster.now += 2 * QUICK_FAILURE_TIME;
    assert!(cluster.sweep(OWNER, 200, 1000, |_, rank| rank == 1) <= 32);
    assert_eq!(cluster.drained.to_string(), "1");
}

#[test]
fn one_guest_is_kept_off_such_a_node_and_a_second_has_it_drained() {
    let mut cluster = Cluster::new(3, 2);
    for (user, drained) in [(GUESTS[0], ""), (GUESTS[0], ""), (GUESTS[1], "1")] {
        assert!(cluster.sweep(user, 200, 500, |_, rank| rank == 1) <= 32);
        assert_eq!(cluster.drained.to_string(), drained);
    }
}

#[test]
fn points_that_fail_by_their_own_input_drain_nothing() {
    let noise = |point: u32, seed: u32| {
        let mixed = u64::from(point + seed * 7919).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        ((mixed ^ (mixed >> 29)).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 40) % 100
    };
    let mut patterns: Vec<Box<dyn Fn(u32) -> bool>> = vec![Box::new(|_| true), Box::new(|point| point > 20)];
    for period in [2, 3, 4, 5, 8, 13, 40, 300] {
        for bad in [1, period / 2, period - 1] {
            patterns.push(Box::new(move |point| point % period < bad));
            patterns.push(Box::new(move |point| {
                (10..30).contains(&point) || (point > 30 && point % period < bad)
            }));
        }
    }
    for percent in [10, 35, 50, 80, 97] {
        for seed in 0..3 {
            patterns.push(Box::new(move |point| noise(point, seed) < percent));
        }
    }
    for (index, pattern) in patterns.iter().flat_map(|pattern| [pattern; 2]).enumerate() {
        for (nodes, cores, millis) in SHAPES {
            let mut cluster = Cluster {
                width: 1 + index % 2,
                ..Cluster::new(nodes, cores)
            };
            cluster.sweep(OWNER, 500, millis, |point, _| pattern(point));
            assert_eq!(
                cluster.drained,
                Idset::new(),
                "pattern {index} with {nodes} {cores} {millis}"
            );
        }
    }
}

#[test]
fn a_node_on_which_other_jobs_succeed_is_not_drained() {
    let demand = Arc::new(Demand::new(Vec::new()));
    let run = |other_job_succeeds: bool| {
        let mut health = NodeHealth::new(OWNER);
        let job = |user, rank, t_run| ModelJob {
            user,
            ranks: Idset::single(rank),
            t_run,
            t_start: t_run,
            t_end: t_run,
            fails: false,
        };
        let elsewhere = job(OWNER, 1, START);
        let mut has_drained = false;
        for step in 0..100 {
            let now = START + Duration::from_millis(step);
            let mut ends = vec![
                (job(OWNER, 0, now), AttemptEnd::Failed(WaitStatus(256))),
                (job(OWNER, 1, now), AttemptEnd::Succeeded),
            ];
            ends.extend(other_job_succeeds.then(|| (job(GUESTS[0], 0, now), AttemptEnd::Succeeded)));
            for (job, end) in ends {
                let actions = health.on_end(now, job.attempt(&demand), end, || {
                    [elsewhere.attempt(&demand)].into_iter()
                });
                has_drained |= actions.iter().any(|action| matches!(action, HealthAction::Drain(_)));
            }
        }
        has_drained
    };
    assert_eq!([run(false), run(true)], [true, false]);
}

// SPDX-License-Identifier: MPL-2.0
//! Runs that are staged on purpose: what no seed draws, and what a seed has found, since its run changes with the product.

use std::time::Duration;

use ferroflux_format::Rank;
use ferroflux_job::Urgency;
use ferroflux_jobspec::Slots;
use ferroflux_wire::proto::shell::Contribution;

use crate::dice::Dice;
use crate::faults::Fault;
use crate::plan::{Script, Shape};
use crate::world::World;
use crate::{Defect, Promise};

const SECOND: Duration = Duration::from_secs(1);
const INSTANT: Duration = Duration::from_micros(500);

fn submit_soon(world: &mut World, script: Script) {
    let script = world.history.add_script(script);
    world.after(SECOND, move |world| {
        world.submit_one(Rank::LEADER, script, Urgency::DEFAULT, move |world, id| {
            world.accept(script, id.unwrap())
        });
    });
}

/// Three brokers that are listed under `[bootstrap]`.
fn listed(fanout: u32) -> Shape {
    Shape {
        is_launched: false,
        quorum: 1,
        ..Shape::plain(3, fanout)
    }
}

/// Sets up a job on each broker, from the first second on, and each fault at its time and for its
/// duration. The seed decides the timing.
fn set_up(seed: u64, shape: Shape, job: fn(Script) -> Script, faults: &[(Duration, Fault, Duration)]) -> World {
    let script = job(Script {
        slots: Slots::default(),
        work: 6 * SECOND,
        ..Script::everywhere(&shape)
    });
    let mut world = World::new(shape, Dice::new(seed));
    for _ in world.ranks() {
        submit_soon(&mut world, script);
    }
    for &(time, fault, duration) in faults {
        world.after(time, move |world| world.inflict(fault, duration));
    }
    world.plan_audit();
    world
}

/// Runs the scene of [`set_up`] with many timings. Some of those must reach `mark`.
fn play(fanout: u32, job: fn(Script) -> Script, faults: &[(Duration, Fault, Duration)], mark: &str) {
    let mut reached = 0;
    for seed in 0..16 {
        let mut world = set_up(seed, listed(fanout), job, faults);
        world.start_brokers();
        world.run();
        assert_eq!(world.verdict, Some(Ok(())), "timing {seed}");
        reached += world.history.marks.get(mark).unwrap_or(&0);
    }
    assert!(reached > 0, "no timing has reached {mark:?}");
}

/// Plays short faults, one right after another.
fn stage(fanout: u32, faults: &[Fault], mark: &str) {
    let faults = (0..)
        .zip(faults)
        .map(|(place, &fault)| (2 * SECOND + INSTANT * place, fault, INSTANT));
    play(fanout, |job| job, &faults.collect::<Vec<_>>(), mark);
}

#[test]
fn an_exception_that_the_job_manager_could_not_record_is_raised_again() {
    let limited = |job| Script {
        limit: Some(SECOND),
        ..job
    };
    let full = (SECOND * 3 / 2, Fault::FullDisk, 2 * SECOND);
    play(
        2,
        limited,
        &[full, (3 * SECOND, Fault::Reload("job-manager"), INSTANT)],
        "job timed out",
    );
    // The job's own record is complete before the crash.
    let away = (3 * SECOND, Fault::Unload("job-manager"), 4 * SECOND);
    play(
        2,
        limited,
        &[full, away, (SECOND * 49 / 10, Fault::KillAll, INSTANT)],
        "job timed out",
    );
}

#[test]
fn an_attempt_that_failed_in_time_while_rank_0_was_away_does_not_time_out() {
    let failing = |job| Script {
        work: SECOND,
        limit: Some(2 * SECOND),
        exit_code: 1,
        failing_attempts: 1,
        retries: 1,
        ..job
    };
    play(
        2,
        failing,
        &[(SECOND * 5 / 4, Fault::Kill(Rank::LEADER), 4 * SECOND)],
        "job retried",
    );
}

#[test]
fn a_job_on_a_node_that_is_cut_off_during_a_shutdown_runs_again_after_its_lease() {
    let long = |job| Script {
        extra_first_work: 60 * SECOND,
        requeue: true,
        ..job
    };
    let faults = [
        (2 * SECOND, Fault::Partition(Rank(2)), 30 * SECOND),
        (3 * SECOND, Fault::Shutdown, INSTANT),
    ];
    play(2, long, &faults, "job requeued for a shutdown");
}

#[test]
fn attempts_overlap_without_the_pause_of_a_host_that_is_cut_off() {
    let long = |job| Script {
        extra_first_work: 60 * SECOND,
        requeue: true,
        ..job
    };
    let faults = [(2 * SECOND, Fault::Partition(Rank(2)), 100 * SECOND)];
    let broken_promise = |seed, defect| {
        let shape = Shape {
            node_timeout: Some(SECOND),
            ..listed(2)
        };
        let mut world = set_up(seed, shape, long, &faults);
        world.defect = defect;
        world.start_brokers();
        world.run();
        world.verdict.unwrap().err().map(|found| found.promise)
    };
    let seed = (0..16).find(|&seed| broken_promise(seed, Some(Defect::NoPause)) == Some(Promise::NoOverlap));
    assert_eq!(broken_promise(seed.expect("no timing shows the defect"), None), None);
}

#[test]
fn output_is_whole_if_a_node_comes_back_twice_over_a_slow_link() {
    let writing = |job| Script {
        work: SECOND,
        lines: 8,
        ..job
    };
    for step in 0..4 {
        let faults = [
            (SECOND * 5 / 4, Fault::KillAll, SECOND),
            (2 * SECOND, Fault::SlowLink(Rank(1)), 3 * SECOND),
            (7 * SECOND / 2 + step * SECOND / 4, Fault::Kill(Rank(2)), INSTANT),
        ];
        play(1, writing, &faults, "job outlasted a broker");
    }
}

#[test]
fn a_late_hello_from_a_dead_broker_does_not_displace_its_successor() {
    // The second broker of rank 1 says hello over a slow link, and is killed. The third finds the link fast again.
    let millis = Duration::from_millis;
    let faults = [
        (millis(2000), Fault::Kill(Rank(1)), millis(100)),
        (millis(2050), Fault::SlowLink(Rank(1)), millis(60)),
        (millis(2115), Fault::Kill(Rank(1)), INSTANT),
    ];
    play(2, |job| job, &faults, "hello from a broker whose successor has joined");
}

#[test]
fn output_has_no_gap_if_the_disk_fails_for_a_part_of_a_shutdown() {
    let faults = [
        (2 * SECOND, Fault::Shutdown, INSTANT),
        (SECOND * 21 / 10, Fault::FailingDisk, SECOND),
    ];
    play(
        2,
        |job| Script {
            lines: 20,
            ignores_sigterm: true,
            ..job
        },
        &faults,
        "job canceled",
    );
}

#[test]
fn a_broker_does_not_end_for_good_with_a_parent_that_fails_to_start() {
    let kills = (0..8).map(|number| (2 * SECOND + number * SECOND / 4, Fault::KillAll, SECOND / 5));
    let faults: Vec<_> = [(2 * SECOND, Fault::FailingDisk, 3 * SECOND)]
        .into_iter()
        .chain(kills)
        .collect();
    play(2, |job| job, &faults, "job outlasted a broker");
}

#[test]
fn a_job_manager_does_not_stop_while_it_tries_a_failed_write_again() {
    // The jobs' ends can't be recorded, and are tried again once a second.
    for delay in (0..20).map(|step| step * INSTANT / 2) {
        let reload = (SECOND * 7 / 2 + delay, Fault::Reload("job-manager"), INSTANT);
        let faults = [
            (2 * SECOND, Fault::FullDisk, SECOND),
            (SECOND * 5 / 2, Fault::KillHost(Rank(1)), INSTANT),
            reload,
        ];
        play(2, |job| job, &faults, "job failed by a fault");
    }
}

#[test]
fn a_stall_of_rank_0_does_not_count_against_hosts_that_are_starting() {
    let stall = (
        2 * SECOND + 4 * INSTANT + SECOND / 10,
        Fault::Stall(Rank::LEADER),
        400 * SECOND,
    );
    play(
        2,
        |job| job,
        &[(2 * SECOND, Fault::KillAll, SECOND / 10), stall],
        "job outlasted a broker",
    );
}

#[test]
fn a_job_whose_nodes_put_too_much_between_them_fails_with_the_cause() {
    let mut world = World::new(Shape::plain(5, 1), Dice::new(0));
    let pmi_bytes = Contribution::MAX_DATA_SIZE as usize / 4;
    let script = Script {
        barrier: Some(INSTANT),
        pmi_bytes,
        ..Script::everywhere(&world.shape)
    };
    submit_soon(&mut world, script);
    world.plan_audit();
    world.start_brokers();
    world.run();
    // The audit has seen this job end, and another run on every node. It knows of no cause for the exception.
    let detail = world.verdict.unwrap().unwrap_err().detail;
    assert!(
        detail.ends_with("exec without cause: the tasks have put over 256 MiB through PMI"),
        "{detail}"
    );
}

// In both, a broker that waits for its shell host to start again is slow to end.

#[test]
fn a_broker_does_not_end_for_good_with_a_parent_that_is_only_restarting() {
    let faults = [
        Fault::Kill(Rank(2)),
        Fault::KillHost(Rank(1)),
        Fault::Kill(Rank::LEADER),
    ];
    stage(1, &faults, "hello to a broker that is ending");
}

#[test]
fn a_broker_that_joins_during_a_shutdown_that_keeps_jobs_keeps_its_own() {
    let faults = [Fault::Kill(Rank(2)), Fault::KillHost(Rank::LEADER), Fault::Upgrade];
    stage(2, &faults, "hello to a broker that is ending");
}

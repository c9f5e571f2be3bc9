// SPDX-License-Identifier: MPL-2.0
//! Runs that are staged on purpose: what no seed draws, and what a seed has found, since its run changes with the product.

use std::time::Duration;

use ferroflux_format::Rank;
use ferroflux_jobspec::Slots;
use ferroflux_wire::job::Urgency;
use ferroflux_wire::proto::shell::Tally;

use crate::dice::Dice;
use crate::faults::Fault;
use crate::plan::{Script, Shape};
use crate::world::World;

const SECOND: Duration = Duration::from_secs(1);
const INSTANT: Duration = Duration::from_micros(500);

fn submit_soon(world: &mut World, script: Script) {
    let script = world.history.add_script(script);
    world.after(SECOND, move |world| {
        world.submit_one(Rank::LEADER, script, Urgency::DEFAULT, move |world, id| world.accept(script, id.unwrap()));
    });
}

/// Runs a job on each of three listed brokers, and inflicts the faults one after another, with many timings. Some of
/// those must reach `mark`.
fn stage(fanout: u32, faults: &[Fault], mark: &str) {
    let mut reached = 0;
    for seed in 0..16 {
        let shape = Shape { is_launched: false, quorum: 1, ..Shape::plain(3, fanout) };
        let script = Script { slots: Slots::default(), work: 6 * SECOND, ..Script::everywhere(&shape) };
        let mut world = World::new(shape, Dice::new(seed));
        world.ranks().for_each(|_| submit_soon(&mut world, script));
        for (place, &fault) in (0..).zip(faults) {
            world.after(2 * SECOND + INSTANT * place, move |world| world.inflict(fault, INSTANT));
        }
        world.plan_audit();
        world.start_brokers();
        world.run();
        assert_eq!(world.verdict, Some(Ok(())), "timing {seed}");
        reached += world.history.marks.get(mark).unwrap_or(&0);
    }
    assert!(reached > 0, "no timing has reached {mark:?}");
}

#[test]
fn a_job_whose_nodes_put_too_much_between_them_fails_with_the_cause() {
    let mut world = World::new(Shape::plain(5, 1), Dice::new(0));
    let card_bytes = Tally::MAX_PAIR_BYTES as usize / 4;
    let script = Script { barrier: Some(INSTANT), card_bytes, ..Script::everywhere(&world.shape) };
    submit_soon(&mut world, script);
    world.plan_audit();
    world.start_brokers();
    world.run();
    // The audit has seen this job end, and another run on every node. It knows of no cause for the exception.
    let detail = world.verdict.unwrap().unwrap_err().detail;
    assert!(detail.ends_with("exec without cause: the tasks have put over 256 MiB through PMI"), "{detail}");
}

// In both, a broker that waits for its shell host to start again is slow to end.

#[test]
fn a_broker_does_not_end_for_good_with_a_parent_that_is_only_restarting() {
    let faults = [Fault::Kill(Rank(2)), Fault::KillHost(Rank(1)), Fault::Kill(Rank::LEADER)];
    stage(1, &faults, "hello to a broker that is ending");
}

#[test]
fn a_broker_that_joins_during_a_shutdown_that_keeps_jobs_keeps_its_own() {
    let faults = [Fault::Kill(Rank(2)), Fault::KillHost(Rank::LEADER), Fault::Upgrade];
    stage(2, &faults, "hello to a broker that is ending");
}

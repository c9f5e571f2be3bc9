// SPDX-License-Identifier: MPL-2.0
//! The quick batch of the simulation, and the tests of the simulation itself.

use std::thread;

use ferroflux_sim::{Defect, Promise, count_messages, run, run_batch};

const QUICK_SEEDS: u64 = 200;

/// The situations that the quick batch must reach, or it shows nothing.
const MARKS: [&str; 36] = [
    "all brokers killed",
    "array at its limit",
    "array awaited",
    "array given up",
    "broker killed",
    "broker stalled",
    "commit answered",
    "crash within a write",
    "disk failing",
    "disk full",
    "faulty node",
    "garbage collected",
    "job backfilled",
    "job canceled",
    "job failed by a fault",
    "job outlasted a broker",
    "job replaced",
    "job requeued by hand",
    "job requeued for a faulty node",
    "job requeued for a lost node",
    "job requeued for a shutdown",
    "job retried",
    "job timed out",
    "module reloaded",
    "module removed",
    "node drained",
    "partition",
    "power cut of a node",
    "power cut of all nodes",
    "shell host killed",
    "shutdown that keeps jobs",
    "slow link",
    "task continued",
    "task ended with no broker",
    "task paused",
    "time limit kept by a host",
];

#[test]
fn the_quick_batch_keeps_every_promise() {
    let threads = thread::available_parallelism().map_or(1, usize::from);
    let batch = run_batch(0..QUICK_SEEDS, None, threads, |failure| println!("{failure}"));
    assert!(batch.failures.is_empty(), "{}", batch.failures[0]);
    for mark in MARKS {
        assert!(batch.marks.contains_key(mark), "no seed has reached {mark:?}");
    }
}

#[test]
fn a_seed_always_gives_the_same_run() {
    for seed in 0..6 {
        // Another thread has other keys for its hash tables.
        let (first, second) = (
            run(seed, None, true),
            thread::spawn(move || run(seed, None, true)).join().unwrap(),
        );
        assert!(first.trace.as_ref().is_some_and(|trace| trace.contains("starts task")));
        assert!(first == second, "seed {seed} has given two runs");
        let untraced = run(seed, None, false);
        assert_eq!(
            (untraced.events, untraced.marks),
            (first.events, first.marks),
            "the trace changes seed {seed}"
        );
    }
}

/// Asserts that a seed of the quick batch breaks `promise` with the defect, and passes without it.
fn assert_found(defect: Defect, promise: Promise) {
    let breaks = |&seed: &u64| {
        run(seed, Some(defect), false)
            .verdict
            .is_err_and(|found| found.promise == promise)
    };
    let seed = (0..QUICK_SEEDS)
        .find(breaks)
        .expect("no seed of the quick batch finds the defect");
    assert_eq!(run(seed, None, false).verdict, Ok(()));
    let shown = run_batch(seed..seed + 1, Some(defect), 1, |_| {}).failures[0].to_string();
    assert!(
        shown.contains(&format!("-p ferroflux-sim -- replay {seed} --defect no-")),
        "{shown}"
    );
}

#[test]
fn the_batch_fails_without_the_sync() {
    assert_found(Defect::NoSync, Promise::Durability);
}

#[test]
fn the_batch_fails_without_the_check_for_an_earlier_start() {
    assert_found(Defect::NoStartCheck, Promise::OneStart);
}

#[test]
fn the_messages_of_a_job_at_rank_0_depend_on_its_children_alone() {
    let (small, large) = (count_messages(5, 4, 100).unwrap(), count_messages(85, 4, 100).unwrap());
    // At the start each host reports and is welcomed.
    assert!(
        matches!(large[0], ("start", start) if start.sent + start.received <= 3 * 85),
        "{:?}",
        large[0]
    );
    for ((phase, small), (_, large)) in small.into_iter().zip(large).skip(1) {
        assert!(small.received >= 4, "{phase}: {small:?}");
        assert!(
            large.sent + large.received <= 2 * (small.sent + small.received),
            "{phase}: {small:?}, {large:?}"
        );
    }
}

// SPDX-License-Identifier: MPL-2.0
//! Running seeds, and telling of those that fail.

use std::fmt::{self, Display};
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread;

use crate::check::{Promise, Violation};
use crate::dice::Dice;
use crate::history::Marks;
use crate::plan::Shape;
use crate::world::World;

/// A flaw that the simulation puts in from outside, to show that the checkers find it. The product has no such switch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Defect {
    /// The store does not sync its log.
    NoSync,
    /// A host launches what it is told to, without looking whether it has done so before.
    NoStartCheck,
    /// A host that is cut off lets the tasks of a job that may run again go on.
    NoPause,
}

/// The result of one seed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Run {
    /// The first promise that it broke, if any.
    pub verdict: Result<(), Violation>,
    /// The faults that struck, and the rare situations that were reached.
    pub marks: Marks,
    /// How many events it had.
    pub events: u64,
    /// The trace of every event, if that was asked for.
    pub trace: Option<String>,
}

/// Runs one seed.
pub fn run(seed: u64, defect: Option<Defect>, is_traced: bool) -> Run {
    let mut dice = Dice::new(seed);
    let mut world = World::new(Shape::draw(&mut dice), dice);
    world.defect = defect;
    world.trace = is_traced.then(|| format!("{:?}\n", world.shape));
    world.plan_users();
    world.plan_faults();
    world.plan_audit();
    world.start_brokers();
    if let Err(panic) = catch_unwind(AssertUnwindSafe(|| world.run())) {
        let text = panic
            .downcast_ref::<String>()
            .map(String::as_str)
            .or(panic.downcast_ref().copied());
        world.violate(Promise::Life, format_args!("a panic: {}", text.unwrap_or_default()));
    }
    let verdict = world.verdict.expect("a run ends with its verdict");
    Run {
        verdict,
        marks: world.history.marks,
        events: world.events,
        trace: world.trace,
    }
}

/// A seed that broke a promise. It is shown with the command that replays it.
#[derive(Clone, Debug)]
pub struct Failure {
    /// The seed.
    pub seed: u64,
    /// The flaw that was put in.
    pub defect: Option<Defect>,
    /// The promise that it broke.
    pub violation: Violation,
}

impl Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Failure {
            seed,
            defect,
            violation: Violation { promise, detail },
        } = self;
        write!(
            f,
            "seed {seed} breaks \"{promise}\": {detail}\n  cargo run --profile sim -p ferroflux-sim -- replay {seed}"
        )?;
        match defect.and_then(|defect| clap::ValueEnum::to_possible_value(&defect)) {
            Some(defect) => write!(f, " --defect {}", defect.get_name()),
            None => Ok(()),
        }
    }
}

/// The results of many seeds.
#[derive(Debug, Default)]
pub struct SeedResults {
    /// In the order of their seeds.
    pub failures: Vec<Failure>,
    /// Summed over all.
    pub marks: Marks,
}

impl SeedResults {
    fn add(&mut self, failures: impl IntoIterator<Item = Failure>, marks: Marks) {
        self.failures.extend(failures);
        for (mark, count) in marks {
            *self.marks.entry(mark).or_default() += count;
        }
    }
}

/// Runs seeds on some threads, and shows `report` each failure as it is found.
pub fn run_batch(
    seeds: Range<u64>,
    defect: Option<Defect>,
    threads: usize,
    report: impl Fn(&Failure) + Sync,
) -> SeedResults {
    let run_share = |first: usize| {
        let mut share = SeedResults::default();
        for seed in seeds.clone().skip(first).step_by(threads) {
            let Run { verdict, marks, .. } = run(seed, defect, false);
            let failure = verdict.err().map(|violation| Failure {
                seed,
                defect,
                violation,
            });
            if let Some(failure) = &failure {
                report(failure);
            }
            share.add(failure, marks);
        }
        share
    };
    let mut batch = SeedResults::default();
    thread::scope(|scope| {
        let workers: Vec<_> = (0..threads)
            .map(|first| scope.spawn(move || run_share(first)))
            .collect();
        for worker in workers {
            let share = worker.join().expect("a panic ends only its run");
            batch.add(share.failures, share.marks);
        }
    });
    batch.failures.sort_by_key(|failure| failure.seed);
    batch
}

// SPDX-License-Identifier: MPL-2.0
//! The command that runs long batches of the simulation, replays a seed and counts messages.

use std::io::{self, Write};
use std::num::{NonZeroU32, NonZeroUsize};
use std::process::ExitCode;
use std::thread;

use clap::Parser;
use ferroflux_sim::{Defect, Failure, Traffic, count_messages, run, run_batch};

/// A seeded simulation of a whole Ferroflux instance.
#[derive(Parser)]
enum Command {
    /// Runs many seeds, and names those that fail.
    Seeds {
        /// How many.
        count: u64,
        /// The first.
        #[arg(long, default_value_t = 0)]
        from: u64,
        /// How many run at once [default: one for each core].
        #[arg(long)]
        threads: Option<NonZeroUsize>,
        /// A flaw to put in, which the checkers should find.
        #[arg(long)]
        defect: Option<Defect>,
    },
    /// Runs one seed, and prints all that happens.
    Replay {
        /// The seed.
        seed: u64,
        /// A flaw to put in.
        #[arg(long)]
        defect: Option<Defect>,
    },
    /// Counts the messages at rank 0 while an instance starts and runs one job on every node.
    Messages {
        /// The sizes of the instances.
        #[arg(required = true)]
        ranks: Vec<NonZeroU32>,
        /// The most children of a broker.
        #[arg(long, default_value_t = 32, value_parser = clap::value_parser!(u32).range(1..))]
        fanout: u32,
        /// The size of the value that each task puts before its barrier. With 0 it puts none.
        #[arg(long, default_value_t = 0)]
        put: u16,
    },
}

fn main() -> ExitCode {
    let passed = match Command::parse() {
        Command::Seeds {
            count,
            from,
            threads,
            defect,
        } => seeds(from, count, threads, defect),
        Command::Replay { seed, defect } => replay(seed, defect),
        Command::Messages { ranks, fanout, put } => messages(&ranks, fanout, put),
    };
    if passed.unwrap_or(false) {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    }
}

fn seeds(from: u64, count: u64, threads: Option<NonZeroUsize>, defect: Option<Defect>) -> io::Result<bool> {
    let (seeds, threads) = (
        from..from.saturating_add(count),
        threads.map_or_else(thread::available_parallelism, Ok)?,
    );
    let batch = run_batch(seeds.clone(), defect, threads.get(), |failure| {
        _ = writeln!(io::stdout(), "{failure}")
    });
    for (mark, count) in &batch.marks {
        writeln!(io::stdout(), "{count:9} {mark}")?;
    }
    writeln!(
        io::stdout(),
        "{} of {} seeds failed",
        batch.failures.len(),
        seeds.end - seeds.start
    )?;
    Ok(batch.failures.is_empty())
}

fn replay(seed: u64, defect: Option<Defect>) -> io::Result<bool> {
    let run = run(seed, defect, true);
    io::stdout().write_all(run.trace.unwrap_or_default().as_bytes())?;
    match run.verdict {
        Ok(()) => writeln!(io::stdout(), "seed {seed} passes").map(|()| true),
        Err(violation) => writeln!(
            io::stdout(),
            "{}",
            Failure {
                seed,
                defect,
                violation
            }
        )
        .map(|()| false),
    }
}

fn messages(sizes: &[NonZeroU32], fanout: u32, put: u16) -> io::Result<bool> {
    writeln!(
        io::stdout(),
        "{:>7} {:8} {:>7} {:>8} {:>9} {:>8}",
        "RANKS",
        "PHASE",
        "SENT",
        "RECEIVED",
        "BYTES",
        "CPU MS"
    )?;
    for size in sizes {
        let phases = match count_messages(size.get(), fanout, put.into()) {
            Ok(phases) => phases,
            Err(violation) => return writeln!(io::stdout(), "{size} ranks: {}", violation.detail).map(|()| false),
        };
        for (
            phase,
            Traffic {
                sent,
                received,
                bytes,
                busy,
            },
        ) in phases
        {
            let busy = busy.as_secs_f64() * 1e3;
            writeln!(
                io::stdout(),
                "{size:7} {phase:8} {sent:7} {received:8} {bytes:9} {busy:8.1}"
            )?;
        }
    }
    Ok(true)
}

// SPDX-License-Identifier: MPL-2.0
//! Shows that the store stays fast at any size, and that its disk use follows what is live.
//!
//! ```text
//! cargo build --release && cargo bench -p ferroflux-store -- [synced] [unsynced] [hashed] [space]
//! ```
//!
//! It fails if a goal is missed, but for `unsynced`, which is only reported.
//! The stores are made in `TMPDIR`, and `FLUX` may name another `flux` to run.

use std::error::Error;
use std::path::Path;
use std::process::{Command, ExitCode};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{env, fs};

use ferroflux_store::disk::{DirectoryDisk, Durability};
use ferroflux_store::{OWNER, Salvage, StoreOptions, Writer};
use ferroflux_wire::proto::kvs::{Op, PRIMARY};

type Outcome<T> = Result<T, Box<dyn Error>>;

const SMALL: u64 = 1_000;
const LARGE: u64 = 1_000_000;
const MAX_RATIO: f64 = 3.0;
const ROUNDS: u64 = 5;

const JOBS: u64 = 100_000;
const SLACK_BYTES: f64 = 10e6;

fn main() -> Outcome<ExitCode> {
    let chosen: Vec<_> = env::args()
        .skip(1)
        .filter(|argument| !argument.starts_with('-'))
        .collect();
    let is_chosen = |name: &str| chosen.is_empty() || chosen.iter().any(|other| other == name);
    let mut is_met = true;
    for (name, durability, count, hashes) in [
        ("synced", Durability::Synced, 1_000, false),
        ("unsynced", Durability::Unsynced, 20_000, false),
        ("hashed", Durability::Unsynced, 1_000, true),
    ] {
        if is_chosen(name) {
            // The unsynced figure is the tree's own cost, without the request or the sync that any real put has.
            is_met &= compare_puts(name, durability, count, hashes)? || name == "unsynced";
        }
    }
    if is_chosen("space") {
        is_met &= measure_space(JOBS / 10)?;
        is_met &= measure_space(0)?;
    }
    Ok(if is_met { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn verdict(is_met: bool) -> &'static str {
    if is_met { "met" } else { "MISSED" }
}

/// A store with one directory of `keys` keys, none of which is in memory.
struct Filled {
    writer: Writer,
    keys: u64,
    puts: u64,
    _scratch: tempfile::TempDir,
}

impl Filled {
    fn new(keys: u64, durability: Durability) -> Outcome<Filled> {
        let scratch = tempfile::tempdir()?;
        let mut writer = Writer::open(
            Arc::new(DirectoryDisk::lock(scratch.path(), durability)?),
            StoreOptions::default(),
        )?;
        for first in (0..keys).step_by(100_000) {
            writer.apply((first..keys.min(first + 100_000)).map(|key| put(key, 0)).collect())?;
        }
        writer.collect()?;
        Ok(Filled {
            writer,
            keys,
            puts: 0,
            _scratch: scratch,
        })
    }

    fn hash(&mut self) -> Outcome<()> {
        let root = self.writer.view().namespace(PRIMARY, OWNER)?.root.clone();
        while self.writer.hash_directory(&root)?.is_pending() {}
        Ok(())
    }

    /// The time for each of `count` puts to scattered keys, each a commit of its own, and a checkpoint after them.
    fn time_puts(&mut self, count: u32, hashes: bool) -> Outcome<Duration> {
        if hashes {
            self.hash()?;
        }
        let began = Instant::now();
        for _ in 0..count {
            self.puts += 1;
            self.writer.apply(vec![put(self.puts * 7_919 % self.keys, self.puts)])?;
            if hashes {
                self.hash()?;
            }
        }
        self.writer.checkpoint()?;
        Ok(began.elapsed() / count)
    }
}

fn put(key: u64, value: u64) -> Op {
    Op::put(format!("directory.key{key}"), value.to_string())
}

fn compare_puts(label: &str, durability: Durability, count: u32, hashes: bool) -> Outcome<bool> {
    let mut stores = [Filled::new(SMALL, durability)?, Filled::new(LARGE, durability)?];
    let mut best = [Duration::MAX; 2];
    for _ in 0..ROUNDS {
        for (store, best) in stores.iter_mut().zip(&mut best) {
            *best = store.time_puts(count, hashes)?.min(*best);
        }
    }
    let ([small, large], ratio) = (best, best[1].div_duration_f64(best[0]));
    let is_met = ratio <= MAX_RATIO;
    println!(
        "put, {label}: {small:.1?} among {SMALL} keys, {large:.1?} among {LARGE}: {ratio:.2} times, {}",
        verdict(is_met)
    );
    Ok(is_met)
}

/// Runs the jobs in an instance, purges all but `kept` and collects garbage. The sizes are taken while it still runs.
fn measure_space(kept: u64) -> Outcome<bool> {
    let scratch = tempfile::tempdir()?;
    let flux = env::var_os("FLUX").unwrap_or(concat!(env!("CARGO_MANIFEST_DIR"), "/../../target/release/flux").into());
    let script = format!(
        "flux submit --quiet --wait --cc=1-{JOBS} -S exec.test.run_duration=1ms true
        du -sb state >sizes; flux job purge --force --num-limit={kept} >/dev/null; flux gc >/dev/null; du -sb state >>sizes"
    );
    let machine = "--conf=[fake-resources]\nnnodes=16\ncores-per-node=64\n";
    let mut start = Command::new(flux);
    start
        .args(["start", "-Sstatedir=state", machine, "sh", "-ec", &script])
        .current_dir(&scratch);
    // A large environment is stored once and counted for each job, which would flatter the store.
    if !start.env_clear().env("PATH", "/usr/bin:/bin").status()?.success() {
        return Err("the instance failed".into());
    }
    let sizes = fs::read_to_string(scratch.path().join("sizes"))?;
    let sizes: Vec<f64> = sizes.split_whitespace().filter_map(|word| word.parse().ok()).collect();
    let (&[before, after], live) = (&sizes[..], live_bytes(&scratch.path().join("state"))?) else {
        return Err("du did not give two sizes".into());
    };
    let is_met = after <= live * 1.1 + SLACK_BYTES;
    let [before, after, live] = [before, after, live].map(|bytes| bytes / 1e6);
    let outcome = verdict(is_met);
    println!(
        "{JOBS} jobs: {before:.1} MB; purged to {kept} and collected: {after:.1} MB for {live:.1} MB of values, {outcome}"
    );
    Ok(is_met)
}

fn live_bytes(statedir: &Path) -> Outcome<f64> {
    let disk = DirectoryDisk::lock(&DirectoryDisk::path_in(statedir), Durability::Synced)?;
    Ok(Salvage::open(Arc::new(disk))?.check().bytes as f64)
}

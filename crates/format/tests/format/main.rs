// SPDX-License-Identifier: MPL-2.0
//! The vectors of the RFCs, and the properties that each format must have.

mod hostlist;
mod idset;
mod jobid;
mod logs;
mod numbers;
mod taskmap;

use proptest::test_runner::{Config, RngSeed};

fn seeded() -> Config {
    Config {
        rng_seed: RngSeed::Fixed(19),
        failure_persistence: None,
        ..Config::default()
    }
}
